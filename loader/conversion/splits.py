"""Whether the sizes of `train` and `val` are what --holdout asked for."""

from loader.conversion.options import BuildOptions
from loader.errors import UsageError

_FAR = 1.5  # A split that is so many times larger or smaller than was asked gets a warning.


def check_splits(train: int, val: int, options: BuildOptions, games: int) -> list[str]:
    """Raise if a split is empty, and return a warning if one is far from its share."""
    asked = options.holdout
    if not asked:
        if not train:
            raise UsageError("Only held-out positions are kept, so the train split would be empty.")
        return []
    counted = "1 game" if games == 1 else f"{games:,} games"
    source = f"The source has {counted} (a file of rows counts as one)"
    if not (train and val):
        empty, change = ("val", "Raise") if train else ("train", "Lower")
        remedy = f"{change} --holdout."
        if options.holdout_by == "game":
            use = f"{change} --holdout, or use" if games > 1 else "Use"
            remedy = f"{source}. {use} --holdout-by position."
        raise UsageError(f"--holdout {asked} leaves the {empty} split empty. {remedy}")

    share = val / (train + val)
    if all(1 / _FAR <= ratio <= _FAR for ratio in (share / asked, (1 - share) / (1 - asked))):
        return []
    if options.holdout_by == "game":
        remedy = f"{source}, and each is held out whole. Use --holdout-by position, or more games."
    else:
        remedy = "All copies of a board are held out together. Use --dedup symmetry, or more data."
    return [
        f"--holdout {asked:g} holds out {val:,} of {train + val:,} positions, which is "
        f"{share:.1%}. {remedy}"
    ]
