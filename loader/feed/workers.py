"""Keeping a feed's cursor right when DataLoader workers iterate copies of the feed.

A new worker goes by the cursor in its copy. A persistent worker cannot do that after its first
iteration, so the main process also writes its cursor to shared memory. The workers use the same
memory to report what they have done.
"""

import multiprocessing
import os
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from loader.errors import UsageError
from loader.feed.cursor import Cursor
from loader.feed.parts import MAX_PARTS
from loader.feed.sampling import served_after

NO_EPOCH = -1
_MAX_WORKERS = 1024
_SHARED = np.dtype(
    [
        ("cursor", np.uint8, 256 * MAX_PARTS),  # that of the main process, pickled
        # Reports from workers since that cursor was written:
        ("workers_began", np.int64),  # 1 if they began an iteration
        ("workers_finished", np.int64),  # 1 if one of them served an epoch's last step
        ("workers_resumed", np.int64),  # if they went on from the loaded state, their number
        ("resumed_at", np.int64, _MAX_WORKERS),  # each one's `jumps` when it last did so
        # For `Advice`, since any process may iterate and only one is to warn:
        ("finished_epoch", np.int64),
        ("begun_epoch", np.int64),
        ("warned", np.int64),
    ]
)


class SharedCursor:
    """The one place where a feed's cursor is kept, in the main process and in each worker.

    Attributes:
        before_load: The cursor that the latest `load` replaced.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = self.before_load = cursor
        # In a worker: whether it has iterated before, and what it has loaded since.
        self._is_persistent = self._loaded_state = self._loaded_own_state = False
        self._allocate()

    def __getstate__(self) -> dict[str, Any]:
        self.get()  # A worker that is being spawned must get this process's own memory.
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._memory.is_shared():  # A plain copy, which must not steer the original.
            self._allocate()

    @property
    def shared(self) -> np.ndarray:
        """The shared memory, as one record of type `_SHARED`."""
        return self._memory.numpy().view(_SHARED).reshape(())

    def get(self) -> Cursor:
        """The cursor, with all that workers have reported. Only they know how much they served."""
        if get_worker_info():
            return self._cursor
        if self._owner != os.getpid():  # Ranks that inherited one feed each have their own workers.
            self._allocate()
        if self.shared["workers_resumed"]:
            self._cursor = self._cursor._replace(resumes=False)
        if self.shared["workers_finished"]:
            self._cursor = self._cursor._replace(has_trained=True)
        return self._cursor

    def get_exact(self) -> Cursor:
        """The same, or an error if workers have served samples that it does not count."""
        cursor = self.get()
        if self.shared["workers_began"] and not get_worker_info():
            raise UsageError(
                "DataLoader workers have been iterating this feed, so this process does not know "
                "how far they are. Iterate the feed itself, which needs no workers to be fast, or "
                "save the state of a torchdata StatefulDataLoader."
            )
        return cursor

    def set(self, cursor: Cursor) -> None:
        """Replace the cursor with one made from `get()`, and pass it on to persistent workers."""
        self._cursor = cursor
        if not get_worker_info():
            self._publish()

    def load(self, cursor: Cursor, of_this_worker: bool) -> None:
        """`set` for a loaded state. A StatefulDataLoader loads each worker's own state in it."""
        self.before_load = self._cursor
        self.set(cursor)
        if get_worker_info():
            self._loaded_state, self._loaded_own_state = True, of_this_worker

    def begin(self, global_batch: int) -> tuple[Cursor, bool]:
        """Start an iteration.

        Returns:
            The cursor before this process's first step, and whether a loaded state has put the
            iteration past the start of its epoch.
        """
        worker = get_worker_info()
        steps_of_others = worker.id if worker and not self._loaded_own_state else 0
        cursor = self._cursor_of_worker(worker.id, worker.num_workers) if worker else self.get()
        cursor = cursor.begun()
        served = served_after(cursor.data.quotas, cursor.served, global_batch, steps_of_others)
        self.set(cursor.advanced(served, finished=False))
        return self._cursor, cursor.samples_served > 0

    def advance(self, begun: Cursor, served: tuple[int, ...], finished: bool) -> bool:
        """Count a step of the iteration that began at `begun`. False if the feed has moved on."""
        if begun.jumps != self._cursor.jumps:
            return False
        self._cursor = self._cursor.advanced(served, finished)
        if finished and get_worker_info():
            self.shared["workers_finished"] = 1
        return True

    def _cursor_of_worker(self, worker: int, workers: int) -> Cursor:
        cursor, shared = self._cursor, self.shared
        was_loaded_here, is_persistent = self._loaded_state, self._is_persistent
        self._loaded_state = self._loaded_own_state = False
        self._is_persistent = True
        if is_persistent or (cursor.resumes and not was_loaded_here):
            self._require_parent_as_owner()
        shared["workers_began"] = 1
        if was_loaded_here:
            return cursor
        if is_persistent:
            cursor = pickle.loads(shared["cursor"].tobytes())
        if not cursor.resumes:
            return cursor

        # A loaded state serves one iteration, and the main process may not have noticed that yet.
        used_by_this_worker = shared["resumed_at"][worker] == cursor.jumps
        used_by_another_loader = shared["workers_resumed"] not in (0, workers)
        if used_by_this_worker or used_by_another_loader:
            return cursor._replace(resumes=False)
        shared["resumed_at"][worker] = cursor.jumps
        shared["workers_resumed"] = workers
        return cursor

    def _require_parent_as_owner(self) -> None:
        parent = multiprocessing.parent_process()
        if parent and parent.pid != self._owner:
            raise UsageError(
                "This feed was made in another process than its DataLoader. "
                "Make it there, or call set_epoch there before the first iteration."
            )

    def _allocate(self) -> None:
        # torch unlinks the memory at once, so not even SIGKILL leaves it behind.
        self._memory = torch.zeros(_SHARED.itemsize, dtype=torch.uint8, device="cpu")
        self._memory.share_memory_()
        self._owner = os.getpid()
        self.shared["finished_epoch"] = self.shared["begun_epoch"] = NO_EPOCH
        self._publish()

    def _publish(self) -> None:
        shared, data = self.shared, pickle.dumps(self._cursor)
        shared["cursor"][: len(data)] = np.frombuffer(data, np.uint8)
        shared["workers_began"] = shared["workers_finished"] = shared["workers_resumed"] = 0
