"""JSON lines: an object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.json

from loader.readers import text
from loader.readers.format import Head
from loader.readers.move_lines import MAX_HEADINGS
from loader.readers.tables.rows import MAX_ROW, Table, text_of
from loader.readers.tables.text_rows import Parsed, joined, open_text, table_of_texts

_OBJECT = re.compile(r'\s*+\{\s*+"[^"]*+"\s*+:')
_MOST_KEYS = 1000  # in a block. Beyond that they are data, and no names of columns.


def recognise(head: Head) -> bool:
    return head.title_before(_OBJECT.match, MAX_HEADINGS) is not None


def open_table(stream: text.Stream, file: str, head: Head) -> Table:
    skip, headings = head.title_before(lambda line: '":' in line or "{" in line, MAX_HEADINGS) or (
        0,
        0,
    )
    table = open_text(text.pieces(stream, file, MAX_ROW), file, _parse, skip)
    return table._replace(headings=headings)


def _parse(texts: pa.Array, widths: np.ndarray, is_wanted: Callable[[str], bool]) -> Parsed:
    data = joined(texts)
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data))
        cells = pyarrow.json.read_json(pa.BufferReader(data), options)
    except pa.ArrowException:  # A line is damaged, or a score is now a number and now a text.
        return _parse_each(data, is_wanted)
    names = cells.column_names
    cells = cells.select([name for name in names if is_wanted(name)])
    # pyarrow would respell a date, round a long whole number, and miss a second object on a line.
    is_changed = any(map(pa.types.is_temporal, cells.schema.types)) or any(
        pa.types.is_floating(column.type) and np.any(np.abs(column.to_numpy()) >= 2**53)
        for column in cells.columns
    )
    if is_changed or len(cells) != len(texts):
        return _parse_each(data, is_wanted)
    return Parsed(names, cells, {})


def _parse_each(data: bytes, is_wanted: Callable[[str], bool]) -> Parsed:
    records, faults = [], {}
    names: dict[str, None] = {}
    for row, line in enumerate(data.decode().removesuffix("\n").split("\n")):
        try:
            record = json.loads(line.strip(", \t\ufeff\x1a"))
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            faults[row], record = "the line is not one whole object in JSON", {}
        if len(names) < _MOST_KEYS:
            names |= dict.fromkeys(record)
        records.append(record)
    wanted = list(filter(is_wanted, names))
    texts = [{name: text_of(record.get(name)) for name in wanted} for record in records]
    return Parsed(list(names), table_of_texts(texts, wanted), faults)
