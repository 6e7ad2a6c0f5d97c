"""Rules, coordinates and symmetries: one file a game."""

from loader.games.breakthrough import Breakthrough
from loader.games.game import BLACK, WHITE, Game
from loader.games.go import Go
from loader.games.gomoku import Gomoku
from loader.games.othello import Othello

__all__ = ["BLACK", "GAMES", "WHITE", "Breakthrough", "Game", "Go", "Gomoku", "Othello"]

GAMES: dict[str, type[Game]] = {game.name: game for game in (Gomoku, Go, Othello, Breakthrough)}
