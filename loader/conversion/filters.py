"""--where and --fraction: which of the positions that were read are kept."""

from collections import Counter

import numpy as np

from loader.conversion.options import BuildOptions
from loader.conversion.where import (
    OF_POSITIONS,
    OF_THE_MOVER,
    Names,
    Where,
    rank_number,
    rating_number,
)
from loader.dataset.layouts import layout_of
from loader.dataset.origins import UNKNOWN_PLY, Origins
from loader.dataset.schema import (
    FLAG,
    ColumnType,
    ColumnTypes,
    Role,
    column,
    flag_of,
    is_flag,
    served_name,
    stored_name,
)
from loader.dataset.table import Positions
from loader.games import BLACK, Game
from loader.hashing import derive_key, hash_all

BY_WHERE, BY_FRACTION = "left_out_by_where", "left_out_by_fraction"
_KEPT_WITHOUT = "kept without "  # and a column's name


def kept_rows(
    game: Game,
    table: Positions,
    origins: Origins,
    source_rows: np.ndarray,
    keys: np.ndarray,
    options: BuildOptions,
    left_out: Counter[str],
) -> np.ndarray:
    """bool (n,): which of the table's positions the filters keep.

    Args:
        source_rows: int (n,): the positions' places in `origins`.
        keys: uint64 (n,): a number that only a position's content decides, for --fraction.
        left_out: What each filter leaves out is added to this, with the counts for
            `warnings_of_where`.
    """

    def values(name: str) -> np.ndarray | Names:
        if name == "stones":
            return layout_of(game).stones(table)
        if name == "ply":
            plies = origins.plies(source_rows, table, game)
            return np.where(plies == UNKNOWN_PLY, np.nan, plies)
        if name == "player":
            return of_the_mover("black", "white")
        if name == "rank":
            return of_the_mover("black_rank", "white_rank").map(rank_number)
        if name == "rating":
            return of_the_mover("black_rank", "white_rank").map(rating_number)
        stored = stored_name(name)
        described, held = column(stored), table.columns.get(stored)
        if described.lengths or described.role is Role.INTERNAL or getattr(held, "ndim", 0) > 1:
            return np.zeros(len(table))  # The driver refuses it, once it knows all the names.
        if stored in table.columns:
            found = table[stored]
            return found.astype(np.float32) if found.dtype == np.float16 else found
        # Other tables may have this column. Here it gets the value that joining them would give.
        return table.astype({stored: ColumnType("f4")})[stored]

    def of_the_mover(for_black: str, for_white: str) -> Names:
        spans = origins.find(source_rows)
        black, white = origins.spans[for_black][spans], origins.spans[for_white][spans]
        return Names(np.where(table["to_play"] == BLACK, black, white), origins.texts)

    keep = np.ones(len(table), np.bool_)
    if options.where:
        keep = options.where.holds(values)
        left_out[BY_WHERE] += len(keep) - int(keep.sum())
        for name in _unguarded(options.where):
            left_out[_KEPT_WITHOUT + name] += int((keep & (values(FLAG + name) == 0)).sum())
    if options.fraction < 1:
        drawn = hash_all(keys, derive_key("fraction")) < np.uint64(int(options.fraction * 2**64))
        left_out[BY_FRACTION] += int((keep & ~drawn).sum())
        keep = keep & drawn
    return keep


def _unguarded(where: Where) -> list[str]:
    """The compared columns that hold 0 where they are unknown, and whose flag is not tested."""
    columns = where.compared - ({*OF_POSITIONS, *OF_THE_MOVER} - {"outcome"})
    return [
        name
        for name in sorted(columns)
        if not (name.startswith(FLAG) or FLAG + name in where.names or column(name).filler)
    ]


def warnings_of_where(where: Where | None, counted: Counter[str]) -> list[str]:
    """One for each column whose unknown values passed as 0. `counted` is from `kept_rows`."""
    return [
        f"--where keeps {count:,} positions whose {name} is unknown, and counts as 0. To leave "
        f'them out, write "{FLAG}{name} and ...".'
        for name in (_unguarded(where) if where else [])
        if (count := counted[_KEPT_WITHOUT + name])
    ]


def extras_for_where(types: ColumnTypes) -> set[str]:
    """The extras that --where may name: those with one number a position, and `has_` flags."""
    extras = {name for name in types if column(name).role is Role.EXTRA}
    flags = {flag_of(name) for name in extras if not (is_flag(name) or column(name).flag)}
    single = {name for name in extras if not (types[name].shape or column(name).lengths)}
    return set(map(served_name, flags | single))
