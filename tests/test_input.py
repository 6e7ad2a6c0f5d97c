"""Input as people really have it."""

import gzip
import io
import shutil
import tarfile
import zipfile

import pyarrow.parquet as pq
import pytest

import loader
from tests import reference
from tests.helpers import ROWS, cli, convert, files


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


def cells(line):
    return line.split(",")


SPELLINGS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n,,,\n")).encode(),
    "spaces": each_line(lambda line: f" {line.replace(',', ' , ').replace(':', ' : ')}\t"),
    "upper case": lambda text: text.upper().encode(),
    "title": lambda text: f"h8_h7 positions, exported 20240105\n\nboard:move\n{text}".encode(),
    "title with a timestamp": lambda text: f"# exported 1703513714\n{text}".encode(),
    "numbered header": lambda text: (",".join(map(str, range(15))) + "\n" + text).encode(),
    "quoted cells": each_line(lambda line: ",".join(f'"{cell}"' for cell in cells(line))),
    "quoted lines": each_line(lambda line: f'"{line}"'),
    "board in one cell": each_line(lambda line: '"{}",{}'.format(*line.split(":"))),
    "board, tab, move": each_line(lambda line: line.replace(":", "\t")),
    "semicolons": each_line(lambda line: line.replace(",", ";") + ";;"),
    "tabs": each_line(lambda line: line.replace(",", "\t").replace(":", "\t")),
    "thousands": each_line(
        lambda line: ",".join([*(f'"{int(c):,}"' for c in cells(line)[:-1]), cells(line)[-1]])
    ),
    "exponents": lambda text: text.replace("1073741823,", "1.073741823E+09,").encode(),
    "high bits": each_line(
        lambda line: ",".join([str(int(cells(line)[0]) | 3 << 30), *cells(line)[1:]])
    ),
}


