"""Finding the rows of a table that is text, without parsing them.

Each task that shares the file goes through all of it here, and parses only its own blocks. pyarrow
cannot do this step, since it does not tell on which line a row was.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loader.compiled import kernel
from loader.errors import DataError
from loader.readers import text
from loader.readers.events import Reject
from loader.readers.tables.rows import MAX_ROW, Rows, Table, as_bytes, as_text, in_blocks

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 100
NEVER_CLOSED = -1  # the width of a row with a stray quote, which may have swallowed other rows

_BLOCK_BYTES = 16 << 20
_NEWLINE, _QUOTE = b'\n"'
_MAY_MATTER = np.array([chr(byte) in f'\n"{SEPARATORS}' for byte in range(256)])
# A spreadsheet's empty row or Markdown's fence, with the bytes of no-break spaces and marks.
_IS_BLANK = np.array([byte in b' \t\n,;"`\x1a\xc2\xa0\xef\xbb\xbf' for byte in range(256)])


class Parsed(NamedTuple):
    """What a format makes of n rows of text."""

    names: Sequence[str]
    cells: pa.Table  # with only nulls for a row that has a fault
    faults: Mapping[int, str]  # why a row cannot be read, by its index
    last_column: str | None = None  # in which the last row ends, unless that shows that it is whole


# Takes the rows as binary with their newlines, their int64 (n,) widths, and which columns to read.
Parser = Callable[[pa.Array, np.ndarray, Callable[[str], bool]], Parsed]


def open_text(
    pieces: Iterable[bytes], file: str, parse: Parser, skip: int = 0, separator: str = ""
) -> Table:
    """The table whose rows follow the first `skip` lines. With a `separator`, quotes count."""
    found = _find_rows(pieces, file, skip, ord(separator or "\0"))
    blocks = in_blocks(found, most_bytes=_BLOCK_BYTES)
    start = list(itertools.islice(blocks, 1))
    # A key may be missing from many rows, so the names come from a whole block.
    head = _parsed(file, parse, lambda _: True, *start[0]) if start else None

    def sample(name: str) -> list[str]:
        return as_text(head.cells[name][:SAMPLE_ROWS]).drop_null().to_pylist() if head else []

    def sections(is_wanted: Callable[[str], bool], size: int) -> Iterator[Iterable[Rows]]:
        yield [head] if head else []
        section, held = [], 0
        for first, block in blocks:
            section.append((first, block))
            held += block["text"].nbytes
            if held >= size:
                yield (_parsed(file, parse, is_wanted, *each) for each in section)
                section, held = [], 0
        if section:
            yield (_parsed(file, parse, is_wanted, *each) for each in section)

    return Table(head.names if head else (), sample, sections)


def _parsed(
    file: str, parse: Parser, is_wanted: Callable[[str], bool], first: int, block: pa.Table
) -> Rows:
    texts, lines = block["text"].combine_chunks(), block["line"].to_numpy()
    names, cells, faults, last_column = parse(texts, block["width"].to_numpy(), is_wanted)
    extra = int(first > 0)
    unread = [
        Reject(file, int(lines[row]), texts[row].as_py().decode(errors="replace").strip(), reason)
        for row, reason in faults.items()
        if row >= extra
    ]
    is_open = lines[-1] > 1 and not texts[-1].as_py().endswith((b"\n", b" ", b"\t"))
    before, open_ended = cells.slice(0, 1) if extra else None, last_column if is_open else None
    return Rows(file, names, cells.slice(extra), lines[extra:], first, before, unread, open_ended)


def joined(texts: pa.Array) -> bytes:
    """The rows end to end, as valid UTF-8."""
    buffer, bounds = as_bytes(texts)
    data = bytes(buffer[bounds[0] : bounds[-1]])
    return data if data.isascii() else data.decode(errors="replace").encode()


def table_of_texts(records: Sequence[Mapping[str, str | None]], names: Iterable[str]) -> pa.Table:
    columns = {name: [record.get(name) for record in records] for name in names}
    return pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})


def _find_rows(pieces: Iterable[bytes], file: str, skip: int, separator: int) -> Iterator[pa.Table]:
    """The rows that are not blank: each one's `text`, first `line` and `width` in cells."""
    rest, line = b"", 1  # what is not yet a whole row, and where that begins
    try:
        for piece in itertools.chain(pieces, [b""]):
            while line <= skip and piece:
                piece, line = piece.partition(b"\n")[2], line + 1
            data = rest + piece
            found = np.empty((4, data.count(b"\n") + 2), np.int64)
            count = _scan(np.frombuffer(data, np.uint8), separator, not piece, found)
            starts, lines, widths, is_filled = found[:, : count + 1]
            if (is_long := np.diff(starts, append=len(data)) > MAX_ROW).any():
                line += int(lines[is_long.argmax()])
                raise text.LongLineError
            buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
            texts = pa.Array.from_buffers(pa.large_binary(), count, buffers)
            rows = pa.table({"text": texts, "line": line + lines[:-1], "width": widths[:-1]})
            yield rows if is_filled[:-1].all() else rows.filter(is_filled[:-1] > 0)
            rest, line = data[starts[-1] :], line + int(lines[-1])
    except text.LongLineError:
        raise DataError(
            f"{file}, line {line}: the row is longer than the limit of {MAX_ROW >> 20} MiB. "
            "Check that this is a table, and that each quote in the row is closed."
        ) from None


@kernel
def _scan(data: np.ndarray, separator: int, is_last: bool, found: np.ndarray) -> int:
    """Count the whole rows. Quotes follow pyarrow's rules: one opens only at the start of a cell.

    Args:
        separator: One of `SEPARATORS` as a byte, or 0 if each line is a row.
        found: int64 (4, m). For each row it gets the start, the number of newlines before it, the
            width, and whether it is more than blank. The first two are also set for what is left.
    """
    count = newlines = 0
    width, is_quoted, may_open, is_filled = 1, False, True, False
    is_stray = False
    found[0, 0] = found[1, 0] = 0
    at = 0
    while at < len(data):
        byte = data[at]
        is_filled |= not _IS_BLANK[byte]
        newlines += byte == _NEWLINE
        if byte == _QUOTE and separator:
            may_open |= is_quoted  # So a doubled quote closes and opens again.
            is_quoted = may_open and not is_quoted
        else:
            is_after_quotes = may_open and not is_quoted and at > 0 and data[at - 1] == _QUOTE
            if is_after_quotes and newlines > found[1, count]:
                is_stray |= byte != separator and not _IS_BLANK[byte]
            may_open = byte == separator and not is_quoted
            width += may_open
        at += 1
        is_end = byte == _NEWLINE and not is_quoted
        if is_filled and not (is_end or may_open):  # Most bytes change nothing.
            while at < len(data) and not _MAY_MATTER[data[np.uint64(at)]]:
                at += 1
        if is_end or (is_last and at == len(data)):
            found[2, count] = NEVER_CLOSED if is_quoted or is_stray else width
            found[3, count] = is_filled
            count += 1
            found[0, count], found[1, count] = at, newlines
            width, may_open, is_filled, is_stray = 1, True, False, False
    return count
