"""`othello-patterns`: int64 (B, 46) indices into one table, from the side to move.

A configuration is a base-3 number whose lowest digit is the pattern's first cell: 0 empty, 1 the
mover's disc, 2 the opponent's. A pattern's entries are its configurations in increasing order,
each standing also for its mirror image.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.compiled import kernel
from loader.encodings.othello_stages import Staged
from loader.games import Game, Othello
from loader.games.game import cell_number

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
_LANES = 48  # the 46 instances, rounded up to whole words
# Multiplying by the second gathers the lowest bit of each byte in the highest byte.
_LOWEST_BITS, _GATHER = uint64(0x0101010101010101), uint64(0x0102040810204080)


class Tables(NamedTuple):
    cells: np.ndarray  # int64 (46, 10), padded with cells of weight zero
    weights: np.ndarray  # int32 (46, 10)
    starts: np.ndarray  # int32 (46,): where each instance's pattern starts in `entries`
    entries: np.ndarray  # int32 (167265,): the entry of each configuration


@functools.cache
def tables() -> Tables:
    cells, weights, starts, entries = [], [], [], []
    configurations = used = 0
    for pattern in PATTERNS:
        first = [cell_number(name, 8) for name in pattern.split()]
        images = Othello(8).cell_maps[:, first].tolist()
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
    return Tables(np.array(cells), *narrow)


class OthelloPatterns(Staged):
    """The `othello-patterns` encoding. Its indices are below `num_inputs`."""

    num_inputs = 113_877

    def shape(self, game: Game) -> tuple[int, ...]:
        return (len(tables().cells),)

    def set_up(self) -> None:
        cells, weights, starts, _ = tables()
        self._on_device = list(map(self.target.constant, tables()))
        by_cell = np.zeros((64, _LANES), np.int64)
        np.add.at(by_cell, (cells, np.arange(len(starts))[:, None]), weights)
        # What the discs of one file add to each instance, as 16-bit lanes in 64-bit words.
        discs = np.arange(256)[:, None] >> np.arange(8) & 1
        self._by_file = (discs @ by_cell.reshape(8, 8, -1)).astype(np.uint16).view(np.uint64)

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        # Integers throughout: a matrix product would be rounded under autocast or TF32.
        cells, weights, starts, entries = self._on_device
        mover, opponent = (trails & 1).unbind(1)
        digits = torch.add(mover, opponent, alpha=2)[:, cells]
        return entries[(digits * weights).sum(2) + starts].long()

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        files = trails.view(np.uint64)
        return torch.from_numpy(_indices(files, self._by_file, tables().starts, tables().entries))


@kernel
def _indices(
    files: np.ndarray, by_file: np.ndarray, starts: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """`files` is uint64 (B, 2, 8): each file's eight trails as one word."""
    indices, sums = np.empty((len(files), len(starts)), np.int64), np.empty(_LANES // 4, np.uint64)
    lanes = sums.view(np.uint16)
    for i in range(len(files)):
        sums[:] = 0
        for file in range(8):
            mover = (files[i, 0, file] & _LOWEST_BITS) * _GATHER >> uint64(56)
            opponent = (files[i, 1, file] & _LOWEST_BITS) * _GATHER >> uint64(56)
            for word in range(_LANES // 4):
                sums[word] += by_file[file, mover, word] + uint64(2) * by_file[file, opponent, word]
        for instance in range(len(starts)):
            indices[i, instance] = entries[uint64(starts[instance] + lanes[instance])]
    return indices
