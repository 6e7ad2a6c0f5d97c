"""The two ways in which raw history is stored, and the *history bits* that both expand to.

A position's history bits are uint8 (2, K·H·W): a byte for each side (0 the player to move, 1 the
opponent), kind of piece and cell. Its bit t says that the side had such a piece there t moves ago.
Unknown boards have zero bits. Every encoding starts from these, so none depends on how a game is
stored. Each kind is a layer of further cells, so the kernels here know nothing of kinds.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numba import carray
from numpy import uint64

from loader.compiled import copy_items, helper, inlined, kernel, lowest_bit, pointer_to, test_bytes
from loader.games import BLACK, Game, rules_of
from loader.table.addresses import Blocks, Slots, offset_at
from loader.table.positions import Arrays, Positions, index_dtype
from loader.table.schema import HISTORY_LENGTH, ColumnType
from loader.table.turning import unpacked

# For each depth, the history bits of a stone that is on all known boards.
_KNOWN_AGES = np.array([(2 << depth) - 1 for depth in range(HISTORY_LENGTH)], np.uint8)


def cell_bits(game: Game) -> int:
    """How many bits of an entry of `ChangesLayout` hold its cell."""
    return 10 if game.layer_cells <= 1 << 10 else 16


class Layout(ABC):
    """What the columns `count`, `cells`, `depth` and `board` mean for one game."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.unturned = game.orientations(with_views=False).cells[:, :1].copy()

    @abstractmethod
    def history_types(self) -> dict[str, ColumnType]:
        """The types of those columns that depend on the size of the board."""

    @abstractmethod
    def moved(self, table: Positions, places: np.ndarray, frame: Game) -> Arrays:
        """Those columns for another board, on which the cells have the int16 (K·H·W,) `places`."""

    @abstractmethod
    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        """The history of the turns `at` of replays laid end to end; `turn` counts in each game."""

    @abstractmethod
    def largest_values(self) -> dict[str, int]:
        """For those columns whose values must not pass one, if the history is to fit the board."""

    @abstractmethod
    def is_valid(self, blocks: Blocks, slots: Slots) -> bool:
        """Whether the history also fits the board in all other ways that the kernels assume."""

    @abstractmethod
    def stones(self, table: Positions) -> np.ndarray:
        """(n,): how many are on the present board."""

    @abstractmethod
    def has_full_history(self, table: Positions) -> np.ndarray:
        """bool (n,): whether all eight boards are known, or all since the game began."""

    @abstractmethod
    def history_bits(self, table: Positions, symmetry: np.ndarray, maps: np.ndarray) -> np.ndarray:
        """uint8 (n, 2, K·H·W), by each one's uint8 (n,) symmetry of `Orientations.cells`."""

    def stone_bits(self, table: Positions, count: int) -> np.ndarray:
        """uint64 (n, count, 2, words): the newest boards, as `Rules.legal` takes them."""
        return stone_bits_of(history_bits(table, self.game), count)


class MovesLayout(Layout):
    """For games in which stones stay: `cells` is the stones, oldest first, in alternating colours.

    The newest is the opponent's. Only the last `depth` are known to be in the order of play.
    """

    def history_types(self) -> dict[str, ColumnType]:
        return {"cells": ColumnType(np.dtype(index_dtype(self.game.num_cells)).name)}

    def moved(self, table: Positions, places: np.ndarray, frame: Game) -> Arrays:
        return {"cells": places.astype(index_dtype(frame.num_cells)).take(table["cells"])}

    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        dtype = index_dtype(self.game.num_cells)
        ends = np.cumsum(turn)
        cells = moves[np.arange(ends[-1]) + np.repeat(at - ends, turn)].astype(dtype)
        depth = np.minimum(turn, 255).astype(np.uint8)
        return Positions({"count": turn.astype(dtype), "cells": cells, "depth": depth})

    def largest_values(self) -> dict[str, int]:
        return {"cells": self.game.num_cells - 1, "count": self.game.num_cells}

    def is_valid(self, blocks: Blocks, slots: Slots) -> bool:
        return True

    def stones(self, table: Positions) -> np.ndarray:
        return table["count"]

    def has_full_history(self, table: Positions) -> np.ndarray:
        return table["depth"] >= np.minimum(table["count"], HISTORY_LENGTH - 1)

    def history_bits(self, table: Positions, symmetry: np.ndarray, maps: np.ndarray) -> np.ndarray:
        columns = (table[name] for name in ("cells", "count", "depth", "to_play"))
        return _bits_from_moves(*columns, symmetry, maps)


