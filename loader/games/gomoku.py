"""Gomoku and Renju. No stone ever leaves the board, so a position is a list of moves."""

import functools
import re
from enum import IntEnum

import numpy as np

from loader.compiled import kernel
from loader.games import renju
from loader.games.game import BLACK, WHITE, Game, square_symmetries
from loader.games.rules import Illegal, Replay, Rules


class Rule(IntEnum):
    """The values of `extras["rule"]`."""

    UNKNOWN = 0
    FREESTYLE = 1
    STANDARD = 2
    RENJU = 3


def rule_named(text: str) -> Rule:
    """The rule that some text names, itself or as a Gomocup league. Fastgame plays freestyle."""
    rules = {rule.name: rule for rule in Rule} | {"FASTGAME": Rule.FREESTYLE, "RIF": Rule.RENJU}
    for word in re.findall("[A-Z]+", text.upper().replace("-", "")):
        if word in rules:
            return rules[word]
    return Rule.UNKNOWN


class Gomoku(Rules):
    name = "gomoku"
    usual_size = 15
    variants = ("renju",)

    @staticmethod
    @functools.cache
    def describe(size: int) -> Game:
        symmetries = square_symmetries(size)
        return Game(
            name=Gomoku.name,
            shape=(size, size),
            num_moves=size * size,
            cell_maps=symmetries,
            move_maps=symmetries,
            layout="moves",
            empty_cells_are_legal=True,
            unknown_extras={"rule": np.uint8(Rule.UNKNOWN)},
            played_on_crossings=True,
        )

    def legal_under(self, variant: str, stones: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        return renju.legal_moves(stones, to_play, self.game.size)

    def replay(self, actions: np.ndarray) -> Replay:
        """Actions are cells, from Black on. A five does not end the game, as rules differ there."""
        taken: set[int] = set()
        illegal = Illegal.NO
        area = self.game.num_cells
        for cell in actions.tolist():
            if cell in taken or not 0 <= cell < area:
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
    """The first turn that makes five or more in a row, or −1. `moves` is int (m,) cells."""
    board = np.zeros((size + 2, size + 2), np.int8)  # with an empty border
    for turn in range(len(moves)):
        x, y = moves[turn] // size + 1, moves[turn] % size + 1
        colour = BLACK if turn % 2 == 0 else WHITE
        board[x, y] = colour
        for across, up in ((1, 0), (0, 1), (1, 1), (1, -1)):
            run = 1
            for sign in (1, -1):
                step = sign
                while board[x + step * across, y + step * up] == colour:
                    run += 1
                    step += sign
            if run >= 5:
                return turn
    return -1
