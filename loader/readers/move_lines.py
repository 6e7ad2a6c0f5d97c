"""One game a line: Gomoku as `h8_i9` or `h8i9`, and Othello as `f5d6`."""

import functools
import re
from collections.abc import Iterator

from loader.games import Game, Gomoku, Othello, rules_of
from loader.games.cells import cell_name
from loader.games.rules import MAX_MOVES
from loader.readers import divided, text
from loader.readers.events import CUT_MOVE, HEADING, Count, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, OTHER_START, PASSED, ReadOptions, Record

OTHELLO_PASSES = ("pa", "ps", "pass", "--")

_JOINED_GOMOKU = re.compile(r"[a-z]\d\d?\s*+_\s*+[a-z]\d", re.IGNORECASE)
_FROM_THE_CENTRE = re.compile(r"(1\.\s*+)?h8(\s*+(\d\.\s*+)?[a-o]\d\d?){2}", re.IGNORECASE)
_OTHELLO_LINE = re.compile(r"(d3|c4|f5|e6)(\s*+[a-h][1-8]){2}", re.IGNORECASE)
TWO_MOVES = re.compile(r"(1\.\s*+)?[a-z]\d\d?[\s_]*+[a-z]\d", re.IGNORECASE)
ONLY_MOVES = re.compile(r"(?:[a-z]\d\d?+|pass|p[as]|--|\d++\.|[\s_])++")

_TOKEN = re.compile(r"[a-z]\d+|pass|p[as]|--|[^\s_,;\"]+", re.ASCII)
_MOVE_NUMBER = re.compile(r"(?<![a-z\d])\d++\.")
_HOLDS_MOVES = re.compile(r"^[a-z]\d++$|[a-z]\d++[\s_]*+[a-z]\d", re.ASCII)
_FINAL_SCORE = re.compile(r"(?<![\s,;\"])[\s,;\"]++[-+]?\d++([-:]\d++)?$")
BOARD = re.compile(r"[-.*xobw012]{60}|(?:[a-z\d]{1,20}+/){7}")
_CELL_START = re.compile(r'[,;\t][ "]*+')
MAX_HEADINGS = 5
# Before a line that has moves, since any other would pass for a title at the start of a section.
_BOUNDARY = re.compile(rb"\n(?=[^\r\n]*?[a-z]\d++[ _]*+[a-z]\d)", re.IGNORECASE)


@functools.cache
def cell_numbers(size: int) -> dict[str, int]:
    return {cell_name(cell, size): cell for cell in range(size * size)}


def read_gomoku(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    return _read(stream, name, Gomoku.describe(wanted.size or Gomoku.usual_size), wanted)


def read_othello(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    return _read(stream, name, Othello.describe(8), wanted)


def _read(
    stream: text.Stream, name: str, game: Game, wanted: ReadOptions
) -> Iterator[Record | Event]:
    headings_left = MAX_HEADINGS
    for number, original, is_open in text.lines_with_ends(stream, name):
        line = original.lower()
        if headings_left and not _has_moves(line):
            headings_left -= 1
            yield HEADING
            continue
        headings_left = 0
        if wanted.admits(game) and BOARD.match(line):
            yield Reject(name, number, line, OTHER_START)
        else:
            yield from read_line(line, name, number, is_open, game, wanted)


def read_line(
    line: str, name: str, number: int, is_open: bool, game: Game, wanted: ReadOptions
) -> Iterator[Record | Event]:
    """One game in lower case, from a line or a table's cell. See `text.lines_with_ends`."""
    if is_open and wanted.admits(game) and (reject := cut_move(line, name, number, game)):
        yield reject
        return
    listed = _MOVE_NUMBER.sub(" ", line)
    if game.score_column:
        listed = _FINAL_SCORE.sub("", listed)
    moves = _TOKEN.findall(listed)
    if len(moves) > MAX_MOVES:
        raise text.long_game(name, number)
    if rules_of(game).passes_are_implied:
        moves = [move for move in moves if move not in OTHELLO_PASSES]
    elif "pass" in moves and wanted.admits(game):
        moves = moves[: moves.index("pass")]
        yield PASSED
    cells = cell_numbers(game.size)
    actions = [cells.get(move, NOT_A_MOVE) for move in moves]
    record = Record(name, game, actions, functools.partial(source, number, moves), line=number)
    if game.name == Othello.name:
        record.may_be_gomoku = not wanted.read_as
    elif wanted.admits(game):  # It states neither the board's size, nor the rule, nor the result.
        yield Count(f"lines of moves, which name no board, read as {game}")
        record.extras |= game.unknown_extras
        record.optional = ()
    yield record


def cut_move(line: str, name: str, number: int, game: Game) -> Reject | None:
    """For an open line: it is set aside if one more digit would make its last move another."""
    move = line[-2:].lower()
    return Reject(name, number, line, CUT_MOVE) if f"{move}0" in cell_numbers(game.size) else None


def moves_in(field: str) -> list[str] | None:
    """The moves in a field in lower case, or None if it holds no cell or holds anything else."""
    if not (ONLY_MOVES.fullmatch(field) and count_cell_names(field)):
        return None
    return _TOKEN.findall(_MOVE_NUMBER.sub(" ", field))


def _has_moves(line: str) -> bool:
    """False for a title or a header."""
    return bool(_HOLDS_MOVES.search(line)) or count_cell_names(line) > 3


def count_cell_names(line: str) -> int:
    return len(re.findall(r"[a-z]\d", line))


def source(line: int, moves: list[str], action: int) -> tuple[int, str]:
    return line, moves[action]


def _begins(head: Head, start: re.Pattern[str]) -> bool:
    """Whether a line begins with `start`. Divided rows never count."""
    return any(map(start.match, head.lines)) and not divided.has_rows(head)


def may_be_gomoku(head: Head) -> bool:
    """Whether --read-as gomoku would make this file readable."""
    if head.wanted.read_as or _has_tags(head) or divided.has_rows(head):
        return False
    return any(TWO_MOVES.match(cell) for line in head.lines for cell in _CELL_START.split(line))


def _has_tags(head: Head) -> bool:
    return any(line.startswith("[") for line in head.lines)


def _is_gomoku(head: Head) -> bool:
    if head.wanted.read_as not in (None, Gomoku.name):
        return False
    if _begins(head, _JOINED_GOMOKU):
        return True
    if _has_tags(head):
        return False
    return _begins(head, TWO_MOVES if head.wanted.read_as else _FROM_THE_CENTRE)


def _is_othello(head: Head) -> bool:
    if head.wanted.read_as not in (None, Othello.name):
        return False
    return _begins(head, TWO_MOVES if head.expected == Othello.name else _OTHELLO_LINE)


def game_of(head: Head) -> str | None:
    """The name of the game whose lines these are, if it is one of the two."""
    return Gomoku.name if _is_gomoku(head) else Othello.name if _is_othello(head) else None


_ENDINGS = (".txt", ".csv", ".tsv")
GOMOKU = Format(
    "lines of Gomoku moves", read_gomoku, _is_gomoku, shared_endings=_ENDINGS, boundary=_BOUNDARY
)
OTHELLO = Format(
    "Othello transcripts", read_othello, _is_othello, shared_endings=_ENDINGS, boundary=_BOUNDARY
)
