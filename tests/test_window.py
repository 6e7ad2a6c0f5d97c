"""Feeding from a dataset while it grows."""

import itertools
import json
import random
import shutil
import threading
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import loader
from loader.dataset import log
from loader.dataset.split import Split
from loader.feed import parts, supply
from tests.helpers import TRITON, assert_same, convert, indices
from tests.test_order import pair_ratio


def grow(path, games, moves=10, size=15):
    """One commit for each game."""
    with loader.Writer(path, "gomoku", size, flush_positions=1) as writer:
        for _ in range(games):
            cells = random.sample(range(size * size), moves)
            writer.add_game(cells, 1, policy=[{cell: 1} for cell in cells])


def seen(feed):
    return Counter(itertools.chain(*indices(feed)))


def test_window_and_reuse(tmp_path, monkeypatch):
    monkeypatch.setattr(supply, "_JOINED_POSITIONS", 25)
    feed, total = loader.Feed(tmp_path / "run", 16, window=55, reuse=5.5), 0
    read, real = [], Split._read
    monkeypatch.setattr(Split, "_read", lambda self, b: read.extend(b) or real(self, b))
    for epoch, games in enumerate([1, 1, 4, 1, 2, 9, 1]):
        grow(tmp_path / "run", games)
        total += 10 * games
        read.clear()
        assert (feed.refresh(), feed.epoch) == (total // 10, epoch)
        batches = list(feed)
        assert len(read) == min(games, 6)  # Only what is new is read.
        counts, window = seen(batches), range(max(total - 55, 0), total)
        assert (counts.total(), set(counts)) == (round(5.5 * min(10 * games, 55)), set(window))
        assert max(counts.values()) - min(counts.values()) <= 1
        for batch in batches:
            assert torch.equal(batch.inputs, loader.Dataset(tmp_path / "run")[batch.index].inputs)
            assert torch.equal(batch.policy.argmax(1), batch.move)
    assert sum(map(len, feed._pipeline._supplies[0]._kept)) < 55 + 2 * 30
    assert (feed.refresh(), list(feed)) == (19, [])


def test_a_window_as_a_function(tmp_path):
    grow(tmp_path, 9)
    feed = loader.Feed(tmp_path, 16, window=lambda total: total**0.5)
    assert seen(feed) == Counter(range(81, 90))


def test_a_state_names_its_commit(tmp_path):
    def make(**options):
        return loader.Feed(tmp_path, window=70, reuse=3, augment=True, **options)

    grow(tmp_path, 6)
    feed = make(batch_size=12)
    feed.refresh()
    grow(tmp_path, 4)
    feed.refresh()
    states = [json.dumps(feed.state_dict())] + [json.dumps(feed.state_dict()) for _ in feed]
    feed.set_epoch(1)
    epoch = list(feed)
    grow(tmp_path, 5)
    feed.refresh()
    following = list(feed)
    for step in (0, 3, len(epoch)):
        resumed = make(batch_size=12)
        resumed.load_state_dict(json.loads(states[step]))
        if step < len(epoch):
            assert resumed.refresh(wait_for=10**9) == 10
            assert_same(resumed, epoch[step:])
        assert resumed.refresh(wait_for=50) == 15
        assert_same(resumed, following)
    feeds = [make(batch_size=5, rank=rank, world_size=3) for rank in range(3)]
    for each in feeds:
        each.load_state_dict(json.loads(states[3]))
    assert sum(map(seen, feeds), Counter()) == seen(epoch[3:])


@pytest.mark.parametrize(("window", "reuse"), [(25, 3), (70, 1), (None, 2), (25, None)])
def test_a_state_loads_with_another_window_and_reuse(tmp_path, window, reuse):
    grow(tmp_path, 8)
    before = loader.Feed(tmp_path, 12, window=50, reuse=1, augment=True)
    before.refresh()
    rest = iter(before)
    next(rest)
    state = before.state_dict()
    grow(tmp_path, 2)
    for _ in range(2):  # A state from the rest of that epoch still has the old plan.
        after = loader.Feed(tmp_path, 12, window=window, reuse=reuse, augment=True)
        after.load_state_dict(json.loads(json.dumps(state)))
        state = after.state_dict()
    assert after.refresh() == 8
    assert_same(after, rest)
    assert after.refresh() == 10
    counts = seen(after)
    assert (after.num_positions, counts.total()) == (window or 100, 20 * reuse if reuse else window)
    assert min(counts) >= 100 - (window or 100)


def test_a_state_loads_with_another_function_for_the_window(tmp_path):
    grow(tmp_path, 8)
    before, after = (loader.Feed(tmp_path, 12, window=lambda _, n=n: n) for n in (30, 60))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert seen(after).total() == 18
    after.set_epoch(1)
    assert seen(after) == Counter(range(20, 80))


@pytest.mark.parametrize("window", [50, lambda total: total / 6], ids=["number", "function"])
def test_a_trainer_that_starts_late(tmp_path, window):
    grow(tmp_path, 30)
    four_times = dict.fromkeys(range(250, 300), 4)
    assert seen(loader.Feed(tmp_path, 16, window=window, reuse=4)) == four_times
    feed = loader.Feed(tmp_path, 16, window=window, reuse=4)
    feed.refresh(wait_for=300, timeout=0)
    assert seen(feed) == four_times
    grow(tmp_path, 1)
    feed.refresh()  # What was passed over does not count later.
    assert seen(feed).total() == 40
    for max_new in (3, 70):
        grow(tmp_path, 8)
        feed.refresh(max_new=max_new)
        assert seen(feed).total() == 4 * max_new


def test_a_window_on_held_out_games_that_are_yet_to_come(tmp_path):
    grow(tmp_path, 2)
    feed = loader.Feed(tmp_path, 4, split="val", window=15)
    with pytest.raises(loader.UsageError, match="no split 'valid'"):
        loader.Feed(tmp_path, 4, split="valid", window=15)
    with loader.Writer(tmp_path, "gomoku", holdout=0.5, flush_positions=7) as writer:
        for cell in range(60):
            writer.add_game([cell])
    feed.refresh(wait_for=15, timeout=0)
    held_out = loader.Dataset(tmp_path, "val")[:].move.tolist()
    assert (
        sorted(move for batch in feed for move in batch.move[batch.mask].tolist()) == held_out[-15:]
    )


def test_a_window_on_a_conversion_is_for_a_run_that_began_with_it(copy, dataset):
    feed, refreshed, resumed = (loader.Feed(copy, 8, window=100) for _ in "abc")
    for mistaken in (feed, loader.Feed({copy: 1, dataset: 1}, 8, window={copy: 100})):
        with pytest.raises(loader.UsageError, match=r"no newest positions.*epoch_size.*refresh"):
            next(iter(mistaken))
    assert seen(loader.Feed(copy, 500, window=10_000)) == Counter(range(6000))
    refreshed.refresh()
    resumed.load_state_dict(feed.state_dict())
    assert seen(refreshed) == seen(resumed) == Counter(range(5900, 6000))
    grow(copy, 6)
    feed.refresh()
    assert seen(feed) == seen(loader.Feed(copy, 8, window=100)) == Counter(range(5960, 6060))


def test_a_long_run_is_opened_at_its_end_and_forgets_its_start(tmp_path, monkeypatch):
    """The reference reads every commit, as it must where there are no checkpoints."""
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 3)
    monkeypatch.setattr(parts, "_MOST_UNUSED_SHARDS", 4)
    with loader.Writer(run := tmp_path / "run", "gomoku") as writer:
        writer.add_game([1, 2], value=[0, 0])  # Only the first commit has this column.
    following = loader.Feed(run, 16, window=lambda total: 45 + total // 10)
    for _ in range(8):
        grow(run, 4)
        following.refresh()
    assert len(following._parts.parts[0].snapshot.appended) < 16
    plain = shutil.copytree(run, tmp_path / "plain", ignore=shutil.ignore_patterns("*.totals.json"))
    for commit in (33, 20, 2):
        feeds = [loader.Feed(path, 16, window=77, commit=commit) for path in (run, plain)]
        assert feeds[0].state_dict() == feeds[1].state_dict()
        assert_same(*feeds)
    assert seen(following) == Counter(range(322 - 77, 322))


def test_a_run_is_replayed_from_its_commits(tmp_path, dataset):
    def make():
        return loader.Feed({tmp_path / "run": 3, dataset: 1}, 32, window=45, reuse=3, augment=True)

    feed, numbers, batches = make(), [], []
    for games in (3, 1, 5):
        grow(tmp_path / "run", games)
        numbers.append(feed.refresh())
        batches += feed
    shares = Counter(part for batch in batches for part in batch.dataset[batch.mask].tolist())
    assert (numbers, shares) == ([3, 4, 9], {0: 255, 1: 85})
    assert len({i for b in batches for i in b.index[b.mask & (b.dataset == 1)].tolist()}) == 85
    again = make()
    assert_same(
        [batch for commit in numbers for batch in (again.refresh(commit=commit), *again)[1:]],
        batches,
    )


@pytest.mark.parametrize(("window", "named"), [(40, True), (40, False), (None, False)])
def test_resuming_a_mixture_whose_other_part_was_appended_to(tmp_path, copy, window, named):
    def make(named):
        windows = {run: window} if named else window
        return loader.Feed({run: 4, copy: 1}, 8, window=windows, reuse=4)

    grow(run := tmp_path / "run", 6)
    (feed := make(named)).refresh()
    next(batches := iter(feed))
    state = feed.state_dict()
    (tmp_path / "more.txt").write_text("a1_a2\n")
    convert(tmp_path / "more.txt", copy, append=True)
    if not named:  # Which parts are meant is no longer plain.
        with pytest.warns(loader.LoaderWarning) as said:
            make(False).load_state_dict(state)
        assert f"window={{'{run}': {window}}}" in str(said[-1].message)
    (resumed := make(True)).load_state_dict(state)
    assert_same(resumed, batches)
    with pytest.raises(loader.UsageError, match="a commit for each part"):
        resumed.refresh(commit={run: 6})


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_state_from_the_end_of_an_epoch_leads_to_the_next(tmp_path, refreshes):
    grow(tmp_path, 4)
    feed, resumed = (loader.Feed(tmp_path, 8, window=30, reuse=2) for _ in "ab")
    list(feed)
    resumed.load_state_dict(feed.state_dict())
    grow(tmp_path, 1)
    for each in (feed, resumed) if refreshes else ():
        next(iter(each))
        each.refresh()
    assert_same(resumed, feed)
    assert (resumed.epoch, resumed.epoch_size) == (1, 20 if refreshes else 60)


def test_epochs_after_an_older_state_say_that_they_leave_out_newer_commits(tmp_path):
    grow(tmp_path, 1)
    state = loader.Feed(tmp_path, 8).state_dict()
    grow(tmp_path, 2)
    (feed := loader.Feed(tmp_path, 8)).load_state_dict(state)
    list(feed)
    with pytest.warns(loader.LoaderWarning, match="has grown since.*refresh"):
        list(feed)
    assert (feed.num_positions, feed.refresh(), feed.num_positions) == (10, 3, 30)


def test_a_stateful_dataloader_cannot_save_a_refreshed_feed(tmp_path):
    grow(tmp_path, 4)
    (feed := loader.Feed(tmp_path, 8, window=30)).refresh()
    for workers in (0, 1):
        batches = StatefulDataLoader(feed, batch_size=None, num_workers=workers)
        with pytest.raises(loader.UsageError, match="Iterate the feed itself"):
            next(iter(batches)), batches.state_dict()


def test_a_trainer_may_start_before_the_first_game(tmp_path, capsys):
    feed = loader.Feed(tmp_path / "run", 8, window=100)
    with pytest.warns(loader.LoaderWarning, match="no positions yet"):
        assert list(feed) == []
    with pytest.raises(
        TimeoutError, match=r"only 0 of 20 new positions in .*run \(no dataset yet\)"
    ):
        feed.refresh(wait_for=20, timeout=0.1)
    assert "Waiting: 0 of 20" in capsys.readouterr().err
    writing = threading.Timer(0.1, grow, (tmp_path / "run", 2, 10, 9))
    writing.start()
    assert feed.refresh(wait_for=20, timeout=30) == 2
    assert (seen(feed), feed.input_shape) == (Counter(range(20)), (17, 9, 9))
    writing.join()
    with pytest.raises(loader.UsageError, match="not a dataset"):
        loader.Feed(tmp_path / "typo", 8)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3000])
