"""How the ranks of one job agree on their options, and on the commits of a growing dataset."""

import contextlib
import re
from collections import Counter

import pytest
import torch

import loader
from loader.batching import ranks
from tests.helpers import ROOT
from tests.servers import torchrun
from tests.test_window import grow, seen


@pytest.mark.cluster
def test_a_rank_that_waits_for_the_others_says_so(tmp_path):
    grow(tmp_path / "run", 1)
    (tmp_path / "train.py").write_text("""
import os, sys, time, warnings, torch.distributed as dist, loader
from loader.batching import ranks
ranks._PATIENCE = 0.1
dist.init_process_group("gloo")
warnings.showwarning = lambda message, *_: os.write(1, f"{message}\\n".encode())
time.sleep(dist.get_rank())
loader.Feed(sys.argv[1], 8)
dist.destroy_process_group()
""")
    assert "waits for the other ranks" in torchrun(
        [tmp_path / "train.py"], tmp_path / "run", agents=1
    )


@pytest.mark.cluster
def test_ranks_that_no_longer_share_an_order_get_an_error_and_others_do_not(dataset):
    said = torchrun([ROOT / "tests/two_ranks.py"], dataset, agents=1)
    errors = dict(line.split(":", 1) for line in said.splitlines())
    expected = {
        "own_seeds": "seed=.*same seed",
        "own_seeds_before_the_group": "same seed",
        "own_seeds_through_workers": "same seed",
        "own_batch_sizes": "same batch_size",
        "one_more_loop": "world_size=1.*set_epoch",
        "one_more_loop_before_a_barrier": "world_size=1.*set_epoch",
        "one_more_loop_through_workers": "world_size=1.*set_epoch",
        "one_more_loop_in_another_group": "world_size=1.*set_epoch",
        "one_more_loop_in_a_fixed_order": "^$",
        "a_state_on_one_rank": "epoch [03] while",
        "one_more_loop_and_set_epoch": "^$",
        "a_lone_look": "^$",
        "a_lone_feed": "^$",
        "different_speeds": "^$",
        "in_step_through_workers": "^$",
    }
    assert errors.keys() == expected.keys()
    for case, pattern in expected.items():
        assert re.search(pattern, errors[case]), (case, errors[case])


@pytest.mark.cluster
def test_ranks_whose_counts_of_collectives_drift_apart(dataset, tmp_path):
    """gloo counts a monitored barrier's messages, of which rank 0 has more."""
    (tmp_path / "train.py").write_text("""
import sys, time, torch.distributed as dist, loader
dist.init_process_group("gloo")
feed = loader.Feed(sys.argv[1], 1000, encoding="cells")
for _ in range(4):
    time.sleep(0.1 * (dist.get_rank() == 0))
    list(feed)
    dist.monitored_barrier()
sys.stdout.write(f"{feed.epoch} ")
dist.destroy_process_group()
""")
    assert torchrun([tmp_path / "train.py"], dataset, agents=1, each=3).split() == ["3"] * 3


@pytest.mark.cluster
def test_the_first_writer_opens_between_the_ranks_feeds(dataset, tmp_path):
    (tmp_path / "train.py").write_text("""
import shutil, sys, torch, torch.distributed as dist, loader
dist.init_process_group("gloo")
dataset, folder, rank = sys.argv[1], sys.argv[2], dist.get_rank()
store = dist.distributed_c10d._get_default_store()
for case in ("plain", "mixture", "absent"):
    path = f"{folder}/{case}"
    if rank == 0 and case != "absent":
        shutil.copytree(dataset, path)
    dist.barrier()
    if rank == 1:  # Rank 0 has opened the dataset, and may be waiting for this rank.
        store.wait([case])
        with loader.Writer(path, "gomoku") as writer:
            writer.add_game([1, 2])
    meet = loader.Feed._agree_on_commits
    loader.Feed._agree_on_commits = lambda feed: (store.set(case, ""), meet(feed))
    if case == "mixture":
        feed = loader.Feed({path: 1, f"{folder}/plain": 1}, 3000, reuse=1)
    else:
        feed = loader.Feed(path, 3000, window=10 if case == "absent" else None)
    loader.Feed._agree_on_commits = meet
    for _ in range(2):
        plans = [None, None]
        dist.all_gather_object(plans, feed.state_dict())
        assert plans[0] == plans[1], plans
        feed.refresh()
    sys.stdout.write(f"{case} ")
dist.destroy_process_group()
""")
    said = torchrun([tmp_path / "train.py"], dataset, tmp_path, agents=1)
    assert Counter(said.split()) == {"plain": 2, "mixture": 2, "absent": 2}


def test_ranks_talk_on_the_feeds_own_card(monkeypatch):
    """NCCL gathers objects on the current card. These stand-ins record which one that is."""

    @contextlib.contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    def gather(values, _):
        values[:] = [current[-1]] * 2

    current = [0]
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(ranks.dist, "all_gather_object", gather)
    monkeypatch.setattr(ranks, "group_size", lambda: 2)
    assert ranks.Ranks(1, 2, torch.device("cuda", 3)).from_every_rank("") == [3, 3]


def test_several_ranks_need_a_group_or_a_commit(tmp_path):
    grow(tmp_path, 3)
    feed = loader.Feed(tmp_path, 4, rank=1, world_size=2)
    for use in (iter, loader.Feed.refresh):
        with pytest.raises(loader.UsageError, match="commit="):
            use(feed)
    with pytest.raises(loader.UsageError, match="no commit 4"):
        feed.refresh(commit=4)
    assert (feed.refresh(commit=2), seen(feed).total()) == (2, 10)


@pytest.mark.cluster
def test_ranks_agree_through_their_group_while_a_writer_runs(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, threading, time, torch, torch.distributed as dist, loader
dist.init_process_group("gloo")
done = threading.Event()
def write():
    with loader.Writer(sys.argv[1], "gomoku", flush_positions=1) as writer:
        while not done.wait(0.01):
            writer.add_game(range(5))
if dist.get_rank():
    threading.Thread(target=write).start()
    time.sleep(0.5)
try:
    feed = loader.Feed(sys.argv[1], 8, window=200, encoding="cells")
    for _ in range(4):
        time.sleep(0.1 * dist.get_rank())
        commit = feed.refresh(wait_for=20, timeout=60)
        seen = torch.zeros(5 * commit)
        for batch in feed:
            seen.index_add_(0, batch.index, batch.mask.float())
        dist.all_reduce(seen)
        assert (seen[-200:] == 1).all() and not seen[:-200].any()
finally:
    done.set()
sys.stdout.write(f"{commit} ")
dist.destroy_process_group()
""")
    first, second = torchrun([tmp_path / "train.py"], tmp_path / "run", agents=1).split()
    assert first == second
