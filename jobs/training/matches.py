"""Seeded matches between two Gomoku players, with all games played in step."""

from collections.abc import Callable

import numpy as np

from jobs.training.opponent import choose_move
from jobs.training.search import Game, Network, advance

# Given games, the board's size and a source of randomness, it plays one move in each game.
Side = Callable[[list[Game], int, np.random.Generator], None]


def searching(network: Network, simulations: int) -> Side:
    """The side that plays with this network and a tree search."""

    def play(games: list[Game], size: int, random: np.random.Generator) -> None:
        advance(network, games, size, simulations, random, explore=False)

    return play


def fixed_opponent(games: list[Game], size: int, random: np.random.Generator) -> None:
    """The side that plays by fixed rules."""
    for game in games:
        game.play(choose_move(game.moves, size, random), size)


def match(first: Side, second: Side, count: int, size: int) -> int:
    """How many games `first` wins, with Black in every other one."""
    games, random = [Game() for _ in range(count)], np.random.default_rng(0)
    as_black, as_white = games[::2], games[1::2]  # as `first` sees them
    for turn in range(size * size):
        firsts, seconds = (as_black, as_white) if turn % 2 == 0 else (as_white, as_black)
        for side, its_games in ((first, firsts), (second, seconds)):
            if going := [game for game in its_games if game.outcome is None]:
                side(going, size, random)
    return sum(g.outcome == 1 for g in as_black) + sum(g.outcome == -1 for g in as_white)
