"""manifest.json: what a dataset holds, with a checksum for every byte of its shards."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader.dataset import game_json
from loader.dataset.folder import (
    COMMIT_COPY,
    JOURNAL_NOTE,
    LOG_FOLDER,
    MANIFEST,
    MANIFEST_COPY_ENDING,
    ORIGINS,
    REJECTS,
    SOURCE_ROWS_ENDING,
    log_names,
    lost_manifest,
)
from loader.errors import (
    DataError,
    DeniedError,
    LostFileError,
    MissingError,
    NoDatasetError,
    StorageError,
)
from loader.games import Game
from loader.storage import ReadablePath, WritablePath
from loader.table.schema import ColumnType, check_types

FORMAT = "board-loader"
VERSION = 4  # of every file that is written; all earlier ones are read too

Json = dict[str, Any]
BAD_JSON = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

_OUR_MANIFEST = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())


@dataclass(frozen=True)
class Shard:
    file: str  # inside its build's folder
    positions: int
    block_bytes: str  # hexadecimal words, one a block; strings keep a huge manifest quick to read
    block_crc32: str
    first_source_row: int = 0  # in a build that is not shuffled
    unpacked_bytes: int = 0  # of its columns' values, if it has packed members

    @property
    def bytes(self) -> int:
        return int(from_words(self.block_bytes).sum())

    @property
    def source_rows_file(self) -> str:
        return self.file.removesuffix(".tar") + SOURCE_ROWS_ENDING

    def to_json(self) -> Json:
        content = dict(vars(self))
        for optional in ("first_source_row", "unpacked_bytes"):
            if not content[optional]:
                del content[optional]
        return content

    @staticmethod
    def from_json(content: Json) -> Shard:
        return Shard(
            file=content["file"],
            positions=content["positions"],
            block_bytes=content["block_bytes"],
            block_crc32=content["block_crc32"],
            first_source_row=content.get("first_source_row", 0),
            unpacked_bytes=int(content.get("unpacked_bytes", 0)),
        )


@dataclass(frozen=True)
class JournalRange:
    """A build has the games `first` to `stop` − 1 of the journal `id`."""

    id: str
    after: int  # No commit up to this one has any game of that journal.
    first: int
    stop: int

    def to_json(self) -> Json:
        return dict(vars(self))

    @staticmethod
    def from_json(content: Json) -> JournalRange:
        numbers = (int(content[key]) for key in ("after", "first", "stop"))
        return JournalRange(str(content["id"]), *numbers)


@dataclass(frozen=True)
class Build:
    """Shards that were written together, and never change. A dataset is its builds, in order."""

    id: str
    options: Json
    block_positions: int
    columns: dict[str, ColumnType]
    counts: dict[str, int]
    splits: dict[str, list[Shard]]
    journal: JournalRange | None = None  # if a `Writer`'s games went through one

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.splits.values() for shard in shards]

    @property
    def is_shuffled(self) -> bool:
        """A `Writer` stores whole games in their order of play."""
        return self.options.get("shuffled", True) is not False

    @property
    def files(self) -> list[str]:
        """All that may be in its folder."""
        names = [*(shard.file for shard in self.shards), ORIGINS, COMMIT_COPY]
        if self.is_shuffled:
            return [*names, *(shard.source_rows_file for shard in self.shards), REJECTS]
        return [*names, JOURNAL_NOTE]

    def positions(self, split: str) -> int:
        return sum(shard.positions for shard in self.splits.get(split, ()))

    def shard_path(self, shard: Shard) -> str:
        """The shard's path from the dataset's folder."""
        return f"{self.id}/{shard.file}"

    def to_json(self) -> Json:
        columns = {name: vars(stored) for name, stored in self.columns.items()}
        content = {
            "id": self.id,
            "options": self.options,
            "block_positions": self.block_positions,
            "cells": columns.pop("cells")["dtype"],
            "columns": columns,
            "counts": self.counts,
            "splits": {name: list(map(Shard.to_json, s)) for name, s in self.splits.items()},
        }
        if self.journal:
            content["journal"] = self.journal.to_json()
        return content

    @staticmethod
    def from_json(content: Json) -> Build:
        splits = {name: list(map(Shard.from_json, s)) for name, s in content["splits"].items()}
        build = Build(
            id=content["id"],
            options=content["options"],
            block_positions=content["block_positions"],
            columns=_columns(content["cells"], json.dumps(content["columns"])),
            counts=content["counts"],
            splits=splits,
            journal=JournalRange.from_json(content["journal"]) if "journal" in content else None,
        )
        for shard in build.shards:
            if not re.fullmatch(r"\w+/[\w-]+\.tar", build.shard_path(shard)):
                raise ValueError(f"{shard.file!r} is not the name of a shard")
            blocks = -(-shard.positions // max(build.block_positions, 1))
            if not len(shard.block_bytes) == len(shard.block_crc32) == 9 * blocks - 1:
                raise ValueError(f"the blocks of {shard.file} do not add up")
        return build


@dataclass(frozen=True)
class SplitTotals:
    """All that later commits inherit from a split's earlier ones. See `Split` for the meanings."""

    positions: int
    fingerprint: str
    types: dict[str, ColumnType]
    is_shuffled: bool


