"""How a game is played: replaying a record, legal moves, whose turn it is, and moves' names.

A *move* is a label: a number below `Game.num_moves`. An *action* is one step of a record, as
`Rules.replay` takes it. It may say more than a move does, such as which colour plays it.
"""

import math
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from loader.errors import UsageError
from loader.games.cells import MAX_SIZE, cell_name
from loader.games.game import BLACK, WHITE, Game

MAX_MOVES = 10_000  # in a game, with any set-up stones. A long game of Go has 400.

Columns = Mapping[str, np.ndarray]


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
    NO_SUCH_MOVE = 8
    AMBIGUOUS = 9


ILLEGAL_REASONS = {
    Illegal.OFF_BOARD: "is not a move on the board",
    Illegal.OCCUPIED: "is on an occupied cell",
    Illegal.FLIPS_NOTHING: "flips no disc",
    Illegal.KO: "retakes a ko at once",
    Illegal.SUICIDE: "is suicide",
    Illegal.NO_PAWN_MOVE: "is not one that a pawn of the side to move can make",
    Illegal.GAME_OVER: "comes after the end of the game",
    Illegal.NO_SUCH_MOVE: "is not legal in that position",
    Illegal.AMBIGUOUS: "could be made by more than one piece",
}


class StartError(ValueError):
    """A position to start from is wrong. The message is a predicate, such as "has no king"."""


class Replay(NamedTuple):
    """A game as m turns, each with the board before it."""

    boards: np.ndarray  # int8 (m, N·N), or (m, 0) where the moves say it all
    to_play: np.ndarray  # int8 (m,): 0 for a turn that is no sample, such as a forced pass
    moves: np.ndarray  # int16 (m,)
    played: int  # how many actions were legal
    illegal: int  # an `Illegal`
    last_board: np.ndarray  # int8 (N·N,) or (0,), as in `boards`: after the last legal action
    score: float = math.nan  # for Black, where the last board decides it
    # What the boards do not show, such as castling rights. Each becomes an extra. It is (m + 1,),
    # with a last value for the position after the last action.
    columns: Columns | None = None
    first_player: int = 0  # if the game began from a position of its own
    first_ply: int = 0  # how many moves came before that position


class Replays(NamedTuple):
    """The turns of g games end to end. The first four fields are `Replay`'s, all (m, ...)."""

    boards: np.ndarray
    to_play: np.ndarray
    moves: np.ndarray
    columns: Columns
    lengths: np.ndarray  # int64 (g,): how many turns each game has
    scores: np.ndarray  # float64 (g,)


