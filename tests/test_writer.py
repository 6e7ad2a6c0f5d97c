"""Adding games to a dataset: checked, durable, and from many processes."""

import itertools
import os
import pickle
import shutil
import threading
from collections import Counter

import numpy as np
import pytest

import loader
from loader.cli import main
from loader.dataset import log
from loader.storage import DiskPath, NoConditionalWrites
from loader.storage.s3 import S3Path
from tests.helpers import ROOT, convert, files, indices, python, samples, wait_until
from tests.runs import add_numbered, die_at_step, in_forks, is_commit, numbered_games, write_games

V1 = ROOT / "tests/fixtures/v1"


@pytest.mark.parametrize(
    ("moves", "options", "message"),
    [
        ([0, 1, 0], {}, r"moves\[2\] = 0 \(a1\) is on an occupied cell"),
        (
            [0, 1],
            {"policy": [{0: 1}, {0: 1, 1: 1}]},
            r"policy\[1\], for the move a2, has weight on a1",
        ),
        ([0, 1], {"policy": [{0: 1}, {1: float("nan")}]}, r"policy\[1\].*NaN"),
        ([0, 1], {"policy": [{0: 1}, {1: -1}]}, r"policy\[1\].*negative"),
        ([0, 1], {"policy": [{0: 1}, {}]}, r"policy\[1\].*all zero"),
        ([0, 1], {"policy": [{0: 1}, {"z9": 1}]}, r"policy\[1\] has 'z9'"),
        ([0, 1], {"policy": [{0: 1}, {1: "many"}]}, r"policy\[1\] is not an array of numbers"),
        ([0, 1], {"policy": [{0: 1}, np.ones(80)]}, r"policy\[1\] has the shape \(80,\)"),
        ([0, 1], {"policy": np.ones((3, 81))}, r"shape \(3, 81\).*\(2, 81\)"),
        ([0, 1], {"value": [0, float("nan")]}, r"value\[1\].*NaN"),
        ([0, 1], {"value": [0, 1.5]}, r"value\[1\].*outside"),
        ([0, 1], {"weight": [1, -1]}, r"weight\[1\]"),
        ([0, 1], {"outcome": 2}, "outcome"),
        ([0, 1], {"outcome": 10**400}, "outcome"),
        ([0, 1], {"value": [0, 10**400]}, "value is not an array of numbers"),
        ([0, 1], {"weight": [1, 1e300]}, r"weight\[1\]"),
        ([0, 1], {"policy": [{0: 1}, {1: 10**400}]}, r"policy\[1\] is not an array of numbers"),
        ([0, 1], {"policy": [{0: 1}, {0: 0.001, 1: 1}]}, "has weight on a1"),
        ([0, 1], {"policy": [{0: 1}, {0: 1e-30}]}, "has weight on a1"),
        ([0, 1], {"outcome": float("nan")}, "outcome"),
    ],
)
def test_a_bad_game_is_named_and_loses_no_other(tmp_path, moves, options, message):
    with loader.Writer(tmp_path, "gomoku", 9) as writer:
        add_numbered(writer, 1)
        with pytest.raises(loader.UsageError, match=message):
            writer.add_game(moves, **options)
        add_numbered(writer, 2)
    assert numbered_games(tmp_path) == [1, 2]


@pytest.mark.slow
def test_flushing_by_size_by_time_and_at_exit_needs_neither_torch_nor_ray(tmp_path):
    writer = loader.Writer(tmp_path, "gomoku", flush_positions=6, flush_seconds=None)
    for number in (1, 2, 3):
        add_numbered(writer, number)
    assert numbered_games(tmp_path) == [1, 2]
    copy = pickle.dumps(writer)  # It does not take the waiting game along.
    assert in_forks(lambda: pickle.loads(copy).close(), writer.close) == [0, 0]
    assert numbered_games(tmp_path) == [1, 2]
    writer.close()
    with pytest.raises(loader.UsageError, match="closed"):
        add_numbered(writer, 9)
    with loader.Writer(tmp_path, "gomoku", flush_seconds=0.05) as writer:
        add_numbered(writer, 4)
        wait_until(lambda: numbered_games(tmp_path) == [1, 2, 3, 4])
    code = """import sys; sys.modules["torch"] = sys.modules["ray"] = None; import loader
loader.Writer(sys.argv[1], "gomoku").add_game([0, 1, 2], policy=[{3: 1}] * 3, weight=[5] * 3)"""
    python(code, tmp_path)
    assert numbered_games(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "games"), [("nothing", {2, 3}), ("the first release's", set())])
