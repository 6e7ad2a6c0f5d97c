"""A simple threat-based Gomoku player, which labels the synthetic corpus.

For each cell and direction, the eight neighbours on that line are kept as one base-4 number. A
table gives what playing there is worth, from the runs of five that the other side has not spoilt.
"""

import functools

import numpy as np

from loader.compiled import kernel

SIZE = 15
CELLS = SIZE * SIZE
BLACK, WHITE, _WALL = 1, 2, 3
FOUR, FIVE = 2_000, 1_000_000  # what making one is worth

_STEPS = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])
_REACH = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
_ATTACK = np.array([1, 12, 150, FOUR, FIVE])  # by the stones that a run already has
_DEFENCE = np.array([0, 6, 70, 700, FIVE // 10])


@functools.cache
def worth_table() -> np.ndarray:
    """int32 (2, 4**8): the worth of a line to Black, and to White."""
    neighbours = np.arange(4**8)[:, None] >> 2 * np.arange(8) & 3
    worth = np.zeros((2, 4**8), np.int32)
    for start in range(5):
        run = neighbours[:, start : start + 4]
        for colour in (BLACK, WHITE):
            is_open = ((run == colour) | (run == 0)).all(axis=1)
            stones = (run == colour).sum(axis=1)
            worth[colour - 1] += is_open * _ATTACK[stones]
            worth[2 - colour] += is_open * _DEFENCE[stones]
    return worth


@kernel
def empty_lines() -> np.ndarray:
    """int32 (225, 4): the lines through each cell of an empty board."""
    lines = np.zeros((CELLS, 4), np.int32)
    for cell in range(CELLS):
        for direction in range(4):
            for digit in range(8):
                if neighbour(cell, direction, _REACH[digit]) < 0:
                    lines[cell, direction] |= _WALL << 2 * digit
    return lines


@kernel
def neighbour(cell: int, direction: int, distance: int) -> int:
    """The cell that far along a line, or −1 off the board."""
    x = cell // SIZE + _STEPS[direction, 0] * distance
    y = cell % SIZE + _STEPS[direction, 1] * distance
    return x * SIZE + y if 0 <= x < SIZE and 0 <= y < SIZE else -1


@kernel
def toggle(board: np.ndarray, lines: np.ndarray, cell: int, colour: int) -> None:
    """Place a stone on an empty cell, or take the same stone back."""
    board[cell] ^= colour
    for direction in range(4):
        for digit in range(8):
            other = neighbour(cell, direction, -_REACH[digit])
            if other >= 0:
                lines[other, direction] ^= colour << 2 * digit


@kernel
def best_move(board: np.ndarray, lines: np.ndarray, worth: np.ndarray) -> tuple[int, int]:
    """The empty cell of most worth, by one row of `worth_table`, and that worth."""
    best, most = -1, -1
    for cell in range(CELLS):
        if not board[cell]:
            value = 0
            for direction in range(4):
                value += worth[np.uint64(lines[cell, direction])]
            if value > most:
                best, most = cell, value
    return best, most


@kernel
def makes_five(lines: np.ndarray, worth: np.ndarray, cell: int) -> bool:
    value = 0
    for direction in range(4):
        value += worth[lines[cell, direction]]
    return value >= FIVE


@kernel
def nearby_cells(board: np.ndarray) -> np.ndarray:
    """The empty cells one or two steps from a stone, along any of the eight directions."""
    near = np.zeros(CELLS, np.bool_)
    for cell in np.flatnonzero(board):
        for direction in range(4):
            for distance in (-2, -1, 1, 2):
                other = neighbour(cell, direction, distance)
                if other >= 0 and not board[other]:
                    near[other] = True
    return np.flatnonzero(near)
