"""What a dataset's folder really holds, as against what its manifest and its commits list."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from loader.dataset import claim
from loader.dataset.folder import (
    BUILD_FOLDER,
    COMMIT_COPY,
    JOURNAL_NOTE,
    MANIFEST,
    MARKS_ENDING,
    is_ours,
    is_whole_flush,
    last_commit_in,
    log_names,
    lost_manifest,
)
from loader.dataset.log import unless_lost
from loader.dataset.manifest import holds_dataset
from loader.dataset.snapshot import Snapshot
from loader.errors import LoaderError, MissingError, UsageError
from loader.storage import WritablePath


@dataclass
class Unlisted:
    """The ids of the builds that no commit lists, by the reason.

    Any others are conversions, are not whole, or have their games in a journal too.

    Attributes:
        leftovers: They were pruned, or another commit took their games first.
        of_lost_commits: A copy says that they were committed, and with which number.
        uncommitted: They are whole flushes of an earlier release, with nothing to say whether they
            were committed.
    """

    leftovers: set[str]
    of_lost_commits: dict[str, int] = field(default_factory=dict)
    uncommitted: list[str] = field(default_factory=list)


class Inventory:
    """Our files in a dataset's folder, by one listing.

    Attributes:
        files: Their paths from that folder.
    """

    def __init__(self, root: WritablePath) -> None:
        self.files = list(filter(is_ours, _all_files(root)))
        self._by_folder: dict[str, set[str]] = defaultdict(set)
        for file in self.files:
            folder, _, name = file.rpartition("/")
            self._by_folder[folder].add(name)

    def names_in(self, folder: str) -> set[str]:
        return self._by_folder.get(folder, set())

    @property
    def builds(self) -> list[str]:
        """The ids of those that have any file."""
        return sorted(name for name in self._by_folder if re.fullmatch(BUILD_FOLDER, name))

    @property
    def builds_with_shards(self) -> list[str]:
        return [each for each in self.builds if _has_shard(self.names_in(each))]

    def newest_commit(self, log: str) -> int:
        """The highest commit that any file of that log shows to have been made, or 0."""
        names = self.names_in(log) | self.names_in(log + MARKS_ENDING)
        return max(map(last_commit_in, names), default=0)

    def unlisted(self, dataset: Snapshot) -> Unlisted:
        """The snapshot must list all commits that are left."""
        log, manifest = dataset.log, dataset.manifest
        found = Unlisted(leftovers=_of_unfinished_prune(dataset))
        listed = {build.id for build in dataset.builds}
        for build_id in sorted(set(self.builds) - listed - found.leftovers):
            names = self.names_in(build_id)
            copy = unless_lost(log.commit_copy, build_id) if COMMIT_COPY in names else None
            note = unless_lost(log.journal_note, build_id) if JOURNAL_NOTE in names else None
            was_pruned = copy and copy.number <= manifest.pruned_commit
            lost_its_race = note and dataset.games_committed(note.id) > note.first
            if was_pruned or manifest.was_pruned(build_id) or (lost_its_race and not copy):
                found.leftovers.add(build_id)
            elif copy:
                found.of_lost_commits[build_id] = copy.number
            elif JOURNAL_NOTE not in names and _has_shard(names) and is_whole_flush(names):
                found.uncommitted.append(build_id)
        return found


def check_destination(folder: WritablePath, to_add: bool = False) -> None:
    """Refuse a place that holds no dataset, but other files or games that would be lost.

    Args:
        to_add: A log is to be started there, which would hide the shards of a conversion too.
    """
    with contextlib.suppress(MissingError):
        if folder.size() is not None:
            raise UsageError(
                f"{folder} is a file, and the last argument must be the destination folder. "
                "Add one."
            )
    if holds_dataset(folder):
        return
    refusal = _refusal_of_files(folder, to_add)
    if refusal and not holds_dataset(folder):  # A writer may just have made it.
        raise refusal


def _refusal_of_files(folder: WritablePath, to_add: bool) -> LoaderError | None:
    if log_names(folder):
        return lost_manifest(folder)
    for name in _all_files(folder):  # A folder that was named by mistake may be huge.
        stray = name.rpartition("/")[2] == ".DS_Store"
        damaged = name == MANIFEST and Inventory(folder).builds
        if not (stray or damaged or is_ours(name) or name.startswith(claim.PREFIX)):
            return UsageError(
                f"{folder} holds no dataset, but other files, such as {name}. The last "
                "argument is the destination: name a new or empty folder."
            )
    inventory = Inventory(folder)
    for names in map(inventory.names_in, inventory.builds):
        if is_whole_flush(names) or COMMIT_COPY in names:
            return lost_manifest(folder)
    if inventory.builds_with_shards and to_add:
        return UsageError(
            f"{folder} holds the shards of a conversion, but no {MANIFEST}. Repeat that "
            "conversion first, or name a new or empty folder."
        )
    return None


def _all_files(root: WritablePath) -> Iterator[str]:
    return (file.path[len(root.path) + 1 :] for file in root.walk())


def _has_shard(names: Iterable[str]) -> bool:
    return any(name.endswith(".tar") for name in names)


def _of_unfinished_prune(dataset: Snapshot) -> set[str]:
    """The ids of the builds that a prune was still to delete when it was cut short."""
    pruned = dataset.manifest.pruned
    if not pruned or pruned.deleting:
        return set(pruned.deleting if pruned else ())
    # Earlier releases did not record them, so only their commit files tell.
    numbers = range(pruned.deleted + 1, pruned.totals.commit + 1)
    builds = (unless_lost(dataset.log.commit, number) for number in numbers)
    return {build.id for build in builds if build}
