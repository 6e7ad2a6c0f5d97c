"""PGN: Othello games, and Little Golem's exports of Breakthrough."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.dataset.origins import Players
from loader.games import BLACK, WHITE, Breakthrough, Game, Othello
from loader.readers import text
from loader.readers.events import Event, Reject
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers
from loader.readers.records import NOT_A_MOVE, OTHER_START, ReadOptions, Record

_TAG = re.compile(r'\[\s*+(\w++)\s++"([^\]]*+)\]\s*+')
# Chess in PGN can look like either, so a game must also begin as only that game can.
_OTHELLO_START = re.compile(
    r"\b1\.\s*(d3|c4|f5|e6)\s++(\{[^}]{0,999}+\}\s*+)?(c3|c5|e3|f4|d6|f6)\b", re.IGNORECASE
)
_BREAKTHROUGH_START = re.compile(r"\b1\.\s*[a-h]2-[a-h]3\b|brkthr", re.IGNORECASE)

_CHESS = re.compile(r"\b(?:[KQRN][a-h]?x?[a-h][1-8]|O-O)\b")

_MOVE_NUMBER = re.compile(r"\b\d+\.+")
_WORD = re.compile(r"\d+\.+|\$\d+|([^\s!?#]+)")  # Move numbers and annotations match as "".
_BRACKET = re.compile(r"([{}()])")
_RESULT = re.compile(r"\*|\d+-\d+|1/2-1/2")
_NO_MOVES = ("", "resign", "resigns", "timeout", "forfeit")
_MOST_TAGS = 1000
_MOST_MOVES = 1000  # No legal game comes close, so what lies beyond is past an illegal move.

_START_TAGS = ("fen", "position", "board", "setup", "startpos", "start")
_SHORTEST_BOARD = 15  # A shorter value is a flag, or the number of a table.
# Which letter is whose differs between programs, so only Black's first move shows the colours.
_USUAL_START = re.compile(
    r"8/8/8/3([a-z])([a-z])3/3\2\1{1}3/8/8/8( b\b.*)?|([a-z]{8}/){2}8/8/8/8(/[a-z]{8}){2}( w\b.*)?",
    re.IGNORECASE,
)

Moves = list[tuple[int, str]]  # line and text


class _Game(NamedTuple):
    result: str
    moves: Moves
    tags: dict[str, str]
    line: int


def read_othello(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    cells, game = cell_numbers(8), Othello.describe(8)
    for found in _games(stream, name):
        result = found.result
        moves = [move for move in found.moves if move[1] not in OTHELLO_PASSES]
        discs = [int(n) for n in result.split("-")] if re.fullmatch(r"\d\d?-\d\d?", result) else []
        # A score that leaves out empty cells, or a bare 1-0, yields to the last board.
        score = discs[0] - discs[1] if sum(discs) == game.num_cells else math.nan
        actions = [cells.get(move, NOT_A_MOVE) for _, move in moves]
        yield _record(name, game, actions, score, found._replace(moves=moves), wanted)


def read_breakthrough(
    stream: text.Stream, name: str, wanted: ReadOptions
) -> Iterator[Record | Event]:
    pawn_moves, game = _pawn_moves(), Breakthrough.describe(8)
    for found in _games(stream, name):
        actions = [pawn_moves.get(move, NOT_A_MOVE) for _, move in found.moves]
        score = {"1-0": WHITE, "0-1": BLACK}.get(found.result, math.nan)
        yield _record(name, game, actions, score, found, wanted)


def _record(
    name: str, game: Game, actions: list[int], score: float, found: _Game, wanted: ReadOptions
) -> Record | Reject:
    tags = found.tags
    starts = [tags[key] for key in _START_TAGS if len(tags.get(key, "")) >= _SHORTEST_BOARD]
    if not all(map(_USUAL_START.fullmatch, starts)) and wanted.admits(game):
        return Reject(name, found.line, starts[0], OTHER_START)
    stated = [tags.get(side) for side in ("black", "white")]
    stated += [tags.get(f"{side}elo") or tags.get(f"{side}rating") for side in ("black", "white")]
    players = Players(*(value if value and value != "?" else "" for value in stated))
    source = found.moves.__getitem__
    return Record(name, game, actions, source, score, line=found.line, players=players)


@functools.cache
def _pawn_moves() -> dict[str, int]:
    pairs = itertools.product(cell_numbers(8).items(), repeat=2)
    return {a + by + b: 64 * i + j for (a, i), (b, j) in pairs for by in ("-", "x", ":", "")}


def _games(stream: text.Stream, name: str) -> Iterator[_Game]:
    """Each game with its main line. Comments and variations are left out."""
    tags, began, closers = dict[str, str](), False, list[str]()
    moves: Moves = []
    opened = first_line = 0

    def unclosed() -> Moves:
        """A bracket that never closes hides moves, so it is reported as a bad one."""
        return [(opened, {"}": "{", ")": "("}[closers[0]])] if closers else []

    def ended(last_word: str = "") -> Iterator[_Game]:
        stated = tags.get("result", "*")
        if listed := moves + ([] if last_word else unclosed()):
            result = stated if stated != "*" and _RESULT.fullmatch(stated) else last_word
            yield _Game(result, listed, dict(tags), first_line if tags else listed[0][0])
        tags.clear()
        moves.clear()

    for number, line in text.lines(stream, name):
        while tag := _TAG.match(line):
            key, line, began = tag[1].lower(), line[tag.end() :], True
            if moves or closers or key in tags or key == "event":
                yield from ended()
                closers.clear()
            first_line = first_line if tags else number
            if len(tags) < _MOST_TAGS or key in ("result", *_START_TAGS):
                tags[key] = tag[2].strip().strip('"').strip()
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
    if head.wanted.read_as:  # Chess in PGN stays out, unless it is named.
        return (
            is_pgn and head.wanted.read_as == game and (head.named or not _CHESS.search(head.text))
        )
    return is_pgn and (head.expected == game or bool(start.search(head.text)))


BREAKTHROUGH = Format(
    "Breakthrough in PGN",
    read_breakthrough,
    functools.partial(_is_pgn_of, Breakthrough.name, _BREAKTHROUGH_START),
    shared_endings=(".pgn", ".txt"),
)
OTHELLO = Format(
    "Othello in PGN",
    read_othello,
    functools.partial(_is_pgn_of, Othello.name, _OTHELLO_START),
    shared_endings=(".pgn", ".txt"),
)
