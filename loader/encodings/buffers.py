"""Reused memory for large inputs. Getting fresh pages costs up to ten times more than filling."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np

from loader.compiled import CACHE_LINE

_HUGE_PAGE = 2 << 20
# A pool keeps this many unused buffers, or as many as fit in this many bytes if that is more.
_SPARES, _SPARE_BYTES = 4, 256 << 20


class Buffers:
    """A pool of buffers, which several threads may use at once.

    All of its buffers have the largest size that has been asked for, so that batches of varying
    sizes do not leave it holding buffers of every size.
    """

    def __init__(self) -> None:
        # The buffers' size and the unused ones, in one tuple so that both change at once.
        self._pool: tuple[int, deque[np.ndarray]] = (0, deque())

    def take(
        self, shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None
    ) -> np.ndarray:
        """Return an array aligned to a cache line. The pool reuses its memory once it is freed.

        `order` lists the axes as they lie in memory, from the outermost to the innermost.

        Pass this very object to `torch.from_numpy`, and not a view of it. The tensor's storage
        then keeps it alive for as long as any tensor, view or autograd graph can see the memory.
        """
        wanted = math.prod(shape) * dtype.itemsize
        strides = _strides(shape, dtype, order) if order else None
        size, unused = self._pool
        if 2 * wanted < size:  # Whoever holds a small batch should not hold a large buffer.
            return np.ndarray(shape, dtype, _allocate(wanted), strides=strides)
        if wanted > size:
            size = wanted
            unused = deque(maxlen=max(_SPARES, _SPARE_BYTES // size))
            self._pool = (size, unused)
        try:
            memory = unused.pop()
        except IndexError:
            memory = _map(size) if size >= _HUGE_PAGE // 2 else _allocate(size)
        array = np.ndarray(shape, dtype, memory, strides=strides)
        finalizer = weakref.finalize(array, _give_back, weakref.ref(unused), memory)
        finalizer.atexit = False
        return array


def _give_back(pool: weakref.ref[deque[np.ndarray]], memory: np.ndarray) -> None:
    """The reference is weak, or a feed's last batch would keep all of its spare buffers."""
    if (unused := pool()) is not None:
        unused.append(memory)


def _strides(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return strides


def _allocate(size: int) -> np.ndarray:
    """Return uint8 (size,), aligned to a cache line."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def _map(size: int) -> np.ndarray:
    """Return uint8 (size,) in huge pages, which go back to the system once it is freed.

    `malloc` would keep them for the thread that asked, and each loop has new threads.
    """
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Unable to allocate {size:,} bytes for a batch") from error
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)  # The rest stays small.
    return whole[start : start + size]
