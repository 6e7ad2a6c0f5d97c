"""What each column of a table of positions is. All other code asks here rather than list names."""

import base64
import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from loader.errors import UsageError

HISTORY_LENGTH = 8  # how many boards a position keeps: the present one and seven before it
POLICY_TOTAL = 1 << 15  # A policy is stored as whole numbers with this sum.
NO_LABEL = -100  # `batch.move` of a position that has none. `cross_entropy` ignores it.

INDICES = ("uint8", "uint16")
SIGNED = ("int8", "int16", "int32", "int64")
FLOATS = ("float16", "float32", "float64")
NUMBERS = ("bool", *INDICES, "uint32", "uint64", *SIGNED, *FLOATS)


class Role(Enum):
    """Where a column goes when a batch is made."""

    INTERNAL = auto()  # nowhere by itself: it is raw history, or describes a ragged column
    LABEL = auto()  # to the field of `Batch` that has its name
    EXTRA = auto()  # to `Batch.extras`
    INPUTS = auto()  # to `Batch.inputs`, in place of the history: see `observations`


class Identity(Enum):
    """How a column counts in a game's digest, and so in a build's id."""

    PLAY = auto()  # It also decides whether the game is held out.
    FACT = auto()  # such as a result, on which two records of one game may differ
    NONE = auto()


class Turns(Enum):
    """What a column's last axes run over, so that it turns with the board.

    The value is how the names of such columns begin, so a table needs nothing else to describe it.
    """

    NO = ""
    CELLS = "cells-"  # (n, ..., H, W)
    MOVES = "moves-"  # (n, ..., num_moves)


@dataclass(frozen=True)
class Column:
    """A column has one value, or one array of fixed shape, for each position, unless it is ragged.

    Attributes:
        dtypes: Those that it may be stored in.
        required: Whether every table has it, with a single value for each position.
        lengths: Makes it ragged. That column says how many entries each position has.
        holds_moves: Its values are moves, so they turn with the board.
        sides: For such a column, the one that says which side makes each move, or 0 for no move.
        steps: For a ragged one, the column that says which of its position's `sides` each entry
            belongs to. The column that it indexes is then served as (B, steps, num_moves).
        indexed_by: For a ragged column, the one that says which move each entry belongs to. It is
            served as (B, num_moves), with zeros for the other moves, and turns with the board.
        move_bits: It has one bit for each move, lowest first. It is served as bool (B, num_moves),
            and turns with the board.
        served_as: Its dtype in a batch. By default bool, int64 or float32, by its own kind.
        scale: What a stored value of 1 is worth, in a column that is indexed by another.
        filler: Its value for positions from a source that lacks it.
        flag: The column that says where it is known, if that is not has_NAME.
        stand_in: The column whose values it has in data that was stored without it.
    """

    role: Role = Role.EXTRA
    dtypes: tuple[str, ...] = NUMBERS
    identity: Identity = Identity.FACT
    required: bool = False
    lengths: str | None = None
    holds_moves: bool = False
    sides: str = "to_play"
    steps: str | None = None
    indexed_by: str | None = None
    move_bits: bool = False
    served_as: str | None = None
    scale: float = 1
    filler: float = 0
    flag: str | None = None
    stand_in: str | None = None
    turns: Turns = Turns.NO


COLUMNS = {
    "count": Column(Role.INTERNAL, INDICES, Identity.PLAY, required=True),
    "cells": Column(
        Role.INTERNAL, (*INDICES, "uint32"), Identity.PLAY, required=True, lengths="count"
    ),
    "board": Column(Role.INTERNAL, ("uint8",), Identity.PLAY),
    "depth": Column(Role.INTERNAL, ("uint8",), required=True),
    "move": Column(Role.LABEL, INDICES, Identity.PLAY, required=True, holds_moves=True),
    # Where it is False, `move` is 0 and means nothing. A table that lacks it has every label.
    "has_move": Column(dtypes=("bool",)),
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
    # A user's game has its legal moves stored, as bits or as a list.
    "legal_bits": Column(Role.INTERNAL, ("uint8",), move_bits=True),
    "legal_count": Column(Role.INTERNAL, INDICES),
    "legal_moves": Column(Role.INTERNAL, INDICES, lengths="legal_count", holds_moves=True),
    # The K moves after the label. All but the ragged columns are (n, K).
    "next_to_play": Column(dtypes=("int8",), flag="has_next"),
    "has_next": Column(dtypes=("bool",)),
    "has_next_value": Column(dtypes=("bool",), stand_in="has_next"),
    "next_move": Column(dtypes=INDICES, holds_moves=True, sides="next_to_play", flag="has_next"),
    "next_value": Column(dtypes=FLOATS, flag="has_next"),
    "next_policy_count": Column(Role.INTERNAL, (*INDICES, "uint32")),
    "next_policy_steps": Column(Role.INTERNAL, ("uint8",), lengths="next_policy_count"),
    "next_policy_moves": Column(
        Role.INTERNAL,
        INDICES,
        lengths="next_policy_count",
        holds_moves=True,
        sides="next_to_play",
        steps="next_policy_steps",
    ),
}
COLUMNS["next_policy"] = replace(
    COLUMNS["policy"], lengths="next_policy_count", indexed_by="next_policy_moves", flag="has_next"
)
STORED_LEGAL = ("legal_bits", "legal_count", "legal_moves")
FLAG = "has_"  # has_X says for which positions the column X is known.
TARGETS = ("policy", "has_policy", "value", "has_value", "weight")  # what a search adds
INPUTS = "inputs"  # The name of a column of observations begins so, after any `Turns`.
_USUAL_BYTES = 256
_PLAIN_NAME = re.compile("[a-z0-9_]+")
_ENCODED = "x-"  # begins any other name, which is stored in base 32


