"""Looking positions up, tracing them, and making datasets from datasets."""

import json
import pickle
import re
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch

import loader
from loader.cli import main
from loader.dataset.split import Split
from tests import reference
from tests.helpers import ROOT, ROWS, assert_same, convert, files, samples, small_shards, whole

V1 = ROOT / "tests/fixtures/v1"
GAMES = """(;GM[1]SZ[9]PB[Ann]BR[3d]PW[李]WR[9段]KM[6.5]RE[B+R];B[aa];W[bb];B[cc];W[dd])

(;GM[1]SZ[9]PB[Bo]BR[2k]PW[Ann]WR[2104?]RE[W+R];B[ee]
;W[ff];B[gg])
(;GM[1]SZ[9];B[hh];W[ii])
"""


@pytest.fixture
def go(tmp_path):
    (tmp_path / "a.sgf").write_text(GAMES)
    convert(tmp_path / "a.sgf", tmp_path / "go")
    return tmp_path / "go"


def traced(path):
    """Every position with its split and its source."""
    found = Counter()
    for split in loader.Feed(path, 1).splits:
        data = loader.Dataset(path, split, encoding="boards")
        batch = data[:]
        rows = zip(
            batch.inputs.numpy(), batch.move.tolist(), batch.extras["rule"].tolist(), strict=True
        )
        found.update(
            (split, b.tobytes(), *rest, data.source(i)) for i, (b, *rest) in enumerate(rows)
        )
    return found


@pytest.fixture(scope="module")
def small(corpus, tmp_path_factory):
    """Some files of the corpus, and their dataset, with a holdout."""
    folder = tmp_path_factory.mktemp("small")
    data = [f for f in sorted(corpus.rglob("*.board2action.txt")) if f.stat().st_size < 20_000]
    with small_shards(shard=300):
        convert(data, folder, holdout=0.3)
    return data, folder


def test_positions_come_as_asked_and_each_block_is_read_once(dataset, monkeypatch):
    data, everything = loader.Dataset(dataset, legal=True), whole(dataset, legal=True)
    read, real = [], Split.read_block
    monkeypatch.setattr(Split, "read_block", lambda self, b: read.append(b) or real(self, b))
    wanted = [5999, 3, 777, 3, 49, -1]
    assert_same([data[wanted]], [everything[wanted]])
    assert len(read) == len(set(read)) == 3
    for index in (
        7,
        torch.tensor([9, 8]),
        np.int32(4),
        slice(10, 90, 7),
        everything.move == 112,
        [],
    ):
        assert_same([data[index]], [everything[index]])
    assert_same([pickle.loads(pickle.dumps(data))[1]], [everything[1]])
    assert len(data) == ROWS
    with pytest.raises(IndexError, match="positions 0 to 5999"):
        data[ROWS]
    with pytest.raises(loader.UsageError, match="whole numbers"):
        data[1.5]


def test_it_shows_itself(dataset, tmp_path):
    data = loader.Dataset(shutil.copytree(dataset, tmp_path / "<b>"))
    assert all(fact in repr(data) for fact in ("gomoku 15×15", "6,000", "(17, 15, 15)", "rule"))
    assert "&lt;b&gt;" in data._repr_html_()


def test_shards_leave_out_those_of_an_interrupted_overwrite(copy):
    (build,) = (folder for folder in copy.iterdir() if folder.is_dir())
    shutil.copytree(build, copy / ("0" * 16))
    assert loader.Dataset(copy).shards == sorted(map(str, build.glob("*.tar")))


