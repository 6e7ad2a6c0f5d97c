"""Moving positions between tasks, so that each ends up in the bucket that its sort key names.

No task takes much more than TASK_POSITIONS or makes more than FAN_OUT parts. With more buckets than
that, the exchange takes further rounds: memory stays bounded, and parts never get so small that
Ray would keep them in the driver.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.runner import Call, Handle, Runner, Task, run_all
from loader.dataset.table import Positions, group_rows

TASK_POSITIONS = 1 << 20
FAN_OUT = 32
BUCKET_SHIFT = 40  # sort_key = bucket << BUCKET_SHIFT | anything that orders the bucket

Step = Callable[[Positions], Positions]


@dataclass(frozen=True)
class Part:
    handle: Handle
    positions: int
    prepare: Step | None = None  # applied by the task that next loads it


def exchange(
    runner: Runner, parts: Sequence[Part], route: Step, buckets: int, name: str, shown: bool
) -> list[list[Part]]:
    """The parts of each bucket. `route` gives a table its int64 scratch `sort_key`."""
    spans = {range(buckets): list(parts)}
    first_step: Step | None = route
    while first_step or any(len(span) > 1 for span in spans):
        calls, narrower = [], []
        for span, members in spans.items():
            width = -(-len(span) // FAN_OUT)
            pieces = [span[start : start + width] for start in range(0, len(span), width)]
            for group in _groups(members):
                arguments = ([part.prepare for part in group], first_step, pieces)
                weight = sum(part.positions for part in group)
                calls.append(Call(_partition, arguments, [part.handle for part in group], weight))
            narrower += pieces
        spans, first_step = {span: [] for span in narrower}, None
        for result in run_all(runner, calls, name, shown):
            for handle, (span, positions) in zip(result.outputs, result.returned, strict=True):
                spans[span].append(Part(handle, positions))
    return list(spans.values())


def _groups(parts: Sequence[Part]) -> Iterator[list[Part]]:
    group: list[Part] = []
    positions = 0
    for part in parts:
        if group and positions + part.positions > TASK_POSITIONS:
            yield group
            group, positions = [], 0
        group.append(part)
        positions += part.positions
    if group:
        yield group


def _partition(
    prepares: list[Step | None], route: Step | None, spans: list[range], *tables: Positions
) -> Task:
    prepared = [step(t) if step else t for step, t in zip(prepares, tables, strict=True)]
    table = Positions.concat(prepared)
    del prepared
    if route:
        table = route(table)
    span_of = ((table.scratch["sort_key"] >> BUCKET_SHIFT) - spans[0].start) // len(spans[0])
    rows, bounds = group_rows(span_of, len(spans))
    made = []
    for number in np.flatnonzero(np.diff(bounds)):
        part = table.take(rows[bounds[number] : bounds[number + 1]])
        made.append((spans[number], len(part)))
        yield part
    return made
