"""The threads of one iteration: some read blocks, one gathers segments, and some make batches."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from loader.batch import Batch
from loader.feed.gather import Block, Segment
from loader.feed.sampling import BlockKey, Plan, Sampling
from loader.feed.sources import BlockSource
from loader.threads import OrderedMap

_MOST_STEPS = 4096  # in a segment
# Waking a thread costs as much as encoding 100 samples, so small batches are grouped.
_TASK_SAMPLES = 1024


def batches(
    sources: Sequence[BlockSource], sampling: Sampling, threads: int
) -> Generator[Batch, None, None]:
    """The batches of one iteration. `sources` has one for each part, all with one backend."""
    backend, size = sources[0].backend, sampling.batch_size

    def prepare(task: list[tuple[Any, int]]) -> list[Any]:
        return [backend.prepare(made, start, start + size) for made, start in task]

    with gathered(sources, sampling) as segments, contextlib.ExitStack() as stack:
        tasks = _tasks(segments, size)
        prepared: Iterator[list[Any]] = map(prepare, tasks)
        if threads := backend.threads(threads):
            ahead = max(threads + 1, backend.least_ahead)  # So none idles while the caller wakes.
            prepared = OrderedMap(prepare, tasks, "batch", threads, ahead, upstream=segments)
            stack.enter_context(prepared)
        yield from map(backend.finish, itertools.chain.from_iterable(prepared))


def _tasks(segments: Iterator[tuple[Any, int]], size: int) -> Iterator[list[tuple[Any, int]]]:
    """Lists of batches for one thread to make. A batch is a segment, and its first sample there."""
    starts = ((made, start) for made, length in segments for start in range(0, length, size))
    while task := list(itertools.islice(starts, math.ceil(_TASK_SAMPLES / size))):
        yield task


@contextlib.contextmanager
def gathered(
    sources: Sequence[BlockSource], sampling: Sampling
) -> Iterator[OrderedMap[tuple[Any, int]]]:
    """What the backend's `gather` makes of each segment, with its number of samples."""
    backend = sources[0].backend

    def read(item: Plan | BlockKey) -> Plan | tuple[BlockKey, Block]:
        if isinstance(item, Plan):  # It only keeps its place in the queue.
            return item
        return item, sources[item.part].block(item.number, item.row_key, item.symmetry_key)

    def segments(arrivals: Iterator[Plan | tuple[BlockKey, Block]]) -> Iterator[Segment]:
        symmetries = len(backend.output.game.cell_maps) if sampling.augment else 1
        held: dict[BlockKey, Block] = {}
        for item in arrivals:
            if isinstance(item, Plan):
                held = {key: held[key] for key in item.blocks}
                yield Segment(list(held.values()), item.runs, symmetries)
            else:
                key, block = item
                held[key] = block

    def gather(segment: Segment) -> tuple[Any, int]:
        return backend.gather(segment), len(segment)

    steps = min(max(backend.segment_samples // sampling.batch_size, 1), _MOST_STEPS)
    wanted = _blocks_then_plan(sampling.plans(sources, steps))
    reads = max(source.reads_at_once for source in sources)
    ahead = max(source.blocks_ahead for source in sources)
    with (
        OrderedMap(read, wanted, "read", reads, ahead, io=True) as arrivals,
        OrderedMap(gather, segments(arrivals), "gather", upstream=arrivals) as made,
    ):
        yield made


def _blocks_then_plan(plans: Iterator[Plan]) -> Iterator[Plan | BlockKey]:
    """Each segment's plan, after those of its blocks that the one before did not have."""
    before: set[BlockKey] = set()
    for plan in plans:
        yield from (key for key in plan.blocks if key not in before)
        yield plan
        before = set(plan.blocks)
