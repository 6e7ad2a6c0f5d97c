"""Adding conversions to a dataset with --append."""

import json
import shutil

import pytest

import loader
from loader.cli import main
from loader.dataset.publish import Appender
from tests.helpers import ROOT, convert, files, indices, samples

V1 = ROOT / "tests/fixtures/v1"


@pytest.mark.parametrize("case", ["grown", "moved", "rotated", "other flags", "a Writer's"])
def test_appending_never_doubles_what_is_there(tmp_path, case):
    (source := tmp_path / "source").mkdir()

    def add(*rows):
        for row in rows:
            if case == "a Writer's":
                with loader.Writer(source, "gomoku") as writer:
                    writer.add_game([row, 112])
            else:
                (source / f"{row}.txt").write_text(f"a{row}_h8\n")

    add(1, 2)
    convert(source, tmp_path / "run", append=True)
    before = files(tmp_path / "run", sources=True)
    add(*[3] * (case != "other flags"))
    if case == "moved":
        source = source.rename(tmp_path / "elsewhere")
    if case == "rotated":
        (source / "1.txt").unlink()
    with pytest.raises(loader.UsageError, match=r"already has [12] of these"):
        convert(source, tmp_path / "run", append=True, seed=int(case == "other flags"))
    assert files(tmp_path / "run", sources=True) == before
    (tmp_path / "new.txt").write_text("a1_h8\na9_h8\n")  # One game is the same by chance.
    assert convert(tmp_path / "new.txt", tmp_path / "run", append=True).commit == 2


@pytest.mark.parametrize("by", ["game", "position"])
def test_an_append_inherits_the_holdout_or_sets_it(tmp_path, by):
    def held_out(row, folder, **options):
        file = tmp_path / f"{row}.txt"
        file.write_text("".join(f"{letter}{row}_h8_h9\n" for letter in "abcdefg"))
        return convert(file, tmp_path / folder, **options).positions.get("val", 0)

    held_out(1, "run", holdout=0.4, holdout_by=by)
    assert held_out(2, "run", append=True) == held_out(2, "a", holdout=0.4, holdout_by=by) > 0
    assert held_out(3, "run", append=True, holdout=0) == held_out(4, "run", append=True) == 0
    held_out(5, "run", append=True, holdout=0.99)
    with loader.Writer(tmp_path / "run", "gomoku") as writer:
        before = len(loader.Dataset(tmp_path / "run", "val"))
        writer.add_game([1, 2, 3])
    assert len(loader.Dataset(tmp_path / "run", "val")) == before + 3


def games_file(folder, row):
    (file := folder / f"{row}.txt").write_text("".join(f"{c}{row}_h8_h9\n" for c in "abcdefg"))
    return file


@pytest.mark.parametrize("source", ["a file", "a dataset"])
@pytest.mark.parametrize("since", ["nothing", "no sources", "a prune"])
def test_a_repeated_append_is_known_after_the_share_has_changed(tmp_path, source, since):
    convert(games_file(tmp_path, 1), run := tmp_path / "run", holdout=0.4)
    more = games_file(tmp_path, 2)
    if source == "a dataset":
        convert(more, more := tmp_path / "more")
    assert convert(more, run, append=True, dedup="exact").positions["val"]
    with loader.Writer(run, "gomoku", holdout=0.001) as writer:
        writer.add_game([1, 2])
    for file in run.rglob("sources.bin") if since == "no sources" else ():
        file.unlink()
    if since == "a prune":
        loader.prune(run, 1)
    before = files(run, sources=True)
    assert not convert(more, run, append=True, dedup="exact").changed
    assert files(run, sources=True) == before


@pytest.mark.parametrize("by", ["game", "position"])
def test_what_an_appended_dataset_holds_out_stays_so(tmp_path, by):
    convert(
        games_file(tmp_path, 1), run := tmp_path / "run", append=True, holdout=1e-6, holdout_by=by
    )
    held = convert(games_file(tmp_path, 2), tmp_path / "held", holdout=0.4).positions
    assert convert(tmp_path / "held", run, append=True).positions == held


@pytest.mark.parametrize("append", [False, True])
def test_a_dataset_made_from_another_knows_its_share(tmp_path, append):
    convert(games_file(tmp_path, 1), tmp_path / "first", holdout=0.4)
    convert(tmp_path / "first", tmp_path / "second", append=append)
    expected = convert(games_file(tmp_path, 2), tmp_path / "alone", holdout=0.4).positions
    assert convert(tmp_path / "2.txt", tmp_path / "second", append=True).positions == expected


