"""KataGo's training rows (.npz), as its Gomoku forks write them.

A row has the stones, the search's visits and its value, but neither the move played nor any earlier
board. Its cells are numbered down the columns of ours, in a frame that may exceed the board.
"""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np

from loader.dataset.origins import Span, runs_of
from loader.dataset.policy import policy_columns
from loader.dataset.table import Positions, index_dtype
from loader.errors import DataError, UsageError
from loader.games import BLACK, WHITE, Game, Gomoku
from loader.games.cells import MAX_SIZE
from loader.hashing import derive_key, hash_all
from loader.readers import text
from loader.readers.events import Count, Event, ParsedGames, Reject
from loader.readers.format import Format
from loader.readers.records import ReadOptions, left_out

MAX_BYTES = 256 << 20  # of a file, and of the arrays that are read from it. Real ones have 20 MB.

_MEMBERS = ("binaryInputNCHWPacked", "policyTargetsNCMove", "globalTargetsNC")
_WIN, _LOSS, _SEARCH_WIN, _SEARCH_LOSS, _WEIGHT, _WAS_PLAYED = 0, 1, 16, 17, 25, 27
_GAME_ID = slice(41, 47)
_ROWS_AT_ONCE = 8192
_NO_COLOUR = "Go's rows do not say which colour is to move, so the 17 planes cannot be made of them"


def not_wanted(wanted: ReadOptions) -> Count | None:
    """For such a file in a folder, which may well hold the same games as .sgfs."""
    if wanted.read_as == Gomoku.name:
        return None
    return Count(
        f".npz files passed over (if they are Gomoku, give --read-as gomoku; {_NO_COLOUR})"
    )


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    """A row's "line" is its number."""
    if wanted.read_as != Gomoku.name:
        raise UsageError(
            f"{name} does not name its game. If it is Gomoku, give --read-as gomoku. "
            f"{_NO_COLOUR}: convert the .sgfs instead."
        )
    if not (data := stream.read(MAX_BYTES + 1)):
        return
    packed, visits, facts = _arrays(data, name)
    del data
    parts = range(0, len(packed), _ROWS_AT_ONCE)
    frame = math.isqrt(visits.shape[1] - 1)

    def planes(rows: slice | np.ndarray) -> np.ndarray:
        """bool (n, 3, frame, frame), by letter, then number: the board and each side's stones."""
        bits = np.unpackbits(packed[rows], axis=2, count=frame * frame).view(np.bool_)
        return bits.reshape(-1, 3, frame, frame).swapaxes(2, 3)

    measured = [_measure(planes(slice(start, start + _ROWS_AT_ONCE))) for start in parts]
    size, lead, clash = np.concatenate(measured or [np.empty((3, 0), int)], axis=1)
    if clash.any():
        raise DataError(
            f"{name} is damaged: {clash.sum():,} of its {len(clash):,} rows have stones of both "
            "colours on one cell, or off the board. Remove it from the source."
        )
    if ((lead != 0) & (lead != -1)).any():
        raise DataError(
            f"{name} is not Gomoku: in row {((lead != 0) & (lead != -1)).argmax() + 1} the numbers "
            f"of stones do not fit moves in turn. {_NO_COLOUR}: convert the games' .sgfs instead."
        )

    for side in np.unique(size).tolist():
        rows = np.flatnonzero(size == side)
        if not side and wanted.size:
            yield Count("rows on boards that are not square, left out by --size", len(rows))
        elif not side:
            reason = "the board is not square (--size leaves such out)"
            yield from (Reject(name, row + 1, "", reason) for row in rows.tolist())
        elif not wanted.admits(Gomoku.describe(side)):
            yield Count(
                left_out(Gomoku.describe(side), wanted).what.replace("games", "rows", 1), len(rows)
            )
        else:
            for part in _whole_games(rows, facts):
                framed = visits[part, :-1].reshape(-1, frame, frame).swapaxes(1, 2)
                stones = planes(part)[:, 1:, :side, :side].reshape(len(part), 2, -1)
                counts = framed[:, :side, :side].reshape(len(part), -1)
                yield from _positions(
                    name, Gomoku.describe(side), part, stones, counts, visits[part], facts[part]
                )


