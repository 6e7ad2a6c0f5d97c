"""The `planes` encoding: (B, 17, N, N), with the stones of eight boards and the side to move.

On the CPU, writing to memory takes nearly all of the time. So the kernel first builds each sample
as a string of bits, one for each value of the output, which fits in a few cache lines. It then
expands 64 bits at a time to the output's dtype, and writes them with streaming stores.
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
    inlined,
    kernel,
    lowest_bit,
    pointer_to,
    stream_bits,
    test_bytes,
)
from loader.dataset.schema import HISTORY_LENGTH
from loader.encodings.base import BackendEncoding
from loader.encodings.buffers import Buffers
from loader.games import BLACK, Game
from loader.threads import OrderedMap

PLANES = 2 * HISTORY_LENGTH + 1

_WORD = 64  # bits
_SAMPLES_A_THREAD = 512  # For fewer, starting a thread costs more than it saves.
# Moves bit t of a byte to bit 2t, by reading its binary digits in base 4. With the channels last, a
# cell's values alternate between the two sides, so one side's boards are two places apart.
_SPREAD = np.array([int(f"{byte:b}", 4) for byte in range(256)], np.uint64)


class Planes(BackendEncoding):
    """The 17 planes that `loader.encode` defines.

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
        self._bit_numbers: Tensor | None = None  # for the Triton kernel
        # A 1 in the output's dtype, viewed as an integer of the same width. Kernels write that
        # integer, so they need no code for bfloat16 or any other dtype.
        one_bytes = torch.ones(1, dtype=self.output.dtype, device="cpu").view(torch.uint8).numpy()
        self.one = one_bytes.view(f"i{len(one_bytes)}")[0]
        name = str(self.output.dtype).removeprefix("torch.")
        self._numpy_dtype = (
            self.one.dtype if name == "bfloat16" else np.dtype(name)
        )  # NumPy lacks it.

    def shape(self, game: Game) -> tuple[int, ...]:
        return PLANES, game.size, game.size

    def empty(self, batch: int) -> Tensor:
        """Allocate planes on the output's device, whose allocator reuses memory by itself."""
        output = self.output
        order = torch.channels_last if output.channels_last else torch.contiguous_format
        shape = (batch, PLANES, output.game.size, output.game.size)
        return torch.empty(shape, dtype=output.dtype, device=output.device, memory_format=order)

    def from_planes(self, planes: Tensor) -> Tensor:
        """Turn finished planes into the inputs. A subclass may compute something else from them."""
        return planes

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        batch, size = len(history), self.output.game.size
        planes = self._as_planes(self._buffer(batch)) if history.is_cpu else self.empty(batch)
        stones = (history.view(batch, 1, -1) & self._ages).clamp_(max=1)  # (B, 8, 2·N·N)
        planes[:, :-1] = stones.view(batch, PLANES - 1, size, size)
        planes[:, -1] = (to_play == BLACK).to(planes.dtype).view(batch, 1, 1)
        return planes

    def on_triton(self, rows: Tensor, to_play: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the planes themselves. The backend calls `from_planes` for each batch."""
        from loader.encodings import planes_triton

        if self._bit_numbers is None:
            self._bit_numbers = self.output.constant(planes_triton.bit_numbers(self))
        return planes_triton.planes(self, self._bit_numbers, rows, len(to_play)), {}

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        batch, channels_last = len(history), self.output.channels_last
        planes = self._buffer(batch)
        words = planes.ravel("K").view(self.one.dtype).reshape(batch, PLANES * history.shape[2])
        threads = min(self._threads, batch // _SAMPLES_A_THREAD)

        def write(part: slice) -> None:
            _write(history[part], to_play[part], self.one, words[part].ravel(), channels_last)

        if threads <= 1:
            write(slice(None))
        else:
            # With a multiple of 64 samples in each, every part starts on a cache line.
            each = math.ceil(batch / (threads * _WORD)) * _WORD
            first, *others = [slice(start, start + each) for start in range(0, batch, each)]
            with OrderedMap(write, others, "planes", len(others)) as written:
                write(first)
                list(written)  # Waits for the other parts.
        return self._as_planes(planes)

    def batches_on_host(self, history: np.ndarray, to_play: np.ndarray, size: int) -> list[Tensor]:
        if self._threads > 1 or len(history) <= size:
            return super().batches_on_host(history, to_play, size)
        buffers = [self._buffer(size) for _ in range(len(history) // size)]
        addresses = np.array([buffer.ctypes.data for buffer in buffers])
        _write_batches(history, to_play, self.one, addresses, self.output.channels_last)
        return [self.from_planes(self._as_planes(buffer)) for buffer in buffers]

    def _buffer(self, batch: int) -> np.ndarray:
        """Take memory for planes, with the shape, order and dtype that their tensor will have.

        Shaping the tensor afterwards would give up Python's lock at each step.
        """
        size = self.output.game.size
        order = (0, 2, 3, 1) if self.output.channels_last else None
        return self._buffers.take((batch, PLANES, size, size), self._numpy_dtype, order)

    def _as_planes(self, buffer: np.ndarray) -> Tensor:
        planes = torch.from_numpy(buffer)
        return planes if planes.dtype == self.output.dtype else planes.view(self.output.dtype)


@kernel
def _write(
    history: np.ndarray,
    to_play: np.ndarray,
    one: np.integer,
    planes: np.ndarray,
    channels_last: bool,
) -> None:
    """Fill flat `planes` (B·17·N·N,) from uint8 (B, 2, N·N) history bits and (B,) sides.

    `bits` collects one sample's values as bits. A sample rarely ends on a whole word, so its last
    few bits stay in `bits[0]`, and are written with the next sample's.
    """
    area, flat = history.shape[2], history.ravel()
    sample = np.zeros(2 * area + _WORD, np.uint8)  # The zeros after it may be read too.
    bits = np.zeros(PLANES * area // _WORD + 4, np.uint64)
    colour = _colour_bits(area, channels_last)
    used = written = 0  # `used` bits are left over from the sample before.
    for i in range(len(history)):
        copy_items(sample, 0, flat, 2 * area * i, 2 * area)
        black = ~uint64(0) if to_play[i] == BLACK else uint64(0)
        if channels_last:
            _append(bits, used, colour, black)
            _add_stones_by_cell(bits, used, sample, area)
        else:
            _append_stones_by_plane(bits, used, sample, area)
            _append(bits, used + (PLANES - 1) * area, colour, black)
        words, used = divmod(used + PLANES * area, _WORD)
        for word in range(words):
            stream_bits(planes, written + word * _WORD, bits[uint64(word)], one)
        bits[0], written = bits[words], written + words * _WORD
    fence()
    for bit in range(used):  # The last sample's leftover bits do not fill a word.
        planes[written + bit] = one if bits[0] >> uint64(bit) & uint64(1) else 0


@kernel
def _write_batches(
    history: np.ndarray,
    to_play: np.ndarray,
    one: np.integer,
    addresses: np.ndarray,
    channels_last: bool,
) -> None:
    """`_write` equal shares of the samples to the buffers at these int64 addresses."""
    size = len(history) // len(addresses)
    for number in range(len(addresses)):
        rows = slice(number * size, (number + 1) * size)
        planes = carray(pointer_to(addresses[number], one), size * PLANES * history.shape[2])
        _write(history[rows], to_play[rows], one, planes, channels_last)


@kernel
def _colour_bits(area: int, channels_last: bool) -> np.ndarray:
    """Return the colour plane for Black to move, as bits in uint64 words.

    That is N·N ones in a row or, with the channels last, a whole sample with every 17th bit set.
    """
    step = PLANES if channels_last else 1
    bits = np.zeros(step * area // _WORD + 1, np.uint64)
    for at in range(step - 1, step * area, step):
        bits[at // _WORD] |= uint64(1) << uint64(at % _WORD)
    return bits


@inlined
def _overflow(word: uint64, shift: uint64) -> uint64:
    """Return the bits that `word << shift` loses. It shifts twice, since `>> 64` is undefined."""
    return word >> uint64(1) >> (uint64(_WORD - 1) - shift)


@inlined
def _append(bits: np.ndarray, at: int, words: np.ndarray, mask: uint64) -> None:
    """Write `words & mask` into `bits` from bit `at` on, keeping the bits before that."""
    first, shift = uint64(at) // uint64(_WORD), uint64(at) % uint64(_WORD)
    carry = bits[first]
    for number in range(len(words)):
        word = words[number] & mask
        bits[first + uint64(number)], carry = carry | word << shift, _overflow(word, shift)
    bits[first + uint64(len(words))] = carry


@inlined
def _append_stones_by_plane(bits: np.ndarray, at: int, sample: np.ndarray, area: int) -> None:
    """Write the 16 planes of stones into `bits`, one plane after another, from bit `at` on.

    `sample` has the mover's cells and then the opponent's, and so do planes 2t and 2t + 1. Bit t of
    all its bytes, taken 64 bytes at a time, is therefore that pair of planes.
    """
    for age in range(HISTORY_LENGTH):
        start = uint64(at + age * 2 * area)
        index, shift = start // uint64(_WORD), start % uint64(_WORD)
        carry = bits[index]
        for cell in range(0, 2 * area, _WORD):
            word = test_bytes(sample, cell, 1 << age)
            bits[index], carry = carry | word << shift, _overflow(word, shift)
            index += uint64(1)
        bits[index] = carry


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
            start = uint64(at + (byte - side * area) * PLANES + side)
            index, shift = start // uint64(_WORD), start % uint64(_WORD)
            channels = _SPREAD[sample[uint64(byte)]]
            bits[index] |= channels << shift
            bits[index + uint64(1)] |= _overflow(channels, shift)
            occupied &= occupied - uint64(1)
