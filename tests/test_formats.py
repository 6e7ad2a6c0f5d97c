"""What a release stored must open in every later one. Never regenerate the fixtures."""

import dataclasses
import gzip
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import loader
from jobs import selfplay
from jobs.training.policy import Policy, load_checkpoint
from loader.cli import main
from loader.dataset import blocks
from loader.dataset.build import write_shard
from loader.dataset.manifest import read_manifest
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests import oracles, own_games, reference
from tests.helpers import (
    ROOT,
    TINY_SELFPLAY,
    convert,
    expected_samples,
    files,
    indices,
    job,
    records,
    samples,
    whole,
)
from tests.runs import games_in_order, write_games

FIXTURES = ROOT / "tests/fixtures"
V1, V2, V3, V4 = (FIXTURES / f"v{number}" for number in (1, 2, 3, 4))


def test_version_1_datasets():
    rows = [line.split(":") for line in (V1 / "gomoku.txt").read_text().split()]
    games = [
        ([reference.cell(m) for m in moves.split("_")], reference.cell(to)) for moves, to in rows
    ]
    assert samples(V1 / "gomoku") == expected_samples(games)
    (game,) = oracles.go_games((V1 / "go.sgf").read_bytes())
    batch = whole(V1 / "go", encoding="boards")
    found = zip((b.tobytes() for b in batch.inputs.numpy()), batch.to_play, batch.move, strict=True)
    assert sorted(found) == sorted(game)
    assert set(batch.extras["komi"].tolist()) == {6.5}


@pytest.mark.parametrize("source", ["gomoku.txt", "go.sgf"])
def test_a_plain_conversion_differs_from_the_first_only_in_version(source, tmp_path, monkeypatch):
    monkeypatch.setattr("loader.readers.sgf._scores", lambda *_: {})  # It did not read Go's score.
    monkeypatch.setattr("loader.dataset.manifest.VERSION", 1)
    monkeypatch.setitem(blocks.STAMP, "version", 1)
    convert(V1 / source, tmp_path)
    assert files(tmp_path) == files(V1 / source.split(".")[0])


@pytest.mark.parametrize("dataset", ["v1/go", "v2/selfplay/games", "v3/own"])
def test_a_shard_of_any_version_can_be_written_again_to_the_byte(dataset, tmp_path):
    """A repeated conversion would otherwise take it for another, and could not mend it."""
    split = Snapshot.open(locate(FIXTURES / dataset)).split("train")
    ((_, shard),), table = split.shards, split.read_block(0)
    write_shard(locate(tmp_path), "train", 0, 0, split.game, table, only=[shard])
    assert files(tmp_path) == {shard.file: split.file(0).read()}


@pytest.mark.parametrize(("by", "held_out"), [("game", "abegikno"), ("position", "ao")])
def test_what_is_held_out_is_pinned(by, held_out, tmp_path):
    """Otherwise converting again after an upgrade would leak a model's val split into train."""
    (tmp_path / "games").write_text("".join(f"{letter}1_h8\n" for letter in "abcdefghijklmno"))
    convert(tmp_path / "games", tmp_path / "out", holdout=0.5, holdout_by=by)
    batch = whole(tmp_path / "out", split="val", encoding="cells")
    first_moves = batch.inputs[batch.to_play == -1].argmin(1)
    assert "".join(sorted(loader.cell_name(move)[0] for move in first_moves)) == held_out


def test_a_version_1_state():
    saved = json.loads((V1 / "state.json").read_text())
    feed = loader.Feed(V1 / "gomoku", 4, seed=7, augment=True)
    feed.load_state_dict(saved["state"])
    batches = list(feed)
    assert indices(batches) == saved["indices"]
    assert batches[0].move.tolist() == saved["moves"]


@pytest.mark.slow
def test_a_version_1_checkpoint(tmp_path):
    saved = load_checkpoint(V1)
    Policy(**saved["network"]).load_state_dict(saved["model"])
    shutil.copy(V1 / "checkpoint.pt", tmp_path)
    done = job(
        "train", V1 / "gomoku", "--out", tmp_path, "--blocks=1", "--channels=2", "--epochs=2"
    )
    assert "epoch 2/2" in done.stdout, done.stderr
    torch.save(saved | {"feed": saved["feed"] | {"version": 5}}, tmp_path / "checkpoint.pt")
    done = job("train", V1 / "gomoku", "--out", tmp_path, "--blocks=1", "--channels=2")
    assert "Upgrade" in done.stderr
    torch.save(saved | {"version": 2}, tmp_path / "checkpoint.pt")
    with pytest.raises(loader.DataError, match="Upgrade"):
        load_checkpoint(tmp_path)


