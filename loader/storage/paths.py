"""The interface that every store implements: `ReadablePath`, and `WritablePath` on top of it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from typing import BinaryIO, NamedTuple, Self, TypeVar

from loader.errors import HiddenError, MissingError, StorageError, UsageError, warn
from loader.storage.retries import QUIET_SECONDS
from loader.threads import stop_event

T = TypeVar("T")

PARTIAL = ".board-loader-partial"  # the ending of a file that is still being written
# How long a cache may go on saying that a new file is absent. By default, gcsfuse does so for five
# seconds and CloudFront for ten.
CACHE_SECONDS = 30.0


class NoConditionalWrites(StorageError):
    """The disk or store cannot create a file only if it is absent."""


class Listed(NamedTuple):
    """A file that `WritablePath.walk` found."""

    path: str
    size: int
    identity: str  # equal for any two paths that lead to the same file


class ReadablePath(ABC):
    """A file or folder on a disk, an object store or a web server.

    It can be used after a `fork`, and pickled as far as `Secret` allows. Its text holds no secret.
    Every fault is a `StorageError` that names the file.
    """

    path: str

    @abstractmethod
    def at(self, path: str) -> Self:
        """Return another path on the same store, with the same options."""

    @abstractmethod
    def read(self) -> bytes:
        """Return the whole file."""

    @abstractmethod
    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return up to `length` bytes from `offset` on, and the size of the whole file."""

    @property
    def web_host(self) -> Hashable:
        """A value that is equal for all paths on one web server, and None on any other store."""
        return None

    def recheck(self, read: Callable[[], T]) -> T:
        """Call `read`, which reads this file and raises a `DataError` if it is damaged.

        A remote store then tries again a few times, since the damage may have happened in transit.
        """
        return read()

    def when_visible(self, read: Callable[[], T]) -> T:
        """Call `read`, which reads this file, when the file is known to have been written.

        If it raises a `MissingError`, it is called again for as long as a cache may be the cause.
        """
        first_miss, has_warned = None, False
        while True:
            try:
                return read()
            except MissingError:
                now = time.monotonic()
                first_miss = first_miss or now
                waited = now - first_miss
                if waited >= CACHE_SECONDS or self._is_surely_absent():
                    raise
            if waited >= QUIET_SECONDS and not has_warned:
                has_warned = True
                warn(
                    f"{self} is not found. In case a cache is the cause, it is looked for again "
                    f"for up to {CACHE_SECONDS:g} s."
                )
            if stop_event().wait(min(0.05 + waited / 2, 2, CACHE_SECONDS - waited)):
                raise CancelledError

    def _is_surely_absent(self) -> bool:
        """Whether a listing that cannot be stale shows that there is no such file."""
        return False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.path.rstrip('/')}/{name}")


class WritablePath(ReadablePath):
    """A location on a store that can also be listed and written."""

    @abstractmethod
    def size(self) -> int | None:
        """The file's size, or None for a folder. Raises `MissingError` where there is neither."""

    @abstractmethod
    def walk(self, wanted: Callable[[str], bool] = bool) -> Iterator[Listed]:
        """Yield every file below this folder whose name `wanted` accepts, in any order."""

    @abstractmethod
    def names(self, prefix: str = "") -> Iterator[str]:
        """Yield the name of each file and folder directly in this one that starts with `prefix`."""

    @abstractmethod
    def read_source(self, size: int) -> bytes:
        """Return the whole of a source file, which had `size` bytes when it was listed.

        Raises a `StorageError` if it now has another size, or changes during the read.
        """

    @abstractmethod
    def open_source(self, size: int) -> BinaryIO:
        """Like `read_source`, but return a seekable stream, which raises if the file changes."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Write a file that nothing refers to yet, making its folders."""

    @abstractmethod
    def replace(self, data: bytes) -> None:
        """Write the file atomically: a reader sees either the old content or the new."""

    @abstractmethod
    def try_replace(self, data: bytes) -> bool:
        """`replace` for a file that is not worth waiting for. Return False if one attempt fails.

        After a power cut, the file may be as it was before, or empty.
        """

    @abstractmethod
    def create(self, data: bytes) -> bool:
        """Write the file atomically, unless it exists. Return True if this call made it.

        If several processes race, exactly one gets True. Raises `NoConditionalWrites` where the
        store cannot promise that.
        """

    @abstractmethod
    def move_to(self, target: WritablePath) -> None:
        """Move this file over `target`, on the same store. Readers see its old content or the new.

        Raises `MissingError` if this file is gone, and leaves `target` as it is.
        """

    @abstractmethod
    def delete(self) -> None:
        """Delete the file, if it is there."""

    @abstractmethod
    def prune(self) -> None:
        """Delete the folder, if it is there and empty."""

    def erase(self) -> None:
        """`delete`, and free the space even on a store that would keep the file as an old version.

        A version that an earlier `delete` left under this name stays.
        """
        self.delete()

    def check_deletable(self) -> None:
        """Raise a `DeniedError` if a file could be written here, but not deleted again."""
        # On a disk, the two take the same permission.

    def exists(self) -> bool:
        try:
            self.size()
        except MissingError:
            return False
        return True

    def identity(self) -> str:
        """Return a text that is equal for any two paths that lead to the same file."""
        return str(self)


def absence(error: MissingError | None) -> str:
    """What can truly be said of the file for which this error was raised."""
    return "is missing or may not be read" if isinstance(error, HiddenError) else "is missing"


def require_writable(location: ReadablePath, role: str) -> WritablePath:
    """Return `location` if it is writable. `role`, such as "a destination", goes in the error."""
    if not isinstance(location, WritablePath):
        raise UsageError(
            f"{location} cannot be {role}, since a web server can be neither listed nor written. "
            "Use a path on a disk, or an s3:// or gs:// URL."
        )
    return location
