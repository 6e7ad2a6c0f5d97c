"""A run that has lost its manifest or commits says so, loses nothing more, and can be repaired."""

import re
import shutil
import threading

import pytest

import loader
from loader.cli import main
from loader.dataset import log
from loader.storage import DiskPath, paths
from loader.writer import flushing
from tests.helpers import ROOT, convert, indices, whole
from tests.runs import (
    add_numbered,
    as_in_format_2,
    games_in_order,
    in_forks,
    is_commit,
    numbered_games,
    remove,
    stale_pointer,
    stored,
    write_games,
)
from tests.servers import file_server

SOURCE = ROOT / "tests/fixtures/v1/gomoku.txt"
TEN = list(range(1, 11))
LOSSES = {
    "two commits": is_commit(5, 6),
    "the first commits": is_commit(1, 2, 3),
    "the newest commit": is_commit(10),
    "the folder of commits": lambda name: re.match(r"commits-\w+/", name),
    "the manifest": lambda name: name == "manifest.json",
    "all but the builds": lambda name: name.startswith(("commits-", "manifest.json")),
}


@pytest.fixture(scope="module")
def ten_commits(tmp_path_factory):
    return write_games(tmp_path_factory.mktemp("made") / "run", TEN)


@pytest.fixture
def run(ten_commits, tmp_path):
    return shutil.copytree(ten_commits, tmp_path / "run")


def assert_refused_by_all(path, scratch):
    before = stored(path)
    for use in (
        lambda: loader.Feed(path, 4),
        lambda: loader.Dataset(path),
        lambda: loader.prune(path, 1),
        lambda: convert(path, scratch / "out"),
        lambda: convert(SOURCE, path),
        lambda: convert(SOURCE, path, append=True),
    ):
        with pytest.raises(loader.LoaderError):
            use()
    with pytest.raises(loader.DataError, match=r"missing.*board-loader repair"):
        loader.Writer(path, "gomoku")
    assert main(["verify", str(path)]) != 0
    assert stored(path) == before


def check_loss_and_repair(path, is_lost, scratch):
    feed, games = loader.Feed(path, 4, window=20), games_in_order(path)
    state, expected = feed.state_dict(), indices(feed)
    remove(path, is_lost)
    assert_refused_by_all(path, scratch)
    assert main(["repair", str(path)]) == 0
    write_games(path, [11])
    assert games_in_order(path) == [*games, 11]
    feed = loader.Feed(path, 4, window=20)
    feed.load_state_dict(state)
    assert indices(feed) == expected


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_an_error_until_it_is_repaired(run, loss, tmp_path):
    check_loss_and_repair(run, LOSSES[loss], tmp_path)


@pytest.mark.parametrize(
    ("commits", "is_lost"),
    [(3, is_commit(1, 2)), (1, LOSSES["the folder of commits"]), (1, LOSSES["the manifest"])],
    ids=["two commits", "the folder of commits", "the manifest"],
)
def test_the_same_in_a_bucket(s3, commits, is_lost, tmp_path):
    run = write_games(tmp_path / "run", TEN[:commits])
    check_loss_and_repair(f"s3://{s3.bucket(run)}/run", is_lost, tmp_path)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_run_from_before_there_were_copies(run, loss, tmp_path, capsys):
    as_in_format_2(run)
    remove(run, LOSSES[loss])
    if loss == "the newest commit":  # That looks like a writer that was killed in a flush.
        assert main(["verify", str(run)]) == 0
        assert "No commit lists the games in 1 of" in capsys.readouterr().err
    else:
        assert_refused_by_all(run, tmp_path)
    assert main(["repair", str(run)]) == 0
    found = games_in_order(run)
    assert (sorted(found), loader.Dataset(run).commit) == (TEN, 10)
    if loss == "two commits":
        assert found[:4] + found[6:] == [1, 2, 3, 4, 7, 8, 9, 10]


@pytest.mark.parametrize("with_copies", [True, False])
def test_a_lost_manifest_of_a_run_that_began_with_a_conversion(copy, with_copies):
    write_games(copy, [2, 3])
    convert(SOURCE, copy, append=True)
    state, moves = loader.Feed(copy, 4).state_dict(), whole(copy).move
    remove(copy, lambda name: name == "manifest.json")
    if not with_copies:
        as_in_format_2(copy)
    assert main(["repair", str(copy)]) == 0
    assert loader.Feed(copy, 4).state_dict() == state
    assert whole(copy).move.equal(moves)


