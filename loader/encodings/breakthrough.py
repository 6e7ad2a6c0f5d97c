"""Breakthrough's encodings, both of sparse indices, and the inputs that a move changes in them."""

from typing import Any

import numpy as np
import torch
from numpy import uint64
from torch import Tensor
from torch.nn.functional import pad

from loader.compiled import kernel, lowest_bit
from loader.encodings.base import Encoder
from loader.errors import UsageError, check_choice, check_int
from loader.games import BLACK, WHITE, Breakthrough, Game, rules_of
from loader.games.breakthrough import PAWNS, is_legal

# A code is the sum of those that apply. A pawn attacks the two cells diagonally ahead of it.
WHITE_PAWN, BLACK_PAWN, WHITE_ATTACK, BLACK_ATTACK, BLACK_TO_MOVE, CODES = 1, 2, 3, 6, 12, 24


class BreakthroughAttacks(Encoder):
    """The `breakthrough-attacks` encoding: int64 (B, 64) indices, each cell × 24 + code.

    With `dense`, (B, 1536) zeros and ones.
    """

    name = "breakthrough-attacks"
    game = Breakthrough.name
    history_length = 1
    num_inputs = 64 * CODES

    def __init__(self, *, dense: bool = False) -> None:
        self.dense = bool(dense)

    def shape(self, game: Game) -> tuple[int, ...]:
        return (self.num_inputs if self.dense else 64,)

    def set_up(self) -> None:
        self._firsts = self.output.constant(np.arange(64) * CODES)

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        mover, opponent = (history & 1).view(-1, 2, 8, 8).unbind(1)
        blacks_turn = (to_play == BLACK).view(-1, 1, 1)
        white, black = opponent.where(blacks_turn, mover), mover.where(blacks_turn, opponent)
        below, above = pad(white, (1, 1, 1, 1))[..., :8], pad(black, (1, 1, 1, 1))[..., 2:]
        code = white * WHITE_PAWN + black * BLACK_PAWN + blacks_turn * BLACK_TO_MOVE
        code += (below[:, :8] | below[:, 2:]) * WHITE_ATTACK
        code += (above[:, :8] | above[:, 2:]) * BLACK_ATTACK
        return self._finished(code.flatten(1) + self._firsts)

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        return self._finished(torch.from_numpy(_attack_indices(history, to_play)))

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
        dense = indices.new_zeros((len(indices), self.num_inputs), dtype=self.output.dtype)
        return dense.scatter_(1, indices, 1)


