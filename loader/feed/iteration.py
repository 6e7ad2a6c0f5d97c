"""What moves a feed on: the batches that a loop hands out, and the frameworks that run loops."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator

from torch.utils.data import get_worker_info

from loader.batching.batch import Batch
from loader.errors import UsageError, warn
from loader.feed.agreement import Agreement, Loop
from loader.feed.parts import Parts
from loader.feed.sampling import Sampling, served_by_step
from loader.feed.state import State, at_epoch, reopened, use_up
from loader.feed.workers import SharedState, is_set_to_later_epoch

Batches = Generator[Batch, None, None]


def hand_out(
    batches: Batches,
    sampling: Sampling,
    state: State,
    loop: Loop,
    shared: SharedState,
    agreement: Agreement,
) -> Batches:
    """Hand out a loop's batches, and move the feed on from `state` with each."""
    batching, stride, worker = sampling.batching, sampling.stride, get_worker_info()
    every_step = served_by_step(state.quotas, state.served, batching)
    before_next_step = itertools.islice(every_step, stride, None, stride)
    has_last_step = (state.steps_left(batching) - 1) % stride == 0
    last = sampling.steps if has_last_step else None
    look, check = shared.batches_in_a_look, agreement.check_of(loop)
    reports = worker and worker.id == 0 and batching.world_size > 1
    with contextlib.closing(batches), shared.open_loop(), contextlib.ExitStack() as at_end:
        if check:
            at_end.callback(check.end)
        for count, batch in enumerate(batches, 1):
            state = state._replace(served=next(before_next_step))
            if not state.used_up and (count > look or count == last):
                state = use_up(state)
            if check and state.used_up:
                check.step()
            if reports:
                shared.send((shared.loop_name, loop))
            if count == last and "weight" in batch.extras:  # Only this step can have repeats.
                batch.extras["weight"] = batch.weight * batch.mask
            shared.advance(state, loop.jumps)
            yield batch


class Iteration(Iterator[Batch]):
    """One loop's batches. It refuses to go on after an error or a fork.

    Frameworks call `iter` before they load a state or set an epoch, or just to see that they can.
    So the loop begins only when it is first used. The two state methods are for torchdata alone.

    Args:
        begin: Begins the loop, and returns its batches.
    """

    def __init__(self, begin: Callable[[], Batches], shared: SharedState) -> None:
        self._begin, self._shared = begin, shared
        self._batches: Batches | None = None
        self._exhausted = False
        self._failure = ""  # the name of the error that ended it
        self._process = 0  # the id of the one that took the first batch

    def begin(self) -> Batches:
        self._batches = self._batches or self._begin()
        return self._batches

    def __next__(self) -> Batch:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():  # It would wait for ever for threads that it lacks.
            raise UsageError(
                "This iteration began in another process, whose threads a fork does not copy. "
                "Start a new one here: iterate the feed again."
            )
        if self._failure:  # Ending quietly would pass for the end of the epoch.
            raise UsageError(
                f"This iteration ended with {self._failure}. To go on from where it was, call "
                "feed.load_state_dict(feed.state_dict()) and iterate again."
            )
        try:
            return next(self._batches or self.begin())
        except StopIteration:
            self._exhausted = True
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise

    def close(self) -> None:
        """End the threads now. Dropping the iterator does the same."""
        if self._batches:
            self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        if self._shared.get().fresh is not None:  # It would load too late for the next refresh.
            raise UsageError(
                "A StatefulDataLoader cannot resume a feed that is refreshed. Iterate the feed "
                "itself, and save feed.state_dict()."
            )
        self.begin()  # The feed's state, which is saved next, must be of this loop.
        return {"exhausted": self._exhausted}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        """A StatefulDataLoader loads a state only as it is iterated, so after any `set_epoch`.

        If the saved loop had ended, it then starts another. Otherwise it finishes that loop.
        """
        loaded = self._shared.get()
        before = self._shared.before_load or loaded
        was_set_later = is_set_to_later_epoch(before, loaded)
        if was_set_later and not state["exhausted"]:
            warn(
                "A StatefulDataLoader loads its state only when iterated, so this loop finishes "
                f"epoch {loaded.epoch}, though the feed was set to epoch {before.epoch}. Go on "
                "from the epoch in which it was saved."
            )
        if get_worker_info():  # It has begun its loop already.
            return
        if not state["exhausted"]:
            self._shared.set(reopened(loaded))
        elif was_set_later:
            self._shared.set(before)


class Sampler:
    """`feed.sampler`, which Lightning tells of each of its epochs.

    From a checkpoint at an epoch's end, Lightning may give a feed no state, so its count of epochs
    is all that the feed learns. Where it does give one, that count cannot be trusted. With
    `max_steps` it may be ahead, and Lightning may end its first loop early, by the steps that it
    had counted before. So this never takes a feed back, nor passes over the rest of a loaded state.
    """

    def __init__(self, shared: SharedState, parts: Parts) -> None:
        self._shared, self._parts = shared, parts
        self._first_loop_may_be_cut = False

    def set_epoch(self, count: int) -> None:
        state, latest = self._shared.get(), self._shared.latest()
        next_epoch = state.epoch + 1 if state.used_up else state.epoch
        if self._first_loop_may_be_cut:
            self._first_loop_may_be_cut = False
            if latest.served != latest.quotas:  # It was, so the next loop serves the rest.
                self._shared.set(latest._replace(loaded=True, used_up=False))
        elif state.loaded and latest == state:  # This is the first loop since it was loaded.
            if count == state.epoch:
                self._shared.set(reopened(state), is_jump=False)
            else:
                self._first_loop_may_be_cut = True
        elif latest != state:  # Lightning's last epoch had one batch, which was no mere look.
            self._shared.set(use_up(latest))
        elif self._shared.before_load is None and count > next_epoch:
            self._shared.set(at_epoch(state, self._parts, count))
