"""Chess from PGN to batches: python -m jobs.bench_chess GAMES.pgn [--copies N].

It times a whole conversion on one core against python-chess only parsing the same file, and the
`lc0` feed against the machine's limit. `--copies` makes a larger file of a small one.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import chess.pgn

import loader
from loader.bench.run import Ratios, own_planes
from loader.bench.timing import Entry, cores, time_in_turns
from loader.bench.workloads import Workloads
from loader.cli import report_errors


def python_chess_rate(file: Path) -> float:
    """Moves of main lines a second. Counting them is not timed."""
    moves, seconds = 0, 0.0
    with open(file, encoding="utf-8-sig", errors="replace") as stream:
        while True:
            started = time.perf_counter()
            game = chess.pgn.read_game(stream)
            seconds += time.perf_counter() - started
            if game is None:
                return moves / seconds
            moves += sum(1 for _ in game.mainline_moves())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
        file, shards = Path(scratch, "games.pgn"), Path(scratch, "shards")
        file.write_bytes((options.games.read_bytes() + b"\n\n") * options.copies)
        summary = loader.convert(file, shards, game="chess", workers=0)  # This also compiles.
        positions = summary.positions["train"]

        ours, theirs = [], []
        with cores(1):
            for number in range(options.rounds):
                started = time.perf_counter()
                loader.convert(file, Path(scratch, str(number)), game="chess", workers=0)
                ours.append(positions / (time.perf_counter() - started))
                theirs.append(python_chess_rate(file))
        rows = {
            "PGN to shards / python-chess, 1 core": tuple(map(statistics.median, (ours, theirs)))
        }

        entries: dict[str, Entry] = {}
        ratios: Ratios = {}
        for threads in (1, 2):
            own_planes(Workloads(str(shards)), threads, entries, ratios)
        rates = time_in_turns(entries, seconds=1, rounds=options.rounds, shown=False)
        rows |= {name: (rates[a].median, rates[b].median) for name, (a, b) in ratios.items()}

    print(f"{positions:,} positions, stored in {summary.bytes / positions:.1f} bytes each")
    print("| Positions a second | Rate | Against | Ratio |\n|---|---|---|---|")
    for name, (rate, other) in rows.items():
        print(f"| {name} | {rate:,.0f} | {other:,.0f} | {rate / other:.2f} |")


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