class ChangesLayout(Layout):
    """For games with captures or flips: the present board as bits, and what changed before it.

    `board` is Black's bits, then White's, each in whole bytes with the lowest bit first. An entry
    of `cells` is cell | colour << 10 | age << 11, with colour 0 for Black. It says that the board
    `age` moves ago differs from the next newer one in that colour's stone on that cell. Entries
    are uint16. With more than 1,024 cells in all layers they are uint32, and shift by 16 and 17.
    """

    def __init__(self, game: Game) -> None:
        super().__init__(game)
        self._shift = cell_bits(game)
        self._entry = np.dtype(np.uint16 if self._shift == 10 else np.uint32)
        self._side_bytes = math.ceil(game.layer_cells / 8)

    def history_types(self) -> dict[str, ColumnType]:
        board = ColumnType("uint8", (2 * self._side_bytes,))
        return {"cells": ColumnType(self._entry.name), "board": board}

    def moved(self, table: Positions, places: np.ndarray, frame: Game) -> Arrays:
        types = layout_of(frame).history_types()
        cells = np.empty(len(table["cells"]), types["cells"].dtype)
        board = np.zeros((len(table), *types["board"].shape), np.uint8)
        _move_changes(cells, table["cells"], cell_bits(frame), self._shift, places)
        _move_boards(board.reshape(2 * len(table), -1), table["board"].ravel(), places)
        return {"cells": cells, "board": board}

    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        packed = _packed(boards, self.game.piece_kinds)
        depth = np.minimum(turn, HISTORY_LENGTH - 1).astype(np.uint8)
        count, cells = _changes(packed, at, depth, self._shift, self._entry)
        return Positions({"count": count, "cells": cells, "depth": depth, "board": packed[at]})

    def largest_values(self) -> dict[str, int]:
        return {}

    def is_valid(self, blocks: Blocks, slots: Slots) -> bool:
        if any(slots.types[name] != held for name, held in self.history_types().items()):
            return False
        wanted = [slots.columns["board"], slots.columns["cells"], slots.offsets["count"]]
        addresses, area = blocks.addresses.take(wanted, axis=1), self.game.layer_cells
        return bool(_are_valid(addresses, blocks.size, area, self._shift, self._entry.type(0)))

    def stones(self, table: Positions) -> np.ndarray:
        return np.bitwise_count(table["board"]).sum(axis=1)

    def has_full_history(self, table: Positions) -> np.ndarray:
        if not self.game.has_lone_positions:  # All come from whole records.
            return np.ones(len(table), np.bool_)
        usual = rules_of(self.game).replay(np.empty(0, np.int64)).last_board
        is_full, lone = table["depth"] > 0, np.flatnonzero(table["depth"] == 0)
        is_full[lone] = (table["board"][lone] == _packed(usual[None], self.game.piece_kinds)).all(1)
        return np.asarray(is_full)

    def history_bits(self, table: Positions, symmetry: np.ndarray, maps: np.ndarray) -> np.ndarray:
        known, to_play = _KNOWN_AGES.take(table["depth"], mode="clip"), table["to_play"]
        board = table["board"].reshape(len(table), 2, self._side_bytes)
        bits = unpacked(board, known, to_play, symmetry, maps)
        changes = (table["cells"], table["count"], self._shift)
        _undo_changes(bits, *changes, known, to_play, symmetry, maps)
        return bits

    def stone_bits(self, table: Positions, count: int) -> np.ndarray:
        columns = (table[name] for name in ("cells", "board", "count", "depth", "to_play"))
        return _stones_from_changes(*columns, count, self._shift)


