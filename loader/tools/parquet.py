"""Positions as a table, for DuckDB, pandas and Ray Data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader.games import BLACK, WHITE, Game
from loader.layouts import boards, known_boards
from loader.positions import Positions, extra_columns


def write_parquet(sink: Any, blocks: Iterable[tuple[str, int, Positions]], game: Game) -> None:
    """One row group for each (split, first index, block), so only one block is ever in memory."""
    tables = (_table(game, *block) for block in blocks)
    first = next(tables)
    small = [name for name in first.column_names if name not in ("history", "index")]
    options = {"compression": "zstd", "use_dictionary": [*small, "board.list.element"]}
    with pq.ParquetWriter(sink, first.schema, **options) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _table(game: Game, split: str, first: int, block: Positions) -> pa.Table:
    history, known, rows = boards(block, game), known_boards(block), len(block)
    names = pa.array(
        game.move_name(move, side)
        if all(0 <= c < game.num_cells for c in game.move_cells(move, side))
        else ""
        for side in (BLACK, WHITE)
        for move in range(game.num_moves)
    )
    starts = pa.array(np.arange(rows + 1, dtype=np.int32) * game.num_cells)
    whole_history = np.arange(rows + 1, dtype=np.int32) * history[0].size
    buffers = [None, pa.py_buffer(whole_history), pa.py_buffer(np.ascontiguousarray(history))]
    return pa.table(
        {
            "split": pa.repeat(split, rows),
            "index": first + np.arange(rows),
            "to_play": block["to_play"],
            "move": block["move"].astype(np.int16),
            "move_name": names.take(block["move"] + game.num_moves * (block["to_play"] == WHITE)),
            "outcome": pa.array(block["outcome"], mask=~block["has_outcome"]),
            **{name: block[name] for name in extra_columns(block)},
            "stones": np.count_nonzero(history[:, 0], axis=(1, 2)).astype(np.int16),
            "board": pa.ListArray.from_arrays(starts, history[:, 0].ravel()),
            "known_boards": known,
            "history": pa.Array.from_buffers(pa.binary(), rows, buffers),
        }
    )
