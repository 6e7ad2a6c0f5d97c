"""Reading a dataset: a snapshot of what was published, and its splits as numbered blocks."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np

from loader.dataset.blocks import MALFORMED, unpack_block
from loader.dataset.manifest import REJECTS, Manifest, from_words, read_manifest
from loader.dataset.schema import common_types
from loader.dataset.table import Positions
from loader.errors import DataError, MissingError, UsageError
from loader.games import Game
from loader.storage import ReadablePath

_REMEDY = "Restore it from a copy, or repeat the conversion, which rewrites damaged shards."


@dataclass(frozen=True)
class Snapshot:
    """A dataset as it was at one moment. Whatever is published later, it gives the same data."""

    root: ReadablePath
    manifest: Manifest

    @classmethod
    def open(cls, root: ReadablePath) -> Self:
        return cls(root, read_manifest(root))

    @property
    def game(self) -> Game:
        return self.manifest.game

    @property
    def split_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for build in self.manifest.builds:
            for split, shards in build.splits.items():
                sizes[split] = sizes.get(split, 0) + sum(shard.positions for shard in shards)
        return sizes

    @property
    def positions(self) -> int:
        return sum(self.split_sizes.values())

    @property
    def bytes(self) -> int:
        splits = (shards for build in self.manifest.builds for shards in build.splits.values())
        return sum(shard.bytes for shards in splits for shard in shards)

    @property
    def counts(self) -> dict[str, int]:
        """The counts that every build has, summed."""
        builds = self.manifest.builds
        names = [name for name in builds[0].counts if all(name in b.counts for b in builds)]
        return {name: sum(build.counts[name] for build in builds) for name in names}

    @property
    def reject_files(self) -> list[ReadablePath]:
        builds = self.manifest.builds
        return [self.root / f"{b.id}/{REJECTS}" for b in builds if b.counts["rejected"]]

    def split(self, name: str) -> "Split":
        if name not in (sizes := self.split_sizes):
            hint = " Convert with --holdout to make one." if name == "val" else ""
            raise UsageError(f"{self.root} has no split {name!r}, only {', '.join(sizes)}.{hint}")
        return Split(self, name)

    def splits(self) -> list["Split"]:
        return list(map(self.split, self.split_sizes))


class Split:
    """One split's blocks, over all builds. A block is verified whenever it is read."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        manifest = snapshot.manifest
        self.root, self.name = snapshot.root, name
        self.game, self.lanes = manifest.game, manifest.lanes
        builds = [build for build in manifest.builds if build.splits.get(name)]
        self._shards = [(build, shard) for build in builds for shard in build.splits[name]]
        self.files = [self.root / build.shard_path(shard) for build, shard in self._shards]
        self.types = common_types([build.columns for build in builds])  # of every block as read
        self._converted = {build.id for build in builds if build.columns != self.types}

        sizes, fingerprint = [], hashlib.sha256(f"{self.lanes} lanes\n".encode())
        for build, shard in self._shards:
            starts = np.arange(0, shard.positions, build.block_positions)
            sizes.append(np.diff(starts, append=shard.positions))
            fingerprint.update(f"{build.shard_path(shard)} {shard.block_crc32}\n".encode())
        self.fingerprint = fingerprint.hexdigest()[:16]  # Differs if any position does.
        self.block_sizes = np.concatenate(sizes)  # int64 (blocks,)
        self.block_firsts = np.cumsum(self.block_sizes) - self.block_sizes  # int64 (blocks,)
        self._shard_blocks = np.cumsum([0, *map(len, sizes)])  # int64 (shards + 1,)
        self._checksums = from_words(" ".join(shard.block_crc32 for _, shard in self._shards))
        lengths = from_words(" ".join(shard.block_bytes for _, shard in self._shards))
        self._offsets = np.concatenate([[0], np.cumsum(lengths)])  # as if shards were one file
        self.positions = int(self.block_sizes.sum())
        self.bytes = int(self._offsets[-1])

    def blocks(self) -> Iterator[tuple[int, Positions]]:
        """Every block in stored order, with the index of its first position."""
        for block, first in enumerate(self.block_firsts.tolist()):
            yield first, self.read_block(block)

    def shard_blocks(self) -> list[range]:
        """The blocks of each shard."""
        return list(map(range, self._shard_blocks[:-1], self._shard_blocks[1:]))

    def read_position(self, index: int) -> Positions:
        if not 0 <= index < self.positions:
            raise UsageError(
                f"The {self.name} split has positions 0 to {self.positions - 1}, not {index}."
            )
        block = int(self.block_firsts.searchsorted(index, "right")) - 1
        row = index - int(self.block_firsts[block])
        return self.read_block(block).slice(row, row + 1)

    def read_block(self, block: int) -> Positions:
        shard = int(self._shard_blocks.searchsorted(block, "right")) - 1
        file, (build, _) = self.files[shard], self._shards[shard]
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
        return table.astype(self.types) if build.id in self._converted else table


def _damaged(file: ReadablePath, reason: str) -> NoReturn:
    raise DataError(f"{file} is damaged: {reason}. {_REMEDY}")
