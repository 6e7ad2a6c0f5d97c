"""What a feed needs only when a DataLoader iterates it.

Each worker has a copy of the feed. A new worker goes by its copy. A persistent one cannot, from its
second iteration on, so the parent's epoch and saved place are also kept in a few words of shared
memory, through which the workers report back too.
"""

import dataclasses
import inspect
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert, get_worker_info

from loader.errors import UsageError
from loader.feed.cursor import Cursor, Place, Traversal
from loader.feed.parts import MAX_PARTS, Scope

_NONE = -1
_MAX_WORKERS = 1024
_TEXT_WORDS = 16 * MAX_PARTS
_PREFETCHED = 3  # the batches that a worker makes for a single look, at torch's default settings
_ACCELERATE = (
    "A feed gives each rank its own whole batches, which Accelerate would split again. Leave out "
    "the DataLoader: use accelerator.prepare(feed), with Feed(..., device=accelerator.device)."
)


class _Word(IntEnum):
    """The words of the shared memory. After them come the scope and the saved place, as JSON."""

    EPOCH = 0
    LOADS = 1  # how often a state has been loaded
    RESUMED_BY = 2  # how many workers the iteration had that took up the saved place, or 0
    WORKERS_AHEAD = 3  # whether workers have iterated since the parent last knew the place
    FINISHED_EPOCH = 4  # the last one whose last batch was handed out, or _NONE
    BEGUN_EPOCH = 5  # the last one of which more was taken than for a look, or _NONE
    WARNED = 6  # of a repeated epoch
    LOAD_TAKEN = 7  # from here on, one for each worker: the last load that it took up


