"""Extras of a user's own, unrolled moves, and boards of several sizes in one batch."""

import json
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import loader
from loader.cli import main
from tests import own_games
from tests.helpers import assert_same, convert, records, small_shards, whole
from tests.own_games import (
    BACKENDS,
    ODD,
    RECTANGLE,
    SQUARE,
    Kind,
    by_index,
    images,
    on_cells,
    random_game,
    symmetries_in,
    with_targets,
    write,
)

# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

GO_FACTS = ("komi", "has_komi", "rule", "dataset")


def built_in_game(name, size, length, seed):
    """A kind, and random play of a built-in game, with the boards that the reference needs."""
    kind = Kind(name, (size, size), size * size + (name == "go"), turns=SQUARE)
    rng, moves, legal = np.random.default_rng(seed), [], []
    for _ in range(length):
        legal.append(loader.legal_moves([moves], name, size)[0].numpy())
        moves.append(int(rng.choice(np.flatnonzero(legal[-1]))))
    lists = [moves[:turn] for turn in range(length)]
    boards = loader.encode_moves(lists, name, size, encoding="boards")[:, 0].numpy()
    game = {"moves": moves, "boards": boards, "legal": np.array(legal), "outcome": 1}
    return kind, game | {"to_play": [(-1) ** turn for turn in range(length)]}


def make(path, kind, size=None, count=2, length=14, unroll=2):
    """Write games with every kind of target. Returns their kind, and them."""
    if isinstance(kind, str):
        name = kind
        kinds, games = zip(
            *(built_in_game(name, size, length, s) for s in range(count)), strict=True
        )
        kind, described, known = kinds[0], name, dict.fromkeys(("boards", "to_play", "legal"))
    else:
        games, described, known = (
            [random_game(kind, length, s) for s in range(count)],
            kind.spec,
            {},
        )
    games = [with_targets(kind, game, seed) for seed, game in enumerate(games)]
    write(path, described, [game | known for game in games], size=size, unroll=unroll)
    return kind, games


@pytest.mark.parametrize(
    ("kind", "size"), [(ODD, None), ("go", 4), ("gomoku", 5)], ids=["own", "go", "gomoku"]
)
def test_every_kind_of_column_under_every_symmetry(tmp_path, large_tiles, kind, size):
    kind, games = make(tmp_path / "run", kind, size)
    wanted = by_index(images(kind, games, unroll=2))
    feeds = (
        loader.Feed(tmp_path / "run", 128, epoch_size=128, augment=True, legal=True, **options)
        for options in BACKENDS
    )
    batches = [next(iter(feed)).to("cpu") for feed in feeds]
    assert_same(batches, batches[:1] * len(batches))
    found = symmetries_in(batches[0], wanted, GO_FACTS)
    assert {symmetry for (symmetry,) in found} == set(range(len(kind.turns)))
    dtypes = {name: batches[0].extras[name].dtype for name in ("own", "heat", "seen", "next_move")}
    assert list(dtypes.values()) == [torch.int64, torch.float32, torch.bool, torch.int64]

    plain = loader.Dataset(tmp_path / "run")[:]
    assert symmetries_in(plain, wanted, (*GO_FACTS, "legal")) == [[0]] * len(plain.move)
    assert_same([loader.collate(records(tmp_path / "run"))], [plain])
    assert main(["export", f"{tmp_path}/run", f"{tmp_path}/tars", "--format=webdataset"]) == 0
    plain.extras.pop("rule", None)
    assert_same([loader.collate(records(tmp_path / "tars"))], [plain])


def test_shuffled_blocks_keep_every_column_with_its_position(tmp_path):
    kind, games = make(tmp_path / "run", ODD, count=4)
    all_images = images(kind, games, unroll=2)
    keys = [each[0]["wdl"].astype(np.float32).tobytes() for each in all_images]
    convert(tmp_path / "run", tmp_path / "shards", dedup="symmetry")

    def wanted(batch, row):
        return all_images[keys.index(batch.extras["wdl"][row].numpy().tobytes())]

    batch = whole(tmp_path / "shards", shuffle=True, augment=True, legal=True)
    assert len(symmetries_in(batch, wanted)) == len(keys)


