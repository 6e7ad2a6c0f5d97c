"""Storing where positions came from, and tracing one position back.

A build's `Origins` and its positions' source rows lie beside its shards, and are no part of its
identity. A feed reads neither.
"""

from __future__ import annotations

import functools
import json
import zlib
from dataclasses import dataclass

import numpy as np

from loader.dataset.folder import ORIGINS
from loader.dataset.manifest import BAD_JSON, Build, Shard
from loader.dataset.split import Split
from loader.errors import DataError, MissingError
from loader.storage import ReadablePath
from loader.table.origins import NO_ORIGINS, SPAN, TEXTS, UNKNOWN_PLY, Origins
from loader.table.positions import Positions

ORIGINS_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """Where a position came from. What is not known is None."""

    file: str | None  # from the source that was named; in an archive, on to the member
    line: int | None  # of the row or, for most game records, on which the game begins
    ply: int | None  # how many moves were played before it
    black: str | None = None
    white: str | None = None
    black_rank: str | None = None
    white_rank: str | None = None

    def __str__(self) -> str:
        known: dict[str, object] = {"line": self.line, "ply": self.ply}
        for side, name, rank in (
            ("Black", self.black, self.black_rank),
            ("White", self.white, self.white_rank),
        ):
            known[side] = f"{name or '?'} ({rank})" if rank else name
        facts = (f"{label} {value}" for label, value in known.items() if value is not None)
        return ", ".join([self.file or "a Writer", *facts])


def pack_origins(origins: Origins) -> bytes:
    head = {"version": ORIGINS_VERSION, "texts": origins.texts, "roots": origins.roots}
    if origins.copied:
        head["copied"] = True
    spans = origins.changed(start=np.diff(origins.spans["start"], prepend=0)).spans
    # Like bytes of all spans go together, which compresses best.
    planes = spans.view(np.uint8).reshape(len(spans), SPAN.itemsize).T
    return zlib.compress(json.dumps(head).encode() + b"\n" + planes.tobytes(), 1)


def unpack_origins(data: bytes, file: object) -> Origins:
    try:
        line, _, planes = zlib.decompress(data).partition(b"\n")
        if (head := json.loads(line))["version"] > ORIGINS_VERSION:
            raise DataError(f"{file} is from a newer release. Upgrade board-loader.")
        rows = np.frombuffer(planes, np.uint8).reshape(SPAN.itemsize, -1).T.copy()
        roots, copied = tuple(head["roots"]), head.get("copied", False)
        read = Origins(rows.view(SPAN).ravel(), head["texts"], roots, copied)
    except (zlib.error, *BAD_JSON) as error:
        raise _damaged(file) from error
    return read.changed(start=np.cumsum(read.spans["start"]))


def pack_source_rows(source_rows: np.ndarray) -> bytes:
    """Each in as few bytes as the largest needs, lowest first, and then a checksum."""
    width = max(-(-int(source_rows.max()).bit_length() // 8), 1)
    wide = source_rows.astype("<u4" if width <= 4 else "<u8", copy=False)
    data = wide.view(np.uint8).reshape(len(source_rows), -1)[:, :width].T.tobytes()
    return data + zlib.crc32(data).to_bytes(4, "little")


def read_origins(root: ReadablePath, build: Build) -> Origins:
    """`NO_ORIGINS` if the build has none."""
    file = root / f"{build.id}/{ORIGINS}"
    try:
        return file.recheck(lambda: unpack_origins(file.read(), file))
    except MissingError:
        return NO_ORIGINS


def read_source_rows(root: ReadablePath, build: Build, shard: Shard) -> np.ndarray:
    """int64 (positions,), for a build that has origins."""
    if not build.is_shuffled:
        return np.arange(shard.positions) + shard.first_source_row
    file = root / f"{build.id}/{shard.source_rows_file}"

    def read() -> np.ndarray:
        data = file.read()
        width, rest = divmod(len(data) - 4, shard.positions)
        if rest or not 0 < width <= 8 or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise _damaged(file)
        source_rows = np.zeros((shard.positions, 8), np.uint8)
        source_rows[:, :width] = np.frombuffer(data[:-4], np.uint8).reshape(width, -1).T
        return source_rows.view("<i8").ravel()

    return file.recheck(read)


def check_source_rows(root: ReadablePath, build: Build, shard: Shard) -> None:
    """Raise unless they are whole, or the build has no origins: people delete those on purpose."""
    try:
        read_source_rows(root, build, shard)
    except (DataError, MissingError):
        if read_origins(root, build) is not NO_ORIGINS:
            raise


class Tracer:
    """Finds the sources of a split's positions, and keeps what it read last."""

    def __init__(self, split: Split) -> None:
        self._split, root, shards = split, split.root, split.shards
        builds = {build.id: build for build, _ in shards}
        self._origins = functools.lru_cache(4)(lambda id: read_origins(root, builds[id]))
        self._source_rows = functools.lru_cache(4)(
            lambda shard: read_source_rows(root, *shards[shard])
        )

    def of_block(self, block: int) -> tuple[Origins, np.ndarray]:
        """The origins of its build, and its positions' int64 source rows."""
        split, shard = self._split, self._split.shard_of(block)
        origins, size = self._origins(split.shards[shard][0].id), split.block_sizes[block]
        if origins is NO_ORIGINS:
            return origins, np.zeros(size, np.int64)
        start = split.block_firsts[block] - split.block_firsts[split.blocks_of(shard)[0]]
        return origins, self._source_rows(shard)[start : start + size]

    def source(self, index: int, position: Positions) -> Origin | None:
        """Of the position with this index, or None if none was recorded."""
        block = self._split.block_of(index)
        origins, source_rows = self.of_block(block)
        source_row = source_rows[index - self._split.block_firsts[block] :][:1]
        (at,) = origins.find(source_row)
        if not origins.recorded[at]:
            return None
        span, ply = origins.spans[at], int(origins.plies(source_row, position, self._split.game)[0])
        file, *players = (origins.texts[span[name]] or None for name in TEXTS)
        line = int(span["line"] + span["step"] * (source_row[0] - span["start"]))
        return Origin(file, line or None, None if ply == UNKNOWN_PLY else ply, *players)


def _damaged(file: object) -> DataError:
    return DataError(f"{file} is damaged. Restore it from a copy, or repeat the conversion.")
