"""Search targets (policy, value and weight), from a Writer to a batch and an export."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import webdataset

import loader
from loader.cli import main
from tests import reference
from tests.helpers import TRITON, assert_same, convert, records, whole

SIZES = {"gomoku": 20, "go": 9, "othello": 8, "breakthrough": 8}


def searched(path, name, moves):
    """Write a game with a random policy over the legal moves. Returns that, and its values."""
    random, size = np.random.default_rng(0), SIZES[name]
    legal = loader.legal_moves([moves[:n] for n in range(len(moves))], name, size).numpy()
    counts, values = (
        legal * random.exponential(size=legal.shape) ** 4,
        random.uniform(-1, 1, len(moves)),
    )
    with loader.Writer(path, name, size) as writer:
        writer.add_game(moves, -1, policy=counts, value=values)
    return torch.tensor(counts / counts.sum(1, keepdims=True)), torch.tensor(values).float()


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
@pytest.mark.parametrize("name", SIZES)
def test_targets_for_every_game_and_backend(played, name, tmp_path, large_tiles):
    policy, values = searched(tmp_path, name, [move for *_, move in played[name].games[3][:12]])
    plain = whole(tmp_path)
    assert (plain.policy - policy).abs().max() < 0.0001
    assert (plain.policy.sum(1) == 1).all()
    assert torch.equal(plain.value, values)
    assert torch.equal(plain.outcome, -plain.to_play.float())
    assert (plain.has_value.all(), plain.weight.tolist()) == (True, [1] * 12)
    assert_same([loader.collate(records(tmp_path))], [plain])

    options = {"augment": True, "legal": True}
    turned = whole(tmp_path, **options)
    if name != "breakthrough":  # Its moves are not cells.
        cells, shape = SIZES[name] ** 2, (SIZES[name],) * 2
        for i in range(12):
            boards = reference.images(plain.inputs[i].numpy())
            policies = reference.images(plain.policy[i, :cells].view(shape).numpy())
            assert any(
                np.array_equal(turned.inputs[i], board)
                and np.array_equal(turned.policy[i, :cells].view(shape), policy)
                for board, policy in zip(boards, policies, strict=True)
            )
    else:
        options["encoding"] = "breakthrough-perspective"
        seen = whole(tmp_path, encoding=options["encoding"]).policy
        assert torch.equal(
            seen, plain.policy.flip(1).where(plain.to_play[:, None] == 1, plain.policy)
        )
        turned = whole(tmp_path, **options)
    assert not turned.policy[~turned.legal].any()
    assert_same([whole(tmp_path, **options, backend="torch")], [turned])
    pytest.importorskip("triton")
    assert_same([whole(tmp_path, **options, **TRITON).to("cpu")], [turned])


def test_dicts_names_and_moves_that_are_history_only(tmp_path):
    with loader.Writer(tmp_path, "go", 9) as writer:
        policy = [None, {"pass": 1, 3: 3}, np.ones(82), {"a1": 1e-300}]
        writer.add_game(
            "e5 pass d4 a1", 0.6, policy=policy, value=[None, None, 9, -1], weight=[0, 0.5, 0, 2]
        )
    data = loader.Dataset(tmp_path)
    batch = data[:]
    assert (batch.move.tolist(), batch.weight.tolist()) == ([81, 0], [0.5, 2])
    assert batch.policy[:, [0, 3, 81]].tolist() == [[0, 0.75, 0.25], [1, 0, 0]]
    assert (batch.value.tolist(), batch.has_value.tolist()) == ([0, -1], [False, True])
    assert batch.outcome.tolist() == pytest.approx([-0.6, -0.6])
    assert torch.equal(batch.inputs, loader.encode_moves([["e5"], ["e5", "pass", "d4"]], "go", 9))
    assert [data.source(i).ply for i in range(2)] == [1, 3]


def test_only_a_weight_of_0_drops_a_sample(tmp_path):
    with loader.Writer(tmp_path, "go", 9) as writer:
        writer.add_game([0, 1, 2], weight=[0, 1e-60, 1])
        writer.add_game([3], weight=[0])
    batch = whole(tmp_path)
    assert batch.move.tolist() == [1, 2] and batch.weight.all()


@pytest.mark.slow
def test_show_export_and_convert_keep_targets(played, tmp_path, capsys):
    path = tmp_path / "run"
    searched(path, "go", [move for *_, move in played["go"].games[0][:9]])
    batch = whole(path)
    assert main(["show", str(path), "4", "--png", str(tmp_path / "a.png")]) == 0
    best = loader.cell_name(batch.policy[4].argmax(), 9)
    assert f"{best} {batch.policy[4].max():.1%}" in capsys.readouterr().out.split("The policy")[1]

    assert main(["export", str(path), str(tmp_path / "a.parquet"), "--format=parquet"]) == 0
    for row, policy in zip(
        pq.read_table(tmp_path / "a.parquet").to_pylist(), batch.policy, strict=True
    ):
        assert (policy[row["policy_moves"]].tolist(), sum(row["policy"])) == (row["policy"], 1)
    assert main(["export", str(path), str(tmp_path / "tars"), "--format=webdataset"]) == 0
    tars = list(map(str, (tmp_path / "tars").iterdir()))
    single = loader.collate(webdataset.WebDataset(tars, shardshuffle=False).decode())
    convert(path, tmp_path / "shuffled")
    converted = whole(tmp_path / "shuffled")
    order = torch.tensor([loader.Dataset(tmp_path / "shuffled").source(i).ply for i in range(9)])
    for name in ("inputs", "policy", "value", "has_value", "outcome"):
        assert torch.equal(getattr(single, name), getattr(batch, name))
        assert torch.equal(getattr(converted, name), getattr(batch, name)[order])


@pytest.mark.parametrize(("dedup", "kept"), [("exact", 7), ("symmetry", 6)])
def test_dedup_never_merges_rows_whose_targets_differ(tmp_path, dedup, kept):
    same = {"policy": [None, {"b1": 1, "c1": 1}], "value": [0, 0], "weight": [0, 1]}
    with loader.Writer(tmp_path / "run", "gomoku", 9) as writer:
        for change in (
            {},
            {},
            {"value": [0, 0.1]},
            {"weight": [0, 2]},
            {"policy": [None, {"b1": 2, "c1": 1}]},
        ):
            writer.add_game(["a2", "b1"], 1, **same | change)
        writer.add_game(["a2", "b1"], 0.5, **same)
        writer.add_game(
            ["b1", "a2"], 1, **same | {"policy": [None, {"a2": 1, "a3": 1}]}
        )  # its mirror image
        writer.add_game(["b1", "a2"], 1, **same | {"policy": [None, {"a2": 1, "c1": 1}]})
    assert convert(tmp_path / "run", tmp_path / "out", dedup=dedup).positions == {"train": kept}


def test_rounding_errors_of_a_search_lose_no_game(tmp_path):
    policy = [{0: 1, 1: -1e-30}, {0: 1e-30, 1: 3, 2: 1}]
    with loader.Writer(tmp_path, "gomoku") as writer:
        writer.add_game([0, 1], 1.0000001, policy=policy, value=[1.0000001, np.float16(-1.001)])
    batch = whole(tmp_path)
    assert batch.value.tolist() == batch.outcome.tolist() == [1, -1]
    assert batch.policy[:, :3].tolist() == [[1, 0, 0], [0, 0.75, 0.25]]


def test_a_visit_to_a_groups_suicide_in_go(tmp_path):
    """Black's a2 would take a1 and itself off the board. At e5, one stone would die alone."""
    moves = ["a1", "b1", "pass", "b2", "pass", "a3", "pass", "d5", "pass", "e4", "c3"]
    weight = [0] * 10 + [1]
    with loader.Writer(tmp_path, "go", 5) as writer:
        writer.add_game(moves, policy=[None] * 10 + [{"c3": 3, "a2": 1}], weight=weight)
        with pytest.raises(loader.UsageError, match="weight on e5"):
            writer.add_game(moves, policy=[None] * 10 + [{"c3": 3, "e5": 1}], weight=weight)
    batch = whole(tmp_path, legal=True)
    assert (batch.policy[0, 1], batch.legal[0, 1]) == (0.25, True)


@pytest.mark.parametrize("nothing", [None, {}, [0] * 225])
def test_a_move_with_a_value_and_no_policy(tmp_path, nothing):
    with loader.Writer(tmp_path, "gomoku") as writer:
        writer.add_game([3, 4], policy=[nothing, {4: 1, 5: 1}], value=[0.5, 0.25])
        writer.add_game([6], policy=[{7: 1}])
        writer.add_game([8])
    batch = whole(tmp_path)
    assert batch.extras["has_policy"].tolist() == [False, True, True, False]
    assert (batch.policy.argmax(1).tolist(), batch.value[0]) == ([3, 4, 7, 8], 0.5)
