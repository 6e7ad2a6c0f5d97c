"""The datasets that a feed draws on, and how much of each an epoch takes."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from loader.dataset.snapshot import Snapshot, Split
from loader.errors import NoDatasetError, UsageError, check_int, check_positive
from loader.games import Game
from loader.storage import PathLike, StoreOptions, locate

MAX_PARTS = 256
# Each appended build was shuffled only in itself, so a dataset that has some is shuffled in memory
# up to this size. The order of stored states depends on it.
_MOST_APPENDED_IN_MEMORY = 1 << 22

Window = int | Callable[[int], float]


@dataclass(frozen=True)
class EpochData:
    """What an epoch draws on, and how much. The tuples have an entry for each part.

    Attributes:
        commits: The commit at which the part is read.
        sizes: How many of its newest positions are used.
        in_memory: Whether those are shuffled in memory, and not block by block.
        quotas: How many samples the epoch takes of it.
        offsets: Epoch e starts at offset + e × quota in the part's stream of passes.
        single_pass: Whether epoch e is simply pass e through the stored blocks of one dataset.
        fresh: How many new positions the last refresh took in. Before any, all are new.
        refreshed: Whether a refresh chose these commits.
    """

    commits: tuple[int, ...]
    sizes: tuple[int, ...]
    in_memory: tuple[bool, ...]
    quotas: tuple[int, ...]
    offsets: tuple[int, ...]
    single_pass: bool
    fresh: int
    refreshed: bool

    @property
    def epoch_size(self) -> int:
        return sum(self.quotas)

    def starts(self, epoch: int) -> tuple[int, ...]:
        """Where that epoch starts in each part's stream."""
        if self.single_pass:
            return (epoch * self.epoch_size,)
        pairs = zip(self.offsets, self.quotas, strict=True)
        return tuple(offset + epoch * quota for offset, quota in pairs)


class Part:
    """One dataset of a feed. It may grow and, with `may_be_absent`, need not exist yet."""

    def __init__(
        self, path: PathLike, split: str, may_be_absent: bool, store: StoreOptions
    ) -> None:
        self.path, self.root, self.split_name = path, locate(path, store), split
        self.window: Window | None = None
        self.snapshot: Snapshot | None = None  # as far as its commits have been read
        self._split: Split | None = None  # the latest that `at` gave
        try:
            self.snapshot = Snapshot.open(self.root)
        except NoDatasetError:
            if not may_be_absent:
                raise
        if self.snapshot and self.snapshot.positions:
            self._split = self.snapshot.split(split)

    @property
    def can_grow(self) -> bool:
        return not self.snapshot or bool(self.snapshot.manifest.log)

    def newest_commit(self) -> int:
        """Look in the store for new commits."""
        if self.snapshot:
            self.snapshot = self.snapshot.reopened().at(None)
        else:
            with contextlib.suppress(NoDatasetError):
                self.snapshot = Snapshot.open(self.root)
        return self.snapshot.commit if self.snapshot else 0

    def at(self, commit: int) -> Split | None:
        """Its split as it was at that commit, or None while there is no dataset."""
        if commit and not self.snapshot:
            self.snapshot = Snapshot.open(self.root)
        if not self.snapshot:
            return None
        if commit > self.snapshot.commit:
            self.snapshot = self.snapshot.reopened().at(commit)
        if not self._split or self._split.commit > commit:
            self._split = Split(self.root, self.snapshot.manifest, self.split_name)
        if self._split.commit < commit:
            self._split = self._split.grown(self.snapshot.appended[self._split.commit : commit])
        return self._split

    def positions(self, commit: int) -> int:
        split = self.at(commit)
        return split.positions if split else 0

    def window_size(self, commit: int) -> int:
        """How many of its positions are used at that commit."""
        total = self.positions(commit)
        if self.window is None or not total:
            return total
        if callable(self.window):
            wanted = check_positive(f"window({total})", self.window(total))
            return min(max(int(wanted), 1), total)
        return min(self.window, total)

    def shuffled_in_memory(self, commit: int) -> bool:
        """Whether it is shuffled position by position, since its blocks are not mixed enough."""
        if self.window is not None:
            return True
        split = self.at(commit)
        if not split or commit == 0:
            return False
        return not split.is_shuffled or split.positions <= _MOST_APPENDED_IN_MEMORY


