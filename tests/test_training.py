"""The training jobs, each in a process of its own."""

import json
import shutil

import numpy as np
import psutil
import pytest
import torch

from jobs import fit_othello
from jobs.training import search
from jobs.training.policy import Policy, cut_history
from tests import reference, warm
from tests.helpers import TINY_SELFPLAY, convert, job, wait_until, whole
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


def test_ridge_scores_solve_the_normal_equations():
    random = np.random.default_rng(0)
    indices, target = random.integers(0, 30, (200, 46)), random.normal(size=200)
    counts = np.stack([np.bincount(row, minlength=30) for row in indices])
    exact = np.linalg.solve(counts.T @ counts + 5 * np.eye(30), counts.T @ target)
    scores = fit_othello.ridge_scores(indices, target, ridge=5)
    np.testing.assert_allclose(scores[:30], exact, atol=1e-4)
    assert not scores[30:].any()


def test_fit_othello(played, tmp_path):
    done = job("fit_othello", played["othello"].dataset, "--out", tmp_path, "--stages=4")
    assert done.returncode == 0, done.stderr
    assert [row["discs"] for row in metrics(tmp_path)] == [[4, 18], [19, 33], [34, 48], [49, 63]]
    assert 0 < metrics(tmp_path)[-1]["unseen"] < 1
    assert (tmp_path / "errors.png").stat().st_size > 1000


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
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    before = torch.load(file)
    done = job("selfplay", *options, f"--minutes={(before['seconds'] + 1) / 60}")
    assert f"Going on from commit {before['feed']['commits'][0]}" in done.stdout, done.stderr
    assert torch.load(file)["feed"]["epoch"] > before["feed"]["epoch"]
    assert "beats its untrained self in" in done.stdout


def test_the_search_finds_a_win_and_a_defence():
    row = [0, 20, 1, 22, 2, 24, 3]  # Black has four on file a of 5×5.
    roots = search.search(search.Network(), [row, [*row, 12]], 5, 600, None)
    assert [int(root.visits.argmax()) for root in roots] == [4, 4]
    assert search.result([3, 20, 4, 22, 5, 24, 6, 12, 7], 5) is None  # It would wrap round.
