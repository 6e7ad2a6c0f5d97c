"""The examples in the docs, run as they stand, and the reference held complete."""

import dataclasses
import inspect
import os
import random
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

import loader
from loader.cli import main
from tests.helpers import ROOT, convert
from tests.own_games import SQUARE
from tests.servers import torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def follow(page):
    """Run a page's commands and its Python, in order. Returns the variables that it left."""
    scope = {}
    for kind, text in re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if kind == "python":
            exec(text, scope)
        for program, *arguments in map(shlex.split, text.splitlines()) if kind == "sh" else ():
            if program != "pip":
                assert program == "board-loader"
                assert main(arguments + ["--workers=0"] * (arguments[0] == "convert")) == 0
    return scope


def in_torchrun(page, number, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(f"import os; os.chdir({str(tmp_path)!r})\n{examples(page)[number]}")
    return torchrun([script], agents=1)


@pytest.fixture
def here(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(corpus, "divided")


@pytest.fixture
def sizes(here):
    return convert("divided", "shards", holdout=0.3).positions


def test_the_readme(here, corpus, capsys):
    os.makedirs("gomoku-first-move-always-win/gomoku")
    os.symlink(corpus, "gomoku-first-move-always-win/gomoku/divided")
    follow("README.md")
    first, second = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert second < first


def test_from_files_to_a_model(here):
    scope = follow("docs/training.md")
    assert scope["total"] == len(loader.Dataset("data", "val"))
    assert scope["right"] > 10 * scope["total"] / 225


def test_save_and_resume(sizes):
    first = follow("docs/resuming.md")  # Its last checkpoint is from the middle of the last epoch.
    second = follow("docs/resuming.md")
    assert 0 < second["step"] < first["step"]
    assert all(
        a.equal(b) for a, b in zip(*(s["model"].parameters() for s in (first, second)), strict=True)
    )


def test_choose_and_mix_data(here, capsys):
    os.mkdir("gomocup")
    for number in range(30):
        cells = random.Random(number).sample(range(225), 12)
        moves = "".join(f"{c // 15 + 1},{c % 15 + 1},{i // 3}\n" for i, c in enumerate(cells))
        with open(f"gomocup/0_{number}_1_1.psq", "w") as file:
            file.write(f"Piskvorky 15x15, 11:11, 0\n{moves}A.zip\nB.zip\n-1\n1,Standard\n")
    scope = follow("docs/selecting.md")
    assert 0 < scope["priorities"].min() < 10  # A loss has taken the place of the first 100.
    said = capsys.readouterr().out
    assert (said.count(" A B\n"), "30 of 100 samples" in said) == (3, True)


def test_the_examples_of_where(tmp_path):
    def game(facts, length):
        moves = [f";{'BW'[turn % 2]}[{'abcdefghijklmno'[turn]}a]" for turn in range(length)]
        return f"(;GM[4]SZ[15]{facts}{''.join(moves)})"

    (tmp_path / "a.sgf").write_text(
        game("RU[Renju]PB[RAPFI 2024]BR[4d]PW[Ann]WR[5d]RE[B+]", 11)
        + game("RU[Standard]PB[Bo]BR[2500]PW[Cy]WR[2400]", 15)
        + game("RU[Renju]RE[0]", 3)
    )
    table = (ROOT / "docs/selecting.md").read_text().split("| Example |")[1].split("\n\n")[0]
    kept = {}
    for number, where in enumerate(re.findall(r"`([^`]+)` \|$", table, re.MULTILINE)):
        summary = convert(tmp_path / "a.sgf", tmp_path / str(number), where=where)
        kept[where] = summary.positions["train"]
    assert kept == {
        "10 <= ply < 60": 1 + 5,
        "to_play == 'black'": 6 + 8 + 2,
        "has_outcome and outcome >= 0": 6 + 3,
        "rule in ('freestyle', 'standard')": 15,
        "'RAPFI' in player": 6,
        "rank >= '5d'": 5,
        "rating > 2400": 8,
        "'Renju' in tag('RU')": 11 + 3,
    }


def test_selfplay(here, capsys):
    scope = follow("docs/selfplay.md")
    assert "trained on 4000 samples at commit 1" in capsys.readouterr().out
    assert 0 < scope["held_out"].num_positions < 1000


def test_long_runs(here, capsys):
    follow("docs/long-runs.md")
    said = capsys.readouterr().out
    for line in ("range(70, 100)", "2 steps were left", "20 positions from now on", "is whole"):
        assert line in said


def test_live_games(sizes):
    assert list(map(len, follow("docs/live-games.md")["games"])) == [6, 5, 4]


class TicTacToe:
    """With the methods of an alpha-zero-general game. Any full row wins."""

    def getBoardSize(self):
        return 3, 3

    def getActionSize(self):
        return 10

    def getInitBoard(self):
        return np.zeros((3, 3), int)

    def getSymmetries(self, board, policy):
        turned = (turn(board, np.array(policy)) for turn in SQUARE)
        return [(board, list(policy)) for board, policy in turned]

    def getValidMoves(self, board, player):
        return np.append(board.ravel() == 0, False).astype(int)

    def getNextState(self, board, player, move):
        board.flat[move] = player
        return board, -player

    def getGameEnded(self, board, player):
        return -1 if (board == -player).all(1).any() else 1e-4 * board.all()


@pytest.mark.slow
def test_adding_a_game(here, capsys):
    torch.manual_seed(0)
    pytest.importorskip("pyspiel")
    scope = follow("docs/adding-a-game.md")
    assert scope["right"] > 0.2 * len(scope["held_out"].move)  # Guessing gets a seventh.
    assert "plays in column 2" in capsys.readouterr().out

    game, moves = TicTacToe(), iter([0, 3, 1, 4, 8, 5])
    with loader.Writer("noughts", scope["describe"](game, "noughts")) as writer:
        scope["add_episode"](writer, game, lambda b, p: (next(moves), game.getValidMoves(b, p)))
    batch = loader.Dataset("noughts", legal=True)[:]
    assert batch.outcome.tolist() == [-1, 1] * 3
    assert batch.legal.sum(1).tolist() == (9 - batch.inputs[:, :2].sum((1, 2, 3))).tolist()
    assert torch.equal(scope["seen"].inputs, torch.tensor(np.array(scope["observations"])).float())


@pytest.mark.slow
def test_targets_of_your_own(here, capsys):
    torch.manual_seed(0)
    follow("docs/targets.md")
    first, _, last = re.findall(r"score: \[(.*)\]", capsys.readouterr().out)
    first, last = (np.array(each.split(), float) for each in (first, last))
    assert (last < first)[[0, 2, 3, 4]].all()  # A random reply can hardly be learnt.


def test_a_webdataset_pipeline(sizes, capsys):
    exec(examples("docs/frameworks.md")[2], {})
    assert f"read {sizes['train']} positions" in capsys.readouterr().out


@pytest.mark.cluster
def test_a_webdataset_pipeline_on_several_ranks(sizes, tmp_path):
    said = in_torchrun("docs/frameworks.md", 3, tmp_path)
    assert said.count("took 2560 samples") == 2


def test_the_encodings_page(played, tmp_path, monkeypatch):
    monkeypatch.chdir(played["breakthrough"].dataset.parent)
    scope = {}
    for example in examples("docs/encodings.md"):
        exec(example, scope)
    assert scope["hidden"].shape == (len(scope["usable"]), 320)


@pytest.mark.cluster
def test_several_nodes(sizes, tmp_path):
    assert f"on {sizes['val']} of {sizes['val']} positions" in in_torchrun(
        "docs/clusters.md", 0, tmp_path
    )


@pytest.mark.cluster
def test_the_accelerate_recipe(sizes, tmp_path):
    assert f"on {2 * sizes['train']} positions" in in_torchrun("docs/frameworks.md", 1, tmp_path)


@pytest.mark.cluster
def test_the_lightning_recipe(sizes, tmp_path):
    (tmp_path / "recipe.py").write_text(examples("docs/frameworks.md")[0])
    done = subprocess.run(
        [sys.executable, "recipe.py"], capture_output=True, text=True, timeout=200
    )
    assert f"trained on {2 * sizes['train']} positions" in done.stdout, done.stderr


def listed(section):
    """The words in backticks in that section of the reference."""
    text = (ROOT / "docs/reference.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return {word for code in re.findall("`([^`]+)`", text) for word in re.findall(r"[\w-]+", code)}


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.parametrize("name", loader.__all__)
def test_the_reference_has_every_public_name(name):
    public = getattr(loader, name)
    assert public.__doc__  # `inspect.getdoc` would settle for a base class's.
    if name in ("Feed", "Batch", "Dataset", "Writer", "GameSpec"):
        members = {member: value for member, value in vars(public).items() if member[0] != "_"}
        methods = filter(inspect.isfunction, members.values())
        assert set(members).union(parameters(public), *map(parameters, methods)) <= listed(name)
    elif name == "convert":
        assert parameters(public) <= {word.lstrip("-").replace("-", "_") for word in listed(name)}
    elif name == "Summary":
        assert {field.name for field in dataclasses.fields(public)} <= listed("convert")
    elif inspect.isfunction(public):
        assert {name} | parameters(public) <= listed("Functions")
    else:
        assert name in listed("Functions") | listed("Errors")


def test_the_reference_has_every_command_and_flag(capsys):
    def usage(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    rows = (ROOT / "docs/reference.md").read_text().split("## Other commands")[1].splitlines()
    commands = re.findall(r"^    (\w+) ", usage(), re.MULTILINE)
    texts = {command: usage(command).split("\n\n")[0] for command in commands}
    assert set(re.findall(r"--[\w-]+", texts.pop("convert"))) <= listed("convert")
    jobs = [file for file in ROOT.glob("jobs/*.py") if file.stem != "__init__"]
    texts |= {
        file.stem: " ".join(re.findall(r'\(\s*"(--[\w-]+)"', file.read_text())) for file in jobs
    }
    for name, text in texts.items():
        (row,) = (row for row in rows if re.match(rf"\| `{name}\b", row))
        assert set(re.findall(r"--[\w-]+", text)) == set(re.findall(r"--[\w-]+", row)), name
    assert len(texts) > 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