def test_every_row_is_traced_to_its_line(tree_file, tmp_path):
    lines = tree_file.read_text().splitlines()
    untidy = ["a title", *lines[:5], "", "h8:a1", *lines[5:]]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"in/{tree_file.name}", "\r\n".join(untidy))
    with small_shards(shard=100):
        convert([tmp_path / "a.zip", tree_file], tmp_path / "out", max_bad=1)
    data, seen = loader.Dataset(tmp_path / "out", encoding="cells"), set()
    texts = {f"a.zip/in/{tree_file.name}": untidy, tree_file.name: lines}
    for index, (cells, move) in enumerate(zip(data[:].inputs, data[:].move, strict=True)):
        source = data.source(index)
        black, white = (set(np.flatnonzero(cells == colour)) for colour in (0, 1))
        assert reference.decode(texts[source.file][source.line - 1]) == (black, white, move)
        assert source.ply == len(black | white)
        seen.add(source)
    assert len(seen) == 2 * len(lines)


def test_games_are_traced_to_their_players(go, capsys):
    data = loader.Dataset(go)
    found = {loader.cell_name(data[i].move[0], 9): data.source(i) for i in range(len(data))}
    facts = {name: (s.line, s.ply, s.black, s.white, s.white_rank) for name, s in found.items()}
    assert facts["d4"] == (1, 3, "Ann", "李", "9段")
    assert facts["g7"] == (3, 2, "Bo", "Ann", "2104?")
    assert facts["h8"] == (5, 0, None, None, None)
    main(["show", str(go), "0"])
    assert f"source: {data.source(0)}" in capsys.readouterr().out


def test_sources_are_small_and_the_feed_does_not_read_them(copy, dataset):
    beside = files(copy, sources=True).keys() - files(copy).keys()
    assert 0 < sum((copy / name).stat().st_size for name in beside) <= 6 * ROWS
    for name in beside:
        (copy / name).write_bytes(b"damaged")
    assert_same(loader.Feed(copy, 999), loader.Feed(dataset, 999))
    with pytest.raises(loader.DataError, match="damaged"):
        loader.Dataset(copy).source(0)
    assert main(["verify", str(copy)]) == 3


def test_a_dataset_of_the_first_release_has_no_sources(tmp_path, capsys):
    with pytest.raises(loader.UsageError, match="has no sources"):
        loader.Dataset(V1 / "go").source(0)
    main(["show", str(V1 / "go"), "0"])
    assert "none is recorded" in capsys.readouterr().out
    for options, remedy in (
        ({"holdout": 0.5}, "--holdout-by position"),
        ({"where": "ply > 1"}, "ply"),
    ):
        with pytest.raises(loader.UsageError, match=remedy):
            convert(V1 / "go", tmp_path / "out", **options)
    convert([V1 / "go", V1 / "go.sgf"], tmp_path / "both")
    main(["info", str(tmp_path / "both"), "--json"])
    half = len(loader.Dataset(V1 / "go"))
    by_source = json.loads(capsys.readouterr().out)["by_source"]
    assert by_source == {"not recorded": half, "go.sgf": half}


