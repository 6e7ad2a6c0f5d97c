"""Batches of single positions by their index, from the store or from a split held in memory."""

import itertools
from typing import NamedTuple

import numpy as np

from loader.batching.backends.base import Backend, free_memory
from loader.batching.batch import Batch
from loader.batching.encoder import Encoder
from loader.batching.gather import BLOCK_KEY, Segment
from loader.dataset.split import Split
from loader.errors import UsageError
from loader.progress import size_text
from loader.table.addresses import Blocks, as_blocks
from loader.table.positions import Positions
from loader.threads import OrderedMap

_READS = 8  # at once
_READ_BYTES = 4 << 20  # Blocks are read in groups of about this size,
_HELD_BYTES = 128 << 20  # and joined up to this one. Large arrays get huge pages, which miss less.
_TRIAL_POSITIONS = 256


def from_the_store(
    split: Split, encoder: Encoder, index: np.ndarray, symmetry: np.ndarray | None
) -> tuple[Backend, Batch]:
    """Read each block that has some of the int64 (B,) indices once. Also returns the backend."""
    order = np.argsort(index, kind="stable")
    blocks = split.block_firsts.searchsorted(index[order], "right") - 1
    numbers, starts = np.unique(blocks, return_index=True)
    wanted = zip(numbers.tolist(), np.split(index[order], starts[1:]), strict=True)

    def read(entry: tuple[int, np.ndarray]) -> Positions:
        block, indices_in_it = entry
        return split.read_block(block).take(indices_in_it - split.block_firsts[block])

    with OrderedMap(read, wanted, "read", min(_READS, len(numbers)), io=True) as tables:
        table = Positions.concat(list(tables))
    types = encoder.types(split.types, split.game)
    table = encoder.prepared(table, split.game).astype(types)

    def made_by(backend: Backend) -> Batch:
        kept = backend.keep(as_blocks(table, backend.slots)).take(np.zeros_like(index))
        return _picked(backend, kept, np.argsort(order), index, symmetry)

    backend = encoder.backend(types, made_by)
    return backend, made_by(backend)


class Resident(NamedTuple):
    """A split's positions in their stored form, where a backend wants them. It never changes."""

    backend: Backend
    blocks: Blocks  # each made of consecutive stored ones
    firsts: np.ndarray  # int64 (b,): the index of each one's first position

    def batch(self, index: np.ndarray, symmetry: np.ndarray | None) -> Batch:
        block = self.firsts.searchsorted(index, "right") - 1
        row = index - self.firsts[block]
        return _picked(self.backend, self.blocks.take(block), row, index, symmetry)


def held(split: Split, encoder: Encoder, earlier: Resident | None) -> Resident:
    """Hold a split that has positions. What `earlier` has of it is not read again."""
    types, start = encoder.types(split.types, split.game), split.indices.start
    kept, firsts = [], np.empty(0, np.int64)
    if earlier and earlier.backend.assembler.types == types:
        backend, ends = earlier.backend, earlier.firsts + earlier.blocks.size
        left = np.flatnonzero(ends > start)  # The others were pruned.
        kept, firsts = [earlier.blocks.take(left)], earlier.firsts[left]
        start = max(start, int(ends[-1]))
    else:
        trial = np.array(split.indices[:_TRIAL_POSITIONS])
        backend, _ = from_the_store(split, encoder, trial, trial % len(split.game.cell_maps))

    each = max(backend.bytes_kept(split), 1)
    needed, free = (split.indices.stop - start) * each, free_memory(backend.block_device)
    if needed > free:
        raise UsageError(
            f"Holding {split.root} needs {size_text(needed)} more of memory on "
            f"{backend.block_device}, and {size_text(free)} is free. Leave out resident=True."
        )

    def read(numbers: np.ndarray) -> Positions:
        return encoder.prepared(split.read_blocks(numbers), split.game).astype(types)

    new = np.flatnonzero(split.block_firsts >= start)
    _, starts = np.unique(split.block_firsts[new] * each // _READ_BYTES, return_index=True)
    groups = np.split(new, starts)[1:]
    with OrderedMap(read, groups, "read", _READS, io=True) as tables:
        joined = _HELD_BYTES // _READ_BYTES
        for _ in groups[::joined]:
            table = Positions.concat(list(itertools.islice(tables, joined)))
            kept.append(backend.keep(as_blocks(table, backend.slots)))
    firsts = np.append(firsts, split.block_firsts[new[starts[::joined]]])
    return Resident(backend, Blocks.concat(kept), firsts)


def _picked(
    backend: Backend,
    blocks: Blocks,
    row: np.ndarray,
    index: np.ndarray,
    symmetry: np.ndarray | None,
) -> Batch:
    """Each sample names its block anew, so that its key can give its own index and symmetry."""
    keys = np.zeros(len(row), BLOCK_KEY)
    keys["first"], keys["symmetries"] = index - row, 1
    keys["first_symmetry"] = 0 if symmetry is None else symmetry
    blocks = backend.for_pass(blocks, keys)
    batch = backend.batch(Segment.of_rows(blocks, keys, np.arange(len(row)), row))
    if symmetry is None and backend.assembler.adds_symmetry:
        del batch.symmetry
    return batch
