"""A policy's accuracy, counting each position once at any world size."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import loader
from jobs.training.policy import Policy, cut_history, only_empty_cells

_FEW = 100  # With fewer positions, chance alone can move an accuracy by ten points.


def summed_over_ranks(counts: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts


def label_counts(feed: loader.Feed, device: torch.device) -> Tensor:
    """The baseline's scores: it plays the empty cell that is most often the label."""
    counts = torch.zeros(feed.num_moves, dtype=torch.int64, device=device)
    for batch in feed:
        counts.index_add_(0, batch.move, batch.mask.long())
    return summed_over_ranks(counts)


@torch.no_grad()
def evaluate(model: Policy, feed: loader.Feed, baseline: Tensor) -> dict[str, Any]:
    # A row for each number of stones. It counts the positions, and then the top-1 and top-5 hits
    # of the model, of the model without history, and of the baseline.
    counts = baseline.new_zeros(math.prod(feed.board_shape) + 1, 7)
    for batch in feed:
        planes, columns = batch.inputs, [batch.mask]
        for scores in (
            model(planes),
            model(cut_history(planes, torch.ones_like(batch.move))),
            only_empty_cells(baseline.float().expand(len(planes), -1), planes),
        ):
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :5]
            hits = (best == batch.move[:, None]) & batch.mask[:, None]
            columns += [hits[:, 0], hits.any(1)]
        stones = planes[:, :2].sum((1, 2, 3)).long()
        counts.index_add_(0, stones, torch.stack(columns, 1).long())
    rows = summed_over_ranks(counts).tolist()
    by_stones = {str(stones): _shares(row) for stones, row in enumerate(rows) if row[0]}
    return _shares(counts.sum(0).tolist()) | {"by_stones": by_stones}


def describe(split: str, result: dict[str, Any]) -> str:
    """A result of `evaluate` as one line, with the counts behind each accuracy."""
    positions = result["positions"]

    def accuracy(share: float) -> str:
        return f"{share:.1%} ({round(share * positions):,} of {positions:,})"

    line = (
        f"{split}: top-1 {accuracy(result['top1'])}, top-5 {accuracy(result['top5'])}; "
        f"top-1 from the present board alone {accuracy(result['current_board_only']['top1'])}, "
        f"baseline {accuracy(result['baseline']['top1'])}"
    )
    if positions < _FEW:
        line += ". That is too few positions to judge by."
    return line


def _shares(row: list[int]) -> dict[str, Any]:
    full, current, baseline = (
        {"top1": row[i] / row[0], "top5": row[i + 1] / row[0]} for i in (1, 3, 5)
    )
    return {"positions": row[0], **full, "current_board_only": current, "baseline": baseline}
