"""A table's rows in *blocks*, whatever kind of file they came from.

A block ends where the number of rows so far is a multiple of `BLOCK_ROWS`. So every task finds the
same blocks, and nothing that is decided block by block depends on how the work is shared.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader.errors import DataError
from loader.readers.events import Reject

BLOCK_ROWS = 1 << 14
MAX_ROW = 1 << 20  # bytes
PADDING = ' \t\r\n"\u00a0\u200b\ufeff\x1a'  # around a cell's text
OTHER_NAMES_OF_FEN = ("initialfen", "startfen", "startingfen", "initialsetup")
NO_LIST = str.maketrans("[]'\",", "     ")  # makes words of a list, as any program writes one
NOTHING = ("na", "n/a", "#n/a", "nan", "null", "none", "(none)", "\\n", "-", "?")  # in lower case


@dataclass(frozen=True)
class Rows:
    """A block of n rows.

    Attributes:
        names: All the table's columns, as the file spells them.
        cells: Those that were asked for. A row that could not be read has only nulls.
        lines: int64 (n,): where each row begins. In Parquet, it is the row's number.
        first: How many rows come before these.
        before: The one row just before these, unless they are the first.
        unread: A `Reject` for each row that could not be read.
        open_ended: The column in which the file ends, if its last line alone lacks a newline.
        chosen: Their name for a column by our `plain` one, where that is another, or "" for none.
    """

    file: str
    names: Sequence[str]
    cells: pa.Table
    lines: np.ndarray
    first: int = 0
    before: pa.Table | None = None
    unread: Sequence[Reject] = ()
    open_ended: str | None = None
    chosen: Mapping[str, str] = field(default_factory=dict)
    _texts: dict[str, pa.Array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def is_read(self) -> np.ndarray:
        """bool (n,)."""
        return np.isin(self.lines, [reject.line for reject in self.unread], invert=True)

    def name_of(self, ours: str) -> str | None:
        return find_column(ours, self.names, self.chosen, self.file)

    def text(self, ours: str) -> pa.Array:
        """`as_text` of a column, by our name for it. All are null if there is no such column."""
        name = self.name_of(ours)
        if not name:
            return pa.nulls(len(self), pa.large_string())
        if name not in self._texts:
            self._texts[name] = as_text(self.cells[name])
        return self._texts[name]

    def reject(self, row: int, shown: str | None, reason: str) -> Reject:
        return Reject(self.file, int(self.lines[row]), shown or "", reason)

    def take(self, rows: np.ndarray) -> "Rows":
        """The int64 (m,) rows, in ascending order."""
        is_last_kept = len(rows) and rows[-1] == len(self) - 1
        open_ended = self.open_ended if is_last_kept else None
        cells, lines = self.cells.take(rows), self.lines[rows]
        return replace(self, cells=cells, lines=lines, open_ended=open_ended)


class Table(NamedTuple):
    """An open file, of which little has been read.

    Attributes:
        names: Its columns. In JSON lines and EPD, later rows may have more.
        sample: Gives the texts of a column's first few cells.
        sections: Takes the columns to read, and a size in bytes. Yields runs of blocks of about
            that size, at least one run. A run that is not iterated costs little.
        chosen: What the columns are, where the format or their content says so. See `Rows`.
        game: The name of its game, if finding those columns has shown that.
        headings: How many lines of title it has.
    """

    names: Sequence[str]
    sample: Callable[[str], list[str]]
    sections: Callable[[Callable[[str], bool], int], Iterator[Iterable[Rows]]]
    chosen: Mapping[str, str] = {}
    game: str | None = None
    headings: int = 0


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without what may vary: `WhiteElo` and `white_elo` are the same."""
    return re.sub(r"[\s_]", "", name).lower()


def find_column(
    ours: str, names: Collection[str], chosen: Mapping[str, str], file: str
) -> str | None:
    """The file's name for one of our columns, if it has it."""
    theirs = chosen.get(plain(ours), ours)
    found = [name for name in names if theirs and plain(name) == plain(theirs)]
    if not found and plain(theirs) == "fen":  # Without it, a game would begin on the wrong board.
        found = [name for name in names if plain(name) in OTHER_NAMES_OF_FEN]
    if plain(ours) in chosen and found.count(theirs) == 1:
        return theirs
    if len(found) > 1:
        raise DataError(
            f"{file} has {len(found)} columns named {theirs}. Rename all but the one to be read."
        )
    return found[0] if found else None


def as_text(column: pa.ChunkedArray) -> pa.Array:
    """Each cell as text without padding, or null if it is empty. Spaces join a list's items."""
    cells = column.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_floating(cells.type):  # pandas writes NaN for a missing value.
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        if pa.types.is_nested(cells.type):
            cells = pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
        texts = cells.cast(pa.large_string())
    except pa.ArrowException:  # It is a struct, or bytes that are not UTF-8.
        texts = pa.array(map(text_of, cells.to_pylist()), pa.large_string())
    texts = pc.utf8_trim(texts, PADDING)
    is_empty = pc.equal(pc.binary_length(texts), 0)
    return pc.if_else(is_empty, None, texts) if is_empty.true_count else texts


def text_of(value: object) -> str | None:
    """What `as_text` makes of one value, but for the padding."""
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, float):
        return None if value != value else str(value).removesuffix(".0")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value).encode(errors="replace").decode()


def as_bytes(texts: pa.Array) -> tuple[memoryview, np.ndarray]:
    """Large strings or binaries end to end, and the int64 (n + 1,) bounds between them."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    return memoryview(data or b"").toreadonly(), bounds.copy()


def as_bools(flags: pa.Array) -> np.ndarray:
    """bool (n,), with False for a null."""
    return np.array(flags.fill_null(False))


def in_blocks(
    tables: Iterable[pa.Table], first: int = 0, most_bytes: int | None = None
) -> Iterator[tuple[int, pa.Table]]:
    """Cut the rows anew. Yields each block's `first`, and its rows after the one before them.

    `first` is where the first block begins. If that is not 0, `tables` start one row earlier.
    Wide rows make a block end early, once it has `most_bytes`.
    """
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        while True:
            extra, size = first > 0, BLOCK_ROWS - first % BLOCK_ROWS
            if len(held) - extra < size:
                size = len(held) - extra
                if size <= 0 or most_bytes is None or held.nbytes < most_bytes:
                    break
            yield first, held.slice(0, extra + size)
            first, held = first + size, held.slice(extra + size - 1)
    if held is not None and len(held) > (first > 0):
        yield first, held
