"""What positions take in memory. Blocks, shards, tasks and groups of batches are sized by that."""

import math
from collections import Counter

import numpy as np

from loader.games import Game
from loader.table.positions import Positions
from loader.table.schema import (
    ColumnTypes,
    Role,
    column,
    fixed_bytes,
    relative_width,
    served_dtype,
)

_USUAL_BYTES = 256  # A position of width 1 takes less.


def bytes_of(table: Positions) -> int:
    """Of its columns, apart from the constant and the scratch ones."""
    return sum(values.nbytes for values in table.columns.values() if values.ndim)


def list_entries(table: Positions) -> Counter[str]:
    """How many entries each ragged column has, beyond the first of each position.

    That first one is filled in wherever tables with and without a policy happen to be joined. The
    history is left out, since it is short.
    """
    entries = Counter[str]()
    for name, values in table.columns.items():
        if (lengths := column(name).lengths) and name != "cells":
            entries[name] = len(values) - int(np.count_nonzero(table[lengths]))
    return entries


def width_with_lists(types: ColumnTypes, entries: Counter[str], positions: int) -> int:
    """`relative_width`, for positions that have these `list_entries` in all.

    Stored datasets depend on its value. So it differs only where the lists do not fit that width,
    and then it leaves room to spare.
    """
    width = relative_width(types)
    lists = sum(count * np.dtype(types[name].dtype).itemsize for name, count in entries.items())
    each = fixed_bytes(types) + lists // max(positions, 1)
    return width if each < width * _USUAL_BYTES else 4 * each // _USUAL_BYTES


def target_bytes(types: ColumnTypes, game: Game) -> int:
    """What one sample's labels and extras take in a batch, where a policy is dense."""
    total = 0
    for name, held in types.items():
        described, values = column(name), math.prod(held.shape)
        if described.indexed_by:
            steps = math.prod(types[column(described.indexed_by).sides].shape)
            values = steps * game.num_moves
        elif described.move_bits:
            values = game.num_moves
        if described.role is not Role.INTERNAL:
            total += values * served_dtype(name, held.dtype).itemsize
    return total
