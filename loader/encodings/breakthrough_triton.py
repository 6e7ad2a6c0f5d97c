"""Breakthrough's two encodings, as one Triton kernel each. `breakthrough` defines them.

Each program handles SAMPLES positions. Past the end of the batch it makes the last sample again,
and writes the same values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loader.encodings import breakthrough
from loader.encodings.base import row_bytes
from loader.encodings.breakthrough import BreakthroughAttacks, BreakthroughPerspective

SAMPLES = 8

_ROW_BYTES = tl.constexpr(row_bytes(64))
_WHITE_PAWN = tl.constexpr(breakthrough.WHITE_PAWN)
_BLACK_PAWN = tl.constexpr(breakthrough.BLACK_PAWN)
_WHITE_ATTACK = tl.constexpr(breakthrough.WHITE_ATTACK)
_BLACK_ATTACK = tl.constexpr(breakthrough.BLACK_ATTACK)
_BLACK_TO_MOVE = tl.constexpr(breakthrough.BLACK_TO_MOVE)
_CODES = tl.constexpr(breakthrough.CODES)
_WIDTH = tl.constexpr(breakthrough.WIDTH)


def attacks(encoding: BreakthroughAttacks, rows: Tensor, size: int) -> Tensor:
    """Return the inputs for the first `size` of `on_triton`'s `rows`."""
    inputs = _empty_inputs(encoding, rows, size)
    grid = (triton.cdiv(size, SAMPLES),)
    write_attacks[grid](rows, inputs, size, encoding.dense, SAMPLES)
    return inputs


def perspective(
    encoding: BreakthroughPerspective, rows: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return the inputs and bool (B,) `decided`. The arguments are those of `attacks`."""
    inputs = _empty_inputs(encoding, rows, size)
    decided = rows.new_empty(size, dtype=torch.bool)
    write_perspective[(triton.cdiv(size, SAMPLES),)](
        rows,
        encoding.device_slots,
        inputs,
        decided,
        size,
        encoding.num_inputs,
        encoding.dense,
        SAMPLES,
    )
    return inputs, decided


def _empty_inputs(
    encoding: BreakthroughAttacks | BreakthroughPerspective, rows: Tensor, size: int
) -> Tensor:
    dtype = encoding.output.dtype if encoding.dense else torch.int64
    return rows.new_empty(size, *encoding.shape(encoding.output.game), dtype=dtype)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["rows"])
def write_attacks(
    rows: tl.tensor,
    inputs: tl.tensor,
    size: tl.int32,
    DENSE: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    number = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    sample = tl.minimum(number, size - 1).to(tl.int64)
    row = rows + _ROW_BYTES * sample
    blacks_turn = tl.load(row + 128) > 0
    black = row + tl.where(blacks_turn, 0, 64)
    white = row + tl.where(blacks_turn, 64, 0)
    cell = tl.arange(0, 64)[None, :]
    file, rank = cell // 8, cell % 8
    by_white = _pawn(white, file - 1, rank - 1) | _pawn(white, file + 1, rank - 1)
    by_black = _pawn(black, file - 1, rank + 1) | _pawn(black, file + 1, rank + 1)
    code = _WHITE_PAWN * _pawn(white, file, rank) + _BLACK_PAWN * _pawn(black, file, rank)
    code += _WHITE_ATTACK * by_white + _BLACK_ATTACK * by_black
    code += tl.where(blacks_turn, _BLACK_TO_MOVE, 0)
    if DENSE:
        of_cell = (inputs + (64 * sample + cell) * _CODES)[:, :, None]
        for first in range(0, _CODES, 8):
            each_code = first + tl.arange(0, 8)[None, None, :]
            _store_flags(of_cell + each_code, code[:, :, None] == each_code, None)
    else:
        tl.store(inputs + 64 * sample + cell, cell * _CODES + code)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["rows"])
def write_perspective(
    rows: tl.tensor,
    slots: tl.tensor,
    inputs: tl.tensor,
    decided: tl.tensor,
    size: tl.int32,
    NUM_INPUTS: tl.constexpr,
    DENSE: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """`slots` has side × 64 + cell for each input, as the mover sees the board."""
    number = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    sample = tl.minimum(number, size - 1).to(tl.int64)
    row = rows + _ROW_BYTES * sample
    each = tl.arange(0, 128)[None, :]

    side, rank = each // 64, each % 8
    pawn = tl.load(row + each).to(tl.int32) & 1
    decides = tl.where(side == 0, rank >= 6, rank == 0)
    tl.store(decided + sample, tl.max(tl.where(decides, pawn, 0), 1, keep_dims=True) > 0)

    is_input = each < NUM_INPUTS
    slot = tl.load(slots + each, is_input, 0)
    active = tl.load(row + slot, is_input, 0).to(tl.int32) & 1
    if DENSE:
        _store_flags(inputs + NUM_INPUTS * sample + each, active > 0, is_input)
    else:
        place = tl.cumsum(active, 1) - 1
        tl.store(inputs + _WIDTH * sample + place, each, (active > 0) & (place < _WIDTH))
        is_padding = (each >= tl.sum(active, 1, keep_dims=True)) & (each < _WIDTH)
        tl.store(inputs + _WIDTH * sample + each, -1, is_padding)


@triton.jit
def _pawn(side: tl.tensor, file: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Return 1 if the side whose history bits start at `side` has a pawn there, and else 0."""
    is_on_board = (file >= 0) & (file < 8) & (rank >= 0) & (rank < 8)
    return tl.load(side + 8 * file + rank, is_on_board, 0).to(tl.int32) & 1


@triton.jit
def _store_flags(target: tl.tensor, flags: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, tl.where(flags, 1.0, 0.0).to(target.dtype.element_ty), mask)
