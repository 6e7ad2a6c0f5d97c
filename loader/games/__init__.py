"""Rules, coordinates and symmetries: one file a game."""

from loader.games.game import BLACK, WHITE, Game
from loader.games.gomoku import Gomoku

__all__ = ["BLACK", "GAMES", "WHITE", "Game", "Gomoku"]

GAMES: dict[str, type[Game]] = {game.name: game for game in (Gomoku,)}
