"""Mending a growing dataset that has lost its manifest or some of its commits.

The games are in builds and journals, and nothing here changes or deletes a build. A lost file is
written again from a copy or a summary, and otherwise from what the shards themselves say.
"""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Iterator

from loader.dataset.build import describe_stored_build, lanes_for
from loader.dataset.claim import Claim
from loader.dataset.columns import committed_uses
from loader.dataset.committing import add_commit, open_for_commits, replace_manifest, summarise
from loader.dataset.folder import (
    COMMIT_COPY,
    JOURNAL_NOTE,
    MANIFEST,
    ORIGINS,
    PROBE,
    is_whole_flush,
    log_names,
    writable,
)
from loader.dataset.holdout import keep_share
from loader.dataset.inventory import Inventory
from loader.dataset.journal import journal_files, read_header
from loader.dataset.log import Commit, Log, commit_line, signed, summary_end, unless_lost
from loader.dataset.manifest import (
    Build,
    JournalRange,
    Manifest,
    manifest_copies,
    manifest_in,
    read_manifest,
)
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import read_origins
from loader.dataset.verify import check_spare, spares
from loader.errors import DataError, LostFileError, MissingError, UsageError
from loader.storage import WritablePath
from loader.table.schema import COLUMNS, ColumnType


def repair(folder: WritablePath, accept_loss: bool = False) -> Iterator[str]:
    """Mend the dataset, and yield a sentence for each thing that was done.

    Args:
        accept_loss: Go on even if a commit's games are gone, which lowers all later indices.
    """
    if not log_names(folder) and not Inventory(folder).builds_with_shards:
        read_manifest(folder)  # This says so if there is no dataset at all.
    with Claim(folder) as claim:
        inventory = Inventory(folder)
        found = unless_lost(manifest_in, folder / MANIFEST)
        manifest = _latest_manifest(folder, found) or _manifest_from_shards(folder, inventory)
        if manifest != found:
            with claim.replacing(folder / MANIFEST, manifest.to_bytes()):
                pass
            first = "".join(f", with the conversion {build.id} first" for build in manifest.builds)
            yield f"Wrote {MANIFEST} again{first}."
        if manifest.log:
            yield from _LogRepair(folder, manifest, inventory).run(claim, accept_loss)
            yield from _commit_journals(folder)


def _mend_spares(dataset: Snapshot, inventory: Inventory) -> Iterator[str]:
    """Make all files that hold no game agree with the commits, which the snapshot has."""
    folder, log = writable(dataset.root), dataset.log
    for spare in spares(dataset, inventory):
        try:
            check_spare(folder, spare)
        except LostFileError:
            file, expected, verb = writable(spare.file), spare.expected, "Rewrote"
            if isinstance(expected, Commit):
                file.replace(commit_line(*expected))
            elif isinstance(expected, JournalRange):  # A prune must find the note at all times.
                file.replace(signed(expected.to_json()))
            else:
                file.delete()  # What follows makes it again, if the commits tell what it said.
                verb = "Deleted"
            yield f"{verb} {file}, which was damaged or out of date."

    newest = open_for_commits(folder, dataset.game, dataset.manifest.lanes)
    writable(log.pointer).replace(signed({"commit": newest.commit}))
    summarise(dataset)
    for name, use in committed_uses(dataset).items():
        if writable(log.folder / name).create(signed(use)):
            yield f"Wrote {log.folder / name} from the commits."
    if log.holdout() is None:
        keep_share(dataset)
        if (share := log.holdout()) is not None:
            yield f"Stored the holdout's share, {share:g}, from the newest games that state one."


def _commit_journals(folder: WritablePath) -> Iterator[str]:
    before = {file.path for file in journal_files(folder)}
    recover(folder)
    if done := before - {file.path for file in journal_files(folder)}:
        yield f"Committed the games that waited in journals, of which there were {len(done):,}."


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


def _manifest_from_shards(folder: WritablePath, inventory: Inventory) -> Manifest:
    log = _only_log(folder)
    ids = inventory.builds_with_shards
    if not ids:
        raise DataError(f"{folder} has no shards, so there are no games to keep. Delete it.")
    if not log and not any(is_whole_flush(inventory.names_in(build_id)) for build_id in ids):
        raise UsageError(f"{folder} holds only a conversion. Repeat that to mend it.")
    game, _ = describe_stored_build(folder, ids[0], inventory.names_in(ids[0]))
    logs_of_journals = (header.log for header in map(read_header, journal_files(folder)) if header)
    log = log or next(logs_of_journals, f"commits-{ids[0]}")
    manifest = Manifest(game, lanes_for(0), [], log=log)

    # The dataset began with a conversion if a whole one is there that no commit lists.
    log_repair, conversions = _LogRepair(folder, manifest, inventory), []
    for build_id in log_repair.unlisted:
        names = inventory.names_in(build_id)
        is_conversion = ORIGINS in names and not is_whole_flush(names)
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
    return not may_be_forgotten and dataset.games_committed(covered.id) == covered.first


