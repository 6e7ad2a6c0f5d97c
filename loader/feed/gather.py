"""Choosing samples from blocks, and gathering them on the host.

A feed gathers the samples of many consecutive steps at once, as one *segment*, so that Python's
cost for each block is spread over many samples. Kernels are given the memory addresses of the
blocks' arrays, so that one call can copy from any number of blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from loader.compiled import copy_from, kernel
from loader.dataset.schema import ColumnTypes, column
from loader.dataset.table import Positions, as_words
from loader.feed.order import Runs
from loader.hashing import keyed_hash, permute_all


class Block(NamedTuple):
    """A block as a backend's kernels see it during one pass through the data."""

    words: list[int]  # 64 bits each: the addresses of its arrays, then numbers for the backend
    memory: Any  # whatever keeps those addresses valid


class Slots:
    """Says where in `Block.words` the address of each of a block's arrays is.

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


@dataclass(frozen=True)
class Segment:
    """Which samples to take from which blocks, and how to choose their symmetries."""

    blocks: list[Block]
    runs: Runs  # with the blocks numbered as in that list
    symmetries: int = 1  # how many to choose from: a power of two

    def __len__(self) -> int:
        return int(self.runs.length.sum())

    @staticmethod
    def of_all_rows(blocks: list[Block], sizes: list[int]) -> "Segment":
        """Return the segment that takes every row of these blocks in order, with no symmetry."""
        count = len(sizes)
        runs = Runs(
            np.arange(count), np.zeros(count, np.int64), np.array(sizes), np.ones(count, np.bool_)
        )
        return Segment(blocks, runs)


def host_block(
    table: Positions, first: int, row_key: int | None, symmetry_key: int, slots: Slots
) -> Block:
    """Prepare a table for `gather`.

    Its rows are shuffled now, while they are in the processor's cache, so that `gather` only has to
    copy consecutive rows.

    Args:
        first: The index of the table's first position in its split.
        row_key: The key of the permutation of its rows, or None to keep their order.
        symmetry_key: The key of the hash that chooses each position's symmetry.

    Returns:
        A block whose words are the addresses of the arrays in `slots`, the address of the
        positions' int64 indices, and `symmetry_key`.
    """
    rows = np.arange(len(table))
    if row_key is not None:
        rows = permute_all(rows, len(rows), uint64(row_key))
        table = table.take(rows)
    arrays = [table[name] for name in slots.columns]
    arrays += [table.offsets(lengths) for lengths in slots.offsets]
    arrays.append(rows + first)
    addresses = [array.ctypes.data for array in arrays]
    return Block([*addresses, symmetry_key], arrays)


def gather(segment: Segment, types: ColumnTypes, slots: Slots) -> Positions:
    """Copy a segment's samples into one table, in order. Its blocks come from `host_block`.

    The table also has the scratch columns index (int64), mask (bool) and symmetry (uint8).
    """
    block, first, length, real = segment.runs
    words = np.array([each.words for each in segment.blocks], np.uint64).T.copy()
    addresses = words[:-1].view(np.int64)  # (arrays, blocks)
    symmetry_keys = words[-1]  # (blocks,)
    entries = {
        lengths: _entries_of_runs(addresses[slot], block, first, length)
        for lengths, slot in slots.offsets.items()
    }

    def copied(slot: int, dtype: str, shape: tuple[int, ...], lengths: str | None) -> np.ndarray:
        starts, counts = entries[lengths] if lengths else (first, length)
        values = np.empty((int(counts.sum()), *shape), dtype)
        width = int(np.prod(shape))
        _copy_runs(addresses[slot], block, starts, counts, width, as_words(values).ravel())
        return values

    columns = {}
    for name, held in types.items():
        if held.constant is None:
            columns[name] = copied(
                slots.columns[name], held.dtype, held.shape, column(name).lengths
            )
        else:
            columns[name] = np.array(held.constant, held.dtype)
    index = copied(len(slots), "int64", (), None)  # `host_block` put it after the slots.
    symmetry = _symmetries(index, segment.symmetries, symmetry_keys[block], length)
    return Positions(columns, {"index": index, "mask": real.repeat(length), "symmetry": symmetry})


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
    end = 0
    for run in range(len(block)):
        copy_from(values, end, addresses[block[run]], starts[run] * width, counts[run] * width)
        end += counts[run] * width


@kernel
def _symmetries(index: np.ndarray, count: int, keys: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Choose one of `count` symmetries for each sample, by hashing its index with its run's key."""
    result, end = np.empty(len(index), np.uint8), 0
    for run in range(len(keys)):
        for i in range(end, end + length[run]):
            result[uint64(i)] = keyed_hash(index[uint64(i)], keys[run]) & uint64(count - 1)
        end += length[run]
    return result
