"""`planes`: (B, 17, N, N), as `loader.encode` defines them.

On the CPU, writing to memory takes nearly all of the time. So a sample is first made as one bit for
each value, which fits in a few cache lines, and is widened only as it is streamed out.
"""

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.compiled import copy_items, fence, inlined, kernel, lowest_bit, stream_bits, test_bytes
from loader.dataset.schema import HISTORY_LENGTH
from loader.encodings.base import Encoder
from loader.encodings.buffers import Buffers
from loader.games import BLACK, Game
from loader.threads import OrderedMap

PLANES = 2 * HISTORY_LENGTH + 1

_WORD = 64  # bits
_SAMPLES_A_THREAD = 512  # For fewer, starting a thread costs more than it saves.
# For each byte of history bits: the same bits at every other place, as a cell's channels hold them.
_SPREAD = np.array([int(f"{byte:b}", 4) for byte in range(256)], np.uint64)


class Planes(Encoder):
    name = "planes"

    def __init__(self, threads: int = 1) -> None:
        """`threads` share each batch on the CPU, for a caller that makes one batch at a time."""
        self._threads = threads

    def set_up(self) -> None:
        self._ages = self.output.constant(1 << np.arange(HISTORY_LENGTH, dtype=np.uint8)[:, None])
        self._buffers = Buffers()
        # Kernels write the bits of a one as an integer, and so serve every dtype.
        one = torch.ones(1, dtype=self.output.dtype, device="cpu").view(torch.uint8).numpy()
        self.one = one.view(f"i{len(one)}")[0]

    def shape(self, game: Game) -> tuple[int, ...]:
        return PLANES, game.size, game.size

    def empty(self, batch: int) -> Tensor:
        """Planes that are yet to be written. An accelerator's allocator recycles by itself."""
        output = self.output
        order = torch.channels_last if output.channels_last else torch.contiguous_format
        shape = (batch, PLANES, output.game.size, output.game.size)
        return torch.empty(shape, dtype=output.dtype, device=output.device, memory_format=order)

    def from_planes(self, planes: Tensor) -> Tensor:
        """The inputs, once a kernel has filled what `empty` gave."""
        return planes

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        batch, size = len(history), self.output.game.size
        planes = self._as_planes(self._buffer(batch)) if history.is_cpu else self.empty(batch)
        stones = (history.view(batch, 1, -1) & self._ages).clamp_(max=1)
        planes[:, :-1] = stones.view(batch, PLANES - 1, size, size)
        planes[:, -1] = (to_play == BLACK).to(planes.dtype).view(batch, 1, 1)
        return planes

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        batch, channels_last = len(history), self.output.channels_last
        planes, threads = self._buffer(batch), min(self._threads, batch // _SAMPLES_A_THREAD)

        def write(part: slice) -> None:
            _write(history[part], to_play[part], self.one, planes[part].ravel(), channels_last)

        if threads <= 1:
            write(slice(None))
        else:
            each = -(-batch // (threads * _WORD)) * _WORD  # Then every part starts on a cache line.
            first, *others = (slice(start, start + each) for start in range(0, batch, each))
            with OrderedMap(write, others, "planes", len(others)) as written:
                write(first)
                list(written)
        return self._as_planes(planes)

    def _buffer(self, batch: int) -> np.ndarray:
        return self._buffers.take((batch, PLANES * self.output.game.num_cells), self.one.dtype)

    def _as_planes(self, array: np.ndarray) -> Tensor:
        flat, size = torch.from_numpy(array).view(self.output.dtype), self.output.game.size
        if self.output.channels_last:
            return flat.view(-1, size, size, PLANES).permute(0, 3, 1, 2)
        return flat.view(-1, PLANES, size, size)


@kernel
def _write(
    history: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray, last: bool
) -> None:
    """uint8 (B, 2, N·N) → (B·17·N·N,), with the channels last or not."""
    area, flat = history.shape[2], history.ravel()
    sample = np.zeros(2 * area + _WORD, np.uint8)  # The zeros after it may be read too.
    bits = np.zeros(PLANES * area // _WORD + 4, np.uint64)
    colour = _colour_bits(area, last)
    used = written = 0  # `used` bits are left over from the sample before.
    for i in range(len(history)):
        copy_items(sample, 0, flat, 2 * area * i, 2 * area)
        black = ~uint64(0) if to_play[i] == BLACK else uint64(0)
        if last:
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
    for bit in range(used):
        planes[written + bit] = one if bits[0] >> uint64(bit) & uint64(1) else 0


@kernel
def _colour_bits(area: int, last: bool) -> np.ndarray:
    """uint64 words: the colour plane of ones alone or, with the channels last, among zeros."""
    step = PLANES if last else 1
    bits = np.zeros(step * area // _WORD + 1, np.uint64)
    for at in range(step - 1, step * area, step):
        bits[at // _WORD] |= uint64(1) << uint64(at % _WORD)
    return bits


@inlined
def _overflow(word: uint64, shift: uint64) -> uint64:
    """What `word << shift` loses. It takes two shifts, since one of 64 places is undefined."""
    return word >> uint64(1) >> (uint64(_WORD - 1) - shift)


@inlined
def _append(bits: np.ndarray, at: int, words: np.ndarray, mask: uint64) -> None:
    """Write `words & mask` from bit `at` on."""
    first, shift = uint64(at) // uint64(_WORD), uint64(at) % uint64(_WORD)
    carry = bits[first]
    for number in range(len(words)):
        word = words[number] & mask
        bits[first + uint64(number)], carry = carry | word << shift, _overflow(word, shift)
    bits[first + uint64(len(words))] = carry


@inlined
def _append_stones_by_plane(bits: np.ndarray, at: int, sample: np.ndarray, area: int) -> None:
    """Xt and Yt lie side by side, as the two sides' history bits do."""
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
    """Most cells are empty, so only the others are visited."""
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
