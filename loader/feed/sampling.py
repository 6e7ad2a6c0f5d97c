"""Which samples one rank draws in an iteration.

A plain feed's epoch is one pass through its dataset. For all others, each part is an endless
*stream* of such passes, every one in a new order, and an epoch takes its *quota* of each stream.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader.feed.order import Order, Permutation, Pieces, Runs
from loader.feed.sources import BlockSource


class BlockKey(NamedTuple):
    """A block as one pass sees it."""

    part: int
    number: int
    row_key: int | None
    symmetry_key: int


class Plan(NamedTuple):
    """A segment whose blocks are yet to be read."""

    blocks: list[BlockKey]
    runs: Runs  # with the blocks numbered as in that list


@dataclass(frozen=True)
class Streams:
    """One epoch of a feed that is not plain. The lists have an entry for each part."""

    starts: list[int]  # where the epoch begins in the stream
    quotas: list[int]
    taken: list[int]  # of the quota, before this iteration

    def steps(self, global_batch: int) -> Iterator[tuple[int, list[int], list[int]]]:
        """For each global batch: its first place, what was taken before it, and what it takes.

        A part gets its share rounded down, and the parts that are most behind get one more.
        """
        quotas, total, taken = self.quotas, sum(self.quotas), self.taken
        parts = range(len(quotas))
        for place in range(sum(taken), total, global_batch):
            size = min(global_batch, total - place)
            counts = [min(quotas[i] * size // total, quotas[i] - taken[i]) for i in parts]
            for _ in range(size - sum(counts)):
                *_, chosen = max(
                    (
                        counts[i] * total < quotas[i] * size,
                        quotas[i] * (place + size) - (taken[i] + counts[i]) * total,
                        i,
                    )
                    for i in parts
                    if taken[i] + counts[i] < quotas[i]
                )
                counts[chosen] += 1
            yield place, taken, counts
            taken = [before + count for before, count in zip(taken, counts, strict=True)]

    def taken_at(self, places: range, global_batch: int) -> Iterator[list[int]]:
        """What was taken before each of these places, which may go on past the epoch's end."""
        within = (taken for place, taken, _ in self.steps(global_batch) if place in places)
        return itertools.chain(within, itertools.repeat(self.quotas))


@dataclass(frozen=True)
class Sampling:
    seed: int
    epoch: int
    shuffle: bool
    augment: bool
    steps: range  # the first place of each global batch
    batch_size: int
    rank: int = 0
    world_size: int = 1
    streams: Streams | None = None  # None for a plain feed

    def plans(self, sources: Sequence[BlockSource], length: int) -> Iterator[Plan]:
        """Segments of so many steps."""
        if not self.streams:
            order = sources[0].order(self.seed, self.epoch, self.shuffle)
            for start in range(0, len(self.steps), length):
                steps = self.steps[start : start + length]
                pieces = Pieces.of_steps(steps, self.batch_size, self.rank, self.world_size)
                yield _plan(0, order, pieces)
            return

        orders: dict[tuple[int, int], Order | Permutation] = {}  # by part and pass
        pieces_of_steps = self._pieces(self.streams, [source.positions for source in sources])
        while listed := list(itertools.chain(*itertools.islice(pieces_of_steps, length))):
            table, passes = np.array(listed), dict[tuple[int, int], list[int]]()
            for number, piece in enumerate(listed):
                passes.setdefault((piece[0], piece[1]), []).append(number)
            orders = {
                (part, turn): orders.get((part, turn))
                or sources[part].order(self.seed, turn, self.shuffle)
                for part, turn in passes
            }
            plans = [
                _plan(key[0], orders[key], Pieces(*table[numbers, 2:6].T.copy()))
                for key, numbers in passes.items()
            ]
            yield _interleaved(plans, list(passes.values()), table[:, 5], table[:, 6] > 0)

    def _pieces(self, streams: Streams, sizes: list[int]) -> Iterator[list[tuple[int, ...]]]:
        """For each step: a part, its pass, the four numbers of `Pieces`, and whether it is real.

        A global batch is dealt to the ranks like cards, so each gets its share of every part.
        """
        world, global_batch = self.world_size, self.batch_size * self.world_size

        def dealt(cards: int, ranks: int) -> int:
            """How many of the first cards go to the first ranks."""
            return cards // world * ranks + min(cards % world, ranks)

        for place, taken, counts in streams.steps(global_batch):
            if place >= self.steps.stop:
                return
            if place not in self.steps:
                continue
            wanted = [(i, streams.starts[i] + taken[i], n, True) for i, n in enumerate(counts)]
            wanted.append((0, streams.starts[0], global_batch - sum(counts), False))
            pieces, card = list[tuple[int, ...]](), 0
            for part, at, count, real in wanted:
                while count:
                    turn, start = divmod(at, sizes[part])
                    size = min(count, sizes[part] - start)
                    skip = dealt(card + size, self.rank) - dealt(card, self.rank)
                    stop = dealt(card + size, self.rank + 1) - dealt(card, self.rank + 1)
                    if stop > skip:
                        pieces.append((part, turn, start, size, skip, stop - skip, real))
                    at, count, card = at + size, count - size, card + size
            yield pieces


def _plan(part: int, order: Order | Permutation, pieces: Pieces) -> Plan:
    runs = order.runs(pieces)
    used = np.bincount(runs.block) > 0
    numbers = np.flatnonzero(used).tolist()
    keys = [BlockKey(part, number, order.row_key(number), order.symmetry_key) for number in numbers]
    return Plan(keys, runs._replace(block=(np.cumsum(used) - 1)[runs.block]))


def _interleaved(
    plans: list[Plan], pieces: list[list[int]], takes: np.ndarray, real: np.ndarray
) -> Plan:
    """One plan with the pieces in order. plans[i] has those numbered pieces[i]."""
    if len(plans) == 1 and real.all():
        return plans[0]
    before = np.cumsum([0, *(len(plan.blocks) for plan in plans)])
    block = np.concatenate([plan.runs.block + at for plan, at in zip(plans, before, strict=False)])
    first = np.concatenate([plan.runs.first for plan in plans])
    length = np.concatenate([plan.runs.length for plan in plans])
    numbers = np.concatenate(pieces)
    run_ends = np.cumsum(length).searchsorted(np.cumsum(takes[numbers]), "right")
    piece = np.repeat(numbers, np.diff(run_ends, prepend=0))
    rows = np.argsort(piece, kind="stable")
    keys = [key for plan in plans for key in plan.blocks]
    return Plan(keys, Runs(block[rows], first[rows], length[rows], real[piece[rows]]))