def test_the_dataset_describes_its_columns(tmp_path, capsys):
    _, games = make(tmp_path / "run", ODD)
    assert main(["info", f"{tmp_path}/run", "--json"]) == 0
    extras = json.loads(capsys.readouterr().out)["extras"]
    assert extras["own"] == {"dtype": "int8", "shape": [2, 3], "turns_with": "cells"}
    assert extras["Komi/½"] == {"dtype": "float32", "shape": [], "turns_with": None}
    assert main(["show", f"{tmp_path}/run", "0"]) == 0
    assert "Komi/½: 0.5" in capsys.readouterr().out
    assert main(["export", f"{tmp_path}/run", f"{tmp_path}/a.parquet", "--format=parquet"]) == 0
    row = pq.read_table(tmp_path / "a.parquet").to_pylist()[0]
    assert row["heat"] == games[0]["cell_extras"]["heat"][0].tolist()
    assert (row["Komi/½"], row["next_move"]) == (0.5, games[0]["moves"][1:3].tolist())
    dense = np.zeros((2, 9))
    dense[row["next_policy_steps"], row["next_policy_moves"]] = row["next_policy"]
    assert np.array_equal(dense, games[0]["policy"][1:3] / 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "pad_to"),
    [
        ([("go", 3), ("go", 5), ("go", 4)], 5),
        ([("gomoku", 4), ("gomoku", 15)], 16),
        (
            [
                (Kind("own", (2, 3), 7, 14, RECTANGLE, on_cells(lambda b: b[::-1])), None),
                (Kind("own", (3, 3), 10, 14, SQUARE, on_cells(np.rot90)), None),
            ],
            9,
        ),
    ],
    ids=["go", "gomoku", "own"],
)
def test_sizes_in_one_batch(tmp_path, large_tiles, kinds, pad_to):
    parts, all_images = {}, []
    for number, (kind, size) in enumerate(kinds):
        parts[tmp_path / str(number)] = 1
        kind, games = make(tmp_path / str(number), kind, size, count=1, length=9, unroll=1)
        all_images.append(images(kind, games, unroll=1, pad_to=pad_to))
    with pytest.raises(loader.UsageError, match=r"one board size.*give pad_to="):
        loader.Feed(parts, 8)
    options = {"augment": True, "legal": True, "pad_to": pad_to, "epoch_size": 192}
    feed = loader.Feed(parts, 96, **options)
    assert (feed.board_shape, feed.board_size) == ((pad_to, pad_to), pad_to)
    seen = set()
    for batch in feed:
        assert batch.inputs.shape[1:] == feed.input_shape and batch.legal.shape[1] == feed.num_moves
        found = symmetries_in(batch, lambda b, r: all_images[b.dataset[r]][b.index[r]], GO_FACTS)
        seen |= {(int(part), s) for part, (s,) in zip(batch.dataset, found, strict=True)}
    assert len(seen) == sum(len(each[0]) for each in all_images)

    forms = [*BACKENDS, {"channels_last": True}]
    batches = [next(iter(loader.Feed(parts, 16, **options | form))).to("cpu") for form in forms]
    assert_same(batches, batches[:1] * len(batches))


class WithKomi(loader.Encoding):
    needs = ("komi", "has_komi", "on_board", "to_play")

    def encode(self, planes, komi, has_komi, on_board, to_play):
        plane = on_board * (komi * to_play * has_komi).view(-1, 1, 1)
        return torch.cat([planes, plane[:, None]], 1)


