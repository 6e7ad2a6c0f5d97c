"""EPD: a FEN on each line, and then operations such as `bm Nf3;`, which are its columns."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from loader.readers import text
from loader.readers.format import Head
from loader.readers.move_lines import MAX_HEADINGS
from loader.readers.tables.plan import RESULTS
from loader.readers.tables.rows import MAX_ROW, PADDING, Table
from loader.readers.tables.text_rows import Parsed, joined, open_text, table_of_texts

# The two counts are no part of EPD, but people leave them in.
_FEN = re.compile(r'[\s"]*+((?:\w{1,8}/){7}\w{1,8}\s++[wb]\s++\S++\s++[-\w]++)((?:\s++\d++){0,2})')
_OPERATION = re.compile(r'[\s;]*+([A-Za-z]\w*+)(?![^\s;])((?:"[^"]*+"|[^";])*+)(?:;|$)')
_LABELLED = re.compile(r"[\s;]bm\s")
_MOST_OPERATIONS = 1000  # different ones in a block


def recognise(head: Head) -> bool:
    """In a folder, a text of bare FENs is more likely a book of openings than data."""
    found = head.title_before(_record, MAX_HEADINGS)
    return found is not None and (head.named or bool(_LABELLED.search(head.text)))


def open_table(stream: text.Stream, file: str, head: Head) -> Table:
    skip, headings = head.title_before(lambda line: line.count("/") >= 7, MAX_HEADINGS) or (0, 0)
    table = open_text(text.pieces(stream, file, MAX_ROW), file, _parse, skip)
    return table._replace(chosen={"move": "bm", "moves": ""}, headings=headings)


def _parse(texts: pa.Array, widths: np.ndarray, is_wanted: Callable[[str], bool]) -> Parsed:
    records, faults = [], {}
    names = {"fen": None}
    lines = joined(texts).decode().removesuffix("\n").split("\n")
    for row, line in enumerate(lines):
        record = _record(line) or {}
        if not record:
            faults[row] = "the line is not four fields of a FEN, and operations such as `bm e4;`"
        if len(names) < _MOST_OPERATIONS:
            names |= dict.fromkeys(record)
        records.append(record)
    cells = table_of_texts(records, filter(is_wanted, names))
    is_open = not lines[-1].endswith((";", '"')) and "bm" in lines[-1].rpartition(";")[2].split()
    return Parsed(list(names), cells, faults, "bm" if is_open else None)


def _record(line: str) -> dict[str, str] | None:
    """The line's cells, or None if it is not EPD."""
    fen = _FEN.match(line)
    if not fen:
        return None
    record, at = {}, fen.end()
    while operation := _OPERATION.match(line, at):
        record[operation[1]], at = operation[2].strip(PADDING), operation.end()
    if line[at:].strip(PADDING + ",;"):
        return None
    counts = fen[2]
    if not counts and record.keys() & {"hmvc", "fmvn"}:
        counts = f" {record.get('hmvc', 0)} {record.get('fmvn', '')}"
    if record.get("c9") in RESULTS:  # Elsewhere it is a comment like any other.
        record.setdefault("result", record["c9"])
    return record | {"fen": fen[1] + counts}
