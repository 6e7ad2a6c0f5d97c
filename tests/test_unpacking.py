"""Compressed files: as `zstd` and `pzstd` write them, in several parts, and cut short."""

import bz2
import gzip
import io
import lzma
import random
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pytest

import loader
from loader.conversion import partial
from loader.conversion.unpacking import zstd
from tests.helpers import convert, files, samples

GAMES = b"".join(b"h8_i9_%c%d\n" % (letter, row) for letter in b"abcdefg" for row in range(1, 16))


def frame(data):
    return pa.compress(data, "zstd", asbytes=True)


def skippable(data, kind=0):
    return struct.pack("<II", 0x184D2A50 + kind, len(data)) + data


def written_by(program, *flags, data=GAMES):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return subprocess.run(
        [program, "-c", *flags], input=data, capture_output=True, check=True
    ).stdout


def converted(tmp_path, name, data):
    """The files of the dataset that a folder with this one file gives."""
    (folder := tmp_path / f"in-{name}").mkdir()
    (folder / name).write_bytes(data)
    assert not convert(folder, tmp_path / f"out-{name}").warnings
    return files(tmp_path / f"out-{name}")


@pytest.mark.parametrize(
    "pack",
    [
        lambda: written_by("zstd", "-19"),
        lambda: written_by("zstd", "--long=27"),
        lambda: written_by("pzstd"),
        lambda: frame(GAMES[:100]) + frame(b"") + frame(GAMES[100:]),
        lambda: skippable(b"a") + frame(GAMES[:5]) + frame(GAMES[5:]) + skippable(b"index", 14),
    ],
    ids=["zstd", "long", "pzstd", "frames", "skippable"],
)
def test_it_gives_what_the_plain_file_does(tmp_path, pack):
    assert converted(tmp_path, "a.TXT.ZST", pack()) == converted(tmp_path, "a.txt", GAMES)


def test_formats_that_are_known_by_their_ending_or_are_binary(tmp_path):
    wthor = bytes([20, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, *[0] * 6, 32, 32, 56, 64])
    samples = {
        "a.board2action.txt": b"h8_h7:a1\n",
        "a.sgf": b"(;B[aa];W[bb])",
        "a.wtb": wthor.ljust(16 + 68, b"\0"),
    }
    for name, data in samples.items():
        assert converted(tmp_path, f"{name}.zst", frame(data)) == converted(tmp_path, name, data)


def test_archives(tmp_path):
    """Loose text makes a tar be read twice, so the first reading must leave the file open."""
    first, newline, rest = GAMES.partition(b"\n")
    members = {"a.txt": first + newline, "b.txt.zst": frame(rest)}
    tar, zipped = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as one, zipfile.ZipFile(zipped, "w") as other:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            one.addfile(member, io.BytesIO(data))
            other.writestr(name, data)
    plain = converted(tmp_path, "a.txt", GAMES)
    assert converted(tmp_path, "a.tar.zst", frame(tar.getvalue())) == plain
    assert converted(tmp_path, "a.tzst", frame(tar.getvalue())) == plain
    assert converted(tmp_path, "a.zip", zipped.getvalue()) == plain


