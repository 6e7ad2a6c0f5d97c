"""Finding the whole numbers that a batch would round.

A batch has an extra as float32 once any position has it as a float, and a float32 lacks most whole
numbers beyond 2**24. Those that it lacks are called *large* here.
"""

from collections.abc import Mapping

import numpy as np

from loader.errors import UsageError, warn
from loader.table.schema import ColumnTypes, Role, column, served_name

EXACT_IN_FLOAT32 = 2**24  # It has every whole number up to this one.
EXACT_IN_FLOAT64 = 2**53
WIDE_INTS = ("int32", "uint32", "int64", "uint64")  # No others can be large.
_INT64_LIMIT = 2.0**63


def is_whole(values: np.ndarray) -> np.ndarray:
    """bool, of the same shape. A float beyond int64, such as −1e30 for a mask, counts nothing."""
    if values.dtype.kind != "f":
        return np.ones(values.shape, np.bool_)
    return np.asarray((values == np.trunc(values)) & (abs(values) < np.float64(_INT64_LIMIT)))


def first_large(values: np.ndarray) -> int | None:
    """The first large whole number in an array of any shape and dtype, if there is one."""
    if values.dtype not in (np.float64, *WIDE_INTS):
        return None
    if values.min(initial=0) >= -EXACT_IN_FLOAT32 and values.max(initial=0) <= EXACT_IN_FLOAT32:
        return None
    whole = values[is_whole(values)].astype(np.int64)
    rounded = whole.astype(np.float32)
    rounded[rounded == _INT64_LIMIT] = 0  # It differs from every int64, but would overflow.
    large = whole[rounded.astype(np.int64) != whole]
    return int(large[0]) if len(large) else None


def large_extras(columns: Mapping[str, np.ndarray]) -> dict[str, int]:
    """For each extra that is held as ints and has large ones, the first of those."""
    found = {}
    for name, values in columns.items():
        is_wide_extra = values.dtype.kind in "iu" and column(name).role is Role.EXTRA
        if is_wide_extra and (number := first_large(values)):
            found[name] = number
    return found


def cannot_join(name: str, number: int, holder: object) -> UsageError:
    """For large ints in `holder` that are to be used together with floats."""
    return UsageError(
        f"The extra {served_name(name)!r} has {number:,} in {holder}, and floats elsewhere in the "
        "data. Together they would be float32, which would round that number. Use them apart, or "
        "write one of them again under another name."
    )


def check_joining(columns: Mapping[str, np.ndarray], joined: ColumnTypes, holder: object) -> None:
    """Refuse large ints in those of these columns that are floats in the `joined` types."""
    # NumPy joins wide ints with any floats as float64.
    joined_with_floats = {
        name: columns[name]
        for name, held in joined.items()
        if held.dtype == "float64" and name in columns
    }
    for name, number in large_extras(joined_with_floats).items():
        raise cannot_join(name, number, holder)


def converted(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """A column in this dtype.

    No dataset takes large whole numbers and floats under one name. One that has both from an older
    release must still open, so here that is a warning.
    """
    if dtype == "float64" and first_large(values):
        warn(
            f"The extra {served_name(name)!r} was stored with both floats and whole numbers beyond "
            f"{EXACT_IN_FLOAT32:,}. A batch has it as float32, so those are rounded. To have them "
            "exact, write them to a new dataset as ints only."
        )
    return values.astype(dtype, copy=False)
