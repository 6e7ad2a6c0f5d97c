"""Checking every file of a dataset."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from loader import progress
from loader.dataset.columns import committed_uses
from loader.dataset.folder import COLUMN_FILE, COMMIT_COPY, JOURNAL_NOTE, log_names, repair_advice
from loader.dataset.inventory import Inventory
from loader.dataset.journal import check_journal, journal_files
from loader.dataset.log import Commit
from loader.dataset.manifest import Build, manifest_in, read_manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import check_source_rows, read_origins
from loader.errors import DataError, LoaderError, LostFileError, MissingError, PrunedError, warn
from loader.storage import ReadablePath, WritablePath
from loader.threads import OrderedMap

_READS = 8  # at once

Check = Callable[[], object]  # It raises the error that is to be reported.


class Spare(NamedTuple):
    """A file of a growing dataset that holds no game, and may be absent.

    Attributes:
        read: Gives None if it is absent, and raises a `LostFileError` if it is damaged.
        expected: What `read` must give otherwise, or None if the commits do not tell.
    """

    file: ReadablePath
    read: Callable[[], object]
    expected: object = None


def find_damage(snapshot: Snapshot, shown: bool = False) -> list[LoaderError]:
    """One error for each file that is damaged or missing. What is pruned meanwhile is no damage."""
    root = snapshot.root
    inventory = Inventory(root) if isinstance(root, WritablePath) and log_names(root) else None
    checks = list(_checks_of_log(snapshot, inventory)) if snapshot.manifest.log else []
    for build in snapshot.builds:
        for check in (*checks_of_origins(root, build), *checks_of_rejects(root, build)):
            checks.append(partial(_unless_pruned, check, root, build))
    sizes = [0] * len(checks)  # how many positions each check reads
    for split in snapshot.splits():
        for number, (_, shard) in enumerate(split.shards):
            checks.append(partial(_check_shard, split, number))
            sizes.append(shard.positions)

    damage = []
    if inventory:  # It may warn, which must be on the caller's thread.
        damage.append(_error_of(partial(_check_unlisted, snapshot, inventory)))
    with (
        progress.stage("verifying", snapshot.positions, shown) as advance,
        OrderedMap(_error_of, checks, "verify", _READS, io=True) as errors,
    ):
        for size, error in zip(sizes, errors, strict=True):
            advance(size)
            damage.append(error)
    return list({str(error): error for error in damage if error}.values())


def any_fails(checks: Iterable[Check]) -> bool:
    return any(map(_error_of, checks))


def checks_of_origins(root: ReadablePath, build: Build) -> Iterator[Check]:
    yield partial(read_origins, root, build)
    for shard in build.shards:
        yield partial(check_source_rows, root, build, shard)


def checks_of_rejects(root: ReadablePath, build: Build) -> Iterator[Check]:
    if build.counts["rejected"]:
        from loader.dataset.rejects import check_rejects  # Parquet is slow to import.

        yield partial(check_rejects, root, build)


def spares(dataset: Snapshot, inventory: Inventory | None) -> Iterator[Spare]:
    """All that the dataset may have. The snapshot must list all commits that are left."""
    root, log = dataset.root, dataset.log
    yield Spare(log.pointer, log.read_pointer)
    yield Spare(log.holdout_file, log.holdout)
    yield Spare(log.manifest_copy, partial(_is_copy_of_manifest, dataset), True)
    for hundred, totals in dataset.hundreds():
        end, builds = hundred.commit, dict(hundred.commits())
        yield Spare(log.summary_file(end), partial(_summarised, hundred), builds)
        yield Spare(log.checkpoint_file(end), partial(log.checkpoint, end), totals)
    for number, build in dataset.commits():
        copy = partial(log.commit_copy, build.id)
        yield Spare(root / f"{build.id}/{COMMIT_COPY}", copy, Commit(number, build))
        if build.journal:
            note = partial(log.journal_note, build.id)
            yield Spare(root / f"{build.id}/{JOURNAL_NOTE}", note, build.journal)
    uses = committed_uses(dataset)
    names = inventory.names_in(str(dataset.manifest.log)) if inventory else set()
    for name in sorted({*uses, *(name for name in names if re.fullmatch(COLUMN_FILE, name))}):
        yield Spare(log.folder / name, partial(log.column_use, name), uses.get(name))


def check_spare(root: ReadablePath, spare: Spare) -> None:
    found = spare.read()
    if found is not None and spare.expected is not None and found != spare.expected:
        raise LostFileError(f"{spare.file} does not agree with the commits. {repair_advice(root)}")


def _error_of(check: Check) -> LoaderError | None:
    try:
        check()
    except (DataError, MissingError) as error:
        return error
    except PrunedError:
        pass
    return None


def _check_shard(split: Split, shard: int) -> None:
    for block in split.blocks_of(shard):
        split.read_block(block)


def _unless_pruned(check: Check, root: ReadablePath, build: Build) -> None:
    try:
        check()
    except MissingError:
        if not read_manifest(root).was_pruned(build.id):
            raise


def _checks_of_log(snapshot: Snapshot, inventory: Inventory | None) -> Iterator[Check]:
    yield partial(_check_listed_once, snapshot)
    for number, build in snapshot.commits():
        yield partial(_check_commit, snapshot, number, build)
    for spare in spares(snapshot, inventory):
        yield partial(check_spare, snapshot.root, spare)
    for file in journal_files(snapshot.root):
        yield partial(check_journal, file)


def _check_listed_once(snapshot: Snapshot) -> None:
    ids = Counter(build.id for build in snapshot.builds)
    if twice := [build_id for build_id, count in ids.items() if count > 1]:
        raise DataError(
            f"Several commits in {snapshot.log.folder} list the same games, of {twice[0]}."
        )


def _check_commit(snapshot: Snapshot, number: int, build: Build) -> None:
    """Compare the commit's own file with what opening the dataset read, which may be a summary."""
    log = snapshot.log
    found = log.commit(number)
    if found != build and number > read_manifest(snapshot.root).pruned_commit:
        if not found:
            raise log.lost(number)
        raise DataError(
            f"A summary in {log.folder} differs from its commits. {repair_advice(snapshot.root)}"
        )


