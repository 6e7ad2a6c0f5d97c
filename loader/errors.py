"""The errors and warnings that users meet. Each says where, what, and how to mend it."""

import contextlib
import inspect
import numbers
import operator
import warnings
from collections.abc import Iterable
from math import inf
from typing import Any


class _Lines(Exception):
    """Each argument is a line of the message, and is shown with its control characters spelt out.

    So a file's name can go into a message as it is: it cannot start a line or drive a terminal.
    """

    def __init__(self, *lines: object, message: str = "") -> None:
        super().__init__(*lines, *(message.split("\n") if message else ()))

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))

    @property
    def message(self) -> str:
        """A DataLoader sees this, and passes a worker's traceback as `message`, lines intact."""
        return str(self)


class LoaderError(_Lines):
    """Base of every error about data or arguments."""


class UsageError(LoaderError, ValueError):
    """An argument cannot work."""


class DataError(LoaderError):
    """A source or a dataset holds something that it should not."""


class StorageError(LoaderError):
    """A disk or a server failed."""


class MissingError(StorageError):
    """A file is not there."""


class NoDatasetError(MissingError, UsageError):
    """A path leads to no dataset, which is more often a slip than a fault worth retrying."""


class TimedOutError(StorageError, TimeoutError):
    """What was waited for did not come."""


class OutOfRangeError(UsageError, IndexError):
    """An index is past the end, which is also how Python learns where a sequence ends."""


class AbsentError(UsageError, AttributeError):
    """A batch lacks an attribute, so `hasattr` says False."""


class LoaderWarning(_Lines, UserWarning):
    """The work went on, but the result may not be what was meant."""


def warn(message: str) -> None:
    """Give a `LoaderWarning` that points at the user's line, however deep it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("loader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoaderWarning, stacklevel=level)


def check_int(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """Return `value` as an int, or raise a `UsageError` that gives the allowed range."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)  # Which also takes an element of an array or a tensor.
        if least <= number and (most is None or number <= most) and not isinstance(value, bool):
            return number
    allowed = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} must be a whole number {allowed}, not {value!r}.")


def check_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text such as "false" would count as True, so it is refused."""
    check_choice(name, value, (True, False))
    return bool(value)


def check_fraction(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must be a share from 0 to 1, such as 0.05, not {value!r}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < inf:
        raise UsageError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise a `UsageError` that lists the choices, unless `value` is among them."""
    choices = list(choices)
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def printable(text: object) -> str:
    """Spell out control characters, so that a file's name or text cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
