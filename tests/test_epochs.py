"""Loops, looks and last steps, for a program that calls no `set_epoch` and uses no mask."""

import itertools
import json
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import loader
from tests.helpers import ROWS, assert_same, convert, indices, served, slow
from tests.own_games import BACKENDS, write
from tests.test_resume import SPAWNED, WORKERS
from tests.test_window import grow

EVERY_WAY = [None, *WORKERS, *slow(SPAWNED)]


@pytest.fixture
def make(dataset):
    def feed(epoch=None, batch_size=500, **options):
        made = loader.Feed(dataset, batch_size, encoding="cells", **options)
        if epoch is not None:
            made.set_epoch(epoch)
        return made

    return feed


def through(feed, workers, kind=DataLoader):
    return feed if workers is None else kind(feed, batch_size=None, **workers)


def take(batches, count=None):
    return indices(itertools.islice(batches, count))


@pytest.mark.parametrize("workers", EVERY_WAY, ids=str)
def test_each_loop_is_the_next_epoch(make, workers):
    feed = make(epoch_size=2000)
    batches = through(feed, workers)
    for epoch, count in enumerate([None, None, 2, 3, None]):
        assert take(batches, count) == take(make(epoch, epoch_size=2000), count)
        assert feed.epoch == epoch
    assert take(feed) == take(make(5, epoch_size=2000))
    assert take(batches) == take(make(6, epoch_size=2000))
    feed.set_epoch(6)
    assert take(batches) + take(batches) == [
        step for epoch in (6, 7) for step in take(make(epoch, epoch_size=2000))
    ]


def test_short_epochs_reach_every_position(make):
    feed = make(epoch_size=1000)
    assert served(batch for _ in range(6) for batch in feed) == list(range(ROWS))


def test_workers_that_are_seeded_alike_in_every_loop(make):
    batches = through(make(), {"num_workers": 3})
    for epoch in range(3):
        torch.manual_seed(0)
        assert take(batches) == take(make(epoch))


def test_two_dataloaders_at_once_each_get_a_whole_epoch(make):
    feed = make()
    both = zip(*(through(feed, {"num_workers": count}) for count in (2, 3)), strict=True)
    assert sorted(map(indices, zip(*both, strict=True))) == sorted(take(make(e)) for e in (0, 1))


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_dataset_of_the_users_own_around_the_feed(make, sets_epoch):
    class TwoEpochs(IterableDataset):
        def __iter__(self):
            for epoch in range(2):
                if sets_epoch:
                    feed.set_epoch(epoch)
                yield from feed

    feed = make()
    assert take(through(TwoEpochs(), {"num_workers": 2})) == take(make(0)) + take(make(1))


def test_a_look_uses_up_no_epoch(make):
    feed = make()
    for epoch in range(3):
        iter(feed)
        assert take(feed, 1) == take(feed, 1) == take(make(epoch), 1)
        assert take(feed) == take(make(epoch))


def test_a_look_from_inside_a_loop_leaves_its_place_alone(make):
    feed = make()
    for step, _ in enumerate(feed, 1):
        next(iter(feed))
        assert (feed.epoch, feed.state_dict()["place"]) == (0, 500 * step)
    assert take(feed) == take(make(1))


def test_an_epoch_of_one_step_is_used_up_by_it(make):
    feed = make(batch_size=ROWS)
    assert take(feed, 1) + take(feed, 1) == take(make(0, ROWS)) + take(make(1, ROWS))


@pytest.mark.parametrize(
    "workers",
    [None, WORKERS[0], *slow(*WORKERS[1:], SPAWNED, {"num_workers": 2, "prefetch_factor": 5})],
    ids=str,
)
@pytest.mark.parametrize("steps", [3, 30])
def test_a_look_uses_up_no_loaded_state(make, workers, steps):
    before, feed = make(2, 200), make(batch_size=200)
    take(before, steps)
    feed.load_state_dict(before.state_dict())
    batches, epoch = through(feed, workers), 3 if steps == 30 else 2
    rest = take(make(epoch, 200))[steps % 30 :]
    assert take(batches, 1) == take(batches, 1) == rest[:1]
    assert feed.epoch == epoch
    assert take(batches) == rest
    assert take(batches) == take(make(epoch + 1, 200))


@pytest.mark.parametrize("workers", [None, *WORKERS[:2], *slow(WORKERS[2])], ids=str)
def test_a_loop_that_is_left_early_uses_up_a_loaded_state(make, workers):
    before, feed = make(batch_size=200), make(batch_size=200)
    take(before, 2)
    feed.load_state_dict(before.state_dict())
    batches = through(feed, workers)
    assert take(batches, 7) == take(make(0, 200))[2:9]
    assert take(batches, 2) == take(make(1, 200), 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"epoch_size": 2300}, {"drop_last": True}, {"rank": 1, "world_size": 2}],
    ids=str,
)
@pytest.mark.parametrize("sets_epoch", [False, *slow(True)])
def test_a_run_that_is_stopped_at_any_step(make, options, sets_epoch):
    def run(state=None):
        feed = make(batch_size=1400, **options)
        if state:
            feed.load_state_dict(json.loads(state))
        for epoch in range(feed.epoch, 3):
            if sets_epoch:
                feed.set_epoch(epoch)
            for batch in feed:
                yield batch.index.tolist(), json.dumps(feed.state_dict())

    steps, states = zip(*run(), strict=True)
    assert len(steps) == 3 * len(make(batch_size=1400, **options))
    for done, state in enumerate(states, 1):
        assert tuple(step for step, _ in run(state)) == steps[done:]


