"""Repeating a conversion that an earlier release finished, and may have read differently."""

import contextlib
import shutil
from unittest import mock

import pytest

import loader
from loader import readers
from loader.readers.records import Record
from tests.helpers import ROOT, convert, files, whole

FIXTURES = ROOT / "tests/fixtures"
FIRST_RELEASE = FIXTURES / "v1/repeated"  # its output, beside the sources
PASSED_OVER_THEN = ("renju-plain.txt", "more.sgfs")
FLAGS = pytest.mark.parametrize("flags", [{}, {"append": True}], ids=str)


def first_release(tmp_path, game):
    """The files that it read, of which some are read differently now, and what it made of them."""
    ignore = shutil.ignore_patterns(*PASSED_OVER_THEN)
    source = shutil.copytree(FIRST_RELEASE / game, tmp_path / "source", ignore=ignore)
    return source, shutil.copytree(FIRST_RELEASE / f"{game}-shards", tmp_path / "dest")


@contextlib.contextmanager
def later_release(changes_moves=False):
    """One whose readers find a result in every game, and perhaps other moves."""
    parse = readers.parse

    def corrected(file, wanted):
        for record in parse(file, wanted):
            if isinstance(record, Record):
                record.score = 1
                if changes_moves:
                    record.actions = [action + 1 for action in record.actions]
            yield record

    with (
        mock.patch.object(readers, "parse", corrected),
        mock.patch.object(readers, "REVISION", readers.REVISION + 1),
    ):
        yield


def write(file, text="a1_h8\nb2_h8\n"):
    file.write_text(text)
    return file


def add_a_game(dest):
    with loader.Writer(dest, "gomoku") as writer:
        writer.add_game(["o1", "o2", "o3"])


def assert_left_alone(source, dest, **flags):
    before = files(dest, sources=True)
    summary = convert(source, dest, **flags)
    assert not summary.changed
    assert all(words in str(summary) for words in ("earlier release", "--overwrite"))
    assert ["Nothing was written" in warning for warning in summary.warnings] == [True]
    assert files(dest, sources=True) == before
    return summary


@FLAGS
@pytest.mark.parametrize("game", ["gomoku", "go"])
def test_what_the_first_release_finished_is_left_alone(tmp_path, game, flags):
    source, dest = first_release(tmp_path, game)
    summary = assert_left_alone(source, dest, **flags)
    assert summary.positions == {"train": len(loader.Dataset(dest))}
    assert summary.rows_read == len(loader.Dataset(dest))


@pytest.mark.parametrize("game", ["gomoku", "go"])
def test_overwrite_reads_it_afresh(tmp_path, game):
    source, dest = first_release(tmp_path, game)
    before = files(dest)
    assert convert(source, dest, overwrite=True).changed
    convert(source, tmp_path / "anew")
    assert files(dest, sources=True) == files(tmp_path / "anew", sources=True)
    assert files(dest).keys() != before.keys()


def test_what_is_read_as_before_is_mended_and_gains_sources_only_with_overwrite(tmp_path):
    source, stored = FIXTURES / "v1/gomoku.txt", FIXTURES / "v1/gomoku"
    dest = shutil.copytree(stored, tmp_path / "dest")
    next(dest.rglob("*.tar")).write_bytes(b"damaged")
    summary = convert(source, dest)
    assert ("--overwrite" in str(summary), summary.warnings) == (True, [])
    assert files(dest, sources=True) == files(stored)
    convert(source, dest, overwrite=True)
    assert files(dest) == files(stored)
    assert loader.Dataset(dest).source(0).file == str(source)


@pytest.mark.parametrize("flags", [{}, {"append": True}, {"overwrite": True}], ids=str)
def test_what_was_appended_is_never_dropped(tmp_path, flags):
    source, dest = first_release(tmp_path, "gomoku")
    add_a_game(dest)
    assert "new place" in str(assert_left_alone(source, dest, **flags))
    assert len(loader.Dataset(dest)) == 5 + 3


@pytest.mark.parametrize("game", ["gomoku", "go", "othello"])
def test_another_number_of_rows_is_a_different_dataset(tmp_path, game):
    """Each folder has files that the first release passed over, or that are set aside now."""
    dest = shutil.copytree(FIRST_RELEASE / f"{game}-shards", tmp_path / "dest")
    with pytest.raises(loader.UsageError, match=r"different dataset.*earlier release"):
        convert(FIRST_RELEASE / game, dest, max_bad=1)
    assert files(dest, sources=True) == files(FIRST_RELEASE / f"{game}-shards")
    assert convert(FIRST_RELEASE / game, dest, max_bad=1, overwrite=True).changed


