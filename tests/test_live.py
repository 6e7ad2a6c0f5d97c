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
from tests.test_docs import examples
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


def in_frame(move, size, frame):
    """The number that a move on size×size has in the frame."""
    return frame * frame if move == size * size else move // size * frame + move % size


@pytest.mark.parametrize(
    ("name", "pad_to"), [("gomoku", 32), ("go", 9), ("go", 13), ("othello", 9)]
)
def test_with_pad_to_the_feeds_labels_replay_its_games(played, name, pad_to, tmp_path):
    size, labels = SIZES[name], []
    with loader.Writer(tmp_path, name, size) as writer:
        for game in played[name].games[1:5]:
            moves = [move for *_, move in game]
            moves += [81, 81] * (name == "go")
            writer.add_game(moves)
            labels.append([in_frame(move, size, pad_to) for move in moves])
    fed = whole(tmp_path, legal=True, pad_to=pad_to)
    assert fed.move.tolist() == [move for moves in labels for move in moves]
    lists = [moves[:n] for moves in labels for n in range(len(moves))]
    assert torch.equal(loader.encode_moves(lists, name, size, pad_to=pad_to), fed.inputs)
    assert torch.equal(loader.legal_moves(lists, name, size, pad_to=pad_to), fed.legal)


@pytest.mark.parametrize("function", [loader.encode_moves, loader.legal_moves])
@pytest.mark.parametrize(
    ("name", "size", "names", "numbers"),
    [
        ("go", 5, ["c3", "pass", "b1"], [22, 100, 10]),
        ("gomoku", 5, ["c3", "e5", "b1"], [22, 44, 10]),
        ("othello", 8, ["f5", "d6", "c3"], [54, 35, 22]),
    ],
)
def test_with_pad_to_numbers_in_any_form_equal_names(function, name, size, names, numbers):
    wanted = function([names], name, size, pad_to=10)
    mixed = [np.int16(numbers[0]), torch.tensor(numbers[1]), names[2]]
    forms = [[numbers], np.array([numbers]), torch.tensor([numbers]), [mixed], [iter(numbers)]]
    for games in (*forms, [list(torch.tensor(numbers))]):
        assert torch.equal(function(games, name, size, pad_to=10), wanted)
    assert torch.equal(function([names, numbers], name, size, pad_to=10)[1:], wanted)


@pytest.mark.parametrize(
    ("games", "game", "size", "message"),
    [
        ([[], [0, 5]], "go", 5, r"games\[1\]\[1\] = 5 .*\[0, 5\] of the 10×10.*legal_moves"),
        ([["a1", torch.tensor(50)]], "gomoku", 5, r"\[1\] = 50 is .*\[5, 0\].*outside the board"),
        ([[25]], "go", 5, "outside the board"),  # the pass of the board, and not of the frame
        ([[99]], "othello", 8, "outside the board"),
        ([["c3", 22]], "go", 5, r"games\[0\]\[1\] = 22 \(c3\) is on an occupied"),
        ([[44, 44]], "gomoku", 5, r"games\[0\]\[1\] = 44 \(e5\) is on an occupied"),
        ([[64]], "othello", 8, r"= 64 \(g5\) flips no disc\.$"),
        ([[54, 100]], "othello", 8, "Passes are implied"),
        ([[101]], "go", 5, r"= 101 is not a move.*pad_to=10.*0 to 100"),
        ([[100]], "gomoku", 5, r"= 100 is not a move.*0 to 99"),
        ([[-1]], "go", 5, "= -1 is not a move"),
        ([["a1", -2]], "go", 5, "= -2 is not a move"),
        ([["f1"]], "go", 5, r"= 'f1' is not a move on the board\.$"),
    ],
)
def test_with_pad_to_an_error_quotes_the_frames_number(games, game, size, message):
    for function in (loader.encode_moves, loader.legal_moves):
        with pytest.raises(loader.UsageError, match=message):
            function(games, game, size, pad_to=10)


class WithMarks(loader.Encoding):
    needs = ("heat", "prior")

    def encode(self, planes, heat, prior):
        return torch.cat([planes, heat[:, None], prior[:, :-1].view_as(heat)[:, None]], 1)


def test_with_pad_to_extras_are_the_frames_too(tmp_path):
    rng = np.random.default_rng(0)
    with loader.Writer(tmp_path, "go", 3) as writer:
        heat, prior = rng.random((3, 3, 3)), rng.random((3, 10))
        writer.add_game([4, 9, 7], cell_extras={"heat": heat}, move_extras={"prior": prior})
    options = {"encoding": WithMarks(), "pad_to": 5}
    fed = whole(tmp_path, **options)
    lists = [fed.move[:n] for n in range(3)]
    assert torch.equal(
        loader.encode_moves(lists, "go", 3, extras=fed.extras, **options), fed.inputs
    )


def test_the_docs_padded_self_play_stores_what_the_network_saw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (example,) = (code for code in examples("docs/own-games.md") if "places" in code)
    exec(example, scope := {"torch": torch, "loader": loader})
    moves, fed = scope["moves"], whole("padded", pad_to=7)
    assert fed.move.tolist() == moves
    lists = [moves[:n] for n in range(len(moves))]
    assert torch.equal(loader.encode_moves(lists, "go", 5, pad_to=7), fed.inputs)
    torch.testing.assert_close(fed.policy, torch.stack(scope["policies"]), rtol=0, atol=1e-4)


def test_the_docs_table_of_places_serves_a_board_that_is_not_square(tmp_path):
    places = [*torch.arange(16).view(4, 4)[:2, :3].flatten().tolist(), 16]
    moves, boards = [6, 16, 4], np.zeros((3, 2, 3), int)
    boards[1:, 1, 2] = 1
    spec = loader.GameSpec("strip", (2, 3), 7)
    with loader.Writer(tmp_path, spec) as writer:
        writer.add_game([places.index(move) for move in moves], boards=boards)
    fed = whole(tmp_path, pad_to=4, history=1)
    assert fed.move.tolist() == moves
    live = loader.encode_batch(boards[:, None], fed.to_play, game=spec, pad_to=4)
    assert torch.equal(live, fed.inputs)
    with pytest.raises(loader.UsageError, match=r"\(B, T, 2, 3\).*without their padding"):
        loader.encode_batch(np.zeros((1, 1, 4, 4), int), [1], game=spec, pad_to=4)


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
