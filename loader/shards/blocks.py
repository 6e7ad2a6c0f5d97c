"""A block: thousands of positions as one WebDataset record, with a .npy member for each column."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from loader.games import Game
from loader.layouts import layout_of
from loader.positions import Positions
from loader.shards import tar
from loader.shards.manifest import FORMAT, VERSION, Build, Column, Shard, known_game, to_words

BLOCK_POSITIONS = 8192
META = "meta.json"


def pack_shard(file: str, table: Positions, game: Game, first: int) -> tuple[bytes, Shard]:
    """The bytes of a shard whose first position has index `first`, and its manifest entry."""
    blocks = [
        _pack_block(table.slice(start, start + BLOCK_POSITIONS), game, first + start)
        for start in range(0, len(table), BLOCK_POSITIONS)
    ]
    blocks[-1] += tar.END_OF_ARCHIVE  # So that the checksums cover the file to its last byte.
    sizes, checksums = to_words(list(map(len, blocks))), to_words(list(map(zlib.crc32, blocks)))
    return b"".join(blocks), Shard(file, len(table), sizes, checksums)


def describe_columns(table: Positions) -> dict[str, Column]:
    return {
        name: Column(
            values.dtype.name, list(values.shape[1:]), None if values.ndim else values.item()
        )
        for name, values in sorted(table.columns.items())
    }


def unpack_block(data: bytes, build: Build, positions: int, game: Game) -> Positions:
    """Views into a block whose checksum has been verified. Raises `ValueError` or `KeyError`."""
    found = {name.partition(".")[2]: content for name, content in tar.members(data)}
    columns = {
        name: np.array(column.constant, column.dtype)
        if column.constant is not None
        else tar.npy_values(found[f"{name}.npy"], column.dtype).reshape(positions, *column.shape)
        for name, column in build.columns.items()
    }
    return _checked(Positions(columns, tar.npy_values(found["cells.npy"], build.cells)), game)


def from_record(meta: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Game, Positions]:
    """A block as another reader decoded it. Raises `ValueError` or `KeyError` if it is damaged."""
    game = known_game(meta["game"], meta["board_size"], meta["version"], "A record")
    stored = {name: np.ascontiguousarray(arrays[name], t) for name, t in meta["stored"].items()}
    if _content_checksum(meta, stored) != meta["crc32"]:
        raise ValueError("its checksum does not match")
    constants = {name: np.array(c["value"], c["dtype"]) for name, c in meta["constants"].items()}
    cells = stored.pop("cells")
    return game, _checked(Positions(stored | constants, cells), game)


def _pack_block(table: Positions, game: Game, first: int) -> bytes:
    columns = sorted((table.columns | {"cells": table.cells}).items())
    stored = {name: values for name, values in columns if values.ndim}
    # The record repeats what the manifest says, for pipelines that see only records.
    meta: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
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


def _compact(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def _content_checksum(meta: dict[str, Any], stored: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(_compact({key: meta[key] for key in meta if key != "crc32"}))
    for name in sorted(stored):
        checksum = zlib.crc32(stored[name].data, checksum)
    return checksum


def _checked(table: Positions, game: Game) -> Positions:
    """Kernels do not check bounds, and a checksum cannot tell that a writer was wrong."""
    indices = (table.columns["count"], table.columns["depth"], table.columns["move"], table.cells)
    if any(values.dtype.kind != "u" or values.ndim != 1 for values in indices):
        raise ValueError("a column has the wrong type")
    if table.offsets[-1] != len(table.cells):
        raise ValueError("its counts do not add up to its cells")
    if table.columns["move"].max() >= game.num_moves or not layout_of(game).fits(table, game):
        raise ValueError("a move or a stone is off the board")
    return table
