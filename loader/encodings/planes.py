"""The `planes` encoding: (B, 16·K + 1, H, W), with the pieces of eight boards and the side to move.

On the CPU, writing to memory takes nearly all of the time. So the kernels find the output as bits,
one for each value, and expand 64 at a time to its dtype, which they write with streaming stores.
"""

import math

import numpy as np
import torch
from numba import carray
from numpy import uint64
from torch import Tensor

from loader.compiled import (
    copy_items,
    fence,
    helper,
    inlined,
    kernel,
    lowest_bit,
    pointer_to,
    stream_bits,
    test_bytes,
)
from loader.encodings.base import BackendEncoding, Tensors, rows_of
from loader.encodings.buffers import Buffers
from loader.games import BLACK, Game
from loader.table.schema import HISTORY_LENGTH
from loader.threads import OrderedMap

_WORD = 64  # bits
# Each change from ordinary to streaming stores and back stalls some processors, so few are made.
_BITS_A_BURST = 1 << 18
_SAMPLES_A_THREAD = 512  # For fewer, starting a thread costs more than it saves.
# Moves bit t of a byte to bit 2t, by reading its binary digits in base 4. With the channels last, a
# cell's values alternate between the two sides, so one side's boards are two places apart.
_SPREAD = np.array([int(f"{byte:b}", 4) for byte in range(256)], np.uint64)


def num_planes(game: Game) -> int:
    return 2 * HISTORY_LENGTH * game.piece_kinds + 1


