"""No imports run in a circle, also none inside a function or under TYPE_CHECKING."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT


def import_graph(package):
    """For each module of the package in this folder, those of its modules that it imports."""
    files = {}
    for file in package.rglob("*.py"):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        files[name.removesuffix(".__init__")] = file
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                for alias in node.names:  # Each is a module itself, or a name in one.
                    module = f"{node.module}.{alias.name}"
                    graph[name] |= {module if module in files else node.module} & files.keys()
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_imports_run_in_a_circle():
    graph = import_graph(ROOT / "loader")
    assert "loader.encodings.triton_kernels" in graph["loader.batching.backends.triton_backend"]
    assert circle_in(graph) == []


@pytest.mark.parametrize(
    "hidden",
    ["def late():\n    from box import first", "if TYPE_CHECKING:\n    from box.first import Kind"],
)
def test_a_hidden_circle_is_found(tmp_path, hidden):
    (box := tmp_path / "box").mkdir()
    (box / "first.py").write_text("import box.second")
    (box / "second.py").write_text(hidden)
    assert set(circle_in(import_graph(box))) == {"box.first", "box.second"}
