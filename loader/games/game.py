"""What the pipeline needs to know about any game: its board, its moves and its symmetries.

One coordinate rule holds for all: the first axis is the letter, the second the number, and
cell = letter × N + (number − 1).
"""

import math
import re
import string
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from loader.errors import UsageError, check_int

BLACK, WHITE = 1, -1
MAX_SIZE = len(string.ascii_lowercase)
MAX_MOVES = 10_000  # in a game, with any set-up stones. A long game of Go has 400.


class Illegal(IntEnum):
    """Why a replay stopped early."""

    NO = 0
    OFF_BOARD = 1
    OCCUPIED = 2
    FLIPS_NOTHING = 3
    KO = 4
    SUICIDE = 5
    NO_PAWN_MOVE = 6
    GAME_OVER = 7


ILLEGAL_REASONS = {
    Illegal.OFF_BOARD: "is not a move on the board",
    Illegal.OCCUPIED: "is on an occupied cell",
    Illegal.FLIPS_NOTHING: "flips no disc",
    Illegal.KO: "retakes a ko at once",
    Illegal.SUICIDE: "is suicide",
    Illegal.NO_PAWN_MOVE: "is not one that a pawn of the side to move can make",
    Illegal.GAME_OVER: "comes after the end of the game",
}


class Replay(NamedTuple):
    """A game as m turns, each with the board before it."""

    boards: np.ndarray  # int8 (m, N·N), or (m, 0) where the moves say it all
    to_play: np.ndarray  # int8 (m,): 0 for a turn that is no sample, such as a forced pass
    moves: np.ndarray  # int16 (m,)
    played: int  # how many actions were legal
    illegal: int  # an `Illegal`
    last_board: np.ndarray  # int8 (N·N,) or (0,), as in `boards`: after the last legal action
    score: float = math.nan  # for Black, where the last board decides it


@dataclass(frozen=True)
class Game:
    """A game on a square board whose moves are cells. Subclasses override what differs."""

    size: int

    name: ClassVar[str]
    layout: ClassVar[str]  # how its history is stored; see `loader.dataset.layouts`
    sizes: ClassVar[range] = range(1, MAX_SIZE + 1)  # of the boards that it is played on
    score_column: ClassVar[str | None] = None  # in extras: the final score for the side to move
    row_1_on_top: ClassVar[bool] = False  # as its players draw the board
    first_player: ClassVar[int] = BLACK
    unknown_extras: ClassVar[dict[str, np.generic]] = {}  # for a game whose record states none

    def __post_init__(self) -> None:
        # A sample's symmetry is the low bits of a hash, which is even only for a power of two.
        symmetries = len(self.cell_maps)
        if symmetries not in (1, 2, 4, 8) or len(self.move_maps) != symmetries:
            raise UsageError(
                f"{self.name} has {symmetries} symmetries of cells and {len(self.move_maps)} of "
                "moves. Give it 1, 2, 4 or 8 of each."
            )

    def __str__(self) -> str:
        return f"{self.name} {self.size}×{self.size}"

    @property
    def num_cells(self) -> int:
        return self.size * self.size

    @property
    def num_moves(self) -> int:
        return self.num_cells

    @cached_property
    def cell_maps(self) -> np.ndarray:
        """int16 (S, N·N): where each symmetry sends each cell. The first is the identity."""
        return _square_symmetries(self.size)

    @cached_property
    def move_maps(self) -> np.ndarray:
        """int16 (S, num_moves): where each symmetry sends each move."""
        return self.cell_maps

    def move_cells(self, move: int, to_play: int) -> list[int]:
        """The cells that a move names: none for a pass."""
        return [move] if move < self.num_cells else []

    def move_name(self, move: int, to_play: int = BLACK) -> str:
        return "-".join(cell_name(c, self.size) for c in self.move_cells(move, to_play)) or "pass"

    def replay(self, actions: np.ndarray) -> Replay:
        """Play a record's int64 actions, up to the first illegal one. A negative one always is."""
        raise NotImplementedError

    def actions(self, moves: np.ndarray) -> np.ndarray:
        """What `replay` takes for int64 moves below `num_moves`, played in turn from the start."""
        return moves

    def next_turn(self, replay: Replay) -> tuple[int, int]:
        """After a whole replay: who is to play, and how many forced passes come before that."""
        return (-int(replay.to_play[-1]) if len(replay.to_play) else self.first_player), 0

    def legal(self, history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        """bool (n, num_moves), from uint8 (n, 2, N·N) history bits and int8 (n,) sides."""
        return (history[:, 0] | history[:, 1]) & 1 == 0

    @cached_property
    def move_numbers(self) -> dict[str, int]:
        """Every move's number, by its name."""
        return {
            self.move_name(move, side): move
            for side in (BLACK, WHITE)
            for move in range(self.num_moves)
            if self.is_on_board(move, side)
        }

    def is_on_board(self, move: int, to_play: int) -> bool:
        return True


@cache
def _square_symmetries(size: int) -> np.ndarray:
    letter, number = np.divmod(np.arange(size * size), size)
    maps = []
    for symmetry in range(8):
        x, y = (number, letter) if symmetry & 4 else (letter, number)
        x = size - 1 - x if symmetry & 1 else x
        y = size - 1 - y if symmetry & 2 else y
        maps.append(x * size + y)
    return np.array(maps, np.int16)


def checked_cell(cell: int, size: int) -> int:
    return check_int(f"A cell on {size}×{size}", cell, 0, size**2 - 1)


def cell_name(cell: int, board_size: int = 15) -> str:
    """The name of a cell, such as "j11" for 145, or "pass" for Go's. No letter is skipped."""
    size = check_int("board_size", board_size, 1, MAX_SIZE)
    if check_int(f"A move on {size}×{size}", cell, 0, size**2) == size**2:
        return "pass"
    letter, number = divmod(checked_cell(cell, size), size)
    return f"{string.ascii_lowercase[letter]}{number + 1}"


def cell_number(name: str, board_size: int = 15) -> int:
    """The number of a cell, such as 145 for "j11". Go's "pass" follows the last cell."""
    size = check_int("board_size", board_size, 1, MAX_SIZE)
    return size**2 if str(name).strip().lower() == "pass" else named_cell(name, size)


def named_cell(name: str, size: int) -> int:
    """As `cell_number`, but never a pass."""
    text = str(name)
    if match := re.fullmatch("([a-z])([0-9]{1,2})", text.strip().lower()):
        letter, number = ord(match[1]) - ord("a"), int(match[2]) - 1
        if letter < size and 0 <= number < size:
            return letter * size + number
    raise UsageError(f"{text[:20]!r} is not a cell from a1 to {cell_name(size**2 - 1, size)}.")
