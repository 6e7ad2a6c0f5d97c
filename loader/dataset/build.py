"""Writing a build: shards in a folder of their own, which no reader sees until it is published."""

import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loader.dataset import tar
from loader.dataset.blocks import pack_block
from loader.dataset.layouts import layout_of
from loader.dataset.manifest import Build, Manifest, Shard, to_words
from loader.dataset.origins import pack_source_rows, source_rows_name
from loader.dataset.schema import ColumnType
from loader.dataset.table import Positions
from loader.errors import MissingError
from loader.games import Game
from loader.storage import WritablePath

BLOCK_POSITIONS = 8192


@dataclass(frozen=True)
class WrittenShard:
    split: str
    shard: Shard
    types: dict[str, ColumnType]
    full_history: int  # how many of its positions have it
    was_there: bool


def write_shard(
    folder: WritablePath, split: str, number: int, first: int, game: Game, table: Positions
) -> WrittenShard:
    """Write a split's shard `number`, which starts at index `first`, unless it is there already."""
    blocks = [
        pack_block(table.slice(start, start + BLOCK_POSITIONS), game, first + start)
        for start in range(0, len(table), BLOCK_POSITIONS)
    ]
    blocks[-1] += tar.END_OF_ARCHIVE  # So that the checksums cover the file to its last byte.
    sizes, checksums = to_words(list(map(len, blocks))), to_words(list(map(zlib.crc32, blocks)))
    shard = Shard(f"{split}-{number:06d}.tar", len(table), sizes, checksums)

    was_there = not write_unless_there(folder / shard.file, b"".join(blocks))
    if "source_row" in table.scratch:
        write_unless_there(
            folder / source_rows_name(shard), pack_source_rows(table.scratch["source_row"])
        )
    full_history = int(layout_of(game).has_full_history(table).sum())
    return WrittenShard(split, shard, table.types, full_history, was_there)


def write_unless_there(file: WritablePath, data: bytes) -> bool:
    """Write the file unless it has this content already. Returns whether it was written."""
    with contextlib.suppress(MissingError):
        if file.read() == data:
            return False
    file.write(data)
    return True


def describe_build(
    build_id: str, options: dict[str, Any], counts: dict[str, int], written: Sequence[WrittenShard]
) -> Build:
    """The manifest's entry for shards that all have the same columns."""
    splits: dict[str, list[Shard]] = {}
    for each in written:
        splits.setdefault(each.split, []).append(each.shard)
    return Build(build_id, options, BLOCK_POSITIONS, written[0].types, counts, splits)


def new_manifest(game: Game, build: Build, positions: int) -> Manifest:
    """The manifest of a dataset of one build, which was made from so many positions."""
    return Manifest(game, lanes_for(positions), [build])


def lanes_for(positions: int) -> int:
    """More lanes let more ranks share the reading, but each lane keeps a block in memory."""
    lanes = 64
    while lanes < 1024 and positions > 64 * lanes * BLOCK_POSITIONS:
        lanes *= 2
    return lanes
