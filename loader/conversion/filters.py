"""--where and --fraction: which of the positions that were read are kept."""

from collections import Counter

import numpy as np

from loader.conversion.options import BuildOptions
from loader.conversion.where import OF_THE_MOVER, Names, rank_number, rating_number
from loader.dataset.layouts import layout_of
from loader.dataset.origins import UNKNOWN_PLY, Origins
from loader.dataset.schema import FLAG, ColumnType, ColumnTypes, Role, column
from loader.dataset.table import Positions
from loader.games import BLACK, Game
from loader.hashing import derive_key, hash_all

BY_WHERE, BY_FRACTION = "left_out_by_where", "left_out_by_fraction"


def kept_rows(
    game: Game,
    table: Positions,
    origins: Origins,
    traces: np.ndarray,
    keys: np.ndarray,
    options: BuildOptions,
    left_out: Counter[str],
) -> np.ndarray:
    """bool (n,). `keys` is uint64 (n,): for each position, a number that its content decides."""

    def values(name: str) -> np.ndarray | Names:
        if name == "stones":
            return layout_of(game).stones(table)
        if name == "ply":
            plies = origins.plies(traces, table, game)
            return np.where(plies == UNKNOWN_PLY, np.nan, plies)
        if name in OF_THE_MOVER:
            at, kind = origins.find(traces), "" if name == "player" else "_rank"
            black, white = (origins.spans[side + kind][at] for side in ("black", "white"))
            names = Names(np.where(table["to_play"] == BLACK, black, white), origins.texts)
            return names.map(rank_number if name == "rank" else rating_number) if kind else names
        if column(name).lengths or column(name).role is Role.INTERNAL:
            return np.zeros(len(table))  # The driver refuses it, once it knows all the names.
        return (
            table[name] if name in table.columns else table.astype({name: ColumnType("f4")})[name]
        )

    keep = np.ones(len(table), np.bool_)
    if options.where:
        keep = options.where.holds(values)
        left_out[BY_WHERE] += len(keep) - int(keep.sum())
    if options.fraction < 1:
        drawn = hash_all(keys, derive_key("fraction")) < np.uint64(int(options.fraction * 2**64))
        left_out[BY_FRACTION] += int((keep & ~drawn).sum())
        keep = keep & drawn
    return keep


def extras_for_where(types: ColumnTypes) -> set[str]:
    """Those with one number for each position, and the flags of all."""
    extras = {name for name in types if column(name).role is Role.EXTRA}
    flags = {FLAG + name for name in extras if name in ("policy", "value", "weight", "opening")}
    return flags | {name for name in extras if not (types[name].shape or column(name).lengths)}
