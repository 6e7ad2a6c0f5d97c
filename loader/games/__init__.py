"""Games: `Game` describes one as plain data, and `Rules` plays it. Each game has its own file."""

import functools

from loader.games.breakthrough import Breakthrough
from loader.games.chess import Chess
from loader.games.game import BLACK, WHITE, Game
from loader.games.go import Go
from loader.games.gomoku import Gomoku
from loader.games.othello import Othello
from loader.games.rules import Rules, UnknownRules

__all__ = [
    "BLACK",
    "GAMES",
    "WHITE",
    "Breakthrough",
    "Chess",
    "Game",
    "Go",
    "Gomoku",
    "Othello",
    "Rules",
    "rules_of",
]

GAMES: dict[str, type[Rules]] = {
    rules.name: rules for rules in (Gomoku, Go, Othello, Breakthrough, Chess)
}


@functools.cache
def rules_of(game: Game) -> Rules:
    """They are cached, because they hold look-up tables."""
    return GAMES[game.name](game) if game.has_rules else UnknownRules(game)
