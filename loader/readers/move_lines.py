"""One game a line: Gomoku as `h8_i9_i7`, and Othello transcripts as `f5d6c3`."""

import functools
import re
from collections.abc import Iterator

import numpy as np

from loader.games import Game, Gomoku, Othello
from loader.games.game import cell_name
from loader.games.gomoku import Rule
from loader.readers import divided, text
from loader.readers.events import HEADING, Count, Event
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, GameFilter, Record

_GOMOKU_LINE = re.compile(r"[a-z]\d\d?(\s*_\s*[a-z]\d\d?)+", re.IGNORECASE)
_OTHELLO_LINE = re.compile(r"(d3|c4|f5|e6)(\s*[a-h][1-8]){2}", re.IGNORECASE)
OTHELLO_PASSES = ("pa", "ps", "pass", "--")

_TOKEN = re.compile(r"[a-z]\d+|pass|p[as]|--|[^\s_,;\"]+", re.ASCII)
_HOLDS_MOVES = re.compile(r"^[a-z]\d+$|[a-z]\d+[\s_]*[a-z]\d", re.ASCII)
_FINAL_SCORE = re.compile(r"[\s,;\"]+[-+]?\d+([-:]\d+)?$")
_MAX_HEADINGS = 5


@functools.cache
def cell_numbers(size: int) -> dict[str, int]:
    return {cell_name(cell, size): cell for cell in range(size * size)}


def read_gomoku(stream: text.Stream, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
    """Such lines state neither the board's size, nor the rule, nor the result."""
    game = Gomoku(wanted.size or 15)
    for record in _read(stream, name, game):
        if isinstance(record, Record) and wanted.admits(game):
            yield Count(f"lines of moves, which name no board, read as {game}")
            record.extras["rule"] = np.uint8(Rule.UNKNOWN)
        yield record


def read_othello(stream: text.Stream, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
    return _read(stream, name, Othello(8))


def _read(stream: text.Stream, name: str, game: Game) -> Iterator[Record | Event]:
    cells, headings = cell_numbers(game.size), 0
    for number, line in text.lines(stream, name):
        line = line.lower()
        if headings < _MAX_HEADINGS and not (
            _HOLDS_MOVES.search(line) or len(re.findall(r"[a-z]\d", line)) > 3
        ):
            headings += 1
            yield HEADING
            continue
        headings = _MAX_HEADINGS
        if isinstance(game, Othello):
            moves = [
                m for m in _TOKEN.findall(_FINAL_SCORE.sub("", line)) if m not in OTHELLO_PASSES
            ]
        else:
            moves = _TOKEN.findall(line)
        actions = [cells.get(move, NOT_A_MOVE) for move in moves]
        yield Record(name, game, actions, functools.partial(_source, number, moves))


def _source(line: int, moves: list[str], action: int) -> tuple[int, str]:
    return line, moves[action]


def _is_gomoku(head: Head) -> bool:
    return any(map(_GOMOKU_LINE.match, head.lines)) and not divided.has_labels(head)


def _is_othello(head: Head) -> bool:
    fits = head.expected == Othello.name or any(map(_OTHELLO_LINE.match, head.lines))
    return fits and not divided.has_labels(head)


GOMOKU = Format(read_gomoku, _is_gomoku, shared_endings=(".txt",))
OTHELLO = Format(read_othello, _is_othello, shared_endings=(".txt",))
