"""`add_game(observations=)`, against OpenSpiel's own tensors and a plain reference."""

import random
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import webdataset

import loader
from loader.cli import main
from tests.helpers import ROOT, convert, records, whole
from tests.own_games import BACKENDS, ODD, RECTANGLE, SQUARE, Kind, random_game, unturned, write

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

each_backend = pytest.mark.parametrize("way", BACKENDS, ids=lambda way: way["backend"])
FOUR = Kind("connect_four", (6, 7), 7, turns=(unturned, lambda b, p: (b[:, ::-1], p[::-1])))
NOUGHTS = Kind("tic_tac_toe", (3, 3), 9, turns=SQUARE)
NIM = Kind("nim", (1, 1), 29)


def spiel_game(name, dtype, moves=None):
    """The arguments of `add_game` for these moves, or for random ones."""
    game = pytest.importorskip("pyspiel").load_game(name)
    state, chance, turns = game.new_initial_state(), random.Random(0), []
    while not state.is_terminal() and len(turns) < len(moves or range(12)):
        move = moves[len(turns)] if moves else chance.choice(state.legal_actions())
        turns.append(
            (move, np.reshape(state.observation_tensor(), game.observation_tensor_shape()))
        )
        state.apply_action(move)
    moves, observations = zip(*turns, strict=True)
    return {"moves": list(moves), "observations": np.array(observations, dtype)}


@each_backend
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(FOUR, bool), (NOUGHTS, float), (NIM, bool), (NIM, np.float16)],
    ids=lambda each: getattr(each, "name", None),
)
def test_a_turned_sample_is_what_openspiel_shows_in_the_turned_game(
    tmp_path, kind, dtype, way, large_tiles
):
    game = spiel_game(kind.name, dtype)
    write(tmp_path, kind.spec, [game])
    count, symmetries = len(game["moves"]), torch.arange(len(kind.turns))
    data = loader.Dataset(tmp_path, resident=True, **way)
    turned = data.turned_moves(torch.ones_like(symmetries), symmetries)[:, game["moves"]]
    shown = [spiel_game(kind.name, np.float32, moves)["observations"] for moves in turned.tolist()]
    feed = loader.Feed(tmp_path, count, augment=True, **way)
    assert feed.input_shape == game["observations"].shape[1:]
    index, symmetry = torch.cartesian_prod(torch.arange(count), symmetries).T
    for batch in (data.get(index, symmetry=symmetry).to("cpu"), next(iter(feed)).to("cpu")):
        assert list(batch.extras) == ["symmetry"] and batch.inputs.dtype == torch.float32
        assert torch.equal(batch.inputs, torch.tensor(np.array(shown))[batch.symmetry, batch.index])
        assert torch.equal(batch.move, turned[batch.symmetry, batch.index])


def as_observed(kind, game, dtype):
    """The game with each board as planes of its kinds, in its mover's view."""
    policy, seen = np.zeros(kind.num_moves), []
    for board, side in zip(game["boards"], game["to_play"], strict=True):
        board = kind.view(board, policy)[0] if side < 0 else board
        seen.append([board == s * k for s in (side, -side) for k in range(1, kind.kinds + 1)])
    return game | {"boards": None, "observations": np.array(seen, dtype)}


class Doubled(loader.Encoding):
    needs = ("to_play",)

    def encode(self, planes, to_play):
        return torch.cat([planes, planes * to_play.view(-1, 1, 1, 1)], 1)


@each_backend
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (ODD, bool, {"dtype": torch.uint8, "channels_last": True}),
        (ODD, np.int8, {"encoding": Doubled()}),
        (Kind("wide", (3, 4), 13, turns=RECTANGLE), bool, {"pad_to": 5}),
    ],
)
def test_they_turn_as_the_planes_of_boards_do(tmp_path, kind, dtype, options, way, large_tiles):
    game = random_game(kind, 12, 0)
    write(tmp_path / "boards", kind.spec, [game])
    seen = write(tmp_path / "seen", kind.spec, [as_observed(kind, game, dtype)])
    batch = loader.collate(records(seen), augment=True, seed=0, **options, **way).to("cpu")
    plain = {name: value for name, value in options.items() if name != "encoding"}
    planes = loader.Dataset(tmp_path / "boards", **plain).get(batch.index, symmetry=batch.symmetry)
    expected = planes.inputs[:, : 2 * kind.kinds]
    if "encoding" in options:
        expected = Doubled().encode(expected, planes.to_play)
    torch.testing.assert_close(batch.inputs, expected, rtol=0, atol=0)
    assert batch.inputs.is_contiguous() != options.get("channels_last", False)
    assert torch.equal(batch.move, planes.move)
    assert loader.Feed(seen, 1, **options).input_shape == expected.shape[1:]


@pytest.mark.parametrize("dtype", [bool, float])
def test_duplicates_go_by_them(tmp_path, dtype):
    """Each game's last position has the same label, and only the mirror images are alike."""
    games = [spiel_game(FOUR.name, dtype, moves) for moves in ([0, 3], [0, 3], [6, 3], [1, 3])]
    run = write(tmp_path / "run", FOUR.spec, games)
    assert convert(run, tmp_path / "exact", dedup="exact").duplicates_removed == 2
    assert convert(run, tmp_path / "images", dedup="symmetry").duplicates_removed == 4


