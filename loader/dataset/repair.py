"""Mending a growing dataset that has lost its manifest or some of its commits.

The games are in builds and journals, and nothing here changes or deletes a build. A lost file is
written again from a copy or a summary, and otherwise from what the shards themselves say.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from loader.dataset import commits
from loader.dataset.build import describe_stored_build, is_whole_flush, lanes_for
from loader.dataset.claim import Claim
from loader.dataset.commits import Log
from loader.dataset.committing import (
    add_commit,
    open_for_commits,
    replace_manifest,
    summarise,
    writable,
)
from loader.dataset.holdout import keep_share
from loader.dataset.journal import journal_files, read_header
from loader.dataset.journal_commits import games_committed, read_note
from loader.dataset.leftovers import Files, leftover_builds, list_files
from loader.dataset.manifest import (
    BUILD_FOLDER,
    JOURNAL_NOTE,
    MANIFEST,
    Build,
    Manifest,
    empty_build,
    log_names,
    manifest_copies,
    manifest_in,
    read_manifest,
)
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import SPANS_FILE, read_origins
from loader.errors import DataError, LostFileError, MissingError, UsageError
from loader.games import Game
from loader.storage import WritablePath

T = TypeVar("T")


def build_folders(files: Files) -> list[str]:
    """The ids of all builds that have a shard."""
    return sorted(
        folder
        for folder, names in files.items()
        if re.fullmatch(BUILD_FOLDER, folder) and any(name.endswith(".tar") for name in names)
    )


def repair(folder: WritablePath, accept_loss: bool = False) -> Iterator[str]:
    """Mend the dataset, and yield a sentence for each thing that was done.

    Args:
        accept_loss: Go on even if a commit's games are gone, which lowers all later indices.
    """
    if not log_names(folder) and not build_folders(list_files(folder)):
        read_manifest(folder)  # This says so if there is no dataset at all.
    with Claim(folder) as claim:
        files = list_files(folder)
        found = _unless_lost(manifest_in, folder / MANIFEST)
        manifest = _latest_manifest(folder, found) or _manifest_from_shards(folder, files)
        if manifest != found:
            with claim.replacing(folder / MANIFEST, manifest.to_bytes()):
                pass
            first = "".join(f", with the conversion {build.id} first" for build in manifest.builds)
            yield f"Wrote {MANIFEST} again{first}."
        if manifest.log:
            yield from _LogRepair(folder, manifest, files).run(claim, accept_loss)
            yield from _repair_share(folder)
            yield from _commit_journals(folder)


def _repair_share(folder: WritablePath) -> Iterator[str]:
    dataset = Snapshot.open(folder)
    file = writable(dataset.log.holdout_file)
    was_whole = _unless_lost(dataset.log.holdout) is not None
    if not was_whole:
        if file.exists():
            file.delete()
            yield f"Deleted {file}, which was damaged."
        keep_share(dataset)
        if (share := dataset.log.holdout()) is not None:
            yield f"Stored the holdout's share, {share:g}, from the newest games that state one."


def _commit_journals(folder: WritablePath) -> Iterator[str]:
    before = {file.path for file in journal_files(folder)}
    recover(folder)
    if done := before - {file.path for file in journal_files(folder)}:
        yield f"Committed the games that waited in journals, of which there were {len(done):,}."


def _unless_lost(read: Callable[..., T], *arguments: object) -> T | None:
    """None if the file is missing or damaged. One from a newer release stays an error."""
    with contextlib.suppress(MissingError, LostFileError):
        return read(*arguments)
    return None


def _only_log(folder: WritablePath) -> str | None:
    logs = log_names(folder)
    if len(logs) > 1:
        raise UsageError(
            f"{folder} has the files of several runs: {', '.join(sorted(logs))}. Move those that "
            "do not belong to it elsewhere, and try again."
        )
    return logs.pop() if logs else None


def _latest_manifest(folder: WritablePath, found: Manifest | None) -> Manifest | None:
    """The manifest or its copy, whichever is later. A backup may have brought back an old one."""
    copies = manifest_copies(folder)
    if not found:
        return copies[0] if _only_log(folder) and copies else None
    if not (found.log or copies):
        return dataclasses.replace(found, log=_only_log(folder))

    def age(manifest: Manifest) -> tuple[int, ...]:
        deleted = manifest.pruned.deleted if manifest.pruned else -1
        return bool(manifest.log), manifest.renumberings, manifest.pruned_commit, deleted

    return max([found, *filter(found.is_same_dataset, copies)], key=age)


def _manifest_from_shards(folder: WritablePath, files: Files) -> Manifest:
    log = _only_log(folder)
    ids = build_folders(files)
    if not ids:
        raise DataError(f"{folder} has no shards, so there are no games to keep. Delete it.")
    if not log and not any(is_whole_flush(files[build_id]) for build_id in ids):
        raise UsageError(f"{folder} holds only a conversion. Repeat that to mend it.")
    game, _ = describe_stored_build(folder, ids[0], files[ids[0]])
    logs_of_journals = (header.log for header in map(read_header, journal_files(folder)) if header)
    log = log or next(logs_of_journals, f"commits-{ids[0]}")
    manifest = Manifest(game, lanes_for(0), [], log=log)

    # The dataset began with a conversion if a whole one is there that no commit lists.
    log_repair, conversions = _LogRepair(folder, manifest, files), []
    for build_id in log_repair.unlisted:
        is_conversion = SPANS_FILE in files[build_id] and not is_whole_flush(files[build_id])
        if is_conversion and (build := log_repair.stored(build_id)):
            conversions.append(build)
    if not conversions:
        return manifest
    first = max(conversions, key=lambda build: build.positions("train"))
    return Manifest(game, lanes_for(first.positions("train")), [first], log=manifest.log)


def _is_new(build: Build, dataset: Snapshot) -> bool:
    """Whether it is certain that no commit has had any of an unlisted build's games."""
    covered = build.journal
    if not covered:
        return True
    may_be_forgotten = dataset.manifest.pruned_commit > covered.after
    return not may_be_forgotten and games_committed(covered.id, dataset) == covered.first


