"""--where on values that some records do not state."""

import itertools
import random

import numpy as np
import pytest

import loader
from loader.cli import main
from tests.helpers import convert, small_shards, whole
from tests.own_games import write

STATED = {"a": (None, 0, 2), "b": (None, 0.0, 1.5), "komi": (None, 0, 6.5), "won": (None, True)}
ROWS = [dict(zip(STATED, row, strict=True)) for row in itertools.product(*STATED.values())]
# Each in our language and in SQL.
ATOMS = [
    ("a", "a != 0"),
    ("a < 1", "a < 1"),
    ("a != b", "a != b"),
    ("0 <= a < komi", "0 <= a and a < komi"),
    ("b in (0, 1.5)", "b in (0, 1.5)"),
    ("a not in (2, komi)", "a not in (2, komi)"),
    ("0 in (a, b)", "0 in (a, b)"),
    ("has_komi", "komi is not null"),
    ("has_a == 0", "a is null"),
    ("won", "coalesce(won, false)"),
    ("abs(a - komi) < 3", "abs(a - komi) < 3"),
    ("b / a > 0.5", "b / nullif(a, 0) > 0.5"),
    ("-a * 3 % 4 + a // 2", "(4 - a * 3 % 4) % 4 + a // 2 != 0"),
]


def condition(draw, depth):
    if not depth:
        return draw.choice(ATOMS)
    form = draw.choice(["({}) and ({})", "({}) or ({})", "not (({}) and ({}))", "not ({}) or ({})"])
    sides = zip(condition(draw, depth - 1), condition(draw, depth - 1), strict=True)
    return tuple(form.format(*pair) for pair in sides)


def kept_moves(source, dest, where):
    summary = convert(source, dest, where=where)
    return sorted(whole(dest).move.tolist()), summary


@pytest.mark.slow
def test_conditions_agree_with_sql(tmp_path):
    sql = pytest.importorskip("duckdb").connect()
    sql.execute("create table rows (move int, a int, b double, komi double, won bool)")
    sql.executemany(
        "insert into rows values (?, ?, ?, ?, ?)",
        [(move, *row.values()) for move, row in enumerate(ROWS)],
    )
    games = [
        {"moves": [move], "extras": {name: v for name, v in row.items() if v is not None}}
        for move, row in enumerate(ROWS)
    ]
    # Some commits lack a column, and others have it with a flag.
    write(tmp_path / "run", "go", games[:1], size=9)
    write(tmp_path / "run", "go", games[1:], size=9, flush_positions=14)
    draw = random.Random(0)
    conditions = [(f"not ({ours})", f"not ({theirs})") for ours, theirs in ATOMS]
    conditions += [condition(draw, 2) for _ in range(8)]
    for number, (ours, theirs) in enumerate(conditions):
        answers = sql.execute(f"select move, {theirs} from rows order by move").fetchall()
        wanted = [move for move, answer in answers if answer]
        if not wanted:
            with pytest.raises(loader.UsageError, match="keeps none"):
                convert(tmp_path / "run", tmp_path / str(number), where=ours)
            continue
        kept, summary = kept_moves(tmp_path / "run", tmp_path / str(number), ours)
        assert kept == wanted, ours
        unknown = sum(answer is None for _, answer in answers)
        assert summary.counts.get("left_out_unknown", 0) == unknown, ours


RECORDS = {
    "go.sgf": "(;GM[1]SZ[9]PB[Ann]BR[3d]KM[0]RE[B+2.5];B[aa])(;GM[1]SZ[9]BR[2100]RE[0];B[ab])"
    "(;GM[1]SZ[9];B[ac])",
    "gomoku.sgf": "(;GM[4]SZ[15]RU[Renju];B[aa])(;GM[4]SZ[15]RU[Standard];B[ab])"
    "(;GM[4]SZ[15];B[ac])",
}


