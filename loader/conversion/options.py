"""The options that decide a dataset's content, and so are part of its identity."""

import warnings
from dataclasses import dataclass

from loader.errors import LoaderWarning, UsageError, check_choice, check_fraction, check_int

DEDUP = ("none", "exact", "symmetry")
HOLDOUT_BY = ("game", "position")
MAX_BAD = 0.001
SPLITS = ("train", "val")


@dataclass(frozen=True)
class BuildOptions:
    seed: int
    dedup: str
    holdout: float
    holdout_by: str

    @staticmethod
    def checked(seed: int, dedup: str, holdout: float, holdout_by: str) -> "BuildOptions":
        check_choice("dedup", dedup, DEDUP)
        check_choice("holdout_by", holdout_by, HOLDOUT_BY)
        if check_fraction("holdout", holdout) == 1:
            raise UsageError("holdout must be below 1, or nothing would be left to train on.")
        by = holdout_by if holdout else HOLDOUT_BY[0]
        if by != holdout_by:
            message = "--holdout-by does nothing without --holdout, so there is no val split."
            warnings.warn(message, LoaderWarning, stacklevel=3)
        return BuildOptions(check_int("seed", seed), dedup, float(holdout), by)

    @property
    def holdout_threshold(self) -> int:
        """A game or board is held out if its 64-bit hash is below this."""
        return int(self.holdout * 2**64)
