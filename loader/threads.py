"""`OrderedMap`: a `map` that works ahead on threads, and stops them when the caller is done.

It is used instead of `ThreadPoolExecutor` because submitting a task costs a trainer about 1% of a
10 ms step: the processor's caches are cold by then. These threads fetch their own work, so the
trainer only has to take each result.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PREFIX = "board-loader-"
_IO_GRACE_SECONDS = 0.5
_END = StopIteration()  # marks the end of the items, in place of an item or an error

_this_thread = threading.local()


class StopEvent(threading.Event):
    """An event that can also end a wait for something else, such as a socket."""

    def __init__(self) -> None:
        super().__init__()
        self._callbacks: set[Callable[[], None]] = set()
        self._process = os.getpid()

    def set(self) -> None:
        super().set()
        if os.getpid() == self._process:  # A forked child shares its parent's sockets.
            for callback in self._callbacks.copy():
                callback()

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call `callback` if the event is set before the `with` block ends, on any thread."""
        self._callbacks.add(callback)
        try:
            if self.is_set():
                callback()
            yield
        finally:
            self._callbacks.discard(callback)


def stop_event() -> StopEvent:
    """Return the event that tells the calling thread to stop, so that a long wait can end early.

    On a thread that does not belong to an `OrderedMap`, the event is never set.
    """
    return getattr(_this_thread, "stop", None) or StopEvent()


class OrderedMap(Iterator[R]):
    """`map(function, items)` on threads, which run for the length of a `with` block.

    Results come in the order of the items. An error is raised in the place of its item's result.

    Args:
        name: Goes into the threads' names.
        threads: How many threads call `function`.
        ahead: How many results may be unfinished or waiting while the caller uses one. By default
            `threads`.
        upstream: The map that `items` draws on, if any. It is stopped first, since a thread of this
            one may be waiting for it.
        io: The function may wait for a server. On leaving, a thread that is still waiting after
            half a second is left to end by itself.
    """

    def __init__(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        name: str,
        threads: int = 1,
        ahead: int | None = None,
        upstream: OrderedMap[Any] | None = None,
        io: bool = False,
    ) -> None:
        self._upstream = upstream
        self._io = io
        self._stop = StopEvent()
        self._fetching = threading.Lock()  # held while a thread takes an item and its number
        # A thread takes one permit for each item, which limits how far the threads get ahead.
        self._permits: SimpleQueue[object] = SimpleQueue()
        # Threads report (number, result, error) in any order. `wait` moves these to `_ready`.
        self._finished: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()
        self._ready: dict[int, tuple[Any, BaseException | None]] = {}
        self._next = 0  # the number of the result that the caller gets next
        self._previous: R | None = None
        work = (function, iter(items), itertools.count())
        self._threads = [
            threading.Thread(target=self._work, name=_PREFIX + name, args=work, daemon=True)
            for _ in range(threads)
        ]
        for _ in range(ahead or threads):
            self._permits.put(None)

    def __enter__(self) -> Self:
        atexit.register(self.__exit__)  # Python must not end while a daemon thread is in torch.
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self._cancel()
        # The garbage collector may close an abandoned feed from one of that feed's own threads.
        if threading.current_thread().name.startswith(_PREFIX):
            return
        deadline = time.monotonic() + _IO_GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(deadline - time.monotonic(), 0) if self._io else None)
        # An error's traceback refers to this map. In that cycle, large results would linger.
        self._ready.clear()
        self._previous = None
        with contextlib.suppress(Empty):
            while self._finished.get_nowait():
                pass

    def __next__(self) -> R:
        self.wait()
        result: R = self._ready.pop(self._next)[0]
        self._next += 1
        # The previous result serves as the permit, so that a thread frees it and not the caller.
        # Freeing a tensor releases the GIL, which the caller would then have to wait for.
        previous, self._previous = self._previous, result
        self._permits.put(previous)
        return result

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the next result without taking it. If that is an error, raise it."""
        with contextlib.suppress(Empty):
            while self._next not in self._ready and not self._stop.is_set():
                number, result, error = self._finished.get(timeout=seconds)
                self._ready[number] = result, error
        if self._stop.is_set():
            raise CancelledError
        if self._next not in self._ready:  # The time ran out.
            return
        error = self._ready[self._next][1]
        if error is _END:
            raise StopIteration
        if error:
            raise error

    def _cancel(self) -> None:
        self._stop.set()
        self._finished.put((-1, None, None))  # Wakes a caller that waits.
        for _ in self._threads:
            self._permits.put(None)
        if self._upstream:
            self._upstream._cancel()

    def _work(self, function: Callable[[T], R], items: Iterator[T], numbers: Iterator[int]) -> None:
        _this_thread.stop = self._stop
        _yield_to_the_caller()
        while True:
            self._permits.get()
            if self._stop.is_set():
                return
            try:
                with self._fetching:
                    number = next(numbers)
                    item: Any = next(items, _END)
                if item is _END:
                    self._finished.put((number, None, _END))
                else:
                    self._finished.put((number, function(item), None))
                del item  # Or it would stay in memory while this thread waits for a permit.
            except BaseException as error:
                self._finished.put((number, None, error))


def _yield_to_the_caller() -> None:
    """Give this thread Linux's batch policy, so that on waking it does not preempt the trainer."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
