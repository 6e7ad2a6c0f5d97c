"""Bytes → positions. A new input format is one file here, and one line in `FORMATS`."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loader.errors import DataError
from loader.readers import (
    chess_pgn,
    divided,
    ggf,
    katago,
    leela_zero,
    move_lines,
    pgn,
    playok,
    psq,
    sgf,
    tables,
    text,
    wthor,
)
from loader.readers.events import Count, Diagnostic, Event, Reject
from loader.readers.format import Format, Head, Portion
from loader.readers.records import ReadOptions, Record, play
from loader.readers.sections import cut
from loader.readers.tables.plan import has_a_fen

# Where a file's ending does not decide, the first format that recognises its content reads it.
FORMATS: tuple[Format, ...] = (
    wthor.FORMAT,
    katago.FORMAT,
    tables.PARQUET,
    tables.JSON_LINES,
    leela_zero.FORMAT,
    psq.FORMAT,
    ggf.FORMAT,
    sgf.FORMAT,
    tables.CSV,
    tables.EPD,
    tables.CHESS_LINES,
    playok.FORMAT,
    chess_pgn.FORMAT,
    pgn.BREAKTHROUGH,
    pgn.OTHELLO,
    tables.CSV_OF_CELLS,
    move_lines.GOMOKU,
    move_lines.OTHELLO,
    divided.FORMAT,
)
ENDINGS = tuple(sorted({end for each in FORMATS for end in each.endings + each.shared_endings}))
LOOKED_FOR = ", ".join(f"*{ending}" for ending in ENDINGS)
PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")  # of a single compressed file

_ARCHIVE = re.compile(  # zip, gzip, bzip2, xz, 7z, rar, zstd, pzstd, tar
    rb"PK\x03\x04|\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|P\*M\x18"
    rb"|.{257}ustar[ \0]",
    re.DOTALL,
)
_ZEROS_IN_TEXT = re.compile(rb"\0{0,3}(?:[\t\n\r -~]\0{1,3}){4}")
_HEAD_BYTES = 1 << 13


class File(NamedTuple):
    content: bytes | text.Stream  # bytes if it is small
    name: str
    named: bool  # by the user, rather than found in a folder or an archive
    format: Format | None = None  # of a section, whose own first bytes might not show it
    part: Portion | None = None  # a section of a table, which stands in for the content


def plain_name(name: str) -> str:
    """A file's name in lower case, and without the ending that compressing it added."""
    name = name.lower()
    return name.rpartition(".")[0] if name.endswith(PACKED_ENDINGS) else name


def read(files: Sequence[File], wanted: ReadOptions) -> Iterator[Event]:
    """The positions in these files. Small files are quicker when many are read in one call."""
    divided_files, others = [], []
    for file in files:
        if (
            isinstance(file.content, bytes)
            and plain_name(file.name).endswith(divided.ENDING)
            and wanted.admits(divided.GAME)
        ):
            divided_files.append((file.content, file.name))
        else:
            others.append(file)
    if divided_files:
        yield from divided.read_small(divided_files)
    yield from play(itertools.chain.from_iterable(parse(file, wanted) for file in others), wanted)


def parse(file: File, wanted: ReadOptions) -> Iterator[Record | Event]:
    """Recognise the file's format, and hand it to that reader."""
    if file.part is not None:
        return iter(file.part)
    stream = io.BytesIO(file.content) if isinstance(file.content, bytes) else file.content
    found: Format | Event | None = file.format
    if not found:
        data, stream = text.peek(stream, _HEAD_BYTES)
        head = Head(data, wanted, file.named, file.name)
        found = _recognise(file, head)
        if not isinstance(found, Format):
            return iter([found])
        if found.parts:
            return itertools.chain.from_iterable(found.parts(stream, file.name, head, 0))
    assert isinstance(found, Format) and found.read
    return _with_format(found.read(stream, file.name, wanted), found)


