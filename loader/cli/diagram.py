"""A position as text."""

import itertools
import string

import numpy as np

from loader.games import BLACK, WHITE, Game, rules_of

_STONES = {BLACK: "X", WHITE: "O", 0: "."}
SIDES = {BLACK: "Black", WHITE: "White"}


def recent_moves(history: np.ndarray) -> dict[int, int]:
    """Number the moves between the known (T, N, N) boards from 1, oldest first.

    The boards are newest first. Returns each move's number by its cell, for the cells that still
    hold a stone.
    """
    boards = history.reshape(len(history), -1)[::-1]
    numbers = {}
    for number, (before, after) in enumerate(itertools.pairwise(boards), 1):
        changed = (after != 0) & (after != before)
        placed = changed & (before == 0)
        # Flipped discs change too, so prefer a cell that was empty. A pawn's capture has none.
        for cell in np.flatnonzero(placed if placed.any() else changed):
            numbers[int(cell)] = number
    return {cell: number for cell, number in numbers.items() if boards[-1, cell]}


def diagram(history: np.ndarray, game: Game, marks: dict[int, str]) -> str:
    """Draw the first of the int8 (T, N, N) boards, the way up that the game's players know.

    Recent moves are numbered, and `marks` has further text to put on some cells.
    """
    size = game.size
    numbers = recent_moves(history)
    letters = "    " + "  ".join(string.ascii_lowercase[:size])
    lines = [letters]
    for y in range(size) if game.row_1_on_top else reversed(range(size)):
        row = ""
        for x in range(size):
            cell = x * size + y
            text = _STONES[history[0, x, y]] + str(numbers.get(cell, ""))
            if marks.get(cell):
                text = text.strip(".") + marks[cell]
            row += f"{text:<3}"
        lines.append(f"{y + 1:>2}  {row}{y + 1}")
    return "\n".join([*lines, letters])


def policy_marks(policy: np.ndarray, game: Game, to_play: int) -> dict[int, str]:
    """Turn (num_moves,) probabilities into whole percentages, by the cell each move ends on."""
    by_cell = np.zeros(game.num_cells)
    for move in np.flatnonzero(policy).tolist():
        cells = rules_of(game).move_cells(move, to_play)
        if cells:  # A pass has none.
            by_cell[cells[-1]] += policy[move]
    return {
        cell: str(min(round(100 * by_cell[cell]), 99)) for cell in np.flatnonzero(by_cell).tolist()
    }
