"""`.zst` files, as the `zstd` and `pzstd` programs write them."""

import io
import shutil
import struct
import subprocess
import tarfile
import zipfile

import pyarrow as pa
import pytest

import loader
from tests.helpers import convert, files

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
