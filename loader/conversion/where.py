"""The language of --where. Python's parser reads it, and nothing is ever passed to `eval`.

As in SQL, a condition is true, false or unknown.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError
from loader.games import BLACK, WHITE
from loader.games.gomoku import Rule
from loader.readers.facts import Fact, Texts
from loader.table.schema import FLAG
from loader.table.whole_numbers import EXACT_IN_FLOAT64, is_whole

MAX_LENGTH = 10_000

OF_POSITIONS = ("ply", "has_ply", "stones", "to_play", "outcome", "has_outcome")
OF_THE_MOVER = ("player", "has_player", "rank", "has_rank", "rating", "has_rating")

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
    "rule": {rule.name.lower(): int(rule) for rule in Rule if rule != Rule.UNKNOWN},
}
_WORDS_FOR_UNKNOWN = {"player": "", "rule": "unknown"}
_RANK = re.compile(r"(p?)(\d{1,2}|[初一二三四五六七八九])\s?([kdp级級급段단])")
# A record's rank may go on, as "5d?" does. In a condition, anything more is a mistake.
_EXACT_RANK = re.compile(
    r"(?:[1-9]|[12]\d|30|[一二三四五六七八九])\s?(?:k|kyu|[级級급])"
    r"|p?[1-9初一二三四五六七八九]\s?(?:d|dan|p|pro|[段단])"
)
_NUMERALS = {"初": 1} | {numeral: n for n, numeral in enumerate("一二三四五六七八九", 1)}


Values = Callable[[str], Fact]  # by name


@dataclass(frozen=True)
class Truth:
    """A condition's value in n positions. Where it is neither true nor false, it is unknown."""

    is_true: np.ndarray  # bool (n,)
    is_false: np.ndarray  # bool (n,)
    missing: dict[str, np.ndarray]  # bool (n,) by name: where it is unknown for want of that name

    @property
    def is_unknown(self) -> np.ndarray:
        return ~(self.is_true | self.is_false)

    def __invert__(self) -> "Truth":
        return Truth(self.is_false, self.is_true, self.missing)

    def __and__(self, other: "Truth") -> "Truth":
        is_false = self.is_false | other.is_false
        missing = {
            name: (self.missing.get(name, False) | other.missing.get(name, False)) & ~is_false
            for name in self.missing | other.missing
        }
        return Truth(self.is_true & other.is_true, is_false, missing)

    def __or__(self, other: "Truth") -> "Truth":
        return ~(~self & ~other)  # De Morgan's law holds for three values too.


@dataclass(frozen=True)
class Where:
    text: str  # in one spelling, since it is part of a build's identity
    flags: frozenset[str] = frozenset()  # the extras that the source datasets hold as bools

    @staticmethod
    def parse(text: object) -> "Where":
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise UsageError(f"--where must be text of up to {MAX_LENGTH:,} characters.")
        try:
            where = Where(ast.unparse(_tree(text.strip())))
            # Trying it on one made-up position finds every mistake before anything is read.
            where.truth(_made_up)
        except UsageError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError, ArithmeticError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else "it is too deep or too large"
            raise UsageError(
                f"--where {text[:200]!r} cannot be parsed ({reason}). "
                'It should look like "outcome > 0 and ply >= 10", with == for equality.'
            ) from None
        return where

    @functools.cached_property
    def names(self) -> set[str]:
        return {node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)}

    def check_names(self, extras: Iterable[str]) -> None:
        known = [*OF_POSITIONS, *OF_THE_MOVER, *sorted(extras)]
        if unknown := self.names - {*known}:
            raise UsageError(
                f"--where has the unknown name {min(unknown)}. The known ones are "
                f"{', '.join(known)}. Text goes in quotes."
            )

    def truth(self, values: Values) -> Truth:
        return _truth(ast.parse(self.text, mode="eval").body, functools.cache(values))


def _tree(text: str) -> ast.Expression:
    """The parsed text, in which no number was rounded to a whole one that it does not spell."""
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and isinstance(node.value, float)):
            continue
        if not is_whole(np.array(node.value)):
            continue
        written = Decimal(str(ast.get_source_segment(text, node)))
        if written != int(written):
            raise UsageError(f"In --where, {written} has more digits than a float. Round it.")
        if int(written) != node.value:
            node.value = int(written)
    return tree


def _made_up(name: str) -> Fact:
    values = Texts(np.zeros(1, int), [""]) if name == "player" else np.zeros(1)
    return Fact(values, np.ones(1, np.bool_))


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


