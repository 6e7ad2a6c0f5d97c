"""Blocks of positions where they lie in memory, described by the addresses of their arrays.

Stored blocks are then used straight from the bytes that were read. One call of a kernel serves any
number of blocks and columns, so no Python runs for a single one. The kernels here copy bytes, and
check no bound: `bounds` does that for all that is read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import carray
from numpy import int32, uint8, uint16, uint32, uint64

from loader.compiled import MOST_EXCESS, copy_short, helper, kernel, pointer_to, prefetch
from loader.errors import UsageError
from loader.table.positions import Positions, starts_of, sum_up
from loader.table.schema import ColumnType, ColumnTypes, column

OFFSET_BYTES = 4
_MOST_ENTRIES = 2**31 - 1  # of a block's ragged column, since offsets are int32
_RUNS_AHEAD = 16  # Scattered runs miss the cache. Asking for them early lets those waits overlap.


class Slots:
    """Says which of a block's arrays each column of `Blocks.addresses` points to.

    Attributes:
        columns: The slot of each column, except constant ones, which have no array.
        offsets: For each column that counts a ragged column's entries, the slot of its running sum.
            That is int32 (rows + 1,), and says where each position's entries start.
        widths: int64 (columns,): the bytes of a position's value, or of a ragged column's entry.
        offsets_of: int64 (columns,): the slot of each ragged column's offsets, and −1 for others.
        counts: int64 (offsets,): the slot of the column that each of the offsets sums up.
    """

    def __init__(self, types: ColumnTypes) -> None:
        self.types = types
        stored = {name: held for name, held in sorted(types.items()) if held.constant is None}
        counted_by = [column(name).lengths for name in stored]
        lengths = sorted(set(filter(None, counted_by)))
        self.columns = {name: slot for slot, name in enumerate(stored)}
        self.offsets = {name: slot for slot, name in enumerate(lengths, len(stored))}
        self.widths = np.array(
            [np.dtype(held.dtype).itemsize * math.prod(held.shape) for held in stored.values()]
        )
        self.offsets_of = np.array([self.offsets[by] if by else -1 for by in counted_by])
        self.counts = np.array([self.columns[name] for name in lengths])

    def __len__(self) -> int:
        return len(self.columns) + len(self.offsets)


def slots_of(types: ColumnTypes) -> Slots:
    """`Slots` that are made once for types that come again and again."""
    # A constant of −0.0 equals one of 0.0, but is stored as other bytes.
    return _recent_slots(tuple((name, held, repr(held.constant)) for name, held in types.items()))


@functools.lru_cache(maxsize=64)
def _recent_slots(key: tuple[tuple[str, ColumnType, str], ...]) -> Slots:
    return Slots({name: held for name, held, _ in key})


class Blocks(NamedTuple):
    """b blocks in the memory of the host or of a device. Use them only with their own `Slots`."""

    addresses: np.ndarray  # int64 (b, slots): where each of a block's arrays starts
    size: np.ndarray  # int64 (b,): its number of rows
    memory: np.ndarray  # object (b,): whatever keeps its addresses valid

    @staticmethod
    def held_by(memory: Any, addresses: np.ndarray, sizes: np.ndarray) -> Blocks:
        owners = np.empty(len(sizes), object)
        owners.fill(memory)
        return Blocks(addresses, sizes, owners)

    def take(self, numbers: np.ndarray) -> Blocks:
        return Blocks(*(values.take(numbers, axis=0) for values in self))

    @staticmethod
    def concat(several: Sequence[Blocks]) -> Blocks:
        if len(several) == 1:
            return several[0]
        return Blocks(*(np.concatenate(values) for values in zip(*several, strict=True)))


def with_offsets(
    memory: Any, addresses: np.ndarray, sizes: np.ndarray, slots: Slots
) -> tuple[Blocks, np.ndarray]:
    """The blocks whose columns are at int64 (b, columns) `addresses`, and their `array_bytes`."""
    addresses, offsets, most_entries = _with_offsets(addresses, sizes, slots.counts, slots.widths)
    if most_entries > _MOST_ENTRIES:
        raise UsageError(
            f"One column counts {most_entries:,} entries, and a block or a batch may have up to "
            f"{_MOST_ENTRIES:,}."
        )
    lengths = array_bytes(addresses, sizes, slots.widths, slots.offsets_of)
    return Blocks.held_by((memory, offsets), addresses, sizes), lengths


def as_blocks(table: Positions, slots: Slots, sizes: np.ndarray | None = None) -> Blocks:
    """A table of the slots' types as one block, or as consecutive ones of int64 `sizes` rows."""
    sizes = np.array([len(table)]) if sizes is None else sizes
    arrays = [np.ascontiguousarray(table.columns[name]) for name in slots.columns]
    firsts = np.array([array.ctypes.data for array in arrays])
    # Where a block starts in a ragged column is known only once its counts are summed up.
    rows_before = np.where(slots.offsets_of < 0, starts_of(sizes)[:, None], 0)
    blocks, lengths = with_offsets(arrays, firsts + rows_before * slots.widths, sizes, slots)
    ragged = np.flatnonzero(slots.offsets_of >= 0)
    blocks.addresses[1:, ragged] += lengths[:-1, ragged].cumsum(axis=0)
    return blocks


