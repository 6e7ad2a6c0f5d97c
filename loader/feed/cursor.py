"""Where a feed stands: its epoch and its place, also when DataLoader workers do the iterating.

Workers hold copies of the feed. A new worker goes by its copy; a persistent one, from its second
iteration on, by a few words of shared memory, through which workers also report back.
"""

import multiprocessing
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from loader.errors import LoaderWarning, UsageError

_NONE = -1
_MAX_WORKERS = 1024
(
    _EPOCH,
    _RESUME,  # the place that the next iteration starts from, or _NONE
    _LOADS,  # counts calls of `load`
    _RESUMED_BY,  # how many workers the iteration had that took up that place, or 0
    _WORKERS_AHEAD,  # whether workers have iterated since the parent last knew the place
    _FINISHED,  # the last epoch whose last batch was handed out
    _WARNED,
    _TAKEN,  # from here on, for each worker: the last load that it took up
) = range(8)


@dataclass(frozen=True)
class Pass:
    """One iteration by one process: every `workers`-th global batch from `start` on."""

    epoch: int
    start: int
    workers: int
    moves: int  # how often the cursor had been set when it began


class Cursor:
    def __init__(self, shuffled: bool) -> None:
        self.epoch = 0
        self.place = 0  # the first that has not been handed out
        self._shuffled = shuffled
        self._resume = _NONE
        self._loads = self._moves = self.epoch_before_load = 0
        self._began_in_worker = False
        self._resuming = False  # whether an iteration from a saved place has steps left
        self._worker_resume: tuple[int, bool] | None = None
        self._share()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._memory.is_shared():  # A plain copy, which must not speak for the original.
            self._share()

    def __getstate__(self) -> dict[str, Any]:
        self._own()
        return vars(self)

    def set_epoch(self, epoch: int) -> None:
        self._settle()
        if epoch != self.epoch:
            self._move(epoch, _NONE)

    def load(self, epoch: int, place: int, of_this_worker: bool) -> None:
        self._settle()
        self.epoch_before_load = self.epoch
        if get_worker_info():
            self.epoch, self.place, self._worker_resume = epoch, place, (place, of_this_worker)
        else:
            self._loads += 1
            self._move(epoch, place)
            self._shared[_FINISHED] = _NONE

    def undo_load(self) -> None:
        if not get_worker_info():
            self._move(self.epoch_before_load, _NONE)

    def known_place(self) -> int:
        self._settle()
        if self._shared[_WORKERS_AHEAD] and not get_worker_info():
            raise UsageError(
                "DataLoader workers have been iterating this feed, so this process does not know "
                "how far they are. Iterate the feed itself, which needs no workers to be fast, or "
                "save the state of a torchdata StatefulDataLoader."
            )
        return self.place

    def rewind(self) -> None:
        """A new iteration is about to begin in the parent."""
        self._settle()
        self.place = max(self._resume, 0)
        self._shared[_WORKERS_AHEAD] = 0

    def begin(self, global_batch: int, end: int) -> Pass:
        """No step starts at the place `end` or later."""
        if worker := get_worker_info():
            self.place = self._begin_in_worker(worker.id, worker.num_workers, global_batch)
        else:
            self.rewind()
            if self._resuming:
                warnings.warn(
                    "The saved place was used up by an iteration that did not finish, so epoch "
                    f"{self.epoch} starts again. To look at a batch, do so before load_state_dict.",
                    LoaderWarning,
                    stacklevel=5,
                )
            self._resuming = 0 < self.place < end
            self._resume = self._shared[_RESUME] = _NONE
        repeated = self.place == 0 and self._shared[_FINISHED] == self.epoch
        if repeated and self._shuffled and not self._shared[_WARNED]:
            self._shared[_WARNED] = 1
            warnings.warn(
                f"Epoch {self.epoch} is being repeated, in the very same order. "
                "Call feed.set_epoch(epoch) before each epoch.",
                LoaderWarning,
                stacklevel=5,
            )
        return Pass(self.epoch, self.place, worker.num_workers if worker else 1, self._moves)

    def advance(self, by: Pass, place: int, finished: bool) -> None:
        if by.moves == self._moves:  # One from before a new epoch or a load no longer counts.
            self.place = place
            if finished:
                self._shared[_FINISHED], self._resuming = by.epoch, False

    def _begin_in_worker(self, worker: int, workers: int, global_batch: int) -> int:
        shared, parent = self._shared, multiprocessing.parent_process()
        needs_parent = self._began_in_worker or self._resume != _NONE
        if needs_parent and parent and parent.pid != self._owner:
            raise UsageError(
                "This feed was made in another process than its DataLoader. "
                "Make it there, or call set_epoch there before the first iteration."
            )
        shared[_WORKERS_AHEAD] = 1
        if self._began_in_worker and not self._worker_resume:
            self.epoch, self._resume, self._loads = shared[_EPOCH : _LOADS + 1].tolist()
        self._began_in_worker = True

        start = 0
        if self._worker_resume:
            (start, own), self._worker_resume = self._worker_resume, None
            if own:
                return start
        elif self._resume != _NONE:
            fresh = shared[_TAKEN + worker] != self._loads and shared[_RESUMED_BY] in (0, workers)
            if fresh:
                shared[_TAKEN + worker], shared[_RESUMED_BY] = self._loads, workers
                start = self._resume
        return start + worker * global_batch

    @property
    def _shared(self) -> Any:
        return self._memory.numpy()

    def _share(self) -> None:
        # torch unlinks the memory at once, so not even SIGKILL leaves it behind.
        memory = torch.zeros(_TAKEN + _MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._memory, self._owner = memory.share_memory_(), os.getpid()
        self._shared[: _LOADS + 1] = self.epoch, self._resume, self._loads
        self._shared[_FINISHED] = _NONE

    def _settle(self) -> None:
        """In the parent: learn whether workers took up the saved place."""
        self._own()
        if self._shared[_RESUMED_BY] and not get_worker_info():
            self._resume = _NONE

    def _own(self) -> None:
        """Ranks that inherited one feed must not steer each other's workers."""
        if self._owner != os.getpid() and not get_worker_info():
            self._share()

    def _move(self, epoch: int, resume: int) -> None:
        self.epoch, self._resume, self.place = epoch, resume, max(resume, 0)
        self._moves, self._resuming = self._moves + 1, False
        if not get_worker_info():
            self._shared[: _WORKERS_AHEAD + 1] = epoch, resume, self._loads, 0, 0