@pytest.fixture(scope="module")
def clean(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    convert(corpus, folder)
    return files(folder)


@pytest.fixture
def same_as_clean(clean, tmp_path):
    def check(source):
        convert(source, tmp_path / "out", max_bad=0)
        assert files(tmp_path / "out") == clean

    return check


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(tree_file, tmp_path, spelling):
    (tmp_path / tree_file.name).write_bytes(SPELLINGS[spelling](tree_file.read_text()))
    convert(tree_file, tmp_path / "clean")
    convert(tmp_path / tree_file.name, tmp_path / "out", max_bad=0)
    assert files(tmp_path / "out") == files(tmp_path / "clean")


def test_a_repository_with_litter(corpus, tmp_path, same_as_clean):
    divided = shutil.copytree(corpus, tmp_path / "repo/gomoku/divided")
    data = next(divided.rglob("*.board2action.txt"))
    (tmp_path / "repo/__MACOSX").mkdir()
    for name in (".DS_Store", f"._{data.name}", f"{data.name}.tmp", f"__MACOSX/{data.name}"):
        (tmp_path / "repo" / name).write_bytes(b"\0\5\26\7 litter")
    (divided / "h8_a1.txt.board2action.txt").touch()
    shutil.copytree(data.parent, divided / ".snapshot")
    (divided / "loop").symlink_to(tmp_path / "repo")
    same_as_clean(tmp_path / "repo")


def test_a_file_reached_twice_is_read_once(corpus, tree_file, tmp_path, same_as_clean):
    (tmp_path / "link").symlink_to(corpus)
    same_as_clean([tree_file.parent, tmp_path / "link", tree_file, corpus / ".." / corpus.name])


def test_siblings_that_a_shell_named_are_not_data(corpus, tree_file, tmp_path, same_as_clean):
    orphans = [tmp_path / "h8_a1.txt.hitted_record.txt", tmp_path / "h8_a2.txt"]
    orphans[0].write_bytes(tree_file.read_bytes())
    orphans[1].write_text("h8\na2\n")
    same_as_clean([*sorted(corpus.glob("*/*"), reverse=True), *orphans])


def test_rows_that_are_not_read_are_never_silent(tree_file, tmp_path):
    (tmp_path / "in").mkdir()
    data = shutil.copy(tree_file, tmp_path / "in")
    shutil.copy(tree_file, f"{data}.csv")
    assert "passed over" in str(convert(tmp_path / "in", tmp_path / "out"))
    with gzip.open(f"{data}.gz", "wb") as longer:
        longer.write(tree_file.read_bytes() * 2)
    with pytest.raises(loader.DataError, match="differ"):
        convert(tmp_path / "in", tmp_path / "out")
    (tmp_path / "zeroed").write_bytes(bytes(3000) + b"\n" + tree_file.read_bytes())
    assert convert(tmp_path / "zeroed", tmp_path / "again", max_bad=1).rejected == 1


def test_gzipped_files(corpus, tmp_path, same_as_clean):
    (tmp_path / "gz").mkdir()
    for file in corpus.glob("*/*"):
        (tmp_path / "gz" / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    (tmp_path / "gz" / file.name).write_bytes(file.read_bytes())  # As `gzip -k` leaves it.
    same_as_clean(tmp_path / "gz")
    same_as_clean(list((tmp_path / "gz").iterdir()))


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_archives(corpus, tmp_path, same_as_clean, form):
    same_as_clean(shutil.make_archive(tmp_path / "repo", form, corpus.parent, corpus.name))


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_damaged_archives(tree_file, tmp_path, form, damage):
    (tmp_path / "in").mkdir()
    shutil.copy(tree_file, tmp_path / "in")
    with open(shutil.make_archive(tmp_path / "repo", form, tmp_path / "in"), "r+b") as archive:
        middle = archive.seek(len(archive.read()) // 2)
        if damage == "cut":
            archive.truncate(middle)
        else:
            archive.write(b"\x55\xaa")
    with pytest.raises(loader.DataError, match=r"repo\..* is (damaged or )?cut short"):
        convert(archive.name, tmp_path / "out", max_bad=1)


def test_members_are_never_written_by_their_paths(tree_file, tmp_path):
    (tmp_path / "deep").mkdir()
    with tarfile.open(tmp_path / "deep/a.tar.gz", "w:gz") as archive:
        archive.add(tree_file, f"../{tree_file.name}")
    assert convert(tmp_path / "deep", tmp_path / "deep/out").files == 1
    assert not list(tmp_path.rglob("*.txt"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bomb.zip", "bomb.gz", "bomb.tar.gz"])
def test_bombs_are_refused(tmp_path, name):
    blank = b"\n" * (64 << 20)
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.board2action.txt", blank)
    elif name.endswith(".tar.gz"):
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            member = tarfile.TarInfo("not data")
            member.size = len(blank)
            archive.addfile(member, io.BytesIO(blank))
    else:
        (tmp_path / name).write_bytes(gzip.compress(blank))
    with pytest.raises(loader.DataError, match="limit of 500 times"):
        convert(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html lang='en'>\n", "HTML page"),
        (b"\n" + b"1" * (3 << 20), "line 2: the line is longer than"),
        (b"\n" + b"1" * 70_000 + b"\n", "line 2: the line is longer than"),
        (b"", r"No data was found.*board2action\.txt"),
        (b"some\nprose\n", "No row is good"),
    ],
    ids=range(6),
)
def test_files_that_are_not_data(tmp_path, content, message):
    (tmp_path / "h8_h7.txt.board2action.txt").write_bytes(content)
    with pytest.raises(loader.DataError, match=message):
        convert(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_label_that_may_be_cut_short(tmp_path):
    (tmp_path / "rows").write_text(reference.row((112, 111), reference.cell("j11"))[:-1])
    (warning,) = convert(tmp_path / "rows", tmp_path / "out").warnings
    assert "line 1" in warning
    assert "cut short" in warning


GOOD = reference.row((112, 111), 126)
BAD_ROWS = {
    GOOD.partition(",")[2]: "not 14",
    f"1073741823,{GOOD}": "not 16",
    GOOD.replace("1073741823", "1073741820", 1): "cell a1 is 00",
    GOOD.replace("1073741823", "1.07E+09", 1): "spreadsheet",
    reference.row((112,), 126): "Black is not to play",
    GOOD.replace("i7", "p7"): "not on the board",
    GOOD.replace("i7", "i16"): "not on the board",
    GOOD.replace("i7", "`0"): "not on the board",
    GOOD.replace("i7", "h7"): "h7 is on an occupied cell",
    GOOD.partition(":")[0]: "no move",
    "h8_h8:a1": "played twice",
    "h8:a1": "Black is not to play",
}


def test_bad_rows_are_set_aside_with_their_reasons(tmp_path):
    (tmp_path / "rows").write_text("\n".join([GOOD, *BAD_ROWS, GOOD, ""]))
    summary = convert(tmp_path / "rows", tmp_path / "out", max_bad=0.9)
    assert (summary.rows_read, summary.positions) == (len(BAD_ROWS) + 2, {"train": 2})
    rejects = pq.read_table(summary.rejects_file).to_pylist()
    for line, (reject, (text, reason)) in enumerate(zip(rejects, BAD_ROWS.items(), strict=True), 2):
        assert reject.items() >= {"file": "rows", "line": line, "text": text}.items()
        assert reason in reject["reason"]


@pytest.mark.parametrize(("bad", "passes"), [(6, True), (7, False)])
def test_the_default_share_of_bad_rows(corpus, tmp_path, bad, passes):
    (tmp_path / "bad").write_text("h8:a1\n" * bad)
    if passes:
        assert convert([corpus, tmp_path / "bad"], tmp_path / "out").rows_read == ROWS + bad
    else:
        with pytest.raises(loader.DataError, match="7 of 6,007 rows are bad"):
            convert([corpus, tmp_path / "bad"], tmp_path / "out")
    assert (tmp_path / "out").exists() == passes


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_strict_mode_from_the_command_line(tmp_path, workers):
    source = tmp_path / "\x1b[31m[bold]rows"
    source.write_text(f"{GOOD}\n{GOOD.replace('i7', 'h8')}\n")
    done = cli("convert", source, tmp_path / "out", "--max-bad", 0, "--workers", workers)
    assert done.returncode == 3
    assert r"\x1b[31m[bold]rows, line 2: move h8 is on an occupied cell" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
