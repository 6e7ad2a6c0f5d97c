"""The encodings that give boards as they are."""

import numpy as np
import torch
from torch import Tensor

from loader.dataset.schema import HISTORY_LENGTH
from loader.encodings.base import BackendEncoding
from loader.games import BLACK, Game


class Boards(BackendEncoding):
    """The last eight boards as int8 (B, 8, N, N), newest first: 1 Black, −1 White, 0 empty."""

    name = "boards"

    def set_up(self) -> None:
        self._ages = self.output.constant(
            np.arange(HISTORY_LENGTH, dtype=np.uint8).reshape(-1, 1, 1)
        )

    def shape(self, game: Game) -> tuple[int, ...]:
        return HISTORY_LENGTH, game.size, game.size

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        stones = (history[:, None] >> self._ages).bitwise_and_(1)  # (B, 8, 2, N·N)
        mover, opponent = stones.view(torch.int8).unbind(2)
        boards = (mover - opponent).mul_(to_play.to(torch.int8).view(-1, 1, 1))
        return boards.view(-1, *self.shape(self.output.game))


class Cells(BackendEncoding):
    """The present board as int64 (B, N·N), with 0 for Black, 1 for White and 2 for empty."""

    name = "cells"
    history_length = 1

    def shape(self, game: Game) -> tuple[int, ...]:
        return (game.num_cells,)

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        mover, opponent = (history & 1).unbind(1)
        black = mover.where((to_play == BLACK)[:, None], opponent)
        # An empty cell stays 2. Any stone subtracts one, and a black stone one more.
        return (2 - (mover | opponent) - black).long()
