"""Epochs and saved states, bare and through DataLoaders."""

import itertools
import json
import pickle
from copy import deepcopy

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import loader
from loader.dataset.split import Split
from tests.helpers import ROWS, assert_same, convert, indices, slow


@pytest.fixture
def make(dataset):
    def feed(epoch=0, state=None, batch_size=700, **options):
        made = loader.Feed(dataset, batch_size, augment=True, encoding="boards", **options)
        made.set_epoch(epoch)
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    return feed


def state_after(feed, steps):
    for _ in itertools.islice(feed, steps):
        pass
    return feed.state_dict()


@pytest.mark.parametrize("drop_last", [False, True])
def test_resuming_from_every_step(make, drop_last):
    epoch = list(make(3, drop_last=drop_last))
    for step in range(len(epoch)):
        resumed = make(state=state_after(make(3, drop_last=drop_last), step), drop_last=drop_last)
        resumed.set_epoch(3)
        assert_same(resumed, epoch[step:])


def test_resuming_twice_and_at_the_end(make):
    epoch = indices(make(2))
    state = state_after(make(state=state_after(make(2), 2)), 3)
    assert make(state=state).state_dict() == state
    feed = make(state=state)
    assert indices(feed) == epoch[5:]
    finished = make(state=feed.state_dict())
    finished.set_epoch(2)
    assert list(finished) == []
    finished.set_epoch(3)
    assert indices(finished) == indices(make(3))


def test_the_saved_place_serves_once_and_another_epoch_drops_it(make):
    state = state_after(make(1), 4)
    feed = make(state=state)
    iter(feed)  # Frameworks do this to see whether it is iterable.
    assert indices(itertools.islice(feed, 1)) == indices(make(1))[4:5]
    assert indices(feed) == indices(make(1))[4:]
    feed.set_epoch(1)
    assert indices(feed) == indices(make(1))
    feed.load_state_dict(state)
    feed.set_epoch(2)
    assert indices(feed) == indices(make(2))


def test_resuming_at_other_sizes(make):
    seen, state = [], None
    for batch_size, world_size, steps in [(50, 4, 7), (333, 1, 3), (1, 7, 5), (64, 3, None)]:
        feeds = [
            make(1, state, batch_size, rank=r, world_size=world_size) for r in range(world_size)
        ]
        seen += [i for f in feeds for step in indices(itertools.islice(f, steps)) for i in step]
        state = feeds[0].state_dict()
        assert all(feed.state_dict() == state for feed in feeds)
    assert sorted(seen) == list(range(ROWS))


def test_resuming_does_not_replay(make, monkeypatch):
    state = state_after(make(shuffle=False), 8)  # 400 positions are left, in blocks of 50.
    read, real = [], Split._read
    monkeypatch.setattr(Split, "_read", lambda self, b: read.extend(b) or real(self, b))
    list(make(state=state, shuffle=False))
    assert 0 < len(read) <= 16  # Padding takes the rest.


def test_states_that_do_not_fit_are_refused(make, corpus, tmp_path):
    state = make().state_dict()
    convert(corpus, tmp_path, seed=1)
    for feed, bad, message in [
        (loader.Feed(tmp_path, 4), state, "another dataset"),
        (make(seed=1), state, "seed=0"),
        (make(), state | {"version": 5}, "Upgrade"),
        (make(), state | {"place": ROWS + 1}, "place"),
        (make(), {"epoch": 1}, "not a feed's state"),
    ]:
        with pytest.raises(loader.LoaderError, match=message):
            feed.load_state_dict(bad)


@pytest.mark.parametrize("duplicate", [deepcopy, lambda feed: pickle.loads(pickle.dumps(feed))])
def test_a_copy_is_independent(make, duplicate):
    feed = make(state=state_after(make(1), 2))
    twin = duplicate(feed)
    feed.set_epoch(5)
    assert indices(twin) == indices(make(1))[2:]


WORKERS = [
    {"num_workers": 0},
    {"num_workers": 2, "multiprocessing_context": "fork"},
    {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
]
# These get a pickled feed, just as under "spawn", but have torch imported already. See `warm`.
SPAWNED = {"num_workers": 2, "multiprocessing_context": "forkserver", "persistent_workers": True}


@pytest.mark.parametrize("workers", [*WORKERS, *slow(SPAWNED)], ids=str)
def test_a_dataloader_gives_the_feeds_batches(make, workers):
    state = state_after(make(7, rank=1, world_size=2), 1)
    feed = make(state=state, rank=1, world_size=2)
    batches = DataLoader(feed, batch_size=None, **workers)
    assert len(batches) == len(feed)
    for _ in range(2):  # The second load reaches workers that already run.
        seventh = list(make(7, rank=1, world_size=2))
        assert_same(batches, seventh[1:])
        feed.set_epoch(7)
        assert_same(batches, seventh)
        feed.set_epoch(8)
        assert_same(batches, make(8, rank=1, world_size=2))
        feed.load_state_dict(state)


@pytest.mark.slow
def test_spawned_workers_learn_the_rank_from_their_parent(make, monkeypatch):
    monkeypatch.setattr("loader.batching.ranks.detected_rank", lambda: (1, 3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    batches = DataLoader(make(), batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert_same(batches, make(rank=1, world_size=3))


def test_the_parent_has_no_state_while_workers_hold_it(make):
    feed = make()
    next(iter(DataLoader(feed, batch_size=None, num_workers=2)))
    with pytest.raises(loader.LoaderError, match="StatefulDataLoader"):
        feed.state_dict()
    feed.set_epoch(1)
    assert_same(make(state=feed.state_dict()), make(1))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("steps", [3, *slow(0, 8, 9, "finished")])
def test_stateful_dataloader(make, workers, steps):
    before = StatefulDataLoader(make(4), batch_size=None, **workers)
    done = list(itertools.islice(before, None if steps == "finished" else steps))
    feed = make()
    after = StatefulDataLoader(feed, batch_size=None, **workers)
    after.load_state_dict(before.state_dict())
    if steps != "finished":
        feed.set_epoch(4)
        assert_same([*done, *after], make(4))
    feed.set_epoch(5)
    assert_same(after, make(5))


def test_a_state_that_overrides_a_later_epoch_warns(make):
    before = StatefulDataLoader(make(), batch_size=None)
    next(iter(before))
    after = StatefulDataLoader(make(1), batch_size=None)
    after.load_state_dict(before.state_dict())
    with pytest.warns(loader.LoaderWarning, match="finishes epoch 0"):
        assert indices(after) == indices(make())[1:]


def test_slips_are_explained(make):
    with pytest.raises(loader.UsageError, match="batch_size=None"):
        next(iter(DataLoader(make())))
    with pytest.raises(loader.UsageError, match="shuffle"):
        make(shuffle="false")
    with pytest.warns(loader.LoaderWarning, match="no step"):
        assert not list(make(batch_size=ROWS + 1, drop_last=True))


def test_a_feed_that_was_pickled_before_its_rank_was_known(make, monkeypatch):
    feed = pickle.loads(pickle.dumps(make()))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    batches = DataLoader(feed, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert_same(batches, make(rank=1, world_size=3))


def test_an_error_never_passes_for_the_end_of_the_epoch(copy):
    next(copy.rglob("*.tar")).unlink()
    batches = iter(loader.Feed(copy, 64))
    for message in ("missing", "ended with MissingError"):
        with pytest.raises(loader.LoaderError, match=message):
            next(batches)