class Parts:
    """All parts of a feed, with the options that say how much an epoch takes of each.

    Attributes:
        expects_growth: Whether `window` or `reuse` was given, so that a part need not exist yet.
        watched: The numbers of the parts in which `refresh` looks for new commits.
        counted: The numbers of the parts whose new positions count for `wait_for` and `reuse`.
    """

    def __init__(
        self,
        path: PathLike | Mapping[Any, float],
        split: str,
        epoch_size: int | None,
        window: Window | Mapping[Any, Window] | None,
        reuse: float | None,
        store: StoreOptions,
    ) -> None:
        if isinstance(path, list | tuple | set):
            raise UsageError("For several datasets, give each a weight: Feed({path: weight, ...}).")
        self.is_mixture = isinstance(path, Mapping)
        weights = dict(path) if isinstance(path, Mapping) else {path: 1}
        if not 0 < len(weights) <= MAX_PARTS:
            raise UsageError(f"A mixture has 1 to {MAX_PARTS} parts, not {len(weights)}.")
        self._weights = [check_positive(f"The weight of {k}", w) for k, w in weights.items()]
        self._epoch_size = None if epoch_size is None else check_int("epoch_size", epoch_size, 1)
        self._reuse = None if reuse is None else check_positive("reuse", reuse)
        if self._epoch_size and self._reuse:
            raise UsageError("epoch_size and reuse both set an epoch's length. Give one of them.")

        self.expects_growth = window is not None or reuse is not None
        windows = _by_part("window", window, list(weights)) if isinstance(window, Mapping) else {}
        self.parts = []
        for i, key in enumerate(weights):
            may_be_absent = self.expects_growth and (i in windows or not windows)
            self.parts.append(Part(key, split, may_be_absent, store))
        growing = [i for i, part in enumerate(self.parts) if part.can_grow or not self.is_mixture]
        if window is not None and not isinstance(window, Mapping):
            if not growing:
                raise UsageError("No part of this mixture can grow. Say which: window={path: N}.")
            windows = dict.fromkeys(growing, window)
        for i, size in windows.items():
            is_number = size is not None and not callable(size)
            self.parts[i].window = check_int("window", size, 1) if is_number else size
        self.watched = sorted({*growing, *windows}) or list(range(len(self.parts)))
        self.counted = sorted(windows) or self.watched

    def game(self) -> Game | None:
        """That of all parts, or None while no part exists. Parts that differ are an error."""
        games = {part.snapshot.game: part.root for part in self.parts if part.snapshot}
        if len(games) > 1:
            found = ", and ".join(f"{root} is {game}" for game, root in games.items())
            raise UsageError(f"A mixture has one game and one board size, but {found}.")
        return next(iter(games), None)

    @property
    def can_grow(self) -> bool:
        return any(part.can_grow for part in self.parts)

    @property
    def has_options(self) -> bool:
        """Whether any argument makes an epoch other than one pass through one dataset."""
        return self.is_mixture or self.expects_growth or bool(self._epoch_size)

    def options(self) -> dict[str, Any]:
        """The arguments that shape an epoch, as JSON-safe values for a saved state."""
        windows = ["a function" if callable(part.window) else part.window for part in self.parts]
        return {
            "weights": self._weights if self.is_mixture else None,
            "epoch_size": self._epoch_size,
            "window": windows if self.is_mixture else windows[0],
            "reuse": self._reuse,
            "counted": self.counted if self.is_mixture and self._reuse else None,
        }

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

    def splits(self, commits: Sequence[int]) -> list[Split]:
        """The split of each part that exists, at its commit. All are of one game."""
        found = [part.at(commit) for part, commit in zip(self.parts, commits, strict=True)]
        self.game()
        return [split for split in found if split]

    def counted_positions(self, commits: Sequence[int]) -> int:
        return sum(self.parts[i].positions(commits[i]) for i in self.counted)

    def fingerprint(self, commits: Sequence[int]) -> str:
        """A short text that differs if any position of any part does."""
        splits = (part.at(commit) for part, commit in zip(self.parts, commits, strict=True))
        return " ".join(split.fingerprint if split and split.positions else "-" for split in splits)

    def epoch_data(
        self,
        commits: Sequence[int],
        *,
        sizes: Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
        fresh: int | None = None,
        refreshed: bool = False,
    ) -> EpochData:
        """What an epoch takes at these commits. What is not given is as for a first epoch."""
        pairs = list(zip(self.parts, commits, strict=True))
        if sizes is None:
            sizes = [part.window_size(commit) for part, commit in pairs]
        if fresh is None:
            fresh = self.counted_positions(commits)
        in_memory = tuple(part.shuffled_in_memory(commit) for part, commit in pairs)
        return EpochData(
            commits=tuple(commits),
            sizes=tuple(sizes),
            in_memory=in_memory,
            quotas=self._quotas(self._samples_in_epoch(sizes, fresh)),
            offsets=tuple(offsets or [0] * len(pairs)),
            single_pass=not (self.has_options or in_memory[0]),
            fresh=fresh,
            refreshed=refreshed,
        )

    def refreshed_data(
        self, old: EpochData, epoch: int, commits: Sequence[int], fresh: int
    ) -> EpochData:
        """The data of `epoch`, after the epoch before it had `old`.

        A part that has not changed goes on where it was. One that has starts a new pass.
        """
        new = self.epoch_data(commits, fresh=fresh, refreshed=True)
        offsets = []
        for i in range(len(self.parts)):
            start = old.offsets[i] + epoch * old.quotas[i]
            if (old.commits[i], old.sizes[i]) != (new.commits[i], new.sizes[i]):
                next_pass = start // max(old.sizes[i], 1) + 1
                start = next_pass * new.sizes[i]
            offsets.append(start - epoch * new.quotas[i])
        return replace(new, offsets=tuple(offsets))

    def _samples_in_epoch(self, sizes: Sequence[int], fresh: int) -> int:
        if not all(sizes):
            return 0
        if self._reuse:
            share = sum(self._weights[i] for i in self.counted) / sum(self._weights)
            return round(self._reuse * fresh / share)
        return self._epoch_size or sum(sizes)

    def _quotas(self, size: int) -> tuple[int, ...]:
        """An epoch's samples shared out by weight, with the largest remainders rounded up."""
        weights = list(map(Fraction, self._weights))
        total = sum(weights)
        shares = [size * weight / total for weight in weights]
        quotas = list(map(math.floor, shares))
        by_remainder = sorted(range(len(shares)), key=lambda i: quotas[i] - shares[i])
        for i in by_remainder[: size - sum(quotas)]:
            quotas[i] += 1
        if self._epoch_size and size and not all(quotas):
            raise UsageError(
                f"In an epoch of {size:,} samples, {self.parts[quotas.index(0)].root} would get "
                "none. Raise epoch_size or that weight."
            )
        return tuple(quotas)


def _by_part(name: str, values: Mapping[Any, Any], paths: list[Any]) -> dict[int, Any]:
    """The argument `name`, a dict by path, as a dict by the part's number."""
    by_text = {os.fspath(key): value for key, value in values.items()}
    texts = list(map(os.fspath, paths))
    if unknown := by_text.keys() - set(texts):
        raise UsageError(f"{name} names {min(unknown)}, which is not a path of this feed.")
    return {i: by_text[text] for i, text in enumerate(texts) if text in by_text}
