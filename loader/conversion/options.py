"""The options that decide a dataset's content, and so are part of its identity."""

import numbers
import warnings
from dataclasses import dataclass

from loader.errors import LoaderWarning, UsageError, one_of, whole_number

DEDUP = ("none", "exact", "symmetry")
HOLDOUT_BY = ("game", "position")
MAX_BAD = 0.001
SPLITS = ("train", "val")


@dataclass(frozen=True)
class Recipe:
    seed: int
    dedup: str
    holdout: float
    holdout_by: str

    @staticmethod
    def checked(seed: int, dedup: str, holdout: float, holdout_by: str) -> "Recipe":
        one_of("dedup", dedup, DEDUP)
        one_of("holdout_by", holdout_by, HOLDOUT_BY)
        if share("holdout", holdout) == 1:
            raise UsageError("holdout must be below 1, or nothing would be left to train on.")
        by = holdout_by if holdout else HOLDOUT_BY[0]
        if by != holdout_by:
            message = "--holdout-by does nothing without --holdout, so there is no val split."
            warnings.warn(message, LoaderWarning, stacklevel=3)
        return Recipe(whole_number("seed", seed), dedup, float(holdout), by)

    @property
    def holdout_threshold(self) -> int:
        """A game or board is held out if its 64-bit hash is below this."""
        return int(self.holdout * 2**64)


def share(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must be a share from 0 to 1, such as 0.05, not {value!r}.")
    return float(value)
