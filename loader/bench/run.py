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
from torch.utils._python_dispatch import TorchDispatchMode

from loader.bench import limit
from loader.bench.timing import Entry, hardware, time_in_turns
from loader.bench.workloads import Workloads
from loader.errors import DataError, LoaderWarning
from loader.storage import DiskPath

_OTHER_BATCHES = (256, 4096, 16384)
_GPU_BATCH, _LIVE_BATCH = 16384, 256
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
        entries: dict[str, Entry] = {}
        ratios: Ratios = {}
        for count in sorted({1, threads}, reverse=True):
            _against_the_limit(of, count, entries, ratios)
        _variants(of, threads, entries, ratios)
        _stages(of, entries, ratios)
        for count in sorted({1, threads}):
            _against_torch(of, count, entries, ratios)
        if importlib.util.find_spec("webdataset"):
            if isinstance(of.split.root, DiskPath):
                entries["collate"] = Entry(of.collate, _block_size(of), threads)
                ratios["collate / feed"] = ("collate", _named("feed", 1024, threads))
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
        "device_bytes": of.device_bytes(),
        "operations": _operations(of),
        "waiting_share": _waiting_share(of, device, steps=max(10, round(400 * seconds))),
        "first_batch_seconds": _first_batch_seconds(dataset),
    }


def _named(what: str, batch_size: int, threads: int) -> str:
    return f"{what}, batch {batch_size}, {threads} thread{'s' * (threads > 1)}"


def _block_size(of: Workloads) -> int:
    return of.split.positions // len(of.split.block_sizes)


def _against_the_limit(
    of: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    pair = _named("feed", 1024, threads), _named("streaming stores", 1024, threads)
    stores = partial(of.streaming_stores, 1024, threads)
    entries[pair[1]] = Entry(stores, 1024 * limit.BATCHES_A_CALL, threads)
    entries[pair[0]] = Entry(partial(of.feed, 1024), 1024, threads)
    ratios[_named("feed / streaming stores", 1024, threads)] = pair


def _variants(of: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios) -> None:
    for name, make in {
        "channels_last": partial(of.feed, 1024, channels_last=True),
        "bfloat16": partial(of.feed, 1024, dtype=torch.bfloat16),
        "legal moves": partial(of.feed, 1024, legal=True),
        "mixture of two": partial(of.mixture, 1024),
    }.items():
        entries[name] = Entry(make, 1024, threads)
        ratios[f"{name} / feed"] = (name, _named("feed", 1024, threads))
    if of.game.layout == "moves":
        entries["encode_moves"] = Entry(partial(of.live_games, _LIVE_BATCH), _LIVE_BATCH, threads)
        entries["encode_batch"] = Entry(
            partial(of.equality_and_stack, _LIVE_BATCH), _LIVE_BATCH, threads
        )
        ratios[f"encode_moves / encode_batch, batch {_LIVE_BATCH}"] = (
            "encode_moves",
            "encode_batch",
        )


def _stages(of: Workloads, entries: dict[str, Entry], ratios: Ratios) -> None:
    """All on one core."""
    entries |= {
        "read": Entry(of.read, _block_size(of), 1),
        "host side of a GPU feed": Entry(partial(of.host_side, _GPU_BATCH), _GPU_BATCH, 1),
        "gather": Entry(partial(of.raw, 1024), 1024, 1),
        "Numba encoder": Entry(partial(of.numba_encoder, 1024), 1024, 1),
        "torch encoder": Entry(partial(of.torch_encoder, 1024), 1024, 1),
        "equality and stack": Entry(partial(of.equality_and_stack, 1024), 1024, 1),
    }
    ratios |= {
        "host side / read": ("host side of a GPU feed", "read"),
        "host side / torch.ones": ("host side of a GPU feed", _named("torch.ones", 1024, 1)),
        "torch encoder / equality and stack": ("torch encoder", "equality and stack"),
    }


def _against_torch(of: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios) -> None:
    """These are familiar, but no limits: they read each cache line before they replace it."""
    for size in (1024, *(size for size in _OTHER_BATCHES if 8 * size <= of.split.positions)):
        other, make = ("torch.ones", of.ones) if size == 1024 else ("refill", of.refill)
        pair = _named("feed", size, threads), _named(other, size, threads)
        entries[pair[0]] = Entry(partial(of.feed, size), size, threads)
        entries[pair[1]] = Entry(partial(make, size), size, threads)
        ratios[_named(f"feed / {other}", size, threads)] = pair


def _operations(of: Workloads) -> int:
    """On the trainer's thread, for one batch of a feed on CUDA. Views do not count."""
    counted: list[Any] = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            counted.extend([function] * (not function.is_view))
            return function(*args, **(kwargs or {}))

    with contextlib.closing(of.host_side(1)) as batches:
        next(batches)
        with Count():
            next(batches)
    return len(counted)


def _on_accelerator(
    of: Workloads, device: str, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    size = _GPU_BATCH
    held, busy = [], torch.ones(4096, 4096, device=device)
    for batch in itertools.islice(of.feed(size, device=device), 12):
        busy @ busy  # With the stream lagging, a buffer handed back too early would show.
        held.append(batch)
    for there, here in zip(held, of.feed(size), strict=False):
        try:
            torch.testing.assert_close(vars(there.to("cpu")), vars(here), rtol=0, atol=0)
        except AssertionError as error:
            raise DataError(f"Batches made on {device} differ from the CPU's: {error}") from error

    def wait() -> None:
        torch.zeros((), device=device).item()  # Reading a value waits for any kind of device.

    for name, make in {
        "feed": partial(of.feed, size, device=device),
        "resident feed": partial(of.feed, size, device=device, resident=True),
        "feed by torch": partial(of.feed, size, device=device, backend="torch"),
        "encoder": partial(of.torch_encoder, size, device),
        "fill": partial(of.refill, size, device),
    }.items():
        entries[f"{device} {name}"] = Entry(make, size, threads, wait)
    for name in ("feed", "resident feed", "feed by torch", "encoder"):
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
