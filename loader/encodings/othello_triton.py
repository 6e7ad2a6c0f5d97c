"""The `othello-features` encoding as one Triton kernel. `othello` defines it.

Stable discs are found by repeating a step until nothing changes. Only a kernel can ask that on the
device without making the host wait; torch operations have to go through all 64 rounds.

A set of discs is a 64-bit word with a bit for each cell. Each program handles SAMPLES positions.
Past the end of the batch it makes the last sample again, and writes the same values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loader.encodings.base import Launch, Tensors, row_bytes
from loader.encodings.othello import FIRST_DISCS, MOVES, OthelloFeatures

SAMPLES = 128
_ROW_WORDS = tl.constexpr(row_bytes(64) // 8)
_FIRST_DISCS, _MOVES = tl.constexpr(FIRST_DISCS), tl.constexpr(MOVES)


def launcher(encoding: OthelloFeatures) -> Launch:
    def launch(rows: Tensor, to_play: Tensor, needed: Tensors) -> tuple[Tensor, Tensors]:
        size = len(to_play)
        counts, stage = rows.new_empty(size, 7), rows.new_empty(size, dtype=torch.int64)
        grid = (triton.cdiv(size, SAMPLES),)
        count_features[grid](rows, counts, stage, size, encoding.stages, SAMPLES)
        return counts.to(encoding.output.dtype), {"stage": stage}

    return launch


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["rows"])
def count_features(
    rows: tl.tensor,
    counts: tl.tensor,
    stage: tl.tensor,
    size: tl.int32,
    STAGES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    sample = tl.minimum(tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES), size - 1).to(tl.int64)
    files = rows.to(tl.pointer_type(tl.uint64)) + _ROW_WORDS * sample
    mover, opponent = _board(files), _board(files + 8)
    _count_side(counts + 7 * sample, mover, opponent)
    _count_side(counts + 7 * sample + 1, opponent, mover)
    tl.store(counts + 7 * sample + 6, _count_bits(mover | opponent) & 1)
    placed = _count_bits(mover | opponent).to(tl.int32) - _FIRST_DISCS
    tl.store(stage + sample, placed * STAGES // _MOVES)


@triton.jit
def _board(files: tl.tensor) -> tl.tensor:
    """Load one side's discs from eight words, each with a byte of history bits for each rank."""
    board = tl.zeros(files.shape, tl.uint64)
    for file in tl.static_range(8):
        # The product gathers the lowest bit of each byte in the highest byte.
        board |= (tl.load(files + file) & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * file
    return board


@triton.jit
def _count_side(counts: tl.tensor, own: tl.tensor, other: tl.tensor) -> None:
    """Store one side's mobility, potential mobility and stable discs at `counts` + 0, 2 and 4."""
    empty = _complement(own | other)
    moves, beside = tl.zeros_like(own), tl.zeros_like(own)
    for direction in tl.static_range(8):
        run = _step(own, direction) & other
        for _ in tl.static_range(5):
            run |= _step(run, direction) & other
        moves |= _step(run, direction)
        beside |= _step(other, direction)
    tl.store(counts, _count_bits(moves & empty))
    tl.store(counts + 2, _count_bits(beside & empty))
    tl.store(counts + 4, _count_bits(_stable(own, empty)))


@triton.jit
def _stable(own: tl.tensor, empty: tl.tensor) -> tl.tensor:
    """Return the discs that, along every axis, are `_safe` or beside a stable disc of their own."""
    safe = (_safe(empty, 0), _safe(empty, 1), _safe(empty, 2), _safe(empty, 3))
    stable, grew = tl.zeros_like(own), 1
    while grew > 0:
        held = own
        for axis in tl.static_range(4):
            held &= safe[axis] | _step(stable, axis) | _step(stable, axis + 4)
        grew, stable = tl.max((held != stable).to(tl.int32)), held
    return stable


@triton.jit
def _safe(empty: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the cells whose line along this axis is full, or that are at an end of that line."""
    open_lines, whole = empty, _complement(tl.zeros_like(empty))
    for _ in tl.static_range(7):
        open_lines |= _step(open_lines, AXIS) | _step(open_lines, AXIS + 4)
    return _complement(open_lines & _step(whole, AXIS) & _step(whole, AXIS + 4))


@triton.jit
def _step(discs: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    """Move every disc one step. Directions 0 to 3 are the four axes, and 4 to 7 their opposites."""
    FILES: tl.constexpr = (0, 1, 1, 1, 0, -1, -1, -1)[DIRECTION]
    RANKS: tl.constexpr = (1, 0, 1, -1, -1, 0, -1, 1)[DIRECTION]
    if RANKS > 0:
        discs = (discs & 0x7F7F7F7F7F7F7F7F) << 1
    if RANKS < 0:
        discs = discs >> 1 & 0x7F7F7F7F7F7F7F7F
    if FILES > 0:
        discs = discs << 8
    if FILES < 0:
        discs = discs >> 8
    return discs


@triton.jit
def _complement(word: tl.tensor) -> tl.tensor:
    return word ^ 0xFFFFFFFFFFFFFFFF  # Triton's interpreter cannot apply ~ to an unsigned word.


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """Count a word's set bits, by summing them in pairs, then in fours, then in bytes."""
    word -= word >> 1 & 0x5555555555555555
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56).to(tl.uint8)
