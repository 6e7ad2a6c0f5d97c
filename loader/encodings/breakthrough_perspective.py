"""`breakthrough-perspective`: the pawns as the side to move sees them, as sparse indices.

For Black the board is turned by 180°, so the mover always heads for rank 8. The inputs are the
mover's cells and then the opponent's, each in cell order, without the ranks that are left out.
"""

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.batch import Batch
from loader.compiled import kernel
from loader.encodings.encoding import Encoding
from loader.errors import one_of
from loader.games import BLACK, Breakthrough, Game
from loader.games.breakthrough import PAWNS

# For each form: the mover's highest rank and the opponent's lowest, from 0.
_RANKS = {128: (7, 0), 112: (6, 1), 104: (5, 1)}
_WIDTH = 2 * PAWNS


class BreakthroughPerspective(Encoding):
    """The `breakthrough-perspective` encoding: int64 (B, 32), increasing and padded with −1.

    `extras["decided"]` flags a position with a pawn that has won or wins at once, which the
    smaller forms cannot show.

    Args:
        num_inputs: 128 for all cells, 112 without each side's goal row, or 104 also without the
            mover's row before its goal.
        dense: Give (B, num_inputs) zeros and ones.
    """

    game = Breakthrough.name
    boards = 1

    def __init__(self, *, num_inputs: int = 104, dense: bool = False) -> None:
        one_of("num_inputs", num_inputs, _RANKS)
        self.num_inputs, self.dense = int(num_inputs), bool(dense)
        (highest, lowest), rank = _RANKS[num_inputs], np.arange(64) % 8
        shown = np.concatenate([rank <= highest, rank >= lowest])
        self._slots = np.flatnonzero(shown)  # of each input, as side × 64 + cell
        self._inputs = np.where(shown, np.cumsum(shown) - 1, -1)  # of each slot

    def shape(self, game: Game) -> tuple[int, ...]:
        return (self.num_inputs if self.dense else _WIDTH,)

    def set_up(self) -> None:
        self._device_slots = self.target.constant(self._slots)
        self._numbers = self.target.constant(np.arange(self.num_inputs))

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        pawns = trails & 1
        seen = pawns.flip(2).where((to_play == BLACK).view(-1, 1, 1), pawns)
        active = seen.flatten(1).index_select(1, self._device_slots)
        if self.dense:
            return active.to(self.target.dtype)
        column = active.cumsum(1) * active  # Empty cells all go to column 0, which is cut off.
        indices = column.new_full((len(active), 1 + _WIDTH), -1)
        return indices.scatter_(1, column, self._numbers.expand_as(column))[:, 1:].contiguous()

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        if self.dense:
            return super().on_host(trails, to_play)
        return torch.from_numpy(_indices(trails.reshape(len(trails), -1), to_play, self._slots))

    def complete(self, batch: Batch, trails: Tensor) -> Batch:
        turned = batch.to_play == BLACK
        # Each file is one word, with a byte for each rank.
        files = trails.view(torch.int64)
        files = files[..., :4] | files[..., 4:]
        files = files[..., :2] | files[..., 2:]
        mover, opponent = (files[..., 0] | files[..., 1]).unbind(1)
        near, far = 0x0101, 0x0101 << 48
        for_white, for_black = mover & far | opponent & 1, mover & near | opponent & 1 << 56
        batch.extras["decided"] = for_black.where(turned, for_white) != 0
        batch.move = (3 * 64 - 1 - batch.move).where(turned, batch.move)
        return batch

    def inputs_at(self, board: list[int], view: int, cell: int) -> set[int]:
        """The input, if any, of one cell of a 64-cell board, were `view` to move."""
        slot = 64 * (board[cell] != view) + (63 - cell if view == BLACK else cell)
        return {int(self._inputs[slot])} - {-1} if board[cell] else set()


@kernel
def _indices(trails: np.ndarray, to_play: np.ndarray, slots: np.ndarray) -> np.ndarray:
    indices = np.empty((len(trails) + 1, _WIDTH), np.int64)  # The last write may spill a row on.
    flat = indices.reshape(-1)
    for i in range(len(trails)):
        turn, at, end = 63 if to_play[i] == BLACK else 0, i * _WIDTH, (i + 1) * _WIDTH
        for number in range(len(slots)):
            flat[uint64(min(at, end))] = number
            at += trails[i, uint64(slots[number] ^ turn)] & 1
        flat[at:end] = -1
    return indices[:-1]
