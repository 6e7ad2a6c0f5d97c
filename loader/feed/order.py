"""The order of an epoch: a pure function of the seed, the epoch and a place in that epoch.

The blocks are shuffled, and so are the rows of each. They are laid end to end, and that line is cut
into parts of equal length, the *lanes*. An epoch takes one position from each lane in turn, so
place p belongs to lane p mod lanes. A global batch is a range of places, and so draws evenly on as
many blocks as there are lanes. It is sorted by lane and cut into one part for each rank, which is
why a rank reads only its own lanes.

That is even only for positions that were shuffled when stored. Others are held in memory, and come
in a plain `Permutation`.

Stored feed states depend on both orders. Changing one takes a new `state.VERSION`, with the present
order kept for the old versions.
"""

from typing import NamedTuple

import numpy as np

from loader.compiled import kernel
from loader.hashing import derive_key, hash_all, permute_all


class Runs(NamedTuple):
    """Samples in order, as r runs, each of consecutive rows of one block once it is shuffled."""

    block: np.ndarray  # int64 (r,)
    first: np.ndarray  # int64 (r,)
    length: np.ndarray  # int64 (r,)
    real: np.ndarray  # bool (r,): False for padding


class Pieces(NamedTuple):
    """p ranges of places that all ranks share, and which of each one rank takes. All int64 (p,)."""

    start: np.ndarray
    size: np.ndarray
    skip: np.ndarray  # the samples of the ranks before it
    take: np.ndarray

    @staticmethod
    def of_steps(steps: range, batch_size: int, rank: int, world_size: int) -> "Pieces":
        """The global batches that start at these places."""
        starts = np.arange(steps.start, steps.stop, steps.step)
        rest = (batch_size * world_size, rank * batch_size, batch_size)
        return Pieces(starts, *(np.full_like(starts, value) for value in rest))


class Order:
    def __init__(
        self, block_sizes: np.ndarray, lanes: int, seed: int, epoch: int, shuffle: bool
    ) -> None:
        self.positions = int(block_sizes.sum())
        self._lanes = lanes if shuffle else 1
        self._shuffle = shuffle
        self._blocks = np.arange(len(block_sizes))
        if shuffle:
            keys = hash_all(self._blocks, derive_key("blocks", seed, epoch))
            self._blocks = np.argsort(keys)  # The hash is one-to-one, so there are no ties.
        self._starts = np.concatenate([[0], np.cumsum(block_sizes[self._blocks])])
        self._row_key = derive_key("rows", seed, epoch)
        self.symmetry_key = int(derive_key("symmetries", seed, epoch))

    def runs(self, pieces: Pieces) -> Runs:
        at, first, length, real = _share(*pieces, self._lanes, self._starts)
        return Runs(self._blocks[at], first, length, real)

    def row_key(self, block: int) -> int | None:
        """Of the permutation that shuffles this block's rows, if they are shuffled."""
        return int(hash_all(np.array([block]), self._row_key)[0]) if self._shuffle else None


class Permutation:
    """The positions `indices`, in blocks that start at the int64 indices `firsts`."""

    def __init__(
        self, indices: range, firsts: np.ndarray, seed: int, epoch: int, shuffle: bool
    ) -> None:
        self._indices, self._firsts = indices, firsts
        self._key = derive_key("positions", seed, epoch) if shuffle else None
        self.symmetry_key = int(derive_key("symmetries", seed, epoch))

    def runs(self, pieces: Pieces) -> Runs:
        """One for each sample."""
        ends = np.cumsum(pieces.take)
        index = np.arange(ends[-1]) + np.repeat(
            pieces.start + pieces.skip - ends + pieces.take, pieces.take
        )
        if self._key is not None:
            index = permute_all(index, len(self._indices), self._key)
        block, row = _find_all(index + self._indices.start, self._firsts)
        return Runs(block, row, np.ones_like(row), np.ones(len(row), np.bool_))

    def row_key(self, block: int) -> None:
        return None


@kernel
def _find_all(index: np.ndarray, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    block = np.zeros_like(index)
    for i in range(len(index)):
        low, span = 0, len(firsts)
        while span > 1:  # A binary search with no branch to mispredict.
            half = span >> 1
            low += half * (firsts[np.uint64(low + half)] <= index[i])
            span -= half
        block[i] = low
    return block, index - firsts[block]


@kernel
def _share(
    steps: np.ndarray,
    sizes: np.ndarray,
    skips: np.ndarray,
    takes: np.ndarray,
    lanes: int,
    starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The `Runs` of some `Pieces`.

    Blocks are numbered along the shuffled line, on which block b begins at starts[b].
    """
    most, positions = takes.sum(), starts[-1]
    at, first, length = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    real = np.empty(most, np.bool_)
    latest = np.zeros(lanes, np.int64)  # each lane's last block, which is usually its next
    shortest, longer = divmod(positions, lanes)
    runs = 0
    for piece in range(len(steps)):
        skip, take, (each, extra) = skips[piece], takes[piece], divmod(sizes[piece], lanes)
        passed, (rounds, leader) = 0, divmod(steps[piece], lanes)
        for lane in range(lanes):
            behind = lane < leader  # Then the lane has had its turn in this round.
            share = each + (lane - leader + lanes * behind < extra)  # of the piece
            # Of that share, this rank takes the lane's positions from `turn` up to `stop`.
            turn = rounds + behind + max(skip - passed, 0)
            stop = rounds + behind + min(skip + take - passed, share)
            passed += share
            lane_start, lane_length = (
                lane * shortest + min(lane, longer),
                shortest + (lane < longer),
            )
            while turn < stop:
                real[runs] = turn < lane_length
                slot, limit = lane_start + turn, min(stop, lane_length) - turn
                if not real[runs]:  # Padding repeats what the lane gave a step before.
                    slot, limit = (slot - each - 1) % positions, stop - turn
                if not starts[latest[lane]] <= slot < starts[latest[lane] + 1]:
                    latest[lane] = _block_of(starts, slot)
                at[runs], first[runs] = latest[lane], slot - starts[latest[lane]]
                length[runs] = min(limit, starts[latest[lane] + 1] - slot)
                turn += length[runs]
                runs += 1
    return at[:runs], first[:runs], length[:runs], real[:runs]


@kernel
def _block_of(starts: np.ndarray, slot: int) -> int:
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= slot else (low, middle)
    return low
