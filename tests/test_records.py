"""Game records, with the oddities that real ones have."""

import os
import random
import re
import struct
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loader
from loader import readers
from loader.games import rules_of
from loader.readers import File, text
from loader.readers.events import ParsedGames, Reject
from loader.readers.facts import tag_fact
from loader.readers.records import ReadOptions
from loader.table.layouts import boards
from loader.table.positions import Positions
from tests import oracles
from tests.helpers import ROWS, convert, files, whole


def read(content, name="game", **choice):
    data = content if isinstance(content, bytes) else content.encode()
    events = list(readers.read([File(data, name, True)], ReadOptions(**choice)))
    played = [event for event in events if isinstance(event, ParsedGames)]
    table = Positions.concat([part.positions for part in played]) if played else None
    rejects = [event for event in events if isinstance(event, Reject)]
    return table, played[0].game if played else None, rejects


def names(content, *name, **choice):
    table, game, rejects = read(content, *name, **choice)
    assert not rejects
    return " ".join(
        map(rules_of(game).move_name, table["move"].tolist(), table["to_play"].tolist())
    )


def wthor(*games, stated=None):
    header = struct.pack("<4BIHH4B", 20, 1, 1, 1, stated or len(games), 0, 2001, 8, 0, 22, 0)
    return header + b"".join(
        bytes(6) + bytes([s, s, *moves]).ljust(62, b"\0") for s, moves in games
    )


PSQ = "Piskvorky 15x15, 11:11, 0\n8,8,0\n10,11,5\n1,15,9\nA.zip\nB.zip\n-1\n1,Renju2\n"
PAWNS = '[Event "brkthr"] \n[Result "0-1"] \n1. a2-b3 b7-b6 2. b3-b4 b6-a5 3. b4xa5 resign 0-1\n'
WON = "1. a2-b3 h7-h6 2. b3-b4 h6-h5 3. b4-b5 h5-h4 4. b5-b6 h4-h3 5. b6xa7 g7-g6 6. a7xb8"
SGF = "(;GM[1]SZ[9]KM[7.5]RE[W+R];B[ab];W[]C[hi \\] (;B[cc\\])](;B[cd];W[tt])(;B[ee]))"


@pytest.mark.parametrize(
    ("content", "moves"),
    [
        (PSQ, "h8 j11 a15"),
        (PSQ.replace("\n", "\r\n").encode("utf-16"), "h8 j11 a15"),
        (PSQ.replace(",9", ",1\u202f900").replace(",5", ",5'000").replace(",", ";"), "h8 j11 a15"),
        ("My games\nH8_I9_I7\n\nh8_a1\n", "h8 i9 i7 h8 a1"),
        ("moves,score\nF5D6C3 ,+4\n", "f5 d6 c3"),
        ('[Event "x"]\n[Result "*"]\n1. F5 {a\ncomment} D6 (1... F6) 2. C3 *', "f5 d6 c3"),
        ('[Event "none"]\n[Result "*"]\n*\n' + PAWNS, "a2-b3 b7-b6 b3-b4 b6-a5 b4-a5"),
        (wthor((40, [56, 64, 33]), (32, [])), "f5 d6 c3"),
        (SGF, "a2 pass c4 pass"),
        (b"\xef\xbb\xbf(;B[ss](;W[aa](;W[ab])))junk(;Black[bb])", "s19 a1 a2 b2"),
        ("(;SZ[20];B[tt])", "t20"),
        ("(;" + "(;B[]" * 3000 + ")" * 3001, " ".join(["pass"] * 3000)),
        ("(;CA[Shift_JIS]PB[表]SZ[9]PW[ゾ ゾ];B[ii])".encode("shift_jis"), "i9"),
        ("(;PB[乗]SZ[9];B[ii])".encode("gbk"), "i9"),
        (b"(;CA[UTF-8]PB[" + "李".encode()[:2] + b"]SZ[9];B[ii])", "i9"),
        ("(;GM[4]RU[Renju];B[hh];W[hi];B[resign])", "h8 h9"),
        ("(;B[aa]C[(柯洁 [九段\\]) says [好\\]];W[bb])", "a1 b2"),
        ("(;B[aa]C[(by [José\\]) ok];W[bb])".encode("latin-1"), "a1 b2"),
        ("(;CA[UTF-8];B[aa]C[能];W[bb]C[能])\n(;B[cc]C[ゾ)ゾ [3k\\]])".encode("sjis"), "a1 b2 c3"),
        ('[Event "a"] [Result "*"] 1. F5 D6 * 1. F5 F6 * {a\nnote}', "f5 d6 f5 f6"),
    ],
    ids=range(20),
)
def test_formats_are_recognised_and_read(content, moves):
    assert names(content) == moves


