"""What the benchmark measures, and the ratios that it draws from that."""

import contextlib
import dataclasses
import importlib.util
import itertools
import os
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
from loader.encodings import ENCODINGS
from loader.encodings.planes import Planes
from loader.errors import DataError, LoaderWarning
from loader.storage import DiskPath

_OTHER_BATCHES = (256, 4096, 16384)
_GPU_BATCH, _SMALL_BATCH, _LIVE_BATCH = 16384, 256, 256
_COUNTED_BATCHES = 1024
_BUSY_SIZE = 4096  # of the matrix whose products keep a device busy
_ENOUGH_POSITIONS = 100_000
_MOST_RESIDENT_BYTES = 1 << 30  # A larger dataset is not read whole just to time lookups.
_STEP_SECONDS = 0.01
_FIRST_BATCH = """
import sys, time
from loader import Feed
started = time.perf_counter()
next(iter(Feed(sys.stdin.read(), 1024, augment=True, world_size=1)))
print(time.perf_counter() - started)
"""

Ratios = dict[str, tuple[str, str]]  # for each ratio, the names of its numerator and denominator


def measure(dataset: str, device: str, seconds: float, rounds: int, shown: bool) -> dict[str, Any]:
    """Run the benchmark, and return its report as JSON-safe values. Rates are positions a second.

    Args:
        device: If it is not the CPU, feeds on it are checked against the CPU's and timed too.
        seconds: The length of each timing.
        rounds: How many times each workload is timed.
        shown: Show progress on standard error.
    """
    workloads = Workloads(dataset)
    threads = min(torch.get_num_threads(), 4)
    if workloads.split.positions < _ENOUGH_POSITIONS:
        message = "The dataset is small, so padding and the start of each epoch distort the rates."
        warnings.warn(message, LoaderWarning, stacklevel=2)
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
        # Each of the helpers below adds workloads to `entries`, and comparisons to `ratios`.
        entries: dict[str, Entry] = {}
        ratios: Ratios = {}
        for count in sorted({1, threads}, reverse=True):
            _against_the_limit(workloads, count, entries, ratios)
            own_planes(workloads, count, entries, ratios)
        _variants(workloads, threads, entries, ratios)
        _stages(workloads, entries, ratios)
        for count in sorted({1, threads}):
            _against_torch(workloads, count, entries, ratios)
        if importlib.util.find_spec("webdataset"):
            _against_webdataset(workloads, Path(scratch), threads, entries, ratios)
        if torch.device(device).type != "cpu":
            _on_accelerator(workloads, device, threads, entries, ratios)
        rates = time_in_turns(entries, seconds, rounds, shown)

    # Nanoseconds a position. The workload "gather" also reads, so reading is subtracted from it.
    read = 1e9 / rates["read"].median
    gathered = 1e9 / rates["gather"].median
    encoded = 1e9 / rates["Numba encoder"].median
    stages = {
        "read and verify": read,
        "shuffle and gather": max(gathered - read, 0),
        "encode": encoded,
    }
    machine = hardware()
    if torch.device(device).type == "cuda":
        machine["gpu"] = torch.cuda.get_device_name(device)
    return {
        "game": str(workloads.game),
        "positions": workloads.split.positions,
        "hardware": machine,
        "rounds": rounds,
        "rates": {name: dataclasses.asdict(rate) for name, rate in rates.items()},
        "ratios": {name: rates[a].median / rates[b].median for name, (a, b) in ratios.items()},
        "stage_nanoseconds": stages,
        "limited_by": max(stages, key=lambda stage: stages[stage]),
        "stored_bytes": workloads.split.bytes / workloads.split.positions,
        "device_bytes": workloads.device_bytes(),
        "operations": _operations(workloads),
        "waiting_share": _waiting_share(workloads, device, steps=max(10, round(400 * seconds))),
        "first_batch_seconds": _first_batch_seconds(dataset),
    }


def _named(what: str, batch_size: int, threads: int) -> str:
    noun = "thread" if threads == 1 else "threads"
    return f"{what}, batch {batch_size}, {threads} {noun}"


def _block_size(workloads: Workloads) -> int:
    return workloads.split.positions // len(workloads.split.block_sizes)


