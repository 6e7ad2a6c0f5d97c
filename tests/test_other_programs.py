"""Records as particular programs and servers write them."""

import re

import numpy as np
import pytest

import loader
from tests.helpers import convert, whole
from tests.test_odd_inputs import ODD
from tests.test_records import PSQ, names, read

GOMOKU = {"read_as": "gomoku", "max_bad": 0}
USUAL_BOARD = f"BO[8 {'-------- ' * 3}---O*--- ---*O--- {'-------- ' * 3}*]"
GGF = f"(;GM[Othello]PB[a]PW[b]RB[2196.37]TY[8]RE[-4.000]{USUAL_BOARD}B[f5//0.01]W[D6/2.39/1];)"
PLAYOK = '[Black "a"]\n[White "b"]\n[Result "1-0"]\n[GameType "61,15"]\n\n{} 1-0\n'


def in_order(path, **options):
    """A dataset as one batch, from the emptiest board on."""
    batch = whole(path, **options)
    return batch[batch.inputs[:, :2].sum((1, 2, 3)).argsort(stable=True)]


def for_black(table):
    """The outcomes that a table's rows give for Black, with None for an unknown one."""
    outcomes = (table["outcome"] * table["to_play"]).tolist()
    return [o if known else None for o, known in zip(outcomes, table["has_outcome"], strict=True)]


def test_katagomo_marks_played_rows_in_another_column(tmp_path):
    summary = convert(ODD / "katagomo-outcome.npz", tmp_path, **GOMOKU)
    batch = whole(tmp_path)
    assert (batch.outcome * batch.to_play).tolist() == [1] * 9
    assert (batch.has_outcome.all(), summary.notes) == (True, [])


def test_katagomo_rows_are_kept_up_to_a_pass(tmp_path):
    summary = convert(ODD / "katagomo-pass.npz", tmp_path, **GOMOKU)
    assert in_order(tmp_path).to_play.tolist() == [1, -1, 1]
    assert re.search("pass.*: 6", *summary.notes)


@pytest.mark.parametrize("set_up", [0, 2])
def test_a_pass_by_black_does_not_swap_the_colours(tmp_path, set_up):
    """After it, the numbers of stones are those of a game in which the other side is to move."""
    with np.load(ODD / "katagomo-outcome.npz") as stored:
        arrays = {name: array[set_up:] for name, array in stored.items()}
    turns = arrays["globalTargetsNC"][:, 51]
    turns += (turns >= 4) - np.float32(set_up)
    np.savez(tmp_path / "a.npz", **arrays)
    assert convert(tmp_path / "a.npz", tmp_path / "out", **GOMOKU).rows_read == 4 - set_up


def test_a_visit_to_the_pass_is_dropped(tmp_path):
    summary = convert(ODD / "katagomo-pass-visit.npz", tmp_path / "a", **GOMOKU)
    convert(ODD / "katagomo-outcome.npz", tmp_path / "b", **GOMOKU)
    assert (in_order(tmp_path / "a").policy == in_order(tmp_path / "b").policy).all()
    assert re.search("visits.*pass.*: 1", *summary.notes)


def test_katagomo_games_have_values_and_a_rule(tmp_path):
    summary = convert(ODD / "katagomo-values.sgfs", tmp_path / "a", **GOMOKU)
    batch = in_order(tmp_path / "a")
    assert (batch.value * batch.to_play).tolist() == pytest.approx([0, 0] + [0.5] * 7)
    assert (batch.has_value.sum(), set(batch.extras["rule"].tolist())) == (7, {3})
    assert summary.notes == []
    game = (ODD / "katagomo-values.sgfs").read_text()
    for word, rule in (("FREESTYLE", 1), ("STANDARD", 2), ("CON7", 0)):
        assert read(game.replace("RENJU", word), read_as="gomoku")[0]["rule"][0] == rule
    (tmp_path / "b.sgfs").write_text(game.replace("NOVC", "VC3B") + game.replace("win0", "win1"))
    assert re.search("vcnrule.*: 2", str(convert(tmp_path / "b.sgfs", tmp_path / "b", **GOMOKU)))


