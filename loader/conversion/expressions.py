"""The language of --where and --extras. Python's parser reads it, and nothing is passed to `eval`.

As in SQL, a value may be unknown, and then so is whatever depends on it.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from loader.errors import UsageError
from loader.games import BLACK, WHITE
from loader.games.gomoku import Rule
from loader.readers.facts import Fact, Texts, tag_fact
from loader.table.schema import FLAG
from loader.table.whole_numbers import EXACT_IN_FLOAT64, is_whole

MAX_LENGTH = 10_000

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ALLOWED = "names, numbers, texts, + - * / // %, abs(), tag(), comparisons, in, and, or and not"
_WORDS = {
    "to_play": {"black": BLACK, "white": WHITE},
    "rule": {rule.name.lower(): int(rule) for rule in Rule if rule != Rule.UNKNOWN},
}
_WORDS_FOR_UNKNOWN = {"player": "", "rule": "unknown"}
_A_RANK = "a rank such as '5k', '3d' or '9p'"
_RANK = re.compile(r"(p?)(\d{1,2}|[初一二三四五六七八九])\s?([kdp级級급段단])")
# A record's rank may go on, as "5d?" does. In a condition, anything more is a mistake.
_EXACT_RANK = re.compile(
    r"(?:[1-9]|[12]\d|30|[一二三四五六七八九])\s?(?:k|kyu|[级級급])"
    r"|p?[1-9初一二三四五六七八九]\s?(?:d|dan|p|pro|[段단])"
)
_NUMERALS = {"初": 1} | {numeral: n for n, numeral in enumerate("一二三四五六七八九", 1)}


class Scope(NamedTuple):
    """What the names stand for in n positions."""

    size: int
    fact: Callable[[str], Fact | None]  # None if nothing here has that name
    is_built_in: Callable[[str], bool]  # False if a table or a dataset has a column of that name


class Value(NamedTuple):
    """An expression's value in n positions.

    Attributes:
        values: (n,), or a constant. It means nothing where it is unknown. It is None for a name
            that these positions lack, which might be a number or a text elsewhere.
        missing: bool (n,) by name: where it is unknown for want of that name.
    """

    values: np.ndarray | Texts | str | None
    missing: dict[str, np.ndarray]

    @property
    def is_known(self) -> np.ndarray:
        return np.asarray(~functools.reduce(operator.or_, self.missing.values(), np.False_))

    @property
    def is_true(self) -> np.ndarray:
        """As in Python, any number but 0 is true, and any text but the empty one."""
        if isinstance(self.values, Texts):
            return np.asarray(self.values.map(bool) & self.is_known)
        return np.asarray((self.values != 0) & self.is_known)

    def __invert__(self) -> "Value":
        return Value(~self.is_true, self.missing)

    def __and__(self, other: "Value") -> "Value":
        is_false = (~self).is_true | (~other).is_true
        missing = {name: where & ~is_false for name, where in _missing_in(self, other).items()}
        return Value(~is_false, missing)

    def __or__(self, other: "Value") -> "Value":
        return ~(~self & ~other)  # De Morgan's law holds for three values too.


@dataclass(frozen=True)
class Expression:
    text: str  # in one spelling, since it is part of a build's identity
    flag: str  # that it was given with, for errors

    @staticmethod
    def parse(text: object, flag: str) -> "Expression":
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise UsageError(f"{flag} must be text of up to {MAX_LENGTH:,} characters.")
        try:
            expression = Expression(ast.unparse(_tree(text.strip(), flag)), flag)
            # This finds all mistakes but those that depend on which names are numbers.
            expression.value(Scope(1, lambda name: None, lambda name: False))
        except UsageError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError, ArithmeticError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else "it is too deep or too large"
            raise UsageError(
                f"{flag} {text[:200]!r} cannot be parsed ({reason}). "
                'It should look like "outcome > 0 and ply >= 10", with == for equality.'
            ) from None
        if not (expression.names or expression.tags):
            raise UsageError(f"{flag} {text[:200]!r} has no name, so it is the same everywhere.")
        return expression

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return _names_in(ast.parse(self.text))

    @functools.cached_property
    def tags(self) -> frozenset[str]:
        return frozenset(filter(None, map(_tag_in, ast.walk(ast.parse(self.text)))))

    def value(self, scope: Scope) -> Value:
        evaluator, tree = _Evaluator(scope, self.flag), ast.parse(self.text, mode="eval").body
        return evaluator.condition(tree) if self.flag == "--where" else evaluator.value(tree)


def _tree(text: str, flag: str) -> ast.Expression:
    """The parsed text, in which no number was rounded to a whole one that it does not spell."""
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and isinstance(node.value, float)):
            continue
        if not is_whole(np.array(node.value)):
            continue
        written = Decimal(str(ast.get_source_segment(text, node)))
        if written != int(written):
            raise UsageError(f"In {flag}, {written} has more digits than a float. Round it.")
        if int(written) != node.value:
            node.value = int(written)
    return tree


def _names_in(tree: ast.AST) -> frozenset[str]:
    """Apart from those of functions."""
    nodes = list(ast.walk(tree))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    return frozenset(n.id for n in nodes if isinstance(n, ast.Name) and n not in functions)


def _tag_in(node: ast.AST) -> str | None:
    """NAME, if the node is tag('NAME') or has_tag('NAME')."""
    match node:
        case ast.Call(ast.Name("tag" | "has_tag"), [ast.Constant(str(tag))], []):
            return tag
    return None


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


@dataclass(frozen=True)
class _Evaluator:
    scope: Scope
    flag: str

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return self._named(name)
            case ast.Constant(str(text)):
                return Value(text, {})
            case ast.Constant(int(number) | float(number)):
                return Value(np.array(number), {})
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return Value(np.array(-number), {})
            case ast.Call(ast.Name("tag")) if tag := _tag_in(node):
                return self._named(tag_fact(tag))
            case ast.Call(ast.Name("has_tag")) if tag := _tag_in(node):
                return Value(self._named(tag_fact(tag)).is_known, {})
            case ast.Call(ast.Name("abs"), [operand], []):
                return self._calculated(node, operator.abs, operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self._calculated(node, operator.neg, operand)
            case ast.BinOp(left, how, right) if type(how) in _ARITHMETIC:
                return self._calculated(node, _ARITHMETIC[type(how)], left, right)
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.condition(operand)
            case ast.BoolOp(how, operands):
                join = operator.and_ if isinstance(how, ast.And) else operator.or_
                return functools.reduce(join, map(self.condition, operands))
            case ast.Compare(first, hows, others):
                # A chain such as a < b < c holds if each of its links does.
                links = map(self._link, [first, *others], hows, others)
                return functools.reduce(operator.and_, links)
        raise self._error(node, f"is not allowed. Use {_ALLOWED}")

    def _named(self, name: str) -> Value:
        if fact := self.scope.fact(name):
            return Value(fact.values, {name: ~fact.is_known})
        return Value(None, {name: np.ones(self.scope.size, np.bool_)})

    def condition(self, node: ast.expr) -> Value:
        if _is_constant(node):  # as in: player == 'Ann' or 'Bo'
            raise self._error(node, "is not a condition. Compare it with a name")
        value = self.value(node)
        is_player = isinstance(node, ast.Name) and self.scope.is_built_in(node.id)
        if isinstance(value.values, Texts) and not is_player:  # 'no' and 'False' would be true.
            example = next(filter(None, value.values.texts), "yes")
            raise self._error(node, f"is text, so compare it with one, as in == {example!r:.40}")
        return value

    def _calculated(self, node: ast.expr, how: Callable[..., Any], *operands: ast.expr) -> Value:
        """In int64 if the result is whole by its nature, and otherwise in float64."""
        values = list(map(self.value, operands))
        missing = _missing_in(*values)
        for operand, value in zip(operands, values, strict=True):
            if isinstance(value.values, Texts | str):
                raise self._error(operand, "is text, and arithmetic needs numbers")
        if any(value.values is None for value in values):
            return Value(None, missing)

        numbers = [np.asarray(value.values) for value in values]
        with np.errstate(all="ignore"):
            result = np.asarray(how(*(each.astype(np.float64) for each in numbers)))
        is_known = Value(None, missing).is_known
        if (is_undefined := is_known & ~np.isfinite(result)).any():  # It divides by 0.
            missing[ast.unparse(node)] = is_undefined
        is_known = is_known & ~is_undefined
        result = np.where(is_known, result, 0)
        are_ints = all(each.dtype.kind != "f" for each in numbers)
        if how is operator.truediv or not (are_ints or how is operator.floordiv):
            return Value(result, missing)
        if any(each.dtype == object for each in numbers) or (abs(result) >= 2.0**63).any():
            raise self._error(node, "is beyond the limit for whole numbers, which is 2**63")
        if are_ints:  # The floats have shown that it fits, but they may have rounded it.
            result = how(*(np.where(is_known, each.astype(np.int64), 1) for each in numbers))
        return Value(np.asarray(result, np.int64), missing)

    def _link(self, left: ast.expr, how: ast.cmpop, right: ast.expr) -> Value:
        whole = ast.Compare(left, [how], [right])
        if _is_constant(whole):
            raise self._error(whole, "must compare a name with a number, a text or another name")
        if isinstance(how, ast.NotIn):
            return ~self._link(left, ast.In(), right)
        is_in = isinstance(how, ast.In)
        if is_in and isinstance(right, ast.Tuple | ast.List | ast.Set) and right.elts:
            equals = (self._link(left, ast.Eq(), each) for each in right.elts)
            return functools.reduce(operator.or_, equals)
        if not (is_in or type(how) in _COMPARISONS):
            raise self._error(whole, "is not allowed. Use ==, or `in` with a list such as (1, 2)")

        a, b = self._side(left, right), self._side(right, left)
        missing = _missing_in(a, b)
        if a.values is None or b.values is None:
            return Value(np.zeros(self.scope.size, np.bool_), missing)
        if isinstance(a.values, np.ndarray) and isinstance(b.values, np.ndarray) and not is_in:
            return Value(_compare_numbers(_COMPARISONS[type(how)], a.values, b.values), missing)
        if isinstance(a.values, np.ndarray) and isinstance(b.values, np.ndarray):
            raise self._error(whole, "is not allowed. `in` needs a text, or a list such as (1, 2)")
        if isinstance(a.values, np.ndarray) or isinstance(b.values, np.ndarray):
            raise self._error(whole, "compares a text with a number. Only a text goes in quotes")
        if not (is_in or isinstance(how, ast.Eq | ast.NotEq)):  # '900' would come after '2000'.
            raise self._error(whole, "must compare texts by == or != or `in`")
        compare = (lambda part, text: part in text) if is_in else _COMPARISONS[type(how)]
        return Value(_compare_texts(compare, a.values, b.values), missing)

    def _side(self, node: ast.expr, other: ast.expr) -> Value:
        """One side of a comparison, whose other side is `other`.

        A text becomes a number where that side's numbers have names, as in rank >= '5d'.
        """
        value = self.value(node)
        if not (_is_constant(node) and isinstance(other, ast.Name)):
            return value
        name, is_built_in = other.id, self.scope.is_built_in(other.id)
        if not isinstance(value.values, str):
            if name == "rank" and is_built_in:
                raise self._error(node, f"is no rank. Use {_A_RANK}, or the name rating")
            return value

        word, is_number = value.values.lower(), isinstance(self.value(other).values, np.ndarray)
        if word == _WORDS_FOR_UNKNOWN.get(name) and (is_built_in or is_number):
            raise self._error(
                node, f"is no {name}. To find the unknown ones, write: not {FLAG}{name}"
            )
        if not is_number:
            return value
        if name == "rank" and _EXACT_RANK.fullmatch(word.strip()):
            return Value(np.array(rank_number(word)), {})
        words = _WORDS.get(name, {})
        if word not in words:
            allowed = ", ".join(map(repr, words)) or (_A_RANK if name == "rank" else "a number")
            raise self._error(node, f"cannot be compared with {name}. Use {allowed}")
        return Value(np.array(words[word]), {})

    def _error(self, node: ast.expr, fault: str) -> UsageError:
        return UsageError(f"In {self.flag}, {ast.unparse(node)[:200]} {fault}.")


def _is_constant(node: ast.expr) -> bool:
    return not (_names_in(node) or any(map(_tag_in, ast.walk(node))))


def _missing_in(*values: Value) -> dict[str, np.ndarray]:
    missing: dict[str, np.ndarray] = {}
    for value in values:
        for name, where in value.missing.items():
            missing[name] = where | missing.get(name, False)
    return missing


def _compare_texts(
    compare: Callable[[str, str], bool], a: Texts | str, b: Texts | str
) -> np.ndarray:
    """bool (n,). At most one side is a constant."""
    if isinstance(a, Texts) and isinstance(b, str):
        return a.map(lambda text: compare(text, b))
    if isinstance(a, str) and isinstance(b, Texts):
        return b.map(lambda text: compare(a, text))
    assert isinstance(a, Texts) and isinstance(b, Texts)
    pairs = zip(a.numbers.tolist(), b.numbers.tolist(), strict=True)
    return np.array([compare(a.texts[left], b.texts[right]) for left, right in pairs])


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
