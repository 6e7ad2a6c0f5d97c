"""One contender in a process of its own: python -m jobs.peers.trial SETTINGS_AS_JSON."""

import importlib
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jobs.peers import work

Batches = Iterable[tuple[Tensor, Tensor]]


def fingerprint(batches: Batches) -> int:
    """Of the samples, in any order."""
    weights = torch.arange(17 * work.CELLS, dtype=torch.float64).square().remainder(1_000_003) + 1
    total = 0
    for planes, move in batches:
        keys = (planes.flatten(1).double() @ weights).long() * 256 + move
        total += int((keys % (2**31 - 1)).square().remainder(2**31 - 1).sum())
    return total


def timed(make: Callable[[], Batches], seconds: float) -> dict[str, float]:
    def for_ever() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            yield from make()

    started, batches = time.perf_counter(), for_ever()
    next(batches)
    first = time.perf_counter() - started
    for duration in (seconds / 4, seconds):  # The first pass warms up.
        count, started = 0, time.perf_counter()
        for _planes, move in batches:
            count += len(move)
            if (elapsed := time.perf_counter() - started) >= duration:
                break
    return {"rate": count / elapsed, "first_batch_seconds": first, "megabytes": _peak_megabytes()}


def _peak_megabytes() -> float:
    """Each process's own peak, summed over this one and its descendants. Linux only."""
    pending, kilobytes = ["self"], 0
    while pending:
        try:
            process = Path("/proc", pending.pop())
            kilobytes += int((process / "status").read_text().split("VmHWM:")[1].split()[0])
            for children in process.glob("task/*/children"):
                pending += children.read_text().split()
        except (OSError, IndexError):
            continue
    return kilobytes / 1000


def run_ours(dataset: str, rank: int, world_size: int, seconds: float) -> dict[str, Any]:
    from loader import Feed

    epochs = itertools.count()

    def epoch() -> Batches:
        feed = Feed(dataset, work.BATCH, augment=True, rank=rank, world_size=world_size)
        feed.set_epoch(next(epochs))
        return ((batch.inputs, batch.move) for batch in feed)

    return timed(epoch, seconds)


def run_peer(
    module: str, folder: str, compact: bool, seconds: float, workers: int | None, rows: str
) -> dict[str, Any]:
    """Without `workers`: write the peer's files, and fingerprint an epoch of them."""
    peer, files = importlib.import_module(f"jobs.peers.{module}"), Path(folder)

    def epoch(workers: int, augment: bool = True) -> Batches:
        return (work.encode(rows, augment) for rows in peer.epoch(files, compact, workers))

    if workers is not None:
        return timed(lambda: epoch(workers), seconds)
    files.mkdir()
    peer.write(np.load(rows), files, compact)
    size = sum(file.stat().st_size for file in files.rglob("*"))
    return {"bytes": size, "fingerprint": fingerprint(epoch(0, augment=False))}


if __name__ == "__main__":
    torch.empty(31 << 20, dtype=torch.uint8)  # See `loader.bench.timing.time_in_turns`.
    settings = json.loads(sys.argv[1])
    outcome = run_peer(**settings) if "module" in settings else run_ours(**settings)
    print("\nresult", json.dumps(outcome | {"threads": torch.get_num_threads()}), flush=True)
