"""Two ways for a DataLoader's workers to reach the main process: a shared file, and messages."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any, Generic, TypeVar

import torch
from torch.multiprocessing.reductions import reduce_tensor

T = TypeVar("T")

Call = tuple[Callable[..., None], tuple[Any, ...]]  # a function and its arguments

_outbox: deque[Call] = deque(maxlen=16)


class SharedFile(Generic[T]):
    """A value in a file with no name, so that not even SIGKILL leaves it behind.

    A process gets it by a fork, or in its arguments when it is spawned.
    """

    def __init__(self, value: T) -> None:
        if hasattr(os, "memfd_create"):  # On a cluster, the temporary folder may have no locks.
            self._keep(os.memfd_create("board-loader"))
        else:
            with tempfile.TemporaryFile() as file:
                self._keep(os.dup(file.fileno()))
        os.pwrite(self._descriptor, pickle.dumps(value), 0)

    def __getstate__(self) -> Any:
        return reduction.DupFd(self._descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._keep(duplicate.detach())

    @contextlib.contextmanager
    def locked(self) -> Iterator[T]:
        """The value, which no other process can use meanwhile. Changes to it are written back."""
        file = self._descriptor
        fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            value = pickle.loads(os.pread(file, os.fstat(file).st_size, 0))
            yield value
            os.pwrite(file, pickle.dumps(value), 0)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)

    def _keep(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


def call_in_main_process(function: Callable[..., None], *arguments: Any) -> None:
    """From a worker: have the main process make this call when the next tensor reaches it.

    A DataLoader runs none of our code there, except to unpickle what a worker sends. A tensor is
    the one thing that it is sure to get, whatever a `collate_fn` makes of a batch.
    """
    reduction.ForkingPickler.register(torch.Tensor, _reduce_with_call)
    _outbox.append((function, arguments))


def _reduce_with_call(tensor: torch.Tensor) -> tuple[Any, ...]:
    rebuild = reduce_tensor(tensor)
    return (_rebuild_and_call, (rebuild, _outbox.popleft())) if _outbox else rebuild


def _rebuild_and_call(rebuild: tuple[Any, ...], call: Call) -> torch.Tensor:
    tensor = rebuild[0](*rebuild[1])
    function, arguments = call
    function(*arguments)
    return tensor