def test_a_kill_at_every_step(tmp_path, monkeypatch, start, games):
    """Once a converted dataset has its log, a flush has the same steps there as anywhere."""
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 2)
    with loader.Writer(tmp_path / "warm", "gomoku") as writer:  # Or every fork would load kernels.
        add_numbered(writer, 2)

    def write_until_killed():
        die_at_step(step)
        writer = loader.Writer(path, "gomoku")
        for number in games:
            add_numbered(writer, number)
            (tmp_path / f"added-{step}-{number}").touch()
            writer.flush()

    for step in range(1000):
        path = tmp_path / str(step)
        if start != "nothing":
            shutil.copytree(V1 / "gomoku", path)
        (code,) = in_forks(write_until_killed)
        added = {int(file.name[-1]) for file in tmp_path.glob(f"added-{step}-*")}
        if (path / "manifest.json").exists():
            assert main(["verify", str(path)]) == 0
        with loader.Writer(path, "gomoku") as writer:
            add_numbered(writer, 4)
        found = Counter(w for w in loader.Dataset(path)[:].weight.tolist() if w > 1)
        assert set(found.values()) == {3}
        assert added | {4} == found.keys()
        assert not list(path.glob("journals/*"))
        if code == 0:
            break
    assert (step > 15, added) == (True, games)


def race(path, writers, games):
    def write(first):
        with loader.Writer(path, "gomoku", flush_positions=1) as writer:
            for number in range(first, first + games):
                add_numbered(writer, number)

    assert in_forks(*(lambda n=n: write(2 + n * games) for n in range(writers))) == [0] * writers
    found = Counter(w for w in loader.Dataset(path)[:].weight.tolist() if w > 1)
    assert found == dict.fromkeys(range(2, 2 + writers * games), 3)
    assert main(["verify", str(path)]) == 0


@pytest.mark.slow
def test_racing_writers(tmp_path):
    race(tmp_path / "new", 4, 60)
    assert len(list(tmp_path.rglob("*.jsonl"))) == 2
    race(shutil.copytree(V1 / "gomoku", tmp_path / "old"), 4, 5)


@pytest.mark.cluster
def test_racing_writers_on_s3(s3):
    race(f"s3://{s3.bucket()}/run", 3, 6)


@pytest.mark.parametrize("lands", [False, True])
def test_a_flush_that_fails_can_be_repeated(tmp_path, monkeypatch, lands):
    def fail(file, data, real=DiskPath.create):
        if not is_commit(1)(file.path):
            return real(file, data)
        monkeypatch.undo()
        if lands:  # Only the answer is lost.
            file.create(data)
        raise loader.StorageError("outage")

    with loader.Writer(tmp_path, "gomoku") as writer:
        add_numbered(writer, 1)
        monkeypatch.setattr(DiskPath, "create", fail)
        with pytest.raises(loader.StorageError, match="outage"):
            writer.flush()
        add_numbered(writer, 2)
    assert numbered_games(tmp_path) == [1, 2]


@pytest.mark.cluster
def test_a_store_that_ignores_the_condition_is_refused(s3, monkeypatch):
    put = S3Path._put
    monkeypatch.setattr(S3Path, "_put", lambda self, data, writer: put(self, data, None))
    bucket = s3.bucket(V1 / "gomoku")
    for folder in ("new", "gomoku"):
        with pytest.raises(NoConditionalWrites):
            loader.Writer(f"s3://{bucket}/{folder}", "gomoku")
    assert (s3.contents(bucket, "new"), s3.contents(bucket, "gomoku")) == ({}, files(V1 / "gomoku"))


