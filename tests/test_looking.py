"""info, show and the Parquet export."""

import json

import duckdb
import matplotlib.image
import numpy as np
import pandas
import pytest

import loader
from loader.cli import main
from loader.dataset.split import Split
from tests.helpers import ROWS, convert, whole

GAMES = ["gomoku", "go", "othello", "breakthrough"]


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr().out

    return command


def test_show(tmp_path, run):
    (tmp_path / "rows").write_text("h8_h7_a1_o15:j11\n")
    convert(tmp_path / "rows", tmp_path / "out")
    lines = run("show", tmp_path / "out", 0).splitlines()
    assert lines[0] == "train 0: Black to play, label j11"
    cells = {
        f"{letter}{row.split()[0]}": cell
        for row in lines[2:17]
        for letter, cell in zip(lines[1].split(), row.split()[1:-1], strict=True)
        if cell != "."
    }
    assert cells == {"h8": "X1", "h7": "O2", "a1": "X3", "o15": "O4", "j11": "*"}
    run("show", tmp_path / "out", 1, code=2)


def test_show_finds_a_batchs_index_in_one_read(dataset, run, monkeypatch):
    batch = next(iter(loader.Feed(dataset, 3)))
    read, real = [], Split.read_block
    monkeypatch.setattr(Split, "read_block", lambda self, b: read.append(b) or real(self, b))
    for index, move in zip(batch.index.tolist(), batch.move.tolist(), strict=True):
        assert f"label {loader.cell_name(move)}\n" in run("show", dataset, index)
    assert len(read) == 3


def test_info_counts_stones(dataset, games, run):
    stones = [len(moves) for moves, _ in games]
    expected = {"min": min(stones), "mean": np.mean(stones), "max": max(stones), "sampled": ROWS}
    assert json.loads(run("info", dataset, "--json"))["stones"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
def test_pictures(played, game, tmp_path, run):
    assert "held out" in run("info", played[game].dataset, "--png", tmp_path / "info.png")
    run("show", played[game].dataset, 5, "--split", "val", "--png", tmp_path / "show.png")
    for name in ("info.png", "show.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.1


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("out", ["folder", "one.parquet"])
def test_parquet(played, game, out, tmp_path, run):
    run("export", played[game].dataset, tmp_path / out, "--format", "parquet")
    table = pandas.read_parquet(tmp_path / out)
    for split, rows in table.groupby("split"):
        batch, rows = (
            whole(played[game].dataset, split=split, encoding="boards"),
            rows.sort_values("index"),
        )
        assert b"".join(rows["history"]) == batch.inputs.numpy().tobytes()
        assert np.array_equal(np.stack(rows["board"]), batch.inputs[:, 0].flatten(1))
        assert np.array_equal(rows["outcome"].notna(), batch.has_outcome)
        for name, values in {"move": batch.move, "to_play": batch.to_play, **batch.extras}.items():
            assert np.array_equal(rows[name].fillna(0), values)
        if game == "go":
            assert np.array_equal(rows["komi"].notna(), batch.has_komi)
        if game == "gomoku":
            assert rows["rule"].isna().all()
        if game == "breakthrough":
            cells = zip(rows["move_from"], rows["move_to"], strict=True)
            names = ["-".join(loader.cell_name(cell, 8) for cell in pair) for pair in cells]
            assert names == rows["move_name"].tolist()
    pattern = tmp_path / (f"{out}/*.parquet" if out == "folder" else out)
    counted = duckdb.sql(f"select count(*), count(distinct split) from '{pattern}'").fetchall()[0]
    assert counted == (sum(map(len, played[game].games)), 2)
    run("export", played[game].dataset, tmp_path / out, "--format", "parquet", code=2)


def test_a_failed_export_leaves_nothing(copy, tmp_path, run):
    sorted(copy.rglob("*.tar"))[-1].write_bytes(b"")
    for out, form in (("a", "webdataset"), ("b.parquet", "parquet")):
        run("export", copy, tmp_path / out, "--format", form, code=3)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
