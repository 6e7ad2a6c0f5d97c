"""PlayOK's Gomoku: PGN, in which the words `white`, `black` and `--` are choices of colour.

Its tags and its result go by seat. The first seat is called Black, though the swap opening may
give it the white stones.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from loader.games import BLACK, Gomoku
from loader.games.cells import MAX_SIZE
from loader.games.gomoku import Rule
from loader.readers import pgn, text
from loader.readers.events import Count, Event
from loader.readers.format import Format, Head
from loader.readers.move_lines import cell_numbers, cut_move
from loader.readers.pgn_tags import whole_pgn_bytes
from loader.readers.records import NOT_A_MOVE, ReadOptions, Record
from loader.table.origins import Players

_TAG = re.compile(r'\[GameType\s++"++61\b', re.IGNORECASE)
_GAME_TYPE = re.compile(r"61(?:,\s*+(\d\d?)\b.*)?", re.ASCII)  # Gomoku, and the board's size
_COLOURS = ("black", "white")
_CHOICES = (3, 6)  # the places among the words at which a colour may be chosen
_SWAPS = {(3, "black"), (6, "white")}


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    for found in pgn.games_in(stream, name):
        kind = _GAME_TYPE.fullmatch(found.tag("gametype") or "61")
        size = int(kind[1] or Gomoku.usual_size) if kind else 0
        if not 5 <= size <= MAX_SIZE:
            yield Count("PlayOK games passed over, since their GameType is not Gomoku's")
            continue
        moves = [(line, word) for line, word in found.moves if word not in (*_COLOURS, "--")]
        game = Gomoku.describe(size)
        if found.is_open and moves and (cut := cut_move(moves[-1][1], name, moves[-1][0], game)):
            yield cut
            moves.pop()
        choices = {(at, word) for at, (_, word) in enumerate(found.moves) if word in _COLOURS}
        score = BLACK * found.lead()
        seats = found.players
        if len(choices) > 1 or any(at not in _CHOICES for at, _ in choices):
            score, players = math.nan, Players()  # In this opening, the seats' colours are unknown.
        elif choices & _SWAPS:
            score = -score
            players = Players(seats.white, seats.black, seats.white_rank, seats.black_rank)
        else:
            players = seats
        cells = cell_numbers(size)
        yield Record(
            name,
            game,
            [cells.get(move, NOT_A_MOVE) for _, move in moves],
            source=moves.__getitem__,
            score=score,
            extras={"rule": np.uint8(Rule.UNKNOWN)},
            line=found.line,
            players=players,
            tag=found.tag,
        )


def _is_playok(head: Head) -> bool:
    return bool(_TAG.search(head.text))


FORMAT = Format(
    "PlayOK's Gomoku",
    read,
    _is_playok,
    shared_endings=(".pgn", ".txt"),
    whole_bytes=whole_pgn_bytes,
)
