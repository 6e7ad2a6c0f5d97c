"""Choosing samples from blocks, and gathering them on the host.

A feed works on a *segment* at a time: enough consecutive steps that Python's cost for each block
vanishes. Kernels find blocks by their addresses, so that one call can copy from any number of them.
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

    words: list[int]  # the addresses of the arrays that `Slots` lists, then what the backend adds
    memory: Any  # whatever keeps those addresses valid


class Slots:
    """The arrays of a block, in order: its stored columns, then the offsets of the ragged ones."""

    def __init__(self, types: ColumnTypes) -> None:
        stored = [name for name, held in types.items() if held.constant is None]
        lengths = sorted(set(filter(None, (column(name).lengths for name in types))))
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
        numbers = np.arange(len(sizes))
        return Segment(blocks, Runs(numbers, 0 * numbers, np.array(sizes), numbers >= 0))


def host_block(
    table: Positions, first: int, row_key: int | None, symmetry_key: int, slots: Slots
) -> Block:
    """Shuffled now, while it is in the processor's cache, a block is later only copied in runs."""
    rows = np.arange(len(table))
    if row_key is not None:
        rows = permute_all(rows, len(rows), uint64(row_key))
        table = table.take(rows)
    arrays = [*map(table.__getitem__, slots.columns), *map(table.offsets, slots.offsets)]
    arrays.append(rows + first)
    return Block([*(array.ctypes.data for array in arrays), symmetry_key], arrays)


def gather(segment: Segment, types: ColumnTypes, slots: Slots) -> Positions:
    """The samples of `host_block`s in order, with the scratch columns index, mask and symmetry."""
    block, first, length, real = segment.runs
    words = np.array([each.words for each in segment.blocks], np.uint64).T.copy()
    addresses, symmetry_keys = words[:-1].view(np.int64), words[-1]  # (arrays, blocks), (blocks,)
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

    columns = {
        name: copied(slots.columns[name], held.dtype, held.shape, column(name).lengths)
        if held.constant is None
        else np.array(held.constant, held.dtype)
        for name, held in types.items()
    }
    index = copied(len(slots), "int64", (), None)
    symmetry = _symmetries(index, segment.symmetries, symmetry_keys[block], length)
    return Positions(columns, {"index": index, "mask": real.repeat(length), "symmetry": symmetry})


@kernel
def _entries_of_runs(
    offsets: np.ndarray, block: np.ndarray, first: np.ndarray, length: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts in a ragged column, and how many entries it has there."""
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
    end = 0
    for run in range(len(block)):
        copy_from(values, end, addresses[block[run]], starts[run] * width, counts[run] * width)
        end += counts[run] * width


@kernel
def _symmetries(index: np.ndarray, count: int, keys: np.ndarray, length: np.ndarray) -> np.ndarray:
    result, end = np.empty(len(index), np.uint8), 0
    for run in range(len(keys)):
        for i in range(end, end + length[run]):
            result[uint64(i)] = keyed_hash(index[uint64(i)], keys[run]) & uint64(count - 1)
        end += length[run]
    return result
