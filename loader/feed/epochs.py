"""Planning an epoch: which positions of each part it draws on, and how many samples it takes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from loader.errors import UsageError
from loader.feed.parts import Parts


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


def plan_epoch(parts: Parts, commits: Sequence[int], epoch: int, fresh: int | None) -> Draws:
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


def following_on(parts: Parts, old: Draw, place: int, new: Draw) -> int:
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