@functools.lru_cache(maxsize=64)
def layout_of(game: Game) -> Layout:
    return MovesLayout(game) if game.layout == "moves" else ChangesLayout(game)


def history_bits(table: Positions, game: Game, maps: np.ndarray | None = None) -> np.ndarray:
    """uint8 (n, 2, K·H·W): as the boards are stored, or by the first of `Orientations.cells`."""
    layout = layout_of(game)
    maps = layout.unturned if maps is None else maps
    return layout.history_bits(table, np.zeros(len(table), np.uint8), maps)


def boards(table: Positions, game: Game, maps: np.ndarray | None = None) -> np.ndarray:
    """int8 (n, 8, H, W), newest first: k for Black's kind k, −k for White's, and 0 for none."""
    ages = np.arange(HISTORY_LENGTH, dtype=np.uint8).reshape(-1, 1, 1)
    layers = history_bits(table, game, maps).reshape(len(table), 1, 2, game.piece_kinds, -1)
    signed = np.zeros((len(table), HISTORY_LENGTH, game.num_cells), np.int8)
    for kind in range(game.piece_kinds):
        bits = (layers[:, :, :, kind] >> ages & 1).view(np.int8)
        signed += (bits[:, :, 0] - bits[:, :, 1]) * np.int8(kind + 1)
    signed *= table["to_play"].astype(np.int8)[:, None, None]
    return signed.reshape(-1, HISTORY_LENGTH, *game.shape)


def stone_bits_of(history: np.ndarray, count: int) -> np.ndarray:
    """The newest `count` boards of history bits, as `Layout.stone_bits` gives them."""
    area = history.shape[2]
    stones = np.zeros((len(history), count, 2, 8 * math.ceil(area / 64)), np.uint8)
    for age in range(count):
        packed = np.packbits(history & (1 << age), axis=2, bitorder="little")
        stones[:, age, :, : packed.shape[2]] = packed
    return stones.view(np.uint64)


def known_boards(table: Positions) -> np.ndarray:
    """uint8 (n,): from 1 to 8."""
    return np.minimum(table["depth"], HISTORY_LENGTH - 1) + 1


@kernel
def bits_of_boards(boards: np.ndarray, to_play: np.ndarray, kinds: int) -> np.ndarray:
    """Turn int8 (n, T ≤ 8, H·W) boards, newest first, into uint8 (n, 2, K·H·W) history bits."""
    area = boards.shape[2]
    bits = np.zeros((len(boards), 2, kinds, area), np.uint8)
    for i in range(len(boards)):
        for kind in range(kinds):
            own = np.int8(to_play[i] * (kind + 1))
            for age in range(boards.shape[1]):
                for cell in range(area):
                    bits[i, 0, kind, cell] |= np.uint8(boards[i, age, cell] == own) << age
                    bits[i, 1, kind, cell] |= np.uint8(boards[i, age, cell] == -own) << age
    return bits.reshape(len(boards), 2, kinds * area)


@kernel
def _bits_from_moves(
    cells: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    maps: np.ndarray,
) -> np.ndarray:
    result = np.zeros((len(count), 2, maps.shape[2]), np.uint8)
    end = 0
    for i in range(len(count)):
        end += count[i]
        known = (2 << min(depth[i], HISTORY_LENGTH - 1)) - 1
        seen, mover = 0, np.uint8(to_play[i] != BLACK)
        for age in range(np.int64(count[i])):
            seen = (2 * seen + 1) & known
            cell = maps[mover, symmetry[i], cells[uint64(end - 1 - age)]]
            result[i, uint64(1 - (age & 1)), uint64(cell)] = seen
    return result


