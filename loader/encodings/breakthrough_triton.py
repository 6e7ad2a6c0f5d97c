"""The `breakthrough-perspective` encoding as one Triton kernel. `breakthrough` defines it.

Each program handles SAMPLES positions. Past the end of the batch it makes the last sample again,
and writes the same values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loader.encodings.base import Launch, Tensors, row_bytes
from loader.encodings.breakthrough import WIDTH, BreakthroughPerspective

SAMPLES = 8

_ROW_BYTES, _WIDTH = tl.constexpr(row_bytes(64)), tl.constexpr(WIDTH)


def launcher(encoding: BreakthroughPerspective) -> Launch:
    shape = encoding.shape(encoding.output.game)
    dtype = encoding.output.dtype if encoding.dense else torch.int64

    def launch(rows: Tensor, to_play: Tensor, needed: Tensors) -> tuple[Tensor, Tensors]:
        size = len(to_play)
        inputs = rows.new_empty(size, *shape, dtype=dtype)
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
        return inputs, {"decided": decided}

    return launch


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
        ones = tl.where(active > 0, 1.0, 0.0).to(inputs.dtype.element_ty)
        tl.store(inputs + NUM_INPUTS * sample + each, ones, is_input)
    else:
        place = tl.cumsum(active, 1) - 1
        tl.store(inputs + _WIDTH * sample + place, each, (active > 0) & (place < _WIDTH))
        is_padding = (each >= tl.sum(active, 1, keep_dims=True)) & (each < _WIDTH)
        tl.store(inputs + _WIDTH * sample + each, -1, is_padding)
