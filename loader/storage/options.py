"""What a user can set about remote stores."""

import dataclasses
import math
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from loader.errors import UsageError, is_number

TIMEOUT = 10.0
RETRY_FOR = 600.0
RETRY_FOR_VARIABLE = "BOARD_LOADER_RETRY_FOR"
TOKEN_VARIABLE = "BOARD_LOADER_TOKEN"
TOKEN_HOST_VARIABLE = "BOARD_LOADER_TOKEN_HOST"


@dataclass(frozen=True)
class StoreOptions:
    """How to talk to a server. A disk needs none of it.

    Args:
        timeout: Seconds of silence from a server that end one attempt.
        retry_for: Seconds for which a request that fails is tried again; `math.inf` is for ever.
            By default BOARD_LOADER_RETRY_FOR, or ten minutes.
        token: A bearer token for an http(s):// host. By default BOARD_LOADER_TOKEN, if that is for
            this host.
        for_tasks: The path is pickled only for a cluster's tasks, so its secrets go with it.
    """

    timeout: float = TIMEOUT
    retry_for: float | None = None
    token: str | None = field(default=None, repr=False)
    for_tasks: bool = False

    def __post_init__(self) -> None:
        if not (is_number(self.timeout) and self.timeout > 0 and _fits_a_float(self.timeout)):
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.retry_for is not None:
            _check_retry_for("retry_for", self.retry_for)
        if self.token is not None:
            check_token("token", self.token)

    def with_environment(self) -> Self:
        """Return a copy whose `retry_for`, if it is unset, is filled in from the environment.

        The copy travels with a path, so other processes and machines use the same value.
        """
        retry_for = _retry_for_from_environment() if self.retry_for is None else self.retry_for
        return dataclasses.replace(self, retry_for=retry_for)


def _retry_for_from_environment() -> float | None:
    text = os.environ.get(RETRY_FOR_VARIABLE, "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        raise _bad_retry_for(RETRY_FOR_VARIABLE, text) from None
    _check_retry_for(RETRY_FOR_VARIABLE, seconds)
    return seconds


def _fits_a_float(value: float) -> bool:
    return value <= sys.float_info.max or value == math.inf


def _check_retry_for(name: str, value: Any) -> None:
    if not (is_number(value) and value >= 0 and _fits_a_float(value)):
        raise _bad_retry_for(name, value)


def _bad_retry_for(name: str, value: object) -> UsageError:
    return UsageError(f"{name} must be a number of seconds, 0 or more, not {value!r:.60}.")


def check_token(name: str, value: object) -> None:
    # White space around it is allowed, since a token read from a file ends with a newline.
    if not (isinstance(value, str) and re.fullmatch("[!-~]+", value.strip())):
        raise UsageError(f'{name} must be the token alone: ASCII, with no spaces and no "Bearer".')
