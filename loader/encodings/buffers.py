"""Recycled memory for large inputs, since fresh pages cost up to ten times more than filling."""

import math
import weakref
from collections import deque

import numpy as np

from loader.compiled import CACHE_LINE

_HUGE_PAGE = 2 << 20
_SPARES, _SPARE_BYTES = 4, 64 << 20  # how many unused buffers are kept: whichever is more


class Buffers:
    """All are as large as the largest yet asked for, so that varying sizes cannot pile up."""

    def __init__(self) -> None:
        self._pool: tuple[int, deque[np.ndarray]] = (0, deque())  # their size, and those unused

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array that starts on a cache line, whose memory returns here once it is gone.

        Pass this very object to `torch.from_numpy`. The tensor's storage then keeps it alive for
        as long as any tensor, view or autograd graph can see the memory.
        """
        wanted, (size, unused) = math.prod(shape) * dtype.itemsize, self._pool
        if 2 * wanted < size:  # Whoever holds a small batch should not hold a large buffer.
            return np.ndarray(shape, dtype, _allocate(wanted))
        if wanted > size:
            size, unused = self._pool = wanted, deque(maxlen=max(_SPARES, _SPARE_BYTES // wanted))
        try:
            memory = unused.pop()
        except IndexError:
            memory = _allocate(size)
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, unused.append, memory).atexit = False
        return array


def _allocate(size: int) -> np.ndarray:
    # NumPy asks for huge pages from 4 MB on, and only aligned ones can be had.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else CACHE_LINE
    memory = np.empty(size + 2 * alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]
