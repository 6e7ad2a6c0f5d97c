"""Reading a dataset: a snapshot of what was published, and its splits as numbered blocks."""

from __future__ import annotations

import copy
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from loader.dataset.blocks import MALFORMED, unpack_block
from loader.dataset.commits import read_commits
from loader.dataset.manifest import REJECTS, Build, Manifest, Shard, from_words, read_manifest
from loader.dataset.schema import ColumnType, joined_types
from loader.dataset.table import Positions
from loader.errors import DataError, MissingError, OutOfRangeError, UsageError
from loader.games import Game
from loader.storage import ReadablePath

_MEMBER_BYTES = 896  # that a member of a tar takes beyond its values, on average
_REMEDY = "Restore it from a copy, or repeat the conversion, which rewrites damaged shards."
# These compare positions within one build, so their sum over several would mislead.
_NOT_SUMMED = ("boards_with_several_labels", "val_boards")


@dataclass(frozen=True)
class Snapshot:
    """A dataset as it was at one commit. Whatever is published later, it gives the same data."""

    root: ReadablePath
    manifest: Manifest
    appended: list[Build] = field(default_factory=list)  # one for each commit

    @staticmethod
    def open(root: ReadablePath, commit: int | None = None) -> Snapshot:
        return Snapshot(root, read_manifest(root)).at(commit)

    def at(self, commit: int | None) -> Snapshot:
        """The same dataset at another commit, or at its newest. Only what is new is read."""
        if commit is not None and commit <= self.commit:
            return replace(self, appended=self.appended[:commit])
        added: list[Build] = []
        if self.manifest.log:
            builds = read_commits(self.root / self.manifest.log, self.commit)
            added += itertools.islice(builds, None if commit is None else commit - self.commit)
        if commit is not None and self.commit + len(added) < commit:
            raise UsageError(
                f"{self.root} has no commit {commit:,}: its newest is {self.commit + len(added):,}."
            )
        return replace(self, appended=self.appended + added)

    def reopened(self) -> Snapshot:
        """With the manifest as it is now, which may have gained a log. Raises if replaced."""
        manifest = read_manifest(self.root)
        if replace(manifest, log=self.manifest.log and manifest.log) != self.manifest:
            raise DataError(f"{self.root} was replaced by another dataset. Open it again.")
        return replace(self, manifest=manifest)

    @property
    def commit(self) -> int:
        return len(self.appended)

    @property
    def game(self) -> Game:
        return self.manifest.game

    @cached_property
    def builds(self) -> list[Build]:
        return self.manifest.builds + self.appended

    @cached_property
    def split_sizes(self) -> dict[str, int]:
        sizes = {"train": 0}
        for build in self.builds:
            for split, shards in build.splits.items():
                sizes[split] = sizes.get(split, 0) + sum(shard.positions for shard in shards)
        return sizes

    @property
    def positions(self) -> int:
        return sum(self.split_sizes.values())

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for build in self.builds for shard in build.shards)

    @property
    def counts(self) -> dict[str, int]:
        totals = Counter(
            {"rows_read": 0, "rejected": 0, "duplicates_removed": 0, "full_history": 0}
        )
        for build in self.builds:
            totals.update(build.counts)
        alone = len(self.builds) == 1
        return {name: n for name, n in totals.items() if alone or not name.startswith(_NOT_SUMMED)}

    @property
    def reject_files(self) -> list[ReadablePath]:
        return [self.root / f"{b.id}/{REJECTS}" for b in self.builds if b.counts["rejected"]]

    def split(self, name: str) -> Split:
        if name != "train" and name not in (sizes := self.split_sizes):
            hint = " Convert with --holdout to make one." if name == "val" else ""
            raise UsageError(f"{self.root} has no split {name!r}, only {', '.join(sizes)}.{hint}")
        return Split(self.root, self.manifest, name).grown(self.appended)

    def splits(self) -> list[Split]:
        return list(map(self.split, self.split_sizes))