class _LogRepair:
    """Finds out what each commit held, and then writes the missing ones.

    Attributes:
        unlisted: The builds that no commit is known to list.
    """

    def __init__(self, folder: WritablePath, manifest: Manifest, files: Files) -> None:
        self._folder, self._manifest, self._files = folder, manifest, files
        self._log = Log(folder, manifest)
        self._first = manifest.pruned_commit + 1
        self._newest = max(self._log.pointed_to() or 0, manifest.pruned_commit)
        self._newest = max([self._newest, *map(commits.last_commit_in, files[str(manifest.log)])])

        # An unfinished prune's commits are read too, so that their builds do not come back.
        deleted = manifest.pruned.deleted if manifest.pruned else 0
        self._builds: dict[int, Build] = {}  # by commit
        self._lost: set[int] = set()
        self._read_commits(range(deleted + 1, self._newest + 1))
        self.unlisted = self._read_copies()

    def run(self, claim: Claim, accept_loss: bool) -> Iterator[str]:
        lost = sorted(number for number in self._lost if number >= self._first)
        guessed = self._guess_builds([number for number in lost if number not in self._builds])
        gone = sorted(set(lost) - self._builds.keys() - guessed.keys())
        if gone and not accept_loss:
            raise DataError(
                f"The games of {len(gone):,} of the commits in {self._folder} are gone, from "
                f"commit {gone[0]:,} on. Restore their folders from a copy. Or add --accept-loss "
                "to go on without them, which gives all later positions lower indices."
            )
        writable(self._log.folder / commits.PROBE).create(b"")  # Without it, the folder is lost.
        if guessed or gone:
            self._tell_readers(claim)
        for number in lost:
            if number not in self._builds and number not in guessed:
                self._write_commit(number, empty_build())
                yield f"The games of commit {number:,} are gone, so it is now empty."
            elif number in guessed:
                self._write_commit(number, guessed[number])
                yield f"Gave commit {number:,} the unlisted games of {guessed[number].id}."
            else:
                self._write_commit(number, self._builds[number])
                yield f"Restored commit {number:,}."
        yield from self._delete_wrong_summaries()
        dataset = open_for_commits(self._folder, self._game, self._manifest.lanes)
        writable(self._log.pointer).replace(commits.pointer_line(dataset.commit))
        summarise(dataset.reaching_back())

        yield from self._add_unlisted()

    def _add_unlisted(self) -> Iterator[str]:
        # A live writer may commit one of these meanwhile. `add_commit` then finds it.
        start = Snapshot.open(self._folder, self._newest)
        leftovers = leftover_builds(start, self._files)
        for build_id in self.unlisted:
            if build_id in leftovers:
                yield f"Left {build_id} for the next prune: another commit took its games first."
            elif is_whole_flush(self._files[build_id]) and (build := self.stored(build_id)):
                _, added = add_commit(start, build, is_wanted=functools.partial(_is_new, build))
                if added:
                    positions = sum(shard.positions for shard in build.shards)
                    yield f"Added {positions:,} positions that no commit listed, from {build_id}."
            else:
                yield f"Left {build_id} as it is: it is a conversion, or is not whole."

    def stored(self, build_id: str) -> Build | None:
        """The build as its shards describe it, or None if they are damaged or of another game."""
        with contextlib.suppress(DataError, MissingError):
            game, build = describe_stored_build(self._folder, build_id, self._files[build_id])
            if JOURNAL_NOTE in self._files[build_id]:
                build = dataclasses.replace(build, journal=read_note(self._folder, build_id))
            return build if game == self._game else None
        return None

    @property
    def _game(self) -> Game:
        return self._manifest.game

    def _read_commits(self, numbers: range) -> None:
        summaries: dict[int, list[Build] | None] = {}
        for number in numbers:
            build = _unless_lost(self._log.commit, number)
            if not build:
                self._lost.add(number)
                before, at = divmod(number - 1, commits.SUMMARY_COMMITS)
                after = before * commits.SUMMARY_COMMITS
                if after not in summaries:
                    summaries[after] = _unless_lost(self._log.summary, after)
                if summary := summaries[after]:
                    build = summary[at]
            if build:
                self._builds[number] = build

    def _read_copies(self) -> list[str]:
        """Fill gaps from the copies in the builds' folders. Returns the builds that are left."""
        listed = {build.id for build in [*self._manifest.builds, *self._builds.values()]}
        copies, others = {}, []
        for build_id in build_folders(self._files):
            if build_id in listed or self._manifest.was_pruned(build_id):
                continue
            copy = _unless_lost(self._log.copy_of_commit, build_id)
            if not copy:
                others.append(build_id)
            elif copy[0] >= self._first:
                copies[build_id] = copy
        newest = max([self._newest, *(number for number, _ in copies.values())])
        self._read_commits(range(self._newest + 1, newest + 1))
        self._newest = newest
        for number, build in copies.values():
            self._builds.setdefault(number, build)
        listed = {build.id for build in self._builds.values()}
        return [build_id for build_id in [*copies, *others] if build_id not in listed]

    def _guess_builds(self, numbers: list[int]) -> dict[int, Build]:
        """For lost commits from before writers made copies, the unlisted builds from that time."""
        with_copies = [
            n for n, b in self._builds.items() if commits.COMMIT_COPY in self._files[b.id]
        ]
        numbers = [number for number in numbers if not with_copies or number < min(with_copies)]
        guessed: dict[int, Build] = {}
        for build_id in list(self.unlisted):
            if len(guessed) == len(numbers):
                break
            # A later writer's build is in no lost commit, and that writer may yet commit it.
            build = self.stored(build_id) if SPANS_FILE in self._files[build_id] else None
            if build and not read_origins(self._folder, build).copied:
                self.unlisted.remove(build_id)
                guessed[numbers[len(guessed)]] = build
        return guessed

    def _tell_readers(self, claim: Claim) -> None:
        """Make all who have the dataset open forget what they know of its commits."""
        old = self._manifest
        self._manifest = dataclasses.replace(old, renumberings=old.renumberings + 1)
        replace_manifest(self._folder, claim, old, self._manifest)

    def _write_commit(self, number: int, build: Build) -> None:
        """Only a damaged file is replaced. A missing one may be a writer's next commit."""
        file, line = writable(self._log.commit_file(number)), commits.commit_line(number, build)
        if not file.create(line) and not _unless_lost(self._log.commit, number):
            file.replace(line)
        self._builds[number] = self._log.commit(number) or build

    def _delete_wrong_summaries(self) -> Iterator[str]:
        """Delete the summaries and checkpoints that are damaged, or differ from the commits."""
        snapshot, step = Snapshot.start(self._folder, self._manifest), commits.SUMMARY_COMMITS
        for end in commits.checkpoints_between(snapshot.commit, self._newest):
            builds = [self._builds[number] for number in range(snapshot.commit + 1, end + 1)]
            totals = dataclasses.replace(snapshot, appended=builds).totals
            summary = _unless_lost(self._log.summary, end - step) or []
            for file, is_right in (
                (self._log.summary_file(end - step), summary[-len(builds) :] == builds),
                (
                    self._log.checkpoint_file(end),
                    _unless_lost(self._log.checkpoint, end, end - 1) == totals,
                ),
            ):
                if not is_right and writable(file).exists():
                    writable(file).delete()
                    yield f"Deleted {file}, which was damaged or out of date."
            snapshot = snapshot.skipping(totals)
