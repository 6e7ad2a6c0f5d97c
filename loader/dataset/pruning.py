"""Deleting the oldest commits of a growing dataset, while writers and feeds go on.

The steps are in an order that lets any of them be cut short and repeated:

1. The manifest says which commits are pruned, and which builds those had. From then on, nobody
   opens them.
2. Their builds are deleted, with any that earlier prunes or killed writers left.
3. The manifest says that the builds are deleted.
4. The commit files are deleted, with their summaries, checkpoints and marks.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from loader.dataset.claim import Claim
from loader.dataset.committing import replace_manifest
from loader.dataset.folder import JOURNAL_NOTE, delete_build, last_commit_in, writable
from loader.dataset.holdout import keep_share
from loader.dataset.inventory import Inventory
from loader.dataset.log import Log
from loader.dataset.manifest import Manifest, Pruned, read_manifest
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.errors import UsageError, check_int
from loader.storage import TIMEOUT, PathLike, StoreOptions, WritablePath, locate, require_writable
from loader.threads import OrderedMap

T = TypeVar("T")

_DELETIONS = 16  # at once


@dataclass(frozen=True)
class PrunePlan:
    """`dataset` is all that there is now, and `oldest` the part of it to delete, if any."""

    dataset: Snapshot
    oldest: Snapshot | None


def prune(
    path: PathLike, keep: int, *, timeout: float = TIMEOUT, retry_for: float | None = None
) -> int:
    """Delete the oldest commits of a growing dataset, for good. Writers and feeds may go on.

    The positions that are left keep their indices. If it is interrupted, call it again.

    Args:
        path: The dataset's folder, or its s3:// or gs:// URL.
        keep: Leave at least so many positions of `train`. Make it larger than any feed's window.
        timeout, retry_for: As for `Feed`.

    Returns:
        How many positions of `train` it deleted.

    Example:
        >>> with loader.Writer("run", "gomoku", flush_positions=1) as writer:
        ...     for _ in range(5):
        ...         writer.add_game(["h8", "h9"])
        >>> loader.prune("run", keep=3)
        6
        >>> loader.Dataset("run").indices
        range(6, 10)
    """
    folder = require_writable(locate(path, StoreOptions(timeout, retry_for)), "pruned")
    oldest = prune_folder(folder, keep).oldest
    return oldest.split_sizes["train"] if oldest else 0


def plan_prune(folder: WritablePath, keep: int) -> PrunePlan:
    """Find what a prune would delete. A dataset with a lost commit is an error."""
    keep = check_int("keep", keep, 1)
    dataset = Snapshot.open(folder)
    if not dataset.manifest.log:
        raise UsageError(
            f"{folder} is a single conversion, whose positions have no age. Only a dataset that a "
            "Writer or --append added to can be pruned. For a share of this one, use --fraction."
        )
    left = 0
    for number, build in reversed(dataset.commits()):
        left += build.positions("train")
        if left >= keep:
            oldest = dataset.at(number - 1)
            return PrunePlan(dataset, oldest if oldest.builds else None)
    return PrunePlan(dataset, None)


def prune_folder(
    folder: WritablePath, keep: int, announce: Callable[[PrunePlan], None] | None = None
) -> PrunePlan:
    """Prune, and finish any earlier prune. `announce` is told first what will be deleted."""
    read_manifest(folder)  # A claim would leave a folder behind at a mistyped path.
    recover(folder)
    with Claim(folder) as claim:
        plan = plan_prune(folder, keep)
        if announce:
            announce(plan)
        manifest, inventory = plan.dataset.manifest, Inventory(folder)
        unwanted = inventory.unlisted(plan.dataset).leftovers
        if plan.oldest:
            keep_share(plan.dataset)
            unwanted |= {build.id for build in plan.oldest.builds}
            begun = _with_pruned(plan.oldest, inventory, unwanted)
            manifest = _record(folder, claim, manifest, begun)
        _for_each(
            lambda each: delete_build(folder, each, inventory.names_in(each)), sorted(unwanted)
        )
        if pruned := manifest.pruned:
            finished = Pruned(
                pruned.totals, pruned.totals.commit, pruned.appended, journals=pruned.journals
            )
            manifest = _record(folder, claim, manifest, finished)
            log = Log(folder, manifest)
            for place in (log.folder, log.marks):
                _delete_log_files(writable(place), finished.deleted)
    return plan


def _with_pruned(oldest: Snapshot, inventory: Inventory, unwanted: set[str]) -> Pruned:
    """The manifest's record once these commits are pruned too."""
    before = oldest.manifest.pruned or Pruned(oldest.totals, 0, [])
    appended = before.appended + [build.id for build in oldest.appended if build.is_shuffled]
    journals = dict(before.journals)
    for build in oldest.appended:
        if build.journal and JOURNAL_NOTE in inventory.names_in(build.id):
            journals[build.journal.id] = build.journal.stop
        elif build.journal:  # The journal is gone, so nobody will offer its games again.
            journals.pop(build.journal.id, None)
    return Pruned(oldest.totals, before.deleted, appended, frozenset(unwanted), journals)


def _record(folder: WritablePath, claim: Claim, old: Manifest, pruned: Pruned) -> Manifest:
    """Put `pruned` into the manifest and its copy."""
    new = dataclasses.replace(old, pruned=pruned)
    replace_manifest(folder, claim, old, new)
    return new


def _delete_log_files(folder: WritablePath, last: int) -> None:
    names = [name for name in folder.names() if 0 < last_commit_in(name) <= last]
    _for_each(lambda name: (folder / name).erase(), names)


def _for_each(function: Callable[[T], None], items: Iterable[T]) -> None:
    """On threads, since a bucket takes a request for each file."""
    with OrderedMap(function, items, "prune", _DELETIONS, io=True) as results:
        for _ in results:
            pass
