"""Every game through the same pipeline, against other people's rules."""

import itertools
import os
import re
import tarfile
import zipfile
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import webdataset

import loader
from tests import oracles, reference
from tests.helpers import assert_same, convert, slow, whole

GAMES = ["gomoku", "go", "othello", "breakthrough"]
STEP = 1 if os.environ.get("LOADER_TEST_EVERY_GAME") else 10  # OpenSpiel is slow to ask.


def stored(path):
    """The multiset of (hash of history, side, move), over all splits."""
    found = Counter()
    for split in loader.Feed(path, 1).splits:
        for b in loader.Feed(path, 4096, split=split, encoding="boards", shuffle=False):
            boards = [hash(history.tobytes()) for history in b.inputs.numpy()]
            found.update(zip(boards, b.to_play.tolist(), b.move.tolist(), strict=True))
    return found


def expected(games):
    return Counter((hash(boards), *rest) for game in games for boards, *rest in game)


@pytest.mark.parametrize("game", GAMES)
def test_boards_equal_an_independent_replay(played, game):
    assert stored(played[game].dataset) == expected(played[game].games)


def test_the_synthetic_games_have_passes_and_captures(played):
    go = [sample for game in played["go"].games for sample in game]
    assert any(move == 81 for _, _, move in go)
    stones = [np.count_nonzero(np.frombuffer(b, np.int8).reshape(8, -1), axis=1) for b, _, _ in go]
    assert any(now < before - 1 for now, before, *_ in stones)
    sides = ([side for _, side, _ in game] for game in played["othello"].games)
    assert any(a == b for each in sides for a, b in itertools.pairwise(each))


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("history", [8, *slow(3)])
def test_planes_and_symmetries(played, game, history):
    path, options = played[game].dataset, {"augment": True, "history": history}
    assert_same(*(loader.Feed(path, 333, backend=b, **options) for b in ("numba", "torch")))
    assert next(iter(loader.Feed(path, 9, device="meta", **options))).inputs.is_meta
    plain, turned, used = whole(path, encoding="boards"), whole(path, **options), set()
    for i in range(0, len(plain.move), 11):
        planes = reference.planes(plain.inputs[i, :history].tolist(), int(plain.to_play[i]))
        move, size = int(plain.move[i]), planes.shape[-1]
        if game == "breakthrough":
            allowed = [(planes, move), (planes[:, ::-1], 3 * (move // 3 ^ 56) + 2 - move % 3)]
        else:
            allowed = zip(reference.images(planes), reference.move_images(move, size), strict=True)
        fits = [np.array_equal(p, turned.inputs[i]) and m == turned.move[i] for p, m in allowed]
        used.add(fits.index(True))
    assert len(used) == (2 if game == "breakthrough" else 8)


@pytest.mark.parametrize("game", GAMES)
def test_collate_serves_every_game(played, game):
    shards = sorted(map(str, played[game].dataset.rglob("train-*.tar")))
    records = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert_same([loader.collate(records)], [whole(played[game].dataset)])


@pytest.mark.parametrize("game", GAMES)
def test_duplicates(played, game, tmp_path):
    (tmp_path / "twice").write_text(played[game].file.read_text() * 2)
    convert(tmp_path / "twice", tmp_path / "all", size=played[game].size)
    convert(tmp_path / "twice", tmp_path / "once", size=played[game].size, dedup="exact")

    def keys(path):
        b = whole(path, encoding="cells")
        columns = [
            b.inputs,
            *(c[:, None].long() for c in (b.to_play, b.move, b.outcome, b.has_outcome)),
            *(c[:, None].long() for c in b.extras.values()),
        ]
        return sorted(map(tuple, torch.cat(columns, 1).tolist()))

    assert keys(tmp_path / "once") == sorted(set(keys(tmp_path / "all")))


@pytest.mark.parametrize("name", ["othello", "breakthrough"])
def test_outcomes(name, tmp_path):
    for seed in range(4):
        moves, _, won = oracles.spiel_game(name, seed=seed)
        text = "".join(moves) if name == "othello" else oracles.as_pgn(moves, "*")
        (tmp_path / "game").write_text(text)
        convert(tmp_path / "game", tmp_path / str(seed))
        batch = whole(tmp_path / str(seed))
        assert batch.has_outcome.all()
        assert torch.equal(batch.outcome, won * batch.to_play.float())


def members(folder, ending):
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() == ending:
            yield file.name, file.read_bytes()
        elif file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                yield from ((n, archive.read(n)) for n in archive.namelist() if n.endswith(ending))
        elif file.name.endswith(".tar.gz"):
            with tarfile.open(file) as archive:
                wanted = (m for m in archive if m.name.lower().endswith(ending))
                yield from ((m.name, archive.extractfile(m).read()) for m in wanted)


def test_real_go(real_data, tmp_path):
    folder, by_size = real_data / "records/go", defaultdict(Counter)
    for _, data in members(folder, ".sgf"):
        if b"<html" in data:  # A server's error page, saved as a game.
            continue
        # sgfmill cannot read two-byte characters that end in a backslash or a bracket.
        data = data.decode("shift_jis").encode() if b"CA[Shift_JIS]" in data else data
        for game in filter(None, oracles.go_games(data)):
            by_size[round((len(game[0][0]) // 8) ** 0.5)].update(expected([game]))
    assert by_size.keys() == {9, 19}
    for size, samples in by_size.items():
        (warning,) = convert(folder, tmp_path / str(size), size=size).warnings
        assert "HTML page" in warning
        assert stored(tmp_path / str(size)) == samples


@pytest.mark.parametrize("size", [15, 20])
def test_real_gomocup(real_data, tmp_path, size):
    """Every game against plain Python, and every STEP-th against OpenSpiel too."""
    folder, samples, illegal = real_data / "records/gomoku", Counter(), 0
    for number, (_, data) in enumerate(members(folder, ".psq")):
        if data.startswith(b"Piskvorky %dx" % size):
            points = re.findall(rb"^(\d+),(\d+),-?\d+\s*$", data, re.MULTILINE)
            moves = [(int(x) - 1) * size + int(y) - 1 for x, y in points]
            board, seen, game = np.zeros((size, size), np.int8), [], []
            for turn, move in enumerate(moves):
                if move < 0 or board.flat[move]:
                    illegal += 1
                    break
                seen.append(board.tobytes())
                board.flat[move] = side = -1 if turn % 2 else 1
                game.append(oracles.sample(seen, side, move))
            assert number % STEP or game == oracles.gomoku_game(moves, size)
            samples.update(expected([game]))
    assert convert(folder, tmp_path, game="gomoku", size=size).rejected == illegal
    assert stored(tmp_path) == samples


def test_real_gomoku_sgf(real_data, tmp_path):
    folder = real_data / "records/gomoku/sgf_13x13_selfplay"
    games = [re.findall(rb";[BW]\[(..)\]", data) for _, data in members(folder, ".sgf")]
    games = [oracles.gomoku_game([(x - 97) * 13 + y - 97 for x, y in game], 13) for game in games]
    assert convert(folder, tmp_path, game="gomoku", max_bad=0).game == "gomoku"
    assert stored(tmp_path) == expected(games)


def test_real_othello(real_data, tmp_path):
    """All must convert; OpenSpiel replays every STEP-th."""
    folder, games = real_data / "records/othello", []
    for _, data in members(folder, ".wtb"):
        rows = (data[at + 8 : at + 68].rstrip(b"\0") for at in range(16, len(data), 68))
        games += [[f"{chr(96 + m % 10)}{m // 10}" for m in row] for row in rows]
    for _, data in members(folder, ".txt"):
        games += [re.findall("..", line) for line in data.decode().split()]
    sources = [folder / "wthor", folder / "transcripts"]
    assert convert(sources, tmp_path / "all", max_bad=0).rows_read == sum(map(len, games))
    replayed = expected(oracles.spiel_game("othello", moves)[1] for moves in games[::STEP])
    found = stored(tmp_path / "all")
    assert all(found[sample] >= count for sample, count in replayed.items())

    for name in ("wthor/WTH_1985.wtb", "pgn/WTH_1985.pgn"):
        convert(folder / name, tmp_path / name[-3:], max_bad=0)
    assert_same(*([whole(tmp_path / form, encoding="cells")] for form in ("wtb", "pgn")))


def test_real_breakthrough(real_data, tmp_path):
    folder = real_data / "records/breakthrough"
    texts = [data.decode("latin-1") for _, data in members(folder / "littlegolem", ".txt")]
    games = [re.findall(r"[a-h]\d[-x][a-h]\d", g) for text in texts for g in text.split("[Event")]
    games = [[move.replace("x", "-") for move in game] for game in games if game]
    assert convert(folder, tmp_path, max_bad=0).rows_read == sum(map(len, games))
    assert expected(oracles.spiel_game("breakthrough", g)[1] for g in games[::STEP]) <= stored(
        tmp_path
    )
