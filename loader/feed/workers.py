"""What a feed needs only when a DataLoader iterates it.

Each worker has a copy of the feed. A new worker goes by its copy. A persistent one cannot, from its
second iteration on, so the parent's epoch and saved place are also kept in a few words of shared
memory, through which the workers report back too.
"""

import inspect
import multiprocessing
import os
from enum import IntEnum
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from loader.errors import UsageError
from loader.feed.cursor import Cursor, Pass

_NONE = -1
_MAX_WORKERS = 1024


class _Word(IntEnum):
    """The words of the shared memory."""

    EPOCH = 0
    SAVED_PLACE = 1  # or _NONE
    LOADS = 2  # how often a state has been loaded
    RESUMED_BY = 3  # how many workers the iteration had that took up the saved place, or 0
    WORKERS_AHEAD = 4  # whether workers have iterated since the parent last knew the place
    FINISHED_EPOCH = 5  # the last one whose last batch was handed out, or _NONE
    WARNED = 6  # of a repeated epoch
    LOAD_TAKEN = 7  # from here on, one for each worker: the last load that it took up


class SharedCursor(Cursor):
    """A cursor that also works across a DataLoader's processes."""

    def __init__(self, shuffled: bool) -> None:
        super().__init__(shuffled)
        self._loads = 0
        self._began_in_worker = False
        self._loaded_in_worker: tuple[int, bool] | None = None  # a place, and if it is its own
        self._make_shared_memory()

    def __getstate__(self) -> dict[str, Any]:
        self._take_ownership()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._memory.is_shared():  # A plain copy, which must not steer the original.
            self._make_shared_memory()

    def set_epoch(self, epoch: int) -> None:
        self._hear_from_workers()
        super().set_epoch(epoch)

    def load(self, epoch: int, place: int, of_this_worker: bool = False) -> None:
        self._hear_from_workers()
        if get_worker_info():
            self.epoch_before_load, self.epoch, self.place = self.epoch, epoch, place
            self._loaded_in_worker = place, of_this_worker
        else:
            self._loads += 1
            super().load(epoch, place)
            self._shared[_Word.FINISHED_EPOCH] = _NONE

    def undo_load(self) -> None:
        if not get_worker_info():
            super().undo_load()

    def known_place(self) -> int:
        self._hear_from_workers()
        if self._shared[_Word.WORKERS_AHEAD] and not get_worker_info():
            raise UsageError(
                "DataLoader workers have been iterating this feed, so this process does not know "
                "how far they are. Iterate the feed itself, which needs no workers to be fast, or "
                "save the state of a torchdata StatefulDataLoader."
            )
        return self.place

    def rewind(self) -> None:
        self._hear_from_workers()
        super().rewind()
        self._shared[_Word.WORKERS_AHEAD] = 0

    def begin(self, global_batch: int, end: int) -> Pass:
        if worker := get_worker_info():
            self.place = self._start_of_worker(worker.id, worker.num_workers, global_batch)
            self._warn_if_repeated()
            return Pass(self.epoch, self.place, worker.num_workers, self._jumps)
        begun = super().begin(global_batch, end)
        self._shared[_Word.SAVED_PLACE] = _NONE
        return begun

    def advance(self, by: Pass, place: int, finished: bool) -> None:
        super().advance(by, place, finished)
        if finished and by.jumps == self._jumps:
            self._shared[_Word.FINISHED_EPOCH] = by.epoch

    def _jump(self, epoch: int, saved_place: int | None) -> None:
        super()._jump(epoch, saved_place)
        if not get_worker_info():
            self._tell_workers()

    def _warn_if_repeated(self) -> None:
        """Any process may have finished the epoch, and only one is to warn."""
        if not self._shared[_Word.WARNED]:
            self._finished_epoch, armed = self._shared[_Word.FINISHED_EPOCH], self._warns_of_repeats
            super()._warn_if_repeated()
            if armed and not self._warns_of_repeats:
                self._shared[_Word.WARNED] = 1

    def _start_of_worker(self, worker: int, workers: int, global_batch: int) -> int:
        shared, parent = self._shared, multiprocessing.parent_process()
        needs_parent = self._began_in_worker or self._saved_place is not None
        if needs_parent and parent and parent.pid != self._owner:
            raise UsageError(
                "This feed was made in another process than its DataLoader. "
                "Make it there, or call set_epoch there before the first iteration."
            )
        shared[_Word.WORKERS_AHEAD] = 1
        if self._began_in_worker and not self._loaded_in_worker:
            self.epoch, saved, self._loads = shared[: _Word.LOADS + 1].tolist()
            self._saved_place = None if saved == _NONE else saved
        self._began_in_worker = True

        start = 0
        if self._loaded_in_worker:
            (start, is_own), self._loaded_in_worker = self._loaded_in_worker, None
            if is_own:
                return start
        elif self._saved_place is not None:
            taken = _Word.LOAD_TAKEN + worker
            if shared[taken] != self._loads and shared[_Word.RESUMED_BY] in (0, workers):
                shared[taken], shared[_Word.RESUMED_BY] = self._loads, workers
                start = self._saved_place
        return start + worker * global_batch

    @property
    def _shared(self) -> Any:
        return self._memory.numpy()

    def _make_shared_memory(self) -> None:
        # torch unlinks the memory at once, so not even SIGKILL leaves it behind.
        memory = torch.zeros(_Word.LOAD_TAKEN + _MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._memory, self._owner = memory.share_memory_(), os.getpid()
        self._shared[_Word.FINISHED_EPOCH] = _NONE
        self._tell_workers()

    def _take_ownership(self) -> None:
        """Ranks that inherited one feed must not steer each other's workers."""
        if self._owner != os.getpid() and not get_worker_info():
            self._make_shared_memory()

    def _tell_workers(self) -> None:
        saved = _NONE if self._saved_place is None else self._saved_place
        self._shared[: _Word.WORKERS_AHEAD + 1] = self.epoch, saved, self._loads, 0, 0

    def _hear_from_workers(self) -> None:
        """In the parent: a saved place that workers have taken up is used up."""
        self._take_ownership()
        if self._shared[_Word.RESUMED_BY] and not get_worker_info():
            self._saved_place = None


def refuse_batching_twice() -> None:
    """Called by `Feed.__iter__`: explain `DataLoader(feed)` without `batch_size=None`.

    torch does not tell a dataset how it is being batched, so this looks at the object that asked
    for the iterator. Should torch change that, users get its own `TypeError` instead.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame.f_back if frame else None
    if frame and frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
        asker = frame.f_locals.get("self")
        if getattr(asker, "collate_fn", None) is default_collate:
            raise UsageError(
                "A feed's batches are whole already. Use DataLoader(feed, batch_size=None)."
            )
