"""Turning a table's columns with the board, for batches, exports and the search for duplicates.

Each position has a *symmetry*, uint8 (n,). With its side to move, that picks one of the
`Orientations`, which say where each cell and each move goes. `layouts` turns the history by the
same tables, as it expands it.
"""

import functools
import math

import numpy as np
from numpy import uint64

from loader.compiled import count_bits, kernel, lowest_bit
from loader.games import WHITE
from loader.games.game import Orientations
from loader.table.observations import Observed
from loader.table.positions import Positions, as_words, index_dtype
from loader.table.schema import Turns, column

_NO_STEPS = np.empty(0, np.uint8)


class Turning:
    """Turns each kind of column by one game's `maps`.

    Attributes:
        cells_stay, moves_stay: Whether no symmetry and no side moves any.
    """

    def __init__(self, maps: Orientations) -> None:
        self.maps, self.num_moves = maps, maps.moves.shape[2]
        self.cells_stay = bool((maps.cells == np.arange(maps.cells.shape[2])).all())
        self.moves_stay = bool((maps.moves == np.arange(self.num_moves)).all())

    @functools.cached_property
    def inverse(self) -> Orientations:
        """uint16 tables that say where each cell and each move comes from."""
        return Orientations(*(np.argsort(maps).astype(np.uint16) for maps in self.maps))

    def moves(self, table: Positions, name: str, symmetry: np.ndarray) -> np.ndarray:
        """A column of moves as int64, each renumbered for the side that makes it."""
        values, sides = table[name], _sides(table, name)
        if column(name).lengths:  # Each entry is turned as a position of its own.
            rows, steps = entry_places(table, name)
            sides, symmetry = sides[rows, steps][:, None], symmetry[rows]
        turned = _turned(values.reshape(sides.shape), sides, symmetry, self.maps.moves)
        return turned.reshape(values.shape)

    def items(
        self,
        values: np.ndarray,
        turns: Turns,
        to_play: np.ndarray,
        symmetry: np.ndarray,
        dtype: np.dtype,
    ) -> np.ndarray:
        """Turn a value for each cell (n, ..., H, W) or move (n, ..., num_moves), into `dtype`."""
        if turns is Turns.CELLS:
            origins, width = self.inverse.cells, math.prod(values.shape[-2:])
        else:
            origins, width = self.inverse.moves, self.num_moves
        if values.dtype == np.float16:  # Numba does not have it.
            values = values.astype(np.float32)
        turned = np.empty(values.shape, dtype)
        _take(turned.ravel(), values.ravel(), to_play, symmetry, origins, width)
        return turned

    def flags(self, bits: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray) -> np.ndarray:
        """Turn uint8 (n, bytes), with a bit for each move, into bool (n, num_moves)."""
        if self.moves_stay:
            return np.unpackbits(bits, 1, self.num_moves, "little").view(np.bool_)
        return _unpacked(bits, to_play, symmetry, self.maps.moves)

    def of_bits(self, seen: Observed) -> "Turning":
        """One whose "moves" are the values of these observations, so that `flags` turns them."""
        places = np.arange(math.prod(seen.shape), dtype=np.int32)[None, None]
        if seen.is_on_board:
            area = math.prod(seen.shape[-2:])
            places = places - places % area + self.maps.cells[..., places[0, 0] % area]
        return Turning(Orientations(self.maps.cells, np.ascontiguousarray(places)))


def renumbered(table: Positions, maps: Orientations, symmetry: np.ndarray) -> Positions:
    """The table with its labels and extras turned, in their stored form. Its history stays."""
    turning, to_play, columns = Turning(maps), table["to_play"], {}
    for name, values in table.columns.items():
        described = column(name)
        if described.holds_moves:
            moves = turning.moves(table, name, symmetry)
            columns[name] = moves.astype(index_dtype(turning.num_moves))
        elif described.move_bits:
            columns[name] = np.packbits(turning.flags(values, to_play, symmetry), 1, "little")
        elif described.turns is not Turns.NO:
            words = as_words(values)
            turned = turning.items(words, described.turns, to_play, symmetry, words.dtype)
            columns[name] = turned.view(values.dtype)
    return table.with_columns(**columns)