class Split:
    """One split's blocks, over all builds. A block is verified whenever it is read."""

    def __init__(self, root: ReadablePath, manifest: Manifest, name: str) -> None:
        self.root, self.name, self.game, self.lanes = root, name, manifest.game, manifest.lanes
        self.commit = 0
        self.shards: list[tuple[Build, Shard]] = []
        self.types: dict[str, ColumnType] = {}  # of every block as it is read
        self.is_shuffled = True  # whether all of its builds are
        self.block_sizes = self._checksums = np.empty(0, np.int64)  # (blocks,)
        self._starts = np.zeros(1, np.int64)  # (blocks + 1,), in positions
        self._offsets = np.zeros(1, np.int64)  # (blocks + 1,), in bytes, as if shards were one file
        self._shard_blocks = np.zeros(1, np.int64)  # (shards + 1,)
        self._files: dict[int, ReadablePath] = {}  # They remember redirects and signatures.
        self._add(manifest.builds)
        self.fingerprint = _fingerprint(f"{self.lanes} lanes", self.shards)

    def grown(self, appended: list[Build]) -> Split:
        """This split after further commits. The work does not grow with those before them."""
        later = copy.copy(self)
        later.commit, later._files = self.commit + len(appended), {}
        later._add(appended)
        for shard in later.shards[len(self.shards) :]:
            later.fingerprint = _fingerprint(later.fingerprint, [shard])
        return later

    def _add(self, builds: list[Build]) -> None:
        builds = [build for build in builds if build.splits.get(self.name)]
        if not builds:
            return
        shards = [(build, shard) for build in builds for shard in build.splits[self.name]]
        sizes, counts = list[int](), []
        for build, shard in shards:
            whole, rest = divmod(shard.positions, build.block_positions)
            of_shard = [build.block_positions] * whole
            if rest:
                of_shard.append(rest)
            sizes += of_shard
            counts.append(len(of_shard))
        checksums = from_words(" ".join(shard.block_crc32 for _, shard in shards))
        lengths = from_words(" ".join(shard.block_bytes for _, shard in shards))

        columns = {id(build.columns): build.columns for build in builds}  # Most share theirs.
        self.types = joined_types(filter(None, [self.types, *columns.values()]))
        self.is_shuffled &= all(build.is_shuffled for build in builds)
        self.shards = self.shards + shards
        self.block_sizes = np.append(self.block_sizes, sizes)
        self._checksums = np.append(self._checksums, checksums)
        self._starts = np.append(self._starts, self._starts[-1] + np.cumsum(sizes))
        self._offsets = np.append(self._offsets, self._offsets[-1] + np.cumsum(lengths))
        self._shard_blocks = np.append(
            self._shard_blocks, self._shard_blocks[-1] + np.cumsum(counts)
        )

    @property
    def positions(self) -> int:
        return int(self._starts[-1])

    @property
    def bytes(self) -> int:
        return int(self._offsets[-1])

    @property
    def bytes_in_memory(self) -> float:
        """What an average position takes in memory: its stored bytes without the tar's padding."""
        stored = sum(held.constant is None for held in self.types.values())
        padding = _MEMBER_BYTES * (stored + 1) * len(self.block_sizes)
        return max(self.bytes - padding, 0) / max(self.positions, 1)

    @property
    def block_firsts(self) -> np.ndarray:
        """int64 (blocks,): the index of each block's first position."""
        return self._starts[:-1]

    def blocks(self) -> Iterator[tuple[int, Positions]]:
        """Every block in stored order, with the index of its first position."""
        for block, first in enumerate(self.block_firsts.tolist()):
            yield first, self.read_block(block)

    def blocks_of(self, shard: int) -> range:
        return range(*self._shard_blocks[shard : shard + 2].tolist())

    def shard_of(self, block: int) -> int:
        return int(self._shard_blocks.searchsorted(block, "right")) - 1

    def block_of(self, index: int) -> int:
        if not 0 <= index < self.positions:
            has = f"positions 0 to {self.positions - 1}" if self.positions else "no positions"
            raise OutOfRangeError(f"The {self.name} split has {has}, not {index}.")
        return int(self._starts.searchsorted(index, "right")) - 1

    def read_position(self, index: int) -> Positions:
        block = self.block_of(index)
        row = index - int(self._starts[block])
        return self.read_block(block).slice(row, row + 1)

    def file(self, shard: int) -> ReadablePath:
        build, described = self.shards[shard]
        return self._files.setdefault(shard, self.root / build.shard_path(described))

    def read_block(self, block: int) -> Positions:
        shard = self.shard_of(block)
        file, (build, _) = self.file(shard), self.shards[shard]
        shard_start, shard_end = self._offsets[self._shard_blocks[shard : shard + 2]].tolist()
        start, end = self._offsets[block : block + 2].tolist()
        offset, expected = start - shard_start, shard_end - shard_start

        def read() -> bytes:
            data, size = file.read_range(offset, end - start)
            if size != expected:
                _damaged(file, f"it has {size:,} bytes, not {expected:,}")
            if zlib.crc32(data) != self._checksums[block]:
                _damaged(file, f"the block at byte {offset:,} fails its checksum")
            return data

        try:
            data = file.recheck(read)
        except MissingError as error:
            raise MissingError(
                f"{file} is missing. {_REMEDY} If the dataset was just replaced, open it again."
            ) from error
        try:
            table = unpack_block(data, build.columns, int(self.block_sizes[block]), self.game)
        except MALFORMED as error:
            _damaged(file, f"the block at byte {offset:,} is malformed: {error}")
        return table if build.columns == self.types else table.astype(self.types)


def _fingerprint(before: str, shards: list[tuple[Build, Shard]]) -> str:
    """It differs if any position does. Stored feed states depend on its value."""
    lines = [before, *(f"{build.shard_path(s)} {s.block_crc32}" for build, s in shards), ""]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _damaged(file: ReadablePath, reason: str) -> NoReturn:
    raise DataError(f"{file} is damaged: {reason}. {_REMEDY}")
