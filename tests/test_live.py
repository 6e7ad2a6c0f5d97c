"""Legal moves against OpenSpiel, live games against the feed, and encodings of one's own."""

import random
import re

import numpy as np
import pyspiel
import pytest
import torch

import loader
from loader.encodings import ENCODINGS
from loader.games import Breakthrough, rules_of
from tests import oracles, reference
from tests.helpers import TRITON, assert_same, first_block, whole, write_dataset
from tests.test_games import members

SIZES = {"gomoku": 20, "go": 9, "othello": 8, "breakthrough": 8}


def spiel_legal(name, moves, size):
    """The set of legal moves before each of `moves` and after the last, as we number them."""
    options = {
        "go": {"board_size": size, "max_game_length": 999},
        "gomoku": {"size": size, "connect": size},
    }
    state, found = pyspiel.load_game(name, options.get(name, {})).new_initial_state(), []
    for move in [*moves, None]:
        if name == "othello" and state.legal_actions() == [64]:
            state.apply_action(64)
        actions = dict(zip(state.legal_actions(), state.legal_actions(), strict=True))
        if name == "othello":
            actions = {
                reference.cell(t, 8): a for t, a in oracles._named_actions(state, name).items()
            }
        elif name == "breakthrough":
            named = oracles._named_actions(state, name).items()
            actions = {
                3 * reference.cell(t[:2], 8) + 1 + ord(t[3]) - ord(t[0]): a for t, a in named
            }
        if name == "go" and state.is_terminal():  # Two passes end it there, but not here.
            break
        found.append(set(actions))
        if move is not None:
            state.apply_action(actions[move])
    return found


def assert_equals_openspiel(name, moves, size, tmp_path):
    expected = spiel_legal(name, moves, size)
    live = loader.legal_moves([moves[:n] for n in range(len(expected))], name, size)
    assert [set(np.flatnonzero(row)) for row in live] == expected
    with loader.Writer(tmp_path, name, size) as writer:
        writer.add_game(moves)
    fed = whole(tmp_path, legal=True, history=1).legal
    assert torch.equal(fed[: len(live)], live[: len(fed)])


@pytest.mark.parametrize("name", SIZES)
def test_legal_moves_of_synthetic_games(played, name, tmp_path):
    for number, game in enumerate(played[name].games[1:12]):
        assert_equals_openspiel(
            name, [move for *_, move in game], SIZES[name], tmp_path / str(number)
        )


def test_ko_and_suicide():
    moves = ["b1", "c1", "a2", "d2", "b3", "c3", "e5", "b2", "c2"]  # Black takes the ko.
    now, later = loader.legal_moves([moves, [*moves, "e4", "d5"]], "go", 5)
    b2, a1 = loader.cell_number("b2", 5), loader.cell_number("a1", 5)
    assert (now[[b2, a1, 25]].tolist(), later[[b2, a1]].tolist()) == (
        [False, False, True],
        [True, False],
    )


def test_legal_moves_of_real_games(real_data, tmp_path):
    folder, games = real_data / "records", []
    for size, place in ((9, "go/cgos_9x9"), (19, "go/ai_19x19/master")):
        for _, data in list(members(folder / place, ".sgf"))[:12]:
            games += [("go", [move for *_, move in game], size) for game in oracles.go_games(data)]
    for line in (folder / "othello/transcripts/0000000.txt").read_text().split()[:12]:
        games.append(("othello", [reference.cell(m, 8) for m in re.findall("..", line)], 8))
    text = next(members(folder / "breakthrough/littlegolem", ".txt"))[1].decode("latin-1")
    for game in text.split("[Event")[1:14]:
        names = [move.replace("x", "-") for move in re.findall(r"[a-h]\d[-x][a-h]\d", game)]
        if names:
            games.append(
                ("breakthrough", [m for *_, m in oracles.spiel_game("breakthrough", names)[1]], 8)
            )
    for _, data in list(members(folder / "gomoku", ".psq"))[:4]:
        size, points = int(data[10:12]), re.findall(rb"^(\d+),(\d+),-?\d+\s*$", data, re.MULTILINE)
        games.append(("gomoku", [(int(x) - 1) * size + int(y) - 1 for x, y in points], size))
    assert {name for name, *_ in games} == set(SIZES)
    for number, game in enumerate(games):
        assert_equals_openspiel(*game, tmp_path / str(number))


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
@pytest.mark.parametrize("name", SIZES)
def test_legal_moves_turn_with_the_board_on_every_backend(played, name, tmp_path, large_tiles):
    game, table = first_block(played[name].dataset)
    path = write_dataset(tmp_path, game, table.slice(0, 24))
    plain, turned = whole(path, legal=True), whole(path, legal=True, augment=True)
    for i in range(24):
        images = zip(game.cell_maps, game.move_maps, strict=True)
        assert any(
            torch.equal(turned.inputs[i].flatten(1)[:, cells.tolist()], plain.inputs[i].flatten(1))
            and torch.equal(turned.legal[i, moves.tolist()], plain.legal[i])
            for cells, moves in images
        )
    options = {"legal": True, "augment": True}
    options |= {"encoding": "breakthrough-perspective"} if name == "breakthrough" else {}
    expected = whole(path, **options)
    assert expected.legal.gather(1, expected.move[:, None]).all()
    assert_same([whole(path, **options, backend="torch")], [expected])
    pytest.importorskip("triton")
    assert_same([whole(path, **options, **TRITON).to("cpu")], [expected])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [(name, e) for name in SIZES for e, kind in ENCODINGS.items() if kind.game in (None, name)],
)
def test_live_games_equal_the_feed(played, name, encoding, tmp_path):
    games = [[move for *_, move in game] for game in played[name].games[:14]]
    with loader.Writer(tmp_path, name, SIZES[name]) as writer:
        for moves in games:
            writer.add_game(moves)
    lists = [moves[:n] for moves in games for n in range(len(moves))]
    for options in ({}, {"history": 3, "dtype": torch.bfloat16}):
        fed = whole(tmp_path, encoding=encoding, legal=True, **options)
        live = loader.encode_moves(lists, name, SIZES[name], encoding=encoding, **options)
        torch.testing.assert_close(live, fed.inputs, rtol=0, atol=0)
    assert torch.equal(loader.legal_moves(lists, name, SIZES[name], encoding=encoding), fed.legal)
    for some in (lists[:2], lists[:2] * 20):  # A few games are encoded on the CPU, and more there.
        there = loader.encode_moves(some, name, SIZES[name], encoding=encoding, device="meta")
        assert there.is_meta and there.shape == (len(some), *live.shape[1:])


