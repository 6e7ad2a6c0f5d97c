"""--extras, against what plain Python makes of the same records."""

from collections import Counter

import pytest
import torch

import loader
from loader.cli import main
from tests.helpers import convert, files, small_shards, whole

GO = """(;GM[1]SZ[9]BR[3d]WR[2k]KM[6.5];B[aa];W[bb];B[cc])
(;GM[1]SZ[9]BR[1p];B[ee];W[ff])
(;GM[1]SZ[9]BR[1p];B[ee];W[ff])
"""


@pytest.fixture
def go(tmp_path):
    (tmp_path / "a.sgf").write_text(GO)
    return tmp_path / "a.sgf"


def rows(path, *names):
    """For each position, its label and these extras, with None where one is unknown."""
    batch = whole(path)
    columns = [[loader.cell_name(move, 9) for move in batch.move]]
    for name in names:
        values, is_known = batch.extras[name], batch.extras[f"has_{name}"]
        assert not values[~is_known].any()
        columns.append([v if k else None for v, k in zip(values.tolist(), is_known, strict=True)])
    return Counter(zip(*columns, strict=True))


def test_numbers_from_files_and_datasets(go, tmp_path):
    convert(go, tmp_path / "plain")
    extras = "ply, rank, twice=2*komi, early=ply in (0, 1), share=1/ply"
    for number, source in enumerate((go, tmp_path / "plain")):
        summary = convert(source, out := tmp_path / str(number), extras=extras)
        assert rows(out, "ply", "rank", "twice", "early", "share") == {
            ("a1", 0, 3, 13, True, None): 1,
            ("b2", 1, -1, 13, True, 1): 1,
            ("c3", 2, 3, 13, False, 0.5): 1,
            ("e5", 0, 10, None, True, None): 2,
            ("f6", 1, None, None, True, 1): 2,
        }
        assert "positions whose extra rank is unknown, and so 0: 2" in summary.notes
    dtypes = [whole(out).extras[name].dtype for name in ("ply", "rank", "twice", "early")]
    assert dtypes == [torch.int64, torch.int64, torch.float32, torch.bool]
    assert convert(out, tmp_path / "again", where="rank >= '3d' and ply").positions == {"train": 1}


def test_every_spelling_gives_one_dataset(go, tmp_path):
    main(["convert", str(go), str(tmp_path / "a"), "--workers=0", "--extras=ply,x= ply+1"])
    convert(go, tmp_path / "b", extras=["x=ply + 1", "ply"])
    convert(go, tmp_path / "c", extras={"x": "ply + 1", "ply": "ply"})
    assert files(tmp_path / "a") == files(tmp_path / "b") == files(tmp_path / "c")
    with pytest.raises(loader.UsageError, match="--overwrite"):
        convert(go, tmp_path / "a", extras="ply,x=ply+2")


def test_each_game_has_a_number_of_its_own(go, tree_file, tmp_path):
    """Copies of a game, games with a gap in their lines, and datasets beside files."""
    lines = tree_file.read_text().splitlines()[:60]
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / tree_file.name).write_text("\n".join([*lines[:9], "", *lines[9:], ""]))
    (tmp_path / "games.txt").write_text("h8_h7_a1\nh8_h7_a1\nh8_h9_a1_a2\n")
    with small_shards(task=50, shard=40):
        convert([tmp_path / "two", tmp_path / "games.txt"], tmp_path / "stored")
        sources = [tmp_path / name for name in ("one", "two", "games.txt", "stored")]
        convert(sources, tmp_path / "out", extras="game", where="ply > 0")
    sizes = Counter(whole(tmp_path / "out").extras["game"].tolist())
    assert sorted(sizes.values()) == [2, 2, 2, 2, 3, 3, 60, 60, 60]
    convert(tmp_path / "games.txt", tmp_path / "more", extras="game")
    with pytest.raises(loader.UsageError, match="--extras game to number them anew"):
        convert([tmp_path / "out", tmp_path / "more"], tmp_path / "merged")
    convert([tmp_path / "out", tmp_path / "more"], tmp_path / "merged", extras="game")
    assert len(whole(tmp_path / "merged").extras["game"].unique()) == 9 + 3
    with loader.Writer(tmp_path / "own", "gomoku") as writer:
        writer.add_game([0], extras={"game": 7})
    with pytest.raises(loader.UsageError, match="stores an extra named game"):
        convert(tmp_path / "own", tmp_path / "again", extras="game")
    first = min(sizes)
    chosen = convert(tmp_path / "out", tmp_path / "again", where=f"game == {first}")
    assert chosen.positions == {"train": sizes[first]}


