"""The divided Gomoku dataset: one solver tree a file, one position and Black's reply a row."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from loader.games import BLACK, Gomoku
from loader.games.gomoku import Rule
from loader.readers import text
from loader.readers.divided import parse, rows
from loader.readers.events import (
    CUT_MOVE,
    HEADING,
    Diagnostic,
    Event,
    ParsedGames,
    Reject,
    constant,
)
from loader.readers.format import Format, Head
from loader.readers.records import ReadOptions, left_out
from loader.spool import Spool
from loader.table.digests import game_digests
from loader.table.origins import Origins, Span, runs_of
from loader.table.positions import Positions

ENDING = ".board2action.txt"
SIBLING_ENDING = ".hitted_record.txt"
GAME = Gomoku.describe(parse.SIZE)

_SOLVED = {
    "to_play": constant(BLACK, np.int8),
    "outcome": constant(1, np.int8),
    "has_outcome": constant(True, np.bool_),
    "rule": constant(Rule.FREESTYLE, np.uint8),
}
_MAX_HEADINGS = 5
_PARTS_IN_MEMORY = 16
_OPENING = re.compile(r"([a-o]\d+(?:_[a-o]\d+)+)(?!\w)", re.IGNORECASE | re.ASCII)
_BOARD_NUMBER = re.compile(r"\d{9,}+|\de\+?\d|\d{1,3}([,.' \u00a0\u202f]\d{3}){2}", re.IGNORECASE)
_ROW_OF_MOVES = re.compile(r"([a-z]\d++[\s_]*+)*+\"?+[:;,\t]\s*+\"?+[a-z]\d++$", re.IGNORECASE)
_LIST_OF_MOVES = re.compile(r"[a-o]\d++(?:_[a-o]\d++)++\.txt")
_NO_OPENING = b"?\n"
_CUT_LABEL = re.compile(rb"\b[a-oA-O]1$")


def is_sibling(name: str) -> bool:
    """Whether a file, by its lower-case name, is one of the two that lie beside each file of rows.

    One lists the opening. The other has rows that look like data, and are not.
    """
    return name.endswith(SIBLING_ENDING) or bool(_LIST_OF_MOVES.fullmatch(name))


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    """Read one file. Its positions come only at its end, since a later row can show that the
    history of earlier ones is unknown.
    """
    if not wanted.admits(GAME):
        yield left_out(GAME, wanted)
        return
    file = _File(name)
    parts: list[Positions] = []
    spooled: list[int] = []  # offsets in the spool
    with Spool() as spool:
        try:
            for piece in text.pieces(stream, name):
                part, events = file.read(piece)
                yield from events
                parts.append(part)
                if len(parts) == _PARTS_IN_MEMORY:
                    spooled.append(spool.put(Positions.concat(parts)))
                    parts = []
        except text.LongLineError:
            raise text.long_line(name, file.tree[parse.LINES] + 1) from None
        yield from file.finish()

        def final_parts() -> Iterator[tuple[int, Positions]]:
            """Each part, with the number of positions before it."""
            first = 0
            for part in itertools.chain(map(spool.get, spooled), parts):
                if len(part):
                    yield first, file.drop_doubtful_history(part, first)
                first += len(part)

        digest = np.zeros((1, 2), np.uint64)
        for first, part in final_parts():
            digest += game_digests(GAME, part, np.array([len(part)]), first)
        for first, part in final_parts():
            spans = [Span(size, name, line, 1) for line, size in runs_of(part.scratch["line"])]
            sizes = np.array([len(part)])
            yield ParsedGames(GAME, part.keep_scratch(), sizes, digest, Origins.of(spans), first)


def read_small(files: Sequence[tuple[bytes, str]]) -> Iterator[Event]:
    """Half of the dataset's files have one row, so all that are clean are parsed in one call."""
    data = np.frombuffer(b"".join([content for content, _ in files]), np.uint8)
    ends = np.cumsum([len(content) for content, _ in files])
    openings = np.frombuffer(b"".join([_opening(name) for _, name in files]), np.uint8)
    count, depth, move, cells, sizes = parse.parse_plain_files(data, ends, openings)
    if sizes.any():
        sized = zip(files, sizes.tolist(), strict=True)
        spans = [Span(size, name, 1, 1) for (_, name), size in sized if size]
        yield ParsedGames.whole_games(GAME, _table(count, depth, move, cells), sizes, spans)
    for number in np.flatnonzero(sizes == 0).tolist():  # These need tidying or a report.
        content, name = files[number]
        yield from read(io.BytesIO(content), name, ReadOptions())


def _opening(name: str) -> bytes:
    """The moves that a file's name spells out, as a line such as b"h8_i9:" for the kernel."""
    match = _OPENING.match(name, name.rfind("/") + 1)
    return f"{match[1]}:\n".encode() if match and SIBLING_ENDING not in name else _NO_OPENING


def _table(count: np.ndarray, depth: np.ndarray, move: np.ndarray, cells: np.ndarray) -> Positions:
    return Positions({"count": count, "cells": cells, "depth": depth, "move": move, **_SOLVED})


