"""Reading a source in one version, however many reads that takes."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from loader.errors import StorageError

# Given an offset and a length: those bytes, the file's size, and a value that changes with the file
ReadPart = Callable[[int, int], tuple[bytes, int, object]]


def changed(file: object) -> StorageError:
    return StorageError(
        f"{file} changed while it was being converted, so nothing was published. "
        "Run the same command again when nothing is writing to the source."
    )


def open_version(
    file: object, size: int, read: ReadPart, close: Callable[[], None] = lambda: None
) -> BinaryIO:
    """A stream that raises rather than give bytes of a second version, or of another size."""
    return io.BufferedReader(_OneVersion(file, size, read, close), buffer_size=1 << 20)


class _OneVersion(io.RawIOBase):
    def __init__(self, file: object, size: int, read: ReadPart, close: Callable[[], None]) -> None:
        self._file, self._size, self._read, self._close = file, size, read, close
        self._offset = 0
        self._version: object = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        if offset < 0:
            raise OSError("cannot seek before the start of the file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._offset)
        if length <= 0:
            return 0
        data, size, version = self._read(self._offset, length)
        self._version = self._version or version
        if (len(data), size, version) != (length, self._size, self._version):
            raise changed(self._file)
        buffer[:length] = data
        self._offset += length
        return length
