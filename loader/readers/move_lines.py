"""One game a line, alone or in a table: Gomoku as `h8_i9` or `h8i9`, and Othello as `f5d6`."""

import functools
import re
from collections.abc import Iterator

from loader.games import Game, Gomoku, Othello, rules_of
from loader.games.cells import cell_name
from loader.games.rules import MAX_MOVES
from loader.readers import divided, text
from loader.readers.events import HEADING, Count, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, OTHER_START, PASSED, ReadOptions, Record

OTHELLO_PASSES = ("pa", "ps", "pass", "--")

_JOINED_GOMOKU = re.compile(r"[a-z]\d\d?\s*+_\s*+[a-z]\d", re.IGNORECASE)
_FROM_THE_CENTRE = re.compile(r"(1\.\s*+)?h8(\s*+(\d\.\s*+)?[a-o]\d\d?){2}", re.IGNORECASE)
_OTHELLO_LINE = re.compile(r"(d3|c4|f5|e6)(\s*+[a-h][1-8]){2}", re.IGNORECASE)
_TWO_MOVES = re.compile(r"(1\.\s*+)?[a-z]\d\d?[\s_]*+[a-z]\d", re.IGNORECASE)
_ONLY_MOVES = re.compile(r"(?:[a-z]\d\d?+|pass|p[as]|--|\d++\.|[\s_])++")

_TOKEN = re.compile(r"[a-z]\d+|pass|p[as]|--|[^\s_,;\"]+", re.ASCII)
_MOVE_NUMBER = re.compile(r"(?<![a-z\d])\d++\.")
_HOLDS_MOVES = re.compile(r"^[a-z]\d++$|[a-z]\d++[\s_]*+[a-z]\d", re.ASCII)
_FINAL_SCORE = re.compile(r"(?<![\s,;\"])[\s,;\"]++[-+]?\d++([-:]\d++)?$")
_BOARD = re.compile(r"[-.*xobw012]{60}|(?:[a-z\d]{1,20}+/){7}")
MAX_HEADINGS = 5
# Before a line that has moves, since any other would pass for a title at the start of a section.
_BOUNDARY = re.compile(rb"\n(?=[^\r\n]*?[a-z]\d++[ _]*+[a-z]\d)", re.IGNORECASE)


@functools.cache
def cell_numbers(size: int) -> dict[str, int]:
    return {cell_name(cell, size): cell for cell in range(size * size)}


def read_gomoku(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    """Lines of Gomoku state neither the board's size, nor the rule, nor the result."""
    game = Gomoku.describe(wanted.size or Gomoku.usual_size)
    for record in _read(stream, name, game, wanted):
        if isinstance(record, Record) and wanted.admits(game):
            yield Count(f"lines of moves, which name no board, read as {game}")
            record.extras |= game.unknown_extras
            record.optional = ()
        yield record


def read_othello(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    for record in _read(stream, name, Othello.describe(8), wanted):
        if isinstance(record, Record):
            record.may_be_gomoku = not wanted.read_as
        yield record


def _read(
    stream: text.Stream, name: str, game: Game, wanted: ReadOptions
) -> Iterator[Record | Event]:
    cells, rules = cell_numbers(game.size), rules_of(game)
    headings_left = MAX_HEADINGS
    for number, original in text.lines(stream, name):
        line = original.lower()
        if headings_left and not _has_moves(line):
            headings_left -= 1
            yield HEADING
            continue
        headings_left = 0
        if wanted.admits(game) and any(map(_BOARD.match, fields_of(line))):
            yield Reject(name, number, line, OTHER_START)
            continue
        listed = _MOVE_NUMBER.sub(" ", _column_of_moves(line))
        if game.score_column:
            listed = _FINAL_SCORE.sub("", listed)
        moves = _TOKEN.findall(listed)
        if len(moves) > MAX_MOVES:
            raise text.long_game(name, number)
        if rules.passes_are_implied:
            moves = [move for move in moves if move not in OTHELLO_PASSES]
        elif "pass" in moves and wanted.admits(game):
            moves = moves[: moves.index("pass")]
            yield PASSED
        actions = [cells.get(move, NOT_A_MOVE) for move in moves]
        source = functools.partial(_source, number, moves)
        yield Record(name, game, actions, source, line=number)


def moves_in(field: str) -> list[str] | None:
    """The moves in a field in lower case, or None if it holds no cell or holds anything else."""
    if not (_ONLY_MOVES.fullmatch(field) and _count_cell_names(field)):
        return None
    return _TOKEN.findall(_MOVE_NUMBER.sub(" ", field))


def _has_moves(line: str) -> bool:
    """False for a title or a header."""
    return bool(_HOLDS_MOVES.search(line)) or _count_cell_names(line) > 3


def _count_cell_names(line: str) -> int:
    return len(re.findall(r"[a-z]\d", line))


def fields_of(line: str) -> list[str]:
    # A spreadsheet's outer quotes are gone by now, so the others cannot be trusted to pair up.
    return [field.strip(' "') for field in re.split("[,;\t]", line)]


def _column_of_moves(line: str) -> str:
    """The field of a table's row that holds the game, or the whole line if it is no such row."""
    fields = [field for field in fields_of(line) if field]
    games = [field for field in fields if _TWO_MOVES.match(field)]
    if not games or all(map(_ONLY_MOVES.fullmatch, fields)):  # Commas may just separate moves.
        return line
    return max(games, key=_count_cell_names)


def _source(line: int, moves: list[str], action: int) -> tuple[int, str]:
    return line, moves[action]


def _begins(head: Head, start: re.Pattern[str]) -> bool:
    """Whether a line, or a field of one, begins with `start`. Divided rows never count."""
    fields = [field for line in head.lines for field in (line, *fields_of(line))]
    return any(map(start.match, fields)) and not divided.has_rows(head)


def may_be_gomoku(head: Head) -> bool:
    """Whether --read-as gomoku would make this file readable."""
    return not (head.wanted.read_as or _has_tags(head)) and _begins(head, _TWO_MOVES)


def _has_tags(head: Head) -> bool:
    return any(line.startswith("[") for line in head.lines)


def _is_gomoku(head: Head) -> bool:
    if head.wanted.read_as not in (None, Gomoku.name):
        return False
    if _begins(head, _JOINED_GOMOKU):
        return True
    if _has_tags(head):
        return False
    return _begins(head, _TWO_MOVES if head.wanted.read_as else _FROM_THE_CENTRE)


def _is_othello(head: Head) -> bool:
    if head.wanted.read_as not in (None, Othello.name):
        return False
    return _begins(head, _TWO_MOVES if head.expected == Othello.name else _OTHELLO_LINE)


_ENDINGS = (".txt", ".csv", ".tsv")
GOMOKU = Format(
    "lines of Gomoku moves", read_gomoku, _is_gomoku, shared_endings=_ENDINGS, boundary=_BOUNDARY
)
OTHELLO = Format(
    "Othello transcripts", read_othello, _is_othello, shared_endings=_ENDINGS, boundary=_BOUNDARY
)
