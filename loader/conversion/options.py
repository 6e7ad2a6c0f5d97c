"""The options that decide a dataset's content, and so are part of its identity."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from loader.errors import LoaderWarning, UsageError, check_choice, check_fraction, check_int

if TYPE_CHECKING:
    from loader.conversion.where import Where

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
    where: Where | None = None
    fraction: float = 1.0

    @staticmethod
    def checked(
        seed: int, dedup: str, holdout: float, holdout_by: str, where: str | None, fraction: float
    ) -> BuildOptions:
        from loader.conversion.where import Where  # It needs Numba, which `--help` does not.

        if not check_fraction("fraction", fraction):
            raise UsageError("fraction must be above 0, or nothing would be kept.")
        check_choice("dedup", dedup, DEDUP)
        check_choice("holdout_by", holdout_by, HOLDOUT_BY)
        if check_fraction("holdout", holdout) == 1:
            raise UsageError("holdout must be below 1, or nothing would be left to train on.")
        by = holdout_by if holdout else HOLDOUT_BY[0]
        if by != holdout_by:
            message = "--holdout-by does nothing without --holdout, so no new holdout is made."
            warnings.warn(message, LoaderWarning, stacklevel=3)
        parsed = None if where is None else Where.parse(where)
        return BuildOptions(
            check_int("seed", seed), dedup, float(holdout), by, parsed, float(fraction)
        )

    @property
    def filters(self) -> bool:
        return bool(self.where) or self.fraction < 1

    def to_json(self) -> dict[str, Any]:
        """Filters that are not used are left out, so that they change no build's id."""
        stated = {name: getattr(self, name) for name in ("seed", "dedup", "holdout", "holdout_by")}
        stated |= {"where": self.where.text} if self.where else {}
        return stated | ({"fraction": self.fraction} if self.fraction < 1 else {})

    @property
    def holdout_threshold(self) -> int:
        """A game or board is held out if its 64-bit hash is below this."""
        return int(self.holdout * 2**64)
