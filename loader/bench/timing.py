"""Timing that is fair on a noisy machine: workloads take turns, and medians are compared."""

import contextlib
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loader import progress

Workload = Callable[[], Generator[Any, None, None]]  # makes batches for ever


@dataclass(frozen=True)
class Entry:
    """A workload to time, with the size of the batches that it yields and the threads it gets."""

    make: Workload
    batch_size: int
    threads: int
    finish: Callable[[], object] = lambda: None  # waits until a device has done its queued work


@dataclass(frozen=True)
class Rate:
    """Positions a second."""

    median: float
    least: float
    most: float

    @staticmethod
    def of(rates: list[float]) -> "Rate":
        return Rate(statistics.median(rates), min(rates), max(rates))


def time_in_turns(
    entries: dict[str, Entry], seconds: float, rounds: int, shown: bool
) -> dict[str, Rate]:
    """Time each entry for `seconds`, one after another, `rounds` times. Return each one's rate."""
    # glibc returns freed memory to the system unless it has seen a larger block freed. Without
    # this, torch.ones would often pay for page faults, and look up to ten times slower than it is.
    torch.empty(31 << 20, dtype=torch.uint8)
    rates: dict[str, list[float]] = {name: [] for name in entries}
    with progress.stage("measuring", rounds * len(entries), shown) as advance:
        for _ in range(rounds):
            for name, entry in entries.items():
                rates[name].append(_rate(entry, seconds))
                advance(1)
    return {name: Rate.of(measured) for name, measured in rates.items()}


def _rate(entry: Entry, seconds: float) -> float:
    """Return one timing of an entry in positions a second, after a warm-up."""
    with cores(entry.threads), contextlib.closing(entry.make()) as batches:

        def run(least_batches: int, least_seconds: float) -> float:
            count = 0
            started = time.perf_counter()
            for _batch in batches:  # Held until the next one arrives, as in a training loop.
                count += 1
                if count >= least_batches and time.perf_counter() - started >= least_seconds:
                    break
            entry.finish()
            return count * entry.batch_size / (time.perf_counter() - started)

        run(least_batches=6, least_seconds=seconds / 4)
        return run(least_batches=2, least_seconds=seconds)


@contextlib.contextmanager
def cores(count: int) -> Iterator[None]:
    """Give torch `count` threads. On Linux, a count of 1 also pins all new threads to one core."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        if sys.platform == "linux":
            allowed = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, allowed)
            if count == 1:  # With more, torch's existing threads would stay unpinned anyway.
                os.sched_setaffinity(0, {min(allowed)})
        yield


def hardware() -> dict[str, Any]:
    """Describe this machine, for the report."""
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        model = re.search(r"model name\t: (.*)", Path("/proc/cpuinfo").read_text())
        if model:
            processor = model[1]
    return {
        "processor": processor,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
