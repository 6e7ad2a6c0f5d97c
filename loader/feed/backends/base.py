"""What a backend implements: turning the raw history of chosen samples into a batch's inputs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from loader.batch import Batch
from loader.dataset.table import Positions
from loader.feed.assembler import Assembler
from loader.feed.gather import Block, Segment, Slots, gather

_MOST_THREADS = 4  # Memory is the limit by then, and each thread holds a batch.


def default_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


class Backend(ABC):
    """A batch takes four steps. `store` and `gather` work on the host unless they are overridden.

    Args:
        history: How many boards to show.
    """

    name: ClassVar[str]
    segment_samples: ClassVar[int] = 1 << 16  # how many a feed gathers at once
    least_ahead: ClassVar[int] = 1  # how many batches a feed prepares ahead, if it has few threads

    def __init__(self, assembler: Assembler, history: int) -> None:
        self.assembler, self.encoding = assembler, assembler.encoding
        self.output, self.slots = self.encoding.output, Slots(assembler.types)
        self.history = min(history, self.encoding.history_length)

    @property
    def block_device(self) -> torch.device:
        """Where `store` keeps blocks."""
        return torch.device("cpu")

    def store(self, tables: Sequence[tuple[int, Positions]]) -> list[Block]:
        """Put blocks, each given with its first index, where `gather` can reach them."""
        blocks = []
        for first, table in tables:
            arrays = self.slots.arrays(table)
            blocks.append(Block(first, len(table), [a.ctypes.data for a in arrays], arrays))
        return blocks

    def gather(self, segment: Segment) -> Any:
        """The work that is done once for all of a segment's batches."""
        samples = self.assembler.finalise(gather(segment, self.assembler.types, self.slots))
        samples = samples.with_columns(depth=np.minimum(samples["depth"], self.history - 1))
        samples.offsets()  # Worked out here, and not while other threads wait for a batch.
        return samples

    @abstractmethod
    def threads(self, allowed: int) -> int:
        """How many threads should call `prepare`. With none, the caller does."""

    @abstractmethod
    def prepare(self, gathered: Any, start: int, stop: int) -> Any:
        """As much of the batch of samples `start` to `stop` as can be done ahead of the caller."""

    @abstractmethod
    def finish(self, prepared: Any) -> Batch:
        """The rest, on the caller's thread and stream."""

    def whole_batch(self, segment: Segment) -> Batch:
        """All of a segment's samples, made on this thread."""
        return self.finish(self.prepare(self.gather(segment), 0, len(segment)))


class CopyStream:
    """Copies to a device that overlap with its computing. Off CUDA there is nothing to manage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make, fill and send buffers inside this."""
        if self._stream is None:
            yield
            return
        # Selecting the device keeps pinning from making a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def buffer(self, size: int) -> torch.Tensor:
        """uint8 (size,) on the host. torch reuses pinned memory only once its copies have ended."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream))

    def send(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.to(self._device, non_blocking=bool(self._stream))

    def mark(self) -> torch.cuda.Event | None:
        """An event after all that has been sent so far."""
        return self._stream.record_event() if self._stream else None
