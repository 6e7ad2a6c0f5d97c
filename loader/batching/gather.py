"""Choosing samples from blocks, and gathering them on the host.

A feed gathers the samples of many consecutive steps at once, as one *segment*. Blocks are described
by arrays, with the memory addresses of their columns, so that one call of a kernel can copy from
any number of them. No Python runs for a single block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import carray
from numpy import uint64

from loader.compiled import copy_from, copy_items, kernel, pointer_to
from loader.hashing import keyed_hash, permute_all
from loader.table.positions import Positions, as_words, starts_of, take_entries
from loader.table.schema import ColumnTypes, column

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


class Blocks(NamedTuple):
    """b blocks in the memory of the host or of a device."""

    addresses: np.ndarray  # int64 (b, slots): where each of a block's arrays starts
    size: np.ndarray  # int64 (b,): its number of rows
    memory: np.ndarray  # object (b,): whatever keeps its addresses valid

    def take(self, numbers: np.ndarray) -> Blocks:
        return Blocks(*(values[numbers] for values in self))

    @staticmethod
    def concat(several: Sequence[Blocks]) -> Blocks:
        if len(several) == 1:
            return several[0]
        return Blocks(*(np.concatenate(values) for values in zip(*several, strict=True)))


class Slots:
    """Says which of a block's arrays each column of `Blocks.addresses` points to.

    Attributes:
        columns: The slot of each column, except constant ones, which have no array.
        offsets: For each column that counts a ragged column's entries, the slot of its running sum.
            That array says where each position's entries start.
    """

    def __init__(self, types: ColumnTypes) -> None:
        stored = [name for name, held in types.items() if held.constant is None]
        counted_by = {column(name).lengths for name in types}
        lengths = sorted(name for name in counted_by if name)
        self.columns = {name: slot for slot, name in enumerate(stored)}
        self.offsets = {name: slot for slot, name in enumerate(lengths, len(stored))}

    def __len__(self) -> int:
        return len(self.columns) + len(self.offsets)

    def arrays(self, table: Positions) -> list[np.ndarray]:
        """The table's array for each slot."""
        columns = [table.columns[name] for name in self.columns]
        return columns + [table.offsets(lengths) for lengths in self.offsets]

    def blocks(
        self, starts: Sequence[int], arrays: list[np.ndarray], sizes: np.ndarray, memory: Any
    ) -> Blocks:
        """Describe consecutive blocks of int64 `sizes` rows, which share one array for each slot.

        Args:
            starts: Each array's address, which may be that of a copy on a device.
            memory: What keeps those addresses valid.
        """
        row_bytes = [array.itemsize * math.prod(array.shape[1:]) for array in arrays]
        for name, slot in self.columns.items():
            if column(name).lengths:  # Its offsets count from the start of the shared array.
                row_bytes[slot] = 0
        addresses = np.array(starts) + starts_of(sizes)[:, None] * np.array(row_bytes)
        owners = np.empty(len(sizes), object)
        owners.fill(memory)
        return Blocks(addresses, sizes, owners)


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


def on_host(arrays: list[np.ndarray], sizes: np.ndarray, slots: Slots) -> Blocks:
    """`Slots.blocks` for arrays that stay where they are."""
    arrays = [np.ascontiguousarray(array) for array in arrays]
    return slots.blocks([array.ctypes.data for array in arrays], arrays, sizes, arrays)


def shuffled(blocks: Blocks, keys: np.ndarray, types: ColumnTypes, slots: Slots) -> Blocks:
    """Prepare blocks on the host for `gather`, by copying each one's rows in their shuffled order.

    A block fits in the processor's cache, so this is quick, and `gather` then only has to copy
    consecutive rows. The result has one more slot, for the int64 numbers that the rows had before.
    Its address is 0 if the blocks are not shuffled.
    """
    if not keys["is_shuffled"].all():
        no_rows = np.zeros(len(keys), np.int64)
        return blocks._replace(addresses=np.column_stack([blocks.addresses, no_rows]))
    sizes, addresses = blocks.size, blocks.addresses.T.copy()
    rows = _permuted_rows(sizes, keys["row_key"].copy())
    arrays, offsets = {}, {}
    for lengths, slot in slots.offsets.items():
        offsets[lengths] = _shuffled_offsets(addresses[slot], sizes, rows)
    for name, slot in slots.columns.items():
        held = types[name]
        if counted_by := column(name).lengths:
            entries, old, new = offsets[counted_by]
            values = take_entries(addresses[slot], entries, sizes, old, new, held.dtype)
        else:
            values = np.empty((len(rows), *held.shape), held.dtype)
            _take_rows(addresses[slot], sizes, rows, as_words(values).ravel())
        arrays[name] = values
    new_offsets = [new for _, _, new in offsets.values()]
    return on_host([*arrays.values(), *new_offsets, rows], sizes, slots)


