"""The order of an epoch: a pure function of the seed, the epoch and a place in that epoch.

The blocks are shuffled and laid end to end, and that line is cut into *lanes* of equal length.
Place p belongs to lane p mod lanes, and is that lane's next position, in a shuffled order within
each block. A global batch is a run of places, so it draws evenly on as many blocks as there are
lanes. Sorted by lane, it is cut into one part a rank; so each rank reads only its own lanes.

Stored feed states depend on this order. Changing it takes a new `state.VERSION`, with this
order kept for the old one.
"""

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.hashing import derive_key, domain_bits, hash_all, keyed_hash, permute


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
        self._symmetry_key = derive_key("symmetries", seed, epoch)

    def share(
        self, steps: range, batch_size: int, rank: int, world_size: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One rank's samples in the global batches that start at the places `steps`.

        Returns int64 block and row, and the bool mask, each (len(steps) · batch_size,).
        """
        return _share(
            np.arange(steps.start, steps.stop, steps.step),
            batch_size * world_size,
            rank * batch_size,
            batch_size,
            self._lanes,
            self._blocks,
            self._starts,
            self._row_key,
            self._shuffle,
        )

    def symmetries(self, index: np.ndarray, count: int) -> np.ndarray:
        """uint8 (n,): which of `count` symmetries, a power of two, each position gets."""
        return _symmetries(index, count, self._symmetry_key)


@kernel
def _share(
    steps: np.ndarray,
    global_batch: int,
    skip: int,
    batch_size: int,
    lanes: int,
    blocks: np.ndarray,
    starts: np.ndarray,
    key: uint64,
    shuffle: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    samples, positions = len(steps) * batch_size, starts[-1]
    block, row = np.empty(samples, np.int64), np.empty(samples, np.int64)
    mask = np.empty(samples, np.bool_)
    shortest, longer = divmod(positions, lanes)
    each, extra = divmod(global_batch, lanes)
    at = bits = out = 0  # blocks[at] is the block in use, of which `bits` is the domain
    block_key = key
    for step in steps:
        passed = 0
        for lane in range(lanes):
            lead = (lane - step) % lanes  # from the step's first place to the lane's first in it
            share = each + (lead < extra)
            first, stop = max(skip - passed, 0), min(skip + batch_size - passed, share)
            passed += share
            lane_start = lane * shortest + min(lane, longer)
            lane_length, lane_done = shortest + (lane < longer), (step + lead) // lanes
            for turn in range(lane_done + first, lane_done + stop):
                slot = lane_start + turn
                mask[out] = turn < lane_length
                if turn >= lane_length:  # Padding repeats what the lane gave a step before.
                    slot = (slot - each - 1) % positions
                if bits == 0 or not starts[at] <= slot < starts[at + 1]:
                    at = _block_of(starts, slot)
                    bits = domain_bits(starts[at + 1] - starts[at])
                    block_key = keyed_hash(blocks[at], key)
                block[out], row[out] = blocks[at], slot - starts[at]
                if shuffle:
                    row[out] = permute(row[out], starts[at + 1] - starts[at], bits, block_key)
                out += 1
    return block, row, mask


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
