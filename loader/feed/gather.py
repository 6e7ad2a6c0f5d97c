"""Choosing samples from blocks, and gathering them on the host.

A feed works on a *segment* at a time: enough consecutive steps that Python's cost for each block
vanishes. Blocks stay as they were stored. A kernel finds them by their addresses, so that one call
can copy from any number of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from loader.compiled import copy_from, kernel
from loader.dataset.schema import ColumnTypes, column
from loader.dataset.table import STRIDE, Positions, as_words
from loader.feed.order import Runs
from loader.hashing import keyed_hash, permute_in_place


class Block(NamedTuple):
    """A verified block, in the host's memory or a device's."""

    first: int  # the index of its first position
    size: int
    addresses: list[int]  # of the arrays that `Slots` lists
    memory: Any  # whatever keeps those alive


class Slots:
    """The arrays of a block, in order: its stored columns, then the offsets of the ragged ones."""

    def __init__(self, types: ColumnTypes) -> None:
        stored = [name for name, held in types.items() if held.constant is None]
        lengths = sorted(set(filter(None, (column(name).lengths for name in types))))
        self.columns = {name: slot for slot, name in enumerate(stored)}
        self.offsets = {name: slot for slot, name in enumerate(lengths, len(stored))}

    def arrays(self, table: Positions) -> list[np.ndarray]:
        return [*map(table.columns.__getitem__, self.columns), *map(table.offsets, self.offsets)]


@dataclass(frozen=True)
class Segment:
    """Which samples to take from which blocks. By default none is shuffled or turned."""

    blocks: list[Block]
    runs: Runs  # with the blocks numbered as in that list
    row_keys: np.ndarray | None = None  # uint64 (blocks,): what shuffles each block's rows
    symmetry_key: uint64 = uint64(0)  # noqa: RUF009
    symmetries: int = 1  # how many to choose from: a power of two

    def __len__(self) -> int:
        return int(self.runs.length.sum())


def all_rows(blocks: list[Block]) -> Segment:
    sizes = np.array([block.size for block in blocks])
    runs = Runs(np.arange(len(sizes)), np.zeros_like(sizes), sizes, np.ones(len(sizes), np.bool_))
    return Segment(blocks, runs)


def gather(segment: Segment, types: ColumnTypes, slots: Slots) -> Positions:
    """The samples in order, from blocks on the host, with the scratch index, mask and symmetry."""
    runs, blocks = segment.runs, segment.blocks
    firsts, sizes = np.array([block[:2] for block in blocks]).T.copy()
    addresses = np.array([block.addresses for block in blocks]).T.copy()  # (slots, blocks)
    keys = np.empty(0, np.uint64) if segment.row_keys is None else segment.row_keys
    rows = _rows(runs.block, runs.first, runs.length, sizes, keys)
    owners = np.repeat(runs.block, runs.length)

    def fixed_width(slot: int, dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        values = np.empty((len(rows), *shape), dtype)
        _gather_fixed(addresses[slot], owners, rows, as_words(values).ravel())
        return values

    columns = {
        name: np.array(held.constant, held.dtype)
        if held.constant is not None
        else fixed_width(slots.columns[name], held.dtype, held.shape)
        for name, held in types.items()
        if not column(name).lengths
    }
    for name, held in types.items():
        if lengths := column(name).lengths:
            offsets, counts = slots.offsets[lengths], columns[lengths]
            values = np.empty(int(counts.sum()) + STRIDE, held.dtype)
            where = (addresses[slots.columns[name]], addresses[offsets], sizes, owners)
            _gather_ragged(*where, fixed_width(offsets, "int64"), counts, as_words(values))
            columns[name] = values[:-STRIDE]

    index = firsts[owners] + rows
    symmetry = _symmetries(index, segment.symmetries, segment.symmetry_key)
    mask = np.repeat(runs.real, runs.length)
    return Positions(columns, {"index": index, "mask": mask, "symmetry": symmetry})


@kernel
def _rows(
    block: np.ndarray, first: np.ndarray, length: np.ndarray, sizes: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """int64 (n,): each sample's row in its block. With no keys, blocks are not shuffled."""
    rows, end = np.empty(length.sum(), np.int64), 0
    for run in range(len(block)):
        of_run = rows[end : end + length[run]]
        for i in range(len(of_run)):
            of_run[i] = first[run] + i
        if len(keys):
            permute_in_place(of_run, sizes[block[run]], keys[block[run]])
        end += length[run]
    return rows


@kernel
def _symmetries(index: np.ndarray, count: int, key: uint64) -> np.ndarray:
    result = np.empty(len(index), np.uint8)
    for i in range(len(index)):
        result[i] = keyed_hash(index[i], key) & uint64(count - 1)
    return result


@kernel
def _gather_fixed(
    addresses: np.ndarray, owners: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    width = len(values) // len(rows)
    if width == 1:  # Known to the compiler, this width makes each copy a single instruction.
        for i in range(len(rows)):
            copy_from(values, i, addresses[uint64(owners[i])], rows[i], 1)
    else:
        for i in range(len(rows)):
            copy_from(values, i * width, addresses[uint64(owners[i])], rows[i] * width, width)


@kernel
def _gather_ragged(
    addresses: np.ndarray,
    offset_addresses: np.ndarray,
    sizes: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    values: np.ndarray,
) -> None:
    totals, end = np.empty(len(sizes), np.int64), 0
    for block in range(len(sizes)):
        copy_from(totals, block, offset_addresses[block], sizes[block], 1)
    for i in range(len(starts)):
        owner, length = uint64(owners[i]), np.int64(lengths[i])
        # A copy of fixed length is a single instruction. The next sample overwrites the excess.
        if length <= STRIDE and starts[i] + STRIDE <= totals[owner]:
            copy_from(values, end, addresses[owner], starts[i], STRIDE)
        else:
            copy_from(values, end, addresses[owner], starts[i], length)
        end += int(length)
