"""Keeping a store's credentials, and looking for them again when the store refuses a request."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

from loader.storage.http import process_lock
from loader.threads import stop_event

# A cloud instance's credentials can be slow to come, and look absent until they do.
PAUSES = (0.0, 0.5, 1.0, 2.0)  # before each patient look
_MOST_SECONDS = 15.0  # after which no further look begins

# Returns the credentials, or None. Its argument says whether to wait longer for a slow source.
Find = Callable[[bool], Any]

Environment = tuple[tuple[str, str], ...]


class Login:
    """The credentials of one process, for one kind of store."""

    def __init__(self, scheme: str) -> None:
        self._lock = process_lock(scheme)
        self._credentials: Any = None
        self._looked_at = -math.inf  # when the latest look ended, by `time.monotonic`

    def credentials(self, find: Find) -> Any:
        """Return them, or None. The first look is a quick one, since a public bucket needs none."""
        with self._lock:
            if self._looked_at == -math.inf:
                self._credentials = find(False)
                self._looked_at = time.monotonic()
            return self._credentials

    def renew(self, find: Find, refused: float) -> None:
        """Look again, unless another thread has since a request was `refused` at that time."""
        with self._lock:
            if self._looked_at > refused:
                return
            if self._credentials:  # Their file may have been renewed since it was read.
                self._credentials = find(False) or self._credentials
            else:
                self._credentials = _wait_for(find)
            self._looked_at = time.monotonic()


def login_for(scheme: str, variables: Environment) -> Login:
    """Each process has its own, since credentials may hold a lock."""
    return _logins.setdefault((os.getpid(), scheme, variables), Login(scheme))


_logins: dict[tuple[int, str, Environment], Login] = {}


def environment(prefixes: tuple[str, ...]) -> Environment:
    """The variables with those prefixes. What is found through them is kept until they change."""
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))


def _wait_for(find: Find) -> Any:
    deadline = time.monotonic() + _MOST_SECONDS
    for pause in PAUSES:
        if time.monotonic() > deadline or stop_event().wait(pause):
            break
        if credentials := find(True):
            return credentials
    return None
