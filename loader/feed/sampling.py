"""Which samples one rank draws in an iteration.

Each part of a feed is an endless stream of passes through its data, every pass in a new order. An
epoch takes a range of each stream, whose length is that part's quota. Each step takes the next few
samples of every range, and deals them out to the ranks. A feed of one dataset with no options is
the simplest case: it has one part, and an epoch is one pass.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from loader.batching.gather import BLOCK_KEY, Runs
from loader.compiled import kernel
from loader.feed.order import Order, Permutation, Pieces
from loader.feed.supply import Supply
from loader.table.positions import starts_of

Counts = tuple[int, ...]  # of samples, one for each part


class Plan(NamedTuple):
    """The samples of a segment, before their blocks are read."""

    keys: np.ndarray  # BLOCK_KEY (b,)
    runs: Runs  # with the blocks numbered as in `keys`


class _Ranges(NamedTuple):
    """r ranges of samples in the order of serving, each within one pass through one part."""

    part: np.ndarray  # int64 (r,)
    later_passes: np.ndarray  # int64 (r,): 0 for the pass in which the epoch begins
    start: np.ndarray  # int64 (r,): within the pass
    size: np.ndarray  # int64 (r,)
    real: np.ndarray  # bool (r,): False for padding


class Batching(NamedTuple):
    """How an epoch is cut into steps, and what becomes of a last step that is not full."""

    batch_size: int
    world_size: int = 1
    last: Literal["short", "pad", "drop"] = "short"

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def steps(self, samples: int) -> int:
        full, rest = divmod(samples, self.global_batch)
        return full + 1 if rest and self.last != "drop" else full

    def step_size(self, left: int) -> int:
        """How many of the samples that are left the next step serves, over all ranks."""
        size, ranks = min(left, self.global_batch), self.world_size
        would_starve_a_rank = self.last == "short" and 0 < left - size < ranks
        if would_starve_a_rank and left >= 2 * ranks:
            return left - ranks
        return size

    def repeats(self, size: int) -> int:
        """How many repeated samples fill up a step that serves `size`."""
        least = self.global_batch if self.last == "pad" else self.world_size
        return max(least - size, 0)


def served_by_step(quotas: Counts, served: Counts, batching: Batching) -> Iterator[Counts]:
    """What has been served now, and after each further step. It stays at `quotas` in the end."""
    total, full = sum(quotas), batching.global_batch
    if len(quotas) == 1:  # This runs for every batch, and only the last two steps can be short.
        for place in range(served[0], total - 2 * full, full):
            yield (place,)
            served = (place + full,)
    while served != quotas:
        yield served
        taken = _shares_of_step(quotas, served, batching.step_size(total - sum(served)))
        served = tuple(before + count for before, count in zip(served, taken, strict=True))
    yield from itertools.repeat(quotas)


def served_after(quotas: Counts, served: Counts, batching: Batching, steps: int) -> Counts:
    return next(itertools.islice(served_by_step(quotas, served, batching), steps, None))


def _shares_of_step(quotas: Counts, served: Counts, size: int) -> list[int]:
    """How many of its `size` samples the next step takes of each part.

    A part's fair share is size × quota / total. Each part gets that rounded down. The few samples
    that are left go, one at a time, to the part that is furthest behind in the epoch as a whole.
    Parts that are still below their fair share of this step come first, so that every batch is
    within one sample of the proportions.
    """
    total, place, parts = sum(quotas), sum(served), range(len(quotas))
    counts = [min(quotas[i] * size // total, quotas[i] - served[i]) for i in parts]

    def need(i: int) -> tuple[bool, int, int]:
        # Both sides are multiplied by `total`, which keeps them whole numbers.
        is_below_share = counts[i] * total < quotas[i] * size
        behind = quotas[i] * (place + size) - (served[i] + counts[i]) * total
        return is_below_share, behind, i  # The later part wins a tie.

    for _ in range(size - sum(counts)):
        unfinished = [i for i in parts if served[i] + counts[i] < quotas[i]]
        counts[max(unfinished, key=need)] += 1
    return counts


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """All that decides which samples one process serves in one iteration.

    Attributes:
        starts: Where the epoch begins in each part's stream.
        quotas: How many samples the epoch takes of each part.
        served: How many of those were served before this process's first step.
        steps: How many steps this process takes.
        stride: It takes one step in so many, since DataLoader workers take them in turn.
        single_pass: Whether the epoch is one pass through the stored blocks of one dataset. Any
            repeats are then from blocks that the rank has just read. Otherwise they are the
            epoch's first samples.
    """

    seed: int
    shuffle: bool
    augment: bool
    starts: Counts
    quotas: Counts
    served: Counts
    steps: int
    single_pass: bool
    batching: Batching
    stride: int = 1
    rank: int = 0

    def plans(self, supplies: Sequence[Supply], length: int) -> Iterator[Plan]:
        """A plan for each segment of up to `length` steps. `supplies` has one for each part."""
        sizes = [supply.positions for supply in supplies]
        orders: dict[tuple[int, int], Order | Permutation] = {}  # of the passes in use
        for before, after in self._segments(length):
            ranges = self._ranges(before, after, sizes)
            ranges, pieces = _dealt(ranges, self.rank, self.batching.world_size)
            earlier_orders, orders = orders, {}
            plans, numbers_of_plans = [], _grouped_by_pass(ranges, len(supplies))
            for numbers in numbers_of_plans:
                part, later = int(ranges.part[numbers[0]]), int(ranges.later_passes[numbers[0]])
                pass_number = self.starts[part] // sizes[part] + later
                order = earlier_orders.get((part, later))
                order = order or supplies[part].order(self.seed, pass_number, self.shuffle)
                orders[part, later] = order
                its_pieces = Pieces(*(column[numbers] for column in pieces))
                plans.append(_plan(supplies, part, later, order, its_pieces, self.augment))
            yield _interleaved(plans, numbers_of_plans, pieces.take, ranges.real)

    def _segments(self, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What is served before and after each step of a segment: both int64 (steps, parts).

        A segment's batches all have one size, so a short step is a segment of its own.
        """
        batching, stride = self.batching, self.stride
        counts = served_by_step(self.quotas, self.served, batching)
        served = next(counts)
        for first in range(0, self.steps, length):
            steps = min(length, self.steps - first)
            rows = [served, *itertools.islice(counts, steps * stride)]
            table, served = np.array(rows, np.int64), rows[-1]
            before, after = table[:-1:stride], table[1::stride]
            is_full = (after - before).sum(1) == batching.global_batch
            full = steps if batching.last == "pad" else int(is_full.sum())
            if full:
                yield before[:full], after[:full]
            for step in range(full, steps):
                yield before[step : step + 1], after[step : step + 1]

    def _ranges(self, before: np.ndarray, after: np.ndarray, sizes: list[int]) -> _Ranges:
        """The samples of some global batches, padding included."""
        steps, parts = before.shape
        # Counted from the start of the pass in which the epoch begins, the numbers stay small.
        epoch_starts = [start % size for start, size in zip(self.starts, sizes, strict=True)]
        part = np.tile(np.arange(parts), steps)
        start, stop = (before + epoch_starts).ravel(), (after + epoch_starts).ravel()
        real = np.ones(len(part), np.bool_)
        padding = self.batching.repeats(int((after[-1] - before[-1]).sum()))
        if padding and not self.single_pass:
            part, real = np.append(part, 0), np.append(real, False)
            start = np.append(start, epoch_starts[0])
            stop = np.append(stop, epoch_starts[0] + padding)
        ranges = _cut_into_passes(part, start, stop, real, np.array(sizes)[part])
        if self.single_pass:
            ranges.size[-1] += padding  # `Order` pads a range that runs past the end of its pass.
        return ranges


