"""Where a feed stands."""

from dataclasses import dataclass

from loader.errors import warn
from loader.feed.parts import Scope


@dataclass(frozen=True)
class Place:
    """How many samples of an epoch all ranks together have handed out."""

    total: int = 0
    taken: list[int] | None = None  # of each part, where that is needed


@dataclass(frozen=True)
class Traversal:
    """One iteration by one process: every `stride`-th global batch from the place `start` on."""

    epoch: int
    scope: Scope
    origin: Place  # of the iteration as a whole, which DataLoader workers share
    start: int
    stride: int
    jumps: int  # the cursor's count of them when this began


class Cursor:
    def __init__(self, shuffled: bool, scope: Scope) -> None:
        self.epoch, self.scope, self.place = 0, scope, Place()
        self.before_load = 0, scope
        self.saved_place: Place | None = None  # where the next iteration starts, if not at 0
        self._jumps = 0  # counts new epochs and loaded states
        self._resuming = False  # whether an iteration from a saved place has steps left
        self._finished_epoch: int | None = None
        self._begun_epoch: int | None = None  # one of which more was taken than for a look
        self._warns_of_repeats = shuffled

    def set_epoch(self, epoch: int) -> None:
        self._begun_epoch = None
        if epoch != self.epoch:
            self._jump(epoch, self.scope, None)

    def start(self, epoch: int, scope: Scope) -> None:
        self._finished_epoch = self._begun_epoch = None
        self._jump(epoch, scope, None)

    def load(self, epoch: int, scope: Scope, place: Place) -> None:
        self.before_load = self.epoch, self.scope
        self._finished_epoch = self._begun_epoch = None
        self._jump(epoch, scope, place)

    def undo_load(self) -> None:
        self._jump(*self.before_load, None)

    def rewind(self) -> None:
        """Go to where the next iteration will start."""
        self.place = self.saved_place or Place()

    def begin(self, global_batch: int, end: int) -> Traversal:
        """Start an iteration, which uses up a saved place. No step starts at `end` or later."""
        self.rewind()
        if self._resuming:
            warn(
                "The saved place was used up by an iteration that did not finish, so epoch "
                f"{self.epoch} starts again. To look at a batch, do so before load_state_dict."
            )
            self._begun_epoch = None
        self._resuming, self.saved_place = 0 < self.place.total < end, None
        self._warn_if_repeated()
        return Traversal(self.epoch, self.scope, self.place, self.place.total, 1, self._jumps)

    def advance(self, by: Traversal, place: Place, steps: int, finished: bool) -> None:
        """After the iteration has handed out so many steps."""
        if by.jumps == self._jumps:  # One from before a new epoch or a load no longer counts.
            self.place = place
            if steps > 1:
                self._begun_epoch = by.epoch
            if finished:
                self._finished_epoch, self._resuming = by.epoch, False

    def _jump(self, epoch: int, scope: Scope, saved_place: Place | None) -> None:
        self.epoch, self.scope, self.saved_place = epoch, scope, saved_place
        self.place, self._jumps, self._resuming = saved_place or Place(), self._jumps + 1, False

    def _warn_if_repeated(self) -> None:
        repeated = self.epoch in (self._finished_epoch, self._begun_epoch)
        if self._warns_of_repeats and self.place.total == 0 and repeated:
            self._warns_of_repeats = False
            message = (
                f"Epoch {self.epoch} is being repeated, in the very same order. "
                "Call feed.set_epoch(epoch) before each epoch."
            )
            if self._finished_epoch != self.epoch:
                message += " Otherwise epochs that are cut short never reach the rest of the data."
            warn(message)
