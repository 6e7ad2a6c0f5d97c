"""What must stay apart: the boards of `train` and `val`, unlike duplicates, and private paths."""

import random
import shutil
import zipfile
import zlib
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import loader
from tests import reference
from tests.helpers import ROOT, convert, small_shards, whole


def positions(path, split):
    """Each as its board, its side to move and its label."""
    batch = whole(path, split=split, encoding="boards")
    columns = batch.inputs[:, 0].numpy(), batch.to_play.tolist(), batch.move.tolist()
    return list(zip(*columns, strict=True))


def key(board, side, _=None):
    return min(image.tobytes() for image in reference.images(board)), side


def counted(samples):
    return Counter((board.tobytes(), side, move) for board, side, move in samples)


@pytest.fixture(scope="module")
def games():
    """Of Go, so that a board can have either side to move. Many openings are mirror images."""
    chance, corners = random.Random(0), [0, 4, 20, 24, 12]
    return [
        [chance.choice(corners), *[25] * chance.randrange(2), *chance.sample([6, 7, 8, 16, 18], 3)]
        for _ in range(80)
    ]


@pytest.fixture(scope="module")
def run(games, tmp_path_factory):
    """A Writer holds out the same games as a conversion, but whole."""
    with loader.Writer(path := tmp_path_factory.mktemp("run"), "go", 5, holdout=0.4) as writer:
        for moves in games:
            writer.add_game(moves)
    return path