def densified(
    table: Positions, name: str, move_maps: np.ndarray, symmetry: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """A column that is stored for some moves only, such as the policy, with zeros for the others.

    The result is (n, num_moves), or (n, K, num_moves) if its entries belong to K steps.
    """
    described = column(name)
    assert described.indexed_by and described.lengths
    of_moves = column(described.indexed_by)
    dense = np.empty((*table[of_moves.sides].shape, move_maps.shape[2]), dtype)
    _scatter(
        dense.reshape(len(table), -1),
        table[name],
        described.scale,
        table[described.indexed_by],
        table[of_moves.steps] if of_moves.steps else _NO_STEPS,
        table[described.lengths],
        _sides(table, described.indexed_by),
        symmetry,
        move_maps,
    )
    return dense


def entry_places(table: Positions, name: str) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a ragged column: its position's row, and its step. Both are int (e,)."""
    described = column(name)
    assert described.lengths
    rows = np.repeat(np.arange(len(table)), table[described.lengths])
    return rows, table[described.steps] if described.steps else np.zeros_like(rows)


def _sides(table: Positions, name: str) -> np.ndarray:
    """int8 (n, steps): which side makes the moves that this column holds."""
    return table[column(name).sides].astype(np.int8, copy=False).reshape(len(table), -1)


@kernel
def _scatter(
    dense: np.ndarray,
    values: np.ndarray,
    scale: float,
    moves: np.ndarray,
    steps: np.ndarray,
    lengths: np.ndarray,
    sides: np.ndarray,
    symmetry: np.ndarray,
    move_maps: np.ndarray,
) -> None:
    """Fill `dense` (B, steps × num_moves) with zeros, and put each entry's value at its move.

    `values`, `moves` and any `steps` have an item for each entry, and sample i owns the next
    `lengths[i]`. Unsigned indices spare Numba its check for negative ones.
    """
    entry = uint64(0)
    for i in range(len(dense)):
        for item in range(dense.shape[1]):
            dense[i, item] = 0
        for _ in range(np.int64(lengths[i])):
            step = steps[entry] if len(steps) else np.uint8(0)
            move = move_maps[np.uint8(sides[i, step] == WHITE), symmetry[i], moves[entry]]
            dense[i, uint64(step * move_maps.shape[2] + move)] += values[entry] * scale
            entry += uint64(1)


@kernel
def _take(
    turned: np.ndarray,
    values: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    origins: np.ndarray,
    width: int,
) -> None:
    """Fill `turned` from `values`, both (n, ..., width) made flat, by a table of `inverse`."""
    each = len(values) // len(to_play)
    for i in range(len(to_play)):
        side, s = np.uint8(to_play[i] == WHITE), symmetry[i]
        for first in range(i * each, (i + 1) * each, width):
            for item in range(width):
                turned[uint64(first + item)] = values[uint64(first + origins[side, s, item])]


@kernel
def _unpacked(
    bits: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    """Unpack uint8 (B, bytes), with a bit for each move, to bool (B, num_moves) by symmetry."""
    moves = move_maps.shape[2]
    flags = np.empty((len(bits), moves), np.bool_)
    for i in range(len(bits)):
        # Either most moves are legal or few are, so only the exceptions are visited.
        side, ones = np.uint8(to_play[i] == WHITE), 0
        for byte in range(bits.shape[1]):
            ones += count_bits(uint64(bits[i, byte]))
        usual = 2 * ones > moves
        for move in range(moves):
            flags[i, move] = usual
        for start in range(0, bits.shape[1], 8):
            word = uint64(0)
            for byte in range(min(8, bits.shape[1] - start)):
                word |= uint64(bits[i, uint64(start + byte)]) << uint64(8 * byte)
            word = ~word if usual else word
            while word:
                move = 8 * start + lowest_bit(word)
                if move >= moves:
                    break
                flags[i, uint64(move_maps[side, symmetry[i], uint64(move)])] = not usual
                word &= word - uint64(1)
    return flags


@kernel
def _turned(
    moves: np.ndarray, sides: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    """Return int64 (n, steps): each move's number under its sample's symmetry, or 0 for no move."""
    turned = np.empty(moves.shape, np.int64)
    for i in range(len(moves)):
        for step in range(moves.shape[1]):
            move = move_maps[np.uint8(sides[i, step] == WHITE), symmetry[i], moves[i, step]]
            turned[i, step] = move if sides[i, step] else 0
    return turned