class SharedCursor(Cursor):
    """A cursor that also works across a DataLoader's processes."""

    def __init__(self, shuffled: bool, scope: Scope) -> None:
        super().__init__(shuffled, scope)
        self._loads = 0
        self._began_in_worker = False
        self._loaded_in_worker: tuple[Place, bool] | None = None  # and whether it is its own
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
        self._shared[_Word.BEGUN_EPOCH] = _NONE

    def start(self, epoch: int, scope: Scope) -> None:
        self._hear_from_workers()
        super().start(epoch, scope)
        self._shared[[_Word.FINISHED_EPOCH, _Word.BEGUN_EPOCH]] = _NONE

    def load(self, epoch: int, scope: Scope, place: Place, of_this_worker: bool = False) -> None:
        self._hear_from_workers()
        if get_worker_info():
            self.before_load = self.epoch, self.scope
            self.epoch, self.scope, self.place = epoch, scope, place
            self._loaded_in_worker = place, of_this_worker
        else:
            self._loads += 1
            super().load(epoch, scope, place)
            self._shared[[_Word.FINISHED_EPOCH, _Word.BEGUN_EPOCH]] = _NONE

    def undo_load(self) -> None:
        if not get_worker_info():
            super().undo_load()

    def known_place(self) -> Place:
        self._hear_from_workers()
        if self._shared[_Word.WORKERS_AHEAD] and not get_worker_info():
            raise UsageError(
                "DataLoader workers have been iterating this feed, so this process does not know "
                "how far they are. Iterate the feed itself, which needs no workers to be fast, or "
                "save the state of a torchdata StatefulDataLoader."
            )
        return self.place

    def progress(self) -> tuple[Place | None, bool]:
        """The saved place that the next iteration will use, and whether an epoch was finished."""
        self._hear_from_workers()
        return self.saved_place, bool(self._shared[_Word.FINISHED_EPOCH] != _NONE)

    def rewind(self) -> None:
        self._hear_from_workers()
        super().rewind()
        self._shared[_Word.WORKERS_AHEAD] = 0

    def begin(self, global_batch: int, end: int) -> Traversal:
        if worker := get_worker_info():
            origin, is_own = self._origin_of_worker(worker.id, worker.num_workers)
            start = origin.total + (0 if is_own else worker.id * global_batch)
            self.place = origin if start == origin.total else Place(start)
            self._warn_if_repeated()
            return Traversal(self.epoch, self.scope, origin, start, worker.num_workers, self._jumps)
        was_saved, begun = self.saved_place, super().begin(global_batch, end)
        if was_saved:
            self._write_text()
        return begun

    def advance(self, by: Traversal, place: Place, steps: int, finished: bool) -> None:
        steps -= (_PREFETCHED - 1) * bool(get_worker_info())
        super().advance(by, place, steps, finished)
        if by.jumps == self._jumps:
            if steps == 2 and not by.origin.total:
                self._shared[_Word.BEGUN_EPOCH] = by.epoch
            if finished:
                self._shared[_Word.FINISHED_EPOCH] = by.epoch

    def _jump(self, epoch: int, scope: Scope, saved_place: Place | None) -> None:
        super()._jump(epoch, scope, saved_place)
        if not get_worker_info():
            self._tell_workers()

    def _warn_if_repeated(self) -> None:
        """Any process may have gone through the epoch, and only one is to warn."""
        if not self._shared[_Word.WARNED]:
            words = self._shared[[_Word.FINISHED_EPOCH, _Word.BEGUN_EPOCH]]
            (self._finished_epoch, self._begun_epoch), armed = (
                words.tolist(),
                self._warns_of_repeats,
            )
            super()._warn_if_repeated()
            if armed and not self._warns_of_repeats:
                self._shared[_Word.WARNED] = 1

    def _origin_of_worker(self, worker: int, workers: int) -> tuple[Place, bool]:
        """Where the iteration starts, and whether that place is this worker's own."""
        shared, parent = self._shared, multiprocessing.parent_process()
        needs_parent = self._began_in_worker or self.saved_place is not None
        if needs_parent and parent and parent.pid != self._owner:
            raise UsageError(
                "This feed was made in another process than its DataLoader. "
                "Make it there, or call set_epoch there before the first iteration."
            )
        shared[_Word.WORKERS_AHEAD] = 1
        if self._began_in_worker and not self._loaded_in_worker:
            self.epoch, self._loads = shared[: _Word.LOADS + 1].tolist()
            scope, saved = json.loads(self._text.tobytes().rstrip(b"\0"))
            self.scope, self.saved_place = Scope(*scope), saved and Place(*saved)
        self._began_in_worker = True

        if loaded := self._loaded_in_worker:
            self._loaded_in_worker = None
            return loaded
        taken = _Word.LOAD_TAKEN + worker
        if (
            self.saved_place
            and shared[taken] != self._loads
            and shared[_Word.RESUMED_BY] in (0, workers)
        ):
            shared[taken], shared[_Word.RESUMED_BY] = self._loads, workers
            return self.saved_place, False
        return Place(), False

    @property
    def _shared(self) -> np.ndarray:
        return self._memory.numpy()

    @property
    def _text(self) -> np.ndarray:
        return self._shared[-_TEXT_WORDS:].view(np.uint8)

    def _make_shared_memory(self) -> None:
        # torch unlinks the memory at once, so not even SIGKILL leaves it behind.
        words = _Word.LOAD_TAKEN + _MAX_WORKERS + _TEXT_WORDS
        self._memory = torch.zeros(words, dtype=torch.int64, device="cpu").share_memory_()
        self._owner = os.getpid()
        self._shared[[_Word.FINISHED_EPOCH, _Word.BEGUN_EPOCH]] = _NONE
        self._tell_workers()

    def _take_ownership(self) -> None:
        """Ranks that inherited one feed must not steer each other's workers."""
        if self._owner != os.getpid() and not get_worker_info():
            self._make_shared_memory()

    def _tell_workers(self) -> None:
        self._shared[: _Word.WORKERS_AHEAD + 1] = self.epoch, self._loads, 0, 0
        self._write_text()

    def _write_text(self) -> None:
        saved = self.saved_place and dataclasses.astuple(self.saved_place)
        text = json.dumps([dataclasses.astuple(self.scope), saved]).encode()
        self._text[:] = np.frombuffer(text.ljust(len(self._text), b"\0"), np.uint8)

    def _hear_from_workers(self) -> None:
        """In the parent: a saved place that workers have taken up is used up."""
        self._take_ownership()
        if self._shared[_Word.RESUMED_BY] and not get_worker_info():
            self.saved_place = None


def refuse_wrong_wrappers(world_size: Callable[[], int]) -> None:
    """Explain the wrappers that would batch or shard a feed a second time.

    Neither torch nor Accelerate tells a dataset how it is used, so this looks at the objects that
    are calling the feed. Should they change, users get those libraries' own errors instead.
    """
    collate = None
    for frame in _callers():
        package, asker = frame.f_globals.get("__name__", ""), None
        if package.startswith(("torch.utils.data", "accelerate.")):
            asker = frame.f_locals.get("self")
        elif not package.startswith(("loader.", "torchdata.", "multiprocessing.", "torch.")):
            break  # The user's own code may make anything of the batches.
        collate = collate or getattr(asker, "collate_fn", None)
        name = type(asker).__name__
        shards_again = name in ("DataLoaderDispatcher", "IterableDatasetShard") and world_size() > 1
        if shards_again or (name == "DataLoaderDispatcher" and collate is default_convert):
            raise UsageError(_ACCELERATE)
    if collate is default_collate:
        raise UsageError(
            "A feed's batches are whole already. Use DataLoader(feed, batch_size=None)."
        )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