class _LogRepair:
    """Finds out what each commit held, and then writes the missing ones.

    Attributes:
        unlisted: The builds that no commit is known to list.
    """

    def __init__(self, folder: WritablePath, manifest: Manifest, inventory: Inventory) -> None:
        self._folder, self._manifest, self._inventory = folder, manifest, inventory
        self._log = Log(folder, manifest)
        self._first = manifest.pruned_commit + 1
        listed = inventory.newest_commit(str(manifest.log))
        self._newest = max(self._log.pointed_to() or 0, manifest.pruned_commit, listed)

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
        writable(self._log.folder / PROBE).create(b"")  # Without it, the folder is lost.
        if guessed or gone:
            self._tell_readers(claim)
        for number in lost:
            if number not in self._builds and number not in guessed:
                self._write_commit(number, _empty_build())
                yield f"The games of commit {number:,} are gone, so it is now empty."
            elif number in guessed:
                self._write_commit(number, guessed[number])
                yield f"Gave commit {number:,} the unlisted games of {guessed[number].id}."
            else:
                self._write_commit(number, self._builds[number])
                yield f"Restored commit {number:,}."
        # These are from the commits' own files, since a summary may be wrong.
        builds = [self._builds[number] for number in range(self._first, self._newest + 1)]
        dataset = dataclasses.replace(Snapshot.start(self._folder, self._manifest), appended=builds)
        yield from _mend_spares(dataset, self._inventory)
        yield from self._add_unlisted()

    def _add_unlisted(self) -> Iterator[str]:
        # A live writer may commit one of these meanwhile. `add_commit` then finds it.
        start = Snapshot.open(self._folder, self._newest)
        leftovers = self._inventory.unlisted(start).leftovers
        for build_id in self.unlisted:
            names = self._inventory.names_in(build_id)
            if build_id in leftovers:
                yield f"Left {build_id} for the next prune: another commit took its games first."
            elif is_whole_flush(names) and (build := self.stored(build_id)):
                _, added = add_commit(start, build, is_wanted=functools.partial(_is_new, build))
                if added:
                    positions = sum(shard.positions for shard in build.shards)
                    yield f"Added {positions:,} positions that no commit listed, from {build_id}."
            else:
                yield f"Left {build_id} as it is: it is a conversion, or is not whole."

    def stored(self, build_id: str) -> Build | None:
        """The build as its shards describe it, or None if they are damaged or of another game."""
        names = self._inventory.names_in(build_id)
        with contextlib.suppress(DataError, MissingError):
            game, build = describe_stored_build(self._folder, build_id, names)
            if JOURNAL_NOTE in names:
                # A damaged note counts as a damaged build: its games might be committed twice.
                build = dataclasses.replace(build, journal=self._log.journal_note(build_id))
            return build if game == self._manifest.game else None
        return None

    def _read_commits(self, numbers: range) -> None:
        summary = functools.cache(functools.partial(unless_lost, self._log.summary))
        for number in numbers:
            build = unless_lost(self._log.commit, number)
            if not build:
                self._lost.add(number)
                build = (summary(summary_end(number)) or {}).get(number)
            if build:
                self._builds[number] = build

    def _read_copies(self) -> list[str]:
        """Fill gaps from the copies in the builds' folders. Returns the builds that are left."""
        listed = {build.id for build in [*self._manifest.builds, *self._builds.values()]}
        copies, others = {}, []
        for build_id in self._inventory.builds_with_shards:
            if build_id in listed or self._manifest.was_pruned(build_id):
                continue
            copy = unless_lost(self._log.commit_copy, build_id)
            if not copy:
                others.append(build_id)
            elif copy.number >= self._first:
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
            n for n, b in self._builds.items() if COMMIT_COPY in self._inventory.names_in(b.id)
        ]
        numbers = [number for number in numbers if not with_copies or number < min(with_copies)]
        guessed: dict[int, Build] = {}
        for build_id in list(self.unlisted):
            if len(guessed) == len(numbers):
                break
            # A later writer's build is in no lost commit, and that writer may yet commit it.
            build = self.stored(build_id) if ORIGINS in self._inventory.names_in(build_id) else None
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
        file, line = writable(self._log.commit_file(number)), commit_line(number, build)
        if not file.create(line) and not unless_lost(self._log.commit, number):
            file.replace(line)
        self._builds[number] = self._log.commit(number) or build


def _empty_build() -> Build:
    """A build with no positions, which takes the place of one that is gone."""
    columns = {name: ColumnType(c.dtypes[0]) for name, c in COLUMNS.items() if c.required}
    counts = {"games": 0, "rows_read": 0, "rejected": 0}
    return Build(secrets.token_hex(8), {"shuffled": False}, 1, columns, counts, {})
