"""Deleting a run's oldest commits, while writers and feeds go on."""

import itertools
import json
import os
import shutil
import warnings

import pyarrow.parquet as pq
import pytest

import loader
from loader.cli import main
from loader.conversion import datasets
from loader.dataset import log, pruning
from loader.feed import parts, supply
from loader.storage import DiskPath
from tests.helpers import ROOT, ROWS, assert_same, convert, served, small_shards
from tests.runs import (
    add_numbered,
    as_in_format_2,
    die_at_step,
    games_in_order,
    in_forks,
    is_commit,
    names_in,
    remove,
    stored,
    write_games,
)
from tests.servers import file_server, torchrun

SOURCE = ROOT / "tests/fixtures/v1/gomoku.txt"


@pytest.fixture(autouse=True)
def short_summaries(monkeypatch):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 4)


@pytest.fixture
def run(tmp_path):
    """Ten commits of three positions each."""
    return write_games(tmp_path / "run", range(1, 11))


def check_a_prune(path):
    before = loader.Dataset(path)[18:]
    assert loader.prune(path, keep=10) == 18
    data = loader.Dataset(path)
    assert (data.indices, len(data), data.commit) == (range(18, 30), 12, 10)
    assert_same([data[:]], [before])
    names = names_in(path)
    folders = {name.partition("/")[0] for name in names if "/" in name}
    assert (len(folders), sum(name.endswith("0.json") for name in names)) == (4 + 1, 1)
    assert not any(f"/{number:010d}" in name for number in range(1, 5) for name in names)
    assert loader.prune(path, keep=12) == loader.prune(path, keep=1000) == 0
    write_games(path, range(11, 15))
    assert (loader.prune(path, keep=1), games_in_order(path)) == (21, [14])
    assert (len(names_in(path)), main(["verify", str(path)])) == (8, 0)


def test_a_prune_keeps_the_newest_positions_and_their_indices(run):
    check_a_prune(run)
    assert len([folder for folder in run.iterdir() if folder.is_dir()]) == 3


def test_the_same_in_a_bucket(run, s3):
    check_a_prune(f"s3://{s3.bucket(run)}/run")


def test_looking_up_what_is_left(run):
    loader.prune(run, 10)
    data = loader.Dataset(run)
    for asked, expected in [
        (-1, [29]),
        (slice(None, 20), [18, 19]),
        (slice(22, 19, -2), [22, 20]),
        (slice(None, None, -5), [29, 24, 19]),
        (slice(-2, None), [28, 29]),
        (data[:].weight == 7, [18, 19, 20]),
        (slice(-99, 19), [18]),
    ]:
        assert data[asked].index.tolist() == expected
    assert [batch.index.item() for batch in data] == list(range(18, 30))
    assert data.source(19).ply == 1
    for index, cause in [
        (17, "17 was pruned"),
        (slice(5), "5 was pruned"),
        (30, "30 is no index"),
        (-13, "-13 is no index"),
    ]:
        with pytest.raises(IndexError, match=f"positions 18 to 29, so {cause}"):
            data[index]
    with pytest.raises(loader.UsageError, match=r"Commit 5 .* was pruned"):
        loader.Dataset(run, commit=5)
    with file_server(run) as port:
        assert served(loader.Feed(f"http://127.0.0.1:{port}", 5)) == list(range(18, 30))


