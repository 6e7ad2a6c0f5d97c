"""Tables as they wait between two tasks: packed, if their shards will be."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loader.dataset import packing
from loader.table.positions import Arrays, Positions


class _Frame(NamedTuple):
    """A packed array. Its numbers' first bytes come first, and so on, which packs far better."""

    data: np.ndarray  # uint8, since neither Ray nor pickle copies an array
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class Parcel:
    """A table of which some arrays are packed."""

    columns: dict[str, np.ndarray | _Frame]
    scratch: dict[str, np.ndarray | _Frame]


def packed(value: Any) -> Any:
    """A task's output in the form in which it waits."""
    if not (isinstance(value, Positions) and (names := packing.packed_columns(value.types))):
        return value
    return Parcel(
        {name: _packed(v) if name in names else v for name, v in value.columns.items()},
        {name: _packed(v) for name, v in value.scratch.items()},
    )


def unpacked(value: Any) -> Any:
    """The inverse of `packed`."""
    if not isinstance(value, Parcel):
        return value
    return Positions(
        {name: _unpacked(v) for name, v in value.columns.items()},
        {name: _unpacked(v) for name, v in value.scratch.items()},
    )


def size_of(value: Positions | Parcel | np.ndarray) -> int:
    """The bytes of a task's output, in either form."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    return sum(v.nbytes for v in (*value.columns.values(), *value.scratch.values()))


def joined(tables: Iterable[Positions], positions: int) -> Positions:
    """`Positions.concat` for tables of equal types, of which only one is in memory at a time.

    `positions` is how many they have in all.
    """
    columns, scratch = _Filling(positions), _Filling(positions)
    for table in tables:
        columns.add(table.columns)
        scratch.add(table.scratch)
    return Positions(columns.arrays(), scratch.arrays())


class _Filling:
    """Arrays by name, to the ends of which others are copied. A constant stays as it first came."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._arrays: Arrays = {}
        self._ends: dict[str, int] = {}

    def add(self, arrays: Arrays) -> None:
        for name, values in arrays.items():
            if not values.ndim:
                if self._arrays.setdefault(name, values).tobytes() != values.tobytes():
                    raise AssertionError(f"the tables differ in the constant {name}")
                continue
            if name not in self._arrays:
                self._arrays[name] = np.empty((self._rows, *values.shape[1:]), values.dtype)
            whole, start = self._arrays[name], self._ends.get(name, 0)
            self._ends[name] = end = start + len(values)
            if end > len(whole):  # It is ragged. A large array grows in place, with no copy.
                whole.resize(end, refcheck=False)
            np.copyto(whole[start:end], values, casting="no")

    def arrays(self) -> Arrays:
        return self._arrays | {name: self._arrays[name][:end] for name, end in self._ends.items()}


def _packed(values: np.ndarray) -> np.ndarray | _Frame:
    if not (values.ndim and values.size):
        return values
    planes = np.ascontiguousarray(values).view(np.uint8).reshape(-1, values.itemsize).T
    frame = packing.pack_repeats(np.ascontiguousarray(planes).data)
    return _Frame(np.frombuffer(frame, np.uint8), values.dtype, values.shape)


def _unpacked(held: np.ndarray | _Frame) -> np.ndarray:
    if not isinstance(held, _Frame):
        return held
    width, count = held.dtype.itemsize, math.prod(held.shape)
    planes = packing.unpack(held.data.data, width * count).reshape(width, count)
    values = planes if width == 1 else np.stack(list(planes), axis=1)
    return values.view(held.dtype).reshape(held.shape)
