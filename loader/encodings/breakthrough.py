"""Breakthrough's two sparse encodings, and the inputs that a move changes in them.

A cell's number is 8 × file + rank, with both counted from 0. White moves towards rank 7.
"""

from typing import Any

import numpy as np
import torch
from numpy import uint64
from torch import Tensor
from torch.nn.functional import pad

from loader.compiled import kernel, lowest_bit
from loader.encodings.base import BackendEncoding, Tensors
from loader.errors import UsageError, check_choice, check_int
from loader.games import BLACK, WHITE, Breakthrough, Game, rules_of
from loader.games.breakthrough import PAWNS, is_legal
from loader.table.layouts import bits_of_boards

# A cell's code is the sum of those that apply. A pawn attacks the two cells diagonally ahead of it.
WHITE_PAWN, BLACK_PAWN = 1, 2
WHITE_ATTACK, BLACK_ATTACK = 3, 6
BLACK_TO_MOVE = 12
CODES = 24


class BreakthroughAttacks(BackendEncoding):
    """The `breakthrough-attacks` encoding, which describes each cell and the attacks on it.

    The inputs are int64 (B, 64), with the index `cell × 24 + code` for each cell. The code starts
    as 0 for an empty cell, 1 for a white pawn or 2 for a black one. It gains 3 if a white pawn
    attacks the cell diagonally, 6 if a black one does, and 12 if Black is to move.

    Args:
        dense: Give (B, 1536) zeros and ones in the feed's dtype, instead of indices.

    Attributes:
        num_inputs: 1536, the size of the table that the indices point into.

    Example:
        >>> encoding = loader.BreakthroughAttacks()
        >>> indices = loader.encode_moves([["a2-a3"]], "breakthrough", encoding=encoding)
        >>> torch.nn.EmbeddingBag(encoding.num_inputs, 16, mode="sum")(indices).shape
        torch.Size([1, 16])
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

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        mover, opponent = (history & 1).view(-1, 2, 8, 8).unbind(1)
        blacks_turn = (to_play == BLACK).view(-1, 1, 1)
        white = opponent.where(blacks_turn, mover)
        black = mover.where(blacks_turn, opponent)
        # (B, 10, 8): each side's pawns moved one rank forward, with an empty file on either side.
        # A cell is attacked if one of these stands on the file before it or the file after it.
        below = pad(white, (1, 1, 1, 1))[..., :8]
        above = pad(black, (1, 1, 1, 1))[..., 2:]
        code = white * WHITE_PAWN + black * BLACK_PAWN + blacks_turn * BLACK_TO_MOVE
        code += (below[:, :8] | below[:, 2:]) * WHITE_ATTACK
        code += (above[:, :8] | above[:, 2:]) * BLACK_ATTACK
        return self._finished(code.flatten(1) + self._firsts)

    def on_host(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        return self._finished(torch.from_numpy(self.indices(history, to_play)))

    def indices(self, history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        """int64 (B, 64): the inputs that are on, whether or not the encoding is dense."""
        return _attack_indices(history, to_play)

    def _finished(self, indices: Tensor) -> Tensor:
        """Return int64 (B, 64) indices as they are, or in the dense form if that was asked for."""
        if not self.dense:
            return indices
        dense = indices.new_zeros((len(indices), self.num_inputs), dtype=self.output.dtype)
        return dense.scatter_(1, indices, 1)


@kernel
def _attack_indices(history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
    """Return int64 (B, 64) indices. Each side's pawns are one word, with a bit for each cell."""
    indices = np.empty((len(history), 64), np.int64)
    for i in range(len(history)):
        black_side = 0 if to_play[i] == BLACK else 1
        white = black = np.int64(0)
        for cell in range(64):
            black |= np.int64(history[i, black_side, cell] & 1) << cell
            white |= np.int64(history[i, 1 - black_side, cell] & 1) << cell
        # A file is a byte, so a step up is one bit and a step sideways eight. 0x7F keeps a pawn
        # from stepping into the next file, and 2**56 − 1 clears the sign bits that `>>` copies.
        up, down = (white & 0x7F7F7F7F7F7F7F7F) << 1, (black >> 1) & 0x7F7F7F7F7F7F7F7F
        by_white, by_black = up << 8 | (up >> 8) & (2**56 - 1), down << 8 | down >> 8
        turn = BLACK_TO_MOVE * (1 - black_side)
        for cell in range(64):
            pawn = WHITE_PAWN * (white >> cell & 1) + BLACK_PAWN * (black >> cell & 1)
            attacks = WHITE_ATTACK * (by_white >> cell & 1) + BLACK_ATTACK * (by_black >> cell & 1)
            indices[i, cell] = cell * CODES + turn + pawn + attacks
    return indices