def test_a_state_from_the_end_of_an_epoch(make):
    before, feed = make(4), make()
    list(before)
    feed.load_state_dict(before.state_dict())
    assert (before.epoch, feed.epoch, feed.state_dict()) == (4, 5, before.state_dict())
    take(feed, 1)
    feed.set_epoch(4)
    assert (take(feed), take(feed)) == ([], take(make(5)))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("steps", [3, *slow(12, None)])
def test_a_stateful_dataloader_goes_on_to_the_next_epochs(make, workers, steps):
    before, after = (through(make(), workers, StatefulDataLoader) for _ in "ab")
    take(before)
    done = take(before, steps)
    after.load_state_dict(before.state_dict())
    if steps:
        done += take(after)
    assert done == take(make(1))
    assert [take(after), take(after)] == [take(make(2)), take(make(3))]


@pytest.mark.slow
def test_accelerates_dataloader_is_refused_on_one_rank_too(make):
    """It takes a batch ahead of the feed's state, and sets the epoch to a count of its own."""
    from accelerate.data_loader import DataLoaderShard

    with pytest.raises(loader.UsageError, match=r"prepare\(feed\)"):
        take(DataLoaderShard(make(), batch_size=None))


@pytest.mark.parametrize("options", [{}, {"window": 50}, {"sample_by": "weight"}], ids=str)
def test_whole_epochs_after_a_state_with_an_epoch_size(tmp_path, options):
    grow(tmp_path, 8)
    before = loader.Feed(tmp_path, 8, epoch_size=21, **options)
    take(before)
    take(before, 2)
    feed = loader.Feed(tmp_path, 8, **options)
    feed.load_state_dict(before.state_dict())
    assert len(served(feed)) == 5
    for _ in range(3):
        assert served(feed) == list(range(80 - options.get("window", 80), 80))


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Thirteen positions each: converted, and written with weights."""
    folder = tmp_path_factory.mktemp("few")
    write(folder / "run", "gomoku", [{"moves": range(13), "weight": [2] * 13}], size=5)
    (folder / "game.txt").write_text("_".join(loader.cell_name(cell, 5) for cell in range(13)))
    convert(folder / "game.txt", folder / "shards", size=5)
    return folder


def of_ranks(path, batch_size, world_size, **options):
    paths = path if isinstance(path, list) else [path]
    options["commit"] = {each: loader.Dataset(each).commit for each in paths}
    ranks = range(world_size)
    return [loader.Feed(path, batch_size, rank=r, world_size=world_size, **options) for r in ranks]


@pytest.mark.parametrize("name", ["shards", "run"])
@pytest.mark.parametrize(
    ("batch_size", "world_size", "sizes"),
    [
        (5, 1, [[5], [5], [3]]),
        (4, 2, [[4, 4], [3, 2]]),
        (2, 3, [[2, 2, 2], [2, 1, 1], [1, 1, 1]]),
        (3, 4, [[3, 2, 2, 2], [1, 1, 1, 1]]),
        (9, 5, [[3, 3, 3, 2, 2]]),
    ],
)
def test_the_last_step_is_short_and_no_rank_is_empty(few, name, batch_size, world_size, sizes):
    feeds = of_ranks(few / name, batch_size, world_size)
    steps = list(zip(*feeds, strict=True))
    assert [[len(batch.inputs) for batch in step] for step in steps] == sizes
    assert {len(feed) for feed in feeds} == {len(sizes)}
    assert sorted(torch.cat([b.index for step in steps for b in step]).tolist()) == list(range(13))


@pytest.mark.parametrize("name", ["shards", "run"])
@pytest.mark.parametrize(
    ("batch_size", "world_size", "pad_last", "repeats"),
    [(1, 3, False, 2), (4, 16, False, 3), (5, 1, True, 2), (2, 3, True, 5)],
)
def test_repeats_have_no_weight(few, name, batch_size, world_size, pad_last, repeats):
    feeds = of_ranks(few / name, batch_size, world_size, pad_last=pad_last)
    batches = [batch for feed in feeds for batch in feed]
    assert {len(batch.inputs) for batch in batches} == {batch_size if pad_last else 1}
    assert served(batches) == list(range(13))
    mask, weight = (torch.cat([getattr(b, each) for b in batches]) for each in ("mask", "weight"))
    assert int((~mask).sum()) == repeats
    assert torch.equal(weight, mask * (2.0 if name == "run" else 1.0))
    assert len({tuple(batch.extras) for batch in batches}) == 1


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
@pytest.mark.parametrize("pad_last", [False, True])
def test_last_steps_of_a_mixture_on_every_backend_and_through_workers(few, pad_last):
    def second_rank(**options):
        return of_ranks([few / "shards", few / "run"], 4, 3, pad_last=pad_last, **options)[1]

    expected = list(second_rank(augment=True))
    assert [len(batch.move) for batch in expected] == ([4, 4, 4] if pad_last else [4, 4, 1])
    for backend in BACKENDS[1:]:
        assert_same([batch.to("cpu") for batch in second_rank(augment=True, **backend)], expected)
    assert_same(through(second_rank(augment=True), {"num_workers": 2}), expected)


def test_a_metric_needs_no_mask(make, dataset):
    counts = Counter(move for batch in make(batch_size=4096) for move in batch.move.tolist())
    assert counts == Counter(loader.Dataset(dataset)[:].move.tolist())
    with pytest.raises(loader.UsageError, match="drop_last and pad_last"):
        make(drop_last=True, pad_last=True)
