"""One reader an input format: bytes → positions. This file says which reads what."""

import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from loader.errors import DataError
from loader.games import Breakthrough, Othello
from loader.readers import divided, move_lines, pgn, psq, sgf, text, wthor
from loader.readers.events import Count, Diagnostic, Event, Reject
from loader.readers.records import GameFilter, Record, play

Reader = Callable[[text.Stream, str, GameFilter], Iterator[Record | Event]]

_BY_ENDING: dict[str, Reader] = {
    divided.ENDING: divided.read,
    ".psq": psq.read,
    ".sgf": sgf.read,
    ".wtb": wthor.read,
}
_SURE_ENDINGS = tuple(_BY_ENDING)
_LOOSE_ENDINGS = (".txt", ".pgn")  # Only their content tells whether these hold games.
_UNOPENED_ENDINGS = (".tar", ".bz2", ".xz", ".zst", ".7z", ".rar")  # Each gets a warning.
_PACKED = re.compile(  # zip, gzip, bzip2, xz, 7z, rar, zstd, tar
    rb"PK\x03\x04|\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|.{257}ustar[ \0]",
    re.DOTALL,
)
_SIBLING = re.compile(rf"{re.escape(divided.SIBLING_ENDING)}$|^[a-o]\d+(_[a-o]\d+)+\.txt$")
_HEAD = 1 << 13

LOOKED_FOR = f"rows in *{divided.ENDING}, and game records in *.psq, *.sgf, *.wtb, *.pgn and *.txt"


class File(NamedTuple):
    content: bytes | text.Stream  # bytes if it is small
    name: str
    named: bool  # by the user, rather than found in a folder or an archive


def may_be_data(name: str) -> bool:
    """Whether to look into a file that was found. `name` is in lower case, with no folder."""
    if name.endswith(_SURE_ENDINGS) or name.endswith(_UNOPENED_ENDINGS):
        return True
    if ".board2action." in name:  # Rows under another ending are not read, but they are counted.
        return not name.endswith(".tmp")
    return name.endswith(_LOOSE_ENDINGS) and not _SIBLING.search(name)


def is_sibling(path: str, size: int) -> bool:
    """Whether a file is one of the two that lie beside divided rows. One only lists an opening."""
    name = path.rpartition("/")[2].lower().removesuffix(".gz")
    return name.endswith(divided.SIBLING_ENDING) or (
        bool(_SIBLING.search(name)) and size <= 2 * len(name)
    )


def is_divided(name: str) -> bool:
    return name.lower().endswith((divided.ENDING, f"{divided.ENDING}.gz"))


def is_loose_text(name: str) -> bool:
    """Beside divided files, such a file may be a list of openings, and is not read."""
    return name.lower().endswith((".txt", ".txt.gz")) and not is_divided(name)


def read(files: Sequence[File], choice: GameFilter) -> Iterator[Event]:
    """Small files are quicker when many are read in one call."""
    rows, others = [], []
    for file in files:
        if (
            isinstance(file.content, bytes)
            and is_divided(file.name)
            and choice.admits(divided.GAME)
        ):
            rows.append((file.content, file.name))
        else:
            others.append(file)
    if rows:
        yield from divided.read_small(rows)
    yield from play(itertools.chain.from_iterable(parse(file, choice) for file in others), choice)


def parse(file: File, choice: GameFilter) -> Iterator[Record | Event]:
    """Recognise the file's format, and hand it to that reader."""
    stream = io.BytesIO(file.content) if isinstance(file.content, bytes) else file.content
    head, name = stream.read(_HEAD), file.name.lower().removesuffix(".gz")
    reader = next((r for ending, r in _BY_ENDING.items() if name.endswith(ending)), None)
    if not reader and _PACKED.match(head):
        fault = "is an archive, but not named .zip, .gz or .tar.gz; unpack or rename it"
        if file.named:
            raise DataError(f"{file.name} {fault}.")
        return iter([Diagnostic(file.name, 1, f"the file {fault}")])
    if reader in (psq.read, sgf.read) and (what := text.failed_download(head)):
        # Such a file is usually one game of thousands, so it is set aside like one bad row.
        return iter([Reject(file.name, 1, head.decode(errors="replace"), f"the file is {what}")])
    if reader or file.named:
        text.refuse_failed_download(head, file.name)
    reader = reader or _by_content(head, file.named, choice)
    if reader:
        return reader(text.Rewound(head, stream), file.name, choice)
    if what := text.failed_download(head):
        return iter([Diagnostic(file.name, 1, f"the file is {what}")])
    return iter([Count("files passed over, being in no format that is read")])


def _by_content(head: bytes, named: bool, choice: GameFilter) -> Reader | None:
    if wthor.has_header(head):
        return wthor.read
    start = b"".join(text.utf8(io.BytesIO(head))).decode(errors="replace")
    lines = [bare for line in start.splitlines() if (bare := line.strip(' \t,;"\ufeff'))][:8]
    forced = choice.game if named else None
    if any(psq.HEADER.match(line) for line in lines):
        return psq.read
    if re.match(r"\(\s*;", "".join(lines)):
        return sgf.read
    if any(pgn.TAG.match(line) or line.startswith("1. ") for line in lines):
        if pgn.BREAKTHROUGH_START.search(start) or forced == Breakthrough.name:
            return pgn.read_breakthrough
        if pgn.OTHELLO_START.search(start) or forced == Othello.name:
            return pgn.read_othello
    if not any(divided.LABELLED.search(line) for line in lines):
        if any(move_lines.GOMOKU_LINE.match(line) for line in lines):
            return move_lines.read_gomoku
        if any(move_lines.OTHELLO_LINE.match(line) for line in lines) or forced == Othello.name:
            return move_lines.read_othello
    return divided.read if named else None