# For each `num_inputs`: the mover's highest rank that has inputs, and the opponent's lowest.
_RANKS = {128: (7, 0), 112: (6, 1), 104: (5, 1)}
WIDTH = 2 * PAWNS  # how many indices `breakthrough-perspective` gives
_LOWEST_BITS = uint64(0x0101010101010101)
# Multiplying by this collects the lowest bit of each of a word's eight bytes in its highest byte.
_GATHER = uint64(0x0102040810204080)


class BreakthroughPerspective(BackendEncoding):
    """The `breakthrough-perspective` encoding, which lists the pawns from the mover's side.

    The inputs are int64 (B, 32): an index for each pawn, in increasing order and padded with −1.
    The indices count the mover's cells and then the opponent's, skipping ranks that are left out.
    For Black the board is turned by 180°, so the mover always heads for rank 8. The label and the
    legal moves are turned too.

    It adds `extras["decided"]`, which is True if a pawn has won or can win at once. The two
    smaller forms cannot show every such pawn.

    Args:
        num_inputs: 128 has inputs for all cells. 112 leaves out each side's goal rank, and 104 also
            the rank before the mover's goal.
        dense: Give (B, num_inputs) zeros and ones in the feed's dtype, instead of indices.

    Attributes:
        num_inputs: The size of the table that the indices point into.

    Example:
        >>> encoding = loader.BreakthroughPerspective(num_inputs=128, dense=True)
        >>> inputs = loader.encode_moves([[]], "breakthrough", encoding=encoding)
        >>> inputs.shape, int(inputs.sum())  # one for each pawn
        (torch.Size([1, 128]), 32)
    """

    name = "breakthrough-perspective"
    game = Breakthrough.name
    history_length = 1

    def __init__(self, *, num_inputs: int = 104, dense: bool = False) -> None:
        check_choice("num_inputs", num_inputs, _RANKS)
        self.num_inputs, self.dense = int(num_inputs), bool(dense)
        # A slot is side × 64 + cell, with side 0 the mover. Only the shown slots have an input.
        highest, lowest = _RANKS[num_inputs]
        rank = np.arange(64) % 8
        shown = np.concatenate([rank <= highest, rank >= lowest])  # bool (128,)
        self._shown = np.packbits(shown, bitorder="little").view(np.uint64)  # a word for each side
        self._slots = np.flatnonzero(shown)  # each input's slot
        self._inputs = np.where(shown, np.cumsum(shown) - 1, -1)  # each slot's input, or −1

    def shape(self, game: Game) -> tuple[int, ...]:
        return (self.num_inputs if self.dense else WIDTH,)

    def set_up(self) -> None:
        self.device_slots = self.output.constant(self._slots)
        self._numbers = self.output.constant(np.arange(self.num_inputs))

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        active = (history & 1).flatten(1).index_select(1, self.device_slots)
        if self.dense:
            return active.to(self.output.dtype)
        # The kth active input goes to column k. Inactive ones go to column 0, and any beyond the
        # 32nd to the last column. Those two columns are then cut off.
        column = (active.cumsum(1) * active).clamp_(max=WIDTH + 1)
        indices = column.new_full((len(active), WIDTH + 2), -1)
        return indices.scatter_(1, column, self._numbers.expand_as(column))[:, 1:-1].contiguous()

    def on_host(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        if self.dense:
            return super().on_host(history, to_play, needed)
        return torch.from_numpy(self.indices(history, to_play))

    def indices(self, history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        """int64 (B, 32), padded with −1: the inputs that are on, whether or not it is dense."""
        return _pawn_indices(history.view(np.uint64), self._shown, self._inputs)

    def frames(self, game: Game) -> tuple[np.ndarray, np.ndarray]:
        cells, moves = np.arange(game.num_cells), np.arange(game.num_moves)
        return np.stack([cells[::-1], cells]), np.stack([moves[::-1], moves])

    def extras(self, history: Tensor, to_play: Tensor) -> Tensors:
        # Each file is one word, with a byte for each rank. ORing the eight files leaves a word for
        # each side, in which bit 8 × rank says that it has a pawn on that rank.
        files = history.view(torch.int64)
        files = files[..., :4] | files[..., 4:]
        files = files[..., :2] | files[..., 2:]
        mover, opponent = (files[..., 0] | files[..., 1]).unbind(1)
        rank_0, rank_6, rank_7 = 1, 1 << 48, 1 << 56
        # The mover is on its goal rank or the one before, or the opponent is on its own goal rank.
        return {"decided": (mover & (rank_6 | rank_7)) | (opponent & rank_0) != 0}


@kernel
def _pawn_indices(files: np.ndarray, shown: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return int64 (B, 32) indices, padded with −1.

    `files` is the history bits viewed as uint64 (B, 2, 8), so a word has a byte for each rank of
    one file. Each side's pawns are packed into one word, and its set bits are listed.
    """
    indices = np.full((len(files), WIDTH), -1, np.int64)
    for i in range(len(files)):
        found = 0
        for side in range(2):
            pawns = uint64(0)
            for file in range(8):
                ranks = (files[i, side, file] & _LOWEST_BITS) * _GATHER >> uint64(56)
                pawns |= ranks << uint64(8 * file)
            pawns &= shown[side]
            while pawns and found < WIDTH:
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
    """List the inputs that a Breakthrough move switches on and off.

    An engine can use them to update its first layer incrementally. It keeps one sum for each
    side's *view*, which is the encoding of the board with that side to move.

    Args:
        board: (8, 8) by file and rank, before the move: 1 Black, −1 White, 0 empty.
        to_play: The side that moves: 1 for Black, −1 for White.
        move: 3 × the pawn's cell + its direction, on that board. Do not turn it for Black.
        encoding: One of Breakthrough's two encodings, by name or as an object.

    Returns:
        `{1: (on, off), -1: (on, off)}`, for Black's view and White's. `on` and `off` are sorted
        lists of indices.

    Example:
        >>> board = np.zeros((8, 8), np.int8)
        >>> board[0, 1] = -1  # a white pawn on a2, which is cell 1
        >>> loader.breakthrough_changes(board, to_play=-1, move=3 * 1 + 1)  # straight on
        {1: ([101], [102]), -1: ([2], [1])}
    """
    inputs = encoding
    if encoding == BreakthroughAttacks.name:
        inputs = BreakthroughAttacks()
    elif encoding == BreakthroughPerspective.name:
        inputs = BreakthroughPerspective()
    if not isinstance(inputs, BreakthroughAttacks | BreakthroughPerspective):
        raise UsageError(f"encoding must be one of Breakthrough's own, not {encoding!r}.")
    check_choice("to_play", to_play, (BLACK, WHITE))
    cells = np.asarray(board)
    if cells.shape != (8, 8) or not np.isin(cells, (BLACK, WHITE, 0)).all():
        raise UsageError("board must be (8, 8), and hold only 1 (Black), -1 (White) and 0.")
    cells = cells.astype(np.int8).ravel()
    game = Breakthrough.describe(8)
    move = check_int("move", move, 0, game.num_moves - 1)
    start, end = rules_of(game).move_cells(move, int(to_play))
    if not (0 <= end < 64 and is_legal(cells, int(to_play), start, end)):
        raise UsageError(f"Move {move} is not one that a pawn of the side to move can make.")

    after = cells.copy()
    after[start], after[end] = 0, to_play
    boards = np.array([cells, after, cells, after])  # in Black's view, and then in White's
    if isinstance(inputs, BreakthroughPerspective):
        boards[:2] = boards[:2, ::-1]
    views = np.array([BLACK, BLACK, WHITE, WHITE])
    indices = inputs.indices(bits_of_boards(boards[:, None], views, 1), views).tolist()
    changes = {}
    for view, of_view in ((BLACK, indices[:2]), (WHITE, indices[2:])):
        old, new = (set(of_board) - {-1} for of_board in of_view)
        changes[view] = sorted(new - old), sorted(old - new)
    return changes
