"""Waiting for a dataset to grow, and having all ranks see the same commits."""

import contextlib
import itertools
import sys
import time
from collections.abc import Sequence

from loader.errors import TimedOutError, printable
from loader.feed.parts import Parts
from loader.feed.ranks import from_every_rank

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds between looks
_BETWEEN_REPORTS = 30.0


def common_commits(commits: Sequence[int], timed_out: bool = False) -> tuple[list[int], bool]:
    """The newest commits that every rank has seen, and whether any rank has timed out."""
    answers = from_every_rank((commits, timed_out))
    by_part = zip(*(theirs for theirs, _ in answers), strict=True)
    return list(map(min, by_part)), any(late for _, late in answers)


def wait_for_positions(
    parts: Parts,
    present: Sequence[int],
    *,
    seen: int,
    wanted: int,
    timeout: float | None,
    together: bool,
    shown: bool,
) -> list[int]:
    """The newest commits, once they hold `wanted` more positions than `seen`.

    Args:
        present: The feed's commits. Parts that it does not watch stay at these.
        together: Every rank of the process group makes this call, and all get the same result.
        shown: Say on stderr that it is waiting.
    """
    started, report_at = time.monotonic(), 0.0
    for looks in itertools.count(1):
        commits = list(present)
        for i in parts.watched:
            commits[i] = parts.parts[i].newest_commit()
        waited = time.monotonic() - started
        timed_out = timeout is not None and waited >= timeout
        if together:
            commits, timed_out = common_commits(commits, timed_out)
        fresh = parts.counted_positions(commits) - seen
        if fresh >= wanted or not wanted:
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
