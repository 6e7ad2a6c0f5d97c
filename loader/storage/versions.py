"""A stream over a source file, which raises an error if the file changes between two reads."""

import io
import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, BinaryIO

from loader.errors import StorageError

# Takes an offset and a length. Returns those bytes, the file's size, and the file's version, which
# is any value that changes whenever the file does.
ReadPart = Callable[[int, int], tuple[bytes, int, object]]

_latest = ContextVar[weakref.ref["_OneVersion"] | None]("latest", default=None)


def changed(file: object) -> StorageError:
    """Return the error for a source file that changed during a conversion."""
    return StorageError(
        f"{file} changed while it was being converted, so nothing was published. "
        "Run the same command again when nothing is writing to the source."
    )


def open_version(
    file: object, size: int, read: ReadPart, close: Callable[[], None] = lambda: None
) -> BinaryIO:
    """Return a stream over `read`. It raises if the version changes, or the size is not `size`."""
    stream = _OneVersion(file, size, read, close)
    _latest.set(weakref.ref(stream))
    return io.BufferedReader(stream, buffer_size=1 << 20)


def share_read() -> float:
    """How far this thread has got in the source that it opened last, from 0 to 1."""
    latest = _latest.get()
    stream = latest() if latest else None
    return stream.share_read if stream and not stream.closed else 1


def version_of(stream: Any) -> object:
    """Return the version of the file that a stream from `open_version` has read."""
    return stream.raw.version


class _OneVersion(io.RawIOBase):
    def __init__(self, file: object, size: int, read: ReadPart, close: Callable[[], None]) -> None:
        self._file = file
        self._size = size
        self._read = read
        self._close = close
        self._offset = 0
        self.version: object = None

    @property
    def share_read(self) -> float:
        return self._offset / max(self._size, 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}
        offset += origins[whence]
        if offset < 0:
            raise OSError("cannot seek before the start of the file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._offset)
        if length <= 0:
            return 0
        data, size, version = self._read(self._offset, length)
        if not self.version:  # The first read decides which version all others must have.
            self.version = version
        if len(data) != length or size != self._size or version != self.version:
            raise changed(self._file)
        buffer[:length] = data
        self._offset += length
        return length
