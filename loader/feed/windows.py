"""Gathering a rank's raw samples, many steps at a time, with reads running a window ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from loader.compiled import kernel
from loader.feed.order import Order, Runs
from loader.positions import Positions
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


def cut_into_windows(steps: range, split: Split, batch_size: int) -> list[range]:
    positions = max(_WINDOW_BYTES * split.positions // split.bytes, _LEAST_POSITIONS)
    length = min(max(positions // batch_size, 1), _MOST_STEPS)
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def gather(
    split: Split, order: Order, sampling: Sampling, windows: list[range], reads: ThreadPoolExecutor
) -> Iterator[Positions]:
    """The samples of each window in order, with the further columns index, mask and symmetry."""
    blocks: dict[int, Future[Positions]] = {}
    symmetries = len(split.game.cell_maps) if sampling.augment else 1

    def load(block: int) -> Positions:
        # Shuffled now, while it is in the processor's cache, a block is later only copied in runs.
        rows = order.rows(block)
        table = split.read_block(block).take(rows)
        return table.with_columns(index=rows + split.block_firsts[block])

    def start(steps: range) -> _Plan:
        runs = order.share(steps, sampling.batch_size, sampling.rank, sampling.world_size)
        plan = _Plan(runs, len(split.block_sizes))
        blocks.update({b: reads.submit(load, b) for b in plan.spans if b not in blocks})
        return plan

    plans = map(start, windows)
    upcoming = next(plans, None)
    while plan := upcoming:
        upcoming = next(plans, None)
        parts = [blocks[block].result().slice(*span) for block, span in plan.spans.items()]
        for block in plan.spans.keys() - (upcoming.spans if upcoming else ()):
            del blocks[block]
        window = Positions.concat(parts).take_runs(plan.starts, plan.runs.length)
        del parts
        yield window.with_columns(
            depth=np.minimum(window["depth"], sampling.history - 1),
            mask=np.repeat(plan.runs.real, plan.runs.length),
            symmetry=order.symmetries(window["index"], symmetries),
        )


class _Plan:
    """The span of each block that a window needs, and where its runs are in those, end to end."""

    def __init__(self, runs: Runs, blocks: int) -> None:
        low, high = _spans(runs.block, runs.first, runs.length, blocks)
        self.runs = runs
        self.spans = {b: (low[b], high[b]) for b in np.flatnonzero(high).tolist()}
        self.starts = (np.cumsum(high - low) - high)[runs.block] + runs.first


@kernel
def _spans(
    block: np.ndarray, first: np.ndarray, length: np.ndarray, blocks: int
) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.zeros(blocks, np.int64), np.zeros(blocks, np.int64)
    for run, b in enumerate(block):
        low[b] = min(low[b], first[run]) if high[b] else first[run]
        high[b] = max(high[b], first[run] + length[run])
    return low, high
