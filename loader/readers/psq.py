"""Gomocup's .psq: a header with the board's size, `x,y,milliseconds` for each move, a trailer."""

import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from loader.games import BLACK, WHITE, Gomoku
from loader.games.cells import MAX_SIZE
from loader.games.gomoku import Rule, first_five, rule_named
from loader.readers import text
from loader.readers.events import Diagnostic, Event, Reject
from loader.readers.format import Format, Head, nothing_whole
from loader.readers.records import NOT_A_MOVE, ReadOptions, Record
from loader.table.origins import Players

_HEADER = re.compile(r"piskvorky\s+(\d{1,3})\s*x\s*(\d{1,3})", re.IGNORECASE)

_COMMA = r"(?:\s*+[,;]| *+\t)\s*+"
_TIME = r"-?\d[\d.,'\u2019 \u00a0\u202f]*+"  # with any thousands separators
_MOVE = re.compile(rf"(-?\d{{1,9}}){_COMMA}(-?\d{{1,9}})(?:{_COMMA}({_TIME}))?", re.ASCII)
_BAD_MOVE = re.compile(rf"\d++{_COMMA}(?:[-\d].*)?")  # Unlike a league, it goes on with a number.
_LEAGUE = re.compile(rf"\d{_COMMA}([a-z].*)", re.IGNORECASE)
# The result ends the file's name, round_A_B_result. The trailer's digit is not the winner.
# A number with a leading zero, or of four digits, is part of a date instead.
_RESULT = re.compile(
    r"(?:^|/)(?:(?:0|[1-9]\d{0,2})_){3}([012])\.psq(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_SCORES = {"0": 0, "1": BLACK, "2": WHITE}
_MOST_LINES = 10_000

Line = tuple[int, str]  # its number and its text


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    lines = list(itertools.islice(text.lines(stream, name), _MOST_LINES))
    if not lines:
        return
    start = next((i for i, (_, line) in enumerate(lines[:6]) if _HEADER.match(line)), 0)
    header_line, header_text = lines[start]
    header = _HEADER.match(header_text)
    if not header or header[1] != header[2] or not 5 <= int(header[1]) <= MAX_SIZE:
        reason = f"it is not a .psq header for a square board of 5 to {MAX_SIZE} lines"
        yield Reject(name, header_line, header_text, reason)
        return
    size = int(header[1])
    body = lines[start + 1 :]
    moves, ends_in_bad_move = _moves(body)
    trailer = [line for _, line in body[len(moves) :]]

    points = [(int(move[1]) - 1, int(move[2]) - 1) for move in moves]
    actions = [x * size + y if 0 <= x < size and 0 <= y < size else NOT_A_MOVE for x, y in points]
    if ends_in_bad_move:
        actions.append(NOT_A_MOVE)
    rule = _rule(trailer)
    result = _RESULT.search(name) if _is_from_tournament(trailer) else None
    score = _SCORES[result[1]] if result else math.nan
    if winner := _winner_on_board(actions, size, rule):
        if result and score != winner:
            message = "this five wins the game, so the other result in the file's name is not used"
            yield Diagnostic(name, body[len(moves) - 1][0], message)
        score = winner
    yield Record(
        name,
        Gomoku.describe(size),
        actions,
        source=body.__getitem__,
        score=score,
        extras={"rule": np.uint8(rule)},
        by_move={"opening": np.arange(len(moves)) < _imposed_moves(moves)},
        lines=[number for number, _ in body[: len(moves)]],
        players=_players(trailer),
        optional=("outcome", "rule"),
    )


def _winner_on_board(actions: list[int], size: int, rule: Rule) -> int | None:
    """The side whose last move made the game's first five, if that wins for certain."""
    if not actions or NOT_A_MOVE in actions or len(set(actions)) < len(actions):
        return None
    if first_five(np.array(actions), size) != len(actions) - 1:
        return None
    own = {divmod(cell, size) for cell in actions[::-2]}
    x, y = divmod(actions[-1], size)

    def run(across: int, up: int) -> int:
        """How many of the mover's stones follow the last one in this direction."""
        return next(n for n in range(size) if (x + (n + 1) * across, y + (n + 1) * up) not in own)

    lines = [1 + run(a, u) + run(-a, -u) for a, u in ((1, 0), (0, 1), (1, 1), (1, -1))]
    if 5 not in lines and rule != Rule.FREESTYLE:  # The other rules differ on six or more.
        return None
    return BLACK if len(actions) % 2 else WHITE


def _moves(body: list[Line]) -> tuple[list[re.Match[str]], bool]:
    """The moves that open the body, and whether the next line is a bad move and not the trailer."""
    found = [_MOVE.fullmatch(line.replace('"', "")) for _, line in body]
    if any(move and move[3] for move in found):  # Then a move without its time was cut short.
        found = [move if move and move[3] else None for move in found]
    moves: list[re.Match[str]] = []
    for move, (_, line) in zip(found, body, strict=True):
        if not move:
            more_moves_follow = any(found[len(moves) :])
            return moves, more_moves_follow or bool(_BAD_MOVE.fullmatch(line))
        moves.append(move)
    return moves, False


def _imposed_moves(moves: list[re.Match[str]]) -> int:
    """How many of the first moves the organisers set. They are those that took no time."""
    for turn, move in enumerate(moves):
        milliseconds = move[3] or ""
        if milliseconds.strip("0.,"):
            return turn
    return 0  # Where no move took any time, none is known to be theirs.


def _is_from_tournament(trailer: list[str]) -> bool:
    """Whether it ends with two engines, -1 and a league. Other files may be named for a date."""
    if len(trailer) < 4 or not _LEAGUE.match(trailer[-1].replace('"', "")):
        return False
    return _players(trailer[-4:]) != Players()


def _rule(trailer: list[str]) -> Rule:
    """That of the last league which the trailer names."""
    for line in reversed(trailer):
        if league := _LEAGUE.match(line.replace('"', "")):
            return rule_named(league[1])
    return Rule.UNKNOWN


def _players(trailer: list[str]) -> Players:
    """The trailer opens with the two engines' files, Black's and then White's."""
    names = [line.removesuffix(".zip") for line in trailer[:2] if re.search("[A-Za-z]", line)]
    if len(names) != 2 or any(map(_LEAGUE.match, names)):
        return Players()
    return Players(*names)


def _has_header(head: Head) -> bool:
    return any(_HEADER.match(line) for line in head.lines)


FORMAT = Format(
    "Gomocup (.psq)",
    read,
    _has_header,
    endings=(".psq",),
    file_per_game=True,
    whole_bytes=nothing_whole,
)
