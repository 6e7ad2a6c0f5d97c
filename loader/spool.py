"""Tables kept in a temporary file, so that memory stays bounded."""

import contextlib
import mmap
import os
import pickle
import tempfile
from typing import IO, Any, Self

from loader.errors import StorageError


class Spool:
    """A temporary file with no name, which therefore outlives no process, however that ends.

    Only this process writes to it, so it is safe to unpickle.
    """

    _file: IO[bytes] | None = None  # opened on first use, since most spools are never needed

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # of each value, by its offset
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Closing retries a write that `put` has reported.
                self._file.close()

    def put(self, value: Any) -> int:
        """Keep a table or an array, and return its offset in the file."""
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, protocol=5)  # This protocol does not copy arrays.
            self._file.flush()
            self._ends[offset] = self._file.tell()
        except OSError as error:
            raise _fault(error) from error
        return offset

    def get(self, offset: int) -> Any:
        """The value that `put` returned this offset for."""
        assert self._file
        try:
            self._file.seek(offset)
            return pickle.load(self._file)
        except OSError as error:
            raise _fault(error) from error

    def discard(self, offset: int) -> None:
        """Give back the space of a value, where the system can make holes in a file."""
        if not self._file or self._file.closed or os.getpid() != self._process:
            return  # A forked child shares the file, and its parent may still need the value.
        # Only whole pages, since the others are shared with its neighbours.
        start, end = offset + -offset % mmap.PAGESIZE, self._ends.pop(offset)
        length = end - end % mmap.PAGESIZE - start
        if length > 0 and hasattr(mmap, "MADV_REMOVE"):
            with (
                contextlib.suppress(OSError),
                mmap.mmap(self._file.fileno(), length, offset=start) as pages,
            ):
                pages.madvise(mmap.MADV_REMOVE)


def _fault(error: OSError) -> StorageError:
    return StorageError(
        f"{tempfile.gettempdir()}: cannot keep temporary data ({error}). "
        "Free some space there, or point TMPDIR at a larger disk."
    )
