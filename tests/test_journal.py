"""Once `add_game` has returned, the game outlives its process, and is stored exactly once."""

import contextlib
import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

import loader
from loader.cli import main
from loader.dataset import journal, recovery
from loader.errors import DeniedError
from loader.storage import DiskPath, locate
from loader.storage.s3 import S3Path
from loader.writer import flushing, writer
from tests import own_games
from tests.helpers import ROOT, assert_same, fresh
from tests.runs import (
    add_numbered,
    die,
    die_at_step,
    games_in_order,
    in_forks,
    lying_locks,
    numbered_games,
    set_share,
    stored,
    write_games,
)
from tests.test_interruptions import at_each_line

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")


@pytest.fixture
def run(tmp_path):
    return write_games(tmp_path / "run", [1])


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.cluster)])
def anywhere(request, run, tmp_path, monkeypatch):
    monkeypatch.setenv("BOARD_LOADER_JOURNALS", str(tmp_path / "lasting"))
    if request.param == "disk":
        return run
    return f"s3://{request.getfixturevalue('s3').bucket(run)}/run"


def journals(path):
    return journal.journal_files(locate(path))


def leave_games(path, numbers, last_act=lambda writer: None):
    """Returns the journal of a writer that was killed."""

    def play():
        own = loader.Writer(path, "gomoku")
        for number in numbers:
            add_numbered(own, number)
        last_act(own)
        die()

    before = {file.path for file in journals(path)}
    assert in_forks(play) == [-signal.SIGKILL]
    (file,) = (file for file in journals(path) if file.path not in before)
    return file


def remembered(path):
    return json.loads((locate(path) / "manifest.json").read())["pruned"].get("journals", {})


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_inside_a_with_block(anywhere, ending):
    def play():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with loader.Writer(anywhere, "gomoku") as own:
            for number in (2, 3):
                add_numbered(own, number)
            os.kill(os.getpid(), ending)

    assert in_forks(play) == [-ending]
    assert (games_in_order(anywhere), journals(anywhere)) == ([1, 2, 3], [])


_kept = {}


def play_in_a_pool(task):
    path, number = task
    add_numbered(_kept.setdefault(path, loader.Writer(path, "gomoku")), number)


def test_writers_that_are_kept_in_the_workers_of_a_pool(run):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(play_in_a_pool, [(run, number) for number in range(2, 40)], 1)
    assert numbered_games(run) == list(range(1, 40))


@pytest.mark.cluster
def test_a_ray_actor_that_is_killed(run):
    code = """
import os, sys, psutil, ray, loader
from loader.conversion.cluster import ray_runner
class Player:
    def play(self, path):
        self.writer = loader.Writer(path, "gomoku")
        self.writer.add_game([0, 1, 2], weight=[2] * 3)
        return os.getpid()
with ray_runner(1):
    player = ray.remote(Player).remote()
    process = psutil.Process(ray.get(player.play.remote(sys.argv[1])))
    ray.kill(player)
    process.wait()
"""
    done = fresh("-c", code, run, cwd=ROOT)
    assert (done.returncode, "LoaderWarning" in done.stderr) == (0, False), done.stderr
    assert (len(journals(run)), games_in_order(run)) == (1, [1, 2])


@pytest.mark.filterwarnings("ignore:A flush failed")
def test_a_flush_that_fails_at_exit(anywhere):
    def play():
        def outage(*_):
            raise loader.StorageError("outage")

        add_numbered(loader.Writer(anywhere, "gomoku"), 2)
        DiskPath.create = S3Path.create = outage

    assert in_forks(play) == [0]
    assert (len(journals(anywhere)), games_in_order(anywhere)) == (1, [1, 2])


def test_who_commits_a_dead_writers_games_and_who_changes_nothing(run, tmp_path):
    feed = loader.Feed(run, 4, window=99)
    for number, use in enumerate(
        [
            feed.refresh,
            lambda: loader.Feed(run, 4),
            lambda: loader.Dataset(run),
            lambda: loader.Writer(run, "gomoku"),
            lambda: loader.prune(run, 99),
            lambda: main(["repair", str(run)]),
            lambda: main(["show", str(run), "0"]),
            lambda: main(["export", str(run), str(tmp_path / "a.parquet"), "--format=parquet"]),
        ],
        2,
    ):
        leave_games(run, [number])
        use()
        assert len(loader.Dataset(run, commit=number)) == 3 * number
    assert len(pq.read_table(tmp_path / "a.parquet")) == 3 * number

    leave_games(run, [10])
    before = stored(run)
    for command in (["verify"], ["info"], ["prune", "--keep=1", "--dry-run"]):
        assert main([*command, str(run)]) == 0
    loader.Dataset(run, commit=1)
    loader.Feed(run, 4, commit=1)
    assert stored(run) == before


