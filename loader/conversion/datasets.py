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
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import read_origins, read_source_rows
from loader.errors import MissingError, PrunedError, UsageError
from loader.games import Game
from loader.readers.records import ReadOptions, left_out
from loader.storage import ReadablePath
from loader.table.origins import NO_ORIGINS, Origins
from loader.table.positions import Positions
from loader.table.schema import relative_width
from loader.threads import OrderedMap

_READS = 8  # at once
_MOST_SHARDS = 1000  # in a task; a Writer's may hold a single game


@dataclass(frozen=True)
class _Shard:
    """All that a task needs to read one shard."""

    root: ReadablePath
    game: Game
    build: Build  # with this shard alone
    first_source_row: int  # what is added to its source rows
    has_origins: bool


@dataclass(frozen=True)
class Datasets:
    """The datasets among the sources, each at the commit that it had when they were opened."""

    calls: list[Call]
    origins: Origins  # of them all, one after another
    games: Counter[Game]
    left_out: Counter[str]


def plan_datasets(
    snapshots: Sequence[Snapshot], wanted: ReadOptions, options: BuildOptions
) -> Datasets:
    """Plan the tasks that read these datasets, and join the records of their sources."""
    builds: list[tuple[Snapshot, Build]] = []
    games = Counter[Game]()
    others = Counter[str]()
    for snapshot in snapshots:
        count = snapshot.counts.get("games", 1) if snapshot.positions else 0
        if wanted.admits(snapshot.game):
            builds += [(snapshot, build) for build in snapshot.builds]
            games[snapshot.game] += count
        else:
            others[left_out(snapshot.game, wanted).what] += count
    builds.sort(key=lambda pair: pair[1].id)

    def origins_of(pair: tuple[Snapshot, Build]) -> Origins:
        snapshot, build = pair
        return read_origins(snapshot.root, build)

    shards = []
    parts = [Origins.of([])]
    first = 0  # the next build's first source row
    with OrderedMap(origins_of, builds, "read", _READS, io=True) as all_origins:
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
    with_positions = Counter({game: count for game, count in games.items() if count})
    return Datasets(_reading_calls(shards, options), Origins.join(parts), with_positions, others)


def _reading_calls(shards: list[_Shard], options: BuildOptions) -> list[Call]:
    """One call for each run of shards that are of one game and fit a task."""
    calls = []
    start = positions = 0
    for end, each in enumerate(shards, 1):
        positions += each.build.shards[0].positions * relative_width(each.build.columns)
        is_full = positions >= exchange.TASK_POSITIONS // 2 or end - start == _MOST_SHARDS
        if is_full or end == len(shards) or shards[end].game != each.game:
            calls.append(Call(_read_shards, (shards[start:end], options), weight=20 * positions))
            start, positions = end, 0
    return calls


def _need_for_origins(options: BuildOptions, game: Game) -> str | None:
    """If the options need to know the positions' sources, the end of a sentence that says why."""
    if options.holdout and options.holdout_by == "game" and not options.is_holdout_inherited:
        return "a holdout by game needs. If they have no history, give --holdout-by position"
    needed = set(OF_THE_MOVER)
    if game.layout != "moves":  # In that layout, the ply is the number of stones.
        needed.add("ply")
    if options.where and (names := options.where.names & needed):
        return f"--where needs for {min(names)}. Leave that name out"
    return None


def _read_shards(shards: list[_Shard], options: BuildOptions) -> Task:
    stats = ReadStats()
    sizes = np.array([shard.build.shards[0].positions for shard in shards])
    firsts = (np.cumsum(sizes) - sizes).tolist()
    tables, digests, used = [], [], []
    with OrderedMap(_read_shard, shards, "read", _READS, io=True) as read:
        for shard, first, whole in zip(shards, firsts, read, strict=True):
            kept, digest, span_starts = _filtered(shard, whole, options, stats)
            if options.filters:
                kept = kept.with_scratch(row=kept.scratch["row"] + first)
            tables.append(kept)
            digests.append(digest)
            used.append(span_starts)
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
    try:
        return _positions_of(shard)
    except MissingError:
        if any(build.id == shard.build.id for build in Snapshot.open(shard.root).builds):
            raise
        raise PrunedError(
            f"{shard.root} was pruned or replaced during the conversion. Run the same command "
            "again, and pause any prunes until it has ended."
        ) from None


def _positions_of(shard: _Shard) -> Positions:
    (split,) = shard.build.splits
    (described,) = shard.build.shards
    blocks = Split(shard.root, Manifest(shard.game, 1, [shard.build]), split).blocks()
    source_rows = np.zeros(described.positions, np.int64)
    if shard.has_origins:
        source_rows = read_source_rows(shard.root, shard.build, described)
    return Positions.concat([block for _, block in blocks]).with_scratch(
        source_row=source_rows + shard.first_source_row,
        split=np.full(len(source_rows), split == "val", np.uint8),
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
    origins = origins.moved(shard.first_source_row)
    source_rows = table.scratch["source_row"]
    spans = origins.find(source_rows)
    rows, stored_split = np.arange(len(table)), table.scratch["split"]
    if by_game:
        held_out = origins.spans["key"][spans] < np.uint64(options.holdout_threshold)
        if options.is_holdout_inherited:  # Nobody asked for a new one, so none leaves `val`.
            held_out = (held_out & origins.recorded[spans]) | (stored_split == 1)
        table = table.with_scratch(split=held_out.view(np.uint8))
    if options.filters:
        keys = digest[1] + rows.astype(np.uint64)
        rows = rows[
            kept_rows(shard.game, table, origins, source_rows, keys, options, stats.left_out)
        ]
        table = table.take(rows).with_scratch(row=rows)
    # The sources are no part of a shard's identity, so add the rows and splits that they chose.
    if options.filters or not options.is_holdout_inherited:
        named_split = stored_split[rows] if options.is_holdout_inherited else table.scratch["split"]
        digest[0] ^= zlib.crc32(named_split.data, zlib.crc32(rows.data))
    return table, digest, origins.spans["start"][np.unique(spans[rows])]
