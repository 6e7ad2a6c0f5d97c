"""`Positions`, the one table that readers make, shards store and feeds serve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import uint64

from loader.compiled import copy_items, kernel

CORE_COLUMNS = ("count", "depth", "move", "to_play", "outcome", "has_outcome")
_NOT_EXTRAS = frozenset((*CORE_COLUMNS, "board", "index", "mask", "symmetry"))
BOARDS = 8  # how many boards a position keeps: the present one and seven before it


@dataclass(frozen=True)
class Positions:
    """n positions as raw history and move; docs/format.md defines the columns.

    A column is (n, ...), or 0-dimensional when all positions share its value. Position i owns the
    next `count[i]` entries of `cells`.
    """

    columns: dict[str, np.ndarray]
    cells: np.ndarray  # uint8 or uint16 (sum of count,)

    def __len__(self) -> int:
        return len(self.columns["count"])

    def __getitem__(self, name: str) -> np.ndarray:
        """The column as (n, ...), even where it is held as a constant."""
        column = self.columns[name]
        return column if column.ndim else np.full(len(self), column)

    @cached_property
    def offsets(self) -> np.ndarray:
        """int64 (n + 1,): where each position's cells start."""
        return _offsets(self.columns["count"])

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes + sum(column.nbytes for column in self.columns.values())

    def with_columns(self, **columns: np.ndarray) -> Positions:
        return Positions(self.columns | columns, self.cells)

    def without(self, *names: str) -> Positions:
        return Positions({k: v for k, v in self.columns.items() if k not in names}, self.cells)

    def slice(self, start: int, stop: int) -> Positions:
        """A view of positions start to stop."""
        stop = min(stop, len(self))
        columns = {k: v[start:stop] if v.ndim else v for k, v in self.columns.items()}
        return Positions(columns, self.cells[self.offsets[start] : self.offsets[stop]])

    def take(self, rows: np.ndarray) -> Positions:
        """A copy of the given int64 (m,) rows, in that order."""
        # NumPy checks the bounds here, before the kernel trusts them.
        columns = {k: v.take(rows, axis=0) if v.ndim else v for k, v in self.columns.items()}
        return Positions(
            columns, _take_cells(self.cells, self.offsets.take(rows), columns["count"])
        )

    def take_runs(self, starts: np.ndarray, lengths: np.ndarray) -> Positions:
        """A copy of runs of consecutive rows, given as int64 (r,) each."""
        stops = self.offsets[starts + lengths]  # NumPy checks the bounds here.
        columns = {
            name: _take_runs(
                values.ravel(), starts * values[0].size, lengths * values[0].size
            ).reshape(-1, *values.shape[1:])
            if values.ndim
            else values
            for name, values in self.columns.items()
        }
        firsts = self.offsets[starts]
        return Positions(columns, _take_runs(self.cells, firsts, stops - firsts))

    @staticmethod
    def concat(tables: Sequence[Positions]) -> Positions:
        if len(tables) == 1:
            return tables[0]
        columns = {}
        for name, first in tables[0].columns.items():
            parts = [table.columns[name] for table in tables]
            if first.ndim == 0 and all(p is first or (not p.ndim and p == first) for p in parts):
                columns[name] = first
            else:
                columns[name] = np.concatenate([table[name] for table in tables])
        return Positions(columns, np.concatenate([table.cells for table in tables]))


def index_dtype(count: int) -> type[np.unsignedinteger]:
    """The narrowest dtype for numbers from 0 to `count`."""
    return np.uint8 if count < 256 else np.uint16


def extra_columns(table: Positions) -> list[str]:
    """The columns that reach users in `Batch.extras`."""
    return [name for name in table.columns if name not in _NOT_EXTRAS]


@kernel
def group_rows(group: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Counting sort of (n,) values in range(groups).

    Returns int64 `rows` (n,) and `bounds` (groups + 1,): group g is rows[bounds[g]:bounds[g + 1]].
    """
    bounds = np.zeros(groups + 1, np.int64)
    for g in group:
        bounds[uint64(g + 1)] += 1
    bounds = np.cumsum(bounds)
    free = bounds[:-1].copy()
    rows = np.empty(len(group), np.int64)
    for row, g in enumerate(group):
        rows[uint64(free[uint64(g)])] = row
        free[uint64(g)] += 1
    return rows, bounds


@kernel
def _offsets(count: np.ndarray) -> np.ndarray:
    offsets = np.empty(len(count) + 1, np.int64)
    total = offsets[0] = 0
    for i in range(len(count)):
        total += np.int64(count[i])  # type: ignore[assignment]
        offsets[i + 1] = total
    return offsets


@kernel
def _take_runs(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    taken, end = np.empty(lengths.sum(), values.dtype), 0
    for run in range(len(starts)):
        copy_items(taken, end, values, starts[run], lengths[run])
        end += lengths[run]
    return taken


_STRIDE = 32


@kernel
def _take_cells(cells: np.ndarray, starts: np.ndarray, count: np.ndarray) -> np.ndarray:
    total = np.int64(count.sum())
    taken = np.empty(total + _STRIDE, cells.dtype)
    end = 0
    for i in range(len(starts)):
        start, length = starts[i], np.int64(count[i])
        # Copying a fixed stride is one instruction and no guess for the branch predictor; the
        # next position overwrites the excess.
        if length <= _STRIDE and start + _STRIDE <= len(cells):
            copy_items(taken, end, cells, start, _STRIDE)
        else:
            copy_items(taken, end, cells, start, length)
        end += int(length)
    return taken[:total]
