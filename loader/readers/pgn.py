"""PGN: Othello games, and Little Golem's exports of Breakthrough."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.games import WHITE, Breakthrough, Game, Othello
from loader.readers import text
from loader.readers.events import Event, Reject
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers
from loader.readers.pgn_recognition import game_in
from loader.readers.pgn_tags import BEFORE_RESULT, RESULT, agreed, lead, tag_text, whole_pgn_bytes
from loader.readers.records import NOT_A_MOVE, OTHER_START, ReadOptions, Record
from loader.table.origins import Players

# A value may hold brackets in pairs.
_TAG = re.compile(r'\[\[?\s*+(\w++)\s++("(?:\[[^\[\]"]*+\]|[^\]])*+)(?:\]++|$)\s*+')

# Before an Event tag that follows moves. It starts a game afresh, even if a comment is still open.
BOUNDARY = re.compile(rb'[^\]\s]\s*+(?<=\n)(?=\[Event "[^\]\r\n]*+\])')

_MOVE_NUMBER = re.compile(r"\b\d+\.+")
_MOVE_OR_COMMENT = re.compile(r"[a-z]\d|\{|^[\d.]++$", re.IGNORECASE)
_FENCES = ("```", "~~~")  # around a block of Markdown
# Move numbers and annotations match as "".
_WORD = re.compile(rf"(?!0\.5)\d+\.+|\$\d+|((?:{RESULT.pattern})(?!\w)|[^\s!?#]+)")
_BRACKET = re.compile(r"([{}()])")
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
    final_result: str  # after the last move
    moves: Moves
    tags: dict[str, str]  # as they are written, by their names in lower case
    line: int
    is_open: bool  # The file ends in its last move, with no newline.

    def tag(self, name: str) -> str | None:
        written = self.tags.get(name.lower())
        return None if written is None else tag_text(written)

    def lead(self, total: int = 1) -> float:
        """As `pgn_tags.lead`, for the result that the game states."""
        return agreed(lead(self.tag("result") or "", total), lead(self.final_result, total))

    @property
    def players(self) -> Players:
        stated = [self.tag(side) for side in ("black", "white")]
        stated += [
            self.tag(f"{side}elo") or self.tag(f"{side}rating") for side in ("black", "white")
        ]
        return Players(*(value if value and value != "?" else "" for value in stated))


def read_othello(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    cells, game = cell_numbers(8), Othello.describe(8)
    for found in games_in(stream, name):
        moves = [(line, move) for line, move in found.moves if move not in OTHELLO_PASSES]
        actions = [cells.get(move, NOT_A_MOVE) for _, move in moves]
        # After a bare 1-0, or a score without the empty cells, the last board decides.
        score = found.lead(total=game.num_cells)
        yield _record(name, game, actions, score, found._replace(moves=moves), wanted)


def read_breakthrough(
    stream: text.Stream, name: str, wanted: ReadOptions
) -> Iterator[Record | Event]:
    pawn_moves, game = _pawn_moves(), Breakthrough.describe(8)
    for found in games_in(stream, name):
        actions = [pawn_moves.get(move, NOT_A_MOVE) for _, move in found.moves]
        score = WHITE * found.lead() or math.nan  # The game has no draws.
        yield _record(name, game, actions, score, found, wanted)


def _record(
    name: str, game: Game, actions: list[int], score: float, found: _Game, wanted: ReadOptions
) -> Record | Reject:
    starts = [start for key in _START_TAGS if len(start := found.tag(key) or "") >= _SHORTEST_BOARD]
    if not all(map(_USUAL_START.fullmatch, starts)) and wanted.admits(game):
        return Reject(name, found.line, starts[0], OTHER_START)
    return Record(
        name,
        game,
        actions,
        found.moves.__getitem__,
        score,
        line=found.line,
        players=found.players,
        tag=found.tag,
        board_decides=game.name == Breakthrough.name,  # Othello can still be lost on time.
    )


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
    last_line = last_gap = 0  # of the latest tag, and the blank lines before it

    def end_game(final_result: str = "", is_open: bool = False) -> Iterator[_Game]:
        """Yield the game so far, if it has moves. `final_result` is that after its last move."""
        listed = list(moves)
        if closers and not final_result:
            # A bracket that never closes hides moves, so it is reported as a bad move.
            listed.append((bracket_line, "{" if closers[0] == "}" else "("))
        if listed:
            first_move_line, _ = listed[0]
            line = first_tag_line if tags else first_move_line
            yield _Game(final_result, listed, dict(tags), line, is_open)
        tags.clear()
        moves.clear()

    is_open = False
    for number, line, is_open in text.lines_with_ends(stream, name):  # noqa: B007
        while tag := _TAG.match(line):
            key = tag[1].lower()
            line = line[tag.end() :]
            past_title = True
            gap = max(number - last_line - 1, 0) if tags else 0
            is_apart = gap > last_gap and "result" in tags and key in BEFORE_RESULT
            last_line, last_gap = number, gap
            if moves or closers or key in tags or key == "event" or is_apart:  # the next game's tag
                yield from end_game()
                closers.clear()
                last_gap = 0
            if not tags:
                first_tag_line = number
            if len(tags) < _MOST_TAGS or key in ("result", *_START_TAGS):
                tags[key] = tag[2]
        if moves and not closers and line.startswith(_FENCES):
            yield from end_game()
        if not (past_title or _MOVE_NUMBER.match(line)):
            continue
        if not (tags or moves or closers or _MOVE_OR_COMMENT.search(line)):  # a title
            continue
        past_title = True
        if not closers:
            bracket_line = number
        for word, _, _ in _WORD.findall(_outside_brackets(line, closers).lower()):
            # Most words begin with a letter, and for those the pattern need not be tried.
            if not "a" <= word[:1] <= "z" and (word == "*" or RESULT.fullmatch(word)):
                yield from end_game(word)
            elif word not in _NO_MOVES and len(moves) < _MOST_MOVES:
                moves.append((number, word))
    yield from end_game(is_open=is_open)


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


def _is_pgn_of(game: str, head: Head) -> bool:
    is_pgn = any(_TAG.match(line) or line.startswith("1. ") for line in head.lines)
    return is_pgn and game_in(head) == game


BREAKTHROUGH = Format(
    "Breakthrough in PGN",
    read_breakthrough,
    functools.partial(_is_pgn_of, Breakthrough.name),
    shared_endings=(".pgn", ".txt"),
    boundary=BOUNDARY,
    whole_bytes=whole_pgn_bytes,
)
OTHELLO = Format(
    "Othello in PGN",
    read_othello,
    functools.partial(_is_pgn_of, Othello.name),
    shared_endings=(".pgn", ".txt"),
    boundary=BOUNDARY,
    whole_bytes=whole_pgn_bytes,
)