def _arrays(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """uint8 (R, 3, bytes) planes, (R, frame² + 1) visits and (R, 47 or more) facts."""
    too_large = DataError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MB. Split it.")
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        found = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if missing := [member for member in _MEMBERS if member not in found]:
            raise DataError(f"{name} does not hold KataGo's rows: it has no {missing[0]}.")
        members = [found[member] for member in _MEMBERS]
        text.check_expansion(unpacked := sum(m.file_size for m in members), len(data), name)
        if unpacked > MAX_BYTES:
            raise too_large
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise ValueError("NumPy does not compress in this way")
        packed, visits, facts = (
            np.lib.format.read_array(archive.open(member), allow_pickle=False) for member in members
        )
        frame = math.isqrt(visits.shape[2] - 1)
        if not (
            len(packed) == len(visits) == len(facts)
            and (packed.dtype, packed.ndim, visits.ndim, facts.ndim) == (np.uint8, 3, 3, 2)
            and (visits.dtype.kind in "iuf" and facts.dtype.kind == "f")
            and (packed.shape[1] >= 3 and facts.shape[1] >= _GAME_ID.stop)
            and (2 <= frame <= MAX_SIZE and visits.shape[2] == frame * frame + 1)
            and packed.shape[2] == -(-frame * frame // 8)
        ):
            raise ValueError("its arrays do not have the shapes of KataGo's")
        return packed[:, :3], visits[:, 0], facts
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        IndexError,
        EOFError,
        MemoryError,
        RuntimeError,
    ) as error:
        raise DataError(f"{name} is damaged or cut short ({error}). Fetch it again.") from error


def _measure(planes: np.ndarray) -> np.ndarray:
    """int64 (3, n): the board's size or 0, the mover's lead in stones, and whether any clash."""
    board, mover, opponent = planes.swapaxes(0, 1)
    size, line = board[:, 0].sum(1), np.arange(board.shape[1])
    square = np.maximum.outer(line, line) < size[:, None, None]
    clash = (mover & opponent | (mover | opponent) & ~board).any((1, 2))
    lead = mover.sum((1, 2)) - opponent.sum((1, 2))
    return np.stack([size * (board == square).all((1, 2)), lead, clash])


def _game_keys(facts: np.ndarray) -> np.ndarray:
    """uint64 (n,): equal for the rows of one game, in whatever files they are."""
    keys = np.zeros(len(facts), np.uint64)
    for words in np.ascontiguousarray(facts[:, _GAME_ID].T, np.float32).view(np.uint32):
        keys = hash_all(keys + words, derive_key("KataGo game"))
    return keys


def _whole_games(rows: np.ndarray, facts: np.ndarray) -> list[np.ndarray]:
    """The rows in parts that suit memory, cut only where a game ends."""
    keys = _game_keys(facts[rows])
    starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return np.split(rows, starts[np.diff(starts // _ROWS_AT_ONCE, prepend=0) > 0])


def _positions(
    name: str,
    game: Game,
    rows: np.ndarray,
    stones: np.ndarray,
    counts: np.ndarray,
    visits: np.ndarray,
    facts: np.ndarray,
) -> Iterator[Event]:
    """`stones` is bool (n, 2, N·N), and `counts` is the (n, N·N) `visits` that are on the board."""
    value, weight = facts[:, _SEARCH_WIN] - facts[:, _SEARCH_LOSS], facts[:, _WEIGHT]
    result = facts[:, _WIN] - facts[:, _LOSS]
    faults = {
        "it has no visits, or some for a pass": ~counts.any(1) | (visits[:, -1] != 0),
        "it has visits that no empty cell can have": (np.where(stones.any(1), 0, counts) > 0).sum(1)
        != np.count_nonzero(visits, axis=1),
        "a value in it is NaN or out of range": ~(
            np.isfinite(counts).all(1)
            & np.isfinite(result + weight)
            & (abs(value) <= 1.001)
            & (weight >= 0)
        ),
    }
    good = np.ones(len(rows), np.bool_)
    for reason, wrong in faults.items():
        yield from (Reject(name, row + 1, "", reason) for row in rows[good & wrong].tolist())
        good &= ~wrong
    if not good.any():
        return
    rows, stones, counts, facts = rows[good], stones[good], counts[good], facts[good]

    weight, each = weight[good], stones.sum(2)
    count, dtype = each.sum(1), index_dtype(game.num_cells)
    # The order of play is unknown. The colours only have to alternate, ending with the opponent's.
    row, side, cell = np.nonzero(stones)
    number = np.arange(len(row)) - np.repeat(np.cumsum(each) - each.ravel(), each.ravel())
    cells = np.empty(len(row), dtype)
    cells[(np.cumsum(count) - count)[row] + 2 * number + (side ^ count[row] % 2)] = cell
    was_played = facts[:, _WAS_PLAYED] != 0
    columns = {
        "count": count.astype(index_dtype(count.max())),
        "cells": cells,
        "depth": np.zeros(len(rows), np.uint8),
        "move": counts.argmax(1).astype(index_dtype(game.num_moves)),
        "to_play": np.where(count % 2, WHITE, BLACK).astype(np.int8),
        "outcome": (np.sign(result[good]) * was_played).astype(np.int8),
        "has_outcome": was_played,
        "value": value[good].clip(-1, 1).astype(np.float32),
        "has_value": np.array(True),
        "weight": np.array(weight[0] if (weight == weight[0]).all() else weight, np.float32),
        **{extra: np.array(unknown) for extra, unknown in game.unknown_extras.items()},
    }
    keys = _game_keys(facts)
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    spans = [
        Span(size, name, first + 1, 1)
        for of_game in np.split(rows, starts[1:])
        for first, size in runs_of(of_game)
    ]
    table = Positions(columns | policy_columns(counts))
    parsed = ParsedGames.whole_games(game, table, np.diff(starts, append=len(rows)), spans)
    parsed.digests[:, 0] = keys[starts]  # A game that spans two files is held out whole.
    yield parsed


FORMAT = Format("KataGo's rows of Gomoku (.npz)", read, lambda head: False, endings=(".npz",))
