"""Writing, opening and feeding a growing dataset: python -m jobs.bench_selfplay.

The games are synthetic: 50 random moves on 15×15, each with 30 visited moves.
"""

import argparse
import collections
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import loader
from loader.bench.timing import Entry, time_in_turns
from loader.bench.workloads import again, epochs
from loader.dataset.committing import summarise
from loader.dataset.log import commit_line
from loader.dataset.snapshot import Snapshot
from loader.storage import locate

SIZE, MOVES, VISITED, BATCH = 15, 50, 30, 1024


def games(count: int) -> Iterator[dict[str, Any]]:
    """Arguments for `add_game`. A few hundred are made, and then repeated."""
    chance = np.random.default_rng(0)
    made: list[dict[str, Any]] = []
    for _ in range(min(count, 200)):
        cells, policy = chance.permutation(SIZE * SIZE), []
        for turn in range(MOVES):
            visited = chance.choice(cells[turn:], VISITED, replace=False).tolist()
            policy.append(dict(zip(visited, chance.integers(1, 50, VISITED).tolist(), strict=True)))
        values = chance.uniform(-1, 1, MOVES).tolist()
        made.append(
            {"moves": cells[:MOVES].tolist(), "outcome": 1, "policy": policy, "value": values}
        )
    return (made[number % len(made)] for number in range(count))


def write(path: str, positions: int, targets: bool = True) -> float:
    """Write so many positions, and return the positions a second, flushes included."""
    listed, started = games(positions // MOVES), time.perf_counter()
    with loader.Writer(path, "gomoku", SIZE) as writer:
        for game in listed:
            if targets:
                writer.add_game(**game)
            else:
                writer.add_game(game["moves"], 1)
    return positions / (time.perf_counter() - started)


def from_a_deque(buffer: collections.deque[tuple[np.ndarray, np.ndarray, float]]) -> Any:
    """One augmented batch from the usual replay buffer, which the feed is compared with."""
    planes, policies, values = [], [], []
    for inputs, policy, value in random.sample(buffer, BATCH):
        turns, flip = random.randrange(4), random.choice((1, -1))
        planes.append(np.rot90(inputs, turns, (1, 2))[:, :, ::flip])
        policies.append(np.rot90(policy, turns)[:, ::flip])
        values.append(value)
    return [torch.from_numpy(np.stack(each)) for each in (planes, policies, values)]


def feeding(folder: str, window: int) -> Iterator[str]:
    def feed(name: str) -> Any:
        options: dict[str, Any] = {"augment": True, "pad_last": True, "world_size": 1}
        return epochs(loader.Feed(f"{folder}/{name}", BATCH, window=window, **options))

    batch = loader.Dataset(f"{folder}/targets")[:20_000]
    policies = batch.policy.view(-1, SIZE, SIZE).numpy()
    buffer = collections.deque(
        zip(batch.inputs.numpy(), policies, batch.value.numpy(), strict=True)
    )
    threads = min(torch.get_num_threads(), 4)
    entries = {name: Entry(partial(feed, name), BATCH, threads) for name in ("targets", "plain")}
    entries["deque"] = Entry(partial(again, partial(from_a_deque, buffer)), BATCH, threads)
    rate = {name: each.median for name, each in time_in_turns(entries, 1.5, 5, False).items()}
    yield f"A feed with dense policies: {rate['targets']:,.0f} positions/s"
    yield f"  against the same feed without: {rate['targets'] / rate['plain']:.2f}"
    yield f"  against a deque ({rate['deque']:,.0f}/s): {rate['targets'] / rate['deque']:.1f}×"


def memory(path: str, window: int) -> str:
    """Report the memory of a feed whose window moves through the dataset, commit by commit."""
    make_feed = loader.Feed  # This imports the feed, before memory is measured.
    process, newest = psutil.Process(), loader.Dataset(path).commit
    before, used = process.memory_info().rss, []
    feed = make_feed(path, BATCH, window=window, reuse=4, augment=True, commit=0)
    for commit in range(1, newest + 1):
        feed.refresh(commit=commit)
        peak = max(process.memory_info().rss for _ in feed)
        if feed.num_positions == window:
            used.append((peak - before) / 1e6)
    return (
        f"Memory beyond the imports, for a window of {window:,}: {used[0]:.0f} MB when first full, "
        f"{used[-1]:.0f} MB {len(used)} commits later, {max(used):.0f} MB at most"
    )


def long_run(path: str, count: int) -> None:
    """A run of so many commits, and 50 more so that it does not end at a checkpoint.

    To save hours, all but those 50 are written straight into the log, and list the same build.
    """
    with loader.Writer(path, "gomoku", SIZE, flush_positions=1) as writer:
        writer.add_game(**next(games(1)))
        first = Snapshot.open(locate(path))
        for number in range(2, count + 1):
            line = commit_line(number, first.appended[0])
            Path(first.log.commit_file(number).path).write_bytes(line)
        summarise(first.at(None))
        for game in games(50):
            writer.add_game(**game)


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def opening(folder: str, counts: list[int]) -> Iterator[str]:
    """Medians of 15 rounds, in each of which the runs take turns."""

    def first_batch(path: str) -> object:
        return next(iter(loader.Feed(path, 256, window=10_000, world_size=1)))

    def refreshing(path: str) -> float:
        feed = loader.Feed(path, 256, window=10_000, world_size=1)
        feed.refresh()
        with loader.Writer(path, "gomoku", SIZE, flush_positions=1) as writer:
            for game in games(10):
                writer.add_game(**game)
        return milliseconds(feed.refresh)

    measures: dict[str, Callable[[str], float]] = {
        "opening a Writer": lambda path: milliseconds(partial(loader.Writer, path, "gomoku", SIZE)),
        "opening a window, up to its first batch": lambda p: milliseconds(partial(first_batch, p)),
        "a refresh that reads ten new commits": refreshing,
    }
    for count in counts:
        long_run(f"{folder}/{count}", count)
    for name, measure in measures.items():
        rounds = [[measure(f"{folder}/{count}") for count in counts] for _ in range(15)]
        few, many = np.median(rounds, axis=0)
        yield (
            f"At {counts[1]:,} commits, {name}: {many:.1f} ms, or {many / few:.2f} times the "
            f"{few:.1f} ms at {counts[0]:,}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=1_000_000)
    parser.add_argument("--commits", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as folder:
        write(f"{folder}/plain", options.window, targets=False)
        rate = write(f"{folder}/targets", 3 * options.window)
        print(f"One writer: {rate:,.0f} positions/s", flush=True)
        print(*feeding(folder, options.window), sep="\n", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(memory, f"{folder}/targets", options.window).result(), flush=True)
        print(*opening(folder, [max(options.commits // 100, 1), options.commits]), sep="\n")


if __name__ == "__main__":
    main()
