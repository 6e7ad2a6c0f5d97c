"""The global shuffle, and the tasks that write its result as shards."""

import functools
from collections.abc import Callable

import numpy as np

from loader.conversion import exchange
from loader.conversion.deduplicate import Deduplication
from loader.conversion.exchange import BUCKET_SHIFT
from loader.conversion.numbering import Corpus
from loader.conversion.options import SPLITS
from loader.conversion.runner import Call, Runner, Task, run_all
from loader.dataset.build import WrittenShard, write_shard
from loader.dataset.table import Positions
from loader.hashing import derive_key, permute_all
from loader.storage import WritablePath

SHARD_POSITIONS = 1 << 20


def write_shards(
    runner: Runner,
    corpus: Corpus,
    kept: Deduplication,
    seed: int,
    folder: WritablePath,
    with_sources: bool,
    shown: bool,
) -> list[WrittenShard]:
    """Sort each split by a permutation of the ordinals, and cut it into shards of like size."""
    shards = np.array([-(-size // SHARD_POSITIONS) for size in kept.split_sizes])
    route = functools.partial(
        _route, corpus.ordinals, derive_key("shuffle", seed), shards, with_sources
    )
    buckets = exchange.exchange(runner, kept.parts, route, int(shards.sum()), "shuffling", shown)

    calls = []
    for split, members in zip(SPLITS, (buckets[: shards[0]], buckets[shards[0] :]), strict=True):
        first = 0
        for number, parts in enumerate(filter(None, members)):
            write = functools.partial(write_shard, folder, split, number, first, corpus.game)
            size = sum(part.positions for part in parts)
            calls.append(Call(_write_shard, (write,), [part.handle for part in parts], size))
            first += size
    return [result.returned for result in run_all(runner, calls, "writing", shown)]


def _route(
    total: int, key: np.uint64, shards: np.ndarray, with_sources: bool, table: Positions
) -> Positions:
    shuffled = permute_all(table.scratch["ordinal"], total, key)
    bucket = shuffled // -(-total // int(shards[0]))
    if shards[1]:
        in_val = shards[0] + shuffled // -(-total // int(shards[1]))
        bucket = np.where(table.scratch["split"], in_val, bucket)
    return table.keep_scratch(*["trace"] * with_sources).with_scratch(
        sort_key=bucket << BUCKET_SHIFT | shuffled
    )


def _write_shard(write: Callable[[Positions], WrittenShard], *parts: Positions) -> Task:
    table = Positions.concat(parts)
    rows = _sorted_rows(table.scratch["sort_key"])
    table = table.keep_scratch(*table.scratch.keys() - {"sort_key"}).take(rows)
    yield from ()  # This task has no outputs.
    return write(table)


def _sorted_rows(keys: np.ndarray) -> np.ndarray:
    """argsort of distinct int64 values: a plain scatter where they leave few gaps, as is usual."""
    least, span = keys.min(), np.ptp(keys) + 1
    if span > 4 * len(keys):
        return np.argsort(keys)
    rows = np.full(span, -1, np.int32)
    rows[keys - least] = np.arange(len(keys), dtype=np.int32)
    return rows[rows >= 0].astype(np.int64)
