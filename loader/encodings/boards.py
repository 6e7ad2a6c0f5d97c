"""The encodings that give boards as they are."""

import numpy as np
import torch
from torch import Tensor

from loader.encodings.base import BackendEncoding, OutputSpec, Tensors
from loader.games import Game
from loader.table.schema import HISTORY_LENGTH


class Boards(BackendEncoding):
    """The last eight boards as int8 (B, 8, H, W), newest first.

    A cell has k for Black's kind k, −k for White's, and 0 if it is empty.
    """

    name = "boards"

    def set_up(self) -> None:
        ages = np.arange(HISTORY_LENGTH, dtype=np.uint8).reshape(-1, 1, 1)
        self._ages, self._kinds = self.output.constant(ages), _kinds(self.output)

    def shape(self, game: Game) -> tuple[int, ...]:
        return HISTORY_LENGTH, *game.shape

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        pieces = (history[:, None] >> self._ages).bitwise_and_(1)  # (B, 8, 2, K·H·W)
        mover, opponent = pieces.view(torch.int8).unbind(2)
        boards = _merged(mover - opponent, self._kinds).mul_(to_play.to(torch.int8).view(-1, 1, 1))
        return boards.view(-1, *self.shape(self.output.game))


class Cells(BackendEncoding):
    """The present board as int64 (B, H·W), with 0 for Black, 1 for White and 2 for empty.

    With K kinds of piece, Black's are 0 to K − 1, White's follow, and an empty cell is 2·K.
    """

    name = "cells"
    history_length = 1

    def set_up(self) -> None:
        self._kinds = _kinds(self.output)

    def shape(self, game: Game) -> tuple[int, ...]:
        return (game.num_cells,)

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        mover, opponent = (history & 1).view(torch.int8).unbind(1)
        board = _merged(mover - opponent, self._kinds) * to_play[:, None]  # as in `Boards`
        kinds = len(self._kinds)
        return torch.where(board > 0, board - 1, kinds - 1 - board).masked_fill_(
            board == 0, 2 * kinds
        )


def _kinds(output: OutputSpec) -> Tensor:
    """int8 (K, 1): the numbers from 1 to K."""
    return output.constant(np.arange(1, output.game.piece_kinds + 1, dtype=np.int8)[:, None])


def _merged(layers: Tensor, kinds: Tensor) -> Tensor:
    """Turn int8 (..., K·H·W) layers of ±1 into (..., H·W) boards of ±k."""
    if len(kinds) == 1:
        return layers
    return (layers.unflatten(-1, (len(kinds), -1)) * kinds).sum(-2, dtype=torch.int8)
