"""The options that decide a dataset's content, and so are part of its identity."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loader.errors import LoaderWarning, UsageError, check_choice, check_fraction, check_int

if TYPE_CHECKING:
    from loader.conversion.expressions import Expression
    from loader.conversion.extras import Extra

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
    where: Expression | None = None
    fraction: float = 1.0
    extras: tuple[Extra, ...] = ()
    flags: frozenset[str] = frozenset()  # the extras that the source datasets hold as bools
    is_holdout_inherited: bool = False  # from the dataset that is appended to

    @staticmethod
    def checked(
        seed: int,
        dedup: str,
        holdout: float,
        holdout_by: str,
        where: str | None,
        fraction: float,
        extras: object,
    ) -> BuildOptions:
        # These need Numba, which `--help` does not.
        from loader.conversion.expressions import Expression
        from loader.conversion.extras import parse_extras

        if not check_fraction("fraction", fraction):
            raise UsageError("fraction must be above 0, or nothing would be kept.")
        check_choice("dedup", dedup, DEDUP)
        check_choice("holdout_by", holdout_by, HOLDOUT_BY)
        if check_fraction("holdout", holdout) == 1:
            raise UsageError("holdout must be below 1, or nothing would be left to train on.")
        if not holdout and holdout_by != "game":
            message = "--holdout-by does nothing without --holdout, so no new holdout is made."
            warnings.warn(message, LoaderWarning, stacklevel=3)
            holdout_by = "game"  # the default, so that the build's id does not depend on it
        return BuildOptions(
            seed=check_int("seed", seed),
            dedup=dedup,
            holdout=float(holdout),
            holdout_by=holdout_by,
            where=None if where is None else Expression.parse(where, "--where"),
            fraction=float(fraction),
            extras=() if extras is None else parse_extras(extras),
        )

    @property
    def expressions(self) -> list[Expression]:
        return [*filter(None, [self.where]), *(extra.expression for extra in self.extras)]

    @property
    def names(self) -> frozenset[str]:
        """Those in --where and --extras."""
        return frozenset(name for each in self.expressions for name in each.names)

    @property
    def holds_out_games(self) -> bool:
        return bool(self.holdout) and self.holdout_by == "game"

    @property
    def filters(self) -> bool:
        """Whether --where or --fraction may leave positions out."""
        return bool(self.where) or self.fraction < 1

    def to_json(self) -> dict[str, Any]:
        """As the manifest stores them. A filter that is not used is left out, and changes no id."""
        stated = {name: getattr(self, name) for name in ("seed", "dedup", "holdout", "holdout_by")}
        if self.where:
            stated["where"] = self.where.text
        if self.fraction < 1:
            stated["fraction"] = self.fraction
        if self.extras:
            stated["extras"] = {extra.name: extra.expression.text for extra in self.extras}
        return stated

    def as_named(self) -> BuildOptions:
        """Without an inherited holdout, which may have changed when the command is repeated."""
        return replace(self, holdout=0.0, holdout_by="game") if self.is_holdout_inherited else self

    @property
    def holdout_threshold(self) -> int:
        """A game or board is held out if its 64-bit hash is below this."""
        from loader.table.digests import holdout_threshold  # It needs Numba too.

        return holdout_threshold(self.holdout)
