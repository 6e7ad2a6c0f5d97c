"""A position as text."""

import string

import numpy as np

from loader.games import BLACK, WHITE, Game, rules_of

_STONES = {BLACK: "X", WHITE: "O", 0: "."}
SIDES = {BLACK: "Black", WHITE: "White"}


def recent_moves(history: np.ndarray) -> dict[int, int]:
    """The cells played on between the known (T, N, N) boards, numbered from 1, oldest first."""
    flat, numbers = history.reshape(len(history), -1), {}
    for number, age in enumerate(range(len(history) - 2, -1, -1), 1):
        changed = (flat[age] != 0) & (flat[age] != flat[age + 1])
        placed = changed & (flat[age + 1] == 0)  # Without that, a pawn captured by moving there.
        for cell in np.flatnonzero(placed if placed.any() else changed):
            numbers[int(cell)] = number
    return {cell: number for cell, number in numbers.items() if flat[0, cell]}


def diagram(history: np.ndarray, game: Game, marks: dict[int, str]) -> str:
    """The newest of the known int8 (T, N, N) boards, the way up that its players know."""
    numbers, size = recent_moves(history), game.size
    letters = "    " + "  ".join(string.ascii_lowercase[:size])
    lines = [letters]
    for y in range(size)[:: 1 if game.row_1_on_top else -1]:
        cells = [
            _STONES[history[0, x, y]] + str(numbers.get(x * size + y, "")) for x in range(size)
        ]
        for x in range(size):
            if mark := marks.get(x * size + y):
                cells[x] = cells[x].strip(".") + mark
        lines.append(f"{y + 1:>2}  {''.join(f'{cell:<3}' for cell in cells)}{y + 1}")
    return "\n".join([*lines, letters])


def policy_marks(policy: np.ndarray, game: Game, to_play: int) -> dict[int, str]:
    """From (num_moves,) probabilities: whole percentages, on the cells that the moves go to."""
    by_cell = np.zeros(game.num_cells)
    for move in np.flatnonzero(policy).tolist():
        by_cell[rules_of(game).move_cells(move, to_play)[-1:]] += policy[move]
    return {
        cell: str(min(round(100 * by_cell[cell]), 99)) for cell in np.flatnonzero(by_cell).tolist()
    }
