"""The quick ways to a shard's bytes, against the plain ones."""

import io

import numpy as np
import pytest

from loader.dataset import tar
from loader.games import Chess, Go
from loader.table.layouts import boards, layout_of


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "int64"])
def test_a_member_is_what_numpy_saves(dtype):
    values = np.arange(24).reshape(4, 3, 2).astype(dtype)
    for array in (values, values[::2], values[:0], values[:, 0, 0], values[1, 1, 1]):
        saved = io.BytesIO()
        np.save(saved, array)
        assert tar.to_npy(array) == saved.getvalue()


@pytest.mark.parametrize("game", [Chess.describe(8), Go.describe(5), Go.describe(19)], ids=str)
def test_boards_with_nothing_in_common_are_stored_exactly(game):
    chance, kinds = np.random.default_rng(0), game.piece_kinds
    given = chance.integers(-kinds, kinds + 1, (300, game.num_cells), np.int8)
    at = np.flatnonzero(chance.random(300) < 0.8)
    table = layout_of(game).store(given, np.zeros(300, np.int64), at, at % 50)
    found = boards(table.with_columns(to_play=np.array(1, np.int8)), game)
    for row, turn in enumerate(at):
        known = min(turn % 50, 7) + 1
        expected = given[turn + 1 - known : turn + 1][::-1]
        np.testing.assert_array_equal(found[row, :known].reshape(known, -1), expected)