def test_other_players_may_repeat_a_game_in_a_file_of_the_same_name(tmp_path):
    for day, cell in (("one", "bb"), ("two", "cc")):
        (folder := tmp_path / day / "games").mkdir(parents=True)
        (folder / "0.sgf").write_text(f"(;SZ[5]PB[{day}];B[aa])")
        (folder / "1.sgf").write_text(f"(;SZ[5];B[{cell}])")
        assert convert(folder, tmp_path / "run", append=True).changed


@pytest.mark.parametrize("first", ["the conversion", "a commit"])
def test_new_rows_are_appended_though_the_sources_were_deleted(tmp_path, first):
    for name, text in {"1.txt": "a1_h8\n", "2.txt": "b2_h8\n"}.items():
        (tmp_path / name).write_text(text)
    convert(tmp_path / "1.txt", run := tmp_path / "run", append=first == "a commit")
    for file in [*run.rglob("sources.bin"), *run.rglob("*.sources")]:
        file.unlink()
    assert not convert(tmp_path / "1.txt", run, append=True).changed
    summary = convert(tmp_path / "2.txt", run, append=True)
    assert (summary.changed, "not checked" in str(summary)) == (True, True)
    assert sorted(loader.Dataset(run)[:].move.tolist()) == [0, 16, 112, 112]


def test_a_file_is_known_again_whichever_folder_is_named(tmp_path):
    (tmp_path / "games/2024").mkdir(parents=True)
    for number in (1, 2, 3):
        (tmp_path / f"games/2024/{number}.txt").write_text(f"a{number}_h8\n")
        if number == 2:
            convert(tmp_path / "games", tmp_path / "run")
    with pytest.raises(loader.UsageError, match="already has 1 of these"):
        convert([tmp_path / f"games/2024/{n}.txt" for n in (2, 3)], tmp_path / "run", append=True)


def test_appending_to_a_dataset_of_the_first_release(tree_file, tmp_path, capsys):
    path = shutil.copytree(V1 / "gomoku", tmp_path / "old")
    summary = convert(tree_file, path, append=True)
    assert (summary.commit, summary.changed) == (1, True)
    convert(tree_file, tmp_path / "alone")
    assert samples(path) == samples(V1 / "gomoku") + samples(tmp_path / "alone")
    assert json.loads((path / "manifest.json").read_text())["version"] == 4  # which that refuses

    before = files(path, sources=True)
    assert not convert(tree_file, path, append=True).changed
    again = convert(V1 / "gomoku.txt", path, overwrite=True)  # its first conversion
    assert (again.changed, again.warnings) == (False, [])
    assert files(path, sources=True) == before

    saved, feed = json.loads((V1 / "state.json").read_text()), loader.Feed(path, 4, seed=7)
    feed.load_state_dict(saved["state"])
    assert (indices(feed), feed.commit, feed.refresh()) == (saved["indices"], 0, 1)
    main(["info", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["positions"] == {"train": samples(path).total()}


@pytest.mark.parametrize("others", [(1, 2), (1, 2, 3), (4,)])
@pytest.mark.parametrize("moment", ["__init__", "commit"])
def test_two_appends_at_once(tmp_path, monkeypatch, others, moment):
    """Another append is committed while this one, of the files 1, 2 and 3, is under way."""

    def append(*numbers):
        return convert([tmp_path / f"{n}.txt" for n in numbers], tmp_path / "run", append=True)

    def interrupted(self, *arguments, real=getattr(Appender, moment)):  # noqa: B008
        monkeypatch.undo()
        append(*others)
        return real(self, *arguments)

    for number in range(1, 5):
        (tmp_path / f"{number}.txt").write_text(f"a{number}_h8\n")
    monkeypatch.setattr(Appender, moment, interrupted)
    if others == (1, 2):
        with pytest.raises(loader.UsageError, match="already has 2 of these"):
            append(1, 2, 3)
    else:
        summary = append(1, 2, 3)
        assert (summary.commit, summary.changed) == ((2, True) if others == (4,) else (1, False))
    data = loader.Dataset(tmp_path / "run")
    assert len(data) == {(1, 2): 4, (1, 2, 3): 6, (4,): 8}[others]
    assert len(list(tmp_path.glob("run/*/sources.bin"))) == data.commit