@pytest.mark.parametrize("content", [None, b"", b'{"format": "board-loader", "ver'])
def test_not_even_overwrite_deletes_a_run_whose_manifest_is_lost(run, content):
    (run / "manifest.json").unlink()
    if content is not None:
        (run / "manifest.json").write_bytes(content)
    before = stored(run)
    for use in (lambda: convert(SOURCE, run, overwrite=True), lambda: loader.Feed(run, 4, reuse=1)):
        with pytest.raises(loader.DataError, match="board-loader repair"):
            use()
    assert stored(run) == before
    assert (main(["repair", str(run)]), games_in_order(run)) == (0, TEN)


def test_a_writer_does_not_hide_a_conversion_whose_manifest_is_lost(copy, capsys):
    (copy / "manifest.json").unlink()
    with pytest.raises(loader.UsageError, match="Repeat that conversion"):
        loader.Writer(copy, "gomoku")
    assert main(["repair", str(copy)]) == main(["repair", str(copy / "typo")]) == 2
    assert not (copy / "manifest.json").exists()


@pytest.mark.parametrize("loss", list(LOSSES)[:5])
def test_a_writer_that_was_open_takes_no_lost_number(tmp_path, loss):
    with loader.Writer(tmp_path, "gomoku", flush_seconds=None) as idle:
        write_games(tmp_path, TEN)
        remove(tmp_path, LOSSES[loss])
        add_numbered(idle, 11)
        with pytest.raises(loader.DataError, match="board-loader repair"):
            idle.flush()
        assert main(["repair", str(tmp_path)]) == 0
    assert games_in_order(tmp_path) == [*TEN, 11]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_repair_commits_a_dead_writers_games(run, loss):
    def play():
        writer = loader.Writer(run, "gomoku")
        remove(run, LOSSES[loss])
        add_numbered(writer, 11)  # Its flush at exit fails.

    assert in_forks(play) == [0]
    assert main(["repair", str(run)]) == 0
    assert loader.Dataset(run, commit=11)[::3].weight.tolist() == [*TEN, 11]


def remove_commit_and_games(path, number):
    build = loader.Dataset(path).shards[number - 1].split("/")[-2]
    remove(path, lambda name: is_commit(number)(name) or name.startswith(build))


@pytest.mark.parametrize("lost", [1, 5])
def test_a_commit_whose_games_are_gone_too(run, capsys, monkeypatch, lost):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 12)
    feed = loader.Feed(run, 4, window=6)
    with loader.Writer(run, "gomoku", flush_seconds=None) as writer:
        remove_commit_and_games(run, lost)
        (run / "manifest.json").unlink()
        add_numbered(writer, 11)
        with pytest.raises(loader.DataError):
            writer.flush()  # Its games must not be taken for the lost ones.
        assert (main(["repair", str(run)]), "--accept-loss" in capsys.readouterr().err) == (3, True)
        assert main(["repair", str(run), "--accept-loss"]) == 0
        assert f"games of commit {lost} are gone" in capsys.readouterr().out
        for number in (12, 13):  # Its summary must not bring back what it knew before.
            add_numbered(writer, number)
            writer.flush()
    assert games_in_order(run) == [number for number in range(1, 14) if number != lost]
    assert (loader.Dataset(run).commit, main(["verify", str(run)])) == (13, 0)
    with pytest.raises(loader.DataError, match="repair has changed the indices"):
        feed.refresh()


def test_a_summary_and_a_checkpoint_of_other_commits(run, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 4)
    write_games(run, [11])
    other = write_games(tmp_path / "other", range(21, 26))
    for pattern in ("*04.jsonl", "*04.totals.json"):
        shutil.copy(next(other.glob(f"commits-*/{pattern}")), next(run.glob("commits-*/")))
        assert (main(["verify", str(run)]), main(["repair", str(run)])) == (3, 0)
    assert games_in_order(run) == [*TEN, 11]


@pytest.mark.parametrize("with_copies", [True, False])
def test_a_manifest_from_before_the_first_writer(tmp_path, with_copies, capsys):
    convert(SOURCE, tmp_path)
    backup = (tmp_path / "manifest.json").read_bytes()
    expected = whole(write_games(tmp_path, TEN)).weight
    (tmp_path / "manifest.json").write_bytes(backup)
    if with_copies:
        assert_refused_by_all(tmp_path, tmp_path.parent)
    else:
        as_in_format_2(tmp_path)
        assert (convert(SOURCE, tmp_path).changed, main(["verify", str(tmp_path)])) == (False, 0)
        assert "No commit lists the games in 10 of" in capsys.readouterr().err
    assert main(["repair", str(tmp_path)]) == 0
    assert whole(tmp_path).weight.equal(expected)