def format_of(file: File, wanted: ReadOptions) -> Format | None:
    """By the first bytes of its content. None if the file is passed over."""
    assert isinstance(file.content, bytes)
    found = _recognise(file, Head(file.content[:_HEAD_BYTES], wanted, file.named, file.name))
    return found if isinstance(found, Format) else None


def may_have_sections(name: str) -> bool:
    """False if a file's name shows that `split` would leave it whole."""
    found = _by_ending(plain_name(name))
    return not found or bool(found.boundary or found.parts)


def split(file: File, wanted: ReadOptions, size: int) -> Iterator[File]:
    """The file in sections of about `size` bytes, or whole if its format cannot be cut."""
    stream = io.BytesIO(file.content) if isinstance(file.content, bytes) else file.content
    data, whole = text.peek(stream, _HEAD_BYTES)
    head = Head(data, wanted, file.named, file.name)
    found = _recognise(file, head)
    if isinstance(found, Format) and found.parts:
        for part in found.parts(whole, file.name, head, size):
            yield file._replace(content=whole, part=part)
    elif isinstance(found, Format) and found.boundary:
        for section in cut(whole, found.boundary, size):
            yield file._replace(content=section, format=found)
    else:
        yield file._replace(content=whole)


def _by_ending(name: str) -> Format | None:
    return next((each for each in FORMATS if name.endswith(each.endings)), None)


def _recognise(file: File, head: Head) -> Format | Event:
    """The file's format, or else why the file is passed over."""
    name = plain_name(file.name)
    found = _by_ending(name)
    if found is katago.FORMAT and not file.named and (count := katago.not_wanted(head.wanted)):
        return count
    if fault := _not_data(file, head.data, found):
        return fault

    found = found or next((each for each in FORMATS if each.recognise(head)), None)
    if found:
        return found
    hint = _hint(head)
    if file.named:
        raise DataError(
            f"{file.name} is in a format that is not read{hint}. These are: "
            f"{'; '.join(each.name for each in FORMATS)}."
        )
    return passed_over(name, hint)


def _hint(head: Head) -> str:
    """What may make a file readable that is in no format."""
    if re.match(r'\W*?\[\s*+\{\s*+"', head.text):
        return " (if it is an array in JSON, make JSON lines of it with jq -c '.[]')"
    if head.wanted.columns and head.lines:
        return f" (--columns names no column of its first line, {head.lines[0][:200]!r})"
    if has_a_fen(head):
        return " (if it is a table, it needs a header, and perhaps --columns fen=NAME,move=NAME)"
    return " (if it is Gomoku, give --read-as gomoku)" if move_lines.may_be_gomoku(head) else ""


def _with_format(items: Iterator[Record | Event], found: Format) -> Iterator[Record | Event]:
    for item in items:
        if isinstance(item, Record):
            item.format = found.name
        yield item


def _not_data(file: File, head: bytes, by_ending: Format | None) -> Event | None:
    """Report a misnamed archive, unreadable text or a failed download.

    It is an error if data was expected.
    """
    if not by_ending and _ARCHIVE.match(head):
        what = "an archive, but not named .zip, .tar, .gz, .bz2, .xz or .zst; unpack or rename it"
    elif _ZEROS_IN_TEXT.match(head):
        what = "not UTF-8, and may be UTF-16 with no byte-order mark; save it as UTF-8"
    else:
        what = text.failed_download(head) or ""
    if not what:
        return None
    if by_ending and by_ending.file_per_game:
        return Reject(file.name, 1, head.decode(errors="replace"), f"the file is {what}")
    if by_ending or file.named:
        raise DataError(f"{file.name} is {what}.")
    return Diagnostic(file.name, 1, f"the file is {what}")


def passed_over(name: str, hint: str = "") -> Count:
    """The summary's count for a file that is in no format that is read."""
    stem, _, ending = name.rpartition("/")[2].rpartition(".")
    if ending.isdecimal():
        kind = "ending in a number"
    elif stem and re.fullmatch(r"\w{1,12}", ending):
        kind = f"ending in .{ending}"
    else:
        kind = "with no ending"
    return Count(f"files {kind} passed over, being in no format that is read{hint}")
