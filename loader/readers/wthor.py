"""WTHOR's .wtb: a 16-byte header, then 68 bytes for each Othello game."""

import functools
import math
import struct
from collections.abc import Iterator

import numpy as np

from loader.errors import DataError
from loader.games import Othello
from loader.readers import text
from loader.readers.events import Event
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, ReadOptions, Record

_HEADER = struct.Struct("<4xI4xB3x")  # the number of games, and the board's size or 0
_GAME = np.dtype([("names", "<u2", 3), ("score", "u1"), ("best", "u1"), ("moves", "u1", 60)])
_GAMES_AT_ONCE = 4096

# From a move's byte to its cell. The byte is 10 × number + letter, both counted from 1.
_ACTIONS = np.full(256, NOT_A_MOVE)
_ACTIONS[[10 * number + letter for letter in range(1, 9) for number in range(1, 9)]] = range(64)


def _has_header(head: Head) -> bool:
    """A header starts with the century, year, month and day on which the file was made."""
    data = head.data
    dated = len(data) >= _HEADER.size and data[0] in (19, 20) and 1 <= data[2] <= 12
    return dated and data[12] in (0, 8)


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    """A bad move's "line" is the number of its game."""
    header = stream.read(_HEADER.size)
    if not header:
        return
    if len(header) < _HEADER.size or _HEADER.unpack(header)[1] not in (0, 8):
        raise DataError(f"{name} is not a WTHOR file of 8×8 games. Remove it from the source.")
    stated, _ = _HEADER.unpack(header)
    game = Othello.describe(8)
    count = 0
    while data := stream.read(_GAMES_AT_ONCE * _GAME.itemsize):
        if len(data) % _GAME.itemsize:
            break
        games = np.frombuffer(data, _GAME)
        # Zeros pad a game, so its length is the place of the last byte that is not zero.
        lengths = np.where(games["moves"] > 0, np.arange(1, 61), 0).max(axis=1).tolist()
        rows = zip(games["moves"], lengths, games["score"].tolist(), strict=True)
        for moves, length, discs in rows:
            count += 1
            score = 2 * discs - 64 if discs <= 64 else math.nan  # Black's, with empty cells won.
            source = functools.partial(_source, count, moves)
            yield Record(name, game, _ACTIONS[moves[:length]], source, score, line=count)
    if data or count > stated or (count < stated and not wanted.partial):
        raise DataError(
            f"{name} is damaged or cut short: its size does not fit the {stated:,} games that its "
            "header states. Fetch it again."
        )


def _whole_bytes(data: bytes) -> int:
    """A year's games are few enough for `data` to be the whole file."""
    return (
        len(data) - (len(data) - _HEADER.size) % _GAME.itemsize if len(data) > _HEADER.size else 0
    )


def _source(game: int, moves: np.ndarray, action: int) -> tuple[int, str]:
    number, letter = divmod(int(moves[action]), 10)
    return game, f"{'abcdefgh'[letter - 1]}{number}" if 1 <= letter <= 8 else str(moves[action])


FORMAT = Format("WTHOR (.wtb)", read, _has_header, endings=(".wtb",), whole_bytes=_whole_bytes)
