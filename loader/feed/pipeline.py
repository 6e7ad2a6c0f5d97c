"""From an epoch's plan to its batches.

In each loop some threads read blocks, one gathers segments, and some make batches. Python's threads
share one lock, so every step handles many blocks or many batches in each call.
"""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loader.batching.backends.base import Backend, default_threads
from loader.batching.batch import Batch
from loader.batching.encoder import Encoder
from loader.batching.gather import Segment
from loader.batching.options import Options
from loader.dataset.split import Split
from loader.dataset.widths import target_bytes
from loader.errors import PrunedError, UsageError
from loader.feed.parts import Parts
from loader.feed.sampling import Plan, Sampling
from loader.feed.state import Draw, Draws
from loader.feed.supply import Supply, WindowSupply, in_groups
from loader.feed.weighting import Weighting
from loader.games import Game
from loader.table.addresses import Blocks
from loader.table.positions import Arrays
from loader.table.schema import ColumnType, joined_types
from loader.threads import OrderedMap

_TRIAL_POSITIONS = 4096
_SMALL_PART = 16 << 20  # bytes. An epoch may go through such a part many times, so it is kept.
_MOST_STEPS = 4096  # in a segment
_SEGMENT_BYTES = 16 << 20  # of stored columns, on the host
_GROUP_BYTES = 16 << 20  # of labels and extras

Arrival = tuple[np.ndarray, Blocks]  # blocks that have been read, after their int64 ids


class Pipeline:
    """Makes a feed's batches, and keeps for the next epoch its encoder and each part's `Supply`.

    `resident` and `threads` are the arguments of `Feed`.
    """

    def __init__(self, parts: Parts, options: Options, resident: bool, threads: int | None) -> None:
        self.options = options
        self._parts, self._resident, self._threads = parts, resident, threads
        self._encoder: Encoder | None = None
        self._supplies: dict[int, Supply] = {}  # by the part's number

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_supplies": {}}  # Blocks stay with this process.

    def encoder(self) -> Encoder:
        """For the games of the parts that exist, of which there must be one."""
        roots = self._parts.games()
        if not self._encoder or self._encoder.games != tuple(roots):
            _check_mixture(roots, self.options.pad_to)
            self._encoder = Encoder(self.options, *roots)
        return self._encoder

    def types(self, draws: Draws) -> dict[str, ColumnType]:
        """The columns that all blocks of that epoch are given. Without positions there are none."""
        return self._types(self._splits(draws), draws)

    def batches(self, draws: Draws, sampling: Sampling) -> Generator[Batch, None, None]:
        supplies = self.supplies(draws, sampling)
        return _batches(supplies, sampling, self._threads or default_threads())

    def supplies(self, draws: Draws, sampling: Sampling) -> list[Supply]:
        """One for each part that has positions. What is to be held in memory is read now."""
        splits = self._splits(draws)
        for number, split in splits.items():
            if split.indices.start > draws[number].indices.start:
                raise PrunedError(
                    f"This epoch draws on positions of {split.root} that have been pruned. Call "
                    "feed.refresh(), and let prune keep more positions than a feed's window."
                )

        def first_batch(backend: Backend) -> Batch:
            supplies = [self._for_a_trial(n, splits[n], draws[n], backend) for n in splits]
            (batch,) = _batches(supplies, dataclasses.replace(sampling, steps=1), threads=1)
            return batch

        backend = self.encoder().backend(self._types(splits, draws), first_batch)
        if any(supply.backend is not backend for supply in self._supplies.values()):
            self._supplies = {}
        self._supplies = {
            number: self._supply(number, split, draws[number], backend, sampling.single_pass)
            for number, split in splits.items()
        }
        return list(self._supplies.values())

    def _supply(
        self, number: int, split: Split, draw: Draw, backend: Backend, single_pass: bool
    ) -> Supply:
        """It reuses all that it can of that part's supply in the last epoch."""
        earlier, constants = self._supplies.get(number), self._constants(number, split, draw)
        encoder, weighting = self.encoder(), None
        if draw.sample_by:
            weights = self._parts.parts[number].weights(draw.sample_by, draw.commit, draw.indices)
            weighting = Weighting(weights, draw.pass_length, draw.scales_weights)
        if draw.in_memory:
            indices = draw.indices
            return WindowSupply(split, encoder, backend, constants, indices, weighting, earlier)
        if type(earlier) is Supply and earlier.split.indices == split.indices:
            return earlier
        supply = Supply(split, encoder, backend, constants)
        if self._resident or (not single_pass and split.unpacked_bytes <= _SMALL_PART):
            supply.make_resident()
        return supply

    def _for_a_trial(self, number: int, split: Split, draw: Draw, backend: Backend) -> Supply:
        """It holds only the end of a window, since reading all of that would take long."""
        constants = self._constants(number, split, draw)
        if not draw.in_memory:
            return Supply(split, self.encoder(), backend, constants)
        newest = draw.indices[-_TRIAL_POSITIONS:]
        return WindowSupply(split, self.encoder(), backend, constants, newest)

    def _splits(self, draws: Draws) -> dict[int, Split]:
        """By the number of each part that has positions: the epoch's blocks that are not pruned."""
        return {
            number: part.starting_at(draw.commit, draw.indices.start, exactly=not draw.in_memory)
            for number, (part, draw) in enumerate(zip(self._parts.parts, draws, strict=True))
            if draw.indices
        }

    def _types(self, splits: dict[int, Split], draws: Draws) -> dict[str, ColumnType]:
        each = []
        for number, split in splits.items():
            encoder, constants = self.encoder(), self._constants(number, split, draws[number])
            encoder.check(split)
            added = {name: ColumnType.of(value) for name, value in constants.items()}
            each.append(encoder.types(split.types, split.game) | added)
        return joined_types(each)

    def _constants(self, number: int, split: Split, draw: Draw) -> Arrays:
        constants = {}
        if self._parts.is_mixture:
            constants["dataset"] = np.array(number, np.uint8)
        if draw.sample_by == "weight" and "weight" in split.types:  # Or it would count twice.
            constants["weight"] = np.array(1, np.float32)
        return constants


