"""Mixtures, and epochs of a chosen length."""

import itertools
import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import loader
from loader.feed.sampling import Batching, served_by_step
from tests.helpers import ROOT, ROWS, TRITON, assert_same, convert, small_shards, whole

V1 = ROOT / "tests/fixtures/v1"


@pytest.fixture(scope="module")
def weights(dataset, tmp_path_factory):
    """The solver's rows, a twentieth of them, and one game of self-play."""
    folder = tmp_path_factory.mktemp("parts")
    with small_shards():
        convert(dataset, folder / "few", fraction=0.05)
    with loader.Writer(folder / "played", "gomoku") as writer:
        policy = [{move: 3, 224: 1} for move in range(9)]
        writer.add_game(range(9), 1, policy=policy, value=[0.5] * 9, weight=[2] * 9)
    return {dataset: 0.61, folder / "few": 0.3, folder / "played": 0.09}


def drawn(batch):
    return list(
        zip(batch.dataset[batch.mask].tolist(), batch.index[batch.mask].tolist(), strict=True)
    )


def steps(weights, global_batch, world_size=1, epoch=0, state=None, count=None, **options):
    """The samples of each global batch, and the state after them."""
    parts = weights if isinstance(weights, dict) else [weights]
    commits = {path: loader.Dataset(path).commit for path in parts}
    feeds = [
        loader.Feed(
            weights,
            global_batch // world_size,
            rank=r,
            world_size=world_size,
            encoding="cells",
            commit=commits,
            **options,
        )
        for r in range(world_size)
    ]
    for feed in feeds:
        feed.load_state_dict(json.loads(json.dumps(state))) if state else feed.set_epoch(epoch)
    each = [list(map(drawn, itertools.islice(feed, count))) for feed in feeds]
    assert state or count or {len(feeds[0])} == set(map(len, each))
    assert all(feed.state_dict() == feeds[0].state_dict() for feed in feeds)
    return [Counter(itertools.chain(*step)) for step in zip(*each, strict=True)], feeds[
        0
    ].state_dict()


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=4).filter(any), st.integers(1, 700))
def test_each_batch_is_within_a_sample_of_the_proportions(quotas, batch):
    total, nothing = sum(quotas), (0,) * len(quotas)
    served = itertools.pairwise(served_by_step(tuple(quotas), nothing, Batching(batch)))
    for place, (before, after) in zip(range(0, total, batch), served, strict=False):
        size, counts = (
            min(batch, total - place),
            [b - a for a, b in zip(before, after, strict=True)],
        )
        assert (sum(before), sum(counts)) == (place, size)
        assert all(abs(n - q * size / total) <= 1 for n, q in zip(counts, quotas, strict=True))
    assert list(after) == quotas


def test_an_epoch_too_long_to_end(weights):
    endless, _ = steps(weights, 100, count=3, epoch_size=10**30)
    assert [Counter(part for part, _ in step.elements()) for step in endless] == [
        {0: 61, 1: 30, 2: 9}
    ] * 3


def test_proportions_and_whole_passes_across_epochs(weights):
    sizes, seen = [len(loader.Dataset(path)) for path in weights], [Counter() for _ in weights]
    assert loader.Feed(weights, 1).epoch_size == sum(sizes)
    for epoch in range(4):
        batches, _ = steps(weights, 300, 3, epoch, epoch_size=2950)
        assert [batch.total() for batch in batches] == [300] * 9 + [250]
        for batch in batches:
            for part, weight in enumerate(weights.values()):
                indices = [index for of, index in batch.elements() if of == part]
                assert abs(len(indices) - weight * batch.total()) <= 1
                seen[part].update(indices)
                times = [seen[part][index] for index in range(sizes[part])]
                assert max(times) - min(times) <= 1
    assert len(seen[0]) == ROWS


def test_epochs_of_one_dataset_go_on_through_it(dataset):
    feed, seen = loader.Feed(dataset, 128, epoch_size=2500, encoding="cells"), []
    for epoch in range(5):
        feed.set_epoch(epoch)
        seen += [index for batch in feed for index in batch.index[batch.mask].tolist()]
    assert (len(feed), len(seen)) == (20, 12_500)
    assert len(set(seen[:5000])) == 5000
    assert sorted(Counter(seen).values()) == [2] * 5500 + [3] * 500


