"""How tasks are described, and the runner that needs no Ray.

A task is a generator function. It yields its bulky outputs, which stay wherever the runner keeps
them, and returns something small to the driver. It may run twice, so it must be deterministic.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from loader import progress
from loader.spool import Spool
from loader.table.positions import Positions

Handle = Any  # stands for an output, without holding it
Task = Generator[Any, None, Any]

_BYTES_IN_MEMORY = 256 << 20


@dataclass(frozen=True)
class Call:
    """A task to run. `function` gets the `arguments`, and then the outputs that `inputs` name."""

    function: Callable[..., Task]
    arguments: tuple[Any, ...]
    inputs: Sequence[Handle] = ()
    weight: float = 1  # its share of the progress bar


@dataclass(frozen=True)
class TaskResult:
    outputs: list[Handle]
    returned: Any


class Runner(Protocol):
    workers: int

    def as_completed(self, calls: Sequence[Call]) -> Iterator[tuple[int, TaskResult] | None]:
        """Each call's number and result, in any order; None now and then while waiting."""

    def fetch(self, handle: Handle) -> Any:
        """Bring an output to the driver."""

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        """Run a check on every node of a shared cluster, and return the complaints by node."""


def run_all(runner: Runner, calls: Sequence[Call], name: str, shown: bool) -> list[TaskResult]:
    """The calls' results, in the order given. If `shown`, a progress bar has this `name`."""
    results = {}
    with progress.stage(name, sum(call.weight for call in calls), shown) as advance:
        for finished in runner.as_completed(calls):
            if finished:
                number, result = finished
                results[number] = result
                advance(calls[number].weight)
            else:
                advance(0)  # This keeps the display alive.
    return [results[number] for number in range(len(calls))]


def run_task(function: Callable[..., Task], *arguments: Any) -> Iterator[Any]:
    """Yield the task's outputs and then its return value, as Ray carries only what is yielded."""
    value = yield from function(*arguments)
    yield Returned(value)


@dataclass(frozen=True)
class Returned:
    """Marks a task's return value among what `run_task` yields."""

    value: Any


class LocalRunner:
    """Runs tasks one by one in the calling process, keeping their outputs in a spool.

    The first tables stay in memory, up to `_BYTES_IN_MEMORY`, so a small conversion spools none.
    """

    workers = 0

    def __init__(self, spool: Spool) -> None:
        self._spool, self._room = spool, _BYTES_IN_MEMORY

    def as_completed(self, calls: Sequence[Call]) -> Iterator[tuple[int, TaskResult] | None]:
        for number, call in enumerate(calls):
            outputs: list[Handle] = []
            inputs = map(self.fetch, call.inputs)
            for value in run_task(call.function, *call.arguments, *inputs):
                if isinstance(value, Returned):
                    yield number, TaskResult(outputs, value.value)
                else:
                    outputs.append(self._keep(value))
                    yield None

    def _keep(self, value: Any) -> Handle:
        if isinstance(value, Positions):
            arrays = [*value.columns.values(), *value.scratch.values()]
            size = sum(array.nbytes for array in arrays)
            # The spool would give back contiguous arrays, and kernels count on that.
            if size <= self._room and all(array.flags.c_contiguous for array in arrays):
                self._room -= size
                return value
        return self._spool.put(value)

    def fetch(self, handle: Handle) -> Any:
        return handle if isinstance(handle, Positions) else self._spool.get(handle)

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        return {}
