"""Which samples come when, over all ranks."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import loader
from loader.dataset.split import Split
from loader.feed.order import Order, Pieces, _share
from loader.hashing import hash_all, permute_all
from tests import reference
from tests.helpers import ROWS, convert, indices, served, small_shards, whole


def ranks(path, batch_size, world_size, **options):
    return [
        loader.Feed(path, batch_size, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]


@pytest.mark.parametrize(
    ("batch_size", "world_size"), [(1000, 1), (37, 3), (9, 7), (64, 8), (4000, 2)]
)
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("pad_last", [True, False])
def test_each_position_comes_once(dataset, batch_size, world_size, shuffle, pad_last):
    truth, seen = whole(dataset, encoding="boards"), []
    options = {"shuffle": shuffle, "pad_last": pad_last, "encoding": "boards"}
    for feed in ranks(dataset, batch_size, world_size, **options):
        batches = list(feed)
        assert len(batches) == len(feed) == -(-ROWS // (batch_size * world_size))
        assert all(batch.mask.all() for batch in (batches[:-1] if pad_last else batches))
        assert all(len(b.mask) == batch_size for b in (batches if pad_last else batches[:-2]))
        for batch in batches[0], batches[-1]:  # Padding is made of real samples.
            assert torch.equal(batch.inputs, truth.inputs[batch.index])
            assert torch.equal(batch.move, truth.move[batch.index])
        seen += itertools.chain(*indices(batches))
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:drop_last leaves no step")
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_one_shard_and_eight_ranks(tmp_path, rows):
    (tmp_path / "rows").write_text("h8_h7:a1\n" * rows)
    convert(tmp_path / "rows", tmp_path / "out")
    steps = [indices(feed) for feed in ranks(tmp_path / "out", 2, 8)]
    assert {len(rank) for rank in steps} == {-(-rows // 16)}
    assert sorted(i for rank in steps for step in rank for i in step) == list(range(rows))
    assert [len(list(feed)) for feed in ranks(tmp_path / "out", 2, 8, drop_last=True)] == [
        rows // 16
    ] * 8


def test_drop_last(dataset):
    batches = [batch for feed in ranks(dataset, 101, 3, drop_last=True) for batch in feed]
    assert all(batch.mask.all() for batch in batches)
    assert len(set(itertools.chain(*indices(batches)))) == ROWS - ROWS % 303


def test_a_step_is_the_same_at_any_world_size(dataset):
    def steps(world_size, **options):
        feeds = ranks(
            dataset, 336 // world_size, world_size, augment=True, dtype=torch.bool, **options
        )
        return [
            [
                torch.cat([getattr(b, field) for b in step])
                for field in ("index", "mask", "move", "inputs")
            ]
            for step in zip(*feeds, strict=True)
        ]

    alone = steps(1, threads=1)
    torch.testing.assert_close(steps(3, threads=3), alone)
    torch.testing.assert_close(steps(7, backend="torch"), alone)


def pieces_of(steps, batch_size, rank, world_size):
    """One rank's part of the global batches that start at these places."""
    ones = np.ones(len(steps), np.int64)
    size, skip = batch_size * world_size, batch_size * rank
    return Pieces(np.array(steps), size * ones, skip * ones, batch_size * ones)


@settings(max_examples=300)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8),
    lanes=st.integers(1, 9),
    batch_size=st.integers(1, 30),
    world_size=st.integers(1, 4),
    start=st.integers(0, 50),
)
def test_a_ranks_share_equals_the_plain_reference(sizes, lanes, batch_size, world_size, start):
    total, starts, size = sum(sizes), np.cumsum([0, *sizes]), batch_size * world_size
    line = np.array_split(np.arange(total), lanes)
    steps = range(start % total, total, size)
    for rank in range(world_size):
        expected = []
        for step in steps:
            by_lane = sorted(range(step, step + size), key=lambda place: place % lanes)
            for place in by_lane[rank * batch_size :][:batch_size]:
                expected.append(line[place % lanes][place // lanes] if place < total else None)
        found = []
        runs = _share(*pieces_of(steps, batch_size, rank, world_size), lanes, starts)
        for block, first, length, real in zip(*runs, strict=True):
            assert 0 <= first < first + length <= sizes[block]
            found += [starts[block] + row if real else None for row in range(first, first + length)]
        assert found == expected


def test_the_order_is_pinned():
    """If this fails, stored states would resume wrongly. Do not update it; see `order`."""
    sizes = np.array([8192] * 100 + [77])
    order = Order(sizes, lanes=64, seed=5, pass_number=3, shuffle=True)
    runs = order.runs(pieces_of(range(0, order.positions, 3000), 1000, rank=1, world_size=3))
    keys = order.row_keys(np.arange(101))
    rows = [permute_all(np.arange(n), n, key) for n, key in zip(sizes, keys, strict=True)]
    row = np.concatenate([rows[b][first : first + n] for b, first, n, _ in zip(*runs, strict=True)])
    block, mask = np.repeat(runs.block, runs.length), np.repeat(runs.real, runs.length)
    symmetry = (hash_all(block * 8192 + row, np.uint64(order.symmetry_key)) % 8).astype(int)
    everything = np.stack([block, row, mask, symmetry]).astype("<i8")
    assert hashlib.sha256(everything.tobytes()).hexdigest()[:16] == "f06789fe68673820"


def test_unshuffled_is_the_order_of_the_index(dataset):
    assert list(itertools.chain(*indices(loader.Feed(dataset, 77, shuffle=False)))) == list(
        range(ROWS)
    )


def test_batches_do_not_repeat_between_epochs_or_seeds(dataset):
    epochs = []
    for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        feed = loader.Feed(dataset, 128, seed=seed, encoding="boards")
        feed.set_epoch(epoch)
        epochs.append(list(map(set, indices(feed))))
    for one, other in itertools.combinations(epochs, 2):
        assert max(len(a & b) for a in one for b in other) < 20  # By chance, some 3 of 128.


def pair_ratio(feeds, group_of):
    """How often two of one group share a rank's batch, against a true permutation."""

    def pairs(groups):
        return sum(n * (n - 1) for n in Counter(g for g in groups if g is not None).values())

    batches = [batch for feed in feeds for batch in indices(feed)]
    chance = pairs(group_of) / (len(group_of) * (len(group_of) - 1))
    met = sum(pairs(group_of[i] for i in batch) for batch in batches)
    return met / sum(chance * len(batch) * (len(batch) - 1) for batch in batches)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 8])
