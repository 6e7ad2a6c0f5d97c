"""Noticing that the ranks of a process group no longer share one order, without ever waiting.

Each rank writes what it is doing to the group's store, and reads what its two neighbours last
wrote. Of two neighbours that differ, the later one raises an error.

Ranks may run at different speeds, so being in different epochs proves nothing. What does is being
in different epochs in loops that began after the same collective call, such as DDP's for a step.
torch counts those calls.
"""

import contextlib
import json
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from loader.batching.ranks import Ranks, group_size, group_store
from loader.errors import UsageError

_HARM = "so together they would repeat some positions and miss others"
_FOR_ONE_RANK = "A feed that only one rank loops over needs world_size=1."

_feeds_used = Counter[str]()  # in this process, by their data


class Loop(NamedTuple):
    """A loop over a feed, as it began."""

    epoch: int
    jumps: int  # see `SharedState`
    was_chosen: bool  # by `set_epoch`, `refresh` or a loaded state, and not by the loops before


class _Place(NamedTuple):
    """A loop that every rank must be in."""

    start: int  # the count of collectives when it began
    epoch: int


class Agreement:
    """Compares a feed with its counterparts on the other ranks.

    A rank's nth feed of some data to be used for more than a look is compared with the others' nth.

    Args:
        data: A name for the data that is the same on all ranks.
        options: Those of `Feed` that must be the same on all ranks.
        epochs_differ: Whether the epoch changes which positions a rank gets.
    """

    def __init__(
        self, ranks: Ranks, data: str, options: dict[str, Any], epochs_differ: bool
    ) -> None:
        self._ranks, self._data, self._options = ranks, data, options
        self._epochs_differ = epochs_differ
        self._key = ""  # in the store, without the rank
        self.last_start = -1  # the count of collectives when the latest loop began
        self._through_workers: tuple[object, LoopCheck | None] = (None, None)

    def check_of(self, loop: Loop) -> "LoopCheck | None":
        """Call this as a loop hands out its first batch. None if there are no ranks to compare."""
        if not self._ranks.are_a_group():
            return None
        if loop.was_chosen and self._key:  # The place of its last loop no longer holds.
            self.compare(None)
        return LoopCheck(self, loop)

    def worker_made_batch(self, message: tuple[object, Loop]) -> None:
        """Workers cannot use the store, so the first one reports each of its batches."""
        name, loop = message
        if name != self._through_workers[0]:
            self._through_workers = name, self.check_of(loop)
        if check := self._through_workers[1]:
            check.step()

    def compare(self, place: _Place | None) -> None:
        if not (store := group_store()):
            return
        if not self._key:
            _feeds_used[self._data] += 1
            self._key = f"feed/{self._data}/{_feeds_used[self._data]}"
        rank = dist.get_rank()
        store.set(f"{self._key}/{rank}", json.dumps([self._options, place]))
        for other in (rank - 1, rank + 1):
            if store.check([key := f"{self._key}/{other}"]):
                options, theirs = json.loads(store.get(key))
                self._refuse_other_options(other, options)
                if place and theirs and self._epochs_differ:
                    _refuse_other_epoch(other, place, _Place(*theirs))

    def _refuse_other_options(self, rank: int, options: dict[str, Any]) -> None:
        for name, own in self._options.items():
            if options[name] != own:
                raise UsageError(
                    f"This feed has {name}={own} and that of rank {rank} has {options[name]}, "
                    f"{_HARM}. Give all ranks the same {name}: each takes its own share of one "
                    f"order. {_FOR_ONE_RANK}"
                )


class LoopCheck:
    """The comparisons of one loop. It uses the store a few times, and not at each step."""

    def __init__(self, agreement: Agreement, loop: Loop) -> None:
        self._agreement, self._was_chosen = agreement, loop.was_chosen
        self._place = _Place(_collectives(), loop.epoch)
        self._has_begun = self._is_shared = False

    def step(self) -> None:
        """Call this before each batch of a loop that is more than a look.

        A loop is surely every rank's if it has a collective in it, or is the first to follow one.
        Any other may be one rank's alone, with a `set_epoch` to come.
        """
        if self._is_shared:
            return
        start = self._place.start
        self._is_shared = _collectives() > start
        if not self._has_begun:
            follows_a_collective = start != self._agreement.last_start
            if follows_a_collective and not self._was_chosen:
                self._is_shared = True
            self._agreement.last_start = start
        if self._is_shared or not self._has_begun:
            self._has_begun = True
            self._agreement.compare(self._place if self._is_shared else None)

    def end(self) -> None:
        """gloo also counts sends, so on three ranks an old count may equal a new one by chance."""
        if self._is_shared and group_size() > 2 and "gloo" in dist.get_backend():
            with contextlib.suppress(UsageError, RuntimeError):  # The store's host may have ended.
                self._agreement.compare(None)


def _refuse_other_epoch(rank: int, own: _Place, theirs: _Place) -> None:
    if own.start == theirs.start and own.epoch != theirs.epoch:
        raise UsageError(
            f"This feed is in epoch {own.epoch} while that of rank {rank} is in epoch "
            f"{theirs.epoch}, {_HARM}. Each loop over a feed is the next epoch. {_FOR_ONE_RANK} "
            "Or call feed.set_epoch(epoch) on all ranks before each epoch."
        )


def _collectives() -> int:
    """How many collective calls this rank has made in groups of all ranks, or 0 if unknown."""
    try:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        whole = (group for group in groups if group.size() == group_size())
        return sum(group._get_sequence_number_for_group() for group in whole)
    except (AttributeError, RuntimeError):  # torch does not make it public, and MPI does not count.
        return 0