@pytest.mark.parametrize(
    ("name", "content", "missing"),
    [
        ("a.sgfs", "(;GM[4]RU[new]RE[won];B[aa]C[0.5/0.5])", {"an outcome", "a rule", "a value"}),
        ("a.sgf", "(;GM[4]RU[1]RE[B+]C[startTurnIdx=0];B[aa])", {"a value"}),
        ("a.sgf", "(;GM[4]RU[1];B[aa])(;GM[4]RE[B+];B[bb])", set()),
        ("a.sgf", "(;GM[1]RE[B+R];B[aa])", {"a komi", "a score"}),
        ("a.psq", PSQ.replace("Renju", "Other"), {"an outcome", "a rule"}),
        ("a.pgn", '[Event "a"]\n1. f5 d6 *', {"an outcome"}),
        ("a.txt", "h8_i9", set()),  # The format has no place for any.
    ],
)
def test_a_part_that_no_row_has_is_noted(tmp_path, name, content, missing):
    (tmp_path / name).write_text(content)
    summary = str(convert(tmp_path / name, tmp_path / "out"))
    assert set(re.findall("no position from .* has (.*)", summary)) == missing


def test_a_missing_part_is_noted_though_another_format_has_it(tmp_path):
    with np.load(ODD / "katagomo-outcome.npz") as stored:
        arrays = dict(stored)
    arrays["globalTargetsNC"][:, 33] = 0
    np.savez(tmp_path / "a.npz", **arrays)
    summary = convert([tmp_path / "a.npz", ODD / "cli-opening.sgf"], tmp_path / "out", **GOMOKU)
    assert re.search("no position from KataGo's rows.* has an outcome", str(summary))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: "position,move,result\n" + text.replace("\n", "\n\n"),
        lambda text: "\n".join(reversed(text.upper().split())).replace(",", ";"),
        lambda text: re.sub(r"(?m)^(\w+),(\w+),(\d)", r'"\1"\t"\2"\t\3.0', text),
    ],
)
def test_a_table_of_positions_gives_one_sample_a_row(tmp_path, respell):
    content = respell((ODD / "cli-samples.csv").read_text())
    (tmp_path / "a.csv").write_text(content)
    assert not convert(tmp_path / "a.csv", tmp_path / "out", **GOMOKU).warnings
    game = ["h8", "h9", "i8", "g7", "j8", "c3", "k8", "d12", "l8"]
    batch, data = in_order(tmp_path / "out"), loader.Dataset(tmp_path / "out")
    assert (batch.inputs == loader.encode_moves([game[:n] for n in range(3, 9)])).all()
    assert list(map(loader.cell_name, batch.move)) == game[3:]
    assert batch.outcome.tolist() == [-1, 1] * 3
    for index, label in zip(batch.index.tolist(), game[3:], strict=True):
        assert label in content.lower().split("\n")[data.source(index).line - 1][-10:]


@pytest.mark.parametrize(
    ("content", "moves", "outcomes"),
    [
        (",h8,1\nh8,h9,1\nh8h9i8,a1,0\nh8h9i8,a2,2\n", "h8 h9 a1 a2", [0, 0, 1, -1]),
        ("h8h9i8,g7,-1\nh8h9i8g7,j8,1\n", "g7 j8", [None] * 2),
        ("h8h9i8,g7,0\nh8h9i8a1,j8,1\n", "g7 j8", [None] * 2),  # 1 may be a win.
        ("h8h9i8,g7,2\nh8h9i8g7,j8,2\nh8h9a1,a2,0", "g7 j8 a2", [None] * 3),  # 2 may be White.
        ("id,move,position,eval\n1,g7,h8 h9 i8,2\n", "g7", [None]),
        ("position,move,winner\nh8h9i8,g7,2\n", "g7", [None]),
        ("f5d6c3,d3,+4\nf5d6c3d3,c4,-4\n", "d3 c4", [None] * 2),
        ("id,result,move,position\ng1,2,g7,h8h9i8\n", "g7", [-1]),
        ("h8h9i8,g7,\nh8h9i8g7,j8,\n", "g7 j8", [None] * 2),
        ("h8_h7,a1\n", "a1", [1]),  # a row of the divided dataset
        ("g1,h8i9j8,2\n", "h8 i9 j8", [None] * 3),  # whole games, with an id
        ("h8i9j8,j8,2\n", "h8 i9 j8", [None] * 3),  # and with their last move
    ],
)
def test_other_tables(content, moves, outcomes):
    assert names(content) == moves
    assert for_black(read(content)[0]) == outcomes


