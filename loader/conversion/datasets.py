"""Datasets as sources: for merging, filtering, removing duplicates and holding out anew."""

import dataclasses
import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion import exchange
from loader.conversion.filters import kept_rows
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import Chunk, ReadStats
from loader.conversion.runner import Call, Task
from loader.conversion.where import OF_THE_MOVER
from loader.dataset.manifest import Build, Manifest
from loader.dataset.origins import NO_ORIGINS, Origins, read_origins, read_traces
from loader.dataset.snapshot import Snapshot, Split
from loader.dataset.table import Positions
from loader.errors import UsageError
from loader.games import Game
from loader.readers.records import ReadOptions, left_out
from loader.storage import ReadablePath
from loader.threads import OrderedMap

_READS = 8  # at once
_MOST_SHARDS = 1000  # in a task; a Writer's may hold a single game


@dataclass(frozen=True)
class _Shard:
    root: ReadablePath
    game: Game
    build: Build  # with this shard alone
    first_trace: int  # what is added to its traces
    has_origins: bool


@dataclass(frozen=True)
class Datasets:
    """The datasets among the sources, each at the commit that it had when they were opened."""

    calls: list[Call]
    origins: Origins  # of them all, one after another
    games: Counter[Game]
    left_out: Counter[str]


def open_datasets(
    roots: Sequence[ReadablePath], wanted: ReadOptions, options: BuildOptions
) -> Datasets:
    builds, games, others = list[tuple[Snapshot, Build]](), Counter[Game](), Counter[str]()
    for snapshot in map(Snapshot.open, roots):
        count = snapshot.counts.get("games", 1) if snapshot.positions else 0
        if wanted.admits(snapshot.game):
            builds += [(snapshot, build) for build in snapshot.builds]
            games[snapshot.game] += count
        else:
            others[left_out(snapshot.game, wanted).what] += count
    builds.sort(key=lambda pair: pair[1].id)

    shards, parts, first = [], [Origins.of([])], 0
    with OrderedMap(
        lambda b: read_origins(b[0].root, b[1]), builds, "read", _READS, io=True
    ) as all_origins:
        for (snapshot, build), origins in zip(builds, all_origins, strict=True):
            if not origins.recorded.all() and (need := _need_for_origins(options, snapshot.game)):
                raise UsageError(
                    f"{snapshot.root} has positions with no recorded source, which {need}. "
                    "Or convert the original files again."
                )
            for split, of_split in build.splits.items():
                for shard in of_split:
                    alone = dataclasses.replace(build, splits={split: [shard]})
                    has_origins = origins is not NO_ORIGINS
                    shards.append(_Shard(snapshot.root, snapshot.game, alone, first, has_origins))
            parts.append(origins.moved(first))
            first += origins.end

    calls, start, positions = [], 0, 0
    for end, each in enumerate(shards, 1):
        positions += each.build.shards[0].positions
        is_full = positions >= exchange.TASK_POSITIONS // 2 or end - start == _MOST_SHARDS
        if is_full or end == len(shards) or shards[end].game != each.game:
            calls.append(Call(_read_shards, (shards[start:end], options), weight=20 * positions))
            start, positions = end, 0
    return Datasets(calls, Origins.join(parts), +games, others)


def _need_for_origins(options: BuildOptions, game: Game) -> str | None:
    if options.holdout and options.holdout_by == "game":
        return "a holdout by game needs. Give --holdout-by position"
    needed = {*OF_THE_MOVER} | ({"ply"} if game.layout != "moves" else set())
    if options.where and (names := options.where.names & needed):
        return f"--where needs for {min(names)}. Leave that name out"
    return None


def _read_shards(shards: list[_Shard], options: BuildOptions) -> Task:
    stats = ReadStats()
    with OrderedMap(_read_shard, shards, "read", _READS, io=True) as read:
        tables, digests, used = zip(
            *(
                _filtered(shard, table, options, stats)
                for shard, table in zip(shards, read, strict=True)
            ),
            strict=True,
        )
    sizes = np.array([shard.build.shards[0].positions for shard in shards])
    if options.filters:
        firsts = (np.cumsum(sizes) - sizes).tolist()
        tables = tuple(
            t.with_scratch(row=t.scratch["row"] + at) for t, at in zip(tables, firsts, strict=True)
        )
    table = Positions.concat(tables)
    chunk = Chunk(
        game=shards[0].game,
        digests=np.array(digests),
        sizes=sizes,
        kept=np.array(list(map(len, tables))),
        types=table.types,
        origins=None,
        used=np.concatenate(used) if options.filters else None,
        held_out=int(table.scratch["split"].sum()),
    )
    stats.chunks.append(chunk)
    yield table.with_scratch(version=chunk.version)
    return stats


def _read_shard(shard: _Shard) -> Positions:
    ((split, (described,)),) = shard.build.splits.items()
    blocks = Split(shard.root, Manifest(shard.game, 1, [shard.build]), split).blocks()
    traces = np.zeros(described.positions, np.int64)
    if shard.has_origins:
        traces = read_traces(shard.root, shard.build, described)
    return Positions.concat([block for _, block in blocks]).with_scratch(
        trace=traces + shard.first_trace, split=np.full(len(traces), split == "val", np.uint8)
    )


def _filtered(
    shard: _Shard, table: Positions, options: BuildOptions, stats: ReadStats
) -> tuple[Positions, np.ndarray, np.ndarray]:
    """What is kept, the shard's uint64 (2,) digest, and the starts of the spans that it needs."""
    (described,) = shard.build.shards
    named = f"{shard.build.shard_path(described)} {described.block_crc32}".encode()
    digest = np.frombuffer(hashlib.sha256(named).digest()[:16], np.uint64).copy()
    by_game = options.holdout and options.holdout_by == "game"
    if not (by_game or options.filters):
        return table, digest, np.empty(0, np.int64)

    origins = read_origins(shard.root, shard.build) if shard.has_origins else NO_ORIGINS
    origins, traces = origins.moved(shard.first_trace), table.scratch["trace"]
    at, rows = origins.find(traces), np.arange(len(table))
    if by_game:
        held_out = origins.spans["key"][at] < np.uint64(options.holdout_threshold)
        table = table.with_scratch(split=held_out.view(np.uint8))
    if options.filters:
        keys = digest[1] + rows.astype(np.uint64)
        rows = rows[kept_rows(shard.game, table, origins, traces, keys, options, stats.left_out)]
        table = table.take(rows).with_scratch(row=rows)
    # The sources are no part of a shard's identity, so what was decided by them is added.
    digest[0] ^= zlib.crc32(table.scratch["split"].data, zlib.crc32(rows.data))
    return table, digest, origins.spans["start"][np.unique(at[rows])]
