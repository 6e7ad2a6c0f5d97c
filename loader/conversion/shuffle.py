"""The global shuffle, and the tasks that write its result as shards."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from loader.conversion import exchange, parcels
from loader.conversion.deduplicate import Deduplication
from loader.conversion.exchange import BUCKET_SHIFT
from loader.conversion.numbering import Corpus
from loader.conversion.options import SPLITS
from loader.conversion.runner import Call, Runner, Task, run_all
from loader.dataset.build import WrittenShard, block_positions, write_shard
from loader.dataset.manifest import Build
from loader.hashing import derive_key, permute_all
from loader.storage import WritablePath
from loader.table.positions import Positions
from loader.table.schema import relative_width

SHARD_POSITIONS = 1 << 20


def write_shards(
    runner: Runner,
    corpus: Corpus,
    kept: Deduplication,
    seed: int,
    folder: WritablePath,
    with_sources: bool,
    shown: bool,
    published: Build | None = None,
) -> list[WrittenShard]:
    """Sort each split by a permutation of the ordinals, and cut it into shards of like size.

    If the folder is that of a `published` build, only shards that it lists just so are written.
    """
    width, without_lists = corpus.width, relative_width(corpus.types)
    if published and published.block_positions == block_positions(without_lists):
        width = without_lists  # Earlier releases did not count them.
    train_shards, val_shards = (
        math.ceil(size * width / SHARD_POSITIONS) for size in kept.split_sizes
    )
    key = derive_key("shuffle", seed)
    route = functools.partial(_route, corpus.ordinals, key, train_shards, val_shards, with_sources)
    shards = train_shards + val_shards
    if shards == 1:  # No position needs to move.
        buckets = [[part.then(route) for part in kept.parts]]
    else:
        buckets = exchange.exchange(runner, kept.parts, route, shards, width, "shuffling", shown)

    calls = []
    by_split = (buckets[:train_shards], buckets[train_shards:])
    for split, members in zip(SPLITS, by_split, strict=True):
        first = 0
        for number, parts in enumerate(filter(None, members)):
            write = functools.partial(
                write_shard, folder, split, number, first, corpus.game, width=width
            )
            if published:
                listed = published.splits.get(split, [])[number : number + 1]
                write = functools.partial(write, only=listed)
            size = sum(part.positions for part in parts)
            handles = [part.handle for part in parts]
            arguments = (write, size, [part.prepare for part in parts])
            calls.append(Call(_write_shard, arguments, handles, size, one_by_one=True))
            parts.clear()  # So they are freed once their shard is written.
            first += size
    return [result.returned for result in run_all(runner, calls, "writing", shown)]


def _route(
    total: int,
    key: np.uint64,
    train_shards: int,
    val_shards: int,
    with_sources: bool,
    table: Positions,
) -> Positions:
    """Give each position a `sort_key`: its shard, and then its place in the shuffled order."""
    shuffled = permute_all(table.scratch["ordinal"], total, key)
    bucket = shuffled // math.ceil(total / max(train_shards, 1))  # An append may have none.
    if val_shards:
        in_val = train_shards + shuffled // math.ceil(total / val_shards)
        bucket = np.where(table.scratch["split"], in_val, bucket)
    table = table.keep_scratch("source_row") if with_sources else table.keep_scratch()
    return table.with_scratch(sort_key=bucket << BUCKET_SHIFT | shuffled)


def _write_shard(
    write: Callable[..., WrittenShard],
    size: int,
    prepares: list[exchange.Step | None],
    parts: Iterator[Positions],
) -> Task:
    table = parcels.joined(exchange.prepared(prepares, parts), size)
    order = _sorted_rows(table.scratch["sort_key"])
    table = table.keep_scratch(*(name for name in table.scratch if name != "sort_key"))
    yield from ()  # This task has no outputs.
    return write(table, order=order)


def _sorted_rows(keys: np.ndarray) -> np.ndarray:
    """`np.argsort` of distinct int64 keys. Where they leave few gaps, each is put in its place."""
    least, span = keys.min(), np.ptp(keys) + 1
    if span > 4 * len(keys):
        return np.argsort(keys)
    rows = np.full(span, -1, np.int32)
    rows[keys - least] = np.arange(len(keys), dtype=np.int32)
    return rows[rows >= 0].astype(np.int64)
