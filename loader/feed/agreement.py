"""Noticing that the ranks of a process group no longer share one order, without ever waiting.

Each rank writes what it is doing to the group's store, and reads what its two neighbours last
wrote. Of two neighbours that differ, the later one raises an error.

Ranks may run at different speeds, so being in different epochs proves nothing. What does is being
in different epochs at the same collective call, such as DDP's for a step. torch counts those.
"""

import json
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from loader.errors import UsageError
from loader.feed.ranks import Ranks, group_store

_FOR_ONE_RANK = "A feed that only one rank loops over needs world_size=1."

_feeds_used = Counter[str]()  # in this process, by their data


class Loop(NamedTuple):
    """A loop over a feed, as it began."""

    epoch: int
    jumps: int  # see `SharedState`
    was_chosen: bool  # by `set_epoch`, `refresh` or a loaded state, and not by the loops before


class Agreement:
    """Compares a feed with its counterparts on the other ranks.

    A rank's nth feed of some data to be used for more than a look is compared with the others' nth.

    Args:
        data: A name for the data that is the same on all ranks.
        options: Those of `Feed` that must be the same on all ranks.
    """

    def __init__(self, ranks: Ranks, data: str, options: dict[str, Any]) -> None:
        self._ranks, self._data, self._options = ranks, data, options
        self._key = ""  # in the store, without the rank
        # For "before" and "during": a count of collectives, and the epoch of a loop that began then
        self._epochs: dict[str, list[int]] = {}
        self._last_start = -1  # the count at which the latest loop began
        self._through_workers: tuple[object, LoopCheck | None] = (None, None)

    def check_of(self, loop: Loop) -> "LoopCheck | None":
        """Call this as a loop hands out its first batch. None if there are no ranks to compare."""
        return LoopCheck(self, loop) if self._ranks.are_a_group() else None

    def worker_made_batch(self, message: tuple[object, Loop]) -> None:
        """Workers cannot use the store, so the first one reports each of its batches."""
        name, loop = message
        if name != self._through_workers[0]:
            self._through_workers = name, self.check_of(loop)
        if check := self._through_workers[1]:
            check.step()

    def loop_began(self, loop: Loop, start: int) -> None:
        """Of the loops that follow one collective, only the first is sure to be every rank's."""
        if start != self._last_start and not loop.was_chosen:
            self._epochs["before"] = [start, loop.epoch]
        self._last_start = start
        self._compare()

    def loop_had_collective(self, loop: Loop, start: int) -> None:
        self._epochs["during"] = [start, loop.epoch]
        self._compare()

    def _compare(self) -> None:
        if not (store := group_store()):
            return
        if not self._key:
            _feeds_used[self._data] += 1
            self._key = f"feed/{self._data}/{_feeds_used[self._data]}"
        rank = dist.get_rank()
        store.set(f"{self._key}/{rank}", json.dumps([self._options, self._epochs]))
        for other in (rank - 1, rank + 1):
            if store.check([key := f"{self._key}/{other}"]):
                self._refuse_difference(other, *json.loads(store.get(key)))

    def _refuse_difference(
        self, rank: int, options: dict[str, Any], epochs: dict[str, list[int]]
    ) -> None:
        harm = "so together they would repeat some positions and miss others"
        for name, own in self._options.items():
            if options[name] != own:
                raise UsageError(
                    f"This feed has {name}={own} and that of rank {rank} has {options[name]}, "
                    f"{harm}. Give all ranks the same {name}: each takes its own share of one "
                    f"order. {_FOR_ONE_RANK}"
                )
        for when in self._epochs.keys() & epochs.keys():
            (start, epoch), (their_start, their_epoch) = self._epochs[when], epochs[when]
            if start == their_start and epoch != their_epoch:
                raise UsageError(
                    f"This feed is in epoch {epoch} while that of rank {rank} is in epoch "
                    f"{their_epoch}, {harm}. Each loop over a feed is the next epoch. "
                    f"{_FOR_ONE_RANK} Or call feed.set_epoch(epoch) on all ranks before each epoch."
                )


class LoopCheck:
    """The comparisons of one loop. It uses the store at most twice."""

    def __init__(self, agreement: Agreement, loop: Loop) -> None:
        self._agreement, self._loop, self._start = agreement, loop, _collectives()
        self._has_begun = self._had_collective = False

    def step(self) -> None:
        """Call this before each batch of a loop that is more than a look."""
        if not self._has_begun:
            self._has_begun = True
            self._agreement.loop_began(self._loop, self._start)
        if not self._had_collective and _collectives() > self._start:
            self._had_collective = True
            self._agreement.loop_had_collective(self._loop, self._start)


def _collectives() -> int:
    """How many collective calls this rank has made in the process group, or 0 if it is unknown."""
    group: Any = dist.group.WORLD
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):  # torch does not make it public, and MPI does not count.
        return 0