def _cut_into_passes(
    part: np.ndarray, start: np.ndarray, stop: np.ndarray, real: np.ndarray, pass_size: np.ndarray
) -> _Ranges:
    """Cut ranges of the parts' streams wherever a pass ends. All arguments are (n,)."""
    first_pass, last_pass = start // pass_size, (stop - 1) // pass_size
    cuts = np.where(stop > start, last_pass - first_pass + 1, 0)
    owner = np.repeat(np.arange(len(part)), cuts)  # which range each new one is cut from
    passes = first_pass[owner] + np.arange(len(owner)) - starts_of(cuts)[owner]
    pass_start = passes * pass_size[owner]
    first = np.maximum(start[owner] - pass_start, 0)
    end = np.minimum(stop[owner] - pass_start, pass_size[owner])
    return _Ranges(part[owner], passes, first, end - first, real[owner])


def _dealt(ranges: _Ranges, rank: int, world_size: int) -> tuple[_Ranges, Pieces]:
    """The ranges of which this rank gets some samples, and which samples those are.

    How many it gets is decided as in dealing cards, one to each rank in turn. So every rank gets
    its share of every part. A range is then cut into consecutive pieces of those sizes.
    """
    ends = np.cumsum(ranges.size)

    def dealt_to_first(ranks: int) -> np.ndarray:
        """How many samples of each range go to the first so many ranks."""
        rounds, rest = np.divmod(ends, world_size)
        return np.diff(rounds * ranks + np.minimum(rest, ranks), prepend=0)

    skip = dealt_to_first(rank)
    take = dealt_to_first(rank + 1) - skip
    ours = take > 0
    ranges = _Ranges(*(column[ours] for column in ranges))
    return ranges, Pieces(ranges.start, ranges.size, skip[ours], take[ours])


