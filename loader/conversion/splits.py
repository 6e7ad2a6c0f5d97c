"""Whether the sizes of `train` and `val` are what --holdout asked for."""

from loader.conversion.deduplicate import Deduplication
from loader.conversion.options import BuildOptions
from loader.conversion.summary import MOVED
from loader.errors import UsageError

_FAR = 1.5  # A split that is so many times larger or smaller than was asked gets a warning.


def check_splits(kept: Deduplication, options: BuildOptions, games: int) -> list[str]:
    """Raise if a split is empty, and return a warning if one is far from its share."""
    (train, val), asked, moved = kept.split_sizes, options.holdout, kept.counts.get(MOVED, 0)
    if not asked:
        if not train:
            raise UsageError("Only held-out positions are kept, so the train split would be empty.")
        return []
    counted = "1 game" if games == 1 else f"{games:,} games"
    source = f"The source has {counted} (a file of rows counts as one), and each is held out whole."
    if not (train and val):
        empty, change = ("val", "Raise") if train else ("train", "Lower")
        remedy = f"{change} --holdout."
        if moved:
            remedy = "Every held-out board also occurs in train. Raise --holdout, or add games."
        elif options.holdout_by == "game" and games > 1:
            remedy = f"{source} {change} --holdout, or add games."
        elif options.holdout_by == "game":
            remedy = f"{source} If its rows are from unrelated games, give --holdout-by position."
        raise UsageError(f"--holdout {asked} leaves the {empty} split empty. {remedy}")

    share = min((val + moved) / (train + val), 1)
    if all(1 / _FAR <= ratio <= _FAR for ratio in (share / asked, (1 - share) / (1 - asked))):
        return []
    if options.holdout_by == "game":
        remedy = f"{source} More games would come closer."
    else:
        remedy = "All copies of a board are held out together. Use --dedup symmetry, or more data."
    return [
        f"--holdout {asked:g} holds out {val:,} of {train + val:,} positions, which is "
        f"{val / (train + val):.1%}. {remedy}"
    ]
