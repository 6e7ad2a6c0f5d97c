"""Keeping each column of a growing dataset to one shape, among any number of writers.

Two commits that differed in it could not be read together. So before a column is first used, a file
that says its shape is created in the log's folder, unless there is one already.
"""

import json
import math
from collections.abc import Iterable

from loader.dataset.commits import SHAPE_PREFIX
from loader.dataset.committing import writable
from loader.dataset.number_kinds import NumberKinds
from loader.dataset.snapshot import Snapshot
from loader.errors import UsageError
from loader.games import Game
from loader.storage import WritablePath
from loader.table.given import ARGUMENTS
from loader.table.schema import (
    COLUMNS,
    TARGETS,
    ColumnTypes,
    column,
    is_flag,
    served_name,
    stored_name,
)

Use = tuple[str, tuple[int, ...]]  # a column's stored name, and the shape of a position's value

_UNROLLED = "next_move"  # Its shape is (K,).


class Shapes:
    """Checks the columns that are to be added to a dataset."""

    def __init__(self, dataset: Snapshot) -> None:
        self._root, self._log, self._game = dataset.root, dataset.log.folder, dataset.game
        self._uses: dict[str, Use] = {}  # by the name that users know
        for split in dataset.totals.splits.values():
            self._uses |= _uses(split.types, self._game)
        self._numbers = NumberKinds(dataset)

    def settle(self, types: ColumnTypes, large: Iterable[str] = ()) -> None:
        """Make these the columns' shapes for good, or raise a `UsageError` if any has another.

        Their kinds of number are settled too. `large` names the columns with large whole numbers.
        """
        uses = _uses(types, self._game)
        # Those that are known come first, so that a game which they refuse settles nothing.
        for name in sorted(uses, key=lambda name: name not in self._uses):
            if name not in self._uses:
                self._uses[name] = self._first_use(name, uses[name])
            if self._uses[name] != uses[name]:
                raise UsageError(self._conflict(name, self._uses[name], uses[name]))
        self._numbers.settle(types, large)

    def _file(self, name: str) -> WritablePath:
        return writable(self._log / f"{SHAPE_PREFIX}{stored_name(name)}.json")

    def _first_use(self, name: str, use: Use) -> Use:
        file = self._file(name)
        if file.create(json.dumps({"column": use[0], "shape": use[1]}).encode()):
            return use
        content = file.recheck(lambda: json.loads(file.read()))
        return content["column"], tuple(content["shape"])

    def _conflict(self, name: str, first: Use, new: Use) -> str:
        if name == _UNROLLED:
            return (
                f"{self._root} was written with unroll={math.prod(first[1])}, so it cannot take "
                f"unroll={math.prod(new[1])}. Give the same, or write to a new place."
            )
        had, has = (
            f"in {ARGUMENTS[column(stored).turns]} with the shape {shape} for each position"
            for stored, shape in (first, new)
        )
        return (
            f"{self._root} has {name!r} {had}, and here it is {has}. Give it another name or, if "
            f"no game with it was kept, delete {self._file(name)}."
        )


def _uses(types: ColumnTypes, game: Game) -> dict[str, Use]:
    """Of the columns whose shape a user chooses."""
    fixed = {*COLUMNS, *TARGETS, *game.unknown_extras, game.score_column} - {_UNROLLED}
    return {
        served_name(name): (name, held.shape)
        for name, held in types.items()
        if name not in fixed and not is_flag(name)
    }
