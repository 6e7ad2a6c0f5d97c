"""For torchrun: ways in which two ranks may use a feed. Prints each one's name and first error."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import loader

RANK = int(os.environ["RANK"])


def make(batch_size=250, **options):
    return loader.Feed(sys.argv[1], batch_size, encoding="cells", **options)


def workers(feed):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(feed, batch_size=None, collate_fn=lambda batch: batch.move, **options)


def train(batches, group=None):
    """In step with the other rank, as under DDP. An error on either ends the loop on both."""
    batches = iter(batches)
    for _ in range(12):
        failed = torch.zeros(1)
        try:
            next(batches)
        except loader.UsageError:
            dist.all_reduce(failed + 1, group=group)
            raise
        dist.all_reduce(failed, group=group)
        if failed:
            raise loader.UsageError("")


def own_seeds():
    list(make(seed=42 + RANK))


def own_seeds_before_the_group():
    list(early)


def own_seeds_through_workers():
    list(workers(make(seed=RANK)))


def own_batch_sizes():
    list(make(100 + RANK))


def one_more_loop(wrap=lambda feed: feed, group=None, **options):
    feed = make(**options)
    batches = wrap(feed)
    train(batches, group)
    if RANK == 0:
        list(batches)
    train(batches, group)


def one_more_loop_before_a_barrier():
    feed = make()
    list(feed)
    if RANK == 0:
        list(feed)
    dist.barrier()
    list(feed)


def one_more_loop_through_workers():
    one_more_loop(wrap=workers)


def one_more_loop_in_another_group():
    one_more_loop(group=dist.new_group())


def one_more_loop_in_a_fixed_order():
    one_more_loop(shuffle=False)


def a_state_on_one_rank():
    feed, saved = make(), make(world_size=1)
    saved.set_epoch(3)
    if RANK == 0:
        feed.load_state_dict(saved.state_dict())
    train(feed)


def one_more_loop_and_set_epoch():
    def slow_on_rank_0(batches):
        for batch in batches:
            yield batch
            time.sleep(0.05 * (RANK == 0))  # So the other rank compares first.

    feed = make()
    train(feed)
    if RANK == 0:
        list(feed)
    feed.set_epoch(7)
    train(slow_on_rank_0(feed))


def a_lone_look():
    if RANK == 0:
        next(iter(make(8, seed=1)))
    feed = make()
    for _ in range(3):
        if RANK == 0:
            next(iter(feed))
        train(feed)


def a_lone_feed():
    if RANK == 0:
        list(make(seed=1, world_size=1))
    train(make())


def different_speeds():
    feed = make()
    for _ in range(2):
        for _ in range(4):
            time.sleep(0.05 * RANK)
            list(itertools.islice(feed, 5))
        dist.barrier()


def in_step_through_workers():
    batches = workers(make())
    for _ in range(3):
        train(batches)


early = make(seed=RANK)
dist.init_process_group("gloo")
for case in (
    own_seeds,
    own_seeds_before_the_group,
    own_seeds_through_workers,
    own_batch_sizes,
    one_more_loop,
    one_more_loop_before_a_barrier,
    one_more_loop_through_workers,
    one_more_loop_in_another_group,
    one_more_loop_in_a_fixed_order,
    a_state_on_one_rank,
    one_more_loop_and_set_epoch,
    a_lone_look,
    a_lone_feed,
    different_speeds,
    in_step_through_workers,
):
    said, of_both = "", [None, None]
    try:
        case()
    except loader.UsageError as error:
        said = str(error)
    dist.all_gather_object(of_both, said)
    if RANK == 0:
        print(f"{case.__name__}:{max(of_both)}", flush=True)
dist.destroy_process_group()
