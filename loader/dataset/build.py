"""A build's files: shards in a folder of their own, which no reader sees until it is published."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from zlib_ng import zlib_ng

from loader.dataset import packing, tar
from loader.dataset.blocks import (
    EARLIER_STAMPS,
    MALFORMED,
    STAMP,
    Packer,
    pack_block,
    stored_blocks,
)
from loader.dataset.folder import is_whole_flush
from loader.dataset.manifest import Build, Json, Manifest, Shard, from_words, to_words
from loader.dataset.tracing import pack_source_rows, read_origins
from loader.dataset.widths import bytes_of
from loader.errors import DataError, MissingError
from loader.games import Game
from loader.storage import WritablePath
from loader.table.layouts import layout_of
from loader.table.positions import Positions
from loader.table.schema import ColumnType, relative_width

BLOCK_POSITIONS = 8192
_AT_ONCE = 1 << 17  # positions whose boards are compared
_BLOCKS_AT_ONCE = 16  # Gathered together, they find a column in the processor's cache.


@dataclass(frozen=True)
class WrittenShard:
    split: str
    shard: Shard
    types: dict[str, ColumnType]
    block_positions: int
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
    *,
    order: np.ndarray | None = None,
    width: int | None = None,
    may_pack: bool = True,
) -> WrittenShard:
    """Write a split's shard `number`, which starts at index `first`, unless it is there already.

    Args:
        only: If given, the published shard that this is to repeat, or none. A shard that differs
            from it is described, but not written.
        order: int64 (n,): the table's rows as they are to be stored. By default, as they are.
        width: What the blocks are sized by. By default the table's `relative_width`.
        may_pack: If False, all members are plain.
    """
    name = f"{split}-{number:06d}.tar"
    size = block_positions(width or relative_width(table.types))

    def blocks(stamp: Json, packer: Packer | None) -> Iterator[bytes]:
        for start, rows in _cut(table.keep_scratch(), order, size):
            members = pack_block(rows, game, first + start, stamp, packer)
            # With the archive's end in the last block, the checksums cover the whole file.
            yield members + tar.END_OF_ARCHIVE if start + size >= len(table) else members

    def made(stamp: Json, packer: Packer | None) -> tuple[Shard, bytes]:
        # Each block is let go once it is in `content`, since fresh memory is slow to get.
        content, sizes, checksums = io.BytesIO(), [], []
        for members in blocks(stamp, packer):
            sizes.append(content.write(members))
            checksums.append(zlib_ng.crc32(members))
        shard = Shard(name, len(table), to_words(sizes), to_words(checksums))
        return replace(shard, unpacked_bytes=bytes_of(table) if packer else 0), content.getvalue()

    stamp, packs = STAMP, may_pack and bool(packing.packed_columns(table.types))
    if only and not only[0].unpacked_bytes:  # Its first block's checksum tells its stamp.
        checksum = from_words(only[0].block_crc32)[0]
        stamps = (STAMP, *EARLIER_STAMPS)
        fitting = (each for each in stamps if zlib_ng.crc32(next(blocks(each, None))) == checksum)
        stamp, packs = next(fitting, STAMP), False
    pack = packing.packer_of(table.types)
    shard, content = made(stamp, functools.partial(_frame, pack, {}) if packs else None)
    if packs and shard not in (only or ()) and (there := _members_of(folder / name)):
        del content
        shard, content = made(stamp, functools.partial(_frame, pack, there))

    may_write = only is None or shard in only
    was_there = may_write and not write_unless_there(folder / name, content)
    if may_write and "source_row" in table.scratch:
        source_rows = table.scratch["source_row"][slice(None) if order is None else order]
        write_unless_there(folder / shard.source_rows_file, pack_source_rows(source_rows))
    pieces = (table.slice(start, start + _AT_ONCE) for start in range(0, len(table), _AT_ONCE))
    full_history = _count_full_history(game, pieces)
    return WrittenShard(split, shard, table.types, size, full_history, was_there)


def _cut(table: Positions, order: np.ndarray | None, size: int) -> Iterator[tuple[int, Positions]]:
    """The rows in this `order`, `size` at a time, each after the number of those before them."""
    for start in range(0, len(table), _BLOCKS_AT_ONCE * size):
        stop = start + _BLOCKS_AT_ONCE * size
        rows = table.slice(start, stop) if order is None else table.take(order[start:stop])
        for offset in range(0, len(rows), size):
            yield start + offset, rows.slice(offset, offset + size)


def _count_full_history(game: Game, tables: Iterable[Positions]) -> int:
    return sum(int(layout_of(game).has_full_history(table).sum()) for table in tables)


def block_positions(width: int) -> int:
    return math.ceil(BLOCK_POSITIONS / width)


def _frame(
    pack: Callable[[bytes], bytes], there: Mapping[str, memoryview], name: str, content: bytes
) -> bytes:
    """A `Packer` that keeps a member which another version of zstd has made of the same content."""
    with contextlib.suppress(KeyError, ValueError):
        if packing.unpack_member(there[name]) == content:
            return bytes(there[name])
    return pack(content)


def _members_of(file: WritablePath) -> dict[str, memoryview]:
    """Nothing, if it is missing or is no tar."""
    try:
        return dict(tar.members(file.read()))
    except (MissingError, ValueError):
        return {}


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
    size = max(each.block_positions for each in written)
    return Build(build_id, options, size, written[0].types, counts, splits)


def describe_stored_build(root: WritablePath, build_id: str, names: set[str]) -> tuple[Game, Build]:
    """The game and the entry of a build whose entry is lost, from the files of these names.

    The files do not tell its options, nor its counts of what was left out.
    """
    is_shuffled = not is_whole_flush(names)
    written: list[WrittenShard] = []
    rows = 0
    for name in sorted(name for name in names if name.endswith(".tar")):
        file = root / f"{build_id}/{name}"
        try:
            blocks, games, tables = zip(*stored_blocks(file.read()), strict=True)
        except (*MALFORMED, EOFError) as error:
            raise DataError(f"{file} is damaged ({error}).") from error
        game, positions = games[0], sum(map(len, tables))
        full_history = _count_full_history(game, tables)
        sizes, checksums = list(map(len, blocks)), list(map(zlib_ng.crc32, blocks))
        shard = Shard(name, positions, to_words(sizes), to_words(checksums))
        if any(member.endswith(packing.ENDING) for member, _ in tar.members(blocks[0])):
            shard = replace(shard, unpacked_bytes=sum(map(bytes_of, tables)))
        split, first = name.partition("-")[0], tables[0]
        described = WrittenShard(split, shard, first.types, len(first), full_history, True)
        written.append(described if is_shuffled else described.from_source_row(rows))
        rows += positions

    counts = {"rows_read": rows, "rejected": 0, "duplicates_removed": 0}
    counts["full_history"] = sum(each.full_history for each in written)
    build = describe_build(build_id, {} if is_shuffled else {"shuffled": False}, counts, written)
    games_by_key = len(set(read_origins(root, build).spans["key"].tolist()))
    counts = counts | {"games": games_by_key}
    return game, replace(build, counts=counts)


def new_manifest(game: Game, build: Build, positions: int) -> Manifest:
    """The manifest of a dataset of one build, which was made from so many positions."""
    return Manifest(game, lanes_for(positions), [build])


def lanes_for(positions: int) -> int:
    """More lanes let more ranks share the reading, but each lane keeps a block in memory."""
    lanes = 64
    while lanes < 1024 and positions > 64 * lanes * BLOCK_POSITIONS:
        lanes *= 2
    return lanes