def test_live_games_equal_the_oracles_boards(played):
    for name, size in SIZES.items():
        game = max(played[name].games, key=len)
        lists = [[move for *_, move in game[:n]] for n in range(len(game))]
        boards = loader.encode_moves(lists, name, size, encoding="boards").numpy()
        assert [each.tobytes() for each in boards] == [history for history, *_ in game]


def test_names_arrays_and_no_games():
    numbers = loader.encode_moves([[40, 81], []], "go", 9)
    for games in ([["E5", "pass"], ()], [np.array([40, 81]), torch.tensor([], dtype=torch.int64)]):
        assert torch.equal(loader.encode_moves(games, "go", 9), numbers)
    pawns = [["a2-b3", "B7xA6"], [rules_of(Breakthrough.describe(8)).named_move("a2-b3"), "b7a6"]]
    assert torch.equal(*loader.encode_moves(pawns, "breakthrough"))
    assert loader.encode_moves([]).shape == (0, 17, 15, 15)
    assert loader.legal_moves([], "othello").shape == (0, 64)


@pytest.mark.parametrize(
    ("games", "game", "message"),
    [
        (
            [[1], [112, 3, 112]],
            "gomoku",
            r"gomoku 15×15, games\[1\]\[2\] = 112 \(h8\) is on an occupied",
        ),
        ([["h8", "p1"]], "gomoku", r"games\[0\]\[1\] = 'p1' is not a move"),
        ([[225]], "gomoku", "not a move"),
        ([[1.5]], "gomoku", "not a move"),
        ([[2**70]], "go", "not a move"),
        ([[1024]], "go", "not a move"),
        ([["a2", "s1", "b1", "a1"]], "go", "suicide"),
        ([["f5", "pass"]], "othello", "Passes are implied"),
        ([["a2-a1"]], "breakthrough", "pawn"),
        (["h8", "h7"], "gomoku", r"pass \[moves\]"),
        ([112, 113], "gomoku", r"pass \[moves\]"),
        ([[]], "shogi", "game must be one of"),
    ],
)
def test_an_illegal_move_is_named(games, game, message):
    for function in (loader.encode_moves, loader.legal_moves):
        with pytest.raises(loader.UsageError, match=message):
            function(games, game)


class LastMove(loader.Encoding):
    def encode(self, planes):
        return planes[:, 1:2] - planes[:, 3:4]


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
def test_an_encoding_of_ones_own(tmp_path):
    moves = random.Random(0).sample(range(225), 9)
    with loader.Writer(tmp_path, "gomoku") as writer:
        writer.add_game(moves)
    made = [loader.Dataset(tmp_path, encoding=LastMove())[:].inputs]
    made.append(loader.encode_moves([moves[:n] for n in range(9)], encoding=LastMove()))
    ways = [{}, {"backend": "torch"}, TRITON]
    made += [whole(tmp_path, encoding=LastMove(), **way).inputs.cpu() for way in ways]
    for inputs in made:
        assert inputs.flatten(1).nonzero().tolist() == [
            list(pair) for pair in enumerate(moves[:-1], 1)
        ]
    assert loader.Feed(tmp_path, 1, encoding=LastMove()).input_shape == (1, 15, 15)
    with pytest.raises(loader.UsageError, match=r"LastMove\(\), not the class"):
        loader.Feed(tmp_path, 1, encoding=LastMove)
