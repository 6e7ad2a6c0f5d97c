"""The language of --where. Python's parser reads it, and nothing is ever passed to `eval`."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError
from loader.games import BLACK, WHITE
from loader.games.gomoku import Rule

MAX_LENGTH = 10_000

OF_POSITIONS = ("ply", "stones", "to_play", "outcome", "has_outcome")
OF_THE_MOVER = ("player", "rank", "rating")

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_WORDS = {
    "to_play": {"black": BLACK, "white": WHITE},
    "rule": {rule.name.lower(): int(rule) for rule in Rule},
}
_RANK = re.compile(r"(p?)(\d{1,2}|[初一二三四五六七八九])\s?([kdp级級급段단])")
# A record's rank may go on, as "5d?" does. In a condition, anything more is a mistake.
_EXACT_RANK = re.compile(
    r"(?:[1-9]|[12]\d|30|[一二三四五六七八九])\s?(?:k|kyu|[级級급])"
    r"|p?[1-9初一二三四五六七八九]\s?(?:d|dan|p|pro|[段단])"
)
_NUMERALS = {"初": 1} | {numeral: n for n, numeral in enumerate("一二三四五六七八九", 1)}


@dataclass(frozen=True)
class Names:
    """A text for each position, held as int (n,) indices into a list of texts."""

    numbers: np.ndarray
    texts: list[str]

    def map(self, function: Callable[[str], Any]) -> np.ndarray:
        """(n,): the function of each position's text. It is called once for each text in use."""
        used, inverse = np.unique(self.numbers, return_inverse=True)
        return np.array([function(self.texts[number]) for number in used.tolist()])[inverse]


Values = Callable[[str], np.ndarray | Names]  # (n,) by name, with NaN for what is not known


@dataclass(frozen=True)
class Where:
    text: str  # in one spelling, since it is part of a build's identity

    @staticmethod
    def parse(text: object) -> "Where":
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise UsageError(f"--where must be text of up to {MAX_LENGTH:,} characters.")
        try:
            where = Where(ast.unparse(ast.parse(text.strip(), mode="eval")))
            # Trying it on one made-up position finds every mistake before anything is read.
            where.holds(
                lambda name: Names(np.zeros(1, int), [""]) if name == "player" else np.zeros(1)
            )
        except UsageError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else "it is too deep or too large"
            raise UsageError(
                f"--where {text[:200]!r} cannot be parsed ({reason}). "
                'It should look like "outcome > 0 and ply >= 10", with == for equality.'
            ) from None
        return where

    @functools.cached_property
    def names(self) -> set[str]:
        return {node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)}

    @functools.cached_property
    def compared(self) -> set[str]:
        """The names that stand in a comparison, as `komi` does in "komi < 1"."""
        comparisons = (n for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.Compare))
        return {n.id for each in comparisons for n in ast.walk(each) if isinstance(n, ast.Name)}

    def check_names(self, extras: Iterable[str]) -> None:
        known = [*OF_POSITIONS, *OF_THE_MOVER, *sorted(extras)]
        if unknown := self.names - {*known}:
            raise UsageError(
                f"--where has the unknown name {min(unknown)}. The known ones are "
                f"{', '.join(known)}. Text goes in quotes."
            )

    def holds(self, values: Values) -> np.ndarray:
        """bool (n,): for which positions the condition is true."""
        return _truth(ast.parse(self.text, mode="eval").body, functools.cache(values))


def rank_number(text: str) -> float:
    """1 kyu is 0 and 1 dan 1, and the professional ranks follow 9 dan. NaN if it is no rank."""
    if not (match := _RANK.match(text.strip().lower())):
        return math.nan
    level = _NUMERALS.get(match[2]) or int(match[2])
    if match[3] in "k级級급":
        return 1 - level
    is_professional = match[1] == "p" or match[3] == "p"
    return level + 9 if is_professional else level


