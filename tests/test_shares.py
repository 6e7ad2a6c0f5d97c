"""One large file that several tasks read. The reference is one task that reads it uncut."""

import gzip
import io
import os
import random
import re
import tracemalloc
import zipfile

import pyarrow as pa
import pytest

import loader
from loader import readers
from loader.conversion import read, runner, shares
from loader.conversion.sources import Item
from loader.readers import File, sections, text
from loader.readers.events import ParsedGames
from loader.readers.records import ReadOptions
from loader.readers.tables import rows
from tests.helpers import convert, files
from tests.test_tables import evaluations, written

OTHELLO = ["f5 d6 c3 d3 c4", "f5 f6 e6 f4", "c4 e3 f6 e6 f5", "f5 d6 c3 a1", "d3 c5 zz"]
PAWNS = ["a2-b3 a7-a6 b2-a3", "c2-c3 h7-h6", "d2-d3 d7-d6 d3-d4 e7-e6", "a2-a3 a7-a4"]
CHESS = ["e4 e5 Nf3 {[%clk 0:01:00]} Nc6", "d4 d5 c4 (3. Nf3) e6", "e4 e5 Ke3", "c4 -- d4"]
GOMOKU = ["h8_i9_j7", "h8 h7 a1 b2", "H8I9K3", "h8_i9_h8"]
# Each would be read otherwise at the start of a file than in its middle, or the other way round.
ODD_LINES = ["", "a title", "h8", "<html> h8_i9", "\0\0h8_i9", "\ufeffh8_i9", "é"]
ODD_PGN = ["", "stray words", "{ never closed", "( 1. f5", '[Event "no moves"]', '[Site "first"]']


def lines_of(games, chance, count):
    return [games[0], *(chance.choice(games * 3 + ODD_LINES) for _ in range(count))]


def pgn_of(games, chance, count):
    lines = []
    for number in range(count):
        first, *later = (chance.choice(games) if number else games[0]).split()
        lines += [f'[Event "{number}"]', f'[Black "player {number % 7}"]', ""]
        lines += [f"1. {first} {later[0]}", " ".join(later[1:]) + chance.choice([" 1-0", " *", ""])]
        lines += [chance.choice(ODD_PGN)]
    return lines


# For every format that has a boundary. Games repeat, so the order of copies is tested too.
SAMPLES = {
    "Breakthrough in PGN": (pgn_of, PAWNS),
    "Othello in PGN": (pgn_of, OTHELLO),
    "chess in PGN": (pgn_of, CHESS),
    "lines of Gomoku moves": (lines_of, GOMOKU),
    "Othello transcripts": (lines_of, OTHELLO),
}
CUT_FORMATS = [each.name for each in readers.FORMATS if each.boundary]


