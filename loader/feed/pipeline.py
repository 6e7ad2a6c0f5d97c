"""The threads of one iteration: reading blocks, gathering windows, and assembling batches."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from loader.batch import Batch
from loader.encodings.encoder import Encoder
from loader.feed.device import DeviceAssembler
from loader.feed.host import HostAssembler
from loader.feed.order import Order
from loader.feed.windows import Sampling, cut_into_windows, gather
from loader.positions import Positions
from loader.prefetch import map_ahead, thread_pool
from loader.shards.split import Split
from loader.storage import DiskPath

T = TypeVar("T")

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_COPIES_AHEAD = 4


def batches(
    split: Split,
    order: Order,
    sampling: Sampling,
    steps: range,
    encoder: Encoder,
    backend: str,
    threads: int,
) -> Generator[Batch, None, None]:
    if backend == "numba":
        host = HostAssembler(encoder)
        with (
            raw_batches(split, order, sampling, steps, host.prepare) as samples,
            thread_pool(threads, "encode") as pool,
        ):
            yield from map_ahead(pool, host.assemble, samples, threads)
    else:
        device = DeviceAssembler(encoder)
        with (
            raw_batches(split, order, sampling, steps) as samples,
            thread_pool(1, "copy") as pool,
        ):
            yield from map(device.receive, map_ahead(pool, device.send, samples, _COPIES_AHEAD))


@contextlib.contextmanager
def raw_batches(
    split: Split,
    order: Order,
    sampling: Sampling,
    steps: range,
    prepare: Callable[[Positions], Positions] = lambda window: window,
) -> Iterator[Iterator[Positions]]:
    """The samples of each step, still as raw history."""
    size, stop = sampling.batch_size, threading.Event()
    reads = _DISK_READS if isinstance(split.root, DiskPath) else _REMOTE_READS
    # The reads end first, which frees a gatherer that waits for them.
    with thread_pool(1, "gather", stop) as gatherer, thread_pool(reads, "read", stop) as readers:
        spans = cut_into_windows(steps, split, size)
        gathered = gather(split, order, sampling, spans, readers)

        def next_window(_span: range) -> Positions:
            window = prepare(next(gathered))
            window.offsets  # noqa: B018 - Worked out here, so that the caller's thread need not.
            return window

        windows = map_ahead(gatherer, next_window, spans, 1)
        yield (w.slice(start, start + size) for w in windows for start in range(0, len(w), size))
