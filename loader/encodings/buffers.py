"""Recycled memory for large inputs, since fresh pages cost up to ten times more than filling."""

import math
import weakref
from collections import deque

import numpy as np

from loader.encodings.streaming import LINE

_HUGE_PAGE = 2 << 20
_SPARES, _SPARE_BYTES = 4, 64 << 20  # how many unused buffers are kept: whichever is more


class Buffers:
    def __init__(self) -> None:
        self._free: dict[int, deque[np.ndarray]] = {}  # by size

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A line-aligned array, whose memory returns here once the array itself is gone.

        Pass this very object to `torch.from_numpy`. The tensor's storage then keeps it alive for
        as long as any tensor, view or autograd graph can see the memory.
        """
        size = math.prod(shape) * dtype.itemsize
        if size not in self._free:
            self._free[size] = deque(maxlen=max(_SPARES, _SPARE_BYTES // size))
        free = self._free[size]
        try:
            memory = free.pop()
        except IndexError:
            # NumPy asks for huge pages from 4 MB on, and only aligned ones can be had.
            alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else LINE
            memory = np.empty(size + 2 * alignment, np.uint8)
            memory = memory[-memory.ctypes.data % alignment :][:size]
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, free.append, memory).atexit = False
        return array
