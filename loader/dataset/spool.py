"""Tables kept in a temporary file, so that memory stays bounded."""

import functools
import io
import os
import tempfile
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from loader.dataset.table import Positions
from loader.errors import StorageError


@dataclass(frozen=True)
class SpoolEntry:
    offset: int
    columns: tuple[str, ...] = ()  # none for a bare array
    scratch: tuple[str, ...] = ()


class Spool:
    """A temporary file with no name, which therefore outlives no process, however that ends."""

    _file: io.FileIO | None = None  # opened on first use, since most spools are never needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def put(self, value: Positions | np.ndarray) -> SpoolEntry:
        if isinstance(value, Positions):
            columns, scratch = tuple(value.columns), tuple(value.scratch)
            arrays = [*value.columns.values(), *value.scratch.values()]
        else:
            columns = scratch = ()
            arrays = [value]
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            entry = SpoolEntry(self._file.seek(0, os.SEEK_END), columns, scratch)
            for array in arrays:
                np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            raise _fault(error) from error
        return entry

    def get(self, entry: SpoolEntry) -> Any:
        """The table or array that `put` returned this entry for."""
        assert self._file
        try:
            self._file.seek(entry.offset)
            load = functools.partial(np.load, self._file, allow_pickle=False)
            if not entry.columns:
                return load()
            columns = {name: load() for name in entry.columns}
            return Positions(columns, {name: load() for name in entry.scratch})
        except (OSError, ValueError, EOFError) as error:
            raise _fault(error) from error


def _fault(error: Exception) -> StorageError:
    return StorageError(
        f"{tempfile.gettempdir()}: cannot keep temporary data ({error}). "
        "Free some space there, or point TMPDIR at a larger disk."
    )
