"""Tables of FENs to shards: python -m jobs.bench_tables [--rows N] [--kind csv].

It times a whole conversion on one core against python-chess only parsing the same FENs. It then
measures a conversion's peak memory at that size and at ten times it, each in a new process. The
rows are positions of random games, with a line of moves and two numbers, as in Lichess's
evaluations.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import chess
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import loader
from loader.bench.timing import cores
from loader.cli import report_errors

DISTINCT_ROWS = 20_000
ROW_GROUP = 250_000


def random_rows(count: int) -> pa.Table:
    chance, board = random.Random(0), chess.Board()
    rows: list[dict[str, object]] = []
    while len(rows) < count:
        moves = list(board.legal_moves)
        if not moves or board.ply() == 120:
            board.reset()
            continue
        line = [move.uci() for move in chance.choices(moves, k=10)]  # Only the first is read.
        score, depth = chance.randint(-900, 900), chance.randint(10, 60)
        rows.append({"fen": board.epd(), "move": " ".join(line), "depth": depth, "cp": score})
        board.push_uci(line[0])
    return pa.Table.from_pylist(rows)


def write_table(file: Path, distinct: pa.Table, count: int) -> None:
    """So many rows, drawn from the distinct ones. A dictionary would flatter such repeats."""
    chance = np.random.default_rng(0)
    if file.suffix == ".csv":
        writer = pyarrow.csv.CSVWriter(file, distinct.schema)
    else:
        writer = pq.ParquetWriter(file, distinct.schema, use_dictionary=False)
    with writer:
        for start in range(0, count, ROW_GROUP):
            rows = chance.integers(len(distinct), size=min(ROW_GROUP, count - start))
            writer.write_table(distinct.take(rows))


def python_chess_rate(fens: list[str]) -> float:
    started = time.perf_counter()
    for fen in fens:
        chess.Board(fen)
    return len(fens) / (time.perf_counter() - started)


def peak_megabytes(file: Path, shards: Path) -> float:
    """Of this process, after a conversion. `getrusage` would include its parent's peak."""
    loader.convert(file, shards, workers=0)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert peak
    return int(peak[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--kind", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    distinct = random_rows(min(options.rows, DISTINCT_ROWS))
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
        file, shards = Path(scratch, f"rows.{options.kind}"), Path(scratch, "shards")
        write_table(file, distinct, options.rows)
        loader.convert(file, shards, workers=0, max_bad=0)  # This also compiles.

        ours, theirs = [], []
        with cores(1):
            for number in range(options.rounds):
                started = time.perf_counter()
                loader.convert(file, Path(scratch, str(number)), workers=0)
                ours.append(options.rows / (time.perf_counter() - started))
                theirs.append(python_chess_rate(distinct["fen"].to_pylist()))
        rate, other = statistics.median(ours), statistics.median(theirs)
        print("| Positions a second | Rate | Against | Ratio |\n|---|---|---|---|")
        name = f"{options.kind} to shards / python-chess, 1 core"
        print(f"| {name} | {rate:,.0f} | {other:,.0f} | {rate / other:.1f} |")

        print("\n| Rows | Peak memory, MB |\n|---|---|")
        for count in (options.rows, 10 * options.rows):
            write_table(file, distinct, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(peak_megabytes, file, Path(scratch, f"peak-{count}"))
                print(f"| {count:,} | {peak.result():,.0f} |")


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
