"""Turning a table's columns with the board, for batches, exports and the search for duplicates.

Each position has a *symmetry*, uint8 (n,). With its side to move, that picks one of the
`Orientations`, which say where each cell and each move goes. `layouts` turns the history by the
same tables, as it expands it.
"""

import functools
import math

import numpy as np
from numpy import uint64

from loader.compiled import (
    HAS_AVX512,
    copy_items,
    count_bits,
    kernel,
    lowest_bit,
    pick_bits,
    spread_bits,
)
from loader.games import WHITE
from loader.games.game import Orientations
from loader.table.observations import Observed
from loader.table.positions import Positions, as_words, index_dtype
from loader.table.schema import Turns, column

_NO_STEPS = np.empty(0, np.uint8)
_WORD = 64  # bits
_MOST_PICKED = 512 if HAS_AVX512 else 0  # bits, from which `pick_bits` can choose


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
        ones = np.ones(len(bits), np.uint8)
        return unpacked(bits[:, None], ones, to_play, symmetry, self.maps.moves)[:, 0].view(
            np.bool_
        )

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


def unpacked(
    bits: np.ndarray, ones: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, maps: np.ndarray
) -> np.ndarray:
    """Turn uint8 (n, L, bytes) into uint8 (n, L, m), with a byte for each of m cells or moves.

    L is 1, or 2 for Black's bits and White's, of which the mover's then come first.

    Args:
        ones: uint8 (n,): what each position's set bits become.
        maps: int (2, symmetries, m): one of the `Orientations`.
    """
    unpack = _unpacked_in_vectors if maps.shape[2] <= _MOST_PICKED else _unpacked_singly
    result: np.ndarray = unpack(np.ascontiguousarray(bits), ones, to_play, symmetry, maps)
    return result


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
    entry, (_, symmetries, width) = uint64(0), move_maps.shape
    maps, worth = move_maps.ravel(), dense.dtype.type(scale)
    for i in range(len(dense)):
        for item in range(dense.shape[1]):
            dense[i, item] = 0
        step, side, s = 0, sides[i, 0], symmetry[i]
        for _ in range(np.int64(lengths[i])):
            if len(steps):
                step, side = steps[entry], sides[i, steps[entry]]
            move = maps[uint64((np.int64(side == WHITE) * symmetries + s) * width + moves[entry])]
            dense[i, uint64(step * width + move)] += dense.dtype.type(values[entry]) * worth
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
def _unpacked_in_vectors(
    bits: np.ndarray, ones: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, maps: np.ndarray
) -> np.ndarray:
    """It goes 64 items at a time, so every array has room for more. The next row overwrites it."""
    (positions, layers, width), (_, symmetries, items) = bits.shape, maps.shape
    origins = np.zeros(maps.size + _WORD, np.uint16)
    for row, places in enumerate(np.ascontiguousarray(maps).reshape(-1, items)):
        for item in range(items):
            origins[uint64(row * items + places[item])] = item
    source = np.empty(bits.size + _WORD, np.uint8)
    copy_items(source, 0, bits.ravel(), 0, bits.size)
    result = np.empty(positions * layers * items + _WORD, np.uint8)
    for i in range(positions):
        side = np.int64(to_play[i] == WHITE)
        first = (side * symmetries + np.int64(symmetry[i])) * items
        for layer in range(layers):
            start = (i * layers + (layer ^ side & layers - 1)) * width
            for item in range(0, items, _WORD):
                word = pick_bits(source, start, origins, first + item)
                spread_bits(result, (i * layers + layer) * items + item, word, ones[i])
    return result[:-_WORD].reshape(positions, layers, items)


@kernel
def _unpacked_singly(
    bits: np.ndarray, ones: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, maps: np.ndarray
) -> np.ndarray:
    """Mostly either few bits are set or nearly all are, so it visits only the exceptions."""
    (positions, layers, width), items = bits.shape, maps.shape[2]
    result, source = np.zeros((positions, layers, items), np.uint8), bits.ravel()
    words = np.zeros((width + 7) // 8, np.uint64)
    as_bytes = words.view(np.uint8)
    for i in range(positions):
        side, s = np.uint8(to_play[i] == WHITE), symmetry[i]
        for layer in range(layers):
            copy_items(
                as_bytes, 0, source, (i * layers + (layer ^ side & layers - 1)) * width, width
            )
            count = 0
            for number in range(len(words)):
                count += count_bits(words[number])
            usual = ones[i] if 2 * count > items else np.uint8(0)
            unusual = ones[i] ^ usual
            for item in range(items if usual else 0):
                result[i, layer, item] = usual
            for number in range(len(words)):
                word = ~words[number] if usual else words[number]
                while word:
                    bit = _WORD * number + lowest_bit(word)
                    if bit >= items:
                        break
                    result[i, layer, uint64(maps[side, s, uint64(bit)])] = unusual
                    word &= word - uint64(1)
    return result


@kernel
def _turned(
    moves: np.ndarray, sides: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    """Return int64 (n, steps): each move's number under its sample's symmetry, or 0 for no move."""
    turned, (_, symmetries, width) = np.empty(moves.shape, np.int64), move_maps.shape
    maps = move_maps.ravel()
    for step in range(moves.shape[1]):
        for i in range(len(moves)):  # Sides are random, so no branch may depend on them.
            table = np.int64(sides[i, step] == WHITE) * symmetries + symmetry[i]
            turned[i, step] = maps[uint64(table * width + moves[i, step])] * (sides[i, step] != 0)
    return turned
