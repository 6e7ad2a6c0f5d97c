"""`GameSpec`: games whose rules only the user has."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import loader
from loader.cli import main
from tests import own_games
from tests.helpers import assert_same, convert, records, slow, whole
from tests.own_games import (
    BACKENDS,
    ODD,
    SHOGI_SIZED,
    Kind,
    by_index,
    images,
    on_cells,
    random_game,
    symmetries_in,
    unturned,
    write,
)

# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

FOUR = Kind("connect-four", (6, 7), 7, turns=(unturned, lambda b, p: (b[:, ::-1], p[::-1])))


def from_text(shape, pieces):
    def board_of(state):
        found = [pieces[letter] for letter in str(state) if letter in pieces]
        return np.reshape(found, shape)

    return board_of


def chess_board(state):
    board = np.zeros((8, 8), int)
    layers = np.reshape(state.observation_tensor(0), (20, 8, 8))
    for layer in range(12):
        board[layers[layer] > 0] = (layer // 2 + 1) * (-1 if layer % 2 else 1)
    return board


def amazons_board(state):
    """A blocked cell belongs to no side, so it is stored as side 1's second kind."""
    return from_text((10, 10), {".": 0, "X": 1, "O": -1, "#": 2})(state)


HEX_STONES = {".": 0} | dict.fromkeys("xyzX", 1) | dict.fromkeys("opqO", -1)
SPIEL = {
    "connect_four": (FOUR, from_text((6, 7), {".": 0, "x": 1, "o": -1}), {}),
    "hex": (
        Kind(
            "hex",
            (3, 3),
            10,
            turns=(unturned, on_cells(lambda board: board[::-1, ::-1])),
            view=on_cells(lambda board: board.T),
        ),
        from_text((3, 3), HEX_STONES),
        {"board_size": 3, "swap": True},
    ),
    "chess": (Kind("chess", (8, 8), 4674, kinds=6), chess_board, {}),
    "amazons": (Kind("amazons", (10, 10), 100, 2, own_games.SQUARE), amazons_board, {}),
}


def played_in_spiel(name, count):
    pytest.importorskip("pyspiel")
    kind, board_of, parameters = SPIEL[name]
    return kind, [own_games.spiel_game(name, seed, board_of, **parameters) for seed in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPIEL)
def test_games_of_open_spiel(name, tmp_path, large_tiles):
    kind, games = played_in_spiel(name, 25 if name == "hex" else 2)
    if name == "hex":
        assert any(9 in game["moves"] for game in games)  # the swap
    if name == "amazons":
        assert games[0]["to_play"][:4] == [1, 1, 1, -1]
    wanted = by_index(images(kind, games))
    write(tmp_path, kind.spec, games)
    batches = [whole(tmp_path, augment=True, legal=True, **options) for options in BACKENDS]
    assert_same([batch.to("cpu") for batch in batches], batches[:1] * len(batches))
    found = symmetries_in(batches[0], wanted)
    assert {each[0] for each in found if len(each) == 1} == set(range(len(kind.turns)))


def test_every_turned_sample_of_connect_four_can_arise_in_open_spiel(tmp_path):
    import pyspiel

    kind, games = played_in_spiel("connect_four", 10)
    possible = set()
    for moves in (each for g in games for each in (g["moves"], [6 - m for m in g["moves"]])):
        state = pyspiel.load_game("connect_four").new_initial_state()
        for move in moves:
            board = SPIEL["connect_four"][1](state).astype(np.int8)
            possible.add((board.tobytes(), move, tuple(state.legal_actions())))
            state.apply_action(move)
    batch = whole(write(tmp_path, kind.spec, games), augment=True, legal=True, encoding="boards")
    for boards, move, legal in zip(batch.inputs.numpy(), batch.move, batch.legal, strict=True):
        assert (boards[0].tobytes(), int(move), tuple(np.flatnonzero(legal))) in possible


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    games = [random_game(ODD, 12, seed) for seed in range(6)]
    return write(tmp_path_factory.mktemp("odd"), ODD.spec, games, flush_positions=20), games


