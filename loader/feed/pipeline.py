"""The threads of one iteration: some read blocks, one gathers segments, and some make batches."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader.batch import Batch
from loader.dataset.snapshot import Split
from loader.dataset.table import Positions
from loader.feed.backends.base import Backend
from loader.feed.gather import Block, Segment
from loader.feed.order import Order, Runs
from loader.storage import DiskPath
from loader.threads import OrderedMap

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_BLOCKS_AHEAD = 64  # Lanes of equal length tend to need their next blocks at the same time.
_MOST_STEPS = 4096  # in a segment
# Waking a thread costs as much as encoding 100 samples, so small batches are grouped.
_TASK_SAMPLES = 1024


@dataclass(frozen=True)
class Sampling:
    """How one rank draws its samples."""

    batch_size: int
    rank: int
    world_size: int
    augment: bool


@dataclass(frozen=True)
class _Plan:
    """A segment whose blocks are yet to be read."""

    numbers: list[int]  # of its blocks, in the split
    runs: Runs  # with the blocks numbered as in that list


class Pipeline:
    """One rank's batches for the global batches that start at the places `steps`."""

    def __init__(self, split: Split, order: Order, sampling: Sampling, steps: range) -> None:
        self._split, self._order, self._sampling, self._steps = split, order, sampling, steps

    def batches(self, backend: Backend, threads: int) -> Generator[Batch, None, None]:
        size, threads = self._sampling.batch_size, backend.threads(threads)

        def prepare_all(task: list[tuple[Any, int]]) -> list[Any]:
            return [backend.prepare(gathered, start, start + size) for gathered, start in task]

        with self.gathered(backend) as segments:
            starts = (
                (made, start) for made, length in segments for start in range(0, length, size)
            )
            if not threads:
                for made, start in starts:
                    yield backend.finish(backend.prepare(made, start, start + size))
                return
            tasks = iter(lambda: list(itertools.islice(starts, -(-_TASK_SAMPLES // size))), [])
            ahead = max(threads, backend.least_ahead)
            with OrderedMap(prepare_all, tasks, "batch", threads, ahead, segments) as prepared:
                yield from map(backend.finish, itertools.chain.from_iterable(prepared))

    @contextlib.contextmanager
    def gathered(self, backend: Backend) -> Iterator[OrderedMap[tuple[Any, int]]]:
        """What `backend.gather` makes of each segment, with its number of samples."""
        length = min(max(backend.segment_samples // self._sampling.batch_size, 1), _MOST_STEPS)
        plans = (
            self._plan(self._steps[i : i + length]) for i in range(0, len(self._steps), length)
        )

        def read(item: _Plan | int) -> _Plan | tuple[int, Positions]:
            return item if isinstance(item, _Plan) else (item, self._split.read_block(item))

        def gather(segment: Segment) -> tuple[Any, int]:
            return backend.gather(segment), len(segment)

        count = _DISK_READS if isinstance(self._split.root, DiskPath) else _REMOTE_READS
        with (
            OrderedMap(
                read, _reads_then_plan(plans), "read", count, _BLOCKS_AHEAD, io=True
            ) as reads,
            OrderedMap(
                gather, self._segments(reads, backend), "gather", upstream=reads
            ) as segments,
        ):
            yield segments

    def _plan(self, steps: range) -> _Plan:
        sampling = self._sampling
        runs = self._order.runs(steps, sampling.batch_size, sampling.rank, sampling.world_size)
        numbers, renumbered = np.unique(runs.block, return_inverse=True)
        return _Plan(numbers.tolist(), runs._replace(block=renumbered))

    def _segments(
        self, reads: Iterator[_Plan | tuple[int, Positions]], backend: Backend
    ) -> Iterator[Segment]:
        """A block is kept for as long as one segment after another needs it."""
        held: dict[int, Block] = {}
        arrived: dict[int, Positions] = {}
        for item in reads:
            if isinstance(item, _Plan):
                held |= self._stored(arrived, backend)
                held, arrived = {number: held[number] for number in item.numbers}, {}
                yield self._segment(item, held)
            else:
                arrived[item[0]] = item[1]

    def _stored(self, tables: dict[int, Positions], backend: Backend) -> dict[int, Block]:
        firsts = self._split.block_firsts
        blocks = backend.store([(int(firsts[number]), table) for number, table in tables.items()])
        return dict(zip(tables, blocks, strict=True))

    def _segment(self, plan: _Plan, blocks: dict[int, Block]) -> Segment:
        order = self._order
        return Segment(
            [blocks[number] for number in plan.numbers],
            plan.runs,
            order.row_keys(np.array(plan.numbers)) if order.shuffle else None,
            order.symmetry_key,
            len(self._split.game.cell_maps) if self._sampling.augment else 1,
        )


def _reads_then_plan(plans: Iterator[_Plan]) -> Iterator[_Plan | int]:
    """Each plan, after the numbers of those of its blocks that the plan before did not have."""
    before: set[int] = set()
    for plan in plans:
        yield from (number for number in plan.numbers if number not in before)
        yield plan
        before = set(plan.numbers)
