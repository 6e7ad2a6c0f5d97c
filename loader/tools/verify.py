"""Checking every byte of a dataset against its manifest."""

import functools

from loader import progress
from loader.errors import DataError, LoaderError, MissingError
from loader.prefetch import map_ahead, thread_pool
from loader.shards.manifest import Manifest
from loader.shards.split import Split
from loader.storage import Location

_READS = 8


def find_damage(root: Location, manifest: Manifest, shown: bool = False) -> list[LoaderError]:
    """One error for each shard that is damaged or missing."""
    damage = []
    total = sum(manifest.positions.values())
    with (
        thread_pool(_READS, "verify") as pool,
        progress.stage("verifying", total, shown) as advance,
    ):
        for name in manifest.positions:
            split = Split(root, manifest, name)
            check = functools.partial(_check_shard, split)
            for positions, error in map_ahead(pool, check, split.shard_blocks(), _READS):
                advance(positions)
                damage += [error] if error else []
    return damage


def _check_shard(split: Split, blocks: range) -> tuple[int, LoaderError | None]:
    positions = int(split.block_sizes[blocks].sum())
    try:
        for block in blocks:
            split.read_block(block)
    except (DataError, MissingError) as error:
        return positions, error
    return positions, None
