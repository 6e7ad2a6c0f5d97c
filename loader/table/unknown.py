"""Which positions state a value. A column has 0 where they do not."""

import numpy as np

from loader.games import Game
from loader.games.gomoku import Rule
from loader.table.positions import Positions
from loader.table.schema import COLUMNS, FLAG, ColumnType, flag_of


def is_stated(table: Positions, game: Game, name: str) -> np.ndarray:
    """bool (n,) for this column, which the table need not have. For unrolled moves it is (n, K)."""
    if name == game.score_column:  # A game that ended early has a winner, but no score.
        return np.asarray(table["has_outcome"] & ((table[name] != 0) | (table["outcome"] == 0)))
    if name == "rule" and name in game.unknown_extras and name in table.columns:
        return np.asarray(table[name] != Rule.UNKNOWN)
    flag = FLAG + name if FLAG + name in COLUMNS else flag_of(name)
    return table.astype({flag: ColumnType("bool")})[flag]
