"""What the names in --where and --extras stand for."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from loader.conversion.expressions import Expression, Scope, rank_number, rating_number
from loader.dataset.snapshot import Snapshot
from loader.errors import UsageError
from loader.games import BLACK
from loader.readers.events import ParsedGames
from loader.readers.facts import Fact, Texts
from loader.table.layouts import layout_of
from loader.table.origins import UNKNOWN_PLY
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
from loader.table.unknown import is_stated

GAME = "game"  # It is known only once all games are read, so only --extras can have it, and bare.
OF_POSITIONS = ("ply", "has_ply", "stones", "to_play", "outcome", "has_outcome", "has_move")
OF_THE_MOVER = ("player", "has_player", "rank", "has_rank", "rating", "has_rating")
_BUILT_IN_FLAGS = ("opening",)


@dataclass(frozen=True)
class Names:
    """The names of some positions. Those of other files may be others.

    A table's facts come first, then the positions' extras, and then what is built in.
    """

    parsed: ParsedGames
    source_rows: np.ndarray  # int64 (n,): the positions' places in `parsed.origins`
    flags: frozenset[str]  # the extras that the source datasets hold as bools

    @property
    def scope(self) -> Scope:
        """A new one each time: kept here, its cache would form a cycle that holds the table."""
        return Scope(len(self.parsed.positions), functools.cache(self._fact), self.is_built_in)

    def is_built_in(self, name: str) -> bool:
        return name not in self.parsed.facts and not self.is_stored(name)

    def is_stored(self, name: str) -> bool:
        stored = stored_name(name)
        held = self.parsed.positions.columns.get(stored)
        return held is not None and _is_one_number(stored, ColumnType.of(held))

    def _fact(self, name: str) -> Fact | None:
        table = self.parsed.positions
        everywhere, stored = np.ones(len(table), np.bool_), stored_name(name)
        if name in self.parsed.facts:
            # Where a column is empty, it does not show whether it holds numbers or texts.
            return self.parsed.facts[name] if self.parsed.facts[name].is_known.any() else None
        if name.startswith(FLAG):
            return Fact(self._has(name.removeprefix(FLAG)), everywhere)
        # A flag is false where it is absent, and a weight is 1.
        if name in (*_BUILT_IN_FLAGS, *self.flags) or column(stored).filler:
            filled = table.astype({stored: ColumnType("f4" if column(stored).filler else "bool")})
            return Fact(filled[stored], everywhere)
        if self.is_stored(name):
            return Fact(table[stored], self._has(name))
        if name == "stones":
            return Fact(layout_of(self.parsed.game).stones(table), everywhere)
        if name == "ply":
            plies = self.parsed.origins.plies(self.source_rows, table, self.parsed.game)
            return Fact(plies, plies != UNKNOWN_PLY)
        if name == "player":
            players = self._of_the_mover("black", "white")
            return Fact(players, players.map(bool))
        if name in ("rank", "rating"):
            ranks = self._of_the_mover("black_rank", "white_rank")
            numbers = ranks.map(rank_number if name == "rank" else rating_number)
            values = np.nan_to_num(numbers).astype(np.int64 if name == "rank" else np.float64)
            return Fact(values, ~np.isnan(numbers))
        return None

    def _has(self, name: str) -> np.ndarray:
        """bool (n,): which positions state this value."""
        table = self.parsed.positions
        is_column = {stored_name(name), stored_name(FLAG + name)} & table.columns.keys()
        if name in self.parsed.facts and name != "move":  # That cell may say that there is none.
            return self.parsed.facts[name].is_known
        if not is_column and name in (*OF_POSITIONS, *OF_THE_MOVER):
            fact = self._fact(name)
            assert fact
            return fact.is_known
        flags = is_stated(table, self.parsed.game, stored_name(name))
        return flags if flags.ndim == 1 else flags[:, 0]  # Unrolled moves have one for each step.

    def _of_the_mover(self, for_black: str, for_white: str) -> Texts:
        origins = self.parsed.origins
        spans, at = origins.spans, origins.find(self.source_rows)
        is_black = self.parsed.positions["to_play"] == BLACK
        return Texts(np.where(is_black, spans[for_black][at], spans[for_white][at]), origins.texts)


def _is_one_number(stored: str, held: ColumnType) -> bool:
    described = column(stored)
    return not (described.role is Role.INTERNAL or described.lengths or held.shape)


def flags_of(datasets: Iterable[Snapshot]) -> frozenset[str]:
    """The extras that these hold as bools. Positions that lack one could not tell."""
    builds = [build for dataset in datasets for build in dataset.builds]
    types = [(name, held) for build in builds for name, held in build.columns.items()]
    others = {name for name, held in types if held.dtype != "bool" or held.shape}
    return frozenset(served_name(name) for name, _ in types if name not in others)


def names_of_columns(types: ColumnTypes) -> set[str]:
    """The extras that have one number a position, and the `has_` flags of all."""
    extras = {name for name in types if column(name).role is Role.EXTRA}
    flags = {flag_of(name) for name in extras if not (is_flag(name) or column(name).flag)}
    single = {name for name in extras if _is_one_number(name, types[name])}
    return set(map(served_name, flags | single))


def signed_names(parsed: ParsedGames, names: frozenset[str]) -> Iterator[tuple[str, bool]]:
    """Each of `names` that is one of the `movers_extras` and stated, and whether by a table."""
    table, facts = parsed.positions, parsed.facts
    if "source_row" in table.scratch:  # A dataset does not say where its extras came from.
        return
    for name in names.intersection(parsed.game.movers_extras):
        is_known = facts[name].is_known if name in facts else is_stated(table, parsed.game, name)
        if is_known.any():
            yield name, name in facts


def check_names(expression: Expression, of_sources: set[str]) -> None:
    """Raise unless each name is built in, or among those that some source has."""
    known = [*OF_POSITIONS, *OF_THE_MOVER, *sorted(of_sources - {*OF_POSITIONS, *OF_THE_MOVER})]
    unknown = expression.names - {*known}
    if GAME in unknown:
        raise UsageError(
            f"{expression.flag} cannot calculate with {GAME}, since games are numbered once all "
            f"are read. Store it with --extras {GAME}, and then convert that dataset."
        )
    if unknown:
        raise UsageError(
            f"{expression.flag} has the unknown name {min(unknown)}. The known ones are "
            f"{', '.join(known)}. Text goes in quotes."
        )