def test_the_commands(run, tmp_path, capsys):
    def said(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    before = stored(run)
    assert "Would delete commits 1 to 6" in said("prune", run, "--keep=10", "--dry-run")
    assert stored(run) == before
    assert "with 18 positions" in said("prune", run, "--keep=10")
    assert "Nothing to delete" in said("prune", run, "--keep=10")
    facts = json.loads(said("info", run, "--json"))
    assert (facts["positions"], facts["pruned"]) == ({"train": 12}, {"train": 18})
    assert "the first 18 positions" in said("info", run)
    assert "12 positions" in said("verify", run)
    assert "train 18:" in said("show", run, 18)
    said("export", run, tmp_path / "rows.parquet", "--format=parquet")
    assert pq.read_table(tmp_path / "rows.parquet")["index"].to_pylist() == list(range(18, 30))
    convert(run, tmp_path / "shuffled")
    assert set(loader.Dataset(tmp_path / "shuffled")[:].weight.tolist()) == {7, 8, 9, 10}


def test_what_cannot_be_pruned(copy, tmp_path):
    for path, keep, message in [
        (copy, 5, "single conversion"),
        (tmp_path / "typo", 5, "not a dataset"),
        (write_games(tmp_path / "run", [1]), 0, "keep must be"),
    ]:
        with pytest.raises(loader.UsageError, match=message):
            loader.prune(path, keep)
    assert not (tmp_path / "typo").exists()


def test_pruned_conversions_are_not_written_again(corpus, copy):
    convert(SOURCE, copy, append=True)
    write_games(copy, [2, 3])
    (copy / "notes.txt").write_text("mine")
    assert loader.prune(copy, 7) == ROWS
    assert loader.prune(copy, 6) > 0
    before = stored(copy)
    assert len(before) == 2 * 4 + 5
    with small_shards():
        assert not convert(corpus, copy, overwrite=True).changed
    assert not convert(SOURCE, copy, append=True).changed
    assert (stored(copy), games_in_order(copy)[-1]) == (before, 3)


@pytest.mark.slow
def test_a_prune_that_is_killed_at_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "_DELETIONS", 1)
    loader.prune(run := write_games(tmp_path / "run", range(1, 6)), 12)
    loader.prune(whole := shutil.copytree(run, tmp_path / "whole"), 3)
    for step in itertools.count():
        path = shutil.copytree(run, tmp_path / str(step))
        (code,) = in_forks(lambda: (die_at_step(step), loader.prune(path, 3)))  # noqa: B023
        assert games_in_order(path) in ([2, 3, 4, 5], [5])
        assert main(["repair" if step % 2 else "verify", str(path)]) == 0
        loader.prune(path, 3)
        left = {name: data for name, data in stored(path).items() if "board-loader" not in name}
        assert left == stored(whole)
        if code == 0:
            break
    assert step > 30


def build_folders(path):
    return {name[:16] for name in names_in(path) if "/" in name and not name.startswith("commits-")}


