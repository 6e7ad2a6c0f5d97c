"""Giving the cells and moves of a whole table other numbers, to turn it or to pad it.

This is the plain way. A feed turns its samples with kernels of its own, as it makes a batch.
"""

from dataclasses import dataclass, replace

import numpy as np

from loader.games import WHITE, Game
from loader.games.game import Orientations
from loader.table.layouts import layout_of
from loader.table.positions import Positions, index_dtype
from loader.table.schema import ColumnType, ColumnTypes, Turns, column


def renumbered(
    table: Positions, maps: Orientations, symmetry: np.ndarray, shape: tuple[int, int], moves: int
) -> Positions:
    """The table with its labels and extras renumbered. Its history stays as it is.

    Args:
        symmetry: uint8 (n,): which of `maps` each position takes, for its side to move.
        shape, moves: The board and the number of moves that the maps lead to.
    """
    side = (table["to_play"] == WHITE).view(np.uint8)
    columns = {}
    for name, values in table.columns.items():
        described = column(name)
        if described.holds_moves:
            columns[name] = _moves(table, name, maps, symmetry).astype(index_dtype(moves))
        elif described.turns is Turns.CELLS:
            flat = values.reshape(*values.shape[:-2], -1)
            placed = _placed(flat, maps.cells, side, symmetry, shape[0] * shape[1])
            columns[name] = placed.reshape(*values.shape[:-2], *shape)
        elif described.turns is Turns.MOVES:
            columns[name] = _placed(values, maps.moves, side, symmetry, moves)
        elif described.move_bits:
            flags = np.unpackbits(values, 1, maps.moves.shape[2], "little")
            placed = _placed(flags, maps.moves, side, symmetry, moves)
            columns[name] = np.packbits(placed, 1, "little")
    return table.with_columns(**columns)


def entry_places(table: Positions, name: str) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a ragged column: its position's row, and its step. Both are int (e,)."""
    described = column(name)
    assert described.lengths
    rows = np.repeat(np.arange(len(table)), table[described.lengths])
    return rows, table[described.steps] if described.steps else np.zeros_like(rows)


def _moves(table: Positions, name: str, maps: Orientations, symmetry: np.ndarray) -> np.ndarray:
    """A column of moves, each renumbered for the side that makes it. With no side, it is 0."""
    described, values = column(name), table[name]
    sides = table[described.sides].reshape(len(table), -1)
    if described.lengths:
        rows, steps = entry_places(table, name)
        sides, symmetry = sides[rows, steps], symmetry[rows]
    else:
        symmetry = symmetry[:, None]
    turned = maps.moves[(sides == WHITE).view(np.uint8), symmetry, values.reshape(sides.shape)]
    return np.where(sides != 0, turned, 0).reshape(values.shape)


def _placed(
    values: np.ndarray, maps: np.ndarray, side: np.ndarray, symmetry: np.ndarray, length: int
) -> np.ndarray:
    """Move the items of the last axis of `values` (n, ..., w) to their places among `length`."""
    placed = np.zeros((*values.shape[:-1], length), values.dtype)
    which = side.astype(np.int64) * maps.shape[1] + symmetry
    for number in np.unique(which).tolist():
        rows = np.flatnonzero(which == number)
        places = maps[divmod(number, maps.shape[1])][: values.shape[-1]]
        part = np.zeros((len(rows), *placed.shape[1:]), values.dtype)
        part[..., places] = values[rows]
        placed[rows] = part
    return placed


@dataclass(frozen=True)
class Padding:
    """Lays the positions of `game` at [0, 0] of the larger board of `frame`."""

    game: Game
    frame: Game

    def types(self, types: ColumnTypes) -> dict[str, ColumnType]:
        """The types of a table's columns once it is padded."""
        frame, padded = self.frame, dict(types)
        for name, held in types.items():
            described = column(name)
            if described.holds_moves:
                padded[name] = replace(held, dtype=np.dtype(index_dtype(frame.num_moves)).name)
            elif described.turns is Turns.CELLS:
                padded[name] = replace(held, shape=(*held.shape[:-2], *frame.shape))
            elif described.turns is Turns.MOVES:
                padded[name] = replace(held, shape=(*held.shape[:-1], frame.num_moves))
            elif described.move_bits:
                padded[name] = replace(held, shape=((frame.num_moves + 7) // 8,))
        return padded | layout_of(frame).history_types()

    def table(self, table: Positions) -> Positions:
        cells, moves = self.game.places_in(self.frame)
        maps = Orientations(np.tile(cells, (2, 1, 1)), np.tile(moves, (2, 1, 1)))
        history = layout_of(self.game).moved(table, cells, self.frame)
        unturned = np.zeros(len(table), np.uint8)
        table = renumbered(table, maps, unturned, self.frame.shape, self.frame.num_moves)
        return table.with_columns(**history)
