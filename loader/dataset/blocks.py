"""A block: thousands of positions as one WebDataset record, with a .npy member for each column."""

import io
import itertools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from loader.dataset import tar
from loader.dataset.layouts import layout_of
from loader.dataset.manifest import FORMAT, check_version, known_game, version_for
from loader.dataset.schema import ColumnTypes, check_types, column
from loader.dataset.table import Arrays, Positions
from loader.games import Game

META = "meta.json"
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError)


def pack_block(table: Positions, game: Game, first: int) -> bytes:
    """The tar members of a block whose first position has index `first`."""
    columns = sorted(table.columns.items())
    stored = {name: values for name, values in columns if values.ndim}
    # The record repeats what the manifest says, for pipelines that see only records.
    meta: dict[str, Any] = {
        "format": FORMAT,
        "version": version_for(table.columns),
        "game": game.name,
        "board_size": game.size,
        "first": first,
        "stored": {name: values.dtype.name for name, values in stored.items()},
        "constants": {
            name: {"dtype": values.dtype.name, "value": values.item()}
            for name, values in columns
            if not values.ndim
        },
    }
    meta["crc32"] = _content_checksum(meta, stored)
    parts = {META: _compact(meta)} | {f"{k}.npy": tar.to_npy(v) for k, v in stored.items()}
    return b"".join(tar.member(f"{first:012d}.{name}", data) for name, data in parts.items())


def unpack_block(data: bytes, types: ColumnTypes, positions: int, game: Game) -> Positions:
    """Views into a block whose checksum has been verified. Raises one of `MALFORMED`."""
    found = {name.partition(".")[2]: content for name, content in tar.members(data)}
    columns = {}
    for name, stored in types.items():
        if stored.constant is not None:
            columns[name] = np.array(stored.constant, stored.dtype)
        else:
            values = tar.npy_values(found[f"{name}.npy"], stored.dtype)
            ragged = column(name).lengths
            columns[name] = values if ragged else values.reshape(positions, *stored.shape)
    return _checked(Positions(columns), game)


def from_record(meta: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Game, Positions]:
    """A block as another reader decoded it. Raises one of `MALFORMED`."""
    check_version(meta, "A record")
    game = known_game(meta["game"], meta["board_size"], "A record")
    stored = {name: np.ascontiguousarray(arrays[name], t) for name, t in meta["stored"].items()}
    if _content_checksum(meta, stored) != meta["crc32"]:
        raise ValueError("its checksum does not match")
    constants = {name: np.array(c["value"], c["dtype"]) for name, c in meta["constants"].items()}
    table = Positions(dict(sorted((stored | constants).items())))
    check_types(table.types)
    return game, _checked(table, game)


def stored_blocks(shard: bytes) -> Iterator[tuple[bytes, Game, Positions]]:
    """Each block of a shard that no manifest describes, with its bytes. Raises a `MALFORMED`."""
    if not shard.endswith(tar.END_OF_ARCHIVE):
        raise ValueError("it is cut short")
    start = 0
    for _, members in itertools.groupby(tar.members(shard), lambda m: m[0].partition(".")[0]):
        parts = {name.partition(".")[2]: content for name, content in members}
        stop = start + sum(tar.member_bytes(len(content)) for content in parts.values())
        if stop == len(shard) - len(tar.END_OF_ARCHIVE):
            stop = len(shard)
        meta = json.loads(bytes(parts.pop(META)))
        arrays = {name.removesuffix(".npy"): np.load(io.BytesIO(v)) for name, v in parts.items()}
        game, table = from_record(meta, arrays)
        yield shard[start:stop], game, table
        start = stop


def _compact(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def _content_checksum(meta: dict[str, Any], stored: Arrays) -> int:
    checksum = zlib.crc32(_compact({key: meta[key] for key in meta if key != "crc32"}))
    for name in sorted(stored):
        checksum = zlib.crc32(stored[name].data, checksum)
    return checksum


def _checked(table: Positions, game: Game) -> Positions:
    """Kernels do not check bounds, and a checksum cannot tell that a writer was wrong."""
    if not len(table):
        raise ValueError("it is empty")
    for name, values in table.columns.items():
        described = column(name)
        entries = table.offsets(described.lengths)[-1] if described.lengths else len(table)
        if values.ndim and len(values) != entries:
            raise ValueError(f"{name} has {len(values):,} entries, not {entries:,}")
        if described.holds_moves and values.max(initial=0) >= game.num_moves:
            raise ValueError(f"{name} holds a move that is off the board")
        if described.move_bits and values.shape[1:] != (-(-game.num_moves // 8),):
            raise ValueError(f"{name} does not have a bit for each move")
        if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
            raise ValueError(f"{name} holds a number that int64 cannot")
        if values.ndim and values.dtype == np.bool_ and values.view(np.uint8).max(initial=0) > 1:
            raise ValueError(f"{name} holds a value that is neither true nor false")
    if (abs(table.columns["to_play"]) != 1).any():
        raise ValueError("to_play is neither 1 nor -1")
    if not layout_of(game).is_valid(table):
        raise ValueError("its history does not fit the board")
    return table