@dataclass(frozen=True)
class ColumnType:
    """How one build, or one table, holds a column."""

    dtype: str
    shape: tuple[int, ...] = ()  # of one position's value
    constant: float | None = None  # if set, the value of all positions, and blocks omit it

    @staticmethod
    def of(values: np.ndarray) -> "ColumnType":
        constant = None if values.ndim else values.item()
        return ColumnType(dtype_name(values.dtype), values.shape[1:], constant)


ColumnTypes = Mapping[str, ColumnType]


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype) -> str:
    """NumPy works it out anew each time, in Python."""
    return dtype.name


def column(name: str) -> Column:
    """A column that is not listed above is an extra, whose name says how it turns."""
    return COLUMNS.get(name) or _unlisted(name)


@functools.lru_cache(maxsize=1024)
def _unlisted(name: str) -> Column:
    turns = next((t for t in (Turns.CELLS, Turns.MOVES) if name.startswith(t.value)), Turns.NO)
    if name.removeprefix(turns.value).partition("-")[0] == INPUTS:
        return Column(Role.INPUTS, identity=Identity.PLAY, served_as="float32", turns=turns)
    return Column(turns=turns)


def stored_name(name: str, turns: Turns = Turns.NO) -> str:
    """The column for an extra that a user names. Any text gives one that is safe in a tar."""
    if not _PLAIN_NAME.fullmatch(name):
        name = _ENCODED + base64.b32encode(name.encode()).decode().rstrip("=").lower()
    return turns.value + name


@functools.lru_cache(maxsize=1024)
def served_name(name: str) -> str:
    """The name by which users know a column. It is the inverse of `stored_name`."""
    name = name.removeprefix(column(name).turns.value)
    if not name.startswith(_ENCODED):
        return name
    digits = name.removeprefix(_ENCODED).upper()
    return base64.b32decode(digits + "=" * (-len(digits) % 8)).decode()


def flag_of(name: str) -> str:
    """The column that says for which positions this one is known."""
    return column(name).flag or stored_name(FLAG + served_name(name))


def is_flag(name: str) -> bool:
    return served_name(name).startswith(FLAG)


def served_dtype(name: str, stored: str) -> np.dtype:
    by_kind = {"b": "bool", "f": "float32"}.get(np.dtype(stored).kind, "int64")
    return np.dtype(column(name).served_as or by_kind)


def fixed_bytes(types: ColumnTypes) -> int:
    """What a position takes in the columns that are neither ragged nor constant."""
    fixed = (t for name, t in types.items() if t.constant is None and not column(name).lengths)
    return sum(np.dtype(held.dtype).itemsize * math.prod(held.shape) for held in fixed)


def relative_width(types: ColumnTypes) -> int:
    """How many usual positions one of these counts as, where blocks, shards and tasks are sized.

    It is 1 for every built-in game, unless a user adds large extras.
    """
    return fixed_bytes(types) // _USUAL_BYTES + 1


def check_types(types: ColumnTypes) -> None:
    """Raise `ValueError` unless a table may have these columns."""
    needed = {name for name, described in COLUMNS.items() if described.required}
    for name, stored in types.items():
        described = column(name)
        companions = described.lengths, described.indexed_by, described.steps, described.sides
        needed.update(filter(None, companions))
        # Kernels walk through these, so they need a value for each position.
        is_turned = described.holds_moves or described.move_bits or described.turns is not Turns.NO
        walked = described.role in (Role.INTERNAL, Role.INPUTS) or described.lengths or is_turned
        lacks_sides = (
            described.holds_moves
            and not described.lengths
            and stored.shape != types.get(described.sides, stored).shape
        )
        constant = stored.constant is not None
        served_name(name)  # This raises if the name cannot be decoded.
        if (
            stored.dtype not in described.dtypes
            or (stored.shape and (described.required or described.lengths or constant))
            or (constant and walked)
            or lacks_sides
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
    if any(column(name).role is Role.INPUTS for name in partial):
        raise UsageError(
            "Some of the data has observations, and some has boards or observations of another "
            "shape or kind, so they cannot be used together."
        )
    extras = (name for name in partial if column(name).role is Role.EXTRA)
    flags = {flag_of(name) for name in extras if not is_flag(name)}
    by_served_name: dict[str, str] = {}
    joined = {}
    for name in sorted(names | flags):
        types = {part[name] for part in distinct if name in part} or {ColumnType("bool")}
        shapes = {held.shape for held in types}
        if len(shapes) > 1 and name == "has_next":
            unrolls = " and ".join(f"unroll={steps}" for (steps,) in sorted(shapes))
            raise UsageError(f"The data was written with {unrolls}, which cannot be used together.")
        if len(shapes) > 1:
            raise UsageError(
                f"The column {served_name(name)} has the shapes {sorted(shapes)} in different "
                "parts of the data, so those cannot be used together."
            )
        if by_served_name.setdefault(served_name(name), name) != name:
            raise UsageError(
                f"The column {served_name(name)} turns with the board in different ways in "
                "different parts of the data, so those cannot be used together."
            )
        if len(types) == 1 and name not in partial and name not in flags:
            joined[name] = types.pop()
        else:
            joined[name] = ColumnType(joined_dtype(held.dtype for held in types), shapes.pop())
    return joined


def joined_dtype(dtypes: Iterable[str]) -> str:
    # NumPy would join uint64 with a signed type as float64. Its values are below 2**63.
    return np.result_type(*(dtype.replace("uint64", "int64") for dtype in dtypes)).name
