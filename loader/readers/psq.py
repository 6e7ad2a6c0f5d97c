"""Gomocup's .psq: a header with the board's size, `x,y,milliseconds` for each move, a trailer."""

import math
import re
from collections.abc import Iterator

import numpy as np

from loader.dataset.origins import Players
from loader.games import BLACK, WHITE, Gomoku
from loader.games.cells import MAX_SIZE
from loader.games.gomoku import Rule, rule_named
from loader.readers import text
from loader.readers.events import Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, ReadOptions, Record

_HEADER = re.compile(r"piskvorky\s+(\d{1,3})\s*x\s*(\d{1,3})", re.IGNORECASE)

_COMMA = r"(?:\s*+[,;]| *+\t)\s*+"
_MOVE = re.compile(rf"(-?\d{{1,9}}){_COMMA}(-?\d{{1,9}})(?:{_COMMA}(-?[\d.,]++))?", re.ASCII)
_CUT_MOVE = re.compile(r"\d+[,;\t][\d,;\t]*")
_LEAGUE = re.compile(rf"\d{_COMMA}([a-z].*)", re.IGNORECASE)
# The result ends the file's name, round_A_B_result. The trailer's digit is not the winner.
_RESULT = re.compile(r"(?:^|/)\d+_\d+_\d+_([012])\.psq(\.gz)?$", re.IGNORECASE)
_SCORES = {"0": 0, "1": BLACK, "2": WHITE}
_MOST_LINES = 10_000


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    lines = [line for _, line in zip(range(_MOST_LINES), text.lines(stream, name), strict=False)]
    if not lines:
        return
    start = next((i for i, (_, line) in enumerate(lines[:6]) if _HEADER.match(line)), 0)
    header = _HEADER.match(lines[start][1])
    if not header or header[1] != header[2] or not 5 <= int(header[1]) <= MAX_SIZE:
        reason = f"it is not a .psq header for a square board of 5 to {MAX_SIZE} lines"
        yield Reject(name, *lines[start], reason)
        return
    size, body = int(header[1]), lines[start + 1 :]
    found = [_MOVE.fullmatch(line.replace('"', "")) for _, line in body]
    if any(move and move[3] for move in found):  # Then a move without its time was cut short.
        found = [move if move and move[3] else None for move in found]

    count = next((i for i, move in enumerate(found) if not move), len(found))
    points = [(int(move[1]) - 1, int(move[2]) - 1) for move in found[:count] if move]
    actions = [x * size + y if 0 <= x < size and 0 <= y < size else NOT_A_MOVE for x, y in points]
    rest = body[count:]
    if any(found[count:]) or (rest and _CUT_MOVE.fullmatch(rest[0][1])):
        actions.append(NOT_A_MOVE)

    leagues = [league[1] for _, line in rest if (league := _LEAGUE.match(line.replace('"', "")))]
    rule = rule_named(leagues[-1]) if leagues else Rule.UNKNOWN
    result = _RESULT.search(name)
    score = _SCORES[result[1]] if result else math.nan
    record = Record(
        name, Gomoku.describe(size), actions, body.__getitem__, score, {"rule": np.uint8(rule)}
    )
    record.line, record.players = lines[start][0], _players([line for _, line in rest])
    if count and body[count - 1][0] - body[0][0] == count - 1:  # No blank line is in between.
        record.line, record.line_per_move = body[0][0], True
    # The organisers' moves take no time. Where no move takes any, none is known to be theirs.
    timed = (bool((move[3] or "").strip("0.,")) for move in found[:count] if move)
    imposed = next((turn for turn, took_time in enumerate(timed) if took_time), 0)
    record.by_move["opening"] = np.arange(count) < imposed
    yield record


def _players(trailer: list[str]) -> Players:
    """Two engines' files come first, Black's and then White's."""
    names = [line.removesuffix(".zip") for line in trailer[:2] if re.search("[A-Za-z]", line)]
    return Players(*names) if len(names) == 2 and not any(map(_LEAGUE.match, names)) else Players()


def _has_header(head: Head) -> bool:
    return any(_HEADER.match(line) for line in head.lines)


FORMAT = Format("Gomocup (.psq)", read, _has_header, endings=(".psq",), file_per_game=True)
