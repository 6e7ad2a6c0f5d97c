"""Reading zips, tars and compressed files in place. No member is ever written anywhere."""

import bz2
import contextlib
import errno
import functools
import gzip
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from loader.conversion import zstd
from loader.conversion.selection import ARCHIVE_ENDINGS, TAR_ENDINGS, select
from loader.errors import DataError, StorageError
from loader.readers.text import PIECE, Stream, check_expansion, refuse_failed_download
from loader.storage import WritablePath

_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), lambda packed: gzip.GzipFile(fileobj=packed, mode="rb")),
    **dict.fromkeys((".bz2", ".tbz2"), bz2.BZ2File),
    **dict.fromkeys((".xz", ".txz"), lzma.LZMAFile),
    **dict.fromkeys((".zst", ".tzst"), zstd.ZstdFile),
}
COMPRESSED_ENDINGS = tuple(_UNPACKERS)
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1  # among a zip member's flags
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    NotImplementedError,
    struct.error,
    tarfile.TarError,
    UnicodeDecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_ENDINGS)


def is_packed(name: str) -> bool:
    return name.lower().endswith((*ARCHIVE_ENDINGS, *COMPRESSED_ENDINGS))


@contextlib.contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Turn the many errors of unpacking and reading into ours, naming the file."""
    try:
        yield
    except zstd.LargeWindowError as error:
        raise DataError(
            f"{name} was compressed with a window larger than the limit of {zstd.MAX_WINDOW >> 20} "
            "MiB. Compress it again: zstd -dc --long=31 OLD.zst | zstd -o NEW.zst"
        ) from error
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise StorageError(f"{name}: cannot read it ({error.strerror}).") from error
        raise DataError(f"{name} is damaged or cut short ({error}). Fetch it again.") from error


def zip_members(file: WritablePath, size: int, passed_over: Counter[str]) -> list[zipfile.ZipInfo]:
    """The members that are to be read, in the order of their paths."""
    with file.open_source(size) as stream, translate_errors(file):
        refuse_failed_download(stream.read(256), str(file))
        members = zipfile.ZipFile(stream).infolist()
    files = [(_zip_path(member), member) for member in members if not member.is_dir()]
    members = list(select(lambda: files, passed_over, in_archive=True))
    if any(member.flag_bits & _ENCRYPTED for member in members):
        raise DataError(f"{file} is encrypted. Unpack it, and convert the folder.")
    # A member never yields more than it declares, so the limit can be checked before reading.
    check_expansion(sum(member.file_size for member in members), size, file)
    return sorted(members, key=_zip_path)


def zip_member(stream: BinaryIO, member: zipfile.ZipInfo, name: str) -> tuple[Stream, str]:
    """Open a member without `ZipFile`, which would read the whole directory again in each task."""
    name = f"{name}/{_zip_path(member)}"
    if not 0 <= member.header_offset < 2**62:
        raise zipfile.BadZipFile("bytes are missing before the directory")
    stream.seek(member.header_offset)
    signature, name_length, extra_length = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
    if signature != b"PK\3\4":
        raise zipfile.BadZipFile("a member is not where the directory says")
    stream.read(name_length + extra_length)
    is_usual = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    packed: Any = stream if is_usual else _FewBytesAtOnce(stream)
    return _decompressed(zipfile.ZipExtFile(packed, "r", member), name, member.compress_size), name


def texts(stream: BinaryIO, name: str, passed_over: Counter[str]) -> Iterator[tuple[Stream, str]]:
    """The data files in a file that is not a zip, with their names: itself, or a tar's members."""
    if not name.lower().endswith(TAR_ENDINGS):
        yield _decompressed(stream, name), name
        return
    members = select(lambda: _tar_members(stream, name), passed_over, in_archive=True)
    yield from (open_member() for open_member in members)


def _tar_members(
    stream: BinaryIO, name: str
) -> Iterator[tuple[str, Callable[[], tuple[Stream, str]]]]:
    """Each file's path, and a function that opens it, which works until the next is asked for."""

    def open_member(member: tarfile.TarInfo) -> tuple[Stream, str]:
        path = f"{name}/{member.name}"
        if member.issparse():
            raise DataError(f"{path} is a sparse file, which no text is. Remove it.")
        if member.name.lower().endswith(COMPRESSED_ENDINGS):
            return _Unpacked(archive.extractfile(member), path, within=unpacked), path
        return archive.extractfile(member), path

    stream.seek(0)
    unpacked = _Unpacked(stream, name)
    with tarfile.open(fileobj=unpacked, mode="r|") as archive:  # type: ignore[call-overload]
        while member := archive.next():
            archive.members.clear()  # Or it would remember every member.
            if member.isfile():
                yield member.name, functools.partial(open_member, member)
    # Reading on reaches the checksum. It also shows whether `tarfile` stopped at a bad header.
    while rest := unpacked.read(1 << 20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("there is data after the last readable member")
    if unpacked.size < archive.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("the tar has no end marker")


def _zip_path(member: zipfile.ZipInfo) -> str:
    return member.filename.replace("\\", "/")


def _decompressed(stream: Any, name: str, packed_size: int | None = None) -> Stream:
    is_compressed = name.lower().endswith(COMPRESSED_ENDINGS)
    return _Unpacked(stream, name, packed_size) if is_compressed else stream


class _Unpacked:
    """A stream, decompressed as its name says. It raises if it expands beyond the limit."""

    def __init__(
        self, packed: Any, name: str, size: int | None = None, within: "_Unpacked | None" = None
    ) -> None:
        refuse_failed_download(packed.peek(256) if hasattr(packed, "peek") else b"", name)
        self.size = 0  # unpacked so far
        self._name = name
        self._packed_size = size
        # The outermost stream, whose position says how many stored bytes have been used.
        self._stored: Any = within._stored if within else packed
        unpacker = _UNPACKERS.get("." + name.lower().rpartition(".")[2])
        self._stream = unpacker(packed) if unpacker else packed

    def read(self, size: int) -> bytes:
        parts = []  # In pieces, so that one large read cannot run far past the limit.
        while size > 0 and (data := self._stream.read(min(size, PIECE))):
            parts.append(data)
            self.size += len(data)
            size -= len(data)
            check_expansion(self.size, self._packed_size or self._stored.tell(), self._name)
        return b"".join(parts)


class _FewBytesAtOnce:
    """A stream that hands `zipfile` only 64 bytes at a time, to bound the memory that it takes.

    `zipfile` unpacks all bzip2 or LZMA that it reads, whatever size the member declares, and forty
    bytes of bzip2 can hold 45 MB.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(min(size, 64))
