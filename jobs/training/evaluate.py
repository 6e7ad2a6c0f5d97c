"""A policy's accuracy, counting each position once at any world size."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import loader
from jobs.training.policy import AnyPolicy, Policy, cut_history, only_empty_cells

_FEW = 100  # With fewer positions, chance alone can move an accuracy by ten points.


def summed_over_ranks(counts: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts


def _is_counted(batch: loader.Batch) -> Tensor:
    return batch.mask & (batch.move >= 0)  # A position may have no label.


def label_counts(feed: loader.Feed, device: torch.device) -> Tensor:
    """The baseline's scores: it plays the move that is most often the label."""
    counts = torch.zeros(feed.num_moves, dtype=torch.int64, device=device)
    for batch in feed:
        counts.index_add_(0, batch.move.clamp(min=0), _is_counted(batch).long())
    return summed_over_ranks(counts)


@torch.no_grad()
def evaluate(model: Policy | AnyPolicy, feed: loader.Feed, baseline: Tensor) -> dict[str, Any]:
    """Only for a `Policy` are there stones to count, and history to cut."""
    picks_cells = isinstance(model, Policy)
    # A row for each number of stones. It counts the positions, and then the top-1 and top-5 hits
    # of the model, of the baseline, and of the model without history.
    counts = baseline.new_zeros(math.prod(feed.board_shape) + 1, 7 if picks_cells else 5)
    for batch in feed:
        inputs, is_counted, stones = batch.inputs, _is_counted(batch), torch.zeros_like(batch.move)
        scores = [model(inputs), baseline.float().expand(len(inputs), -1)]
        if picks_cells:
            scores[1] = only_empty_cells(scores[1], inputs)
            scores.append(model(cut_history(inputs, torch.ones_like(batch.move))))
            stones = inputs[:, :2].sum((1, 2, 3)).long()
        columns = [is_counted]
        for each in scores:
            best = each.argsort(dim=1, descending=True, stable=True)[:, :5]
            hits = (best == batch.move[:, None]) & is_counted[:, None]
            columns += [hits[:, 0], hits.any(1)]
        counts.index_add_(0, stones, torch.stack(columns, 1).long())
    rows = summed_over_ranks(counts).tolist()
    result = _shares(counts.sum(0).tolist())
    if picks_cells:
        result["by_stones"] = {
            str(stones): _shares(row) for stones, row in enumerate(rows) if row[0]
        }
    return result


def describe(split: str, result: dict[str, Any]) -> str:
    """A result of `evaluate` as one line, with the counts behind each accuracy."""
    positions = result["positions"]

    def accuracy(share: float) -> str:
        return f"{share:.1%} ({round(share * positions):,} of {positions:,})"

    line = f"{split}: top-1 {accuracy(result['top1'])}, top-5 {accuracy(result['top5'])}; "
    if alone := result.get("current_board_only"):
        line += f"top-1 from the present board alone {accuracy(alone['top1'])}, "
    line += f"baseline {accuracy(result['baseline']['top1'])}"
    if positions < _FEW:
        line += ". That is too few positions to judge by."
    return line


def _shares(row: list[int]) -> dict[str, Any]:
    positions = max(row[0], 1)
    full, *others = (
        {"top1": top1 / positions, "top5": top5 / positions}
        for top1, top5 in zip(row[1::2], row[2::2], strict=True)
    )
    names = ("baseline", "current_board_only")
    return {"positions": row[0], **full, **dict(zip(names, others, strict=False))}