def test_a_version_2_dataset():
    """The version 1 dataset, then a Writer's two games, then an appended conversion."""
    data, before = loader.Dataset(V2 / "grown"), len(loader.Dataset(V1 / "gomoku"))
    assert (data.commit, len(data)) == (3, before + 9)
    assert torch.equal(data[:before].inputs, whole(V1 / "gomoku").inputs)
    index = before
    for game in json.loads((V2 / "games.json").read_text()):
        for ply in filter(game["weight"].__getitem__, range(len(game["moves"]))):
            batch, visits = data[index], game["policy"][ply]
            assert torch.equal(batch.inputs, loader.encode_moves([game["moves"][:ply]]))
            assert (batch.value, batch.weight) == (game["value"][ply], game["weight"][ply])
            shares = [visits.get(str(move), 0) / sum(visits.values()) for move in range(225)]
            assert (batch.policy[0].tolist(), data.source(index).ply) == (shares, ply)
            index += 1
    for index in range(before + 6, len(data)):
        source = data.source(index)
        assert (source.file, source.line) == ("/data/more.txt", 1)
        assert loader.cell_name(data[index].move.item()) == ["a1", "b2", "c3"][source.ply]


def test_a_version_2_state():
    """This also pins the order of a mixture and of a window."""
    saved = json.loads((V2 / "state.json").read_text())
    parts, window = {V2 / "grown": 2, V1 / "gomoku": 1}, {V2 / "grown": 12}
    feed = loader.Feed(parts, 4, seed=7, augment=True, window=window, reuse=3)
    feed.load_state_dict(saved.pop("state"))
    batches = [batch[batch.mask] for batch in feed]
    assert {name: [getattr(b, name).tolist() for b in batches] for name in saved} == saved


def test_a_version_1_selfplay_checkpoint(tmp_path, monkeypatch, capsys):
    """Its tensors are constant, so that it compresses. A Writer stands in for Ray's actors."""
    shutil.copytree(V2 / "selfplay", out := tmp_path / "run")
    (out / "selfplay.pt").write_bytes(gzip.decompress((out / "selfplay.pt.gz").read_bytes()))
    before = torch.load(out / "selfplay.pt")
    with loader.Writer(out / "games", "gomoku", 5) as writer:
        writer.add_game([0, 1, 2], 1, policy=[{0: 1}, {1: 1}, {2: 1}], value=[0.0] * 3)
    tiny = [*TINY_SELFPLAY, "--wait-for=1", "--window=1"]  # A new run would keep 5 positions.
    tiny += ["--simulations=2", f"--minutes={before['seconds'] / 60}"]  # So it makes one epoch.
    monkeypatch.setattr(sys, "argv", ["selfplay", f"--out={out}", *tiny])
    monkeypatch.setattr(selfplay, "ray_runner", mock.MagicMock())
    monkeypatch.setitem(sys.modules, "ray", mock.Mock(wait=mock.MagicMock()))
    selfplay.main()
    said = capsys.readouterr().out
    assert "Going on from commit 1," in said
    first, *later = json.loads((out / "curve.json").read_text())
    assert ([first], bool(later)) == (before["curve"], True)
    assert "Keeping every game" in said
    assert loader.Dataset(out / "games").indices.start == 0


def test_a_version_3_dataset():
    """Eight games in four commits, with a holdout. The first two commits are pruned."""
    expected = json.loads((V3 / "expected.json").read_text())
    for split, (first, moves) in expected["splits"].items():
        data = loader.Dataset(V3 / "pruned", split)
        assert (data.commit, data.indices.start, data[:].move.tolist()) == (4, first, moves)
        assert [data.source(index).ply for index in data.indices] == [move % 3 for move in moves]
    feed = loader.Feed(V3 / "pruned", 2, seed=7, window=5, reuse=2)
    feed.load_state_dict(expected["state"])
    assert indices(feed) == expected["indices"]


def test_a_version_3_game_of_a_users_own():
    """With kinds, a view and every kind of column. This also pins `sample_by`."""
    saved = json.loads((V3 / "own.json").read_text())
    game = {
        name: v if isinstance(v, dict | int) else np.array(v) for name, v in saved["game"].items()
    }
    for name in ("extras", "cell_extras", "move_extras"):
        game[name] = {key: np.array(values) for key, values in game[name].items()}
    wanted = own_games.by_index(own_games.images(own_games.ODD, [game], unroll=2))
    feed = loader.Feed(V3 / "own", 2, seed=7, augment=True, legal=True, sample_by="weight")
    feed.load_state_dict(saved["state"])
    batches = list(feed)
    assert indices(batches) == saved["indices"]
    assert [own_games.symmetries_in(b, wanted, ["weight"]) for b in batches] == saved["symmetries"]


