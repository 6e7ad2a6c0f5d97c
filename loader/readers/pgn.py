"""PGN: Othello games, and Little Golem's exports of Breakthrough."""

import functools
import itertools
import math
import re
from collections.abc import Iterator

from loader.games import BLACK, WHITE, Breakthrough, Othello
from loader.readers import text
from loader.readers.events import Event
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers
from loader.readers.records import NOT_A_MOVE, GameFilter, Record

_TAG = re.compile(r'\[\s*(\w+)\s+"+(.*?)"*\s*\]')
# Chess in PGN can look like either, so a game must also begin as only that game can.
_OTHELLO_START = re.compile(
    r"\b1\.\s*(d3|c4|f5|e6)\s+(\{[^}]*\}\s*)?(c3|c5|e3|f4|d6|f6)\b", re.IGNORECASE
)
_BREAKTHROUGH_START = re.compile(r"\b1\.\s*[a-h]2-[a-h]3\b|brkthr", re.IGNORECASE)

_MOVE_NUMBER = re.compile(r"\b\d+\.+")
_WORD = re.compile(r"\d+\.+|\$\d+|([^\s!?#]+)")  # Move numbers and annotations match as "".
_BRACKET = re.compile(r"([{}()])")
_RESULT = re.compile(r"\*|\d+-\d+|1/2-1/2")
_NO_MOVES = ("", "resign", "resigns", "timeout", "forfeit")
_MOST_MOVES = 1000  # No legal game comes close, so what lies beyond is past an illegal move.

Moves = list[tuple[int, str]]  # line and text


def read_othello(stream: text.Stream, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
    cells, game = cell_numbers(8), Othello(8)
    for result, listed in _games(stream, name):
        moves = [move for move in listed if move[1] not in OTHELLO_PASSES]
        discs = [int(n) for n in result.split("-")] if re.fullmatch(r"\d\d?-\d\d?", result) else []
        # A score that leaves out empty cells, or a bare 1-0, yields to the last board.
        score = discs[0] - discs[1] if sum(discs) == game.num_cells else math.nan
        actions = [cells.get(move, NOT_A_MOVE) for _, move in moves]
        yield Record(name, game, actions, moves.__getitem__, score)


def read_breakthrough(
    stream: text.Stream, name: str, wanted: GameFilter
) -> Iterator[Record | Event]:
    pawn_moves, game = _pawn_moves(), Breakthrough(8)
    for result, moves in _games(stream, name):
        actions = [pawn_moves.get(move, NOT_A_MOVE) for _, move in moves]
        score = {"1-0": WHITE, "0-1": BLACK}.get(result, math.nan)
        yield Record(name, game, actions, moves.__getitem__, score)


@functools.cache
def _pawn_moves() -> dict[str, int]:
    pairs = itertools.product(cell_numbers(8).items(), repeat=2)
    return {a + by + b: 64 * i + j for (a, i), (b, j) in pairs for by in ("-", "x", ":", "")}


def _games(stream: text.Stream, name: str) -> Iterator[tuple[str, Moves]]:
    """Each game's result and main line. Comments and variations are left out."""
    tags, began, closers = dict[str, str](), False, list[str]()
    moves: Moves = []
    opened = 0

    def unclosed() -> Moves:
        """A bracket that never closes hides moves, so it is reported as a bad one."""
        return [(opened, {"}": "{", ")": "("}[closers[0]])] if closers else []

    def ended(last_word: str = "") -> Iterator[tuple[str, Moves]]:
        stated = tags.get("result", "*")
        if listed := moves + ([] if last_word else unclosed()):
            yield stated if stated != "*" and _RESULT.fullmatch(stated) else last_word, listed
        tags.clear()
        moves.clear()

    for number, line in text.lines(stream, name):
        while tag := _TAG.match(line):
            key, line, began = tag[1].lower(), line[tag.end() :].lstrip(), True
            if moves or closers or key in tags or key == "event":
                yield from ended()
                closers.clear()
            tags[key] = tag[2].strip()
        if began or _MOVE_NUMBER.match(line):  # What comes before is a title.
            began, opened = True, opened if closers else number
            for word in _WORD.findall(_outside_brackets(line, closers).lower()):
                if word[:1] < "a" and _RESULT.fullmatch(word):
                    yield from ended(word)
                elif word not in _NO_MOVES and len(moves) < _MOST_MOVES:
                    moves.append((number, word))
    yield from ended()


def _outside_brackets(line: str, closers: list[str]) -> str:
    """`closers` carries the brackets that are still open from one line to the next."""
    kept = []
    for part in _BRACKET.split(line):
        if closers and part == closers[-1]:
            closers.pop()
        elif part in ("{", "(") and closers[-1:] != ["}"]:
            closers.append("}" if part == "{" else ")")
        elif not closers:
            kept.append(part)
    return " ".join(kept)


def _is_pgn_of(game: str, start: re.Pattern[str], head: Head) -> bool:
    is_pgn = any(_TAG.match(line) or line.startswith("1. ") for line in head.lines)
    return is_pgn and (head.expected == game or bool(start.search(head.text)))


BREAKTHROUGH = Format(
    read_breakthrough,
    functools.partial(_is_pgn_of, Breakthrough.name, _BREAKTHROUGH_START),
    shared_endings=(".pgn", ".txt"),
)
OTHELLO = Format(
    read_othello,
    functools.partial(_is_pgn_of, Othello.name, _OTHELLO_START),
    shared_endings=(".pgn", ".txt"),
)