@pytest.mark.parametrize(
    ("file", "where", "kept", "missing"),
    [
        ("go.sgf", "outcome <= 0", [1], {"outcome": 1}),
        ("go.sgf", "not komi", [0], {"komi": 2}),
        ("go.sgf", "score != 1 and komi < 1", [0], {"komi": 2, "score": 1}),
        ("go.sgf", "not rank < '1d'", [0], {"rank": 2}),
        ("go.sgf", "not rating < 2000", [1], {"rating": 2}),
        ("go.sgf", "player != 'Bo'", [0], {"player": 2}),
        ("go.sgf", "'B' not in player", [0], {"player": 2}),
        ("go.sgf", "not has_player and not has_rank and has_rating and has_ply", [1], {}),
        ("go.sgf", "(komi < 1 or ply == 0) and outcome >= 0", [0, 1], {"outcome": 1}),
        ("gomoku.sgf", "rule != 'renju'", [1], {"rule": 1}),
        ("gomoku.sgf", "not has_rule", [2], {}),
    ],
)
def test_each_way_of_saying_unknown(tmp_path, file, where, kept, missing):
    (tmp_path / file).write_text(RECORDS[file])
    convert(tmp_path / file, tmp_path / "all")
    for number, source in enumerate((tmp_path / file, tmp_path / "all")):
        found, summary = kept_moves(source, tmp_path / str(number), where)
        counts = {name: n for name, n in summary.counts.items() if name.startswith("left_out")}
        wanted = {f"left_out_without_{name}": count for name, count in missing.items()}
        if missing:
            wanted["left_out_unknown"] = max(missing.values())
        assert (found, counts) == (kept, wanted | {"left_out_by_where": 3 - len(kept)})
        assert (summary.left_out, summary.warnings) == (3 - len(kept), [])


def test_what_is_missing_but_known(tmp_path):
    games = [{"moves": [0]}, {"moves": [1], "weight": [3], "extras": {"opening": True}}]
    write(tmp_path / "run", "gomoku", games, flush_positions=1)
    assert kept_moves(tmp_path / "run", tmp_path / "a", "weight < 2 and not opening")[0] == [0]


def test_an_unfinished_game_of_othello_has_no_disc_difference(tmp_path):
    wipeout = "e6 f4 e3 f6 g5 d6 e7 f5 c5"
    games = [{"moves": "d3"}, {"moves": "d3", "outcome": 1}, {"moves": wipeout}]
    write(tmp_path / "run", "othello", games)
    summary = convert(tmp_path / "run", tmp_path / "a", where="disc_difference != 1")
    assert summary.positions == {"train": 9}
    assert summary.counts["left_out_without_disc_difference"] == 2


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("rule == 'unknown'", "not has_rule"),
        ("player == ''", "not has_player"),
        ("rank > '1d'", "keeps none of the 3 positions.*3 lack rank"),
    ],
)
def test_errors_point_to_what_is_unknown(tmp_path, where, said):
    (tmp_path / "a.sgf").write_text(RECORDS["gomoku.sgf"])
    with pytest.raises(loader.UsageError, match=said):
        convert(tmp_path / "a.sgf", tmp_path / "out", where=where)


def test_real_evaluations(real_data, tmp_path, capsys):
    file, where = real_data / "records/chess/lichess_2025-05.pgn", "-1 < eval < 1"
    convert(file, tmp_path / "all")
    extras = whole(tmp_path / "all", encoding="boards").extras
    known, evals = extras["has_eval"].numpy(), extras["eval"].numpy()
    wanted = np.sort(evals[known & (abs(evals) < 1)])
    with small_shards(block=8192, shard=10**6, task=8000):
        in_small_tasks = convert(file, tmp_path / "a", where=where)
    of_dataset = convert(tmp_path / "all", tmp_path / "b", where=where)
    for name, summary in (("a", in_small_tasks), ("b", of_dataset)):
        assert np.array_equal(np.sort(whole(tmp_path / name).extras["eval"]), wanted)
        assert summary.counts["left_out_without_eval"] == (~known).sum() > len(wanted) > 0
    main(["info", str(tmp_path / "a")])
    said = f"{(~known).sum():,} lack eval"
    assert said in str(of_dataset) and said in capsys.readouterr().out
