"""What a feed does to each block that it reads: it adds and drops columns, and pads the board."""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from loader.dataset.split import Split
from loader.errors import UsageError, check_bool
from loader.games import Game
from loader.games.moves import checked_variant
from loader.table.legal import legal_bits
from loader.table.padding import Padding
from loader.table.positions import Positions
from loader.table.schema import STORED_LEGAL, ColumnType, ColumnTypes


def checked_legal(legal: bool | str) -> bool | str:
    """A user's `legal=`. Whether a rule fits the game is checked once that is known."""
    return legal if isinstance(legal, str) else check_bool("legal", legal)


@dataclass(frozen=True)
class AddedColumns:
    """The columns that are not stored, but made when a block is read.

    Attributes:
        legal: Whether to add the legal moves, or the name of the rule to find them by.
        dataset: Which part of a mixture this is.
        frame: With `pad_to`, the game whose board the blocks are padded to.
        board_number: Which of `OutputSpec.boards` the game is then.
        sampled_by: The column by which samples are drawn.
    """

    game: Game
    legal: bool | str = False
    dataset: int | None = None
    frame: Game | None = None
    board_number: int = 0
    sampled_by: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.legal, str):
            checked_variant(self.game, "legal", self.legal)

    def check(self, split: Split) -> None:
        """Refuse a split that cannot give its legal moves, if those are wanted."""
        if self.legal and split.types and not (self.game.has_rules or "has_legal" in split.types):
            raise UsageError(
                f"{split.root} has no legal moves stored, and the rules of {self.game} are your "
                "own. Write the games with add_game(legal=...), or leave out legal=True."
            )

    def types(self, stored: ColumnTypes) -> dict[str, ColumnType]:
        """The types of a block's columns, once `add` has added these."""
        types = {name: held for name, held in stored.items() if not self._drops(name, held)}
        if self.legal:
            types["legal"] = ColumnType("uint8", (math.ceil(self.game.num_moves / 8),))
        types |= {name: ColumnType.of(value) for name, value in self._constants(stored).items()}
        if self.frame and self.frame.shape != self.game.shape:
            types = Padding(self.game, self.frame).types(types)
        return types

    def add(self, table: Positions) -> Positions:
        """The table with at least the columns of `types`."""
        if self.legal:
            variant = self.legal if isinstance(self.legal, str) else None
            table = table.with_columns(legal=legal_bits(table, self.game, variant))
        if constants := self._constants(table.columns):
            table = table.with_columns(**constants)
        if self.frame and self.frame.shape != self.game.shape:
            table = Padding(self.game, self.frame).table(table.without(*STORED_LEGAL))
        return table

    def _drops(self, name: str, held: ColumnType) -> bool:
        if name == "has_legal":  # It is served only where some games lack their legal moves.
            return not self.legal or held.constant is not None
        return name in STORED_LEGAL

    def _constants(self, stored: Container[str]) -> dict[str, np.ndarray]:
        constants = {}
        if self.dataset is not None:
            constants["dataset"] = np.array(self.dataset, np.uint8)
        if self.frame:
            constants["board_number"] = np.array(self.board_number, np.uint8)
        if self.sampled_by == "weight" and "weight" in stored:  # Or it would count twice.
            constants["weight"] = np.array(1, np.float32)
        return constants
