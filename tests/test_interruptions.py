"""A writer's games are stored once, however its process ends or is interrupted."""

import itertools
import pickle
import sys

import pytest

import loader
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests.helpers import ROOT, fresh
from tests.runs import add_numbered, games_in_order, numbered_games

POOLS = """
import concurrent.futures, multiprocessing, sys, loader
path, kind, method, how = sys.argv[1:]
inherited = None

def play(task):
    number, writer = task
    writer = writer or inherited or loader.Writer(path, "gomoku")
    if kind == "with Pool":
        with writer:
            writer.add_game([0, 1, 2], weight=[number] * 3)
    else:
        writer.add_game([0, 1, 2], weight=[number] * 3)

if __name__ == "__main__":
    own = loader.Writer(path, "gomoku")
    play((1, own))
    if kind == "with Pool":
        own = loader.Writer(path, "gomoku")
    inherited = own if how == "inherited" else None
    tasks = [(number, own if how == "passed" else None) for number in range(2, 9)]
    context = multiprocessing.get_context(method)
    if kind == "executor":
        with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
            list(pool.map(play, tasks))
    elif kind == "with Pool":
        with context.Pool(2) as pool:
            pool.map(play, tasks, 1)
    else:
        pool = context.Pool(2, maxtasksperchild=3)
        pool.map(play, tasks, 1)
        pool.close()
        pool.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "how"),
    [
        ("Pool", "fork", "inherited"),
        ("Pool", "forkserver", "passed"),
        ("executor", "fork", "made there"),
        ("executor", "spawn", "passed"),
        ("with Pool", "fork", "passed"),
    ],
)
def test_the_workers_of_a_pool_commit_when_they_end(tmp_path, kind, method, how):
    (tmp_path / "play.py").write_text(POOLS)
    done = fresh(tmp_path / "play.py", tmp_path / "run", kind, method, how, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert numbered_games(tmp_path / "run") == list(range(1, 9))
    assert not done.stderr


@pytest.mark.slow
def test_games_that_are_added_while_the_process_ends(tmp_path):
    code = """
import atexit, multiprocessing, sys, threading, loader
def add(number):
    loader.Writer(sys.argv[1], "gomoku").add_game([0, 1, 2], weight=[number] * 3)
def add_late(number):
    threading.Thread(target=lambda: (threading.main_thread().join(), add(number))).start()
atexit.register(add, 1)
add(2)
child = multiprocessing.get_context("fork").Process(target=add_late, args=(3,))
child.start()
child.join()
add_late(4)
"""
    done = fresh("-c", code, tmp_path, cwd=ROOT)
    assert (done.stderr, numbered_games(tmp_path)) == ("", [1, 2, 3, 4])


def at_each_line(files, interrupt, work, every=1):
    """Call work(step) again and again, with `interrupt` before one more of its lines each time.

    A trace function runs between two lines of the thread, as a signal handler does. A line that
    runs many times is interrupted only the first time. Returns how many calls were made.
    """
    interrupted = set()
    for step in itertools.count():
        pending = [True]

        def trace(frame, event, _, pending=pending, step=step):
            line = frame.f_code.co_filename, frame.f_lineno
            if not pending or not line[0].endswith(files):
                return None
            if event == "line" and line not in interrupted:
                interrupted.add(line)
                if len(interrupted) % every == 0:
                    pending.clear()
                    interrupt(step)
            return trace

        sys.settrace(trace)
        try:
            work(step)
        finally:
            sys.settrace(None)
        if pending:
            break
    return step + 1


WRITING = ("writer/writer.py", "flushing.py", "committing.py", "recovery.py", "/journal.py")


@pytest.mark.slow
def test_ctrl_c_at_every_line_of_a_flush(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    def work(step):
        trace = sys.gettrace()
        sys.settrace(None)
        add_numbered(writer, 1 + 2 * step)
        add_numbered(writer, 2 + 2 * step)
        sys.settrace(trace)
        try:
            writer.flush()
        except KeyboardInterrupt:
            writer.flush()

    with loader.Writer(tmp_path, "gomoku") as writer:
        steps = at_each_line(WRITING, interrupt, work)
    assert steps > 60
    assert games_in_order(tmp_path) == list(range(1, 1 + 2 * steps))


def flush_from_a_handler_at_every_line(path, files, every=1):
    def handler(_):
        nonlocal seen
        added.append(number := next(numbers))
        add_numbered(writer, number)
        writer.flush()
        # It may exit at once, so all that was added must be there.
        seen = seen.at(None)
        assert seen.positions >= 3 * len(added)

    def work(_):
        for number in itertools.islice(numbers, 2):
            add_numbered(writer, number)
            added.append(number)
        writer.flush()

    numbers, added = itertools.count(1), []
    with pickle.loads(pickle.dumps(loader.Writer(path, "gomoku"))) as writer:
        seen = Snapshot.open(locate(path))
        steps = at_each_line(files, handler, work, every)
    assert numbered_games(path) == sorted(added)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("files", [WRITING, ("dataset/log.py", "disk.py", "threading.py")])
def test_a_signal_handler_flushes_at_every_line(tmp_path, files):
    assert flush_from_a_handler_at_every_line(tmp_path, files) > 60


def test_a_signal_handler_flushes_while_the_store_holds_a_lock(s3):
    path = f"s3://{s3.bucket()}/run"
    assert flush_from_a_handler_at_every_line(path, ("/queue.py", "bucket.py"), every=7) > 8
