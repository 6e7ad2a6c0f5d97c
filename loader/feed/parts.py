"""The datasets that a feed draws on, and the options that say how much to take of each."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loader.dataset.log import SUMMARY_COMMITS
from loader.dataset.manifest import read_manifest
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.errors import NoDatasetError, PrunedError, UsageError, check_int, check_positive
from loader.feed.weighting import MAX_COUNT, Weights, has_weights, read_weights
from loader.games import Game
from loader.storage import PathLike, ReadablePath, StoreOptions, locate
from loader.table.schema import Role, column, served_name

MAX_PARTS = 256
# Each appended build was shuffled only in itself, so a dataset that has some is shuffled in memory
# up to this size. The order of stored states depends on it.
_MOST_APPENDED_IN_MEMORY = 1 << 22
_MOST_UNUSED_SHARDS = 2 * SUMMARY_COMMITS  # that stay listed once a window has left them behind

Window = int | Callable[[int], float]
Token = str | Mapping[Any, str] | None
Paths = PathLike | Sequence[PathLike] | Mapping[Any, float]


class Part:
    """One dataset of a feed. It may grow or be pruned and, with `may_be_absent`, not exist yet.

    It reads only as many of the newest commits as the feed needs.

    Args:
        is_fixed: Whether the user named the commit, so that opening it must change nothing.

    Attributes:
        path: Its key in a dict by path, which holds no secret.
        can_grow: Whether it had a log, or was absent, when the feed was made.
        pruned: How many of its positions are gone, as of the last look.
    """

    def __init__(
        self, path: PathLike, split: str, may_be_absent: bool, is_fixed: bool, store: StoreOptions
    ) -> None:
        self.path, self.root, self.split_name = _key(path), locate(path, store), split
        self.may_be_absent = may_be_absent
        self.window: Window | None = None
        self.snapshot: Snapshot | None = None  # as far as its commits have been read
        self.pruned = 0
        self._split: Split | None = None  # the latest that `at` gave
        self._weights: Weights | None = None  # the latest that `weights` gave
        if not is_fixed:
            recover(self.root)
        try:
            self._open()
        except NoDatasetError:
            if not may_be_absent:
                raise
        self.can_grow = not self.snapshot or bool(self.snapshot.manifest.log)
        if self.snapshot and (self.snapshot.positions or self.snapshot.skipped):
            # Writers may not have held out a game yet.
            may_come = may_be_absent and self.can_grow and split == "val"
            self._split = self.snapshot.split(split, may_be_empty=may_come)

    def look(self, for_commits: bool = True) -> int:
        """Look in the store for prunes and new commits. Returns the newest commit that is known."""
        if for_commits:
            recover(self.root)
        if not self.snapshot:
            with contextlib.suppress(NoDatasetError):
                self._open()
            return self.snapshot.commit if self.snapshot else 0
        if not (for_commits and self.snapshot.manifest.log):  # Reading commits does this too.
            self.snapshot = self.snapshot.reopened()
        if for_commits:
            self.snapshot = self.snapshot.at(None)
        self.pruned = self.snapshot.manifest.pruned_positions(self.split_name)
        return self.snapshot.commit

    def at(self, commit: int) -> Split | None:
        """The end of its split as it was at that commit, or None while there is no dataset."""
        split = self._split
        if split and split.commit == commit:
            return split
        if not (self.snapshot or commit):
            return None
        snapshot = self._snapshot_with(commit)
        if split and snapshot.skipped_commit <= split.commit < commit:
            since, until = split.commit - snapshot.skipped_commit, commit - snapshot.skipped_commit
            self._split = split.grown(snapshot.appended[since:until])
        else:
            self._split = snapshot.at(commit).split(self.split_name, may_be_empty=True)
        return self._split

    def starting_at(self, commit: int, index: int, exactly: bool) -> Split:
        """The split at that commit, with its blocks from that index on, as far as they are left.

        Args:
            exactly: Leave out all earlier builds. Otherwise some may stay, which saves work.
        """
        split = self.at(commit)
        assert split
        if index < split.indices.start:
            snapshot = self._snapshot_with(commit).reaching_back(self.split_name, index)
        elif split.shard_of(split.block_of(index)) > (0 if exactly else _MOST_UNUSED_SHARDS):
            snapshot = self._snapshot_with(commit).skipping_before(self.split_name, index)
        else:
            return split
        self.snapshot = snapshot
        self._split = snapshot.at(commit).split(self.split_name, may_be_empty=True)
        return self._split

    def weights(self, name: str, commit: int, indices: range) -> Weights:
        """The column `name` at these last indices of that commit."""
        known = self._weights
        if not known or (known.name, known.indices) != (name, indices):
            split = self.starting_at(commit, indices.start, exactly=False)
            if split.indices.start > indices.start:
                raise PrunedError(f"Positions of {self.root} were pruned just now. Try again.")
            known = self._weights = read_weights(split, name, indices, known)
        return known

    def total(self, commit: int) -> int:
        """How many positions it has had up to that commit, the pruned ones included."""
        split = self.at(commit)
        return split.indices.stop if split else 0

    def wanted_size(self, total: int) -> int:
        """How many positions its window asks for, when it has had so many."""
        if self.window is None or not total:
            return total
        if callable(self.window):
            wanted = check_positive(f"window({total})", self.window(total))
            return min(max(int(wanted), 1), total)
        return min(self.window, total)

    def newest(self, commit: int) -> range:
        """The positions in its window at that commit, as far as they have not been pruned."""
        total = self.total(commit)
        return range(min(max(total - self.wanted_size(total), self.pruned), total), total)

    def fingerprint(self, commit: int) -> str:
        """A short text that differs if any position up to that commit does."""
        split = self.at(commit)
        return split.fingerprint if split and split.indices.stop else "-"

    def is_mixed_poorly(self, commit: int) -> bool:
        """Whether shuffling its blocks is not enough, so that it must be shuffled in memory."""
        split = self.at(commit)
        if not split or commit == 0:
            return False
        return not split.is_shuffled or split.indices.stop <= _MOST_APPENDED_IN_MEMORY

    def _open(self) -> Snapshot:
        self.snapshot = Snapshot.start(self.root, read_manifest(self.root)).recent()
        self.pruned = self.snapshot.manifest.pruned_positions(self.split_name)
        return self.snapshot

    def _snapshot_with(self, commit: int) -> Snapshot:
        snapshot = self.snapshot or self._open()
        if not snapshot.skipped_commit <= commit <= snapshot.commit:
            snapshot = self.snapshot = snapshot.reopened().at(commit)
        return snapshot


class Parts:
    """All parts of a feed, with the options that say how much an epoch takes of each.

    Attributes:
        weights: Each part's share of an epoch, or None if the shares go by the parts' sizes.
        expects_growth: Whether `window` or `reuse` was given, so that a part need not exist yet.
        watched: The numbers of the parts in which `refresh` looks for new commits.
        counted: The numbers of the parts whose new positions count for `wait_for` and `reuse`.
    """

    watched: list[int]
    counted: list[int]

    def __init__(
        self,
        path: Paths,
        split: str,
        epoch_size: int | None,
        window: Window | Mapping[Any, Window] | None,
        reuse: float | None,
        sample_by: str | None,
        is_fixed: bool,
        store: StoreOptions,
        token: Token,
    ) -> None:
        paths = _listed(path)
        stores = [dataclasses.replace(store, token=each) for each in _tokens(token, paths)]
        self.is_mixture = isinstance(path, Mapping | list | tuple)
        self.epoch_size = None if epoch_size is None else check_int("epoch_size", epoch_size, 1)
        self.reuse = None if reuse is None else check_positive("reuse", reuse)
        if self.epoch_size and self.reuse:
            raise UsageError("epoch_size and reuse both set an epoch's length. Give one of them.")
        if sample_by is not None and not (isinstance(sample_by, str) and sample_by.isprintable()):
            raise UsageError(f"sample_by must be the name of an extra, not {sample_by!r:.60}.")
        self.sample_by = sample_by or None
        self.weights: tuple[float, ...] | None = None
        if isinstance(path, Mapping):
            self.weights = tuple(
                check_positive(f"The weight of {_key(k)}", w) for k, w in path.items()
            )
        if split == "val" and not (self.epoch_size or self.reuse):
            self.weights = None  # A metric should count every held-out position once.

        self.expects_growth = window is not None or reuse is not None
        self._window = _by_part("window", window, paths) if isinstance(window, Mapping) else window
        self.has_named_windows = isinstance(window, Mapping)
        named = self._window if isinstance(self._window, dict) else {}
        self.parts = []
        for i, each in enumerate(paths):
            may_be_absent = self.expects_growth and (i in named or not named)
            self.parts.append(Part(each, split, may_be_absent, is_fixed, stores[i]))
        self.set_growing([part.can_grow for part in self.parts])

    @property
    def has_whole_epochs(self) -> bool:
        """Whether an epoch is one pass through each part."""
        is_weighted = self.weights is not None and len(self.weights) > 1
        return not (is_weighted or self.epoch_size or self.reuse)

    @property
    def is_plain(self) -> bool:
        """Whether it is one dataset, with none of the options."""
        return not (self.is_mixture or self.expects_growth or self.epoch_size or self.sample_by)

    def set_growing(self, can_grow: Sequence[bool]) -> None:
        """Say which parts can grow. That decides to which ones a single window applies."""
        growing = [i for i, grows in enumerate(can_grow) if grows or not self.is_mixture]
        if self._window is None or isinstance(self._window, dict):
            windows = self._window or {}
        elif growing:
            windows = dict.fromkeys(growing, self._window)
        else:
            raise UsageError("No part of this mixture can grow. Say which: window={path: N}.")
        for i, part in enumerate(self.parts):
            size = windows.get(i)
            part.window = size if size is None or callable(size) else check_int("window", size, 1)
            part.can_grow = can_grow[i]
        self.watched = sorted({*growing, *windows}) or list(range(len(self.parts)))
        self.counted = sorted(windows) or self.watched

    def refuse_unclear_paths(self) -> None:
        """Refuse to go on without a part whose path may be mistyped."""
        for part in self.parts:
            if not (part.snapshot or self.has_named_windows):
                raise NoDatasetError(
                    f"{part.root} holds no dataset. If writers are yet to make it, name it in "
                    "window={path: N}, and the other parts share the epoch until they have."
                )

    def refuse_windows_on_fixed_data(self, commits: Sequence[int]) -> None:
        for part, commit in zip(self.parts, commits, strict=True):
            total = part.total(commit)
            if not part.can_grow and part.wanted_size(total) < total:
                raise UsageError(
                    f"{part.root} was shuffled when it was converted, so it has no newest "
                    "positions for a window. For short epochs, give epoch_size. If writers will "
                    "add to it, call feed.refresh() before each epoch."
                )

    def games(self) -> dict[Game, ReadablePath]:
        """The different games of the parts that exist, each with the first part that has it."""
        games: dict[Game, ReadablePath] = {}
        for part in self.parts:
            if part.snapshot:
                games.setdefault(part.snapshot.game, part.root)
        return games

    def sample_weights(self, commits: Sequence[int], used: Sequence[range]) -> dict[int, Weights]:
        """With `sample_by`, the weights of the `used` positions of each part that has any."""
        name = self.sample_by
        if not name:
            return {}
        filled = [i for i, indices in enumerate(used) if indices]
        splits = [split for i in filled if (split := self.parts[i].at(commits[i]))]
        found = [has_weights(split, name) for split in splits]
        if len(filled) == len(used) and not any(found) and name != "weight":
            extras = {n for split in splits for n in split.types if column(n).role is Role.EXTRA}
            raise UsageError(
                f"sample_by is {name!r}, but the data has no such extra. It has: "
                f"{', '.join(sorted(map(served_name, extras))) or 'none'}."
            )
        weights = {i: self.parts[i].weights(name, commits[i], used[i]) for i in filled}
        for i, each in weights.items():
            if each.largest > MAX_COUNT and not (self.epoch_size or self.reuse):
                raise UsageError(
                    f"{name!r} is {each.largest:g} for a position of {self.parts[i].root}. Only "
                    f"weights from 0 to {MAX_COUNT:,} can set an epoch's length. Give epoch_size."
                )
        return weights

    @property
    def can_grow(self) -> bool:
        return any(part.can_grow for part in self.parts)

    def opened_commits(self) -> list[int]:
        """The newest commit of each part that this process has seen."""
        return [part.snapshot.commit if part.snapshot else 0 for part in self.parts]

    def commits_from_argument(
        self, commit: int | Mapping[Any, int], defaults: Sequence[int]
    ) -> list[int]:
        """A commit for each part, from a user's `commit=`. Only those that can grow need one."""
        if isinstance(commit, Mapping):
            given = _by_part("commit", commit, [part.path for part in self.parts])
        else:
            given = {self.watched[0]: commit} if len(self.watched) == 1 else {}
        needed = {i for i, part in enumerate(self.parts) if part.can_grow}
        if needed - given.keys() or not given:
            raise UsageError(
                "This mixture needs a commit for each part that can grow: commit={path: number}."
            )
        return [check_int("commit", given.get(i, default)) for i, default in enumerate(defaults)]

    def commits_as_argument(self, commits: Sequence[int]) -> Any:
        """The reverse: one number or, if several parts are watched, a dict by path."""
        if len(self.watched) == 1:
            return commits[self.watched[0]]
        return {self.parts[i].path: commits[i] for i in self.watched}

    def name_for_ranks(self) -> str:
        """A text that is the same on all ranks, whatever their paths, and whenever they looked."""
        return " ".join(
            "-"
            if part.may_be_absent or not part.snapshot
            else "+".join(build.id for build in part.snapshot.manifest.builds)
            for part in self.parts
        )


