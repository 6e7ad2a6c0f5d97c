"""A position with no label has the move −100 by every way to a batch, and no other target."""

import numpy as np
import pytest
import torch

import loader
from loader.table.positions import Positions
from tests.helpers import assert_same, first_block, records, whole, write_dataset
from tests.own_games import BACKENDS, write

# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

MOVES = [0, 7, 3, 11, 24, 16, 9, 2]  # From the second position on, move 0 is not legal.
SOME = np.array([True, False, True, False, False, True, False, False])


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    game, table = first_block(write(folder / "run", "gomoku", [{"moves": MOVES}], size=5))
    return write_dataset(folder, game, table.without("policy", "policy_moves", "policy_count"))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    game = {"moves": [5, 6], "policy": [{5: 1, 6: 3}, {6: 1}]}
    return write(tmp_path_factory.mktemp("searched"), "gomoku", [game], size=5)


@pytest.fixture(params=[SOME, np.array(False)], ids=["some", "none"])
def unlabelled(request, labelled, tmp_path):
    """The same positions with labels taken away, and bool (n,): which still have one."""
    game, table = first_block(labelled)
    table = table.with_columns(has_move=request.param, move=table["move"] * request.param)
    return write_dataset(tmp_path, game, table), torch.tensor(table["has_move"])


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda options: options["backend"])
def test_a_feed_under_symmetries_and_padding(labelled, unlabelled, backend, large_tiles):
    path, has_move = unlabelled
    options = {"augment": True, "legal": True, "pad_to": 6, "epoch_size": 64}
    batch = next(iter(loader.Feed(path, 64, **options, **backend))).to("cpu")
    expected = next(iter(loader.Feed(labelled, 64, **options)))
    assert torch.equal(batch.has_move, has_move[batch.index])
    assert torch.equal(batch.move, expected.move.where(batch.has_move, -100))
    assert torch.equal(batch.inputs, expected.inputs)
    assert torch.equal(batch.legal, expected.legal)


def test_lookups_and_collate(unlabelled):
    path, has_move = unlabelled
    batch = loader.Dataset(path)[:]
    assert torch.equal(batch.move, torch.tensor(MOVES).where(has_move, -100))
    assert_same([loader.collate(records(path)), whole(path)], [batch, batch])


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda options: options["backend"])
def test_beside_positions_with_policies(unlabelled, searched, backend, large_tiles):
    path, has_move = unlabelled
    labels = torch.tensor(MOVES).where(has_move, -100)
    policy = torch.zeros(10, 25)
    policy[:8] = torch.eye(25)[MOVES] * has_move[:, None]
    policy[8, 5:7], policy[9, 6] = torch.tensor([0.25, 0.75]), 1
    fed = next(iter(loader.Feed([path, searched], 10, shuffle=False, **backend)))
    for batch in (fed, loader.collate(records(path) + records(searched), **backend)):
        batch = batch.to("cpu")
        assert batch.move.tolist() == [*labels.tolist(), 5, 6]
        assert torch.equal(batch.policy, policy)
        assert batch.has_policy.tolist() == [False] * 8 + [True] * 2


def test_tables_that_are_joined_before_they_are_stored(unlabelled, searched, tmp_path_factory):
    path, has_move = unlabelled
    game, table = first_block(path)
    joined = Positions.concat([first_block(searched)[1], table]).take(np.arange(10)[::-1])
    batch = whole(write_dataset(tmp_path_factory.mktemp("joined"), game, joined), legal=True)
    assert batch.has_move.flip(0).tolist() == [True, True, *has_move.tolist()]
    assert torch.equal(batch.policy.sum(1), batch.has_move.float())
    assert torch.equal(batch.legal, batch.inputs[:, :2].sum(1).flatten(1) == 0)
