"""`Positions`, the one table that readers make, shards store and feeds serve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy import uint64

from loader.compiled import MOST_EXCESS, copy_short, helper, kernel
from loader.table.schema import (
    POLICY_TOTAL,
    ColumnType,
    ColumnTypes,
    Role,
    column,
    flag_of,
    is_flag,
    joined_dtype,
    joined_types,
)
from loader.table.whole_numbers import converted

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Positions:
    """n positions as raw history and move; `schema` says what the columns are.

    A column is (n, ...), or 0-dimensional when all positions share its value. A ragged column is
    all positions' entries, end to end. `scratch` holds (n, ...) arrays that some step needs to keep
    with the rows, such as a sort key. They are never stored, and their names are apart from the
    columns', so an extra may have any name.
    """

    columns: Arrays
    scratch: Arrays = field(default_factory=dict)
    _offsets: Arrays = field(default_factory=dict, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.columns["count"])

    def __getitem__(self, name: str) -> np.ndarray:
        """The column as an array, even where it is held as a constant."""
        values = self.columns[name]
        return values if values.ndim else np.full(len(self), values)

    @property
    def types(self) -> dict[str, ColumnType]:
        return {name: ColumnType.of(values) for name, values in sorted(self.columns.items())}

    @property
    def extras(self) -> list[str]:
        """The columns that reach users in `Batch.extras`."""
        return [name for name in self.columns if column(name).role is Role.EXTRA]

    def offsets(self, lengths: str = "count") -> np.ndarray:
        """int64 (n + 1,): where each position starts in the ragged columns with these lengths."""
        if lengths not in self._offsets:
            self._offsets[lengths] = _running_total(self.columns[lengths])
        return self._offsets[lengths]

    def with_columns(self, **columns: np.ndarray) -> Positions:
        return self._with(self.columns | columns)

    def without(self, *names: str) -> Positions:
        return self._with({name: v for name, v in self.columns.items() if name not in names})

    def with_scratch(self, **scratch: np.ndarray) -> Positions:
        return Positions(self.columns, self.scratch | scratch)

    def keep_scratch(self, *names: str) -> Positions:
        """Drop all other scratch columns."""
        return Positions(self.columns, {name: self.scratch[name] for name in names})

    def astype(self, types: ColumnTypes) -> Positions:
        """With just these columns: converted where they are held otherwise, filled where absent."""
        columns = {}
        for name, wanted in types.items():
            values = self.columns[name] if name in self.columns else self._filler(name)
            values = converted(name, values, wanted.dtype)
            if wanted.constant is None and not values.ndim:
                values = np.full((len(self), *wanted.shape), values)
            columns[name] = values
        return self._with(columns)

    def _with(self, columns: Arrays) -> Positions:
        """The same positions with these columns, and with the cached offsets that still hold."""
        table = Positions(columns, self.scratch)
        for lengths, offsets in self._offsets.copy().items():
            if columns.get(lengths) is self.columns[lengths]:
                table._offsets[lengths] = offsets
        return table

    def _filler(self, name: str) -> np.ndarray:
        """The values that these positions get in a column that they lack."""
        if (stand_in := column(name).stand_in) and stand_in in self.columns:
            return self.columns[stand_in]
        if is_flag(name):
            return np.array(name in map(flag_of, self.columns))
        if name in ("policy_count", "policy_moves", "policy"):
            return self._policy_of_labels()[name]
        return np.empty(0) if column(name).lengths else np.array(column(name).filler)

    def _policy_of_labels(self) -> Arrays:
        """Without a search, all of a policy is on the label. With no label, it has no entry."""
        count, moves = np.array(1), self["move"]
        if "has_move" in self.columns:
            count, moves = self["has_move"], moves[self["has_move"]]
        policy = np.full(len(moves), POLICY_TOTAL, np.uint16)
        return {"policy_count": count, "policy_moves": moves, "policy": policy}

    def slice(self, start: int, stop: int) -> Positions:
        """A view of positions start to stop."""
        stop, columns = min(stop, len(self)), {}
        for name, values in self.columns.items():
            if lengths := column(name).lengths:
                offsets = self.offsets(lengths)
                columns[name] = values[offsets[start] : offsets[stop]]
            else:
                columns[name] = values[start:stop] if values.ndim else values
        return Positions(columns, {name: v[start:stop] for name, v in self.scratch.items()})

    def take(self, rows: np.ndarray) -> Positions:
        """A copy of the given int64 (m,) rows, in that order."""
        ragged = {name: lengths for name in self.columns if (lengths := column(name).lengths)}
        # NumPy checks the bounds here, before the kernel trusts them.
        columns = {
            name: values.take(rows, axis=0) if values.ndim and name not in ragged else values
            for name, values in self.columns.items()
        }
        for name, lengths in ragged.items():
            values = np.ascontiguousarray(columns[name])
            old, new = self.offsets(lengths)[:-1].take(rows), _running_total(columns[lengths])
            taken = _entries(values.ctypes.data, values.itemsize, old, new)
            columns[name] = taken.view(values.dtype)
        return Positions(columns, {name: v.take(rows, axis=0) for name, v in self.scratch.items()})

    @staticmethod
    def concat(tables: Sequence[Positions]) -> Positions:
        if len(tables) == 1:
            return tables[0]
        shapes = [{name: v.shape[1:] for name, v in table.columns.items()} for table in tables]
        if any(each != shapes[0] for each in shapes):
            types = joined_types(table.types for table in tables)
            tables = [table.astype(types) for table in tables]
        columns = {}
        for name, first in tables[0].columns.items():
            parts = [table.columns[name] for table in tables]
            if first.ndim == 0 and all(p is first or (not p.ndim and p == first) for p in parts):
                columns[name] = first
            else:
                columns[name] = _end_to_end(name, [table[name] for table in tables])
        scratch = {
            name: np.concatenate([table.scratch[name] for table in tables])
            for name in tables[0].scratch
        }
        return Positions(columns, scratch)


def _end_to_end(name: str, parts: list[np.ndarray]) -> np.ndarray:
    dtypes = {part.dtype for part in parts}
    if len(dtypes) > 1:
        dtype = joined_dtype(each.name for each in dtypes)
        parts = [converted(name, part, dtype) for part in parts]
    return np.concatenate(parts)


def index_dtype(count: int) -> type[np.unsignedinteger]:
    """The narrowest dtype for numbers from 0 to `count`."""
    if count < 1 << 8:
        return np.uint8
    return np.uint16 if count < 1 << 16 else np.uint32


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """int64 (n,): where each of n pieces starts, if they lie end to end from 0."""
    starts: np.ndarray = np.cumsum(sizes, dtype=np.int64) - sizes
    return starts


def as_words(values: np.ndarray) -> np.ndarray:
    """The same bytes as unsigned integers, so that a kernel which only copies serves any dtype."""
    return values.view(f"u{values.itemsize}")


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
def _running_total(lengths: np.ndarray) -> np.ndarray:
    offsets = np.empty(len(lengths) + 1, np.int64)
    sum_up(offsets, lengths)
    return offsets


@helper
def sum_up(offsets: np.ndarray, lengths: np.ndarray) -> int:
    """Fill (n + 1,) `offsets` from 0 on with the running total of (n,) `lengths`, and return it."""
    total = offsets[0] = 0
    for i in range(len(lengths)):
        total += np.int64(lengths[i])  # type: ignore[assignment]
        offsets[i + 1] = total
    return total


@kernel
def _entries(address: int, width: int, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The uint8 bytes of m rows of the ragged column at `address`, whose entries have `width`.

    Args:
        starts: int64 (m,): where each row starts in the column.
        offsets: int64 (m + 1,): where each row starts in the result.
    """
    total = offsets[-1] * width
    taken, usual = np.empty(total + MOST_EXCESS, np.uint8), total // max(len(starts), 1)
    for i in range(len(starts)):
        at, count = offsets[i] * width, (offsets[i + 1] - offsets[i]) * width
        copy_short(taken.ctypes.data + at, address + starts[i] * width, count, usual)
    return taken[:total]