def test_positions_of_one_game_meet_no_more_than_by_chance(tmp_path, window):
    grow(tmp_path, 100, moves=30)
    options = {"window": window, "world_size": 2, "commit": 100, "encoding": "cells"}
    feeds = [loader.Feed(tmp_path, 64, rank=rank, **options) for rank in range(2)]
    assert pair_ratio(feeds, [index // 30 for index in range(3000)]) < 1.2


def test_persistent_workers_follow_a_refresh(tmp_path):
    grow(tmp_path, 2)
    feed, twin = (loader.Feed(tmp_path, 8, window=30, reuse=2) for _ in "ab")
    batches = DataLoader(feed, batch_size=None, num_workers=2, persistent_workers=True)
    for _ in range(3):
        grow(tmp_path, 2)
        assert feed.refresh() == twin.refresh()
        assert_same(batches, twin)


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
def test_a_column_that_appears_later_and_the_triton_backend(tmp_path):
    pytest.importorskip("triton")
    feeds = [loader.Feed(tmp_path, 8, window=12, augment=True, **way) for way in (TRITON, {})]
    for options in ({}, {}, {"value": [0.5] * 5}):
        with loader.Writer(tmp_path, "gomoku", 6) as writer:
            writer.add_game(random.sample(range(36), 5), **options)
        assert feeds[0].refresh() == feeds[1].refresh()
        batches = list(feeds[1])
        assert_same([batch.to("cpu") for batch in feeds[0]], batches)
    assert all(torch.equal(batch.has_value, batch.index >= 10) for batch in batches)
