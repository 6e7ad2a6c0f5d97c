"""Tables with one position a row: the moves so far, then the label, as in `h8h9i8,g7,0`.

c-gomoku-cli writes its samples so, with a third column for the mover's result. Rows that follow one
another in a game are joined into one record, so that a holdout keeps them together.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.games import Game, Gomoku, Othello, rules_of
from loader.readers import move_lines, text
from loader.readers.divided.rows import tidy
from loader.readers.events import HEADING, Count, Diagnostic, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers, fields_of, moves_in
from loader.readers.records import PASSED, ReadOptions, Record, left_out

_POSITION_NAME = re.compile("position|moves")
_LABEL_NAME = re.compile("((best|next)[ _]?)?move|label")
_RESULTS = {0, 1, 2}  # a loss, a draw and a win for the mover
_JUDGED_LINES = 4096  # The first so many decide what the other columns mean.
_NOT_READ = (
    "only the positions and labels of this table are used. Results are not read unless they are "
    "Gomoku's, in a column `result`, with 0, 1 and 2 for the mover's loss, draw and win"
)


class _Columns(NamedTuple):
    """What a table's header says. The defaults are c-gomoku-cli's, which writes none."""

    headings: int = 0  # how many lines of title and header open the file
    label_first: bool = False
    others: tuple[str, ...] = ("result",)  # the names of the columns that hold no moves


class _Row(NamedTuple):
    line: int
    moves: list[str]  # with the label last
    has_others: bool  # fields that hold no moves
    result: float  # as it is stated, or NaN

    @property
    def score(self) -> float:
        """The result for Black, who plays the odd moves."""
        return self.result - 1 if len(self.moves) % 2 else 1 - self.result

    def follows(self, other: "_Row") -> bool:
        return self.moves[:-1] == other.moves


def read_gomoku(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    game = Gomoku.describe(wanted.size or Gomoku.usual_size)
    if wanted.admits(game):
        yield Count(f"tables of positions, which name no board, read as {game}")
    yield from _read(stream, name, game, wanted)


def read_othello(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    return _read(stream, name, Othello.describe(8), wanted)


def _read(
    stream: text.Stream, name: str, game: Game, wanted: ReadOptions
) -> Iterator[Record | Event]:
    if not wanted.admits(game):
        yield left_out(game, wanted, "files")
        return
    lines = text.lines(stream, name)
    first = list(itertools.islice(lines, _JUDGED_LINES))
    columns = _columns([line for _, line in first])
    yield from [HEADING] * columns.headings
    del first[: columns.headings]
    judged = [row for number, line in first if (row := _row(number, line, columns))]
    has_others = 2 * sum(row.has_others for row in judged) > len(judged)
    has_results = has_others and game.name == Gomoku.name and _has_known_results(judged)
    if has_others and not has_results:
        yield Diagnostic(name, judged[0].line, _NOT_READ)

    cells, rules = cell_numbers(game.size), rules_of(game)
    run: list[_Row] = []  # rows that follow one another
    for number, line in itertools.chain(first, lines):
        row = _row(number, line, columns)
        if row and rules.passes_are_implied:
            row = row._replace(moves=[move for move in row.moves if move not in OTHELLO_PASSES])
        # A row that has lost its last column may have lost the end of its label too.
        if not row or (has_others and not row.has_others):
            yield Reject(name, number, line, "the row does not have the columns of the others")
        elif has_results and row.result not in _RESULTS:
            yield Reject(name, number, line, "the result is not 0, 1 or 2")
        elif "pass" in row.moves:
            yield PASSED
        elif len(cells.keys() & row.moves) < len(row.moves):
            yield Reject(name, number, line, f"a move is played twice, or is no cell of {game}")
        elif run and row.follows(run[-1]) and (not has_results or row.score == run[-1].score):
            run.append(row)
        else:
            if run:
                yield _record(name, game, run, has_results)
            run = [row]
    if run:
        yield _record(name, game, run, has_results)


def _columns(lines: list[str]) -> _Columns:
    """From the file's first lines."""
    first = (fields_of(line.lower()) for line in lines[: move_lines.MAX_HEADINGS])
    headings = list(itertools.takewhile(lambda fields: not any(map(moves_in, fields)), first))
    names = list(filter(None, headings[-1])) if headings else []
    if len(names) < 2:  # It is a title, if anything.
        return _Columns(len(headings))
    position = next((at for at, name in enumerate(names) if _POSITION_NAME.fullmatch(name)), 0)
    label = next((at for at, name in enumerate(names) if _LABEL_NAME.fullmatch(name)), position + 1)
    others = tuple(name for at, name in enumerate(names) if at not in (position, label))
    return _Columns(len(headings), label < position, others)


