"""A state machine that holds the feeds of several ranks to a plain model of their place."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import loader
from loader.hashing import derive_key, permute_all

GAME, COMMITS = 7, 12  # A commit is one game of so many positions.
OPTIONS = st.sampled_from(
    [
        {},
        {"window": 17},
        {"epoch_size": 11},
        {"window": 12, "epoch_size": 25},
        {"window": 10, "reuse": 2},
        {"reuse": 1},
    ]
)
RANKS, BATCH_SIZES = st.integers(1, 3), st.integers(1, 5)


@dataclass(frozen=True)
class Epoch:
    """`size` samples from `start` on, in an endless line of passes through the `window`."""

    number: int
    window: range
    start: int
    size: int

    def samples(self):
        found, length = [], len(self.window)
        for place in range(self.start, self.start + self.size):
            key = derive_key("positions", 0, place // length)
            found.append(self.window[permute_all(np.array([place % length]), length, key)[0]])
        return found


def planned(options, number, commit, fresh):
    """That epoch, for a feed that has had nothing else."""
    window = range(commit * GAME)[-options.get("window", commit * GAME) :]
    size = options.get("epoch_size", len(window))
    if "reuse" in options:
        size = options["reuse"] * min(len(window) if fresh is None else fresh, len(window))
    return Epoch(number, window, number * size, size)


def taking_over(options, old, place, new):
    """`new`, starting where `old` stands at `place`."""
    length = len(old.window)
    if new.window != old.window:
        place = (place // length + 1) * len(new.window)
    elif not options.keys() & {"epoch_size", "reuse"}:
        place += -place % length
    return replace(new, start=place)


def cut(samples, batch_size, ranks):
    """The steps. The last takes from the one before if it would leave a rank with nothing."""
    size = batch_size * ranks
    steps = [samples[at : at + size] for at in range(0, len(samples), size)]
    if len(steps) > 1 and len(steps[-1]) < ranks and batch_size > 1:
        both = steps[-2] + steps[-1]
        steps[-2:] = both[:-ranks], both[-ranks:]
    return steps


class Feeds(RuleBasedStateMachine):
    path = None

    @initialize(options=OPTIONS, ranks=RANKS, batch_size=BATCH_SIZES)
    def open(self, options, ranks, batch_size):
        self.make(options, ranks, batch_size)
        self.epoch = planned(options, 0, 2, None)
        self.skip = 0  # samples of that epoch that the next loop leaves out
        self.is_over = self.is_loaded = self.has_trained = False
        self.fresh = None
        self.shown = 0  # by `feed.epoch`
        self.handed_out = (self.epoch, 0)  # what a state would say

    def make(self, options, ranks, batch_size):
        self.options, self.batch_size = options, batch_size
        self.feeds = [
            loader.Feed(self.path, batch_size, rank=rank, world_size=ranks, commit=2, **options)
            for rank in range(ranks)
        ]

    def later(self, number, commit=None):
        old = self.epoch
        new = planned(self.options, number, commit or old.window.stop // GAME, self.fresh)
        new = taking_over(self.options, old, old.start + old.size, new)
        return replace(new, start=new.start + (number - old.number - 1) * new.size)

    def upcoming(self):
        return (self.later(self.epoch.number + 1), 0) if self.is_over else (self.epoch, self.skip)

    def move_to(self, epoch):
        self.epoch, self.shown, self.handed_out = epoch, epoch.number, (epoch, 0)
        self.skip, self.is_over, self.is_loaded = 0, False, False

    @rule(count=st.sampled_from([None, None, 1, 1, 2, 3]))
    def loop(self, count):
        """To the end, or with a break. A count of 1 is a look."""
        epoch, skip = self.upcoming()
        steps = cut(epoch.samples()[skip:], self.batch_size, len(self.feeds))
        served = [list(itertools.islice(feed, count)) for feed in self.feeds]
        for expected, *batches in zip(steps[:count], *served, strict=True):
            real = [index for batch in batches for index in batch.index[batch.mask].tolist()]
            assert Counter(real) == Counter(expected)
            assert sum(len(batch.index) for batch in batches) == max(len(real), len(self.feeds))
            assert all(1 <= len(batch.index) <= self.batch_size for batch in batches)
        self.shown, self.handed_out = epoch.number, (epoch, skip + sum(map(len, steps[:count])))
        if count != 1 or len(steps) <= 1:
            self.epoch, self.skip, self.is_loaded = epoch, 0, False
            self.is_over = self.has_trained = True

    @rule(ahead=st.integers(-1, 2))
    def set_epoch(self, ahead):
        number = max(self.epoch.number + ahead, 0)
        for feed in self.feeds:
            feed.set_epoch(number)
        if number != self.epoch.number:
            self.move_to(self.later(number))
        else:
            self.is_over, self.shown = False, number
            self.handed_out = None  # It depends on the loops before, and is tested elsewhere.

    @rule(more=st.integers(0, 3))
    def refresh(self, more):
        seen = self.epoch.window.stop
        commit = min(seen // GAME + more, COMMITS)
        answers = {feed.refresh(commit=commit) for feed in self.feeds}
        has_begun = self.skip or self.fresh is not None
        if self.is_loaded and has_begun and self.skip < self.epoch.size:
            assert answers == {seen // GAME}
            return
        assert answers == {commit}
        is_first = self.fresh is None and not self.has_trained
        window = self.options.get("window", commit * GAME)
        self.fresh = min(commit * GAME - (0 if is_first else seen), window)
        if is_first:
            self.move_to(planned(self.options, self.epoch.number, commit, self.fresh))
        else:
            self.move_to(self.later(self.epoch.number + 1, commit))

    @rule(options=st.none() | OPTIONS, ranks=RANKS, batch_size=BATCH_SIZES)
    def stop_and_resume(self, options, ranks, batch_size):
        """Perhaps tuned, and on another number of ranks."""
        if not self.handed_out:
            return
        state = json.loads(json.dumps(self.feeds[-1].state_dict()))
        epoch, served = self.handed_out
        self.make(self.options if options is None else options, ranks, batch_size)
        for feed in self.feeds:
            feed.load_state_dict(state)
        has_begun = served or self.fresh is not None
        if not has_begun:
            new = planned(self.options, epoch.number, epoch.window.stop // GAME, None)
            epoch = taking_over(self.options, epoch, epoch.start, new)
        self.epoch, self.skip, self.handed_out = epoch, served, (epoch, served)
        self.is_loaded, self.is_over = True, bool(has_begun and served == epoch.size)
        self.has_trained |= self.is_over
        self.shown = epoch.number + self.is_over

    @rule()
    def one_rank_loops_alone(self):
        """It is then an epoch ahead, until `set_epoch` brings the ranks together."""
        first, *others = self.feeds
        epoch, _ = self.upcoming()
        if not epoch.size:
            return
        list(first)
        assert [feed.epoch for feed in self.feeds] == [epoch.number] + [self.shown] * len(others)
        for feed in self.feeds:
            feed.set_epoch(epoch.number + 1)
        self.move_to(self.later(epoch.number + 1))
        self.loop(None)

    @invariant()
    def all_ranks_know_their_place(self):
        assert {feed.epoch for feed in self.feeds} == {self.shown}
        if self.handed_out:
            first, *others = (feed.state_dict() for feed in self.feeds)
            epoch, served = self.handed_out
            assert (first["epoch"], first["place"]) == (epoch.number, served)
            assert all(state == first for state in others)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The dataset has grown")
def test_feeds_follow_the_model(tmp_path):
    with loader.Writer(tmp_path, "gomoku", 5, flush_positions=1) as writer:
        for first in range(COMMITS):
            writer.add_game(range(first, first + GAME))
    machine = type("Machine", (Feeds,), {"path": tmp_path})
    run_state_machine_as_test(machine, settings=settings(max_examples=60, stateful_step_count=25))
