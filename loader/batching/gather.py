"""Choosing samples from blocks, and gathering them on the host.

A feed gathers the samples of many consecutive steps at once, as one *segment*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64

from loader.compiled import MOST_EXCESS, copy_short, inlined, kernel, pointer_to
from loader.hashing import keyed_hash, permute_all
from loader.table.addresses import Blocks, Slots, array_bytes, offset_at, take_runs
from loader.table.positions import Positions

# Names a block, and says how it is shuffled in one pass through the data.
BLOCK_KEY = np.dtype(
    [
        ("id", np.int64),  # differs between any two blocks, parts or passes of an iteration
        ("part", np.int64),
        ("number", np.int64),  # among the blocks of its part
        ("first", np.int64),  # the index of its first position in its split
        ("is_shuffled", np.bool_),  # whether its rows are permuted
        ("row_key", np.uint64),  # of that permutation
        ("symmetry_key", np.uint64),  # of the hash that chooses each position's symmetry
        ("first_symmetry", np.int64),  # Among the `Orientations`, it chooses from here on,
        ("symmetries", np.int64),  # and from so many.
    ],
    align=True,
)


class Runs(NamedTuple):
    """Samples in order, as r runs. A run is consecutive rows of one shuffled block."""

    block: np.ndarray  # int64 (r,)
    first: np.ndarray  # int64 (r,)
    length: np.ndarray  # int64 (r,)
    real: np.ndarray  # bool (r,): False for padding


@dataclass(frozen=True)
class Segment:
    """Which samples to take from which blocks."""

    blocks: Blocks
    keys: np.ndarray  # BLOCK_KEY (b,)
    runs: Runs  # with the blocks numbered as in those two

    def __len__(self) -> int:
        return int(self.runs.length.sum())

    @staticmethod
    def of_all_rows(blocks: Blocks, keys: np.ndarray) -> Segment:
        """Return the segment that takes every row of these blocks in order."""
        count = len(keys)
        first, real = np.zeros(count, np.int64), np.ones(count, np.bool_)
        return Segment(blocks, keys, Runs(np.arange(count), first, blocks.size, real))

    @staticmethod
    def of_rows(blocks: Blocks, keys: np.ndarray, block: np.ndarray, row: np.ndarray) -> Segment:
        """Return the segment that takes, for each i, row `row[i]` of the block `block[i]`."""
        length, real = np.ones(len(row), np.int64), np.ones(len(row), np.bool_)
        return Segment(blocks, keys, Runs(block, row, length, real))


def shuffled(blocks: Blocks, keys: np.ndarray, slots: Slots) -> Blocks:
    """Prepare blocks on the host for `gather`, by copying each one's rows in their shuffled order.

    A block fits in the processor's cache, so this is quick, and `gather` then only has to copy
    consecutive rows. The result has one more slot, for the int32 numbers that the rows had before.
    Its address is 0 if the blocks are not shuffled.
    """
    if not keys["is_shuffled"].all():
        no_rows = np.zeros(len(keys), np.int64)
        return blocks._replace(addresses=np.column_stack([blocks.addresses, no_rows]))
    memory, addresses = _shuffled(
        blocks.addresses, blocks.size, keys["row_key"].copy(), slots.widths, slots.offsets_of
    )
    return Blocks.held_by(memory, addresses, blocks.size)


def gather(segment: Segment, slots: Slots) -> Positions:
    """Copy a segment's samples into one table, in order. Its blocks come from `shuffled`.

    The table also has the scratch columns index (int64), mask (bool) and symmetry (uint8).
    """
    old_rows = segment.blocks.addresses[:, -1].copy()
    names = ("first", "symmetry_key", "first_symmetry", "symmetries")
    of_blocks = [segment.keys[name].copy() for name in names]
    index, symmetry, mask = _identities(old_rows, *of_blocks, *segment.runs)
    table = take_runs(segment.blocks, slots, *segment.runs[:3])
    return table.with_scratch(index=index, mask=mask, symmetry=symmetry)


@kernel
def _shuffled(
    old: np.ndarray,
    sizes: np.ndarray,
    row_keys: np.ndarray,
    widths: np.ndarray,
    offsets_of: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """From the `old` addresses: the uint8 memory of the copies, and their own addresses."""
    lengths = array_bytes(old, sizes, widths, offsets_of)
    slots = old.shape[1]
    # Each array is followed by room for `copy_short`'s excess, and starts at a multiple of 8.
    new, end = np.empty((len(sizes), slots + 1), np.int64), 0
    for block, size in enumerate(sizes):
        for slot in range(slots + 1):
            new[block, slot] = end
            end += ((lengths[block, slot] if slot < slots else 4 * size) + MOST_EXCESS + 7) // 8 * 8
    memory = np.empty(end, np.uint8)
    for block, size in enumerate(sizes):
        for slot in range(slots + 1):
            new[block, slot] += memory.ctypes.data
        rows = permute_all(np.arange(size), size, row_keys[block])
        for i in range(size):
            pointer_to(new[block, slots], np.int32(0))[i] = rows[i]
        for slot, width in enumerate(widths):
            target, source, at = new[block, slot], old[block, slot], offsets_of[slot]
            if at < 0:
                for i in range(size):
                    copy_short(target + i * width, source + rows[i] * width, width, width)
            else:
                usual = lengths[block, slot] // size
                _take_ragged(target, new[block, at], source, old[block, at], rows, width, usual)
    return memory, new


@inlined
def _take_ragged(
    target: int,
    offsets: int,
    source: int,
    old_offsets: int,
    rows: np.ndarray,
    width: int,
    usual: int,
) -> None:
    """Copy these rows of a ragged column, with new offsets. The first four are addresses."""
    new_offsets = pointer_to(offsets, np.int32(0))
    end = new_offsets[0] = 0
    for i in range(len(rows)):
        start = offset_at(old_offsets, rows[i])
        count = offset_at(old_offsets, rows[i] + 1) - start
        copy_short(target + end * width, source + start * width, count * width, usual)
        end += count
        new_offsets[i + 1] = end


@kernel
def _identities(
    old_rows: np.ndarray,
    firsts: np.ndarray,
    symmetry_keys: np.ndarray,
    first_symmetries: np.ndarray,
    symmetries: np.ndarray,
    block: np.ndarray,
    first: np.ndarray,
    length: np.ndarray,
    real: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each sample's int64 index, the uint8 symmetry that a hash of it chooses, and its mask.

    The first five arguments have a value for each block, and the last four are the `Runs`.
    """
    index = np.empty(length.sum(), np.int64)
    symmetry, mask, end = np.empty(len(index), np.uint8), np.empty(len(index), np.bool_), 0
    for run in range(len(block)):
        number = uint64(block[run])
        address, key, count = old_rows[number], symmetry_keys[number], uint32(symmetries[number])
        first_index, first_symmetry = firsts[number], first_symmetries[number]
        for place in range(first[run], first[run] + length[run]):
            row = pointer_to(address, np.int32(0))[place] if address else place
            drawn = uint32(keyed_hash(first_index + row, key))
            # Most games have a power of two, which needs no division.
            chosen = uint32(drawn % count) if count & count - 1 else drawn & uint32(count - 1)
            index[uint64(end)], symmetry[uint64(end)] = first_index + row, first_symmetry + chosen
            mask[uint64(end)] = real[run]
            end += 1
    return index, symmetry, mask