def test_duplicates_may_differ_in_facts_of_the_record(go, tmp_path):
    summary = convert(go, tmp_path / "out", extras="game,rank", dedup="exact")
    assert summary.duplicates_removed == 2


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ("plies", "unknown name plies"),
        ("x=x+1", "unknown name x"),
        ("ply+1", "needs a name"),
        ("x=ply,x=stones", "two meanings"),
        ("depth=ply", "taken.*my_depth=ply"),
        ("ply=stones", "taken"),
        ("has_x=ply", "taken"),
        ("who=player", "is text"),
        ("x=game%2", "cannot calculate with game"),
        ("x=ply*123456789.0", "would round.*//1"),
        ("x=3", "same everywhere"),
        (3, "must look like"),
    ],
)
def test_mistakes(go, tmp_path, extras, message):
    with pytest.raises(loader.UsageError, match=message):
        convert(go, tmp_path / "out", extras=extras)
    assert not (tmp_path / "out").exists()


def test_the_state_of_chess_cannot_be_replaced(chess_games, tmp_path):
    with pytest.raises(loader.UsageError, match="taken"):
        convert(chess_games, tmp_path / "out", extras="castling=ply")


@pytest.mark.parametrize(
    "options", [{"extras": "mate"}, {"extras": "mate_in=mate"}, {"where": "mate > 0"}]
)
def test_a_name_cannot_mean_a_tables_column_and_our_own(tmp_path, options):
    """Black mates in both. Lichess's tables have that for White, and our column for the mover."""
    (tmp_path / "in").mkdir()
    fen = "rnbqkbnr/pppp1ppp/8/4p3/6P1/5P2/PPPPP2P/RNBQKBNR b KQkq - 0 2"
    (tmp_path / "in/evals.csv").write_text(f"fen,move,mate\n{fen},d8h4,-1\n")
    (tmp_path / "in/game.pgn").write_text("1. f3 e5 2. g4 {[%eval #-1]} Qh4# 0-1\n")
    with pytest.raises(loader.UsageError, match="--columns my_mate=mate"):
        convert(tmp_path / "in", tmp_path / "out", **options)
    apart = {"columns": "my_mate=mate", "extras": "my_mate", "where": "my_mate < 0 or mate > 0"}
    convert(tmp_path / "in", tmp_path / "out", **apart)
    batch = whole(tmp_path / "out")
    found = batch.mate[batch.has_mate].tolist(), batch.my_mate[batch.has_my_mate].tolist()
    assert (found, len(batch.move)) == (([1], [-1]), 2)


def test_a_name_may_be_shared_where_it_has_no_sign_or_the_user_says_so(tmp_path):
    (tmp_path / "in").mkdir()
    fen = "rnbqkbnr/pppp1ppp/8/4p3/6P1/5P2/PPPPP2P/RNBQKBNR b KQkq - 0 2"
    (tmp_path / "in/evals.csv").write_text(f"fen,move,elo,movers,eval\n{fen},d8h4,1600,1,\n")
    moves = "1. f3 {[%eval -0.5]} e5 2. g4 {[%eval #-1]} Qh4# 0-1"
    (tmp_path / "in/game.pgn").write_text(f'[BlackElo "1700"]\n\n{moves}\n')
    where = "elo >= 1500 and (mate > 0 or eval > 0)"
    summary = convert(tmp_path / "in", tmp_path / "out", columns="mate=movers", where=where)
    assert summary.positions["train"] == 3
