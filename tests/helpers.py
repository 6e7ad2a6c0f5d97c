import contextlib
import subprocess
import sys
import tarfile
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import loader
from loader.conversion import exchange, runner, shuffle
from loader.dataset import build
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests import reference, warm

ROOT = Path(__file__).parent.parent
ROWS = 6000
FIELDS = ("inputs", "move", "to_play", "outcome", "has_outcome", "mask", "index")
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}
# With fewer simulations the actors outrun the learner, and each epoch is longer than the last.
TINY_SELFPLAY = ["--size=5", "--simulations=32", "--wait-for=100", "--match-games=2"]
# Where Triton's kernels run: on a card, or else in its interpreter.
TRITON = {"backend": "triton", "device": "cuda" if torch.cuda.is_available() else "cpu"}


@contextlib.contextmanager
def small_shards(block=50, shard=1000, task=700, fan_out=3):
    """Make a small corpus take the paths of a huge one. Only for workers=0."""
    with (
        mock.patch.object(build, "BLOCK_POSITIONS", block),
        mock.patch.object(shuffle, "SHARD_POSITIONS", shard),
        mock.patch.object(exchange, "TASK_POSITIONS", task),
        mock.patch.object(exchange, "FAN_OUT", fan_out),
        mock.patch.object(runner, "_BYTES_IN_MEMORY", 50_000),
    ):
        yield


def convert(source, dest, **options):
    """In this process, with warnings kept in `summary.warnings` for the test to look at."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", loader.LoaderWarning)
        summary = loader.convert(source, dest, **{"workers": 0} | options)
    object.__setattr__(summary, "warnings", [str(warning.message) for warning in caught])
    return summary


def write_dataset(folder, game, table, block=8192):
    """A dataset of any table, with right checksums and no check of its content."""
    with mock.patch.object(build, "BLOCK_POSITIONS", block):
        shard = build.write_shard(locate(folder) / "0", "train", 0, 0, game, table)
        described = build.describe_build("0", {}, {"rejected": 0}, [shard])
    (folder / "manifest.json").write_bytes(build.new_manifest(game, described, 0).to_bytes())
    return folder


def first_block(path):
    """A dataset's game, and its first block as a table."""
    split = Snapshot.open(locate(path)).split("train")
    return split.game, split.read_block(0)


def records(path):
    """A dataset's blocks as WebDataset yields them, undecoded. That package is not needed."""
    found = {}
    for shard in sorted(path.rglob("train-*.tar")):
        with tarfile.open(shard) as archive:
            for member in archive:
                key, _, name = member.name.partition(".")
                found.setdefault(key, {"__key__": key})[name] = archive.extractfile(member).read()
    return list(found.values())


def fresh(*arguments, **options):
    """Python in a new process. The options are those of `subprocess.run`."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=warm.TIMEOUT, **options)


def module(name, *arguments, **options):
    """`python -m name`, in a warm fork unless an option such as `preexec_fn` rules that out."""
    if options.keys() <= {"cwd", "env"}:
        return warm.run(name, *arguments, **options)
    return fresh("-m", name, *arguments, **options)


def cli(*arguments, **options):
    return module("loader", *arguments, **options)


def job(name, *arguments, **options):
    return module(f"jobs.{name}", *arguments, cwd=ROOT, **options)


def python(code, *arguments, **options):
    """What `code` prints, in a fresh process: for tests of imports, memory and exit."""
    done = fresh("-c", code, *arguments, cwd=ROOT, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder, sources=False):
    """Without those that say where positions came from, unless `sources`."""
    found = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    return {name: data for name, data in found.items() if sources or not is_sources(name)}


def is_sources(name):
    return name.endswith(("/sources.bin", ".sources"))


def whole(path, **options):
    """A split as one batch, in the order of its index."""
    size = loader.Feed(path, 1, split=options.get("split", "train")).num_positions
    return next(iter(loader.Feed(path, size, **{"shuffle": False} | options)))


def samples(path, split="train"):
    """The multiset of (history, label)."""
    batch = whole(path, split=split, encoding="boards")
    return Counter(
        zip((b.tobytes() for b in batch.inputs.numpy()), batch.move.tolist(), strict=True)
    )


def expected_samples(games, known=8):
    return Counter((reference.history(m, known=known).tobytes(), label) for m, label in games)


def indices(batches):
    """The real samples of each step."""
    return [batch.index[batch.mask].tolist() for batch in batches]


def served(batches):
    """The real samples of all steps, sorted."""
    return sorted(index for step in indices(batches) for index in step)


def assert_same(batches, others):
    batches, others = list(batches), list(others)
    assert len(batches) == len(others) > 0
    for batch, other in zip(batches, others, strict=True):
        for field in FIELDS:
            torch.testing.assert_close(getattr(batch, field), getattr(other, field), **EXACTLY)
        torch.testing.assert_close(batch.extras, other.extras, **EXACTLY)


def slow(*values):
    """Parameters that `make quick` leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # It ended between those two questions.
        return True


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result
