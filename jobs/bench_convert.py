"""Time and memory of whole conversions: python -m jobs.bench_convert DIVIDED [LARGER_DIVIDED ...].

A warm conversion has its source in the page cache. It is compared with one plain-Python process
that merely decodes rows. --cold, on Linux, also times a conversion that must read from the disk.
Its yardstick is the slower of a warm conversion and eight parallel `cat`s from that disk.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_PLAIN_ROWS = 300_000
_COMMAND = [sys.executable, "-m", "loader"]


def plain_python_rate(files: list[Path]) -> float:
    rows, started = 0, time.perf_counter()
    for file in files:
        for line in file.read_text().splitlines():
            board, move = line.split(":")
            _cells = [[(r >> 2 * x) & 3 for x in range(15)] for r in map(int, board.split(","))]
            _label = (ord(move[0]) - ord("a")) * 15 + int(move[1:]) - 1
            rows += 1
        if rows >= _PLAIN_ROWS:
            break
    return rows / (time.perf_counter() - started)


def convert(source: Path) -> dict[str, float]:
    """Seconds from start to exit, seconds of CPU by kind of process, and a worker's peak in MB."""
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as dest:
        quiet = subprocess.DEVNULL
        started, peak = time.perf_counter(), 0
        run = psutil.Popen([*_COMMAND, "convert", source, dest], stdout=quiet, stderr=quiet)
        kinds: dict[psutil.Process, str] = {run: "driver"}
        cpu: dict[psutil.Process, float] = {}
        for tick in itertools.count():
            if tick % 10 == 0:  # Listing them costs more than reading their counters.
                with contextlib.suppress(psutil.Error):
                    for child in run.children(recursive=True):
                        kinds[child] = "workers" if child.name().startswith("ray::") else "ray"
            for process, kind in kinds.items():
                with contextlib.suppress(psutil.Error):
                    cpu[process] = sum(process.cpu_times()[:2])
                    if kind == "workers":
                        # Shared pages are Ray's object store, which spills to disk when it is full.
                        memory = process.memory_info()
                        peak = max(peak, memory.rss - memory.shared)
            if run.poll() is not None:
                break
            time.sleep(0.1)
        result = {"seconds": time.perf_counter() - started, "peak": peak / 1e6}
        if run.returncode:
            raise SystemExit(f"Converting {source} failed. Run `board-loader convert` to see why.")
        info = json.loads(subprocess.check_output([*_COMMAND, "info", dest, "--json"]))
    for kind in ("driver", "ray", "workers"):
        result[kind] = sum(seconds for process, seconds in cpu.items() if kinds[process] == kind)
    return result | {"rows": info["rows_read"]}


def evict(files: list[Path]) -> None:
    """Drop the files' content from the page cache. Their names and sizes stay cached."""
    os.sync()
    for file in files:
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def cat_seconds(files: list[Path]) -> float:
    names, started = b"\0".join(map(os.fsencode, files)), time.perf_counter()
    command = ["xargs", "-0", "-P8", "-n500", "cat"]
    subprocess.run(command, input=names, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def one_round(source: Path, files: list[Path], cold: bool) -> dict[str, float]:
    result = {}
    if cold:
        evict(files)
        result["cold"] = convert(source)["seconds"]
        evict(files)
    result["cat"] = cat_seconds(files)  # This also leaves them in the page cache, if they fit.
    return result | convert(source) | {"plain": plain_python_rate(files)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    for source in options.sources:
        files = sorted(source.rglob("*.board2action.txt"))
        runs = [one_round(source, files, options.cold) for _ in range(options.rounds)]
        of = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        times = [run["seconds"] for run in runs]
        speed_up = of["rows"] / of["plain"] / of["seconds"]
        print(
            f"{of['rows']:,.0f} rows in {len(files):,} files, median of {len(runs)}\n"
            f"  warm    {of['seconds']:.1f} s ({min(times):.1f} to {max(times):.1f}): "
            f"{speed_up:.1f}× plain Python's {of['plain']:,.0f} rows/s\n"
            f"  CPU     driver {of['driver']:.1f} s, Ray's own {of['ray']:.1f} s, "
            f"workers {of['workers']:.1f} s\n"
            f"  memory  {of['peak']:,.0f} MB at a worker's peak",
            flush=True,
        )
        if options.cold:
            ratio = of["cold"] / max(of["seconds"], of["cat"])
            print(f"  cold    {of['cold']:.1f} s, cat {of['cat']:.1f} s: {ratio:.2f} of the slower")


if __name__ == "__main__":
    main()
