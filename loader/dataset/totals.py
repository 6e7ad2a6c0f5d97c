"""What a dataset's commits add up to. With that, a reader can skip them, or a prune delete them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from loader.table.schema import ColumnType, check_types


@dataclass(frozen=True)
class SplitTotals:
    """All that later commits inherit from a split's earlier ones. See `Split` for the meanings."""

    positions: int
    fingerprint: str
    types: dict[str, ColumnType]
    is_shuffled: bool


@dataclass(frozen=True)
class Totals:
    """The manifest's builds and those of commits 1 to `commit`, summed up for each split."""

    commit: int
    splits: dict[str, SplitTotals]

    def positions(self, split: str) -> int:
        return self.splits[split].positions if split in self.splits else 0

    def to_json(self) -> dict[str, Any]:
        splits = {
            name: {
                "positions": split.positions,
                "fingerprint": split.fingerprint,
                "columns": {column: vars(stored) for column, stored in split.types.items()},
                "shuffled": split.is_shuffled,
            }
            for name, split in self.splits.items()
        }
        return {"commit": self.commit, "splits": splits}

    @staticmethod
    def from_json(content: dict[str, Any]) -> Totals:
        splits = {}
        for name, split in content["splits"].items():
            types = {
                column: ColumnType(stored["dtype"], tuple(stored["shape"]), stored["constant"])
                for column, stored in split["columns"].items()
            }
            if types:
                check_types(types)
            splits[name] = SplitTotals(
                split["positions"], split["fingerprint"], types, split["shuffled"]
            )
        return Totals(content["commit"], splits)


@dataclass(frozen=True)
class Pruned:
    """What prunes have taken out of a dataset.

    Attributes:
        totals: Of all that is gone: the manifest's builds, and the commits up to `totals.commit`.
        deleted: The builds of the commits up to this one have been deleted, and their commit files
            may have been. It is lower than `totals.commit` only while a prune is unfinished.
        appended: The ids of the pruned conversions, so that repeating one still changes nothing.
        deleting: The ids of the builds that an unfinished prune has yet to delete.
        journals: For each journal that may still be there, how many of its games were pruned.
    """

    totals: Totals
    deleted: int
    appended: list[str]
    deleting: frozenset[str] = frozenset()
    journals: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        content = self.totals.to_json() | {"deleted": self.deleted, "appended": self.appended}
        if self.deleting:
            content["deleting"] = sorted(self.deleting)
        if self.journals:
            content["journals"] = self.journals
        return content

    @staticmethod
    def from_json(content: dict[str, Any]) -> Pruned:
        return Pruned(
            Totals.from_json(content),
            content["deleted"],
            content["appended"],
            frozenset(content.get("deleting", ())),
            content.get("journals", {}),
        )