@dataclass(frozen=True)
class Totals:
    """The manifest's builds and those of commits 1 to `commit`, summed up for each split.

    With these, a reader can skip those commits, or a prune delete them.
    """

    commit: int
    splits: dict[str, SplitTotals]

    def positions(self, split: str) -> int:
        return self.splits[split].positions if split in self.splits else 0

    def to_json(self) -> Json:
        splits = {
            name: {
                "positions": split.positions,
                "fingerprint": split.fingerprint,
                "columns": {column: vars(stored) for column, stored in split.types.items()},
                "shuffled": split.is_shuffled,
            }
            for name, split in self.splits.items()
        }
        return {"commit": self.commit, "splits": splits}

    @staticmethod
    def from_json(content: Json) -> Totals:
        splits = {}
        for name, split in content["splits"].items():
            types = {
                column: ColumnType(stored["dtype"], tuple(stored["shape"]), stored["constant"])
                for column, stored in split["columns"].items()
            }
            if types:
                check_types(types)
            splits[name] = SplitTotals(
                split["positions"], split["fingerprint"], types, split["shuffled"]
            )
        return Totals(content["commit"], splits)


@dataclass(frozen=True)
class Pruned:
    """What prunes have taken out of a dataset.

    Attributes:
        totals: Of all that is gone: the manifest's builds, and the commits up to `totals.commit`.
        deleted: The builds of the commits up to this one have been deleted, and their commit files
            may have been. It is lower than `totals.commit` only while a prune is unfinished.
        appended: The ids of the pruned conversions, so that repeating one still changes nothing.
        deleting: The ids of the builds that an unfinished prune has yet to delete.
        journals: For each journal that may still be there, how many of its games were pruned.
    """

    totals: Totals
    deleted: int
    appended: list[str]
    deleting: frozenset[str] = frozenset()
    journals: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> Json:
        content = self.totals.to_json() | {"deleted": self.deleted, "appended": self.appended}
        if self.deleting:
            content["deleting"] = sorted(self.deleting)
        if self.journals:
            content["journals"] = self.journals
        return content

    @staticmethod
    def from_json(content: Json) -> Pruned:
        return Pruned(
            Totals.from_json(content),
            content["deleted"],
            content["appended"],
            frozenset(content.get("deleting", ())),
            content.get("journals", {}),
        )


@dataclass(frozen=True)
class Manifest:
    game: Game
    lanes: int  # see `loader.feed.order`
    builds: list[Build]
    log: str | None = None  # if the dataset can grow, the folder of its commits
    pruned: Pruned | None = None
    renumberings: int = 0  # how many repairs may have changed the indices of positions

    @property
    def pruned_commit(self) -> int:
        """The commits up to this one are gone."""
        return self.pruned.totals.commit if self.pruned else 0

    def pruned_positions(self, split: str) -> int:
        """How many of the split's positions are gone, which is the first index that is left."""
        return self.pruned.totals.positions(split) if self.pruned else 0

    def is_same_dataset(self, other: Manifest) -> bool:
        """Whether the two differ at most by a log that one lacks, by prunes and by repairs."""
        same_log = self.log == other.log or None in (self.log, other.log)
        return same_log and (self.game, self.lanes, self.builds) == (
            other.game,
            other.lanes,
            other.builds,
        )

    def was_pruned(self, build_id: str) -> bool:
        """Whether the dataset had this conversion and has pruned it, or is deleting this build."""
        if not self.pruned:
            return False
        if build_id in self.pruned.deleting:
            return True
        return build_id in self.pruned.appended or any(b.id == build_id for b in self.builds)

    def to_bytes(self) -> bytes:
        content = {
            "format": FORMAT,
            "version": VERSION,
            **game_json.game_to_json(self.game),
            "layout": self.game.layout,
            "lanes": self.lanes,
            "builds": [build.to_json() for build in self.builds],
        }
        if self.log:
            content["log"] = self.log
        if self.pruned:
            content["pruned"] = self.pruned.to_json()
        if self.renumberings:
            content["renumberings"] = self.renumberings
        return (json.dumps(content | {"sha256": checksum(content)}, indent=1) + "\n").encode()

    @staticmethod
    def from_bytes(data: bytes, where: object) -> Manifest:
        """Raises a `DataError` that names `where`, if it is damaged or from a newer release."""
        try:
            return _parse(json.loads(data), where)
        except BAD_JSON as error:
            raise LostFileError(
                f"{where} is damaged ({error}). Restore it from a copy, or convert again. If games "
                "were added to the dataset, `board-loader repair` keeps them."
            ) from error


