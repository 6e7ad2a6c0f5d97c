"""manifest.json: what a dataset holds, with a checksum for every byte of its shards."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader.errors import DataError, MissingError, NoDatasetError
from loader.games import GAMES, Game
from loader.games.game import MAX_SIZE
from loader.positions import CORE_COLUMNS
from loader.storage import Location

FORMAT = "board-loader"
VERSION = 1
MANIFEST = "manifest.json"
REJECTS = "rejects.parquet"


@dataclass(frozen=True)
class Column:
    dtype: str
    shape: list[int]  # of one position's value
    constant: float | None = None  # if set, the value of all positions, and blocks omit it


@dataclass(frozen=True)
class Shard:
    file: str  # inside its build's folder
    positions: int
    block_bytes: str  # hexadecimal words, one a block; strings keep a huge manifest quick to read
    block_crc32: str

    @property
    def bytes(self) -> int:
        return int(from_words(self.block_bytes).sum())


@dataclass(frozen=True)
class Build:
    """The result of one conversion. A dataset is its builds, one after another."""

    id: str
    options: dict[str, Any]
    block_positions: int
    cells: str  # the dtype of `Positions.cells`
    columns: dict[str, Column]
    counts: dict[str, int]
    splits: dict[str, list[Shard]]


@dataclass(frozen=True)
class Manifest:
    game: Game
    lanes: int  # see `loader.feed.order`
    builds: list[Build]

    @property
    def positions(self) -> dict[str, int]:
        """The size of each split."""
        sizes: dict[str, int] = {}
        for build in self.builds:
            for split, shards in build.splits.items():
                sizes[split] = sizes.get(split, 0) + sum(shard.positions for shard in shards)
        return sizes

    @property
    def bytes(self) -> int:
        return sum(s.bytes for b in self.builds for shards in b.splits.values() for s in shards)

    @property
    def counts(self) -> dict[str, int]:
        """The counts that every build has, summed."""
        names = [n for n in self.builds[0].counts if all(n in b.counts for b in self.builds)]
        return {name: sum(build.counts[name] for build in self.builds) for name in names}

    def to_bytes(self) -> Any:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "game": self.game.name,
            "board_size": self.game.size,
            "layout": self.game.layout,
            "lanes": self.lanes,
            "builds": [dataclasses.asdict(build) for build in self.builds],
        }
        return (json.dumps(content | {"sha256": _checksum(content)}, indent=1) + "\n").encode()


def read_manifest(root: Location) -> Manifest:
    file = root / MANIFEST
    try:
        data = file.read()
    except MissingError as error:
        raise NoDatasetError(
            f"{file} does not exist, so {root} is not a dataset. "
            "Check the path, or make one with `board-loader convert SOURCE DEST`."
        ) from error
    try:
        return _parse(json.loads(data), file)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{file} is damaged ({error}). Restore it from a copy, or convert again."
        ) from error


def to_words(numbers: list[int]) -> str:
    return np.array(numbers, ">u4").tobytes().hex(" ", 4)


def from_words(words: str) -> np.ndarray:
    """int64 (blocks,)."""
    return np.frombuffer(bytes.fromhex(words), ">u4").astype(np.int64)


def known_game(name: str, size: int, version: int, where: object) -> Game:
    """The game of a manifest or a block, unless a newer release wrote it."""
    if version > VERSION or name not in GAMES:
        what = f"format version {version}" if version > VERSION else f"the game {name!r}"
        raise DataError(
            f"{where} has {what}, which this release of board-loader does not know "
            f"(it reads version {VERSION}). Upgrade board-loader."
        )
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"the board size is {size}")
    return GAMES[name](size)


def _checksum(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _parse(content: dict[str, Any], file: Location) -> Manifest:
    if content.get("format") != FORMAT:
        raise ValueError("it is not a board-loader manifest")
    stated = content.pop("sha256", None)
    # A later version may seal itself in another way, so its number is believed unchecked.
    if content["version"] <= VERSION and stated != _checksum(content):
        raise ValueError("its checksum does not match")
    game = known_game(
        content.get("game", ""), content.get("board_size", 0), content["version"], file
    )
    builds = [_parse_build(build) for build in content["builds"]]
    if not builds or content["lanes"] < 1:
        raise ValueError("it has no builds or no lanes")
    return Manifest(game, content["lanes"], builds)


def _parse_build(content: dict[str, Any]) -> Build:
    columns = {name: _known_fields(Column, c) for name, c in content["columns"].items()}
    splits = {
        split: [_known_fields(Shard, shard) for shard in shards]
        for split, shards in content["splits"].items()
    }
    build: Build = _known_fields(Build, content | {"columns": columns, "splits": splits})
    if missing := set(CORE_COLUMNS) - columns.keys():
        raise ValueError(f"the column {min(missing)} is missing")
    for shard in (shard for shards in splits.values() for shard in shards):
        if not re.fullmatch(r"\w+/[\w-]+\.tar", f"{build.id}/{shard.file}"):
            raise ValueError(f"{shard.file!r} is not the name of a shard")
        blocks = -(-shard.positions // max(build.block_positions, 1))
        if not len(shard.block_bytes) == len(shard.block_crc32) == 9 * blocks - 1:
            raise ValueError(f"the blocks of {shard.file} do not add up")
    return build


def _known_fields(kind: Any, content: dict[str, Any]) -> Any:
    """Keys that a later release added within this format version are passed over."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in content.items() if name in names})
