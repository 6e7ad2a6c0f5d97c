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
_LANES = 48  # The 46 instances, rounded up to whole vector registers.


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
        self._by_cell = np.zeros((64, _LANES), np.uint16)
        np.add.at(
            self._by_cell, (cells, np.arange(len(starts))[:, None]), weights.astype(np.uint16)
        )

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        # Integers throughout: a matrix product would be rounded under autocast or TF32.
        cells, weights, starts, entries = self._on_device
        mover, opponent = (trails & 1).unbind(1)
        digits = torch.add(mover, opponent, alpha=2)[:, cells]
        return entries[(digits * weights).sum(2) + starts].long()

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        return torch.from_numpy(_indices(trails, self._by_cell, tables().starts, tables().entries))


@kernel
def _indices(
    trails: np.ndarray, by_cell: np.ndarray, starts: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    indices, sums = np.empty((len(trails), len(starts)), np.int64), np.empty(_LANES, np.uint16)
    for i in range(len(trails)):
        sums[:] = 0
        for cell in range(64):
            digit = np.uint16((trails[i, 0, cell] & 1) + 2 * (trails[i, 1, cell] & 1))
            for lane in range(by_cell.shape[1]):
                sums[lane] += digit * by_cell[cell, lane]
        for instance in range(len(starts)):
            indices[i, instance] = entries[uint64(starts[instance] + sums[instance])]
    return indices