def test_a_manifest_from_before_a_prune(run):
    backup = (run / "manifest.json").read_bytes()
    loader.prune(run, 9)
    (run / "manifest.json").write_bytes(backup)
    assert (main(["verify", str(run)]), main(["repair", str(run)])) == (3, 0)
    assert (loader.Dataset(run).indices, games_in_order(run)) == (range(21, 30), [8, 9, 10])


def test_what_a_failed_flush_left_is_not_taken_for_a_conversion(run, capsys):
    as_in_format_2(run)
    (run / ("0" * 16)).mkdir()
    shutil.copy(loader.Dataset(run).shards[3], run / ("0" * 16))
    (run / "manifest.json").unlink()
    assert (main(["repair", str(run)]), games_in_order(run)) == (0, TEN)
    assert f"Left {'0' * 16} as it is" in capsys.readouterr().out


def test_repairing_a_whole_run_changes_nothing(run, capsys):
    before = stored(run)
    assert (main(["repair", str(run)]), stored(run)) == (0, before)
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.parametrize("name", ["0000000006.json", "*.jsonl", "*.totals.json"])
def test_damage_to_the_log_is_never_silent(tmp_path, monkeypatch, name):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 4)
    (file,) = write_games(tmp_path, range(1, 8)).glob(f"commits-*/{name}")
    data = file.read_bytes()
    for damaged in (data[:-9], data.replace(b'"positions":', b'"positions":1'), b""):
        file.write_bytes(damaged)
        with pytest.raises(loader.DataError, match=file.name):
            loader.Feed(tmp_path, 1)
        assert (main(["verify", str(tmp_path)]), main(["repair", str(tmp_path)])) == (3, 0)
        assert file.read_bytes() == data