def test_holdouts_go_by_them(tmp_path):
    """All games have the same moves, and the same first observation."""
    games = [{"moves": [0, 1], "observations": [[0, 0], [1, number]]} for number in range(40)]
    run = write(tmp_path / "run", NIM.spec, games)
    convert(run, tmp_path / "split", holdout=0.5)
    held_out = loader.Dataset(tmp_path / "split", "val")[:].inputs
    assert 10 < len(held_out) < 30 and held_out[:, 0].all()
    written = write(tmp_path / "written", NIM.spec, games, holdout=0.5)
    assert 20 < len(loader.Dataset(written, "val")) < 60


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_the_commands_give_them_as_they_were_given(tmp_path, capsys, dtype):
    game = as_observed(ODD, random_game(ODD, 6, 0), dtype)
    run, given = str(write(tmp_path / "run", ODD.spec, [game])), game["observations"]
    for command in (["info"], ["show", "1"], ["verify"]):
        assert main([command[0], run, *command[1:]]) == 0
    assert capsys.readouterr().out.count(f"{np.dtype(dtype)} (6, 2, 3)") == 2
    assert main(["export", run, str(tmp_path / "a.parquet"), "--format", "parquet"]) == 0
    assert pq.read_table(tmp_path / "a.parquet")["inputs"].to_pylist() == given.tolist()
    assert main(["export", run, str(tmp_path / "tars"), "--format", "webdataset"]) == 0
    exported = webdataset.WebDataset(str(tmp_path / "tars/train-000000.tar"), shardshuffle=False)
    assert np.array_equal(loader.collate(list(exported)).inputs, given)


def test_what_cannot_work_is_refused_and_loses_no_game(tmp_path):
    bits, board = np.ones((1, 2, 6, 7), bool), np.zeros((1, 6, 7))
    with loader.Writer(tmp_path / "a", FOUR.spec) as writer:
        writer.add_game([0], observations=bits)
        other = loader.Writer(tmp_path / "a", FOUR.spec)  # No commit tells it of that game.
        for arguments, message in [
            ({"boards": board}, r"bools with the shape \(2, 6, 7\), and here are boards"),
            ({"observations": bits[:, :1]}, r"here are .* \(1, 6, 7\)"),
            ({"observations": 1.0 * bits}, "here are observations of numbers"),
            ({"observations": bits, "boards": board}, "only one of them"),
            ({"observations": np.moveaxis(bits, 1, -1)}, "np.moveaxis"),
            ({"observations": bits.repeat(2, 0)}, r"must have \(1, \.\.\.\)"),
            ({"observations": np.nan * bits}, "NaN"),
        ]:
            with pytest.raises(loader.UsageError, match=message):
                other.add_game([0], **arguments)
    assert len(loader.Dataset(tmp_path / "a")) == 1
    with pytest.raises(loader.UsageError, match="no encoding 'boards'"):
        loader.Feed(tmp_path / "a", 1, encoding="boards")

    write(tmp_path / "b", FOUR.spec, [{"moves": [0], "boards": board}])
    with pytest.raises(loader.UsageError, match="cannot be used together"):
        loader.Feed([tmp_path / "a", tmp_path / "b"], 1)
    with pytest.raises(loader.UsageError, match="cannot be used together"):
        convert([tmp_path / "a", tmp_path / "b"], tmp_path / "both")
    with pytest.raises(loader.UsageError, match="here are boards"):
        convert(tmp_path / "b", tmp_path / "a", append=True)

    write(tmp_path / "c", Kind("one", (1, 1), 1).spec, [{"moves": [0], "observations": [[0.5]]}])
    with pytest.raises(loader.UsageError, match="cannot hold"):
        loader.Dataset(tmp_path / "c", dtype=torch.uint8)
    with pytest.raises(loader.UsageError, match="pad_to needs observations"):
        loader.Dataset(tmp_path / "c", pad_to=2)
    with pytest.raises(loader.UsageError, match="game of your own"):
        loader.Writer(tmp_path / "d", "go", 5).add_game([0], observations=[[1]])


def fixture_observations():
    """What the datasets in tests/fixtures/v4/observations were given, by their names."""
    numbers = np.arange(36).reshape(3, 2, 2, 3)
    flat = numbers.reshape(3, 4, 3)
    return {"planes": numbers % 5 < 2, "cells": numbers / 4, "bits": flat % 7 < 3, "numbers": flat}


@pytest.mark.parametrize("name", fixture_observations())
def test_version_4_observations(tmp_path, name):
    run = shutil.copytree(ROOT / "tests/fixtures/v4/observations" / name, tmp_path / name)
    assert main(["verify", str(run)]) == 0
    batch = whole(run)
    assert np.array_equal(batch.inputs, fixture_observations()[name])
    if name == "planes":
        assert batch.has_next_value.tolist() == [[False], [True], [False]]
