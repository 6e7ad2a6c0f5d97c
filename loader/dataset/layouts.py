"""The two ways in which raw history is stored, and the *history bits* that both expand to.

A position's history bits are uint8 (2, N·N): a byte for each side (0 the player to move, 1 the
opponent) and cell, whose bit t says that the side had a stone there t moves ago. Unknown boards
have zero bits. Every encoding starts from these, so none depends on how a game is stored.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy import uint64

from loader.compiled import copy_items, kernel, lowest_bit
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.table import Positions, index_dtype
from loader.games import BLACK, WHITE, Game, rules_of

COLOUR_SHIFT, AGE_SHIFT = 10, 11
CELL_MASK = (1 << COLOUR_SHIFT) - 1


class Layout(ABC):
    """What the columns `count`, `cells`, `depth` and `board` mean for one game."""

    def __init__(self, game: Game) -> None:
        self.game = game

    @abstractmethod
    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        """The history of the turns `at` of replays laid end to end; `turn` counts in each game."""

    @abstractmethod
    def is_valid(self, table: Positions) -> bool:
        """Whether all of the history lies on the board, as the kernels assume."""

    @abstractmethod
    def stones(self, table: Positions) -> np.ndarray:
        """(n,): how many are on the present board."""

    @abstractmethod
    def has_full_history(self, table: Positions) -> np.ndarray:
        """bool (n,): whether all eight boards are known, or all since the game began."""

    @abstractmethod
    def history_bits(self, table: Positions, symmetry: np.ndarray) -> np.ndarray:
        """uint8 (n, 2, N·N), each position seen through its uint8 (n,) symmetry."""

    def stone_bits(self, table: Positions, count: int) -> np.ndarray:
        """uint64 (n, count, 2, words): the newest boards, as `Rules.legal` takes them."""
        return stone_bits_of(history_bits(table, self.game), count)


class MovesLayout(Layout):
    """For games in which stones stay: `cells` is the stones, oldest first, in alternating colours.

    The newest is the opponent's. Only the last `depth` are known to be in the order of play.
    """

    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        dtype = index_dtype(self.game.num_cells)
        ends = np.cumsum(turn)
        cells = moves[np.arange(ends[-1]) + np.repeat(at - ends, turn)].astype(dtype)
        depth = np.minimum(turn, 255).astype(np.uint8)
        return Positions({"count": turn.astype(dtype), "cells": cells, "depth": depth})

    def is_valid(self, table: Positions) -> bool:
        area = self.game.num_cells
        return bool(table["cells"].max(initial=0) < area and table["count"].max() <= area)

    def stones(self, table: Positions) -> np.ndarray:
        return table["count"]

    def has_full_history(self, table: Positions) -> np.ndarray:
        return table["depth"] >= np.minimum(table["count"], HISTORY_LENGTH - 1)

    def history_bits(self, table: Positions, symmetry: np.ndarray) -> np.ndarray:
        columns = (table[name] for name in ("cells", "count", "depth"))
        return _bits_from_moves(*columns, symmetry, self.game.cell_maps)


class ChangesLayout(Layout):
    """For games with captures or flips: the present board as bits, and what changed before it.

    `board` is Black's bits, then White's, each in whole bytes with the lowest bit first. An entry
    of `cells` is cell | colour << 10 | age << 11, with colour 0 for Black. It says that the board
    `age` moves ago differs from the next newer one in that colour's stone on that cell.
    """

    def store(
        self, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
    ) -> Positions:
        sides = [np.packbits(boards == side, axis=1, bitorder="little") for side in (BLACK, WHITE)]
        packed = np.hstack(sides)
        depth = np.minimum(turn, HISTORY_LENGTH - 1).astype(np.uint8)
        count, cells = _changes(packed, at, depth)
        return Positions({"count": count, "cells": cells, "depth": depth, "board": packed[at]})

    def is_valid(self, table: Positions) -> bool:
        area, board, cells = self.game.num_cells, table["board"], table["cells"]
        if board.shape[1:] != (2 * -(-area // 8),) or cells.dtype != np.uint16:
            return False
        return bool(_changes_are_valid(cells, area) and _boards_are_valid(board.ravel(), area))

    def stones(self, table: Positions) -> np.ndarray:
        return np.bitwise_count(table["board"]).sum(axis=1)

    def has_full_history(self, table: Positions) -> np.ndarray:
        return np.ones(len(table), np.bool_)  # These positions come from whole records.

    def history_bits(self, table: Positions, symmetry: np.ndarray) -> np.ndarray:
        columns = (table[name] for name in ("cells", "board", "count", "depth", "to_play"))
        return _bits_from_changes(*columns, symmetry, self.game.cell_maps)

    def stone_bits(self, table: Positions, count: int) -> np.ndarray:
        columns = (table[name] for name in ("cells", "board", "count", "depth", "to_play"))
        return _stones_from_changes(*columns, count)


def layout_of(game: Game) -> Layout:
    return MovesLayout(game) if game.layout == "moves" else ChangesLayout(game)


def history_bits(table: Positions, game: Game) -> np.ndarray:
    """uint8 (n, 2, N·N), with no symmetry applied."""
    return layout_of(game).history_bits(table, np.zeros(len(table), np.uint8))


def boards(table: Positions, game: Game) -> np.ndarray:
    """int8 (n, 8, N, N), newest first: 1 Black, −1 White, 0 empty or unknown."""
    ages = np.arange(HISTORY_LENGTH, dtype=np.uint8).reshape(-1, 1, 1)
    bits = (history_bits(table, game)[:, None] >> ages & 1).view(np.int8)
    signed = (bits[:, :, 0] - bits[:, :, 1]) * table["to_play"].astype(np.int8)[:, None, None]
    return signed.reshape(-1, HISTORY_LENGTH, game.size, game.size)


def legal_bits(table: Positions, game: Game) -> np.ndarray:
    """The column `legal`: uint8 (n, bytes), with a bit for each move."""
    if game.empty_cells_are_legal and game.layout == "moves":
        return _empty_cells(table["cells"], table["count"], game.num_cells)
    rules = rules_of(game)
    stones = layout_of(game).stone_bits(table, rules.boards_for_legal)
    words = rules.legal(stones, table["to_play"].astype(np.int8, copy=False))
    return np.ascontiguousarray(words.view(np.uint8)[:, : math.ceil(game.num_moves / 8)])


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
def _bits_from_moves(
    cells: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    symmetry: np.ndarray,
    cell_maps: np.ndarray,
) -> np.ndarray:
    result = np.zeros((len(count), 2, cell_maps.shape[1]), np.uint8)
    end = 0
    for i in range(len(count)):
        end += count[i]
        known = (2 << min(depth[i], HISTORY_LENGTH - 1)) - 1
        seen = 0
        for age in range(np.int64(count[i])):
            seen = (2 * seen + 1) & known
            cell = cell_maps[symmetry[i], cells[uint64(end - 1 - age)]]
            result[i, uint64(1 - (age & 1)), uint64(cell)] = seen
    return result


@kernel
def _empty_cells(cells: np.ndarray, count: np.ndarray, area: int) -> np.ndarray:
    bits, end = np.full((len(count), (area + 7) // 8), 0xFF, np.uint8), 0
    for i in range(len(count)):
        bits[i, -1] >>= -area % 8
        for entry in range(end, end + count[i]):
            cell = cells[uint64(entry)]
            bits[i, uint64(cell >> 3)] &= ~(1 << (cell & 7))
        end += count[i]
    return bits


@kernel
def _bits_from_changes(
    cells: np.ndarray,
    board: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    cell_maps: np.ndarray,
) -> np.ndarray:
    result = np.zeros((len(count), 2, cell_maps.shape[1]), np.uint8)
    width, end = board.shape[1] // 2, 0
    for i in range(len(count)):
        known = (2 << min(depth[i], HISTORY_LENGTH - 1)) - 1
        black_side, s = 0 if to_play[i] == BLACK else 1, symmetry[i]
        for colour in range(2):
            for start in range(0, width, 8):
                word = uint64(0)
                for byte in range(min(8, width - start)):
                    eight_cells = uint64(board[i, uint64(colour * width + start + byte)])
                    word |= eight_cells << uint64(8 * byte)
                while word:
                    cell = cell_maps[s, uint64(8 * start + lowest_bit(word))]
                    result[i, uint64(colour ^ black_side), uint64(cell)] = known
                    word &= word - uint64(1)
        for entry in range(end, end + count[i] if known > 1 else end):
            change = np.int64(cells[uint64(entry)])
            side, cell = (change >> COLOUR_SHIFT & 1) ^ black_side, cell_maps[s, change & CELL_MASK]
            result[i, uint64(side), uint64(cell)] ^= (0xFF << (change >> AGE_SHIFT)) & known
        end += count[i]
    return result


@kernel
def _stones_from_changes(
    cells: np.ndarray,
    board: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    to_play: np.ndarray,
    ages: int,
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
            change = np.int64(cells[uint64(entry)])
            side, cell = (change >> COLOUR_SHIFT & 1) ^ black_side, change & CELL_MASK
            for age in range(change >> AGE_SHIFT, known):
                at = ((i * ages + age) * 2 + side) * words * 8
                flat[uint64(at + (cell >> 3))] ^= 1 << (cell & 7)
        end += count[i]
    return flat.view(np.uint64).reshape(len(count), ages, 2, words)


@kernel
def _changes(
    packed: np.ndarray, at: np.ndarray, depth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # First what each turn changed, once; a position then copies that of its last turns.
    width = packed.shape[1] // 2
    steps, ends = np.empty(8 * packed.size, np.uint16), np.zeros(len(packed) + 1, np.int64)
    used = 0
    for turn in range(1, len(packed)):
        for colour in range(2):
            for byte in range(width):
                column = colour * width + byte
                differing = np.int64(packed[turn, column] ^ packed[turn - 1, column])
                while differing:
                    steps[used] = (8 * byte + lowest_bit(differing)) | colour << COLOUR_SHIFT
                    used += 1
                    differing &= differing - 1
        ends[turn + 1] = used
    count = (ends[at + 1] - ends[at + 1 - depth]).astype(np.uint16)
    cells, used = np.empty(np.int64(count.sum()), np.uint16), 0
    for i in range(len(at)):
        for age in range(1, np.int64(depth[i]) + 1):
            for step in range(ends[at[i] + 1 - age], ends[at[i] + 2 - age]):
                cells[used] = steps[step] | age << AGE_SHIFT
                used += 1
    return count, cells


@kernel
def _changes_are_valid(cells: np.ndarray, area: int) -> bool:
    # Kept to 16 bits, these three extremes are found in vectors.
    last_cell, least, most = np.uint16(0), np.uint16(0xFFFF), np.uint16(0)
    for i in range(len(cells)):
        last_cell = max(last_cell, np.uint16(cells[i] & CELL_MASK))
        least, most = min(least, cells[i]), max(most, cells[i])
    return bool(last_cell < area and least >> AGE_SHIFT > 0 and most >> AGE_SHIFT < HISTORY_LENGTH)


@kernel
def _boards_are_valid(boards: np.ndarray, area: int) -> bool:
    """No stone of the flat column `board` is past the last cell, or on one of the other side's."""
    width = (area + 7) // 8
    both, last = np.uint8(0), np.uint8(0)
    for start in range(0, len(boards), 2 * width):
        last |= boards[uint64(start + width - 1)] | boards[uint64(start + 2 * width - 1)]
        for i in range(start, start + width):
            both = np.uint8(both | boards[uint64(i)] & boards[uint64(i + width)])
    return not (both or last >> (area - 1) % 8 + 1)
