"""The two writes that commits rest on: create if absent, and move."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from loader.errors import MissingError
from loader.storage import NoConditionalWrites, locate


@pytest.fixture
def folder(tmp_path):
    return locate(tmp_path)


def names(folder):
    return sorted(file.path[len(folder.path) + 1 :] for file in folder.walk())


def test_one_of_many_racing_writers_creates_the_file(folder):
    file = folder / "commits/1"
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(file.create, [b"%d" % n for n in range(8)]))
    assert won.count(True) == 1
    assert file.read() == b"%d" % won.index(True)
    assert not file.create(file.read())
    assert names(folder) == ["commits/1"]


def test_a_move_replaces_its_target_only_while_the_staged_file_exists(folder):
    staged, target = folder / "staged", folder / "target"
    target.write(b"old")
    staged.write(b"new")
    staged.move_to(target)
    with pytest.raises(MissingError, match="staged"):
        staged.move_to(target)
    assert (target.read(), names(folder)) == (b"new", ["target"])


def test_a_disk_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(NoConditionalWrites, match="hard links"):
        locate(tmp_path / "file").create(b"data")
    assert not any(tmp_path.iterdir())


def test_a_link_that_nfs_repeats(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    assert locate(tmp_path / "file").create(b"data")
