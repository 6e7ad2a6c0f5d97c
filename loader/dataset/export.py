"""Writing a dataset in forms that other tools read: one record a position, or Parquet."""

import contextlib
import functools
import io
import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loader import progress
from loader.dataset import tar
from loader.dataset.blocks import CONTENTS
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import Tracer
from loader.dataset.widths import bytes_of, target_bytes
from loader.errors import LoaderError, MissingError, UsageError
from loader.games import BLACK, WHITE, Game, rules_of
from loader.storage import DiskPath, WritablePath
from loader.table.layouts import boards, known_boards
from loader.table.legal import legal_mask
from loader.table.observations import observed
from loader.table.origins import UNKNOWN_PLY
from loader.table.policy import dense_policy
from loader.table.positions import Positions
from loader.table.schema import (
    HISTORY_LENGTH,
    INPUTS,
    NO_LABEL,
    TARGETS,
    column,
    is_flag,
    joined_types,
    served_dtype,
    served_name,
)
from loader.table.turning import renumbered
from loader.table.unknown import is_stated

_BLOCKS_A_PARQUET = 32
_SMALL_BLOCK = 1024  # positions
_BLOCK_BYTES = 16 << 20  # of the labels and extras that are made dense at once
_PARQUET_BYTES = 128 << 20  # of stored columns, in one file


class Block(NamedTuple):
    split: str
    first: int  # the index of its first position
    table: Positions  # with the scratch column `ply`


def export(snapshot: Snapshot, out: WritablePath, form: str, shown: bool) -> int:
    """Write a folder of files, or one file if `out` ends in .parquet. Returns how many."""
    _require_empty(out)
    game, written = snapshot.game, []
    try:
        with progress.stage("exporting", snapshot.positions, shown) as advance:
            blocks = _blocks(snapshot, advance)
            if form == "parquet" and isinstance(out, DiskPath) and out.path.endswith(".parquet"):
                with out.replacing() as file:
                    _write_parquet(file, blocks, game)
                return 1
            for split, of_split in itertools.groupby(blocks, operator.itemgetter(0)):
                for number, data in enumerate(_files(of_split, game, form)):
                    ending = "parquet" if form == "parquet" else "tar"
                    written.append(out / f"{split}-{number:06d}.{ending}")
                    written[-1].write(data)
    except BaseException:
        _undo(written, out)
        raise
    return len(written)


def _files(blocks: Iterator[Block], game: Game, form: str) -> Iterator[bytes]:
    """The content of each file of one split."""
    for block in blocks:
        if form == "parquet":
            sink = io.BytesIO()
            _write_parquet(sink, _one_file(itertools.chain([block], blocks)), game)
            yield sink.getvalue()
        else:
            yield position_records(block.table, game, block.first)


def _one_file(blocks: Iterator[Block]) -> Iterator[Block]:
    """As many as go into one file of Parquet, which is made in memory."""
    size = 0
    for number, block in enumerate(blocks, 1):
        yield block
        size += bytes_of(block.table)
        if size >= _PARQUET_BYTES or number == _BLOCKS_A_PARQUET:
            return