@pytest.mark.parametrize("kind", [ODD, *slow(SHOGI_SIZED)], ids=lambda kind: kind.name)
def test_kinds_and_views_by_every_route(kind, tmp_path, large_tiles):
    games = [random_game(kind, 10, seed) for seed in range(2)]
    wanted = by_index(images(kind, games))
    write(tmp_path, kind.spec, games)
    for options in BACKENDS:
        # The interpreter is slow on so many planes, so there it makes only one form of them.
        for last in (True,) if options["backend"] == "triton" and kind.kinds > 3 else (False, True):
            batch = whole(tmp_path, augment=True, legal=True, channels_last=last, **options)
            assert {*range(len(kind.turns))} == {s for s, *_ in symmetries_in(batch, wanted)}
    plain = loader.Dataset(tmp_path, legal=True)[:]
    assert all(0 in found for found in symmetries_in(plain, wanted))
    assert_same([loader.collate(records(tmp_path))], [loader.Dataset(tmp_path)[:]])

    boards = games[0]["boards"]
    history = np.array([[boards[t - age] * (age <= t) for age in range(8)] for t in range(10)])
    live = loader.encode_batch(history, games[0]["to_play"], game=kind.spec)
    assert torch.equal(live, plain.inputs[:10])
    assert torch.equal(loader.encode(history[4], games[0]["to_play"][4], game=kind.spec), live[4])
    for turn in np.flatnonzero(games[0]["to_play"] == -1):
        turned_back = plain.legal[turn, kind.spec.second_player_moves]
        assert turned_back.tolist() == games[0]["legal"][turn].tolist()


def test_boards_and_cells_have_the_kinds(odd):
    planes = whole(odd[0], augment=True)
    layers = planes.inputs[:, :-1].view(-1, 8, 2, 3, 2, 3) * torch.arange(1, 4).view(3, 1, 1)
    wanted = (layers[:, :, 0] - layers[:, :, 1]).sum(2) * planes.to_play.view(-1, 1, 1, 1)
    assert torch.equal(whole(odd[0], augment=True, encoding="boards").inputs, wanted.to(torch.int8))
    codes = torch.tensor([5, 4, 3, 6, 0, 1, 2])[wanted[:, 0].long() + 3].flatten(1)
    assert torch.equal(whole(odd[0], augment=True, encoding="cells").inputs, codes)


def test_three_symmetries_are_drawn_evenly(odd):
    wanted, counts = by_index(images(ODD, odd[1])), Counter()
    for batch in loader.Feed(odd[0], 600, augment=True, legal=True, epoch_size=1800):
        counts.update(each[0] for each in symmetries_in(batch, wanted) if len(each) == 1)
    assert len(counts) == 3 and min(counts.values()) > 0.85 * max(counts.values())


def test_a_feed_knows_the_game_from_the_manifest(odd):
    feed = loader.Feed({odd[0]: 1, f"{odd[0]}/": 1}, 8, window=30)
    assert (feed.game, feed.board_shape, feed.board_size) == ("odd", (2, 3), None)
    assert (feed.num_moves, feed.input_shape) == (9, (49, 2, 3))
    assert next(iter(feed)).extras.keys() == {"dataset"}
    assert loader.Dataset(odd[0]).board_shape == (2, 3)