def test_bad_rows_in_a_table_of_positions(tmp_path):
    good = (ODD / "cli-samples.csv").read_text()
    table, _, rejects = read(
        good + "h8h9,h8,2\nh8h9h8,a1,0\nh8z9,a1,2\nh8h9i8g7\nh8h9,g1,?\nh8h9,g1"
    )
    assert (len(table), sorted(reject.line for reject in rejects)) == (6, [*range(7, 13)])
    (tmp_path / "a.csv").write_text("h8h9i8,g7,-1\n")
    assert "Results are not read" in convert(tmp_path / "a.csv", tmp_path / "out").warnings[0]


def test_a_long_table_is_recognised_wherever_its_head_ends():
    for spaces in range(0, 12, 2):
        assert len(read(" " * spaces + "h8h9i8,g7,2\n" * 700)[0]) == 700


def test_a_table_that_begins_with_its_shortest_positions():
    content = "".join(f"h8,a{n},2\n" for n in range(1, 10)) + "h8a1i9,b1,0\n"
    assert len(read(content, read_as="gomoku")[0]) == 10


def test_imposed_moves_in_sgf(tmp_path):
    convert(ODD / "cli-opening.sgf", tmp_path, where="not opening")
    assert " ".join(map(loader.cell_name, in_order(tmp_path).move)) == "g7 j8 c3 k8 d12 l8"


@pytest.mark.parametrize(
    ("name", "moves", "winner", "warned"),
    [
        ("2024_03_15_1.psq", 10, -1, False),
        ("0_3_15_1.psq", 10, -1, True),
        ("game.psq", 10, -1, False),
        ("2024_3_15_1.psq", 9, None, False),
        ("15_03_24_1.psq", 9, None, False),
        ("3_15_2024_1.psq", 9, None, False),
        ("0_3_15_1.psq", 9, 1, False),
    ],
)
def test_a_psq_files_name_gives_no_result_against_the_board(tmp_path, name, moves, winner, warned):
    lines = (ODD / "2024_03_15_1.psq").read_text().splitlines()
    (tmp_path / name).write_text("\n".join([*lines[: moves + 1], "A", "B", "-1", "1,Renju"]))
    assert len(convert(tmp_path / name, tmp_path / "out").warnings) == warned
    assert set(for_black(read((tmp_path / name).read_text(), name)[0])) == {winner}


def test_an_overline_does_not_overrule_the_name():
    """In Renju, it loses the game for Black."""
    moves = "".join(f"{x},1,5\n{2 * x},9,5\n" for x in (1, 2, 3, 5, 6)) + "4,1,5\n"
    for name in ("0_1_2_2.psq", "0_1_2_2.psq.xz"):
        table = read(f"Piskvorky 15x15, 1:1, 0\n{moves}A\nB\n-1\n1,Renju\n", name)[0]
        assert for_black(table) == [-1] * 11


@pytest.mark.parametrize("options", [{}, GOMOKU])
def test_playok_results_and_players_go_by_seat(tmp_path, options):
    convert(ODD / "playok-gomoku.txt", tmp_path, **options)
    data = loader.Dataset(tmp_path)
    winners = (data[:].outcome * data[:].to_play).tolist()
    games = [
        (won, *(getattr(data.source(i), n) for n in ("black", "black_rank")))
        for i, won in enumerate(winners)
    ]
    assert sorted(games) == [(-1, "player1", "1400")] * 10 + [(1, "player1", "1500")] * 9


