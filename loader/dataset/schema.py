"""What each column of a table of positions is. All other code asks here rather than list names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from loader.errors import UsageError

HISTORY_LENGTH = 8  # how many boards a position keeps: the present one and seven before it
POLICY_TOTAL = 1 << 15  # A policy is stored as whole numbers with this sum.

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
        move_bits: It has one bit for each move, lowest first. It is served as bool (B, num_moves),
            and turns with the board.
        served_as: Its dtype in a batch. By default bool, int64 or float32, by its own kind.
        scale: What a stored value of 1 is worth, in a column that is indexed by another.
        filler: Its value for positions from a source that lacks it.
    """

    role: Role = Role.EXTRA
    dtypes: tuple[str, ...] = NUMBERS
    identity: Identity = Identity.FACT
    required: bool = False
    lengths: str | None = None
    holds_moves: bool = False
    indexed_by: str | None = None
    move_bits: bool = False
    served_as: str | None = None
    scale: float = 1
    filler: float = 0


COLUMNS = {
    "count": Column(Role.INTERNAL, INDICES, Identity.PLAY, required=True),
    "cells": Column(Role.INTERNAL, INDICES, Identity.PLAY, required=True, lengths="count"),
    "board": Column(Role.INTERNAL, ("uint8",), Identity.PLAY),
    "depth": Column(Role.INTERNAL, ("uint8",), required=True),
    "move": Column(Role.LABEL, INDICES, Identity.PLAY, required=True, holds_moves=True),
    "to_play": Column(Role.LABEL, SIGNED, Identity.PLAY, required=True),
    "outcome": Column(Role.LABEL, (*SIGNED, *FLOATS), required=True, served_as="float32"),
    "has_outcome": Column(Role.LABEL, ("bool",), required=True),
    "policy_count": Column(Role.INTERNAL, INDICES),
    "policy_moves": Column(Role.INTERNAL, INDICES, lengths="policy_count", holds_moves=True),
    "policy": Column(
        dtypes=("uint16",),
        lengths="policy_count",
        indexed_by="policy_moves",
        served_as="float32",
        scale=1 / POLICY_TOTAL,
    ),
    "weight": Column(dtypes=FLOATS, filler=1),
    "legal": Column(dtypes=("uint8",), identity=Identity.NONE, move_bits=True, served_as="bool"),
}
FLAG = "has_"  # has_X says for which positions the column X is known.
TARGETS = ("policy", "has_policy", "value", "has_value", "weight")  # what a search adds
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
            or (constant and (walked or described.move_bits))
            or not all(isinstance(length, int) and length > 0 for length in stored.shape)
        ):
            raise ValueError(f"the column {name} has the wrong type or shape")
    if missing := needed - types.keys():
        raise ValueError(f"the column {min(missing)} is missing")


def joined_types(parts: Iterable[ColumnTypes]) -> dict[str, ColumnType]:
    """Types that hold all columns of all parts, for `Positions.astype` to convert each part to.

    An extra that only some parts have is filled in for the others, and gets a flag.
    """
    distinct = [dict(items) for items in {tuple(part.items()) for part in parts}]
    names = {name for part in distinct for name in part}
    partial = {name for name in names if not all(name in part for part in distinct)}
    extras = (name for name in partial if column(name).role is Role.EXTRA)
    flags = {FLAG + name for name in extras if not name.startswith(FLAG)}
    joined = {}
    for name in sorted(names | flags):
        types = {part[name] for part in distinct if name in part} or {ColumnType("bool")}
        if len(shapes := {held.shape for held in types}) > 1:
            raise UsageError(
                f"The column {name} has the shapes {sorted(shapes)} in different parts of the "
                "data, so those cannot be used together."
            )
        if len(types) == 1 and name not in partial and name not in flags:
            joined[name] = types.pop()
        else:
            # NumPy would join uint64 with a signed type as float64. Its values are below 2**63.
            dtype = np.result_type(*(held.dtype.replace("uint64", "int64") for held in types))
            joined[name] = ColumnType(dtype.name, shapes.pop())
    return joined