def sample(name, count=150, line_ends=("\n",)):
    make, games = SAMPLES[name]
    chance = random.Random(0)
    return "".join(line + chance.choice(line_ends) for line in make(games, chance, count))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def zipped(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", data)
    return stream.getvalue()


@pytest.fixture
def sharing(monkeypatch):
    """Makes a small file take a large one's path. Set `workers`; `sections` counts what is cut."""

    class Sharing:
        workers = sections = 0

    def counted(*arguments):
        results = shares.by_section(*arguments)
        Sharing.sections = max(Sharing.sections, len(results))
        return results

    monkeypatch.setattr(runner.LocalRunner, "workers", property(lambda _: Sharing.workers))
    monkeypatch.setattr(read, "by_section", counted)
    monkeypatch.setattr("loader.conversion.contents.SMALL_FILE", 500)
    monkeypatch.setattr(text, "PIECE", 401)
    monkeypatch.setattr(shares, "_SMALLEST_SHARE", 1)
    monkeypatch.setattr(shares, "_LARGEST_SECTION", 100)
    return Sharing


def outcome(source, dest, **options):
    summary = convert(source, dest, max_bad=1, **options)
    return files(dest, sources=True), summary.warnings, summary.notes, summary.files, summary.counts


@pytest.mark.parametrize("name", CUT_FORMATS)
def test_every_format_gives_the_same_when_it_is_cut(tmp_path, sharing, name):
    (file := tmp_path / "a.txt").write_bytes(sample(name, line_ends=("\n", "\r\n", "\r")).encode())
    uncut = outcome(file, tmp_path / "uncut")
    assert uncut[1] and not sharing.sections
    for sharing.workers in (2, 5):
        assert outcome(file, tmp_path / str(sharing.workers)) == uncut
        assert sharing.sections > 10


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.pgn.zst", lambda data: zstd(data[:999]) + zstd(data[999:])),
        ("a.pgn.gz", gzip.compress),
        ("a.zip", zipped),
        ("a.pgn", lambda data: data.decode().encode("utf-16")),
    ],
)
def test_packed_and_wide_files_with_filters(tmp_path, sharing, name, pack):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(pack(sample("Othello in PGN", 60).encode()))
    (tmp_path / "in/small.txt").write_text(OTHELLO[0])
    options = {"fraction": 0.8, "where": "ply > 0", "dedup": "exact"}
    uncut = outcome(tmp_path / "in", tmp_path / "uncut", **options)
    sharing.workers = 3
    assert outcome(tmp_path / "in", tmp_path / "cut", **options) == uncut
    assert sharing.sections > 10


@pytest.mark.parametrize(
    "content",
    ["(;B[aa];W[bb])\n" * 100, "1. f5 d6 2. c3 *\n" * 100, "h8_i9\n"],
    ids=["a format with no boundary", "PGN with no tags", "little"],
)
def test_what_cannot_be_cut_is_read_once(tmp_path, sharing, content):
    (file := tmp_path / "a.gz").write_bytes(gzip.compress(content.encode()))
    uncut = outcome(file, tmp_path / "uncut")
    sharing.workers = 3
    assert outcome(file, tmp_path / "cut") == uncut
    assert sharing.sections == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [("h8_i9_h8", "move h8 is on an occupied"), ("h8_i9" + " x" * 40_000, "the line is longer")],
    ids=range(2),
)
def test_an_error_names_the_line_in_the_whole_file(tmp_path, sharing, bad, message):
    (file := tmp_path / "a.txt").write_text("h8_i9\n\n" * 300 + f"{bad}\n" + "h8_i9\n" * 50)
    sharing.workers = 3
    with pytest.raises(loader.DataError, match=rf"a\.txt, line 601: {message}"):
        convert(file, tmp_path / "out", max_bad=0)


def test_a_stream_that_is_cut_short_fails_in_every_share(tmp_path, sharing, monkeypatch):
    data = sample("Othello in PGN").encode()
    (file := tmp_path / "a.pgn.zst").write_bytes(zstd(data) + zstd(data)[:-9])
    sharing.workers, run_all = 3, runner.run_all
    for share in range(3):
        monkeypatch.setattr(
            read, "run_all", lambda local, calls, *more, n=share: run_all(local, [calls[n]], *more)
        )
        with pytest.raises(loader.DataError, match=r"a\.pgn\.zst is .*cut short"):
            convert(file, tmp_path / "out", max_bad=1)


def test_a_file_that_is_rewritten_between_two_shares(tmp_path, sharing, monkeypatch):
    (file := tmp_path / "a.txt").write_text("h8_i9\n" * 300)

    def read_then_rewrite(*arguments):
        returned = yield from shares.read_share(*arguments)
        file.write_text("h8_i8\n" * 300)
        return returned

    monkeypatch.setattr(read, "read_share", read_then_rewrite)
    sharing.workers = 2
    with pytest.raises(loader.LoaderError, match=r"a\.txt changed"):
        convert(file, tmp_path / "out")


