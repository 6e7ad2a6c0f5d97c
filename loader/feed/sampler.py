"""`feed.sampler`: keeping a feed level with Lightning, which tells it of each of its epochs.

From a checkpoint at an epoch's end, Lightning may give a feed no state, so its count of epochs is
all that the feed learns. Where it does give one, that count cannot be trusted. With `max_steps` it
may be ahead, and Lightning may end its first loop early, by the steps that it had counted before.
"""

from loader.feed.parts import Parts
from loader.feed.state import State, at_epoch, reopened, use_up
from loader.feed.workers import SharedState


class Sampler:
    """It never takes a feed back, and never passes over the rest of a loaded state."""

    def __init__(self, shared: SharedState, parts: Parts) -> None:
        self._shared, self._parts = shared, parts
        self._first_loop_may_be_cut = False

    def set_epoch(self, count: int) -> None:
        state, latest = self._shared.get(), self._shared.latest()
        if self._first_loop_may_be_cut:
            self._first_loop_may_be_cut = False
            self._go_on_from(latest)
        elif state.loaded and latest == state:  # This is the first loop since it was loaded.
            if count == state.epoch:
                self._shared.set(reopened(state), is_jump=False)
            else:
                self._first_loop_may_be_cut = True
        elif latest != state:  # Lightning's last epoch had one batch, which was no mere look.
            self._shared.set(use_up(latest))
        elif self._shared.before_load is None and count > state.next_epoch:
            self._shared.set(at_epoch(state, self._parts, count))

    def _go_on_from(self, latest: State) -> None:
        if latest.served != latest.quotas:
            self._shared.set(latest._replace(loaded=True, used_up=False))
