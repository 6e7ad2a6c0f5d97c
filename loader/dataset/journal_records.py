"""One game's positions as the bytes of a journal's record, and back.

A record is one line of JSON, with the name, dtype and row shape of each column. Then come a uint32
for the bytes of each column, the columns' values, and last the game's spans of sources.
"""

import functools
import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader.table.origins import SPAN, Origins
from loader.table.positions import Positions
from loader.table.schema import ColumnType, check_types

# For each column: its name, its dtype, and the shape of a row, or None if it is one constant.
Layout = tuple[tuple[str, np.dtype, tuple[int, ...] | None], ...]


class JournalGame(NamedTuple):
    positions: Positions
    spans: np.ndarray  # SPAN (s,)

    @property
    def key(self) -> int:
        """The word of its digest that decides a holdout."""
        return int(self.spans["key"][0])


def pack_game(positions: Positions, origins: Origins) -> bytes:
    columns = positions.columns
    layout = tuple([(n, v.dtype, v.shape[1:] if v.ndim else None) for n, v in columns.items()])
    values = [each.tobytes() for each in columns.values()]
    sizes = struct.pack(f"<{len(values)}I", *map(len, values))
    return b"".join([_layout_line(layout), sizes, *values, origins.spans.tobytes()])


def unpack_game(record: bytes) -> JournalGame:
    """Raises one of `blocks.MALFORMED`. The columns' values are not checked."""
    start = record.index(b"\n") + 1
    layout = _layout_of(record[:start])
    sizes = np.frombuffer(record, "<u4", len(layout), start).tolist()
    start += 4 * len(layout)
    columns = {}
    for (name, dtype, shape), size in zip(layout, sizes, strict=True):
        values = np.frombuffer(record[start : start + size], dtype)
        columns[name] = values.reshape(() if shape is None else (-1, *shape))
        start += size
    return JournalGame(Positions(columns), np.frombuffer(record[start:], SPAN))


def joined_origins(games: Sequence[JournalGame]) -> Origins:
    """Of these games' positions, one after another. They come from no file and name no player."""
    given = np.frombuffer(b"".join(game.spans.tobytes() for game in games), SPAN)
    spans = np.zeros(len(given), SPAN)
    for name in ("size", "ply", "key"):
        spans[name] = given[name]
    spans["start"] = np.cumsum(spans["size"]) - spans["size"]
    return Origins(spans, [""], copied=True)


# A writer's games have few layouts, and JSON would take longer than all the rest.
@functools.lru_cache(maxsize=64)
def _layout_line(layout: Layout) -> bytes:
    described = [[name, dtype.name, shape] for name, dtype, shape in layout]
    return json.dumps(described, separators=(",", ":")).encode() + b"\n"


@functools.lru_cache(maxsize=64)
def _layout_of(line: bytes) -> Layout:
    types = {
        name: ColumnType(dtype, constant=0) if shape is None else ColumnType(dtype, tuple(shape))
        for name, dtype, shape in json.loads(line)
    }
    check_types(types)  # This allows only numbers.
    return tuple(
        (name, np.dtype(held.dtype), held.shape if held.constant is None else None)
        for name, held in types.items()
    )
