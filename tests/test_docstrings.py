"""Every public name's docstring has an example, which runs."""

import doctest
import inspect
import re
import shutil

import numpy as np
import pytest
import torch

import loader


def docstring(name):
    """The name's own docstring. `inspect.getdoc` would fall back on a base class's."""
    return inspect.cleandoc(getattr(loader, name).__doc__ or "")


def section(name, heading):
    """The indented text under a heading such as "Args", or "" if there is no such heading."""
    match = re.search(rf"^{heading}:\n((?:    .*\n|\n)+)", docstring(name) + "\n", re.MULTILINE)
    return match[1] if match else ""


@pytest.mark.parametrize("name", loader.__all__)
def test_its_example_runs(name, corpus, dataset, tmp_path, monkeypatch):
    # Copies, since an example may write to them.
    shutil.copytree(corpus, tmp_path / "data/divided")
    shutil.copytree(dataset, tmp_path / "data/shards")
    monkeypatch.chdir(tmp_path)

    imported = {"loader": loader, "torch": torch, "np": np}
    example = doctest.DocTestParser().get_doctest(section(name, "Example"), imported, name, None, 0)
    assert example.examples, f"{name} has no example"
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    assert result.failed == 0, "".join(report)