def test_every_kind_of_column_comes_back(tmp_path):
    game = json.loads((ROOT / "tests/fixtures/v3/own.json").read_text())["game"]
    game = {name: v if isinstance(v, dict | int) else np.array(v) for name, v in game.items()}

    def play(path, end):
        own = loader.Writer(path, own_games.ODD.spec, unroll=2)
        own.add_game(**game)
        own.add_game(**game | {"extras": None, "policy": None})
        end(own)

    play(tmp_path / "flushed", loader.Writer.close)
    in_forks(lambda: play(tmp_path / "killed", lambda _: die()))
    assert_same(*([loader.Dataset(tmp_path / n, legal=True)[:]] for n in ("killed", "flushed")))


def test_a_living_writers_journal_is_left_alone_and_a_forked_child_does_not_hold_it(run):
    def fork_a_child(_):
        started, has_started = os.pipe()
        if not os.fork():
            os.write(has_started, b"!")
            os.close(stop)
            os.closerange(0, 3)
            os.read(wait, 1)
            os._exit(0)
        os.read(started, 1)

    wait, stop = os.pipe()
    try:
        with loader.Writer(run, "gomoku") as own:
            add_numbered(own, 3)
            leave_games(run, [2], fork_a_child)
            assert games_in_order(run) == [1, 2]
    finally:
        os.close(stop)
        os.close(wait)


def test_several_recoverers_at_once(anywhere):
    def recover():
        barrier.wait()
        assert numbered_games(anywhere) == [1, 2, 3, 4]

    numbered_games(anywhere)  # Or every fork would load kernels.
    with loader.Writer(anywhere, "gomoku") as passed:
        for number in (2, 3, 4):
            in_forks(lambda number=number: (add_numbered(passed, number), die()))
    barrier = multiprocessing.get_context("fork").Barrier(3)
    assert in_forks(recover, recover, recover) == [0, 0, 0]
    assert (loader.Dataset(anywhere).commit, journals(anywhere)) == (4, [])


@pytest.mark.parametrize("locks", ["lie", "are not supported"])
def test_a_writer_whose_journal_was_taken_is_killed_later(run, monkeypatch, locks):
    def flock(*_):
        if locks != "lie":
            raise OSError(errno.ENOLCK, "No locks available")

    def go_on(own):
        assert games_in_order(run) == [1, 2]
        add_numbered(own, 3)

    monkeypatch.setattr(fcntl, "flock", flock)
    leave_games(run, [2], go_on)
    assert games_in_order(run) == [1, 2, 3]


@pytest.mark.parametrize("pruned", [False, True])
def test_a_writer_whose_journal_was_taken_flushes_later(anywhere, pruned):
    with loader.Writer(anywhere, "gomoku") as own:
        add_numbered(own, 2)
        with lying_locks():
            write_games(anywhere, [3])
        if pruned:
            loader.prune(anywhere, 3)
            assert not remembered(anywhere)
        add_numbered(own, 4)
    assert games_in_order(anywhere) == [1, 2, 3, 4][2 * pruned :]


def test_whoever_loses_a_race_commits_only_the_rest(run, monkeypatch):
    """A network's disk may show a rival only the start of a journal."""

    def rival_is_quicker(*arguments, real=recovery.add_commit, **options):
        monkeypatch.undo()
        with lying_locks(), journal.taken(*journals(run)) as seen:
            del seen.records[1]
            recovery.commit_games(seen, arguments[0])
        return real(*arguments, **options)

    with loader.Writer(run, "gomoku") as own:
        add_numbered(own, 2)
        add_numbered(own, 3)
        monkeypatch.setattr(recovery, "add_commit", rival_is_quicker)
    assert (games_in_order(run), len(list(run.glob("*/*.tar")))) == ([1, 2, 3], 3)


@pytest.mark.parametrize("stalls_before", ["_write_build", "add_commit"])
def test_a_recoverer_that_stalls_while_the_games_are_committed_and_pruned(
    run, monkeypatch, stalls_before
):
    def stalled(*arguments, real=getattr(recovery, stalls_before), **options):  # noqa: B008
        monkeypatch.undo()
        loader.prune(write_games(run, [3]), 3)
        return real(*arguments, **options)

    leave_games(run, [2])
    monkeypatch.setattr(recovery, stalls_before, stalled)
    assert (games_in_order(run), len(list(run.glob("*/*.tar")))) == ([3], 1)


