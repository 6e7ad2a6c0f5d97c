"""Checking every file of a dataset."""

import functools
from collections import Counter
from collections.abc import Callable

from loader import progress
from loader.dataset.build import is_whole_flush
from loader.dataset.commits import COMMIT_COPY, checkpoints_between
from loader.dataset.leftovers import list_files
from loader.dataset.manifest import JOURNAL_NOTE, Build, log_names, read_manifest, repair_advice
from loader.dataset.repair import build_folders
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import read_origins, read_source_rows
from loader.errors import DataError, LoaderError, MissingError, PrunedError, warn
from loader.storage import WritablePath
from loader.table.origins import NO_ORIGINS, Origins
from loader.threads import OrderedMap

_READS = 8  # at once


def find_damage(snapshot: Snapshot, shown: bool = False) -> list[LoaderError]:
    """One error for each file that is damaged or missing. What is pruned meanwhile is no damage."""
    builds = {build.id: build for build in snapshot.builds}

    @functools.lru_cache(_READS)
    def origins(build_id: str) -> Origins:
        return read_origins(snapshot.root, builds[build_id])

    def check_blocks(split: Split, shard: int) -> None:
        for block in split.blocks_of(shard):
            split.read_block(block)

    def check_sources(split: Split, shard: int) -> None:
        build, described = split.shards[shard]
        try:
            if origins(build.id) is not NO_ORIGINS:
                read_source_rows(split.root, build, described)
        except MissingError:
            if not read_manifest(split.root).was_pruned(build.id):
                raise

    def check_shard(entry: tuple[Split, int]) -> list[LoaderError | None]:
        return [_error_of(check, *entry) for check in (check_blocks, check_sources)]

    def check_rejects(build: Build) -> None:
        from loader.dataset import rejects  # Parquet is slow to import.

        try:
            rejects.check_rejects(snapshot.root, build)
        except MissingError:
            if not read_manifest(snapshot.root).was_pruned(build.id):
                raise

    damage = [_error_of(_check_unlisted_builds, snapshot)]
    damage += [_error_of(check_rejects, b) for b in snapshot.builds if b.counts["rejected"]]
    if snapshot.manifest.log:
        damage.insert(0, _error_of(_check_log, snapshot))
    shards = [(split, n) for split in snapshot.splits() for n in range(len(split.shards))]
    with (
        progress.stage("verifying", snapshot.positions, shown) as advance,
        OrderedMap(check_shard, shards, "verify", _READS, io=True) as checked,
    ):
        for (split, number), errors in zip(shards, checked, strict=True):
            advance(split.shards[number][1].positions)
            damage += errors
    return list({str(error): error for error in damage if error}.values())


def _error_of(check: Callable[..., None], *arguments: object) -> LoaderError | None:
    try:
        check(*arguments)
    except (DataError, MissingError) as error:
        return error
    except PrunedError:
        pass
    return None


def _check_log(snapshot: Snapshot) -> None:
    """Compare each commit's own file and each checkpoint with what opening it read."""
    log, ids = snapshot.log, Counter(build.id for build in snapshot.builds)
    if twice := [build_id for build_id, count in ids.items() if count > 1]:
        raise DataError(f"Several commits in {log.folder} list the same games, of {twice[0]}.")
    log.holdout()  # This raises if its file is damaged.
    for number, build in snapshot.commits():
        found = log.commit(number)
        if found != build and number > read_manifest(snapshot.root).pruned_commit:
            if not found:
                raise log.lost(number)
            raise DataError(
                f"A summary in {log.folder} differs from its commits. "
                + repair_advice(snapshot.root)
            )
    for number in range(snapshot.commit + 1, log.newest_listed() + 1):
        if not log.commit(number) and number > read_manifest(snapshot.root).pruned_commit:
            raise log.lost(number)

    for number in checkpoints_between(snapshot.skipped_commit, snapshot.commit):
        totals = snapshot.at(number).totals
        if log.checkpoint(at_most=number, above=number - 1) not in (None, totals):
            raise DataError(
                f"{log.checkpoint_file(number)} differs from its commits. "
                + repair_advice(snapshot.root)
            )
        snapshot = snapshot.skipping(totals)


def _check_unlisted_builds(snapshot: Snapshot) -> None:
    """Look for games in the dataset's folder that no commit lists."""
    if not isinstance(snapshot.root, WritablePath) or not log_names(snapshot.root):
        return
    files = list_files(snapshot.root)
    now = snapshot.at(None)  # Writers may have gone on.
    listed = {build.id for build in [*snapshot.builds, *now.builds]}
    pruned, uncommitted = now.manifest.pruned, []
    for build_id in set(build_folders(files)) - listed:
        has_copy = COMMIT_COPY in files[build_id] and bool(now.manifest.log)
        copy = now.log.copy_of_commit(build_id) if has_copy else None
        if copy and copy[0] > now.manifest.pruned_commit:
            raise DataError(
                f"{snapshot.root / build_id} was added by commit {copy[0]:,}, which is lost. "
                f"{repair_advice(snapshot.root)}"
            )
        is_in_a_journal = JOURNAL_NOTE in files[build_id]
        if not (has_copy or is_in_a_journal) and is_whole_flush(files[build_id]):
            uncommitted.append(build_id)
    is_being_pruned = pruned != snapshot.manifest.pruned or (
        pruned and pruned.deleted < pruned.totals.commit
    )
    if uncommitted and not is_being_pruned:
        warn(
            f"No commit lists the games in {len(uncommitted):,} of the folders in {snapshot.root}, "
            f"such as {min(uncommitted)}. Their commit is lost, or an earlier release's writer was "
            "killed as it flushed them. `board-loader repair` adds them."
        )
