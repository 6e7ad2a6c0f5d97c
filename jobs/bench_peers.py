"""This loader against others, on a 15×15 Gomoku dataset: python -m jobs.bench_peers DATASET.

It also runs under torchrun and `ray job submit`, and then reports each rank and the total.
docs/measurements.md gives the method.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import loader
from jobs.peers import trial, work
from jobs.peers.ranks import on_every_rank
from jobs.training.launch import leave_group
from loader.batching.backends.base import default_threads
from loader.bench.limit import BATCHES_A_CALL
from loader.bench.timing import Entry, hardware, time_in_turns
from loader.bench.workloads import Workloads
from loader.cli import report_errors
from loader.table.layouts import boards
from loader.table.positions import Positions

OURS = "board-loader"
PEERS = {  # name: (module, whether its rows are move lists)
    "Dataset over text": ("text", True),
    "WebDataset": ("stock_webdataset", False),
    "WebDataset, blocks": ("stock_webdataset", True),
    "Ray Data": ("ray_data", False),
    "Ray Data, compact": ("ray_data", True),
    "LitData": ("lit_data", False),
    "LitData, blocks": ("lit_data", True),
    "MosaicML Streaming": ("mosaic", False),
    "MosaicML Streaming, blocks": ("mosaic", True),
    "NumPy memmap": ("memmap", False),
    "NumPy memmap, compact": ("memmap", True),
}
_MOST_SECONDS = 900  # of one trial
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "RAY_ADDRESS", "RAY_JOB", "TORCHELASTIC")


def write_sample(_rank: int, _world_size: int, dataset: str, positions: int) -> dict[str, Any]:
    """Store the dataset's first positions for the peers, as lists of moves and as boards.

    Returns their folder, and the fingerprint of our own batches, which each peer must match.
    """
    of = Workloads(dataset)
    needed = int(of.split.block_firsts.searchsorted(positions))
    table = Positions.concat([of.split.read_block(block) for block in range(needed)])
    table = table.slice(0, positions)
    if (
        str(of.game) != "gomoku 15×15"
        or (table["depth"] < table["count"]).any()
        or (table["to_play"] < 0).any()
    ):
        raise loader.UsageError("The comparison needs a divided dataset with its full history.")
    lists = np.full((len(table), 1 + table["count"].max()), work.NO_STONE, np.uint8)
    lists[:, 0] = table["move"]
    owner = np.repeat(np.arange(len(table)), table["count"])
    lists[owner, table.offsets()[owner + 1] - np.arange(len(owner))] = table["cells"]
    cells = boards(table, of.game).reshape(len(table), -1).view(np.uint8)
    folder = tempfile.mkdtemp(prefix="board-loader-peers-")
    np.save(f"{folder}/True.npy", lists)
    np.save(f"{folder}/False.npy", np.hstack([lists[:, :1], cells]))

    feed = loader.Feed(dataset, work.BATCH, shuffle=False, world_size=1)
    fed = zip(range(0, len(table), work.BATCH), feed, strict=False)
    ours = ((b.inputs[: len(table) - at], b.move[: len(table) - at]) for at, b in fed)
    facts = {"positions": len(table), "bytes": of.split.bytes / of.split.positions}
    return facts | {"folder": folder, "fingerprint": trial.fingerprint(ours)}


def run_trial(
    rank: int, world_size: int, name: str, options: Any, samples: list[Any], workers: int | None
) -> dict[str, Any]:
    python, settings = sys.executable, {"seconds": options.seconds}
    if name == OURS:
        settings |= {"dataset": options.dataset, "rank": rank, "world_size": world_size}
    else:
        module, compact = PEERS[name]
        folder = samples[rank]["folder"]
        settings |= {"module": module, "compact": compact, "workers": workers}
        settings |= {"folder": f"{folder}/{module}-{compact}", "rows": f"{folder}/{compact}.npy"}
        if module in ("lit_data", "mosaic"):
            python = options.peer_python
    done = subprocess.run(
        [python, "-m", "jobs.peers.trial", json.dumps(settings)],
        env={key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER)},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=_MOST_SECONDS,
    )
    if "\nresult " not in done.stdout:
        return {"error": (done.stderr.strip() or f"exit code {done.returncode}").splitlines()[-1]}
    return dict(json.loads(done.stdout.split("\nresult ")[1].splitlines()[0]))


def measure_limit(_rank: int, _world_size: int, options: Any) -> float:
    """The positions a second that a bare loop of streaming stores can write."""
    threads, of = default_threads(), Workloads(options.dataset)
    stores = Entry(
        lambda: of.streaming_stores(work.BATCH, threads), work.BATCH * BATCHES_A_CALL, threads
    )
    return time_in_turns({"limit": stores}, options.seconds, 1, False)["limit"].median


def clean_up(rank: int, _world_size: int, samples: list[Any]) -> None:
    shutil.rmtree(samples[rank]["folder"])


def compare(options: Any, samples: list[Any]) -> dict[str, Any]:
    rows: dict[str, dict[str, Any]] = {OURS: {"bytes": samples[0]["bytes"], "workers": 0}}
    skipped = {}
    for name in options.peers:
        print(f"preparing {name}", file=sys.stderr, flush=True)
        prepared = on_every_rank(run_trial, name, options, samples, None)
        if errors := [result["error"] for result in prepared if "error" in result]:
            skipped[name] = errors[0]
        elif any(result["fingerprint"] != samples[0]["fingerprint"] for result in prepared):
            raise loader.DataError(f"{name} does not yield the same samples as {OURS}.")
        else:
            size = prepared[0]["bytes"] / samples[0]["positions"]
            tried = {
                workers: on_every_rank(run_trial, name, options, samples, workers)[0].get("rate", 0)
                for workers in (0, prepared[0]["threads"])
            }
            rows[name] = {"bytes": size, "workers": max(tried, key=tried.__getitem__)}

    trials: dict[str, list[Any]] = {name: [] for name in rows}
    limits = []
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr, flush=True)
        limits.append(sum(on_every_rank(measure_limit, options)))
        for name, row in rows.items():
            trials[name].append(on_every_rank(run_trial, name, options, samples, row["workers"]))
            if errors := [result["error"] for result in trials[name][-1] if "error" in result]:
                raise loader.DataError(f"{name} failed: {errors[0]}")
    for name, row in rows.items():
        totals = [sum(rank["rate"] for rank in ranks) for ranks in trials[name]]
        row |= {"rate": statistics.median(totals), "least": min(totals), "most": max(totals)}
        by_rank = zip(*trials[name], strict=True)
        row["ranks"] = [statistics.median(run["rate"] for run in runs) for runs in by_rank]
        for fact in ("first_batch_seconds", "megabytes", "threads"):
            row[fact] = statistics.median(ranks[0][fact] for ranks in trials[name])
    limit = statistics.median(limits)
    return {"hardware": hardware(), "limit": limit, "loaders": rows, "skipped": skipped}


def print_table(report: dict[str, Any]) -> None:
    print(", ".join(f"{name} {value}" for name, value in report["hardware"].items()))
    print("\n| Loader | Positions/s | Least to most | Ours / this | Threads + workers ", end="")
    print("| First batch | Peak memory | Bytes a position |\n" + "|---" * 8 + "|")
    for name, row in ranked(report):
        total = f"{row['rate']:,.0f}"
        if len(row["ranks"]) > 1:
            each = " + ".join(f"{rate:,.0f}" for rate in row["ranks"])
            total += f" (ranks {each})"
        print(
            f"| {name} | {total} "
            f"| {row['least']:,.0f} to {row['most']:,.0f} "
            f"| {report['loaders'][OURS]['rate'] / row['rate']:.1f} "
            f"| {row['threads']:.0f} + {row['workers']} | {row['first_batch_seconds']:.2f} s "
            f"| {row['megabytes']:,.0f} MB | {row['bytes']:,.0f} |"
        )
    print(f"\nThe machine's limit, by streaming stores: {report['limit']:,.0f} positions/s")
    for name, reason in report["skipped"].items():
        print(f"\nSkipped {name}: {reason}")


def ranked(report: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(report["loaders"].items(), key=lambda item: -item[1]["rate"])


def plot(report: dict[str, Any], title: str, file: str) -> None:
    from matplotlib.figure import Figure

    names, rows = zip(*reversed(ranked(report)), strict=True)
    least, rate, most = (
        np.array([row[k] for row in rows]) / 1e6 for k in ("least", "rate", "most")
    )
    figure = Figure((8, 1.2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if name == OURS else "#b8bec6" for name in names]
    bars = axes.barh(names, rate, xerr=(rate - least, most - rate), color=colours, ecolor="#555")
    axes.bar_label(bars, [f"{row['rate']:,.0f}" for row in rows], padding=4, fontsize=9)
    axes.axvline(report["limit"] / 1e6, color="#d62728", linestyle="--", linewidth=1.2)
    label = f"the machine's limit: {report['limit']:,.0f} "
    axes.text(report["limit"] / 1e6, 0, label, color="#d62728", ha="right", va="center", size=9)
    axes.set(xlabel="million positions a second, as float32 planes (median, least to most)")
    axes.set_title(title, parse_math=False)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dataset")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), metavar="NAME")
    add("--peer-python", default=sys.executable, help="an environment with LitData and MosaicML")
    add("--positions", type=int, default=1 << 18, help="how many the peers are given")
    add("--seconds", type=float, default=3)
    add("--rounds", type=int, default=3)
    add("--json", metavar="FILE")
    add("--plot", metavar="FILE")
    add("--title", default="", help="of the plot")
    options = parser.parse_args()
    if "://" not in options.dataset:
        options.dataset = os.path.abspath(options.dataset)
    samples = on_every_rank(write_sample, options.dataset, options.positions)
    try:
        report = compare(options, samples)
    finally:
        on_every_rank(clean_up, samples)
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    leave_group()
    if is_first:
        print_table(report)
        if options.json:
            Path(options.json).write_text(json.dumps(report, indent=2) + "\n")
        if options.plot:
            plot(report, options.title, options.plot)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