def _row(number: int, line: str, columns: _Columns) -> _Row | None:
    """None unless the line has a label. Its position may be empty."""
    lists, others = [], []
    for field in filter(None, fields_of(line.lower())):
        if moves := moves_in(field):
            lists.append(moves)
        else:
            others.append(field)
    if len(lists) == 3 and len(lists[0]) == 1:  # The first is an id, such as g12.
        others.insert(0, lists.pop(0)[0])
    if columns.label_first:
        lists.reverse()
    if not 1 <= len(lists) <= 2 or len(lists[-1]) != 1:
        return None
    result = math.nan
    if len(others) == len(columns.others) and "result" in columns.others:
        result = _number(others[columns.others.index("result")])
    return _Row(number, list(itertools.chain(*lists)), bool(others), result)


def _number(field: str) -> float:
    """NaN unless it is a finite number."""
    try:
        number = float(field)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _has_known_results(rows: list[_Row]) -> bool:
    """Whether the results are c-gomoku-cli's, and not the winner's colour or 1 for a win."""
    stated = [row for row in rows if not math.isnan(row.result)]
    results = {row.result for row in stated}
    if 2 * len(stated) <= len(rows) or not (results <= {0, 2} or results == _RESULTS):
        return False
    agree = [a.score == b.score for a, b in itertools.pairwise(stated) if b.follows(a)]
    return 10 * agree.count(False) <= len(agree)  # By chance, two games may seem to be one.


def _record(name: str, game: Game, run: list[_Row], has_results: bool) -> Record:
    moves, cells = run[-1].moves, cell_numbers(game.size)
    history_only = len(moves) - len(run)
    return Record(
        name,
        game,
        [cells[move] for move in moves],
        source=lambda turn: (run[max(turn - history_only, 0)].line, moves[turn]),
        score=run[0].score if has_results else math.nan,
        extras=dict(game.unknown_extras),
        lines=[row.line for row in run],
        history_only=history_only,
    )


def _is_table_of(lines_of_game: Format, head: Head) -> bool:
    """Whether most rows have a label, and their moves are of that format's game."""
    columns = _columns(head.lines)
    lines = head.lines[columns.headings :]
    rows = filter(None, (_row(0, line, columns) for line in lines))
    # A column with a whole game's first or last move repeats one of its moves.
    labelled = [row for row in rows if row.moves[-1] not in row.moves[:-1]]
    # A bare h8,i9 may as well be a short game.
    has_position = any(len(row.moves) > (1 if row.has_others else 2) for row in labelled)
    if 2 * len(labelled) <= len(lines) or not has_position:
        return False
    if not any(row.has_others for row in labelled) and any(not tidy(line)[1] for line in lines):
        return False  # These are the divided dataset's rows of moves.
    joint = "_" if "_" in lines[-1] else ""
    games = "\n".join(joint.join(row.moves) for row in labelled)
    return lines_of_game.recognise(Head(games.encode(), head.wanted, head.named))


GOMOKU = Format(
    "tables of Gomoku positions", read_gomoku, functools.partial(_is_table_of, move_lines.GOMOKU)
)
OTHELLO = Format(
    "tables of Othello positions", read_othello, functools.partial(_is_table_of, move_lines.OTHELLO)
)
