"""A growing dataset remembers what share of its games is held out."""

import itertools
import shutil

import pytest

import loader
from loader.cli import main
from tests.helpers import ROOT, convert
from tests.runs import die, in_forks, remove, set_share, share_of, stored

FIXTURES = ROOT / "tests/fixtures"
GAMES = 20


def add_games(writer):
    for cell in range(GAMES):
        writer.add_game([cell])


def held_out_by(path, **options):
    """How many of the same twenty games a new writer sends to `val`."""
    with loader.Writer(path, "gomoku", **options) as writer:
        before = loader.Dataset(path).indices.stop
        add_games(writer)
    return GAMES - (loader.Dataset(path).indices.stop - before)


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.cluster)])
def path(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "run"
    return f"s3://{request.getfixturevalue('s3').bucket()}/run"


def test_a_share_holds_until_another_is_named(path):
    assert share_of(path) == held_out_by(path) == 0
    half = held_out_by(path, holdout=0.5)
    assert 0 < half == held_out_by(path) < GAMES
    loader.prune(path, 1)
    assert (share_of(path), share_of(path, 0.1)) == (0.5, 0.1)
    assert held_out_by(path, holdout=0) == held_out_by(path) == 0
    set_share(path, 0.5)
    assert held_out_by(path) == half


def test_writers_that_are_open_together(tmp_path):
    """One that names no share follows the dataset's, even if it opened first and then died."""
    heir = loader.Writer(tmp_path, "gomoku")
    none_held_out = loader.Writer(tmp_path, "gomoku", holdout=0)
    loader.Writer(tmp_path, "gomoku", holdout=1)
    in_forks(lambda: (add_games(heir), die()))
    with heir, none_held_out:
        add_games(heir)
        none_held_out.add_game([0])
    assert [len(loader.Dataset(tmp_path, split)) for split in ("train", "val")] == [1, 2 * GAMES]


@pytest.mark.parametrize("share", [0.5, 0])
def test_a_lost_or_damaged_share_is_repaired(tmp_path, share):
    held_out_by(tmp_path, holdout=0.9)
    expected = held_out_by(tmp_path, holdout=share)
    (file,) = tmp_path.glob("*.holdout")
    file.write_bytes(file.read_bytes().replace(b":0.", b":1."))
    with pytest.raises(loader.DataError, match=r"\.holdout is damaged.*repair"):
        loader.Writer(tmp_path, "gomoku")
    assert (main(["verify", str(tmp_path)]), main(["repair", str(tmp_path)])) == (3, 0)
    assert held_out_by(tmp_path) == expected
    remove(tmp_path, lambda name: name.startswith(("commits-", "manifest")))
    assert (main(["repair", str(tmp_path)]), held_out_by(tmp_path)) == (0, expected)


@pytest.mark.parametrize("append", [False, True])
def test_a_conversions_share_counts_as_stored_and_outlasts_it(tmp_path, append):
    lines = (f"{a}1_{b}2_h8\n" for a, b in itertools.product("abcde", repeat=2))
    (tmp_path / "games.txt").write_text("".join(lines))
    convert(tmp_path / "games.txt", run := tmp_path / "run", holdout=0.5, append=append)
    assert share_of(run) == 0.5
    (tmp_path / "more.txt").write_text("h8_h9\n")
    convert(tmp_path / "more.txt", tmp_path / "more")
    convert(tmp_path / "more", run, append=True)
    loader.prune(run, 1)
    assert held_out_by(run) == held_out_by(tmp_path / "twin", holdout=0.5)


def test_an_older_run_with_a_val_needs_its_share_once(tmp_path):
    run = shutil.copytree(FIXTURES / "v3/pruned", tmp_path / "run")
    before = set(stored(run))
    for use in (lambda: loader.Writer(run, "gomoku"), lambda: share_of(run)):
        with pytest.raises(loader.UsageError, match=r"has a val split.*holdout= or --holdout"):
            use()
    assert set(stored(run)) == before
    assert held_out_by(run, holdout=0.5) == held_out_by(run) > 0
