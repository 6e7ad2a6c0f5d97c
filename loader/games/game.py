"""A game as plain data: its board, its moves, its symmetries and how it is stored.

This is all that the stored format, the feed and the kernels know about a game. How it is played is
in `loader.games.rules`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from loader.errors import UsageError

BLACK, WHITE = 1, -1


@dataclass(frozen=True, kw_only=True)
class Game:
    """One game on one size of board. Two are equal if all their facts and tables are.

    Attributes:
        name: As manifests and `--game` spell it.
        shape: The board's (H, W). The cell at [i, j] has the number i × W + j.
        num_moves: Moves are numbered from 0 up to this.
        cell_maps: int16 (S, H·W): where each symmetry sends each cell. The first is the identity.
        move_maps: int16 (S, num_moves): where each symmetry sends each move.
        layout: How earlier boards are stored: "moves" if stones stay where they are put and the
            sides alternate, and otherwise "changes".
        first_player: `BLACK` or `WHITE`.
        empty_cells_are_legal: The legal moves are exactly the empty cells, so they can be found
            without the rules.
        score_column: The name of the extra that holds the final score for the side to move, if
            the game has a score.
        unknown_extras: The game's own extras, with the values that mean "not stated".
        row_1_on_top: Its players draw the board with row 1 at the top.
        played_on_crossings: Its players put stones on the lines' crossings, not in the squares.
    """

    name: str
    shape: tuple[int, int]
    num_moves: int
    cell_maps: np.ndarray = field(compare=False, repr=False)
    move_maps: np.ndarray = field(compare=False, repr=False)
    layout: str
    first_player: int = BLACK
    empty_cells_are_legal: bool = False
    score_column: str | None = None
    unknown_extras: Mapping[str, np.generic] = field(default_factory=dict, hash=False)
    row_1_on_top: bool = False
    played_on_crossings: bool = False
    # Arrays have no hash and are slow to compare, so this stands in for the two tables.
    _maps_digest: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # A sample's symmetry is the low bits of a hash, which is even only for a power of two.
        symmetries = len(self.cell_maps)
        if symmetries not in (1, 2, 4, 8) or len(self.move_maps) != symmetries:
            raise UsageError(
                f"{self.name} has {symmetries} symmetries of cells and {len(self.move_maps)} of "
                "moves. Give it 1, 2, 4 or 8 of each."
            )
        digest = hashlib.sha256(self.cell_maps.tobytes() + self.move_maps.tobytes()).digest()
        object.__setattr__(self, "_maps_digest", digest)  # Plain assignment is frozen.

    def __str__(self) -> str:
        height, width = self.shape
        return f"{self.name} {height}×{width}"

    @property
    def num_cells(self) -> int:
        height, width = self.shape
        return height * width

    @property
    def size(self) -> int:
        """N, for a board of N×N."""
        height, width = self.shape
        if height != width:
            raise UsageError(f"This needs a square board, and the game is {self}.")
        return height


def square_symmetries(size: int) -> np.ndarray:
    """int16 (8, N·N): the `cell_maps` of all rotations and reflections of an N×N board."""
    letter, number = np.divmod(np.arange(size * size), size)
    maps = []
    for symmetry in range(8):
        x, y = (number, letter) if symmetry & 4 else (letter, number)
        x = size - 1 - x if symmetry & 1 else x
        y = size - 1 - y if symmetry & 2 else y
        maps.append(x * size + y)
    return np.array(maps, np.int16)
