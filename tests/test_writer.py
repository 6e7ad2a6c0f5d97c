"""Adding games to a dataset: checked, durable, and from many processes."""

import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest

import loader
from loader.cli import main
from loader.dataset import commits
from loader.storage import DiskPath, NoConditionalWrites
from loader.storage.s3 import S3Path
from tests.helpers import ROOT, convert, files, indices, python, samples, slow, wait_until

V1 = ROOT / "tests/fixtures/v1"


def add_numbered(writer, number):
    """A game of three moves whose positions all have its number as their weight."""
    writer.add_game([0, 1, 2], weight=[number] * 3)


def numbered_games(path):
    counts = Counter(loader.Dataset(path)[:].weight.tolist()) if len(loader.Dataset(path)) else {}
    assert set(counts.values()) <= {3}
    return sorted(counts)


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


def test_flushing_by_size_by_time_and_at_exit_needs_neither_torch_nor_ray(tmp_path):
    writer = loader.Writer(tmp_path, "gomoku", flush_positions=6, flush_seconds=None)
    for number in (1, 2, 3):
        add_numbered(writer, number)
    assert numbered_games(tmp_path) == [1, 2]
    with pickle.loads(pickle.dumps(writer)):  # A copy does not take the waiting game along.
        pass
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


def in_forks(*functions):
    processes = [multiprocessing.get_context("fork").Process(target=each) for each in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("start", ["nothing", *slow("the first release's")])
def test_a_kill_at_every_step(tmp_path, monkeypatch, start):
    monkeypatch.setattr(commits, "SUMMARY_COMMITS", 2)
    with loader.Writer(tmp_path / "warm", "gomoku") as writer:  # Or every fork would load kernels.
        add_numbered(writer, 2)

    def write_until_killed():
        calls = iter(range(step))
        for name in ("fsync", "link", "replace", "unlink", "mkdir"):
            real = getattr(os, name)

            def counted(*arguments, real=real, **keywords):
                if next(calls, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **keywords)

            setattr(os, name, counted)
        writer = loader.Writer(path, "gomoku")
        for number in (2, 3):
            add_numbered(writer, number)
            writer.flush()
            (tmp_path / f"flushed-{step}-{number}").touch()

    for step in range(1000):
        path = tmp_path / str(step)
        if start != "nothing":
            shutil.copytree(V1 / "gomoku", path)
        (code,) = in_forks(write_until_killed)
        flushed = {int(file.name[-1]) for file in tmp_path.glob(f"flushed-{step}-*")}
        if (path / "manifest.json").exists():
            assert main(["verify", str(path)]) == 0
        with loader.Writer(path, "gomoku") as writer:
            add_numbered(writer, 4)
        found = Counter(w for w in loader.Dataset(path)[:].weight.tolist() if w > 1)
        assert set(found.values()) == {3}
        assert flushed | {4} <= found.keys()
        if code == 0:
            break
    assert (step > 25, flushed) == (True, {2, 3})


def race(path, writers, games):
    def write(first):
        with loader.Writer(path, "gomoku", flush_positions=1) as writer:
            for number in range(first, first + games):
                add_numbered(writer, number)

    assert in_forks(*(lambda n=n: write(2 + n * games) for n in range(writers))) == [0] * writers
    found = Counter(w for w in loader.Dataset(path)[:].weight.tolist() if w > 1)
    assert found == dict.fromkeys(range(2, 2 + writers * games), 3)
    assert main(["verify", str(path)]) == 0


def test_racing_writers(tmp_path):
    race(tmp_path / "new", 4, 60)
    assert len(list(tmp_path.rglob("*.jsonl"))) == 2
    race(shutil.copytree(V1 / "gomoku", tmp_path / "old"), 4, 5)


@pytest.mark.cluster
def test_racing_writers_on_s3(s3):
    race(f"s3://{s3.bucket()}/run", 3, 6)


@pytest.mark.parametrize("lands", [False, True])
def test_a_flush_that_fails_can_be_repeated(tmp_path, monkeypatch, lands):
    def fail(file, data):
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


def test_places_that_a_writer_refuses(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(loader.UsageError, match="other files"):
        loader.Writer(tmp_path, "gomoku")
    writer = loader.Writer(tmp_path / "run", "gomoku", flush_seconds=None)
    with pytest.raises(loader.UsageError, match="holds gomoku 15×15"):
        loader.Writer(tmp_path / "run", "gomoku", 9)
    add_numbered(writer, 1)
    with pytest.raises(loader.UsageError, match="--overwrite"):
        convert(V1 / "gomoku.txt", tmp_path / "run")
    convert(V1 / "gomoku.txt", tmp_path / "run", overwrite=True)
    assert files(tmp_path / "run") == files(V1 / "gomoku")
    with pytest.raises(loader.DataError, match="replaced"):
        writer.close()


def test_ctrl_c_at_every_line_of_a_flush(tmp_path):
    def interrupt(frame, event, _):
        if not frame.f_code.co_filename.endswith(("writer.py", "commits.py")):
            return None
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return interrupt

    with loader.Writer(tmp_path, "gomoku", flush_seconds=None) as writer:
        for step in itertools.count():
            writer.add_game([step])
            lines = itertools.count()
            try:
                sys.settrace(interrupt)
                writer.flush()
                break
            except KeyboardInterrupt:
                writer.flush()
            finally:
                sys.settrace(None)
    assert step > 20
    assert loader.Dataset(tmp_path)[:].move.tolist() == list(range(step + 1))


@pytest.mark.parametrize("case", ["grown", "moved", "rotated", "other flags", "a Writer's"])
def test_appending_never_doubles_what_is_there(tmp_path, case):
    (source := tmp_path / "source").mkdir()

    def add(*rows):
        for row in rows:
            if case == "a Writer's":
                with loader.Writer(source, "gomoku") as writer:
                    writer.add_game([row, 112])
            else:
                (source / f"{row}.txt").write_text(f"a{row}_h8\n")

    add(1, 2)
    convert(source, tmp_path / "run", append=True)
    before = files(tmp_path / "run", sources=True)
    add(*[3] * (case != "other flags"))
    if case == "moved":
        source = source.rename(tmp_path / "elsewhere")
    if case == "rotated":
        (source / "1.txt").unlink()
    with pytest.raises(loader.UsageError, match=r"already has [12] of these"):
        convert(source, tmp_path / "run", append=True, seed=int(case == "other flags"))
    assert files(tmp_path / "run", sources=True) == before
    (tmp_path / "new.txt").write_text("a1_h8\na9_h8\n")  # One game is the same by chance.
    assert convert(tmp_path / "new.txt", tmp_path / "run", append=True).commit == 2


def test_appending_without_the_datasets_holdout_warns(corpus, tmp_path):
    convert(corpus, tmp_path, holdout=0.3)
    (warning,) = convert(V1 / "gomoku.txt", tmp_path, append=True).warnings
    assert "--holdout 0.3" in warning


def test_appending_to_a_dataset_of_the_first_release(tree_file, tmp_path, capsys):
    path = shutil.copytree(V1 / "gomoku", tmp_path / "old")
    summary = convert(tree_file, path, append=True)
    assert (summary.commit, summary.changed) == (1, True)
    convert(tree_file, tmp_path / "alone")
    assert samples(path) == samples(V1 / "gomoku") + samples(tmp_path / "alone")
    assert json.loads((path / "manifest.json").read_text())["version"] == 2  # which that refuses

    before = files(path, sources=True)
    assert not convert(tree_file, path, append=True).changed
    again = convert(V1 / "gomoku.txt", path, overwrite=True)  # its first conversion
    assert (again.changed, "commits since" in again.warnings[0]) == (False, True)
    assert files(path, sources=True) == before

    saved, feed = json.loads((V1 / "state.json").read_text()), loader.Feed(path, 4, seed=7)
    feed.load_state_dict(saved["state"])
    assert (indices(feed), feed.commit, feed.refresh()) == (saved["indices"], 0, 1)
    main(["info", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["positions"] == {"train": samples(path).total()}


def test_damage_to_commits_is_never_silent(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(commits, "SUMMARY_COMMITS", 4)
    with loader.Writer(tmp_path, "gomoku", flush_positions=1) as writer:
        for number in range(1, 8):
            add_numbered(writer, number)
    (log,) = tmp_path.glob("commits-*")
    for file in (log / "0000000006.json", next(log.glob("*.jsonl"))):
        data = file.read_bytes()
        for damaged in (data[:-9], data.replace(b'"positions":3', b'"positions":2'), b""):
            file.write_bytes(damaged)
            with pytest.raises(loader.DataError, match=file.name):
                loader.Feed(tmp_path, 1)
        file.write_bytes(data)
    (log / "0000000006.json").unlink()
    with pytest.raises(loader.DataError, match=r"0000000006\.json is missing"):
        loader.Feed(tmp_path, 1)
    (log / "0000000005.json").unlink()
    assert main(["verify", str(tmp_path)]) == 3
    assert "0000000005.json is missing" in capsys.readouterr().err
