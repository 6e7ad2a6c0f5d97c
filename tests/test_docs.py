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
import torch.nn.functional as F
from torch import nn

import loader
from loader.cli import main
from tests.helpers import ROOT, convert
from tests.own_games import SQUARE
from tests.servers import torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *headings):
    """The kind and text of each example under those headings, or else of all on the page."""
    text = (ROOT / page).read_text()
    sections = [text.split(f"\n## {heading}\n")[1].split("\n## ")[0] for heading in headings]
    return re.findall(r"```(python|sh)\n(.*?)```", "".join(sections) or text, re.DOTALL)


def examples(page, *headings):
    return [text for kind, text in blocks(page, *headings) if kind == "python"]


def preamble():
    """The imports, the model and `learn`, which the manual's later examples take for granted."""
    exec(examples("docs/training.md")[0].partition("feed =")[0], scope := {})
    return scope


def follow(page, *headings, scope=None):
    """Run a page's commands and its Python, in order. Returns the variables that it left."""
    scope = preamble() if scope is None else scope
    for kind, text in blocks(page, *headings):
        if kind == "python":
            exec(text, scope)
        for program, *arguments in map(shlex.split, text.splitlines()) if kind == "sh" else ():
            if program != "pip":
                assert program == "board-loader"
                assert main(arguments + ["--workers=0"] * (arguments[0] == "convert")) == 0
    return scope


