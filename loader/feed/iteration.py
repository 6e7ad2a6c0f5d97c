"""The iterator that a feed hands out."""

import os
from collections.abc import Generator, Iterator

from torch.utils.data import get_worker_info

from loader.batch import Batch
from loader.errors import UsageError, warn
from loader.feed.workers import SharedCursor


class Iteration(Iterator[Batch]):
    """One iteration's batches. It refuses to go on after an error or a fork.

    Its two state methods are for torchdata alone. A StatefulDataLoader without workers loads its
    state only when it is iterated, so after the user's `set_epoch`. If that state is of a finished
    iteration, it starts a new one, which must be of the epoch that the user set.
    """

    def __init__(self, batches: Generator[Batch, None, None], cursor: SharedCursor) -> None:
        self._batches, self._cursor = batches, cursor
        self._exhausted = False
        self._failure = ""  # the name of the error that ended it
        self._process = 0  # the id of the one that took the first batch

    def __next__(self) -> Batch:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():  # It would wait for ever for threads that it lacks.
            raise UsageError(
                "This iteration began in another process, whose threads a fork does not copy. "
                "Start a new one here: iterate the feed again."
            )
        if self._failure:  # Ending quietly would pass for the end of the epoch.
            raise UsageError(
                f"This iteration ended with {self._failure}. To go on from where it was, call "
                "feed.load_state_dict(feed.state_dict()) and iterate again."
            )
        try:
            return next(self._batches)
        except StopIteration:
            self._exhausted = True
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise

    def close(self) -> None:
        """End the threads now. Dropping the iterator does the same."""
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        if self._cursor.get().data.refreshed:  # It would load too late for the next refresh.
            raise UsageError(
                "A StatefulDataLoader cannot resume a feed that is refreshed. Iterate the feed "
                "itself, and save feed.state_dict()."
            )
        return {"exhausted": self._exhausted}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        loaded, before = self._cursor.get(), self._cursor.before_load
        if state["exhausted"]:
            if not get_worker_info():  # A worker's next iteration asks the main process anyway.
                self._cursor.set(loaded.at_epoch(before.epoch, before.data))
        elif before.epoch > loaded.epoch:
            warn(
                "A StatefulDataLoader loads its state only when iterated, so this pass finishes "
                f"epoch {loaded.epoch}, though the feed was set to epoch {before.epoch}. Go on "
                "from the epoch in which it was saved."
            )
