"""`breakthrough-perspective`: the pawns as the side to move sees them, as sparse indices.

For Black the board is turned by 180°, so the mover always heads for rank 8. The inputs are the
mover's cells and then the opponent's, each in cell order, without the ranks that are left out.
"""

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.batch import Batch
from loader.compiled import kernel, lowest_bit
from loader.encodings.encoding import Encoding
from loader.errors import one_of
from loader.games import BLACK, Breakthrough, Game
from loader.games.breakthrough import PAWNS

# For each form: the mover's highest rank and the opponent's lowest, from 0.
_RANKS = {128: (7, 0), 112: (6, 1), 104: (5, 1)}
_WIDTH = 2 * PAWNS
_LOWEST_BITS = uint64(0x0101010101010101)
# Multiplying by these gathers the lowest bit of each byte in the highest byte, either way round.
_UPWARDS, _DOWNWARDS = uint64(0x0102040810204080), uint64(0x8040201008040201)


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
        self._shown = np.packbits(shown, bitorder="little").view(np.uint64)  # for each side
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
        return torch.from_numpy(
            _indices(trails.view(np.uint64), to_play, self._shown, self._inputs)
        )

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
def _indices(
    files: np.ndarray, to_play: np.ndarray, shown: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """`files` is uint64 (B, 2, 8): each file's eight trails as one word."""
    indices = np.full((len(files), _WIDTH), -1, np.int64)
    for i in range(len(files)):
        gather, turn = (_DOWNWARDS, 7) if to_play[i] == BLACK else (_UPWARDS, 0)
        found = 0
        for side in range(2):
            pawns = uint64(0)
            for file in range(8):
                ranks = (files[i, side, file] & _LOWEST_BITS) * gather >> uint64(56)
                pawns |= ranks << uint64(8 * (file ^ turn))
            pawns &= shown[side]
            while pawns and found < _WIDTH:
                indices[i, uint64(found)] = inputs[uint64(64 * side + lowest_bit(pawns))]
                pawns &= pawns - uint64(1)
                found += 1
    return indices
