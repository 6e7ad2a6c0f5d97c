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

from loader.errors import DataError, UsageError
from loader.games import BLACK, WHITE, Game, Gomoku
from loader.games.cells import MAX_SIZE
from loader.hashing import derive_key, hash_all
from loader.readers import text
from loader.readers.events import Count, Event, ParsedGames, Reject, sought
from loader.readers.format import Format, nothing_whole
from loader.readers.records import ReadOptions, left_out
from loader.table.origins import Span, runs_of
from loader.table.policy import policy_columns
from loader.table.positions import Positions, index_dtype, starts_of

MAX_BYTES = 256 << 20  # of a file, and of the arrays that are read from it. Real ones have 20 MB.

_MEMBERS = ("binaryInputNCHWPacked", "policyTargetsNCMove", "globalTargetsNC")
# Columns of globalTargetsNC, which this file calls `facts`.
_WIN, _LOSS, _SEARCH_WIN, _SEARCH_LOSS, _WEIGHT = 0, 1, 16, 17, 25
_WAS_PLAYED = [27, 33]  # Older forks set both, and KataGomo's Gom2024 only the second.
_GAME_ID = slice(41, 47)
_SCORE_AND_KOMI = [3, 47]  # Gomoku leaves them 0.
_TURN, _TURNS_BEFORE = 51, 56  # since the game's first board, and before that board
_FACTS = _TURNS_BEFORE + 1
_ROWS_AT_ONCE = 8192
_NOT_SQUARE = 0  # in place of a board's size
_NO_COLOUR = "Go's rows do not say which colour is to move, so the 17 planes cannot be made of them"
_PASSES = "rows of Gomoku left out, since they follow a pass or a pass is their best move"
_PASS_VISITS = "rows of Gomoku whose visits to the pass were dropped"


def not_wanted(wanted: ReadOptions) -> Count | None:
    """The count for an .npz in a folder that is passed over, as it is without --read-as gomoku."""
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
    data = stream.read(MAX_BYTES + 1)
    if not data:
        return
    packed, visits, facts = _arrays(data, name)
    del data
    frame = math.isqrt(visits.shape[1] - 1)

    def planes(rows: slice | np.ndarray) -> np.ndarray:
        """bool (n, 3, frame, frame), by letter, then number: the board and each side's stones."""
        bits = np.unpackbits(packed[rows], axis=2, count=frame * frame).view(np.bool_)
        return bits.reshape(-1, 3, frame, frame).swapaxes(2, 3)

    if not len(packed):
        return
    starts = range(0, len(packed), _ROWS_AT_ONCE)
    measured = [_measure(planes(slice(start, start + _ROWS_AT_ONCE))) for start in starts]
    sizes, stone_counts, lead, clash = np.concatenate(measured, axis=1)
    if clash.any():
        raise DataError(
            f"{name} is damaged: {clash.sum():,} of its {len(clash):,} rows have stones of both "
            "colours on one cell, or off the board. Remove it from the source."
        )
    # After a pass, the stones no longer say which colour is to move. Go's captures look the same.
    after_pass = _after_a_pass(stone_counts, facts)
    out_of_turn = (lead != 0) & (lead != -1)
    has_score = facts[:, _SCORE_AND_KOMI].any()
    like_go = out_of_turn | after_pass if has_score else out_of_turn & ~after_pass
    if like_go.any():
        raise DataError(
            f"{name} is not Gomoku: in row {like_go.argmax() + 1} the numbers of stones do "
            f"not fit moves in turn. {_NO_COLOUR}: convert the games' .sgfs instead."
        )

    passes = after_pass | (visits[:, -1] > visits[:, :-1].max(1).clip(0))
    for size in np.unique(sizes).tolist():
        rows = np.flatnonzero(sizes == size)
        if size == _NOT_SQUARE:
            if wanted.size:
                yield Count("rows on boards that are not square, left out by --size", len(rows))
            else:
                reason = "the board is not square (--size leaves such out)"
                yield from (Reject(name, row + 1, "", reason) for row in rows.tolist())
            continue
        game = Gomoku.describe(size)
        if not wanted.admits(game):
            yield Count(left_out(game, wanted, "rows").what, len(rows))
            continue
        if passes[rows].any():
            yield Count(_PASSES, int(passes[rows].sum()))
        for part in _whole_games(rows[~passes[rows]], facts):
            framed = visits[part, :-1].reshape(-1, frame, frame).swapaxes(1, 2)
            stones = planes(part)[:, 1:, :size, :size].reshape(len(part), 2, -1)
            counts = framed[:, :size, :size].reshape(len(part), -1)
            yield from _positions(name, game, part, stones, counts, visits[part], facts[part])