def _blocks(snapshot: Snapshot, advance: progress.Advance) -> Iterator[Block]:
    splits = [split for split in snapshot.splits() if split.positions]
    if not splits:
        raise UsageError(f"{snapshot.root} has no positions yet, so there is nothing to export.")
    types = joined_types(split.types for split in splits)
    most = max(_BLOCK_BYTES // target_bytes(types, snapshot.game), 1)
    for split in splits:
        for first, block in _joined(_with_plies(split), min(_SMALL_BLOCK, most)):
            for start in range(0, len(block), most):
                yield Block(
                    split.name, first + start, block.slice(start, start + most).astype(types)
                )
            advance(len(block))


def _with_plies(split: Split) -> Iterator[tuple[int, Positions]]:
    """A FEN has a move number, which only the record of sources knows."""
    tracer, is_needed = Tracer(split), rules_of(split.game).names_depend_on_board
    for number, (first, block) in enumerate(split.blocks()):
        plies = np.full(len(block), UNKNOWN_PLY)
        if is_needed:
            origins, source_rows = tracer.of_block(number)
            plies = origins.plies(source_rows, block, split.game)
        yield first, block.with_scratch(ply=plies)


def _joined(blocks: Iterator[tuple[int, Positions]], least: int) -> Iterator[tuple[int, Positions]]:
    """Join the tiny blocks of a `Writer`, which would otherwise make as many tiny files."""
    for first, block in blocks:
        tables, size = [block], len(block)
        while size < least and (following := next(blocks, None)):
            tables.append(following[1])
            size += len(following[1])
        yield first, Positions.concat(tables)


def position_records(table: Positions, game: Game, first: int) -> bytes:
    """A tar of history.npy (the known boards only), to_play.cls and move.cls for each position.

    Any extras come too, and with them the outcome. All is as a batch has it, so a side's view is
    applied. Gomoku's `rule` is left out, since it would make a record half as large again.
    """
    maps = game.orientations()
    history = boards(table, game, maps.cells)
    seen = observed(table.types, game)
    targets = {INPUTS: seen.as_given(table, game)} if seen else {}
    if game.white_view:
        table = renumbered(table, maps, np.zeros(len(table), np.uint8))
    names = [name for name in table.extras if name != "has_legal"]
    names = [name for name in names if not (name == "rule" and name in game.unknown_extras)]
    others = sorted(set(names) - set(TARGETS))
    contents = json.dumps({"piece_kinds": game.piece_kinds, "extras": others}).encode()
    has_contents = others or game.piece_kinds > 1 or not game.board_size
    for name in [*names, "outcome", "has_outcome"] if names or not game.has_rules else []:
        values = dense_policy(table, game.num_moves, name) if column(name).lengths else table[name]
        targets[name] = values.astype(served_dtype(name, values.dtype.name))
    known = known_boards(table)
    headers = {}  # of a .npy file with so many boards
    for count in range(1, HISTORY_LENGTH + 1):
        headers[count] = tar.to_npy(history[0, :count]).removesuffix(history[0, :count].tobytes())
    members = []
    moves = np.where(is_stated(table, game, "move"), table["move"].astype(np.int64), NO_LABEL)
    rows = zip(known.tolist(), table["to_play"].tolist(), moves.tolist(), strict=True)
    for row, (count, to_play, move) in enumerate(rows):
        key = f"{first + row:012d}"
        members += [
            tar.member(f"{key}.history.npy", headers[count] + history[row, :count].tobytes()),
            tar.member(f"{key}.to_play.cls", b"%d" % to_play),
            tar.member(f"{key}.move.cls", b"%d" % move),
            *(tar.member(f"{key}.{name}.npy", tar.to_npy(v[row])) for name, v in targets.items()),
        ]
        if has_contents:
            members.append(tar.member(f"{key}.{CONTENTS}", contents))
    return b"".join([*members, tar.END_OF_ARCHIVE])


def _write_parquet(sink: Any, blocks: Iterable[Block], game: Game) -> None:
    """One row group for each block, so that only one is ever in memory."""
    tables = (_arrow_table(game, *block) for block in blocks)
    first = next(tables)
    small = [name for name in first.column_names if name not in ("history", "index", "policy")]
    options = {"compression": "zstd", "use_dictionary": [*small, "board.list.element"]}
    with pq.ParquetWriter(sink, first.schema, **options) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _arrow_table(game: Game, split: str, first: int, block: Positions) -> pa.Table:
    history, known, rows = boards(block, game), known_boards(block), len(block)
    present, plies = history[:, 0].reshape(rows, -1), block.scratch["ply"]
    starts = pa.array(np.arange(rows + 1, dtype=np.int32) * game.num_cells)
    whole_history = np.arange(rows + 1, dtype=np.int32) * history[0].size
    buffers = [None, pa.py_buffer(whole_history), pa.py_buffer(np.ascontiguousarray(history))]
    return pa.table(
        {
            "split": pa.repeat(split, rows),
            "index": first + np.arange(rows),
            "to_play": block["to_play"],
            **rules_of(game).position_names(present, block["to_play"], block.columns, plies),
            **_labels(game, block, present),
            "outcome": pa.array(block["outcome"], mask=~block["has_outcome"]),
            **_extras(block, game),
            "stones": np.count_nonzero(history[:, 0], axis=(1, 2)).astype(np.int16),
            "board": pa.ListArray.from_arrays(starts, history[:, 0].ravel()),
            "known_boards": known,
            "history": pa.Array.from_buffers(pa.binary(), rows, buffers),
        }
    )


def _labels(game: Game, block: Positions, present: np.ndarray) -> dict[str, pa.Array]:
    """The label in each of its forms, or null. `present` is the int8 (n, H·W) boards."""
    rules, moves, is_black = rules_of(game), block["move"], block["to_play"] == BLACK
    labels = {"move": moves.astype(np.int16), "move_name": _move_names(game, block, present)}
    if rules.names_depend_on_board or rules.names_depend_on_side:  # The numbers are the mover's.
        cells = _cells_of_moves(game)[is_black.astype(np.int64), moves]
        labels |= {"move_from": cells[:, 0], "move_to": cells[:, 1]}
    has_move = is_stated(block, game, "move")
    return {name: pc.if_else(has_move, values, None) for name, values in labels.items()}


@functools.cache
def _cells_of_moves(game: Game) -> np.ndarray:
    """int16 (2, num_moves, 2): for White and for Black, where each move starts and ends."""
    rules = rules_of(game)
    cells = np.zeros((2, game.num_moves, 2), np.int16)
    for number, side in enumerate((WHITE, BLACK)):
        for move in range(game.num_moves):
            if rules.is_on_board(move, side):
                cells[number, move] = rules.move_cells(move, side)
    return cells


def _move_names(game: Game, block: Positions, present: np.ndarray) -> pa.Array:
    rules, moves, to_play = rules_of(game), block["move"].astype(np.int64), block["to_play"]
    if rules.names_depend_on_board:
        return pa.array(map(rules.move_name, moves.tolist(), to_play.tolist(), present))
    names = pa.array(
        rules.move_name(move, side) if rules.is_on_board(move, side) else ""
        for side in (BLACK, WHITE)
        for move in range(game.num_moves)
    )
    return names.take(moves + game.num_moves * (to_play == WHITE))


def _extras(block: Positions, game: Game) -> dict[str, pa.Array]:
    """A policy is lists of entries. Any other array is nested lists of fixed sizes.

    A value that is not known is null.
    """
    dense, sparse = {}, {}
    for name in block.extras:
        described = column(name)
        if described.lengths and described.indexed_by:
            starts, moves = _list_starts(block, described.lengths), described.indexed_by
            for each in filter(None, (column(moves).steps, moves)):
                sparse[each] = pa.ListArray.from_arrays(starts, block[each].astype(np.int16))
            values = block[name] * np.float32(described.scale)
            sparse[name] = pa.ListArray.from_arrays(starts, values)
        else:
            values, is_null = block[name], None
            if not (is_flag(name) or described.filler):  # Transposing lines up their first axes.
                is_null = np.broadcast_to(~is_stated(block, game, name).T, values.T.shape).T.ravel()
            dense[served_name(name)] = _nested(values, is_null)
    if seen := observed(block.types, game):
        dense[INPUTS] = _nested(seen.as_given(block, game), None)
    if "has_legal" in block.columns:
        rows, legal = legal_mask(block, game).nonzero()
        starts = pa.array(rows.searchsorted(np.arange(len(block) + 1)).astype(np.int32))
        sparse["legal_moves"] = pa.ListArray.from_arrays(starts, legal.astype(np.int16))
    return dense | sparse


def _nested(values: np.ndarray, is_null: np.ndarray | None) -> pa.Array:
    array = pa.array(values.ravel(), mask=is_null)
    for length in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _list_starts(block: Positions, lengths: str) -> pa.Array:
    return pa.array(block.offsets(lengths).astype(np.int32))


def _require_empty(out: WritablePath) -> None:
    with contextlib.suppress(MissingError):
        if out.size() is not None or any(out.walk()):
            raise UsageError(f"{out} already holds something. Name a new or empty place.")


def _undo(written: list[WritablePath], out: WritablePath) -> None:
    """An export has no manifest, so a partial one would pass for a whole one."""
    with contextlib.suppress(LoaderError):
        for file in written:
            file.delete()
        out.prune()
