"""PGN: Othello games, and Little Golem's exports of Breakthrough."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.games import BLACK, WHITE, Breakthrough, Game, Othello
from loader.readers import text
from loader.readers.events import Event, Reject
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers
from loader.readers.records import NOT_A_MOVE, OTHER_START, ReadOptions, Record
from loader.table.origins import Players

_TAG = re.compile(r'\[\s*+(\w++)\s++"([^\]]*+)\]\s*+')
# Chess in PGN can look like either, so a game must also begin as only that game can.
_OTHELLO_START = re.compile(
    r"\b1\.\s*(d3|c4|f5|e6)\s++(\{[^}]{0,999}+\}\s*+)?(c3|c5|e3|f4|d6|f6)\b", re.IGNORECASE
)
_BREAKTHROUGH_START = re.compile(r"\b1\.\s*[a-h]2-[a-h]3\b|brkthr", re.IGNORECASE)

# Before an Event tag that follows moves. It starts a game afresh, even if a comment is still open.
BOUNDARY = re.compile(rb'[^\]\s]\s*+(?<=\n)(?=\[Event "[^\]\r\n]*+\])')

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
    for found in games_in(stream, name):
        moves = [(line, move) for line, move in found.moves if move not in OTHELLO_PASSES]
        actions = [cells.get(move, NOT_A_MOVE) for _, move in moves]
        score = _disc_difference(found.result, game)
        yield _record(name, game, actions, score, found._replace(moves=moves), wanted)


def _disc_difference(result: str, game: Game) -> float:
    """For Black. NaN for a bare 1-0 or a score without the empty cells: the last board decides."""
    discs = re.fullmatch(r"(\d\d?)-(\d\d?)", result)
    if not discs:
        return math.nan
    black, white = int(discs[1]), int(discs[2])
    return black - white if black + white == game.num_cells else math.nan


def read_breakthrough(
    stream: text.Stream, name: str, wanted: ReadOptions
) -> Iterator[Record | Event]:
    pawn_moves, game = _pawn_moves(), Breakthrough.describe(8)
    for found in games_in(stream, name):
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
    source = found.moves.__getitem__
    return Record(name, game, actions, source, score, line=found.line, players=players_of(tags))


def players_of(tags: dict[str, str]) -> Players:
    stated = [
        tags.get("black", ""),
        tags.get("white", ""),
        tags.get("blackelo") or tags.get("blackrating", ""),
        tags.get("whiteelo") or tags.get("whiterating", ""),
    ]
    return Players(*("" if value == "?" else value for value in stated))


@functools.cache
def _pawn_moves() -> dict[str, int]:
    """Breakthrough's action for every spelling of every pair of cells."""
    cells = cell_numbers(8)
    return {
        start + separator + end: len(cells) * cells[start] + cells[end]
        for start, end in itertools.product(cells, repeat=2)
        for separator in ("-", "x", ":", "")
    }


def games_in(stream: text.Stream, name: str) -> Iterator[_Game]:
    """Each game with its main line. Comments and variations are left out."""
    tags: dict[str, str] = {}
    moves: Moves = []
    closers: list[str] = []  # for the brackets that are open, outermost first
    bracket_line = 0  # on which the outermost of them opened
    first_tag_line = 0
    past_title = False

    def end_game(final_result: str = "") -> Iterator[_Game]:
        """Yield the game so far, if it has moves. `final_result` is that after its last move."""
        listed = list(moves)
        if closers and not final_result:
            # A bracket that never closes hides moves, so it is reported as a bad move.
            listed.append((bracket_line, "{" if closers[0] == "}" else "("))
        if listed:
            stated = tags.get("result", "*")
            result = stated if stated != "*" and _RESULT.fullmatch(stated) else final_result
            first_move_line, _ = listed[0]
            yield _Game(result, listed, dict(tags), first_tag_line if tags else first_move_line)
        tags.clear()
        moves.clear()

    for number, line in text.lines(stream, name):
        while tag := _TAG.match(line):
            key = tag[1].lower()
            line = line[tag.end() :]
            past_title = True
            if moves or closers or key in tags or key == "event":  # It is the next game's tag.
                yield from end_game()
                closers.clear()
            if not tags:
                first_tag_line = number
            if len(tags) < _MOST_TAGS or key in ("result", *_START_TAGS):
                tags[key] = tag[2].strip().strip('"').strip()
        if not (past_title or _MOVE_NUMBER.match(line)):
            continue
        past_title = True
        if not closers:
            bracket_line = number
        for word in _WORD.findall(_outside_brackets(line, closers).lower()):
            # Most words begin with a letter, and for those the pattern need not be tried.
            if word[:1] < "a" and _RESULT.fullmatch(word):
                yield from end_game(word)
            elif word not in _NO_MOVES and len(moves) < _MOST_MOVES:
                moves.append((number, word))
    yield from end_game()


def _outside_brackets(line: str, closers: list[str]) -> str:
    """The line without comments and variations. `closers` is updated, for the next line."""
    kept = []
    for part in _BRACKET.split(line):
        if closers and part == closers[-1]:
            closers.pop()
        elif part in ("{", "(") and closers[-1:] != ["}"]:  # Nothing opens inside a comment.
            closers.append("}" if part == "{" else ")")
        elif not closers:
            kept.append(part)
    return " ".join(kept)


def _is_pgn_of(game: str, start: re.Pattern[str], head: Head) -> bool:
    is_pgn = any(_TAG.match(line) or line.startswith("1. ") for line in head.lines)
    if head.wanted.read_as:
        # PGN that looks like chess is read only if the user named that very file.
        is_chess = not head.named and _CHESS.search(head.text)
        return is_pgn and head.wanted.read_as == game and not is_chess
    return is_pgn and (head.expected == game or bool(start.search(head.text)))


BREAKTHROUGH = Format(
    "Breakthrough in PGN",
    read_breakthrough,
    functools.partial(_is_pgn_of, Breakthrough.name, _BREAKTHROUGH_START),
    shared_endings=(".pgn", ".txt"),
    boundary=BOUNDARY,
)
OTHELLO = Format(
    "Othello in PGN",
    read_othello,
    functools.partial(_is_pgn_of, Othello.name, _OTHELLO_START),
    shared_endings=(".pgn", ".txt"),
    boundary=BOUNDARY,
)
