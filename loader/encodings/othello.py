"""Othello's encodings: indices of patterns, and the classic features."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.compiled import kernel
from loader.encodings.base import Encoder
from loader.errors import UsageError, check_int
from loader.games import Game, Othello
from loader.games.cells import cell_number

_FIRST_DISCS, _MOVES = 4, 60


class _Staged(Encoder):
    """What both encodings share: the stage of the game."""

    game = Othello.name
    history_length = 1

    def __init__(self, *, stages: int = 10) -> None:
        """`extras["stage"]` is (discs − 4) × stages // 60."""
        self.stages = check_int("stages", stages, 1, _MOVES)

    def extras(self, history: Tensor, to_play: Tensor) -> dict[str, Tensor]:
        discs = (history & 1).flatten(1).sum(1, dtype=history.dtype).long()
        return {"stage": (discs - _FIRST_DISCS) * self.stages // _MOVES}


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
_LONGEST = 10
_SUMS = 48  # the 46 instances, rounded up to whole words
# Multiplying by the second gathers the lowest bit of each byte in the highest byte.
_LOWEST_BITS, _GATHER = uint64(0x0101010101010101), uint64(0x0102040810204080)


class PatternTables(NamedTuple):
    cells: np.ndarray  # int64 (46, 10), padded with cells of weight zero
    weights: np.ndarray  # int32 (46, 10)
    starts: np.ndarray  # int32 (46,): where each instance's pattern starts in `entries`
    entries: np.ndarray  # int32 (167265,): the entry of each configuration


@functools.cache
def pattern_tables() -> PatternTables:
    cells, weights, starts, entries = [], [], [], []
    configurations = used = 0
    for pattern in PATTERNS:
        first = [cell_number(name, 8) for name in pattern.split()]
        images = Othello.describe(8).cell_maps[:, first].tolist()
        powers, padding = 3 ** np.arange(len(first)), (0, _LONGEST - len(first))
        instances = {frozenset(image): image for image in reversed(images)}
        for image in sorted(instances.values(), key=images.index):
            cells.append(np.pad(image, padding))
            weights.append(np.pad(powers, padding))
            starts.append(configurations)
        # A symmetry that maps the pattern onto itself makes two configurations one.
        digits = np.arange(3 ** len(first))[:, None] // powers % 3
        mirrors = [list(map(first.index, image)) for image in images if set(image) == set(first)]
        least = np.min([digits[:, mirror] @ powers for mirror in mirrors], axis=0)
        distinct, entry = np.unique(least, return_inverse=True)
        entries.append(entry + used)
        configurations, used = configurations + len(entry), used + len(distinct)
    narrow = (np.array(values, np.int32) for values in (weights, starts, np.concatenate(entries)))
    return PatternTables(np.array(cells), *narrow)


class OthelloPatterns(_Staged):
    """The `othello-patterns` encoding: int64 (B, 46) indices below `num_inputs`.

    A configuration is a base-3 number whose lowest digit is the pattern's first cell: 0 empty, 1
    the mover's disc, 2 the opponent's. A pattern's entries in the table are its configurations in
    increasing order, each standing also for its mirror image.
    """

    name = "othello-patterns"
    num_inputs = 113_877

    def shape(self, game: Game) -> tuple[int, ...]:
        return (len(pattern_tables().cells),)

    def set_up(self) -> None:
        cells, weights, starts, _ = pattern_tables()
        self._on_device = list(map(self.output.constant, pattern_tables()))
        by_cell = np.zeros((64, _SUMS), np.int64)
        np.add.at(by_cell, (cells, np.arange(len(starts))[:, None]), weights)
        # What the discs of one file add to each instance, as 16-bit sums in 64-bit words.
        discs = np.arange(256)[:, None] >> np.arange(8) & 1
        self._by_file = (discs @ by_cell.reshape(8, 8, -1)).astype(np.uint16).view(np.uint64)

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        # Integers throughout: a matrix product would be rounded under autocast or TF32.
        cells, weights, starts, entries = self._on_device
        mover, opponent = (history & 1).unbind(1)
        digits = torch.add(mover, opponent, alpha=2)[:, cells]
        return entries[(digits * weights).sum(2) + starts].long()

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        files = history.view(np.uint64)
        return torch.from_numpy(
            _indices(files, self._by_file, pattern_tables().starts, pattern_tables().entries)
        )


@kernel
def _indices(
    files: np.ndarray, by_file: np.ndarray, starts: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """`files` is uint64 (B, 2, 8): each file's eight bytes of history bits as one word."""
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


_AXES = ((0, 1), (1, 0), (1, 1), (1, -1))


def _reachable(sign: int) -> np.ndarray:
    """int64 (4,): the cells that a step along each axis can land on."""
    x, y = np.divmod(np.arange(64), 8)
    inside = [np.isin(x - sign * a, range(8)) & np.isin(y - sign * b, range(8)) for a, b in _AXES]
    return np.packbits(inside, axis=1, bitorder="little").view("<i8").ravel()


class OthelloFeatures(_Staged):
    """The `othello-features` encoding: (B, 7) counts, which docs/encodings.md defines.

    A board is a 64-bit word with bit `cell` set. Tensors are (B, side, axis): the mover and the
    opponent, and the four axes along which discs flip.
    """

    name = "othello-features"

    def shape(self, game: Game) -> tuple[int, ...]:
        return (7,)

    def set_up(self) -> None:
        if self.output.dtype == torch.bool:
            raise UsageError("othello-features are counts, which dtype=torch.bool cannot hold.")
        constant = self.output.constant
        self._steps = constant(np.array([8 * a + b for a, b in _AXES]))
        self._ahead, self._behind = constant(_reachable(1)), constant(_reachable(-1))
        self._bits = constant(1 << np.arange(8, dtype=np.uint8))
        self._counts = constant(np.bitwise_count(np.arange(256)))

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        octets = ((history & 1).view(-1, 2, 8, 8) * self._bits).sum(3, dtype=torch.uint8)
        own = octets.view(torch.int64)
        other, empty = own.flip(1), ~(own | own.flip(1))
        words = (
            self._moves(own, other) & empty,
            _any(self._forth(other) | self._back(other)) & empty,
            self._stable(own, empty),
            empty[:, :1],
        )
        counts = self._counts[torch.cat(words, dim=1).view(torch.uint8).int()].sum(2)
        counts[:, -1] &= 1
        return counts.to(self.output.dtype)

    def on_triton(self, history: Tensor, to_play: Tensor) -> Tensor:
        from loader.encodings.othello_triton import features

        return features(history).to(self.output.dtype)

    def _forth(self, discs: Tensor) -> Tensor:
        return (discs << self._steps) & self._ahead

    def _back(self, discs: Tensor) -> Tensor:
        return (discs >> self._steps) & self._behind  # The mask also clears the copied sign bits.

    def _moves(self, own: Tensor, other: Tensor) -> Tensor:
        ends = []
        for step in (self._forth, self._back):
            run = step(own) & other
            for _ in range(5):
                run |= step(run) & other
            ends.append(step(run))
        return _any(ends[0] | ends[1])

    def _stable(self, own: Tensor, empty: Tensor) -> Tensor:
        open_lines = empty[:, :1]
        for _ in range(7):
            open_lines = open_lines | self._forth(open_lines) | self._back(open_lines)
        safe = ~open_lines | ~self._ahead | ~self._behind
        stable = torch.zeros_like(own)
        # Each round adds a disc, or none ever will. Only the CPU can ask which without waiting.
        for _ in range(64):
            before, stable = stable, own & ~_any(~(safe | self._forth(stable) | self._back(stable)))
            if stable.is_cpu and torch.equal(before, stable):
                break
        return stable


def _any(by_axis: Tensor) -> Tensor:
    """(B, side, 4) → (B, side, 1)."""
    halves = by_axis[..., :2] | by_axis[..., 2:]
    return halves[..., :1] | halves[..., 1:]
