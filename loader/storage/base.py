"""`ReadablePath`: a file or folder on any store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Self, TypeVar

from loader.errors import MissingError, StorageError, UsageError

T = TypeVar("T")

PARTIAL = ".board-loader-partial"  # the ending of a file that is still being written


class NoConditionalWrites(StorageError):
    """The disk or store cannot create a file only if it is absent."""


class Listed(NamedTuple):
    path: str
    size: int
    identity: str  # as `WritablePath.identity` gives it


class ReadablePath(ABC):
    """Picklable and safe across `fork`. Every fault is a `StorageError` that names the file."""

    path: str

    @abstractmethod
    def at(self, path: str) -> Self:
        """Another path on the same store."""

    @abstractmethod
    def read(self) -> bytes:
        """The whole file."""

    @abstractmethod
    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Up to `length` bytes, and the size of the whole file."""

    def recheck(self, read: Callable[[], T]) -> T:
        """Call `read`, which reads this file and raises a `DataError` if it is damaged.

        A remote store calls it a few times, since the damage may have been done on the way.
        """
        return read()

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
        """Every file below whose name is wanted, in any order."""

    @abstractmethod
    def read_source(self, size: int) -> bytes:
        """The whole file, which was listed with this size. Raises if it changes, or has changed."""

    @abstractmethod
    def open_source(self, size: int) -> BinaryIO:
        """As `read_source`, but a seekable stream, in which every read is of the same version."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Write a file that nothing refers to yet, making its folders."""

    @abstractmethod
    def replace(self, data: bytes) -> None:
        """Write so that readers see the old content or the new, and nothing else."""

    @abstractmethod
    def create(self, data: bytes) -> bool:
        """Write the file, whole and at once, unless it exists. True if this call made it.

        Of several processes that race, one gets True. Raises `NoConditionalWrites` where the
        store cannot promise that.
        """

    @abstractmethod
    def move_to(self, target: WritablePath) -> None:
        """Replace `target`, on the same store, with this file, so that readers see one of the two.

        Raises `MissingError` if this file is gone, and leaves `target` as it is.
        """

    @abstractmethod
    def delete(self) -> None:
        """Delete the file, if it is there."""

    @abstractmethod
    def prune(self) -> None:
        """Delete the folder, if it is there and empty."""

    def exists(self) -> bool:
        try:
            self.size()
        except MissingError:
            return False
        return True

    def identity(self) -> str:
        """Equal for any two paths that lead to the same file."""
        return str(self)


def require_writable(location: ReadablePath, role: str) -> WritablePath:
    if not isinstance(location, WritablePath):
        raise UsageError(
            f"{location} cannot be {role}, since a web server can be neither listed nor written. "
            "Use a path on a disk, or an s3:// or gs:// URL."
        )
    return location
