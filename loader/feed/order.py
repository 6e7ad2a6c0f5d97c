"""The order of an epoch: a pure function of the seed, the epoch and a place in that epoch.

The blocks are shuffled and laid end to end, and that line is cut into *lanes* of equal length.
Place p belongs to lane p mod lanes, and is that lane's next position, in a shuffled order within
each block. A global batch is a run of places, so it draws evenly on as many blocks as there are
lanes. Sorted by lane, it is cut into one part a rank; so each rank reads only its own lanes.

Stored feed states depend on this order. Changing it takes a new `state.VERSION`, with this
order kept for the old one.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.hashing import derive_key, hash_all, keyed_hash, permute_all


class Runs(NamedTuple):
    """Samples in order, as r runs, each of consecutive entries of one block's `Order.rows`."""

    block: np.ndarray  # int64 (r,)
    first: np.ndarray  # int64 (r,)
    length: np.ndarray  # int64 (r,)
    real: np.ndarray  # bool (r,): False for padding


class Order:
    def __init__(
        self, block_sizes: np.ndarray, lanes: int, seed: int, epoch: int, shuffle: bool
    ) -> None:
        self.positions = int(block_sizes.sum())
        self._lanes = lanes if shuffle else 1
        self._block_sizes, self._shuffle = block_sizes, shuffle
        self._blocks = np.arange(len(block_sizes))
        if shuffle:
            keys = hash_all(self._blocks, derive_key("blocks", seed, epoch))
            self._blocks = np.argsort(keys)  # The hash is one-to-one, so there are no ties.
        self._starts = np.concatenate([[0], np.cumsum(block_sizes[self._blocks])])
        self._row_key = derive_key("rows", seed, epoch)
        self._symmetry_key = derive_key("symmetries", seed, epoch)

    def share(self, steps: range, batch_size: int, rank: int, world_size: int) -> Runs:
        """One rank's samples in the global batches that start at the places `steps`."""
        places = np.arange(steps.start, steps.stop, steps.step)
        global_batch, skip = batch_size * world_size, rank * batch_size
        at, first, length, real = _share(
            places, global_batch, skip, batch_size, self._lanes, self._starts
        )
        return Runs(self._blocks[at], first, length, real)

    def rows(self, block: int) -> np.ndarray:
        """int64: the rows of a block, in the order in which this epoch takes them."""
        rows = np.arange(self._block_sizes[block])
        if not self._shuffle:
            return rows
        return permute_all(rows, len(rows), hash_all(np.array([block]), self._row_key)[0])

    def symmetries(self, index: np.ndarray, count: int) -> np.ndarray:
        """uint8 (n,): which of `count` symmetries, a power of two, each position gets."""
        return _symmetries(index, count, self._symmetry_key)


@kernel
def _share(
    steps: np.ndarray, global_batch: int, skip: int, batch_size: int, lanes: int, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`Runs`, with each block named by its place in the shuffled line, where `starts` begin."""
    most, positions = len(steps) * batch_size, starts[-1]
    at, first, length = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    real = np.empty(most, np.bool_)
    latest = np.zeros(lanes, np.int64)  # each lane's last block, which is usually its next
    shortest, longer = divmod(positions, lanes)
    each, extra = divmod(global_batch, lanes)
    runs = 0
    for step in steps:
        passed, (rounds, leader) = 0, divmod(step, lanes)
        for lane in range(lanes):
            behind = lane < leader  # Then the lane has had its turn in this round.
            share = each + (lane - leader + lanes * behind < extra)
            turn = rounds + behind + max(skip - passed, 0)
            stop = rounds + behind + min(skip + batch_size - passed, share)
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


@kernel
def _symmetries(index: np.ndarray, count: int, key: uint64) -> np.ndarray:
    result = np.empty(len(index), np.uint8)
    for i in range(len(index)):
        result[i] = keyed_hash(index[i], key) & uint64(count - 1)
    return result
