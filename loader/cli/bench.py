"""`board-loader bench`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import loader
from loader.cli.common import Command
from loader.errors import UsageError, check_int, printable, without_secrets


def register(command: Command) -> None:
    purpose = "Measure the feed, its stages and this machine's limits."
    add = command("bench", purpose, run).add_argument
    add("dataset", nargs="?", metavar="DATASET", help="default: a synthetic one, made first")
    add("--device", default="cpu", metavar="D", help="also check and measure this accelerator")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--rows", type=int, default=2_000_000, metavar="N", help="of the synthetic dataset")
    add("--seconds", type=float, default=0.5, metavar="S", help="of each timing (default: 0.5)")
    add("--rounds", type=int, default=3, metavar="N", help="timings of each kind (default: 3)")


def run(
    dataset: str | None, device: str, as_json: bool, rows: int, seconds: float, rounds: int
) -> None:
    from loader.batching.options import checked_device
    from loader.bench.run import measure
    from loader.synthetic import write_corpus

    if checked_device(device).type == "meta":
        raise UsageError("The meta device computes nothing, so there is nothing to measure.")
    check_int("--rounds", rounds, 1)
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as scratch:
        path = dataset or f"{scratch}/shards"
        if not dataset:
            write_corpus(Path(scratch, "divided"), rows, shown=True)
            loader.convert(Path(scratch, "divided"), path, workers=0, progress=True)
        measured = measure(path, device, seconds, rounds, shown=True)
    report = {"dataset": without_secrets(dataset or "synthetic")} | measured
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    """Lay the report out for a terminal."""
    stages = ", ".join(f"{name} {ns:,.0f}" for name, ns in report["stage_nanoseconds"].items())
    lines = [
        f"{printable(report['dataset'])}: {report['positions']:,} positions of {report['game']}",
        ", ".join(f"{name} {value}" for name, value in report["hardware"].items()),
        f"\nPositions a second, median (least to most) of {report['rounds']}",
        *(
            f"  {name:<48}{rate['median']:>12,.0f}  ({rate['least']:,.0f} to {rate['most']:,.0f})"
            for name, rate in report["rates"].items()
        ),
        "\nRatios",
        *(f"  {name:<48}{ratio:>12,.2f}" for name, ratio in report["ratios"].items()),
        f"\nBytes a position: {report['stored_bytes']:.1f} stored, "
        f"{report['device_bytes']:.1f} sent to a device",
        f"Torch operations a small batch on CUDA, besides launches: {report['operations']:.2f}",
        f"A training step of 10 ms waits for data {report['waiting_share']:.1%} of the time",
        f"First batch: {report['first_batch_seconds']:.2f} s after the imports",
        f"Nanoseconds a position on one core: {stages}",
        f"The stage that limits a feed on the CPU: {report['limited_by']}",
    ]
    return "\n".join(lines)
