"""`sample_by`: passes in which each position comes in proportion to a weight.

Every pass has the same length, which keeps a feed's place a single number. The weights are scaled
so that they add up to it. A position whose weight is then w comes ⌊w⌋ times, and once more with
probability w − ⌊w⌋. Whole weights need no scaling, and so are exact counts.

The positions that come once more are found by systematic sampling. The fractions are laid end to
end in a shuffled order, and a position is taken if one of a row of points, each 1 apart, falls
within its stretch. Sums are taken in a fixed order, so every machine finds the same. Stored feed
states depend on it. Those of version 3 finish their epoch with weights that are not scaled.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loader.batching.gather import Runs
from loader.dataset.split import Split
from loader.errors import UsageError
from loader.feed.order import Permutation, Pieces, find_all
from loader.hashing import derive_key, permute_all
from loader.table.positions import starts_of
from loader.table.schema import Role, column, flag_of, served_name, stored_name
from loader.threads import OrderedMap

MAX_COUNT = 1_000_000  # the largest weight that is taken for a number of samples
_ONE = 1 << 24  # Fractions are counted in parts of this size.
_READS, _BLOCKS_A_READ = 8, 16


@dataclass(frozen=True, eq=False)
class Weights:
    """The float64 (n,) `values` of the column `name` at these `indices`."""

    name: str
    indices: range
    values: np.ndarray
    # The latest result of `first_copies`, by its arguments. Short epochs share one pass.
    _latest: dict[tuple[object, ...], np.ndarray] = field(default_factory=dict)

    @cached_property
    def total(self) -> float:
        return float(np.cumsum(self.values)[-1])  # `sum` adds in an order that may vary.

    @cached_property
    def largest(self) -> float:
        return float(self.values.max())

    @cached_property
    def are_counts(self) -> bool:
        return self.largest <= MAX_COUNT and bool((self.values == np.floor(self.values)).all())

    @property
    def natural_length(self) -> int:
        """The weights' sum, rounded. If that is no sensible length, the number of positions."""
        length = math.floor(self.total + 0.5)
        is_sensible = self.are_counts or (length > 1 and self.largest <= MAX_COUNT)
        return length if is_sensible else len(self.values)

    def pass_length(self, quota: int) -> int:
        """How many samples a pass has, for epochs that take `quota` of them.

        Drawing a pass takes work for each position. Unless the weights are counts or the pass is
        an epoch, it therefore has at least as many samples as there are positions.
        """
        if self.are_counts or quota == self.natural_length:
            return self.natural_length
        return max(self.natural_length, len(self.values))

    def first_copies(self, length: int, key: np.uint64, scaled: bool) -> np.ndarray:
        """int64 (n,): how many samples the earlier positions have in the pass with this key."""
        arguments = (length, None if self.are_counts else key, scaled)
        if (firsts := self._latest.get(arguments)) is None:
            firsts = starts_of(self._counts(length, key, scaled))
            self._latest.clear()
            self._latest[arguments] = firsts
        return firsts

    def _counts(self, length: int, key: np.uint64, scaled: bool) -> np.ndarray:
        """int64 (n,): how often each position comes."""
        if scaled and not (self.are_counts and self.total == length):
            rest, whole = np.modf(self.values / self.total * length)
            # Rounding the running sum, and not each fraction, loses none of the tiny ones.
            fractions = np.diff(np.rint(np.cumsum(rest) * _ONE).astype(np.int64), prepend=0)
            counts, fractions = whole.astype(np.int64), np.minimum(fractions, _ONE)
        else:
            counts, fractions = np.divmod(np.rint(self.values * _ONE).astype(np.int64), _ONE)
        if more := length - int(counts.sum()):
            order = permute_all(np.arange(len(counts)), len(counts), key)
            ends = np.cumsum(fractions[order])
            room = min(_ONE, int(ends[-1]) - (more - 1) * _ONE)  # So that the last point fits.
            points = int(key) % room + _ONE * np.arange(more)
            counts[order[ends.searchsorted(points, "right")]] += 1
        return counts


class Weighting(NamedTuple):
    """How an epoch's passes are drawn from some weights."""

    weights: Weights
    length: int  # of a pass
    scaled: bool  # whether the weights are scaled to add up to that


class WeightedPermutation(Permutation):
    """One pass through positions that are held in memory, each as often as its weight says."""

    copies = 16  # So many copies of a position draw their symmetries apart from each other.

    def __init__(
        self, weighting: Weighting, firsts: np.ndarray, seed: int, pass_number: int, shuffle: bool
    ) -> None:
        weights, length, scaled = weighting
        super().__init__(range(length), firsts, seed, pass_number, shuffle)
        key = derive_key("fractions", seed, pass_number)
        self._first_index = weights.indices.start
        self._first_copies = weights.first_copies(length, key, scaled)

    def runs(self, pieces: Pieces) -> Runs:
        position, copy = find_all(self.shuffled(pieces), self._first_copies)
        runs = self.runs_at(position + self._first_index)
        return runs._replace(block=runs.block + copy % self.copies * len(self._firsts))


def has_weights(split: Split, name: str) -> bool:
    """Whether the split has such a column. One that cannot be sampled by is an error."""
    names = [each for each in split.types if column(each).role is Role.EXTRA]
    for each in names:
        if served_name(each) == name and (split.types[each].shape or column(each).lengths):
            raise UsageError(f"sample_by needs one number a position, and {name!r} has several.")
    return stored_name(name) in names


def read_weights(split: Split, name: str, indices: range, earlier: Weights | None) -> Weights:
    """The weights of the split's last `indices`. Those that `earlier` has are not read again."""
    known = np.empty(0, np.float64)
    if earlier and earlier.name == name and indices.start in earlier.indices:
        known = earlier.values[indices.start - earlier.indices.start :][: len(indices)]
    parts = [known]
    if (first := indices.start + len(known)) < indices.stop:
        blocks = np.arange(split.block_of(first), len(split.block_sizes))
        groups = np.split(blocks, range(_BLOCKS_A_READ, len(blocks), _BLOCKS_A_READ))

        def read(numbers: np.ndarray) -> np.ndarray:
            return _read(split, name, numbers, first)

        with OrderedMap(read, groups, "read", min(_READS, len(groups)), io=True) as results:
            parts += results
    weights = Weights(name, indices, np.concatenate(parts))
    if not weights.total:
        raise UsageError(f"{name!r} is 0 for all {len(indices):,} positions used of {split.root}.")
    return weights


def _read(split: Split, name: str, blocks: np.ndarray, first: int) -> np.ndarray:
    """The weights in these consecutive blocks, from the index `first` on. An unknown one is 1."""
    table, stored = split.read_blocks(blocks), stored_name(name)
    weights = table[stored].astype(np.float64) if stored in table.columns else np.ones(len(table))
    if flag_of(stored) in table.columns:
        weights[~table[flag_of(stored)]] = 1
    start = max(first, int(split.block_firsts[blocks[0]]))
    weights = weights[start - split.block_firsts[blocks[0]] :]
    if not (is_valid := (weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
        row = is_valid.argmin()
        raise UsageError(
            f"sample_by takes finite weights of 0 or more, and {name!r} is {weights[row]:g} "
            f"at position {start + row:,} of {split.root}."
        )
    return weights
