"""Reading .gz, .zip and .tar.gz in place. No member is ever written anywhere."""

import contextlib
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

from loader.conversion.selection import ARCHIVE_ENDINGS, select
from loader.errors import DataError, StorageError
from loader.readers.text import Stream, refuse_failed_download
from loader.storage import WritablePath

# Real rows shrink some 40 times, and one row repeated 300 times; a bomb shrinks 1,000 times.
MAX_EXPANSION = 500
FREE_EXPANSION = 16 << 20  # bytes that any file may unpack to

_TAR_ENDINGS = (".tar.gz", ".tgz")
_ZIP_HEADER = struct.Struct("<4s22xHH")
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
    return name.lower().endswith((".zip", ".gz", ".tgz"))


@contextlib.contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Turn the many errors of unpacking and reading into ours, naming the file."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise StorageError(f"{name}: cannot read it ({error.strerror}).") from error
        raise DataError(f"{name} is damaged or cut short ({error}). Fetch it again.") from error


def zip_members(file: WritablePath, size: int, passed_over: Counter[str]) -> list[zipfile.ZipInfo]:
    with file.open_source(size) as stream, translate_errors(file):
        refuse_failed_download(stream.read(256), str(file))
        members = zipfile.ZipFile(stream).infolist()
    files = [(_zip_path(member), member) for member in members if not member.is_dir()]
    members = list(select(lambda: files, passed_over, in_archive=True))
    if any(member.flag_bits & 1 for member in members):
        raise DataError(f"{file} is encrypted. Unpack it, and convert the folder.")
    # A member never yields more than it declares, so the limit can be checked before reading.
    _check_expansion(sum(member.file_size for member in members), size, file)
    return sorted(members, key=_zip_path)


def zip_member(stream: BinaryIO, member: zipfile.ZipInfo, name: str) -> tuple[Stream, str]:
    """Open a member without `ZipFile`, which would read the whole directory again in each task."""
    name = f"{name}/{_zip_path(member)}"
    if not 0 <= member.header_offset < 2**62:
        raise zipfile.BadZipFile("bytes are missing before the directory")
    stream.seek(member.header_offset)
    signature, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
    if signature != b"PK\3\4":
        raise zipfile.BadZipFile("a member is not where the directory says")
    stream.read(sum(lengths))
    return _gunzipped(zipfile.ZipExtFile(stream, "r", member), name, member.compress_size), name


def texts(stream: BinaryIO, name: str, passed_over: Counter[str]) -> Iterator[tuple[Stream, str]]:
    """The data files in a file that is not a zip, with their names: itself, or a tar's members."""
    if not name.lower().endswith(_TAR_ENDINGS):
        yield _gunzipped(stream, name), name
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
        if member.name.lower().endswith(".gz"):
            return _Gunzip(archive.extractfile(member), path, within=unpacked), path
        return archive.extractfile(member), path

    stream.seek(0)
    unpacked = _Gunzip(stream, name)
    with tarfile.open(fileobj=unpacked, mode="r|") as archive:  # type: ignore[call-overload]
        while member := archive.next():
            archive.members.clear()  # Or it would remember every member.
            if member.isfile():
                yield member.name, functools.partial(open_member, member)
    # Reading on reaches gzip's checksum. It also shows whether `tarfile` stopped at a bad header.
    while rest := unpacked.read(1 << 20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("there is data after the last readable member")


def _zip_path(member: zipfile.ZipInfo) -> str:
    return member.filename.replace("\\", "/")


def _gunzipped(stream: Any, name: str, packed_size: int | None = None) -> Stream:
    return _Gunzip(stream, name, packed_size) if name.lower().endswith(".gz") else stream


def _check_expansion(unpacked: int, packed: int, name: object) -> None:
    if unpacked > FREE_EXPANSION + MAX_EXPANSION * packed:
        raise DataError(
            f"{name} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If you trust it, unpack it yourself and convert the result."
        )


class _Gunzip:
    """A gzip stream that stops as soon as it outgrows the stored bytes that it came from."""

    def __init__(
        self, packed: Any, name: str, size: int | None = None, within: "_Gunzip | None" = None
    ) -> None:
        refuse_failed_download(packed.peek(256) if hasattr(packed, "peek") else b"", name)
        self._name, self._size, self._unpacked = name, size, 0
        self._stored: Any = within._stored if within else packed
        self._gzip = gzip.GzipFile(fileobj=packed, mode="rb")

    def read(self, size: int) -> bytes:
        data = self._gzip.read(size)
        self._unpacked += len(data)
        _check_expansion(self._unpacked, self._size or self._stored.tell(), self._name)
        return data