def test_info_breaks_positions_down(tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "cup.zip", "w") as archive:
        archive.writestr("a/b.sgf", "(;GM[4]RU[Renju]RE[W+];B[hh];W[aa];B[bb])")
    (tmp_path / "a.txt").write_text("h8_h7\n")
    convert(tmp_path, tmp_path / "out")
    main(["info", str(tmp_path / "out"), "--json"])
    info = json.loads(capsys.readouterr().out)
    assert info["by_outcome"] == {"win": 1, "loss": 2, "unknown": 2}
    assert info["by_rule"] == {"renju": 3, "unknown": 2}
    assert info["by_source"] == {f"{tmp_path.name}/cup.zip": 3, tmp_path.name: 2}
    main(["info", str(tmp_path / "out")])
    assert "renju 60.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("outcome > 0 and ply >= 1", "c3 f6"),
        ("not has_outcome or 1 < stones <= 2", "c3 g7 h8 i9"),
        ("to_play == 'white' and ply not in (1,)", "d4"),
        ("player == 'Ann'", "a1 c3 f6"),
        ("player in ['Bo', '李'] and to_play == -1", "b2 d4"),
        ("'n' in player and komi == 6.5", "a1 c3"),
        ("rank >= '1d'", "a1 b2 c3 d4"),
        ("rank != '3d'", "b2 d4 e5 g7"),
        ("rating > 2000 or not has_player", "f6 h8 i9"),
    ],
)
def test_where_for_files_and_datasets(go, tmp_path, where, kept):
    for number, source in enumerate((tmp_path / "a.sgf", go)):
        summary = convert(source, tmp_path / str(number), where=where)
        data = loader.Dataset(tmp_path / str(number))
        assert " ".join(sorted(loader.cell_name(move, 9) for move in data[:].move)) == kept
        assert (summary.rows_read, summary.left_out) == (9, 9 - len(data))
        stones = data[:].inputs[:, :2].sum((1, 2, 3)).tolist()
        assert [data.source(i).ply for i in range(len(data))] == stones


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("plies > 3", "unknown name plies.*ply, stones.*komi"),
        ("rule == 1", "unknown name rule"),
        ("player == Ann", "in quotes"),
        ("ply = 3", "=="),
        ("ply ** 2 > stones", "not allowed"),
        ("player + 1 > 0", "is text"),
        ("player == 'Ann' or 'Bo'", "not a condition"),
        ("player > 'A'", "compare texts by"),
        ("player == 3", "a text with a number"),
        ("ply in stones", "needs a text, or a list"),
        ("ply * 9_000_000_000 * 9_000_000_000 > 0", "beyond the limit"),
        ("tag(Event) == 'a'", "not allowed"),
        ("game < 3", "--extras game"),
        ("__import__('os').system('true')", "not a condition"),
        ("ply.real > 0", "not allowed"),
        ("ply > '3'", "a number"),
        ("ply and 1 == 1", "not a condition"),
        ("(" * 4000 + "ply" + ")" * 4000, "cannot be parsed"),
        ("ply > 100", "keeps none"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_where(go, tmp_path, where, message):
    with pytest.raises(loader.UsageError, match=message):
        convert(go, tmp_path / "out", where=where)
    assert not (tmp_path / "out").exists()


def test_a_fraction_is_fixed_and_the_sums_add_up(corpus, tmp_path):
    options = {"where": "stones > 8", "dedup": "exact", "holdout": 0.2}
    with small_shards(task=300):
        summary = convert(corpus, tmp_path / "a", fraction=0.5, **options)
    with small_shards(task=10**6):
        convert(corpus, tmp_path / "again", fraction=0.5, **options)
    assert files(tmp_path / "a", sources=True) == files(tmp_path / "again", sources=True)
    by_where, by_fraction = (summary.counts[f"left_out_by_{n}"] for n in ("where", "fraction"))
    assert by_fraction / (ROWS - by_where) == pytest.approx(0.5, abs=0.04)
    assert sum(summary.positions.values()) + summary.duplicates_removed + summary.left_out == ROWS
    assert f"{by_where:,} by --where, {by_fraction:,} by --fraction" in str(summary)
    convert(corpus, tmp_path / "less", fraction=0.2, seed=1, where="stones > 8")
    convert(corpus, tmp_path / "more", fraction=0.5, where="stones > 8")
    assert samples(tmp_path / "less") < samples(tmp_path / "more")


def test_merging_keeps_history_extras_sources_and_splits(small, tmp_path):
    (tmp_path / "a.psq").write_text(
        "Piskvorky 15x15, 1:1, 0\n8,8,0\n9,9,5\nA.zip\nB.zip\n-1\n1,Renju\n"
    )
    convert(tmp_path / "a.psq", tmp_path / "cup")
    with small_shards(task=200):
        convert([small[1], tmp_path / "cup", tmp_path / "a.psq"], tmp_path / "all", seed=3)
    cup = traced(tmp_path / "cup")
    assert traced(tmp_path / "all") == traced(small[1]) + cup + cup
    assert {(s.line, s.black, s.white) for *_, s in cup} == {(2, "A", "B"), (3, "A", "B")}
    assert whole(tmp_path / "all").extras["has_opening"].sum() == 4


@pytest.mark.parametrize("options", [{"dedup": "symmetry"}, {"fraction": 0.5}], ids=str)
def test_a_held_out_position_stays_held_out(small, tmp_path, options):
    convert(small[1], tmp_path, **options)
    kept = traced(tmp_path)
    assert kept <= traced(small[1])
    assert {split for split, *_ in kept} == {"train", "val"}


@pytest.mark.parametrize("by", ["game", "position"])
def test_a_new_holdout_is_that_of_the_files(small, tmp_path, by):
    convert(small[0], tmp_path / "files", holdout=0.5, holdout_by=by)
    convert(small[1], tmp_path / "dataset", holdout=0.5, holdout_by=by)
    assert traced(tmp_path / "files") == traced(tmp_path / "dataset")


def test_a_dataset_cannot_be_its_own_source(copy):
    with pytest.raises(loader.UsageError, match="both a source and the destination"):
        convert(copy, copy, fraction=0.5, overwrite=True)


@pytest.mark.parametrize("name", ["policy", "policy_moves", "policy_count", "cells", "board"])
def test_where_refuses_a_column_that_is_not_one_number(tmp_path, name):
    with loader.Writer(tmp_path / "run", "go", 9) as writer:
        writer.add_game([0, 1, 2], policy=[{5: 1, 6: 1}] * 3)
    with pytest.raises(loader.UsageError, match=f"unknown name {name}"):
        convert(tmp_path / "run", tmp_path / "out", where=f"{name} > 0")


def test_mistakes_are_named_by_their_cause(played, tmp_path):
    with pytest.raises(loader.UsageError, match="a rank such as '5k'"):
        convert(played["go"].file, tmp_path / "out", where="rank >= 5")
    (tmp_path / "page.sgf").write_text("<!DOCTYPE html><html></html>")
    with pytest.raises(loader.DataError, match="left out by --game"):
        convert([played["go"].file, tmp_path / "page.sgf"], tmp_path / "out", game="gomoku")
    loader.Writer(tmp_path / "empty", "go").close()
    with pytest.raises(IndexError, match="has no positions"):
        loader.Dataset(tmp_path / "empty")[:]


@pytest.mark.parametrize("rank", ["5dxyz", "5d 3k", "0d", "10d", "99k", "p5k", "5d?"])
def test_where_refuses_what_is_no_rank(go, tmp_path, rank):
    with pytest.raises(loader.UsageError, match="a rank such as '5k'"):
        convert(go, tmp_path / "out", where=f"rank >= '{rank}'")


def test_where_takes_ranks_as_people_write_them(go, tmp_path):
    where = "rank >= '3 Dan' or rank == '9段' or rank < '30k'"
    assert convert(go, tmp_path / "out", where=where).positions == {"train": 4}


def test_where_counts_a_column_that_only_some_sources_have(go, tmp_path):
    with loader.Writer(tmp_path / "run", "go", 9) as writer:
        writer.add_game([0, 1], value=[-0.5, 0.5])
    summary = convert([go, tmp_path / "run"], tmp_path / "out", where="value < 0.1")
    assert (summary.positions, summary.counts["left_out_without_value"]) == ({"train": 1}, 9)


def test_a_holdout_far_from_what_was_asked_warns(tmp_path):
    """Fifty games of two moves, and one of two hundred, which tips whichever side it is on."""
    cells = [loader.cell_name(cell) for cell in range(225)]
    (tmp_path / "a.txt").write_text(
        "\n".join(["_".join(cells[:200]), *(f"{c}_o15" for c in cells[:50])])
    )
    (warning,) = convert(tmp_path / "a.txt", tmp_path / "a", holdout=0.4).warnings
    val = len(loader.Dataset(tmp_path / "a", "val"))
    assert re.search(f"{val} of 300 positions.*More games", warning)
    by_position = convert(tmp_path / "a.txt", tmp_path / "b", holdout=0.4, holdout_by="position")
    assert not by_position.warnings
