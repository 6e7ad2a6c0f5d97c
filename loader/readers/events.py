"""What a reader yields: positions by game, bad rows, and warnings."""

from dataclasses import dataclass

import numpy as np

from loader.dataset.digests import game_digests
from loader.dataset.origins import Origins, Span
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
    origins: Origins  # in which a position's source row is its row in `positions`
    first: int = 0  # in a part of a large game, how many of its positions came before

    @staticmethod
    def whole_games(
        game: Game, positions: Positions, sizes: np.ndarray, spans: list[Span]
    ) -> "ParsedGames":
        """For games that are not cut into parts. Those of size 0 are left out."""
        sizes = sizes[sizes > 0]
        digests = game_digests(game, positions, sizes)
        return ParsedGames(game, positions, sizes, digests, Origins.of(spans))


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
    """An amount to add to the summary's note that has the text `what`."""

    what: str
    amount: int = 1


Event = ParsedGames | Reject | Diagnostic | Count
HEADING = Count("title or header lines passed over")


def constant(value: float, dtype: type) -> np.ndarray:
    """A column with one value for all positions."""
    return np.array(value, dtype)