@kernel
def _attack_indices(history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
    indices = np.empty((len(history), 64), np.int64)
    for i in range(len(history)):
        black_side = 0 if to_play[i] == BLACK else 1
        white = black = np.int64(0)
        for cell in range(64):
            black |= np.int64(history[i, black_side, cell] & 1) << cell
            white |= np.int64(history[i, 1 - black_side, cell] & 1) << cell
        # A file is a byte, so a step up is one bit and a step sideways eight.
        up, down = (white & 0x7F7F7F7F7F7F7F7F) << 1, (black >> 1) & 0x7F7F7F7F7F7F7F7F
        by_white, by_black = up << 8 | (up >> 8) & (2**56 - 1), down << 8 | down >> 8
        turn = BLACK_TO_MOVE * (1 - black_side)
        for cell in range(64):
            pawn = WHITE_PAWN * (white >> cell & 1) + BLACK_PAWN * (black >> cell & 1)
            attacks = WHITE_ATTACK * (by_white >> cell & 1) + BLACK_ATTACK * (by_black >> cell & 1)
            indices[i, cell] = cell * CODES + turn + pawn + attacks
    return indices


# For each form: the mover's highest rank and the opponent's lowest, from 0.
_RANKS = {128: (7, 0), 112: (6, 1), 104: (5, 1)}
_WIDTH = 2 * PAWNS
_LOWEST_BITS = uint64(0x0101010101010101)
# Multiplying by these gathers the lowest bit of each byte in the highest byte, either way round.
_UPWARDS, _DOWNWARDS = uint64(0x0102040810204080), uint64(0x8040201008040201)


class BreakthroughPerspective(Encoder):
    """The `breakthrough-perspective` encoding: int64 (B, 32), increasing and padded with −1.

    For Black the board is turned by 180°, so the mover always heads for rank 8. The inputs are the
    mover's cells and then the opponent's, each in cell order, without the ranks that are left out.

    `extras["decided"]` flags a position with a pawn that has won or wins at once, which the
    smaller forms cannot show.

    Args:
        num_inputs: 128 for all cells, 112 without each side's goal row, or 104 also without the
            mover's row before its goal.
        dense: Give (B, num_inputs) zeros and ones.
    """

    name = "breakthrough-perspective"
    game = Breakthrough.name
    history_length = 1

    def __init__(self, *, num_inputs: int = 104, dense: bool = False) -> None:
        check_choice("num_inputs", num_inputs, _RANKS)
        self.num_inputs, self.dense = int(num_inputs), bool(dense)
        (highest, lowest), rank = _RANKS[num_inputs], np.arange(64) % 8
        shown = np.concatenate([rank <= highest, rank >= lowest])
        self._shown = np.packbits(shown, bitorder="little").view(np.uint64)  # for each side
        self._slots = np.flatnonzero(shown)  # of each input, as side × 64 + cell
        self._inputs = np.where(shown, np.cumsum(shown) - 1, -1)  # of each slot

    def shape(self, game: Game) -> tuple[int, ...]:
        return (self.num_inputs if self.dense else _WIDTH,)

    def set_up(self) -> None:
        self._device_slots = self.output.constant(self._slots)
        self._numbers = self.output.constant(np.arange(self.num_inputs))

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        pawns = history & 1
        seen = pawns.flip(2).where((to_play == BLACK).view(-1, 1, 1), pawns)
        active = seen.flatten(1).index_select(1, self._device_slots)
        if self.dense:
            return active.to(self.output.dtype)
        # Empty cells go to column 0, and pawns beyond the 32nd to the last. Both are cut off.
        column = (active.cumsum(1) * active).clamp_(max=_WIDTH + 1)
        indices = column.new_full((len(active), _WIDTH + 2), -1)
        return indices.scatter_(1, column, self._numbers.expand_as(column))[:, 1:-1].contiguous()

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        if self.dense:
            return super().on_host(history, to_play)
        return torch.from_numpy(
            _pawn_indices(history.view(np.uint64), to_play, self._shown, self._inputs)
        )

    def move_frames(self, game: Game) -> np.ndarray:
        moves = np.arange(game.num_moves)
        return np.stack([moves[::-1], moves])

    def extras(self, history: Tensor, to_play: Tensor) -> dict[str, Tensor]:
        # Each file is one word, with a byte for each rank.
        files = history.view(torch.int64)
        files = files[..., :4] | files[..., 4:]
        files = files[..., :2] | files[..., 2:]
        mover, opponent = (files[..., 0] | files[..., 1]).unbind(1)
        near, far = 0x0101, 0x0101 << 48
        for_white, for_black = mover & far | opponent & 1, mover & near | opponent & 1 << 56
        return {"decided": for_black.where(to_play == BLACK, for_white) != 0}

    def inputs_at(self, board: list[int], view: int, cell: int) -> set[int]:
        """The input, if any, of one cell of a 64-cell board, were `view` to move."""
        slot = 64 * (board[cell] != view) + (63 - cell if view == BLACK else cell)
        return {int(self._inputs[slot])} - {-1} if board[cell] else set()


@kernel
def _pawn_indices(
    files: np.ndarray, to_play: np.ndarray, shown: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """`files` is uint64 (B, 2, 8): each file's eight bytes of history bits as one word."""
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


def breakthrough_changes(
    board: Any,
    to_play: int,
    move: int,
    encoding: str | BreakthroughAttacks | BreakthroughPerspective = "breakthrough-perspective",
) -> dict[int, tuple[list[int], list[int]]]:
    """{1: (on, off), -1: (on, off)}: what changes in Black's view, and in White's.

    A side's view is the encoding with that side to move. An engine keeps a sum for each.

    Args:
        board: (8, 8), before the move: 1 Black, −1 White, 0 empty.
        to_play: Who moves, 1 or −1.
        move: Its index on that board, not turned for Black.
    """
    kinds = (BreakthroughAttacks, BreakthroughPerspective)
    inputs = next((kind() for kind in kinds if kind.name == encoding), encoding)
    if not isinstance(inputs, kinds):
        raise UsageError(f"encoding must be one of Breakthrough's own, not {encoding!r}.")
    check_choice("to_play", to_play, (BLACK, WHITE))
    cells = np.asarray(board)
    if cells.shape != (8, 8) or not np.isin(cells, (BLACK, WHITE, 0)).all():
        raise UsageError("board must be (8, 8), and hold only 1 (Black), -1 (White) and 0.")
    game, cells = Breakthrough.describe(8), cells.astype(np.int8).ravel()
    move = check_int("move", move, 0, game.num_moves - 1)
    start, end = rules_of(game).move_cells(move, int(to_play))
    if not (0 <= end < 64 and is_legal(cells, int(to_play), start, end)):
        raise UsageError(f"Move {move} is not one that a pawn of the side to move can make.")

    before, after = cells.tolist(), cells.tolist()
    after[start], after[end] = 0, int(to_play)
    # Attacks change on the diagonal neighbours of the two cells, and nowhere else.
    touched = {c + step for c in (start, end) for step in (-9, -7, 0, 7, 9)} & set(range(64))
    changes = {}
    for view in (BLACK, WHITE):
        old, new = (
            {i for cell in touched for i in inputs.inputs_at(position, view, cell)}
            for position in (before, after)
        )
        changes[view] = sorted(new - old), sorted(old - new)
    return changes
