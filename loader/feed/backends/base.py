"""What a backend implements: turning the raw history of chosen samples into a batch's inputs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from loader.batch import Batch
from loader.dataset.table import Positions
from loader.feed.assembler import Assembler
from loader.feed.gather import Block, Segment, Slots, gather, host_block

_NOTHING = contextlib.nullcontext()
_MOST_THREADS = 4  # Memory is the limit by then, and each thread holds a batch.


def default_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


class Backend(ABC):
    """Samples pass through `keep`, `block`, `gather`, `prepare` and `finish`, in that order.

    The first three work on the host unless they are overridden, and give `prepare` a table of
    samples whose labels and extras are final.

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
        """Where `keep` puts blocks."""
        return torch.device("cpu")

    def keep(self, table: Positions) -> Any:
        """A verified block in a form that can serve any number of epochs."""
        return table

    def block(self, kept: Any, first: int, row_key: int | None, symmetry_key: int) -> Block:
        """That block, which starts at index `first`, for one pass through the data."""
        return host_block(kept, first, row_key, symmetry_key, self.slots)

    def gather(self, segment: Segment) -> Any:
        """The work that is done once for all of a segment's batches."""
        samples = self.assembler.finalise(gather(segment, self.assembler.types, self.slots))
        samples = samples.with_columns(depth=np.minimum(samples["depth"], self.history - 1))
        for lengths in self.slots.offsets:
            samples.offsets(lengths)  # Worked out here, and not while threads wait for a batch.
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

    def verified(self, first_batch: Callable[["Backend"], Batch]) -> "Backend":
        """This backend or, if it cannot be trusted with `first_batch`, another."""
        return self


class TableBatcher:
    """Makes one batch of whole tables, in order and not augmented, on the caller's thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._verified = backend, False

    def __call__(self, tables: Sequence[tuple[int, Positions]]) -> Batch:
        """Each table comes after the index of its first position."""

        def batch(backend: Backend) -> Batch:
            types = backend.assembler.types
            blocks = [backend.block(backend.keep(t.astype(types)), at, None, 0) for at, t in tables]
            segment = Segment.of_all_rows(blocks, [len(table) for _, table in tables])
            return backend.finish(backend.prepare(backend.gather(segment), 0, len(segment)))

        if not self._verified:
            self._backend, self._verified = self._backend.verified(batch), True
        return batch(self._backend)


class CopyStream:
    """Copies to a device that overlap with its computing. Off CUDA there is nothing to manage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._stream else _NOTHING

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make, fill and send buffers inside this."""
        # Selecting the device keeps pinning from making a context on GPU 0.
        with self.on_device(), torch.cuda.stream(self._stream) if self._stream else _NOTHING:
            yield

    def buffer(self, size: int) -> torch.Tensor:
        """uint8 (size,) on the host. torch reuses pinned memory only once its copies have ended."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream))

    def send(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.to(self._device, non_blocking=bool(self._stream))

    def mark(self) -> torch.cuda.Event | None:
        """An event after all that has been sent so far."""
        return self._stream.record_event() if self._stream else None
