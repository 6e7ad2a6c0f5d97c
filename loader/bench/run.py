"""What the benchmark measures, and the ratios that it draws from that."""

import contextlib
import dataclasses
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loader.bench.timing import Entry, hardware, time_in_turns
from loader.bench.workloads import Workloads
from loader.errors import DataError, LoaderWarning

_OTHER_BATCHES = (256, 4096, 16384)
_ENOUGH_POSITIONS = 100_000
_STEP_SECONDS = 0.01
_FIRST_BATCH = """
import sys, time
from loader import Feed
started = time.perf_counter()
next(iter(Feed(sys.argv[1], 1024, augment=True, world_size=1)))
print(time.perf_counter() - started)
"""

Ratios = dict[str, tuple[str, str]]


def measure(dataset: str, device: str, seconds: float, rounds: int, shown: bool) -> dict[str, Any]:
    """The report as JSON-safe values. Rates are positions a second."""
    of, threads = Workloads(dataset), min(torch.get_num_threads(), 4)
    if of.split.positions < _ENOUGH_POSITIONS:
        message = "The dataset is small, so padding and the start of each epoch distort the rates."
        warnings.warn(message, LoaderWarning, stacklevel=2)
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
        entries, ratios = _stages(of)
        for count in sorted({1, threads}):
            _against_memory(of, count, entries, ratios)
        if importlib.util.find_spec("webdataset"):
            of.export_sample(sample := Path(scratch, "positions.tar"))
            entries["stock WebDataset"] = Entry(
                partial(of.stock_webdataset, sample, 1024), 1024, threads
            )
            ratios["feed / stock WebDataset"] = (_named("feed", 1024, threads), "stock WebDataset")
        if torch.device(device).type != "cpu":
            _on_accelerator(of, device, threads, entries, ratios)
        rates = time_in_turns(entries, seconds, rounds, shown)

    # A stage's own cost is what it adds to the one before.
    read, gathered, encoded = (1e9 / rates[n].median for n in ("read", "gather", "Numba encoder"))
    stages = {
        "read and verify": read,
        "shuffle and gather": max(gathered - read, 0),
        "encode": encoded,
    }
    machine = hardware()
    if torch.device(device).type == "cuda":
        machine["gpu"] = torch.cuda.get_device_name(device)
    return {
        "game": str(of.game),
        "positions": of.split.positions,
        "hardware": machine,
        "rounds": rounds,
        "rates": {name: dataclasses.asdict(rate) for name, rate in rates.items()},
        "ratios": {name: rates[a].median / rates[b].median for name, (a, b) in ratios.items()},
        "stage_nanoseconds": stages,
        "limited_by": max(stages, key=lambda stage: stages[stage]),
        "stored_bytes": of.split.bytes / of.split.positions,
        "device_bytes": next(of.host_side(4096)).buffer.nbytes / 4096,
        "waiting_share": _waiting_share(of, device, steps=max(10, round(400 * seconds))),
        "first_batch_seconds": _first_batch_seconds(dataset),
    }


def _named(what: str, batch_size: int, threads: int) -> str:
    return f"{what}, batch {batch_size}, {threads} thread{'s' * (threads > 1)}"


def _stages(of: Workloads) -> tuple[dict[str, Entry], Ratios]:
    """All on one core."""
    entries = {
        "read": Entry(of.read, of.split.positions // len(of.split.block_sizes), 1),
        "gather": Entry(partial(of.raw, 1024), 1024, 1),
        "Numba encoder": Entry(partial(of.numba_encoder, 1024), 1024, 1),
        "torch encoder": Entry(partial(of.torch_encoder, 1024), 1024, 1),
        "equality and stack": Entry(partial(of.equality_and_stack, 1024), 1024, 1),
        "host side of a GPU feed": Entry(partial(of.host_side, 4096), 4096, 1),
    }
    return entries, {
        "torch encoder / equality and stack": ("torch encoder", "equality and stack"),
        "host side / torch.ones": ("host side of a GPU feed", _named("torch.ones", 1024, 1)),
    }


def _against_memory(of: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios) -> None:
    for size in (1024, *(size for size in _OTHER_BATCHES if 8 * size <= of.split.positions)):
        limit, make = ("torch.ones", of.ones) if size == 1024 else ("refill", of.refill)
        pair = _named("feed", size, threads), _named(limit, size, threads)
        entries[pair[0]] = Entry(partial(of.feed, size), size, threads)
        entries[pair[1]] = Entry(partial(make, size), size, threads)
        ratios[_named(f"feed / {limit}", size, threads)] = pair


def _on_accelerator(
    of: Workloads, device: str, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    size = _OTHER_BATCHES[-1]
    held, busy = [], torch.ones(4096, 4096, device=device)
    for batch in itertools.islice(of.feed(size, device=device), 12):
        busy @ busy  # With the stream lagging, a buffer handed back too early would show.
        held.append(batch)
    for there, here in zip(held, of.feed(size), strict=False):
        try:
            torch.testing.assert_close(vars(there.to("cpu")), vars(here), rtol=0, atol=0)
        except AssertionError as error:
            raise DataError(f"Batches made on {device} differ from the CPU's: {error}") from error
    wait = partial(torch.accelerator.synchronize, torch.device(device))
    for name, make in {
        "feed": partial(of.feed, size, device=device),
        "encoder": partial(of.torch_encoder, size, device),
        "fill": partial(of.refill, size, device),
    }.items():
        entries[f"{device} {name}"] = Entry(make, size, threads, wait)
    for name in ("feed", "encoder"):
        ratios[f"{device} {name} / fill, batch {size}"] = (f"{device} {name}", f"{device} fill")


def _waiting_share(of: Workloads, device: str, steps: int) -> float:
    """Of a training loop whose step releases the GIL."""
    with contextlib.closing(of.feed(1024, device=device)) as batches:
        _batch = next(batches)
        waited, started = 0.0, time.perf_counter()
        for _ in range(steps):
            time.sleep(_STEP_SECONDS)
            asked = time.perf_counter()
            _batch = next(batches)
            waited += time.perf_counter() - asked
        return waited / (time.perf_counter() - started)


def _first_batch_seconds(dataset: str) -> float:
    """In a new process, after the imports. This one has already filled Numba's cache."""
    command = [sys.executable, "-c", _FIRST_BATCH, dataset]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
