"""The threads of one iteration: some read blocks, one gathers segments, and some make batches."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loader.batch import Batch
from loader.feed.backends.base import Backend
from loader.feed.blocks import BlockSource
from loader.feed.gather import Block, Segment
from loader.feed.order import Order, Runs
from loader.threads import OrderedMap

_BLOCKS_AHEAD = 64  # Lanes of equal length tend to need their next blocks at the same time.
_MOST_STEPS = 4096  # in a segment
# Waking a thread costs as much as encoding 100 samples, so small batches are grouped.
_TASK_SAMPLES = 1024


@dataclass(frozen=True)
class Sampling:
    """Which samples one rank draws."""

    order: Order
    steps: range  # the first place of each global batch
    batch_size: int
    rank: int
    world_size: int
    augment: bool


class _Plan(NamedTuple):
    """A segment whose blocks are yet to be read."""

    numbers: list[int]  # of its blocks, in the split
    runs: Runs  # with the blocks numbered as in that list


def batches(source: BlockSource, sampling: Sampling, threads: int) -> Generator[Batch, None, None]:
    backend, size = source.backend, sampling.batch_size

    def prepare(task: list[tuple[Any, int]]) -> list[Any]:
        return [backend.prepare(made, start, start + size) for made, start in task]

    with gathered(source, sampling) as segments, contextlib.ExitStack() as stack:
        starts = ((made, start) for made, length in segments for start in range(0, length, size))
        tasks = iter(lambda: list(itertools.islice(starts, -(-_TASK_SAMPLES // size))), [])
        prepared: Iterator[list[Any]] = map(prepare, tasks)
        if threads := backend.threads(threads):
            ahead = max(threads, backend.least_ahead)
            prepared = OrderedMap(prepare, tasks, "batch", threads, ahead, upstream=segments)
            stack.enter_context(prepared)
        yield from map(backend.finish, itertools.chain.from_iterable(prepared))


@contextlib.contextmanager
def gathered(source: BlockSource, sampling: Sampling) -> Iterator[OrderedMap[tuple[Any, int]]]:
    """What the backend's `gather` makes of each segment, with its number of samples."""
    backend, order = source.backend, sampling.order

    def read(item: _Plan | int) -> _Plan | tuple[int, Block]:
        return item if isinstance(item, _Plan) else (item, source.block(item, order.row_key(item)))

    def segments(arrivals: Iterator[_Plan | tuple[int, Block]]) -> Iterator[Segment]:
        symmetries = len(backend.output.game.cell_maps) if sampling.augment else 1
        held: dict[int, Block] = {}
        for item in arrivals:
            if isinstance(item, _Plan):
                held = {number: held[number] for number in item.numbers}
                yield Segment(list(held.values()), item.runs, symmetries, order.symmetry_key)
            else:
                held[item[0]] = item[1]

    def gather(segment: Segment) -> tuple[Any, int]:
        return backend.gather(segment), len(segment)

    wanted = _blocks_then_plan(sampling, backend)
    with (
        OrderedMap(read, wanted, "read", source.reads_at_once, _BLOCKS_AHEAD, io=True) as arrivals,
        OrderedMap(gather, segments(arrivals), "gather", upstream=arrivals) as made,
    ):
        yield made


def _blocks_then_plan(sampling: Sampling, backend: Backend) -> Iterator[_Plan | int]:
    """Each segment's plan, after the numbers of its blocks that the one before did not have."""
    size, steps = sampling.batch_size, sampling.steps
    length = min(max(backend.segment_samples // size, 1), _MOST_STEPS)
    before: set[int] = set()
    for start in range(0, len(steps), length):
        of_segment = steps[start : start + length]
        runs = sampling.order.runs(of_segment, size, sampling.rank, sampling.world_size)
        distinct, renumbered = np.unique(runs.block, return_inverse=True)
        numbers = distinct.tolist()
        yield from (number for number in numbers if number not in before)
        yield _Plan(numbers, runs._replace(block=renumbered))
        before = set(numbers)
