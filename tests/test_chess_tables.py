"""Chess in tables, from the guide's commands to batches and out again, against python-chess."""

import random
import re
import shlex
from collections import Counter

import chess
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import loader
from loader.cli import main
from tests.helpers import ROOT, convert, files, samples, small_shards, whole

ODD = ROOT / "tests/fixtures/odd-inputs/chess"


def played(seed, length=80):
    board, chance = chess.Board(), random.Random(seed)
    while len(board.move_stack) < length and not board.is_game_over():
        moves = list(board.legal_moves)
        special = [move for move in moves if board.is_castling(move) or board.is_en_passant(move)]
        board.push(chance.choice(special or moves))
    return board.move_stack


def positions(moves):
    board = chess.Board()
    for move in moves:
        yield board.copy(stack=False), move
        board.push(move)


GAMES = [played(seed) for seed in range(8)]


def exported(dataset):
    out = dataset.with_suffix(".parquet")
    assert main(["export", str(dataset), str(out), "--format=parquet"]) == 0
    return pq.read_table(out).to_pylist()


def labelled(dataset, *extras):
    rows = exported(dataset)
    return Counter((row["fen"].split()[0], row["move_name"], *map(row.get, extras)) for row in rows)


def test_an_export_has_python_chesss_fens_and_converts_back(tmp_path):
    with loader.Writer(tmp_path / "run", "chess") as writer:
        for moves in GAMES:
            writer.add_game(moves, policy=[{move: 1} for move in moves])
    rows = exported(tmp_path / "run")
    expected = [pair for moves in GAMES for pair in positions(moves)]
    assert any(board.has_legal_en_passant() for board, _ in expected)
    for row, (board, move) in zip(rows, expected, strict=True):
        assert (row["fen"], row["move_name"]) == (board.fen(en_passant="xfen"), move.uci())
        assert loader.cell_name(row["move_from"], 8) == move.uci()[:2]
        assert board.is_castling(move) or loader.cell_name(row["move_to"], 8) == move.uci()[2:4]

    summary = convert(tmp_path / "run.parquet", tmp_path / "back", extras="index_=index")
    assert summary.full_history == len(GAMES)  # Only the usual start has all its history.
    back = whole(tmp_path / "back", encoding="lc0", history=1, legal=True)
    first = whole(tmp_path / "run", encoding="lc0", history=1, legal=True)[back.index_]
    for name in ("move", "legal", "castling", "en_passant", "halfmove_clock"):
        assert torch.equal(getattr(back, name), getattr(first, name)), name
    assert torch.equal(back.inputs[:, :12], first.inputs[:, :12])


def test_moves_of_python_chess_in_live_games():
    games = [moves[:30] for moves in GAMES]
    named = [[move.uci() for move in moves] for moves in games]
    assert torch.equal(loader.encode_moves(games, "chess"), loader.encode_moves(named, "chess"))
    with pytest.raises(loader.UsageError, match=r"games\[0\]\[1\]"):
        loader.encode_moves([[GAMES[0][0], chess.Move.null()]], "chess")
    with pytest.raises(loader.UsageError):
        loader.encode_moves([[chess.Move.from_uci("a2a3")]], "breakthrough")


def test_the_guide_to_lichesss_tables(tmp_path, monkeypatch):
    """On synthetic tables with their columns."""
    monkeypatch.chdir(tmp_path)
    games, evals, puzzles, right = [], [], [], {"games": [], "evals": [], "puzzles": []}
    for number, moves in enumerate(GAMES):
        event, rating = ("Rated Blitz game", "Rated Bullet game")[number % 2], 1300 + 100 * number
        movetext = chess.Board().variation_san(moves[:20]) + " 1-0"
        games.append({"Event": event, "WhiteElo": rating, "BlackElo": rating, "movetext": movetext})
        steps = [(board.board_fen(), move.uci()) for board, move in positions(moves)]
        right["games"] += steps[:20] if number in (2, 4, 6) else []

        board, _ = list(positions(moves))[30]
        mate = {"cp": None, "mate": -2} if number == 3 else {"cp": 30 - number, "mate": None}
        for line in (moves[30:33], [min(set(board.legal_moves) - {moves[30]}, key=str)]):
            evals.append({"fen": board.epd(), "line": " ".join(map(str, line)), "depth": 9} | mate)
        right["evals"].append((*steps[30], mate["cp"], mate["mate"]))

        line = " ".join(map(str, moves[30:34]))
        puzzles.append({"PuzzleId": f"p{number}", "FEN": board.fen(), "Moves": line})
        puzzles[-1]["Rating"] = rating
        right["puzzles"] += [(*step, rating) for step in steps[31:34] if rating >= 1500]
    for name, rows in (("standard-chess-games", games), ("chess-position-evaluations", evals)):
        (folder := tmp_path / name / "data/year=2025").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), folder / "train-0.parquet")
    with pa.output_stream("lichess_db_puzzle.csv.zst") as sink:
        pyarrow.csv.write_csv(pa.Table.from_pylist(puzzles), sink)

    guide = (ROOT / "docs/input.md").read_text().split("### Lichess's")[1].split("\n### ")[0]
    for command in re.findall(r"^board-loader (.*)", guide, re.MULTILINE):
        assert main([*shlex.split(command), "--workers=0"]) == 0
    for name, extras in (("games", ()), ("evals", ("cp", "mate_in")), ("puzzles", ("Rating",))):
        assert labelled(tmp_path / name, *extras) == Counter(right[name]), name


