"""A feed's place as one frozen value, and the functions that lead from one place to the next.

A state holds the plan of its own epoch, and none of the feed's options. Every later epoch is
planned from the options of the feed that has the state. So tuning a run needs no code of its own.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from loader.errors import UsageError
from loader.feed.parts import Parts
from loader.feed.sampling import Batching, Counts


class Draw(NamedTuple):
    """What an epoch takes of one part: a range of that part's endless stream of passes.

    Attributes:
        commit: The commit at which the part is read.
        fingerprint: A short text that differs if any position up to that commit does.
        indices: The positions that are used, which are the newest.
        in_memory: Whether those are shuffled in memory, and not block by block.
        sample_by: The extra by which they are drawn, if any.
        scales_weights: False only in an epoch from a state of version 3. See `weighting`.
        pass_length: How many samples a pass has. Without `sample_by`, one for each position.
        start: Where in the stream the epoch starts.
        quota: How many samples the epoch takes.
        is_counted: Whether `window` or `reuse` applies to this part.
    """

    commit: int
    fingerprint: str
    indices: range
    in_memory: bool
    sample_by: str | None
    scales_weights: bool
    pass_length: int
    start: int
    quota: int
    is_counted: bool

    @property
    def order(self) -> tuple[object, ...]:
        """What decides the order of a pass, besides the seed and the pass's number."""
        return self.commit, self.indices, self.in_memory, self.sample_by, self.pass_length

    @property
    def is_one_stored_pass(self) -> bool:
        """Whether it is exactly one pass, block by block."""
        is_one_pass = 0 < self.quota == self.pass_length and self.start % self.quota == 0
        return is_one_pass and not self.in_memory


Draws = tuple[Draw, ...]  # one for each part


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
    def is_untouched(self) -> bool:
        """Whether it is as the feed was made, but for any looks."""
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
    return State(epoch, _plan_epoch(parts, commits, epoch, fresh), (0,) * len(commits), fresh)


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
        start = _following_on(parts, before, place, after) + (new.epoch - change_at) * after.quota
        draws.append(after._replace(start=start))
    return new._replace(draws=tuple(draws))


def _plan_epoch(parts: Parts, commits: Sequence[int], epoch: int, fresh: int | None) -> Draws:
    """That epoch of a feed which has had these commits and its own options from the start.

    Args:
        fresh: How many positions count as new for `reuse`. With None, all that are used.
    """
    used = [part.newest(commit) for part, commit in zip(parts.parts, commits, strict=True)]
    if fresh is None:
        fresh = sum(len(used[i]) for i in parts.counted)
    lengths = [len(indices) for indices in used]
    shares: list[float] = list(lengths)
    by_position = parts.sample_weights(commits, used)
    for i, weights in by_position.items():
        lengths[i], shares[i] = weights.natural_length, weights.total

    # An empty part leaves its share to the others.
    shares = [share if n else 0 for share, n in zip(parts.weights or shares, lengths, strict=True)]
    size = parts.epoch_size or sum(lengths)
    if parts.reuse:
        size = samples_for_reuse(parts.reuse, fresh, shares, parts.counted)
    quotas = shared_out(size, shares)

    draws = []
    for i, (part, commit, quota) in enumerate(zip(parts.parts, commits, quotas, strict=True)):
        if parts.epoch_size and lengths[i] and not quota:
            raise UsageError(
                f"In an epoch of {size:,} samples, {part.root} would get none. "
                "Raise epoch_size, or give that part more weight."
            )
        wants_memory = part.window is not None or parts.sample_by is not None
        draw = Draw(
            commit=commit,
            fingerprint=part.fingerprint(commit),
            indices=used[i],
            in_memory=wants_memory or part.is_mixed_poorly(commit),
            sample_by=parts.sample_by,
            scales_weights=True,
            pass_length=by_position[i].pass_length(quota) if i in by_position else lengths[i],
            start=epoch * quota,
            quota=quota,
            is_counted=parts.expects_growth and i in parts.counted,
        )
        draws.append(draw)
    return tuple(draws)


def _following_on(parts: Parts, old: Draw, place: int, new: Draw) -> int:
    """Where in its stream `new` takes over, when `old` has got to that place in its own."""
    if new.order != old.order:
        next_pass = place // max(old.pass_length, 1) + 1
        return next_pass * new.pass_length
    if parts.has_whole_epochs and 0 < new.quota == new.pass_length:
        passes_begun = math.ceil(Fraction(place, new.pass_length))
        return passes_begun * new.pass_length
    return place


def samples_for_reuse(
    reuse: float, fresh: int, shares: Sequence[float], counted: Sequence[int]
) -> int:
    """How long an epoch must be for the `counted` parts to give `reuse` × `fresh` samples."""
    of_counted = sum(shares[i] for i in counted)
    return round(reuse * fresh / (of_counted / sum(shares))) if of_counted else 0


def shared_out(size: int, shares: Sequence[float]) -> list[int]:
    """So many samples divided in proportion to `shares`, with the largest remainders rounded up."""
    total = sum(map(Fraction, shares))
    if not total:
        return [0] * len(shares)
    exact = [size * Fraction(share) / total for share in shares]
    quotas = list(map(math.floor, exact))
    by_remainder = sorted(range(len(exact)), key=lambda i: quotas[i] - exact[i])
    for i in by_remainder[: size - sum(quotas)]:
        quotas[i] += 1
    return quotas
