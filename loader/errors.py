"""The errors and warnings that users meet. Each says where, what, and how to mend it."""

import contextlib
import inspect
import numbers
import operator
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

# After "://", a login ends at the last "@" before the path. A password may hold a "/" or a space
# that should have been escaped. It then shows by the ":" before it, which no port follows.
_LOGIN = re.compile(
    r"(?P<kept>://|https?:/)([^/?#\s]*@|[^/?#\s:\[]*:(?!\d*([/?#\s'\",.:)]|$))[^@]*@)", re.I
)
_QUERY = re.compile(r"(?P<kept>https?:/[^?#\s]*)[?#][^\s\"]*?(?=[',.:)\]}]*([\s\"]|$))", re.I)


class _Lines(Exception):
    """An exception whose arguments are the lines of its message.

    Control characters in a line are shown as escapes. A file's name can therefore go into a message
    as it is, without being able to start a new line or to send commands to a terminal. So can a
    URL, whose secrets are left out.
    """

    def __init__(self, *lines: object, message: str = "") -> None:
        if message:
            lines += tuple(message.split("\n"))
        super().__init__(*map(without_secrets, lines))

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))

    @property
    def message(self) -> str:
        """The whole message, as `str` gives it.

        A DataLoader raises a worker's error again with the traceback as its text. If the class has
        this attribute, it passes that text as `message=`, which keeps the traceback's line breaks.
        """
        return str(self)


class LoaderError(_Lines):
    """The base class of every error about data or arguments.

    Args:
        lines: The lines of the message. Control characters in them are shown as escapes.
        message: Further lines, as one text with line breaks.

    Attributes:
        message: The whole message, as `str(error)` gives it.

    Example:
        >>> try:
        ...     loader.Feed("no/such/folder", 256)
        ... except loader.LoaderError as error:
        ...     print("no/such/folder" in error.message)
        True
    """


class UsageError(LoaderError, ValueError):
    """An argument cannot work. It is also a `ValueError`, and a command exits with code 2.

    Example:
        >>> try:
        ...     loader.Feed("data/shards", batch_size=0)
        ... except loader.UsageError as error:
        ...     print(error)
        batch_size must be a whole number of 1 or more, not 0.
    """


class DataError(LoaderError):
    """A source or a dataset is malformed or damaged. A command exits with code 3.

    Example:
        >>> try:
        ...     loader.collate([{"__key__": "17", "history.npy": b"not an array"}])
        ... except loader.DataError as error:
        ...     print(error)
        Record 17 of the pipeline is damaged: ...
    """


class StorageError(LoaderError):
    """A disk, a server or a cluster failed, or a file is missing. A command exits with code 4.

    Example:
        >>> import os
        >>> data = loader.Dataset("data/shards")
        >>> os.remove(data.shards[0])
        >>> try:
        ...     data[0]
        ... except loader.StorageError as error:
        ...     print("train-000000.tar" in error.message)
        True
    """


class MissingError(StorageError):
    """A file is not there."""


class HiddenError(MissingError):
    """A file is taken to be missing, on a store that answers alike for one that is forbidden."""


class DeniedError(StorageError):
    """A store does not allow a request."""


class NoDatasetError(MissingError, UsageError):
    """A path leads to no dataset. It is a `UsageError` too, since the path is usually mistyped."""


class TimedOutError(StorageError, TimeoutError):
    """A wait, such as that for new positions, reached its timeout."""


class LostFileError(DataError):
    """A manifest or a file of a dataset's log is missing or damaged."""


class RenumberedError(DataError):
    """A repair has changed which positions have which indices, since the dataset was opened."""


class PrunedError(UsageError):
    """A commit or a position that is needed has been deleted by a prune."""


class OutOfRangeError(UsageError, IndexError):
    """An index is out of range. It is an `IndexError` too, so that iterating a sequence ends."""


class AbsentError(UsageError, AttributeError):
    """A batch lacks an attribute. It is an `AttributeError` too, so that `hasattr` works."""


class LoaderWarning(_Lines, UserWarning):
    """The work went on, but the result may not be what you meant.

    Example:
        >>> import warnings
        >>> feed = loader.Feed("data/shards", batch_size=1_000_000, drop_last=True)
        >>> with warnings.catch_warnings(action="error", category=loader.LoaderWarning):
        ...     list(feed)
        Traceback (most recent call last):
        loader.errors.LoaderWarning: drop_last leaves no step...
    """


def warn(message: str) -> None:
    """Give a `LoaderWarning` that points at the user's line, however deep it arises."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("loader."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, LoaderWarning, stacklevel=level)


def check_int(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """Return `value` as an int, or raise a `UsageError` that gives the allowed range."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)  # This also takes an element of an array or a tensor.
        if least <= number and (most is None or number <= most) and not isinstance(value, bool):
            return number
    allowed = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} must be a whole number {allowed}, not {value!r}.")


def check_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text such as "false" would count as True, so it is refused."""
    check_choice(name, value, (True, False))
    return bool(value)


def is_number(value: Any) -> bool:
    """Whether it is a real number and no bool. It may be too large to become a float."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_fraction(name: str, value: float) -> float:
    """Return `value` as a float, or raise a `UsageError` unless it is from 0 to 1."""
    if not (is_number(value) and 0 <= value <= 1):
        raise UsageError(f"{name} must be a share from 0 to 1, such as 0.05, not {value!r:.60}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a `UsageError` unless it is positive and finite."""
    if not (is_number(value) and 0 < value <= sys.float_info.max):
        raise UsageError(f"{name} must be a positive number, not {value!r:.60}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise a `UsageError` that lists the choices, unless `value` is among them."""
    choices = list(choices)
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def without_secrets(text: object) -> str:
    """Take the login out of each URL in a text, and the query out of each web server's."""
    return _QUERY.sub(r"\g<kept>", _LOGIN.sub(r"\g<kept>", str(text)))


def printable(text: object) -> str:
    """Make a text safe to show: no URL has its secrets, and no character commands a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_secrets(text))
