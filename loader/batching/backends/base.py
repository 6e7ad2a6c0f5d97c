"""What a backend implements: turning the raw history of chosen samples into a batch's inputs."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from loader.batching.assembler import Assembler
from loader.batching.batch import Batch
from loader.batching.gather import Segment, gather, shuffled
from loader.dataset.split import Split
from loader.encodings.planes import num_planes
from loader.table.addresses import OFFSET_BYTES, Blocks, Slots
from loader.table.schema import fixed_bytes

_SEGMENT_BYTES = 8 << 20  # of the columns that are not ragged, which then stay in the cache
_LEAST_GROUP_SAMPLES = 1024  # Waking a thread costs as much as encoding 100 samples.

# torch hands out each priority's 32 streams in turn. Graphs are captured on those of priority 0,
# and a copy on one of them would become part of the graph. This is the highest of its priorities.
_PRIORITY = -3

_NOTHING = contextlib.nullcontext()
_MOST_THREADS = 4  # Memory is the limit by then, and each thread holds a batch.


def default_threads() -> int:
    """Return how many threads encode batches unless the user says otherwise."""
    return min(torch.get_num_threads(), _MOST_THREADS)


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


class Backend(ABC):
    """Makes batches from stored blocks, on one kind of device.

    The data passes through five methods, each of which takes what the one before returned:

    1. `keep`, for some blocks that have been read;
    2. `for_pass`, for some blocks in each pass through the data;
    3. `gather`, for a segment, which is the samples of many consecutive batches;
    4. `prepare`, for a group of a few batches, usually on a background thread;
    5. `finish`, for that group, on the caller's thread.

    By default the first three work on the host, and give `prepare` a table of samples that has been
    through `Assembler.finalise`.

    Args:
        assembler: Makes the labels and extras, and holds the encoding.
        history: How many boards to show.
    """

    name: ClassVar[str]
    least_ahead: ClassVar[int] = 2  # how many groups a feed prepares ahead, if it has few threads

    def __init__(self, assembler: Assembler, history: int) -> None:
        self.assembler = assembler
        self.encoding = assembler.encoding
        self.output = assembler.encoding.output
        self.slots = Slots(assembler.types)
        self.history = min(history, self.encoding.history_length)

    @property
    def segment_samples(self) -> int:
        """How many samples a feed gathers at once."""
        return min(1 << 16, _SEGMENT_BYTES // fixed_bytes(self.assembler.types))

    @property
    def input_bytes(self) -> int:
        """About what one sample's inputs take, or its planes if those are larger."""
        game = self.output.game
        values = max(num_planes(game) * game.num_cells, math.prod(self.encoding.shape(game)))
        return values * self.output.dtype.itemsize

    @property
    def block_device(self) -> torch.device:
        """Where `keep` puts blocks."""
        return torch.device("cpu")

    def bytes_kept(self, split: Split) -> float:
        """What an average position of that split takes once it is kept."""
        growth = fixed_bytes(self.assembler.types) - fixed_bytes(split.types)
        return split.bytes_in_memory + growth + OFFSET_BYTES * len(self.slots.offsets)

    def keep(self, blocks: Blocks) -> Blocks:
        """Put blocks that are on the host where this backend wants them."""
        return blocks

    def for_pass(self, kept: Blocks, keys: np.ndarray) -> Blocks:
        """Set kept blocks up for the pass through the data that their BLOCK_KEY `keys` name."""
        return shuffled(kept, keys, self.slots)

    def gather(self, segment: Segment) -> Any:
        """Collect a segment's samples, doing the work that all of its batches share."""
        samples = self.assembler.finalise(gather(segment, self.slots))
        samples = samples.with_columns(depth=np.minimum(samples["depth"], self.history - 1))
        for lengths in self.slots.offsets:
            samples.offsets(lengths)  # The table caches these, so that no batch computes them.
        return samples

    @abstractmethod
    def threads(self, allowed: int) -> int:
        """Return how many background threads should call `prepare`. With 0, the caller does."""

    def batches_in_group(self, size: int) -> int:
        """Return how many batches of this size `prepare` should be given at once."""
        return math.ceil(_LEAST_GROUP_SAMPLES / size)

    @abstractmethod
    def prepare(self, gathered: Any, start: int, stop: int, size: int) -> Any:
        """Do what can be done in advance for samples `start` to `stop`, in batches of `size`."""

    @abstractmethod
    def finish(self, prepared: Any) -> Iterable[Batch]:
        """Complete the prepared batches, each on the caller's thread and current CUDA stream."""

    def batch(self, segment: Segment) -> Batch:
        """All of a segment as one batch, made on the caller's thread."""
        size = len(segment)
        (batch,) = self.finish(self.prepare(self.gather(segment), 0, size, size))
        return batch

    def verified(self, first_batch: Callable[["Backend"], Batch]) -> "Backend":
        """Return the backend to use: this one, or a fallback if this one fails a trial.

        `first_batch` makes the same batch with whichever backend it is given.
        """
        return self


class CopyStream:
    """A CUDA stream for copies to the device, so that they overlap with the trainer's kernels.

    On any other device there is no stream, and the methods make ordinary buffers and copies.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, _PRIORITY) if device.type == "cuda" else None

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
