"""A game as plain data: its board, its moves, its symmetries and how it is stored.

This is all that the stored format, the feed and the kernels know about a game. How it is played is
in `loader.games.rules`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from loader.errors import UsageError

BLACK, WHITE = 1, -1
# With these limits, the number of a move, or of a cell in any layer, fits an int16.
MAX_CELLS, MAX_PIECE_KINDS, MAX_NUM_MOVES, MAX_SYMMETRIES = 1024, 16, 32_767, 16


class Orientations(NamedTuple):
    """Where each cell and each move is shown: for Black and for White to move, by symmetry."""

    cells: np.ndarray  # int16 (2, S, K·H·W), with a layer of cells for each kind of piece
    moves: np.ndarray  # int16 (2, S, num_moves)


@dataclass(frozen=True, kw_only=True)
class Game:
    """One game on one size of board. Two are equal if all their facts and tables are.

    Attributes:
        name: As manifests and `--game` spell it.
        shape: The board's (H, W). The cell at [i, j] has the number i × W + j.
        num_moves: Moves are numbered from 0 up to this.
        cell_maps: int16 (S, H·W): where each symmetry sends each cell. The first is the identity.
        move_maps: int16 (S, num_moves): where each symmetry sends each move.
        piece_kinds: K. A board holds k for Black's kind k, and −k for White's.
        white_view: If the board is turned for White to move, after any symmetry: where each cell
            goes and where each move does, as int16 (H·W,) and (num_moves,).
        has_rules: False for a user's game, which its dataset describes.
        layout: How earlier boards are stored: "moves" if stones stay where they are put and the
            sides alternate, and otherwise "changes".
        first_player: `BLACK` or `WHITE`.
        empty_cells_are_legal: The legal moves are exactly the empty cells, so they can be found
            without the rules.
        score_column: The name of the extra that holds the final score for the side to move, if
            the game has a score.
        unknown_extras: The game's own extras, with the values that mean "not stated".
        player_extras: The extras about the players and their clocks. Only these may differ between
            duplicates.
        movers_extras: Those whose sign is the mover's, where other programs often have White's.
        has_lone_positions: A position may come without the game that led to it, as in a FEN.
        forgets_left_out_games: A conversion keeps no record of a game that its filters leave out
            whole, which saves its memory. Setting this changes the order in which it stores.
        row_1_on_top: Its players draw the board with row 1 at the top.
        played_on_crossings: Its players put stones on the lines' crossings, not in the squares.
    """

    name: str
    shape: tuple[int, int]
    num_moves: int
    cell_maps: np.ndarray = field(compare=False, repr=False)
    move_maps: np.ndarray = field(compare=False, repr=False)
    piece_kinds: int = 1
    white_view: tuple[np.ndarray, np.ndarray] | None = field(default=None, compare=False)
    has_rules: bool = True
    layout: str
    first_player: int = BLACK
    empty_cells_are_legal: bool = False
    score_column: str | None = None
    unknown_extras: Mapping[str, np.generic] = field(default_factory=dict, hash=False)
    player_extras: tuple[str, ...] = ()
    movers_extras: tuple[str, ...] = ()
    has_lone_positions: bool = False
    forgets_left_out_games: bool = False
    row_1_on_top: bool = False
    played_on_crossings: bool = False
    # Arrays have no hash and are slow to compare, so this stands in for the tables.
    _maps_digest: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        tables = (self.cell_maps, self.move_maps, *(self.white_view or ()))
        digest = hashlib.sha256(b"".join(table.tobytes() for table in tables)).digest()
        object.__setattr__(self, "_maps_digest", digest)  # Plain assignment is frozen.

    def __str__(self) -> str:
        height, width = self.shape
        return f"{self.name} {height}×{width}"

    @property
    def num_cells(self) -> int:
        height, width = self.shape
        return height * width

    @property
    def layer_cells(self) -> int:
        """K·H·W. Each kind of piece has a layer, and cell c of layer k is number k·H·W + c."""
        return self.piece_kinds * self.num_cells

    @property
    def board_size(self) -> int | None:
        """N, for a board of N×N. None for any other."""
        height, width = self.shape
        return height if height == width else None

    @property
    def size(self) -> int:
        """N, for code that serves only boards of N×N."""
        if not self.board_size:
            raise UsageError(f"This needs a square board, and the game is {self}.")
        return self.board_size

    @property
    def description(self) -> str:
        """As `str`, with the facts in which two users' games of one name may differ."""
        if self.has_rules:
            return str(self)
        view = "a" if self.white_view else "no"
        return (
            f"{self} (num_moves {self.num_moves}, piece_kinds {self.piece_kinds}, "
            f"symmetries {len(self.cell_maps)}, {view} second_player_view, "
            f"tables {self._maps_digest.hex()[:6]})"
        )

    @property
    def moves_are_cells(self) -> bool:
        """Whether move c is cell c under every symmetry and view. A pass may follow the cells."""
        area = self.num_cells
        cells, moves = self.orientations()
        return self.num_moves - area in (0, 1) and np.array_equal(
            cells[..., :area], moves[..., :area]
        )

    def with_closed_symmetries(self, most: int) -> Game | None:
        """With all that its symmetries give when combined, or None if those are over `most`."""
        pairs = list(zip(self.cell_maps, self.move_maps, strict=True))
        found, seen = list(pairs), {cells.tobytes() + moves.tobytes() for cells, moves in pairs}
        for cells, moves in found:  # It grows as the loop goes.
            for then_cells, then_moves in pairs:
                combined = then_cells[cells], then_moves[moves]
                if (key := combined[0].tobytes() + combined[1].tobytes()) not in seen:
                    seen.add(key)
                    found.append(combined)
            if len(found) > most:
                return None
        cell_maps, move_maps = map(np.stack, zip(*found, strict=True))
        return replace(self, cell_maps=cell_maps, move_maps=move_maps)

    def view(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each cell and each move is shown when that side is to move, both as int16."""
        if side == WHITE and self.white_view:
            return self.white_view
        return np.arange(self.num_cells, dtype=np.int16), np.arange(self.num_moves, dtype=np.int16)

    def orientations(self, with_views: bool = True) -> Orientations:
        """Each symmetry, followed by each side's view."""
        views = [self.view(BLACK), self.view(WHITE if with_views else BLACK)]
        cells = np.stack([of_cells[self.cell_maps] for of_cells, _ in views])
        moves = np.stack([of_moves[self.move_maps] for _, of_moves in views])
        return Orientations(self.in_layers(cells), moves)

    def in_layers(self, cells: np.ndarray) -> np.ndarray:
        """Repeat (..., n) numbers of this board's cells for each kind, as int16 (..., K·n)."""
        layers = [cells + kind * self.num_cells for kind in range(self.piece_kinds)]
        return np.ascontiguousarray(np.concatenate(layers, axis=-1), np.int16)

    def framed(self, size: int) -> Game:
        """The board of size×size that this game's is padded to. It has no symmetry of its own."""
        if size < max(self.shape):
            raise UsageError(f"pad_to is {size}, which is too small for {self}.")
        if not self.moves_are_cells:
            raise UsageError(
                f"pad_to is for games whose moves are cells, with any pass last. In {self} they "
                "are not."
            )
        moves = size * size + self.num_moves - self.num_cells
        return replace(
            self,
            shape=(size, size),
            num_moves=moves,
            cell_maps=np.arange(size * size, dtype=np.int16)[None],
            move_maps=np.arange(moves, dtype=np.int16)[None],
            white_view=None,
        )

    def places_in(self, frame: Game) -> tuple[np.ndarray, np.ndarray]:
        """The numbers that its cells, in all layers, and its moves have in the frame, as int16."""
        height, width = self.shape
        cells = np.arange(frame.num_cells).reshape(frame.shape)[:height, :width].ravel()
        moves = np.arange(self.num_moves)
        if frame.shape != self.shape:
            moves = np.append(cells, np.arange(frame.num_cells, frame.num_moves))
        return frame.in_layers(cells), moves.astype(np.int16)

    def orientations_in(self, frame: Game) -> Orientations:
        """`orientations` for its padded positions. What is outside its board stays in place."""
        framed = []
        lengths = frame.layer_cells, frame.num_moves
        for maps, places, length in zip(
            self.orientations(), self.places_in(frame), lengths, strict=True
        ):
            framed.append(np.tile(np.arange(length, dtype=np.int16), (*maps.shape[:2], 1)))
            framed[-1][..., places] = places[maps]
        return Orientations(*framed)


def described_game(
    name: str,
    shape: tuple[int, int],
    piece_kinds: int,
    cell_maps: Sequence[Sequence[int]],
    move_maps: Sequence[Sequence[int]],
    view_cells: Sequence[int],
    view_moves: Sequence[int],
) -> Game:
    """A user's game. Kernels trust its tables, so a wrong one raises a `ValueError`."""
    cells, moves = np.array([view_cells, *cell_maps]), np.array([view_moves, *move_maps])
    height, width = shape
    is_valid = (
        min(shape) > 0
        and cells.shape[1] == height * width <= MAX_CELLS
        and 0 < moves.shape[1] <= MAX_NUM_MOVES
        and piece_kinds in range(1, MAX_PIECE_KINDS + 1)
        and 0 < len(cell_maps) == len(move_maps) <= MAX_SYMMETRIES
        and all((np.sort(maps) == np.arange(maps.shape[1])).all() for maps in (cells, moves))
        and all((np.sort(maps[1]) == maps[1]).all() for maps in (cells, moves))
    )
    if not is_valid:
        raise ValueError("the game's description is not valid")
    cells, moves = cells.astype(np.int16), moves.astype(np.int16)
    has_view = (cells[0] != cells[1]).any() or (moves[0] != moves[1]).any()
    return Game(
        name=name,
        shape=shape,
        num_moves=moves.shape[1],
        cell_maps=cells[1:],
        move_maps=moves[1:],
        piece_kinds=piece_kinds,
        white_view=(cells[0], moves[0]) if has_view else None,
        has_rules=False,
        layout="changes",
    )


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
