"""How tasks are described, and the runner that needs no Ray.

A task is a generator function. It yields its bulky outputs, which stay wherever the runner keeps
them, and returns something small to the driver. It may run twice, so it must be deterministic.
"""

import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from loader import progress
from loader.conversion import parcels
from loader.spool import Spool
from loader.table.positions import Positions

Task = Generator[Any, None, Any]

_BYTES_IN_MEMORY = 256 << 20
_NARROW = 64  # bytes a position. Wider ones count up to fourfold, since their tasks need more.


@dataclass(frozen=True, eq=False)
class Handle:
    """Stands for an output, which the runner keeps for as long as anything refers to this."""

    place: Any
    bytes: int  # that it takes in a task


@dataclass(frozen=True)
class Call:
    """A task to run. `function` gets the `arguments`, and then the outputs that `inputs` name.

    Attributes:
        inputs: `run_all` empties this list when the task has ended, so that their space is freed.
        weight: Its share of the progress bar.
        one_by_one: It gets its inputs as one iterator, which loads each when it is asked for.
        measure: Is given each output where that is made. Its result goes into the `Note`.
    """

    function: Callable[..., Task]
    arguments: tuple[Any, ...]
    inputs: list[Handle] = field(default_factory=list)
    weight: float = 1
    one_by_one: bool = False
    measure: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Note:
    """What the driver learns of an output, while its task is still running."""

    bytes: int  # that it takes in a task
    waiting: int  # and while it waits, or 0 if it is sure to stay in memory
    measured: Any


@dataclass(frozen=True)
class Returned:
    """Marks a task's return value among what `run_task` yields."""

    value: Any


@dataclass(frozen=True)
class TaskResult:
    outputs: list[Handle]
    returned: Any


class SpillArea(NamedTuple):
    folder: str  # where outputs wait
    memory: int  # how many bytes of them may wait in memory instead


Progress = tuple[int, Note | TaskResult] | None


class Runner(Protocol):
    workers: int
    spill: SpillArea | None  # if it is known

    def as_completed(self, calls: Sequence[Call]) -> Iterator[Progress]:
        """Each call's notes and then its result, with its number. None now and then in a wait."""

    def fetch(self, handle: Handle) -> Any:
        """Bring an output to the driver."""

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        """Run a check on every node of a shared cluster, and return the complaints by node."""


def run_all(
    runner: Runner,
    calls: Sequence[Call],
    name: str,
    shown: bool,
    watch: Callable[[int, Note | None], None] = lambda *_: None,
) -> list[TaskResult]:
    """The calls' results, in the order given. If `shown`, a progress bar has this `name`.

    `watch` gets a call's number with each of its notes, and with None at its end.
    """
    results = {}
    with progress.stage(name, sum(call.weight for call in calls), shown) as advance:
        for event in runner.as_completed(calls):
            advance(0)  # This keeps the display alive.
            match event:
                case number, Note() as note:
                    watch(number, note)
                case number, TaskResult() as result:
                    results[number] = result
                    calls[number].inputs.clear()
                    watch(number, None)
                    advance(calls[number].weight)
    return [results[number] for number in range(len(calls))]


def run_task(
    call: Call, inputs: Iterable[Any], stays: Callable[[Any], bool] = lambda _: False
) -> Iterator[Any]:
    """Yield a `Note` and the output for each that the task has, and last what it `Returned`.

    Ray carries only what is yielded. An output is packed, unless it `stays` in memory.
    """

    def values() -> Iterator[Any]:
        loaded = map(parcels.unpacked, inputs)
        task = call.function(*call.arguments, *([loaded] if call.one_by_one else loaded))
        yield Returned((yield from task))

    for value in values():
        if not isinstance(value, Returned):
            size, measured = parcels.size_of(value), call.measure and call.measure(value)
            if stays(value):
                yield Note(size, 0, measured)
            else:
                value = parcels.packed(value)
                yield Note(size, parcels.size_of(value), measured)
        yield value
        del value  # Or it would stay in memory while the next is made.


class LocalRunner:
    """Runs tasks one by one in the calling process, keeping their outputs in a spool.

    The first tables stay in memory, up to `_BYTES_IN_MEMORY`, so a small conversion spools none.
    """

    workers = 0

    def __init__(self, spool: Spool) -> None:
        self._spool, self._room = spool, _BYTES_IN_MEMORY
        self.spill: SpillArea | None = SpillArea(tempfile.gettempdir(), _BYTES_IN_MEMORY)

    def as_completed(self, calls: Sequence[Call]) -> Iterator[Progress]:
        for number, call in enumerate(calls):
            outputs: list[Handle] = []
            stream = run_task(call, map(self._load, call.inputs), self._takes_room)
            for item in stream:
                if isinstance(item, Returned):
                    yield number, TaskResult(outputs, item.value)
                else:
                    outputs.append(self._keep(next(stream), item))
                    yield number, item

    def _takes_room(self, value: Any) -> bool:
        """Whether this output stays in memory. If so, it is counted."""
        if not isinstance(value, Positions):
            return False
        size = parcels.size_of(value)
        size *= min(size // max(len(value), 1) // _NARROW + 1, 4)
        # The spool would give back contiguous arrays, and kernels count on that.
        arrays = [*value.columns.values(), *value.scratch.values()]
        if size > self._room or not all(array.flags.c_contiguous for array in arrays):
            return False
        self._room -= size
        return True

    def _keep(self, value: Any, note: Note) -> Handle:
        if isinstance(value, Positions) and not note.waiting:
            return Handle(value, note.bytes)
        handle = Handle(self._spool.put(value), note.bytes)
        weakref.finalize(handle, self._spool.discard, handle.place)
        return handle

    def _load(self, handle: Handle) -> Any:
        place = handle.place
        return place if isinstance(place, Positions) else self._spool.get(place)

    def fetch(self, handle: Handle) -> Any:
        return parcels.unpacked(self._load(handle))

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        return {}
