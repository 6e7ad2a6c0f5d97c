"""`planes`: (B, 17, N, N), as `loader.encode` defines them."""

import numpy as np
import torch
from torch import Tensor

from loader.compiled import kernel
from loader.encodings.buffers import Buffers
from loader.encodings.encoder import Encoder, Target
from loader.games import BLACK, Game
from loader.positions import BOARDS

PLANES = 2 * BOARDS + 1


class Planes(Encoder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._ages = target.constant(np.arange(BOARDS, dtype=np.uint8)[:, None])
        self._buffers = Buffers()
        # The kernels write the bits of a one as an integer, and so serve every dtype.
        one = torch.ones(1, dtype=target.dtype, device="cpu").view(torch.uint8).numpy()
        self._one = one.view(f"i{len(one)}")[0]

    @staticmethod
    def shape(game: Game) -> tuple[int, ...]:
        return PLANES, game.size, game.size

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        target, batch, size = self.target, len(trails), self.target.game.size
        layout = torch.channels_last if target.channels_last else torch.contiguous_format
        planes = torch.empty(
            (batch, PLANES, size, size),
            dtype=target.dtype,
            device=target.device,
            memory_format=layout,
        )
        stones = (trails.view(batch, 1, -1) >> self._ages).bitwise_and_(1)
        planes[:, :-1] = stones.view(batch, PLANES - 1, size, size)
        planes[:, -1] = (to_play == BLACK).view(batch, 1, 1)
        return planes

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        batch, size, last = len(trails), self.target.game.size, self.target.channels_last
        shape = (batch, size, size, PLANES) if last else (batch, PLANES, size, size)
        array = self._buffers.take(shape, self._one.dtype)
        fill = _fill_channels_last if last else _fill
        fill(trails.reshape(batch, -1), to_play, self._one, array.reshape(batch, -1))
        planes = torch.from_numpy(array).view(self.target.dtype)
        return planes.permute(0, 3, 1, 2) if last else planes


@kernel
def _fill(trails: np.ndarray, to_play: np.ndarray, one: np.integer, planes: np.ndarray) -> None:
    """(B, 2·N·N) → (B, 17·N·N). Xt and Yt lie side by side, as the two sides' trails do."""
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
    """(B, 2·N·N) → (B, N·N·17). Most cells are empty, so zeros go first and stones after."""
    cells = trails.shape[1] // 2
    empty = np.zeros((2, planes.shape[1]), planes.dtype)
    empty[1, PLANES - 1 :: PLANES] = one
    for i in range(len(trails)):
        sample, blank = planes[i], empty[1 if to_play[i] == BLACK else 0]
        for j in range(len(sample)):
            sample[j] = blank[j]
        for side in range(2):
            for cell in range(cells):
                trail = np.int64(trails[i, side * cells + cell])
                if trail:
                    for age in range(BOARDS):
                        sample[cell * PLANES + 2 * age + side] = one if trail >> age & 1 else 0
