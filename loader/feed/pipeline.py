"""The threads of one iteration: reading blocks, gathering windows, and assembling batches."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterator

from loader.batch import Batch
from loader.encodings.encoding import Encoding
from loader.feed.crew import Crew
from loader.feed.device import DeviceAssembler
from loader.feed.host import HostAssembler
from loader.feed.order import Order
from loader.feed.windows import Sampling, cut_into_windows, gather
from loader.positions import Positions
from loader.prefetch import map_ahead, thread_pool
from loader.shards.split import Split
from loader.storage import DiskPath

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_COPIES_AHEAD = 4
_TASK_SAMPLES = 1024  # Smaller batches share a task, since waking a thread costs as much as 100 do.


def batches(
    split: Split,
    order: Order,
    sampling: Sampling,
    steps: range,
    encoder: Encoding,
    backend: str,
    threads: int,
) -> Generator[Batch, None, None]:
    # The reads end first, which frees a crew that waits for them.
    if backend == "numba":
        host, count = HostAssembler(encoder), -(-_TASK_SAMPLES // sampling.batch_size)
        with (
            Crew(threads, ahead=threads) as crew,
            raw_batches(split, order, sampling, steps, host.prepare) as samples,
        ):
            tasks = iter(lambda: list(itertools.islice(samples, count)), [])
            for made in crew.map(lambda task: list(map(host.assemble, task)), tasks):
                yield from made
    else:
        device = DeviceAssembler(encoder)
        with Crew(1, _COPIES_AHEAD) as crew, raw_batches(split, order, sampling, steps) as samples:
            yield from map(device.receive, crew.map(device.send, samples))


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
