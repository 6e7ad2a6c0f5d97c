"""The lines of five cells on a Gomoku board, and the moves that they force."""

import functools

import numpy as np


@functools.cache
def lines_of_five(size: int) -> np.ndarray:
    """(lines, 5): the cells of every place on the board where a five could be."""
    lines = []
    for x, y in np.ndindex(size, size):
        for across, up in ((1, 0), (0, 1), (1, 1), (1, -1)):
            if x + 4 * across < size and 0 <= y + 4 * up < size:
                lines.append([(x + step * across) * size + y + step * up for step in range(5)])
    return np.array(lines)


def sensible_moves(own: np.ndarray, other: np.ndarray, size: int) -> np.ndarray:
    """The cells that complete a five, or else those that block one, or else all empty ones.

    `own` and `other` are the stones of the two sides. They and the result are bool (B, N·N).
    """
    empty = ~(own | other)
    wins, blocks = _in_fours(own, size) & empty, _in_fours(other, size) & empty
    forced = np.where(wins.any(axis=1, keepdims=True), wins, blocks)
    return np.where(forced.any(axis=1, keepdims=True), forced, empty)


def _in_fours(stones: np.ndarray, size: int) -> np.ndarray:
    """The cells of every line that has four of these stones."""
    lines = lines_of_five(size)
    boards, fours = np.nonzero(stones[:, lines].sum(axis=2) == 4)
    cells = np.zeros_like(stones)
    cells[boards[:, None], lines[fours]] = True
    return cells
