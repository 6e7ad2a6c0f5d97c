"""Gomoku and Othello with one position a row: the moves so far, then the label, as `h8h9i8,g7,0`.

c-gomoku-cli writes its samples so, with a third column for the mover's result. Rows that follow one
another in a game are joined into one record, so that a holdout keeps them together.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loader.games import Game, Gomoku, rules_of
from loader.readers.events import Count, Diagnostic, Event, Reject
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers, cut_move, moves_in
from loader.readers.records import PASSED, ReadOptions, Record, play
from loader.readers.tables.rows import Rows, as_text
from loader.readers.tables.values import with_facts

_RESULTS = {0, 1, 2}  # a loss, a draw and a win for the mover
_JUDGED_ROWS = 4096  # The first so many decide what the other columns mean.
_NOT_READ = (
    "only the positions and labels of this table are used. Results are not read unless they are "
    "Gomoku's, in a column `result`, with 0, 1 and 2 for the mover's loss, draw and win"
)


class _Row(NamedTuple):
    line: int
    moves: list[str]  # with the label last
    result: float  # as it is stated, or NaN

    @property
    def score(self) -> float:
        """The result for Black, who plays the odd moves."""
        return self.result - 1 if len(self.moves) % 2 else 1 - self.result

    def follows(self, other: "_Row") -> bool:
        return self.moves[:-1] == other.moves


def read(blocks: Iterator[Rows], game: Game, wanted: ReadOptions) -> Iterator[Event]:
    rows = next(blocks, None)
    if rows is None:
        return
    first = rows.take(np.arange(min(len(rows), _JUDGED_ROWS)))
    judged = [row for row in _rows(first, game) if isinstance(row, _Row)]
    has_results = game.name == Gomoku.name and _has_known_results(judged)
    if game.name == Gomoku.name:
        yield Count(f"tables of positions, which name no board, read as {game}")
    if _has_other_columns(first) and not has_results:
        yield Diagnostic(rows.file, int(rows.lines[0]), _NOT_READ)

    while rows is not None:
        runs: list[list[_Row]] = []  # of rows that follow one another
        yield from rows.unread
        for row in _rows(rows, game):
            last = runs[-1][-1] if runs else None
            if not isinstance(row, _Row):
                yield row
            elif has_results and row.result not in _RESULTS:
                yield Reject(rows.file, row.line, "".join(row.moves), "the result is not 0, 1 or 2")
            elif last and row.follows(last) and (not has_results or row.score == last.score):
                runs[-1].append(row)
            else:
                runs.append([row])
        following = next(blocks, None)
        if following is not None and runs:  # The last game may go on in the next block.
            held = rows.take(rows.lines.searchsorted([row.line for row in runs.pop()]))
            following = _joined(held, following)
        records = (_record(rows.file, game, run, has_results) for run in runs)
        yield from with_facts(play(records, wanted), rows, wanted)
        rows = following


def _rows(rows: Rows, game: Game) -> Iterator[_Row | Event]:
    rows = rows.take(np.flatnonzero(rows.is_read))
    cells, implies_passes = cell_numbers(game.size), rules_of(game).passes_are_implied
    columns = (rows.text(name).fill_null("").to_pylist() for name in ("position", "move", "result"))
    for line, position, label, result in zip(rows.lines.tolist(), *columns, strict=True):
        shown = f"{position},{label}"
        before, move = moves_in(position.lower()) if position else [], moves_in(label.lower())
        is_open = line == rows.lines[-1] and rows.open_ended
        if before is None or move is None or len(move) != 1:
            yield Reject(rows.file, line, shown, "the row does not have moves and then one label")
            continue
        moves = [each for each in before + move if not (implies_passes and each in OTHELLO_PASSES)]
        last_cell = (
            {rows.name_of("move"): label, rows.name_of("position"): position} if is_open else {}
        )
        if reject := cut_move(last_cell.get(rows.open_ended, ""), rows.file, line, game):
            yield reject
        elif "pass" in moves:
            yield PASSED
        elif len(cells.keys() & moves) < len(moves):
            yield Reject(rows.file, line, shown, f"a move is played twice, or is no cell of {game}")
        else:
            yield _Row(line, moves, _number(result))


def _number(cell: str) -> float:
    """NaN unless it is a finite number."""
    try:
        number = float(cell)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _has_other_columns(rows: Rows) -> bool:
    """Whether most rows have a cell that holds no moves."""
    others = set(rows.names) - {rows.name_of("position"), rows.name_of("move")}
    return any(2 * as_text(rows.cells[name]).null_count < len(rows) for name in others)


def _has_known_results(rows: list[_Row]) -> bool:
    """Whether the results are c-gomoku-cli's, and not the winner's colour or 1 for a win."""
    stated = [row for row in rows if not math.isnan(row.result)]
    results = {row.result for row in stated}
    if 2 * len(stated) <= len(rows) or not (results <= {0, 2} or results == _RESULTS):
        return False
    agree = [a.score == b.score for a, b in itertools.pairwise(stated) if b.follows(a)]
    return 10 * agree.count(False) <= len(agree)  # By chance, two games may seem to be one.


def _joined(held: Rows, rows: Rows) -> Rows:
    """As text, since two blocks of JSON may differ in their columns' types."""
    parts = [
        pa.table({name: as_text(part.cells[name]) for name in part.cells.column_names})
        for part in (held, rows)
    ]
    cells = pa.concat_tables(parts, promote_options="default")
    lines = np.concatenate([held.lines, rows.lines])
    return dataclasses.replace(rows, names=cells.column_names, cells=cells, lines=lines)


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
        format=f"tables of {game.name.title()} positions",
    )
