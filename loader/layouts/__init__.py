"""The two ways in which raw history is stored, and the *trails* that both expand to.

A position's trails are uint8 (2, N·N): a byte for each side (0 the player to move, 1 the
opponent) and cell, whose bit t says that the side had a stone there t moves ago. Unknown boards
have zero bits. Every encoding starts from trails, so none depends on how a game is stored.
"""

from types import ModuleType

import numpy as np

from loader.games import Game
from loader.layouts import changes, moves
from loader.positions import BOARDS, Positions


def layout_of(game: Game) -> ModuleType:
    return {"moves": moves, "changes": changes}[game.layout]


def trails(table: Positions, game: Game, symmetry: np.ndarray | None = None) -> np.ndarray:
    """uint8 (n, 2, N·N), each position seen through its uint8 (n,) symmetry."""
    if symmetry is None:
        symmetry = np.zeros(len(table), np.uint8)
    return layout_of(game).trails(table, symmetry, game.cell_maps)


def boards(table: Positions, game: Game) -> np.ndarray:
    """int8 (n, 8, N, N), newest first: 1 Black, −1 White, 0 empty or unknown."""
    ages = np.arange(BOARDS, dtype=np.uint8).reshape(-1, 1, 1)
    bits = (trails(table, game)[:, None] >> ages & 1).view(np.int8)
    signed = (bits[:, :, 0] - bits[:, :, 1]) * table["to_play"][:, None, None]
    return signed.reshape(-1, BOARDS, game.size, game.size)


def known_boards(table: Positions) -> np.ndarray:
    """uint8 (n,): from 1 to 8."""
    return np.minimum(table["depth"], BOARDS - 1) + 1
