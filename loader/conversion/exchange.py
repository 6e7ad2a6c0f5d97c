"""Moving positions between tasks, so that each ends up in the bucket that its sort key names.

No task takes much more than TASK_POSITIONS or TASK_BYTES, or makes more than FAN_OUT parts. With
more buckets than that, the exchange takes further rounds: memory stays bounded, and parts never get
so small that Ray would keep them in the driver. A round's parts are freed as the next uses them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.runner import Call, Handle, Runner, Task, TaskResult, run_all
from loader.table.positions import Positions, group_rows

TASK_POSITIONS = 1 << 20
TASK_BYTES = 64 << 20
FAN_OUT = 32
BUCKET_SHIFT = 40  # sort_key = bucket << BUCKET_SHIFT | anything that orders the bucket

Step = Callable[[Positions], Positions]


@dataclass(frozen=True)
class Piece:
    """A table that some task made, and that the runner keeps."""

    handle: Handle
    positions: int
    prepare: Step | None = None  # applied by the task that next loads it

    def then(self, step: Step) -> "Piece":
        """With one more step to prepare it."""
        return Piece(self.handle, self.positions, functools.partial(_in_turn, self.prepare, step))


def _in_turn(first: Step | None, second: Step, table: Positions) -> Positions:
    return second(first(table) if first else table)


def prepared(prepares: Iterable[Step | None], tables: Iterable[Positions]) -> Iterator[Positions]:
    """Each piece's table, after its `prepare`."""
    return (step(table) if step else table for step, table in zip(prepares, tables, strict=True))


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
    `width` is the corpus's.
    """
    # Each round cuts every range of buckets into narrower ones, until each has a single bucket.
    by_range = {range(buckets): list(parts)}
    first_step: Step | None = route
    while first_step or any(len(wide) > 1 for wide in by_range):
        calls, by_range = _next_round(by_range, first_step, TASK_POSITIONS // width)
        first_step = None
        _add_parts(by_range, run_all(runner, calls, name, shown))
    return list(by_range.values())


def _next_round(
    by_range: dict[range, list[Piece]], step: Step | None, most_positions: int
) -> tuple[list[Call], dict[range, list[Piece]]]:
    """The calls that cut these ranges, and the narrower ranges, which have no parts yet."""
    calls, narrower = [], []
    for wide, members in by_range.items():
        each = math.ceil(len(wide) / FAN_OUT)
        pieces = [wide[start : start + each] for start in range(0, len(wide), each)]
        for group in _groups(members, most_positions):
            arguments = ([part.prepare for part in group], step, pieces)
            weight = sum(part.positions for part in group)
            calls.append(Call(_partition, arguments, [part.handle for part in group], weight))
        narrower += pieces
    return calls, {piece: [] for piece in narrower}


def _add_parts(by_range: dict[range, list[Piece]], results: list[TaskResult]) -> None:
    for result in results:
        for handle, (piece, positions) in zip(result.outputs, result.returned, strict=True):
            by_range[piece].append(Piece(handle, positions))


def _groups(parts: Sequence[Piece], most_positions: int) -> Iterator[list[Piece]]:
    """Runs of parts that one task can hold."""
    group: list[Piece] = []
    positions = size = 0
    for part in parts:
        positions, size = positions + part.positions, size + part.handle.bytes
        if group and (positions > most_positions or size > TASK_BYTES):
            yield group
            group, positions, size = [], part.positions, part.handle.bytes
        group.append(part)
    if group:
        yield group


def _partition(
    prepares: list[Step | None], route: Step | None, ranges: list[range], *tables: Positions
) -> Task:
    """Yield a table for each range of buckets that has rows. Returns their ranges and sizes."""
    table = Positions.concat(list(prepared(prepares, tables)))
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