def _check_mixture(roots: Mapping[Game, object], pad_to: int | None) -> None:
    """Refuse games that cannot share a batch. `roots` says where each is."""
    first, *others = roots
    for other in others:
        found = ", and ".join(f"{roots[game]} is {game.description}" for game in (first, other))
        if not pad_to:
            message = f"A mixture has one game and one board size, but {found}."
            if first.name == other.name and first.shape != other.shape:
                message += f" To mix sizes, give pad_to={max(*first.shape, *other.shape)}."
            raise UsageError(message)
        if first.framed(pad_to) != other.framed(pad_to):
            raise UsageError(
                f"A mixture has one game, with the same pieces and any pass, but {found}."
            )


def _batches(
    supplies: Sequence[Supply], sampling: Sampling, threads: int
) -> Generator[Batch, None, None]:
    """The batches of one loop. `supplies` has one for each part, all with one backend."""
    backend, size = supplies[0].backend, sampling.batching.batch_size

    def prepare(group: tuple[Any, int, int]) -> Any:
        segment, start, stop = group
        return backend.prepare(segment, start, stop, min(size, stop - start))  # It may be short.

    batch_bytes = size * target_bytes(backend.assembler.types, backend.output.game)
    in_group = min(backend.batches_in_group(size), max(_GROUP_BYTES // batch_bytes, 1))
    with gathered(supplies, sampling) as segments, contextlib.ExitStack() as stack:
        groups = _groups(segments, size * in_group)
        prepared: Iterator[Any] = map(prepare, groups)
        if threads := backend.threads(threads):
            ahead = max(threads, backend.least_ahead)
            prepared = OrderedMap(prepare, groups, "batch", threads, ahead, upstream=segments)
            stack.enter_context(prepared)
        for group in prepared:
            yield from backend.finish(group)


def _groups(segments: Iterator[tuple[Any, int]], samples: int) -> Iterator[tuple[Any, int, int]]:
    """What one thread makes at a time: a segment, and the start and stop of some batches in it."""
    for made, length in segments:
        for start in range(0, length, samples):
            yield made, start, min(start + samples, length)


@contextlib.contextmanager
def gathered(
    supplies: Sequence[Supply], sampling: Sampling
) -> Iterator[OrderedMap[tuple[Any, int]]]:
    """What the backend's `gather` makes of each segment, with its number of samples."""
    backend = supplies[0].backend

    def read(item: Plan | np.ndarray) -> Plan | Arrival:
        if isinstance(item, Plan):  # It only keeps its place in the queue.
            return item
        return item["id"], supplies[item["part"][0]].blocks(item)

    def gather(segment: Segment) -> tuple[Any, int]:
        return backend.gather(segment), len(segment)

    samples = backend.segment_samples
    if backend.block_device.type == "cpu":  # Only there are a segment's samples copied.
        widest = max(supply.split.bytes_in_memory for supply in supplies)
        samples = min(samples, int(_SEGMENT_BYTES / max(widest, 1)))
    steps = min(max(samples // sampling.batching.batch_size, 1), _MOST_STEPS)
    wanted = _reads_then_plan(sampling.plans(supplies, steps), supplies)
    reads = max(supply.reads_at_once for supply in supplies)
    ahead = max(supply.reads_ahead for supply in supplies)
    with (
        OrderedMap(read, wanted, "read", reads, ahead, io=True) as arrivals,
        OrderedMap(gather, _segments(arrivals), "gather", upstream=arrivals) as made,
    ):
        yield made


def _reads_then_plan(
    plans: Iterator[Plan], supplies: Sequence[Supply]
) -> Iterator[Plan | np.ndarray]:
    """Each segment's plan, after the keys of those of its blocks that the one before did not have.

    The keys come in groups, each of which is from one part and is read with one call.
    """
    before: set[int] = set()
    for plan in plans:
        ids = plan.keys["id"].tolist()
        new = plan.keys[[each not in before for each in ids]]
        for part in sorted(set(new["part"].tolist())):
            yield from in_groups(new[new["part"] == part], supplies[part].blocks_a_read)
        yield plan
        before = set(ids)


def _segments(arrivals: Iterator[Plan | Arrival]) -> Iterator[Segment]:
    """Give each plan its blocks, from those of the plan before and those read since."""
    held: list[Arrival] = []
    for item in arrivals:
        if isinstance(item, Plan):
            ids = np.concatenate([ids for ids, _ in held])
            by_id = np.argsort(ids)
            places = by_id[ids.searchsorted(item.keys["id"], sorter=by_id)]
            blocks = Blocks.concat([blocks for _, blocks in held]).take(places)
            held = [(item.keys["id"], blocks)]
            yield Segment(blocks, item.keys, item.runs)
        else:
            held.append(item)