def rating_number(text: str) -> float:
    """An Elo rating such as "2400" or "1850?". NaN if it is none."""
    match = re.fullmatch(r"(\d{3,4}(\.\d+)?)[?*]?", text.strip(), re.ASCII)
    return float(match[1]) if match else math.nan


def _truth(node: ast.expr, values: Values) -> np.ndarray:
    if isinstance(node, ast.BoolOp):
        join = operator.and_ if isinstance(node.op, ast.And) else operator.or_
        return functools.reduce(join, (_truth(each, values) for each in node.values))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return ~_truth(node.operand, values)
    if isinstance(node, ast.Compare):
        # A chain such as a < b < c holds if each of its links does.
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        results = (_compare(left, how, right, values) for left, how, right in links)
        return functools.reduce(operator.and_, results)
    if not isinstance(node, ast.Name):
        _refuse(node, "is not a condition. Use comparisons, and, or, not and in")
    value = values(node.id)
    return value.map(bool) if isinstance(value, Names) else np.nan_to_num(value) != 0


def _compare(left: ast.expr, how: ast.cmpop, right: ast.expr, values: Values) -> np.ndarray:
    whole = ast.Compare(left, [how], [right])
    is_in = isinstance(how, ast.In | ast.NotIn)
    if is_in and isinstance(right, ast.Tuple | ast.List | ast.Set) and right.elts:
        if isinstance(how, ast.In):
            return np.any([_compare(left, ast.Eq(), each, values) for each in right.elts], axis=0)
        return np.all([_compare(left, ast.NotEq(), each, values) for each in right.elts], axis=0)
    if not (isinstance(left, ast.Name) or isinstance(right, ast.Name)):
        _refuse(whole, "must compare a name with a number, a text or another name")

    a, b = _operand(left, right, values), _operand(right, left, values)
    if is_in and isinstance(a, str) and isinstance(b, Names):
        return b.map(lambda text: (a in text) == isinstance(how, ast.In))
    if type(how) not in _COMPARISONS:
        _refuse(whole, "is not allowed. Use ==, or `in` with a list such as (1, 2)")
    compare = _COMPARISONS[type(how)]
    if isinstance(a, Names) or isinstance(b, Names):
        names, text = (a, b) if isinstance(a, Names) else (b, a)
        if not (isinstance(text, str) and isinstance(how, ast.Eq | ast.NotEq)):
            _refuse(whole, "must compare a player with a text in quotes, by == or != or `in`")
        return names.map(lambda name: compare(name, text))
    return compare(a, b) & ~(np.isnan(a) | np.isnan(b))


def _operand(node: ast.expr, other: ast.expr, values: Values) -> Any:
    """The value of one side of a comparison, whose other side is `other`.

    A text becomes a number where that side's values have names, as in rank >= '5d'.
    """
    if isinstance(node, ast.Name):
        return values(node.id)
    negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    literal = node.operand if negative else node  # type: ignore[attr-defined]
    value = literal.value if isinstance(literal, ast.Constant) else None
    name = other.id if isinstance(other, ast.Name) else ""
    if isinstance(value, int | float) and name == "rank":
        _refuse(node, "is no rank. Use a rank such as '5k', '3d' or '9p', or the name rating")
    if isinstance(value, int | float):
        return -float(value) if negative else float(value)
    if negative or not isinstance(value, str):
        _refuse(node, "is not a name, a number or a text")
    if name == "player":
        return value
    if name == "rank" and _EXACT_RANK.fullmatch(value.strip().lower()):
        return rank_number(value)
    words = _WORDS.get(name, {})
    if value.lower() not in words:
        allowed = "a rank such as '5k', '3d' or '9p'" if name == "rank" else "a number"
        if words:
            allowed = ", ".join(map(repr, words))
        _refuse(node, f"cannot be compared with {name}. Use {allowed}")
    return words[value.lower()]


def _refuse(node: ast.expr, fault: str) -> NoReturn:
    raise UsageError(f"In --where, {ast.unparse(node)[:200]} {fault}.")