def test_beside_its_unpacked_form_it_is_counted_and_not_read(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_bytes(GAMES)
    (tmp_path / "in/a.txt.zst").write_bytes(frame(GAMES))
    summary = convert(tmp_path / "in", tmp_path / "out")
    assert summary.files == 1
    assert "beside their unpacked form: 1" in str(summary)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda: frame(GAMES)[:-1], "cut short.*--partial"),
        (lambda: frame(GAMES)[:3], "cut short.*--partial"),
        (lambda: frame(GAMES) + frame(GAMES)[:40], "cut short.*--partial"),
        (lambda: frame(GAMES) + b"junk", "damaged or cut short"),
        (lambda: frame(GAMES) + written_by("pzstd")[:12], "cut short.*--partial"),
        (lambda: flipped(written_by("zstd"), -1), "damaged or cut short.*checksum"),
        (lambda: GAMES, "damaged or cut short"),
        (lambda: b"<!DOCTYPE html>", "an HTML page"),
        (lambda: written_by("zstd", "--long=28"), "limit of 128 MiB. Compress it again"),
        (lambda: frame(b" " * 60_000 + b"\n") * 400, "limit of 500 times"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_refused(tmp_path, pack, message):
    (file := tmp_path / "a.sgf.zst").write_bytes(pack())
    with pytest.raises(loader.DataError, match=rf"a\.sgf\.zst .*{message}"):
        convert(file, tmp_path / "out", max_bad=1)
    assert not (tmp_path / "out").exists()


def test_one_that_is_misnamed_is_recognised(tmp_path):
    (file := tmp_path / "games").write_bytes(skippable(b"size") + frame(GAMES))
    with pytest.raises(loader.DataError, match=r"not named .*\.zst; unpack or rename it"):
        convert(file, tmp_path / "out")


def test_a_gz_of_several_members_beside_its_plain_file(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_bytes(GAMES)
    (tmp_path / "in/a.txt.gz").write_bytes(gzip.compress(GAMES[:99]) + gzip.compress(GAMES[99:]))
    assert convert(tmp_path / "in", tmp_path / "out").files == 1


@pytest.mark.parametrize(("ending", "pack"), [("bz2", bz2.compress), ("xz", lzma.compress)])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tmp_path, ending, pack):
    later = flipped(pack(random.Random(0).randbytes(300_000)), 1)
    (file := tmp_path / f"a.txt.{ending}").write_bytes(pack(GAMES) + later)
    with pytest.raises(loader.DataError, match="damaged"):
        convert(file, tmp_path / "out", partial=True)


def cut_after(data):
    """A .gz that has exactly these bytes, and no end."""
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


LEELA = ("0" * 91 + "\n") * 16 + "0\n" + " ".join(["1"] + ["0"] * 361) + "\n1\n"
FEN = "8/P7/8/8/8/8/k7/4K2R w K -"
WTHOR = bytes([20, 0, 1, 1, 9, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0]).decode()
# What comes before the games, and two games. Each is whole only with its last character.
RECORDS = {
    "a.txt": ("", "h8_i9_j11\n", "h8_h9_a12\n"),
    "a.board2action.txt": ("", "h8_i9:j11\n", "h8_h9:a12\n"),
    "chess.pgn": (
        "",
        '[Event "a"]\n\n1. e4 {1-0 } e5 1-0',
        '\n\n[Event "b"]\n\n1. d4\nNf6 1/2-1/2',
    ),
    "othello.pgn": ("", '[Event "a"]\n1. F5 D6 2. C3 D3 33-31\n', '[Event "a"]\n1. F5 F6 30-34\n'),
    "a.sgf": ("", "(;GM[1]SZ[9];B[aa]C[)](;W[bb])(;W[cc]))", "\n(;SZ[9];B[dd](;W[bb])(;W[ee]))"),
    "a.csv": ("fen,move\n", f"{FEN},a7a8q\n", f"{FEN},O-O\n"),
    "a.jsonl": (
        "",
        f'{{"fen": "{FEN}", "move": "Rh2+"}}\n',
        f'{{"fen": "{FEN}", "move": "O-O"}}\n',
    ),
    "a.wtb": (WTHOR, "\0" * 6 + "  8@".ljust(62, "\0"), "\0" * 6 + "  8B".ljust(62, "\0")),
    "leela": ("", LEELA, LEELA.replace("\n0\n1 0", "\n1\n0 1")),
}


@pytest.mark.parametrize("name", RECORDS)
def test_every_whole_game_before_a_cut_is_read(tmp_path, name):
    head, first, second = RECORDS[name]
    file, expected = tmp_path / f"{name}.gz", []
    for whole in (head + first, head + first + second):
        file.write_bytes(gzip.compress(whole.encode()))
        summary = convert(file, out := tmp_path / f"whole{len(whole)}", partial=True)
        assert "cut short" not in str(summary)
        expected.append(samples(out))
    assert expected[0] < expected[1]
    for cut in sorted({*range(0, len(second), len(second) // 5), len(second) - 1, len(second)}):
        file.write_bytes(cut_after((head + first + second[:cut]).encode()))
        summary = convert(file, out := tmp_path / str(cut), partial=True, max_bad=0)
        assert (samples(out), summary.warnings) == (expected[cut == len(second)], []), cut
        assert f"{name}.gz, which is cut short" in str(summary)
    with pytest.raises(loader.DataError, match="--partial"):
        convert(file, tmp_path / "refused")


def as_tar(data):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, part in (("a.txt", data[:90]), ("b.txt", data[90:])):
            member = tarfile.TarInfo(name)
            member.size = len(part)
            archive.addfile(member, io.BytesIO(part))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("ending", "pack", "unpacker"),
    [
        ("txt.gz", gzip.compress, zlib.decompressobj(31)),
        ("txt.bz2", lambda data: bz2.compress(data, 1), bz2.BZ2Decompressor()),
        ("txt.xz", lambda data: lzma.compress(data, preset=0), lzma.LZMADecompressor()),
        ("txt.zst", frame, zstd.ZstdDecompressor()),
        ("tar.gz", lambda data: gzip.compress(as_tar(data)), zlib.decompressobj(31)),
    ],
    ids=range(5),
)
def test_no_good_byte_of_a_cut_stream_is_lost(tmp_path, monkeypatch, ending, pack, unpacker):
    monkeypatch.setattr(partial, "_HELD_BYTES", 1000)
    monkeypatch.setattr("loader.readers.text.PIECE", 30_000)
    cells = [loader.cell_name(cell) for cell in range(225)]
    chance = random.Random(0)
    games = ["h8_i9_a1\n"] * 10 + ["_".join(chance.sample(cells, 99)) + "\n" for _ in range(800)]
    packed = pack("".join(games).encode())
    (file := tmp_path / f"a.{ending}").write_bytes(packed := packed[: len(packed) * 3 // 4])
    lines = unpacker.decompress(packed).count(b"\n")
    assert 100 < lines < len(games)
    summary = convert(file, tmp_path / "out", partial=True, max_bad=0)
    assert summary.positions == {"train": 30 + 99 * (lines - 10)}
