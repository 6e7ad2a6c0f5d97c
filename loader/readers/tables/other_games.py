"""Tables with a game in each row, of any built-in game but chess."""

import functools
import math
import re
from collections.abc import Iterator

import numpy as np

from loader.games import Breakthrough, Game, Go, rules_of
from loader.games.rules import MAX_MOVES
from loader.readers import move_lines, text
from loader.readers.events import Count, Event
from loader.readers.records import NOT_A_MOVE, OTHER_START, ReadOptions, Record, play
from loader.readers.tables import values
from loader.readers.tables.plan import Plan
from loader.readers.tables.rows import NO_LIST, Rows, as_text
from loader.table.origins import Players

PLAYERS = ("Black", "White", "BlackElo", "WhiteElo")  # the columns of `Players`

_NAME = "tables of games"
_WORD = re.compile(r"\d++\.++|\d++-\d++$|resign$|([^\s,;_]++)")  # All but moves match as "".
_GTP_CELL = re.compile(r"\b[i-z](?=\d)")
_AFTER_I = dict(
    zip("ijklmnopqrstuvwxyz", "?ijklmnopqrstuvwxy", strict=True)
)  # GTP's letters as ours
_PAWN_MOVE = re.compile(r"([a-h][1-8])[-x:]?([a-h][1-8])")


def read(rows: Rows, plan: Plan, wanted: ReadOptions) -> Iterator[Event]:
    return play(_records(rows.take(np.flatnonzero(rows.is_read)), plan, wanted), wanted)


def _records(rows: Rows, plan: Plan, wanted: ReadOptions) -> Iterator[Record | Event]:
    game = plan.game
    scores, faults = np.full(len(rows), math.nan), dict[int, str]()
    if game.name == Breakthrough.name:
        scores, faults = values.scores(rows)
    elif rows.name_of("result"):  # In these games, programs differ on whose win 1-0 is.
        yield Count(f"games of {game} whose column {rows.name_of('result')} is not read", len(rows))
    for column in rows.cells.columns:
        for row, cell in enumerate(as_text(column).to_pylist()):
            if cell and move_lines.BOARD.match(cell.lower()):
                faults[row] = OTHER_START
    players = zip(*(rows.text(name).fill_null("").to_pylist() for name in PLAYERS), strict=True)
    cells = rows.text("moves").fill_null("").to_pylist()
    for row, (cell, names) in enumerate(zip(cells, players, strict=True)):
        line, listed = int(rows.lines[row]), cell.lower().translate(NO_LIST)
        if row in faults:
            yield rows.reject(row, cell, faults[row])
            continue
        if plan.skips_i:
            listed = _GTP_CELL.sub(lambda letter: _AFTER_I[letter[0]], listed)
        is_open = row == len(rows) - 1 and rows.open_ended == rows.name_of("moves")
        reader = _read_words if game.name in (Breakthrough.name, Go.name) else move_lines.read_line
        for item in reader(listed, rows.file, line, is_open, game, wanted):
            if isinstance(item, Record):
                item.score, item.players, item.format = scores[row], Players(*names), _NAME
            yield item


def _read_words(
    listed: str, file: str, line: int, is_open: bool, game: Game, wanted: ReadOptions
) -> Iterator[Record | Event]:
    """As `move_lines.read_line`, for Go and Breakthrough, whose moves are written apart."""
    words, rules = list(filter(None, _WORD.findall(listed))), rules_of(game)
    if len(words) > MAX_MOVES:
        raise text.long_game(file, line)
    if is_open and (reject := move_lines.cut_move(listed, file, line, game)):
        yield reject
        return
    if game.name == Go.name:
        moves = np.array(list(map(rules.named_move, words)), np.int64)
        actions = np.where(moves < 0, NOT_A_MOVE, rules.actions(moves))
    else:
        actions = np.array([_pawn_action(word, game) for word in words], np.int64)
    source = functools.partial(move_lines.source, line, words)
    yield Record(file, game, actions, source, extras=dict(game.unknown_extras), line=line)


def _pawn_action(word: str, game: Game) -> int:
    cells, move = move_lines.cell_numbers(game.size), _PAWN_MOVE.fullmatch(word)
    return game.num_cells * cells[move[1]] + cells[move[2]] if move else NOT_A_MOVE