@pytest.mark.parametrize(
    ("words", "winner"),
    [
        ("1. f5 d6 2. c3 c4 3. c5 -- 4. white -- 5. a1", -1),
        ("1. f5 d6 2. c3 c4 3. c5 -- 4. black a1", 1),
        ("1. f5 d6 2. c3 c4 3. c5 a1", 1),
        ("1. f5 black 2. d6 c3 3. c4 c5 4. a1", None),
    ],
)
def test_playok_openings(words, winner):
    assert names(PLAYOK.format(words)) == "f5 d6 c3 c4 c5 a1"
    assert for_black(read(PLAYOK.format(words))[0]) == [winner] * 6


def test_playok_boards_draws_and_other_games():
    game = PLAYOK.format("1. h8 s19").replace(",15", ",19").replace("1-0", "0.5-0.5")
    table, described, rejects = read(game + PLAYOK.format("1. f5 d6").replace("61,15", "5"))
    assert (described.size, for_black(table), rejects) == (19, [0, 0], [])


@pytest.mark.parametrize(
    ("content", "differences"),
    [
        (GGF, [-4, 4]),
        ("2 " + GGF + GGF.replace("]", "]\r\n").replace("-4.", "+6."), [-4, 4, 6, -6]),
        (GGF.replace("-4.000", "-64.000:r"), [0, 0]),
        (GGF.replace("TY[8]RE[-4.000]", "TY[8k]KM[-2]RE[+4]"), [0, 0]),
        (GGF.replace("TY[8]", "TY[8a]") + GGF.replace("BO[8", "BO[10") + GGF, [-4, 4]),
        (GGF + GGF.replace("Othello", "Amazons"), [-4, 4]),
    ],
)
def test_ggf(content, differences):
    table, _, rejects = read(content)
    assert (table["disc_difference"].tolist(), rejects) == (differences, [])
    assert names(content) == " ".join(["f5 d6"] * (len(differences) // 2))


@pytest.mark.parametrize("change", [("---O*---", "--OO*---"), (" *]", " O]")])
def test_a_ggf_game_with_a_start_of_its_own_is_set_aside(change):
    table, _, (reject,) = read(GGF.replace(*change))
    assert (table, "position of its own" in reject.reason) == (None, True)


def test_real_ggf_equals_its_transcripts(real_data, tmp_path):
    """The transcripts state no result, so their last boards also check the results."""
    folder = real_data / "records/othello/ggf"
    games = (folder / "TestGames.ggf").read_text().splitlines()
    lines = ["".join(re.findall(r"\][BW]\[([a-hA-H]\d)", game)) for game in games]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert convert(folder, tmp_path / "a", max_bad=0).counts["games"] == 12
    convert(tmp_path / "a.txt", tmp_path / "b")
    assert [f.read_bytes() for f in (tmp_path / "a").rglob("*.tar")] == [
        f.read_bytes() for f in (tmp_path / "b").rglob("*.tar")
    ]


@pytest.mark.parametrize(
    ("game", "encoding"),
    [
        ("(;GM[1]SZ[9]PB[李]AB[cc][dd];W[aa]C[a [1k\\] b](;B[bb])(;B[ee]C[c]))", "utf-8"),
        ("(;CA[sjis]SZ[9]PB[表];B[aa]C[表ゾ];W[bb])", "sjis"),
        ("(SZ[9];B[aa];W[bb])", "ascii"),
        (GGF, "ascii"),
        (PLAYOK.format("1. h8 {a} h9 2. i8 white 3. -- g7"), "ascii"),
    ],
)
@pytest.mark.parametrize("between", [b"", b"\n"])
def test_a_game_that_is_cut_anywhere_spares_the_next(game, encoding, between):
    game = game.encode(encoding)
    alone = read(game)[0]
    count = len(alone)
    for cut in range(1, len(game)):
        table, _, rejects = read(game + game[:cut] + between + game * 2)
        assert 3 * count <= len(table) <= 4 * count, game[:cut]
        assert len(rejects) <= 1, game[:cut]
        for name in ("move", "to_play", "outcome"):
            assert table[name][-2 * count :].tolist() == alone[name].tolist() * 2, game[:cut]


def test_long_text_in_two_byte_characters_swallows_no_move():
    game = "(;B[aa]C[{}表];W[bb];B[cc]C[x])".format("あ" * 530_000)
    assert names(game) == "a1 b2 c3"
    with pytest.raises(loader.DataError, match=r"line 1: .*limit of 1 MB"):
        read(game.encode("sjis"))


def test_a_cut_in_a_collection_is_one_bad_row(tmp_path):
    summary = convert(ODD / "cut-in-collection.sgf", tmp_path, max_bad=1)
    assert (summary.positions, summary.rejected) == ({"train": 3 * 4 + 2}, 1)
    assert "line 4" in summary.warnings[0]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("minizero.sgf", {}, "MiniZero"),
        ("minizero.sgf", {"read_as": "go"}, "MiniZero"),
        ("othello-gm2.sgf", {}, "Othello in SGF"),
        ("othello-gm2.sgf", {"read_as": "othello"}, "Othello in SGF"),
    ],
)
def test_sgf_that_is_not_read_is_named(tmp_path, name, options, reason):
    with pytest.raises(loader.DataError, match=reason) as error:
        convert(ODD / name, tmp_path, **options)
    assert "--read-as" not in str(error.value)


