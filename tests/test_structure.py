"""The layout that docs/architecture.md describes, and the small parts that all else rests on."""

import ast
import itertools
import json
import threading
import time

import pytest

import loader
from loader.dataset.manifest import Manifest, checksum
from loader.threads import OrderedMap
from tests.helpers import ROOT

BASE = {"errors", "compiled", "hashing", "threads", "progress"}
MAY_IMPORT = {
    "games": set(),
    "storage": set(),
    "batch": set(),
    "dataset": {"games", "storage"},
    "readers": {"games", "dataset"},
    "notation": {"games", "dataset", "readers"},
    "synthetic": {"games", "readers"},
    "encodings": {"games", "dataset"},
    "conversion": {"games", "storage", "dataset", "readers"},
    "feed": {"games", "storage", "dataset", "encodings", "batch"},
    "bench": {"storage", "dataset", "encodings", "feed"},
} | {name: set() for name in BASE}
LIBRARIES = {"ray": {"conversion"}, "torch": {"batch", "encodings", "feed", "bench"}, "jobs": set()}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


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


def test_rewriting_a_manifest_keeps_the_keys_that_it_does_not_know(copy):
    content = json.loads((copy / "manifest.json").read_text())
    del content["sha256"]
    (build,) = content["builds"]
    for level in (content, build, build["columns"]["move"], build["splits"]["train"][0]):
        level["later"] = [1, {"a": 2}]
    (copy / "manifest.json").write_text(json.dumps(content | {"sha256": checksum(content)}))
    loader.Writer(copy, "gomoku").close()
    rewritten = json.loads((copy / "manifest.json").read_text())
    assert rewritten == content | {name: rewritten[name] for name in ("version", "log", "sha256")}
    assert Manifest.from_bytes((copy / "manifest.json").read_bytes(), "").log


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
