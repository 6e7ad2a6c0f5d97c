"""CSV and TSV. Every cell is read as text, since pyarrow would type a column by its first rows."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from loader.readers import divided, text
from loader.readers.format import Head
from loader.readers.move_lines import MAX_HEADINGS
from loader.readers.tables import cell_columns
from loader.readers.tables.plan import KEY_COLUMNS, has_a_fen, has_key_column
from loader.readers.tables.rows import MAX_ROW, PADDING, Table, plain
from loader.readers.tables.text_rows import NEVER_CLOSED, SEPARATORS, Parsed, joined, open_text

_SAMPLE_LINES = 8
_WRAPPED = re.compile(rb'^"((?:[^"\n]|"")*+)"$', re.MULTILINE)


class _Layout(NamedTuple):
    separator: str
    names: list[str]
    skip: int  # lines before the first row
    headings: int  # those of them that are titles
    chosen: Mapping[str, str] = {}
    game: str | None = None


def has_header(head: Head) -> bool:
    return _by_header(head) is not None


def has_column_of_cells(head: Head) -> bool:
    return _by_content(head) is not None


def open_table(stream: text.Stream, file: str, head: Head) -> Table:
    layout = _by_content(head) or _by_header(head)
    assert layout
    pieces = text.pieces(stream, file, MAX_ROW)
    if _is_wrapped(head):
        pieces = map(_unwrapped, pieces)
    parse = functools.partial(_parse, layout)
    table = open_text(pieces, file, parse, layout.skip, layout.separator)
    return table._replace(
        names=layout.names, chosen=layout.chosen, game=layout.game, headings=layout.headings
    )


def _parse(
    layout: _Layout,
    texts: pa.Array,
    widths: np.ndarray,
    is_wanted: Callable[[str], bool],
) -> Parsed:
    separator, names = layout.separator, layout.names
    if layout.chosen.get("moves"):  # Only that cell is read, so the ones after it may be left out.
        is_short = (widths > names.index(layout.chosen["moves"])) & (widths < len(names))
        is_short[-1] &= texts[-1].as_py().endswith(b"\n")  # Or else it may be cut short.
        if is_short.any():
            gaps = np.where(is_short, len(names) - widths, 0).tolist()
            rows = zip(texts.to_pylist(), gaps, strict=True)
            texts = pa.array([_padded(row, separator * gap) for row, gap in rows], texts.type)
            widths = widths + gaps
    fits = widths == len(names)
    faults = {
        row: "a quote in the row is not closed where its cell ends"
        if widths[row] == NEVER_CLOSED
        else f"the row does not have the columns of the others: {widths[row]}, not {len(names)}"
        for row in np.flatnonzero(~fits).tolist()
    }
    numbers = [str(number) for number in range(len(names))]  # The names may repeat.
    wanted = {name: number for name, number in zip(names, numbers, strict=True) if is_wanted(name)}
    cells = pa.table({name: pa.nulls(len(texts), pa.string()) for name in wanted})
    if fits.any():
        data = joined(texts.filter(fits) if faults else texts)
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data), column_names=numbers),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(numbers, pa.string()),
                include_columns=list(wanted.values()),
            ),
        ).rename_columns(list(wanted))
        if faults:
            cells = cells.take(pa.array(np.cumsum(fits) - 1, mask=~fits))
    is_closed = texts[-1].as_py().endswith(b'"')
    return Parsed(names, cells, faults, None if is_closed else names[-1])


def _padded(row: bytes, separators: str) -> bytes:
    return row[:-1] + separators.encode() + row[-1:]


def _is_wrapped(head: Head) -> bool:
    """Whether a spreadsheet has taken each line for one cell, and put it in quotes."""
    lines = [line for _, line in head.numbered_lines[:_SAMPLE_LINES]]
    is_one_cell = [bool(_WRAPPED.match(line.encode())) for line in lines]
    return 2 * sum(is_one_cell) > len(lines)


def _unwrapped(data: bytes) -> bytes:
    return _WRAPPED.sub(lambda line: line[1].replace(b'""', b'"'), data)


def _first_lines(head: Head) -> list[tuple[int, str]]:
    lines = head.numbered_lines[: MAX_HEADINGS + _SAMPLE_LINES]
    if _is_wrapped(head):
        return [(number, _unwrapped(line.encode()).decode()) for number, line in lines]
    return lines


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip(PADDING) for cell in next(csv.reader([line], delimiter=separator), [])]


def _by_header(head: Head) -> _Layout | None:
    """For a table whose header names a column that we read."""
    lines, found = _first_lines(head), []
    for at, (number, line) in enumerate(lines[: MAX_HEADINGS + 1]):
        for separator in SEPARATORS:
            names = _cells(line, separator)
            if sum(map(bool, names)) > 1 and has_key_column(names, head.wanted):
                # A title may mention moves too, but the rows then have another width.
                rest = "\n".join(row for _, row in lines[at + 1 :])
                fits = len(names) in map(len, csv.reader(io.StringIO(rest), delimiter=separator))
                # The head may end inside the first row, and a cell of it may have many lines.
                if fits or len(lines) <= at + 2 or _opens_a_cell(lines[at + 1][1], separator):
                    found.append((fits, at, separator, names, number))
    if not found or (divided.has_rows(head) and not has_a_fen(head)):
        return None
    _, at, separator, names, number = max(found)
    return _Layout(separator, names, number, at)


def _opens_a_cell(line: str, separator: str) -> bool:
    return "\n" in "".join(next(csv.reader([line + "\n"], delimiter=separator)))


def _by_content(head: Head) -> _Layout | None:
    """For a table of Gomoku or Othello, whose columns may have any names, or none."""
    lines = _first_lines(head)
    is_told = any(plain(ours) in (*KEY_COLUMNS, "position") for ours, _ in head.wanted.columns)
    if not lines or is_told or has_a_fen(head):  # A move in UCI looks like two of Othello.
        return None
    separator = max(SEPARATORS, key=lambda each: _usual_width(lines[-_SAMPLE_LINES:], each))
    rows = [_cells(line, separator) for _, line in lines]
    headings = 0
    while headings < min(MAX_HEADINGS, len(rows)) and not cell_columns.is_row(rows[headings]):
        headings += 1
    _, width = _usual_width(lines[headings:], separator)
    if not width:
        return None
    header = rows[headings - 1] if headings and len(rows[headings - 1]) == width else []
    is_header = sum(map(bool, header)) > 1
    names = [name or f"column {at + 1}" for at, name in enumerate(header or [""] * width)]
    sample = [row for row in rows[headings:] if len(row) == width]
    found = cell_columns.find(names, is_header, sample, head)
    if not found:
        return None
    return _Layout(separator, names, lines[headings][0] - 1, headings - is_header, *found)


def _usual_width(lines: Sequence[tuple[int, str]], separator: str) -> tuple[int, int]:
    """How many lines have the most common number of cells above 1, and that number."""
    widths = Counter(len(_cells(line, separator)) for _, line in lines)
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