def test_positions_with_no_label(tmp_path, capsys):
    rows = [
        f"{b.fen()},{m if at % 2 else ''},{at}\n" for at, (b, m) in enumerate(positions(GAMES[0]))
    ]
    (tmp_path / "a.csv").write_text("".join(["fen,move,at\n", *rows]))
    summary = convert(tmp_path / "a.csv", tmp_path / "out", extras="at", dedup="exact")
    assert "positions with no label: 40" in summary.notes
    batch = whole(tmp_path / "out")
    assert torch.equal(batch.move == -100, batch.at % 2 == 0)
    assert F.cross_entropy(torch.zeros(80, 1858), batch.move).isfinite()
    for row in exported(tmp_path / "out"):
        labels = [row[name] is None for name in ("move", "move_name", "move_from", "move_to")]
        assert labels == [row["at"] % 2 == 0] * 4
    convert(tmp_path / "out.parquet", tmp_path / "back")
    assert samples(tmp_path / "back") == samples(tmp_path / "out")
    assert main(["show", str(tmp_path / "out"), str(int(batch.move.argmin()))]) == 0
    assert "no label" in capsys.readouterr().out


def test_facts_that_decide_the_shards_are_part_of_a_conversion(tmp_path):
    """The same games with other tags, in files of any names, and in tasks of any size."""
    for name, events in (("a", "AB"), ("b", "BA")):
        (tmp_path / name).mkdir()
        for file, event in zip("xy", events, strict=True):
            tags = f'[Event "{event}"]\n[Round "1"]\n\n'
            (tmp_path / name / f"{file}.pgn").write_text(f"{tags}1. e4 e5 2. Nf3 Nc6 *\n")
        with small_shards(task=2 if name == "a" else 100):
            convert(tmp_path / name, tmp_path / f"{name}-out", extras="a=tag('Event') == 'A'")
    assert files(tmp_path / "a-out") == files(tmp_path / "b-out")
    where = "has_tag('Round') and not has_tag('Site') and tag('Event') in ('B', tag('Round'))"
    assert convert(tmp_path / "a", tmp_path / "c", where=where).positions == {"train": 4}


def test_an_empty_column_is_unknown_whatever_it_is_compared_with(tmp_path):
    for name, themes in (("a", ""), ("b", "fork")):
        (tmp_path / f"{name}.csv").write_text(
            f"fen,move,Themes\n{chess.STARTING_FEN},e4,{themes}\n"
        )
    summary = convert(tmp_path, tmp_path / "out", where="'fork' in Themes")
    assert (summary.positions, summary.counts["left_out_without_Themes"]) == ({"train": 1}, 1)


@pytest.mark.parametrize(
    "name", ["games.csv", "san-lines.txt", "uci-lines.txt", "stale-castling.pgn"]
)
def test_odd_files_equal_their_twins(tmp_path, name):
    convert(ODD / name, tmp_path / "odd", max_bad=0, read_as="chess" if "uci" in name else None)
    convert((ODD / "clean" / name).with_suffix(".pgn"), tmp_path / "clean")
    assert labelled(tmp_path / "odd", "outcome") == labelled(tmp_path / "clean", "outcome")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('[FEN "r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 1"]\n\n1. Ra2 O-O', 1),
        ('[GameType "61,15"]\n\n1. h8 j1', 1),
    ],
)
def test_pgn_that_may_be_cut_inside_its_last_move(tmp_path, text, kept):
    for name, ending in (("cut", ""), ("whole", "\n")):
        (tmp_path / f"{name}.pgn").write_text(text + ending)
        summary = convert(tmp_path / f"{name}.pgn", tmp_path / name, max_bad=1)
        assert (summary.positions["train"], summary.rejected) == ((2, 0) if ending else (kept, 1))


