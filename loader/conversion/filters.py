"""--where and --fraction: which of the positions that were read are kept."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from loader.conversion.options import BuildOptions
from loader.conversion.summary import UNKNOWN, WITHOUT
from loader.conversion.where import rank_number, rating_number
from loader.dataset.snapshot import Snapshot
from loader.games import BLACK, Game
from loader.games.gomoku import Rule
from loader.hashing import derive_key, hash_all
from loader.readers.facts import Fact, Texts
from loader.table.layouts import layout_of
from loader.table.origins import UNKNOWN_PLY, Origins
from loader.table.positions import Positions
from loader.table.schema import (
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

BY_WHERE, BY_FRACTION = "left_out_by_where", "left_out_by_fraction"
_BUILT_IN_FLAGS = ("opening",)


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
        left_out: What each filter leaves out is added to this, under the names of a build's counts.
    """
    keep = np.ones(len(table), np.bool_)
    if options.where:
        operands = _Operands(game, table, origins, source_rows, options.where.flags)
        truth = options.where.truth(operands.named)
        keep = truth.is_true
        left_out[BY_WHERE] += len(keep) - int(keep.sum())
        left_out[UNKNOWN] += int(truth.is_unknown.sum())
        for name, is_missing in truth.missing.items():
            left_out[WITHOUT + name] += int(is_missing.sum())
    if options.fraction < 1:
        drawn = hash_all(keys, derive_key("fraction")) < np.uint64(int(options.fraction * 2**64))
        left_out[BY_FRACTION] += int((keep & ~drawn).sum())
        keep = keep & drawn
    return keep


@dataclass(frozen=True)
class _Operands:
    """What the names of --where stand for in one table. Other tables may have other columns."""

    game: Game
    table: Positions
    origins: Origins
    source_rows: np.ndarray
    flags: frozenset[str]

    def named(self, name: str) -> Fact:
        everywhere = np.ones(len(self.table), np.bool_)
        if name == "stones":
            return Fact(layout_of(self.game).stones(self.table), everywhere)
        if name == "ply":
            plies = self.origins.plies(self.source_rows, self.table, self.game)
            return Fact(plies, plies != UNKNOWN_PLY)
        if name == "player":
            players = self._of_the_mover("black", "white")
            return Fact(players, players.map(bool))
        if name in ("rank", "rating"):
            ranks = self._of_the_mover("black_rank", "white_rank")
            numbers = ranks.map(rank_number if name == "rank" else rating_number)
            return Fact(numbers, ~np.isnan(numbers))
        if name.startswith(FLAG):
            return Fact(self._has(name.removeprefix(FLAG)), everywhere)
        stored = stored_name(name)
        # A flag is false where it is absent, and a weight is 1.
        has_default = name in (*_BUILT_IN_FLAGS, *self.flags) or column(stored).filler
        return Fact(self._column(stored), everywhere if has_default else self._has(name))

    def _has(self, name: str) -> np.ndarray:
        """bool (n,): which positions state this value."""
        if name in ("ply", "player", "rank", "rating"):
            return self.named(name).is_known
        table = self.table
        if name == self.game.score_column:  # A game that ended early has a winner, but no score.
            return np.asarray(table["has_outcome"] & ((table[name] != 0) | (table["outcome"] == 0)))
        if name == "rule" and name in self.game.unknown_extras:
            return np.asarray(self._column(name) != Rule.UNKNOWN)
        return np.asarray(self._column(stored_name(FLAG + name)) != 0)

    def _column(self, stored: str) -> np.ndarray:
        """(n,). If this table lacks it, the values that joining it with others would give."""
        described, held = column(stored), self.table.columns.get(stored)
        if described.lengths or described.role is Role.INTERNAL or getattr(held, "ndim", 0) > 1:
            return np.zeros(len(self.table))  # The driver refuses it, once it knows all the names.
        if held is not None:
            return self.table[stored]
        return self.table.astype({stored: ColumnType("f4")})[stored]

    def _of_the_mover(self, for_black: str, for_white: str) -> Texts:
        spans, at = self.origins.spans, self.origins.find(self.source_rows)
        black, white = spans[for_black][at], spans[for_white][at]
        return Texts(np.where(self.table["to_play"] == BLACK, black, white), self.origins.texts)


def with_flags(options: BuildOptions, datasets: Iterable[Snapshot]) -> BuildOptions:
    """The options, with --where told which extras are flags. A table that lacks one cannot tell."""
    if not options.where:
        return options
    builds = [build for dataset in datasets for build in dataset.builds]
    types = {(name, held.dtype) for build in builds for name, held in build.columns.items()}
    bools = {name for name, dtype in types if dtype == "bool"}
    numbers = {name for name, dtype in types if dtype != "bool"}
    flags = frozenset(map(served_name, bools - numbers))
    return replace(options, where=replace(options.where, flags=flags))


def extras_for_where(types: ColumnTypes) -> set[str]:
    """The extras that --where may name: those with one number a position, and `has_` flags."""
    extras = {name for name in types if column(name).role is Role.EXTRA}
    flags = {flag_of(name) for name in extras if not (is_flag(name) or column(name).flag)}
    single = {name for name in extras if not (types[name].shape or column(name).lengths)}
    return set(map(served_name, flags | single))
