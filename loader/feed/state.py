"""A feed's place as one frozen value, and the functions that lead from one place to the next.

A state holds the plan of its own epoch, and none of the feed's options. Every later epoch is
planned from the options of the feed that has the state. So tuning a run needs no code of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from loader.feed.epochs import Draws, following_on, plan_epoch
from loader.feed.parts import Parts
from loader.feed.sampling import Batching, Counts


class State(NamedTuple):
    """An epoch, what it takes of each part, and how much of that has been served.

    Attributes:
        served: For each part, how many samples of this epoch all ranks together have served.
        fresh: How many new positions the last refresh took in, or None if there has been none.
        has_trained: Whether a loop has used up any epoch.
        loaded, used_up: Together they say what the next loop serves.

            loaded  used_up
            False   False    This epoch, from its start.
            True    False    This epoch, from `served` on.
            False   True     The next epoch.
            True    True     The next epoch, which the feed already shows as its own.
    """

    epoch: int
    draws: Draws
    served: Counts
    fresh: int | None = None
    has_trained: bool = False
    loaded: bool = False
    used_up: bool = False

    @property
    def commits(self) -> Counts:
        return tuple(draw.commit for draw in self.draws)

    @property
    def quotas(self) -> Counts:
        return tuple(draw.quota for draw in self.draws)

    @property
    def next_epoch(self) -> int:
        """That of the next loop."""
        return self.epoch + 1 if self.used_up else self.epoch

    @property
    def is_untouched(self) -> bool:
        return self.is_new and self.epoch == 0 and not self.loaded

    @property
    def has_begun(self) -> bool:
        """Whether its epoch is settled, because it has served a sample or follows a refresh."""
        return any(self.served) or self.fresh is not None

    @property
    def is_new(self) -> bool:
        """If so, a refresh forgets the commit at which the feed happened to be opened.

        Otherwise that would shape the run, and no run could be replayed.
        """
        return self.fresh is None and not self.has_trained

    @property
    def is_chosen(self) -> bool:
        """Whether the program chose the next loop's epoch, so that earlier loops do not count."""
        return self.loaded or not (self.used_up or self.is_untouched)

    def steps_left(self, batching: Batching) -> int:
        return batching.steps(sum(self.quotas) - sum(self.served))


def first_state(
    parts: Parts, commits: Sequence[int], epoch: int = 0, fresh: int | None = None
) -> State:
    """At the start of that epoch, with no earlier one to follow on from."""
    return State(epoch, plan_epoch(parts, commits, epoch, fresh), (0,) * len(commits), fresh)


def loop_start(state: State, parts: Parts, first_epoch: int = 0) -> State:
    """Where the next loop starts. A feed that has never been used starts at `first_epoch`."""
    if state.is_untouched:
        state = at_epoch(state, parts, first_epoch)
    if state.used_up:
        return at_epoch(state, parts, state.epoch + 1)
    return state if state.loaded else state._replace(served=(0,) * len(state.served))


def use_up(state: State) -> State:
    """Once a loop is more than a look."""
    return state._replace(has_trained=True, loaded=False, used_up=True)


def reopened(state: State) -> State:
    """With its own epoch as the next loop's. A loaded place in that epoch is kept."""
    return state._replace(used_up=False)


def at_epoch(state: State, parts: Parts, epoch: int) -> State:
    """With that epoch as the next loop's."""
    if epoch == state.epoch:
        return reopened(state)
    fresh = state.fresh
    if fresh is not None:  # The window may have been tuned since.
        fresh = min(fresh, sum(len(parts.parts[i].newest(state.commits[i])) for i in parts.counted))
    return _followed_by(state, parts, first_state(parts, state.commits, epoch, fresh))


def refreshed(state: State, parts: Parts, commits: Sequence[int], max_new: int | None) -> State:
    """At the start of the next epoch, on these commits."""
    new = new_positions(state, parts, commits)
    if max_new is None:  # Positions that the window has already left behind are never used.
        fresh = sum(min(count, len(parts.parts[i].newest(commits[i]))) for i, count in new.items())
    else:
        fresh = min(sum(new.values()), max_new)
    if state.is_new:
        return first_state(parts, commits, state.epoch, fresh)
    return _followed_by(state, parts, first_state(parts, commits, state.epoch + 1, fresh))


def new_positions(state: State, parts: Parts, commits: Sequence[int]) -> dict[int, int]:
    """For each counted part, by its number: how many positions are new at these commits."""
    new = {}
    for i in parts.counted:
        seen = 0 if state.is_new else state.draws[i].indices.stop
        new[i] = max(parts.parts[i].total(commits[i]) - seen, 0)
    return new


def replanned(state: State, parts: Parts) -> State:
    """The same epoch, which has not begun, with the feed's own options."""
    new = first_state(parts, state.commits, state.epoch)
    return _followed_by(state, parts, new, change_at=state.epoch)


def resumed(state: State, batching: Batching) -> State:
    """A state that was saved, once it is loaded."""
    if state.has_begun and not state.steps_left(batching):
        state = use_up(state)
    return state._replace(loaded=True)


def _followed_by(old: State, parts: Parts, new: State, change_at: int | None = None) -> State:
    """`new`, with each part's stream going on from `old`'s.

    The old plan holds before the epoch `change_at`, which by default is the next.
    """
    new = new._replace(has_trained=old.has_trained)
    if parts.is_plain and not new.draws[0].in_memory:  # Its epoch e is always pass e.
        return new
    change_at = old.epoch + 1 if change_at is None else change_at
    draws = []
    for before, after in zip(old.draws, new.draws, strict=True):
        place = before.start + (change_at - old.epoch) * before.quota
        start = following_on(parts, before, place, after) + (new.epoch - change_at) * after.quota
        draws.append(after._replace(start=start))
    return new._replace(draws=tuple(draws))
