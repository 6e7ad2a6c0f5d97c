"""Time and memory of whole conversions: python -m jobs.bench_convert DIVIDED [LARGER_DIVIDED ...].

Each is set against one plain-Python process that merely decodes rows, timed on a sample.
"""

import argparse
import contextlib
import json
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


def convert(source: Path) -> tuple[int, float, float]:
    """Rows, seconds from start to exit, and the most private megabytes seen in any worker."""
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as dest:
        started, peak = time.perf_counter(), 0
        quiet = subprocess.DEVNULL
        run = psutil.Popen([*_COMMAND, "convert", source, dest], stdout=quiet, stderr=quiet)
        workers: list[psutil.Process] = []
        for tick in range(sys.maxsize):
            with contextlib.suppress(psutil.Error):
                if tick % 20 == 0:
                    workers = [p for p in run.children(True) if p.name().startswith("ray::")]
                for memory in (worker.memory_info() for worker in workers):
                    # Shared pages are Ray's object store, which spills to disk when it is full.
                    peak = max(peak, memory.rss - memory.shared)
            if run.poll() is not None:
                break
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        if run.returncode:
            raise SystemExit(f"Converting {source} failed. Run `board-loader convert` to see why.")
        info = json.loads(subprocess.check_output([*_COMMAND, "info", dest, "--json"]))
    return info["rows_read"], seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Rows | Seconds | Least to most | Plain Python, rows/s | Speed-up | Worker's peak |")
    print("|---" * 6 + "|")
    for source in options.sources:
        files, runs = sorted(source.rglob("*.board2action.txt")), []
        for _ in range(options.rounds):
            for file in files:  # Both contenders find the files in the page cache, if they fit.
                file.read_bytes()
            runs.append((*convert(source), plain_python_rate(files)))
        rows, seconds, peak, plain = map(statistics.median, zip(*runs, strict=True))
        times = [run[1] for run in runs]
        print(
            f"| {rows:,.0f} | {seconds:.1f} | {min(times):.1f} to {max(times):.1f} | {plain:,.0f} "
            f"| {rows / plain / seconds:.1f}× | {peak:,.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
