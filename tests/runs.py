"""Small growing datasets whose games can be told apart, and ways to disturb them."""

import dataclasses
import fcntl
import multiprocessing
import os
import signal
from collections import Counter
from unittest import mock

import loader
from loader.dataset.holdout import holdout_to_use, store_share
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import pack_origins, unpack_origins
from loader.storage import DiskPath, locate


def add_numbered(writer, number):
    """A game of three moves whose positions all have its number as their weight."""
    writer.add_game([0, 1, 2], weight=[number] * 3)


def numbered_games(path):
    counts = Counter(loader.Dataset(path)[:].weight.tolist()) if len(loader.Dataset(path)) else {}
    assert set(counts.values()) <= {3}
    return sorted(counts)


def write_games(path, numbers, **options):
    """One commit for each game."""
    with loader.Writer(path, "gomoku", flush_positions=1, **options) as writer:
        for number in numbers:
            add_numbered(writer, number)
    return path


def games_in_order(path):
    """The number of each game, by its place in the dataset."""
    return [int(number) for number in loader.Dataset(path)[::3].weight]


def share_of(path, named=None):
    """The holdout's share that an append would use."""
    return holdout_to_use(locate(path), named, "game")[0]


def set_share(path, share):
    """Without opening a writer, which would recover journals."""
    store_share(Snapshot.open(locate(path)), share)


def names_in(path):
    """The path of every file from that folder, on a disk or in a bucket."""
    folder = locate(path)
    return [file.path[len(folder.path) + 1 :] for file in folder.walk()]


def stored(path):
    """The content of every file."""
    folder = locate(path)
    return {name: (folder / name).read() for name in names_in(path)}


def remove(path, wanted):
    """Delete the files for whose names `wanted` holds. There must be some."""
    names = list(filter(wanted, names_in(path)))
    assert names
    for name in names:
        (locate(path) / name).delete()
        (locate(path) / name.rpartition("/")[0]).prune()


def is_commit(*numbers):
    return lambda name: name.endswith(tuple(f"/{number:010d}.json" for number in numbers))


def as_in_format_2(folder):
    """Take out of a run on a disk all that releases of format 2 did not write."""
    remove(folder, lambda n: n.endswith((".newest", ".manifest", "/commit.json", ".totals.json")))
    for file in folder.glob("*/sources.bin"):
        origins = unpack_origins(file.read_bytes(), file)
        file.write_bytes(pack_origins(dataclasses.replace(origins, copied=False)))


def in_forks(*functions):
    processes = [multiprocessing.get_context("fork").Process(target=each) for each in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lying_locks():
    """Inside this, every lock is granted, as on a network disk that keeps none."""
    return mock.patch.object(fcntl, "flock", lambda *_: None)


def stale_pointer():
    """Inside this, no commit moves the pointer, as on GCS when many writers try at once."""

    def try_replace(file, data, real=DiskPath.try_replace):
        return not file.path.endswith(".newest") and real(file, data)

    return mock.patch.object(DiskPath, "try_replace", try_replace)


def die_at_step(step):
    """In a fork: be killed before the call with that number that changes the disk."""
    calls = iter(range(step))
    for name in ("fsync", "link", "replace", "unlink", "mkdir", "rmdir"):

        def counted(*arguments, real=getattr(os, name), **keywords):  # noqa: B008
            if next(calls, None) is None:
                die()
            return real(*arguments, **keywords)

        setattr(os, name, counted)
