"""Go. A move is a cell, or N·N for a pass.

Only what every rule set forbids is illegal: an occupied point, retaking a simple ko at once, and a
lone stone's suicide. A larger group may take itself off the board, as some rule sets allow.
The moves that `Go.legal` offers leave out all suicide, as most rule sets do.
"""

import functools

import numpy as np

from loader.compiled import kernel
from loader.games.game import BLACK, WHITE, Game, square_symmetries
from loader.games.gomoku import Gomoku
from loader.games.rules import Illegal, Replay, Rules

# An action is cell + KIND × one of these.
KIND = 1024
BLACK_MOVE, WHITE_MOVE, ADD_BLACK, ADD_WHITE, CLEAR = range(5)


class Go(Rules):
    name = "go"
    usual_size = 19
    look_alike = Gomoku.name  # Gomoku is often saved as SGF that is marked as Go, or not marked.

    @staticmethod
    @functools.cache
    def describe(size: int) -> Game:
        cell_maps = square_symmetries(size)
        passes = np.full((len(cell_maps), 1), size * size, np.int16)
        return Game(
            name=Go.name,
            shape=(size, size),
            num_moves=size * size + 1,
            cell_maps=cell_maps,
            move_maps=np.hstack([cell_maps, passes]),
            layout="changes",
            unknown_extras={"komi": np.float32(0), "has_komi": np.False_},
            row_1_on_top=True,  # Row 1 is SGF's first, which GTP calls N.
            played_on_crossings=True,
        )

    @functools.cached_property
    def _neighbours(self) -> np.ndarray:
        """int64 (N·N, 4). Where a neighbour would be off the board, the cell itself is listed."""
        grid = np.pad(np.arange(self.game.num_cells).reshape(self.game.shape), 1, mode="edge")
        sides = (grid[:-2, 1:-1], grid[2:, 1:-1], grid[1:-1, :-2], grid[1:-1, 2:])
        return np.stack(sides, axis=-1).reshape(-1, 4)

    def replay(self, actions: np.ndarray) -> Replay:
        return Replay(*_replay(actions, self._neighbours))

    def actions(self, moves: np.ndarray) -> np.ndarray:
        return moves + KIND * (np.arange(len(moves)) % 2)

    def legal(self, history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        return _legal(history, self._neighbours)


@kernel
def _replay(
    actions: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int, np.ndarray]:
    area, most = len(neighbours), int(np.count_nonzero(actions < ADD_BLACK * KIND))
    boards, to_play = np.empty((most, area), np.int8), np.empty(most, np.int8)
    moves, board = np.empty(most, np.int16), np.zeros(area, np.int8)
    group = np.empty(area, np.int64)
    turns, played, illegal, ko = 0, 0, Illegal.NO, -1
    for action in actions:
        kind, cell = divmod(action, KIND)
        if action < 0 or cell > area or (cell == area and kind >= ADD_BLACK):
            illegal = Illegal.OFF_BOARD
            break
        if kind >= ADD_BLACK:
            board[cell], ko = BLACK if kind == ADD_BLACK else WHITE if kind == ADD_WHITE else 0, -1
        else:
            colour = BLACK if kind == BLACK_MOVE else WHITE
            boards[turns], to_play[turns], moves[turns] = board, colour, cell
            if cell == area:
                ko = -1
            elif board[cell]:
                illegal = Illegal.OCCUPIED
            elif cell == ko and colour != to_play[turns - 1]:
                illegal = Illegal.KO
            else:
                illegal, ko = _play(board, neighbours, cell, colour, group)
            if illegal != Illegal.NO:
                break
            turns += 1
        played += 1
    return boards[:turns], to_play[:turns], moves[:turns], played, illegal.value, board


@kernel
def _play(
    board: np.ndarray, neighbours: np.ndarray, cell: int, colour: int, group: np.ndarray
) -> tuple[Illegal, int]:
    """Place a stone and make its captures. Also returns the point of a new ko, or −1."""
    board[cell] = colour
    surrounded, captured, last = True, 0, -1
    for other in neighbours[cell]:
        surrounded &= other == cell or board[other] == -colour
    for other in neighbours[cell]:
        if board[other] == -colour:
            stones = _capture(board, neighbours, other, group)
            captured, last = captured + stones, other if stones else last
    if not captured and _capture(board, neighbours, cell, group) == 1:
        return Illegal.SUICIDE, -1
    return Illegal.NO, (last if surrounded and captured == 1 else -1)


@kernel
def _capture(board: np.ndarray, neighbours: np.ndarray, start: int, group: np.ndarray) -> int:
    """Take off the group at `start` if it has no liberty, and return how many stones went."""
    colour = board[start]
    board[start], group[0] = 2, start  # 2 marks the stones that were reached.
    found, visited, free = 1, 0, False
    while visited < found and not free:
        for other in neighbours[group[visited]]:
            free |= board[other] == 0
            if board[other] == colour:
                board[other], group[found] = 2, other
                found += 1
        visited += 1
    for stone in group[:found]:
        board[stone] = colour if free else 0
    return 0 if free else found


@kernel
def _legal(history: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    area = len(neighbours)
    legal = np.ones((len(history), area + 1), np.bool_)
    board, group = np.empty(area, np.int8), np.empty(area, np.int64)
    for i in range(len(history)):
        for cell in range(area):  # The mover's stones are 1, and the opponent's −1.
            board[cell] = np.int8(history[i, 0, cell] & 1) - np.int8(history[i, 1, cell] & 1)
            legal[i, cell] = not board[cell]
        for cell in range(area):
            enclosed = not board[cell]
            for side in range(4):
                other = np.uint64(neighbours[cell, side])
                enclosed &= (board[other] != 0) | (neighbours[cell, side] == cell)
            if enclosed:  # Few points are, so each is simply tried.
                legal[i, cell] = _is_playable(board.copy(), history[i], neighbours, cell, group)
    return legal


@kernel
def _is_playable(
    board: np.ndarray, history: np.ndarray, neighbours: np.ndarray, cell: int, group: np.ndarray
) -> bool:
    _, ko = _play(board, neighbours, cell, 1, group)
    if not board[cell]:
        return False
    if ko < 0:
        return True
    for other in range(len(board)):  # A ko is taken back if the board is that of a move ago.
        if board[other] != np.int8(history[0, other] >> 1 & 1) - np.int8(
            history[1, other] >> 1 & 1
        ):
            return True
    return False
