"""The training jobs, each in a process of its own."""

import argparse
import json
import shutil
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import loader
from jobs import fit_othello, selfplay
from jobs.training import matches, opponent, search
from jobs.training.evaluate import describe
from jobs.training.policy import Policy, cut_history, policy_for
from tests import reference, warm
from tests.helpers import TINY_SELFPLAY, convert, has_ended, job, wait_until, whole
from tests.servers import torchrun

TINY = ["--blocks=1", "--channels=8", "--epochs=4", "--augment", "--device=cpu"]


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def small(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    convert(corpus, folder, holdout=0.7, holdout_by="position", dedup="exact")
    return folder


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    done = job("train", small, "--out", out, *TINY)
    assert done.returncode == 0, done.stderr
    assert "positions/s  waiting for data" in done.stdout
    return out


@pytest.mark.slow
def test_the_metrics_are_the_models(small, trained):
    saved = checkpoint(trained)
    model = Policy(**saved["network"])
    model.load_state_dict(saved["model"])
    for split, reported in (("train", metrics(trained)), ("val", metrics(trained)["val"])):
        for history, shares in ((8, reported), (1, reported["current_board_only"])):
            batch = whole(small, split=split, history=history)
            hits = model(batch.inputs).topk(5).indices == batch.move[:, None]
            assert shares["top1"] == pytest.approx(hits[:, 0].float().mean().item(), abs=0.002)
            assert shares["top5"] == pytest.approx(hits.any(1).float().mean().item(), abs=0.002)
        assert reported["positions"] == len(hits)
        assert reported["positions"] == sum(
            row["positions"] for row in reported["by_stones"].values()
        )
        assert reported["top1"] > reported["baseline"]["top1"] > 0


def test_cutting_history(dataset):
    planes = whole(dataset).inputs[:8]
    cut = cut_history(planes, torch.arange(1, 9))
    assert all(torch.equal(cut[k], whole(dataset, history=k + 1).inputs[k]) for k in (0, 3, 7))


@pytest.mark.cluster
def test_a_killed_run_reaches_the_same_weights_and_can_change_world_size(small, trained, tmp_path):
    out = tmp_path / "out"
    with warm.started(
        "jobs.train", small, "--out", out, *TINY, "--checkpoint-seconds=0"
    ) as process:
        wait_until(lambda: (out / "checkpoint.pt").exists() and checkpoint(out)["feed"]["epoch"])
        process.kill()
    assert checkpoint(out)["feed"] != checkpoint(trained)["feed"]
    wider = shutil.copytree(out, tmp_path / "wider")
    assert job("train", small, "--out", out, *TINY).returncode == 0
    torch.testing.assert_close(
        checkpoint(out)["model"], checkpoint(trained)["model"], rtol=0, atol=0
    )

    torchrun(["-m", "jobs.train"], small, "--out", wider, *TINY, each=1)
    assert checkpoint(wider)["feed"] == checkpoint(trained)["feed"]
    on_two = metrics(wider)
    assert job("train", small, "--out", wider, *TINY).returncode == 0  # This only evaluates.
    assert metrics(wider)["val"]["baseline"] == on_two["val"]["baseline"]
    assert metrics(wider)["val"]["top1"] == pytest.approx(on_two["val"]["top1"], abs=0.001)
    assert "--blocks" in job("train", small, "--out", out).stderr


@pytest.mark.slow
def test_a_run_that_cannot_work_says_why(small, dataset, trained, tmp_path):
    for arguments, code, reason in (
        ((small, "--out", tmp_path, "--lr=1e30", "--epochs=1"), 2, "diverged"),
        ((dataset, "--out", trained), 2, "another --out"),
        ((small, "--out", trained / "metrics.json"), 4, "metrics.json: File exists"),
    ):
        done = job("train", *TINY, *arguments)
        assert (done.returncode, reason in done.stderr) == (code, True), done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_predict(trained, tmp_path):
    games = ["h8_h7", "h8_h7_i7", "h8_i9_i7_g9_a1_a2"]
    boards = [*games, reference.row((112, 111), 0), reference.row((112, 111, 126), 0).split(":")[0]]
    (tmp_path / "boards").write_text("board\r\n" + "\r\n\r\n".join(boards))
    moves = job("predict", trained, tmp_path / "boards").stdout.split()
    assert len(moves) == len(boards)
    for number, side in ((1, "White"), (3, "Black")):
        shown = job("predict", trained, boards[number]).stdout
        assert shown.split(f"{side} to play")[1].split()[0] == moves[number]
    (tmp_path / "boards").write_text("h8\nh8_h8\n")
    done = job("predict", trained, tmp_path / "boards")
    assert (done.returncode, "line 2: Move h8 is played twice" in done.stderr) == (3, True)


@pytest.mark.slow
def test_go_trains_with_a_pass(played, tmp_path):
    done = job("train", played["go"].dataset, "--out", tmp_path, *TINY, "--epochs=1")
    assert done.returncode == 0, done.stderr
    assert checkpoint(tmp_path)["network"]["passes"]
    assert all(weights.isfinite().all() for weights in checkpoint(tmp_path)["model"].values())


@pytest.mark.slow
def test_chess_trains_though_some_positions_have_no_label(tmp_path):
    fen = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR {} KQkq -,{}\n"
    rows = [fen.format("w", "e4"), fen.format("b", "c5"), fen.format("w", "")] * 10
    (tmp_path / "a.csv").write_text("".join(["fen,move\n", *rows]))
    convert(tmp_path / "a.csv", tmp_path / "data")
    done = job("train", tmp_path / "data", "--out", tmp_path, *TINY, "--batch-size=2")
    assert done.returncode == 0, done.stderr
    assert (metrics(tmp_path)["positions"], metrics(tmp_path)["top1"]) == (20, 1)


@pytest.mark.parametrize("shape", [[7], [3, 4], [2, 5, 3, 4]], ids=str)
def test_a_policy_for_inputs_of_any_shape(shape):
    policy = policy_for({"blocks": 1, "channels": 2, "shape": shape, "moves": 11})
    assert policy(torch.ones(6, *shape)).shape == (6, 11)


def test_ridge_scores_solve_the_normal_equations():
    random = np.random.default_rng(0)
    indices, target = random.integers(0, 30, (200, 46)), random.normal(size=200)
    counts = np.stack([np.bincount(row, minlength=30) for row in indices])
    exact = np.linalg.solve(counts.T @ counts + 5 * np.eye(30), counts.T @ target)
    scores = fit_othello.ridge_scores(indices, target, ridge=5)
    np.testing.assert_allclose(scores[:30], exact, atol=1e-4)
    assert not scores[30:].any()


@pytest.mark.slow
def test_fit_othello(played, tmp_path):
    done = job("fit_othello", played["othello"].dataset, "--out", tmp_path, "--stages=20")
    assert done.returncode == 0, done.stderr
    rows = metrics(tmp_path)
    assert [row["discs"] for row in rows] == [[first, first + 2] for first in range(4, 64, 3)]
    # All boards of the first stage are in train, and it is fitted all the same.
    assert (rows[0]["positions"], np.load(tmp_path / "scores.npy")[0].any()) == (0, True)
    assert 0 < metrics(tmp_path)[-1]["unseen"] < 1
    assert (tmp_path / "errors.png").stat().st_size > 1000


@pytest.mark.slow
def test_train_breakthrough(played, tmp_path):
    done = job("train_breakthrough", played["breakthrough"].dataset, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    held_out = whole(
        played["breakthrough"].dataset, split="val", encoding="breakthrough-perspective"
    )
    counts = {name: row["positions"] for name, row in metrics(tmp_path).items()}
    undecided = int((~held_out.extras["decided"]).sum())
    assert counts == dict.fromkeys(("attacks", "perspective", "pawn count"), undecided)


@pytest.mark.cluster
def test_selfplay_goes_on_after_a_kill(tmp_path):
    options = ["--out", tmp_path, *TINY_SELFPLAY]
    with warm.started("jobs.selfplay", *options) as process:
        file = tmp_path / "selfplay.pt"
        wait_until(lambda: file.exists() and torch.load(file)["feed"]["epoch"])
        wait_until(lambda: "val" in loader.Feed(tmp_path / "games", 1).splits)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(has_ended, family)))
    before = torch.load(file)
    done = job("selfplay", *options, f"--minutes={(before['seconds'] + 1) / 60}")
    assert f"Going on from commit {before['feed']['parts'][0]['commit']}" in done.stdout, (
        done.stderr
    )
    assert torch.load(file)["feed"]["epoch"] > before["feed"]["epoch"]
    assert "Keeping every game" in done.stdout
    first, *_, last = json.loads((tmp_path / "curve.json").read_text())
    assert (first["positions"], first["loss"], first["val_loss"]) == (0, None, None)
    assert last.keys() == {"seconds", "positions", "loss", "val_loss", "wins", "opponent_wins"}
    assert last["val_loss"] > 0


