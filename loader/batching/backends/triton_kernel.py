"""The kernel that finds samples in their blocks, and writes their history bits and labels.

An encoding's own kernel then makes the inputs from those bits, which are a thirtieth of their size.

Each program makes a few samples, in two steps. It first writes every byte that it is to write, with
zeros for what is stored as entries. It then adds each entry in its place, so that the work grows
with the number of entries and not with entries × cells. A tensor with a value for each sample has
the shape (samples, 1). Anything wider is gone through in tensors of (samples, _CHUNK).

The top of `triton_backend` gives the layout of `plan`. `_keyed_hash`, `_scramble` and `_feistel`
must give the same values as their namesakes in `loader.hashing`, where they are explained.
"""

from typing import Any

import triton
import triton.language as tl

from loader.batching.backends.triton_spec import KernelSpec

_CHUNK = tl.constexpr(32)
_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
_FIRST = tl.constexpr(0xBF58476D1CE4E5B9)
_SECOND = tl.constexpr(0x94D049BB133111EB)


def launch(spec: KernelSpec, *arguments: Any) -> None:
    """Launch `gather_samples`. `arguments` are its parameters from `plan` to `size`."""
    gather_samples[(triton.cdiv(arguments[-1], spec.samples),)](*arguments, spec)


def current_stream(device: int) -> int:
    """Identify the caller's CUDA stream, in a fraction of `torch.cuda.current_stream`'s time."""
    return int(triton.runtime.driver.active.get_current_stream(device))


@triton.constexpr_function
def _dtype(name: str) -> Any:
    return getattr(tl, "uint8" if name == "bool" else name)


@triton.constexpr_function
def _field_count(spec: KernelSpec) -> int:
    return len(spec.fields)


@triton.constexpr_function
def _field(spec: KernelSpec, number: int) -> Any:
    return spec.fields[number]


