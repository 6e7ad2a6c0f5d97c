"""`Feed(sample_by=)`: each position comes in proportion to its weight."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

import loader
from loader.feed import weighting
from loader.hashing import derive_key
from tests.helpers import assert_same, convert, indices
from tests.own_games import BACKENDS, write

WEIGHTS = np.tile([0, 0.25, 1, 2.5, 0.9, 3, 0.05, 1.3], 8)  # They add up to 72.


def weighted(path, weights, **options):
    games = [
        {"moves": range(1, 1 + len(part)), "extras": {"surprise": part}}
        for part in np.split(weights, range(8, len(weights), 8))
    ]
    return write(path, "gomoku", games, size=5, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return weighted(tmp_path_factory.mktemp("run"), WEIGHTS, flush_positions=16)


def counts_of_epoch(feed, size):
    return np.bincount([*itertools.chain(*indices(feed))], minlength=size)


def counts_of_epochs(feed, weights, epochs):
    """For epochs that are one pass each. The feed serves a few, and must agree on those."""
    stored = weights.astype(np.float32).astype(np.float64)
    same = weighting.Weights("surprise", range(len(weights)), stored)
    keys = [derive_key("fractions", 0, epoch) for epoch in range(epochs)]
    firsts = [same.first_copies(feed.epoch_size, key, scaled=True) for key in keys]
    counts = np.diff(firsts, append=feed.epoch_size)
    assert np.array_equal([counts_of_epoch(feed, len(weights)) for _ in range(8)], counts[:8])
    return counts


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[:-1], WEIGHTS[:-4]], ids=len)
def test_a_position_comes_as_often_as_its_weight(tmp_path, weights):
    feed = loader.Feed(weighted(tmp_path, weights), 50, sample_by="surprise")
    assert (feed.num_positions, feed.epoch_size) == (len(weights), round(weights.sum()))
    passes = counts_of_epochs(feed, weights, 300)
    scaled = weights * feed.epoch_size / weights.sum().round(6)
    assert ((passes == np.floor(scaled)) | (passes == np.ceil(scaled))).all()
    assert abs(np.mean(passes, 0) - weights).max() < 0.11
    assert len({each.tobytes() for each in passes}) == 300


@pytest.mark.parametrize("epoch_size", [None, 7, 3000])
@pytest.mark.parametrize("scale", [1e-12, 1 / 2.4, 1, 1.7])
def test_in_proportion_at_any_scale(tmp_path, scale, epoch_size):
    weights = np.array([1, 1, 0, 0.4]) * scale
    options = {"sample_by": "surprise", "epoch_size": epoch_size, "encoding": "cells"}
    feed = loader.Feed(weighted(tmp_path, weights), 1000, **options)
    if epoch_size:
        counts = sum(counts_of_epoch(feed, 4) for _ in range(0, 200, epoch_size))
    else:
        counts = counts_of_epochs(feed, weights, 150).sum(0)
    assert counts[2] == 0
    assert counts / counts.sum() == pytest.approx(np.array([1, 1, 0, 0.4]) / 2.4, abs=0.05)


def test_huge_weights_with_an_epoch_size(tmp_path):
    path = weighted(tmp_path, np.array([3e30, 1e30, 1]))
    feed = loader.Feed(path, 600, sample_by="surprise", epoch_size=1200)
    assert counts_of_epoch(feed, 3) == pytest.approx([900, 300, 0], abs=40)


def test_probabilities_cost_no_pass_over_all_weights_for_each_sample(tmp_path, monkeypatch):
    def counted(values, *arguments, real=weighting.permute_all):
        visited.append(len(values))
        return real(values, *arguments)

    weights, visited = np.arange(800) / np.arange(800).sum(), []
    monkeypatch.setattr(weighting, "permute_all", counted)
    assert loader.Feed(weighted(tmp_path, weights), 8, sample_by="surprise").epoch_size == 800
    feed = loader.Feed(tmp_path, 50, sample_by="surprise", epoch_size=100)
    counts = sum(counts_of_epoch(feed, 800) for _ in range(24))
    assert sum(visited) == counts.sum() == 2400
    assert abs(counts - 2400 * weights).max() < 3


def test_any_world_size_any_backend_and_any_resume(run):
    options = {"sample_by": "surprise", "augment": True, "epoch_size": 200, "commit": 4}
    alone = list(loader.Feed(run, 12, **options))

    def samples(batches):
        rows = (
            zip(b.index[b.mask].tolist(), b.move[b.mask].tolist(), strict=True) for b in batches
        )
        return Counter(itertools.chain(*rows))

    for backend in BACKENDS[1:]:
        first = itertools.islice(loader.Feed(run, 12, **options, **backend), 2)
        assert_same([batch.to("cpu") for batch in first], alone[:2])
    ranks = [list(loader.Feed(run, 4, rank=rank, world_size=3, **options)) for rank in range(3)]
    assert [samples(step) for step in zip(*ranks, strict=True)] == [samples([b]) for b in alone]

    feed = loader.Feed(run, 12, **options)
    before = list(itertools.islice(feed, 7))
    state, after = json.loads(json.dumps(feed.state_dict())), []
    for rank in range(5):
        other = loader.Feed(run, 3, rank=rank, world_size=5, augment=True, commit=4)  # no sample_by
        other.load_state_dict(state)
        after += other
    assert samples(before + after) == samples(alone)
    other.set_epoch(1)
    assert other.epoch_size == len(WEIGHTS)


def test_the_copies_of_a_position_have_their_own_symmetries(tmp_path):
    write(tmp_path, "gomoku", [{"moves": [1], "weight": [64]}], size=5)
    (batch,) = loader.Feed(tmp_path, 64, sample_by="weight", augment=True)
    assert len(set(batch.move.tolist())) > 4 and batch.weight.tolist() == [1] * 64


def test_a_window_that_moves(tmp_path):
    write(tmp_path, "gomoku", [{"moves": range(4)}], size=5)  # These have no such extra.
    weighted(tmp_path, np.array([2, 0, 3]))
    feed = loader.Feed(tmp_path, 16, window=5, sample_by="surprise")
    assert counts_of_epoch(feed, 7).tolist() == [0, 0, 1, 1, 2, 0, 3]
    weighted(tmp_path, np.array([4, 1]))
    feed.refresh()
    assert counts_of_epoch(feed, 9).tolist() == [0, 0, 0, 0, 2, 0, 3, 4, 1]


def test_a_converted_dataset_in_a_mixture(run, tmp_path):
    convert(run, tmp_path / "shards")
    plain = write(tmp_path / "plain", "gomoku", [{"moves": range(8)}], size=5)
    (batch,) = loader.Feed({tmp_path / "shards": 9, plain: 1}, 80, sample_by="surprise")
    assert sorted(batch.index[batch.dataset == 1].tolist()) == list(range(8))
    drawn = Counter(batch.extras["surprise"][batch.dataset == 0].tolist())
    assert (drawn[0], drawn[1], drawn[3]) == (0, 8, 24)


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        ([1, 2], "surprize", "no such extra. It has: rule, surprise"),
        ([1, 2], 7, "must be the name"),
        ([1, -2], "surprise", "is -2 at position 1"),
        ([1, 1e9], "surprise", "from 0 to 1,000,000"),
        ([0, 0], "surprise", "is 0 for all"),
        ([[1, 2], [3, 4]], "surprise", "one number a position"),
    ],
)
def test_weights_that_cannot_be_sampled_by(tmp_path, weights, name, message):
    with pytest.raises(loader.UsageError, match=message):
        loader.Feed(weighted(tmp_path, np.array(weights)), 4, sample_by=name)