# In each two-byte set, the first character ends in a backslash and the second in a bracket.
CHARSETS = {"sjis": "表ゾ囲ｱ", "gbk": "乗乚好", "big5": "功也好", "utf-8": "段é", "latin-1": "éü"}


def test_two_byte_characters_swallow_nothing():
    for charset in ("sjis", "gbk", "big5"):
        for name, last_byte in zip(CHARSETS[charset], (b"\\", b"]"), strict=False):
            assert name.encode(charset).endswith(last_byte)
            assert read(f"(;PB[{name}]SZ[9];B[aa])".encode(charset))[1].size == 9


@pytest.mark.parametrize("after", [b"junk;B[bb]", b"? SZ[9];B[bb]"])
def test_junk_after_a_name_that_does_not_decode_is_reported(after):
    """If the name ran on to the next bracket, the game would silently lack a move or its size."""
    table, _, (reject,) = read(b"(;PB[Jos\xe9]" + after + b";W[cc])")
    assert (table, "malformed" in reject.reason) == (None, True)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_needs_its_byte_order_mark(encoding):
    assert names("\ufeffh8_i9\n".encode(encoding)) == "h8 i9"
    with pytest.raises(loader.DataError, match="no byte-order mark; save it as UTF-8"):
        read("h8_i9\n".encode(encoding))


@pytest.mark.parametrize("charset", CHARSETS)
def test_text_in_any_character_set_swallows_nothing(charset):
    chance = random.Random(charset)
    pieces = [*CHARSETS[charset], *"() a\n", ":;", "\\\\", " [3k\\]"]

    def words():
        return "".join(chance.choices(pieces, k=chance.randrange(9)))

    for _ in range(300):
        games = "".join(f"(;PB[{words()}]SZ[9];B[aa]C[{words()}];W[bb]C[{words()}])" for _ in "ab")
        assert names(games.encode(charset), "a.sgf", size=9) == "a1 b2 a1 b2", games


@pytest.mark.parametrize(
    ("content", "kept", "line", "reason"),
    [
        (PSQ.replace("1,15,9", "8,8,9"), 2, 4, "occupied"),
        (PSQ.replace("1,15,9", "0,0,9"), 2, 4, "not a move on the board"),
        (PSQ.replace("10,11,5", "10,1"), 1, 3, "not a move on the board"),
        (PSQ.replace("1,15,9", "1,15,9E+00"), 2, 4, "not a move on the board"),
        (PSQ.replace("10,11,5", "oops"), 1, 3, "not a move on the board"),
        ("h8_i9\nh8_p1_i9\n", 3, 2, "not a move on the board"),
        ("f5d6c3a1\n", 3, 1, "flips no disc"),
        (wthor((32, [56]), (32, [56, 99])), 2, 2, "not a move on the board"),
        (PAWNS.replace("b4xa5", "b4-b6"), 4, 3, "pawn"),
        ("(;B[aa]\n;W[aa])", 1, 2, "occupied"),
        ("(;SZ[9];B[aa];W[jj])", 1, 1, "not a move on the board"),
        ("(;AB[ab][ba];B[cc];W[aa])", 1, 1, "suicide"),
        ("(;AB[ba][ab][bc]AW[ca][bb][db][cc];B[cb];W[bb])", 1, 1, "ko"),
        ("(;B[aa];W[bb]\n;B[c", 2, 2, "cut short"),
        ("(;B[aa]?;W[bb](;B[cc])(;B[dd]))", 1, 1, "malformed"),
        ("(;GM[4];B[aa];B[bb])", 1, 1, "in turn"),
        ("(;SZ[9];B[aa]?\n(;SZ[9];B[aa])(;SZ[9];B[aa])", 3, 1, "malformed"),
        ("(;B[aa](;W[bb])(;W[cc]C[", 2, 1, "cut short"),
        ("(;B[aa]" + " " * 20_000 + "-)", 1, 1, "malformed"),
        ('[Event "x"]\n1. F5 D6 {note\n2. C3 *\n', 2, 2, "not a move"),
        ("(;B[aa]C[bob [3k]) hi]\n;W[bb];B[cc])", 1, 2, "outside any game"),
        ("(;B[aa])\n(?;B[aa];W[bb])\n(;B[aa])", 2, 2, "outside any game"),
        (b"(;B[aa]C[\xe9]?;W[bb])", 1, 1, "malformed"),
        ("(;HA[4];W[qf];B[nc])(;HA[2];B[dd];B[pp];W[qf])", 3, 1, "handicap"),
        ("5d6c3d3\nf5d6c3\n", 3, 1, "not a move"),
    ],
    ids=range(25),
)
def test_an_illegal_move_is_one_bad_row(content, kept, line, reason):
    table, _, (reject,) = read(content)
    assert (len(table), reject.line) == (kept, line)
    assert reason in reject.reason


