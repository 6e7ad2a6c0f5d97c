"""Fit Othello pattern scores to the final disc difference: python -m jobs.fit_othello DATASET.

The dataset needs a val split (convert with --holdout). Each stage gets a fit of its own, and is
set beside a fit of the classic features and a constant.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import loader
from jobs.training.arguments import count, positive
from jobs.training.launch import is_spare_rank
from loader.cli import report_errors
from loader.cli.pictures import require_matplotlib

_ENTRIES = loader.OthelloPatterns.num_inputs
_FITS = ("patterns", "features", "constant")


class Stage(NamedTuple):
    indices: np.ndarray  # int32 (n, 46)
    features: np.ndarray  # float32 (n, 8), the last of which is 1
    target: np.ndarray  # int64 (n,)


def load(dataset: str, split: str, stages: int) -> list[Stage]:
    """The positions with a known result, by stage."""
    encodings = loader.OthelloPatterns(stages=stages), loader.OthelloFeatures()
    feeds = [
        loader.Feed(dataset, 8192, split=split, encoding=e, shuffle=False, world_size=1)
        for e in encodings
    ]
    parts = []
    for batch, classic in zip(*feeds, strict=True):
        known, extras = batch.has_outcome, batch.extras
        columns = (batch.inputs.int(), classic.inputs, extras["disc_difference"], extras["stage"])
        parts.append([column[known].numpy() for column in columns])
    indices, features, target, stage = map(np.concatenate, zip(*parts, strict=True))
    features = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
    masks = (stage == number for number in range(stages))
    return [Stage(indices[mask], features[mask], target[mask]) for mask in masks]


def first_discs(stage: int, stages: int) -> int:
    """The discs on the board when a stage begins. The stages share a game's 60 moves."""
    return 4 + math.ceil(60 * stage / stages)


def ridge_scores(
    indices: np.ndarray, target: np.ndarray, ridge: float, rounds: int = 100
) -> np.ndarray:
    """Minimise |scores[indices].sum(1) − target|² + ridge |scores|² by conjugate gradients.

    An entry that is never seen has no gradient, so its score stays 0.
    """
    flat = indices.ravel().astype(np.intp)

    def spread(values: np.ndarray) -> np.ndarray:
        return np.bincount(flat, np.repeat(values, indices.shape[1]), _ENTRIES)

    scale = 1 / (np.bincount(flat, minlength=_ENTRIES) + ridge)  # Counts differ a millionfold.
    scores, residual = np.zeros(_ENTRIES), spread(target)
    direction = scale * residual
    size = first = residual @ direction
    for _ in range(rounds):
        if size <= 1e-8 * first:
            break
        image = spread(direction[flat].reshape(indices.shape).sum(1)) + ridge * direction
        step = size / (direction @ image)
        scores += step * direction
        residual -= step * image
        size, before = residual @ (scale * residual), size
        direction = scale * residual + size / before * direction
    return scores


def fit_stage(train: Stage, val: Stage, ridge: float) -> tuple[np.ndarray, dict[str, Any]]:
    """The scores, and each fit's mean absolute error in discs on the held-out positions."""
    mean = train.target.mean()
    scores = ridge_scores(train.indices, train.target - mean, ridge)
    facts = {"positions": len(val.target), "offset": mean}
    if not len(val.target):  # Every board of an early stage may be in `train`.
        return scores, facts
    weights = np.linalg.lstsq(train.features.astype(float), train.target)[0]
    guesses = scores[val.indices].sum(1) + mean, val.features @ weights, mean
    seen = np.bincount(train.indices.ravel(), minlength=_ENTRIES) > 0
    errors = {n: np.abs(g - val.target).mean() for n, g in zip(_FITS, guesses, strict=True)}
    unseen = {
        "unseen": 1 - seen[np.unique(val.indices)].mean(),
        "unseen_lookups": 1 - seen[val.indices].mean(),
    }
    return scores, errors | unseen | facts


def describe(row: dict[str, Any]) -> str:
    """The table's cells for a stage's errors and its unseen configurations."""
    if not row["positions"]:
        return " | ".join("–" * (len(_FITS) + 2))
    errors = " | ".join(f"{row[name]:.2f}" for name in _FITS)
    return f"{errors} | {row['unseen']:.1%} | {row['unseen_lookups']:.2%}"


def plot(rows: list[dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in _FITS:
        middles = [sum(row["discs"]) / 2 for row in rows]
        axes.plot(middles, [row[name] for row in rows], marker="o", label=name)
    axes.set(xlabel="discs on the board", ylabel="mean absolute error, in discs", ylim=0)
    axes.set_title("Othello: the final disc difference of held-out games")
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, default=Path("othello-fit"), metavar="DIR")
    parser.add_argument("--stages", type=count, default=10)
    parser.add_argument("--ridge", type=positive, default=100, help="default: 100")
    options = parser.parse_args()
    if is_spare_rank():
        return
    val, train = (load(options.dataset, split, options.stages) for split in ("val", "train"))
    options.out.mkdir(parents=True, exist_ok=True)

    scores, rows = np.zeros((options.stages, _ENTRIES), np.float32), []
    print("| Discs | Held out | Patterns | Features | Constant | Never seen | Of look-ups |")
    print("|---" * 7 + "|")
    for stage in range(options.stages):
        if len(train[stage].target):
            scores[stage], row = fit_stage(train[stage], val[stage], options.ridge)
            first = first_discs(stage, options.stages)
            last = first_discs(stage + 1, options.stages) - 1
            rows.append({"stage": stage, "discs": [first, last], **row})
            print(f"| {first}–{last} | {row['positions']:,} | {describe(row)} |")
    measured = [row for row in rows if row["positions"]]
    if not measured:
        raise loader.DataError(f"{options.dataset} has too few games with a known result.")
    np.save(options.out / "scores.npy", scores)
    (options.out / "metrics.json").write_text(json.dumps(rows, indent=2) + "\n")
    require_matplotlib()
    plot(measured, options.out / "errors.png")


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
