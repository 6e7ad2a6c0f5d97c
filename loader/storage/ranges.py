"""Reading many ranges of files on a disk in one compiled call.

From Python, each system call would give up Python's lock, and the trainer's thread and this one
would then have to take turns to get it back.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from loader.compiled import kernel
from loader.storage.disk import DiskPath

# The C library's functions. Pointers are passed as integers.
_INT, _LONG = types.int32, types.int64
_open: Any = types.ExternalFunction("open", _INT(_LONG, _INT))
_lseek: Any = types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
_pread: Any = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_close: Any = types.ExternalFunction("close", _INT(_INT))
_FOR_READING, _FROM_THE_END = os.O_RDONLY | os.O_CLOEXEC, os.SEEK_END


def read_ranges(
    files: Sequence[DiskPath], offsets: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Read a range of each of n files, which may repeat.

    Args:
        offsets: int64 (n,): where each range starts in its file.
        bounds: int64 (n + 1,): range i becomes `data[bounds[i]:bounds[i + 1]]`.

    Returns:
        The uint8 `data`, and each file's size as int64 (n,). The size is −1 where the range could
        not be read whole. To learn why, read it again with `DiskPath.read_range`.
    """
    data = np.empty(bounds[-1], np.uint8)
    paths = np.array([os.fsencode(file.path) + b"\0" for file in files])
    return data, _read(paths.view(np.uint8).reshape(len(files), -1), offsets, bounds, data)


@kernel
def _read(
    paths: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, data: np.ndarray
) -> np.ndarray:
    sizes = np.full(len(paths), -1, np.int64)
    for i in range(len(paths)):
        descriptor = _open(paths[i].ctypes.data, _FOR_READING)
        if descriptor < 0:
            continue
        length = bounds[i + 1] - bounds[i]
        if _pread(descriptor, data[bounds[i] :].ctypes.data, length, offsets[i]) == length:
            sizes[i] = _lseek(descriptor, 0, _FROM_THE_END)
        _close(descriptor)
    return sizes
