"""Repeating a conversion, also one that an earlier release finished with other shards."""

import shutil

import numpy as np
import pytest

import loader
from loader.cli import main
from loader.conversion.storing import Conversion
from loader.dataset.rejects import check_rejects
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests.helpers import ROOT, convert, files

FIXTURES = ROOT / "tests/fixtures"
STORED = FIXTURES / "v3/repeated"  # what the release of format 3 made, beside the sources
FLAGS = pytest.mark.parametrize("flags", [{}, {"append": True}, {"overwrite": True}], ids=str)

# By the dataset's folder: its source and its options.
SAME = {
    "dedup": ("copies.txt", {"dedup": "exact"}),
    "chess": ("chess.pgn", {}),
    "grown": ("copies.txt", {"dedup": "exact"}),
}
OTHER = {
    "holdout": ("openings.txt", {"holdout": 0.4}),
    "dedup-komi": ("komi.sgf", {"dedup": "exact"}),
    "where": ("komi.sgf", {"where": "komi < 1"}),
    "chess-dedup": ("chess.pgn", {"dedup": "exact"}),
    "grown-holdout": ("openings.txt", {"holdout": 0.4}),
}


def repeat(name, dest, **flags):
    source, options = (SAME | OTHER)[name]
    return convert(STORED / source, dest, max_bad=1, **options, **flags)


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def is_unchanged(dest):
    return files(dest, sources=True) == files(STORED / dest.name, sources=True)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_where_the_shards_are_the_same_it_is_up_to_date(stored, name, append):
    dest = stored(name)
    summary = repeat(name, dest, **{"append": True, "holdout": 0} if append else {})
    assert (summary.changed, is_unchanged(dest)) == (False, True)
    assert str(summary).startswith("Already up to date")


@FLAGS
@pytest.mark.parametrize("name", OTHER)
def test_where_they_would_differ_only_overwrite_writes(stored, tmp_path, name, flags):
    dest, has_grown = stored(name), name.startswith("grown")
    if "overwrite" in flags and not has_grown:
        assert repeat(name, dest, **flags).changed
        repeat(name, tmp_path / "anew")
        assert files(dest, sources=True) == files(tmp_path / "anew", sources=True)
        assert not repeat(name, dest).changed
        return
    way_on = "new place" if has_grown or flags else "Add --overwrite"
    with pytest.raises(loader.UsageError, match=f"earlier release.*nothing was.*{way_on}"):
        repeat(name, dest, **flags)
    assert is_unchanged(dest)


@pytest.mark.parametrize("keeps_sources", [True, False])
def test_an_append_whose_shards_would_differ_is_not_added_again(stored, keeps_sources):
    dest = stored("grown")
    for file in () if keeps_sources else dest.rglob("sources.bin"):
        file.unlink()
    before = files(dest, sources=True)
    with pytest.raises(loader.UsageError, match=r"nothing was appended.*new place"):
        convert(STORED / "more.txt", dest, append=True, holdout=0.4)
    assert files(dest, sources=True) == before


def test_one_that_was_pruned_does_not_come_back(stored):
    dest = stored("grown")
    with loader.Writer(dest, "gomoku", holdout=0) as writer:
        writer.add_game([1, 2])
    loader.prune(dest, 1)
    assert not convert(STORED / "more.txt", dest, append=True, holdout=0.4).changed
    assert not repeat("grown", dest).changed
    assert (len(loader.Dataset(dest)), len(list(dest.rglob("*.tar")))) == (2, 1)


@pytest.mark.parametrize("options", [{"seed": 1}, {"holdout": 0.4}, {"fraction": 0.9}], ids=str)
def test_overwrite_never_deletes_what_was_added(stored, options):
    dest = stored("grown")
    with pytest.raises(loader.UsageError, match=r"has grown.*new place"):
        convert(STORED / "openings.txt", dest, overwrite=True, **options)
    assert not repeat("grown", dest, overwrite=True).changed
    assert is_unchanged(dest)


def test_other_shards_under_the_very_same_id(tmp_path, monkeypatch):
    """As a later release might write them. No rule of today's gives that."""
    source, dest = STORED / "openings.txt", tmp_path / "dest"
    convert(source, dest)
    before, write = files(dest, sources=True), Conversion._write_shards
    monkeypatch.setattr("loader.conversion.shuffle.derive_key", lambda *_: np.uint64(7))
    for flags in ({}, {"append": True}):
        with pytest.raises(loader.UsageError, match="earlier release"):
            convert(source, dest, **flags)
    assert files(dest, sources=True) == before

    def while_the_old_one_is_whole(*arguments, **options):
        written = write(*arguments, **options)
        assert files(dest, sources=True).items() >= before.items()
        return written

    with monkeypatch.context() as patch:
        patch.setattr(Conversion, "_write_shards", while_the_old_one_is_whole)
        assert convert(source, dest, overwrite=True).changed
    assert not convert(source, dest).changed
    assert (len(list(dest.rglob("*.tar"))), main(["verify", str(dest)])) == (1, 0)


