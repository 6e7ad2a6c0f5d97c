"""`sample_by`: passes in which each position comes in proportion to a weight.

A position of weight w comes ⌊w⌋ times. The fractions that are left over add up to some number.
That is rounded, and so many positions come once more. Every pass therefore has the same length,
which keeps a feed's place a single number.

Those positions are found by systematic sampling. The fractions are laid end to end in a shuffled
order, and a position is taken if one of a row of points, each 1 apart, falls within its stretch.
All of that is in integers, so every machine finds the same. Stored feed states depend on it.
"""

from dataclasses import dataclass

import numpy as np

from loader.dataset.schema import Role, column, flag_of, served_name, stored_name
from loader.dataset.split import Split
from loader.errors import UsageError
from loader.feed.order import Permutation, Pieces, Runs, find_all
from loader.hashing import derive_key, permute_all
from loader.threads import OrderedMap

MAX_WEIGHT = 1_000_000
_ONE = 1 << 24  # Weights are counted in parts of this size.
_READS, _BLOCKS_A_READ = 8, 16


@dataclass(frozen=True)
class Weights:
    """The values of the column `name` at these `indices`, as int64 (n,) multiples of 1 / `_ONE`."""

    name: str
    indices: range
    parts: np.ndarray

    @property
    def pass_length(self) -> int:
        """How many samples a pass has: the weights' sum, rounded, and at least 1."""
        whole, fractions = np.divmod(self.parts, _ONE)
        return max(int(whole.sum()) + (int(fractions.sum()) + _ONE // 2) // _ONE, 1)

    def counts(self, key: np.uint64) -> np.ndarray:
        """int64 (n,): how often each position comes in the pass that has this key."""
        counts, fractions = np.divmod(self.parts, _ONE)
        if more := self.pass_length - int(counts.sum()):
            order = permute_all(np.arange(len(counts)), len(counts), key)
            ends = np.cumsum(fractions[order])
            room = min(_ONE, int(ends[-1]) - (more - 1) * _ONE)  # So that the last point fits.
            points = int(key) % room + _ONE * np.arange(more)
            counts[order[ends.searchsorted(points, "right")]] += 1
        return counts


class WeightedPermutation(Permutation):
    """One pass through positions that are held in memory, each as often as its weight says."""

    copies = 16  # So many copies of a position draw their symmetries apart from each other.

    def __init__(
        self, weights: Weights, firsts: np.ndarray, seed: int, pass_number: int, shuffle: bool
    ) -> None:
        super().__init__(range(weights.pass_length), firsts, seed, pass_number, shuffle)
        counts = weights.counts(derive_key("fractions", seed, pass_number))
        self._first_index, self._first_copies = weights.indices.start, np.cumsum(counts) - counts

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
    known = np.empty(0, np.int64)
    if earlier and earlier.name == name and indices.start in earlier.indices:
        known = earlier.parts[indices.start - earlier.indices.start :][: len(indices)]
    parts = [known]
    if (first := indices.start + len(known)) < indices.stop:
        blocks = np.arange(split.block_of(first), len(split.block_sizes))
        groups = np.split(blocks, range(_BLOCKS_A_READ, len(blocks), _BLOCKS_A_READ))

        def read(numbers: np.ndarray) -> np.ndarray:
            return _read(split, name, numbers, first)

        with OrderedMap(read, groups, "read", min(_READS, len(groups)), io=True) as results:
            parts += results
    weights = Weights(name, indices, np.concatenate(parts))
    if not weights.parts.any():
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
    if not (is_valid := (weights >= 0) & (weights <= MAX_WEIGHT)).all():
        row = is_valid.argmin()
        raise UsageError(
            f"sample_by takes weights from 0 to {MAX_WEIGHT:,}, and {name!r} is {weights[row]:g} "
            f"at position {start + row:,} of {split.root}."
        )
    return np.rint(weights * _ONE).astype(np.int64)