class _File:
    """What is known about one file while its pieces go by."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_named = _opening(name) != _NO_OPENING
        self.opening = np.frombuffer(_opening(name), np.uint8)
        self.tree = parse.new_tree()
        self.headings: list[Reject] = []
        self.rows_began = False

    def read(self, piece: bytes) -> tuple[Positions, list[Event]]:
        events: list[Event] = []
        before = self.tree.copy()
        if not piece.endswith(b"\n"):
            line = int(before[parse.LINES]) + 1
            if line > 1 and _CUT_LABEL.search(piece):
                events.append(Reject(self.name, line, piece.decode(errors="replace"), CUT_MOVE))
                piece = b""
            elif _CUT_LABEL.search(piece):  # No other line shows how this file's lines end.
                message = "the file ends without a newline, so its last move may be cut short"
                events.append(Diagnostic(self.name, line, message))
            piece += b"\n"
        part, faults = self._parse(piece)
        if len(faults):
            self.tree = before
            tidied, rejects = self._tidy(piece, faults.tolist())
            part, faults = self._parse(tidied)
            if len(faults) != len(rejects):
                raise AssertionError(f"{self.name}: the two parsers disagree about a row")
            events += rejects
        self.rows_began |= len(part) > 0
        return part, events

    def finish(self) -> Iterator[Event]:
        """What can be reported only once the whole file is read."""
        trusted, kept = self.tree[parse.TRUSTED], self.tree[parse.KEPT]
        if self.headings and (not kept or (self.is_named and trusted < 0)):
            # The first row is absent, so what passed for a title may be what is left of it.
            yield from self.headings
        else:
            yield from (HEADING for _ in self.headings)
        if self.is_named and trusted < 0:
            yield Diagnostic(
                self.name, 1, "the first row does not match the file's name, so history is unknown"
            )
        if breaks := self.tree[parse.BREAKS]:
            lost = "the file's" if breaks > 1 else "that branch's"
            message = f"the row does not follow from those above, so {lost} history is unknown"
            yield Diagnostic(self.name, int(self.tree[parse.BREAK_LINE]), message)

    def drop_doubtful_history(self, part: Positions, first: int) -> Positions:
        """Set `depth` to 0 where a missing row may have given a position the wrong history."""
        if self.tree[parse.BREAKS]:
            start, stop = self.tree[[parse.DOUBT_START, parse.DOUBT_STOP]] - first
            part.columns["depth"][max(start, 0) : max(stop, 0)] = 0
        return part

    def _parse(self, piece: bytes) -> tuple[Positions, np.ndarray]:
        """The positions, with their lines in the file, and the piece's lines that were refused."""
        data = np.frombuffer(piece, np.uint8)
        lines_before = self.tree[parse.LINES]
        count, depth, move, cells, faults = parse.parse(data, self.opening, self.tree)
        is_row = np.diff(np.flatnonzero(data == ord("\n")), prepend=-1) > 1
        is_row[faults] = False
        lines = lines_before + 1 + np.flatnonzero(is_row)
        return _table(count, depth, move, cells).with_scratch(line=lines), faults

    def _tidy(self, piece: bytes, faults: list[int]) -> tuple[bytes, list[Reject]]:
        """Respell the lines that the kernel refused, and report those that are really bad."""
        lines = piece.split(b"\n")
        rejects = []
        previous = -1  # the last fault
        for fault in faults:
            number = int(self.tree[parse.LINES]) + fault + 1
            if len(lines[fault]) > text.MAX_LINE:
                raise text.long_line(self.name, number)
            self.rows_began = self.rows_began or any(lines[previous + 1 : fault])
            previous = fault
            line = lines[fault].decode(errors="replace")
            spelling, reason = rows.tidy(line)
            if reason and self._is_heading(line):
                self.headings.append(Reject(self.name, number, line, reason))
                spelling = ""
            elif reason:
                rejects.append(Reject(self.name, number, line, reason))
            self.rows_began |= bool(spelling)
            lines[fault] = spelling.encode()
        return b"\n".join(lines), rejects

    def _is_heading(self, line: str) -> bool:
        room = not self.rows_began and len(self.headings) < _MAX_HEADINGS
        return room and not rows.looks_like_a_row(line)


def _is_named_rows(head: Head) -> bool:
    """Under another name, rows are read only from a file that the user names."""
    if not head.named:
        return False
    return not head.text.strip("\0 \t\r\n\ufeff") or has_rows(head)


def has_rows(head: Head) -> bool:
    """Whether any line looks like a row: a board of numbers, or moves and then a label."""
    return any(
        len(_BOARD_NUMBER.findall(line)) > parse.SIZE // 2 or _ROW_OF_MOVES.match(line.strip(' "'))
        for line in head.text.splitlines()
    )


FORMAT = Format("the divided Gomoku dataset's rows", read, _is_named_rows, endings=(ENDING,))