def check_a_killed_prune_and_a_lost_log(path, monkeypatch, lost):
    """For a run of five commits."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pruning, "_for_each", lambda *_: 1 / 0)
        loader.prune(path, 3)
    remove(path, lost)
    assert main(["repair", str(path)]) == 0
    assert loader.prune(path, 3) == 0
    assert (games_in_order(path), len(build_folders(path))) == ([5], 1)


@pytest.mark.parametrize("with_copies", [True, False])
def test_a_killed_prune_and_a_lost_log_leave_no_shards(tmp_path, monkeypatch, with_copies):
    run = write_games(tmp_path, range(1, 6))
    if not with_copies:
        as_in_format_2(run)
    check_a_killed_prune_and_a_lost_log(
        run, monkeypatch, lambda name: "/0000" in name and not is_commit(5)(name)
    )


def test_nor_do_they_in_a_bucket(tmp_path, s3, monkeypatch):
    bucket = s3.bucket(write_games(tmp_path / "run", range(1, 6)))
    check_a_killed_prune_and_a_lost_log(
        f"s3://{bucket}/run", monkeypatch, lambda name: "/0000" in name
    )


def test_a_prune_deletes_the_shards_that_earlier_prunes_left(run, tmp_path):
    folders, backup = build_folders(run), shutil.copytree(run, tmp_path / "backup")
    loader.prune(run, 6)
    for name in folders - build_folders(run):
        shutil.copytree(backup / name, run / name)
    (run / name / "notes.txt").write_text("mine")
    assert loader.prune(run, 6) == 0
    assert (len(build_folders(run)), os.listdir(run / name)) == (3, ["notes.txt"])


@pytest.mark.parametrize("moment", ["before its commit", "after its commit", "its answer is lost"])
@pytest.mark.parametrize("prune_ends", [True, False])
def test_a_writer_that_stalls_while_its_number_is_pruned(run, monkeypatch, moment, prune_ends):
    def stalled(file, data, real=DiskPath.create):
        if not is_commit(11)(file.path):
            return real(file, data)
        monkeypatch.setattr(DiskPath, "create", real)
        created = moment != "before its commit" and real(file, data)
        write_games(run, [12, 13])
        with monkeypatch.context() as patch:
            if not prune_ends:
                patch.setattr(pruning, "_for_each", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loader.prune(run, 3) / 0
        if moment == "its answer is lost":
            raise loader.StorageError("outage")
        return created or real(file, data)

    with (
        warnings.catch_warnings(action="ignore"),
        loader.Writer(run, "gomoku", flush_positions=1) as writer,
    ):
        monkeypatch.setattr(DiskPath, "create", stalled)
        add_numbered(writer, 11)
    assert games_in_order(run) == ([13, 11] if moment == "before its commit" else [13])
    assert (loader.Dataset(run).indices.stop, main(["verify", str(run)])) == (39, 0)


def test_a_reader_that_stalls_while_its_next_commit_is_pruned_and_made_again(run, monkeypatch):
    def stalled(self, *arguments, real=log.Log.builds_after):
        monkeypatch.setattr(log.Log, "builds_after", real)
        write_games(run, [11, 12, 13])
        other = self.commit(12)
        loader.prune(run, 3)
        self.commit_file(11).create(log.commit_line(11, other))
        return real(self, *arguments)

    feed = loader.Feed(run, 3, window=3)
    monkeypatch.setattr(log.Log, "builds_after", stalled)
    assert feed.refresh() == 13
    assert next(iter(feed)).weight.tolist() == [13] * 3


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
def test_a_feed_goes_on_as_if_nothing_was_pruned(run, tmp_path):
    def window(total):
        totals.append(total)
        return 10

    twin, totals = shutil.copytree(run, tmp_path / "twin"), []
    feeds = [loader.Feed(path, 4, window=window, reuse=2, augment=True) for path in (run, twin)]
    for games in (1, 9, 2):
        write_games(run, range(20, 20 + games))
        shutil.copytree(run, twin, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*manifest*"))
        loader.prune(run, 10)
        assert len({feed.refresh(max_new=10) for feed in feeds}) == 1
        assert totals[-2] == totals[-1] == len(loader.Dataset(twin))
        assert feeds[0].state_dict() == feeds[1].state_dict()
        assert_same(*feeds)


def test_a_prune_cannot_take_the_window_of_an_epoch_that_refresh_has_started(run, monkeypatch):
    def outrun(*arguments, real=supply.WindowSupply._read_the_rest):
        monkeypatch.setattr(supply.WindowSupply, "_read_the_rest", real)
        write_games(run, [11, 12])
        loader.prune(run, 6)
        return real(*arguments)

    feed = loader.Feed(run, 4, window=6)
    monkeypatch.setattr(supply.WindowSupply, "_read_the_rest", outrun)
    assert feed.refresh() == 12
    write_games(run, [13, 14, 15])
    loader.prune(run, 6)
    assert (served(feed), feed.commit) == (list(range(30, 36)), 12)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_feed_of_all_that_is_left(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(parts, "_MOST_APPENDED_IN_MEMORY", 1000 if in_memory else 0)
    for number in range(1, 5):
        (tmp_path / "game.txt").write_text(f"a{number}_h8_h9\n")
        convert(tmp_path / "game.txt", run := tmp_path / "run", append=True)
    feed = loader.Feed(run, 4)
    loader.prune(run, 9)
    with pytest.raises(loader.UsageError, match=r"pruned.*refresh"):
        list(feed)
    for first in (3, 6):
        loader.prune(run, 12 - first)
        feed.refresh()
        assert served(feed) == list(range(first, 12))


def test_a_refresh_to_a_given_commit_reads_its_window_too(run):
    feed = loader.Feed(run, 4, window=6)
    feed.refresh(commit=5)
    loader.prune(run, 3)
    assert served(feed) == list(range(9, 15))


def test_verify_and_convert_beside_a_prune(run, tmp_path, monkeypatch):
    def prune_before(owner, name, keep):
        def late(*arguments, real=getattr(owner, name)):  # noqa: B008
            if name != "scandir" or arguments[0] != str(run):
                monkeypatch.setattr(owner, name, real)
                loader.prune(run, keep)
            return real(*arguments)

        monkeypatch.setattr(owner, name, late)

    prune_before(os, "scandir", 9)
    assert main(["verify", str(run)]) == 0
    prune_before(datasets, "_reading_calls", 3)
    with pytest.raises(loader.UsageError, match="pruned or replaced during the conversion"):
        convert(run, tmp_path / "out")


def test_feeds_that_a_prune_cuts_short_warn(run):
    loader.prune(run, 9)
    with pytest.warns(loader.LoaderWarning, match="for 20 positions, but only 9"):
        assert served(loader.Feed(run, 4, window=20)) == list(range(21, 30))
    with pytest.warns(loader.LoaderWarning, match="ranks cannot agree"):
        loader.Feed(run, 4, rank=0, world_size=2, commit=10)


def test_states_after_a_prune(run):
    def loaded(state):
        feed = loader.Feed(run, 4, window=12, reuse=1)
        feed.load_state_dict(state)
        return feed

    feed = loader.Feed(run, 4, window=12, reuse=1)
    feed.refresh(max_new=12)
    batches = iter(feed)
    next(batches)
    middle, rest, end = feed.state_dict(), list(batches), feed.state_dict()
    write_games(run, range(11, 16))
    loader.prune(run, 27)
    assert_same(loaded(middle), rest)
    loader.prune(run, 15)
    with pytest.raises(loader.UsageError, match="from 18 on, and those below 30 were pruned"):
        loaded(middle)
    feed = loaded(end)
    assert (feed.refresh(), feed.epoch, feed.epoch_size) == (15, 1, 12)
    loader.prune(run, 12)
    with pytest.raises(loader.UsageError, match=r"Commit 10 .* was pruned.*without the feed's"):
        loaded(end)


@pytest.mark.slow
def test_writers_prunes_and_a_feed_at_once(tmp_path):
    def prune_until_the_end():
        while loader.Dataset(tmp_path).commit < 1 + 120:
            loader.prune(tmp_path, 12)

    def train():
        feed = loader.Feed(tmp_path, 6, window=6, commit=None)
        while feed.refresh() < 1 + 120:
            games = {}
            for batch in feed:
                for index, number in zip(batch.index.tolist(), batch.weight.tolist(), strict=True):
                    assert games.setdefault(index // 3, number) == number

    list(loader.Feed(write_games(tmp_path, [1]), 6))  # Or every fork would load kernels.
    writers = [lambda n=n: write_games(tmp_path, range(100 * n, 100 * n + 40)) for n in (1, 2, 3)]
    assert in_forks(*writers, prune_until_the_end, train) == [0] * 5
    assert (loader.Dataset(tmp_path).indices.stop, main(["verify", str(tmp_path)])) == (363, 0)


@pytest.mark.cluster
def test_ranks_agree_on_what_is_left(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch.distributed as dist, loader
from loader.feed import growth
dist.init_process_group("gloo")
path, rank = sys.argv[1], dist.get_rank()
if rank == 0:
    with loader.Writer(path, "gomoku", flush_positions=1) as writer:
        for cell in range(10):
            writer.add_game([cell])
dist.barrier()
feed = loader.Feed(path, 2)
part = feed._parts.parts[0]
def look(real=part.look):  # Rank 0 looks before the prune, and rank 1 after it.
    newest = real()
    dist.barrier()
    if rank == 1:
        loader.prune(path, 6)
        real()
    return newest
part.look = look
feed.refresh()
sys.stdout.write("".join(f"{move} " for batch in feed for move in batch.move[batch.mask].tolist()))
dist.destroy_process_group()
""")
    assert sorted(torchrun([tmp_path / "train.py"], tmp_path / "run", agents=1).split()) == list(
        "456789"
    )