def gather(segment: Segment, types: ColumnTypes, slots: Slots) -> Positions:
    """Copy a segment's samples into one table, in order. Its blocks come from `shuffled`.

    The table also has the scratch columns index (int64), mask (bool) and symmetry (uint8).
    """
    block, first, length, real = segment.runs
    addresses = segment.blocks.addresses.T.copy()  # (slots + 1, blocks)
    entries = {
        lengths: _entries_of_runs(addresses[slot], block, first, length)
        for lengths, slot in slots.offsets.items()
    }
    columns = {}
    for name, held in types.items():
        if held.constant is None:
            lengths = column(name).lengths
            starts, counts = entries[lengths] if lengths else (first, length)
            columns[name] = np.empty((int(counts.sum()), *held.shape), held.dtype)
            values, width = as_words(columns[name]).ravel(), math.prod(held.shape)
            _copy_runs(addresses[slots.columns[name]], block, starts, counts, width, values)
        else:
            columns[name] = np.array(held.constant, held.dtype)
    names = ("first", "symmetry_key", "first_symmetry", "symmetries")
    of_blocks = [segment.keys[name].copy() for name in names]
    index, symmetry = _indices_and_symmetries(addresses[-1], *of_blocks, block, first, length)
    return Positions(columns, {"index": index, "mask": real.repeat(length), "symmetry": symmetry})


@kernel
def _permuted_rows(sizes: np.ndarray, row_keys: np.ndarray) -> np.ndarray:
    """Return each block's permutation of its rows, end to end, as int64 (sum of sizes,)."""
    rows, end = np.empty(sizes.sum(), np.int64), 0
    for block, size in enumerate(sizes):
        copy_items(rows, end, permute_all(np.arange(size), size, row_keys[block]), 0, size)
        end += size
    return rows


@kernel
def _take_rows(
    addresses: np.ndarray, sizes: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    """Fill flat `values` with the `rows` of one column of each block."""
    width, end = len(values) // len(rows), 0
    for block, size in enumerate(sizes):
        if width == 1:
            stored = carray(pointer_to(addresses[block], values[0]), size)
            for i in range(end, end + size):
                values[uint64(i)] = stored[uint64(rows[uint64(i)])]
        else:
            for i in range(end, end + size):
                copy_from(values, i * width, addresses[block], rows[uint64(i)] * width, width)
        end += size


@kernel
def _shuffled_offsets(
    addresses: np.ndarray, sizes: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the `addresses` of the blocks' offsets: `take_entries`'s entries, starts and offsets."""
    entries = np.empty_like(sizes)
    starts, new = np.empty_like(rows), np.empty(len(rows) + 1, np.int64)
    end = total = new[0] = 0
    for block, size in enumerate(sizes):
        old = carray(pointer_to(addresses[block], rows[0]), size + 1)
        entries[block] = old[size]
        for i in range(end, end + size):
            row = rows[uint64(i)]
            starts[uint64(i)] = old[uint64(row)]
            total += old[uint64(row + 1)] - old[uint64(row)]
            new[uint64(i + 1)] = total
        end += size
    return entries, starts, new


@kernel
def _entries_of_runs(
    offsets: np.ndarray, block: np.ndarray, first: np.ndarray, length: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run starts in a ragged column, and how many entries it has there.

    `offsets` has the address of each block's offsets for that column.
    """
    starts, stops = np.empty_like(first), np.empty_like(first)
    for run in range(len(block)):
        copy_from(starts, run, offsets[block[run]], first[run], 1)
        copy_from(stops, run, offsets[block[run]], first[run] + length[run], 1)
    return starts, stops - starts


@kernel
def _copy_runs(
    addresses: np.ndarray,
    block: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    width: int,
    values: np.ndarray,
) -> None:
    """Copy each run's rows, of `width` items each, from its block's address into flat `values`."""
    # Scattered rows miss the cache. Fetching each one's first item in a loop with no call lets
    # those waits overlap, and for most columns of a single row that item is all.
    end = 0
    for run in range(len(block)):
        if counts[run]:
            copy_from(values, end, addresses[block[run]], starts[run] * width, 1)
        end += counts[run] * width
    end = 0
    for run in range(len(block)):
        if counts[run] * width > 1:
            copy_from(values, end, addresses[block[run]], starts[run] * width, counts[run] * width)
        end += counts[run] * width


@kernel
def _indices_and_symmetries(
    old_rows: np.ndarray,
    firsts: np.ndarray,
    symmetry_keys: np.ndarray,
    first_symmetries: np.ndarray,
    symmetries: np.ndarray,
    block: np.ndarray,
    first: np.ndarray,
    length: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's int64 index, and the uint8 symmetry that a hash of it chooses.

    The first five arguments have a value for each block, and the last three for each run.
    """
    index = np.empty(length.sum(), np.int64)
    symmetry, end = np.empty(len(index), np.uint8), 0
    for run in range(len(block)):
        address, count = old_rows[block[run]], np.uint32(symmetries[block[run]])
        for step in range(length[run]):
            row = first[run] + step
            if address:
                row = pointer_to(address, row)[row]
            index[uint64(end)] = firsts[block[run]] + row
            drawn = keyed_hash(index[uint64(end)], symmetry_keys[block[run]])
            symmetry[uint64(end)] = first_symmetries[block[run]] + np.uint32(
                np.uint32(drawn) % count
            )
            end += 1
    return index, symmetry