class Rules(ABC):
    """The rules of one `Game`. The defaults suit a game in which sides take turns to fill cells.

    Attributes:
        name: The game's name.
        sizes: Those of the square boards that it is played on.
        usual_size: The size that is meant where none is given.
        passes_are_implied: A side with no move passes without saying so, and a pass is no move.
        names_depend_on_side: One move's number stands for different cells for Black and White.
        names_depend_on_board: A move's name and number match only in a given position.
        plays_more_than_legal: `replay` takes some moves that `legal` leaves out.
        look_alike: The name of another game whose records often claim to be of this one.
        boards_for_legal: How many of the newest boards `legal` needs.
        variants: The names of other rules for the legal moves, which `legal_under` knows.
    """

    name: ClassVar[str]
    sizes: ClassVar[range] = range(1, MAX_SIZE + 1)
    usual_size: ClassVar[int]
    passes_are_implied: ClassVar[bool] = False
    names_depend_on_side: ClassVar[bool] = False
    names_depend_on_board: ClassVar[bool] = False
    plays_more_than_legal: ClassVar[bool] = False
    look_alike: ClassVar[str | None] = None
    boards_for_legal: ClassVar[int] = 1
    variants: ClassVar[tuple[str, ...]] = ()

    def __init__(self, game: Game) -> None:
        self.game = game

    @staticmethod
    @abstractmethod
    def describe(size: int) -> Game:
        """The game on a board of one of `sizes`. Cache it, since readers ask for every record."""

    @abstractmethod
    def replay(self, actions: np.ndarray) -> Replay:
        """Play int64 (a,) actions up to the first illegal one. A negative one is always illegal."""

    def is_start(self, text: str) -> bool:
        """Whether this text, at the head of a list of moves, is a position to start from."""
        return False

    def replay_from(self, start: str, actions: np.ndarray) -> Replay:
        """As `replay`, from such a position. A wrong one raises a `StartError`."""
        raise NotImplementedError

    def actions(self, moves: np.ndarray) -> np.ndarray:
        """int64 (m,): the actions for int64 (m,) moves that are played in turn from the start."""
        return moves

    def next_turn(self, replay: Replay) -> tuple[int, int]:
        """Who is to play after a whole replay, and how many forced passes come before that."""
        if not len(replay.to_play):
            return replay.first_player or self.game.first_player, 0
        return -int(replay.to_play[-1]), 0

    def legal(self, stones: np.ndarray, to_play: np.ndarray, columns: Columns) -> np.ndarray:
        """uint64 (n, words): for each of n positions, a bit for each move that is legal.

        Args:
            stones: uint64 (n, boards_for_legal, 2, words), with a bit for each cell of each layer.
                The present board comes first, and on each board the side to move. An unknown board
                is empty.
            to_play: int8 (n,).
            columns: The positions' values of `Replay.columns`, each (n,), and perhaps others.
        """
        return ~(stones[:, 0, 0] | stones[:, 0, 1])

    def legal_under(self, variant: str, stones: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        """As `legal`, under one of `variants`."""
        raise NotImplementedError

    def piece_letter(self, piece: int) -> str:
        """How a diagram shows a piece: k for Black's kind k, or −k for White's."""
        if self.game.piece_kinds == 1:
            return "X" if piece > 0 else "O"
        return (string.ascii_uppercase if piece > 0 else string.ascii_lowercase)[abs(piece) - 1]

    def side_name(self, side: int) -> str:
        return "Black" if side == BLACK else "White"

    def move_cells(self, move: int, to_play: int) -> list[int]:
        """The cells that a move names, with the one that it goes to last. A pass names none."""
        return [move] if move < self.game.num_cells else []

    def is_on_board(self, move: int, to_play: int) -> bool:
        """False for a number that would take this side's piece over the edge, and has no name."""
        return True

    def move_name(self, move: int, to_play: int = BLACK, board: np.ndarray | None = None) -> str:
        """Such as "h8", "a2-b3" or "pass". `board` is the int8 (H·W,) that it is played on."""
        names = [cell_name(cell, self.game.size) for cell in self.move_cells(move, to_play)]
        return "-".join(names) or "pass"

    def standard_name(self, text: str) -> str:
        """A move as someone wrote it, spelt as `move_name` would spell it."""
        return text.strip().lower()

    def name_in(self, move: object) -> str | None:
        """The name of a move that a user's program gives, unless it is given as a number."""
        return move if isinstance(move, str) else None

    def named_move(self, text: str) -> int:
        """The number of the move with this name, or −1 if there is none.

        If `names_depend_on_board` it is an action, whose number `moves_at` finds.
        """
        return self._moves_by_name.get(self.standard_name(text), -1)

    def position_names(
        self, boards: np.ndarray, to_play: np.ndarray, columns: Columns, plies: np.ndarray
    ) -> dict[str, list[str]]:
        """int8 (n, H·W) boards in any notation that the game has, by the notation's name.

        `plies` is int (n,), and negative where it is not known.
        """
        return {}

    def moves_at(self, replay: Replay, turns: np.ndarray, named: np.ndarray) -> np.ndarray:
        """int64 (n,): the number of each result of `named_move` at its turn of a game, or −1."""
        return named

    @cached_property
    def _moves_by_name(self) -> dict[str, int]:
        return {
            self.move_name(move, side): move
            for side in (BLACK, WHITE)
            for move in range(self.game.num_moves)
            if self.is_on_board(move, side)
        }


class UnknownRules(Rules):
    """Stands in for the rules of a user's game. Its moves have numbers for names."""

    @staticmethod
    def describe(size: int) -> Game:
        raise NotImplementedError

    def replay(self, actions: np.ndarray) -> Replay:
        raise UsageError(f"The rules of {self.game} are not known, so its moves cannot be played.")

    def move_cells(self, move: int, to_play: int) -> list[int]:
        return super().move_cells(move, to_play) if self._moves_are_cells else []

    def move_name(self, move: int, to_play: int = BLACK, board: np.ndarray | None = None) -> str:
        return str(move)

    def side_name(self, side: int) -> str:
        return f"side {side}"

    @cached_property
    def _moves_are_cells(self) -> bool:
        return self.game.moves_are_cells