# With nothing specialised, the binary that made the verified first batch makes all the others.
@triton.jit(do_not_specialize=["runs", "start", "size"])
def gather_samples(
    plan: tl.tensor,
    cell_tables: tl.tensor,
    move_tables: tl.tensor,
    rows: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    flags: tl.tensor,
    runs: tl.int32,
    start: tl.int32,
    size: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """Make `size` samples of a segment, from number `start` on.

    `cell_tables` is (2, symmetries, 2, area) and `move_tables` (2, symmetries, 2, moves), by side.
    Each pair of tables says where an item goes, and where it comes from. The kernel fills `rows`,
    as `encodings.base.Launch` describes them, and three matrices with labels and extras.
    """
    # Triton passes a field of SPEC on to another function only if it is a constexpr of its own.
    AREA: tl.constexpr = SPEC.area
    SAMPLES: tl.constexpr = SPEC.samples
    ROW_BYTES: tl.constexpr = SPEC.row_bytes
    OFFSETS: tl.constexpr = SPEC.offsets
    ENTRIES: tl.constexpr = SPEC.entries
    DEPTH: tl.constexpr = SPEC.depth
    BOARD: tl.constexpr = SPEC.board
    TO_PLAY: tl.constexpr = SPEC.to_play

    # Past the end, a program stores the last sample's values again, but adds no entry.
    number = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    is_wanted = number < size
    number = tl.minimum(number, size - 1)
    block, row, real = _locate(plan, runs, start + number, SPEC.slots)
    # After a block's addresses, word 0 is its first index, and words 4 to 6 are for symmetries.
    sample, index = number.to(tl.int64), tl.load(block + SPEC.slots) + row
    drawn = _keyed_hash(index, tl.load(block + SPEC.slots + 4)).to(tl.uint32)
    drawn = drawn % tl.load(block + SPEC.slots + 6).to(tl.uint32)
    symmetry = drawn.to(tl.int32) + tl.load(block + SPEC.slots + 5).to(tl.int32)
    black_side = tl.where(_read(block, row, TO_PLAY) > 0, 0, 1)  # 0 if Black is the mover
    cell_table = cell_tables + (black_side * SPEC.symmetries + symmetry) * (2 * AREA)
    blacks_moves = move_tables + symmetry * (2 * SPEC.moves)
    depth = tl.minimum(_read(block, row, DEPTH).to(tl.int32), SPEC.history - 1)
    known = (2 << depth) - 1  # a bit for each board that is shown

    tl.store(integers + sample, index)
    tl.store(integers + size + sample, symmetry.to(tl.int64))
    tl.store(flags + sample, real)
    matrices = (integers, floats, flags)
    for f in tl.static_range(_field_count(SPEC)):
        target = _target(matrices, sample, size, _field(SPEC, f))
        _write_field(target, block, row, cell_table, blacks_moves, _field(SPEC, f), SPEC)
    if BOARD is None:
        _clear(rows + tl.program_id(0).to(tl.int64) * (SAMPLES * ROW_BYTES), SAMPLES * ROW_BYTES)
    else:
        board = _array(block, BOARD) + row * BOARD.width
        _write_board(rows + sample * ROW_BYTES, board, black_side, known, cell_table, AREA)

    tl.debug_barrier()  # Other threads of this program may have cleared the byte of the side.
    tl.store(rows + sample * ROW_BYTES + 2 * AREA, (1 - black_side).to(tl.uint8))
    tl.debug_barrier()  # They also wrote the words that the entries are added to.

    for f in tl.static_range(_field_count(SPEC)):
        if _field(SPEC, f).moves is not None:
            target = _target(matrices, sample, size, _field(SPEC, f))
            _add_entries(target, block, row, is_wanted, blacks_moves, _field(SPEC, f), SPEC)
    first = _read(block, row, OFFSETS)
    count = tl.where(is_wanted, _read(block, row + 1, OFFSETS) - first, 0)
    entries, done, most = _array(block, ENTRIES) + first, 0, tl.max(count)
    while done < most:
        entry = done + tl.arange(0, _CHUNK)[None, :]
        value = tl.load(entries + entry, entry < count, 0).to(tl.int32)
        if BOARD is None:
            # A stone of age t is on the boards 0 to t. The newest is the opponent's, side 1.
            age = tl.maximum(count - 1 - entry, 0)
            cell, side, boards = value, 1 - age % 2, (2 << tl.minimum(age, depth)) - 1
        else:
            # A change of age t flips its cell on board t and on all older ones.
            cell = value & (1 << SPEC.cell_bits) - 1
            side = (value >> SPEC.cell_bits & 1) ^ black_side
            boards = 0xFF << (value >> SPEC.cell_bits + 1) & known
        byte = side * AREA + tl.load(cell_table + cell)
        _flip_bits(rows + sample * ROW_BYTES, byte, boards, entry < count)
        done += _CHUNK


@triton.jit
def _locate(plan: tl.tensor, runs: tl.tensor, sample: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """Return for each sample a pointer to its block's words, its shuffled row, and its mask."""
    low, span = tl.zeros_like(sample), runs
    while span > 1:  # A binary search for the first run that ends after the sample.
        half = span // 2
        low += tl.where(tl.load(plan + 4 * (low + half - 1)) <= sample, half, 0)
        span -= half
    run = plan + 4 * low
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
def _array(block: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Return a pointer to a column's array in each sample's block."""
    return tl.load(block + STORED.slot).to(tl.pointer_type(_dtype(STORED.dtype)))


@triton.jit
def _read(block: tl.tensor, at: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Load item `at` of a column from each sample's block, or give the column's constant."""
    if STORED.slot < 0:
        values = tl.full(at.shape, STORED.constant, _dtype(STORED.dtype))
    else:
        values = tl.load(_array(block, STORED) + at)
    return values


@triton.jit
def _target(
    matrices: tl.tuple, sample: tl.tensor, size: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    """Return a pointer to each sample's first value of a label or extra."""
    MATRIX: tl.constexpr = FIELD.matrix
    return matrices[MATRIX] + size.to(tl.int64) * FIELD.row + sample * FIELD.width


@triton.jit
def _move_table(blacks_moves: tl.tensor, side: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Return a pointer to the pair of tables for the moves that `side` makes."""
    return blacks_moves + tl.where(side < 0, SPEC.symmetries * 2 * SPEC.moves, 0)


@triton.jit
def _write_field(
    target: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    cell_table: tl.tensor,
    blacks_moves: tl.tensor,
    FIELD: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Write one label or extra, turned by its sample's symmetry. A sparse one gets zeros."""
    WIDTH: tl.constexpr = FIELD.width
    STORED: tl.constexpr = FIELD.stored
    SIDES: tl.constexpr = FIELD.sides
    CHUNK: tl.constexpr = min(triton.next_power_of_2(WIDTH), _CHUNK)
    if FIELD.move_bits or FIELD.by_move:
        move_origins = _move_table(blacks_moves, _read(block, row, SIDES), SPEC) + SPEC.moves
    for first in range(0, WIDTH, CHUNK):
        item = tl.minimum(first + tl.arange(0, CHUNK)[None, :], WIDTH - 1)
        if FIELD.moves is not None:
            values = tl.zeros(item.shape, tl.int32)
        elif FIELD.move_bits:
            move = tl.load(move_origins + item)
            byte = _read(block, row * STORED.width + move // 8, STORED)
            values = byte.to(tl.int32) >> move % 8 & 1
        elif FIELD.packed:
            bit = item
            if FIELD.by_cell:
                bit = item - item % SPEC.cells + tl.load(cell_table + SPEC.area + item % SPEC.cells)
            byte = _read(block, row * STORED.width + bit // 8, STORED)
            values = byte.to(tl.int32) >> bit % 8 & 1
        elif FIELD.by_move:
            move = item % SPEC.moves
            values = _read(
                block, row * WIDTH + (item - move + tl.load(move_origins + move)), STORED
            )
        elif FIELD.by_cell:
            cell = item % SPEC.cells
            origin = tl.load(cell_table + SPEC.area + cell)
            values = _read(block, row * WIDTH + (item - cell + origin), STORED)
        else:
            values = _read(block, row * WIDTH + item, STORED)
            if FIELD.holds_moves:
                side = _read(block, row * WIDTH + item, SIDES)
                table = _move_table(blacks_moves, side, SPEC)
                values = tl.load(table + values.to(tl.int32), side != 0, 0)
        tl.store(target + item, values.to(target.dtype.element_ty))


@triton.jit
def _add_entries(
    target: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    is_wanted: tl.tensor,
    blacks_moves: tl.tensor,
    FIELD: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Add each entry of a sparse column to its move. A policy's sums are exact in any order."""
    SIDES: tl.constexpr = FIELD.sides
    STEPS: tl.constexpr = FIELD.steps
    STORED: tl.constexpr = FIELD.stored
    MOVES: tl.constexpr = FIELD.moves
    OFFSETS: tl.constexpr = FIELD.offsets
    first = _read(block, row, OFFSETS)
    count = tl.where(is_wanted, _read(block, row + 1, OFFSETS) - first, 0)
    moves, values = _array(block, MOVES) + first, _array(block, STORED) + first
    done, most = 0, tl.max(count)
    while done < most:
        entry = done + tl.arange(0, _CHUNK)[None, :]
        if STEPS is None:
            step = tl.zeros_like(count)
        else:
            step = tl.load(_array(block, STEPS) + first + entry, entry < count, 0).to(tl.int32)
        table = _move_table(blacks_moves, _read(block, row * SIDES.width + step, SIDES), SPEC)
        move = tl.load(table + tl.load(moves + entry, entry < count, 0).to(tl.int32))
        value = tl.load(values + entry, entry < count, 0).to(target.dtype.element_ty)
        if FIELD.scale != 1:
            value *= FIELD.scale
        tl.atomic_add(target + (step * SPEC.moves + move), value, entry < count, sem="relaxed")
        done += _CHUNK


@triton.jit
def _clear(start: tl.tensor, BYTES: tl.constexpr) -> None:
    """Write zeros to so many bytes, which are whole and aligned 32-bit words."""
    words = start.to(tl.pointer_type(tl.int32))
    for first in range(0, BYTES // 4, 2048):
        word = first + tl.arange(0, 2048)
        tl.store(words + word, 0, word < BYTES // 4)


@triton.jit
def _write_board(
    history: tl.tensor,
    board: tl.tensor,
    black_side: tl.tensor,
    known: tl.tensor,
    cell_table: tl.tensor,
    AREA: tl.constexpr,
) -> None:
    """Write history bits in which every known board is a copy of the stored, present one."""
    SIDE_BYTES: tl.constexpr = (AREA + 7) // 8
    for first in range(0, AREA, _CHUNK):
        cell = tl.minimum(first + tl.arange(0, _CHUNK)[None, :], AREA - 1)
        origin = tl.load(cell_table + AREA + cell)
        for colour in tl.static_range(2):
            stone = (
                tl.load(board + colour * SIDE_BYTES + origin // 8).to(tl.int32) >> origin % 8 & 1
            )
            tl.store(history + (black_side ^ colour) * AREA + cell, (stone * known).to(tl.uint8))


@triton.jit
def _flip_bits(memory: tl.tensor, byte: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """XOR `bits` into those bytes. Atomic operations take no less than a 32-bit word."""
    word = memory.to(tl.pointer_type(tl.int32)) + (byte >> 2)
    tl.atomic_xor(word, bits << 8 * (byte & 3), mask, sem="relaxed")
