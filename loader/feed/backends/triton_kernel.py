"""The fused kernel: it finds a batch's samples in their blocks, and writes inputs and labels.

Each program of the kernel makes a few samples. A tensor with a value for each sample has the shape
(samples, 1), and one with a value for each cell has (samples, cells).

Stones are not scattered into the planes. Instead, each output cell works out which cell the
symmetry brings to it, and searches the sample's history for it, so every store is contiguous.

The top of `triton_backend` gives the layout of `plan`. `_keyed_hash`, `_scramble` and `_feistel`
must give the same values as their namesakes in `loader.hashing`, where they are explained.
"""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from loader.dataset import layouts
from loader.encodings.planes import PLANES

if TYPE_CHECKING:
    from loader.feed.backends.triton_backend import KernelSpec

WARPS = 4

_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
_FIRST = tl.constexpr(0xBF58476D1CE4E5B9)
_SECOND = tl.constexpr(0x94D049BB133111EB)
_PLANES = tl.constexpr(PLANES)
_CELL_MASK = tl.constexpr(layouts.CELL_MASK)
_COLOUR_SHIFT = tl.constexpr(layouts.COLOUR_SHIFT)
_AGE_SHIFT = tl.constexpr(layouts.AGE_SHIFT)
_NO_CHANGE = tl.constexpr(8 << layouts.AGE_SHIFT)  # It is older than any board that is shown.


def launch(spec: "KernelSpec", *arguments: Any) -> None:
    """Launch `make_batch`. `arguments` are its parameters from `plan` to `size`."""
    programs = triton.cdiv(arguments[-1], spec.samples)
    make_batch[(programs,)](*arguments, spec, num_warps=WARPS)


@triton.constexpr_function
def _dtype(name: str) -> Any:
    return getattr(tl, "uint8" if name == "bool" else name)


@triton.constexpr_function
def _field_count(spec: "KernelSpec") -> int:
    return len(spec.fields)


@triton.constexpr_function
def _field(spec: "KernelSpec", number: int) -> Any:
    return spec.fields[number]


