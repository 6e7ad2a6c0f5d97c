"""Gathering a rank's raw samples, many steps at a time, with reads running a window ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from loader.compiled import kernel
from loader.feed.order import Order
from loader.positions import Positions, group_rows
from loader.shards.split import Split

_WINDOW_BYTES = 4 << 20  # as stored: enough to make Python's cost for each block vanish
_LEAST_POSITIONS = 1 << 16
_MOST_STEPS = 4096


@dataclass(frozen=True)
class Sampling:
    """How one rank draws its samples."""

    batch_size: int
    rank: int
    world_size: int
    augment: bool
    history: int


@dataclass(frozen=True)
class _Plan:
    rows: dict[int, np.ndarray]  # of each block, int64
    arrangement: np.ndarray  # int64 (n,): where each sample is among those rows, end to end
    columns: dict[str, np.ndarray]


def cut_into_windows(steps: range, split: Split, batch_size: int) -> list[range]:
    positions = max(_WINDOW_BYTES * split.positions // split.bytes, _LEAST_POSITIONS)
    length = min(max(positions // batch_size, 1), _MOST_STEPS)
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def gather(
    split: Split, order: Order, sampling: Sampling, windows: list[range], reads: ThreadPoolExecutor
) -> Iterator[Positions]:
    """The samples of each window in order, with the further columns index, mask and symmetry."""
    blocks: dict[int, Future[Positions]] = {}

    def start(steps: range) -> _Plan:
        plan = _plan(split, order, sampling, steps)
        for block in plan.rows:
            if block not in blocks:
                blocks[block] = reads.submit(split.read_block, block)
        return plan

    plans = map(start, windows)
    upcoming = next(plans, None)
    while plan := upcoming:
        upcoming = next(plans, None)
        # Taking from one block at a time keeps the random accesses inside the processor's cache.
        taken = [blocks[block].result().take(rows) for block, rows in plan.rows.items()]
        for block in plan.rows.keys() - (upcoming.rows if upcoming else ()):
            del blocks[block]
        window = Positions.concat(taken).take(plan.arrangement)
        del taken
        depth = np.minimum(window["depth"], sampling.history - 1)
        yield window.with_columns(depth=depth, **plan.columns)


def _plan(split: Split, order: Order, sampling: Sampling, steps: range) -> _Plan:
    block, row, mask = order.share(steps, sampling.batch_size, sampling.rank, sampling.world_size)
    samples, bounds = group_rows(block, len(split.block_sizes))
    index, grouped, arrangement = _regroup(block, row, samples, split.block_firsts)
    rows = {b: grouped[bounds[b] : bounds[b + 1]] for b in np.flatnonzero(np.diff(bounds)).tolist()}
    symmetry = order.symmetries(index, len(split.game.cell_maps) if sampling.augment else 1)
    return _Plan(rows, arrangement, {"index": index, "mask": mask, "symmetry": symmetry})


@kernel
def _regroup(
    block: np.ndarray, row: np.ndarray, samples: np.ndarray, block_firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sample's index; the rows in the order `samples`; and the inverse of that order."""
    index, grouped, inverse = np.empty_like(row), np.empty_like(row), np.empty_like(row)
    for i in range(len(row)):
        index[i] = block_firsts[block[i]] + row[i]
        grouped[i] = row[samples[i]]
        inverse[samples[i]] = i
    return index, grouped, inverse
