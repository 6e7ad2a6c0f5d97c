"""A dataset appears whole or not at all, and nothing else is ever touched."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

import loader
from loader.dataset import claim
from loader.storage import locate
from tests.helpers import ROOT, ROWS, convert, files, fresh, samples, small_shards, whole

# A real conversion that, before its third shard, waits for a line on standard input.
STALLING = """
import signal, sys
from loader.cli import main
from loader.conversion import exchange, runner, shuffle
from loader.dataset import build

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
write = shuffle.write_shard
def stalling(folder, split, number, *more, **options):
    if number == 2:
        print("stalled", flush=True)
        sys.stdin.readline()
    return write(folder, split, number, *more, **options)
shuffle.write_shard = stalling
# As `small_shards` sets them. Importing that would import torch, which takes seconds.
build.BLOCK_POSITIONS, shuffle.SHARD_POSITIONS = 50, 1000
exchange.TASK_POSITIONS, exchange.FAN_OUT, runner._BYTES_IN_MEMORY = 700, 3, 50_000
sys.exit(main(["convert", "--workers=0", *sys.argv[1:]]))
"""


@pytest.fixture
def stalled():
    started = []

    def start(*arguments):
        command = [sys.executable, "-c", STALLING, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        assert started[-1].stdout.readline() == "stalled\n", started[-1].stderr.read()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_the_same_command_finishes_the_job(corpus, dataset, tmp_path, stalled, how):
    process = stalled(corpus, tmp_path)
    process.send_signal(how)
    assert process.wait() == (-how if how == signal.SIGKILL else 130)
    assert not (tmp_path / "manifest.json").exists()
    complete = {file: stamp for file, stamp in stamps(tmp_path).items() if file.suffix == ".tar"}
    (next(iter(complete)).parent / "train-000002.tar.0a1b2c3d.board-loader-partial").touch()
    with small_shards():
        assert convert(corpus, tmp_path).shards_kept == len(complete) == 2
    assert files(tmp_path) == files(dataset)
    assert complete.items() <= stamps(tmp_path).items()


def test_the_same_on_s3(corpus, dataset, s3, stalled):
    bucket = s3.bucket()
    process = stalled(corpus, f"s3://{bucket}/out")
    process.kill()
    process.wait()
    assert "manifest.json" not in s3.contents(bucket, "out")
    with small_shards():
        assert convert(corpus, f"s3://{bucket}/out").shards_kept == 2
        assert s3.contents(bucket, "out") == files(dataset)
        convert(corpus, f"s3://{bucket}/out", seed=1, overwrite=True)
    assert s3.contents(bucket, "out").keys() & files(dataset).keys() == {"manifest.json"}
    assert len(s3.contents(bucket, "out")) == len(files(dataset))


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 10**9], ids=["temporary file", "first shard"])
def test_a_full_disk(corpus, tmp_path, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    convert(corpus, tmp_path / "clean")
    code = (
        "from loader import cli; from loader.conversion import runner; "
        f"runner._BYTES_IN_MEMORY = {room}; exit(cli.main())"
    )
    done = fresh("-c", code, "convert", corpus, tmp_path / "out", "--workers=0", preexec_fn=limit)
    assert (done.returncode, "Traceback" in done.stderr) == (4, False)
    assert not (tmp_path / "out").exists()
    convert(corpus, tmp_path / "out")
    assert files(tmp_path / "out") == files(tmp_path / "clean")


def test_a_disk_that_fills_between_shards(corpus, dataset, tmp_path, monkeypatch):
    def sync(descriptor, real=os.fsync):
        if len(list(tmp_path.rglob("*.tar"))) == 3:
            raise OSError(28, "No space left on device")
        real(descriptor)

    with small_shards():
        with monkeypatch.context() as patch, pytest.raises(loader.StorageError, match="No space"):
            patch.setattr(os, "fsync", sync)
            convert(corpus, tmp_path)
        assert all(name.endswith(".tar") for name in files(tmp_path))
        assert convert(corpus, tmp_path).shards_kept == 3
    assert files(tmp_path) == files(dataset)


def test_repeating_changes_nothing_but_mends_damage(corpus, dataset, copy):
    before = stamps(copy)
    with small_shards():
        assert "Already up to date" in str(convert(corpus, copy))
        assert stamps(copy) == before
        next(copy.rglob("*.tar")).write_bytes(b"damaged")
        convert(corpus, copy)
    assert files(copy) == files(dataset)


def test_the_old_dataset_is_readable_until_the_new_is_whole(corpus, dataset, copy, stalled):
    with pytest.raises(loader.UsageError, match="--overwrite"):
        convert(corpus, copy, seed=1)
    (build,) = (folder for folder in copy.iterdir() if folder.is_dir())
    mine = [copy / "notes.txt", build / "mine.tar"]
    for file in mine:
        file.write_text("mine")
    process = stalled(corpus, copy, "--seed=1", "--overwrite")
    assert whole(copy).move.tolist() == whole(dataset).move.tolist()
    process.communicate("go\n")
    assert process.returncode == 0
    assert whole(copy).move.tolist() != whole(dataset).move.tolist()
    assert samples(copy) == samples(dataset)
    assert list(build.iterdir()) == [mine[1]]
    assert mine[0].read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["h8_h7.txt.board2action.txt", "manifest.json", "a/train-000000.tar"]
)
def test_a_folder_of_other_files_is_refused(corpus, tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / name).write_text("{}")
    with pytest.raises(loader.UsageError, match="holds no dataset"):
        convert(corpus, tmp_path, overwrite=True)
    assert files(tmp_path) == {name: b"{}"}


def test_two_conversions_cannot_mix(corpus, dataset, tmp_path, stalled):
    first = stalled(corpus, tmp_path)
    with pytest.raises(loader.StorageError, match="Another conversion"):
        convert(corpus, tmp_path, seed=1, overwrite=True)
    first.communicate("go\n")
    assert files(tmp_path) == files(dataset)


def test_a_frozen_conversion_loses_its_claim_for_good(corpus, tmp_path, stalled, monkeypatch):
    monkeypatch.setattr(claim, "ABANDONED_SECONDS", 0.5)
    frozen = stalled(corpus, tmp_path)
    frozen.send_signal(signal.SIGSTOP)
    convert(corpus, tmp_path, seed=1)
    published = (tmp_path / "manifest.json").read_bytes()
    frozen.send_signal(signal.SIGCONT)
    assert "taken over" in frozen.communicate("go\n")[1]
    assert (tmp_path / "manifest.json").read_bytes() == published
    assert samples(tmp_path).total() == ROWS


def test_a_claim_from_a_dead_machine_lapses(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "ABANDONED_SECONDS", 0.5)
    left = locate(tmp_path) / f"{claim.PREFIX}00"
    left.write(json.dumps({"machine": "elsewhere", "pid": 1}).encode())
    convert(corpus, tmp_path)
    assert not left.exists()


def test_an_emptied_manifest_is_mended_with_overwrite(corpus, dataset, copy):
    (copy / "manifest.json").write_bytes(b"")
    with pytest.raises(loader.UsageError, match="--overwrite"):
        convert(corpus, copy)
    with small_shards():
        convert(corpus, copy, overwrite=True)
    assert files(copy) == files(dataset)
