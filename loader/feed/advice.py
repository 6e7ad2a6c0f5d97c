"""Warnings about ways of using a feed that are allowed, but seldom meant.

Nothing here changes which samples a feed serves.
"""

from torch.utils.data import get_worker_info

from loader.errors import warn
from loader.feed.cursor import Cursor
from loader.feed.epochs import EpochData
from loader.feed.parts import Part, Parts
from loader.feed.workers import NO_EPOCH, SharedCursor

# Taking one batch is only a look. For that, a worker makes three, at torch's default settings.
_STEPS_OF_A_LOOK, _STEPS_OF_A_WORKERS_LOOK = 1, 3
_MOST_TIMES_REUSE = 2  # An epoch may use each position of a window this many times `reuse`.


class Advice:
    """A feed tells it what happens, and it warns where that looks like a slip."""

    def __init__(self, cursor: SharedCursor, parts: Parts, shuffled: bool) -> None:
        self._cursor, self._parts, self._shuffled = cursor, parts, shuffled
        self._given: set[str] = set()  # the topics on which it has warned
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

    def planned(self, data: EpochData, ranks_are_apart: bool) -> None:
        """`ranks_are_apart` says that there are several, and that they were given the commits."""
        for number, part in enumerate(self._parts.parts):
            used = data.indices(number)
            if part.window is not None and used:
                self._check_window(part, data.commits[number], used)
            if ranks_are_apart and part.pruned and used.start == part.pruned:
                self._once(
                    "apart",
                    f"This feed uses all that is left of {part.root}, and with commit= its ranks "
                    "cannot agree on how much that is. A prune while they look would make them "
                    "differ. Give a window that prune leaves whole.",
                )

    def refreshed(self, data: EpochData) -> None:
        self._check_reuse(data)
        self._loaded_older_commit = False
        self._forget_epochs()

    def state_loaded(self, before: Cursor, loaded: Cursor) -> None:
        self._loaded_older_commit = sum(loaded.data.commits) < sum(before.data.commits)
        if not get_worker_info():
            self._forget_epochs()
        saved, parts = loaded.data.options, self._parts
        had_windows = tuple(i for i, window in enumerate(saved.windows) if window is not None)
        counted = saved.counted if saved.reuse else had_windows
        if (
            parts.expects_growth
            and not parts.has_named_windows
            and counted not in ((), parts.options.counted)
        ):
            named = {str(parts.parts[i].path): saved.windows[i] for i in counted}
            warn(
                "Other parts of this mixture can grow than when the state was saved, so from the "
                f"next epoch window and reuse apply to those. To keep them as they were, give "
                f"window={named}."
            )

    def iteration_began(self, cursor: Cursor, resumed: bool, has_steps: bool) -> None:
        in_worker = bool(get_worker_info())
        if not (resumed or cursor.data.refreshed):
            self._check_reuse(cursor.data)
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

    def _check_window(self, part: Part, commit: int, used: range) -> None:
        if part.pruned and len(used) < (wanted := part.wanted_size(used.stop)):
            self._once(
                "pruned",
                f"The window is for {wanted:,} positions, but only {len(used):,} of {part.root} "
                "are left. Let prune keep more.",
            )
        split = part.starting_at(commit, used.start, exactly=False)
        if used.start <= split.indices.start:
            return
        build, stored = split.build_of(used.start)
        mostly_from_it = stored.stop - used.start > len(used) / 2
        if build.is_shuffled and stored.start < used.start and mostly_from_it:
            self._once(
                "shuffled",
                f"{part.root} was shuffled when it was converted, so a window of {len(used):,} "
                f"takes a fixed random share of those {len(stored):,} positions, and not the "
                "newest. Put the window on the dataset that the writers add to.",
            )

    def _check_reuse(self, data: EpochData) -> None:
        reuse, counted = data.options.reuse, data.options.counted
        if not (reuse and data.epoch_size):
            return
        samples, size = (sum(each[i] for i in counted) for each in (data.quotas, data.sizes))
        if samples > size * max(_MOST_TIMES_REUSE * reuse, 1):
            self._once(
                "reuse",
                f"This epoch takes {samples:,} samples from a window of {size:,}, so it uses each "
                f"position {samples / size:.0f} times, though reuse is {reuse:g}. That is because "
                f"{data.fresh:,} positions count as new. Call feed.refresh(max_new={size}).",
            )

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warn(message)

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