def test_rows_of_one_file_meet_no_more_than_by_chance(corpus, dataset, world_size):
    file_of = {
        reference.history(moves).tobytes(): file
        for file in corpus.rglob("*.board2action.txt")
        for moves, _ in reference.tree(file)
    }
    groups = [
        file_of[boards.tobytes()] for boards in whole(dataset, encoding="boards").inputs.numpy()
    ]
    assert pair_ratio(ranks(dataset, 64, world_size), groups) < 1.2


def test_copies_of_one_file_shuffle_evenly(corpus, tmp_path):
    for number in range(ROWS // 9):
        (tmp_path / f"{number}.board2action.txt").write_text("a1_a2:a3\n")
    with small_shards():
        convert([corpus, tmp_path], tmp_path / "out")
    groups = [0 if move == 2 else None for move in whole(tmp_path / "out").move.tolist()]
    assert pair_ratio(ranks(tmp_path / "out", 64, 8), groups) < 1.2


def test_a_rank_reads_little_more_than_its_share(dataset, monkeypatch):
    read, real = [], Split._read
    monkeypatch.setattr(Split, "_read", lambda self, b: read.extend(b) or real(self, b))
    list(loader.Feed(dataset, 64, rank=3, world_size=8))
    assert 0 < len(read) <= 2 * len(loader.Dataset(dataset)._split.block_sizes) / 8


IN_A_JOB = {"SLURM_JOB_ID": "77"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}, (1, 3)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"}, (5, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"WORLD_SIZE": "8", "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"} | IN_A_JOB, (5, 8)),
        ({"WORLD_SIZE": "8", "SLURM_PROCID": "5"}, (5, 8)),  # A container was given only these.
        ({"WORLD_SIZE": "2", "PMI_RANK": "1", "PMI_SIZE": "2", "SLURM_PROCID": "0"}, (1, 2)),
        ({"WORLD_SIZE": "1", "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"}, (0, 1)),
        (
            {"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"},
            (3, 4),
        ),
    ],
)
def test_the_rank_comes_from_the_launcher_unless_told(dataset, monkeypatch, environment, expected):
    feed, told = loader.Feed(dataset, 4), loader.Feed(dataset, 4, world_size=1)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (feed.rank, feed.world_size) == expected
    assert (told.rank, told.world_size) == (0, 1)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "RANK=''"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"} | IN_A_JOB, "with srun"),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_NUM_TASKS='2'"),
        ({"SLURM_PROCID": "4"}, "SLURM_PROCID='4'"),
    ],
)
def test_half_an_environment_is_an_error(dataset, monkeypatch, environment, cause):
    for name, value in (environment | {"WORLD_SIZE": "4"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(loader.UsageError, match=f"WORLD_SIZE.*{cause}"):
        len(loader.Feed(dataset, 4))


SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
EXPORTED = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (SRUN, "task 1 of 4"),
        (MPI, "task 1 of 4"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "task 0 of 2"),
        (SRUN | {"RANK": "1"}, "task 1 of 4"),
        (SRUN | EXPORTED, "RANK='0' but SLURM_PROCID='1'"),
        (MPI | EXPORTED, "RANK='0' but OMPI_COMM_WORLD_RANK='1'"),
    ],
)
def test_a_share_that_may_not_be_meant_is_refused(dataset, monkeypatch, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    feed = loader.Feed(dataset, 500)
    batches = iter(feed)  # A process group may yet be made.
    with pytest.raises(loader.UsageError, match=f"{cause}.*rank=.*world_size="):
        next(batches)
    with pytest.raises(loader.UsageError, match=cause):
        next(iter(DataLoader(feed, batch_size=None, num_workers=1)))
    assert served(loader.Feed(dataset, 500, world_size=1)) == list(range(ROWS))


@pytest.mark.parametrize(
    "environment",
    [
        SRUN | {"WORLD_SIZE": "4"},
        SRUN | {"WORLD_SIZE": "4", "RANK": "1"},
        SRUN | {"WORLD_SIZE": "4", "RANK": "3", "TORCHELASTIC_RUN_ID": "none"},
        SRUN | {"WORLD_SIZE": "8", "RANK": "3"},  # Each task has started two ranks.
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_a_share_that_is_asked_for_is_served(dataset, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert len(served(loader.Feed(dataset, 500))) == ROWS // int(environment.get("WORLD_SIZE", 1))
