"""Mounted buckets and CDNs, which remember that a file was not found, or cannot rename."""

import errno
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest

import loader
from loader.cli import main
from loader.storage import DiskPath, paths
from tests.helpers import ROOT, convert, served
from tests.runs import games_in_order, is_commit, remove, write_games
from tests.servers import NotFoundCache, file_server

SOURCE = ROOT / "tests/fixtures/v1/gomoku.txt"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "bucket/run"


@pytest.fixture(params=["gcsfuse", "cdn"])
def cached(request, run, monkeypatch):
    """The run as a reader sees it through a cache. Writers go round that, to `run` itself."""
    run.parent.mkdir()
    cache = NotFoundCache(0.15)
    if request.param == "cdn":

        def fault(path):
            return None if cache.finds(f"{run}{path}") else lambda asked: asked.answer(404, b"")

        with file_server(run, fault) as port:
            cache.path = f"http://127.0.0.1:{port}"
            yield cache
        return

    # Only the mount's type tells that the listing is stale too.
    mount = run.parent.with_name("mount")
    mount.mkdir()
    mounts = [SimpleNamespace(mountpoint=str(mount), fstype="fuse.gcsfuse")]
    mounts += psutil.disk_partitions(all=True)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    def through_the_mount(method):
        def call(file, *arguments):
            if not file.path.startswith(str(mount)):
                return method(file, *arguments)
            path = file.path.replace(str(mount), str(run.parent))
            if method.__name__ == "names":
                return (n for n in method(file.at(path), *arguments) if cache.finds(f"{path}/{n}"))
            return method(file.at(path if cache.finds(path) else file.path), *arguments)

        return call

    for name in ("read", "read_range", "names"):
        monkeypatch.setattr(DiskPath, name, through_the_mount(getattr(DiskPath, name)))
    cache.path = mount / "run"
    yield cache


def hide(cache, run, pattern):
    cache.wait_out()
    cache.hidden = set(map(str, run.glob(pattern)))
    assert cache.hidden


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["commits-*/0000000002.json", "*/*.tar", "manifest.json"])
def test_refresh_waits_for_a_file_that_must_be_there(run, cached, pattern):
    write_games(run, [1])
    feed = loader.Feed(cached.path, 4, window=100)
    write_games(run, [2])
    hide(cached, run, pattern)
    assert (feed.refresh(), served(feed)) == (2, list(range(6)))
    assert cached.wrong_answers


def test_a_trainer_that_starts_before_its_writer(run, cached):
    feed = loader.Feed(cached.path, 4, window=100)
    write_games(run, [1])
    hide(cached, run, "manifest.json")
    assert feed.refresh(wait_for=3, timeout=60) == 1
    assert cached.wrong_answers


def test_a_commit_that_is_asked_for_before_the_pointer_names_it(run, cached, monkeypatch):
    (pointer,) = write_games(run, [1]).glob("*.newest")
    feed, stale = loader.Feed(cached.path, 4, window=100), pointer.read_bytes()
    write_games(run, [2])
    pointer.write_bytes(stale)
    hide(cached, run, "commits-*/0000000002.json")
    assert feed.refresh(commit=2) == 2
    monkeypatch.setattr(paths, "CACHE_SECONDS", 0)
    with pytest.raises(loader.UsageError, match="no commit 3"):
        feed.refresh(commit=3)


@pytest.mark.parametrize("lost", [is_commit(2), lambda name: name == "manifest.json"])
def test_a_real_loss_is_an_error_after_the_wait(run, cached, lost, monkeypatch):
    monkeypatch.setattr(paths, "CACHE_SECONDS", 0.05)
    write_games(run, [1])
    feed = loader.Feed(cached.path, 4, window=100)
    remove(write_games(run, [2]), lost)
    cached.wait_out()
    with pytest.raises(loader.LoaderError, match=r"\.json (is missing|does not exist)"):
        feed.refresh()


def test_only_lost_shards_are_waited_for_and_only_the_first(run, cached, monkeypatch):
    monkeypatch.setattr(paths, "CACHE_SECONDS", 0.05)
    monkeypatch.setattr(paths, "QUIET_SECONDS", 0)
    write_games(run, [1, 2, 3])
    data = loader.Dataset(cached.path)
    loader.prune(run, 6)
    remove(run, lambda name: name.endswith(".tar"))
    with pytest.warns(loader.LoaderWarning, match="cache") as waits:
        for index, cause in [(0, "was pruned"), (3, "is missing"), (6, "is missing")]:
            with pytest.raises(loader.LoaderError, match=cause):
                data[index]
    assert [data.shards[1] in str(wait.message) for wait in waits] == [True]


@pytest.mark.filterwarnings("error:.*cache")
def test_a_reader_that_a_prune_has_overtaken_does_not_wait(run, cached, monkeypatch):
    monkeypatch.setattr(paths, "QUIET_SECONDS", 0)
    write_games(run, [1])
    feed = loader.Feed(cached.path, 4, window=3)
    loader.prune(write_games(run, [2, 3]), 3)
    cached.wait_out()
    assert (feed.refresh(), served(feed)) == (3, [6, 7, 8])


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
def test_a_local_disk_is_not_waited_for(run, monkeypatch):
    monkeypatch.setattr(paths, "QUIET_SECONDS", 0)
    shard, link = loader.Dataset(write_games(run, [1, 2])).shards
    os.remove(shard)
    os.remove(link)
    os.symlink("gone", link)
    for index in (0, 3):
        with pytest.raises(loader.StorageError, match="is missing"):
            loader.Dataset(run)[index]


@pytest.mark.parametrize("may_delete", [True, False])
def test_mountpoint_for_s3_can_be_read_but_not_written(run, monkeypatch, capsys, may_delete):
    def refuse(name, code):
        def call(path, *more, real=getattr(os, name), **keywords):  # noqa: B008
            if str(path).startswith(str(run.parent)) and os.path.exists(path):
                raise OSError(code, os.strerror(code))
            return real(path, *more, **keywords)

        monkeypatch.setattr(os, name, call)

    shutil.copytree(write_games(run.parent.with_name("made"), [1]), run)
    refuse("replace", errno.ENOSYS)
    refuse("link", errno.EPERM)
    if not may_delete:
        refuse("unlink", errno.EPERM)
    assert games_in_order(run) == [1]
    for use in (lambda: convert(SOURCE, run.parent / "out"), lambda: loader.prune(run, 1)):
        with pytest.raises(loader.StorageError, match=r"cannot rename.*s3://"):
            use()
    with pytest.raises(loader.StorageError, match=r"no hard links.*s3://"):
        loader.Writer(run, "gomoku")
    assert main(["export", str(run), str(run.parent / "out.parquet"), "--format=parquet"]) == 4
    assert "cannot rename" in capsys.readouterr().err
