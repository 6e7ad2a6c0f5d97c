"""Timing that is fair on a noisy machine: contenders take turns, and medians are compared."""

import contextlib
import os
import platform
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
    make: Workload
    batch_size: int
    threads: int
    finish: Callable[[], object] = lambda: None  # waits for a device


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
    # glibc returns freed memory to the system unless it has seen a larger block freed. Without
    # this, torch.ones would often pay for page faults, and flatter us tenfold.
    torch.empty(31 << 20, dtype=torch.uint8)
    rates: dict[str, list[float]] = {name: [] for name in entries}
    with progress.stage("measuring", rounds * len(entries), shown) as advance:
        for _ in range(rounds):
            for name, entry in entries.items():
                rates[name].append(_rate(entry, seconds))
                advance(1)
    return {name: Rate.of(measured) for name, measured in rates.items()}


def _rate(entry: Entry, seconds: float) -> float:
    with cores(entry.threads), contextlib.closing(entry.make()) as batches:
        for least, duration in ((6, seconds / 4), (2, seconds)):  # The first pass warms up.
            count, started = 0, time.perf_counter()
            for _batch in batches:  # Held until the next one arrives, as in a training loop.
                count += 1
                if count >= least and time.perf_counter() - started >= duration:
                    break
            entry.finish()
        return count * entry.batch_size / (time.perf_counter() - started)


@contextlib.contextmanager
def cores(count: int) -> Iterator[None]:
    """Hold torch, and on Linux every thread started meanwhile, to `count` cores."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        if sys.platform == "linux":
            allowed = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, allowed)
            if count == 1:  # Of several, torch's own threads would not follow.
                os.sched_setaffinity(0, {min(allowed)})
        yield


def hardware() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].split("\n")[0]
    return {
        "processor": processor,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