def test_failed_flushes_leave_no_folders_behind(tmp_path, monkeypatch):
    def fill_after(syncs):
        calls = itertools.count()

        def sync(descriptor):
            if next(calls) >= syncs:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync)

    with loader.Writer(tmp_path, "gomoku", flush_seconds=None) as writer:
        add_numbered(writer, 1)
        empty = set(tmp_path.iterdir())
        for syncs, folders in [(0, 0), (1, 0), (3, 1), (0, 1), (0, 1)]:
            fill_after(syncs)
            with pytest.raises(loader.StorageError, match="No space"):
                writer.flush()
            assert len(set(tmp_path.iterdir()) - empty) == folders
        monkeypatch.undo()
    assert (len(set(tmp_path.iterdir()) - empty), numbered_games(tmp_path)) == (1, [1])


@pytest.mark.parametrize("option", ["flush_seconds", "holdout", "timeout", "retry_for"])
def test_a_number_too_large_for_a_float(tmp_path, option):
    with pytest.raises(loader.UsageError, match=option):
        loader.Writer(tmp_path, "gomoku", **{option: 10**400})


def test_a_writer_that_is_passed_to_many_tasks_makes_one_commit(tmp_path):
    def tasks():
        for number in range(1, 30):
            add_numbered(pickle.loads(passed), number)
        assert threading.active_count() == 2

    passed = pickle.dumps(loader.Writer(tmp_path, "gomoku"))
    assert in_forks(tasks) == [0]
    assert (numbered_games(tmp_path), loader.Dataset(tmp_path).commit) == (list(range(1, 30)), 1)


def test_a_holdout_takes_whole_games_and_the_same_ones_as_convert(tmp_path):
    games = [[15 * x + y, 200, 201] for x in range(8) for y in range(x, 8)]  # No mirror images
    with loader.Writer(tmp_path / "run", "gomoku", holdout=0.3, flush_positions=40) as writer:
        for moves in games:
            writer.add_game(moves, weight=[0, 1, 1])
    lines = ("_".join(map(loader.cell_name, moves)) + "\n" for moves in games)
    (tmp_path / "games.txt").write_text("".join(lines))
    convert(tmp_path / "games.txt", tmp_path / "converted", holdout=0.3, where="ply > 0")
    convert(tmp_path / "run", tmp_path / "again", holdout=0.3)
    for split in ("train", "val"):
        expected = samples(tmp_path / "converted", split)
        assert samples(tmp_path / "run", split) == samples(tmp_path / "again", split) == expected
    assert 10 < expected.total() < 60


def test_the_sources_of_held_out_games(tmp_path):
    with loader.Writer(tmp_path, "go", 9, holdout=0.5) as writer:
        for length in range(2, 12):
            writer.add_game(range(length), weight=[0] * (length - 2) + [1, 1])
    for split in ("train", "val"):
        data = loader.Dataset(tmp_path, split)
        assert [data.source(index).ply for index in data.indices] == data[:].move.tolist()


def test_opening_reads_as_little_after_many_commits_as_after_few(tmp_path, monkeypatch):
    def reads_of_opening():
        read = []
        with monkeypatch.context() as patch:
            for name in ("read", "read_range", "names", "walk"):
                real = getattr(DiskPath, name)
                patch.setattr(DiskPath, name, lambda *a, real=real: read.append(a) or real(*a))
            writer = pickle.loads(pickle.dumps(loader.Writer(tmp_path, "gomoku")))
            feed = loader.Feed(tmp_path, 4, window=20)
            assert len(indices(feed)) == 5
            with writer:
                add_numbered(writer, 1)
        return len(read)

    monkeypatch.setattr(log, "SUMMARY_COMMITS", 4)
    write_games(tmp_path, range(1, 18))
    few = reads_of_opening()
    write_games(tmp_path, range(1, 64))
    assert reads_of_opening() == few


def test_places_that_a_writer_refuses(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(loader.UsageError, match="other files"):
        loader.Writer(tmp_path, "gomoku")
    writer = loader.Writer(tmp_path / "run", "gomoku", flush_seconds=None)
    with pytest.raises(loader.UsageError, match="holds gomoku 15×15"):
        loader.Writer(tmp_path / "run", "gomoku", 9)
    add_numbered(writer, 1)
    for overwrite in (False, True):
        with pytest.raises(loader.UsageError, match="has grown"):
            convert(V1 / "gomoku.txt", tmp_path / "run", overwrite=overwrite)
    writer.close()
    assert len(loader.Dataset(tmp_path / "run")) == 3