@inlined
def _change(entry: int, shift: int) -> tuple[Any, Any, Any]:
    """The cell, the colour and the age in an entry of `ChangesLayout`."""
    bits = np.int64(entry)
    return bits & (1 << shift) - 1, bits >> shift & 1, bits >> shift + 1


@kernel
def _undo_changes(
    bits: np.ndarray,
    cells: np.ndarray,
    count: np.ndarray,
    shift: int,
    known: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    maps: np.ndarray,
) -> None:
    """Correct the older boards in history `bits`, in which all `known` ones equal the present."""
    end = 0
    for i in range(len(count)):
        black_side, s, ages = np.uint8(to_play[i] != BLACK), symmetry[i], known[i]
        for entry in range(end, end + count[i] if ages > 1 else end):
            changed, colour, age = _change(cells[uint64(entry)], shift)
            cell = maps[black_side, s, uint64(changed)]
            bits[i, uint64(colour ^ black_side), uint64(cell)] ^= (0xFF << age) & ages
        end += count[i]


@kernel
def _stones_from_changes(
    cells: np.ndarray,
    board: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    to_play: np.ndarray,
    ages: int,
    shift: int,
) -> np.ndarray:
    width, stored = board.shape[1] // 2, board.ravel()
    words = (width + 7) // 8
    flat = np.zeros(len(count) * ages * 2 * words * 8, np.uint8)
    end = 0
    for i in range(len(count)):
        black_side = 0 if to_play[i] == BLACK else 1
        known = min(int(depth[i]) + 1, ages)
        for age in range(known):  # Every known board starts as a copy of the present one.
            for colour in range(2):
                at = ((i * ages + age) * 2 + (colour ^ black_side)) * words * 8
                copy_items(flat, at, stored, (2 * i + colour) * width, width)
        for entry in range(end, end + count[i] if known > 1 else end):
            cell, colour, changed_at = _change(cells[uint64(entry)], shift)
            for age in range(changed_at, known):
                at = ((i * ages + age) * 2 + (colour ^ black_side)) * words * 8
                flat[uint64(at + (cell >> 3))] ^= 1 << (cell & 7)
        end += count[i]
    return flat.view(np.uint64).reshape(len(count), ages, 2, words)


@kernel
def _packed(boards: np.ndarray, kinds: int) -> np.ndarray:
    """The column `board` for int8 (m, H·W) boards."""
    area = boards.shape[1]
    width = (kinds * area + 7) // 8
    packed = np.empty((len(boards), 2 * width), np.uint8)
    # A move changes few cells, so each board's bits are made from those of the one before.
    board, bits = np.zeros(area, np.int8), np.zeros(2 * width, np.uint8)
    changed = np.zeros(area + 64, np.int8)  # The zeros after it are read too.
    for turn in range(len(boards)):
        for cell in range(area):
            changed[cell] = board[cell] ^ boards[turn, cell]
        for first in range(0, area, 64):
            cells = test_bytes(changed, first, 0xFF)
            while cells:
                at = uint64(first + lowest_bit(cells))
                for piece in (np.int64(board[at]), np.int64(boards[turn, at])):
                    bit = uint64(8 * width * (piece < 0) + max(abs(piece) - 1, 0) * area) + at
                    bits[bit >> uint64(3)] ^= uint64(piece != 0) << (bit & uint64(7))
                board[at] = boards[turn, at]
                cells &= cells - uint64(1)
        copy_items(packed, turn * 2 * width, bits, 0, 2 * width)
    return packed


@kernel
def _move_changes(
    moved: np.ndarray, cells: np.ndarray, new_shift: int, shift: int, places: np.ndarray
) -> None:
    for i in range(len(cells)):
        cell, colour, age = _change(cells[i], shift)
        moved[i] = places[uint64(cell)] | (colour | age << 1) << new_shift


