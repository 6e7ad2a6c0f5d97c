"""Zstandard as a stream. pyarrow unpacks it, with any number of frames and skippable frames.

This adds what pyarrow lacks: it leaves the packed stream open, tells a window that is too large
from damage, and notices a file that is cut just after one of pzstd's headers.
"""

import io
from typing import Any

MAX_WINDOW = 128 << 20  # The library's default, which pyarrow cannot raise. `zstd --long` fits.
_WINDOW_TOO_LARGE = "requires too much memory"  # in the library's message
# pzstd puts 12 bytes before each frame: these, and then the frame's size.
_PZSTD_HEADER, _PZSTD_HEADER_BYTES = b"P*M\x18\4\0\0\0", 12


class LargeWindowError(Exception):
    """A frame needs more than `MAX_WINDOW` bytes of memory."""


class ZstdFile:
    """The content of `packed`. Damage raises OSError or EOFError, as with `gzip.GzipFile`."""

    def __init__(self, packed: Any) -> None:
        import pyarrow as pa  # It is slow to import.

        self._packed = _Borrowed(packed)
        self._stream = pa.CompressedInputStream(pa.PythonFile(self._packed, mode="r"), "zstd")

    def read(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except OSError as error:
            if _WINDOW_TOO_LARGE in str(error):
                raise LargeWindowError from error
            raise
        if not data and self._packed.last_bytes.startswith(_PZSTD_HEADER):
            raise EOFError("the last frame is missing")
        return data


class _Borrowed(io.RawIOBase):
    """A stream that stays open when pyarrow closes this one, since a tar may be read twice."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.last_bytes = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.last_bytes = (self.last_bytes + data[-_PZSTD_HEADER_BYTES:])[-_PZSTD_HEADER_BYTES:]
        return data