def test_live_games_get_the_inputs_of_training(tmp_path, large_tiles):
    _, game = built_in_game("go", 4, 12, 0)
    write(tmp_path, "go", [{"moves": game["moves"], "extras": {"komi": 7}}], size=4)
    names = [loader.cell_name(move, 4) for move in game["moves"]]
    lists = [names[:turn] for turn in range(12)]
    options = {"encoding": WithKomi(), "pad_to": 6}
    live = loader.encode_moves(lists, "go", 4, extras={"komi": 7}, **options)
    assert live[:2, 17].sum((1, 2)).tolist() == [7 * 16, -7 * 16]
    for backend in BACKENDS:
        feed = loader.Feed(tmp_path, 4, shuffle=False, legal=True, **options, **backend)
        batches = [batch.to("cpu") for batch in feed]
        assert torch.equal(torch.cat([batch.inputs for batch in batches]), live)
    assert feed.input_shape == (18, 6, 6)
    assert torch.equal(loader.legal_moves(lists[:4], "go", 4, pad_to=6), batches[0].legal)
    boards = loader.encode_moves(lists, "go", 4, encoding="boards")
    assert torch.equal(loader.encode_batch(boards, game["to_play"], pad_to=6), live[:, :17])
    assert loader.encode_moves([], "go", 4, extras={"komi": []}, **options).shape == (0, 18, 6, 6)
    with pytest.raises(loader.UsageError, match="needs 'komi'"):
        loader.encode_moves(lists, "go", 4, **options)
    with pytest.raises(loader.UsageError, match="2 values for 12 games"):
        loader.encode_moves(lists, "go", 4, extras={"komi": [1, 2]}, **options)
    assert torch.equal(loader.Dataset(tmp_path, **options)[:].inputs, live)
    assert torch.equal(whole(tmp_path, encoding=WithKomi()).inputs, live[..., :4, :4])
    with pytest.raises(loader.UsageError, match=r"needs 'komi'.*has: rule"):
        whole(write(tmp_path / "five", "gomoku", [{"moves": [0]}]), encoding=WithKomi())


def test_datasets_whose_shapes_differ_cannot_be_merged(tmp_path):
    for steps in (2, 3):
        write(tmp_path / f"unroll{steps}", "go", [{"moves": [0]}], unroll=steps)
        write(tmp_path / f"wdl{steps}", "go", [{"moves": [0], "extras": {"wdl": [[0] * steps]}}])
    for name, message in (("unroll", "unroll=2 and unroll=3"), ("wdl", "wdl has the shapes")):
        with pytest.raises(loader.UsageError, match=message):
            convert([tmp_path / f"{name}2", tmp_path / f"{name}3"], tmp_path / "merged")


def test_large_extras_make_blocks_and_shards_shorter(tmp_path):
    wide = np.arange(25 * 25_000, dtype=np.float32).reshape(25, -1)  # 100 kB a position
    write(tmp_path / "run", "gomoku", [{"moves": range(25), "extras": {"wide": wide}}])
    with small_shards(block=8192, shard=4000, task=4000):
        assert convert(tmp_path / "run", tmp_path / "shards", dedup="exact").shards == 3
    assert len(records(tmp_path / "run")) == 2
    batch = whole(tmp_path / "shards")
    assert np.array_equal(batch.extras["wide"], wide[batch.move])


def test_an_encoding_gets_its_needs_already_turned(tmp_path):
    class Ownership(loader.Encoding):
        needs = ("own", "has_own")

        def encode(self, planes, own, has_own):
            return own * has_own.view(-1, 1, 1)

    make(tmp_path, ODD)
    batch = whole(tmp_path, augment=True, encoding=Ownership())
    assert torch.equal(batch.inputs, batch.extras["own"])
    assert "(2, 3)" in repr(loader.Dataset(tmp_path, encoding=Ownership()))


