"""The encodings besides planes, against plain references."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import loader
from jobs.peers import plain_encodings as plain
from loader.encodings import find_encoding
from loader.encodings.base import OutputSpec
from loader.encodings.othello import pattern_tables
from loader.games import Breakthrough, Othello
from tests import reference
from tests.helpers import assert_same, whole

SPARSE = {
    "othello-patterns": plain.othello_patterns,
    "othello-features": plain.othello_features,
    "breakthrough-attacks": plain.breakthrough_attacks,
    "breakthrough-perspective": plain.breakthrough_perspective,
}


def both_ways(encoding, game, boards, to_play):
    """By the kernel and by torch, which must agree."""
    bound = find_encoding(encoding, game).bound(OutputSpec(game, torch.device("cpu")))
    flat, sides = np.reshape(boards, (-1, 1, 64)), np.array(to_play)
    bits = (flat == np.stack([sides, -sides], 1)[:, :, None]).astype(np.uint8)
    cells = bound.orientations().cells[(sides < 0).astype(int), :1]
    bits = np.take_along_axis(bits, cells.argsort(), 2)  # Backends turn the board for an encoding.
    result = bound.on_host(bits, sides, {})
    assert torch.equal(result, bound.on_device(torch.from_numpy(bits), torch.from_numpy(sides), {}))
    return result.tolist()


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([1, -1]))
def test_any_board_equals_the_reference(seed, side):
    random = np.random.default_rng(seed)
    discs = random.choice([0, 1, -1], (8, 8), p=random.dirichlet([0.5] * 3))
    pawns = np.zeros(64, int)
    for colour in (1, -1):
        pawns[random.choice(64, random.integers(17), replace=False)] = colour
    pawns = pawns.reshape(8, 8)
    for name, slow in SPARSE.items():
        game, board = (
            (Othello.describe(8), discs) if "othello" in name else (Breakthrough.describe(8), pawns)
        )
        assert both_ways(name, game, board, [side]) == [slow(board.tolist(), side)]
    for size in (112, 128):
        form = loader.BreakthroughPerspective(num_inputs=size)
        expected = plain.breakthrough_perspective(pawns.tolist(), side, size)
        assert both_ways(form, Breakthrough.describe(8), pawns, [side]) == [expected]
    images = both_ways("othello-patterns", Othello.describe(8), reference.images(discs), [side] * 8)
    assert all(Counter(image) == Counter(images[0]) for image in images)


def test_the_pattern_table():
    assert len(pattern_tables().entries) == 167_265
    assert np.array_equal(np.unique(pattern_tables().entries), np.arange(113_877))
    assert list(Counter(pattern_tables().starts.tolist()).values()) == [
        4,
        4,
        4,
        4,
        4,
        4,
        4,
        2,
        4,
        4,
        8,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
def test_through_a_feed(played, name):
    path = played[name.partition("-")[0]].dataset
    options = {"encoding": name, "augment": True}
    assert_same(*(loader.Feed(path, 500, backend=b, **options) for b in ("numba", "torch")))
    meta = loader.Feed(path, 5, device="meta", **options)
    assert next(iter(meta)).inputs.shape == (5, *meta.input_shape)
    batch, boards = whole(path, **options), whole(path, encoding="boards", augment=True)
    for i in range(0, len(batch.move), 7):
        assert batch.inputs[i].tolist() == SPARSE[name](
            boards.inputs[i, 0].tolist(), int(batch.to_play[i])
        )


def test_stages_and_disc_differences(played):
    path = played["othello"].dataset
    batch = whole(path, encoding=loader.OthelloPatterns(stages=4))
    discs = (whole(path, encoding="cells").inputs != 2).sum(1)
    assert torch.equal(batch.extras["stage"], (discs - 4) // 15)
    assert torch.equal(batch.extras["disc_difference"].sign().float(), batch.outcome)


def test_the_perspective_flags_decided_positions_and_turns_the_label(played):
    path = played["breakthrough"].dataset
    batch = whole(path, encoding=loader.BreakthroughPerspective(num_inputs=128, dense=True))
    mover, opponent = batch.inputs.view(-1, 2, 64).unbind(1)
    assert torch.equal(batch.extras["decided"], mover.view(-1, 8, 8)[:, :, 6:].any(2).any(1))
    assert 0 < batch.extras["decided"].sum() < len(mover)
    rows, start = torch.arange(len(mover)), batch.move // 3
    end = start + 8 * (batch.move % 3 - 1) + 1
    assert mover[rows, start].all()
    assert not mover[rows, end].any()
    assert not opponent[rows, end][batch.move % 3 == 1].any()


@pytest.mark.parametrize("kind", [loader.BreakthroughAttacks, loader.BreakthroughPerspective])
def test_dense_forms(played, kind):
    sparse, dense = (
        whole(played["breakthrough"].dataset, encoding=kind(dense=d)) for d in (False, True)
    )
    table = torch.cat([torch.zeros(1, kind().num_inputs), torch.eye(kind().num_inputs)])
    bags = torch.nn.functional.embedding_bag(sparse.inputs + 1, table, mode="sum", padding_idx=0)
    assert torch.equal(bags, dense.inputs)


@pytest.mark.parametrize("size", [None, 104, 112, 128])
def test_changes_equal_encoding_afresh(played, size):
    def afresh(board, view):
        if size:
            return set(plain.breakthrough_perspective(board.tolist(), view, size)) - {-1}
        return set(plain.breakthrough_attacks(board.tolist(), view))

    encoding = loader.BreakthroughPerspective(num_inputs=size) if size else "breakthrough-attacks"
    for game in played["breakthrough"].games[:12]:
        boards = [np.frombuffer(history, np.int8)[:64].reshape(8, 8) for history, _, _ in game]
        for before, after, (_, side, move) in zip(boards, boards[1:], game, strict=False):
            for view, (on, off) in loader.breakthrough_changes(
                before, side, move, encoding
            ).items():
                old, new = afresh(before, view), afresh(after, view)
                assert (set(on), set(off)) == (new - old, old - new)
                assert size != 128 or len(on) + len(off) in (2, 3)
    with pytest.raises(loader.UsageError, match="pawn"):
        loader.breakthrough_changes(boards[0], -1, 1, encoding)


@pytest.mark.parametrize("game", ["gomoku", "go"])
def test_cells(played, game):
    boards = whole(played[game].dataset, encoding="boards").inputs[:, 0].flatten(1)
    expected = torch.tensor([1, 2, 0])[boards.long() + 1]
    assert torch.equal(whole(played[game].dataset, encoding="cells").inputs, expected)


def test_an_encoding_of_another_game(dataset):
    with pytest.raises(loader.UsageError, match=r"for othello.*planes, boards, cells"):
        loader.Feed(dataset, 4, encoding="othello-patterns")
