"""What the cells of a table mean: its facts, for --where and --extras, and its results."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader.errors import DataError
from loader.readers.events import Count, Event, ParsedGames
from loader.readers.facts import Fact, Texts, tag_fact
from loader.readers.records import ReadOptions
from loader.readers.tables.plan import RESULTS
from loader.readers.tables.rows import NOTHING, Rows, as_bools, as_text, find_column

FIRST = "first"

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$"
_MATE = r"^[-+]?(#|m|mate( in)? ?)[-+]?\d+$"
# A comma is a decimal one unless it may part thousands, as in 1,234.
_DECIMAL_COMMA = r"^[-+]?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d{3})$"
_GROUPED = "^[-+]?\\d{1,3}([,.' \u00a0\u202f]\\d{3})+([,.]\\d+)?$"


def with_facts(events: Iterable[Event], rows: Rows, wanted: ReadOptions) -> Iterator[Event]:
    """Give each position the facts of the row on whose line it is."""
    facts = {}
    renamed = {
        ours: find_column(theirs, rows.names, {}, rows.file)
        for ours, theirs in wanted.columns
        if theirs
    }
    columns = {name: name for name in rows.names if name not in renamed.values()} | renamed
    offered = tuple(columns)
    if rows.name_of("fen"):
        offered += (FIRST,)
        if FIRST in wanted.facts:
            facts[FIRST] = is_first(rows)
    for name in sorted(wanted.facts.intersection(columns)):
        if not (column := columns[name]):  # Only other rows of these JSON lines have it.
            continue
        facts[name], strays = fact_of(rows, column)
        if strays:
            yield Count(
                f"cells of {name} that are no numbers, such as mates, and so unknown", strays
            )
    for tag in wanted.tags:
        if rows.name_of(tag):
            facts[tag_fact(tag)] = _texts(rows.text(tag))
    for event in events:
        if isinstance(event, ParsedGames):
            row = rows.lines.searchsorted(_lines(event)) if facts else rows.lines
            taken = {name: fact.take(row) for name, fact in facts.items()}
            event = dataclasses.replace(event, facts=event.facts | taken, offered=offered)
        yield event


def _lines(parsed: ParsedGames) -> np.ndarray:
    """int64 (n,): the line of each position."""
    spans = parsed.origins.spans
    start, line, step = (spans[name].repeat(spans["size"]) for name in ("start", "line", "step"))
    return np.asarray(line + step * (np.arange(len(line)) - start))


def is_first(rows: Rows) -> Fact:
    """Whether a row's FEN differs from that of the row before. It is unknown if that has none."""
    fens, name = rows.text("fen"), rows.name_of("fen")
    before = pa.array(["" if rows.before is None else None], fens.type)
    if rows.before is not None and name in rows.before.column_names:
        before = as_text(rows.before[name])
    differs = pc.not_equal(fens, pa.concat_arrays([before, fens[:-1]]))
    return Fact(as_bools(differs), as_bools(differs.is_valid()))