def add_searched_games(folder, count, holdout=0.0):
    """One commit of random games on 5×5, each with nine positions."""
    random = np.random.default_rng(count)
    with loader.Writer(folder, "gomoku", 5, holdout=holdout) as writer:
        for _ in range(count):
            moves = random.permutation(25)[:9].tolist()
            writer.add_game(moves, 1, policy=[{move: 1} for move in moves], value=[0.0] * 9)


def test_selfplay_goes_on_when_its_checkpoints_games_are_pruned(tmp_path, capsys):
    options = argparse.Namespace(window=9)
    add_searched_games(tmp_path / "games", 1)
    first = selfplay.Trainer(options, tmp_path)
    first.feed.refresh()
    selfplay.train_epoch(first.network, first.optimizer, first.feed)
    first.save()
    add_searched_games(tmp_path / "games", 2)
    add_searched_games(tmp_path / "games", 3)
    assert loader.prune(tmp_path / "games", 18) == 27

    second = selfplay.Trainer(options, tmp_path)
    second.resume()
    assert "have been pruned" in capsys.readouterr().out
    torch.testing.assert_close(second.network.state_dict(), first.network.state_dict())
    assert second.feed.refresh(wait_for=1, timeout=0, max_new=9) == 3


def test_the_validation_loss_is_the_mean_over_the_newest_held_out_positions(tmp_path):
    network = search.Network()
    add_searched_games(tmp_path, 1)
    add_searched_games(tmp_path, 20, holdout=0.99)
    assert selfplay.validation_loss(network, tmp_path, window=1345, commit=1) is None
    # A ninth of that window is 150 positions: a whole batch, and a padded one.
    newest = loader.Dataset(tmp_path, "val", legal=True)[-150:]
    expected = selfplay.loss_of(network, newest).item()
    found = selfplay.validation_loss(network, tmp_path, window=1345, commit=2)
    assert found == pytest.approx(expected, rel=1e-5)


