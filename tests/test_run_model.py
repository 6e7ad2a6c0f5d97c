"""Writers, appends, prunes, kills, removed files and readers in any order, against a plain model.

Each game is one position, whose label is the game's number.
"""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import loader
from loader.cli import main
from loader.dataset import commits, pruning
from tests.helpers import convert
from tests.runs import die_at_step, in_forks, remove, stored

OPENING, WINDOW, HOLDOUT = [220, 221], 4, 0.25
WRITERS = st.sampled_from([0, 1])


def add(writer, number):
    writer.add_game([*OPENING, number], weight=[0, 0, 1])


def spelt(moves):
    return "_".join(map(loader.cell_name, moves))


class Run(RuleBasedStateMachine):
    """The model: `commits` has the games of every commit, and the first `pruned` are gone."""

    def __init__(self, folder, held_out):
        super().__init__()
        self.folder, self.held_out = Path(tempfile.mkdtemp(dir=folder)), held_out
        self.path, self.numbers = self.folder / "run", itertools.count()
        self.commits, self.pruned = [], 0
        self.unfinished = set()  # games of killed writers, which a repair may still find
        self.writers, self.waiting = [self.open(), self.open()], [[], []]
        self.feed = loader.Feed(self.path, 2, window=WINDOW)

    def open(self):
        return loader.Writer(self.path, "gomoku", flush_seconds=None, holdout=HOLDOUT)

    def games(self, split, commits):
        wanted = split == "val"
        return [game for commit in commits for game in commit if (game in self.held_out) == wanted]

    def stored_games(self, split, commit=None):
        data = loader.Dataset(self.path, commit=commit)
        with contextlib.suppress(loader.UsageError):  # No game has been held out yet.
            data = loader.Dataset(self.path, split, commit=commit)
            return data[:].move.tolist() if len(data) else []
        return []

    def take_in_commits(self, allowed):
        """For a step whose result the model cannot foresee. New commits must be of these games."""
        for commit in range(len(self.commits) + 1, loader.Dataset(self.path).commit + 1):
            found = {*self.stored_games("train", commit), *self.stored_games("val", commit)}
            new = found.difference(*self.commits)
            assert new
            assert new <= allowed
            self.commits.append(sorted(new))

    def commits_to_prune(self, keep):
        counts = range(self.pruned, len(self.commits))
        enough = [n for n in counts if len(self.games("train", self.commits[n:])) >= keep]
        return max(enough, default=self.pruned)

    @rule(writer=WRITERS, count=st.integers(1, 3), flushes=st.sampled_from([True, True, False]))
    def play(self, writer, count, flushes):
        for number in itertools.islice(self.numbers, count):
            add(self.writers[writer], number)
            self.waiting[writer].append(number)
        if flushes:
            self.writers[writer].flush()
            self.commits.append(self.waiting[writer])
            self.waiting[writer] = []

    @rule(writer=WRITERS)
    def play_and_reopen(self, writer):
        self.play(writer, 1, flushes=True)
        self.writers[writer].close()
        self.writers[writer] = self.open()

    @rule(twice=st.booleans())
    def append(self, twice):
        number = next(n for n in self.numbers if n not in self.held_out)
        file = self.folder / f"{number}.txt"
        file.write_text(f"{spelt(OPENING)}:{spelt([number])}\n")
        self.commits.append([number])
        for repeat in range(1 + twice):
            summary = convert(file, self.path, append=True)
            assert (summary.commit, summary.changed) == (len(self.commits), not repeat)

    @rule(step=st.integers(0, 40))
    def kill_a_writer(self, step):
        def flush():
            writer = self.open()
            for number in games:
                add(writer, number)
            die_at_step(step)
            writer.flush()

        games, before = list(itertools.islice(self.numbers, 2)), len(self.commits)
        (code,) = in_forks(flush)
        self.take_in_commits(set(games))
        assert self.commits[before:] in ([[games]] if code == 0 else [[], [games]])
        if len(self.commits) == before:
            self.unfinished.update(games)

    @rule(keep=st.integers(WINDOW, 10), step=st.none() | st.integers(0, 30))
    def prune(self, keep, step):
        wanted = self.commits_to_prune(keep)
        if step is None:
            deleted = self.games("train", self.commits[self.pruned : wanted])
            assert loader.prune(self.path, keep) == len(deleted)
        else:
            in_forks(lambda: (die_at_step(step), loader.prune(self.path, keep)))
            if self.stored_games("train") + self.stored_games("val") == self.left():
                return
        self.pruned = wanted

    @rule(data=st.data(), writer=WRITERS)
    def remove_files_and_repair(self, data, writer):
        files = sorted(name for name in stored(self.path) if name.startswith(("commits", "manif")))
        # With both the manifest and its copy gone, nothing would say what was pruned.
        spared = data.draw(st.sampled_from(["manifest.json", ".manifest"]))
        files = [name for name in files if not name.endswith(spared)]
        chosen = data.draw(st.sets(st.sampled_from(range(12)), min_size=1))
        remove(self.path, {files[-1 - number % len(files)] for number in chosen}.__contains__)
        shards = {name for name in stored(self.path) if name.endswith(".tar")}

        (self.folder / "other.txt").write_text("a1_a2\n")
        with pytest.raises(loader.LoaderError):
            convert(self.folder / "other.txt", self.path)
        with contextlib.suppress(loader.DataError):
            self.writers[writer].flush()
        assert shards <= stored(self.path).keys()
        assert main(["repair", str(self.path)]) == 0
        self.writers[writer].flush()
        self.take_in_commits(self.unfinished | set(self.waiting[writer]))
        assert not set(self.waiting[writer]).difference(*self.commits)
        self.waiting[writer] = []

    @rule(resumes=st.booleans())
    def train(self, resumes):
        games = self.games("train", self.commits)
        assert self.feed.refresh() == len(self.commits)
        if not games:
            return
        batches = [next(iter(self.feed))] if resumes else []
        if resumes:
            state, self.feed = self.feed.state_dict(), loader.Feed(self.path, 1, window=WINDOW)
            self.feed.load_state_dict(state)
        real = [batch[batch.mask] for batch in [*batches, *self.feed]]
        found = [pair for b in real for pair in zip(b.index.tolist(), b.move.tolist(), strict=True)]
        assert sorted(found) == list(enumerate(games))[-WINDOW:]

    def left(self):
        commits = self.commits[self.pruned :]
        return self.games("train", commits) + self.games("val", commits)

    @invariant()
    def holds_what_the_model_does(self):
        assert self.stored_games("train") + self.stored_games("val") == self.left()
        data = loader.Dataset(self.path)
        assert data.commit == len(self.commits)
        assert data.indices.stop == len(self.games("train", self.commits))

    def teardown(self):
        for writer in self.writers:
            writer.close()
        assert main(["verify", str(self.path)]) == 0
        shutil.rmtree(self.folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::loader.LoaderWarning")
def test_a_run_against_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr(commits, "SUMMARY_COMMITS", 3)
    monkeypatch.setattr(pruning, "_DELETIONS", 1)
    (tmp_path / "all.txt").write_text("".join(f"{spelt([*OPENING, n])}\n" for n in range(200)))
    convert(tmp_path / "all.txt", tmp_path / "all", holdout=HOLDOUT, where="ply == 2")
    held_out = set(loader.Dataset(tmp_path / "all", "val")[:].move.tolist())
    limits = settings(max_examples=6, stateful_step_count=30)  # The profile fixes the seed.
    run_state_machine_as_test(lambda: Run(tmp_path, held_out), settings=limits)
