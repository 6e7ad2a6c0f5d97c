"""Adding builds to a dataset's log, beside any number of writers, prunes and repairs."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable

from loader.dataset import claim
from loader.dataset.folder import COMMIT_COPY, MANIFEST, PROBE, writable
from loader.dataset.inventory import check_destination
from loader.dataset.log import Log, commit_line, signed, summary_end
from loader.dataset.manifest import Build, Manifest, holds_dataset, read_manifest
from loader.dataset.snapshot import Snapshot
from loader.errors import RenumberedError, StorageError, UsageError
from loader.games import Game
from loader.storage import WritablePath
from loader.table.schema import joined_types

_UPGRADE_TRIES = 5


def open_for_commits(folder: WritablePath, game: Game, lanes: int) -> Snapshot:
    """The newest commits of a dataset that can grow. It is made, or given a log, if need be.

    A store that cannot commit safely is refused before anything changes.
    """
    manifest = _manifest_with_log(folder, game, lanes)
    snapshot = Snapshot.start(folder, manifest).recent()
    log = snapshot.log
    (folder / f"{manifest.log}/{PROBE}").create(b"")
    if not writable(log.pointer).exists():
        writable(log.pointer).create(signed({"commit": snapshot.commit}))
    if not writable(log.manifest_copy).exists():
        writable(log.manifest_copy).create(snapshot.manifest.to_bytes())
    return snapshot


def _manifest_with_log(folder: WritablePath, game: Game, lanes: int) -> Manifest:
    log = f"commits-{secrets.token_hex(8)}"
    if not holds_dataset(folder):
        check_destination(folder, to_add=True)
        (folder / MANIFEST).create(Manifest(game, lanes, [], log=log).to_bytes())
    failure = StorageError(f"{folder} keeps being replaced. Try again when that has ended.")
    for _ in range(_UPGRADE_TRIES):
        manifest = read_manifest(folder)
        if manifest.game != game:
            raise UsageError(
                f"{folder} holds {manifest.game.description}, so {game.description} cannot be "
                "added to it."
            )
        if manifest.log:
            return manifest
        probe = folder / f"{log}/{PROBE}"
        probe.check_deletable()  # If the claim is refused, this file must go again.
        probe.create(b"")
        try:
            grown = dataclasses.replace(manifest, log=log).to_bytes()
            with claim.Claim(folder) as held, held.replacing(folder / MANIFEST, grown):
                if read_manifest(folder) != manifest:
                    held.taken_over()
        except StorageError as error:  # Most likely another writer has done the same.
            failure = error
        if read_manifest(folder).log != log:
            probe.delete()
            (folder / log).prune()
    raise failure


def add_commit(
    start: Snapshot,
    build: Build,
    check: Callable[[list[Build]], None] | None = None,
    is_wanted: Callable[[Snapshot], bool] | None = None,
) -> tuple[Snapshot, bool]:
    """Commit a build whose files are written, unless that has been done since `start`.

    So a call that failed or was interrupted at any point may be repeated with the same `start`.

    Args:
        start: The dataset at a commit that did not have the build.
        check: Is given the builds that others commit first, and raises to refuse this one.
        is_wanted: Is given the dataset before each try, and says whether to make that try.

    Returns:
        The dataset as it is then, and whether this call added the build.
    """
    seen, created = start, False
    while True:
        checked = seen.commit
        seen = _read_on(seen)
        number = _commit_of(build, seen, after=start.commit)
        if number or _was_pruned(build, seen, after=start.commit):
            break
        if is_wanted and not is_wanted(seen):
            return seen, False
        if check:
            check([other for at, other in seen.commits() if at > checked])
        _check_shapes(seen, build)
        # A prune may have freed this number long ago. The next round then does not find the
        # commit, and makes another.
        file = writable(seen.log.commit_file(seen.commit + 1))
        created = file.create(commit_line(seen.commit + 1, build))
        if not created and seen.commit == checked:
            time.sleep(0.01)  # A network's disk may not show the rival's file at once.

    finish_commit(seen, number, build)
    return seen, created


def finish_commit(seen: Snapshot, number: int | None, build: Build) -> None:
    """Write the files that only repeat a commit. Its number is None if it has been pruned."""
    with contextlib.suppress(StorageError):  # The commit stands, and readers can do without these.
        if number:
            copy = seen.root / f"{build.id}/{COMMIT_COPY}"
            writable(copy).try_replace(commit_line(number, build))
            _point_or_mark(seen.log, number, seen.commit)
        summarise(seen)


def commits_after(seen: Snapshot, number: int) -> Snapshot:
    """The dataset as it is now. It lists all commits after that one that are left, and few more."""
    if seen.skipped_commit > max(number, seen.manifest.pruned_commit):
        seen = Snapshot.start(seen.root, seen.manifest)
    totals = seen.log.last_checkpoint(at_most=number, above=seen.skipped_commit)
    return _read_on(seen.skipping(totals) if totals else seen)


def _read_on(seen: Snapshot) -> Snapshot:
    try:
        return seen.at(None)
    except RenumberedError:  # The commits keep their numbers, so a writer can go on.
        repaired = Snapshot.start(seen.root, read_manifest(seen.root))
        return commits_after(repaired, seen.skipped_commit)


def replace_manifest(folder: WritablePath, held: claim.Claim, old: Manifest, new: Manifest) -> None:
    """Change the manifest of a dataset that can grow, and its copy."""
    for file in (folder / MANIFEST, writable(Log(folder, new).manifest_copy)):
        with held.replacing(file, new.to_bytes()):
            if read_manifest(folder) not in (old, new):
                held.taken_over()


def _check_shapes(dataset: Snapshot, build: Build) -> None:
    """Column files prevent this, unless one is lost while games wait. No reader could go on."""
    if dataset.builds and dataset.builds[-1].columns == build.columns:
        return
    skipped = dataset.skipped.splits.values() if dataset.skipped else ()
    listed = {id(each.columns): each.columns for each in dataset.builds}  # Most share theirs.
    try:
        joined_types([*(split.types for split in skipped), *listed.values(), build.columns])
    except UsageError as error:
        raise UsageError(
            f"These games cannot be added to {dataset.root}. {error} Write them under another name."
        ) from None


def _commit_of(build: Build, snapshot: Snapshot, after: int) -> int | None:
    numbers = (at for at, other in snapshot.commits() if at > after and other.id == build.id)
    return next(numbers, None)


def _was_pruned(build: Build, snapshot: Snapshot, after: int) -> bool:
    """Whether the build was committed after that commit, and has been pruned already."""
    pruned = snapshot.manifest.pruned
    if not pruned or pruned.totals.commit <= after:
        return False
    if build.id in pruned.deleting:
        return True
    # A prune forgets a build only once it has deleted it.
    return not writable(snapshot.root / build.shard_path(build.shards[0])).exists()


def _point_or_mark(log: Log, own: int, newest: int) -> None:
    """Leave a sign that the commit `own` was made, and undo none of a later one."""
    unnamed = range(own, own + 1)
    while unnamed and writable(log.pointer).try_replace(signed({"commit": newest})):
        # Later commits' writers may have set the pointer just before, so it must go on to those.
        pointed_to = newest
        while log.commit(newest + 1):
            newest += 1
        unnamed = range(pointed_to + 1, newest + 1)
    for number in unnamed:
        writable(log.mark_file(number)).create(b"")


def summarise(snapshot: Snapshot) -> None:
    """Write the summaries and checkpoints that are due for the commits that a snapshot lists."""
    log = snapshot.log
    for hundred, totals in snapshot.hundreds():
        summary = writable(log.summary_file(hundred.commit))
        has_all = summary_end(hundred.skipped_commit) == hundred.skipped_commit
        if has_all and not summary.exists():
            summary.replace(b"".join(commit_line(*each) for each in hundred.commits()))
        checkpoint = writable(log.checkpoint_file(hundred.commit))
        if not checkpoint.exists():
            checkpoint.replace(signed(totals.to_json()))
