"""Working ahead on threads, with results in order and no thread left behind."""

import contextlib
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from loader.storage.base import stop_retrying_on

T = TypeVar("T")
R = TypeVar("R")

THREAD_PREFIX = "board-loader-"


@contextlib.contextmanager
def thread_pool(
    threads: int, role: str, stop: threading.Event | None = None
) -> Iterator[ThreadPoolExecutor]:
    """A pool that, on leaving, drops waiting work, ends retries and joins its threads."""
    stop = stop or threading.Event()
    pool = ThreadPoolExecutor(threads, THREAD_PREFIX + role, _start_thread, (stop,))
    try:
        yield pool
    finally:
        stop.set()
        pool.shutdown(wait=not is_our_thread(), cancel_futures=True)


def is_our_thread() -> bool:
    """The garbage collector may close an abandoned feed from one, which cannot join itself."""
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def _start_thread(stop: threading.Event) -> None:
    stop_retrying_on(stop)
    yield_to_the_trainer()


def yield_to_the_trainer() -> None:
    """Otherwise a thread that is handed work may take the core from the trainer that woke it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `map`, with `ahead` further results in the making while the caller uses one."""
    items = iter(items)
    pending = deque(pool.submit(function, item) for item in itertools.islice(items, ahead))
    while pending:
        ready = [pending.popleft().result()]
        pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
        yield ready.pop()  # No reference stays here, so the caller alone decides when it is freed.
