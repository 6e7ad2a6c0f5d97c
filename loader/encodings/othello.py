"""Othello's encodings: indices of patterns, and the classic features."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.compiled import kernel
from loader.encodings.base import BackendEncoding, Tensors
from loader.errors import UsageError, check_int
from loader.games import Game, Othello
from loader.games.cells import cell_number

FIRST_DISCS, MOVES = 4, 60


class _Staged(BackendEncoding):
    """The base of both encodings. It adds `extras["stage"]`: how far the game has progressed."""

    game = Othello.name
    history_length = 1

    def __init__(self, *, stages: int = 10) -> None:
        self.stages = check_int("stages", stages, 1, MOVES)

    def extras(self, history: Tensor, to_play: Tensor) -> Tensors:
        discs = (history & 1).flatten(1).sum(1, dtype=history.dtype).long()
        return {"stage": (discs - FIRST_DISCS) * self.stages // MOVES}


# The cells of each pattern's first *instance*. The board's symmetries give its other instances.
PATTERNS = (
    "a2 b2 c2 d2 e2 f2 g2 h2",
    "a3 b3 c3 d3 e3 f3 g3 h3",
    "a4 b4 c4 d4 e4 f4 g4 h4",
    "a4 b3 c2 d1",
    "a5 b4 c3 d2 e1",
    "a6 b5 c4 d3 e2 f1",
    "a7 b6 c5 d4 e3 f2 g1",
    "a8 b7 c6 d5 e4 f3 g2 h1",
    "b2 a1 b1 c1 d1 e1 f1 g1 h1 g2",
    "a1 b1 c1 a2 b2 c2 a3 b3 c3",
    "a1 b1 c1 d1 e1 a2 b2 c2 d2 e2",
)
_LONGEST = 10  # cells in a pattern
_SUMS = 48  # the 46 instances, rounded up to whole words of four 16-bit sums
# Masking a word with the first and multiplying by the second collects the lowest bit of each of its
# eight bytes in its highest byte.
_LOWEST_BITS, _GATHER = uint64(0x0101010101010101), uint64(0x0102040810204080)


class PatternTables(NamedTuple):
    """How to find each instance's index.

    The discs on an instance's cells make a base-3 number, its *configuration*. The index is
    `entries[starts[instance] + configuration]`.
    """

    cells: np.ndarray  # int64 (46, 10), padded with cells of weight zero
    weights: np.ndarray  # int32 (46, 10): each of those cells' power of three
    starts: np.ndarray  # int32 (46,): where each instance's pattern starts in `entries`
    entries: np.ndarray  # int32 (167265,): the entry of each configuration


@functools.cache
def pattern_tables() -> PatternTables:
    cells, weights, starts, entries = [], [], [], []
    num_configurations = num_entries = 0  # of the patterns so far
    for pattern in PATTERNS:
        first = [cell_number(name, 8) for name in pattern.split()]
        images = Othello.describe(8).cell_maps[:, first].tolist()  # its cells under each symmetry
        powers = 3 ** np.arange(len(first))
        padding = (0, _LONGEST - len(first))
        covered = []
        for image in images:
            if set(image) not in covered:  # Images on the same cells are one instance.
                covered.append(set(image))
                cells.append(np.pad(image, padding))
                weights.append(np.pad(powers, padding))
                starts.append(num_configurations)
        # A symmetry that maps the pattern onto itself reorders a configuration's digits. All
        # configurations that can be reordered to the same least number share an entry.
        digits = np.arange(3 ** len(first))[:, None] // powers % 3
        own_images = [image for image in images if set(image) == set(first)]
        orders = [[first.index(cell) for cell in image] for image in own_images]
        least = np.min([digits[:, order] @ powers for order in orders], axis=0)
        distinct, entry = np.unique(least, return_inverse=True)
        entries.append(entry + num_entries)
        num_configurations += len(entry)
        num_entries += len(distinct)
    return PatternTables(
        cells=np.array(cells),
        weights=np.array(weights, np.int32),
        starts=np.array(starts, np.int32),
        entries=np.concatenate(entries).astype(np.int32),
    )


class OthelloPatterns(_Staged):
    """The `othello-patterns` encoding, for an evaluator that sums a learnt score for each pattern.

    A pattern is a group of cells, such as a corner or a diagonal. The 11 patterns occur in 46
    places on the board, and the inputs are int64 (B, 46), with an index into one table for each.

    The discs on a pattern are read as a base-3 number whose lowest digit is its first cell: 0 for
    empty, 1 for the mover's disc, 2 for the opponent's. A pattern's entries in the table are these
    numbers in increasing order, except that mirror images share the entry of the lower number.

    Args:
        stages: Into how many stages to divide the game, from 1 to 60. A batch's `extras["stage"]`
            is (discs − 4) × stages // 60.

    Attributes:
        num_inputs: 113,877, the size of the table that the indices point into.

    Example:
        >>> encoding = loader.OthelloPatterns(stages=4)
        >>> indices = loader.encode_moves([["f5", "d6"]], "othello", encoding=encoding)
        >>> scores = torch.zeros(encoding.num_inputs)
        >>> scores[indices].shape
        torch.Size([1, 46])
    """

    name = "othello-patterns"
    num_inputs = 113_877

    def shape(self, game: Game) -> tuple[int, ...]:
        return (len(pattern_tables().cells),)

    def set_up(self) -> None:
        cells, weights, starts, _ = pattern_tables()
        self._on_device = [self.output.constant(table) for table in pattern_tables()]
        # For the Numba kernel. First, what a digit of 1 on each cell adds to each instance.
        by_cell = np.zeros((64, _SUMS), np.int64)
        np.add.at(by_cell, (cells, np.arange(len(starts))[:, None]), weights)
        # Then the same for each file and each of the 256 sets of discs on it. The 48 sums are 16
        # bits each, and are viewed as 12 words, so that one addition updates four of them.
        discs = (np.arange(256)[:, None] >> np.arange(8)) & 1
        self._by_file = (discs @ by_cell.reshape(8, 8, -1)).astype(np.uint16).view(np.uint64)

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        # Integers throughout: a matrix product would be rounded under autocast or TF32.
        cells, weights, starts, entries = self._on_device
        mover, opponent = (history & 1).unbind(1)
        digits = torch.add(mover, opponent, alpha=2)[:, cells]
        return entries[(digits * weights).sum(2) + starts].long()

    def on_host(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        files = history.view(np.uint64)
        tables = pattern_tables()
        return torch.from_numpy(_indices(files, self._by_file, tables.starts, tables.entries))


@kernel
def _indices(
    files: np.ndarray, by_file: np.ndarray, starts: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """Return int64 (B, 46) indices, by summing what each file adds to each configuration.

    `files` is the history bits viewed as uint64 (B, 2, 8), so a word has a byte for each rank of
    one file. `by_file` is uint64 (8, 256, 12), as `OthelloPatterns.set_up` makes it.
    """
    indices, sums = np.empty((len(files), len(starts)), np.int64), np.empty(_SUMS // 4, np.uint64)
    by_instance = sums.view(np.uint16)
    for i in range(len(files)):
        sums[:] = 0
        for file in range(8):
            mover = (files[i, 0, file] & _LOWEST_BITS) * _GATHER >> uint64(56)
            opponent = (files[i, 1, file] & _LOWEST_BITS) * _GATHER >> uint64(56)
            for word in range(_SUMS // 4):
                sums[word] += by_file[file, mover, word] + uint64(2) * by_file[file, opponent, word]
        for instance in range(len(starts)):
            indices[i, instance] = entries[uint64(starts[instance] + by_instance[instance])]
    return indices


_AXES = ((0, 1), (1, 0), (1, 1), (1, -1))  # a step along each line, in files and ranks


def _reachable(sign: int) -> np.ndarray:
    """Return int64 (4,) bitboards: the cells that a step along each axis can land on.

    `sign` is 1 for a step forwards, and −1 for a step back.
    """
    x, y = np.divmod(np.arange(64), 8)
    inside = [np.isin(x - sign * a, range(8)) & np.isin(y - sign * b, range(8)) for a, b in _AXES]
    return np.packbits(inside, axis=1, bitorder="little").view("<i8").ravel()


class OthelloFeatures(_Staged):
    """The `othello-features` encoding: seven counts that classic evaluators use.

    The inputs are (B, 7), in the feed's dtype, which may not be bool. Columns 0 to 5 are three
    pairs, each for the mover and then the opponent: legal moves, empty cells next to a disc of the
    other side, and stable discs. Column 6 is 1 if the number of empty cells is odd.

    Args:
        stages: Into how many stages to divide the game, from 1 to 60. A batch's `extras["stage"]`
            is (discs − 4) × stages // 60.

    Example:
        >>> loader.encode_moves([[]], "othello", encoding=loader.OthelloFeatures()).tolist()
        [[4.0, 4.0, 10.0, 10.0, 0.0, 0.0, 0.0]]
    """

    # The methods work on bitboards: int64 words with a bit for each cell. Their tensors are
    # (B, side, axis), for the mover and the opponent, and the four axes along which discs flip.

    name = "othello-features"

    def shape(self, game: Game) -> tuple[int, ...]:
        return (7,)

    def set_up(self) -> None:
        if self.output.dtype == torch.bool:
            raise UsageError("othello-features are counts, which dtype=torch.bool cannot hold.")
        constant = self.output.constant
        self._steps = constant(np.array([8 * a + b for a, b in _AXES]))
        self._ahead = constant(_reachable(1))
        self._behind = constant(_reachable(-1))
        self._bits = constant(1 << np.arange(8, dtype=np.uint8))
        self._counts = constant(np.bitwise_count(np.arange(256)))

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        octets = ((history & 1).view(-1, 2, 8, 8) * self._bits).sum(3, dtype=torch.uint8)
        own = octets.view(torch.int64)  # (B, 2, 1): each side's discs
        other = own.flip(1)
        empty = ~(own | other)
        words = (
            self._moves(own, other) & empty,
            _any(self._forth(other) | self._back(other)) & empty,
            self._stable(own, empty),
            empty[:, :1],
        )
        # torch cannot count bits, so each byte's count is looked up.
        counts = self._counts[torch.cat(words, dim=1).view(torch.uint8).int()].sum(2)
        counts[:, -1] &= 1
        return counts.to(self.output.dtype)

    def _forth(self, discs: Tensor) -> Tensor:
        """Move every disc one step forwards along each axis. `_back` moves them the other way."""
        return (discs << self._steps) & self._ahead

    def _back(self, discs: Tensor) -> Tensor:
        return (discs >> self._steps) & self._behind  # The mask also clears the copied sign bits.

    def _moves(self, own: Tensor, other: Tensor) -> Tensor:
        """Return the cells just past a run of the other side's discs that starts at an own disc."""
        ends = []
        for step in (self._forth, self._back):
            run = step(own) & other
            for _ in range(5):
                run |= step(run) & other
            ends.append(step(run))
        return _any(ends[0] | ends[1])

    def _stable(self, own: Tensor, empty: Tensor) -> Tensor:
        """Return the discs that are safe along all four axes.

        A disc is safe along an axis if its line is full, or if it has the edge or a stable disc of
        its own colour beside it.
        """
        open_lines = empty[:, :1]  # will be the cells whose line has an empty cell
        for _ in range(7):
            open_lines = open_lines | self._forth(open_lines) | self._back(open_lines)
        safe = ~open_lines | ~self._ahead | ~self._behind
        stable = torch.zeros_like(own)
        # Once a round adds no disc, no later one will. On a device, checking for that would make
        # the host wait, so all 64 rounds run there.
        for _ in range(64):
            before = stable
            unsafe = ~(safe | self._forth(stable) | self._back(stable))
            stable = own & ~_any(unsafe)
            if stable.is_cpu and torch.equal(before, stable):
                break
        return stable


def _any(by_axis: Tensor) -> Tensor:
    """OR the bitboards of the four axes: (B, side, 4) becomes (B, side, 1)."""
    halves = by_axis[..., :2] | by_axis[..., 2:]
    return halves[..., :1] | halves[..., 1:]
