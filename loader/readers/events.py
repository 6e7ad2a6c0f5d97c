"""What a reader yields: positions by game, bad rows, and warnings."""

from dataclasses import dataclass

import numpy as np

from loader.dataset.digests import game_digests
from loader.dataset.table import Positions
from loader.games import Game


@dataclass(frozen=True, slots=True)
class ParsedGames:
    """The positions of g games one after another, or the next part of one very large game.

    A solver's file counts as a game.
    """

    game: Game
    positions: Positions
    sizes: np.ndarray  # int64 (g,), none of them zero
    digests: np.ndarray  # uint64 (g, 2): each whole game, named by its parsed content
    continues: bool = False

    @staticmethod
    def whole_games(game: Game, positions: Positions, sizes: np.ndarray) -> "ParsedGames":
        sizes = sizes[sizes > 0]
        return ParsedGames(game, positions, sizes, game_digests(game, positions, sizes))


@dataclass(frozen=True, slots=True)
class Reject:
    """A row or a move that was set aside."""

    file: str
    line: int
    text: str
    reason: str


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """Something that the user should hear of, though nothing was set aside for it."""

    file: str
    line: int
    message: str


@dataclass(frozen=True, slots=True)
class Count:
    """One more of something that the summary counts."""

    what: str


Event = ParsedGames | Reject | Diagnostic | Count
HEADING = Count("title or header lines passed over")


def constant(value: float, dtype: type) -> np.ndarray:
    """A column with one value for all positions."""
    return np.array(value, dtype)
