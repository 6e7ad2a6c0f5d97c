"""Tables parked on disk, so that memory stays bounded."""

import io
import os
import tempfile
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from loader.errors import StorageError
from loader.positions import Positions


@dataclass(frozen=True)
class Parked:
    offset: int
    names: tuple[str, ...] | None  # a table's columns, or None for a bare array


class Spool:
    """A temporary file with no name, which therefore outlives no process, however that ends."""

    _file: io.FileIO | None = None  # opened on first use, since most spools are never needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def put(self, value: Positions | np.ndarray) -> Parked:
        if isinstance(value, Positions):
            names, arrays = tuple(value.columns), [value.cells, *value.columns.values()]
        else:
            names, arrays = None, [value]
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            parked = Parked(self._file.seek(0, os.SEEK_END), names)
            for array in arrays:
                np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            raise _fault(error) from error
        return parked

    def get(self, parked: Parked) -> Any:
        """What was put."""
        assert self._file
        try:
            self._file.seek(parked.offset)
            first = np.load(self._file, allow_pickle=False)
            columns = {name: np.load(self._file, allow_pickle=False) for name in parked.names or ()}
        except (OSError, ValueError, EOFError) as error:
            raise _fault(error) from error
        return first if parked.names is None else Positions(columns, first)


def _fault(error: Exception) -> StorageError:
    return StorageError(
        f"{tempfile.gettempdir()}: cannot keep temporary data ({error}). "
        "Free some space there, or point TMPDIR at a larger disk."
    )