def fact_of(rows: Rows, name: str) -> tuple[Fact, int]:
    """A column as numbers if most of its cells are, and how many cells then are something else."""
    column = rows.cells[name]
    if pa.types.is_boolean(column.type):
        return Fact(as_bools(column), as_bools(column.is_valid())), 0
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _numbers(column.combine_chunks()), 0
    texts = as_text(column)
    with contextlib.suppress(pa.ArrowInvalid):  # The usual case is quick. Hex would be cast too.
        if pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")), min_count=0).as_py():
            return _numbers(texts.cast(pa.int64())), 0

    cells = pc.replace_substring(pc.ascii_lower(texts), "−", "-")
    cells = pc.if_else(pc.is_in(cells, pa.array(NOTHING, cells.type)), None, cells)
    stated = len(cells) - cells.null_count
    if stated and pc.is_in(cells, pa.array(["true", "false"], cells.type)).true_count == stated:
        return Fact(as_bools(pc.equal(cells, "true")), as_bools(cells.is_valid())), 0
    has_comma = pc.match_substring_regex(cells, _DECIMAL_COMMA)
    if has_comma.true_count:
        cells = pc.if_else(has_comma, pc.replace_substring(cells, ",", "."), cells)
    is_number = pc.match_substring_regex(cells, _NUMBER)
    others = pc.if_else(is_number, None, cells)
    is_grouped = pc.match_substring_regex(others, _GROUPED)
    mates = pc.match_substring_regex(others, _MATE).true_count
    if 2 * (is_number.true_count + is_grouped.true_count + mates) <= stated and stated:
        return _texts(texts), 0
    if not is_grouped.true_count and not has_comma.true_count:
        is_grouped = _grouped_by_points(cells)
    if is_grouped.true_count:
        row = int(as_bools(is_grouped).argmax())
        raise DataError(
            f"{rows.file}, line {rows.lines[row]}: {name} is {texts[row].as_py()}, whose marks may "
            "stand for thousands or for decimals. Write it as 1234 or as 1.234."
        )
    numbers = pc.ascii_ltrim(pc.if_else(is_number, cells, None), "+")
    for kind in (pa.int64(), pa.uint64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = numbers.cast(kind)
            break
    return _numbers(numbers), stated - is_number.true_count


def _grouped_by_points(cells: pa.Array) -> pa.Array:
    """Which are like 1.250, if the others are whole. No program writes 31 and 1.250 as decimals."""
    has_point = pc.match_substring(cells, ".")
    pointed = cells.filter(has_point)
    if 0 < len(pointed) < len(cells) - cells.null_count:
        is_grouped = pc.match_substring_regex(pointed, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
        is_whole = pc.match_substring_regex(cells, r"^[-+]?[1-9]\d*$")
        if not is_grouped.false_count and is_whole.true_count:
            return pc.and_(has_point, pc.ends_with(cells, "0"))
    return pa.array([], pa.bool_())


def _numbers(cells: pa.Array) -> Fact:
    """As int64 or float64. Only numbers that need it are uint64."""
    values, is_known = np.array(cells.fill_null(0)), as_bools(cells.is_valid())
    if values.dtype.kind == "f":
        return Fact(values.astype(np.float64), is_known & ~np.isnan(values))
    return Fact(values.astype(np.int64) if values.max(initial=0) < 2**63 else values, is_known)


def _texts(cells: pa.Array) -> Fact:
    coded = cells.fill_null("").dictionary_encode()
    texts = Texts(np.array(coded.indices), coded.dictionary.to_pylist())
    return Fact(texts, as_bools(cells.is_valid()))


def scores(rows: Rows) -> tuple[np.ndarray, dict[int, str]]:
    """float64 (n,): each `result` for Black, or NaN. Also what is wrong with some, by their row."""
    if not rows.name_of("result"):
        return np.full(len(rows), math.nan), {}
    coded = rows.text("result").fill_null("*").dictionary_encode()
    results, index = coded.dictionary.to_pylist(), np.array(coded.indices)
    wrong = {
        each for each in results if each not in RESULTS and each.lower() not in ("*", *NOTHING)
    }
    remedy = "give --columns result= to leave the column out"
    bad_rows = np.flatnonzero(np.array([each in wrong for each in results], np.bool_)[index])
    if wrong and RESULTS.keys().isdisjoint(results):
        result = results[index[bad_rows[0]]]
        if re.fullmatch(_NUMBER, result):
            raise DataError(
                f"{rows.file}, line {rows.lines[bad_rows[0]]}: the result is the number {result}, "
                f"which does not say whose it is. Write 1-0, 0-1 or 1/2-1/2, or {remedy}."
            )
    faults = {
        row: f"the result {results[index[row]][:20]} is not 1-0, 0-1, 1/2-1/2 or * (or {remedy})"
        for row in bad_rows.tolist()
    }
    return np.array([RESULTS.get(each, math.nan) for each in results], float)[index], faults
