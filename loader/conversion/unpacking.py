"""Compressed files as streams, which give every good byte before they report a cut."""

import bz2
import contextlib
import errno
import gzip
import lzma
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from loader.errors import DataError, StorageError
from loader.readers.text import PIECE, check_expansion, refuse_failed_download

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), lambda packed: gzip.GzipFile(fileobj=packed, mode="rb")),
    **dict.fromkeys((".bz2", ".tbz2"), bz2.BZ2File),
    **dict.fromkeys((".xz", ".txz"), lzma.LZMAFile),
    **dict.fromkeys((".zst", ".tzst"), zstd.ZstdFile),
}
COMPRESSED_ENDINGS = tuple(_UNPACKERS)
_DAMAGE = (
    EOFError,
    lzma.LZMAError,
    NotImplementedError,
    OSError,
    struct.error,
    tarfile.TarError,
    UnicodeDecodeError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)
_WINDOW_TOO_LARGE = "requires too much memory"  # in zstd's message
# pzstd puts 12 bytes before each frame: these, and then the frame's size.
_PZSTD_HEADER, _PZSTD_HEADER_BYTES = b"P*M\x18\4\0\0\0", 12


class CutShortError(Exception):
    """A stream ends too early. `data` is what the read that met the cut had got until then."""

    def __init__(self, how: str, data: bytes = b"") -> None:
        super().__init__(how)
        self.data = data


@contextlib.contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Turn the many errors of unpacking and reading into ours, naming the file."""
    try:
        yield
    except CutShortError as error:
        raise DataError(
            f"{name} is cut short ({error}). Give --partial to read every whole game or row before "
            "the cut, or fetch it again."
        ) from error
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise StorageError(f"{name}: cannot read it ({error.strerror}).") from error
        if _WINDOW_TOO_LARGE in str(error):
            raise DataError(
                f"{name} was compressed with a window larger than the limit of 128 MiB. Compress "
                "it again: zstd -dc --long=31 OLD.zst | zstd -o NEW.zst"
            ) from error
        raise DataError(f"{name} is damaged or cut short ({error}). Fetch it again.") from error


class UpToTheCut:
    """A stream that simply ends at a cut, for a library that would lose the bytes before it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.is_cut, self.size, self.last_bytes = False, 0, b""

    def read(self, size: int) -> bytes:
        try:
            data: bytes = b"" if self.is_cut else self._stream.read(size)
        except CutShortError as cut:
            self.is_cut, data = True, cut.data
        self.size += len(data)
        self.last_bytes = (self.last_bytes + data[-_PZSTD_HEADER_BYTES:])[-_PZSTD_HEADER_BYTES:]
        return data


class Unpacked:
    """A stream, decompressed as its name says. It raises if it expands beyond the limit.

    Args:
        stored_bytes: Says how many bytes of the disk have gone into it so far, if `packed` is
            itself unpacked from something.
    """

    def __init__(
        self, packed: Any, name: str, stored_bytes: Callable[[], int] | None = None
    ) -> None:
        refuse_failed_download(packed.peek(256) if hasattr(packed, "peek") else b"", name)
        self._name, self._packed, self._size = name, UpToTheCut(packed), 0
        self._stored_bytes = stored_bytes or (lambda: self._packed.size)
        unpacker = _UNPACKERS.get("." + name.lower().rpartition(".")[2])
        # Unlike `read`, `read1` never drops what it has unpacked when it meets a cut.
        self._read = unpacker(self._packed).read1 if unpacker else self._packed.read

    def read(self, size: int) -> bytes:
        parts = []  # In pieces, so that one large read cannot run far past the limit.
        try:
            while size > 0 and (data := self._read(min(size, PIECE))):
                parts.append(data)
                self._size += len(data)
                size -= len(data)
                check_expansion(self._size, self._stored_bytes(), self._name)
            if size > 0:
                self._check_end()
        except EOFError as error:
            raise CutShortError("its compressed data has no end", b"".join(parts)) from error
        return b"".join(parts)

    def _check_end(self) -> None:
        """Notice what the libraries take for a good end."""
        if self._packed.is_cut or self._packed.last_bytes.startswith(_PZSTD_HEADER):
            raise EOFError
        # bz2 and lzma stop in silence at a later stream whose beginning is damaged.
        while rest := self._packed.read(PIECE):
            if rest.strip(b"\0"):
                raise OSError("there is data after the last readable part")