def test_a_journal_that_turns_up_after_its_commit_was_pruned(anywhere, tmp_path):
    def die_after_the_commit(own):
        flushing.delete_journal = lambda *_: die()
        own.flush()

    file = leave_games(anywhere, [2], die_after_the_commit)
    away = shutil.move(file.path, tmp_path / "on another machine")
    loader.prune(write_games(anywhere, [3]), 3)
    loader.prune(write_games(anywhere, [4]), 3)
    shutil.move(away, file.path)
    assert (games_in_order(anywhere), journals(anywhere)) == ([4], [])


def die_before_the_commit(own):
    recovery.add_commit = lambda *_, **__: die()
    own.flush()


def test_a_repair_on_another_machine_adds_a_written_build_once(anywhere, tmp_path):
    file = leave_games(anywhere, [2], die_before_the_commit)
    away = shutil.move(file.path, tmp_path / "on another machine")
    assert (main(["repair", str(anywhere)]), games_in_order(anywhere)) == (0, [1, 2])
    loader.prune(write_games(anywhere, [3]), 3)
    shutil.move(away, file.path)
    assert (games_in_order(anywhere), journals(anywhere)) == ([3], [])


def test_a_build_that_lost_its_race_is_pruned_and_never_added(run):
    leave_games(run, [2], die_before_the_commit)
    set_share(run, 0)  # So the recoverer writes another build.
    assert games_in_order(run) == [1, 2]
    assert (main(["repair", str(run)]), games_in_order(run)) == (0, [1, 2])
    assert len(list(run.glob("*/*.tar"))) == 3
    loader.prune(run, 99)
    assert (games_in_order(run), len(list(run.glob("*/*.tar")))) == ([1, 2], 2)


def test_a_build_whose_note_is_damaged_is_not_added_beside_its_journal(run):
    leave_games(run, [2], die_before_the_commit)
    set_share(run, 0)  # So the recoverer writes another build.
    next(run.glob("*/journal.json")).write_text("{")
    assert (main(["repair", str(run)]), games_in_order(run)) == (0, [1, 2])


@pytest.mark.slow
def test_a_recoverer_that_is_killed_at_every_step(run, tmp_path):
    leave_games(run, [2, 3])
    games_in_order(shutil.copytree(run, tmp_path / "warm"))
    for step in itertools.count():
        path = shutil.copytree(run, tmp_path / str(step))
        (code,) = in_forks(lambda: (die_at_step(step), loader.Dataset(path)))  # noqa: B023
        assert (games_in_order(path), journals(path)) == ([1, 2, 3], [])
        assert len(list(path.glob("*/*.tar"))) == len(list(path.glob("*/commit.json"))) == 2
        if code == 0:
            break
    assert step > 15


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", ["flushes", "is killed after adding", "raises"])
def test_a_signal_handler_at_every_line_of_an_append(run, interrupt):
    def handler(_):
        if interrupt == "raises":
            raise KeyboardInterrupt
        add(next(numbers))
        if interrupt == "flushes":
            own.flush()

    def add(number):
        add_numbered(own, number)
        with open(run.parent / "added", "a") as file:
            print(number, file=file)

    def work(_):
        with contextlib.suppress(KeyboardInterrupt):
            add(next(numbers))
            add(next(numbers))

    def play():
        assert at_each_line(("dataset/journal.py", "flushing.py"), handler, work) > 30
        die()

    own, numbers = loader.Writer(run, "gomoku"), itertools.count(2)
    assert in_forks(play) == [-signal.SIGKILL]
    added, found = set(map(int, (run.parent / "added").read_text().split())), numbered_games(run)
    assert added <= set(found)
    assert interrupt == "raises" or {1, *added} == set(found)
    assert not journals(run)


def test_a_journal_that_is_cut_anywhere(run, tmp_path):
    file = leave_games(run, [2, 3])
    data = file.read()
    first = data.index(b"\n") + 1
    second = (first + len(data)) // 2
    cuts = {0: [], first - 5: [], first: [], second - 1: [], second: [2], second + 3: [2]}
    for size, left in (cuts | {second + 12: [2], len(data) - 1: [2]}).items():
        file.write(data[:size])
        path = shutil.copytree(run, tmp_path / str(size))
        assert main(["verify", str(path)]) == 0
        assert (games_in_order(path), journals(path)) == ([1, *left], [])