def _grouped_by_pass(ranges: _Ranges, parts: int) -> list[np.ndarray]:
    """For each pass through each part, the int64 numbers of its ranges, in order."""
    keys = ranges.later_passes * parts + ranges.part
    numbers = np.argsort(keys, kind="stable")
    return np.split(numbers, np.flatnonzero(np.diff(keys[numbers])) + 1)


def _plan(
    supplies: Sequence[Supply],
    part: int,
    later_passes: int,
    order: Order | Permutation,
    pieces: Pieces,
    augment: bool,
) -> Plan:
    """The plan for some pieces of one pass through one part."""
    runs, firsts = order.runs(pieces), supplies[part].firsts
    numbers, renumbered = _distinct(runs.block, len(firsts) * order.copies)
    keys = np.zeros(len(numbers), BLOCK_KEY)
    keys["id"] = (later_passes * len(firsts) * order.copies + numbers) * len(supplies) + part
    copy, numbers = np.divmod(numbers, len(firsts))
    keys["part"], keys["number"], keys["first"] = part, numbers, firsts[numbers]
    keys["symmetry_key"] = copy.astype(np.uint64) + np.uint64(order.symmetry_key)
    symmetries = supplies[part].symmetries
    keys["first_symmetry"], keys["symmetries"] = symmetries.start, len(symmetries) if augment else 1
    if (row_keys := order.row_keys(numbers)) is not None:
        keys["is_shuffled"], keys["row_key"] = True, row_keys
    return Plan(keys, runs._replace(block=renumbered))


@kernel
def _distinct(values: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ones of int64 (n,) values below `limit`, and each value's place among them.

    They are in the order in which they first come, so blocks that are needed together are read
    together, and their memory is freed together.
    """
    place_of = np.full(limit, -1, np.int32)
    distinct, places, count = np.empty(min(limit, len(values)), np.int64), np.empty_like(values), 0
    for i in range(len(values)):
        value = np.uint64(values[i])
        if place_of[value] < 0:
            place_of[value], distinct[count] = count, values[i]
            count += 1
        places[i] = place_of[value]
    return distinct[:count], places


def _interleaved(
    plans: list[Plan], numbers_of_plans: list[np.ndarray], takes: np.ndarray, real: np.ndarray
) -> Plan:
    """Join the plans of several passes, and put their runs back in the order of the pieces.

    Args:
        numbers_of_plans: For each plan, which pieces it was made for.
        takes, real: (pieces,): how many samples each piece has, and False if it is padding.
    """
    if len(plans) == 1 and real.all():
        return plans[0]
    keys = np.concatenate([plan.keys for plan in plans])
    blocks_before = starts_of(np.array([len(plan.keys) for plan in plans]))
    block = np.concatenate([plan.runs.block + blocks_before[i] for i, plan in enumerate(plans)])
    first = np.concatenate([plan.runs.first for plan in plans])
    length = np.concatenate([plan.runs.length for plan in plans])

    # No run spans two pieces, so counting samples shows which piece each run is from.
    numbers = np.concatenate(numbers_of_plans)
    runs_so_far = np.cumsum(length).searchsorted(np.cumsum(takes[numbers]), "right")
    piece = np.repeat(numbers, np.diff(runs_so_far, prepend=0))
    rows = np.argsort(piece, kind="stable")
    return Plan(keys, Runs(block[rows], first[rows], length[rows], real[piece[rows]]))