def as_table(blocks: Blocks, slots: Slots) -> Positions:
    """A copy of all rows of blocks on the host."""
    numbers = np.arange(len(blocks.size))
    return take_runs(blocks, slots, numbers, np.zeros_like(numbers), blocks.size)


def take_runs(
    blocks: Blocks, slots: Slots, block: np.ndarray, first: np.ndarray, length: np.ndarray
) -> Positions:
    """Copy r runs into one table. Run i is `length[i]` rows of `block[i]`, from `first[i]` on."""
    arrays = _take_runs(blocks.addresses, slots.widths, slots.offsets_of, block, first, length)
    columns = {}
    for name, held in slots.types.items():
        if held.constant is None:
            columns[name] = arrays[slots.columns[name]].view(held.dtype).reshape(-1, *held.shape)
        else:
            columns[name] = np.array(held.constant, held.dtype)
    return Positions(columns)


@helper
def offset_at(address: int, row: int) -> Any:
    """An item of the offsets at that address."""
    return np.int64(pointer_to(address, int32(0))[row])


@kernel
def array_bytes(
    addresses: np.ndarray, sizes: np.ndarray, widths: np.ndarray, offsets_of: np.ndarray
) -> np.ndarray:
    """int64 (b, slots): how long each array of each block is. The arguments are `Slots`'s."""
    lengths = np.empty(addresses.shape, np.int64)
    for block, size in enumerate(sizes):
        for slot in range(addresses.shape[1]):
            if slot >= len(widths):
                lengths[block, slot] = (size + 1) * OFFSET_BYTES
            elif offsets_of[slot] < 0:
                lengths[block, slot] = size * widths[slot]
            else:
                entries = offset_at(addresses[block, offsets_of[slot]], size)
                lengths[block, slot] = entries * widths[slot]
    return lengths


@kernel
def _with_offsets(
    columns: np.ndarray, sizes: np.ndarray, counts: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The addresses with further ones for the offsets, all of those, and the largest of them."""
    addresses = np.empty((len(sizes), len(widths) + len(counts)), np.int64)
    offsets = np.empty(len(counts) * (sizes.sum() + len(sizes)), int32)
    end = most = 0
    for block, size in enumerate(sizes):
        for slot in range(len(widths)):
            addresses[block, slot] = columns[block, slot]
        for number, slot in enumerate(counts):
            its_offsets, address = offsets[end : end + size + 1], columns[block, slot]
            if widths[slot] == 1:
                total = sum_up(its_offsets, carray(pointer_to(address, uint8(0)), size))
            elif widths[slot] == 2:
                total = sum_up(its_offsets, carray(pointer_to(address, uint16(0)), size))
            else:
                total = sum_up(its_offsets, carray(pointer_to(address, uint32(0)), size))
            addresses[block, len(widths) + number] = its_offsets.ctypes.data
            end, most = end + size + 1, max(most, total)
    return addresses, offsets, most


@kernel
def _take_runs(
    addresses: np.ndarray,
    widths: np.ndarray,
    offsets_of: np.ndarray,
    block: np.ndarray,
    first: np.ndarray,
    length: np.ndarray,
) -> list[np.ndarray]:
    """The bytes of each column, as uint8."""
    sources, counts = np.zeros(len(block) + _RUNS_AHEAD, np.int64), np.empty_like(length)
    columns = []
    for slot, width in enumerate(widths):
        total = 0
        for run in range(len(block)):
            start, stop, number = first[run], first[run] + length[run], uint64(block[run])
            if offsets_of[slot] >= 0:
                offsets = addresses[number, uint64(offsets_of[slot])]
                start, stop = offset_at(offsets, start), offset_at(offsets, stop)
            sources[run] = addresses[number, slot] + start * width
            counts[run] = (stop - start) * width
            total += counts[run]
        values, end = np.empty(total + MOST_EXCESS, uint8), 0
        usual = total // max(len(block), 1)
        for run in range(len(block)):
            prefetch(sources[run + _RUNS_AHEAD])
            copy_short(values.ctypes.data + end, sources[run], counts[run], usual)
            end += counts[run]
        columns.append(values[:total])
    return columns