def test_a_step_is_the_same_at_any_world_size_and_differs_by_epoch_and_seed(weights):
    alone = steps(weights, 336)[0]
    assert steps(weights, 336, 7)[0] == alone
    assert alone[0] not in (
        steps(weights, 336, epoch=1, count=1)[0] + steps(weights, 336, seed=1, count=1)[0]
    )


def test_resuming_at_other_sizes(weights):
    whole_epoch, _ = steps(weights, 120, epoch=2)
    first, state = steps(weights, 120, 4, epoch=2, count=7)
    assert first + steps(weights, 120, 3, state=state)[0] == whole_epoch
    second, state = steps(weights, 35, 5, state=state, count=11)
    third, _ = steps(weights, 1001, state=state)
    assert sum(first + second + third, Counter()) == sum(whole_epoch, Counter())


def test_a_state_loads_with_other_weights_and_another_epoch_size(weights):
    planned, _ = steps(weights, 100, epoch=2, epoch_size=1000)
    _, state = steps(weights, 100, epoch=2, count=3, epoch_size=1000)
    tuned = dict(zip(weights, (2, 1, 1), strict=True))
    middle, state = steps(tuned, 100, 2, state=state, count=2, epoch_size=400)
    feed = loader.Feed(tuned, 100, epoch_size=400)
    feed.load_state_dict(state)
    feed.set_epoch(2)
    assert middle + [Counter(drawn(batch)) for batch in feed] == planned[3:]
    feed.set_epoch(3)
    following = [sample for batch in feed for sample in drawn(batch)]
    assert Counter(part for part, _ in following) == {0: 200, 1: 100, 2: 100}
    earlier = [
        step for epoch in range(3) for step in steps(weights, 100, 1, epoch, epoch_size=1000)[0]
    ]
    used = {sample for step in earlier for sample in step}
    assert not any(sample in used for sample in following if sample[0] == 0)  # Its pass goes on.


@pytest.mark.parametrize(("saved", "tuned"), [(None, 1000), (1000, None)])
@pytest.mark.parametrize("count", [0, 1])
def test_a_state_loads_with_and_without_an_epoch_size(dataset, saved, tuned, count):
    before, after = (loader.Feed(dataset, 700, epoch_size=size) for size in (saved, tuned))
    rest = iter(before)
    list(itertools.islice(rest, count))
    after.load_state_dict(before.state_dict())
    assert_same(after, rest if count else loader.Feed(dataset, 700, epoch_size=tuned))
    after.set_epoch(1)
    assert sum(int(batch.mask.sum()) for batch in after) == (tuned or ROWS)


def test_samples_are_right_and_missing_columns_are_filled_and_flagged(weights):
    truths = [whole(path) for path in weights]
    batch = next(iter(loader.Feed(weights, 200)))
    for part, truth in enumerate(truths):
        ours = batch[batch.dataset == part]
        assert torch.equal(ours.inputs, truth.inputs[ours.index])
        assert torch.equal(ours.move, truth.move[ours.index])
        flags = ours.extras["has_policy"], ours.has_value, ours.extras["has_weight"]
        assert {flag.item() for flag in torch.cat(flags)} == {part == 2}
        assert set(ours.weight.tolist()) == {2 if part == 2 else 1}
        assert set(ours.policy.gather(1, ours.move[:, None]).flatten().tolist()) == {
            0.75 if part == 2 else 1
        }
    assert (batch.policy.sum(1) == 1).all()


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
@pytest.mark.parametrize("way", [{"backend": "torch"}, TRITON], ids=["torch", "triton"])
def test_every_backend(weights, way):
    if way is TRITON:
        pytest.importorskip("triton")
    options = {"augment": True, "legal": True, "epoch_size": 30}
    made = [batch.to("cpu") for batch in loader.Feed(weights, 16, **options, **way)]
    assert_same(made, loader.Feed(weights, 16, **options))


@pytest.mark.slow
def test_through_dataloaders(weights):
    def make():
        return loader.Feed(weights, 700, encoding="cells", augment=True)

    expected, feed = list(make()), make()
    persistent = DataLoader(feed, batch_size=None, num_workers=2, persistent_workers=True)
    assert_same(persistent, expected)
    source = make()
    list(itertools.islice(source, 3))
    feed.load_state_dict(source.state_dict())
    assert_same(persistent, expected[3:])
    for count in (1, 4):
        before, after = (StatefulDataLoader(make(), batch_size=None, num_workers=2) for _ in "ab")
        done = list(itertools.islice(before, count))
        after.load_state_dict(before.state_dict())
        assert_same([*done, *after], expected)


