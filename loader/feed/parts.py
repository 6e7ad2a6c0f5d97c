"""The datasets that a feed draws on, and how much of each an epoch takes."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from loader.dataset.snapshot import Snapshot, Split
from loader.errors import NoDatasetError, UsageError, check_int, check_positive
from loader.feed.sampling import Streams
from loader.games import Game
from loader.storage import PathLike, StoreOptions, locate

MAX_PARTS = 256
# Each appended build was shuffled only in itself, so a dataset that has some is held in memory up
# to this size. The order of stored states depends on it.
_MOST_HELD = 1 << 22

Window = int | Callable[[int], float]


@dataclass(frozen=True)
class Scope:
    """What an epoch draws on. The lists have an entry for each part."""

    commits: list[int]
    sizes: list[int]  # how many of the newest positions
    offsets: list[int]  # epoch e starts at offset + e × quota in the part's stream
    fresh: int  # the positions that the last refresh took in; before any, all
    refreshed: bool = False


class Part:
    """One dataset, which may grow, and if `may_be_absent` need not exist yet."""

    def __init__(
        self, path: PathLike, split: str, may_be_absent: bool, store: StoreOptions
    ) -> None:
        self.path, self.root, self.split_name = path, locate(path, store), split
        self.window: Window | None = None
        self.snapshot: Snapshot | None = None  # as far as its commits have been read
        self._split: Split | None = None
        with contextlib.suppress(*[NoDatasetError] * may_be_absent):
            self.snapshot = Snapshot.open(self.root)
            if self.snapshot.positions:
                self._split = self.snapshot.split(split)

    @property
    def can_grow(self) -> bool:
        return not self.snapshot or bool(self.snapshot.manifest.log)

    def newest(self) -> int:
        if self.snapshot:
            self.snapshot = self.snapshot.reopened().at(None)
        else:
            with contextlib.suppress(NoDatasetError):
                self.snapshot = Snapshot.open(self.root)
        return self.snapshot.commit if self.snapshot else 0

    def at(self, commit: int) -> Split | None:
        """None while there is no dataset."""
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
        return split.positions if (split := self.at(commit)) else 0

    def size(self, commit: int) -> int:
        """How many positions its window has."""
        total, window = self.positions(commit), self.window
        if callable(window) and total:
            return min(max(int(check_positive(f"window({total})", window(total))), 1), total)
        return min(window, total) if isinstance(window, int) else total

    def is_held(self, commit: int) -> bool:
        """Whether it is shuffled in memory, position by position."""
        if self.window is not None or not (commit and (split := self.at(commit))):
            return self.window is not None
        return not split.is_shuffled or split.positions <= _MOST_HELD


class Parts:
    """All of a feed's, with the options that say how much an epoch takes."""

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

        self.follows = window is not None or reuse is not None
        named = (
            self._by_part("window", window, list(weights)) if isinstance(window, Mapping) else {}
        )
        self.parts = [
            Part(key, split, self.follows and (i in named or not named), store)
            for i, key in enumerate(weights)
        ]
        growing = [i for i, part in enumerate(self.parts) if part.can_grow or not self.is_mixture]
        if window is not None and not isinstance(window, Mapping):
            if not growing:
                raise UsageError("No part of this mixture can grow. Say which: window={path: N}.")
            named = dict.fromkeys(growing, window)
        for i, size in named.items():
            is_number = size is not None and not callable(size)
            self.parts[i].window = check_int("window", size, 1) if is_number else size
        # A refresh looks at the first, and new positions count towards `reuse` in the second.
        self.followed = sorted({*growing, *named}) or list(range(len(self.parts)))
        self.counted = sorted(named) or self.followed
        self.game  # noqa: B018 - It refuses parts that differ.

    @property
    def game(self) -> Game | None:
        games = {part.snapshot.game: part.root for part in self.parts if part.snapshot}
        if len(games) > 1:
            found = ", and ".join(f"{root} is {game}" for game, root in games.items())
            raise UsageError(f"A mixture has one game and one board size, but {found}.")
        return next(iter(games), None)

    @property
    def can_grow(self) -> bool:
        return any(part.can_grow for part in self.parts)

    def opened_commits(self) -> list[int]:
        return [part.snapshot.commit if part.snapshot else 0 for part in self.parts]

    def given_commits(self, commit: int | Mapping[Any, int], others: list[int]) -> list[int]:
        """From a user's `commit=`. Parts that cannot grow may be left out, and stay at `others`."""
        if isinstance(commit, Mapping):
            given = self._by_part("commit", commit, [part.path for part in self.parts])
        else:
            given = {self.followed[0]: commit} if len(self.followed) == 1 else {}
        needed = {i for i, part in enumerate(self.parts) if part.can_grow}
        if needed - given.keys() or not given:
            raise UsageError(
                "This mixture needs a commit for each part that can grow: commit={path: number}."
            )
        return [check_int("commit", given.get(i, other)) for i, other in enumerate(others)]

    def shown_commits(self, scope: Scope) -> Any:
        """As `given_commits` takes them."""
        if len(self.followed) == 1:
            return scope.commits[self.followed[0]]
        return {self.parts[i].path: scope.commits[i] for i in self.followed}

    def positions(self, commits: list[int]) -> int:
        """In the parts that are counted."""
        return sum(self.parts[i].positions(commits[i]) for i in self.counted)

    def first_scope(self, commits: list[int]) -> Scope:
        sizes = [part.size(commit) for part, commit in zip(self.parts, commits, strict=True)]
        return Scope(commits, sizes, [0] * len(commits), self.positions(commits))

    def next_scope(self, scope: Scope, epoch: int, commits: list[int], fresh: int) -> Scope:
        """For the epoch after `epoch`. A part that has not changed goes on where it was."""
        later = replace(self.first_scope(commits), fresh=fresh, refreshed=True)
        for i, (old, new) in enumerate(zip(self.quotas(scope), self.quotas(later), strict=True)):
            start = scope.offsets[i] + (epoch + 1) * old
            if (scope.commits[i], scope.sizes[i]) != (commits[i], later.sizes[i]):
                start = (start // max(scope.sizes[i], 1) + 1) * later.sizes[i]  # a new pass
            later.offsets[i] = start - (epoch + 1) * new
        return later

    def epoch_size(self, scope: Scope) -> int:
        if not all(scope.sizes):
            return 0
        if self._reuse:
            share = sum(self._weights[i] for i in self.counted) / sum(self._weights)
            return round(self._reuse * scope.fresh / share)
        return self._epoch_size or sum(scope.sizes)

    def quotas(self, scope: Scope) -> list[int]:
        """The epoch's size shared out by weight, with the largest remainders rounded up."""
        size, weights = self.epoch_size(scope), list(map(Fraction, self._weights))
        shares = [size * weight / sum(weights) for weight in weights]
        quotas = list(map(math.floor, shares))
        by_remainder = sorted(range(len(shares)), key=lambda i: quotas[i] - shares[i])
        for i in by_remainder[: size - sum(quotas)]:
            quotas[i] += 1
        if self._epoch_size and size and not all(quotas):
            raise UsageError(
                f"In an epoch of {size:,} samples, {self.parts[quotas.index(0)].root} would get "
                "none. Raise epoch_size or that weight."
            )
        return quotas

    def streams(self, scope: Scope, epoch: int, taken: list[int] | None) -> Streams | None:
        """None if an epoch is simply one pass through stored blocks."""
        if not (self.has_options or self.parts[0].is_held(scope.commits[0])):
            return None
        quotas = self.quotas(scope)
        starts = [
            offset + epoch * quota for offset, quota in zip(scope.offsets, quotas, strict=True)
        ]
        return Streams(starts, quotas, taken or [0] * len(quotas))

    @property
    def has_options(self) -> bool:
        return self.is_mixture or self.follows or bool(self._epoch_size)

    def options(self) -> dict[str, Any]:
        """As a state records them."""
        windows = ["a function" if callable(part.window) else part.window for part in self.parts]
        return {
            "weights": self._weights if self.is_mixture else None,
            "epoch_size": self._epoch_size,
            "window": windows if self.is_mixture else windows[0],
            "reuse": self._reuse,
            "counted": self.counted if self.is_mixture and self._reuse else None,
        }

    def fingerprint(self, commits: list[int]) -> str:
        splits = (part.at(commit) for part, commit in zip(self.parts, commits, strict=True))
        return " ".join(split.fingerprint if split and split.positions else "-" for split in splits)

    @staticmethod
    def _by_part(name: str, values: Mapping[Any, Any], paths: list[Any]) -> dict[int, Any]:
        by_text = {os.fspath(key): value for key, value in values.items()}
        if unknown := by_text.keys() - set(map(os.fspath, paths)):
            raise UsageError(f"{name} names {min(unknown)}, which is not a path of this feed.")
        return {i: by_text[key] for i, key in enumerate(map(os.fspath, paths)) if key in by_text}
