"""Go. A move is a cell, or N·N for a pass.

Only what every rule set forbids is illegal: an occupied point, retaking a simple ko at once, and a
lone stone's suicide. A larger group may take itself off the board, as some rule sets allow.
"""

from functools import cached_property

import numpy as np

from loader.compiled import kernel
from loader.games.game import BLACK, WHITE, Game, Illegal, Replay

# An action is cell + KIND × one of these.
KIND = 1024
BLACK_MOVE, WHITE_MOVE, ADD_BLACK, ADD_WHITE, CLEAR = range(5)


class Go(Game):
    name = "go"
    layout = "changes"

    @property
    def num_moves(self) -> int:
        return self.num_cells + 1

    @cached_property
    def move_maps(self) -> np.ndarray:
        passes = np.full((len(self.cell_maps), 1), self.num_cells, np.int16)
        return np.hstack([self.cell_maps, passes])

    @cached_property
    def _neighbours(self) -> np.ndarray:
        """int64 (N·N, 4). Off the board, a cell stands for itself."""
        grid = np.pad(np.arange(self.num_cells).reshape(self.size, self.size), 1, mode="edge")
        sides = (grid[:-2, 1:-1], grid[2:, 1:-1], grid[1:-1, :-2], grid[1:-1, 2:])
        return np.stack(sides, axis=-1).reshape(-1, 4)

    def replay(self, actions: np.ndarray) -> Replay:
        return Replay(*_replay(actions, self._neighbours))


@kernel
def _replay(
    actions: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int]:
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
    return boards[:turns], to_play[:turns], moves[:turns], played, illegal.value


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
