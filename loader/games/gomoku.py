"""Gomoku and Renju. No stone ever leaves the board, so a position is a list of moves."""

from enum import IntEnum

from loader.games.game import Game


class Rule(IntEnum):
    """The values of `extras["rule"]`."""

    UNKNOWN = 0
    FREESTYLE = 1
    STANDARD = 2
    RENJU = 3


class Gomoku(Game):
    name = "gomoku"
    layout = "moves"
