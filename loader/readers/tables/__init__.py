"""Tables, whose rows are positions or whole games.

A file of each kind opens as a `Table`, which gives blocks of `Rows`. `plan` works out what those
hold, and one of four readers turns them into positions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

from loader.games import Chess
from loader.readers import text
from loader.readers.events import HEADING, Count, Event
from loader.readers.format import Format, Head, Portion, nothing_whole
from loader.readers.records import ReadOptions, left_out
from loader.readers.tables import (
    cell_positions,
    chess_games,
    chess_lines,
    chess_positions,
    delimited,
    epd,
    json_lines,
    other_games,
    parquet,
)
from loader.readers.tables.plan import OUR_COLUMNS, Kind, Plan, plan_for
from loader.readers.tables.rows import OTHER_NAMES_OF_FEN, Rows, Table, plain
from loader.readers.tables.values import with_facts

_OTHER_TABLES = Count(
    "tables passed over, showing no positions or games (name one as a source to see why)"
)

Opener = Callable[[text.Stream, str, Head], Table]


def _parts(
    open_table: Opener, stream: text.Stream, file: str, head: Head, size: int
) -> Iterator[Portion]:
    table, wanted = open_table(stream, file, head), head.wanted
    if not table.names:  # The file is empty.
        yield []
    elif not (plan := plan_for(table, file, head)):
        yield [_OTHER_TABLES]
    elif not wanted.admits(plan.game):
        yield [left_out(plan.game, wanted, "files")]
    else:
        sections = table.sections(_columns_to_read(plan, wanted), size)
        if plan.kind is Kind.MOVES_SO_FAR:  # Its games run on from one section to the next.
            sections = iter([itertools.chain.from_iterable(sections)])
        titles: list[Event] = [HEADING] * table.headings
        for section in sections:
            yield itertools.chain(titles, _read(section, plan, wanted))
            titles = []


def _columns_to_read(plan: Plan, wanted: ReadOptions) -> Callable[[str], bool]:
    if plan.game.name != Chess.name:  # Any column may show that a game has a start of its own.
        return lambda name: True
    used = {
        plain(plan.chosen.get(plain(ours)) or ours)
        for ours in (*OUR_COLUMNS, "outcome", *wanted.tags)
    }
    used |= {*OTHER_NAMES_OF_FEN, *(plain(theirs) for _, theirs in wanted.columns)}
    return lambda name: name in wanted.facts or plain(name) in used


def _read(section: Iterable[Rows], plan: Plan, wanted: ReadOptions) -> Iterator[Event]:
    blocks = (dataclasses.replace(rows, chosen=plan.chosen) for rows in section)
    if plan.kind is Kind.MOVES_SO_FAR:
        yield from cell_positions.read(blocks, plan.game, wanted)
        return
    for rows in blocks:
        yield from rows.unread
        if not rows.is_read.any():
            continue
        if plan.kind is Kind.FEN:
            events = chess_positions.read(rows, wanted)
        elif plan.game.name == Chess.name:
            events = chess_games.read(rows, wanted)
        else:
            events = other_games.read(rows, plan, wanted)
        yield from with_facts(events, rows, wanted)


def _parquet_parts(stream: text.Stream, file: str, head: Head, size: int) -> Iterator[Portion]:
    """A file that has to be unpacked first is one part, so that only one task does that."""

    def whole() -> Iterator[Event]:
        with parquet.copied(stream) as copy:
            yield from itertools.chain.from_iterable(
                _parts(parquet.open_table, copy, file, head, 0)
            )

    if text.can_seek(stream):
        return _parts(parquet.open_table, stream, file, head, size)
    return iter([whole()])


def _format(
    name: str, recognise: Callable[[Head], bool], open_table: Opener, *shared_endings: str
) -> Format:
    parts = functools.partial(_parts, open_table)
    return Format(name, None, recognise, shared_endings=shared_endings, parts=parts)


PARQUET = Format(
    "Parquet",
    None,
    parquet.recognise,
    endings=(".parquet",),
    parts=_parquet_parts,
    whole_bytes=nothing_whole,
)
JSON_LINES = _format("JSON lines", json_lines.recognise, json_lines.open_table, ".jsonl", ".ndjson")
EPD = dataclasses.replace(_format("EPD", epd.recognise, epd.open_table), endings=(".epd",))
CHESS_LINES = _format("lines of chess moves", chess_lines.recognise, chess_lines.open_table)
CSV = _format(
    "CSV and TSV with a column fen, moves or movetext",
    delimited.has_header,
    delimited.open_table,
    ".csv",
    ".tsv",
)
CSV_OF_CELLS = _format(
    "CSV and TSV of Gomoku or Othello", delimited.has_column_of_cells, delimited.open_table
)
