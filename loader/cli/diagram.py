"""A position as text."""

import itertools
import string
from typing import NamedTuple

import numpy as np

from loader.games import BLACK, WHITE, Game, rules_of


class Grid(NamedTuple):
    """How a board is drawn. A user's is drawn as NumPy prints it, and others as players know it."""

    cells: np.ndarray  # int (rows, columns): the cell at each place, from the top left
    rows: list[str]  # the labels
    columns: list[str]


def grid_of(game: Game) -> Grid:
    cells = np.arange(game.num_cells).reshape(game.shape)
    if not game.has_rules:
        rows, columns = ([str(number) for number in range(length)] for length in game.shape)
        return Grid(cells, rows, columns)
    step = 1 if game.row_1_on_top else -1
    rows = [str(number + 1) for number in range(game.size)]
    return Grid(cells.T[::step], rows[::step], list(string.ascii_lowercase[: game.size]))


def legend(game: Game) -> str:
    """Says what the letters of a diagram stand for."""
    rules, kinds = rules_of(game), range(1, game.piece_kinds + 1)
    black, white = ("".join(rules.piece_letter(side * k) for k in kinds) for side in (BLACK, WHITE))
    return f"{black} is {rules.side_name(BLACK)}, {white} {rules.side_name(WHITE)}"


def recent_moves(history: np.ndarray) -> dict[int, int]:
    """Number the moves between the known (T, H, W) boards from 1, oldest first.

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
    """Draw the first of the int8 (T, H, W) boards.

    Recent moves are numbered, and `marks` has further text to put on some cells.
    """
    grid, numbers, board = grid_of(game), recent_moves(history), history[0].ravel().tolist()
    letters = "    " + "".join(f"{label:<3}" for label in grid.columns).rstrip()
    lines = [letters]
    for label, cells in zip(grid.rows, grid.cells.tolist(), strict=True):
        row = ""
        for cell in cells:
            text = rules_of(game).piece_letter(board[cell]) if board[cell] else "."
            text += str(numbers.get(cell, ""))
            if marks.get(cell):
                text = text.strip(".") + marks[cell]
            row += f"{text:<3}"
        lines.append(f"{label:>2}  {row}{label}")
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