@pytest.mark.parametrize("content", [wthor((32, [56]))[:-1], wthor((32, [56]), stated=2)])
def test_a_cut_wthor_file(content):
    with pytest.raises(loader.DataError, match="cut short"):
        read(content)


@pytest.mark.parametrize(
    ("content", "name", "outcomes"),
    [
        (PSQ, "0_1_2_2.psq", [-1, 1, -1]),  # The trailer's digit is 1.
        (PSQ, "0_1_2_0.psq", [0, 0, 0]),
        (PSQ, "0_1_2_1.psq.zst", [1, -1, 1]),
        (PSQ, "0x1-23(1).psq", None),
        (PSQ.replace("1,Renju2\n", ""), "24_3_15_1.psq", None),
        (PSQ.replace("A.zip\nB.zip\n", ""), "24_3_15_1.psq", None),
        (PSQ.replace("Renju2", "Caro"), "0_1_2_1.psq", [1, -1, 1]),
        (PAWNS.replace('"0-1"', '"1-0"'), "a", None),
        (f'[Result "0-1"]\n{WON} 0-1', "a", [1, -1] * 5 + [1]),
        ('[Event "a"]\n[Result "64-0"]\n\n[Black "b"]\n1. F5 D6', "a", None),
        (PAWNS, "a", [-1, 1, -1, 1, -1]),
        (PAWNS.replace("0-1", "*"), "a", None),
        (wthor((40, [56, 64])), "a", [1, -1]),
        ("f5d6c3", "a", None),
        (SGF, "a", [-1, 1, -1, 1]),
        (SGF.replace("W+R", "Draw"), "a", [0] * 4),
        (SGF.replace("W+R", "Void"), "a", None),
        (SGF.replace("W+R", "Black+R"), "a", [1, -1, 1, -1]),
        (PAWNS.replace('"0-1"', '"?"'), "a", [-1, 1, -1, 1, -1]),
        ('[Site "a"] [Result "24-40"]\n1. F5 D6', "a", [-1, 1]),
        ('[Black "a"]\n[Result "64-0"]\n\n[Black "b"]\n1. F5 D6', "a", None),
    ],
    ids=range(21),
)
def test_outcomes(content, name, outcomes):
    table = read(content, name)[0]
    assert set(table["has_outcome"]) == {outcomes is not None}
    assert table["outcome"].tolist() == (outcomes or [0] * len(table))


@pytest.mark.parametrize(
    "respell",
    [
        lambda pgn: pgn.replace('"]', '"]]'),
        lambda pgn: pgn.replace('Event "', 'Event "[1] '),
        lambda pgn: pgn.replace("0-1", "0 – 1").replace("24-40", "24 : 40"),
        lambda pgn: re.sub(r"\[Result.*", "", pgn).replace("0-1", "0:1").replace("4-4", "4 - 4"),
        lambda pgn: f"1. Spring open\n{pgn}",
        lambda pgn: f"```pgn\n{pgn.rpartition(' ')[0]}\n```\nThat was it.\n",
    ],
)
def test_other_games_in_pgn_as_people_type_it(respell):
    for clean in (PAWNS, '[Event "a"]\n[Result "24-40"]\n1. f5 d6 24-40\n'):
        (table, _, rejects), wanted = read(respell(clean) * 2), read(clean * 2)[0]
        assert (rejects, table["has_outcome"].all()) == ([], True)
        for name in ("move", "outcome"):
            assert table[name].tolist() == wanted[name].tolist()


