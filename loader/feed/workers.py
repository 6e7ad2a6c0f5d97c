"""Keeping a feed's state right when DataLoader workers loop over copies of the feed.

A DataLoader never calls the feed in the main process, and what a copy counts does not come back.
So the processes share a small record. In each loop, the first worker to arrive writes down where
the loop starts, and the others read that. The main process reads the state that they leave.
"""

import contextlib
import fcntl
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from loader.errors import UsageError
from loader.feed.state import State, use_up
from loader.feed.wrappers import Caller, find_caller

_LOOPS_KEPT = 64  # for workers that have yet to arrive

_every_shared_state: "weakref.WeakValueDictionary[int, SharedState]" = weakref.WeakValueDictionary()
_outbox: deque[tuple[int, Any]] = deque(maxlen=16)  # messages, each after its `SharedState`'s id


@dataclass
class _SharedLoop:
    """One loop through a DataLoader."""

    name: tuple[int, ...]
    before: State
    start: State
    jumps: int
    arrived: set[int] = field(default_factory=set)  # the workers' ids


@dataclass
class _Record:
    state: State
    jumps: int
    is_from_workers: bool = False
    loops: list[_SharedLoop] = field(default_factory=list)


class _SharedFile:
    """A record in a file with no name, so that not even SIGKILL leaves it behind.

    A process gets it by a fork, or in its arguments when it is spawned.
    """

    def __init__(self, record: _Record) -> None:
        if hasattr(os, "memfd_create"):  # On a cluster, the temporary folder may have no locks.
            self._keep(os.memfd_create("board-loader"))
        else:
            with tempfile.TemporaryFile() as file:
                self._keep(os.dup(file.fileno()))
        os.pwrite(self._descriptor, pickle.dumps(record), 0)

    def __getstate__(self) -> Any:
        return reduction.DupFd(self._descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._keep(duplicate.detach())

    @contextlib.contextmanager
    def locked(self) -> Iterator[_Record]:
        """The record, which no other process can use meanwhile. Changes to it are written back."""
        file = self._descriptor
        fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            record = pickle.loads(os.pread(file, os.fstat(file).st_size, 0))
            yield record
            os.pwrite(file, pickle.dumps(record), 0)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)

    def _keep(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


class SharedState:
    """The one place where a feed's state is kept, in the main process and in each worker.

    Args:
        on_message: Is called in the main process with what a worker gives to `send`.

    Attributes:
        jumps: How often the state was set to another epoch or place. A loop that began before the
            latest jump no longer moves the feed.
        before_load: The state that the latest `load` replaced, if there has been one.
    """

    def __init__(self, state: State, on_message: Callable[[Any], None]) -> None:
        self._state = self._latest = state  # see `get` and `latest`
        self.on_message, self.jumps = on_message, 0
        self.before_load: State | None = None
        self._open_loops = 0
        self._workers_have_looped = False
        self._file: _SharedFile | None = None  # made when a process is first started
        self._owner = self._id_in_owner = 0  # that process's id, and this object's there
        self._caller = Caller(0, 0)
        # In a worker:
        self._loops = 0
        self._was_set = False  # since its last loop
        _every_shared_state[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        self.get()
        if not get_spawning_popen():  # A plain copy must not steer the original.
            return vars(self) | {"_file": None, "_open_loops": 0}
        self.prepare_for_workers()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _every_shared_state[id(self)] = self

    def get(self) -> State:
        """The state from which the next loop follows. A look has not changed it."""
        if file := self._own_file():
            with file.locked() as record:
                if record.is_from_workers:
                    self._state = self._latest = record.state
                    self._workers_have_looped = True
        return self._state

    def latest(self) -> State:
        """The state that counts every batch handed out here, a look's included."""
        self.get()
        return self._latest

    def for_saving(self) -> State:
        """`latest`, or an error if workers have served samples that it does not count."""
        state = self.latest()
        if self._workers_have_looped and not get_worker_info():
            raise UsageError(
                "DataLoader workers have been iterating this feed, so this process does not know "
                "how far they are. Iterate the feed itself, which needs no workers to be fast, or "
                "save the state of a torchdata StatefulDataLoader."
            )
        return state

    def set(self, state: State, is_jump: bool = True) -> None:
        self._state = self._latest = state
        self.jumps += is_jump
        self._was_set = bool(get_worker_info())
        self._publish()

    def load(self, state: State) -> None:
        self.before_load = self.get()
        self.set(state)

    def advance(self, state: State, jumps: int) -> None:
        """Take the state of a loop that began after so many jumps, if there has been no other."""
        if jumps != self.jumps:
            return
        self._latest = state
        if state.used_up:
            before, self._state = self._state, state
            was_used_up = before.used_up and not before.loaded and before.epoch == state.epoch
            if not was_used_up:  # Other processes hear of it once, and not at every batch.
                self._publish_used_up(state)

    def begin(self, loop_start: Callable[[State], State]) -> tuple[State, State]:
        """Start a loop. Returns the state before it, and where it starts."""
        worker = get_worker_info()
        if not worker:
            before = self.get()
            start = self._latest = loop_start(before)
            self._publish()
            return before, start

        self._loops += 1
        if self._was_set or not self._file:
            before, start = self._state, use_up(loop_start(self._state))
            self._report_own_loop(start)
        else:
            loop = self._join_loop(self._file, worker, loop_start)
            before, start, self.jumps = loop.before, loop.start, loop.jumps
        self._state = self._latest = start
        self._was_set = False
        return before, start

    @contextlib.contextmanager
    def open_loop(self) -> Iterator[None]:
        """Within this block a loop is running. A look from inside it leaves its place alone."""
        is_inner = self._open_loops > 0
        self._open_loops += 1
        try:
            yield
        finally:
            self._open_loops -= 1
            if is_inner and self._open_loops and self._state.used_up and not self._state.loaded:
                self._latest = self._state

    @property
    def caller(self) -> Caller:
        return self._caller if get_worker_info() else find_caller()

    @property
    def loop_name(self) -> tuple[int, int]:
        """In a worker: what tells its present loop from all others."""
        return os.getpid(), self._loops

    @property
    def batches_in_a_look(self) -> int:
        """How many batches this process is asked for when the user takes only one."""
        worker = get_worker_info()
        if not worker:
            return 1
        ahead = self._caller.prefetch_factor
        return ahead + 1 if worker.id == 0 else ahead

    def prepare_for_workers(self) -> None:
        """Call this before starting a process, which may be a worker."""
        if get_worker_info():
            return
        state = self.get()
        self._file = self._file or _SharedFile(_Record(state, self.jumps))
        self._owner, self._id_in_owner = os.getpid(), id(self)
        self._caller = find_caller()

    def send(self, message: Any) -> None:
        """From a worker: have the main process call `on_message` when the next tensor reaches it.

        A DataLoader runs none of our code there, except to unpickle what a worker sends. A tensor
        is the one thing that it is sure to get, whatever a `collate_fn` makes of a batch.
        """
        if self._file:
            reduction.ForkingPickler.register(torch.Tensor, _reduce_with_message)
            _outbox.append((self._id_in_owner, message))

    def _own_file(self) -> _SharedFile | None:
        """The file, if this is the main process of the workers that share it."""
        if self._file and get_worker_info():
            return None
        if self._file and self._owner != os.getpid():  # Each rank has workers of its own.
            self._file = None
        return self._file

    def _publish(self) -> None:
        self._workers_have_looped = False
        if file := self._own_file():
            with file.locked() as record:
                record.state, record.jumps, record.is_from_workers = self._state, self.jumps, False

    def _publish_used_up(self, state: State) -> None:
        if not (self._file and get_worker_info()):
            self._publish()
            return
        with self._file.locked() as record:
            if record.jumps == self.jumps and record.state.loaded:
                record.state, record.is_from_workers = state, True

    def _report_own_loop(self, start: State) -> None:
        """For a state that was set in the worker, as a StatefulDataLoader does."""
        if self._file:
            with self._file.locked() as record:
                if not is_set_to_later_epoch(record.state, start):
                    record.state, record.is_from_workers = start, True

    def _join_loop(
        self, file: _SharedFile, worker: Any, loop_start: Callable[[State], State]
    ) -> _SharedLoop:
        """The loop that another worker of this DataLoader has begun, or else a new one."""
        name = (worker.seed - worker.id, worker.num_workers, self._loops)
        with file.locked() as record:
            begun = [it for it in record.loops if it.name == name and worker.id not in it.arrived]
            loop = begun[-1] if begun else self._new_loop(record, name, loop_start)
            loop.arrived.add(worker.id)
            if not begun:
                record.loops = [*record.loops, loop][-_LOOPS_KEPT:]
            if len(loop.arrived) == worker.num_workers:
                record.loops.remove(loop)
        return loop

    def _new_loop(
        self, record: _Record, name: tuple[int, ...], loop_start: Callable[[State], State]
    ) -> _SharedLoop:
        """Begin a loop, and note in the record what it uses up.

        Workers make batches ahead, and may be stopped before they hear that a second one was taken.
        So the loop uses up its epoch at once, unless that would cost a loaded state.
        """
        # A jump since the workers were started is for the loop after this one.
        is_overtaken = self._loops == 1 and record.jumps != self.jumps
        before, jumps = (self._state, self.jumps) if is_overtaken else (record.state, record.jumps)
        start = loop_start(before) if before.loaded else use_up(loop_start(before))
        if not is_overtaken:
            record.state = before if before.loaded else start
            record.is_from_workers = True
        return _SharedLoop(name, before, start, jumps)


def is_set_to_later_epoch(state: State, loaded: State) -> bool:
    """Whether the user has chosen an epoch after that of a state which is loaded late."""
    return state.epoch > loaded.epoch and not state.used_up


def _reduce_with_message(tensor: torch.Tensor) -> tuple[Any, ...]:
    rebuild = reduce_tensor(tensor)
    return (_rebuild_and_deliver, (*rebuild, *_outbox.popleft())) if _outbox else rebuild


def _rebuild_and_deliver(
    rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...], to: int, message: Any
) -> torch.Tensor:
    tensor = rebuild(*arguments)
    if shared := _every_shared_state.get(to):
        shared.on_message(message)
    return tensor


def _before_fork() -> None:
    for shared in list(_every_shared_state.values()):
        shared.prepare_for_workers()


os.register_at_fork(before=_before_fork)
