"""A conversion may stall at any step, lose its claim, and wake, without harming the dataset."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import loader
from loader.dataset import claim
from loader.dataset.build import describe_build, new_manifest, write_shard
from loader.dataset.publish import Destination
from loader.dataset.snapshot import Snapshot
from loader.storage import locate

OLD, STALLED, NEW = "a" * 16, "b" * 16, "c" * 16
CALLS = ("read", "size", "walk", "names", "write", "replace", "move_to", "delete", "prune")


@pytest.fixture
def publish(dataset, monkeypatch):
    """The steps of a conversion in its destination. Claims lapse at once, and are not renewed."""
    monkeypatch.setattr(claim, "ABANDONED_SECONDS", 0)
    monkeypatch.setattr(claim, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(claim.random.SystemRandom, "uniform", lambda *_: 0.01)  # after a tie
    split = Snapshot.open(locate(dataset)).split("train")
    table = split.read_block(0)

    def run(destination, build, midway=lambda: None):
        with destination.claimed():
            destination.prepare(build)
            shard = write_shard(destination.folder / build, "train", 0, 0, split.game, table)
            midway()
            described = describe_build(build, {}, {"rejected": 0}, [shard])
            destination.publish(new_manifest(split.game, described, len(table)))

    return run


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except loader.LoaderError:
        return False
    return True


@contextlib.contextmanager
def stalling(store, step, meanwhile):
    """Call `meanwhile` before this thread's call to the store with that number."""
    calls, thread = itertools.count(), threading.current_thread()

    def counted(method):
        def call(*arguments, **keywords):
            if threading.current_thread() is thread and next(calls) == step:
                meanwhile()
            return method(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS:
            patch.setattr(store, name, counted(getattr(store, name)))
        yield


def readable_build(folder):
    snapshot = Snapshot.open(folder)
    assert list(snapshot.split("train").blocks())
    return snapshot.manifest.builds[0].id


def race(publish, folder, step, successor, wakes):
    """Stall one conversion at a step, and run another. None if it has fewer steps."""
    first, paused, go_on, second = Destination(folder, True), *(threading.Event() for _ in "ab"), []

    def midway():
        if wakes == "midway":
            paused.set()
            go_on.wait()

    def take_over():
        had_claim = first.claim.file.exists()
        second.append(pool.submit(succeeds, publish, Destination(folder, True), successor, midway))
        second[0].add_done_callback(lambda _: paused.set())
        paused.wait()
        if wakes == "with its claim renewed" and had_claim:
            first.claim._write()

    with ThreadPoolExecutor(1) as pool:
        try:
            with stalling(type(folder), step, take_over):
                won = succeeds(publish, first, STALLED)
            if won:
                readable_build(folder)
        finally:
            go_on.set()
    return (won, second[0].result()) if second else None


def check_every_step(publish, root, before, successor, wakes):
    outcomes = set()
    for step in itertools.count():
        folder = root / str(step)
        if before:
            publish(Destination(folder, False), before)
        if not (outcome := race(publish, folder, step, successor, wakes)):
            break
        winners = set(itertools.compress((STALLED, successor), outcome))
        if winners or before:
            # One that published and was then taken over reports an error, but its dataset is whole.
            assert readable_build(folder) in (winners or {before, STALLED}), step
        outcomes.add(outcome)
    assert (False, True) in outcomes


@pytest.mark.slow
@pytest.mark.parametrize("wakes", ["midway", "afterwards", "with its claim renewed"])
@pytest.mark.parametrize("builds", [(OLD, NEW), (None, NEW), (OLD, OLD), (OLD, STALLED)])
def test_a_stall_at_every_step(publish, tmp_path, builds, wakes):
    before, successor = builds
    check_every_step(publish, locate(tmp_path), before, successor, wakes)


@pytest.mark.cluster
def test_a_late_manifest_cannot_land_on_s3(publish, s3, monkeypatch):
    folder = locate(f"s3://{s3.bucket()}/out")
    move = type(folder).move_to

    def late(staged, target):
        monkeypatch.setattr(type(folder), "move_to", move)
        publish(Destination(folder, False), NEW)
        move(staged, target)

    monkeypatch.setattr(type(folder), "move_to", late)
    with pytest.raises(loader.StorageError, match="taken over"):
        publish(Destination(folder, False), STALLED)
    assert readable_build(folder) == NEW


def test_a_deletion_that_was_cut_off_elsewhere_blocks_only_that_build(publish, tmp_path):
    left = tmp_path / f"{claim.PREFIX}00.deleting"
    left.write_text(f'{{"machine": "elsewhere", "pid": 1, "names": ["{OLD}/train-000000.tar"]}}')
    publish(Destination(locate(tmp_path), True), NEW)
    with pytest.raises(loader.StorageError, match=f"delete {left} and run"):
        publish(Destination(locate(tmp_path), True), OLD)
    left.unlink()
    publish(Destination(locate(tmp_path), True), OLD)
    assert readable_build(locate(tmp_path)) == OLD