def test_cells_turn_with_an_encoding_that_turns_the_board(tmp_path):
    marks = np.zeros((2, 8, 8), bool)
    marks[0, 0, 1] = marks[1, 2, 6] = True  # the pawns that move
    game = {"moves": ["a2-a3", "c7-c6"], "cell_extras": {"mover": marks}}
    batch = whole(write(tmp_path, "breakthrough", [game]), encoding="breakthrough-perspective")
    assert torch.equal(batch.extras["mover"].flatten(1).int().argmax(1), batch.move // 3)


def test_what_cannot_be_padded(tmp_path):
    write(tmp_path / "pawns", "breakthrough", [{"moves": ["a2-a3"]}])
    write(tmp_path / "discs", "othello", [{"moves": ["d3"]}])
    for path, options, message in (
        ("pawns", {"pad_to": 9}, "whose moves are cells"),
        ("discs", {"pad_to": 7}, "too small"),
        ("discs", {"pad_to": 33}, "from 1 to 32"),
        ("discs", {"pad_to": 9, "encoding": "othello-patterns"}, "is for othello"),
    ):
        with pytest.raises(loader.UsageError, match=message):
            loader.Feed(tmp_path / path, 1, **options)
    write(tmp_path / "five", "gomoku", [{"moves": [0]}])
    with pytest.raises(loader.UsageError, match="has one game"):
        loader.Feed({tmp_path / "five": 1, tmp_path / "discs": 1}, 1, pad_to=15)


@pytest.mark.parametrize("flush_positions", [1, 100])
def test_a_run_gains_targets_midway(tmp_path, flush_positions):
    old = {"moves": [0, 1]}
    new = old | {"extras": {"Score": [3, -3]}, "cell_extras": {"own": np.ones((2, 3, 3), np.int8)}}
    write(tmp_path / "a", "gomoku", [old], size=3)
    feed = loader.Feed(tmp_path / "a", 8, window=8, shuffle=False)
    assert "own" not in next(iter(feed)).extras
    write(
        tmp_path / "a", "gomoku", [new, old, new], size=3, unroll=1, flush_positions=flush_positions
    )
    feed.refresh()
    extras = next(iter(feed)).extras
    assert extras["Score"].tolist() == [0, 0, 3, -3, 0, 0, 3, -3]
    assert extras["own"].sum((1, 2)).tolist() == [0, 0, 9, 9] * 2
    assert extras["has_own"].tolist() == extras["has_Score"].tolist() == [0, 0, 1, 1] * 2
    assert extras["has_next"].flatten().tolist() == [0, 0, 1, 0, 1, 0, 1, 0]
    assert extras["next_move"].sum() == 3 and not extras["next_policy"].any()
    for number, (where, kept) in enumerate(
        {"Score > 0": 2, "has_own": 4, "not has_Score": 4}.items()
    ):
        assert (
            convert(tmp_path / "a", tmp_path / str(number), where=where).positions["train"] == kept
        )
    with pytest.raises(loader.UsageError, match="unknown name own"):
        convert(tmp_path / "a", tmp_path / "b", where="own > 0")


def test_duplicates_are_equal_in_their_extras_too(tmp_path):
    own = np.arange(9).reshape(1, 3, 3)
    boards = np.array([[[1, -1, 0], [0, 0, 0], [0, 0, 0]]])

    def game(hand, own, boards=boards, move=5):
        extras = {"extras": {"hand": hand}, "cell_extras": {"own": own}}
        return {"moves": [move], "boards": boards, **extras}

    mirrored = game(1, own[:, :, ::-1], boards[:, :, ::-1], 3)
    games = [game(1, own), game(1, own), game(2, own), game(1, own[:, ::-1]), mirrored]
    run = write(tmp_path / "run", Kind("own", (3, 3), 9, turns=SQUARE).spec, games)
    assert convert(run, tmp_path / "exact", dedup="exact").duplicates_removed == 1
    assert convert(run, tmp_path / "images", dedup="symmetry").duplicates_removed == 2


CELLS = np.zeros((2, 3, 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"extras": {"a": [1, 2, 3]}}, r"extras\['a'\] has the shape \(3,\).*\(2, \.\.\.\)"),
        ({"extras": {"a": [[1], [1, 2]]}}, "not an array of numbers"),
        ({"extras": {"a": "7.5"}}, "not an array of numbers"),
        ({"extras": {"a": None}}, "not an array of numbers"),
        ({"extras": {"a": 10**400}}, "not an array of numbers"),
        ({"extras": {"a": [0, float("nan")]}}, r"extras\['a'\]\[1\] is NaN"),
        ({"extras": {"a": 1e39}}, "too large"),
        ({"extras": {"a": np.uint64(2**63)}}, "too large"),
        ({"extras": {"a": np.zeros((2, 140_000))}}, "1,048,576 bytes a position"),
        ({"extras": [1, 2]}, "must be a dict"),
        ({"extras": {7: 1}}, "must be text"),
        ({"extras": {"a" * 41: 1}}, "1 to 40 bytes"),
        *(({"extras": {name: 1}}, "is taken") for name in ("value", "has_a", "move", "stage")),
        ({"cell_extras": {"komi": CELLS}}, "is taken"),
        ({"extras": {"komi": [[1, 2], [3, 4]]}}, "be one number"),
        ({"extras": {"a": 1}, "cell_extras": {"a": CELLS}}, "in both extras and cell_extras"),
        ({"cell_extras": {"a": CELLS[0]}}, r"\(2, \.\.\., 3, 3\)"),
        ({"move_extras": {"a": CELLS.reshape(2, 9)}}, r"\(2, \.\.\., 10\)"),
        ({"extras": {"wdl": [1, 2]}}, r"'wdl' in extras with the shape \(3, 3\).*shape \(\)"),
        ({"cell_extras": {"wdl": CELLS}}, "'wdl' in extras .* here it is in cell_extras"),
    ],
)
def test_a_wrong_extra_is_refused_and_loses_no_other_game(tmp_path, given, message):
    with loader.Writer(tmp_path, "go", 3) as writer:
        writer.add_game([0, 1], extras={"wdl": CELLS})
        with pytest.raises(loader.UsageError, match=message):
            writer.add_game([2, 3], **given)
        writer.add_game([4, 5], extras={"wdl": torch.ones(2, 3, 3, dtype=torch.bfloat16)})
    batch = whole(tmp_path)
    assert batch.move.tolist() == [0, 1, 4, 5] and batch.extras["wdl"].sum() == 18