def as_sgf(moves):
    points = ["" if move == 25 else "abcde"[move // 5] + "abcde"[move % 5] for move in moves]
    nodes = "".join(f";{'BW'[turn % 2]}[{point}]" for turn, point in enumerate(points))
    return f"(;GM[1]SZ[5]{nodes})"


@pytest.mark.parametrize("dedup", ["none", "exact"])
@pytest.mark.parametrize("source", ["files", "a dataset", "a dataset as it is split"])
def test_no_held_out_board_is_in_train(games, run, tmp_path, source, dedup):
    train, val = positions(run, "train"), positions(run, "val")
    in_train = {key(*each) for each in train}
    leaks = [each for each in val if key(*each) in in_train]
    assert 0 < len(leaks) < len(val)

    (tmp_path / "games").mkdir()
    for number, moves in enumerate(games):
        (tmp_path / f"games/{number}.sgf").write_text(as_sgf(moves))
    options = {} if source == "a dataset as it is split" else {"holdout": 0.4}
    with small_shards(task=60):
        path = tmp_path / "games" if source == "files" else run
        summary = convert(path, tmp_path / "out", dedup=dedup, **options)
    expected = {"train": counted(train + leaks), "val": counted(val) - counted(leaks)}
    for split, samples in expected.items():
        stored = counted(positions(tmp_path / "out", split))
        assert stored == (samples if dedup == "none" else Counter(samples.keys()))
    moved = len(leaks) if dedup == "none" else len(counted(leaks))
    assert f"{moved} from val to train" in str(summary)
    assert summary.counts["val_boards_mirrored_in_train"] == 0 < summary.counts["val_boards"]


@pytest.mark.parametrize(
    ("folder", "options"), [("gomoku", {"size": 15, "game": "gomoku"}), ("othello", {})]
)
def test_no_held_out_board_of_real_games_is_in_train(real_data, tmp_path, folder, options):
    source = real_data / "records" / folder
    convert(source, tmp_path, holdout=0.2, where="ply < 12", fraction=0.2, max_bad=1, **options)
    splits = [whole(tmp_path, split=split, encoding="boards") for split in ("train", "val")]
    train, val = ({(b.tobytes(), side) for b, side in boards_and_sides(each)} for each in splits)
    assert len(val) > 100
    assert not val & train


def boards_and_sides(batch):
    return zip(batch.inputs[:, 0].numpy(), batch.to_play.tolist(), strict=True)


def test_an_append_may_leave_a_split_empty(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{letter}1_h8\n" for letter in "abcdefgh"))
    options = {"holdout": 0.5, "where": "ply == 0"}
    with pytest.raises(loader.UsageError, match="Every held-out board also occurs in train"):
        convert(tmp_path / "a.txt", tmp_path / "a", **options)
    summary = convert(tmp_path / "a.txt", tmp_path / "a", append=True, **options)
    assert summary.positions == {"train": 8}


def pgn(tags="", comment=""):
    return f'[Event "a"]\n{tags}[Result "*"]\n\n1. e4 {{ {comment} }} e5 2. Nf3 *\n\n'


@pytest.mark.parametrize("dedup", ["exact", "symmetry"])
@pytest.mark.parametrize(
    ("name", "one", "other", "kept"),
    [
        ("a.sgf", "(;SZ[5]KM[0.5];B[aa])", "(;SZ[5]KM[6.5];B[aa])", 2),
        ("a.sgf", "(;SZ[5]KM[0.5];B[aa])", "(;SZ[5];B[aa])", 2),
        ("a.sgf", "(;SZ[5]RE[B+1];B[aa])", "(;SZ[5]RE[B+9];B[aa])", 2),
        ("a.sgf", "(;GM[4]RU[Renju];B[aa])", "(;GM[4]RU[Standard];B[aa])", 2),
        ("a.sgf", "(;SZ[5]KM[7]PB[Al]BR[1d];B[aa])", "(;SZ[5]KM[7]PB[Bo];B[aa])", 1),
        ("a.pgn", pgn(comment="[%eval 0.3]"), pgn(comment="[%eval 0.1]"), 4),
        ("a.pgn", pgn('[WhiteElo "1500"]\n[TimeControl "60+1"]\n', "[%clk 0:00:59]"), pgn(), 3),
    ],
    ids=["komi", "no komi", "score", "rule", "players", "eval", "ratings and clocks"],
)
def test_only_facts_about_players_may_differ_in_duplicates(tmp_path, dedup, name, one, other, kept):
    (tmp_path / name).write_text(one + other + one)
    assert convert(tmp_path / name, tmp_path / "out", dedup=dedup).positions == {"train": kept}


def test_final_discs_keep_othellos_positions_apart(played, tmp_path):
    def distinct(path):
        batch = loader.Dataset(path, encoding="boards")[:]
        columns = batch.to_play, batch.move, batch.extras["disc_difference"]
        boards = map(np.ndarray.tobytes, batch.inputs[:, 0].numpy())
        return set(zip(boards, *(each.tolist() for each in columns), strict=True))

    convert(played["othello"].file, tmp_path / "all")
    summary = convert(played["othello"].file, tmp_path / "distinct", dedup="exact")
    assert distinct(tmp_path / "distinct") == distinct(tmp_path / "all")
    assert summary.positions["train"] == len(distinct(tmp_path / "all")) < summary.rows_read


def stored_paths(path):
    data = loader.Dataset(path)
    return {data.source(index).file for index in data.indices}


def stored_text(path):
    """All that its files hold, unpacked."""
    unpack = {".bin": lambda file: zlib.decompress(file.read_bytes())}
    unpack[".parquet"] = lambda file: str(pq.read_table(file).to_pylist()).encode()
    found = (file for file in path.rglob("*") if file.is_file())
    return b"".join(unpack.get(file.suffix, type(file).read_bytes)(file) for file in found)


def test_stored_paths_start_at_the_source_that_was_named(tmp_path, monkeypatch):
    home = tmp_path / "private-name"
    for folder in ("2023/games", "2024/games/may", "here"):
        (home / folder).mkdir(parents=True)
        (home / folder / "a.txt").write_text("a1_a2\nh8_h8\n")
    (home / "b.txt").write_text("a1_a2\n")
    with zipfile.ZipFile(home / "c.zip", "w") as archive:
        archive.writestr("in/d.txt", "a1_a2\n")
    monkeypatch.chdir(home / "here")
    named = [home / "2023/games", f"{home}/2024/games/", ".", "../b.txt", home / "c.zip"]
    summary = convert(named, tmp_path / "out", max_bad=1)
    with_rejects = {"2023/games/a.txt", "2024/games/may/a.txt", "here/a.txt"}
    assert set(pq.read_table(summary.rejects_file)["file"].to_pylist()) == with_rejects
    convert(tmp_path / "out", tmp_path / "again")
    for path in (tmp_path / "out", tmp_path / "again"):
        assert stored_paths(path) == with_rejects | {"b.txt", "c.zip/in/d.txt"}
        assert b"private-name" not in stored_text(path)


def test_the_absolute_paths_of_an_older_dataset_are_not_passed_on(tmp_path):
    stored = ROOT / "tests/fixtures/v3/repeated"
    old = shutil.copytree(stored / "dedup", tmp_path / "old")
    assert stored_paths(old) == {"/data/copies.txt"}
    convert(old, tmp_path / "new")
    convert(stored / "copies.txt", old, dedup="exact", max_bad=1, overwrite=True)
    for path in (old, tmp_path / "new"):
        assert stored_paths(path) == {"copies.txt"}
        assert b"/data" not in stored_text(path)
