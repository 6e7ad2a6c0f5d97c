"""Gomocup's .psq: a header with the board's size, `x,y,milliseconds` for each move, a trailer."""

import math
import re
from collections.abc import Iterator

import numpy as np

from loader.games import BLACK, WHITE, Gomoku
from loader.games.game import MAX_SIZE
from loader.games.gomoku import Rule, rule_named
from loader.readers import text
from loader.readers.events import Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, GameFilter, Record

_HEADER = re.compile(r"piskvorky\s+(\d{1,3})\s*x\s*(\d{1,3})", re.IGNORECASE)

_MOVE = re.compile(r"(-?\d{1,9})\s*[,;\t]\s*(-?\d{1,9})(\s*[,;\t]\s*-?[\d.,]+)?", re.ASCII)
_CUT_MOVE = re.compile(r"\d+[,;\t][\d,;\t]*")
_LEAGUE = re.compile(r"\d\s*[,;\t]\s*([a-z].*)", re.IGNORECASE)
# The result ends the file's name, round_A_B_result. The trailer's digit is not the winner.
_RESULT = re.compile(r"(?:^|/)\d+_\d+_\d+_([012])\.psq(\.gz)?$", re.IGNORECASE)
_SCORES = {"0": 0, "1": BLACK, "2": WHITE}
_MOST_LINES = 10_000


def read(stream: text.Stream, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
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
    yield Record(name, Gomoku(size), actions, body.__getitem__, score, {"rule": np.uint8(rule)})


def _has_header(head: Head) -> bool:
    return any(_HEADER.match(line) for line in head.lines)


FORMAT = Format(read, _has_header, endings=(".psq",), file_per_game=True)
