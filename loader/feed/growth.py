"""Waiting for a dataset to grow, and having all ranks see the same commits."""

import contextlib
import itertools
import sys
import time

from loader.errors import TimedOutError, printable
from loader.feed.parts import Parts
from loader.feed.ranks import from_every_rank

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds between looks
_BETWEEN_REPORTS = 30.0


def common_commits(commits: list[int], together: bool) -> list[int]:
    """The newest that every rank has seen."""
    return list(map(min, zip(*from_every_rank(commits), strict=True))) if together else commits


def wait_for_positions(
    parts: Parts,
    present: list[int],
    seen: int,
    wanted: int,
    timeout: float | None,
    together: bool,
    shown: bool,
) -> list[int]:
    """The newest commits, once they hold `wanted` more positions than `seen`.

    Args:
        together: Every rank of the process group makes this call, and all end alike.
    """
    started, report_at = time.monotonic(), 0.0
    for looks in itertools.count():
        own = [
            part.newest() if i in parts.followed else present[i]
            for i, part in enumerate(parts.parts)
        ]
        waited = time.monotonic() - started
        *commits, in_time = common_commits([*own, timeout is None or waited < timeout], together)
        fresh = parts.positions(commits) - seen
        if fresh >= wanted or not wanted:
            break
        names = " and ".join(
            f"{parts.parts[i].root}{'' if parts.parts[i].snapshot else ' (no dataset yet)'}"
            for i in parts.counted
        )
        progress = f"{fresh:,} of {wanted:,} new positions in {names} after {waited:.0f} s"
        if not in_time:
            raise TimedOutError(
                f"refresh found only {progress}. Check that writers are running and flush to "
                "that path, or raise timeout."
            )
        if shown and waited >= report_at:
            report_at = waited + _BETWEEN_REPORTS
            with contextlib.suppress(OSError):  # A log reader that died must not end the run.
                print(printable(f"Waiting: {progress}."), file=sys.stderr, flush=True)
        left = _LONGEST_PAUSE if timeout is None else max(timeout - waited, 0)
        time.sleep(min(_FIRST_PAUSE * (1 + looks), _LONGEST_PAUSE, left))
    return commits
