"""Reading zips and tars in place. No member is ever written anywhere."""

import struct
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from loader.conversion.selection import ARCHIVE_ENDINGS, TAR_ENDINGS, select
from loader.conversion.unpacking import (
    COMPRESSED_ENDINGS,
    CutShortError,
    Unpacked,
    UpToTheCut,
    translate_errors,
)
from loader.errors import DataError
from loader.readers.text import Stream, check_expansion, refuse_failed_download
from loader.storage import WritablePath

_ZIP_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1  # among a zip member's flags
_NO_END = "the tar has no end marker"
_ENDS_EARLY = ("unexpected end of data", "truncated header")  # as `tarfile` says it


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_ENDINGS)


def is_packed(name: str) -> bool:
    return name.lower().endswith((*ARCHIVE_ENDINGS, *COMPRESSED_ENDINGS))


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
    opened = zipfile.ZipExtFile(packed, "r", member)
    return _decompressed(opened, name, lambda: member.compress_size), name


def texts(
    stream: BinaryIO,
    name: str,
    passed_over: Counter[str],
    at_a_cut: Callable[[], None] | None = None,
) -> Iterator[tuple[Stream, str]]:
    """The data files in a file that is not a zip, with their names: itself, or a tar's members.

    A tar may be cut short only if `at_a_cut` is given, which is then called.
    """
    if not name.lower().endswith(TAR_ENDINGS):
        yield _decompressed(stream, name), name
        return

    def listing() -> Iterator[tuple[str, tuple[tarfile.TarInfo, Stream]]]:
        try:
            yield from _tar_members(stream, name)
        except CutShortError:
            if not at_a_cut:
                raise
            at_a_cut()

    for member, content in select(listing, passed_over, in_archive=True):
        path = f"{name}/{member.name}"
        if member.issparse():
            raise DataError(f"{path} is a sparse file, which no text is. Remove it.")
        yield _decompressed(content, path, stream.tell), path


def _tar_members(
    stream: BinaryIO, name: str
) -> Iterator[tuple[str, tuple[tarfile.TarInfo, Stream]]]:
    """Each file's path, its header, and its content, which lasts until the next is asked for."""
    stream.seek(0)
    unpacked = UpToTheCut(Unpacked(stream, name))
    try:
        with tarfile.open(fileobj=unpacked, mode="r|") as archive:  # type: ignore[call-overload]
            while member := archive.next():
                archive.members.clear()  # Or it would remember every member.
                if member.isfile():
                    yield member.name, (member, _TarMember(archive.fileobj, member.size))
    except tarfile.ReadError as error:
        if unpacked.is_cut or str(error) in _ENDS_EARLY:
            raise CutShortError(_NO_END) from error
        raise
    # Reading on reaches the checksum. It also shows whether `tarfile` stopped at a bad header.
    while rest := unpacked.read(1 << 20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("there is data after the last readable member")
    if unpacked.is_cut or unpacked.size < archive.offset + tarfile.BLOCKSIZE:  # its end marker
        raise CutShortError(_NO_END)


class _TarMember:
    """The next `size` bytes of a tar. Its own `extractfile` would drop the last before a cut."""

    def __init__(self, tar: Stream, size: int) -> None:
        self._tar, self._left = tar, size

    def read(self, size: int) -> bytes:
        size = min(size, self._left)
        data = self._tar.read(size)
        self._left -= len(data)
        if len(data) < size:
            raise CutShortError(_NO_END, data)
        return data


def _zip_path(member: zipfile.ZipInfo) -> str:
    return member.filename.replace("\\", "/")


def _decompressed(stream: Any, name: str, stored_bytes: Callable[[], int] | None = None) -> Stream:
    is_compressed = name.lower().endswith(COMPRESSED_ENDINGS)
    return Unpacked(stream, name, stored_bytes) if is_compressed else stream


class _FewBytesAtOnce:
    """A stream that hands `zipfile` only 64 bytes at a time, to bound the memory that it takes.

    `zipfile` unpacks all bzip2 or LZMA that it reads, whatever size the member declares, and forty
    bytes of bzip2 can hold 45 MB.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(min(size, 64))
