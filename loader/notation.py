"""Gomoku positions as text, for inference and for programs written around the divided dataset."""

from collections.abc import Iterable

import numpy as np

from loader.dataset.schema import HISTORY_LENGTH
from loader.errors import UsageError, check_int
from loader.games import BLACK, WHITE
from loader.games.cells import MAX_SIZE, cell_name, checked_cell, named_cell
from loader.readers.divided.parse import EMPTY_LINE, SIZE
from loader.readers.divided.rows import board_lines, stones_of

Board = list[list[int]]  # [letter][number − 1]: 1 Black, −1 White, 0 empty


def board_str2steps(board: str) -> str:
    """A row's board as moves such as "h8_h7", as the dataset's publisher lists them.

    Each colour's stones come in order of number, then letter, alternating from Black. This is NOT
    the order of play, so history made from it would be invented.
    """
    black, white = _stones(board)
    if len(black) - len(white) not in (0, 1):
        raise UsageError(f"{len(black)} black and {len(white)} white stones cannot alternate.")
    steps = black + white
    steps[::2], steps[1::2] = black, white
    return "_".join(map(cell_name, steps))


def steps2board_str(steps: str | Iterable[str | int]) -> str:
    """The board, as a row spells it, after moves such as "h8_h7" that alternate from Black."""
    lines = [EMPTY_LINE] * SIZE
    for turn, cell in enumerate(_cells(steps, SIZE)):
        letter, number = divmod(cell, SIZE)
        lines[number] ^= (1 if turn % 2 else 2) << 2 * letter
    return ",".join(map(str, lines))


def history_from_board(board: str) -> list[Board]:
    """The history that `encode` takes, from a row or its board: the present board alone."""
    cells = np.zeros(SIZE * SIZE, np.int8)
    black, white = _stones(board)
    cells[black], cells[white] = BLACK, WHITE
    return [cells.reshape(SIZE, SIZE).tolist()]


def history_from_moves(moves: str | Iterable[str | int], board_size: int = SIZE) -> list[Board]:
    """The history that `encode` takes, from Gomoku moves in the order of play, Black's first.

    `moves` is text such as "h8_h7", or names, or cell numbers. After an even count, Black plays.
    It knows no captures or flips, so it is for Gomoku alone. `encode_moves` serves every game.
    """
    cells = np.zeros(check_int("board_size", board_size, 1, MAX_SIZE) ** 2, np.int8)
    history = [cells.copy()]
    for turn, cell in enumerate(_cells(moves, board_size)):
        cells[cell] = WHITE if turn % 2 else BLACK
        history = [cells.copy(), *history[: HISTORY_LENGTH - 1]]
    return [board.reshape(board_size, board_size).tolist() for board in history]


def _stones(board: str) -> tuple[list[int], list[int]]:
    if not isinstance(board, str):
        raise UsageError(f"board must be a row's text, not a {type(board).__name__}.")
    try:
        return stones_of(board_lines([f.strip() for f in board.partition(":")[0].split(",")]))
    except UsageError as error:
        raise UsageError(f"This is not a board of 15 numbers and commas: {error}.") from None


def _cells(moves: str | Iterable[str | int], size: int) -> list[int]:
    if not isinstance(moves, Iterable):
        raise UsageError(f'moves must be text such as "h8_h7", or a list, not {moves!r}.')
    listed = moves.replace("_", " ").split() if isinstance(moves, str) else list(moves)
    cells: dict[int, None] = {}
    for move in listed:
        cell = named_cell(move, size) if isinstance(move, str) else checked_cell(move, size)
        if cell in cells:
            raise UsageError(f"Move {cell_name(cell, size)} is played twice.")
        cells[cell] = None
    return list(cells)
