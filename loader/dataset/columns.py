"""Keeping each extra of a growing dataset to one use, among any number of writers.

Two commits in which an extra had different shapes could not be read together. Nor may it have both
floats and large whole numbers, though smaller ones, such as a komi of 7, go with either. Commits
alone cannot see to that, since a game must be refused when it is added, and not at its flush. So
before a shape or a kind of number is first used, a *column file* that states it is created in the
log's folder, unless there is one already.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from loader.dataset.folder import writable
from loader.dataset.log import signed
from loader.dataset.manifest import Build, Json, Manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.errors import MissingError, UsageError
from loader.games import Game
from loader.table.given import ARGUMENTS
from loader.table.observations import observed
from loader.table.schema import (
    COLUMNS,
    FLOATS,
    TARGETS,
    ColumnType,
    ColumnTypes,
    Role,
    column,
    is_flag,
    served_name,
    stored_name,
)
from loader.table.whole_numbers import EXACT_IN_FLOAT32, WIDE_INTS, cannot_join, large_extras

# By the name of a column file, what it says: the stored name of a "column", and either the "shape"
# of a position's value or its kind of "numbers".
Uses = dict[str, Json]

_FLOATS, _LARGE = "floats", "large whole numbers"
_BOARD, _INPUTS_FILE = "board", "column-inputs.json"
_UNROLLED = "next_move"  # Its shape is (K,).


class Columns:
    """Checks the columns that are to be added to a dataset."""

    def __init__(self, dataset: Snapshot) -> None:
        self._root, self._log, self._game = dataset.root, dataset.log, dataset.game
        self._settled = committed_uses(dataset)

    def settle(self, types: ColumnTypes, large: Iterable[str] = ()) -> None:
        """Make these the columns' uses for good, or raise a `UsageError` if any has another.

        Args:
            large: The stored names of the columns that have large whole numbers.
        """
        uses = _uses(types, self._game, large)
        # Those that are known come first, so that a game which they refuse settles nothing.
        for file in sorted(uses, key=lambda file: file not in self._settled):
            if file not in self._settled:
                self._settled[file] = self._log.column_use(file) or self._create(file, uses[file])
            if self._settled[file] != uses[file]:
                raise UsageError(self._conflict(file, self._settled[file], uses[file]))

    def _create(self, file: str, use: Json) -> Json:
        """Returns the use that counts, which may be another."""
        # The file may be lost, and a conversion leaves none. So the commits come first.
        dataset = Snapshot.open_recent(self._root)
        if committed := committed_uses(dataset).get(file):
            use = committed
        elif use.get("numbers") == _FLOATS and _has_large(dataset, use["column"]):
            use = use | {"numbers": _LARGE}
        if writable(self._log.folder / file).create(signed(use)):
            return use
        return self._log.made_column_use(file)

    def _conflict(self, file: str, first: Json, new: Json) -> str:
        name = served_name(new["column"])
        if "numbers" in new:
            return (
                f"{self._root} has {first['numbers']} in the extra {name!r}, and here it has "
                f"{new['numbers']}. Together they would be float32, which rounds whole numbers "
                f"beyond {EXACT_IN_FLOAT32:,}. Give it another name."
            )
        if file == _INPUTS_FILE:
            had, has = (self._inputs(use) for use in (first, new))
            return (
                f"{self._root} has {had}, and here are {has}. Write them to a new place or, if no "
                f"game was kept, delete {self._log.folder / file}."
            )
        if name == _UNROLLED:
            return (
                f"{self._root} was written with unroll={math.prod(first['shape'])}, so it cannot "
                f"take unroll={math.prod(new['shape'])}. Give the same, or write to a new place."
            )
        had, has = (
            f"in {ARGUMENTS[column(use['column']).turns]} with the shape {tuple(use['shape'])} "
            "for each position"
            for use in (first, new)
        )
        return (
            f"{self._root} has {name!r} {had}, and here it is {has}. Give it another name or, if "
            f"no game with it was kept, delete {self._log.folder / file}."
        )

    def _inputs(self, use: Json) -> str:
        seen = observed({use["column"]: ColumnType("uint8", tuple(use["shape"]))}, self._game)
        kind = "bools" if seen and seen.is_packed else "numbers"
        return f"observations of {kind} with the shape {seen.shape}" if seen else "boards"


def committed_uses(dataset: Snapshot) -> Uses:
    """All that the commits tell. Only the shards tell of large whole numbers."""
    uses: Uses = {}
    for split in dataset.totals.splits.values():
        uses |= _uses(split.types, dataset.game)
    return uses


def _uses(types: ColumnTypes, game: Game, large: Iterable[str] = ()) -> Uses:
    """Of the columns whose shape or numbers a user chooses."""
    fixed = {*COLUMNS, *TARGETS, *game.unknown_extras}
    fixed |= {name for name in types if column(name).role is Role.INPUTS}
    uses: Uses = {}
    for name, held in types.items():
        if name == _UNROLLED or not (name in fixed or name == game.score_column or is_flag(name)):
            uses[_shape_file(name)] = {"column": name, "shape": list(held.shape)}
    kinds = dict.fromkeys(_held_as(FLOATS, [types]) - fixed, _FLOATS) | dict.fromkeys(large, _LARGE)
    for name, kind in kinds.items():
        uses[f"column-numbers-{name}.json"] = {"column": name, "numbers": kind}
    if types and not game.has_rules:  # Its games all have boards, or all the same observations.
        name = next((name for name in types if column(name).role is Role.INPUTS), _BOARD)
        uses[_INPUTS_FILE] = {"column": name, "shape": list(types[name].shape)}
    return uses


@functools.lru_cache(maxsize=1024)
def _shape_file(name: str) -> str:
    """It is the same however the column turns, since users know it by one name."""
    return f"column-{stored_name(served_name(name))}.json"


def _has_large(dataset: Snapshot, name: str) -> bool:
    if name not in _held_as(WIDE_INTS, (each.types for each in dataset.totals.splits.values())):
        return False
    return bool(large_in_builds(dataset, dataset.reaching_back().builds, {name}))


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
