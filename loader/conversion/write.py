"""The global shuffle, and the tasks that write its result as shards."""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np

from loader.conversion import exchange
from loader.conversion.census import Census
from loader.conversion.corpus import Corpus
from loader.conversion.exchange import BUCKET_SHIFT
from loader.conversion.options import SPLITS
from loader.conversion.runner import Call, Runner, Task, run_all
from loader.errors import MissingError
from loader.games import Game
from loader.hashing import derive_key, permute_all
from loader.layouts import layout_of
from loader.positions import Positions
from loader.shards import blocks
from loader.shards.manifest import Column, Shard
from loader.storage import Folder

SHARD_POSITIONS = 1 << 20


@dataclass(frozen=True)
class Written:
    split: str
    shard: Shard
    columns: dict[str, Column]
    cells: str
    full_history: int
    was_there: bool


def write_shards(
    runner: Runner, corpus: Corpus, census: Census, seed: int, folder: Folder, shown: bool
) -> list[Written]:
    """Sort each split by a permutation of the ordinals, and cut it into shards of like size."""
    shards = np.array([-(-size // SHARD_POSITIONS) for size in census.split_sizes])
    route = functools.partial(_route, corpus.positions, derive_key("shuffle", seed), shards)
    buckets = exchange.exchange(runner, census.parts, route, int(shards.sum()), "shuffling", shown)

    calls = []
    for split, members in zip(SPLITS, (buckets[: shards[0]], buckets[shards[0] :]), strict=True):
        first = 0
        for number, parts in enumerate(filter(None, members)):
            file, size = f"{split}-{number:06d}.tar", sum(part.positions for part in parts)
            arguments = (folder, file, split, corpus.game, first, list(corpus.constants))
            calls.append(Call(_write_shard, arguments, [part.handle for part in parts], size))
            first += size
    return [result.note for result in run_all(runner, calls, "writing", shown)]


def _route(total: int, key: np.uint64, shards: np.ndarray, table: Positions) -> Positions:
    shuffled = permute_all(table["ordinal"], total, key)
    bucket = shuffled // -(-total // int(shards[0]))
    if shards[1]:
        in_val = shards[0] + shuffled // -(-total // int(shards[1]))
        bucket = np.where(table["split"], in_val, bucket)
    return table.without("ordinal", "split").with_columns(place=bucket << BUCKET_SHIFT | shuffled)


def _write_shard(
    folder: Folder,
    file: str,
    split: str,
    game: Game,
    first: int,
    constants: list[str],
    *parts: Positions,
) -> Task:
    table = Positions.concat(parts)
    table = table.without("place").take(_sorted_rows(table["place"]))
    # A column may happen to be constant here; it is stored unless it is so in every shard.
    table = table.with_columns(**{c: table[c] for c in table.columns if c not in constants})
    data, shard = blocks.pack_shard(file, table, game, first)
    was_there = False
    with contextlib.suppress(MissingError):
        was_there = (folder / file).read() == data
    if not was_there:
        (folder / file).write(data)
    yield from ()
    full = int(layout_of(game).has_full_history(table).sum())
    return Written(
        split, shard, blocks.describe_columns(table), table.cells.dtype.name, full, was_there
    )


def _sorted_rows(place: np.ndarray) -> np.ndarray:
    """argsort of distinct int64 values: a plain scatter where they leave few gaps, as is usual."""
    least, span = place.min(), np.ptp(place) + 1
    if span > 4 * len(place):
        return np.argsort(place)
    rows = np.full(span, -1, np.int32)
    rows[place - least] = np.arange(len(place), dtype=np.int32)
    return rows[rows >= 0].astype(np.int64)