@pytest.mark.parametrize("columns", ["move", "move=a,move=b", 3, {"a b": "c"}])
def test_mistakes_in_columns(tmp_path, columns):
    with pytest.raises(loader.UsageError, match="--columns"):
        convert(tmp_path, tmp_path / "out", columns=columns)


S = chess.STARTING_FEN
ODDS = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNB1KBNR w KQkq - 0 1"


def from_text(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text + "\n")
    return convert(tmp_path / name, tmp_path / "out", **{"max_bad": 0} | options)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"PuzzleId,FEN,move\n1,{S},e2e4 e7e5", {}, "moves=move.*PuzzleId="),
        (f"PuzzleId,FEN,line\n1,{S},e2e4 e7e5", {"columns": "move=line"}, "moves=line"),
        ("variant,moves\nfromPosition,e4 e5 Nf3", {}, "FEN is missing"),
        ('[SetUp "1"]\n\n1. e4 e5 2. Nf3 *', {}, "FEN is missing"),
        (f"fen,move,rated\n{S},e4,yes\n{S},d4,no", {"where": "rated"}, "== 'yes'"),
        (f"fen,move,rated\n{S},e4,yes\n{S},d4,no", {"extras": "r=not rated"}, "== 'yes'"),
        (f"fen,move,res\n{S},e4,1-0", {"columns": "reslt=res"}, "unknown name reslt"),
        (f"fen,move,res\n{S},e4,1-0", {"columns": "outcome=res"}, "unknown name outcome"),
        (f"board,move\n{S},e4", {"columns": "fen=bord"}, "board,move"),
        ("moves,move\ne4 e5 Nf3,Nc6", {}, r"moves=moves for games\."),
        ("id,moves\n1,Q16 D4 Q4", {"read_as": "go"}, "may skip the letter i"),
    ],
)
def test_doubts_are_errors(tmp_path, text, options, message):
    with pytest.raises(loader.LoaderError, match=message):
        from_text(tmp_path, "a.txt", text, **options)


@pytest.mark.parametrize(
    ("name", "text", "options", "labels"),
    [
        ("a.jsonl", f'{{"initialFen": "{ODDS}", "moves": "Kd1 e5"}}', {}, "e1d1 e7e5"),
        ("a.csv", f"PuzzleId,FEN,move\n1,{S},e2e4", {"columns": "PuzzleId="}, "e2e4"),
        ("a.csv", f"fen,move\n{S},e4\n{S},(none)", {"where": "has_move"}, "e2e4"),
        (
            "a.csv",
            f"fen,move,A b\n{S},e4,1\n{S},d4,2",
            {"columns": "x=A b", "where": "x>1"},
            "d2d4",
        ),
        ("a.csv", 'id,moves\n1,"[e4, e5, Nf3]"', {}, "e2e4 e7e5 g1f3"),
        ("a.csv", "id,moves\n1,\"['e2e4', 'e7e5']\"", {}, "e2e4 e7e5"),
        ("a.csv", "id,moves\n1,Q16 H4 T1 pass", {"read_as": "go"}, "h4 p16 pass s1"),
        ("a.csv", "id,moves\n1,q16 i4", {"read_as": "go"}, "i4 q16"),
        ("a.csv", "id,moves,note\n1,f5d6c3,x\n2,f5f6\n3,e6f4c3,y", {}, "c3 c3 d6 e6 f4 f5 f5 f6"),
    ],
)
def test_tables_as_programs_write_them(tmp_path, name, text, options, labels):
    from_text(tmp_path, name, text, **options)
    assert " ".join(sorted(row["move_name"] for row in exported(tmp_path / "out"))) == labels


def test_a_mate_overrules_a_rows_result(tmp_path):
    rows = ["7k/8/6K1/8/8/8/8/R7 w - -,Ra8#,0-1", "R6k/8/6K1/8/8/8/8/8 b - -,,0-1", f"{S},e4,0-1"]
    from_text(tmp_path, "a.csv", "\n".join(["fen,move,result", *rows]))
    outcomes = {row["move_name"]: row["outcome"] for row in exported(tmp_path / "out")}
    assert outcomes == {"a1a8": 1, None: -1, "e2e4": -1}


def test_positions_in_their_order_of_play_are_held_out_with_their_game(tmp_path):
    rows = [f"{b.fen()},{m},{at}" for at, game in enumerate(GAMES) for b, m in positions(game)]
    from_text(tmp_path, "a.csv", "\n".join(["fen,move,id", *rows]), holdout=0.5, extras="id,ply")
    splits = {(row["id"], row["split"]) for row in exported(tmp_path / "out") if row["ply"] > 3}
    assert len(splits) == len(GAMES) > sum(split == "val" for _, split in splits) > 0