@kernel
def _move_boards(moved: np.ndarray, boards: np.ndarray, places: np.ndarray) -> None:
    """Set the bits of uint8 (2n, bytes) `moved`, from the flat column `boards`."""
    width = len(boards) // len(moved)
    for row in range(len(moved)):
        for byte in range(width):
            bits = uint64(boards[uint64(row * width + byte)])
            while bits:
                place = places[uint64(8 * byte + lowest_bit(bits))]
                moved[row, uint64(place >> 3)] |= 1 << (place & 7)
                bits &= bits - uint64(1)


@kernel
def _changes(
    packed: np.ndarray, at: np.ndarray, depth: np.ndarray, shift: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    # First what each turn changed, newest first; a position then copies that of its last turns.
    # In place of its age, a step holds minus its turn, which may wrap around.
    width = packed.shape[1] // 2
    steps, ends = np.empty(8 * packed.size, dtype), np.zeros(len(packed) + 1, np.int64)
    changed = np.zeros(2 * width + 64, np.uint8)  # The zeros after it are read too.
    used = 0
    for turn in range(len(packed) - 1, 0, -1):
        for column in range(packed.shape[1]):
            changed[column] = packed[turn, column] ^ packed[uint64(turn - 1), column]
        for first in range(0, 2 * width, 64):
            columns = test_bytes(changed, first, 0xFF)
            while columns:
                column = first + lowest_bit(columns)
                colour = np.int64(column >= width)
                byte, differing = column - colour * width, np.int64(changed[uint64(column)])
                while differing:
                    cell = 8 * byte + lowest_bit(differing)
                    steps[uint64(used)] = cell | colour << shift | -turn << shift + 1
                    used += 1
                    differing &= differing - 1
                columns &= columns - uint64(1)
        ends[turn] = used
    count = (ends[at + 1 - depth] - ends[at + 1]).astype(np.uint16)
    cells, used = np.empty(np.int64(count.sum()), dtype), 0
    for i in range(len(at)):
        newest, to_age = ends[at[i] + 1], at[i] + 1 << shift + 1
        for step in range(np.int64(count[i])):
            cells[uint64(used + step)] = steps[uint64(newest + step)] + to_age
        used += count[i]
    return count, cells


@kernel
def _are_valid(
    addresses: np.ndarray, sizes: np.ndarray, area: int, shift: int, entry: np.unsignedinteger
) -> bool:
    """`addresses` is int64 (b, 3): each block's column `board`, its `cells` and their offsets."""
    board_bytes = 2 * ((area + 7) // 8)
    for block, size in enumerate(sizes):
        boards = carray(pointer_to(addresses[block, 0], np.uint8(0)), size * board_bytes)
        cells = carray(pointer_to(addresses[block, 1], entry), offset_at(addresses[block, 2], size))
        if not (_boards_are_valid(boards, area) and _changes_are_valid(cells, area, shift)):
            return False
    return True


@helper
def _changes_are_valid(cells: np.ndarray, area: int, shift: int) -> bool:
    # Kept to 32 bits, these three extremes are found in vectors.
    last_cell, least, most = np.uint32(0), np.uint32(0xFFFFFFFF), np.uint32(0)
    for i in range(len(cells)):
        entry = np.uint32(cells[i])
        last_cell = max(last_cell, np.uint32(entry & (1 << shift) - 1))
        least, most = min(least, entry), max(most, entry)
    return bool(last_cell < area and least >> shift + 1 > 0 and most >> shift + 1 < HISTORY_LENGTH)


@helper
def _boards_are_valid(boards: np.ndarray, area: int) -> bool:
    """No stone of the flat column `board` is past the last cell, or on one of the other side's."""
    width = (area + 7) // 8
    both, last = np.uint8(0), np.uint8(0)
    for start in range(0, len(boards), 2 * width):
        last |= boards[uint64(start + width - 1)] | boards[uint64(start + 2 * width - 1)]
        for i in range(start, start + width):
            both = np.uint8(both | boards[uint64(i)] & boards[uint64(i + width)])
    return not (both or last >> (area - 1) % 8 + 1)
