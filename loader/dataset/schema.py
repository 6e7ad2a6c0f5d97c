"""What each column of a table of positions is. All other code asks here rather than list names."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

HISTORY_LENGTH = 8  # how many boards a position keeps: the present one and seven before it

INDICES = ("uint8", "uint16")
SIGNED = ("int8", "int16", "int32", "int64")
FLOATS = ("float16", "float32", "float64")
NUMBERS = ("bool", *INDICES, "uint32", "uint64", *SIGNED, *FLOATS)


class Role(Enum):
    """Where a column goes when a batch is made."""

    INTERNAL = auto()  # nowhere by itself: it is raw history, or describes a ragged column
    LABEL = auto()  # to the field of `Batch` that has its name
    EXTRA = auto()  # to `Batch.extras`


class Identity(Enum):
    """How a column counts in a game's digest, and so in a build's id."""

    PLAY = auto()  # It also decides whether the game is held out.
    FACT = auto()  # such as a result, on which two records of one game may differ
    NONE = auto()


@dataclass(frozen=True)
class Column:
    """A column has one value, or one array of fixed shape, for each position, unless it is ragged.

    Attributes:
        dtypes: Those that it may be stored in.
        required: Whether every table has it, with a single value for each position.
        lengths: Makes it ragged. That column says how many entries each position has.
        holds_moves: Its values are moves, so they turn with the board.
        indexed_by: For a ragged column, the one that says which move each entry belongs to. It is
            served as (B, num_moves), with zeros for the other moves, and turns with the board.
        served_as: Its dtype in a batch. By default bool, int64 or float32, by its own kind.
    """

    role: Role = Role.EXTRA
    dtypes: tuple[str, ...] = NUMBERS
    identity: Identity = Identity.FACT
    required: bool = False
    lengths: str | None = None
    holds_moves: bool = False
    indexed_by: str | None = None
    served_as: str | None = None


COLUMNS = {
    "count": Column(Role.INTERNAL, INDICES, Identity.PLAY, required=True),
    "cells": Column(Role.INTERNAL, INDICES, Identity.PLAY, required=True, lengths="count"),
    "board": Column(Role.INTERNAL, ("uint8",), Identity.PLAY),
    "depth": Column(Role.INTERNAL, ("uint8",), required=True),
    "move": Column(Role.LABEL, INDICES, Identity.PLAY, required=True, holds_moves=True),
    "to_play": Column(Role.LABEL, SIGNED, Identity.PLAY, required=True),
    "outcome": Column(Role.LABEL, (*SIGNED, *FLOATS), required=True, served_as="float32"),
    "has_outcome": Column(Role.LABEL, ("bool",), required=True),
}
_PLAIN_EXTRA = Column()


@dataclass(frozen=True)
class ColumnType:
    """How one build, or one table, holds a column."""

    dtype: str
    shape: tuple[int, ...] = ()  # of one position's value
    constant: float | None = None  # if set, the value of all positions, and blocks omit it

    @staticmethod
    def of(values: np.ndarray) -> "ColumnType":
        constant = None if values.ndim else values.item()
        return ColumnType(values.dtype.name, values.shape[1:], constant)


ColumnTypes = Mapping[str, ColumnType]


def column(name: str) -> Column:
    """A column that is not listed above is a plain extra."""
    return COLUMNS.get(name, _PLAIN_EXTRA)


def served_dtype(name: str, stored: str) -> np.dtype:
    by_kind = {"b": "bool", "f": "float32"}.get(np.dtype(stored).kind, "int64")
    return np.dtype(column(name).served_as or by_kind)


def check_types(types: ColumnTypes) -> None:
    """Raise `ValueError` unless a table may have these columns."""
    needed = {name for name, described in COLUMNS.items() if described.required}
    for name, stored in types.items():
        described = column(name)
        needed.update(filter(None, (described.lengths, described.indexed_by)))
        single = described.required or described.lengths or described.holds_moves
        # Kernels walk through these, so they need a value for each position.
        walked = described.role is Role.INTERNAL or described.lengths or described.holds_moves
        constant = stored.constant is not None
        if (
            stored.dtype not in described.dtypes
            or (stored.shape and (single or constant))
            or (constant and walked)
            or not all(isinstance(length, int) and length > 0 for length in stored.shape)
        ):
            raise ValueError(f"the column {name} has the wrong type or shape")
    if missing := needed - types.keys():
        raise ValueError(f"the column {min(missing)} is missing")


def common_types(builds: list[ColumnTypes]) -> dict[str, ColumnType]:
    """The columns that all builds have in one shape, each in a type that holds all their values."""
    common = {}
    for name, first in builds[0].items():
        types = {build[name] for build in builds if name in build}
        if not all(name in build and build[name].shape == first.shape for build in builds):
            continue
        # NumPy would join uint64 with a signed type as float64. Its values are below 2**63.
        dtype = np.result_type(*(stored.dtype.replace("uint64", "int64") for stored in types))
        common[name] = first if len(types) == 1 else ColumnType(dtype.name, first.shape)
    return common
