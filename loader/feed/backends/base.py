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
    """Return how many threads encode batches unless the user says otherwise."""
    return min(torch.get_num_threads(), _MOST_THREADS)


class Backend(ABC):
    """Makes batches from stored blocks, on one kind of device.

    The data passes through five methods, each of which takes what the one before returned:

    1. `keep`, once for each block that is read;
    2. `block`, once for each block in each pass through the data;
    3. `gather`, once for a segment, which is the samples of many consecutive batches;
    4. `prepare`, once for each batch, usually on a background thread;
    5. `finish`, once for each batch, on the caller's thread.

    By default the first three work on the host, and give `prepare` a table of samples that has been
    through `Assembler.finalise`.

    Args:
        assembler: Makes the labels and extras, and holds the encoding.
        history: How many boards to show.
    """

    name: ClassVar[str]
    segment_samples: ClassVar[int] = 1 << 16  # how many a feed gathers at once
    least_ahead: ClassVar[int] = 1  # how many batches a feed prepares ahead, if it has few threads

    def __init__(self, assembler: Assembler, history: int) -> None:
        self.assembler = assembler
        self.encoding = assembler.encoding
        self.output = assembler.encoding.output
        self.slots = Slots(assembler.types)
        self.history = min(history, self.encoding.history_length)

    @property
    def block_device(self) -> torch.device:
        """Where `keep` puts blocks."""
        return torch.device("cpu")

    def keep(self, table: Positions) -> Any:
        """Put a block that has been read into the form in which this backend keeps it in memory."""
        return table

    def block(self, kept: Any, first: int, row_key: int | None, symmetry_key: int) -> Block:
        """Set a kept block up for one pass through the data.

        Args:
            kept: What `keep` returned.
            first: The index of the block's first position in its split.
            row_key: The key of the permutation of its rows, or None to keep their order.
            symmetry_key: The key of the hash that chooses each position's symmetry.
        """
        return host_block(kept, first, row_key, symmetry_key, self.slots)

    def gather(self, segment: Segment) -> Any:
        """Collect a segment's samples, doing the work that all of its batches share."""
        samples = self.assembler.finalise(gather(segment, self.assembler.types, self.slots))
        samples = samples.with_columns(depth=np.minimum(samples["depth"], self.history - 1))
        for lengths in self.slots.offsets:
            samples.offsets(lengths)  # The table caches these, so that no batch computes them.
        return samples

    @abstractmethod
    def threads(self, allowed: int) -> int:
        """Return how many background threads should call `prepare`. With 0, the caller does."""

    @abstractmethod
    def prepare(self, gathered: Any, start: int, stop: int) -> Any:
        """Do the work that can be done in advance for the batch of samples `start` to `stop`."""

    @abstractmethod
    def finish(self, prepared: Any) -> Batch:
        """Complete a prepared batch, on the caller's thread and CUDA stream."""

    def verified(self, first_batch: Callable[["Backend"], Batch]) -> "Backend":
        """Return the backend to use: this one, or a fallback if this one fails a trial.

        `first_batch` makes the same batch with whichever backend it is given.
        """
        return self


class TableBatcher:
    """Makes one batch of whole tables, in order and not augmented, on the caller's thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._verified = False

    def __call__(self, tables: Sequence[tuple[int, Positions]]) -> Batch:
        """Make the batch from pairs of the index of a table's first position, and that table."""

        def batch(backend: Backend) -> Batch:
            types = backend.assembler.types
            blocks = []
            for first, table in tables:
                kept = backend.keep(table.astype(types))
                blocks.append(backend.block(kept, first, row_key=None, symmetry_key=0))
            segment = Segment.of_all_rows(blocks, [len(table) for _, table in tables])
            gathered = backend.gather(segment)
            return backend.finish(backend.prepare(gathered, 0, len(segment)))

        if not self._verified:
            self._backend = self._backend.verified(batch)
            self._verified = True
        return batch(self._backend)


class CopyStream:
    """A CUDA stream for copies to the device, so that they overlap with the trainer's kernels.

    On any other device there is no stream, and the methods make ordinary buffers and copies.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current CUDA device for the length of a `with` block."""
        return torch.cuda.device(self._device) if self._stream else _NOTHING

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the current device and stream. Call `buffer` and `send` inside this block."""
        # Selecting the device keeps pinning from making a context on GPU 0.
        with self.on_device(), torch.cuda.stream(self._stream) if self._stream else _NOTHING:
            yield

    def buffer(self, size: int) -> torch.Tensor:
        """uint8 (size,) on the host. torch reuses pinned memory only once its copies have ended."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream))

    def send(self, buffer: torch.Tensor) -> torch.Tensor:
        """Start copying a buffer to the device, and return the copy."""
        return buffer.to(self._device, non_blocking=bool(self._stream))

    def mark(self) -> torch.cuda.Event | None:
        """Return an event that completes once everything sent so far has arrived."""
        return self._stream.record_event() if self._stream else None
