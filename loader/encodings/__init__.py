"""Raw history → tensors: one file an encoding."""

from loader.encodings.boards import Boards
from loader.encodings.breakthrough_attacks import BreakthroughAttacks
from loader.encodings.breakthrough_perspective import BreakthroughPerspective
from loader.encodings.cells import Cells
from loader.encodings.encoding import Encoding
from loader.encodings.othello_features import OthelloFeatures
from loader.encodings.othello_patterns import OthelloPatterns
from loader.encodings.planes import Planes
from loader.errors import UsageError, one_of
from loader.games import Game

ENCODINGS: dict[str, type[Encoding]] = {
    "planes": Planes,
    "boards": Boards,
    "cells": Cells,
    "othello-patterns": OthelloPatterns,
    "othello-features": OthelloFeatures,
    "breakthrough-attacks": BreakthroughAttacks,
    "breakthrough-perspective": BreakthroughPerspective,
}


def find_encoding(encoding: str | Encoding, game: Game) -> Encoding:
    if not isinstance(encoding, Encoding):
        one_of("encoding", encoding, ENCODINGS)
        encoding = ENCODINGS[encoding]()
    if encoding.game not in (None, game.name):
        fitting = [name for name, kind in ENCODINGS.items() if kind.game in (None, game.name)]
        raise UsageError(
            f"That encoding is for {encoding.game}, but the game is {game.name}. "
            f"Use one of {', '.join(fitting)}."
        )
    return encoding
