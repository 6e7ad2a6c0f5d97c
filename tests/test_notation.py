import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loader
from tests import reference

EXAMPLE = ",".join(map(str, [1073741823] * 6 + [1073725439, 1073709055] + [1073741823] * 7))


def test_the_documented_examples():
    assert loader.board_str2steps(EXAMPLE) == "h8_h7"
    assert loader.steps2board_str("h8_h7") == loader.steps2board_str(["H8", 111]) == EXAMPLE
    assert (loader.cell_number("j11"), loader.cell_name(145)) == (145, "j11")
    assert (loader.cell_name(81, 9), loader.cell_number("Pass", 9)) == ("pass", 81)
    assert loader.cell_name(torch.tensor([145])[0]) == "j11"
    assert loader.board_str2steps(loader.steps2board_str("c2_a9_b2_o1_a3")) == "b2_o1_c2_a9_a3"


@given(st.lists(st.integers(0, 224), unique=True, max_size=30))
def test_against_the_reference(moves):
    board = reference.row(moves, 0).partition(":")[0]
    assert loader.steps2board_str(moves) == board
    assert loader.steps2board_str(loader.board_str2steps(board)) == board
    text = "_".join(map(reference.name, moves))
    for history, known in (
        (loader.history_from_moves(text), 8),
        (loader.history_from_board(board), 1),
    ):
        expected = reference.planes(reference.history(moves, known=known), 1)
        assert np.array_equal(loader.encode(history, 1), expected)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (loader.cell_number, "p1"),
        (loader.cell_number, 5),
        (loader.cell_name, 226),
        (loader.cell_name, "h8"),
        (loader.history_from_moves, [1.9]),
        (loader.history_from_moves, None),
        (loader.history_from_moves, "h8_pass"),
        (loader.history_from_board, [1073741823] * 15),
        (loader.steps2board_str, "h8_h8"),
        (loader.history_from_moves, [300]),
        (loader.history_from_board, "1,2,3"),
        (loader.board_str2steps, EXAMPLE.replace("1073709055", "1073741823")),
    ],
)
def test_bad_text(function, argument):
    with pytest.raises(loader.UsageError):
        function(argument)