class Planes(BackendEncoding):
    """The planes that `loader.encode` defines.

    Args:
        threads: How many threads share the work of one batch on the CPU. More than one helps only a
            caller that makes one batch at a time.
    """

    name = "planes"

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def set_up(self) -> None:
        self._ages = self.output.constant(1 << np.arange(HISTORY_LENGTH, dtype=np.uint8)[:, None])
        self._buffers = Buffers()
        self._shape = self.shape(self.output.game)
        on_board = self.output.on_board()
        self._colours = _colours(on_board, self._shape[0], self.output.channels_last)
        if self.output.boards:
            self.needs = (*self.needs, "board_number")
            self._on_board = self.output.constant(on_board)
        # A 1 in the output's dtype, viewed as an integer of the same width. Kernels write that
        # integer, so they need no code for bfloat16 or any other dtype.
        one_bytes = torch.ones(1, dtype=self.output.dtype, device="cpu").view(torch.uint8).numpy()
        self.one = one_bytes.view(f"i{len(one_bytes)}")[0]
        name = str(self.output.dtype).removeprefix("torch.")
        self._numpy_lacks_it = name == "bfloat16"
        self._numpy_dtype = self.one.dtype if self._numpy_lacks_it else np.dtype(name)

    def shape(self, game: Game) -> tuple[int, ...]:
        return num_planes(game), *game.shape

    def empty(self, batch: int) -> Tensor:
        """Allocate planes on the output's device, whose allocator reuses memory by itself."""
        output = self.output
        order = torch.channels_last if output.channels_last else torch.contiguous_format
        shape = (batch, *self._shape)
        return torch.empty(shape, dtype=output.dtype, device=output.device, memory_format=order)

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        batch, planes = len(history), self._empty_beside(history)
        pieces = (history.flatten(1)[:, None] & self._ages).clamp_(max=1)  # (B, 8, 2·K·H·W)
        planes[:, :-1] = pieces.view(batch, self._shape[0] - 1, *self._shape[1:])
        planes[:, -1] = (to_play == BLACK).to(planes.dtype).view(batch, 1, 1)
        return self.cleared_outside(planes, needed)

    def cleared_outside(self, planes: Tensor, needed: Tensors) -> Tensor:
        """With padding, the last plane is zero outside each sample's own board."""
        if self.output.boards:
            planes[:, -1].mul_(self._on_board[needed["board_number"]])
        return planes

    def on_host(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        (inputs,) = self.batches_on_host(history, to_play, needed, len(history))
        return inputs

    def batches_on_host(
        self, history: np.ndarray, to_play: np.ndarray, needed: Tensors, size: int
    ) -> list[Tensor]:
        batches = [self._buffer(size) for _ in range(len(history) // size)]
        addresses = np.array([planes.data_ptr() for planes in batches])
        threads = min(self._threads, size // _SAMPLES_A_THREAD)
        if threads > 1 and len(batches) == 1:
            self._write_on_threads(history, to_play, needed, addresses, threads)
        else:
            self.write(history, to_play, needed, addresses)
        return batches

    def write(
        self, history: np.ndarray, to_play: np.ndarray, needed: Tensors, addresses: np.ndarray
    ) -> None:
        """Write equal shares of the samples' planes to the memory at int64 `addresses`."""
        board = needed["board_number"].numpy() if self.output.boards else None
        write = _write_by_cell if self.output.channels_last else _write_by_plane
        area = self.output.game.num_cells
        write(history, to_play, board, addresses, self._colours, self.one, area)

    def _write_on_threads(
        self,
        history: np.ndarray,
        to_play: np.ndarray,
        needed: Tensors,
        address: np.ndarray,
        threads: int,
    ) -> None:
        # With a multiple of 64 samples in each, every part starts on a cache line.
        each = math.ceil(len(history) / (threads * _WORD)) * _WORD
        sample_bytes = math.prod(self._shape) * self.one.itemsize

        def write(start: int) -> None:
            part, at = slice(start, start + each), address + start * sample_bytes
            self.write(history[part], to_play[part], rows_of(needed, part), at)

        others = range(each, len(history), each)
        with OrderedMap(write, others, "planes", len(others)) as written:
            write(0)
            list(written)  # Waits for the other parts.

    def _empty_beside(self, history: Tensor) -> Tensor:
        batch = len(history)
        return self._buffer(batch) if history.is_cpu else self.empty(batch)

    def _buffer(self, batch: int) -> Tensor:
        """Planes in reused memory. Shaping a tensor would give up Python's lock at each step."""
        order = (0, 2, 3, 1) if self.output.channels_last else None
        planes = torch.from_numpy(
            self._buffers.take((batch, *self._shape), self._numpy_dtype, order)
        )
        return planes.view(self.output.dtype) if self._numpy_lacks_it else planes


def _colours(on_board: np.ndarray, planes: int, channels_last: bool) -> np.ndarray:
    """Return the last plane for White and then for Black on each board, with zeros after each.

    A row is uint8, with a byte for each cell. With the channels last it is the bits of a whole
    sample, in uint64 words.
    """
    step = planes if channels_last else 1
    length = step * on_board[0].size
    flags = np.zeros((1 + len(on_board), (length // _WORD + 1) * _WORD), np.uint8)
    flags[1:, step - 1 : length : step] = on_board.reshape(len(on_board), -1)
    if channels_last:
        return np.packbits(flags, axis=1, bitorder="little").view(np.uint64)
    return np.pad(flags, ((0, 0), (0, _WORD)))


@helper
def _colour(to_play: np.ndarray, board: np.ndarray | None, i: int) -> int:
    """Which row of `_colours` is the last plane of sample i."""
    number = 0 if board is None else board[i]
    return int(to_play[i] == BLACK) * (number + 1)


@kernel
def _write_by_plane(
    history: np.ndarray,
    to_play: np.ndarray,
    board: np.ndarray | None,
    addresses: np.ndarray,
    colours: np.ndarray,
    one: np.integer,
    area: int,
) -> None:
    """Write equal shares of the B samples to the buffers at int64 `addresses`.

    A sample's history has the mover's bytes and then the opponent's, in the order of one board's
    planes. Bit t of all its bytes is therefore the planes of board t. Nothing but the output is
    stored, so all other work is done while the processor waits for memory.

    Args:
        history: uint8 (B, 2, K·H·W).
        to_play: (B,).
        board: With padding, each sample's `board_number`.
    """
    size, width, flat = len(history) // len(addresses), 2 * history.shape[2], history.ravel()
    # Up to 64 bytes after a sample are read too, so the last few are read from a longer copy.
    copied_from = max(len(flat) - width - _WORD, 0)
    copy = np.zeros(width + 2 * _WORD, np.uint8)
    copy_items(copy, 0, flat, copied_from, len(flat) - copied_from)
    for batch in range(len(addresses)):
        planes = carray(pointer_to(addresses[batch], one), size * (HISTORY_LENGTH * width + area))
        at, waiting = 0, uint64(0)
        for i in range(batch * size, (batch + 1) * size):
            start = i * width
            if start < copied_from:
                waiting = _stream_ages(planes, at, waiting, flat, start, width, one)
            else:
                waiting = _stream_ages(planes, at, waiting, copy, start - copied_from, width, one)
            at += HISTORY_LENGTH * width
            start = _colour(to_play, board, i) * colours.shape[1]
            waiting = _stream(planes, at, waiting, colours, start, area, 1, one)
            at += area
        _finish(planes, waiting, one)


@helper
def _stream_ages(
    planes: np.ndarray,
    at: int,
    waiting: uint64,
    history: np.ndarray,
    start: int,
    width: int,
    one: np.integer,
) -> uint64:
    """`_stream` the planes of all eight boards."""
    for age in range(HISTORY_LENGTH):
        waiting = _stream(planes, at + age * width, waiting, history, start, width, 1 << age, one)
    return waiting


@helper
def _stream(
    planes: np.ndarray,
    at: int,
    waiting: uint64,
    source: np.ndarray,
    start: int,
    count: int,
    mask: int,
    one: np.integer,
) -> uint64:
    """Set `count` values from `planes[at]` on, by whether the bytes from `start` on have `mask`.

    Only whole words are written. `waiting` has the bits of the values before `at` that did not
    fill one, and the result has those that are left now.
    """
    before = at & _WORD - 1
    word = waiting | test_bytes(source, start, mask) << uint64(before)
    taken = _WORD - before
    while taken <= count:
        stream_bits(planes, at + taken - _WORD, word, one)
        word = test_bytes(source, start + taken, mask)
        taken += _WORD
    return word & (uint64(1) << uint64(at + count & _WORD - 1)) - uint64(1)


@inlined
def _finish(planes: np.ndarray, waiting: uint64, one: np.integer) -> None:
    """Write the last values of `planes`, which do not fill a word."""
    fence()
    left = len(planes) % _WORD
    for bit in range(left):
        planes[len(planes) - left + bit] = one if waiting >> uint64(bit) & uint64(1) else 0


@kernel
def _write_by_cell(
    history: np.ndarray,
    to_play: np.ndarray,
    board: np.ndarray | None,
    addresses: np.ndarray,
    colours: np.ndarray,
    one: np.integer,
    area: int,
) -> None:
    """`_write_by_plane` with the channels last.

    `bits` collects some samples' values as bits, which are then written together. They rarely end
    on a whole word, so the last few bits move to `bits[0]`, and are written with the next samples'.
    """
    size, width, flat = len(history) // len(addresses), 2 * history.shape[2], history.ravel()
    kinds, values = history.shape[2] // area, HISTORY_LENGTH * width + area
    sample = np.zeros(width + _WORD, np.uint8)  # The zeros after it may be read too.
    bits = np.zeros((_BITS_A_BURST + values) // _WORD + 4, np.uint64)
    for batch in range(len(addresses)):
        planes = carray(pointer_to(addresses[batch], one), size * values)
        used = written = bits[0] = 0  # `used` bits wait to be written.
        for i in range(batch * size, (batch + 1) * size):
            copy_items(sample, 0, flat, i * width, width)
            _append(bits, used, colours, _colour(to_play, board, i))
            if kinds == 1:
                _add_stones_by_cell(bits, used, sample, area)
            else:
                _add_pieces_by_cell(bits, used, sample, area, kinds)
            used += values
            if used >= _BITS_A_BURST or written + used == len(planes):
                words, used = divmod(used, _WORD)
                for word in range(words):
                    stream_bits(planes, written + word * _WORD, bits[uint64(word)], one)
                bits[0], written = bits[words], written + words * _WORD
        _finish(planes, bits[0], one)


@inlined
def _overflow(word: uint64, shift: uint64) -> uint64:
    """Return the bits that `word << shift` loses. It shifts twice, since `>> 64` is undefined."""
    return word >> uint64(1) >> (uint64(_WORD - 1) - shift)


@inlined
def _append(bits: np.ndarray, at: int, words: np.ndarray, row: int) -> None:
    """Write a row of `words` into `bits` from bit `at` on, keeping the bits before that."""
    first, shift = uint64(at) // uint64(_WORD), uint64(at) % uint64(_WORD)
    carry = bits[first]
    for number in range(words.shape[1]):
        word = words[uint64(row), number]
        bits[first + uint64(number)], carry = carry | word << shift, _overflow(word, shift)
    bits[first + uint64(words.shape[1])] = carry


@inlined
def _add_stones_by_cell(bits: np.ndarray, at: int, sample: np.ndarray, area: int) -> None:
    """OR the stones into `bits`, where each cell has its 17 channels in a row from bit `at` on.

    Most cells have been empty on all eight boards, so only the bytes that are not zero are visited.
    """
    for first in range(0, 2 * area, _WORD):
        occupied = test_bytes(sample, first, 0xFF)
        while occupied:
            byte = first + lowest_bit(occupied)
            side = np.int64(byte >= area)
            start = uint64(at + (byte - side * area) * (2 * HISTORY_LENGTH + 1) + side)
            index, shift = start // uint64(_WORD), start % uint64(_WORD)
            channels = _SPREAD[sample[uint64(byte)]]
            bits[index] |= channels << shift
            bits[index + uint64(1)] |= _overflow(channels, shift)
            occupied &= occupied - uint64(1)


@inlined
def _add_pieces_by_cell(
    bits: np.ndarray, at: int, sample: np.ndarray, area: int, kinds: int
) -> None:
    """The same for several kinds. A cell's channels may then pass a word, so it goes by bit."""
    layers = 2 * kinds
    for first in range(0, layers * area, _WORD):
        occupied = test_bytes(sample, first, 0xFF)
        while occupied:
            byte = first + lowest_bit(occupied)
            layer, cell = divmod(byte, area)
            start = at + cell * (HISTORY_LENGTH * layers + 1) + layer
            for age in range(HISTORY_LENGTH):
                bit = uint64(start + age * layers)
                is_set = uint64(sample[uint64(byte)] >> age & 1)
                bits[bit // uint64(_WORD)] |= is_set << bit % uint64(_WORD)
            occupied &= occupied - uint64(1)
