"""Peak memory with wide positions: python -m jobs.bench_memory [--scale X] [--only TEXT].

Each step runs in a new process, whose address space is capped, at one size and at ten times it. Its
figure is the peak beyond what that process held after the same step on a tiny dataset. All data is
synthetic. The larger size needs tens of GB in TMPDIR. It runs on Linux only.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import loader
from jobs import bench_tables
from loader.cli import main as command
from loader.cli import report_errors

CAP = 6 << 30  # bytes of address space, beyond the idle process's
SIZE, MOVES = 15, 40  # of Gomoku's board, and of a game, which is too short for five in a row
TINY = 4 * MOVES


def write_games(folder: Path, positions: int, targets: Callable[..., Any], unroll: int = 0) -> None:
    """Random games. `targets` gives the further arguments of `add_game`."""
    chance = np.random.default_rng(0)
    apart = [cell for cell in range(SIZE * SIZE) if cell // SIZE % 5 and cell % SIZE % 5]
    with loader.Writer(folder, "gomoku", SIZE, unroll=unroll) as writer:
        for _ in range(positions // MOVES):
            moves = chance.permutation(apart)[:MOVES].tolist()
            writer.add_game(moves, 1, **targets(chance, moves))


def dense_policies(chance: np.random.Generator, moves: list[int]) -> dict[str, Any]:
    policy = chance.integers(1, 100, (MOVES, SIZE * SIZE))
    for ply, move in enumerate(moves):
        policy[ply + 1 :, move] = 0
    return {"policy": policy}


def large_extras(chance: np.random.Generator, _moves: list[int]) -> dict[str, Any]:
    return {"extras": {"features": chance.random((MOVES, 25_000), np.float32)}}


def with_dense_policies(folder: Path, positions: int) -> None:
    """600 bytes a position, converted."""
    write_games(folder / "run", positions, dense_policies)
    convert(folder, positions)


def with_long_policies(folder: Path, positions: int) -> None:
    """7 kB a position, as a `Writer` leaves them."""
    write_games(folder / "run", positions, dense_policies, unroll=9)


def with_long_policies_converted(folder: Path, positions: int) -> None:
    with_long_policies(folder, positions)
    convert(folder, positions)


def with_fens(folder: Path, positions: int) -> None:
    distinct = bench_tables.random_rows(min(positions, bench_tables.DISTINCT_ROWS))
    bench_tables.write_table(folder / "rows.parquet", distinct, positions)


def convert(folder: Path, positions: int) -> None:
    source = next(folder.glob("r*"))
    assert loader.convert(source, folder / "shards", workers=0).positions["train"] == positions


def feed(folder: Path, positions: int) -> None:
    served = sum(len(batch.move) for batch in loader.Feed(folder / "shards", 256, augment=True))
    assert served == positions


def export_parquet(folder: Path, _positions: int) -> None:
    assert not command(["export", f"{folder}/shards", f"{folder}/out", "--format=parquet"])


def export_records(folder: Path, _positions: int) -> None:
    assert not command(["export", f"{folder}/shards", f"{folder}/out", "--format=webdataset"])


def write_extras(folder: Path, positions: int) -> None:
    write_games(folder / "run", positions, large_extras)
    assert len(loader.Dataset(folder / "run")) == positions


class Row(NamedTuple):
    positions: int
    prepare: Callable[[Path, int], None]
    step: Callable[[Path, int], None]


ROWS = {
    "A feed of dense policies": Row(600_000, with_dense_policies, feed),
    "A feed of long policies": Row(80_000, with_long_policies_converted, feed),
    "Converting long policies": Row(80_000, with_long_policies, convert),
    "Exporting them as Parquet": Row(80_000, with_long_policies_converted, export_parquet),
    "Exporting them as records": Row(80_000, with_long_policies_converted, export_records),
    "A Writer with extras of 100 kB": Row(16_000, lambda *_: None, write_extras),
    "Converting a table of FENs": Row(2_000_000, with_fens, convert),
}


def status(name: str) -> int:
    """One of the sizes of this process, in bytes. `getrusage` would include its parent's peak."""
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def peak_beyond_idle(name: str, folder: Path, positions: int) -> int:
    ROWS[name].step(folder / "tiny", TINY)  # This imports and compiles.
    idle, limit = status("VmRSS"), status("VmSize") + CAP
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    ROWS[name].step(folder / "full", positions)
    return status("VmHWM") - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--only", default="", help="the rows whose names have this text")
    options = parser.parse_args()
    print("| Step | Positions | Peak beyond idle, MB |\n|---|---|---|")
    for name, row in ROWS.items():
        for scale in options.scale if options.only in name else ():
            positions = int(row.positions * scale) // MOVES * MOVES
            with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
                for part, size in (("tiny", TINY), ("full", positions)):
                    Path(scratch, part).mkdir()
                    row.prepare(Path(scratch, part), size)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    peak = process.submit(peak_beyond_idle, name, Path(scratch), positions).result()
            print(f"| {name} | {positions:,} | {peak / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