@pytest.mark.parametrize(
    ("content", "tag", "texts"),
    [
        ('[Site "a \\"b\\""]\n1. f5 d6 *\n[Event ""]\n1. f5 *', "site", ['a "b"', 'a "b"', None]),
        (PAWNS.replace("b3-b4", "b3-b6"), "Event", ["brkthr"] * 2),
        ('[GameType "61,15"][Round ""]\n1. h8 *', "Round", [""]),
        ("(;EV[Ca\\\nfé \\]];B[aa];W[bb])(;SZ[19];EV[b];B[aa])", "ev", ["Café ]", "Café ]", None]),
        (f"(;CA[gbk]GC[{'好' * 150}];B[aa])".encode("gbk"), "GC", ["好" * 150]),
        ("(;GM[Othello]PC[GGS/os]B[f5];)", "PC", ["GGS/os"]),
        (PSQ, "Event", [None] * 3),
    ],
    ids=range(7),
)
def test_wanted_tags(content, tag, texts):
    file = File(content if isinstance(content, bytes) else content.encode(), "a", True)
    for tags in ({tag}, set()):
        events = readers.read([file], ReadOptions(tags=frozenset(tags)))
        (part,) = (event for event in events if isinstance(event, ParsedGames))
        assert set(part.facts) == set(map(tag_fact, tags))
        for values, is_known in part.facts.values():
            assert np.where(is_known, values.map(str), None).tolist() == texts


def test_extras():
    assert read(wthor((40, [56, 64])))[0]["disc_difference"].tolist() == [16, -16]
    assert read(PSQ)[0]["rule"].tolist() == [3] * 3
    for stated, rule in {
        "Free-style": 1,
        "Standard gomoku": 2,
        "RIF": 3,
        "non-standard": 0,
    }.items():
        assert read(f"(;GM[4]RU[{stated}];B[aa])")[0]["rule"][0] == rule


@pytest.mark.parametrize(
    ("stated", "komi"),
    [
        *[(f"KM[{spelling}]", 7.5) for spelling in ("7.5", "7,5", "750", "375", "3.75")],
        ("KM[350]", 7),
        ("KM[7.25]", 7.25),
        ("KM[50]HA[2]AP[foxwq]", 0.5),
        ("KM[50]", None),
        ("KM[425]", None),
        ("KM[-59.5]", -59.5),
        ("KM[0]", 0),
        ("KM[0]HA[1]AP[foxwq]", 0),
        ("KM[0]HA[0]AP[GNU Go]AP[foxwq]", None),
        ("KM[65]", None),
        ("KM[]", None),
    ],
)
def test_komi(stated, komi):
    table = read(f"(;{stated};B[aa])")[0]
    assert (table["komi"][0], table["has_komi"][0]) == (komi or 0, komi is not None)


@pytest.mark.parametrize(
    "content",
    [
        "(;SZ[9]HA[2];AB[cc][gg];W[ee];W[ef];B[];W[aa])",
        "(;SZ[9]AB[ba:bc]AW[ca:cc][ad][bd];B[ee];AE[ee]AW[ff];W[gg];B[hh])",
        "(;SZ[9]AW[ba][bb][ac];B[aa];B[ab];W[aa])",  # Two stones take themselves off.
    ],
)
def test_set_up_stones_and_odd_turns_equal_sgfmill(content):
    table, game, _ = read(content)
    ours = zip(
        (b.tobytes() for b in boards(table, game)), table["to_play"], table["move"], strict=True
    )
    assert [list(ours)] == list(oracles.go_games(content.encode()))


def test_where_an_sgf_stream_is_cut_changes_nothing(played, monkeypatch):
    content = (
        played["go"].file.read_text()[:3000].rpartition("(;")[0]
        + SGF
        + "\n;B[aa]" * 30
        + "(;SZ[9];B[aa];W[aa])"
    )
    table, _, rejects = read(content)
    for piece in (13, 64, 257):
        monkeypatch.setattr(text, "PIECE", piece)
        again, _, again_rejects = read(content)
        assert (again["move"].tolist(), again_rejects) == (table["move"].tolist(), rejects)


