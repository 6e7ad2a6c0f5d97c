"""Warnings about ways of using a feed that are allowed, but seldom meant.

Nothing here changes which samples a feed serves.
"""

from loader.errors import warn
from loader.feed.parts import Parts
from loader.feed.state import State


class Advice:
    """A feed tells it what happens, and it warns where that looks like a slip."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._given: set[str] = set()  # the topics on which it has warned
        self._epoch_on_older_commit: int | None = None  # that of a loaded state

    def planned(self, state: State, ranks_are_apart: bool) -> None:
        """`ranks_are_apart` says that there are several, and that they were given the commits."""
        for part, draw in zip(self._parts.parts, state.draws, strict=True):
            used = draw.indices
            has_window = part.window is not None
            if has_window and 0 < len(used) < (wanted := part.wanted_size(used.stop)):
                self._once(
                    "pruned",
                    f"The window is for {wanted:,} positions, but only {len(used):,} of "
                    f"{part.root} are left. Let prune keep more.",
                )
            if ranks_are_apart and part.pruned and used.start == part.pruned:
                self._once(
                    "apart",
                    f"This feed uses all that is left of {part.root}, and with commit= its ranks "
                    "cannot agree on how much that is. A prune while they look would make them "
                    "differ. Give a window that prune leaves whole.",
                )
        self._epoch_on_older_commit = None

    def state_loaded(self, before: State, loaded: State) -> None:
        is_older = sum(loaded.commits) < sum(before.commits)
        self._epoch_on_older_commit = loaded.epoch if is_older else None
        parts = self._parts
        counted = [i for i, draw in enumerate(loaded.draws) if draw.is_counted]
        applies_to_all_that_grow = parts.expects_growth and not parts.has_named_windows
        if applies_to_all_that_grow and counted and counted != parts.counted:
            named = {str(parts.parts[i].path): parts.parts[i].window for i in counted}
            warn(
                "Other parts of this mixture can grow than when the state was saved, so from the "
                f"next epoch window and reuse apply to those. To keep them as they were, give "
                f"window={named}."
            )

    def loop_began(self, feed: object, start: State, has_steps: bool) -> None:
        if self._epoch_on_older_commit not in (None, start.epoch):
            self._epoch_on_older_commit = None
            warn(
                f"The dataset has grown since the state was saved, and {feed!r} stays at that "
                "state's commit. To take in the rest, call feed.refresh() before each epoch."
            )
        if not any(draw.indices for draw in start.draws):
            warn(f"{feed!r} has no positions yet. Call feed.refresh(wait_for=N) to wait for some.")
        elif any(start.quotas) and not (has_steps or any(start.served)):
            warn(f"drop_last leaves no step: an epoch of {feed!r} is less than one global batch.")

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warn(message)
