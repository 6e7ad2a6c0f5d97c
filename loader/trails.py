"""Raw history → trails, on the host.

A position's *trails* are uint8 (2, N·N): a byte for each side (0 the player to move, 1 the
opponent) and cell, whose bit t says that the side had a stone there t moves ago. Unknown boards
have zero bits. Every encoding starts from trails, so none depends on how a game is stored.
"""

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.games import Game
from loader.positions import BOARDS, Positions


def trails(positions: Positions, game: Game, symmetry: np.ndarray | None = None) -> np.ndarray:
    """uint8 (n, 2, N·N), each position seen through its uint8 (n,) symmetry."""
    if symmetry is None:
        symmetry = np.zeros(len(positions), np.uint8)
    return _from_moves(
        positions.cells, positions["count"], positions["depth"], symmetry, game.cell_maps
    )


def boards(positions: Positions, game: Game) -> np.ndarray:
    """int8 (n, 8, N, N), newest first: 1 Black, −1 White, 0 empty or unknown."""
    bits = np.unpackbits(trails(positions, game)[:, None], axis=1, bitorder="little").view(np.int8)
    signed = (bits[:, :, 0] - bits[:, :, 1]) * positions["to_play"][:, None, None]
    return signed.reshape(-1, BOARDS, game.size, game.size)


def has_full_history(positions: Positions, game: Game) -> np.ndarray:
    """bool (n,): whether all eight boards are known, or all since the game began."""
    return positions["depth"] >= np.minimum(positions["count"], BOARDS - 1)


@kernel
def _from_moves(
    cells: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    symmetry: np.ndarray,
    cell_maps: np.ndarray,
) -> np.ndarray:
    result = np.zeros((len(count), 2, cell_maps.shape[1]), np.uint8)
    end = 0
    for i in range(len(count)):
        end += count[i]
        known = (2 << min(depth[i], BOARDS - 1)) - 1
        seen = 0
        for age in range(np.int64(count[i])):
            seen = (2 * seen + 1) & known
            cell = cell_maps[symmetry[i], cells[uint64(end - 1 - age)]]
            result[i, uint64(1 - (age & 1)), uint64(cell)] = seen
    return result