@pytest.mark.parametrize("piece", [4, 5, 64])
def test_sections_join_to_the_text_and_know_their_lines(monkeypatch, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    data = bytes(random.Random(piece).choices(b"ab\r\n", k=3000))
    before, count = b"", 0
    for section in sections.cut(io.BytesIO(data), re.compile(b"\n"), 3):
        assert section.first_line == len(before.splitlines()) + 1
        before += section.read(2) + section.read(3000)
        count += 1
    assert before == data and count > 200


@pytest.mark.slow
@pytest.mark.parametrize("game", [b'[Event "a"]\n1. f5 d6 *\n', b"1. f5 d6 2. c3 d3 3. c4 *\n"])
def test_memory_does_not_grow_with_the_file_even_if_it_has_no_boundary(game):
    stream = io.BytesIO(game * ((64 << 20) // len(game)))
    tracemalloc.start()
    try:
        parts = readers.split(File(stream, "a.pgn", True), ReadOptions(), 8 << 20)
        assert sum(1 for _ in parts) == (8 if b"Event" in game else 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stream.read() == b"" and peak < 8 << 20


def test_a_file_gets_workers_in_proportion_to_its_size():
    sizes = {"a.pgn": 40, "b.pgn.zst": 1, "c.sgf": 10, "d.tar": 9, "e.txt": 1}
    items = [Item(0, name, size << 30) for name, size in sizes.items()]
    shared, others = shares.share_large_files(items, workers=15)
    assert shared == [(items[0], 8), (items[1], 4)] and others == items[2:]
    assert shares.share_large_files(items, workers=1) == ([], items)
    small = [Item(0, "a.pgn", 1 << 20)]
    assert shares.share_large_files(small, workers=16) == ([], small)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("column", ["move", "moves"])
def test_a_table_gives_the_same_when_it_is_cut(tmp_path, sharing, monkeypatch, kind, column):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 16)
    records = [{"fen": row["fen"], column: row["line"][:-5]} for row in evaluations(60)]
    records[40][column] = "a1a1"
    data, name = written(kind, records, row_group_size=8 if column == "move" else 21)
    (file := tmp_path / name).write_bytes(data)
    uncut = outcome(file, tmp_path / "uncut", holdout=0.3, fraction=0.9)
    sharing.workers = 3
    assert outcome(file, tmp_path / "cut", holdout=0.3, fraction=0.9) == uncut
    assert sharing.sections > 4 and uncut[1]

    wanted = ReadOptions(facts=frozenset(["first"]))
    parts = readers.split(File(data, name, True), wanted, 1)
    events = [event for part in parts for event in readers.read([part], wanted)]
    first = [flag for e in events if isinstance(e, ParsedGames) for flag in e.facts["first"].values]
    assert first == [row["cp"] % 10 == 0 for at, row in enumerate(evaluations(60)) if at != 40]


def test_a_task_reads_only_its_own_row_groups(monkeypatch):
    class Counted(io.BytesIO):
        size = 0

        def read(self, size=-1):
            self.size += len(data := super().read(size))
            return data

    monkeypatch.setattr(rows, "BLOCK_ROWS", 500)
    records = [{"fen": row["fen"], "move": None} for row in evaluations()] * 20
    options = {"row_group_size": 1000, "use_dictionary": False, "compression": "none"}
    data, name = written("parquet", records, **options)
    parts = list(readers.split(File(stream := Counted(data), name, True), ReadOptions(), 1))
    stream.size = 0
    assert len(parts) == 12 and list(readers.read(parts[5:6], ReadOptions()))
    assert 0 < stream.size < len(data) / 5


def test_parquet_that_is_rewritten_between_two_shares(tmp_path, sharing, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 16)
    records = [{"fen": row["fen"], "move": row["line"]} for row in evaluations(30)]
    data, name = written("parquet", records, row_group_size=20)
    (file := tmp_path / name).write_bytes(data)

    def read_then_touch(*arguments):
        returned = yield from shares.read_share(*arguments)
        os.utime(file, (1, 1))
        return returned

    monkeypatch.setattr(read, "read_share", read_then_touch)
    sharing.workers = 2
    with pytest.raises(loader.LoaderError, match=r"a\.parquet changed"):
        convert(file, tmp_path / "out")