def _listed(path: Any) -> list[Any]:
    """The path of each part."""
    if isinstance(path, set | frozenset):
        raise UsageError("A set has no fixed order, so give the datasets as a list.")
    paths = list(path) if isinstance(path, Mapping | list | tuple) else [path]
    if not 0 < len(paths) <= MAX_PARTS:
        raise UsageError(f"A mixture has 1 to {MAX_PARTS} parts, not {len(paths)}.")
    keys = list(map(_key, paths))
    for number, key in enumerate(keys):
        if paths[number] in paths[:number]:
            raise UsageError(f"{key} is listed twice. To draw on it more, give it a weight.")
        if key in keys[:number]:
            raise UsageError(
                f"Two parts are both {key}, since a URL's password and query are no part of its "
                "name. If they are different datasets, add a slash to the path of one."
            )
    return paths


def _key(path: PathLike) -> PathLike:
    """The path as it was given or, on a web server, its URL without a password or a query."""
    located = locate(path)
    return str(located) if located.web_host else path


def _tokens(token: Token, paths: list[Any]) -> list[str | None]:
    """The token of each part."""
    if isinstance(token, Mapping):
        given = _by_part("token", token, paths)
        return [given.get(i) for i in range(len(paths))]
    if token is not None and len({locate(path).web_host for path in paths} - {None}) > 1:
        raise UsageError(
            "A token belongs to one host, and this mixture is on several. "
            "Say which parts it is for: token={path: TOKEN}."
        )
    return [token] * len(paths)


def _by_part(name: str, values: Mapping[Any, Any], paths: list[Any]) -> dict[int, Any]:
    """The argument `name`, a dict by path, as a dict by the part's number."""
    by_text = {os.fspath(_key(key)): value for key, value in values.items()}
    texts = [os.fspath(_key(path)) for path in paths]
    if unknown := by_text.keys() - set(texts):
        shown = "something" if name == "token" else min(unknown)  # It may be the token itself.
        raise UsageError(
            f"{name} names {shown}, which is not a path of this feed. It has {', '.join(texts)}."
        )
    return {i: by_text[text] for i, text in enumerate(texts) if text in by_text}
