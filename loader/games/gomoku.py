"""Gomoku and Renju. No stone ever leaves the board, so a position is a list of moves."""

import re
from enum import IntEnum

import numpy as np

from loader.games.game import BLACK, WHITE, Game, Illegal, Replay


class Rule(IntEnum):
    """The values of `extras["rule"]`."""

    UNKNOWN = 0
    FREESTYLE = 1
    STANDARD = 2
    RENJU = 3


def rule_named(text: str) -> Rule:
    """From the name of a rule or of a Gomocup league. Its Fastgame league plays freestyle."""
    names = {rule.name: rule for rule in Rule} | {"FASTGAME": Rule.FREESTYLE, "RIF": Rule.RENJU}
    words = re.findall("[A-Z]+", text.upper().replace("-", ""))
    return next((names[word] for word in words if word in names), Rule.UNKNOWN)


class Gomoku(Game):
    name = "gomoku"
    layout = "moves"

    def replay(self, actions: np.ndarray) -> Replay:
        """Actions are cells, from Black on. A five does not end the game, as rules differ there."""
        taken: set[int] = set()
        illegal = Illegal.NO
        for cell in actions.tolist():
            if cell in taken or not 0 <= cell < self.num_cells:
                illegal = Illegal.OCCUPIED if cell in taken else Illegal.OFF_BOARD
                break
            taken.add(cell)
        turns = len(taken)
        to_play = np.full(turns, BLACK, np.int8)
        to_play[1::2] = WHITE
        moves = actions[:turns].astype(np.int16)
        return Replay(np.empty((turns, 0), np.int8), to_play, moves, turns, illegal)
