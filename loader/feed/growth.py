"""Waiting for a dataset to grow, and having all ranks see the same commits."""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from loader.batching.ranks import Ranks, first_of_all_ranks
from loader.errors import TimedOutError, printable, warn
from loader.feed.parts import Parts
from loader.feed.state import State, new_positions

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds between looks
_BETWEEN_REPORTS = 30.0


class _View(NamedTuple):
    """What one rank has seen of one part."""

    commit: int
    pruned_commit: int
    pruned_positions: int


def agree_on_commits(
    parts: Parts, ranks: Ranks, commits: Sequence[int], timed_out: bool = False
) -> tuple[list[int], bool]:
    """The newest commits that every rank has seen, and whether any rank has timed out.

    It also tells every rank of the latest prune that any has seen.
    """
    own = [
        _View(commit, part.snapshot.manifest.pruned_commit if part.snapshot else 0, part.pruned)
        for part, commit in zip(parts.parts, commits, strict=True)
    ]
    answers = ranks.from_every_rank((own, timed_out))
    agreed = []
    for number, part in enumerate(parts.parts):
        views = [theirs[number] for theirs, _ in answers]
        pruned_commit = max(view.pruned_commit for view in views)
        agreed.append(max(min(view.commit for view in views), pruned_commit))
        part.pruned = max(view.pruned_positions for view in views)
    return agreed, any(late for _, late in answers)


def agree_at_start(parts: Parts, ranks: Ranks, commits: Sequence[int]) -> list[int]:
    """The commits on which all ranks start. Only a feed of growing data waits for the others.

    A writer may give a dataset its log after one rank has opened it and before another has. So all
    take the first rank's word for which parts can grow, or some would wait and others not.
    """
    own = [part.can_grow for part in parts.parts]
    can_grow = json.loads(first_of_all_ranks(f"growth/{parts.name_for_ranks()}", json.dumps(own)))
    parts.set_growing(can_grow)
    if parts.can_grow or parts.expects_growth:
        return agree_on_commits(parts, ranks, commits)[0]
    if any(commits):
        warn(
            "Games were added to the dataset only after another rank had opened it, so all ranks "
            "start without them. Call feed.refresh() to take them in."
        )
    return [0] * len(commits)


def wait_for_positions(
    parts: Parts, ranks: Ranks, state: State, wanted: int, timeout: float | None
) -> list[int]:
    """The newest commits, once they hold `wanted` positions that are new to the state.

    Every rank makes this call, and all get the same result. Parts that are not watched stay at the
    state's commits. The first rank says on stderr that it is waiting.
    """
    shown = ranks.rank_and_size()[0] == 0
    started, report_at = time.monotonic(), 0.0
    for looks in itertools.count(1):
        commits = list(state.commits)
        for i in parts.watched:
            commits[i] = parts.parts[i].look()
        waited = time.monotonic() - started
        timed_out = timeout is not None and waited >= timeout
        commits, timed_out = agree_on_commits(parts, ranks, commits, timed_out)
        fresh = sum(new_positions(state, parts, commits).values())
        if fresh >= wanted:
            break

        progress = f"{fresh:,} of {wanted:,} new positions in {_names(parts)} after {waited:.0f} s"
        if timed_out:
            raise TimedOutError(
                f"refresh found only {progress}. Check that writers are running and flush to "
                "that path, or raise timeout."
            )
        if shown and waited >= report_at:
            report_at = waited + _BETWEEN_REPORTS
            with contextlib.suppress(OSError):  # A log reader that died must not end the run.
                print(printable(f"Waiting: {progress}."), file=sys.stderr, flush=True)
        left = _LONGEST_PAUSE if timeout is None else max(timeout - waited, 0)
        time.sleep(min(_FIRST_PAUSE * looks, _LONGEST_PAUSE, left))
    return commits


def _names(parts: Parts) -> str:
    counted = (parts.parts[i] for i in parts.counted)
    return " and ".join(
        str(part.root) if part.snapshot else f"{part.root} (no dataset yet)" for part in counted
    )