def test_damage_in_one_part_is_not_silent(dataset, copy):
    next(copy.rglob("*.tar")).write_bytes(b"")
    with pytest.raises(loader.DataError, match="damaged"):
        list(loader.Feed({dataset: 1, copy: 1}, 500))


def every_position(*paths, split="train"):
    sizes = [len(loader.Dataset(path, split)) for path in paths]
    return [(part, index) for part, size in enumerate(sizes) for index in range(size)]


def whole_epoch(feed):
    return sorted(sample for batch in feed for sample in drawn(batch))


def test_a_list_serves_each_position_once(weights):
    feed = loader.Feed(list(weights), 700, encoding="cells")
    assert whole_epoch(feed) == whole_epoch(feed) == every_position(*weights)


def test_a_mixture_validates_on_each_position_once(dataset, tmp_path):
    paths = [tmp_path / "large", tmp_path / "small"]
    for path, holdout in zip(paths, (0.1, 0.02), strict=True):
        convert(dataset, path, holdout=holdout, holdout_by="position")
    feed = loader.Feed(dict.fromkeys(paths, 1), 64, split="val")
    assert whole_epoch(feed) == whole_epoch(feed) == every_position(*paths, split="val")
    weighted = loader.Feed(dict.fromkeys(paths, 1), 64, split="val", epoch_size=100)
    assert Counter(part for part, _ in whole_epoch(weighted)) == {0: 50, 1: 50}


@pytest.mark.parametrize("exists", [True, False])
def test_the_other_parts_share_the_epoch_of_an_empty_run(weights, tmp_path, exists):
    _, few, played = weights
    run, parts = tmp_path / "run", {tmp_path / "run": 6, few: 3, played: 1}
    if exists:
        loader.Writer(run, "gomoku").close()
    feed = loader.Feed(parts, 64, window={run: 50}, epoch_size=100)
    reusing = loader.Feed(parts, 64, window={run: 50}, reuse=2)
    assert Counter(part for part, _ in whole_epoch(feed)) == {1: 75, 2: 25}
    assert (reusing.refresh(), list(reusing)) == ({run: 0, played: 1}, [])
    with loader.Writer(run, "gomoku") as writer:
        writer.add_game(range(30))
    for each in (feed, reusing):
        each.refresh()
        assert Counter(part for part, _ in whole_epoch(each)) == {0: 60, 1: 30, 2: 10}


def test_a_mistyped_path_is_not_taken_for_an_empty_run(weights, tmp_path):
    *_, played = weights
    for options in ({}, {"window": {played: 5}}, {"window": 5}, {"reuse": 2}):
        with pytest.raises(loader.UsageError, match="typo"):
            next(iter(loader.Feed({played: 1, tmp_path / "typo": 1}, 4, **options)))


def with_each_part(state, **changes):
    return state | {"parts": [part | changes for part in state["parts"]]}


def test_mixtures_and_states_that_cannot_work(dataset, weights):
    for path, options, message in [
        ({dataset: 1, V1 / "go": 1}, {}, "one game and one board size"),
        ({dataset: 0}, {}, "positive"),
        ({}, {}, "1 to 256 parts"),
        ([dataset, dataset], {}, "listed twice"),
        ({dataset}, {}, "as a list"),
        (weights, {"epoch_size": 3}, "would get none"),
        (weights, {"window": {"elsewhere": 5}}, "not a path of this feed"),
        ({dataset: 1}, {"window": 5}, "Say which"),
    ]:
        with pytest.raises(loader.UsageError, match=message):
            loader.Feed(path, 4, **options)
    state = steps(weights, 10, count=2)[1]
    for feed, bad, message in [
        (loader.Feed(dataset, 4), state, "the same parts, in the same order"),
        (loader.Feed(weights, 4), state | {"place": 21}, "do not agree"),
        (loader.Feed(weights, 4), state | {"parts": [{}] * 3}, "lacks 'commit'"),
        (loader.Feed(weights, 4), with_each_part(state, quota=-1), "quota"),
        (loader.Feed(weights, 4), with_each_part(state, size=10), "size"),
    ]:
        with pytest.raises(loader.UsageError, match=message):
            feed.load_state_dict(bad)
