"""Train value networks on both Breakthrough inputs: python -m jobs.train_breakthrough DATASET.

The dataset needs a val split (convert with --holdout). Each network has one hidden layer, and says
whether the side to move wins. Positions that a pawn has already decided are left out for all.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import loader
from jobs.training.arguments import count
from jobs.training.launch import is_spare_rank
from loader.cli import report_errors

_MOVERS_INPUTS = 48  # Of the 104 inputs, these first ones are the mover's pawns.


class Value(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        # Adding one to every index turns the padding, −1, into a row that is ignored.
        self.first = nn.EmbeddingBag(inputs + 1, hidden, mode="sum", padding_idx=0)
        self.last = nn.Linear(hidden, 1)
        nn.init.normal_(self.first.weight[1:], std=0.02)

    def forward(self, indices: Tensor) -> Tensor:
        return self.last(self.first(indices + 1).relu())


def steps(dataset: str, split: str, epoch: int) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """Each model's inputs, and float32 (n, 1) wins. Feeds with one seed give the same samples."""
    feeds = [
        loader.Feed(
            dataset, 256, split=split, encoding=name, augment=split == "train", world_size=1
        )
        for name in ("breakthrough-attacks", "breakthrough-perspective")
    ]
    for feed in feeds:
        feed.set_epoch(epoch)
    for attacks, pawns in zip(*feeds, strict=True):
        used = pawns.has_outcome & ~pawns.extras["decided"]
        indices = pawns.inputs[used]
        theirs = (indices >= _MOVERS_INPUTS).sum(1, keepdim=True)
        ours = (indices >= 0).sum(1, keepdim=True) - theirs
        inputs = {
            "attacks": attacks.inputs[used],
            "perspective": indices,
            "pawn count": (ours - theirs).float(),
        }
        if used.any():
            yield inputs, (pawns.outcome[used, None] > 0).float()


@torch.no_grad()
def evaluate(models: nn.ModuleDict, dataset: str) -> dict[str, dict[str, float]]:
    totals, count = {name: torch.zeros(2) for name in models}, 0
    for inputs, won in steps(dataset, "val", 0):
        count += len(won)
        for name, model in models.items():
            logits = model(inputs[name])
            loss = F.binary_cross_entropy_with_logits(logits, won, reduction="sum")
            totals[name] += torch.stack([((logits > 0) == won).sum(), loss])
    if not count:
        raise loader.DataError(f"{dataset} has no held-out game with a known result.")
    metrics = {}
    for name, total in totals.items():
        right, log_loss = total.tolist()
        metrics[name] = {
            "accuracy": right / count,
            "log_loss": log_loss / count,
            "positions": count,
        }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for metrics.json and the weights")
    parser.add_argument("--epochs", type=count, default=3)
    parser.add_argument("--attacks-hidden", type=count, default=48)
    parser.add_argument("--perspective-hidden", type=count, default=320, help="320 to 720 suit")
    options = parser.parse_args()
    if is_spare_rank():
        return
    # If there is no val split, say so before training.
    loader.Feed(options.dataset, 1, split="val", world_size=1)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    models = nn.ModuleDict(
        {
            "attacks": Value(loader.BreakthroughAttacks.num_inputs, options.attacks_hidden),
            "perspective": Value(104, options.perspective_hidden),
            "pawn count": nn.Linear(1, 1),
        }
    )
    networks = [*models["attacks"].parameters(), *models["perspective"].parameters()]
    groups: list[dict[str, Any]] = [
        {"params": networks, "lr": 1e-3},
        {"params": models["pawn count"].parameters()},
    ]
    optimizer = torch.optim.Adam(groups, lr=1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(options.epochs):
        for inputs, won in steps(options.dataset, "train", epoch):
            optimizer.zero_grad()
            for name, model in models.items():
                F.binary_cross_entropy_with_logits(model(inputs[name]), won).backward()
            optimizer.step()
        schedule.step()
        print(f"epoch {epoch + 1}/{options.epochs}", flush=True)

    metrics = evaluate(models, options.dataset)
    print("| Inputs | Held out | Winner named | Log loss |\n|---|---|---|---|")
    for name, row in metrics.items():
        print(f"| {name} | {row['positions']:,} | {row['accuracy']:.1%} | {row['log_loss']:.3f} |")
    if options.out:
        (options.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
        torch.save(models.state_dict(), options.out / "weights.pt")


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