def test_a_chunk_of_another_size(tmp_path):
    summary = convert(ODD / "leela-9x9.gz", tmp_path, max_bad=0)
    batch = in_order(tmp_path)
    played = batch.move.tolist()
    assert (summary.game, summary.board_size, len(played)) == ("go", 9, 5)
    expected = loader.encode_moves([played[:n] for n in range(5)], "go", size=9)
    assert (batch.inputs == expected).all()


@pytest.mark.parametrize(
    ("stated", "score"),
    [
        ("RE[B+3.5]", 3.5),
        ("RE[White + 12,5]", -12.5),
        ("RE[W+7]KM[7]", -7),
        ("RE[0]", 0),
        ("RE[Draw]", 0),
        ("RE[B+1.75]KM[375]", 3.5),  # in stones
        ("RE[B+1.75]KM[7.25]", 1.75),
        ("RE[B+2]KM[350]", None),  # in stones or in points
        ("RE[B+2]AP[foxwq]RU[Chinese]", None),
        ("RE[B+2.5]KM[650]AP[foxwq]RU[Japanese]", 2.5),
        ("RE[白胜3又3/4子]", -7.5),
        ("RE[黑胜1¼子]", 2.5),
        ("RE[黑胜3/4子]", 1.5),
        ("RE[白１目半勝ち]", -1.5),
        ("RE[黒半目勝ち]", 0.5),
        ("RE[흑 2.5집승]", 2.5),
        ("RE[白负2目]", 2),
        *[(f"RE[{result}]", None) for result in ("B+R", "W+T", "B+", "W+0.0", "B+999", "?", "")],
        *[(f"RE[{result}]", None) for result in ("Void", "B+3.5?", "黑中盘胜", "黑胜十一目半")],
    ],
)
def test_the_score_of_go(stated, score):
    table = read(f"(;{stated}AB[cc];W[aa];B[bb];B[dd])")[0]
    assert table["score"].dtype == np.float32
    assert table["score"].tolist() == [side * (score or 0) for side in (-1, 1, 1)]
    assert set(table["has_score"]) == {score is not None}


def test_a_score_reaches_batches_and_a_writer_has_none(tmp_path):
    (tmp_path / "a.sgf").write_text("(;SZ[9]RE[W+2.5];B[aa];W[bb])")
    convert(tmp_path / "a.sgf", tmp_path / "a")
    assert in_order(tmp_path / "a").extras["score"].tolist() == [-2.5, 2.5]
    with loader.Writer(tmp_path / "b", "go", 9) as writer:
        writer.add_game([0], outcome=1)
    assert "score" not in whole(tmp_path / "b").extras