def test_selfplay_deletes_games_only_when_this_start_says_so(tmp_path, monkeypatch, capsys):
    def start(*flags):
        monkeypatch.setattr(sys, "argv", ["selfplay", f"--out={tmp_path}", "--window=10", *flags])
        selfplay.main()
        return learn.call_args.args[0].keep, "Keeping every game" in capsys.readouterr().out

    learn = mock.Mock()
    monkeypatch.setattr(selfplay, "learn", learn)
    monkeypatch.setattr(selfplay, "ray_runner", mock.MagicMock())
    monkeypatch.setattr(torch, "set_num_threads", mock.Mock())
    (tmp_path / "keep.txt").write_text("50\n")  # Version 0.1 stored its default here.
    assert [start(), start("--keep=20"), start()] == [(None, True), (20, False), (None, True)]
    with pytest.raises(loader.UsageError, match="--keep 20 or more"):
        start("--keep=19")


def positions_with_fours():
    """From random games on 7×7: the moves, and the cells that win, that block and that are empty.

    Random moves leave many fours standing, in all directions and with gaps.
    """
    random, found = np.random.default_rng(0), []
    no_move = -100  # It is far off the board, and hands the turn to the other side.
    for _ in range(30):
        game = search.Game()
        while game.outcome is None:
            moves = list(game.moves)
            empty = [cell for cell in range(49) if cell not in moves]
            wins = [cell for cell in empty if search.result([*moves, cell], 7) == 1]
            blocks = [cell for cell in empty if search.result([*moves, no_move, cell], 7) == 1]
            found.append((moves, wins, blocks, empty))
            game.play(int(random.choice(empty)), 7)
    assert len({(bool(wins), bool(blocks)) for _, wins, blocks, _ in found}) == 4
    return found


def test_the_search_tries_no_move_that_overlooks_a_five():
    positions = positions_with_fours()
    priors, _ = search.evaluate(search.Network(), [moves for moves, *_ in positions], 7)
    for prior, (_, wins, blocks, empty) in zip(priors, positions, strict=True):
        assert np.flatnonzero(prior).tolist() == (wins or blocks or empty)


def test_the_fixed_opponent_completes_a_five_or_else_blocks_one():
    random = np.random.default_rng(0)
    for moves, wins, blocks, empty in positions_with_fours():
        assert opponent.choose_move(moves, 7, random) in (wins or blocks or empty)


def test_the_fixed_opponents_games_differ_by_seed_alone():
    def played(seed):
        game, random = search.Game(), np.random.default_rng(seed)
        while game.outcome is None:
            matches.fixed_opponent([game], 9, random)
        return tuple(game.moves)

    assert played(0) == played(0)
    assert len({played(seed) for seed in range(20)}) == 20


def test_the_fixed_opponent_beats_an_untrained_network_with_either_colour():
    torch.manual_seed(0)
    untrained = matches.searching(search.Network(), simulations=32)
    assert matches.match(matches.fixed_opponent, untrained, 10, 9) >= 9


def test_the_search_finds_a_win_and_a_defence():
    row = [0, 20, 1, 22, 2, 24, 3]  # Black has four on file a of 5×5.
    roots = search.search(search.Network(), [row, [*row, 12]], 5, 600, None)
    assert [int(root.visits.argmax()) for root in roots] == [4, 4]
    assert search.result([3, 20, 4, 22, 5, 24, 6, 12, 7], 5) is None  # It would wrap round.


def test_every_accuracy_comes_with_its_count():
    shares = {"top1": 0.8, "top5": 1.0}
    result = shares | {"current_board_only": {"top1": 0.6}, "baseline": {"top1": 0.2}}
    line = describe("val", result | {"positions": 5})
    assert all(f"{20 * hits}.0% ({hits} of 5)" in line for hits in (4, 5, 3, 1))
    assert "too few" in line
    assert "too few" not in describe("val", result | {"positions": 5000})
