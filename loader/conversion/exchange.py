"""Moving positions between tasks, so that each ends up in the bucket that its sort key names.

No task takes much more than TASK_POSITIONS or makes more than FAN_OUT parts. With more buckets than
that, the exchange takes further rounds: memory stays bounded, and parts never get so small that
Ray would keep them in the driver.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.runner import Call, Handle, Runner, Task, run_all
from loader.table.positions import Positions, group_rows

TASK_POSITIONS = 1 << 20
FAN_OUT = 32
BUCKET_SHIFT = 40  # sort_key = bucket << BUCKET_SHIFT | anything that orders the bucket

Step = Callable[[Positions], Positions]


@dataclass(frozen=True)
class Piece:
    """A table that some task made, and that the runner keeps."""

    handle: Handle
    positions: int
    prepare: Step | None = None  # applied by the task that next loads it


def exchange(
    runner: Runner,
    parts: Sequence[Piece],
    route: Step,
    buckets: int,
    width: int,
    name: str,
    shown: bool,
) -> list[list[Piece]]:
    """Sort the positions into so many buckets, and return each bucket's parts.

    `route` gives a table the int64 scratch column `sort_key`, which names each row's bucket.
    `width` is the positions' `relative_width`.
    """
    # Each round cuts every range of buckets into narrower ones, until each has a single bucket.
    by_range = {range(buckets): list(parts)}
    first_step: Step | None = route
    while first_step or any(len(wide) > 1 for wide in by_range):
        calls, narrower = [], []
        for wide, members in by_range.items():
            each = math.ceil(len(wide) / FAN_OUT)
            pieces = [wide[start : start + each] for start in range(0, len(wide), each)]
            for group in _groups(members, TASK_POSITIONS // width):
                arguments = ([part.prepare for part in group], first_step, pieces)
                weight = sum(part.positions for part in group)
                calls.append(Call(_partition, arguments, [part.handle for part in group], weight))
            narrower += pieces
        by_range = {piece: [] for piece in narrower}
        first_step = None
        for result in run_all(runner, calls, name, shown):
            for handle, (piece, positions) in zip(result.outputs, result.returned, strict=True):
                by_range[piece].append(Piece(handle, positions))
    return list(by_range.values())


def _groups(parts: Sequence[Piece], most_positions: int) -> Iterator[list[Piece]]:
    """Runs of parts that one task can hold."""
    group: list[Piece] = []
    positions = 0
    for part in parts:
        if group and positions + part.positions > most_positions:
            yield group
            group, positions = [], 0
        group.append(part)
        positions += part.positions
    if group:
        yield group


def _partition(
    prepares: list[Step | None], route: Step | None, ranges: list[range], *tables: Positions
) -> Task:
    """Yield a table for each range of buckets that has rows. Returns their ranges and sizes."""
    prepared = [step(t) if step else t for step, t in zip(prepares, tables, strict=True)]
    table = Positions.concat(prepared)
    del prepared
    if route:
        table = route(table)
    range_of = ((table.scratch["sort_key"] >> BUCKET_SHIFT) - ranges[0].start) // len(ranges[0])
    rows, bounds = group_rows(range_of, len(ranges))
    made = []
    for number in np.flatnonzero(np.diff(bounds)):
        its_rows = rows[bounds[number] : bounds[number + 1]]
        part = table if len(its_rows) == len(table) else table.take(its_rows)
        made.append((ranges[number], len(part)))
        yield part
    return made
