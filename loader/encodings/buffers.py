"""Recycled memory for large inputs, since fresh pages cost up to ten times more than filling."""

import math
import weakref
from collections import deque

import numpy as np

_SPARES = 4


class Buffers:
    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_SPARES)

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array whose memory returns here once the array itself is gone.

        Pass this very object to `torch.from_numpy`. The tensor's storage then keeps it alive for
        as long as any tensor, view or autograd graph can see the memory.
        """
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._free.pop()  # The latest is the likeliest to be still in the cache.
        except IndexError:
            memory = None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array
