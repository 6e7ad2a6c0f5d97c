"""`boards`: int8 (B, 8, N, N), newest first, as `loader.encode_batch` takes them."""

import numpy as np
import torch
from torch import Tensor

from loader.encodings.encoding import Encoding
from loader.games import Game
from loader.positions import BOARDS


class Boards(Encoding):
    def set_up(self) -> None:
        self._ages = self.target.constant(np.arange(BOARDS, dtype=np.uint8).reshape(-1, 1, 1))

    def shape(self, game: Game) -> tuple[int, ...]:
        return BOARDS, game.size, game.size

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        mover, opponent = (trails[:, None] >> self._ages).bitwise_and_(1).view(torch.int8).unbind(2)
        boards = (mover - opponent).mul_(to_play.to(torch.int8).view(-1, 1, 1))
        return boards.view(-1, *self.shape(self.target.game))
