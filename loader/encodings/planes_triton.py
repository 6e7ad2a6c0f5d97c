"""The `planes` encoding as one Triton kernel, which writes nothing but aligned 16-byte stores.

Every value of the planes is one bit of its sample's row. A table says which, so the kernel knows
neither the planes nor the memory format.

One sample's planes rarely fill a whole number of stores, but those of a few samples do. So the
kernel sees its output as a matrix with that many samples to a *line*. A column of the matrix is the
same value of the same sample in every line, and a program looks its columns up once for all of its
lines. That leaves about four instructions for each value.
"""

import functools
import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from loader.encodings.base import SPARE_ROWS, Launch, Tensors, row_bytes
from loader.encodings.planes import Planes, num_planes

_STORE_BYTES = 16
_THREADS = 128  # in a program


def launcher(encoding: Planes) -> Launch:
    return functools.partial(_planes, encoding, encoding.output.constant(_bit_numbers(encoding)))


def _bit_numbers(encoding: Planes) -> np.ndarray:
    """Return int32 (columns,): which bit of a line's rows each column is. Zeros pad it."""
    game = encoding.output.game
    plane, cell = np.indices((num_planes(game), game.num_cells))
    age, layer = np.divmod(plane, 2 * game.piece_kinds)
    bits = 8 * (layer * game.num_cells + cell) + age
    bits[-1] = 8 * 2 * game.layer_cells  # the side to move
    of_sample = bits.T.ravel() if encoding.output.channels_last else bits.ravel()
    samples = _STORE_BYTES // encoding.one.itemsize
    of_line = (8 * row_bytes(game.layer_cells) * np.arange(samples)[:, None] + of_sample).ravel()
    return np.pad(of_line, (0, -len(of_line) % (_THREADS * samples))).astype(np.int32)


def _planes(
    encoding: Planes, table: Tensor, rows: Tensor, to_play: Tensor, needed: Tensors
) -> tuple[Tensor, Tensors]:
    size = len(to_play)
    samples = _STORE_BYTES // encoding.one.itemsize  # in a line, and also the values in a store
    lines, columns = triton.cdiv(size, samples), _THREADS * samples
    made = encoding.empty(lines * samples)
    write_planes[(len(table) // columns * triton.cdiv(size, SPARE_ROWS),)](
        rows,
        table,
        made,
        lines,
        WORD=getattr(tl, encoding.one.dtype.name),
        ONE=int(encoding.one),
        WORDS_A_LINE=samples * rows.shape[1] // 4,
        VALUES_A_LINE=samples * math.prod(made.shape[1:]),
        COLUMNS=columns,
        LINES=SPARE_ROWS // samples,
    )
    return encoding.cleared_outside(made if len(made) == size else made[:size], needed), {}


# With nothing specialised, the binary that made the verified first batch makes all the others.
@triton.jit(do_not_specialize=["lines"], do_not_specialize_on_alignment=["rows"])
def write_planes(
    rows: tl.tensor,
    table: tl.tensor,
    planes: tl.tensor,
    lines: tl.int32,
    WORD: tl.constexpr,
    ONE: tl.constexpr,
    WORDS_A_LINE: tl.constexpr,
    VALUES_A_LINE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Fill so many `lines` of `planes` with `ONE` and 0, as integers of the type `WORD`."""
    PROGRAMS_ACROSS: tl.constexpr = (VALUES_A_LINE + COLUMNS - 1) // COLUMNS
    first = (tl.program_id(0) // PROGRAMS_ACROSS * LINES).to(tl.int64)
    column = tl.program_id(0) % PROGRAMS_ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    line = tl.arange(0, LINES)[:, None]

    bit = tl.load(table + column)
    words = rows.to(tl.pointer_type(tl.int32)) + first * WORDS_A_LINE + (bit >> 5)
    word = tl.load(words + line * WORDS_A_LINE)  # The spare rows save a mask for each value.
    values = tl.where(word & 1 << (bit & 31) != 0, ONE, 0).to(WORD)
    target = planes.to(tl.pointer_type(WORD)) + first * VALUES_A_LINE + column
    is_inside = (line < (lines - first).to(tl.int32)) & (column < VALUES_A_LINE)
    tl.store(target + line * VALUES_A_LINE, values, is_inside)
