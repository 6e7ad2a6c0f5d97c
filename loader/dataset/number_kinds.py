"""Keeping floats and large whole numbers from sharing a name, in a dataset or in a merger of some.

Whichever of the two an extra first has is noted in a file in the log's folder, so that writers
agree before they commit. Smaller whole numbers, such as a komi of 7, go with either.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence

from loader.dataset.commits import SHAPE_PREFIX
from loader.dataset.committing import writable
from loader.dataset.manifest import Build, Manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.errors import MissingError, UsageError
from loader.storage import WritablePath
from loader.table.schema import COLUMNS, FLOATS, TARGETS, ColumnTypes, served_name
from loader.table.whole_numbers import EXACT_IN_FLOAT32, WIDE_INTS, cannot_join, large_extras

_FLOATS, _LARGE = "floats", "large whole numbers"


class NumberKinds:
    """Checks the numbers that are to be added to a dataset. Names are the stored ones."""

    def __init__(self, dataset: Snapshot) -> None:
        self._root, self._log = dataset.root, dataset.log.folder
        self._fixed = {*COLUMNS, *TARGETS, *dataset.game.unknown_extras}
        stored = [split.types for split in dataset.totals.splits.values()]
        self._kinds = dict.fromkeys(_held_as(FLOATS, stored), _FLOATS)
        self._stored_as_ints = _held_as(WIDE_INTS, stored)

    def settle(self, types: ColumnTypes, large: Iterable[str]) -> None:
        """Note which columns have floats and which are `large`, or raise if one had the other."""
        kinds = dict.fromkeys(_held_as(FLOATS, [types]) - self._fixed, _FLOATS)
        kinds |= dict.fromkeys(large, _LARGE)
        # Those that are known come first, so that a game which they refuse settles nothing.
        for name in sorted(kinds, key=lambda name: name not in self._kinds):
            if name not in self._kinds:
                self._kinds[name] = self._first_kind(name, kinds[name])
            if self._kinds[name] != kinds[name]:
                raise UsageError(
                    f"{self._root} has {self._kinds[name]} in the extra {served_name(name)!r}, "
                    f"and here it has {kinds[name]}. Together they would be float32, which rounds "
                    f"whole numbers beyond {EXACT_IN_FLOAT32:,}. Give it another name."
                )

    def _file(self, name: str) -> WritablePath:
        return writable(self._log / f"{SHAPE_PREFIX}numbers-{name}.json")

    def _first_kind(self, name: str, kind: str) -> str:
        file = self._file(name)
        if kind == _FLOATS and name in self._stored_as_ints and not file.exists():
            # A conversion leaves no note, so only the shards can tell.
            dataset = Snapshot.open(self._root)
            if large_in_builds(dataset, dataset.builds, {name}):
                kind = _LARGE
        if file.create(json.dumps({"numbers": kind}).encode()):
            return kind
        return str(file.recheck(lambda: json.loads(file.read()))["numbers"])


def large_in_builds(
    dataset: Snapshot, builds: Iterable[Build], names: set[str] | None = None
) -> Mapping[str, int]:
    """`large_extras` of these builds in the dataset's folder, among `names` if those are given."""
    found: dict[str, int] = {}
    for build in builds:
        wide = _held_as(WIDE_INTS, [build.columns]) - COLUMNS.keys()
        sought = (wide if names is None else wide & names) - found.keys()
        splits = (Split(dataset.root, Manifest(dataset.game, 1, [build]), s) for s in build.splits)
        blocks = (block for split in splits for _, block in split.blocks())
        with contextlib.suppress(MissingError):  # What a prune has just deleted is never served.
            while sought and (block := next(blocks, None)):
                found |= large_extras({name: block.columns[name] for name in sought})
                sought -= found.keys()
    return found


def check_merging(datasets: Sequence[Snapshot]) -> None:
    """Refuse datasets of which one has large ints under a name that has floats in another."""
    floats = [_held_as(FLOATS, [build.columns for build in each.builds]) for each in datasets]
    in_any = set[str]().union(*floats)
    for dataset, own in zip(datasets, floats, strict=True):
        for name, number in large_in_builds(dataset, dataset.builds, in_any - own).items():
            raise cannot_join(name, number, dataset.root)


def _held_as(dtypes: tuple[str, ...], parts: Iterable[ColumnTypes]) -> set[str]:
    """The columns that have one of these dtypes in any part."""
    return {name for types in parts for name, held in types.items() if held.dtype in dtypes}