def test_other_options_or_another_game_are_a_different_dataset(tmp_path):
    source, dest = first_release(tmp_path, "gomoku")
    with pytest.raises(loader.UsageError, match="different dataset"):
        convert(source, dest, seed=1)
    with pytest.raises(loader.UsageError, match="different dataset"):
        convert(write(tmp_path / "five-moves.txt", "f5d6c3d3c4\n"), dest)
    convert(source, dest, seed=1, overwrite=True)
    assert "opening" in whole(dest).extras


def test_an_append_that_cannot_be_checked_for_repeats_says_so(tmp_path):
    _, dest = first_release(tmp_path, "gomoku")
    assert "not checked" in str(convert(FIRST_RELEASE / "gomoku", dest, append=True))
    assert "not checked" not in str(convert(write(tmp_path / "a.txt"), tmp_path / "b", append=True))


def test_a_lost_shard_is_not_called_up_to_date(tmp_path):
    source, dest = first_release(tmp_path, "go")
    next(dest.rglob("*.tar")).unlink()
    with pytest.raises(loader.DataError, match=r"train-000000\.tar.*--overwrite"):
        convert(source, dest)


@FLAGS
@pytest.mark.parametrize("case", ["other results", "other moves", "moved files"])
def test_a_later_release_leaves_this_ones_alone(tmp_path, case, flags):
    source, dest = write(tmp_path / "games.txt"), tmp_path / "dest"
    convert(source, dest, **flags)
    if case == "moved files":
        source = source.rename(tmp_path / "elsewhere.txt")
    with later_release(changes_moves=case == "other moves"):
        assert assert_left_alone(source, dest, **flags).commit == (1 if flags else None)


def test_a_later_release_leaves_a_stored_commit_alone(tmp_path):
    dest = shutil.copytree(FIXTURES / "v2/grown", tmp_path / "dest")
    with later_release():
        assert_left_alone(write(tmp_path / "more.txt", "a1_b2_c3\n"), dest, append=True)


def test_new_files_with_as_many_rows_are_appended(tmp_path):
    """Self-play programs write files of a fixed number of rows."""
    convert(write(tmp_path / "1.txt"), tmp_path / "dest", append=True)
    with later_release():
        added = convert(write(tmp_path / "2.txt", "a1_h8\nc3_h8\n"), tmp_path / "dest", append=True)
    assert (added.changed, added.commit) == (True, 2)
    for file in (tmp_path / "dest").rglob("sources.bin"):
        file.unlink()
    third = write(tmp_path / "3.txt", "d4_h8\ne5_h8\n")
    assert convert(third, tmp_path / "dest", append=True).commit == 3


@pytest.mark.parametrize("release", [contextlib.nullcontext, later_release])
def test_within_one_release_an_edited_source_is_a_different_dataset(tmp_path, release):
    with release():
        convert(write(tmp_path / "games.txt"), tmp_path / "dest")
        with pytest.raises(loader.UsageError, match="different dataset"):
            convert(write(tmp_path / "games.txt", "a1_h8\nc3_h8\n"), tmp_path / "dest")


@pytest.mark.cluster
@FLAGS
def test_the_same_on_s3(s3, tmp_path, flags):
    source, dest = first_release(tmp_path, "go")
    bucket = s3.bucket()
    for name, data in files(dest).items():
        s3.client.put_object(Bucket=bucket, Key=f"old/{name}", Body=data)
    assert "earlier release" in str(convert(source, f"s3://{bucket}/old", **flags))
    assert s3.contents(bucket, "old") == files(dest)

    convert(write(tmp_path / "games.txt"), f"s3://{bucket}/new", **flags)
    before = s3.contents(bucket, "new")
    with later_release():
        summary = convert(tmp_path / "games.txt", f"s3://{bucket}/new", **flags)
    assert "earlier release" in str(summary)
    assert s3.contents(bucket, "new") == before


def test_the_revision_is_raised_whenever_a_reader_changes(tmp_path):
    """If an id here changes, raise `readers.REVISION`, and then state the new values."""
    sources = {game: FIRST_RELEASE / game for game in ("gomoku", "go", "othello")}
    sources["sgfs"] = FIXTURES / "odd-inputs/sgfs"
    ids = {}
    for name, source in sources.items():
        convert(source, tmp_path / name, max_bad=1)
        ids[name] = next((tmp_path / name).rglob("*.tar")).parent.name
    assert readers.REVISION == 2
    assert ids == {
        "gomoku": "4450187552228250",
        "go": "d46824af720eb73c",
        "othello": "4f34373f2aed03d5",
        "sgfs": "29b65920a8960bef",
    }
