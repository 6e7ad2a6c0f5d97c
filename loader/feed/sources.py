"""Where a feed's blocks come from: the store in every epoch, or memory."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loader.dataset.layouts import legal_bits
from loader.dataset.schema import ColumnType, ColumnTypes
from loader.dataset.split import Split
from loader.dataset.table import Positions
from loader.errors import UsageError
from loader.feed.backends.base import Backend
from loader.feed.gather import Block
from loader.feed.order import Order, Permutation
from loader.games import Game
from loader.progress import size_text
from loader.storage import DiskPath
from loader.threads import OrderedMap

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_OFFSET_BYTES = 8  # for each position and ragged column, at the most
_JOINED_POSITIONS = 1 << 14  # Small commits are joined in memory until they have so many.


@dataclass(frozen=True)
class AddedColumns:
    """The columns that are not stored, but made when a block is read."""

    game: Game
    legal: bool = False
    dataset: int | None = None  # which part of a mixture

    def types(self, stored: ColumnTypes) -> dict[str, ColumnType]:
        """The types of a block's columns, once `add` has added these."""
        types = dict(stored)
        if self.legal:
            types["legal"] = ColumnType("uint8", (math.ceil(self.game.num_moves / 8),))
        if self.dataset is not None:
            types["dataset"] = ColumnType("uint8", (), self.dataset)
        return types

    def add(self, table: Positions) -> Positions:
        if self.legal:
            table = table.with_columns(legal=legal_bits(table, self.game))
        if self.dataset is not None:
            table = table.with_columns(dataset=np.array(self.dataset, np.uint8))
        return table


class BlockSource:
    """A split's blocks, in the form that one backend takes. Any thread may ask for them."""

    blocks_ahead = 64  # Lanes of equal length tend to need their next blocks at the same time.

    def __init__(self, split: Split, backend: Backend, added: AddedColumns | None = None) -> None:
        self.split, self.backend, self.positions = split, backend, split.positions
        self.reads_at_once = _DISK_READS if isinstance(split.root, DiskPath) else _REMOTE_READS
        self._added, self._firsts = added or AddedColumns(split.game), split.block_firsts
        self._kept: list[Any] = []

    def order(self, seed: int, pass_number: int, shuffle: bool) -> Order | Permutation:
        return Order(self.split.block_sizes, self.split.lanes, seed, pass_number, shuffle)

    def block(self, number: int, row_key: int | None, symmetry_key: int) -> Block:
        kept = self._kept[number] if self._kept else self.backend.keep(self._read(number))
        return self.backend.block(kept, int(self._firsts[number]), row_key, symmetry_key)

    def make_resident(self) -> None:
        """Read all blocks, since a rank gets other ones in every epoch."""
        remedy = "Leave out resident=True to read the blocks as they are needed"
        with self._reading(range(len(self._firsts)), remedy) as tables:
            self._kept = list(map(self.backend.keep, tables))

    def _read(self, number: int) -> Positions:
        table = self._added.add(self.split.read_block(number))
        return table.astype(self.backend.assembler.types)

    @contextlib.contextmanager
    def _reading(self, numbers: range, remedy: str) -> Iterator[Iterator[Positions]]:
        """Read these blocks in order to keep them, or refuse with `remedy` if they do not fit."""
        split, device = self.split, self.backend.block_device
        positions = int(split.block_sizes[numbers.start : numbers.stop].sum())
        offset_bytes = _OFFSET_BYTES * len(self.backend.slots.offsets)
        needed = positions * (split.bytes_in_memory + offset_bytes)

        def refusal(room: str) -> UsageError:
            return UsageError(
                f"Holding {positions:,} positions of {split.root} needs {size_text(needed)} of "
                f"memory on {device}, and {room}. {remedy}."
            )

        if needed > (free := free_memory(device)):
            raise refusal(f"{size_text(free)} is free")
        # From a disk, threads would only take turns at the many tiny blocks of a self-play run.
        has_tiny_blocks = isinstance(split.root, DiskPath) and not split.is_shuffled
        reads = 1 if has_tiny_blocks else self.reads_at_once
        try:
            with OrderedMap(self._read, numbers, "read", reads, 4 * reads, io=True) as tables:
                yield tables
        except (MemoryError, torch.OutOfMemoryError):
            raise refusal("the memory ran out") from None
        self.reads_at_once = 1


class WindowSource(BlockSource):
    """The newest positions of a split, held in memory so that they can be shuffled one by one."""

    blocks_ahead = 2  # All are at hand, and plans that wait are large.

    def __init__(
        self,
        split: Split,
        backend: Backend,
        added: AddedColumns,
        indices: range,
        earlier: BlockSource | None,
    ) -> None:
        """Hold these last `indices` of it. What `earlier` holds is not read again."""
        super().__init__(split, backend, added)
        self.positions, self._indices = len(indices), indices
        firsts: list[int] = []  # the index at which each of `_kept` starts
        self._end = int(split.block_firsts[split.block_of(self._indices.start)])  # of what is held
        self._tail: Positions | None = None  # the last of `_kept`, if more may be joined to it
        if isinstance(earlier, WindowSource) and self._goes_on_from(earlier):
            dropped = int(earlier._firsts.searchsorted(self._indices.start, "right")) - 1
            firsts, self._kept = earlier._firsts[dropped:].tolist(), earlier._kept[dropped:]
            self._end, self._tail = earlier._end, earlier._tail
        if self._end < indices.stop:
            self._read_the_rest(firsts)
        self._firsts = np.array(firsts)
        self.reads_at_once = 1

    def order(self, seed: int, pass_number: int, shuffle: bool) -> Permutation:
        return Permutation(self._indices, self._firsts, seed, pass_number, shuffle)

    def _goes_on_from(self, earlier: "WindowSource") -> bool:
        """Whether `earlier` holds the start of this window, and nothing past its end."""
        holds_start = earlier._firsts[0] <= self._indices.start < earlier._end
        return (
            earlier.backend is self.backend and holds_start and earlier._end <= self._indices.stop
        )

    def _read_the_rest(self, firsts: list[int]) -> None:
        """Add the blocks from `_end` on to `_kept` and `firsts`, with small ones joined."""
        split, waiting = self.split, []
        start = self._end  # of the tables that wait to be joined
        if self._tail is not None:
            waiting.append(self._tail)
            start = firsts.pop()
            self._kept.pop()
        numbers = range(split.block_of(self._end), len(split.block_sizes))
        remedy = "Give a smaller window, or shuffle it once with `board-loader convert DATASET NEW`"
        with self._reading(numbers, remedy) as tables:
            for table in tables:
                waiting.append(table)
                self._end += len(table)
                is_full = self._end - start >= _JOINED_POSITIONS
                if is_full or self._end == self._indices.stop:
                    joined = Positions.concat(waiting)
                    firsts.append(start)
                    self._kept.append(self.backend.keep(joined))
                    self._tail = None if is_full else joined
                    start, waiting = self._end, []


def free_memory(device: torch.device) -> int:
    """How many more bytes this process can use on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # A container may allow less than the machine.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
