"""`planes`: (B, 17, N, N), as `loader.encode` defines them."""

import numpy as np
import torch
from torch import Tensor

from loader.compiled import kernel
from loader.encodings.buffers import Buffers
from loader.encodings.encoding import Encoding
from loader.encodings.streaming import LINE, fence, stream_line
from loader.games import BLACK, Game
from loader.positions import BOARDS

PLANES = 2 * BOARDS + 1


class Planes(Encoding):
    def set_up(self) -> None:
        target = self.target
        self._bits = target.constant(1 << np.arange(BOARDS, dtype=np.uint8)[:, None])
        self._buffers = Buffers()
        # The kernels write the bits of a one as an integer, and so serve every dtype.
        one = torch.ones(1, dtype=target.dtype, device="cpu").view(torch.uint8).numpy()
        self._one = one.view(f"i{len(one)}")[0]

    def shape(self, game: Game) -> tuple[int, ...]:
        return PLANES, game.size, game.size

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        target, batch, size = self.target, len(trails), self.target.game.size
        if trails.is_cpu:
            planes = self._as_planes(self._buffer(batch))
        else:  # An accelerator's allocator recycles memory by itself.
            planes = self._shaped(
                trails.new_empty((batch, PLANES * size * size), dtype=target.dtype)
            )
        stones = (trails.view(batch, 1, -1) & self._bits).clamp_(max=1)
        planes[:, :-1] = stones.view(batch, PLANES - 1, size, size)
        planes[:, -1] = (to_play == BLACK).to(target.dtype).view(batch, 1, 1)
        return planes

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        array, last = self._buffer(len(trails)), self.target.channels_last
        _stream(trails.reshape(len(trails), -1), to_play, self._one, array, last)
        return self._as_planes(array)

    def _buffer(self, batch: int) -> np.ndarray:
        return self._buffers.take((batch, PLANES * self.target.game.num_cells), self._one.dtype)

    def _as_planes(self, array: np.ndarray) -> Tensor:
        return self._shaped(torch.from_numpy(array).view(self.target.dtype))

    def _shaped(self, flat: Tensor) -> Tensor:
        size = self.target.game.size
        if self.target.channels_last:
            return flat.view(-1, size, size, PLANES).permute(0, 3, 1, 2)
        return flat.view(-1, PLANES, size, size)


@kernel
def _stream(
    trails: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray, last: bool
) -> None:
    """`_fill` past the cache: a few samples at a time as bytes, widened on the way out."""
    group = LINE // planes.itemsize  # So many samples are a whole number of lines.
    flags = np.empty((group, planes.shape[1]), np.int8)
    whole = len(trails) - len(trails) % group
    for first in range(0, whole, group):
        _fill(trails[first : first + group], to_play[first:], np.int8(-1), flags, last)
        target = planes[first:]
        for at in range(0, flags.size, group):
            stream_line(target, flags, at, one)
    fence()
    _fill(trails[whole:], to_play[whole:], one, planes[whole:], last)


@kernel
def _fill(
    trails: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray, last: bool
) -> None:
    """uint8 (B, 2·N·N) → (B, 17·N·N), or (B, N·N·17) if channels come last."""
    if last:
        _fill_channels_last(trails, to_play, one, planes)
    else:
        _fill_channels_first(trails, to_play, one, planes)


@kernel
def _fill_channels_first(
    trails: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray
) -> None:
    """Xt and Yt lie side by side, as the two sides' trails do."""
    pair = trails.shape[1]
    for i in range(len(trails)):
        trail = trails[i]
        for age in range(BOARDS):
            both, bit = planes[i, age * pair : (age + 1) * pair], np.uint8(1 << age)
            for cell in range(pair):
                both[cell] = one if trail[cell] & bit else 0
        planes[i, BOARDS * pair :] = one if to_play[i] == BLACK else 0


@kernel
def _fill_channels_last(
    trails: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray
) -> None:
    """Most cells are empty, so zeros go first and stones after."""
    cells = trails.shape[1] // 2
    for i in range(len(trails)):
        sample = planes[i]
        sample[:] = 0
        if to_play[i] == BLACK:
            sample[PLANES - 1 :: PLANES] = one
        for side in range(2):
            for cell in range(cells):
                trail = np.int64(trails[i, side * cells + cell])
                if trail:
                    for age in range(BOARDS):
                        sample[cell * PLANES + 2 * age + side] = one if trail >> age & 1 else 0
