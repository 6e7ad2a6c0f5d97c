"""`breakthrough-attacks`: int64 (B, 64) indices into 1,536 inputs, cell × 24 + code."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from loader.compiled import kernel
from loader.encodings.encoding import Encoding
from loader.games import BLACK, WHITE, Breakthrough, Game

# A code is the sum of those that apply. A pawn attacks the two cells diagonally ahead of it.
WHITE_PAWN, BLACK_PAWN, WHITE_ATTACK, BLACK_ATTACK, BLACK_TO_MOVE, CODES = 1, 2, 3, 6, 12, 24


class BreakthroughAttacks(Encoding):
    """The `breakthrough-attacks` encoding. With `dense`, (B, 1536) zeros and ones."""

    game = Breakthrough.name
    boards = 1
    num_inputs = 64 * CODES

    def __init__(self, *, dense: bool = False) -> None:
        self.dense = bool(dense)

    def shape(self, game: Game) -> tuple[int, ...]:
        return (self.num_inputs if self.dense else 64,)

    def set_up(self) -> None:
        self._firsts = self.target.constant(np.arange(64) * CODES)

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        mover, opponent = (trails & 1).view(-1, 2, 8, 8).unbind(1)
        blacks_turn = (to_play == BLACK).view(-1, 1, 1)
        white, black = opponent.where(blacks_turn, mover), mover.where(blacks_turn, opponent)
        below, above = pad(white, (1, 1, 1, 1))[..., :8], pad(black, (1, 1, 1, 1))[..., 2:]
        code = white * WHITE_PAWN + black * BLACK_PAWN + blacks_turn * BLACK_TO_MOVE
        code += (below[:, :8] | below[:, 2:]) * WHITE_ATTACK
        code += (above[:, :8] | above[:, 2:]) * BLACK_ATTACK
        return self._finished(code.flatten(1) + self._firsts)

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        return self._finished(torch.from_numpy(_indices(trails, to_play)))

    def inputs_at(self, board: list[int], view: int, cell: int) -> set[int]:
        """The input of one cell of a 64-cell board, were `view` to move."""
        file, rank = divmod(cell, 8)
        code = {WHITE: WHITE_PAWN, BLACK: BLACK_PAWN, 0: 0}[board[cell]]
        for colour, behind, worth in (
            (WHITE, rank - 1, WHITE_ATTACK),
            (BLACK, rank + 1, BLACK_ATTACK),
        ):
            sources = [
                8 * f + behind for f in (file - 1, file + 1) if 0 <= f < 8 and 0 <= behind < 8
            ]
            code += worth * any(board[source] == colour for source in sources)
        return {cell * CODES + code + BLACK_TO_MOVE * (view == BLACK)}

    def _finished(self, indices: Tensor) -> Tensor:
        if not self.dense:
            return indices
        dense = indices.new_zeros((len(indices), self.num_inputs), dtype=self.target.dtype)
        return dense.scatter_(1, indices, 1)


@kernel
def _indices(trails: np.ndarray, to_play: np.ndarray) -> np.ndarray:
    indices = np.empty((len(trails), 64), np.int64)
    for i in range(len(trails)):
        black_side = 0 if to_play[i] == BLACK else 1
        white = black = np.int64(0)
        for cell in range(64):
            black |= np.int64(trails[i, black_side, cell] & 1) << cell
            white |= np.int64(trails[i, 1 - black_side, cell] & 1) << cell
        # A file is a byte, so a step up is one bit and a step sideways eight.
        up, down = (white & 0x7F7F7F7F7F7F7F7F) << 1, (black >> 1) & 0x7F7F7F7F7F7F7F7F
        by_white, by_black = up << 8 | (up >> 8) & (2**56 - 1), down << 8 | down >> 8
        turn = BLACK_TO_MOVE * (1 - black_side)
        for cell in range(64):
            pawn = WHITE_PAWN * (white >> cell & 1) + BLACK_PAWN * (black >> cell & 1)
            attacks = WHITE_ATTACK * (by_white >> cell & 1) + BLACK_ATTACK * (by_black >> cell & 1)
            indices[i, cell] = cell * CODES + turn + pawn + attacks
    return indices