def _truth(node: ast.expr, values: Values) -> Truth:
    if isinstance(node, ast.BoolOp):
        join = operator.and_ if isinstance(node.op, ast.And) else operator.or_
        return functools.reduce(join, (_truth(each, values) for each in node.values))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return ~_truth(node.operand, values)
    if isinstance(node, ast.Compare):
        # A chain such as a < b < c holds if each of its links does.
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        results = (_link(left, how, right, values) for left, how, right in links)
        return functools.reduce(operator.and_, results)
    if not isinstance(node, ast.Name):
        _refuse(node, "is not a condition. Use comparisons, and, or, not and in")
    value = values(node.id).values
    holds = value.map(bool) if isinstance(value, Texts) else value != 0
    return _where_known(holds, [node], values)


def _link(left: ast.expr, how: ast.cmpop, right: ast.expr, values: Values) -> Truth:
    is_in = isinstance(how, ast.In | ast.NotIn)
    if is_in and isinstance(right, ast.Tuple | ast.List | ast.Set) and right.elts:
        equals = (_link(left, ast.Eq(), each, values) for each in right.elts)
        is_among: Truth = functools.reduce(operator.or_, equals)
        return is_among if isinstance(how, ast.In) else ~is_among
    return _where_known(_compare(left, how, right, values), [left, right], values)


def _where_known(holds: np.ndarray, operands: list[ast.expr], values: Values) -> Truth:
    """bool (n,) `holds`, made unknown wherever one of the operands is."""
    names = [node.id for node in operands if isinstance(node, ast.Name)]
    missing = {name: ~values(name).is_known for name in names}
    is_known = ~functools.reduce(operator.or_, missing.values())
    return Truth(holds & is_known, ~holds & is_known, missing)


def _compare(left: ast.expr, how: ast.cmpop, right: ast.expr, values: Values) -> np.ndarray:
    """bool (n,), which means nothing where a side is unknown."""
    whole = ast.Compare(left, [how], [right])
    if not (isinstance(left, ast.Name) or isinstance(right, ast.Name)):
        _refuse(whole, "must compare a name with a number, a text or another name")

    a, b = _operand(left, right, values), _operand(right, left, values)
    if isinstance(how, ast.In | ast.NotIn) and isinstance(a, str) and isinstance(b, Texts):
        return b.map(lambda text: (a in text) == isinstance(how, ast.In))
    if type(how) not in _COMPARISONS:
        _refuse(whole, "is not allowed. Use ==, or `in` with a list such as (1, 2)")
    compare = _COMPARISONS[type(how)]
    if isinstance(a, Texts) or isinstance(b, Texts):
        names, text = (a, b) if isinstance(a, Texts) else (b, a)
        if not (isinstance(text, str) and isinstance(how, ast.Eq | ast.NotEq)):
            _refuse(whole, "must compare a player with a text in quotes, by == or != or `in`")
        return names.map(lambda name: compare(name, text))
    return _compare_numbers(compare, np.asarray(a), np.asarray(b))


def _compare_numbers(compare: Callable[..., Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """bool (n,), for arrays that are (n,) or (). Their dtypes have no say in the result.

    A whole number is compared exactly. Two others are compared as the float32 that a batch would
    have, so that a stored 0.3 equals 0.3.
    """
    x, y = a.astype(np.float64), b.astype(np.float64)
    holds: np.ndarray = compare(x, y)
    if a.dtype.kind == b.dtype.kind == "f":
        with np.errstate(over="ignore"):
            as_served = compare(x.astype(np.float32), y.astype(np.float32))
        return np.where(is_whole(x) | is_whole(y), holds, as_served)
    # Large ints that differ may be one float64. Python compares its own numbers exactly.
    ties = (x == y) & (abs(x) >= EXACT_IN_FLOAT64)
    if ties.any():
        holds[ties] = compare(*(side[ties].astype(object) for side in np.broadcast_arrays(a, b)))
    return holds


def _operand(node: ast.expr, other: ast.expr, values: Values) -> Any:
    """The value of one side of a comparison, whose other side is `other`.

    A text becomes a number where that side's values have names, as in rank >= '5d'.
    """
    if isinstance(node, ast.Name):
        return values(node.id).values
    negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    literal = node.operand if negative else node  # type: ignore[attr-defined]
    value = literal.value if isinstance(literal, ast.Constant) else None
    name = other.id if isinstance(other, ast.Name) else ""
    if isinstance(value, int | float) and name == "rank":
        _refuse(node, "is no rank. Use a rank such as '5k', '3d' or '9p', or the name rating")
    if isinstance(value, int | float):
        return -value if negative else value
    if negative or not isinstance(value, str):
        _refuse(node, "is not a name, a number or a text")
    if value.lower() == _WORDS_FOR_UNKNOWN.get(name):
        _refuse(node, f"is no {name}. To find those that are unknown, write: not {FLAG}{name}")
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
