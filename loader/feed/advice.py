"""Warnings about ways of using a feed that are allowed, but seldom meant.

Nothing here changes which samples a feed serves.
"""

from torch.utils.data import get_worker_info

from loader.errors import warn
from loader.feed.cursor import Cursor
from loader.feed.workers import NO_EPOCH, SharedCursor

# Taking one batch is only a look. For that, a worker makes three, at torch's default settings.
_STEPS_OF_A_LOOK, _STEPS_OF_A_WORKERS_LOOK = 1, 3


class Advice:
    """A feed tells it what happens, and it warns where that looks like a slip."""

    def __init__(self, cursor: SharedCursor, shuffled: bool) -> None:
        self._cursor, self._shuffled = cursor, shuffled
        self._unfinished_resume: int | None = None  # `jumps` of an iteration from a loaded state
        self._loaded_older_commit = False
        self._steps_to_count_as_begun: int | None = None

    def epoch_set(self, feed: object, changed: bool) -> None:
        self._cursor.shared["begun_epoch"] = NO_EPOCH
        if changed and self._loaded_older_commit:
            self._loaded_older_commit = False
            warn(
                f"The dataset has grown since the state was saved, and {feed!r} stays at that "
                "state's commit. To take in the rest, call feed.refresh() in place of set_epoch."
            )

    def refreshed(self) -> None:
        self._loaded_older_commit = False
        self._forget_epochs()

    def state_loaded(self, before: Cursor, loaded: Cursor) -> None:
        self._loaded_older_commit = sum(loaded.data.commits) < sum(before.data.commits)
        if not get_worker_info():
            self._forget_epochs()

    def iteration_began(self, cursor: Cursor, resumed: bool, has_steps: bool) -> None:
        in_worker = bool(get_worker_info())
        if self._unfinished_resume == cursor.jumps and not in_worker:
            warn(
                "The saved place was used up by an iteration that did not finish, so epoch "
                f"{cursor.epoch} starts again. To look at a batch, do so before load_state_dict."
            )
        self._unfinished_resume = cursor.jumps if resumed and has_steps else None
        look = _STEPS_OF_A_WORKERS_LOOK if in_worker else _STEPS_OF_A_LOOK
        self._steps_to_count_as_begun = None if resumed else look + 1
        if self._shuffled and cursor.samples_served == 0:  # Of workers, only the first warns.
            self._warn_if_repeated(cursor.epoch)

    def step_served(self, epoch: int, count: int, finished: bool) -> None:
        """`count` is how many steps this process has served in this iteration."""
        if count == self._steps_to_count_as_begun:
            self._cursor.shared["begun_epoch"] = epoch
        if finished:
            self._cursor.shared["finished_epoch"] = epoch
            self._unfinished_resume = None

    def _forget_epochs(self) -> None:
        shared = self._cursor.shared
        shared["finished_epoch"] = shared["begun_epoch"] = NO_EPOCH

    def _warn_if_repeated(self, epoch: int) -> None:
        shared = self._cursor.shared
        if shared["warned"] or epoch not in (shared["finished_epoch"], shared["begun_epoch"]):
            return
        message = (
            f"Epoch {epoch} is being repeated, in the very same order. "
            "Call feed.set_epoch(epoch) before each epoch."
        )
        if shared["finished_epoch"] != epoch:
            message += " Otherwise epochs that are cut short never reach the rest of the data."
        shared["warned"] = 1
        warn(message)
