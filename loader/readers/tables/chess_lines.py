"""Games of chess with no tags and no move numbers, one on each line: a table of one column."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from loader.games import Chess
from loader.readers import text
from loader.readers.format import Head
from loader.readers.move_lines import MAX_HEADINGS
from loader.readers.tables.plan import looks_like_chess
from loader.readers.tables.rows import MAX_ROW, Table
from loader.readers.tables.text_rows import Parsed, joined, open_text

_FIRST_MOVE = re.compile(r'[\s,;"]*+((?:[a-h]2-?)?[a-h][34]|(N|N?[bg]1-?)[acfh]3)[!?]*+([\s,;"]|$)')


def recognise(head: Head) -> bool:
    found = head.title_before(_FIRST_MOVE.match, MAX_HEADINGS)
    # In PGN too, a line may happen to begin with such a move.
    if not found or any(line.startswith(("[", "1.")) for line in head.lines):
        return False
    games = [line for _, line in head.numbered_lines[found[1] :]]
    return head.expected == Chess.name or (not head.wanted.read_as and looks_like_chess(games))


def open_table(stream: text.Stream, file: str, head: Head) -> Table:
    skip, headings = head.title_before(_FIRST_MOVE.match, MAX_HEADINGS) or (0, 0)
    table = open_text(text.pieces(stream, file, MAX_ROW), file, _parse, skip)
    return table._replace(headings=headings)


def _parse(texts: pa.Array, widths: np.ndarray, is_wanted: Callable[[str], bool]) -> Parsed:
    lines = joined(texts).decode().replace(";", " ").removesuffix("\n").split("\n")
    return Parsed(["moves"], pa.table({"moves": lines}), {}, "moves")