def _arrays(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """uint8 (R, 3, bytes) planes, (R, frame² + 1) visits and (R, 57 or more) facts."""
    too_large = DataError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MB. Split it.")
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        found = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if missing := [member for member in _MEMBERS if member not in found]:
            raise DataError(f"{name} does not hold KataGo's rows: it has no {missing[0]}.")
        members = [found[member] for member in _MEMBERS]
        unpacked = sum(member.file_size for member in members)
        text.check_expansion(unpacked, len(data), name)
        if unpacked > MAX_BYTES:
            raise too_large
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise ValueError("NumPy does not compress in this way")
        packed, visits, facts = (
            np.lib.format.read_array(archive.open(member), allow_pickle=False) for member in members
        )
        if not _have_right_shapes(packed, visits, facts):
            raise ValueError("its arrays do not have the shapes of KataGo's")
        if facts.shape[1] < _FACTS:  # The oldest files do not number their turns.
            facts = np.pad(facts, ((0, 0), (0, _FACTS - facts.shape[1])))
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


def _have_right_shapes(packed: np.ndarray, visits: np.ndarray, facts: np.ndarray) -> bool:
    frame = math.isqrt(visits.shape[2] - 1)
    return (
        len(packed) == len(visits) == len(facts)
        and (packed.ndim, visits.ndim, facts.ndim) == (3, 3, 2)
        and packed.dtype == np.uint8
        and visits.dtype.kind in "iuf"
        and facts.dtype.kind == "f"
        and 2 <= frame <= MAX_SIZE
        and packed.shape[1] >= 3
        and packed.shape[2] == math.ceil(frame * frame / 8)
        and visits.shape[2] == frame * frame + 1
        and facts.shape[1] >= _GAME_ID.stop
    )


def _measure(planes: np.ndarray) -> np.ndarray:
    """int64 (4, n), from bool (n, 3, frame, frame).

    The rows are the board's size, the number of stones, the mover's lead in stones, and whether
    any stone is off the board or on a cell with one of the other colour.
    """
    board, mover, opponent = planes.swapaxes(0, 1)
    size = board[:, 0].sum(1)
    line = np.arange(board.shape[1])
    square = np.maximum.outer(line, line) < size[:, None, None]
    is_square = (board == square).all((1, 2))
    clash = ((mover & opponent) | ((mover | opponent) & ~board)).any((1, 2))
    own, other = mover.sum((1, 2)), opponent.sum((1, 2))
    return np.stack([np.where(is_square, size, _NOT_SQUARE), own + other, own - other, clash])


def _after_a_pass(stones: np.ndarray, facts: np.ndarray) -> np.ndarray:
    """bool (R,): the rows whose games have had more turns than the int64 (R,) stones account for.

    A game may begin with stones that no turn placed, so each row is also held against the earliest
    row of its game.
    """
    turns = facts[:, _TURN]
    by_turn = turns.argsort(kind="stable")
    _, firsts, game = np.unique(_game_keys(facts)[by_turn], return_index=True, return_inverse=True)
    earliest = np.empty(len(turns), np.int64)
    earliest[by_turn] = by_turn[firsts[game]]
    turns_since = turns - turns[earliest]
    since_earliest = (turns_since > 0) & (turns_since > stones - stones[earliest])
    return since_earliest | (turns + facts[:, _TURNS_BEFORE] > stones)


def _game_keys(facts: np.ndarray) -> np.ndarray:
    """uint64 (n,): equal for the rows of one game, in whatever files they are."""
    keys = np.zeros(len(facts), np.uint64)
    for words in np.ascontiguousarray(facts[:, _GAME_ID].T, np.float32).view(np.uint32):
        keys = hash_all(keys + words, derive_key("KataGo game"))
    return keys


def _whole_games(rows: np.ndarray, facts: np.ndarray) -> list[np.ndarray]:
    """The rows in parts that suit memory, cut only where a game ends."""
    if not len(rows):
        return []
    keys = _game_keys(facts[rows])
    starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    is_first_in_its_part = np.diff(starts // _ROWS_AT_ONCE, prepend=0) > 0
    return np.split(rows, starts[is_first_in_its_part])


def _stones_in_turn(stones: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """From bool (n, 2, N·N): each row's number of stones, and all rows' cells, end to end.

    The order of play is unknown. The colours only have to alternate, ending with the opponent's.
    """
    per_side = stones.sum(2)  # (n, 2)
    count = per_side.sum(1)
    row, side, cell = np.nonzero(stones)
    side_start = np.cumsum(per_side) - per_side.ravel()
    within_side = np.arange(len(row)) - np.repeat(side_start, per_side.ravel())
    is_white = side ^ (count[row] % 2)  # With an odd count, the mover is White.
    row_start = starts_of(count)
    cells: np.ndarray = np.empty(len(row), dtype)
    cells[row_start[row] + 2 * within_side + is_white] = cell
    return count, cells


def _positions(
    name: str,
    game: Game,
    rows: np.ndarray,
    stones: np.ndarray,
    counts: np.ndarray,
    visits: np.ndarray,
    facts: np.ndarray,
) -> Iterator[Event]:
    """The positions of n rows, and a reject for each bad one.

    Args:
        rows: int64 (n,): their numbers in the file.
        stones: bool (n, 2, N·N): the mover's and the opponent's.
        counts: (n, N·N): the visits to each of the board's cells.
        visits: (n, frame² + 1): all visits, even those off the board, with a pass last.
        facts: (n, 57 or more).
    """
    value = facts[:, _SEARCH_WIN] - facts[:, _SEARCH_LOSS]
    result = facts[:, _WIN] - facts[:, _LOSS]
    weight = facts[:, _WEIGHT]
    empty_cells_visited = (np.where(stones.any(1), 0, counts) > 0).sum(1)
    all_visited = np.count_nonzero(visits[:, :-1], axis=1)
    is_finite = np.isfinite(counts).all(1) & np.isfinite(result + weight)
    is_in_range = (abs(value) <= 1.001) & (weight >= 0)
    faults = {
        "it has no visits": ~counts.any(1),
        "it has visits that no empty cell can have": empty_cells_visited != all_visited,
        "a value in it is NaN or out of range": ~(is_finite & is_in_range),
    }
    good = np.ones(len(rows), np.bool_)
    for reason, wrong in faults.items():
        yield from (Reject(name, row + 1, "", reason) for row in rows[good & wrong].tolist())
        good &= ~wrong
    if not good.any():
        return
    if dropped := np.count_nonzero(visits[good, -1]):
        yield Count(_PASS_VISITS, int(dropped))
    rows, stones, counts, facts = rows[good], stones[good], counts[good], facts[good]
    value, result, weight = value[good], result[good], weight[good]

    count, cells = _stones_in_turn(stones, index_dtype(game.num_cells))
    was_played = facts[:, _WAS_PLAYED].any(1)
    columns = {
        "count": count.astype(index_dtype(count.max())),
        "cells": cells,
        "depth": np.zeros(len(rows), np.uint8),
        "move": counts.argmax(1).astype(index_dtype(game.num_moves)),
        "to_play": np.where(count % 2, WHITE, BLACK).astype(np.int8),
        "outcome": np.where(was_played, np.sign(result), 0).astype(np.int8),
        "has_outcome": was_played,
        "value": value.clip(-1, 1).astype(np.float32),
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
    yield from sought(FORMAT.name, ["outcome"], table)


FORMAT = Format(
    "KataGo's rows of Gomoku (.npz)",
    read,
    lambda head: False,
    endings=(".npz",),
    whole_bytes=nothing_whole,
)
