"""For games in which stones stay: a position is its stones, oldest first, in alternating colours.

The newest is the opponent's. Only the last `depth` are known to be in the order of play.
"""

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.games import Game
from loader.positions import BOARDS, Positions, index_dtype


def store(
    game: Game, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
) -> Positions:
    """The history of the turns `at` of replays laid end to end; `turn` counts within each game."""
    dtype = index_dtype(game.num_cells)
    ends = np.cumsum(turn)
    cells = moves[np.arange(ends[-1]) + np.repeat(at - ends, turn)].astype(dtype)
    depth = np.minimum(turn, 255).astype(np.uint8)
    return Positions({"count": turn.astype(dtype), "depth": depth}, cells)


def fits(table: Positions, game: Game) -> bool:
    return bool(table.cells.max(initial=0) < game.num_cells)


def stones(table: Positions) -> np.ndarray:
    return table["count"]


def has_full_history(table: Positions) -> np.ndarray:
    """bool (n,): whether all eight boards are known, or all since the game began."""
    return table["depth"] >= np.minimum(table["count"], BOARDS - 1)


def trails(table: Positions, symmetry: np.ndarray, cell_maps: np.ndarray) -> np.ndarray:
    return _trails(table.cells, table["count"], table["depth"], symmetry, cell_maps)


@kernel
def _trails(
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
