"""Gomoku and Renju. No stone ever leaves the board, so a position is a list of moves."""

import re
from enum import IntEnum
from typing import ClassVar

import numpy as np

from loader.compiled import kernel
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
    unknown_extras: ClassVar = {"rule": np.uint8(Rule.UNKNOWN)}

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
        boards = np.empty((turns + 1, 0), np.int8)
        return Replay(boards[:-1], to_play, moves, turns, illegal, boards[-1])


@kernel
def first_five(moves: np.ndarray, size: int) -> int:
    """The first of these cells, played in turn, that makes five or more in a row; or −1."""
    board = np.zeros((size + 2, size + 2), np.int8)  # with an empty border
    for turn in range(len(moves)):
        x, y, colour = moves[turn] // size + 1, moves[turn] % size + 1, 1 + turn % 2
        board[x, y] = colour
        for across, up in ((1, 0), (0, 1), (1, 1), (1, -1)):
            run = 1
            for sign in (1, -1):
                step = sign
                while board[x + step * across, y + step * up] == colour:
                    run, step = run + 1, step + sign
            if run >= 5:
                return turn
    return -1
