"""Where a feed's blocks come from: the store in every epoch or, for a resident feed, memory."""

import contextlib
from pathlib import Path
from typing import Any, NoReturn

import torch

from loader.dataset.snapshot import Split
from loader.errors import UsageError
from loader.feed.backends.base import Backend
from loader.feed.gather import Block
from loader.progress import size_text
from loader.storage import DiskPath
from loader.threads import OrderedMap

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_OFFSET_BYTES = 8  # for each position and ragged column, at the most


class BlockSource:
    """A split's blocks, in the form that one backend takes."""

    def __init__(self, split: Split, backend: Backend) -> None:
        self.backend, self._split = backend, split
        self.reads_at_once = _DISK_READS if isinstance(split.root, DiskPath) else _REMOTE_READS
        self._resident: list[Any] = []

    def block(self, number: int, row_key: int | None) -> Block:
        """Any thread may call this."""
        kept = self._resident[number] if self._resident else self._read(number)
        return self.backend.block(kept, int(self._split.block_firsts[number]), row_key)

    def make_resident(self) -> None:
        """Read all blocks, since a rank gets other ones in every epoch."""
        split, device = self._split, self.backend.block_device
        needed = split.bytes + _OFFSET_BYTES * len(self.backend.slots.offsets) * split.positions

        def refuse(room: str) -> NoReturn:
            raise UsageError(
                f"resident=True needs {size_text(needed)} of memory on {device} for the "
                f"{split.name} split of {split.root}, and {room}. Leave it out to read the "
                "blocks as they are needed."
            )

        if needed > (free := free_memory(device)):
            refuse(f"{size_text(free)} is free")
        numbers = range(len(split.block_sizes))
        try:
            with OrderedMap(self._read, numbers, "read", self.reads_at_once, io=True) as blocks:
                self._resident = list(blocks)
        except (MemoryError, torch.OutOfMemoryError):
            refuse("the memory ran out")
        self.reads_at_once = 1

    def _read(self, number: int) -> Any:
        return self.backend.keep(self._split.read_block(number))


def free_memory(device: torch.device) -> int:
    """In bytes."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # A container may allow less than the machine.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
