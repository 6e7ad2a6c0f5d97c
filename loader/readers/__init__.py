"""Bytes → positions. A new input format is one file here, and one line in `FORMATS`."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loader.errors import DataError
from loader.readers import divided, move_lines, pgn, psq, sgf, text, wthor
from loader.readers.events import Count, Diagnostic, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import GameFilter, Record, play

# Where a file's ending does not decide, the first format that recognises its content reads it.
FORMATS: tuple[Format, ...] = (
    wthor.FORMAT,
    psq.FORMAT,
    sgf.FORMAT,
    pgn.BREAKTHROUGH,
    pgn.OTHELLO,
    move_lines.GOMOKU,
    move_lines.OTHELLO,
    divided.FORMAT,
)
ENDINGS = tuple(sorted({end for each in FORMATS for end in each.endings + each.shared_endings}))
LOOKED_FOR = ", ".join(f"*{ending}" for ending in ENDINGS)

_ARCHIVE = re.compile(  # zip, gzip, bzip2, xz, 7z, rar, zstd, tar
    rb"PK\x03\x04|\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|.{257}ustar[ \0]",
    re.DOTALL,
)
_HEAD_BYTES = 1 << 13


class File(NamedTuple):
    content: bytes | text.Stream  # bytes if it is small
    name: str
    named: bool  # by the user, rather than found in a folder or an archive


def plain_name(name: str) -> str:
    """In lower case, and without the ending that compressing it added."""
    return name.lower().removesuffix(".gz")


def read(files: Sequence[File], wanted: GameFilter) -> Iterator[Event]:
    """The positions in these files. Small files are quicker when many are read in one call."""
    rows, others = [], []
    for file in files:
        if (
            isinstance(file.content, bytes)
            and plain_name(file.name).endswith(divided.ENDING)
            and wanted.admits(divided.GAME)
        ):
            rows.append((file.content, file.name))
        else:
            others.append(file)
    if rows:
        yield from divided.read_small(rows)
    yield from play(itertools.chain.from_iterable(parse(file, wanted) for file in others), wanted)


def parse(file: File, wanted: GameFilter) -> Iterator[Record | Event]:
    """Recognise the file's format, and hand it to that reader."""
    stream = io.BytesIO(file.content) if isinstance(file.content, bytes) else file.content
    data, name = stream.read(_HEAD_BYTES), plain_name(file.name)
    found = next((each for each in FORMATS if name.endswith(each.endings)), None)
    if not found and _ARCHIVE.match(data):
        fault = "is an archive, but not named .zip, .gz or .tar.gz; unpack or rename it"
        if file.named:
            raise DataError(f"{file.name} {fault}.")
        return iter([Diagnostic(file.name, 1, f"the file {fault}")])
    if what := text.failed_download(data):
        if found and found.file_per_game:
            return iter(
                [Reject(file.name, 1, data.decode(errors="replace"), f"the file is {what}")]
            )
        if found or file.named:
            raise DataError(f"{file.name} is {what}.")
        return iter([Diagnostic(file.name, 1, f"the file is {what}")])

    head = Head(data, wanted.game if file.named else None)
    found = found or next((each for each in FORMATS if each.recognise(head)), None)
    if found or file.named:
        return (found or divided.FORMAT).read(text.Rewound(data, stream), file.name, wanted)
    return iter([Count("files passed over, being in no format that is read")])
