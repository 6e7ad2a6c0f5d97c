"""How far a feed has got, as one immutable value, and the few ways in which that changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loader.feed.epochs import EpochData, following_on, plan_epoch
from loader.feed.parts import Parts


class Cursor(NamedTuple):
    """A feed's epoch, the data that it draws on, and how much of that has been served.

    Attributes:
        served: For each part, how many samples of this epoch all ranks together have served.
        resumes: Whether the next iteration goes on from `served`. Otherwise it starts the epoch.
        has_trained: Whether any epoch has been finished. Until then, `refresh` starts the first.
        ranks_agree: Whether all ranks are known to have the same commits in `data`.
        jumps: How often the epoch or its data was changed, or a state loaded. An iteration that
            began before the latest jump no longer moves the feed.
    """

    epoch: int
    data: EpochData
    served: tuple[int, ...]
    resumes: bool = False
    has_trained: bool = False
    ranks_agree: bool = False
    jumps: int = 0

    @staticmethod
    def first(data: EpochData, ranks_agree: bool) -> Cursor:
        return Cursor(0, data, _nothing_served(data), ranks_agree=ranks_agree)

    @property
    def samples_served(self) -> int:
        return sum(self.served)

    @property
    def has_begun(self) -> bool:
        """Whether this epoch has served a sample, or was started by a refresh."""
        return self.samples_served > 0 or self.data.refreshed

    @property
    def is_before_first_epoch(self) -> bool:
        """If so, a refresh forgets the commit at which the feed happened to be opened.

        Otherwise that would shape the run, and no run could be replayed.
        """
        return not (self.data.refreshed or self.has_trained)

    def at_epoch(self, epoch: int, data: EpochData) -> Cursor:
        """At the start of that epoch."""
        served = _nothing_served(data)
        return self._replace(
            epoch=epoch, data=data, served=served, resumes=False, jumps=self.jumps + 1
        )

    def on_agreed_data(self, epoch: int, data: EpochData) -> Cursor:
        """At the start of that epoch, on commits that every rank takes too."""
        return self.at_epoch(epoch, data)._replace(ranks_agree=True)

    def at_state(
        self, epoch: int, data: EpochData, served: tuple[int, ...], finished: bool
    ) -> Cursor:
        """Where a state was saved. `finished` says that its epoch has no step left."""
        return self.on_agreed_data(epoch, data)._replace(
            served=served, resumes=True, has_trained=epoch > 0 or finished
        )

    def rewound(self) -> Cursor:
        """Where the next iteration will start."""
        return self if self.resumes else self._replace(served=_nothing_served(self.data))

    def begun(self) -> Cursor:
        """At the start of an iteration. A loaded state serves only one."""
        return self.rewound()._replace(resumes=False)

    def advanced(self, served: tuple[int, ...], finished: bool) -> Cursor:
        """After a step. `finished` says that it was the epoch's last."""
        return self._replace(served=served, has_trained=self.has_trained or finished)


def positions_seen(parts: Parts, cursor: Cursor) -> int:
    """How many positions of the counted parts are not new to the next refresh."""
    if cursor.is_before_first_epoch:
        return 0
    return sum(cursor.data.totals[i] for i in parts.options.counted)


def refreshed_cursor(
    parts: Parts, cursor: Cursor, commits: Sequence[int], most_new: int | None
) -> Cursor:
    """At the start of the next epoch, on these commits."""
    fresh = max(parts.counted_positions(commits) - positions_seen(parts, cursor), 0)
    data = plan_epoch(parts, commits, fresh=min(fresh, most_new or fresh), refreshed=True)
    if cursor.is_before_first_epoch:
        return cursor.on_agreed_data(cursor.epoch, data)
    epoch = cursor.epoch + 1
    return cursor.on_agreed_data(epoch, following_on(cursor.data, data, epoch))


def _nothing_served(data: EpochData) -> tuple[int, ...]:
    return (0,) * len(data.quotas)
