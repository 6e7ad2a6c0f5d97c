"""manifest.json: what a dataset holds, with a checksum for every byte of its shards.

A later release may add keys within this format version. Each level of the manifest keeps those in
`unknown`, so that writing it again loses none.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader.dataset.schema import ColumnType, check_types, column
from loader.errors import DataError, MissingError, NoDatasetError
from loader.games import GAMES, Game
from loader.storage import ReadablePath

FORMAT = "board-loader"
VERSION = 2  # the newest that is read; see `version_for`
MANIFEST = "manifest.json"
REJECTS = "rejects.parquet"
LOG_FOLDER = "commits-[0-9a-f]{16}"

Json = dict[str, Any]
BAD_JSON = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Shard:
    file: str  # inside its build's folder
    positions: int
    block_bytes: str  # hexadecimal words, one a block; strings keep a huge manifest quick to read
    block_crc32: str
    unknown: Json = field(default_factory=dict, compare=False)

    @property
    def bytes(self) -> int:
        return int(from_words(self.block_bytes).sum())

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if key != "unknown"} | self.unknown

    @staticmethod
    def from_json(content: Json) -> Shard:
        known, unknown = _split(content, "file", "positions", "block_bytes", "block_crc32")
        return Shard(**known, unknown=unknown)


@dataclass(frozen=True)
class Build:
    """Shards that were written together, and never change. A dataset is its builds, in order."""

    id: str
    options: Json
    block_positions: int
    columns: dict[str, ColumnType]
    counts: dict[str, int]
    splits: dict[str, list[Shard]]
    unknown: Json = field(default_factory=dict, compare=False)
    unknown_of_columns: dict[str, Json] = field(default_factory=dict, compare=False)

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.splits.values() for shard in shards]

    @property
    def is_shuffled(self) -> bool:
        """A `Writer` stores whole games in their order of play."""
        return self.options.get("shuffled", True) is not False

    def shard_path(self, shard: Shard) -> str:
        """From the dataset's folder."""
        return f"{self.id}/{shard.file}"

    def to_json(self) -> Json:
        columns = {
            name: vars(stored) | self.unknown_of_columns.get(name, {})
            for name, stored in self.columns.items()
        }
        return {
            "id": self.id,
            "options": self.options,
            "block_positions": self.block_positions,
            "cells": columns.pop("cells")["dtype"],
            "columns": columns,
            "counts": self.counts,
            "splits": {name: list(map(Shard.to_json, s)) for name, s in self.splits.items()},
        } | self.unknown

    @staticmethod
    def from_json(content: Json) -> Build:
        known, rest = _split(content, "id", "options", "block_positions", "counts")
        nested, unknown = _split(rest, "cells", "columns", "splits")
        columns, unknown_of_columns = _columns(nested["cells"], json.dumps(nested["columns"]))
        splits = {name: list(map(Shard.from_json, s)) for name, s in nested["splits"].items()}
        build = Build(
            **known,
            columns=columns,
            splits=splits,
            unknown=unknown,
            unknown_of_columns=unknown_of_columns,
        )
        for shard in build.shards:
            if not re.fullmatch(r"\w+/[\w-]+\.tar", build.shard_path(shard)):
                raise ValueError(f"{shard.file!r} is not the name of a shard")
            blocks = -(-shard.positions // max(build.block_positions, 1))
            if not len(shard.block_bytes) == len(shard.block_crc32) == 9 * blocks - 1:
                raise ValueError(f"the blocks of {shard.file} do not add up")
        return build


@dataclass(frozen=True)
class Manifest:
    game: Game
    lanes: int  # see `loader.feed.order`
    builds: list[Build]
    unknown: Json = field(default_factory=dict, compare=False)
    log: str | None = None  # if the dataset can grow, the folder of its commits

    @property
    def version(self) -> int:
        return 2 if self.log else version_for(name for b in self.builds for name in b.columns)

    def to_bytes(self) -> bytes:
        content = {
            "format": FORMAT,
            "version": self.version,
            "game": self.game.name,
            "board_size": self.game.size,
            "layout": self.game.layout,
            "lanes": self.lanes,
            "builds": [build.to_json() for build in self.builds],
        }
        content |= ({"log": self.log} if self.log else {}) | self.unknown
        return (json.dumps(content | {"sha256": checksum(content)}, indent=1) + "\n").encode()

    @staticmethod
    def from_bytes(data: bytes, where: object) -> Manifest:
        """Raises a `DataError` that names `where`, if it is damaged or from a newer release."""
        try:
            return _parse(json.loads(data), where)
        except BAD_JSON as error:
            raise DataError(
                f"{where} is damaged ({error}). Restore it from a copy, or convert again."
            ) from error


def read_manifest(root: ReadablePath) -> Manifest:
    file = root / MANIFEST
    try:
        return file.recheck(lambda: Manifest.from_bytes(file.read(), file))
    except MissingError as error:
        raise NoDatasetError(
            f"{file} does not exist, so {root} is not a dataset. "
            "Check the path, or make one with `board-loader convert SOURCE DEST`."
        ) from error


def to_words(numbers: list[int]) -> str:
    return np.array(numbers, ">u4").tobytes().hex(" ", 4)


def from_words(words: str) -> np.ndarray:
    """int64 (blocks,)."""
    return np.frombuffer(bytes.fromhex(words), ">u4").astype(np.int64)


def version_for(columns: Iterable[str]) -> int:
    """The oldest version that can hold these columns, so that older releases read all they can."""
    return 2 if any(column(name).lengths for name in columns if name != "cells") else 1


def known_game(name: str, size: int, version: int, where: object) -> Game:
    """The game of a manifest or a block, unless a newer release wrote it."""
    if version > VERSION or name not in GAMES:
        what = f"format version {version}" if version > VERSION else f"the game {name!r}"
        raise DataError(
            f"{where} has {what}, which this release of board-loader does not know "
            f"(it reads up to version {VERSION}). Upgrade board-loader."
        )
    if size not in GAMES[name].sizes:
        raise ValueError(f"the board size is {size}")
    return GAMES[name].describe(size)


def checksum(content: Json) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _parse(content: Json, where: object) -> Manifest:
    if content.get("format") != FORMAT:
        raise ValueError("it is not a board-loader manifest")
    stated, version = content.pop("sha256", None), content["version"]
    # A later version may use another kind of checksum, so its number is believed unchecked.
    if version <= VERSION and stated != checksum(content):
        raise ValueError("its checksum does not match")
    game = known_game(content.get("game", ""), content.get("board_size", 0), version, where)
    known, unknown = _split(
        content, "format", "version", "game", "board_size", "layout", "lanes", "builds", "log"
    )
    builds, lanes = list(map(Build.from_json, known["builds"])), known["lanes"]
    if (log := known.get("log")) is not None and not re.fullmatch(LOG_FOLDER, log):
        raise ValueError(f"{log!r} is not the name of a folder of commits")
    if not (builds or log) or not isinstance(lanes, int) or lanes < 1:
        raise ValueError("it has no builds or no lanes")
    return Manifest(game, lanes, builds, unknown, log)


@functools.lru_cache(maxsize=64)
def _columns(cells: str, described: str) -> tuple[dict[str, ColumnType], dict[str, Json]]:
    """Kept, since the thousands of builds of a self-play run have the same few."""
    columns, unknown = {"cells": ColumnType(cells)}, {}
    for name, entry in json.loads(described).items():
        stored, unknown[name] = _split(entry, "dtype", "shape", "constant")
        columns[name] = ColumnType(stored["dtype"], tuple(stored["shape"]), stored.get("constant"))
    check_types(columns)
    return columns, unknown


def _split(content: Json, *keys: str) -> tuple[Json, Json]:
    """The entries with these keys, and the others."""
    named = {key: content[key] for key in keys if key in content}
    return named, {key: value for key, value in content.items() if key not in named}