@pytest.mark.parametrize("game", ["gomoku", "go", "othello"])
def test_what_the_first_release_read_otherwise(tmp_path, game):
    source, old = FIXTURES / "v1/repeated" / game, FIXTURES / f"v1/repeated/{game}-shards"
    dest = shutil.copytree(old, tmp_path / "dest")
    with pytest.raises(loader.UsageError, match=r"different dataset.*earlier release"):
        convert(source, dest, max_bad=1)
    assert files(dest, sources=True) == files(old)
    assert convert(source, dest, max_bad=1, overwrite=True).changed


def test_what_is_read_as_before_is_mended_and_gains_sources_only_with_overwrite(tmp_path):
    source, stored = FIXTURES / "v1/gomoku.txt", FIXTURES / "v1/gomoku"
    dest = shutil.copytree(stored, tmp_path / "dest")
    next(dest.rglob("*.tar")).write_bytes(b"damaged")
    assert convert(source, dest).warnings == []
    assert files(dest, sources=True) == files(stored)
    convert(source, dest, overwrite=True)
    assert files(dest) == files(stored)
    assert loader.Dataset(dest).source(0).file == "gomoku.txt"


@pytest.mark.parametrize("pattern", ["sources.bin", "*.sources", "rejects.parquet"])
def test_a_damaged_file_beside_the_shards_is_found_and_mended(tmp_path, pattern, capsys):
    repeat("dedup", tmp_path)
    before, (file,) = files(tmp_path, sources=True), tmp_path.rglob(pattern)
    data = file.read_bytes()
    for damaged in (b"", data[:-3], data[:5] + bytes([data[5] ^ 1]) + data[6:]):
        file.write_bytes(damaged)
        assert main(["verify", str(tmp_path)]) == 3
        assert f"{file.name} is damaged" in capsys.readouterr().err
        repeat("dedup", tmp_path)
        assert files(tmp_path, sources=True) == before


@pytest.mark.slow
def test_any_changed_byte_of_the_rejects_is_found(tmp_path):
    repeat("dedup", tmp_path)
    (file,), dataset = tmp_path.rglob("rejects.parquet"), Snapshot.open(locate(tmp_path))
    data = file.read_bytes()
    for at in range(len(data)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 64]) + data[at + 1 :])
        with pytest.raises(loader.DataError, match="damaged"):
            check_rejects(dataset.root, dataset.builds[0])
    file.unlink()
    assert main(["verify", str(tmp_path)]) != 0
    next(tmp_path.rglob("sources.bin")).unlink()
    assert main(["verify", str(tmp_path)]) == 0


def test_the_rejects_of_an_earlier_release_have_no_checksum_but_are_read(stored):
    dest = stored("dedup")
    assert main(["verify", str(dest)]) == 0
    (file,) = dest.rglob("rejects.parquet")
    file.write_bytes(bytes(60) + file.read_bytes()[60:])
    assert main(["verify", str(dest)]) == 3


def test_an_edited_source_is_a_different_dataset(tmp_path):
    (source := tmp_path / "games.txt").write_text("a1_h8\nb2_h8\n")
    convert(source, tmp_path / "dest")
    source.write_text("a1_h8\nc3_h8\n")
    with pytest.raises(loader.UsageError, match="different dataset"):
        convert(source, tmp_path / "dest")


@pytest.mark.parametrize("name", ["dedup", "holdout", "grown-holdout"])
def test_the_same_on_s3(s3, name):
    bucket = s3.bucket()
    for file, data in files(STORED / name, sources=True).items():
        s3.client.put_object(Bucket=bucket, Key=f"old/{file}", Body=data)
    before = s3.contents(bucket, "old")
    if name in SAME:
        assert not repeat(name, f"s3://{bucket}/old").changed
    else:
        with pytest.raises(loader.UsageError, match="nothing was written"):
            repeat(name, f"s3://{bucket}/old", overwrite=name != "holdout")
    assert s3.contents(bucket, "old") == before


def test_a_folder_that_is_also_named_with_two_slashes(tmp_path):
    (tmp_path / "games").mkdir()
    (tmp_path / "games/a.txt").write_text("h8_h7_a1\n")
    convert([tmp_path / "games", f"/{tmp_path}/games"], tmp_path / "out")
    assert loader.Dataset(tmp_path / "out").source(0).file == "games/a.txt"