def test_converting_keeps_the_game_and_tells_high_labels_apart(tmp_path):
    board = np.zeros((1, 9, 9), int)
    board[0, 0, 0] = 14
    games = [{"moves": [move], "boards": board} for move in (5, 1029, 2053, 5)]
    games.append({"moves": [2181], "boards": board[:, :, ::-1]})  # the mirror image of the first
    games.append({"moves": [5], "boards": board // 2})  # another kind
    run = write(tmp_path / "run", SHOGI_SIZED.spec, games)
    summary = convert(run, tmp_path / "exact", dedup="exact")
    assert sorted(whole(tmp_path / "exact").move.tolist()) == [5, 5, 1029, 2053, 2181]
    assert convert(run, tmp_path / "images", dedup="symmetry").duplicates_removed == 2
    assert "large 9×9" in str(summary)


def test_mirror_images_are_found_though_the_symmetries_lack_their_combinations(tmp_path):
    kind = Kind("flips", (4, 4), 16, turns=own_games.RECTANGLE[:3])
    boards = np.random.default_rng(0).integers(-1, 2, (40, 1, 4, 4))
    games = [{"moves": [0], "boards": board} for board in boards]
    games += [{"moves": [3], "boards": board[..., ::-1]} for board in boards]
    run = write(tmp_path / "run", kind.spec, games)
    assert convert(run, tmp_path / "a", dedup="symmetry").duplicates_removed == 40

    swap = on_cells(lambda board: board.ravel()[[1, 0, *range(2, 16)]].reshape(4, 4))
    kind.turns = (unturned, swap, on_cells(lambda board: np.roll(board, 1)))
    with pytest.raises(loader.UsageError, match="combine to over 256"):
        convert(write(tmp_path / "many", kind.spec, games), tmp_path / "b", dedup="symmetry")


def test_filters_and_holdouts(odd, tmp_path):
    summary = convert(odd[0], tmp_path / "a", where="ply >= 2 and stones > 0", holdout=0.5)
    kept = sum(board.any() for game in odd[1] for board in game["boards"][2:])
    assert sum(summary.positions.values()) == kept and len(summary.positions) == 2
    assert (summary.board_size, summary.board_shape) == (None, (2, 3)) and "2×3" in str(summary)
    convert(odd[0], tmp_path / "b", holdout=0.3, holdout_by="position")
    parts = [whole(tmp_path / "b", split=split, legal=True) for split in ("train", "val")]

    def rows(batch):
        arrays = zip(batch.inputs.numpy(), batch.legal.numpy(), batch.move.numpy(), strict=True)
        return Counter(b"".join(each.tobytes() for each in row) for row in arrays)

    assert rows(parts[0]) + rows(parts[1]) == rows(whole(odd[0], legal=True))


@pytest.mark.slow
def test_commands(odd, tmp_path, capsys):
    path, games = str(odd[0]), odd[1]
    assert main(["verify", path]) == main(["info", path, "--png", f"{tmp_path}/i.png"]) == 0
    assert "piece_kinds 3, symmetries 3" in capsys.readouterr().out
    assert main(["show", path, "0", "--png", f"{tmp_path}/s.png"]) == 0
    drawn = [line.split()[1:-1] for line in capsys.readouterr().out.splitlines()[2:4]]
    assert drawn == [["cba.ABC"[piece + 3] for piece in row] for row in games[0]["boards"][0]]

    assert main(["export", path, f"{tmp_path}/tars", "--format=webdataset"]) == 0
    assert_same([loader.collate(records(tmp_path / "tars"))], [whole(path)])
    assert main(["export", path, f"{tmp_path}/rows.parquet", "--format=parquet"]) == 0
    rows = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert rows["board"][:12] == games[0]["boards"].reshape(12, -1).tolist()
    assert rows["move"][:12] == games[0]["moves"].tolist()
    assert rows["legal_moves"][:12] == [np.flatnonzero(row).tolist() for row in games[0]["legal"]]


def test_a_repair_finds_the_description_in_the_shards(odd, tmp_path):
    run = shutil.copytree(odd[0], tmp_path / "run")
    for file in [run / "manifest.json", *run.glob("*.manifest")]:
        file.unlink()
    assert main(["repair", str(run)]) == 0
    assert_same([whole(run, augment=True)], [whole(odd[0], augment=True)])


@pytest.mark.parametrize("kind", [ODD, SHOGI_SIZED], ids=lambda kind: kind.name)
def test_games_without_their_legal_moves(kind, tmp_path):
    game = random_game(kind, 4, 0)
    write(tmp_path, kind.spec, [game | {"legal": None}])
    with pytest.raises(loader.UsageError, match=r"add_game\(legal="):
        whole(tmp_path, legal=True)
    forms = [game["legal"].astype(float), [set(np.flatnonzero(row)) for row in game["legal"]]]
    write(tmp_path, kind.spec, [game | {"legal": form} for form in forms])
    batch = whole(tmp_path, legal=True)
    assert batch.extras["has_legal"].tolist() == [False] * 4 + [True] * 8
    assert batch.legal[:4].all() and torch.equal(batch.legal[4:8], batch.legal[8:])
    assert batch.legal[4:8].sum() == game["legal"].sum()


EMPTY = np.zeros((2, 6, 7), int)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moves": [3, 7]}, r"moves\[1\] = 7 is no move.*0 to 6"),
        ({"moves": [3, 1.5]}, r"moves\[1\] = 1.5 is no move"),
        ({"legal": [[3], [2, 5]]}, r"moves\[1\] = 4 is illegal by legal\[1\]"),
        ({"legal": [[3], [4, 9]]}, r"legal\[1\]\[1\] = 9 is no move"),
        ({"legal": np.ones((2, 8), bool)}, r"legal\[0\] has the shape \(8,\)"),
        ({"legal": [[3], [4]], "policy": [{3: 1}, {2: 1}]}, r"policy\[1\].*on 2, which is illegal"),
        ({"boards": None}, "give boards="),
        ({"boards": EMPTY.transpose(0, 2, 1)}, r"\(2, 7, 6\).*\(2, 6, 7\)"),
        ({"boards": EMPTY + 257}, r"boards\[0, 0, 0\] is 257, which is no piece"),
        ({"boards": EMPTY + 0.5}, "no piece"),
        ({"boards": EMPTY * np.nan}, "no piece"),
        ({"boards": "xo"}, "not an array of numbers"),
        ({"moves": [1, 2, 3], "boards": [EMPTY[0]] * 3}, "Keep a copy"),
        ({"to_play": [1, 0]}, r"to_play\[1\] is 0"),
    ],
)
def test_a_wrong_game_is_refused_and_loses_no_other(tmp_path, change, message):
    good = {"moves": [3, 4], "boards": EMPTY}
    with loader.Writer(tmp_path, FOUR.spec) as writer:
        writer.add_game(**good)
        with pytest.raises(loader.UsageError, match=message):
            writer.add_game(**good | change)
        writer.add_game(**good)
    assert whole(tmp_path).move.tolist() == [3, 4, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": ""}, "name must be text"),
        ({"shape": 6}, r"\(H, W\)"),
        ({"shape": (33, 32)}, "1,024 cells"),
        ({"num_moves": 32_768}, "32767"),
        ({"piece_kinds": 17}, "1 to 16"),
        ({"symmetries": [1]}, "must be a function"),
        ({"symmetries": lambda b, p: (b, p)}, "not a pair"),
        ({"symmetries": lambda b, p: [(b.T, p)]}, r"shape \(7, 6\)"),
        ({"symmetries": lambda b, p: [(-b, p)]}, "board of .* no permutation"),
        ({"symmetries": lambda b, p: [(b, p // 2)]}, "policy of .* no permutation"),
        ({"symmetries": lambda b, p: [(np.roll(b, n), p) for n in range(17)]}, "more than 16"),
        ({"second_player_view": lambda b, p: None}, "must return"),
    ],
)
def test_a_wrong_description(change, message):
    with pytest.raises(loader.UsageError, match=message):
        loader.GameSpec(**{"name": "a", "shape": (6, 7), "num_moves": 7} | change)


def test_a_description_is_its_tables(tmp_path):
    def described(symmetries, view=None, name="othello"):
        return loader.GameSpec(name, (6, 6), 37, 1, symmetries, view)

    turns = own_games.SQUARE
    spec = described(lambda b, p: [turn(b, p) for turn in turns])
    other_order = described(lambda b, p: [turn(b, p) for turn in turns[:0:-1] * 2])
    assert spec == other_order == pickle.loads(pickle.dumps(spec))
    assert described(None, lambda b, p: (-b, p)) == described(None) != spec
    write(tmp_path, spec, [{"moves": [36], "boards": np.zeros((1, 6, 6))}])
    with pytest.raises(loader.UsageError, match=r"symmetries 8.*symmetries 1.*cannot be added"):
        loader.Writer(tmp_path, described(None))
    with pytest.raises(loader.UsageError, match="That encoding is for othello"):
        loader.Feed(tmp_path, 1, encoding="othello-patterns")
    with pytest.raises(loader.UsageError, match="encode_batch"):
        loader.encode_moves([[]], spec)
    with pytest.raises(loader.UsageError, match="boards is for a game of your own"):
        write(tmp_path / "go", "go", [{"moves": [0], "boards": np.zeros((1, 19, 19))}])


def test_the_largest_description(tmp_path):
    turns = tuple(own_games.rolled(n, 7 * n) for n in range(16))
    kind = Kind("../a name, not a path", (32, 32), 32_767, 16, turns)
    game = random_game(kind, 2, 0)
    game["moves"][0], game["legal"][0, -1] = 32_766, True
    batch = whole(write(tmp_path, kind.spec, [game]), augment=True, legal=True)
    symmetries_in(batch, by_index(images(kind, [game])))