def _is_copy_of_manifest(dataset: Snapshot) -> bool | None:
    """A prune or a repair replaces one after the other, so they need not be equal."""
    with contextlib.suppress(MissingError):
        return manifest_in(dataset.log.manifest_copy).is_same_dataset(dataset.manifest)
    return None


def _summarised(hundred: Snapshot) -> dict[int, Build] | None:
    """What a summary has of these commits. Its earlier ones may have been pruned."""
    summary = hundred.log.summary(hundred.commit)
    return summary and {number: summary[number] for number, _ in hundred.commits()}


def _check_unlisted(snapshot: Snapshot, inventory: Inventory) -> None:
    """Look for commits and games in the dataset's folder that the log does not lead to."""
    now = snapshot.at(None)  # Writers may have gone on before the inventory was taken.
    if inventory.newest_commit(str(now.manifest.log)) > now.commit:
        raise now.log.lost(now.commit + 1)
    unlisted = inventory.unlisted(now)
    for build_id, number in unlisted.of_lost_commits.items():
        raise DataError(
            f"{now.root / build_id} was added by commit {number:,}, which is lost. "
            f"{repair_advice(now.root)}"
        )
    was_pruned_meanwhile = now.manifest.pruned != snapshot.manifest.pruned
    if unlisted.uncommitted and not was_pruned_meanwhile:
        warn(
            f"No commit lists the games in {len(unlisted.uncommitted):,} of the folders in "
            f"{now.root}, such as {unlisted.uncommitted[0]}. Their commit is lost, or an earlier "
            "release's writer was killed as it flushed them. `board-loader repair` adds them."
        )
