"""The threads that make a feed's batches.

A trainer asks for a batch with cold caches, when handing a task to an executor costs about 1% of a
10 ms step. These threads fetch their own work, so the trainer only takes a result and says so.
"""

import atexit
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from loader.prefetch import THREAD_PREFIX, is_our_thread, yield_to_the_trainer

T = TypeVar("T")
R = TypeVar("R")


class Crew:
    """Serves one call of `map`. On leaving, it drops waiting work and joins its threads."""

    def __init__(self, threads: int, ahead: int) -> None:
        self._size, self._ahead = threads, ahead
        self._threads: list[threading.Thread] = []
        self._permits: SimpleQueue[object] = SimpleQueue()
        self._fetching, self._dismissed = threading.Lock(), False
        # In the items' order, for each a queue that will get (result, None) or (None, error).
        self._slots: SimpleQueue[SimpleQueue[Any]] = SimpleQueue()

    def __enter__(self) -> Self:
        atexit.register(self.__exit__)  # Python must not end while a daemon thread is in torch.
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self._dismissed = True
        self._permit(self._size)
        if not is_our_thread():
            for thread in self._threads:
                thread.join()

    def map(self, function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
        """In order, with `ahead` further results in the making while the caller uses one."""
        for _ in range(self._size):
            thread = threading.Thread(
                target=self._work, name=f"{THREAD_PREFIX}batch", args=(function, items), daemon=True
            )
            thread.start()
            self._threads.append(thread)
        self._permit(self._ahead)
        spent = None
        while True:
            result, error = self._slots.get().get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            # The last result goes along, to be freed there: freeing a tensor gives up the GIL,
            # and the trainer would wait to get it back from the thread that it just woke.
            self._permits.put(spent)
            yield (spent := result)

    def _permit(self, count: int) -> None:
        for _ in range(count):
            self._permits.put(None)

    def _work(self, function: Callable[[T], R], items: Iterator[T]) -> None:
        yield_to_the_trainer()
        while True:
            self._permits.get()
            if self._dismissed:
                return
            slot: SimpleQueue[Any] = SimpleQueue()
            try:
                with self._fetching:
                    self._slots.put(slot)
                    item = next(items)
                slot.put((function(item), None))
            except BaseException as error:
                slot.put((None, error))
