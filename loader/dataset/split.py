"""One split of a dataset as numbered blocks, each of which is verified whenever it is read."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from zlib_ng import zlib_ng

from loader.dataset.blocks import MALFORMED, find_blocks
from loader.dataset.manifest import (
    Build,
    Manifest,
    Shard,
    SplitTotals,
    Totals,
    from_words,
    read_manifest,
)
from loader.dataset.tar import SECTOR
from loader.errors import DataError, LoaderError, MissingError, OutOfRangeError, PrunedError
from loader.storage import DiskPath, ReadablePath, absence
from loader.storage.ranges import read_ranges
from loader.table.addresses import Blocks, Slots, as_blocks, as_table, slots_of
from loader.table.positions import Positions
from loader.table.schema import ColumnType, ColumnTypes, joined_types

_LARGE_BLOCK = 1 << 20  # bytes
_MEMBER_BYTES = 896  # that a member of a tar takes beyond its values, on average


class Split:
    """A split's blocks at one commit: all, or only those after the commits that are `skipped`.

    Attributes:
        fingerprint: A hash of all its positions since the start. Stored feed states have it.
    """

    def __init__(
        self, root: ReadablePath, manifest: Manifest, name: str, skipped: Totals | None = None
    ) -> None:
        self.root, self.name, self.game, self.lanes = root, name, manifest.game, manifest.lanes
        self.commit = skipped.commit if skipped else 0
        self._can_be_pruned = bool(manifest.log)
        self._has_lost_a_shard = False
        self.shards: list[tuple[Build, Shard]] = []
        self.types: dict[str, ColumnType] = {}  # of every block as it is read
        self.is_shuffled = True  # whether all of its builds are
        self._unpacking_adds = 0  # bytes
        self.block_sizes = self._checksums = np.empty(0, np.int64)  # (blocks,)
        self._starts = np.zeros(1, np.int64)  # (blocks + 1,), in positions
        self._offsets = np.zeros(1, np.int64)  # (blocks + 1,), in bytes, as if shards were one file
        self._shard_blocks = np.zeros(1, np.int64)  # (shards + 1,)
        self._files: dict[int, ReadablePath] = {}  # They remember redirects and signatures.
        if not skipped:
            self._add(manifest.builds)
        self.fingerprint = _fingerprint(f"{self.lanes} lanes", self.shards)
        if skipped and (before := skipped.splits.get(name)):
            self._starts += before.positions
            self.fingerprint, self.types = before.fingerprint, before.types
            self.is_shuffled = before.is_shuffled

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
            if shard.unpacked_bytes:
                padding = _padding(build.columns, len(of_shard))
                self._unpacking_adds += shard.unpacked_bytes + padding - shard.bytes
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
    def indices(self) -> range:
        """Those of the positions in its blocks. They count from the start of the dataset."""
        return range(int(self._starts[0]), int(self._starts[-1]))

    @property
    def positions(self) -> int:
        return len(self.indices)

    @property
    def totals(self) -> SplitTotals:
        return SplitTotals(self.indices.stop, self.fingerprint, self.types, self.is_shuffled)

    @property
    def bytes(self) -> int:
        return int(self._offsets[-1])

    @property
    def unpacked_bytes(self) -> int:
        """About what `bytes` would be if no member were packed."""
        return self.bytes + self._unpacking_adds

    @property
    def bytes_in_memory(self) -> float:
        """What an average position takes in memory: unpacked, and without the tar's padding."""
        padding = _padding(self.types, len(self.block_sizes))
        return max(self.unpacked_bytes - padding, 0) / max(self.positions, 1)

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
        if not self.indices.start <= index < self.indices.stop:
            raise self.out_of_range(index)
        return int(self._starts.searchsorted(index, "right")) - 1

    def out_of_range(self, index: int) -> OutOfRangeError:
        first, last = self.indices.start, self.indices.stop - 1
        has = f"positions {first} to {last}" if self.positions else "no positions"
        why = "was pruned" if 0 <= index < first else "is no index of it"
        return OutOfRangeError(f"The {self.name} split has {has}, so {index} {why}.")

    def read_position(self, index: int) -> Positions:
        block = self.block_of(index)
        row = index - int(self._starts[block])
        return self.read_block(block).slice(row, row + 1)

    def file(self, shard: int) -> ReadablePath:
        if shard not in self._files:
            build, described = self.shards[shard]
            self._files.setdefault(shard, self.root / build.shard_path(described))
        return self._files[shard]

    def read_block(self, block: int) -> Positions:
        return self.read_blocks(np.array([block]))

    def read_blocks(self, blocks: np.ndarray) -> Positions:
        """Read and verify the int64 (b,) blocks, and return all their positions as one table."""
        return Positions.concat([self._table(*each) for each in self._read(blocks)])

    def read_in_place(self, blocks: np.ndarray) -> Blocks:
        """`read_blocks` with no copy, except where a build's types are not the split's."""
        parts = []
        for found, slots in self._read(blocks):
            if slots.types != self.types:
                found = as_blocks(self._table(found, slots), slots_of(self.types), found.size)
            parts.append(found)
        return Blocks.concat(parts)

    def _table(self, found: Blocks, slots: Slots) -> Positions:
        table = as_table(found, slots)
        return table if slots.types == self.types else table.astype(self.types)

    def _read(self, blocks: np.ndarray) -> Iterator[tuple[Blocks, Slots]]:
        """Each stretch of these blocks that has the same columns."""
        shards, start = self._shard_blocks.searchsorted(blocks, "right") - 1, 0
        for types, alike in itertools.groupby(self.shards[n][0].columns for n in shards.tolist()):
            stop, slots = start + len(list(alike)), slots_of(types)
            yield self._read_alike(blocks[start:stop], shards[start:stop], slots), slots
            start = stop

    def _read_alike(self, blocks: np.ndarray, shards: np.ndarray, slots: Slots) -> Blocks:
        bounds = np.append(0, np.cumsum(self._offsets[blocks + 1] - self._offsets[blocks]))
        data = self._read_from_disk(blocks, shards, bounds)
        if data is None:
            data = np.concatenate([self._verified(block) for block in blocks.tolist()])
        try:
            return find_blocks(data, bounds, self.block_sizes[blocks], slots, self.game)
        except MALFORMED as error:
            if len(blocks) > 1:  # Read alone, the one that is at fault raises its own error.
                for block in blocks.tolist():
                    self.read_block(block)
            shard = int(shards[0])
            offset = self._offsets[blocks[0]] - self._offsets[self._shard_blocks[shard]]
            self._damaged(shard, f"the block at byte {offset:,} is malformed: {error}")

    def _read_from_disk(
        self, blocks: np.ndarray, shards: np.ndarray, bounds: np.ndarray
    ) -> np.ndarray | None:
        """Do what `_verified` does for many blocks at once. None if any needs a closer look."""
        is_little = len(blocks) == 1 and bounds[-1] < _LARGE_BLOCK  # It is not worth compiling for.
        if is_little or not isinstance(self.root, DiskPath) or (bounds % SECTOR).any():
            return None
        files: list[Any] = [self.file(shard) for shard in shards.tolist()]
        shard_starts = self._offsets[self._shard_blocks[shards]]
        shard_ends = self._offsets[self._shard_blocks[shards + 1]]
        data, sizes = read_ranges(files, self._offsets[blocks] - shard_starts, bounds)
        if (sizes != shard_ends - shard_starts).any():
            return None
        # One CRC-32 covers all the blocks. Each call lets go of the GIL, and may wait milliseconds
        # to get it back from the training loop. Combining the stored checksums keeps it.
        checksums, lengths = self._checksums[blocks].tolist(), np.diff(bounds).tolist()
        expected = 0
        for checksum, length in zip(checksums, lengths, strict=True):
            expected = zlib_ng.crc32_combine(expected, checksum, length)
        return data if zlib_ng.crc32(data.data) == expected else None

    def _verified(self, block: int) -> np.ndarray:
        """Read a block as uint8, or raise an error that says what is wrong with them."""
        shard = self.shard_of(block)
        file = self.file(shard)
        shard_start, shard_end = self._offsets[self._shard_blocks[shard : shard + 2]].tolist()
        start, end = self._offsets[block : block + 2].tolist()
        offset, expected = start - shard_start, shard_end - shard_start

        def read() -> bytes:
            data, size = file.read_range(offset, end - start)
            if size != expected:
                self._damaged(shard, f"it has {size:,} bytes, not {expected:,}")
            if zlib_ng.crc32(data) != self._checksums[block]:
                self._damaged(shard, f"the block at byte {offset:,} fails its checksum")
            return data

        def read_unless_pruned() -> bytes:
            try:
                return file.recheck(read)
            except MissingError as error:
                raise self.missing(file, shard, error) from error

        try:
            if self._has_lost_a_shard:  # Or `verify` would wait for each one that is lost.
                return np.frombuffer(read_unless_pruned(), np.uint8)
            return np.frombuffer(file.when_visible(read_unless_pruned), np.uint8)
        except MissingError:
            self._has_lost_a_shard = True
            raise

    def _damaged(self, shard: int, reason: str) -> NoReturn:
        raise DataError(
            f"{self.file(shard)} is damaged: {reason}. {_remedy(self.shards[shard][0])}"
        )

    def missing(self, file: ReadablePath, shard: int, cause: MissingError) -> LoaderError:
        """The error for a missing file of that shard's build."""
        first = self._starts[self._shard_blocks[shard]]
        with contextlib.suppress(LoaderError):
            if self._can_be_pruned and first < read_manifest(self.root).pruned_positions(self.name):
                return PrunedError(
                    f"{file} was pruned after the dataset was opened. Open it again, or call "
                    "feed.refresh(). Let prune keep more positions than a feed's window."
                )
        remedy = _remedy(self.shards[shard][0])
        return MissingError(
            f"{file} {absence(cause)}. {remedy} If the dataset was just replaced, open it again."
        )


def _padding(types: ColumnTypes, blocks: int) -> int:
    """About what so many plain blocks take beyond their values."""
    stored = sum(held.constant is None for held in types.values())
    return _MEMBER_BYTES * (stored + 1) * blocks


def _remedy(build: Build) -> str:
    if build.is_shuffled:
        return "Restore it from a copy, or repeat the conversion, which rewrites damaged shards."
    return "Restore it from a copy, or prune the dataset past it."


def _fingerprint(before: str, shards: list[tuple[Build, Shard]]) -> str:
    """It differs if any position does. Stored feed states depend on its value."""
    lines = [before, *(f"{build.shard_path(s)} {s.block_crc32}" for build, s in shards), ""]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