def test_a_lost_commit_that_a_summary_still_has(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 4)
    write_games(tmp_path, range(1, 6))
    remove(tmp_path, lambda name: is_commit(2, 3)(name) or name.endswith("commit.json"))
    assert games_in_order(write_games(tmp_path, [6])) == [1, 2, 3, 4, 5, 6]
    assert main(["verify", str(tmp_path)]) == 3
    assert "0000000002.json is missing" in capsys.readouterr().err
    assert (main(["repair", str(tmp_path)]), games_in_order(tmp_path)) == (0, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("pointer", [None, b"10"])
def test_a_lost_pointer_hides_no_gap(run, pointer):
    (file,) = run.glob("*.newest")
    file.write_bytes(pointer) if pointer else file.unlink()
    assert numbered_games(run) == TEN
    remove(run, is_commit(5, 6))
    with pytest.raises(loader.DataError, match=r"0000000005\.json is missing"):
        loader.Writer(run, "gomoku")


def test_a_web_server_that_has_lost_a_commit_or_is_slow_to_show_it(run, monkeypatch):
    (newest,) = run.glob("commits-*/0000000010.json")
    hidden = newest.rename(run / "hidden")
    with file_server(run) as port:
        with monkeypatch.context() as patch, pytest.raises(loader.DataError, match=r"10\.json"):
            patch.setattr(paths, "CACHE_SECONDS", 0)
            loader.Dataset(f"http://127.0.0.1:{port}")
        threading.Timer(0.3, hidden.rename, [newest]).start()
        assert loader.Dataset(f"http://127.0.0.1:{port}").commit == 10


def test_a_disk_that_lists_a_commit_before_it_can_be_read(run, monkeypatch):
    def cached(file, real=DiskPath.read):
        return real(file / "absent" if is_commit(10)(file.path) and next(misses, 0) else file)

    misses = iter([1, 1])
    monkeypatch.setattr(DiskPath, "read", cached)
    assert loader.Dataset(run).commit == 10


def damaged_versions(data):
    at = next(n for n in range(len(data) - 1, 0, -1) if data[n : n + 1].isdigit())
    return b"", data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def add_with_extra(writer, value):
    writer.add_game([0], extras={"a": [value]})


@pytest.mark.slow
def test_every_file_is_checked_and_all_but_the_games_are_restored(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 2)
    with monkeypatch.context() as patch:  # So the notes of the journals stay.
        patch.setattr(flushing, "delete_journal", lambda journal, _: journal.file.delete())
        with loader.Writer(tmp_path, "gomoku", flush_positions=1, holdout=0) as writer:
            for _ in range(2):
                add_with_extra(writer, [0.5, 1])
    whole_run = {name: data for name, data in stored(tmp_path).items() if data}
    assert len(whole_run) == 18
    for name, data in whole_run.items():
        for damaged in damaged_versions(data):
            (tmp_path / name).write_bytes(damaged)
            assert main(["verify", str(tmp_path)]) == 3, name
            assert f"{name} is damaged" in capsys.readouterr().err
            if name.endswith((".tar", ".bin")):
                (tmp_path / name).write_bytes(data)
            else:
                assert main(["repair", str(tmp_path)]) == 0
            assert (tmp_path / name).read_bytes() == data


def test_a_damaged_column_file_refuses_the_game_and_says_how_to_go_on(tmp_path):
    with loader.Writer(tmp_path, "gomoku") as one, loader.Writer(tmp_path, "gomoku") as other:
        add_with_extra(one, [1, 2])  # No commit has this column yet.
        next(tmp_path.glob("*/column-a.json")).write_text("{")
        with pytest.raises(loader.DataError, match=r"column-a\.json is damaged.*repair"):
            add_with_extra(other, [1, 2])
        assert main(["verify", str(tmp_path)]) == 3


def test_an_older_column_file_has_no_checksum_but_is_compared(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/v3/own", tmp_path / "run")
    assert main(["verify", str(run)]) == 0
    (file,) = run.glob("*/column-wdl.json")
    file.write_text(file.read_text().replace("3", "2"))
    assert (main(["verify", str(run)]), "column-wdl.json" in capsys.readouterr().err) == (3, True)
    assert main(["repair", str(run)]) == 0


@pytest.mark.parametrize("repaired", [False, True])
@pytest.mark.parametrize(("first", "second"), [([1, 2], 1), (0.5, 2**24 + 1), (2**24 + 1, 0.5)])
def test_a_lost_column_file_lets_in_no_second_use(tmp_path, first, second, repaired):
    with loader.Writer(tmp_path, "gomoku") as idle:
        with loader.Writer(tmp_path, "gomoku") as writer:
            add_with_extra(writer, first)
        remove(tmp_path, lambda name: "/column-" in name)
        if repaired:
            assert main(["repair", str(tmp_path)]) == 0
            assert any(tmp_path.glob("*/column-a.json"))
        with pytest.raises(loader.UsageError, match="another name"):
            add_with_extra(idle, second)
        add_with_extra(idle, first)
    assert loader.Dataset(tmp_path)[:].extras["a"].tolist() == [first, first]


@pytest.mark.filterwarnings("ignore::loader.LoaderWarning")
def test_a_second_shape_that_only_a_lost_file_forbade_is_not_committed(tmp_path):
    def play():
        one, other = (loader.Writer(tmp_path, "gomoku") for _ in range(2))
        add_with_extra(one, [1, 2])
        remove(tmp_path, lambda name: "/column-" in name)
        add_with_extra(other, 1)
        one.flush()  # The other flushes at exit.

    assert in_forks(play) == [0]
    assert loader.Dataset(tmp_path)[:].extras["a"].tolist() == [[1, 2]]
    assert len(list(tmp_path.glob("journals/*"))) == 1


@pytest.mark.parametrize("loss", list(LOSSES)[:4])
def test_a_stale_pointer_hides_no_loss(tmp_path, loss):
    with stale_pointer():
        check_loss_and_repair(write_games(tmp_path / "run", TEN), LOSSES[loss], tmp_path)


def test_a_stale_pointer_hides_no_commit_whose_games_are_gone_too(tmp_path):
    with stale_pointer():
        remove_commit_and_games(write_games(tmp_path, [1, 2, 3]), 3)
    assert main(["repair", str(tmp_path)]) == 3
    assert main(["repair", str(tmp_path), "--accept-loss"]) == 0
    loader.prune(write_games(tmp_path, [4]), 3)
    assert (games_in_order(tmp_path), len(stored(tmp_path))) == ([4], 8)


def test_a_writer_that_sets_the_pointer_back_marks_the_later_commits(run, monkeypatch):
    def late(file, data, real=DiskPath.try_replace):
        if not file.path.endswith(".newest"):
            return real(file, data)
        monkeypatch.setattr(DiskPath, "try_replace", real)
        write_games(run, [12, 13])
        monkeypatch.setattr(DiskPath, "try_replace", lambda *_: False)
        return real(file, data)

    monkeypatch.setattr(DiskPath, "try_replace", late)
    remove(write_games(run, [11]), is_commit(12, 13))
    with pytest.raises(loader.DataError, match=r"12\.json is missing"):
        loader.Dataset(run)
