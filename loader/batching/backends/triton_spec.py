"""What the kernel in `triton_kernel` is compiled for: where each column is, and where it goes."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from loader.batching.assembler import Assembler
from loader.encodings.base import row_bytes
from loader.table.addresses import Slots
from loader.table.layouts import cell_bits
from loader.table.schema import Role, Turns, column

# A batch's labels and extras are made as three matrices, one for each dtype that they may have.
MATRICES = (torch.int64, torch.float32, torch.bool)
INTEGERS, FLOATS, FLAGS = range(3)
_MATRIX_OF_KIND = {"i": INTEGERS, "f": FLOATS, "b": FLAGS}  # by NumPy's `dtype.kind`


@dataclass(frozen=True)
class Stored:
    """Where the kernel finds a column."""

    slot: int  # in a block's words, or −1 for a constant
    dtype: str
    width: int = 1  # values a position
    constant: float = 0


@dataclass(frozen=True)
class Field:
    """A served column: what the kernel reads, what it does with that, and where it writes it."""

    stored: Stored
    matrix: int  # the one that it is written to, as an index into `MATRICES`
    row: int  # the first of the `width` rows that it takes in that matrix
    width: int
    holds_moves: bool  # Its values are moves, and are renumbered by the symmetry.
    move_bits: bool  # It is stored as one bit for each move.
    packed: bool  # It is stored as one bit for each value.
    by_cell: bool  # It has a value for each cell, or several such boards.
    by_move: bool  # The same for moves.
    sides: Stored  # who makes the moves that it holds, or that its entries are for
    scale: float  # for a sparse column, what a stored 1 is worth
    moves: Stored | None  # for a sparse column, the move of each entry
    offsets: Stored | None  # and where each position's entries start
    steps: Stored | None  # and, if there are several `sides`, whose each entry is


@dataclass(frozen=True, eq=False)  # Triton hashes it at every launch, and an id is quick to hash.
class KernelSpec:
    """The kernel's compile-time constants. Triton compiles it again for each spec."""

    slots: int  # how many addresses a block's words begin with
    offsets: Stored  # where each position's entries of history start
    entries: Stored  # the column `cells`: stones, or changes to the board
    depth: Stored  # how many earlier boards are known
    board: Stored | None  # the present board, for a game whose history is stored as changes
    to_play: Stored
    fields: tuple[Field, ...]  # in the order of `Assembler.served`
    heights: tuple[int, ...]  # how many rows each of the `MATRICES` has
    cells: int  # of the board
    area: int  # the cells of all layers, one for each kind of piece
    cell_bits: int  # in an entry of changes
    row_bytes: int  # of a sample's history bits and side
    moves: int  # the number of different moves
    symmetries: int
    history: int  # how many boards to show
    samples: int  # how many samples one program of the kernel makes


def kernel_spec(assembler: Assembler, slots: Slots, history: int, samples: int) -> KernelSpec:
    def stored(name: str) -> Stored:
        held = assembler.types[name]
        if held.constant is not None:
            return Stored(-1, held.dtype, 1, np.array(held.constant, held.dtype).item())
        return Stored(slots.columns[name], held.dtype, math.prod(held.shape))

    def offsets(lengths: str) -> Stored:
        return Stored(slots.offsets[lengths], "int32")

    fields = []
    heights = [2, 0, 1]  # The integers begin with the index and the symmetry, the flags the mask.
    for name, served in assembler.served.items():
        described = column(name)
        of_moves = column(described.indexed_by or name)
        matrix, width = _MATRIX_OF_KIND[served.dtype.kind], math.prod(served.shape)
        packed = assembler.packed if described.role is Role.INPUTS else None
        field = Field(
            stored=stored(name),
            matrix=matrix,
            row=heights[matrix],
            width=width,
            holds_moves=described.holds_moves,
            move_bits=described.move_bits,
            packed=bool(packed),
            by_cell=packed.is_on_board if packed else described.turns is Turns.CELLS,
            by_move=described.turns is Turns.MOVES,
            sides=stored(of_moves.sides),
            scale=described.scale,
            moves=stored(described.indexed_by) if described.indexed_by else None,
            offsets=offsets(described.lengths) if described.lengths else None,
            steps=stored(of_moves.steps) if of_moves.steps else None,
        )
        fields.append(field)
        heights[matrix] += width

    game = assembler.encoding.output.game
    return KernelSpec(
        slots=len(slots),
        offsets=offsets("count"),
        entries=stored("cells"),
        depth=stored("depth"),
        board=stored("board") if game.layout == "changes" else None,
        to_play=stored("to_play"),
        fields=tuple(fields),
        heights=tuple(heights),
        cells=game.num_cells,
        area=game.layer_cells,
        cell_bits=cell_bits(game),
        row_bytes=row_bytes(game.layer_cells),
        moves=game.num_moves,
        symmetries=assembler.turning.maps.cells.shape[1],
        history=history,
        samples=samples,
    )
