"""Tables with a chess position in each row: a FEN, and perhaps its label and its game's result.

The driver keeps some hundred bytes for each game, so a row cannot be one. A *run* of neighbouring
rows counts as a game instead. Runs are short at the start of a file, so that a small table can be
held out, and grow, so that a large one has few.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader.compiled import kernel
from loader.games import Chess, rules_of
from loader.games.chess import STATE, final_scores
from loader.games.chess_fen import FAULT_REASONS, Fault, Starts, parse_fens, position_in
from loader.games.chess_moves import NOT_A_MOVE, find_move, move_number, parse_move
from loader.hashing import derive_key, hash_all
from loader.readers.chess_pgn import NAMES_OF_CHESS
from loader.readers.events import CUT_MOVE, Count, Event, ParsedGames, constant, sought
from loader.readers.facts import Fact
from loader.readers.records import OVERRULED, ReadOptions
from loader.readers.tables import values
from loader.readers.tables.rows import NOTHING, Rows, as_bytes, plain
from loader.table.origins import Span
from loader.table.positions import Positions

GAME = Chess.describe(8)

_VARIANTS = "positions of Chess960 and other variants of chess passed over"
_ORDINARY = (*NOTHING, *NAMES_OF_CHESS)
_NO_LABEL = (*NOTHING, "", "0000")  # The last is UCI's, for a position with no legal move.
# After any bracket of a list, and any move number.
_FIRST_MOVE = r"""^[\[\s'"]*(?:\d+\s*\.[.\s]*)?(?P<move>[^\s,;'"\]]*)"""
_NONE = -9  # in place of a move, for a position with no label
_SPACE = ord(" ")
_RUN_STARTS = np.arange(1 << 17) ** 3 // 4096  # A file has 16 × the cube root of its rows of them.
_ALIKE_CELLS = 10  # Five half-moves fill or empty at most so many, apart from castling.
_LONGEST_STEP = 127  # lines, in a `Span`


def read(rows: Rows, wanted: ReadOptions) -> Iterator[Event]:
    fens = rows.text("fen").fill_null("")
    starts = parse_fens(*as_bytes(fens))
    is_variant = (starts.faults == Fault.CHESS960) | _states_a_variant(rows)
    is_kept = rows.is_read & ~is_variant
    labels = rows.text("move").fill_null("")
    moves = _labels(labels, starts)
    has_move = moves != _NONE

    scores, faults = values.scores(rows)
    for row in np.flatnonzero(moves == NOT_A_MOVE).tolist():
        faults[row] = f"{labels[row].as_py()[:20]} is not one legal move there, in SAN or UCI"
    for row in np.flatnonzero(starts.faults).tolist():
        faults[row] = f"the FEN {FAULT_REASONS[starts.faults[row]]}"
    if cut := _cut_short(rows, fens[-1].as_py(), labels[-1].as_py()):
        faults[len(rows) - 1] = cut
    for row in sorted(faults):
        if is_kept[row]:
            is_kept[row] = False
            yield rows.reject(row, fens[row].as_py(), faults[row])
    if is_variant.any():
        yield Count(_VARIANTS, int(is_variant.sum()))
    if not is_kept.any():
        return

    kept = np.flatnonzero(is_kept)
    if rows.name_of("result"):  # As in PGN, a mate or a stalemate overrules it.
        ended = final_scores(starts.boards[kept], starts.states[kept], moves[kept])
        yield Count(OVERRULED.what, int((abs(ended - scores[kept]) > 0).sum()))
        scores[kept] = np.where(np.isnan(ended), scores[kept], ended)
    table = _positions(starts, kept, moves, scores)
    if not has_move[kept].all():
        flags = has_move[kept] if has_move[kept].any() else constant(False, np.bool_)
        table = table.with_columns(has_move=flags)
    if rows.name_of("outcome"):
        table = _with_exported_outcomes(table, rows.take(kept))
    elif rows.name_of("result"):
        yield from sought("tables of chess positions", ["outcome"], table)
    parsed = _in_runs(table, rows, starts, kept)
    if "ply" in wanted.facts:  # A span cannot hold it, since the rows are not one game's.
        plies = starts.plies[kept].astype(np.int64)
        parsed = dataclasses.replace(parsed, facts={"ply": Fact(plies, plies >= 0)})
    yield parsed


def _states_a_variant(rows: Rows) -> np.ndarray:
    """bool (n,)."""
    if not rows.name_of("variant"):
        return np.zeros(len(rows), np.bool_)
    coded = rows.text("variant").fill_null("chess").dictionary_encode()
    is_other = [plain(name) not in _ORDINARY for name in coded.dictionary.to_pylist()]
    return np.asarray(np.array(is_other, np.bool_)[np.array(coded.indices)])


def _labels(cells: pa.Array, starts: Starts) -> np.ndarray:
    """int64 (n,): the number of each cell's first move, `NOT_A_MOVE` or `_NONE`."""
    text, bounds = as_bytes(cells)
    moves = _parse_first_words(np.frombuffer(text, np.uint8), bounds)
    odd = np.flatnonzero(moves == NOT_A_MOVE)
    words = pc.struct_field(pc.extract_regex(cells.take(odd), _FIRST_MOVE), "move").to_pylist()
    named_move = rules_of(GAME).named_move
    moves[odd] = [_NONE if word.lower() in _NO_LABEL else named_move(word) for word in words]
    moves[starts.faults != Fault.NO] = NOT_A_MOVE
    _find_moves(starts.boards, starts.pieces, np.ascontiguousarray(starts.states), moves)
    return np.asarray(moves)


@kernel
def _parse_first_words(text: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    actions = np.full(len(bounds) - 1, _NONE)
    for row in range(len(actions)):
        start = end = bounds[row]
        while end < bounds[row + 1] and text[end] != _SPACE:
            end += 1
        if end > start:
            actions[row] = parse_move(text[start:end], end - start)
    return actions


@kernel
def _find_moves(
    boards: np.ndarray, pieces: np.ndarray, states: np.ndarray, moves: np.ndarray
) -> None:
    """Replace each action in `moves` by its number."""
    for row in range(len(moves)):
        if moves[row] >= 0:
            side, rights = np.int64(states[row, 0]), np.int64(states[row, 1])
            position = position_in(pieces, row, side, rights, np.int64(states[row, 2]))
            start, end, promotion = find_move(position, boards[row], moves[row])
            moves[row] = move_number(start, end, promotion, side) if start >= 0 else NOT_A_MOVE


def _cut_short(rows: Rows, fen: str, label: str) -> str | None:
    """Why the last row may be only the start of one, if that would change its sample."""
    if not rows.open_ended:
        return None
    if rows.open_ended == rows.name_of("move") and label.upper() in ("", "O-O", "0-0"):
        return CUT_MOVE
    if rows.open_ended == rows.name_of("fen") and len(fen.split()) < 4:
        return CUT_MOVE.replace("move", "FEN")
    return None


def _positions(
    starts: Starts, kept: np.ndarray, moves: np.ndarray, scores: np.ndarray
) -> Positions:
    """The int64 (m,) rows `kept`, in `ChangesLayout` with no earlier boards."""
    to_play, *stated = starts.states[kept].T
    zeros, scores = np.zeros(len(kept), np.uint8), scores[kept]
    state = zip(STATE.items(), [*stated, zeros], strict=True)  # No repetition is known.
    columns = {
        "count": zeros.astype(np.uint16),
        "cells": np.empty(0, np.uint16),
        "depth": zeros,
        "board": starts.pieces.take(kept, axis=0).view(np.uint8),
        "move": np.maximum(moves[kept], 0).astype(np.uint16),
        "to_play": to_play.astype(np.int8),
        "outcome": (np.nan_to_num(scores) * to_play).astype(np.int8),
        "has_outcome": ~np.isnan(scores),
    }
    return Positions(columns | {name: each.astype(dtype) for (name, dtype), each in state})


def _with_exported_outcomes(table: Positions, rows: Rows) -> Positions:
    """Our export has them for the mover, and those from a `Writer` may be fractions."""
    stated, _ = values.fact_of(rows, "outcome")
    if not isinstance(stated.values, np.ndarray):
        return table
    outcomes = np.where(stated.is_known, stated.values, 0)
    dtype = np.int8 if np.isin(outcomes, (-1, 0, 1)).all() else np.float32
    return table.with_columns(outcome=outcomes.astype(dtype), has_outcome=stated.is_known)


def _in_runs(table: Positions, rows: Rows, fens: Starts, kept: np.ndarray) -> ParsedGames:
    """A run ends only with its block, or between two boards that are unlikely to be of one game."""
    numbers = rows.first + np.arange(len(rows))
    occupied = np.bitwise_or.reduce(fens.pieces, axis=1)[kept]
    is_unlike = np.bitwise_count((occupied ^ np.roll(occupied, 1)).view(np.uint64)) > _ALIKE_CELLS
    is_unlike[0] = True
    first_of_game = np.maximum.accumulate(numbers[kept] * is_unlike)
    is_start = np.diff(_RUN_STARTS.searchsorted(first_of_game, "right"), prepend=-1) != 0
    starts = np.flatnonzero(is_start)

    # A span's lines are evenly spaced, so a bad row or a stray blank line ends it.
    lines = rows.lines[kept]
    steps = np.diff(lines, prepend=lines[0] - 1)
    step = min(int(np.median(steps)), _LONGEST_STEP)
    firsts = np.flatnonzero(is_start | (steps != step))
    sized = zip(np.diff(firsts, append=len(kept)).tolist(), lines[firsts].tolist(), strict=True)
    spans = [Span(size, rows.file, line, step) for size, line in sized]
    parsed = ParsedGames.whole_games(GAME, table, np.diff(starts, append=len(kept)), spans)
    # A run is then an exact copy only of one at the same place in another file.
    parsed.digests[:, 1] += hash_all(numbers[kept[starts]], derive_key("row"))
    return parsed
