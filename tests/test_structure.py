"""The layout that docs/internals.md describes, and the small parts that all else rests on."""

import ast
import functools
import graphlib
import itertools
import threading
import time

import pytest

from loader.threads import OrderedMap
from tests.helpers import ROOT

BASE = {"errors", "compiled", "hashing", "threads", "progress", "spool"}
MAY_IMPORT = {
    "games": set(),
    "storage": set(),
    "table": {"games"},
    "dataset": {"games", "storage", "table"},
    "writer": {"games", "storage", "table", "dataset"},
    "readers": {"games", "table"},
    "notation": {"games", "table", "readers"},
    "synthetic": {"games", "readers"},
    "conversion": {"games", "storage", "table", "dataset", "readers"},
    "encodings": {"games", "table"},
    "batching": {"games", "storage", "table", "dataset", "encodings"},
    "feed": {"games", "storage", "table", "dataset", "encodings", "batching"},
    "bench": {"storage", "table", "dataset", "encodings", "batching", "feed"},
} | {name: set() for name in BASE}
LIBRARIES = {
    "ray": {"conversion"},
    "torch": {"encodings", "batching", "feed", "bench"},
    "jobs": set(),
}


@functools.cache
def imports(file):
    found = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            found += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [[*node.module.split("."), alias.name] for alias in node.names]
    return found


def test_imports_point_one_way():
    checked = 0
    for file in (ROOT / "loader").rglob("*.py"):
        part = file.relative_to(ROOT / "loader").parts[0].removesuffix(".py")
        for top, *rest in imports(file) if part not in ("cli", "__init__", "__main__") else ():
            if top == "loader" and rest:
                assert rest[0] in MAY_IMPORT[part] | BASE | {part}, f"{file} imports {rest[0]}"
                checked += 1
            assert part in LIBRARIES.get(top, {part}), f"{file} imports {top}"
    assert checked > 300


@pytest.mark.parametrize("folder", ["dataset", "writer"])
def test_no_imports_run_in_a_circle(folder):
    graph = {
        file.stem: {name[2] for name in imports(file) if name[:2] == ["loader", folder]}
        for file in (ROOT / "loader" / folder).glob("*.py")
    }
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # This raises an error that names any circle.


def test_working_ahead_keeps_the_order_its_bound_and_errors():
    started = []

    def work(number):
        started.append(number)
        time.sleep(0.002 * (number % 3))
        return 1 / (20 - number)

    before = set(threading.enumerate())
    with OrderedMap(work, itertools.count(), "test", threads=3, ahead=5) as results:
        for number in range(20):
            assert next(results) == 1 / (20 - number)
            assert len(started) <= number + 1 + 5
        with pytest.raises(ZeroDivisionError):
            next(results)
    assert set(threading.enumerate()) <= before
