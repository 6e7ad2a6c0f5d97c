"""Where a feed stands, and the state in which users save that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loader.errors import UsageError, check_int, warn

STATE_VERSION = 1


@dataclass(frozen=True)
class Pass:
    """One iteration by one process: every `stride`-th global batch from the place `start` on."""

    epoch: int
    start: int
    stride: int
    jumps: int  # the cursor's count of them when this began


class Cursor:
    """An epoch and a *place* in it: how many positions all ranks together have handed out."""

    def __init__(self, shuffled: bool) -> None:
        self.epoch = self.place = 0
        self.epoch_before_load = 0
        self._saved_place: int | None = None  # where the next iteration starts, if not at 0
        self._jumps = 0  # counts new epochs and loaded states
        self._resuming = False  # whether an iteration from a saved place has steps left
        self._finished_epoch: int | None = None
        self._warns_of_repeats = shuffled

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._jump(epoch, None)

    def load(self, epoch: int, place: int) -> None:
        self.epoch_before_load, self._finished_epoch = self.epoch, None
        self._jump(epoch, place)

    def undo_load(self) -> None:
        self._jump(self.epoch_before_load, None)

    def rewind(self) -> None:
        """Go to where the next iteration will start."""
        self.place = self._saved_place or 0

    def begin(self, global_batch: int, end: int) -> Pass:
        """Start an iteration, which uses up a saved place. No step starts at `end` or later."""
        self.rewind()
        if self._resuming:
            warn(
                "The saved place was used up by an iteration that did not finish, so epoch "
                f"{self.epoch} starts again. To look at a batch, do so before load_state_dict."
            )
        self._resuming, self._saved_place = 0 < self.place < end, None
        self._warn_if_repeated()
        return Pass(self.epoch, self.place, 1, self._jumps)

    def advance(self, by: Pass, place: int, finished: bool) -> None:
        if by.jumps == self._jumps:  # A pass from before a new epoch or a load no longer counts.
            self.place = place
            if finished:
                self._finished_epoch, self._resuming = by.epoch, False

    def _jump(self, epoch: int, saved_place: int | None) -> None:
        self.epoch, self._saved_place, self.place = epoch, saved_place, saved_place or 0
        self._jumps, self._resuming = self._jumps + 1, False

    def _warn_if_repeated(self) -> None:
        if self._warns_of_repeats and self.place == 0 and self._finished_epoch == self.epoch:
            self._warns_of_repeats = False
            warn(
                f"Epoch {self.epoch} is being repeated, in the very same order. "
                "Call feed.set_epoch(epoch) before each epoch."
            )


def pack_state(
    identity: dict[str, Any], epoch: int, place: int, worker: list[int] | None
) -> dict[str, Any]:
    """In a DataLoader worker, whose place is its own, `worker` is [id, workers, global batch]."""
    state = {"version": STATE_VERSION, **identity, "epoch": epoch, "place": place}
    return state | {"worker": worker} if worker else state


def unpack_state(
    state: Any, identity: dict[str, Any], positions: int, worker: list[int] | None
) -> tuple[int, int]:
    """The epoch and the place, if the state is one that this feed can go on from."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise UsageError("This is not a feed's state. Pass what feed.state_dict() returned.")
    if state["version"] > STATE_VERSION:
        raise UsageError(
            f"The state has version {state['version']}, and this release of board-loader reads "
            f"up to {STATE_VERSION}. Upgrade board-loader."
        )
    if missing := {*identity, "epoch", "place"} - state.keys():
        raise UsageError(f"The state lacks {min(missing)!r}. Pass all that state_dict() returned.")
    for name, value in identity.items():
        if state[name] != value:
            remedy = (
                "It is from another dataset; to start on this one, call set_epoch instead."
                if name == "dataset"
                else f"Make the feed with {name}={state[name]!r}."
            )
            raise UsageError(
                f"The state has {name} {state[name]!r}, but this feed has {value!r}. {remedy}"
            )
    if "worker" in state and list(state["worker"]) != worker:
        raise UsageError(
            "The state is that of one DataLoader worker, and loads only through a "
            "StatefulDataLoader with the same num_workers and the same global batch."
        )
    epoch = check_int("The state's epoch", state["epoch"], 0, 2**63 - 1)
    return epoch, check_int("The state's place", state["place"], 0, positions)
