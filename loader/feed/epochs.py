"""Planning an epoch: which positions of each part it draws on, and how many samples it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from loader.dataset.split import Split
from loader.errors import UsageError
from loader.feed.parts import EpochOptions, Parts


@dataclass(frozen=True)
class EpochData:
    """What an epoch draws on, and how much. The tuples have an entry for each part.

    Attributes:
        options: Those that it was planned with. A loaded state's may differ from the feed's.
        fingerprint: A short text that differs if any position of any part does.
        commits: The commit at which the part is read.
        totals: How many positions it has had up to there, the pruned ones included.
        sizes: How many of its newest positions are used.
        lengths: How many samples a pass through those has. It differs only with `sample_by`.
        in_memory: Whether those are shuffled in memory, and not block by block.
        quotas: How many samples the epoch takes of it.
        offsets: Epoch e starts at offset + e × quota in the part's stream of passes.
        fresh: How many new positions the last refresh took in. Before any, all are new.
        refreshed: Whether a refresh chose these commits.
        loaded: Whether it is from a state.
    """

    options: EpochOptions
    fingerprint: str
    commits: tuple[int, ...]
    totals: tuple[int, ...]
    sizes: tuple[int, ...]
    lengths: tuple[int, ...]
    in_memory: tuple[bool, ...]
    quotas: tuple[int, ...]
    offsets: tuple[int, ...]
    fresh: int
    refreshed: bool
    loaded: bool = False

    @property
    def epoch_size(self) -> int:
        return sum(self.quotas)

    @property
    def single_pass(self) -> bool:
        """Whether epoch e is simply pass e through the stored blocks of one dataset."""
        return self.options.is_plain and not self.in_memory[0]

    def indices(self, part: int) -> range:
        """The positions of that part that are used."""
        return range(self.totals[part] - self.sizes[part], self.totals[part])

    def order_of(self, part: int) -> tuple[object, ...]:
        """What decides the order of a pass through that part, besides the seed and its number."""
        return self.commits[part], self.sizes[part], self.in_memory[part], self.options.sample_by

    def starts(self, epoch: int) -> tuple[int, ...]:
        """Where that epoch starts in each part's stream."""
        if self.single_pass:
            return (epoch * self.epoch_size,)
        pairs = zip(self.offsets, self.quotas, strict=True)
        return tuple(offset + epoch * quota for offset, quota in pairs)


def plan_epoch(
    parts: Parts,
    commits: Sequence[int],
    *,
    options: EpochOptions | None = None,
    sizes: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    offsets: Sequence[int] | None = None,
    fresh: int | None = None,
    refreshed: bool = False,
) -> EpochData:
    """What an epoch takes at these commits. What is not given is as for the feed's first epoch."""
    options = options or parts.options
    pairs = list(zip(parts.parts, commits, strict=True))
    totals = [part.total(commit) for part, commit in pairs]
    if sizes is None:
        sizes = [part.window_size(total) for part, total in zip(parts.parts, totals, strict=True)]
    if lengths is None and options.sample_by:
        indices = [range(total - size, total) for total, size in zip(totals, sizes, strict=True)]
        lengths = parts.pass_lengths(options.sample_by, commits, indices)
    lengths = lengths or sizes
    if fresh is None:
        fresh = sum(totals[i] for i in options.counted)
    in_memory = [
        window is not None or bool(options.sample_by) or part.is_mixed_poorly(commit)
        for (part, commit), window in zip(pairs, options.windows, strict=True)
    ]
    quotas = _quotas(options, _samples_in_epoch(options, lengths, fresh))
    if options.epoch_size and any(quotas) and not all(quotas):
        raise UsageError(
            f"In an epoch of {sum(quotas):,} samples, {parts.parts[quotas.index(0)].root} would "
            "get none. Raise epoch_size or that weight."
        )
    return EpochData(
        options=options,
        fingerprint=parts.fingerprint(commits),
        commits=tuple(commits),
        totals=tuple(totals),
        sizes=tuple(sizes),
        lengths=tuple(lengths),
        in_memory=tuple(in_memory),
        quotas=quotas,
        offsets=tuple(offsets or [0] * len(pairs)),
        fresh=fresh,
        refreshed=refreshed,
    )


def following_on(old: EpochData, new: EpochData, epoch: int) -> EpochData:
    """`new`, with its streams going on from where `old` would start that epoch.

    A part whose positions are the same goes on with its pass. Any other starts a new pass.
    """
    offsets = []
    for i in range(len(new.commits)):
        start = old.offsets[i] + epoch * old.quotas[i]
        if old.order_of(i) != new.order_of(i):
            next_pass = start // max(old.lengths[i], 1) + 1
            start = next_pass * new.lengths[i]
        offsets.append(start - epoch * new.quotas[i])
    return replace(new, offsets=tuple(offsets))


def with_own_options(parts: Parts, old: EpochData, epoch: int) -> EpochData:
    """The data from that epoch on, if `old` is from a state with other options than the feed's."""
    if not old.loaded:
        return old
    fresh = old.fresh if old.refreshed else None
    new = plan_epoch(parts, old.commits, fresh=fresh, refreshed=old.refreshed)
    # The sizes show a change in a window's function, which the options cannot.
    if (new.options, new.sizes) == (old.options, old.sizes):
        return replace(old, loaded=False)
    return following_on(old, new, epoch)


def list_blocks(parts: Parts, data: EpochData) -> list[Split]:
    """For each part that has positions, the epoch's blocks, as far as they have not been pruned."""
    return [
        part.starting_at(data.commits[i], data.indices(i).start, exactly=not data.in_memory[i])
        for i, part in enumerate(parts.parts)
        if data.sizes[i]
    ]


def _samples_in_epoch(options: EpochOptions, lengths: Sequence[int], fresh: int) -> int:
    if not all(lengths):
        return 0
    if options.reuse:
        weights = options.weights or (1,)
        share = sum(weights[i] for i in options.counted) / sum(weights)
        return round(options.reuse * fresh / share)
    return options.epoch_size or sum(lengths)


def _quotas(options: EpochOptions, size: int) -> tuple[int, ...]:
    """An epoch's samples shared out by weight, with the largest remainders rounded up."""
    weights = list(map(Fraction, options.weights or (1,)))
    total = sum(weights)
    shares = [size * weight / total for weight in weights]
    quotas = list(map(math.floor, shares))
    by_remainder = sorted(range(len(shares)), key=lambda i: quotas[i] - shares[i])
    for i in by_remainder[: size - sum(quotas)]:
        quotas[i] += 1
    return tuple(quotas)