# With nothing specialised, the binary that made the verified first batch makes all the others.
@triton.jit(do_not_specialize=["runs", "start", "size"])
def make_batch(
    plan: tl.tensor,
    cell_sources: tl.tensor,
    move_maps: tl.tensor,
    inputs: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    flags: tl.tensor,
    runs: tl.int32,
    start: tl.int32,
    size: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """Make `size` samples of a segment, from number `start` on.

    `cell_sources` is (symmetries, area) and `move_maps` is (2, symmetries, moves). The kernel fills
    `inputs` with planes or history bits, and three (rows, size) matrices with labels and extras.
    """
    # Triton passes a field of SPEC on to another function only if it is a constexpr of its own.
    AREA: tl.constexpr = SPEC.area
    OFFSETS: tl.constexpr = SPEC.offsets
    ENTRIES: tl.constexpr = SPEC.entries
    DEPTH: tl.constexpr = SPEC.depth
    BOARD: tl.constexpr = SPEC.board
    TO_PLAY: tl.constexpr = SPEC.to_play

    # Past the end of the batch, a program makes the last sample again, and writes the same values.
    number = tl.program_id(0) * SPEC.samples + tl.arange(0, SPEC.samples)[:, None]
    number = tl.minimum(number, size - 1)
    block, row, real = _locate(plan, runs, start + number, SPEC.slots)
    # After a block's addresses, word 0 is its first position's index and word 4 the symmetry key.
    sample, index = number.to(tl.int64), tl.load(block + SPEC.slots) + row
    drawn = _keyed_hash(index, tl.load(block + SPEC.slots + 4))
    symmetry = (drawn.to(tl.int64) & tl.load(plan)).to(tl.int32)
    black = _read(block, row, TO_PLAY) > 0

    tl.store(integers + sample, index)
    tl.store(flags + sample, real)
    move_map = move_maps + (tl.where(black, 0, SPEC.symmetries) + symmetry) * SPEC.moves
    for f in tl.static_range(_field_count(SPEC)):
        if _field(SPEC, f).group == 0:
            _write_field(integers, sample, size, block, row, move_map, _field(SPEC, f))
        elif _field(SPEC, f).group == 1:
            _write_field(floats, sample, size, block, row, move_map, _field(SPEC, f))
        else:
            _write_field(flags, sample, size, block, row, move_map, _field(SPEC, f))

    # `bits` has a cell's history bits for the mover in its low byte, and the opponent's above.
    cell = tl.arange(0, SPEC.cells)[None, :]
    source = tl.load(cell_sources + symmetry * AREA + tl.minimum(cell, AREA - 1)).to(tl.int32)
    first = _read(block, row, OFFSETS)
    count = _read(block, row + 1, OFFSETS) - first
    entries = _array(block, ENTRIES) + first
    depth = tl.minimum(_read(block, row, DEPTH).to(tl.int32), SPEC.history - 1)
    if BOARD is None:
        bits = _bits_from_moves(entries, count, depth, source)
    else:
        board = _array(block, BOARD) + row * BOARD.width
        bits = _bits_from_changes(entries, count, depth, source, board, black, BOARD.width // 2)

    if SPEC.word is None:  # Another encoding goes on from the history bits.
        history = inputs + sample * (2 * AREA) + cell
        tl.store(history, (bits & 0xFF).to(tl.uint8), cell < AREA)
        tl.store(history + AREA, (bits >> 8).to(tl.uint8), cell < AREA)
    else:
        planes = inputs.to(tl.pointer_type(_dtype(SPEC.word))) + sample * (_PLANES * AREA)
        _write_planes(planes, bits, black, cell, AREA, SPEC.one, SPEC.channels_last)


@triton.jit
def _locate(plan: tl.tensor, runs: tl.tensor, sample: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """Return for each sample a pointer to its block's words, its shuffled row, and its mask."""
    low, span = tl.zeros_like(sample), runs
    while span > 1:  # A binary search for the first run that ends after the sample.
        half = span // 2
        low += tl.where(tl.load(plan + 1 + 4 * (low + half - 1)) <= sample, half, 0)
        span -= half
    run = plan + 1 + 4 * low
    block, row = plan + tl.load(run + 1), tl.load(run + 2) + sample

    rows, bits = tl.load(block + SLOTS + 1), tl.load(block + SLOTS + 2)
    key, pending = tl.load(block + SLOTS + 3), bits > 0
    while tl.max(pending.to(tl.int32)) > 0:  # Permute again until every row is in its block.
        row = tl.where(pending, _feistel(row, bits, key), row)
        pending = row >= rows
    return block, row, tl.load(run + 3) != 0


@triton.jit
def _keyed_hash(value: tl.tensor, key: tl.tensor) -> tl.tensor:
    x = key.to(tl.uint64) + (value + 1).to(tl.uint64) * _GOLDEN
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)


@triton.jit
def _scramble(half: tl.tensor, key: tl.tensor) -> tl.tensor:
    x = (half.to(tl.uint64) + key) * _FIRST
    return (((x ^ (x >> 32)) * _SECOND) >> 32).to(tl.int64)


@triton.jit
def _feistel(value: tl.tensor, bits: tl.tensor, signed_key: tl.tensor) -> tl.tensor:
    low_bits, one, key = bits // 2, tl.full((), 1, tl.int64), signed_key.to(tl.uint64)
    low_mask, high_mask = (one << low_bits) - 1, (one << (bits - low_bits)) - 1
    high, low = value >> low_bits, value & low_mask
    for _ in tl.static_range(3):
        high ^= _scramble(low, key) & high_mask
        low ^= _scramble(high, key + _SECOND) & low_mask
        key += _GOLDEN
    return high << low_bits | low


@triton.jit
def _array(block: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """Return a pointer to a column's array in each sample's block."""
    return tl.load(block + SOURCE.slot).to(tl.pointer_type(_dtype(SOURCE.dtype)))


@triton.jit
def _read(block: tl.tensor, at: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """Load item `at` of a column from each sample's block, or give the column's constant."""
    if SOURCE.slot < 0:
        values = tl.full(at.shape, SOURCE.constant, _dtype(SOURCE.dtype))
    else:
        values = tl.load(_array(block, SOURCE) + at)
    return values


@triton.jit
def _write_field(
    group: tl.tensor,
    sample: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    move_map: tl.tensor,
    FIELD: tl.constexpr,
) -> None:
    """Write one label or extra to its rows of the matrix `group`, renumbering moves by symmetry.

    The three cases are a bit for each move (`legal`), plain values, and sparse entries (`policy`).
    """
    WIDTH: tl.constexpr = FIELD.width
    SOURCE: tl.constexpr = FIELD.source
    MOVES: tl.constexpr = FIELD.moves
    OFFSETS: tl.constexpr = FIELD.offsets
    item = tl.minimum(tl.arange(0, triton.next_power_of_2(WIDTH))[None, :], WIDTH - 1)
    start = group + size.to(tl.int64) * FIELD.row + sample * WIDTH
    target = start + item
    if FIELD.move_bits:
        values = _read(block, row * SOURCE.width + item // 8, SOURCE).to(tl.int32) >> item % 8 & 1
        target = start + tl.load(move_map + item)
    elif MOVES is None:
        values = _read(block, row * WIDTH + item, SOURCE)
        if FIELD.holds_moves:
            values = tl.load(move_map + values.to(tl.int32))
    else:
        first, stop = _read(block, row, OFFSETS), _read(block, row + 1, OFFSETS)
        values = tl.zeros(target.shape, tl.float32 if FIELD.group == 1 else tl.int64)
        entry, most = 0, tl.max(stop - first)
        while entry < most:
            has = first + entry < stop
            move = tl.load(_array(block, MOVES) + first + entry, has, 0).to(tl.int32)
            value = tl.load(_array(block, SOURCE) + first + entry, has, 0).to(values.dtype)
            values += tl.where(tl.load(move_map + move) == item, value, 0)
            entry += 1
        if FIELD.scale != 1:
            values *= FIELD.scale
    tl.store(target, values.to(group.dtype.element_ty))


@triton.jit
def _bits_from_moves(
    stones: tl.tensor, count: tl.tensor, depth: tl.tensor, source: tl.tensor
) -> tl.tensor:
    """Return the history bits of each cell `source`, from a list of stones with the oldest first.

    A stone of age t is on the boards 0 to t, as far as `depth` says that those are known.
    """
    bits, age, most = tl.zeros_like(source), 0, tl.max(count)
    while age < most:
        stone = tl.load(stones + count - 1 - age, age < count, 0).to(tl.int32)
        boards = (2 << tl.minimum(depth, age)) - 1
        # The newest stone is the opponent's, so even ages go to the high byte.
        bits = tl.where((source == stone) & (age < count), boards << (~age & 1) * 8, bits)
        age += 1
    return bits


@triton.jit
def _bits_from_changes(
    changes: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    source: tl.tensor,
    board: tl.tensor,
    black: tl.tensor,
    SIDE_BYTES: tl.constexpr,
) -> tl.tensor:
    """Return the history bits of each cell `source`, from the present board and earlier changes.

    Every known board starts as a copy of the present one. A change of age t then flips its cell on
    board t and on all older ones.
    """
    known, black_shift = (2 << depth) - 1, tl.where(black, 0, 8)
    blacks = tl.load(board + source // 8).to(tl.int32) >> source % 8 & 1
    whites = tl.load(board + SIDE_BYTES + source // 8).to(tl.int32) >> source % 8 & 1
    bits = blacks * known << black_shift | whites * known << (black_shift ^ 8)
    entry, most = 0, tl.max(tl.where(depth > 0, count, 0))
    while entry < most:
        change = tl.load(changes + entry, entry < count, _NO_CHANGE).to(tl.int32)
        older = 0xFF << (change >> _AGE_SHIFT) & known
        shift = black_shift ^ (change >> _COLOUR_SHIFT & 1) * 8
        bits ^= tl.where(source == change & _CELL_MASK, older << shift, 0)
        entry += 1
    return bits


@triton.jit
def _write_planes(
    planes: tl.tensor,
    bits: tl.tensor,
    black: tl.tensor,
    cell: tl.tensor,
    AREA: tl.constexpr,
    ONE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """Store the 17 planes. Plane p is bit p // 2 of the mover's byte or, for odd p, the other's."""
    WORD: tl.constexpr = planes.dtype.element_ty
    if CHANNELS_LAST:
        first, plane = planes + cell * _PLANES, tl.arange(0, _PLANES - 1)[None, None, :]
        stones = bits[:, :, None] >> (plane // 2 + plane % 2 * 8) & 1
        tl.store(first[:, :, None] + plane, (stones * ONE).to(WORD), cell[:, :, None] < AREA)
        colour = first + (_PLANES - 1)
    else:
        for number in tl.static_range(_PLANES - 1):
            stones = bits >> (number // 2 + number % 2 * 8) & 1
            tl.store(planes + cell + number * AREA, (stones * ONE).to(WORD), cell < AREA)
        colour = planes + cell + (_PLANES - 1) * AREA
    tl.store(colour, tl.where(black, ONE, 0).to(WORD), cell < AREA)
