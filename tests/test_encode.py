import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loader
from tests import reference


def test_the_documented_example():
    planes = loader.encode([[[1, 0], [-1, 1]]], 1)
    assert planes.dtype == torch.float32
    assert planes[:2].tolist() == [[[1, 0], [0, 1]], [[0, 0], [1, 0]]]
    assert planes[2:16].sum() == 0
    assert planes[16].tolist() == [[1, 1], [1, 1]]


@given(st.integers(1, 19), st.integers(1, 11), st.integers(0, 2**32))
def test_equals_the_reference(size, boards, seed):
    random = np.random.default_rng(seed)
    history = random.integers(-1, 2, (3, boards, size, size), dtype=np.int8)
    to_play = random.choice([1, -1], 3)
    expected = np.stack([reference.planes(h, s) for h, s in zip(history, to_play, strict=True)])
    batch = loader.encode_batch(torch.from_numpy(history), torch.from_numpy(to_play))
    np.testing.assert_array_equal(batch, expected, strict=True)
    for form in (history[0].tolist(), list(torch.from_numpy(history[0]).float()), history[0]):
        np.testing.assert_array_equal(loader.encode(form, to_play[0]), expected[0], strict=True)


@pytest.mark.parametrize("pad_to", [None, 5])
@pytest.mark.parametrize("known", [3, 8])
def test_boards_on_a_device_give_what_they_give_on_the_host(monkeypatch, known, pad_to):
    """The CPU stands in for the device, for a game with kinds of piece and a second view."""
    flipped = np.arange(12).reshape(3, 4)[::-1].ravel()
    spec = loader.GameSpec(
        "flipped",
        (3, 4),
        12,
        piece_kinds=3,
        second_player_view=lambda board, policy: (board[..., ::-1, :], policy[..., flipped]),
    )
    boards, sides = np.random.default_rng(0).integers(-3, 4, (4, known, 3, 4)), [1, -1, -1, 1]
    on_host = loader.encode_batch(boards, sides, game=spec, pad_to=pad_to)
    assert np.array_equal(on_host[1, 0, :3, :4], boards[1, 0, ::-1] == -1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    strided = torch.tensor(boards).contiguous(memory_format=torch.channels_last)
    for form in (boards, strided):
        assert torch.equal(loader.encode_batch(form, sides, game=spec, pad_to=pad_to), on_host)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_positions(device):
    boards, sides = torch.zeros(0, 2, 3, 3, device=device), torch.zeros(0, device=device)
    assert loader.encode_batch(boards, sides).shape == (0, 17, 3, 3)


def test_stays_on_the_inputs_device():
    board = torch.zeros(9, 9, device="meta")
    assert loader.encode([board, board], -1).device.type == "meta"
    sides = torch.ones(4, device="meta")
    assert loader.encode_batch(board.expand(4, 3, 9, 9), sides).shape == (4, 17, 9, 9)


@pytest.mark.parametrize(
    ("history", "to_play", "message"),
    [
        ([], 1, "empty"),
        ([[[0]], [[0, 0], [0, 0]]], 1, "one size"),
        ([[0, 0], [0, 0]], 1, r"pass \[board\]"),
        ([[[0, 0], [0]]], 1, "regular array"),
        ([[[0]]], 0, "to_play"),
        ([[[0]]], 2, "to_play"),
        ([[[0]]], True, "to_play"),
        ([[[0]]], "black", "to_play"),
        ([[[2]]], 1, "holds 2"),
        ([torch.zeros(182, 182)], 1, "1 to 32,767 cells"),
        ([torch.zeros(2, 2, dtype=torch.uint8)], 1, "cannot hold -1"),
    ],
)
def test_bad_arguments(history, to_play, message):
    with pytest.raises(loader.LoaderError, match=message):
        loader.encode(history, to_play)


@pytest.mark.parametrize("to_play", [[1], [1, 0], [[1, 1]], [True, True]])
def test_a_batch_needs_a_side_for_each_sample(to_play):
    with pytest.raises(loader.LoaderError, match="to_play"):
        loader.encode_batch(torch.zeros(2, 8, 3, 3), to_play)
