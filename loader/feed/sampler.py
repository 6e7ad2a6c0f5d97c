"""`feed.sampler`: keeping a feed level with Lightning's count of epochs.

From a checkpoint at an epoch's end, Lightning gives a feed no state. All that the feed learns is
that count, which Lightning passes to `sampler.set_epoch` before each of its epochs.
"""

from loader.feed.parts import Parts
from loader.feed.state import at_epoch, reopened
from loader.feed.workers import SharedState


class Sampler:
    """It never takes a feed back, so it leaves alone an epoch or a state that the user gave it.

    Attributes:
        lead: By how many epochs Lightning's count is ahead of the feed's. A saved state has it.
    """

    def __init__(self, shared: SharedState, parts: Parts) -> None:
        self._shared, self._parts, self.lead = shared, parts, 0

    def set_epoch(self, count: int) -> None:
        state, epoch = self._shared.get(), count - self.lead
        next_epoch = state.epoch + 1 if state.used_up else state.epoch
        if state.loaded and epoch == state.epoch:  # Lightning means to finish that epoch.
            self._shared.set(reopened(state), is_jump=False)
        elif epoch > next_epoch and state.loaded and state.used_up:
            # Resumed at an epoch's end with `max_steps`, Lightning counts an epoch that it ends
            # after one batch or none. The feed goes on from that batch.
            self.lead += epoch - next_epoch
            self._shared.set(self._shared.latest()._replace(loaded=True))
        elif epoch > next_epoch:
            self._shared.set(at_epoch(state, self._parts, epoch))