def test_a_version_4_run_that_is_pruned_and_has_a_journal(tmp_path):
    """Its first game was committed and pruned, its last is torn, and it inherits a share of 0.5."""
    run = shutil.copytree(V4 / "journal", tmp_path / "run")
    assert main(["verify", str(run)]) == 0
    assert loader.Dataset(run, commit=2)[:].move.tolist() == [9]
    expected = json.loads((V4 / "journal.json").read_text())
    for split, moves in expected.items():
        data = loader.Dataset(run, split)
        assert data[:].move.tolist() == moves
    batch = data[-1]
    assert (batch.policy.argmax().item(), batch.value.item()) == (moves[-1], 0.5)
    assert (batch.extras["komi"].item(), data.source(data.indices[-1]).ply) == (7.5, 1)
    assert (data.commit, list(run.glob("journals/*"))) == (3, [])


def saved_states():
    return [case for v in (V3, V4) for case in json.loads((v / "states.json").read_text())]


@pytest.mark.filterwarnings("ignore::loader.LoaderWarning")
@pytest.mark.parametrize("case", saved_states(), ids=lambda case: case["name"])
def test_a_saved_state_finishes_its_epoch_with_the_same_samples(case):
    """Each has the (index, move) pairs that the release which saved it went on to serve."""

    def make():
        paths = {FIXTURES / path: weight for path, weight in case["paths"].items()}
        path = paths if len(paths) > 1 else next(iter(paths))
        return loader.Feed(path, 2, seed=7, augment=True, **case["options"])

    def rest(feed):
        return [[*pair] for b in feed for pair in torch.stack([b.index, b.move], 1).tolist()]

    feed, again = make(), make()
    feed.load_state_dict(case["state"])
    again.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    assert rest(feed) == case["rest"]
    assert not case["state"]["place"] or rest(again) == case["rest"]
    feed.refresh() if "reuse" in case["options"] else list(feed)
    assert feed.epoch == case["state"]["epoch"] + 1
    assert feed.epoch_size == (0 if "reuse" in case["options"] else make().epoch_size)


@pytest.mark.parametrize("before", ["v1/gomoku", "v2/grown", "v3/pruned"])
def test_what_is_added_to_an_older_dataset_has_version_4(before, tmp_path):
    """Earlier releases go by that number, and refuse a higher one than their own."""
    run = shutil.copytree(FIXTURES / before, tmp_path / "run")
    shard = Path(loader.Dataset(write_games(run, [7], holdout=0)).shards[-1])
    (block,), commit = records(shard.parent), max(run.glob("commits-*/*[0-9].json"))
    assert {json.loads(data)["version"] for data in (block["meta.json"], commit.read_text())} == {4}
    loader.prune(run, 1)
    assert json.loads((run / "manifest.json").read_text())["version"] == 4
    assert (main(["repair", str(run)]), games_in_order(run)) == (0, [7])


@pytest.mark.parametrize("file", ["manifest.json", "commits-*/0000000001.json"])
def test_a_newer_dataset_is_refused(tmp_path, file):
    (file,) = write_games(tmp_path, [1]).glob(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 5}))
    before = files(tmp_path)
    with pytest.raises(loader.DataError, match=f"{file.name}.*version 5.*Upgrade"):
        loader.Feed(tmp_path, 4)
    assert (main(["repair", str(tmp_path)]), files(tmp_path)) == (3, before)


def test_a_build_and_a_column_can_be_appended(copy):
    shutil.copytree(V1 / "gomoku", copy / "more")
    manifest, (added,) = read_manifest(locate(copy)), read_manifest(locate(copy / "more")).builds
    (copy / "more" / added.id).rename(copy / added.id)
    before = samples(copy)
    builds = [
        dataclasses.replace(
            b, columns=b.columns | {"age": dataclasses.replace(b.columns["rule"], constant=age)}
        )
        for age, b in enumerate([*manifest.builds, added])
    ]
    (copy / "manifest.json").write_bytes(dataclasses.replace(manifest, builds=builds).to_bytes())
    assert samples(copy) == before + samples(V1 / "gomoku")
    batch = whole(copy, shuffle=True)
    assert torch.equal(batch.extras["age"] == 1, batch.index >= before.total())
