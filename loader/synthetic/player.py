"""A simple threat-based Gomoku player, which labels the synthetic corpus.

Its state is two arrays. `board` is uint8 (225,), with 0 for empty, 1 for Black and 2 for White.
`lines` is int32 (225, 4). For each cell and each of the four directions, it holds the four cells on
either side as a base-4 number of eight digits, in which 3 means off the board.

`worth_table` scores every such number, by the stones in each run of five cells that could still
become five in a row. The player takes the cell whose four lines have the highest total.
"""

import functools

import numpy as np

from loader.compiled import kernel

SIZE = 15
CELLS = SIZE * SIZE
BLACK, WHITE, _WALL = 1, 2, 3
FOUR, FIVE = 2_000, 1_000_000  # the worth of making four, and five, in a row

_STEPS = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])  # the four directions
_REACH = np.array([-4, -3, -2, -1, 1, 2, 3, 4])  # for each digit of a line, its cell's distance
# The worth of adding to one's own run, and of blocking the opponent's, by the stones that it has.
_ATTACK = np.array([1, 12, 150, FOUR, FIVE])
_DEFENCE = np.array([0, 6, 70, 700, FIVE // 10])


@functools.cache
def worth_table() -> np.ndarray:
    """int32 (2, 4**8): the worth of a line to Black, and to White."""
    neighbours = (np.arange(4**8)[:, None] >> (2 * np.arange(8))) & 3  # (4**8, 8): the digits
    worth = np.zeros((2, 4**8), np.int32)
    for start in range(5):
        run = neighbours[:, start : start + 4]  # With the cell itself, these are five in a row.
        for colour in (BLACK, WHITE):
            is_open = ((run == colour) | (run == 0)).all(axis=1)
            stones = (run == colour).sum(axis=1)
            own, opponent = (0, 1) if colour == BLACK else (1, 0)
            worth[own] += np.where(is_open, _ATTACK[stones], 0)
            worth[opponent] += np.where(is_open, _DEFENCE[stones], 0)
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
    """Return the best empty cell and its worth. `worth` is the mover's row of `worth_table`."""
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
    """Whether playing on `cell` wins. `worth` is the mover's row of `worth_table`."""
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
