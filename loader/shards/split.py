"""One split of a dataset as numbered blocks, each verified whenever it is read."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from loader.errors import DataError, MissingError, UsageError
from loader.positions import Positions
from loader.shards.blocks import unpack_block
from loader.shards.manifest import Manifest, from_words
from loader.storage import Location

_REMEDY = "Restore it from a copy, or repeat the conversion, which rewrites damaged shards."


class Split:
    def __init__(self, root: Location, manifest: Manifest, name: str) -> None:
        if name not in manifest.positions:
            hint = " Convert with --holdout to make one." if name == "val" else ""
            raise UsageError(
                f"{root} has no split {name!r}, only {', '.join(manifest.positions)}.{hint}"
            )
        self.root, self.name, self.game, self.lanes = root, name, manifest.game, manifest.lanes
        self._shards = [(b, shard) for b in manifest.builds for shard in b.splits.get(name, [])]
        self._files = [root / f"{build.id}/{shard.file}" for build, shard in self._shards]
        # A column that only some builds have cannot be served for all positions.
        builds = [build for build in manifest.builds if build.splits.get(name)]
        self.columns = [c for c in builds[0].columns if all(c in b.columns for b in builds)]
        self._uneven = list({c for b in builds for c in b.columns} - set(self.columns))

        sizes, fingerprint = [], hashlib.sha256(f"{self.lanes} lanes\n".encode())
        for build, shard in self._shards:
            ends = np.arange(0, shard.positions, build.block_positions)
            sizes.append(np.diff(ends, append=shard.positions))
            fingerprint.update(f"{build.id}/{shard.file} {shard.block_crc32}\n".encode())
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
        file, (build, _) = self._files[shard], self._shards[shard]
        shard_start, shard_end = self._offsets[self._shard_blocks[shard : shard + 2]].tolist()
        start, end = self._offsets[block : block + 2].tolist()
        offset, expected = start - shard_start, shard_end - shard_start
        try:
            data, size = file.read_range(offset, end - start)
        except MissingError as error:
            raise MissingError(
                f"{file} is missing. {_REMEDY} If the dataset was just replaced, open it again."
            ) from error
        if size != expected:
            _damaged(file, f"it has {size:,} bytes, not {expected:,}")
        if zlib.crc32(data) != self._checksums[block]:
            _damaged(file, f"the block at byte {offset:,} fails its checksum")
        try:
            table = unpack_block(data, build, int(self.block_sizes[block]), self.game)
        except (ValueError, KeyError, TypeError) as error:
            _damaged(file, f"the block at byte {offset:,} is malformed: {error}")
        return table.without(*self._uneven) if self._uneven else table


def _damaged(file: Location, reason: str) -> NoReturn:
    raise DataError(f"{file} is damaged: {reason}. {_REMEDY}")
