"""The reader of datasets, for merging, filtering, removing duplicates and holding out anew."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader.conversion import exchange, parcels
from loader.conversion.names import GAME, OF_THE_MOVER
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import ReadStats, collect
from loader.conversion.runner import Call, Task
from loader.dataset.manifest import Build, Manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import read_origins, read_source_rows
from loader.errors import MissingError, PrunedError, UsageError
from loader.games import Game
from loader.readers.events import ParsedGames
from loader.readers.records import ReadOptions, left_out
from loader.storage import ReadablePath
from loader.table.origins import NO_ORIGINS, Origins
from loader.table.schema import flag_of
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
    numbered = sum(_numbers_games(build.options) for _, build in builds)
    if numbered > 1 and not _numbers_games(options.to_json()):
        raise UsageError(
            f"The sources number their games in {numbered} separate conversions, so different "
            f"games would share a number. Add --extras {GAME} to number them anew."
        )
    builds.sort(key=lambda pair: pair[1].id)

    def origins_of(pair: tuple[Snapshot, Build]) -> Origins:
        snapshot, build = pair
        return read_origins(snapshot.root, build)

    shards = []
    parts = [Origins.of([])]
    first = 0  # the next build's first source row
    with OrderedMap(origins_of, builds, "read", _READS, io=True) as all_origins:
        for (snapshot, build), origins in zip(builds, all_origins, strict=True):
            need = _need_for_origins(options, snapshot.game, build)
            if need and not origins.recorded.all():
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
    start = positions = size = 0
    for end, each in enumerate(shards, 1):
        (shard,) = each.build.shards
        positions, size = positions + shard.positions, size + (shard.unpacked_bytes or shard.bytes)
        is_full = positions >= exchange.TASK_POSITIONS // 2 or size >= exchange.TASK_BYTES // 2
        is_last = end == len(shards) or shards[end].game != each.game
        if is_full or is_last or end - start == _MOST_SHARDS:
            calls.append(Call(_read_shards, (shards[start:end], options), weight=size))
            start, positions, size = end, 0, 0
    return calls


def _numbers_games(options: Mapping[str, Any]) -> bool:
    """Whether a conversion with these stored options makes the extra `game` itself."""
    return bool(options.get("extras", {}).get(GAME) == GAME)


def _need_for_origins(options: BuildOptions, game: Game, build: Build) -> str | None:
    """If the options need to know the positions' sources, the end of a sentence that says why."""
    if options.holds_out_games and not options.is_holdout_inherited:
        return "a holdout by game needs. If they have no history, give --holdout-by position"
    needed = {GAME, *OF_THE_MOVER}
    if game.layout != "moves":  # In that layout, the ply is the number of stones.
        needed.add("ply")
    for expression in options.expressions:
        if names := expression.names & needed - build.columns.keys():
            return f"{expression.flag} needs for {min(names)}. Leave that name out"
    return None


def _read_shards(shards: list[_Shard], options: BuildOptions) -> Task:
    needs_origins = bool(options.holds_out_games or options.filters or options.extras)
    read = functools.partial(_read_shard, needs_origins, _numbers_games(options.to_json()))
    threads = min(_READS, len(shards))  # Each comes to keep some memory for itself.
    with OrderedMap(read, shards, "read", threads, io=True) as parsed:
        return (yield from collect(parsed, ReadStats(), options, strict=True))


def _read_shard(needs_origins: bool, numbers_anew: bool, shard: _Shard) -> ParsedGames:
    """The shard as one game. Its positions have the scratch columns `source_row` and `split`."""
    root, build = shard.root, shard.build
    (split,), (described,) = build.splits, build.shards
    source_rows, origins = np.zeros(described.positions, np.int64), NO_ORIGINS
    try:
        blocks = Split(root, Manifest(shard.game, 1, [build]), split).blocks()
        table = parcels.joined((block for _, block in blocks), described.positions)
        if shard.has_origins:
            source_rows = read_source_rows(root, build, described)
        if shard.has_origins and needs_origins:
            origins = read_origins(root, build)
    except MissingError:
        if any(listed.id == build.id for listed in Snapshot.open(root).builds):
            raise
        raise PrunedError(
            f"{root} was pruned or replaced during the conversion. Run the same command again, "
            "and pause any prunes until it has ended."
        ) from None
    table = table.with_scratch(
        source_row=source_rows + shard.first_source_row,
        split=np.full(len(source_rows), split == "val", np.uint8),
    )
    if numbers_anew and _numbers_games(build.options):
        table = table.without(GAME, flag_of(GAME))
    named = f"{build.shard_path(described)} {described.block_crc32}".encode()
    digests = np.frombuffer(hashlib.sha256(named).digest()[:16], np.uint64)[None]
    sizes = np.array([len(table)])
    return ParsedGames(shard.game, table, sizes, digests, origins.moved(shard.first_source_row))
