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

from loader.games import Chess, rules_of
from loader.games.chess import STATE
from loader.games.chess_fen import FAULT_REASONS, Fault, Starts, parse_fens
from loader.games.rules import Replay, Replays
from loader.hashing import derive_key, hash_all
from loader.readers.events import CUT_MOVE, Count, Event, ParsedGames, constant, sought
from loader.readers.facts import Fact
from loader.readers.records import ReadOptions
from loader.readers.tables import values
from loader.readers.tables.rows import NOTHING, Rows, plain
from loader.table.origins import Span
from loader.table.positions import Positions
from loader.table.replays import positions_of_joined

GAME = Chess.describe(8)

_VARIANTS = "positions of Chess960 and other variants of chess passed over"
_ORDINARY = (*NOTHING, "standard", "chess", "normal", "classical", "fromposition")
_NO_LABEL = (*NOTHING, "", "0000")  # The last is UCI's, for a position with no legal move.
# After any bracket of a list, and any move number.
_FIRST_MOVE = r"""^[\[\s'"]*(?:\d+\s*\.[.\s]*)?(?P<move>[^\s,;'"\]]*)"""
_NOT_PLAIN = r"^[1-9]|[^\w=+#-]"
_RUN_STARTS = np.arange(1 << 17) ** 3 // 4096  # A file has 16 × the cube root of its rows of them.
_LONGEST_STEP = 127  # lines, in a `Span`


def read(rows: Rows, wanted: ReadOptions) -> Iterator[Event]:
    fens = rows.text("fen").fill_null("")
    bounds = np.frombuffer(fens.buffers()[1], np.int64)[fens.offset :][: len(fens) + 1]
    starts = parse_fens(memoryview(fens.buffers()[2] or b"").toreadonly(), bounds.copy())
    is_variant = (starts.faults == Fault.CHESS960) | _states_a_variant(rows)
    is_kept = rows.is_read & ~is_variant
    words, moves, has_move = _labels(rows, starts, is_kept & (starts.faults == Fault.NO))

    scores, faults = values.scores(rows)
    for row in np.flatnonzero(has_move & (moves < 0)).tolist():
        faults[row] = f"{words[row].as_py()[:20]} is not one legal move there, in SAN or UCI"
    for row in np.flatnonzero(starts.faults).tolist():
        faults[row] = f"the FEN {FAULT_REASONS[starts.faults[row]]}"
    if cut := _cut_short(rows, fens[-1].as_py(), words[-1].as_py()):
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
    table = _positions(starts, kept, np.maximum(moves, 0), scores)
    if not has_move[kept].all():
        flags = has_move[kept] if has_move[kept].any() else constant(False, np.bool_)
        table = table.with_columns(has_move=flags)
    if rows.name_of("outcome"):
        table = _with_exported_outcomes(table, rows.take(kept))
    elif rows.name_of("result"):
        yield from sought("tables of chess positions", ["outcome"], table)
    parsed = _in_runs(table, rows, kept)
    if "ply" in wanted.facts:  # A span cannot hold it, since the rows are not one game's.
        plies = starts.plies[kept].astype(np.int64)
        parsed = dataclasses.replace(parsed, facts={"ply": Fact(plies, plies >= 0)})
    yield parsed


def _states_a_variant(rows: Rows) -> np.ndarray:
    """bool (n,)."""
    coded = rows.text("variant").fill_null("chess").dictionary_encode()
    is_other = [plain(name) not in _ORDINARY for name in coded.dictionary.to_pylist()]
    return np.asarray(np.array(is_other, np.bool_)[np.array(coded.indices)])


def _labels(
    rows: Rows, starts: Starts, is_sound: np.ndarray
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Each row's label as it is written, its int64 number or −1, and whether it has one."""
    cells = rows.text("move").fill_null("")
    words = pc.list_element(pc.split_pattern(cells, " ", max_splits=1), 0)
    coded, rules = words.dictionary_encode(), rules_of(GAME)
    if pc.match_substring_regex(coded.dictionary, _NOT_PLAIN).true_count:  # This way is slower.
        words = pc.struct_field(pc.extract_regex(cells, _FIRST_MOVE), "move")
        coded = words.dictionary_encode()
    names, index = coded.dictionary.to_pylist(), np.array(coded.indices)
    has_move = np.array([name.lower() not in _NO_LABEL for name in names])[index]
    at = np.flatnonzero(is_sound & has_move)
    actions = np.array(list(map(rules.named_move, names)), np.int64)[index[at]]
    to_play, state = _state(starts.states)
    # The rows stand in for the turns of a game, of which `moves_at` needs only the positions.
    turns = Replay(starts.boards, to_play, actions, 0, 0, starts.boards[0], columns=state)
    moves = np.full(len(rows), -1)
    moves[at] = rules.moves_at(turns, at, actions)
    return words, moves, has_move


def _state(states: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """`to_play` and the columns of `STATE`, from int16 (n, 4) `Starts.states`."""
    to_play, *stated = states.T
    named = zip(STATE.items(), [*stated, np.zeros(len(states))], strict=True)  # no repetitions
    return to_play.astype(np.int8), {name: each.astype(dtype) for (name, dtype), each in named}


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
    """Each of the int64 (m,) rows `kept` is taken as a game of one turn."""
    to_play, state = _state(starts.states[kept])
    lengths, unknown = np.ones(len(kept), np.int64), np.full(len(kept), np.nan)
    turns = Replays(starts.boards[kept], to_play, moves[kept], state, lengths, unknown)
    return positions_of_joined(GAME, turns, scores[kept]).keep_scratch()


def _with_exported_outcomes(table: Positions, rows: Rows) -> Positions:
    """Our export has them for the mover, and those from a `Writer` may be fractions."""
    stated, _ = values.fact_of(rows, "outcome")
    if not isinstance(stated.values, np.ndarray):
        return table
    outcomes = np.where(stated.is_known, stated.values, 0)
    dtype = np.int8 if np.isin(outcomes, (-1, 0, 1)).all() else np.float32
    return table.with_columns(outcome=outcomes.astype(dtype), has_outcome=stated.is_known)


def _in_runs(table: Positions, rows: Rows, kept: np.ndarray) -> ParsedGames:
    """A run ends only where the FEN changes, or with its block."""
    numbers = rows.first + np.arange(len(rows))
    first_of_fen = np.maximum.accumulate(numbers * np.asarray(values.is_first(rows).values))
    is_start = np.diff(_RUN_STARTS.searchsorted(first_of_fen[kept], "right"), prepend=-1) != 0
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
