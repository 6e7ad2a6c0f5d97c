"""Tables kept in a temporary file, so that memory stays bounded."""

import contextlib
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


def _fault(error: OSError) -> StorageError:
    return StorageError(
        f"{tempfile.gettempdir()}: cannot keep temporary data ({error}). "
        "Free some space there, or point TMPDIR at a larger disk."
    )
