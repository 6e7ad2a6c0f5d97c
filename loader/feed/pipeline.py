"""The threads of one iteration: some read blocks, one gathers segments, and some make batches.

Python's threads share one lock, so every step handles many blocks or many batches in each call.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from loader.batching.batch import Batch
from loader.batching.gather import Blocks, Segment
from loader.feed.sampling import Plan, Sampling
from loader.feed.sources import BlockSource, in_groups
from loader.threads import OrderedMap

_MOST_STEPS = 4096  # in a segment

Arrival = tuple[np.ndarray, Blocks]  # blocks that have been read, after their int64 ids


def batches(
    sources: Sequence[BlockSource], sampling: Sampling, threads: int
) -> Generator[Batch, None, None]:
    """The batches of one iteration. `sources` has one for each part, all with one backend."""
    backend, size = sources[0].backend, sampling.batching.batch_size

    def prepare(group: tuple[Any, int, int]) -> Any:
        segment, start, stop = group
        return backend.prepare(segment, start, stop, min(size, stop - start))  # It may be short.

    with gathered(sources, sampling) as segments, contextlib.ExitStack() as stack:
        groups = _groups(segments, size * backend.batches_in_group(size))
        prepared: Iterator[Any] = map(prepare, groups)
        if threads := backend.threads(threads):
            ahead = max(threads + 1, backend.least_ahead)  # So none idles while the caller wakes.
            prepared = OrderedMap(prepare, groups, "batch", threads, ahead, upstream=segments)
            stack.enter_context(prepared)
        for group in prepared:
            yield from backend.finish(group)


def _groups(segments: Iterator[tuple[Any, int]], samples: int) -> Iterator[tuple[Any, int, int]]:
    """What one thread makes at a time: a segment, and the start and stop of some batches in it."""
    for made, length in segments:
        for start in range(0, length, samples):
            yield made, start, min(start + samples, length)


@contextlib.contextmanager
def gathered(
    sources: Sequence[BlockSource], sampling: Sampling
) -> Iterator[OrderedMap[tuple[Any, int]]]:
    """What the backend's `gather` makes of each segment, with its number of samples."""
    backend = sources[0].backend

    def read(item: Plan | np.ndarray) -> Plan | Arrival:
        if isinstance(item, Plan):  # It only keeps its place in the queue.
            return item
        return item["id"], sources[item["part"][0]].blocks(item)

    def gather(segment: Segment) -> tuple[Any, int]:
        return backend.gather(segment), len(segment)

    steps = min(max(backend.segment_samples // sampling.batching.batch_size, 1), _MOST_STEPS)
    wanted = _reads_then_plan(sampling.plans(sources, steps), sources)
    reads = max(source.reads_at_once for source in sources)
    ahead = max(source.reads_ahead for source in sources)
    with (
        OrderedMap(read, wanted, "read", reads, ahead, io=True) as arrivals,
        OrderedMap(gather, _segments(arrivals), "gather", upstream=arrivals) as made,
    ):
        yield made


def _reads_then_plan(
    plans: Iterator[Plan], sources: Sequence[BlockSource]
) -> Iterator[Plan | np.ndarray]:
    """Each segment's plan, after the keys of those of its blocks that the one before did not have.

    The keys come in groups, each of which is from one part and is read with one call.
    """
    before: set[int] = set()
    for plan in plans:
        ids = plan.keys["id"].tolist()
        new = plan.keys[[each not in before for each in ids]]
        for part in sorted(set(new["part"].tolist())):
            yield from in_groups(new[new["part"] == part], sources[part].blocks_a_read)
        yield plan
        before = set(ids)


def _segments(arrivals: Iterator[Plan | Arrival]) -> Iterator[Segment]:
    """Give each plan its blocks, from those of the plan before and those read since."""
    held: list[Arrival] = []
    for item in arrivals:
        if isinstance(item, Plan):
            ids = np.concatenate([ids for ids, _ in held])
            by_id = np.argsort(ids)
            places = by_id[ids.searchsorted(item.keys["id"], sorter=by_id)]
            blocks = Blocks.concat([blocks for _, blocks in held]).take(places)
            held = [(item.keys["id"], blocks)]
            yield Segment(blocks, item.keys, item.runs)
        else:
            held.append(item)
