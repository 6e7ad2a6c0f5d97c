"""A build's files: shards in a folder of their own, which no reader sees until it is published."""

import contextlib
import io
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loader.dataset import tar
from loader.dataset.blocks import EARLIER_STAMPS, MALFORMED, STAMP, pack_block, stored_blocks
from loader.dataset.folder import is_whole_flush
from loader.dataset.manifest import Build, Json, Manifest, Shard, from_words, to_words
from loader.dataset.tracing import pack_source_rows, read_origins
from loader.errors import DataError, MissingError
from loader.games import Game
from loader.storage import WritablePath
from loader.table.layouts import layout_of
from loader.table.positions import Positions
from loader.table.schema import ColumnType, ColumnTypes, relative_width

BLOCK_POSITIONS = 8192


@dataclass(frozen=True)
class WrittenShard:
    split: str
    shard: Shard
    types: dict[str, ColumnType]
    full_history: int  # how many of its positions have it
    was_there: bool

    def from_source_row(self, first: int) -> "WrittenShard":
        """For a shard that is not shuffled, and follows another in its build's sources."""
        return replace(self, shard=replace(self.shard, first_source_row=first))


def write_shard(
    folder: WritablePath,
    split: str,
    number: int,
    first: int,
    game: Game,
    table: Positions,
    only: Sequence[Shard] | None = None,
) -> WrittenShard:
    """Write a split's shard `number`, which starts at index `first`, unless it is there already.

    Args:
        only: If given, the published shard that this is to repeat, or none. A shard that differs
            from it is described, but not written.
    """
    size = _block_positions(table.types)

    def packed(start: int, stamp: Json) -> bytes:
        block = pack_block(table.slice(start, start + size), game, first + start, stamp)
        # With the archive's end in the last block, the checksums cover the file to its last byte.
        return block + tar.END_OF_ARCHIVE if start + size >= len(table) else block

    stamp = STAMP
    if only:  # Its first block's checksum tells which stamp it was given.
        checksum = from_words(only[0].block_crc32)[0]
        fitting = (s for s in (STAMP, *EARLIER_STAMPS) if zlib.crc32(packed(0, s)) == checksum)
        stamp = next(fitting, STAMP)

    # Each block is let go once it is in `content`, since fresh memory costs more than packing does.
    content, sizes, checksums = io.BytesIO(), [], []
    for start in range(0, len(table), size):
        block = packed(start, stamp)
        sizes.append(content.write(block))
        checksums.append(zlib.crc32(block))
    name = f"{split}-{number:06d}.tar"
    shard = Shard(name, len(table), to_words(sizes), to_words(checksums))

    may_write = only is None or shard in only
    was_there = may_write and not write_unless_there(folder / shard.file, content.getvalue())
    if may_write and "source_row" in table.scratch:
        write_unless_there(
            folder / shard.source_rows_file, pack_source_rows(table.scratch["source_row"])
        )
    full_history = int(layout_of(game).has_full_history(table).sum())
    return WrittenShard(split, shard, table.types, full_history, was_there)


def _block_positions(types: ColumnTypes) -> int:
    return math.ceil(BLOCK_POSITIONS / relative_width(types))


def write_unless_there(file: WritablePath, data: bytes) -> bool:
    """Write the file unless it has this content already. Returns whether it was written."""
    with contextlib.suppress(MissingError):
        if file.read() == data:
            return False
    file.write(data)
    return True


def describe_build(
    build_id: str, options: Json, counts: dict[str, int], written: Sequence[WrittenShard]
) -> Build:
    """The manifest's entry for shards that all have the same columns."""
    splits: dict[str, list[Shard]] = {}
    for each in written:
        splits.setdefault(each.split, []).append(each.shard)
    types = written[0].types
    return Build(build_id, options, _block_positions(types), types, counts, splits)


def describe_stored_build(root: WritablePath, build_id: str, names: set[str]) -> tuple[Game, Build]:
    """The game and the entry of a build whose entry is lost, from the files of these names.

    The files do not tell its options, nor its counts of what was left out.
    """
    is_shuffled = not is_whole_flush(names)
    written: list[WrittenShard] = []
    rows = block_positions = 0
    for name in sorted(name for name in names if name.endswith(".tar")):
        file = root / f"{build_id}/{name}"
        try:
            blocks, games, tables = zip(*stored_blocks(file.read()), strict=True)
        except (*MALFORMED, EOFError) as error:
            raise DataError(f"{file} is damaged ({error}).") from error
        game, positions = games[0], sum(map(len, tables))
        full_history = sum(int(layout_of(game).has_full_history(table).sum()) for table in tables)
        sizes, checksums = list(map(len, blocks)), list(map(zlib.crc32, blocks))
        shard = Shard(name, positions, to_words(sizes), to_words(checksums))
        described = WrittenShard(name.partition("-")[0], shard, tables[0].types, full_history, True)
        written.append(described if is_shuffled else described.from_source_row(rows))
        rows += positions
        block_positions = max(block_positions, len(tables[0]))

    counts = {"rows_read": rows, "rejected": 0, "duplicates_removed": 0}
    counts["full_history"] = sum(each.full_history for each in written)
    build = describe_build(build_id, {} if is_shuffled else {"shuffled": False}, counts, written)
    games_by_key = len(set(read_origins(root, build).spans["key"].tolist()))
    counts = counts | {"games": games_by_key}
    return game, replace(build, block_positions=block_positions, counts=counts)


def new_manifest(game: Game, build: Build, positions: int) -> Manifest:
    """The manifest of a dataset of one build, which was made from so many positions."""
    return Manifest(game, lanes_for(positions), [build])


def lanes_for(positions: int) -> int:
    """More lanes let more ranks share the reading, but each lane keeps a block in memory."""
    lanes = 64
    while lanes < 1024 and positions > 64 * lanes * BLOCK_POSITIONS:
        lanes *= 2
    return lanes