def test_a_mixed_source_lists_what_it_holds(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    (source / "a.psq").write_text(PSQ)
    (source / "b.sgf").write_text(SGF + "(;SZ[13];B[aa];W[bb])")
    (source / "result.pgn").write_text('[White "a"]\n[Result "1-0"]\n\n1. d4 d5 1-0\n')
    with pytest.raises(
        loader.UsageError, match=r"gomoku 15×15.* go 9×9.* go 13×13.*--game and --size"
    ):
        convert(source, tmp_path / "out")
    summary = convert(source, tmp_path / "13", size=13)
    assert (summary.game, summary.rows_read) == ("go", 2)
    assert "read as Go" in str(summary)
    assert "passed over" in str(summary)
    assert convert(source, tmp_path / "five", game="gomoku", size=13).game == "gomoku"


def test_solver_rows_and_tournament_games_together(corpus, tmp_path):
    (tmp_path / "0_1_2_1.psq").write_text(PSQ.replace("1,15,9", "8,8,9"))
    summary = convert([corpus, tmp_path], tmp_path / "out")
    batch = whole(tmp_path / "out")
    assert np.bincount(batch.extras["rule"]).tolist() == [0, ROWS, 0, 2]
    assert batch.outcome[batch.to_play == -1].tolist() == [-1]
    assert pq.read_table(summary.rejects_file)["text"].to_pylist() == ["8,8,9"]


def test_a_game_stays_on_its_side_whatever_its_copies_state(played, tmp_path):
    games = played["go"].file.read_text()
    (tmp_path / "a.sgf").write_text(games + games.replace("KM[6.5]RE[", "RE[?"))
    summary = convert(tmp_path / "a.sgf", tmp_path / "out", holdout=0.25)
    assert summary.positions["val"] == 2 * len(whole(played["go"].dataset, split="val").move)
    assert "exact copies" not in str(summary)


@pytest.mark.parametrize(
    ("name", "packing"), [("7z", ""), ("bz2", "bz2"), ("xz", "xz"), ("txt", "gz")]
)
def test_an_archive_that_is_not_opened_is_named(name, packing, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.sgf").write_text("(;B[aa])")
    packed = tmp_path / f"in/more.{name}"
    with tarfile.open(packed, f"w:{packing}") as archive:
        archive.add(tmp_path / "in/a.sgf", "b.sgf")
    summary = convert(tmp_path / "in", tmp_path / "out")
    assert re.fullmatch(r".*more\..*unpack or rename it\.", *summary.warnings)
    assert "games with no known result: 1" in summary.notes
    with pytest.raises(loader.DataError, match="unpack or rename it"):
        convert(packed, tmp_path / "named")


def test_loose_text_is_games_unless_divided_files_are_beside_it(tree_file, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("h8_h7_i7\n")
    for number, rows in enumerate((3, len(tree_file.read_text().splitlines()))):
        with tarfile.open(tmp_path / "in.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "in", "in")
        for source in ("in", "in.tar.gz"):
            summary = convert(tmp_path / source, tmp_path / f"{number}{source[-1]}")
            assert (summary.rows_read, ".txt files passed over" in str(summary)) == (rows, number)
        assert files(tmp_path / f"{number}n") == files(tmp_path / f"{number}z")
        (tmp_path / "in" / tree_file.name).write_bytes(tree_file.read_bytes())


SAMPLES = {
    "a.psq": PSQ.encode(),
    "a.pgn": PAWNS.encode(),
    "a.sgf": SGF.encode() + b"(;GM[4]AB[aa:cc];B[hh])",
    "a.wtb": wthor((40, [56, 64, 33, 34])),
    "a.txt": b"f5d6c3d3c4\n",
    "b.txt": b"h8_h7_i7\n",
    "a.csv": b"h8h7i7,a1,0\nh8h7i7a1,a2,2\n",
    "b.csv": b"f5d6c3,d3,1\nf5d6c3d3,c4,1\n",
    "a.ggf": b"(;GM[Othello]RE[+2.0]B[f5//1]W[d6];)",
    "b.pgn": b'[GameType "61,15"]\n1. h8 h9 2. i8 black 3. a1 1-0\n',
}


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 400)))
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_mutated_records_never_crash(name, data):
    content = bytearray(SAMPLES[name])
    junk = st.binary(max_size=3) | st.text("0189aht[]();:,-x\n\\", max_size=3).map(str.encode)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.sampled_from([0, 1, 1, 3, 99]))] = data.draw(junk)
    try:
        events = list(readers.read([File(bytes(content), name, True)], ReadOptions()))
    except loader.DataError:
        return
    for part in (event for event in events if isinstance(event, ParsedGames)):
        present = boards(part.positions, part.game)[:, 0].reshape(len(part.positions), -1)
        for board, move, side in zip(
            present, part.positions["move"], part.positions["to_play"], strict=True
        ):
            assert all(
                board[cell] != side for cell in rules_of(part.game).move_cells(int(move), side)[-1:]
            )
