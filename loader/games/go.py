"""Go. A move is a cell, or N·N for a pass.

Only what every rule set forbids is illegal: an occupied point, retaking a simple ko at once, and a
lone stone's suicide. A larger group may take itself off the board, as some rule sets allow.
The moves that `Go.legal` offers leave out all suicide, as most rule sets do.
"""

import functools

import numpy as np

from loader.compiled import kernel
from loader.games.game import BLACK, WHITE, Game, square_symmetries
from loader.games.go_legal import legal_moves
from loader.games.gomoku import Gomoku
from loader.games.rules import Columns, Illegal, Replay, Rules

# An action is cell + ACTION_STEP × one of these five kinds. The last three set up a position.
ACTION_STEP = 1024
BLACK_MOVE, WHITE_MOVE, ADD_BLACK, ADD_WHITE, CLEAR = range(5)

_REACHED = 2  # on a board, marks the stones of the group that is being searched


class Go(Rules):
    name = "go"
    usual_size = 19
    boards_for_legal = 2  # The board before shows a ko.
    plays_more_than_legal = True  # the suicide of a group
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
        return moves + ACTION_STEP * (np.arange(len(moves)) % 2)

    def legal(self, stones: np.ndarray, to_play: np.ndarray, columns: Columns) -> np.ndarray:
        return legal_moves(stones, self.game.size)


@kernel
def _replay(
    actions: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int, np.ndarray]:
    """The fields of a `Replay`, without the score."""
    area = len(neighbours)
    most_turns = int(np.count_nonzero(actions < ADD_BLACK * ACTION_STEP))
    boards = np.empty((most_turns, area), np.int8)
    to_play = np.empty(most_turns, np.int8)
    moves = np.empty(most_turns, np.int16)
    board = np.zeros(area, np.int8)
    group = np.empty(area, np.int64)
    turns = played = 0
    illegal = Illegal.NO
    ko = -1  # the point on which the last move's capture may not be taken back
    for action in actions:
        kind, cell = divmod(action, ACTION_STEP)
        if action < 0 or cell > area or (cell == area and kind >= ADD_BLACK):
            illegal = Illegal.OFF_BOARD
            break
        if kind == CLEAR:
            board[cell] = 0
            ko = -1
        elif kind >= ADD_BLACK:
            board[cell] = BLACK if kind == ADD_BLACK else WHITE
            ko = -1
        else:
            colour = BLACK if kind == BLACK_MOVE else WHITE
            boards[turns] = board
            to_play[turns] = colour
            moves[turns] = cell
            if cell == area:  # a pass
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
    """Place a stone on the int8 (N·N,) board, and make its captures.

    Returns whether that was illegal, and the point of a new ko or −1.
    """
    board[cell] = colour
    surrounded = True
    for other in neighbours[cell]:
        surrounded &= other == cell or board[other] == -colour
    captured = 0
    captured_at = -1
    for other in neighbours[cell]:
        if board[other] == -colour:
            stones = _capture(board, neighbours, other, group)
            if stones:
                captured += stones
                captured_at = other
    if not captured and _capture(board, neighbours, cell, group) == 1:
        return Illegal.SUICIDE, -1
    return Illegal.NO, (captured_at if surrounded and captured == 1 else -1)


@kernel
def _capture(board: np.ndarray, neighbours: np.ndarray, start: int, group: np.ndarray) -> int:
    """Take off the group at `start` if it has no liberty, and return how many stones went.

    `group` is int64 (N·N,), and only room to work in.
    """
    colour = board[start]
    board[start] = _REACHED
    group[0] = start
    found, visited = 1, 0
    has_liberty = False
    while visited < found and not has_liberty:
        for other in neighbours[group[visited]]:
            has_liberty |= board[other] == 0
            if board[other] == colour:
                board[other] = _REACHED
                group[found] = other
                found += 1
        visited += 1
    for stone in group[:found]:
        board[stone] = colour if has_liberty else 0
    return 0 if has_liberty else found
