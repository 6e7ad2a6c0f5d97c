"""Reading a dataset: a snapshot of what had been published at one commit."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from loader.dataset.folder import REJECTS
from loader.dataset.log import Log, summary_end
from loader.dataset.manifest import Build, Manifest, Totals, read_manifest
from loader.dataset.split import Split
from loader.errors import DataError, LostFileError, PrunedError, RenumberedError, UsageError
from loader.games import Game
from loader.storage import ReadablePath

# These compare positions within one build, so their sum over several would mislead.
_NOT_SUMMED = ("boards_with_several_labels", "val_boards")


@dataclass(frozen=True)
class Snapshot:
    """A dataset as it was at one commit. Whatever is published later, it gives the same data.

    It lists the builds of all commits, or only of those after the `skipped` ones. Commits are
    skipped if they were pruned, or if only the newest positions are wanted. Sizes and counts are
    of the builds that it lists.
    """

    root: ReadablePath
    manifest: Manifest
    skipped: Totals | None  # If it is set, the manifest's own builds are skipped too.
    appended: list[Build] = field(default_factory=list)  # one for each later commit

    @staticmethod
    def open(root: ReadablePath, commit: int | None = None) -> Snapshot:
        """All that is left of the dataset, at that commit or at its newest."""
        return Snapshot.start(root, read_manifest(root)).at(commit)

    @staticmethod
    def open_recent(root: ReadablePath) -> Snapshot:
        """The newest commit, with only the commits since the last checkpoint."""
        return Snapshot.start(root, read_manifest(root)).recent()

    @staticmethod
    def start(root: ReadablePath, manifest: Manifest) -> Snapshot:
        """The dataset before the first commit that is left. Nothing is read."""
        return Snapshot(root, manifest, manifest.pruned.totals if manifest.pruned else None)

    def at(self, commit: int | None, known: int | None = None) -> Snapshot:
        """The same dataset at another commit, or at its newest. Only what is new is read.

        Args:
            known: A commit that has been made, if the caller has just asked the log for one.
        """
        if commit is not None and commit < self.skipped_commit:
            self._refuse_if_pruned(commit)
            return Snapshot.start(self.root, self.manifest).recent(commit)
        if commit is not None and commit <= self.commit:
            return replace(self, appended=self.appended[: commit - self.skipped_commit])
        later = self._read_on(commit, known) if self.manifest.log else self
        if commit is not None and later.commit != commit:
            later._refuse_if_pruned(commit)
            if later.manifest.log and later.log.appears(later.commit + 1):  # A cache had hidden it.
                return later.at(commit, known=later.commit + 1)
            raise UsageError(
                f"{self.root} has no commit {commit:,}: its newest is {later.commit:,}."
            )
        return later

    def recent(self, commit: int | None = None) -> Snapshot:
        """As `at`, but skipping all commits up to the last checkpoint, however many they are."""
        if not self.manifest.log:
            return self.at(commit)
        newest = self.log.newest_known()
        newest = newest if commit is None else min(commit, newest)
        totals = self.log.last_checkpoint(at_most=newest, above=self.skipped_commit)
        return (self.skipping(totals) if totals else self).at(commit, known=newest)

    def reaching_back(self, split: str = "train", index: int = 0) -> Snapshot:
        """The same commit, with the builds from that index on. By default, all that are left."""
        start = Snapshot.start(self.root, self.manifest)
        totals = self.skipped
        if index <= self.manifest.pruned_positions(split):
            totals = start.skipped
        while totals and totals != start.skipped and totals.positions(split) > index:
            totals = (
                self.log.last_checkpoint(totals.commit - 1, above=start.commit) or start.skipped
            )
        if totals == self.skipped:
            return self
        try:
            earlier = replace(start, skipped=totals).at(self.skipped_commit)
        except PrunedError:  # A prune has just taken all of those.
            return self.reopened()
        return replace(earlier, appended=earlier.appended + self.appended)

    def skipping(self, totals: Totals) -> Snapshot:
        """Without the builds that these totals cover. If that is all, it is at their commit."""
        if self.skipped and totals.commit <= self.skipped.commit:
            return self
        left = self.appended[totals.commit - self.skipped_commit :]
        return replace(self, skipped=totals, appended=left)

    def skipping_before(self, split: str, index: int) -> Snapshot:
        """Without the builds that come before the one with that position."""
        if self.skipped:
            end = self.skipped.positions(split)
        else:
            end = sum(build.positions(split) for build in self.manifest.builds)
        if end > index:
            return self
        last = self.skipped_commit
        for number, build in self.commits():
            end += build.positions(split)
            if end > index:
                break
            last = number
        return self.skipping(self.at(last).totals)

    def hundreds(self) -> Iterator[tuple[Snapshot, Totals]]:
        """For each summary that ends among its commits, those that it covers, and their totals."""
        rest = self
        while (end := summary_end(rest.skipped_commit + 1)) <= rest.commit:
            hundred = rest.at(end)
            totals = hundred.totals
            yield hundred, totals
            rest = rest.skipping(totals)

    def reopened(self) -> Snapshot:
        """With the manifest as it is now, which may have gained a log or been pruned."""
        manifest = read_manifest(self.root, was_there=True)
        if not manifest.is_same_dataset(self.manifest) or (self.manifest.log and not manifest.log):
            raise DataError(f"{self.root} was replaced by another dataset. Open it again.")
        if manifest.renumberings != self.manifest.renumberings:
            raise RenumberedError(
                f"A repair has changed the indices in {self.root}. Open it again."
            )
        reopened = replace(self, manifest=manifest)
        return reopened.skipping(manifest.pruned.totals) if manifest.pruned else reopened

    def _read_on(self, commit: int | None, known: int | None) -> Snapshot:
        """Read the commits up to that one, or as many as there are. Those up to `known` exist."""
        snapshot, log = self, self.log
        known = log.newest_known() if known is None else known
        while True:
            count = None if commit is None else max(commit - snapshot.commit, 0)
            added, lost = [], None
            try:
                added = list(itertools.islice(log.builds_after(snapshot.commit, known), count))
            except LostFileError as error:
                lost = error
            # Only the manifest as it is afterwards shows that no prune has deleted those files.
            now = snapshot.reopened()
            if now.commit == snapshot.commit:
                if lost:
                    raise lost
                return replace(now, appended=now.appended + added)
            snapshot = now

    def _refuse_if_pruned(self, commit: int) -> None:
        if commit < self.manifest.pruned_commit:
            raise PrunedError(
                f"Commit {commit:,} of {self.root} was pruned, with all up to "
                f"{self.manifest.pruned_commit:,}."
            )

    @property
    def log(self) -> Log:
        return Log(self.root, self.manifest)

    @property
    def skipped_commit(self) -> int:
        return self.skipped.commit if self.skipped else 0

    @property
    def commit(self) -> int:
        return self.skipped_commit + len(self.appended)

    def commits(self) -> list[tuple[int, Build]]:
        """The number and the build of each commit that it lists."""
        return list(enumerate(self.appended, self.skipped_commit + 1))

    def commits_of_journal(self, journal_id: str) -> list[tuple[int, Build]]:
        return [(n, b) for n, b in self.commits() if b.journal and b.journal.id == journal_id]

    def games_committed(self, journal_id: str) -> int:
        """How many of a journal's games are in the commits that it lists, or known as pruned."""
        pruned = self.manifest.pruned
        remembered = pruned.journals.get(journal_id, 0) if pruned else 0
        ranges = (build.journal for _, build in self.commits_of_journal(journal_id))
        return max([remembered, *(covered.stop for covered in ranges if covered)])

    @property
    def game(self) -> Game:
        return self.manifest.game

    @cached_property
    def builds(self) -> list[Build]:
        return self.appended if self.skipped else self.manifest.builds + self.appended

    @cached_property
    def split_sizes(self) -> dict[str, int]:
        """The positions of each split that the dataset has ever had."""
        sizes = dict.fromkeys(["train", *(self.skipped.splits if self.skipped else ())], 0)
        for build in self.builds:
            for split in build.splits:
                sizes[split] = sizes.get(split, 0) + build.positions(split)
        return sizes

    @property
    def totals(self) -> Totals:
        """Of everything up to its commit, the skipped commits included."""
        return Totals(self.commit, {split.name: split.totals for split in self.splits()})

    @property
    def positions(self) -> int:
        return sum(self.split_sizes.values())

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for build in self.builds for shard in build.shards)

    @property
    def counts(self) -> dict[str, int]:
        totals = Counter(
            {"rows_read": 0, "rejected": 0, "duplicates_removed": 0, "full_history": 0}
        )
        for build in self.builds:
            totals.update(build.counts)
        alone = len(self.builds) == 1
        return {name: n for name, n in totals.items() if alone or not name.startswith(_NOT_SUMMED)}

    @property
    def reject_files(self) -> list[ReadablePath]:
        return [self.root / f"{b.id}/{REJECTS}" for b in self.builds if b.counts["rejected"]]

    def split(self, name: str, may_be_empty: bool = False) -> Split:
        """With `may_be_empty`, the dataset need not have any position of that split yet."""
        if name not in self.split_sizes and not may_be_empty:
            hint = ""
            if name == "val":
                hint = " Convert with --holdout, or write with Writer(holdout=), to make one."
            names = ", ".join(self.split_sizes)
            raise UsageError(f"{self.root} has no split {name!r}, only {names}.{hint}")
        return Split(self.root, self.manifest, name, self.skipped).grown(self.appended)

    def splits(self) -> list[Split]:
        return list(map(self.split, self.split_sizes))
