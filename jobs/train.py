"""Fit a policy network to a dataset's moves: python -m jobs.train DATASET --out DIR.

It runs alone, under torchrun, srun or mpirun, or through `ray job submit`. Started again, it goes
on from DIR.
"""

import argparse
import contextlib
import json
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import loader
from jobs.training.arguments import count, positive
from jobs.training.evaluate import describe, evaluate, label_counts
from jobs.training.launch import launch
from jobs.training.meter import Meter
from jobs.training.policy import (
    CHECKPOINT,
    Policy,
    cut_history,
    load_checkpoint,
    policy_for,
    save_checkpoint,
)
from loader.cli import report_errors
from loader.cli.common import Parser
from loader.errors import printable

DEFAULT_SAMPLES = 130_000  # Without --epochs, as many epochs as it takes to see so many.


def train(options: argparse.Namespace, device: torch.device) -> None:
    make_feed = partial(loader.Feed, options.dataset, batch_size=options.batch_size, device=device)
    with contextlib.suppress(
        loader.UsageError
    ):  # It fits only chess, whose moves are in its frame.
        make_feed(encoding="lc0")
        make_feed = partial(make_feed, encoding="lc0")
    feed = make_feed(augment=options.augment, seed=options.seed)
    if not feed.num_positions:
        raise loader.UsageError(f"{options.dataset} has no positions yet.")
    checkpoint = last_checkpoint(options, feed.rank)
    network = checkpoint["network"] if checkpoint else describe_network(options, feed)
    torch.manual_seed(options.seed)
    model = policy_for(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    scaler = torch.amp.GradScaler(device.type, enabled=device.type == "cuda")
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "feed": feed}
    if scaler.is_enabled():
        parts["scaler"] = scaler
    if checkpoint:
        resume(options.out, checkpoint, parts, feed.rank)
    epochs = options.epochs or math.ceil(DEFAULT_SAMPLES / feed.num_positions)
    if feed.rank == 0:
        print(f"Training on {feed.world_size} × {device.type}.", flush=True)
    together = DistributedDataParallel(model) if dist.is_initialized() else model

    def save() -> None:
        if not all(weights.isfinite().all() for weights in model.parameters()):
            raise loader.UsageError("Training diverged, and is not saved. Lower --lr.")
        if feed.rank == 0:
            facts = {"network": network, "game": feed.game, "board_size": feed.board_size}
            save_checkpoint(options.out, facts | {k: v.state_dict() for k, v in parts.items()})

    saved, meter = time.monotonic(), Meter(feed, epochs)
    for epoch in range(feed.epoch, epochs):
        for batch in feed:
            meter.received()
            # All that varies from step to step follows from the feed's state, so resuming is exact.
            seen = epoch * feed.num_positions + feed.state_dict()["place"]
            done = seen / (epochs * feed.num_positions)
            # The rate rises over the first twentieth of the run, and falls over its second half.
            optimizer.param_groups[0]["lr"] = options.lr * min(20 * done, 2 * (1 - done), 1)
            torch.manual_seed(seen * feed.world_size + feed.rank)
            inputs = batch.inputs
            if isinstance(model, Policy):
                # A third of the samples keep only the present board, and a third all eight.
                boards = torch.randint(-4, 14, batch.move.shape, device=device).clamp(1, 8)
                inputs = cut_history(inputs, boards)

            with torch.autocast(device.type, enabled=scaler.is_enabled()):
                scores = together(inputs)
            labels = (batch.move >= 0).sum().clamp(min=1)  # A whole batch may have none.
            loss = F.cross_entropy(scores, batch.move, reduction="sum") / labels
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

            if time.monotonic() - saved >= options.checkpoint_seconds:
                save()
                saved = time.monotonic()
            meter.stepped(loss, done)
    save()

    baseline = label_counts(make_feed(batch_size=1024, dtype=torch.float16), device)
    metrics = evaluate(model, make_feed(), baseline)
    if "val" in feed.splits:
        metrics["val"] = evaluate(model, make_feed(split="val"), baseline)
    if feed.rank == 0:
        (options.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
        for split in feed.splits:
            print(describe(split, metrics["val"] if split == "val" else metrics))


def describe_network(options: argparse.Namespace, feed: loader.Feed) -> dict[str, Any]:
    """The arguments of `policy_for`. In a user's game, a move need not be an empty cell."""
    network = {"blocks": options.blocks, "channels": options.channels}
    cells = math.prod(feed.board_shape)
    places_stones = feed.spec is None and feed.num_moves in (cells, cells + 1)
    if places_stones and feed.input_shape == (17, *feed.board_shape):
        return network | {"passes": feed.num_moves > cells}
    return network | {"shape": list(feed.input_shape), "moves": feed.num_moves}


def last_checkpoint(options: argparse.Namespace, rank: int) -> dict[str, Any] | None:
    """Only rank 0 reads it, so under torchrun the nodes need not share a disk."""
    found: list[Any] = [None]
    if rank == 0:
        options.out.mkdir(parents=True, exist_ok=True)
        found = [load_checkpoint(options.out) if (options.out / CHECKPOINT).exists() else None]
    if dist.is_initialized():
        dist.broadcast_object_list(found)
    if checkpoint := found[0]:
        blocks, channels = (checkpoint["network"][name] for name in ("blocks", "channels"))
        if (blocks, channels) != (options.blocks, options.channels):
            raise loader.UsageError(
                f"{options.out} holds a network with --blocks {blocks} and --channels {channels}. "
                "Give the same, or another --out."
            )
    return checkpoint


def resume(out: Path, checkpoint: dict[str, Any], parts: dict[str, Any], rank: int) -> None:
    try:
        for name, part in parts.items():
            if name in checkpoint:  # One from a CPU has no scaler.
                part.load_state_dict(checkpoint[name])
    except loader.UsageError as error:
        raise loader.UsageError(
            f"The run in {out} cannot go on. Give its dataset and --seed, or another --out.", error
        ) from None
    if rank == 0:
        saved = checkpoint["feed"]
        where = f"{saved['place']:,} positions into epoch {saved['epoch'] + 1}"
        print(f"Going on from {printable(out)}, {where}.", flush=True)


def main() -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("dataset")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--epochs", type=count, help=f"default: enough for {DEFAULT_SAMPLES:,} samples")
    add("--batch-size", type=count, default=32, help="on each rank (default: 32)")
    add("--blocks", type=count, default=3, help="residual blocks (default: 3)")
    add("--channels", type=count, default=32, help="default: 32")
    add("--lr", type=positive, default=0.002, help="the peak learning rate (default: 0.002)")
    add("--augment", action="store_true", help="train on all symmetries")
    add("--seed", type=int, default=0)
    add("--checkpoint-seconds", type=float, default=60, help="default: 60")
    add("--device", choices=("cpu", "cuda"), help="default: cuda where there is a GPU")
    add("--workers", type=count, help="in a Ray job (default: one a GPU, or else one a node)")
    options = parser.parse_args()
    launch(partial(train, options), options.out, options.workers, options.device)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