@pytest.mark.parametrize("at", [2, 9, 100])  # its mark, its number and its content
def test_a_damaged_record_costs_no_other_game(run, at):
    file = leave_games(run, [2, 3, 4])
    line, records = file.read().split(b"\n", 1)
    damaged = bytearray(records)
    damaged[len(records) // 3 + at] ^= 0xFF
    file.write(line + b"\n" + damaged)
    assert main(["verify", str(run)]) == 3
    with pytest.warns(loader.LoaderWarning, match=r"\.journal is damaged, so only"):
        found = games_in_order(run)
    assert found == [1, 2, 4]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda record: record.replace(b'"float32"', b'"object"'),
        lambda record: record[:-1],
        lambda record: record.replace(b"\x00\x01\x02", b"\xff\xff\xff"),
        lambda _: b"cos\nabort\n(tR.",  # a pickle
    ],
)
def test_a_record_with_a_right_checksum_is_still_checked(run, monkeypatch, spoil):
    pack = writer.pack_game
    monkeypatch.setattr(writer, "pack_game", lambda *game: spoil(pack(*game)))
    leave_games(run, [2])
    with pytest.warns(loader.LoaderWarning, match=r"\.journal is damaged.*delete it"):
        assert games_in_order(run) == [1]


def test_a_journal_whose_first_line_is_damaged_is_kept(run, capsys):
    file = leave_games(run, [2])
    file.write(file.read().replace(b'"after":1', b'"after":0'))
    assert (main(["verify", str(run)]), ".journal is damaged" in capsys.readouterr().err) == (
        3,
        True,
    )
    with pytest.warns(loader.LoaderWarning, match=r"still wait.*\.journal is damaged"):
        assert (games_in_order(run), len(journals(run))) == ([1], 1)


def test_a_newer_journal_is_refused_and_left_as_it_is(run):
    file = leave_games(run, [2])
    file.write(file.read().replace(b'"version":4', b'"version":5'))
    before = stored(run)
    with pytest.raises(loader.DataError, match=r"\.journal has format version 5.*Upgrade"):
        loader.Dataset(run)
    assert stored(run) == before


def test_a_link_or_a_pipe_is_no_journal(run, tmp_path):
    (tmp_path / "mine").write_text("mine")
    (run / f"journals/{'0' * 16}.journal").symlink_to(tmp_path / "mine")
    os.mkfifo(run / f"journals/{'1' * 16}.journal")
    assert main(["verify", str(run)]) == 0
    assert (games_in_order(run), (tmp_path / "mine").read_text()) == ([1], "mine")


def test_another_datasets_journal_is_not_committed(run, tmp_path):
    shutil.copy(leave_games(write_games(tmp_path / "other", [1]), [2]).path, run / "journals")
    with pytest.warns(loader.LoaderWarning, match="another dataset"):
        assert games_in_order(run) == [1]


def test_a_reader_that_may_not_write(run, monkeypatch):
    def read_only(path, flags, *more, real=os.open):
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *more)

    leave_games(run, [2])
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        assert games_in_order(run) == [1]
    assert games_in_order(run) == [1, 2]


def test_a_reader_that_the_store_refuses(anywhere, monkeypatch):
    def refuse(*_):
        raise DeniedError("The store refused.")

    leave_games(anywhere, [2])
    with monkeypatch.context() as patch, pytest.warns(loader.LoaderWarning, match="still wait"):
        patch.setattr(type(locate(anywhere)), "create", refuse)
        assert games_in_order(anywhere) == [1]
    assert games_in_order(anywhere) == [1, 2]


def test_a_disk_that_fills_up_inside_a_record(run):
    def fill_up(own):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (journals(run)[0].size() + 50, 10, 10):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
            with pytest.raises(loader.StorageError, match="this game was not added"):
                add_numbered(own, 3)
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    leave_games(run, [2], fill_up)
    assert games_in_order(run) == [1, 2]


def test_a_journal_says_nothing_of_its_place(anywhere, tmp_path):
    file = leave_games(anywhere, [2])
    assert file.path.startswith(str(tmp_path))
    assert b"run" not in file.read() + os.path.basename(file.path).encode()


def test_nothing_is_made_where_there_is_no_dataset(tmp_path):
    with pytest.raises(loader.UsageError, match="not a dataset"):
        loader.Dataset(tmp_path / "typo")
    assert not any(tmp_path.iterdir())
