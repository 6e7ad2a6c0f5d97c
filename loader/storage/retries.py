"""Retrying requests during a store's outage: how long to pause, when to warn, when to give up.

The libraries' own loops are turned off. urllib3's `Retry` and botocore's count attempts where we
count seconds, cannot be woken from a pause, and take a login page with the status 200 for success.
"""

import itertools
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

from loader.errors import DataError, StorageError, warn
from loader.storage.options import RETRY_FOR, RETRY_FOR_VARIABLE
from loader.threads import stop_event

T = TypeVar("T")

# Seconds of retries for an address that has never answered, and is more likely mistyped than down.
FIRST_CONTACT = 15.0
QUIET_SECONDS = 2.0  # A shorter wait is not worth a warning.
_OUTAGE_GAP = 60.0  # Waits that are closer than this belong to one outage.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_READS_OF_DAMAGE = 5  # how often data that fails its check is read, before it counts as damaged


class TransientError(Exception):
    """A failure that may go away if the request is repeated.

    Args:
        reached: The fault is the store's own answer, such as a 503, so the address is right.
        retry_after: The seconds for which the store asked to be left alone.
    """

    def __init__(self, reason: object, reached: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.reached, self.retry_after = reached, retry_after


class Retries:
    """Repeats failed requests. All paths and threads that use one URL share it."""

    def __init__(self, retry_for: float | None) -> None:
        self._retry_for = retry_for
        self._reached = False  # whether the server has ever answered
        self._waiting_until = -math.inf  # the end of the latest pause that was worth a warning

    def run(self, where: object, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it raises no `TransientError`, and return its result.

        Raises a `StorageError` that names `where` when the time is up, and a `CancelledError` if
        the calling thread is told to stop.
        """
        stop = stop_event()
        started = time.monotonic()
        for failures in itertools.count():
            if stop.is_set():
                break
            try:
                result = attempt()
            except TransientError as error:
                if not stop.is_set():
                    self._reached |= error.reached
                    stop.wait(self._pause(where, error, failures, time.monotonic() - started))
            except StorageError:
                self._reached = True
                raise
            else:
                self._reached = True
                return result
        raise CancelledError

    def recheck(self, read: Callable[[], T]) -> T:
        """Call `read`, and again if it raises a `DataError`: the damage may be from the network."""
        repeats = 0 if self._retry_for == 0 else _READS_OF_DAMAGE - 1
        for failures in range(repeats):
            try:
                return read()
            except DataError:
                stop_event().wait(_backoff(failures))
        return read()

    def _pause(self, where: object, error: TransientError, failures: int, spent: float) -> float:
        """Return the seconds until the next attempt, or raise a `StorageError` to give up."""
        limit = self._retry_for
        if limit is None:
            limit = RETRY_FOR if self._reached else FIRST_CONTACT
        if spent + error.retry_after >= limit:
            asked = (
                f"; it asks for a pause of {error.retry_after:.0f} s" if error.retry_after else ""
            )
            suspect = "the server" if self._reached else "the address, the server"
            raise StorageError(
                f"{where}: gave up after {spent:.0f} s ({error}{asked}). Check {suspect} and the "
                f"network, then try again. To wait longer, set retry_for or {RETRY_FOR_VARIABLE}."
            ) from error
        pause = min(error.retry_after + _backoff(failures), limit - spent)
        if spent + pause >= QUIET_SECONDS:
            now = time.time()
            is_new_outage = now > self._waiting_until + _OUTAGE_GAP
            self._waiting_until = max(self._waiting_until, now + pause)
            if is_new_outage:
                until = f"for up to {limit:g} s" if limit < math.inf else "until it answers"
                warn(f"{where}: waiting for the server ({error}), and trying again {until}.")
        return pause


def _backoff(failures: int) -> float:
    """Return the seconds to pause, which double with each failure up to a limit."""
    longest = min(_FIRST_PAUSE * 2 ** min(failures, 16), _LONGEST_PAUSE)
    # At random, so that ranks do not come back together. SystemRandom leaves seeded streams alone.
    return longest * random.SystemRandom().uniform(0.5, 1)
