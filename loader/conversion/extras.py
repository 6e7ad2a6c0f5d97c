"""--extras: numbers that the sources state, or that follow from those, stored as columns."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from loader.conversion.expressions import Expression, Value
from loader.conversion.names import GAME, OF_THE_MOVER, Names
from loader.errors import UsageError
from loader.games import Game
from loader.games.moves import checked_replay
from loader.readers.facts import Texts
from loader.table.given import MAX_EXTRAS, check_extra_name
from loader.table.positions import Arrays, Positions
from loader.table.schema import FLAG, SIGNED, Turns, flag_of, stored_name
from loader.table.whole_numbers import first_large

_IN_AN_EXPORT = ("fen", "move_from", "move_to")
_NAMED = re.compile(r"\s*(\w+)\s*=(?!=)(.*)", re.DOTALL)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|.""", re.DOTALL)


class Extra(NamedTuple):
    name: str
    expression: Expression

    @property
    def is_bare(self) -> bool:
        return self.name == self.expression.text

    @property
    def is_game_number(self) -> bool:
        return self.expression.text == GAME

    def is_about_the_record(self, game: Game) -> bool:
        """Whether it says nothing of the position, so that duplicates may differ in it."""
        names = {name.removeprefix(FLAG) for name in self.expression.names}
        return names <= {GAME, *OF_THE_MOVER, *game.player_extras}


def parse_extras(given: object) -> tuple[Extra, ...]:
    """From "NAME,NAME=EXPRESSION", a list of such items, or a dict of expressions by name."""
    if isinstance(given, Mapping):
        given = [f"{name}={expression}" for name, expression in given.items()]
    items = _items(given) if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise UsageError(f"--extras must look like ply,gap=elo-opponent_elo, not {given!r:.60}.")
    if len(items) > MAX_EXTRAS:
        raise UsageError(f"--extras may have up to {MAX_EXTRAS} names.")
    extras: dict[str, Extra] = {}
    for item in filter(str.strip, items):
        named = _NAMED.fullmatch(item)
        expression = Expression.parse(named[2] if named else item, "--extras")
        name = named[1] if named else expression.text
        if not name.isidentifier():
            raise UsageError(f"In --extras, {name:.200} needs a name, as in x={name:.200}.")
        if extras.setdefault(name, Extra(name, expression)).expression != expression:
            raise UsageError(f"--extras gives {name} two meanings.")
    return tuple(extras[name] for name in sorted(extras))


def _items(text: str) -> list[str]:
    """The text cut at each comma that is in no brackets or quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def extra_columns(extra: Extra, names: Names) -> Arrays:
    """Its column and its flag. Both are left as they are if the positions store just that."""
    table, stored = names.parsed.positions, stored_name(extra.name)
    if extra.is_bare and names.is_stored(extra.name) and extra.name not in names.parsed.facts:
        if extra.is_game_number:  # Those of two datasets would be confused.
            raise UsageError(
                f"A source stores an extra named {GAME} already, which it keeps. Leave that name "
                "out of --extras, or convert the original files."
            )
        return {}
    _check_is_free(extra, names.parsed.game)
    value = extra.expression.value(names.scope)
    is_known = np.broadcast_to(value.is_known, len(table))
    flag = np.array(True) if is_known.all() else is_known.copy()
    return {stored: _as_stored(extra, value, is_known), flag_of(stored): flag}


def count_unknown(extra: Extra, table: Positions) -> int:
    flag = flag_of(stored_name(extra.name))
    return int((~table[flag]).sum()) if flag in table.columns else 0


@functools.lru_cache(maxsize=1024)
def _check_is_free(extra: Extra, game: Game) -> None:
    if extra.is_bare and extra.name in ("ply", "stones", "rank", "rating"):
        return  # Though --where has these names, they go on meaning the same there.
    of_rules = (game.has_rules and checked_replay(game, [], "moves").columns) or {}
    try:
        check_extra_name(
            game,
            "--extras",
            extra.name,
            Turns.NO,
            {*of_rules, *game.unknown_extras, *_IN_AN_EXPORT},
        )
    except UsageError as error:
        raise UsageError(
            f"{error} For example: my_{extra.name:.30}={extra.expression.text:.200}"
        ) from None


def _as_stored(extra: Extra, value: Value, is_known: np.ndarray) -> np.ndarray:
    """(n,), with 0 where it is unknown, as bool, float32 or the narrowest signed int."""
    if value.values is None:  # bool joins with whatever other positions have.
        return np.zeros(len(is_known), np.bool_)
    about = f"In --extras, {extra.expression.text:.200}"
    if isinstance(value.values, Texts | str):
        example = ""
        if isinstance(value.values, Texts) and is_known.any():
            example = f", such as {value.values.texts[value.values.numbers[is_known][0]]!r:.40}"
        raise UsageError(
            f"{about} is text{example}, and only numbers are stored. A condition gives 0 or 1."
        )
    values = np.where(is_known, value.values, value.values.dtype.type(0))
    if values.dtype == np.bool_:
        return values
    if values.dtype.kind == "f":
        if number := first_large(values):
            raise UsageError(
                f"{about} is {number:,} somewhere, which a batch's float32 would round. To store "
                f"whole numbers, write {extra.name}=({extra.expression.text:.200})//1."
            )
        if abs(values).max() > np.finfo(np.float32).max:
            raise UsageError(f"{about} is infinite somewhere, or too large for a float32.")
        return values.astype(np.float32) + 0  # Adding 0 turns −0.0 into 0.0.
    least, most = int(values.min()), int(values.max())
    for dtype in SIGNED:
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return values.astype(dtype)
    raise UsageError(f"{about} is {most:,} somewhere, which is too large for an int64.")