def in_torchrun(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(f"import os; os.chdir({str(tmp_path)!r})\n{example}")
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
    follow("README.md", scope={})
    first, second = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert second < first


def test_from_files_to_a_model(here):
    scope = follow("docs/training.md", "From files to a model", scope={})
    assert scope["total"] == len(loader.Dataset("data", "val"))
    assert scope["right"] > 10 * scope["total"] / 225


def test_save_and_resume(sizes):
    os.symlink("shards", "data")
    # The first run's last checkpoint is from the middle of the last epoch.
    first, second = (follow("docs/training.md", "Save and resume") for _ in range(2))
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
    scope = follow("docs/feed.md", "Mixtures", "Lookups")
    assert 0 < scope["priorities"].min() < 10  # A loss has taken the place of the first 100.
    assert " A B\n" in capsys.readouterr().out
    assert len(scope["from_cup"].move) == 30
    follow("docs/converting.md")
    numbered = loader.Dataset("numbered")[:]
    assert torch.equal(numbered.late, numbered.ply >= 8)


def test_the_examples_of_where(tmp_path):
    def game(facts, length):
        moves = [f";{'BW'[turn % 2]}[{'abcdefghijklmno'[turn]}a]" for turn in range(length)]
        return f"(;GM[4]SZ[15]{facts}{''.join(moves)})"

    (tmp_path / "a.sgf").write_text(
        game("RU[Renju]PB[RAPFI 2024]BR[4d]PW[Ann]WR[5d]RE[B+]", 11)
        + game("RU[Standard]PB[Bo]BR[2500]PW[Cy]WR[2400]", 15)
        + game("RU[Renju]RE[0]", 3)
    )
    table = (ROOT / "docs/converting.md").read_text().split("| Example |")[1].split("\n\n")[0]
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


def test_selfplay(here):
    scope = follow("docs/self-play.md", "Write games", "Train on a window")
    held_out = len(loader.Dataset("run", "val"))
    assert 0 < held_out < 1000
    assert (scope["feed"].epoch_size, scope["commit"]) == (4 * (2000 - held_out), 1)

    again = loader.Feed("run", 256, window=500_000, reuse=4, augment=True)
    again.refresh(commit=scope["commit"])
    assert torch.equal(list(again)[-1].inputs, scope["batch"].inputs)


def test_long_runs(here, capsys):
    with loader.Writer("run", "gomoku", flush_positions=500) as writer:
        for first in range(200):
            writer.add_game(range(first, first + 10))
    follow("docs/self-play.md", "Long runs")
    assert loader.Dataset("run").indices == range(1000, 2000)
    assert "is whole" in capsys.readouterr().out

    feed = loader.Feed("run", 8, window=10, reuse=2)
    feed.refresh()
    next(iter(feed))
    tuned = loader.Feed("run", 8, window=20, reuse=1)
    tuned.load_state_dict(feed.state_dict())
    assert len(list(tuned)) == 2  # The epoch ends as it was planned.
    tuned.refresh()
    assert tuned.num_positions == 20


def test_live_games():
    assert list(map(len, follow("docs/games.md", "Live games")["games"])) == [6, 5, 4]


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


def test_adding_a_game(here):
    pytest.importorskip("pyspiel")
    scope = follow("docs/own-games.md", "Describe a game", "Observations")
    assert torch.equal(scope["inputs"], loader.Dataset("four", history=1)[2].inputs)
    (batch,) = scope["feed"]
    assert batch.legal.shape == (3, 7)
    assert batch.move[batch.index == 2] == 2 + 2 * batch.symmetry[batch.index == 2]

    game, moves = TicTacToe(), iter([0, 3, 1, 4, 8, 5])
    with loader.Writer("noughts", scope["describe"](game, "noughts")) as writer:
        scope["add_episode"](writer, game, lambda b, p: (next(moves), game.getValidMoves(b, p)))
    batch = loader.Dataset("noughts", legal=True)[:]
    assert batch.outcome.tolist() == [-1, 1] * 3
    assert batch.legal.sum(1).tolist() == (9 - batch.inputs[:, :2].sum((1, 2, 3))).tolist()
    seen = loader.Dataset("spiel")[:]
    assert torch.equal(seen.inputs, torch.tensor(np.array(scope["observations"])).float())


def test_targets_of_your_own(here):
    headings = "Extras", "An encoding of your own", "Several board sizes", "Sampling by weight"
    mixed = follow("docs/own-games.md", *headings, scope=preamble() | {"np": np})["mixed"]
    assert torch.equal(mixed.ownership.bool(), mixed.on_board)
    assert mixed.has_next.sum() == 4


def dropped(board, column, side):
    after = board.copy()
    after[np.flatnonzero(board[:, column] == 0)[-1], column] = side
    return after


def has_four(board, side):
    own = np.pad(board == side, 3)
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        steps = [own[3 + k * down :, 3 + k * right :][:6, :7] for k in range(4)]
        if (steps[0] & steps[1] & steps[2] & steps[3]).any():
            return True
    return False


def play(random):
    board, side = np.zeros((6, 7), int), 1
    game = {"moves": [], "boards": [], "legal": [], "outcome": 0}
    while not game["outcome"] and (legal := np.flatnonzero(board[0] == 0).tolist()):
        urgent = (c for s in (side, -side) for c in legal if has_four(dropped(board, c, s), s))
        move = next(urgent, random.choice(legal))
        game["moves"].append(move)
        game["boards"].append(board)  # the board before the move
        game["legal"].append(legal)
        board = dropped(board, move, side)
        game["outcome"] = side if has_four(board, side) else 0
        side = -side
    return game


@pytest.mark.slow
def test_a_network_learns_the_manuals_connect_four(here):
    torch.manual_seed(0)
    connect_four = follow("docs/own-games.md", "Describe a game")["connect_four"]
    random = np.random.default_rng(0)
    with loader.Writer("played", connect_four, holdout=0.2) as writer:
        for _ in range(300):
            writer.add_game(**play(random))

    feed = loader.Feed("played", 64, augment=True, legal=True, history=1)
    model = nn.Sequential(
        nn.Conv2d(feed.input_shape[0], 64, 7, padding=3),  # The inputs are (B, 17, 6, 7).
        nn.ReLU(),
        nn.Conv2d(64, 1, (6, 1)),
        nn.Flatten(),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(4):
        for batch in feed:
            scores = model(batch.inputs).masked_fill(~batch.legal, -1e4)
            loss = F.cross_entropy(scores, batch.move)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    held_out = loader.Dataset("played", "val", history=1)[:]
    right = (model(held_out.inputs).argmax(1) == held_out.move).sum()
    assert right > 0.2 * len(held_out.move)  # Guessing gets a seventh.

    board = np.zeros((6, 7), int)
    board[3:, 2], board[5, 4:6] = 1, -1  # Side 1 has three in column 2.
    inputs = loader.encode_batch(board[None, None], to_play=[-1], game=feed.spec)
    assert model(inputs).argmax() == 2


class WithKomi(loader.Encoding):
    needs = ("komi", "to_play", "on_board")

    def encode(self, planes, komi, to_play, on_board):
        for_mover = (-komi * to_play / 10).view(-1, 1, 1) * on_board
        return torch.cat([planes, for_mover[:, None], on_board[:, None]], dim=1)


class Network(nn.Module):
    def __init__(self, planes):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(planes, 16, 3, padding=1), nn.ReLU())
        self.of_cells = nn.Conv2d(16, 3, 1)  # the move, the reply and the owner
        self.of_board = nn.Linear(16, 4)  # a pass, a pass in reply, the value and the score

    def forward(self, inputs):
        on_board = inputs[:, -1:]
        hidden = self.trunk(inputs) * on_board
        cells = self.of_cells(hidden)
        board = self.of_board(hidden.sum((2, 3)) / on_board.sum((2, 3)))
        moves = (cells[:, :2] + 1e4 * (on_board - 1)).flatten(2)
        policy, reply = torch.cat([moves, board[:, :2, None]], dim=2).unbind(1)
        return policy, reply, cells[:, 2].tanh(), board[:, 2].tanh(), 10 * board[:, 3]


@pytest.mark.slow
def test_a_network_learns_targets_of_its_own_on_two_sizes(here):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    for size in (5, 7):
        games = [[] for _ in range(60)]
        for _ in range(size * 4):
            legal = loader.legal_moves(games, "go", size).numpy()
            for moves, move in zip(
                games, (legal * random.random(legal.shape)).argmax(1), strict=True
            ):
                moves.append(int(move))
        last_boards = loader.encode_moves(games, "go", size, encoding="boards")[:, 0].numpy()

        with loader.Writer(f"go{size}", "go", size, unroll=1) as writer:
            for moves, board in zip(games, last_boards, strict=True):
                komi = random.choice([-6.5, 0.5, 6.5])
                lead = board.sum() - komi  # for Black
                mover = np.resize(np.int8([1, -1]), len(moves))
                writer.add_game(
                    moves,
                    outcome=np.sign(lead),
                    policy=[{move: 1} for move in moves],
                    extras={"komi": komi, "score": lead * mover},
                    cell_extras={"ownership": board * mover[:, None, None]},
                )

    epochs = []
    feed = loader.Feed({"go5": 1, "go7": 1}, 64, pad_to=7, encoding=WithKomi(), augment=True)
    model = Network(feed.input_shape[0])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        totals = torch.zeros(5)
        for batch in feed:
            policy, reply, owner, value, score = model(batch.inputs)
            extras, on_board = batch.extras, batch.extras["on_board"]
            losses = [
                F.cross_entropy(policy, batch.policy, reduction="none"),
                F.cross_entropy(reply, extras["next_policy"][:, 0], reduction="none"),
                ((owner - extras["ownership"]).square() * on_board).sum((1, 2))
                / on_board.sum((1, 2)),
                (value - batch.outcome).square(),
                F.huber_loss(score, extras["score"], reduction="none") / 10,
            ]
            means = torch.stack(losses).mean(1)
            optimizer.zero_grad()
            means.sum().backward()
            optimizer.step()
            totals += means.detach()
        epochs.append(totals)
    assert (epochs[-1] < epochs[0])[[0, 2, 3, 4]].all()  # A random reply can hardly be learnt.


def test_a_webdataset_pipeline(sizes, capsys):
    exec(examples("docs/feed.md", "WebDataset")[0], {})
    assert f"read {sizes['train']} positions" in capsys.readouterr().out


@pytest.mark.cluster
def test_a_webdataset_pipeline_on_several_ranks(sizes, tmp_path):
    said = in_torchrun(examples("docs/feed.md", "WebDataset")[1], tmp_path)
    assert said.count("took 2560 samples") == 2


def test_the_encodings_page(played, tmp_path, monkeypatch):
    monkeypatch.chdir(played["breakthrough"].dataset.parent)
    scope = follow("docs/games.md", "Encodings")
    assert scope["hidden"].shape == ((~scope["batch"].decided).sum(), 320)


@pytest.mark.cluster
def test_several_nodes(sizes, tmp_path):
    (example,) = examples("docs/training.md", "Several nodes")
    alone = 'loader.Feed("shards", 256, split="val", world_size=1)'
    end = "dist.destroy_process_group()"
    check = f"if dist.get_rank() == 0: print('alone', sum(len(b.move) for b in {alone}))"
    said = in_torchrun(example.replace(end, f"{check}\ndist.barrier()\n{end}"), tmp_path)
    assert said.count(f"of {sizes['val']} positions") == 2
    assert f"alone {sizes['val']}" in said


def counting(recipe):
    """The recipe, which now also prints a line with the size of each batch that it trains on."""
    return f"""import torch.nn.functional as F
def counted(scores, moves, loss=F.cross_entropy):
    print(f"took {{len(moves)}}\\n", end="", flush=True)
    return loss(scores, moves)
F.cross_entropy = counted
{recipe}"""


def taken(said):
    return sum(map(int, re.findall(r"took (\d+)\n", said)))


@pytest.mark.cluster
def test_the_accelerate_recipe(sizes, tmp_path):
    recipe = counting(examples("docs/training.md", "Frameworks")[1])
    assert taken(in_torchrun(recipe, tmp_path)) == 2 * sizes["train"]


@pytest.mark.cluster
def test_the_lightning_recipe(sizes, tmp_path):
    (tmp_path / "recipe.py").write_text(counting(examples("docs/training.md", "Frameworks")[0]))
    done = subprocess.run(
        [sys.executable, "recipe.py"], capture_output=True, text=True, timeout=200
    )
    assert taken(done.stdout) == 2 * sizes["train"], done.stderr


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
