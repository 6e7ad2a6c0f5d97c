"""Writers, appends, prunes, kills, removed files and readers in any order, against a plain model.

Each game is one position, whose label is the game's number.
"""

import contextlib
import itertools
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import loader
from loader.cli import main
from loader.dataset import log, pruning
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests.helpers import convert
from tests.runs import (
    die,
    die_at_step,
    in_forks,
    lying_locks,
    names_in,
    remove,
    share_of,
    stale_pointer,
)

OPENING, WINDOW, HOLDOUT = [220, 221], 4, 0.25
WRITERS = st.sampled_from([0, 1])
SHARES = st.sampled_from([None, None, HOLDOUT, 0])


def add(writer, number):
    writer.add_game([*OPENING, number], weight=[0, 0, 1], extras={"pair": [[0, 1]] * 3})


def moves_in(splits):
    return [move for data in splits if len(data) for move in data[:].move.tolist()]


def spelt(moves):
    return "_".join(map(loader.cell_name, moves))


@dataclass
class Player:
    """A writer, the share that it named, and its games that no commit has yet."""

    writer: loader.Writer | None
    share: float | None
    waiting: list[int] = field(default_factory=list)


class Run(RuleBasedStateMachine):
    """The model: `commits` has the games of every commit, and the first `pruned` are gone."""

    def __init__(self, folder, held_out):
        super().__init__()
        self.folder, self.held_out = Path(tempfile.mkdtemp(dir=folder)), held_out
        self.path, self.numbers = self.folder / "run", itertools.count()
        self.commits, self.pruned, self.val = [], 0, set()
        self.share = self.share_in_builds = None
        self.dead = Player(None, None)  # There is one at most, since a new writer recovers it.
        self.players = [self.open(HOLDOUT), self.open(None)]
        self.feed = loader.Feed(self.path, 2, window=WINDOW)
        self.play(0, 1, flushes=True)

    def open(self, share):
        writer = loader.Writer(self.path, "gomoku", flush_seconds=None, holdout=share)
        self.commit(self.dead)
        if share is not None:
            self.share = share
        return Player(writer, share)

    def commit(self, player):
        if player.waiting:
            self.share_in_builds = self.share if player.share is None else player.share
            if self.share_in_builds:
                self.val |= self.held_out.intersection(player.waiting)
            self.commits.append(player.waiting)
            player.waiting = []

    def games(self, split, commits):
        wanted = split == "val"
        return [game for commit in commits for game in commit if (game in self.val) == wanted]

    def newest_commit(self):
        """Without recovering anything, so that a dead writer's journal meets the later rules."""
        return Snapshot.open(locate(self.path)).commit

    def stored_splits(self):
        snapshot = Snapshot.open(locate(self.path))
        return [loader.Dataset(self.path, s, commit=snapshot.commit) for s in snapshot.split_sizes]

    def see_if_the_dead_writers_games_are_in(self):
        if self.newest_commit() > len(self.commits):
            self.commit(self.dead)

    def commits_to_prune(self, keep):
        counts = range(self.pruned, len(self.commits))
        enough = [n for n in counts if len(self.games("train", self.commits[n:])) >= keep]
        return max(enough, default=self.pruned)

    @rule(writer=WRITERS, count=st.integers(1, 3), flushes=st.booleans())
    def play(self, writer, count, flushes):
        player = self.players[writer]
        for number in itertools.islice(self.numbers, count):
            add(player.writer, number)
            player.waiting.append(number)
        if flushes:
            player.writer.flush()
            self.commit(player)

    @rule(writer=WRITERS, commits=st.integers(1, 2))
    def play_while_the_pointer_lags(self, writer, commits):
        with stale_pointer():
            for _ in range(commits):
                self.play(writer, 1, flushes=True)

    @rule(writer=WRITERS, share=SHARES)
    def play_and_reopen(self, writer, share):
        self.play(writer, 1, flushes=True)
        self.players[writer].writer.close()
        self.players[writer] = self.open(share)

    @rule(twice=st.booleans())
    def append(self, twice):
        self.look()
        number = next(n for n in self.numbers if n not in self.held_out)
        file = self.folder / f"{number}.txt"
        file.write_text(f"{spelt([*OPENING, number])}\n")
        self.commits.append([number])
        for repeat in range(1 + twice):
            summary = convert(file, self.path, append=True, where="ply == 2")
            assert (summary.commit, summary.changed) == (len(self.commits), not repeat)
        if share := Snapshot.open(locate(self.path)).appended[-1].options["holdout"]:
            self.share_in_builds = share

    @rule(step=st.integers(0, 30), share=SHARES)
    def kill_a_writer(self, step, share):
        def flush():
            for number in games:
                add(writer, number)
            die_at_step(step)
            writer.flush()
            die()

        writer, games = self.open(share).writer, list(itertools.islice(self.numbers, 2))
        assert in_forks(flush) == [-9]
        self.dead = Player(None, share, games)
        self.see_if_the_dead_writers_games_are_in()

    def has_a_dead_writers_journal(self):
        living = sum(bool(player.waiting) for player in self.players)
        return len(list(self.path.glob("journals/*"))) > living

    @precondition(has_a_dead_writers_journal)
    @rule(step=st.integers(0, 30))
    def kill_a_recoverer(self, step):
        in_forks(lambda: (die_at_step(step), recover(locate(self.path))))
        self.see_if_the_dead_writers_games_are_in()

    def look(self):
        loader.Dataset(self.path)
        self.commit(self.dead)

    @rule(writer=WRITERS)
    def take_a_living_writers_journal(self, writer):
        self.look()
        self.players[1 - writer].writer.flush()
        self.commit(self.players[1 - writer])
        self.play(writer, 1, flushes=False)
        with lying_locks():
            loader.Dataset(self.path)
        self.commit(self.players[writer])

    @rule(keep=st.integers(WINDOW, 10), step=st.none() | st.integers(0, 30))
    def prune(self, keep, step):
        if step is None:
            self.commit(self.dead)
            wanted = self.commits_to_prune(keep)
            deleted = self.games("train", self.commits[self.pruned : wanted])
            assert loader.prune(self.path, keep) == len(deleted)
            builds = {file.parent for file in self.path.glob("*/*.tar")}
            assert len(builds) == len(self.commits) - wanted
        else:
            in_forks(lambda: (die_at_step(step), loader.prune(self.path, keep)))
            self.see_if_the_dead_writers_games_are_in()
            wanted = self.commits_to_prune(keep)
            if moves_in(self.stored_splits()) == self.left():
                return
        self.pruned = wanted

    @rule(data=st.data(), writer=WRITERS)
    def remove_files_and_repair(self, data, writer):
        dataset, player = Snapshot.open(locate(self.path)), self.players[writer]
        newest = dataset.commit
        if dataset.log.pointed_to() != newest and not dataset.log.mark_file(newest).exists():
            self.look()  # Its writer died just after the commit, so nothing else has its number.
        files = sorted(
            name for name in names_in(self.path) if name.startswith(("commits", "manif"))
        )
        # With both the manifest and its copy gone, nothing would say what was pruned.
        spared = [data.draw(st.sampled_from(["manifest.json", ".manifest"]))]
        if self.share != self.share_in_builds or self.dead.waiting or player.waiting:
            spared.append(".holdout")  # Only this file knows the share that is to be used.
        # Nor would anything but `verify` notice a commit that is lost with all signs of it.
        spared += data.draw(
            st.sampled_from([[".newest", ".mark"], [f"{n}.json" for n in range(10)]])
        )
        files = [name for name in files if not name.endswith(tuple(spared))]
        chosen = data.draw(st.sets(st.sampled_from(range(16)), min_size=1))
        remove(self.path, {files[-1 - number % len(files)] for number in chosen}.__contains__)
        shards = {name for name in names_in(self.path) if name.endswith(".tar")}

        (self.folder / "other.txt").write_text("a1_a2\n")
        with pytest.raises(loader.LoaderError):
            convert(self.folder / "other.txt", self.path)
        with contextlib.suppress(loader.DataError):
            player.writer.flush()
            self.commit(player)
        assert shards <= set(names_in(self.path))
        assert main(["repair", str(self.path)]) == 0
        with pytest.raises(loader.UsageError, match="another name"):
            player.writer.add_game([0], extras={"pair": 1})
        self.commit(self.dead)
        player.writer.flush()
        self.commit(player)

    @rule(resumes=st.booleans())
    def train(self, resumes):
        self.commit(self.dead)
        games = self.games("train", self.commits)
        assert self.feed.refresh() == len(self.commits)
        if not games:
            return
        resumes = resumes and len(games) > 2  # A state from an epoch's end starts the next one.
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
        splits = self.stored_splits()
        assert moves_in(splits) == self.left()
        assert splits[0].commit == len(self.commits)
        assert splits[0].indices.stop == len(self.games("train", self.commits))
        assert share_of(self.path) == self.share

    def teardown(self):
        for player in self.players:
            player.writer.close()
        self.look()
        assert main(["verify", str(self.path)]) == 0
        assert not list(self.path.glob("journals/*"))
        shutil.rmtree(self.folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::loader.LoaderWarning")
def test_a_run_against_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SUMMARY_COMMITS", 3)
    monkeypatch.setattr(pruning, "_DELETIONS", 1)
    with loader.Writer(tmp_path / "all", "gomoku", holdout=HOLDOUT) as writer:
        for number in range(200):
            add(writer, number)
    held_out = set(loader.Dataset(tmp_path / "all", "val")[:].move.tolist())
    limits = settings(max_examples=6, stateful_step_count=30)  # The profile fixes the seed.
    run_state_machine_as_test(lambda: Run(tmp_path, held_out), settings=limits)