def read_manifest(root: ReadablePath, was_there: bool = False) -> Manifest:
    """The dataset's manifest. One that is lost, or from before games were added, is an error.

    Args:
        was_there: It is known to have been written, so only a cache or a loss can make it missing.
    """
    file = root / MANIFEST
    read = functools.partial(manifest_in, file)
    for _ in range(2):  # The first writer may be making a manifest and a log just now.
        try:
            manifest = file.when_visible(read) if was_there else read()
        except MissingError:
            if not log_names(root):
                raise NoDatasetError(
                    f"{file} does not exist, so {root} is not a dataset. "
                    "Check the path, or make one with `board-loader convert SOURCE DEST`."
                ) from None
            if was_there:
                break
            was_there = True  # The log shows that.
        else:
            if manifest.log or not any(map(manifest.is_same_dataset, manifest_copies(root))):
                return manifest
    raise lost_manifest(root)


def manifest_in(file: ReadablePath) -> Manifest:
    return file.recheck(lambda: Manifest.from_bytes(file.read(), file))


def holds_dataset(folder: ReadablePath) -> bool:
    try:
        return bool(_OUR_MANIFEST.search((folder / MANIFEST).read_range(0, 100)[0]))
    except MissingError:
        return False
    except DeniedError:  # That may mean "missing", which it must if `folder` is really a file.
        with contextlib.suppress(StorageError):
            if isinstance(folder, WritablePath) and folder.size() is not None:
                return False
        raise


def manifest_copies(root: ReadablePath) -> list[Manifest]:
    """Those that the folder's logs keep."""
    copies = []
    for log in log_names(root):
        with contextlib.suppress(MissingError, LostFileError):
            copies.append(manifest_in(root / f"{log}{MANIFEST_COPY_ENDING}"))
    return copies


def to_words(numbers: list[int]) -> str:
    return np.array(numbers, ">u4").tobytes().hex(" ", 4)


def from_words(words: str) -> np.ndarray:
    """int64 (blocks,)."""
    return np.frombuffer(bytes.fromhex(words), ">u4").astype(np.int64)


def check_version(content: Json, where: object) -> None:
    """Refuse a manifest, commit or block from a newer release."""
    if content["version"] > VERSION:
        raise _too_new(where, f"format version {content['version']}")


def _too_new(where: object, what: str) -> DataError:
    return DataError(
        f"{where} has {what}, which this release of board-loader does not know "
        f"(it reads up to version {VERSION}). Upgrade board-loader."
    )


def known_game(content: Json, where: object) -> Game:
    """The game of a manifest or a block, unless only a newer release knows it."""
    if not (game := game_json.game_from_json(content)):
        raise _too_new(where, f"the game {content['game']!r}")
    return game


def checksum(content: Json) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _parse(content: Json, where: object) -> Manifest:
    if content.get("format") != FORMAT:
        raise ValueError("it is not a board-loader manifest")
    check_version(content, where)  # first, since a later version may have another kind of checksum
    if content.pop("sha256", None) != checksum(content):
        raise ValueError("its checksum does not match")
    game = known_game(content, where)
    builds, lanes = list(map(Build.from_json, content["builds"])), content["lanes"]
    if (log := content.get("log")) is not None and not re.fullmatch(LOG_FOLDER, log):
        raise ValueError(f"{log!r} is not the name of a folder of commits")
    if not (builds or log) or not isinstance(lanes, int) or lanes < 1:
        raise ValueError("it has no builds or no lanes")
    pruned = Pruned.from_json(content["pruned"]) if "pruned" in content else None
    return Manifest(game, lanes, builds, log, pruned, content.get("renumberings", 0))


@functools.lru_cache(maxsize=64)
def _columns(cells: str, described: str) -> dict[str, ColumnType]:
    """Kept, since the thousands of builds of a self-play run have the same few."""
    columns = {"cells": ColumnType(cells)}
    for name, entry in json.loads(described).items():
        columns[name] = ColumnType(entry["dtype"], tuple(entry["shape"]), entry.get("constant"))
    check_types(columns)
    return columns
