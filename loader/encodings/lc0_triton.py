"""The `lc0` encoding as one Triton kernel, which writes nothing but aligned 16-byte stores.

Each value comes from one bit, of its sample's row or of its flags. A table says which, so the
kernel knows neither the planes nor the memory format. A program makes the same values of several
samples, and looks them up only once.
"""

import functools

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from loader.encodings import lc0
from loader.encodings.base import Launch, Tensors, row_bytes
from loader.encodings.lc0 import Lc0
from loader.games.chess_board import CELLS

SAMPLES, COLUMNS = 8, 1024  # in a program

_VALUES = tl.constexpr(lc0.PLANES * CELLS)
_ROW_BYTES = tl.constexpr(row_bytes(lc0.LAYERS * CELLS // 2))
_SIDE_BYTE = tl.constexpr(lc0.LAYERS * CELLS)
_KINGS_BYTE = tl.constexpr(lc0.KINGS_LAYER * CELLS)
_CASTLING_FLAG = tl.constexpr(lc0.CASTLING_FLAG)
_BLACK_FLAG = tl.constexpr(lc0.BLACK_FLAG)
_ALWAYS = tl.constexpr(1 << lc0.ALWAYS_FLAG)
_MOST_CLOCK = tl.constexpr(lc0.MOST_CLOCK)
# An entry of the table is 32 × a word of the row + a bit of it, or the first of these + a flag.
_FROM_FLAGS, _IS_CLOCK = tl.constexpr(1 << 16), tl.constexpr(1 << 17)


def launcher(encoding: Lc0) -> Launch:
    table = encoding.output.constant(_table(encoding.output.channels_last))
    return functools.partial(_planes, encoding, table)


def _table(channels_last: bool) -> np.ndarray:
    """Return int32 (112·64,): the table's entry for each of a sample's values."""
    plane, cell = np.indices((lc0.PLANES, CELLS))
    age, layer = np.divmod(plane, lc0.A_BOARD)
    flag = lc0.FLAGS[plane]
    table = np.where(flag < 0, 8 * (layer * CELLS + cell) + age, _FROM_FLAGS.value + flag)
    table[lc0.CLOCK_PLANE] += _IS_CLOCK.value
    return (table.T if channels_last else table).ravel().astype(np.int32)


def _planes(
    encoding: Lc0, table: Tensor, rows: Tensor, to_play: Tensor, needed: Tensors
) -> tuple[Tensor, Tensors]:
    repetitions, castling, clock = (needed[name].contiguous() for name in encoding.needs)
    made = encoding.empty(len(clock))
    write_lc0[(len(table) // COLUMNS * triton.cdiv(len(made), SAMPLES),)](
        rows,
        repetitions,
        castling,
        clock,
        encoding.device_counts,
        table,
        made,
        len(made),
        ONE=int(encoding.one),
        SAMPLES=SAMPLES,
        COLUMNS=COLUMNS,
    )
    return made, {}


# With nothing specialised, the binary that made the verified first batch makes all the others.
@triton.jit(
    do_not_specialize=["size"],
    do_not_specialize_on_alignment=["rows", "repetitions", "castling", "clock"],
)
def write_lc0(
    rows: tl.tensor,
    repetitions: tl.tensor,
    castling: tl.tensor,
    clock: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    planes: tl.tensor,
    size: tl.int32,
    ONE: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Past the end of the batch it makes the last sample again, and writes the same values."""
    PROGRAMS_ACROSS: tl.constexpr = _VALUES // COLUMNS
    number = tl.program_id(0) // PROGRAMS_ACROSS * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    sample = tl.minimum(number, size - 1).to(tl.int64)
    column = tl.program_id(0) % PROGRAMS_ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = rows + _ROW_BYTES * sample

    # Each board that is shown has one king, so their sum has a bit for each such board.
    kings = tl.load(row + _KINGS_BYTE + tl.arange(0, 64)[None, :]).to(tl.int32)
    flags = tl.load(repetitions + sample).to(tl.int32) & tl.sum(kings, 1, keep_dims=True)
    flags |= tl.load(castling + sample).to(tl.int32) << _CASTLING_FLAG | _ALWAYS
    flags |= tl.load(row + _SIDE_BYTE).to(tl.int32) << _BLACK_FLAG
    count = tl.load(counts + tl.minimum(tl.maximum(tl.load(clock + sample), 0), _MOST_CLOCK))

    entry = tl.load(table + column)
    of_row = tl.load(row.to(tl.pointer_type(tl.int32)) + (entry % _FROM_FLAGS >> 5))
    is_set = tl.where(entry >= _FROM_FLAGS, flags, of_row) >> (entry & 31) & 1 != 0
    values = tl.where(is_set, tl.where(entry >= _IS_CLOCK, count, ONE), 0).to(count.dtype)
    tl.store(planes.to(counts.dtype) + _VALUES * sample + column, values)
