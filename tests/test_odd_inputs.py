"""Records as people really keep them, and the limits on what is read."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
import shutil
import tarfile
import time
import zipfile

import pytest

import loader
from loader import readers
from loader.readers import File
from loader.readers.records import ReadOptions
from tests.helpers import ROOT, convert, python, whole
from tests.test_records import PAWNS, PSQ, SGF, names, read

ODD = ROOT / "tests/fixtures/odd-inputs"


@pytest.mark.parametrize(
    ("name", "options", "game", "positions", "said"),
    [
        ("gomoku-gm1.sgf", {"read_as": "gomoku"}, "gomoku", 15, None),
        ("gomoku-gm1.sgf", {"read_as": "go"}, "go", 15, None),
        ("gm5-renju.sgf", {"read_as": "gomoku"}, "gomoku", 3, None),
        ("renju-plain.txt", {"read_as": "gomoku"}, "gomoku", 9, None),
        ("renju-plain.txt", {}, "gomoku", 9, None),
        ("renju-pass.sgf", {}, "gomoku", 2, None),
        ("sgfs", {}, "go", 8, None),
        ("no-semicolon.sgf", {}, "go", 4, None),
        ("no-last-paren.sgf", {}, "go", 200, "lacks its last parenthesis"),
        ("othello-csv.csv", {}, "othello", 120, None),
        ("ggf.ggf", {}, "othello", 3, None),
    ],
)
def test_what_is_read(tmp_path, name, options, game, positions, said):
    summary = convert(ODD / name, tmp_path, max_bad=0, **options)
    assert (summary.game, summary.positions) == (game, {"train": positions})
    assert [bool(re.search(said, warning)) for warning in summary.warnings] == [True] * bool(said)
    assert ("up to a pass: 1" in str(summary)) == (name == "renju-pass.sgf")
    if name == "gomoku-gm1.sgf":  # As Go, a stone is captured.
        assert whole(tmp_path).inputs[:, :2].sum((1, 2, 3)).max() == 14 - (game == "go")


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("gomoku-gm1.sgf", {"game": "gomoku"}, "--read-as gomoku"),
        ("gomoku-gm1.sgf", {}, "look like Gomoku.*--read-as gomoku"),
        ("gomoku-gm1.sgf", {"game": "go"}, "look like Gomoku.*--read-as go"),
        ("gm5-renju.sgf", {}, "--read-as gomoku"),
        ("othello-fen.pgn", {}, "starts from a position of its own"),
        ("tar-cut.tar.gz", {}, "no end marker"),
        ("piskvork-rec.rec", {}, "format that is not read.*Gomocup.*SGF"),
    ],
)
def test_what_is_refused(tmp_path, name, options, reason):
    with pytest.raises(loader.DataError, match=reason):
        convert(ODD / name, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("content", "options", "moves"),
    [
        ("h8 i9 j8\n", {}, "h8 i9 j8"),
        ("1. h8 i9 2. j8\n", {}, "h8 i9 j8"),
        ("f5d6c3\n", {"read_as": "gomoku"}, "f5 d6 c3"),
        ("h8i9j8 pass g7\n", {}, "h8 i9 j8"),
        ('id;moves;who\n7;"h8 i9 j8";"a1, b2"\n', {}, "h8 i9 j8"),
        ("id\tmoves\tscore\na1b2\tf5d6c3\t4\n", {}, "f5 d6 c3"),
        ("f5d6c3,d3c4\n", {}, "f5 d6 c3 d3 c4"),
        ('[FEN "8/8/8/3pP3/3Pp3/8/8/8 b - - 0 1"]\n1. f5 d6 *', {}, "f5 d6"),
        ("(;GM[4];B[aa];W[ba];B[];W[cc])", {"read_as": "go"}, "a1 b1 pass c3"),
        ("(;SZ[9];B[aa]\n(;SZ[9];B[bb](;W[cc]", {}, "a1 b2 c3"),
    ],
)
def test_more_of_the_kind(content, options, moves):
    assert names(content, **options) == moves


@pytest.mark.parametrize(
    "content",
    [
        PAWNS.replace("1. ", '[FEN "pppppppp/8/8/8/8/8/PPPPPPPP/PPPPPPPP w"]\n1. '),
        '[FEN "8/8/8/3pP3/3Pp3/8/8/8 w"]\n1. f5 d6 *',
        f"start,moves\n{'-' * 26}XOX------XO{'-' * 27},f5d6c3\n",
        "(;GM[4]AB[aa];B[hh];W[hi])",
    ],
)
def test_a_game_with_a_start_of_its_own_is_set_aside(content):
    table, _, rejects = read(content)
    assert (table, len(rejects)) == (None, 1)


def test_refusals_that_read_as_would_mend_name_it():
    (reject,) = read("(;GM[1]SZ[15];B[ab];W[cc];B[ba];W[aa];B[dd])")[2]
    assert re.search("suicide.*--read-as gomoku", reject.reason)
    with pytest.raises(loader.DataError, match="--read-as gomoku"):
        read("j10 k11 j9\n")


def test_real_go_is_not_taken_for_gomoku_but_real_gomoku_is(real_data, tmp_path):
    folder = real_data / "records/gomoku/sgf_13x13_selfplay"
    with pytest.raises(loader.DataError, match="look like Gomoku"):
        convert(folder, tmp_path / "a", max_bad=1)
    assert not convert(real_data / "records/go/cgos_9x9", tmp_path / "b").warnings


def test_a_little_gomoku_among_much_go(tmp_path):
    five = "(;GM[1]SZ[9];B[aa];W[ii];B[ab];W[ih];B[ac];W[ig];B[ad];W[if];B[ae])"
    for folder in ("in", "in/fives"):
        (tmp_path / folder).mkdir()
    (tmp_path / "in/go.sgf").write_text("(;GM[1]SZ[9];B[aa])" * 99 + five)
    assert "as a few do by chance: 1" in str(convert(tmp_path / "in", tmp_path / "a"))
    for number in range(3):
        (tmp_path / f"in/fives/{number}.sgf").write_text(five)
    with pytest.raises(loader.DataError, match=r"3 of the 3 games in .*/fives that"):
        convert(tmp_path / "in", tmp_path / "b")


@pytest.mark.parametrize(
    ("result", "charset", "winner"),
    [
        ("黑中盘胜", "utf-8", 1),
        ("白胜3又3/4子", "gbk", -1),
        ("白方超时负", "gb2312", 1),
        ("黑中盤勝", "big5", 1),
        ("黒中押し勝ち", "shift_jis", 1),
        ("白１目半勝ち", "utf-8", -1),
        ("백 불계승", "euc-kr", -1),
        ("흑 2.5집승", "utf-8", 1),
        ("持碁", "utf-8", 0),
        ("무승부", "utf-8", 0),
        ("백홍석 승", "utf-8", None),  # a name
        ("无胜负", "utf-8", None),
    ],
)
def test_results_in_other_languages(result, charset, winner):
    table = read(f"(;CA[{charset}]RE[{result}];B[aa])".encode(charset))[0]
    assert (table["outcome"][0], table["has_outcome"][0]) == (winner or 0, winner is not None)


def test_numbered_rules():
    assert [read(f"(;GM[4]RU[{n}];B[aa])")[0]["rule"][0] for n in "0148"] == [1, 2, 3, 0]


def test_imposed_openings_are_flagged(tmp_path):
    (tmp_path / "a.psq").write_text("Piskvorky 15x15, 11:11, 0\n1,13,0\n2,2,0\n3,3,70\n4,4,0\n")
    (tmp_path / "untimed.psq").write_text("Piskvorky 15x15, 11:11, 0\n5,5,0\n6,6,0\n")
    (tmp_path / "other.txt").write_text("h8_h7\n")
    summary = convert(tmp_path, tmp_path / "out")
    batch = whole(tmp_path / "out")
    assert sorted(map(loader.cell_name, batch.move[batch.extras["opening"]])) == ["a13", "b2"]
    assert batch.extras["has_opening"].sum() == 6
    assert 'extras["opening"]: 2' in str(summary)


def test_files_that_are_passed_over_are_counted_by_their_ending(tree_file, tmp_path):
    source = shutil.copytree(tree_file.parent, tmp_path / "in")
    for name in ("a.gib", "b.GIB", "c.rec", "LICENSE", ".hidden.rec"):
        (source / name).write_text("x")
    expected = ["files ending in .gib 2", "files ending in .rec 1", "files with no ending 1"]
    for number, each in enumerate((source, shutil.make_archive(source, "xztar", source))):
        notes = convert(each, tmp_path / str(number)).notes
        assert [re.sub("passed over.*: ", "", note) for note in notes] == expected


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar"])
def test_tars_whole_and_cut_at_a_members_edge(tmp_path, form):
    whole_tar = io.BytesIO()
    with tarfile.open(fileobj=whole_tar, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in "ab":
            member = tarfile.TarInfo(f"{name}.sgf")
            member.size = len(SGF)
            archive.addfile(member, io.BytesIO(SGF.encode()))
    ending, pack = {
        "tar": ("", bytes),
        "gztar": (".gz", gzip.compress),
        "bztar": (".bz2", bz2.compress),
        "xztar": (".xz", lzma.compress),
    }[form]
    file = tmp_path / f"a.tar{ending}"
    file.write_bytes(pack(whole_tar.getvalue()))
    assert convert(file, tmp_path / "out").rows_read == 8
    for size in (1024, 2048):
        file.write_bytes(pack(whole_tar.getvalue()[:size]))
        with pytest.raises(loader.DataError, match="no end marker"):
            convert(file, tmp_path / "cut")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_other_compression_in_a_zip(tree_file, tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.write(tree_file, tree_file.name)
    assert convert(tmp_path / "a.zip", tmp_path / "out").rows_read == len(
        tree_file.read_text().split()
    )


LARGE = {
    "quotes.pgn": (lambda: b'[Event "a"]\n[Black ' + b'"' * 2000 + b"\n1. f5 d6 *\n", "No row is"),
    "spaces.txt": (lambda: b"f5d6c3" + b" " * 60_000 + b"d3\n", "kept 4."),
    "tabs.psq": (lambda: PSQ.encode() + b"1" + b"\t" * 60_000 + b"?\n", "kept 3."),
    "spaces.pgn": (lambda: b'[Event "a"]\n1. f5 d6\n[A "' + b" " * 60_000 + b"x\n", "kept 2."),
    # A gigabyte of zeros in bzip2, whose headers declare 100 bytes. Packing it is slow.
    "understated.zip": ((ODD / "understated.zip").read_bytes, "damaged"),
    "stones.sgf": (lambda: b"(" + b";AB[aa:ss]" * 200_000 + b")", "limit of 10,000 moves"),
    "passes.sgf.gz": (lambda: gzip.compress(b"(" + b";B[]" * 4_000_000 + b")"), "1,000,000 nodes"),
    "long.sgf": (lambda: b"(;B[aa]C[" + b"x" * (70 << 20) + b"])", "limit of 64 MB"),
}
MEASURE = """
import json, sys, warnings, loader
warnings.simplefilter("ignore")
for file in sys.argv[1:]:
    try:
        summary = loader.convert(file, file + ".out", workers=0, max_bad=1)
        result = f"kept {summary.positions['train']}."
    except loader.DataError as error:
        result = str(error)
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    print(json.dumps([result, peak]))
"""


@pytest.mark.cluster
def test_small_inputs_that_once_took_gigabytes_or_minutes(tmp_path):
    for name, (make, _) in LARGE.items():
        (tmp_path / name).write_bytes(make())
    lines = python(MEASURE, *(tmp_path / name for name in LARGE)).splitlines()
    for (name, (_, expected)), line in zip(LARGE.items(), lines, strict=True):
        result, kilobytes = json.loads(line)
        assert (expected in result, kilobytes < 600_000) == (True, True), (name, line)


SAMPLES = {
    "a.psq": PSQ,
    "a.pgn": PAWNS,
    "b.pgn": '[Event "a"]\n[Result "1-0"]\n1. f5 {a} d6 2. c3 *\n',
    "d.pgn": '[Event "a"]\n[TimeControl "1+2"]\n1. Sf3 {[%clk 0:01:00]} ♞ f6 1 - 0\n',
    "a.sgf": SGF,
    "a.txt": "moves\nf5d6c3 +4\n",
    "b.txt": "h8_i9_j8\n",
    "a.csv": "id,moves\n1,h8i9j8\n",
    "b.csv": "position,move,result\nh8i9j8,a1,2\nh8i9j8a1,a2,0\n",
    "a.ggf": "(;GM[Othello]TY[8]RE[+2.0]B[f5//1]W[d6];)",
    "c.pgn": '[GameType "61,15"]\n1. h8 h9 2. i8 black 1-0\n',
    "a.rows": "title\nh8_h7:a1\n",
    "a.board2action.txt": "title\n" + "1073741823," * 14 + "1073741823:a1\n",
    "a.chunk": ("0" * 91 + "\n") * 16 + "0\n" + "0 " * 361 + "1\n1\n",
}
RUNS = [
    *" \t\"',;:_.-+[](){}\\/1aB\0\udcff",
    "a1",
    "a1_",
    "1.",
    "(;",
    "[a",
    '[a "',
    "1,",
    '" ',
    "\\]",
    "a1 ",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_long_runs_of_any_character_take_linear_time(name):
    """At this length a quadratic pattern takes many seconds, and a linear one milliseconds."""
    sample, chance = SAMPLES[name], random.Random(name)
    line_starts = [0] + [match.end() for match in re.finditer("\n", sample)]
    list(readers.read([File(sample.encode(), name, True)], ReadOptions()))  # This may compile.
    for run in RUNS:
        for at in (chance.choice(line_starts), *chance.sample(range(len(sample)), 2)):
            content = (
                sample[:at] + run * (60_000 // len(run)) + chance.choice(["", "?"]) + sample[at:]
            )
            started = time.process_time()
            try:
                list(
                    readers.read(
                        [File(content.encode(errors="surrogateescape"), name, True)], ReadOptions()
                    )
                )
            except loader.DataError as error:
                assert name in str(error)
            assert time.process_time() - started < 3, (run, at)


def test_read_as_is_suggested_only_where_it_helps(tmp_path):
    """Gomocup keeps its results in such a file, with two made-up moves for each game."""
    (tmp_path / "a.pgn").write_text('[White "a"]\n[Black "b"]\n[Result "0-1"]\n\n1. d4 d5 0-1\n')
    with pytest.raises(loader.DataError, match=r"is not read\. These are"):
        convert(tmp_path / "a.pgn", tmp_path / "out")