def test_writers_that_cannot_see_each_others_games_agree_on_shapes(tmp_path):
    first, second = (loader.Writer(tmp_path / "run", "go", 3, unroll=1) for _ in range(2))
    first.add_game([0], extras={"a": [[1, 2]]})
    with pytest.raises(loader.UsageError, match=r"shape \(2,\)"):
        pickle.loads(pickle.dumps(second)).add_game([1], extras={"a": 1})
    with pytest.raises(loader.UsageError, match="unroll=1, so it cannot take unroll=2"):
        write(tmp_path / "run", "go", [{"moves": [0]}], size=3, unroll=2)
    first.close()
    other = write(tmp_path / "other", "go", [{"moves": [0], "extras": {"a": 1}}], size=3)
    with pytest.raises(loader.UsageError, match=r"shape \(2,\)"):
        convert(other, tmp_path / "run", append=True)
    with pytest.raises(loader.UsageError, match="The column a has the shapes"):
        loader.Feed({other: 1, tmp_path / "run": 1}, 2)
    assert main(["verify", f"{tmp_path}/run"]) == 0 and len(loader.Dataset(tmp_path / "run")) == 1


def test_an_array_may_be_changed_once_its_game_is_added(tmp_path):
    game = with_targets(ODD, random_game(ODD, 3, 0), 0) | {"weight": np.ones(3)}
    wanted = by_index(pickle.loads(pickle.dumps(own_games.images(ODD, [game]))))
    with loader.Writer(tmp_path, ODD.spec) as writer:
        writer.add_game(**game)
        for array in (game["boards"], game["legal"], game["cell_extras"]["own"], game["value"]):
            array[:] = 0
    symmetries_in(whole(tmp_path, legal=True), wanted)


def test_a_target_of_a_move_of_weight_0_is_checked_only_if_it_is_used(tmp_path):
    game = {"moves": [0, 1, 2], "weight": [1, 0, 0], "value": [0, 0.5, np.nan]}
    assert whole(write(tmp_path / "a", "go", [game], unroll=1)).extras["next_value"] == 0.5
    with pytest.raises(loader.UsageError, match=r"value\[2\]"):
        write(tmp_path / "b", "go", [game], unroll=2)