def _against_the_limit(
    workloads: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """Compare the feed with the fastest that this machine can write its planes."""
    feed_name = _named("feed", 1024, threads)
    limit_name = _named("streaming stores", 1024, threads)
    stores = partial(workloads.streaming_stores, 1024, threads)
    entries[limit_name] = Entry(stores, 1024 * limit.BATCHES_A_CALL, threads)
    entries[feed_name] = Entry(partial(workloads.feed, 1024), 1024, threads)
    ratios[_named("feed / streaming stores", 1024, threads)] = (feed_name, limit_name)


def own_planes(
    workloads: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """The same for planes that are this game's alone, such as Lc0's, and then with legal moves."""
    game = workloads.game
    for name, kind in ENCODINGS.items():
        if not (issubclass(kind, Planes) and kind.game == game.name and game.has_rules):
            continue
        feed, legal, stores = (
            _named(f"{name} {what}", 1024, threads) for what in ("feed", "legal moves", "stores")
        )
        make_feed = partial(workloads.feed, 1024, encoding=name)
        make_stores = partial(workloads.streaming_stores, 1024, threads, name)
        entries[stores] = Entry(make_stores, 1024 * limit.BATCHES_A_CALL, threads)
        entries[feed] = Entry(make_feed, 1024, threads)
        entries[legal] = Entry(partial(make_feed, legal=True), 1024, threads)
        ratios[_named(f"{name} feed / streaming stores", 1024, threads)] = (feed, stores)
        ratios[_named(f"{name} legal moves / feed", 1024, threads)] = (legal, feed)


def _variants(
    workloads: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """Compare other feeds and lookups to the plain feed, and `encode_moves` to `encode_batch`."""
    variants = {
        "channels_last": partial(workloads.feed, 1024, channels_last=True),
        "bfloat16": partial(workloads.feed, 1024, dtype=torch.bfloat16),
        "legal moves": partial(workloads.feed, 1024, legal=True),
        "mixture of two": partial(workloads.mixture, 1024),
    }
    if not (workloads.game.has_rules or "has_legal" in workloads.split.types):
        del variants["legal moves"]
    for name, make in variants.items():
        entries[name] = Entry(make, 1024, threads)
        ratios[f"{name} / feed"] = (name, _named("feed", 1024, threads))
    if workloads.split.bytes <= _MOST_RESIDENT_BYTES:
        entries["resident get"] = Entry(partial(workloads.lookups, 1024), 1024, 1)
        ratios[_named("resident get / feed", 1024, 1)] = ("resident get", _named("feed", 1024, 1))
    if workloads.game.layout == "moves":
        entries["encode_moves"] = Entry(
            partial(workloads.live_games, _LIVE_BATCH), _LIVE_BATCH, threads
        )
        entries["encode_batch"] = Entry(
            partial(workloads.ready_boards, _LIVE_BATCH), _LIVE_BATCH, threads
        )
        ratios[f"encode_moves / encode_batch, batch {_LIVE_BATCH}"] = (
            "encode_moves",
            "encode_batch",
        )


def _stages(workloads: Workloads, entries: dict[str, Entry], ratios: Ratios) -> None:
    """Time each stage of a feed by itself, on one core."""
    entries |= {
        "read": Entry(workloads.read, _block_size(workloads), 1),
        "host side of a GPU feed": Entry(partial(workloads.host_side, _GPU_BATCH), _GPU_BATCH, 1),
        f"host side, batch {_SMALL_BATCH}": Entry(
            partial(workloads.host_side, _SMALL_BATCH), _SMALL_BATCH, 1
        ),
        "gather": Entry(partial(workloads.raw, 1024), 1024, 1),
        "Numba encoder": Entry(partial(workloads.numba_encoder, 1024), 1024, 1),
        "torch encoder": Entry(partial(workloads.torch_encoder, 1024), 1024, 1),
        "equality and stack": Entry(partial(workloads.equality_and_stack, 1024), 1024, 1),
    }
    ratios |= {
        "host side / read": ("host side of a GPU feed", "read"),
        "host side / torch.ones": ("host side of a GPU feed", _named("torch.ones", 1024, 1)),
        "torch encoder / equality and stack": ("torch encoder", "equality and stack"),
    }
    if isinstance(workloads.split.root, DiskPath) and hasattr(os, "preadv"):
        entries["bare read"] = Entry(workloads.bare_read, _block_size(workloads), 1)
        ratios["host side / bare read"] = ("host side of a GPU feed", "bare read")


def _against_torch(
    workloads: Workloads, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """Compare the feed at several batch sizes with torch filling a tensor of the same shape.

    torch's fills are familiar, but a feed can beat them, since they read each cache line before
    they overwrite it.
    """
    other_sizes = [size for size in _OTHER_BATCHES if 8 * size <= workloads.split.positions]
    for size in (1024, *other_sizes):
        if size == 1024:
            fill, make = "torch.ones", partial(workloads.ones, size)
        else:
            fill, make = "refill", partial(workloads.refill, size)
        feed_name = _named("feed", size, threads)
        fill_name = _named(fill, size, threads)
        entries[feed_name] = Entry(partial(workloads.feed, size), size, threads)
        entries[fill_name] = Entry(make, size, threads)
        ratios[_named(f"feed / {fill}", size, threads)] = (feed_name, fill_name)


def _against_webdataset(
    workloads: Workloads, scratch: Path, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """Compare the feed with stock WebDataset, on blocks and on a record for each position."""
    feed_name = _named("feed", 1024, threads)
    if isinstance(workloads.split.root, DiskPath):
        entries["collate"] = Entry(workloads.collate, _block_size(workloads), threads)
        ratios["collate / feed"] = ("collate", feed_name)
        entries["batches"] = Entry(partial(workloads.stage, 1024), 1024, threads)
        ratios["batches / feed"] = ("batches", feed_name)
    sample = scratch / "positions.tar"
    workloads.export_sample(sample)
    stock = partial(workloads.stock_webdataset, sample, 1024)
    entries["stock WebDataset"] = Entry(stock, 1024, threads)
    ratios["feed / stock WebDataset"] = (feed_name, "stock WebDataset")


def _operations(workloads: Workloads) -> float:
    """Count the torch operations, views aside, that a small CUDA batch costs the caller."""
    counted: list[Any] = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not function.is_view:
                counted.append(function)
            return function(*args, **(kwargs or {}))

    with contextlib.closing(workloads.host_side(_SMALL_BATCH)) as batches:
        next(batches)
        with Count():
            for _ in range(_COUNTED_BATCHES):
                next(batches)
    return len(counted) / _COUNTED_BATCHES


def _on_accelerator(
    workloads: Workloads, device: str, threads: int, entries: dict[str, Entry], ratios: Ratios
) -> None:
    """Check that the device's batches equal the CPU's, then compare its feeds with a plain fill."""
    size = _GPU_BATCH
    held = []
    busy = torch.ones(_BUSY_SIZE, _BUSY_SIZE, device=device)
    for batch in itertools.islice(workloads.feed(size, device=device), 12):
        busy @ busy  # This makes the device lag behind, which exposes a buffer reused too early.
        held.append(batch)
    for there, here in zip(held, workloads.feed(size), strict=False):
        try:
            torch.testing.assert_close(vars(there.to("cpu")), vars(here), rtol=0, atol=0)
        except AssertionError as error:
            raise DataError(f"Batches made on {device} differ from the CPU's: {error}") from error

    def wait() -> None:
        torch.zeros((), device=device).item()  # Reading a value waits for any kind of device.

    on_device = {
        "feed": partial(workloads.feed, size, device=device),
        "resident feed": partial(workloads.feed, size, device=device, resident=True),
        "feed by torch": partial(workloads.feed, size, device=device, backend="torch"),
        "encoder": partial(workloads.torch_encoder, size, device),
        "channels_last feed": partial(
            workloads.feed, size, device=device, resident=True, channels_last=True
        ),
        "fill": partial(workloads.refill, size, device),
    }
    for name, make in on_device.items():
        entries[f"{device} {name}"] = Entry(make, size, threads, wait)
    for name in ("feed", "resident feed", "channels_last feed", "feed by torch", "encoder"):
        ratios[f"{device} {name} / fill, batch {size}"] = (f"{device} {name}", f"{device} fill")
    for each in (1024, size):  # The plain way: copy ready boards, and encode them with torch.
        feed, plain = f"{device} feed, batch {each}", f"{device} ready boards, batch {each}"
        entries[feed] = Entry(partial(workloads.feed, each, device=device), each, threads, wait)
        ready = partial(workloads.equality_and_stack, each, device)
        entries[plain] = Entry(ready, each, threads, wait)
        ratios[f"{device} feed / ready boards, batch {each}"] = (feed, plain)


def _waiting_share(workloads: Workloads, device: str, steps: int) -> float:
    """Return the share of its time that a loop waits for data, if its step releases the GIL."""
    with contextlib.closing(workloads.feed(1024, device=device)) as batches:
        _batch = next(batches)
        waited, started = 0.0, time.perf_counter()
        for _ in range(steps):
            time.sleep(_STEP_SECONDS)
            asked = time.perf_counter()
            _batch = next(batches)
            waited += time.perf_counter() - asked
        return waited / (time.perf_counter() - started)


def _first_batch_seconds(dataset: str) -> float:
    """Time the first batch in a new process, after its imports and with Numba's cache filled."""
    command = [sys.executable, "-c", _FIRST_BATCH]
    # Not as an argument: a URL may hold a secret, and an error would quote the command.
    done = subprocess.run(command, input=dataset, capture_output=True, text=True, check=True)
    return float(done.stdout)
