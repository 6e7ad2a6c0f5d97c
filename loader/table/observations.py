"""Observations: a network's inputs as a user's program gave them, in place of boards.

They are one column, whose name says how to read it. The positions' boards are then empty.

| Given | With the board's axes last | Otherwise |
|---|---|---|
| Numbers | `cells-inputs` | `inputs` |
| Booleans, as uint8 (n, bytes) with the lowest bit first | `inputs-planes-3` | `inputs-bits-2x5` |

The name of bits ends with their shape, without the board's axes. Those axes are stored in the
board's own frame, so that they turn as every other column does.
"""

import math
from dataclasses import dataclass

import numpy as np

from loader.errors import DataError
from loader.games import WHITE, Game
from loader.table.positions import Arrays, Positions
from loader.table.schema import INPUTS, ColumnType, ColumnTypes, Role, Turns, column

_PLANES, _BITS = f"{INPUTS}-planes-", f"{INPUTS}-bits-"


@dataclass(frozen=True)
class Observed:
    """How a table holds its observations."""

    name: str  # of the column
    shape: tuple[int, ...]  # of one position's
    dtype: str  # "bool" if they are stored as bits
    is_on_board: bool  # whether the last two axes are the board's

    @property
    def is_packed(self) -> bool:
        return self.dtype == "bool"

    def values(self, table: Positions) -> np.ndarray:
        """(n, *shape), in the board's own frame."""
        if not self.is_packed:
            return table[self.name]
        flags = np.unpackbits(table[self.name], 1, math.prod(self.shape), "little")
        return flags.view(np.bool_).reshape(-1, *self.shape)

    def as_given(self, table: Positions, game: Game) -> np.ndarray:
        """(n, *shape), as each mover sees them."""
        values = self.values(table)
        if not (self.is_on_board and game.white_view):
            return values
        return _taken_for_white(values, table["to_play"], np.argsort(game.white_view[0]))


def observed(types: ColumnTypes, game: Game) -> Observed | None:
    """None for a table of boards."""
    name = next((name for name in types if column(name).role is Role.INPUTS), None)
    if name is None:
        return None
    held = types[name]
    if not name.startswith((_PLANES, _BITS)):
        return Observed(name, held.shape, held.dtype, column(name).turns is Turns.CELLS)
    is_on_board, lengths = name.startswith(_PLANES), name.rpartition("-")[2].split("x")
    shape = (*map(int, filter(str.isdecimal, lengths)), *(game.shape if is_on_board else ()))
    if held != bits_type(shape):  # Kernels do not check bounds.
        raise DataError(f"The column {name} is damaged: it does not have a bit for each value.")
    return Observed(name, shape, "bool", is_on_board)


def bits_type(shape: tuple[int, ...]) -> ColumnType:
    return ColumnType("uint8", (math.ceil(math.prod(shape) / 8),))


def observation_column(values: np.ndarray, game: Game) -> Arrays:
    """The column for (n, ...) observations in the board's own frame."""
    is_on_board = has_board_axes(values, game)
    if values.dtype != np.bool_:
        return {Turns.CELLS.value + INPUTS if is_on_board else INPUTS: values}
    start, axes = (_PLANES, values.shape[1:-2]) if is_on_board else (_BITS, values.shape[1:])
    bits = np.packbits(values.reshape(len(values), -1), 1, "little")
    return {start + "x".join(map(str, axes)): bits}


def has_board_axes(values: np.ndarray, game: Game) -> bool:
    return values.shape[1:][-2:] == game.shape


def in_own_frame(given: np.ndarray, to_play: np.ndarray, game: Game) -> np.ndarray:
    """The inverse of `Observed.as_given`."""
    if not (has_board_axes(given, game) and game.white_view):
        return given
    return _taken_for_white(given, to_play, game.white_view[0])


def _taken_for_white(values: np.ndarray, to_play: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """A copy of (n, ..., H, W), in which White's cells come from the (H·W,) `origins`."""
    cells, is_white = values.reshape(len(values), -1, len(origins)).copy(), to_play == WHITE
    cells[is_white] = cells[is_white][..., origins]
    return cells.reshape(values.shape)
