"""Text as people have it → UTF-8 with plain newlines, in pieces of whole lines."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import Protocol

from loader.errors import DataError
from loader.games.rules import MAX_MOVES

MAX_LINE = 1 << 16  # bytes; a row has under 200
BLANK = ' \t,;"\u00a0\ufeff\x1a'  # all that a spreadsheet's empty row may hold
PIECE = 1 << 20
# Real rows shrink some 40 times, and one row repeated 300 times; a bomb shrinks 1,000 times.
MAX_EXPANSION = 500
FREE_EXPANSION = 16 << 20  # bytes that any file may unpack to

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LFS_POINTER = b"version https://git-lfs"
_HTML = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|html|head|body)", re.IGNORECASE)


class Stream(Protocol):
    """Bytes, of which `read` returns fewer than asked only at the end."""

    def read(self, size: int, /) -> bytes: ...


class Rewound:
    """A stream whose first bytes were read, and are put back."""

    def __init__(self, head: bytes, rest: Stream) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int, /) -> bytes:
        data = self._head[:size]
        self._head = self._head[size:]
        if len(data) < size:
            data += self._rest.read(size - len(data))
        return data


class Section:
    """A part of a file, as a stream of UTF-8 that starts at the line `first_line`."""

    def __init__(self, chunks: Iterator[bytes], first_line: int) -> None:
        self.first_line = first_line
        self._chunks, self._rest = chunks, b""

    def read(self, size: int, /) -> bytes:
        while len(self._rest) < size and (chunk := next(self._chunks, None)) is not None:
            self._rest += chunk
        data, self._rest = self._rest[:size], self._rest[size:]
        return data


def can_seek(stream: Stream) -> bool:
    """Whether it is a whole file as it is stored, and not one that is being unpacked or cut."""
    return isinstance(stream, io.IOBase) and stream.seekable()


def peek(stream: Stream, size: int) -> tuple[bytes, Stream]:
    """The first bytes of a stream, and a stream that has them still."""
    head = stream.read(size)
    if isinstance(stream, io.IOBase) and stream.seekable():
        stream.seek(-len(head), io.SEEK_CUR)
        return head, stream
    return head, Rewound(head, stream)


def first_line(stream: Stream) -> int:
    """The number that the stream's first line has in its file."""
    return stream.first_line if isinstance(stream, Section) else 1


class LongLineError(Exception):
    """A line is too long. The caller, who knows the line's number, raises `long_line`."""


def long_line(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: the line is longer than the limit of {MAX_LINE:,} bytes. "
        "Check that this is a text file with one row a line."
    )


def long_game(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: the game has more than the limit of {MAX_MOVES:,} moves and set-up "
        "stones. Remove it from the source."
    )


def check_expansion(unpacked: int, packed: int, name: object) -> None:
    if unpacked > FREE_EXPANSION + MAX_EXPANSION * packed:
        raise DataError(
            f"{name} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If you trust it, unpack it yourself and convert the result."
        )


def failed_download(head: bytes) -> str | None:
    """What these first bytes are, if they are what a failed download leaves in place of data."""
    if head.startswith(_LFS_POINTER):
        return "a Git LFS pointer, not the data; run `git lfs pull`"
    if _HTML.match(head):
        return "an HTML page, not the data; download the raw file"
    return None


def refuse_failed_download(head: bytes, name: str) -> None:
    if what := failed_download(head):
        raise DataError(f"{name} is {what}.")


def pieces(stream: Stream, name: str, longest_line: int = MAX_LINE) -> Iterator[bytes]:
    """Yield whole lines. Only the file's last line can lack its newline, and comes alone."""
    rest = b""
    for number, data in enumerate(utf8(stream)):
        if number == 0 and first_line(stream) == 1:
            data = data.removeprefix(codecs.BOM_UTF8)
            refuse_failed_download(data, name)
        data = rest + data
        if b"\r" in data:
            # A final CR is held back, since its LF may open the next read.
            held = b"\r" if data.endswith(b"\r") else b""
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
        end = data.rfind(b"\n") + 1
        if end:
            yield data[:end]
        rest = data[end:]
        if len(rest) > longest_line:
            raise LongLineError
    if rest:
        yield rest.replace(b"\r", b"\n")


def lines(stream: Stream, name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, and without a spreadsheet's padding."""
    return ((number, line) for number, line, _ in lines_with_ends(stream, name))


def lines_with_ends(stream: Stream, name: str) -> Iterator[tuple[int, str, bool]]:
    """As `lines`, and whether each is *open*: it alone has no newline, and no padding either."""
    number = first_line(stream) - 1
    try:
        for piece in pieces(stream, name):
            is_open = number > 0 and piece[-1:].isalnum()
            for line in piece.removesuffix(b"\n").decode(errors="replace").split("\n"):
                number += 1
                if len(line) > MAX_LINE:
                    raise long_line(name, number)
                if bare := line.strip(BLANK):
                    yield number, bare, is_open
    except LongLineError:
        raise long_line(name, number + 1) from None


def utf8(stream: Stream) -> Iterator[bytes]:
    """The stream in chunks. It is taken as UTF-8, unless a byte-order mark names another form."""
    data = stream.read(PIECE)
    decoder = None
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark) and first_line(stream) == 1:
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            break
    while True:
        last = len(data) < PIECE
        yield decoder.decode(data, last).encode() if decoder else data
        if last:
            return
        data = stream.read(PIECE)
