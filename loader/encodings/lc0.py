"""The `lc0` encoding: the classical input of Leela Chess Zero, (B, 112, 8, 8) by rank and file.

    13·t + 0 to 5    the mover's pawns, knights, bishops, rooks, queens and king, t moves ago
    13·t + 6 to 11   the opponent's
    13·t + 12        ones if that position had occurred before
    104 to 107       the mover's castling rights on the queen's and king's side, and the opponent's
    108              ones if Black moves, in which case the ranks of all boards are mirrored
    109              the half-move clock
    110, 111         zeros, and ones

A plane of pieces is one bit of the history's bytes. Every other plane has one value all over, which
a bit of the sample's *flags* switches on: bits 0 to 7 are the repetitions, 8 to 11 the castling
rights, 12 Black's turn, and 13 is always set.
"""

import numpy as np
import torch
from numba import carray
from numpy import uint64
from torch import Tensor

from loader.compiled import fence, inlined, kernel, lowest_bit, pointer_to, stream_bits, test_bytes
from loader.encodings.base import Tensors
from loader.encodings.planes import Planes
from loader.errors import UsageError
from loader.games import BLACK, Chess, Game
from loader.games.chess_board import CELLS, KING, SIZE
from loader.games.chess_moves import MIRROR
from loader.table.schema import HISTORY_LENGTH

PLANES, CLOCK_PLANE = 112, 109
LAYERS = 2 * KING  # of the history bits
A_BOARD = LAYERS + 1  # planes
KINGS_LAYER = KING - 1  # the mover's
CASTLING_FLAG, BLACK_FLAG, ALWAYS_FLAG, NEVER_FLAG = 8, 12, 13, 14
MOST_CLOCK = (1 << 15) - 1

# For each plane, its flag, or −1 if it has pieces.
FLAGS = np.full(PLANES, -1)
FLAGS[LAYERS : HISTORY_LENGTH * A_BOARD : A_BOARD] = range(HISTORY_LENGTH)
FLAGS[104:] = [*range(CASTLING_FLAG, BLACK_FLAG + 1), ALWAYS_FLAG, NEVER_FLAG, ALWAYS_FLAG]
_FLAGGED_PLANES = np.flatnonzero(FLAGS >= 0)
# With the channels last, the bits of a whole sample in which one of those planes alone is set.
_WHOLE_PLANES = np.packbits(
    np.arange(CELLS * PLANES) % PLANES == _FLAGGED_PLANES[:, None], axis=1, bitorder="little"
).view(np.uint64)


class Lc0(Planes):
    """It takes its memory from `Planes`, and fills it otherwise."""

    name = "lc0"
    game = Chess.name
    needs = ("repetitions", "castling", "halfmove_clock")

    def set_up(self) -> None:
        dtype = self.output.dtype
        if dtype == torch.bool:
            raise UsageError("The lc0 encoding has a count in plane 109, so dtype cannot be bool.")
        super().set_up()
        # Each count in the output's dtype, viewed as an integer like `one`.
        counts = torch.arange(MOST_CLOCK + 1, device="cpu")
        counts = counts.clamp(max=255) if dtype == torch.uint8 else counts
        self._counts = counts.to(dtype).view(torch.uint8).numpy().view(self.one.dtype)
        self.device_counts = self.output.constant(self._counts)
        self._last_flags = self.output.constant(FLAGS[104:])

    def shape(self, game: Game) -> tuple[int, ...]:
        return PLANES, SIZE, SIZE

    def frames(self, game: Game) -> tuple[np.ndarray, np.ndarray]:
        """Chess's moves are numbered from the mover's side already, so only the cells turn."""
        by_rank = np.arange(CELLS).reshape(SIZE, SIZE).T.ravel()
        _, moves = super().frames(game)
        return np.stack([by_rank[np.arange(CELLS) ^ MIRROR], by_rank]), moves

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        batch, planes = len(history), self._empty_beside(history)
        boards = planes[:, :104].unflatten(1, (HISTORY_LENGTH, A_BOARD))
        pieces = (history.view(batch, 1, -1) & self._ages).clamp_(max=1)
        pieces = pieces.view(batch, HISTORY_LENGTH, LAYERS, SIZE, SIZE)
        boards[:, :, :LAYERS] = pieces
        is_shown = pieces[:, :, KINGS_LAYER].amax((2, 3)) > 0  # `history=` may hide old boards.
        is_repeat = (needed["repetitions"][:, None] & self._ages.view(-1) > 0) & is_shown
        boards[:, :, LAYERS] = is_repeat[:, :, None, None]
        flags = needed["castling"] << CASTLING_FLAG | (to_play == BLACK).long() << BLACK_FLAG
        flags |= 1 << ALWAYS_FLAG
        planes[:, 104:] = (flags[:, None] >> self._last_flags & 1)[:, :, None, None]
        clocks = self.device_counts[needed["halfmove_clock"].clamp(0, MOST_CLOCK)]
        planes[:, CLOCK_PLANE] = clocks.view(planes.dtype)[:, None, None]
        return planes

    def write(
        self, history: np.ndarray, to_play: np.ndarray, needed: Tensors, addresses: np.ndarray
    ) -> None:
        repetitions, castling, clock = (needed[name].numpy() for name in self.needs)
        flags = repetitions | castling << CASTLING_FLAG | (to_play == BLACK) << BLACK_FLAG
        flags |= 1 << ALWAYS_FLAG
        clocks = self._counts.take(clock, mode="clip")
        _write(history.ravel(), flags, clocks, addresses, self.one, self.output.channels_last)


@kernel
def _write(
    history: np.ndarray,
    flags: np.ndarray,
    clocks: np.ndarray,
    addresses: np.ndarray,
    one: np.integer,
    channels_last: bool,
) -> None:
    """Write equal shares of the B samples to the buffers at int64 `addresses`.

    Args:
        history: The history bits, flat.
        flags: int64 (B,).
        clocks: (B,), each the value of plane 109 as an integer like `one`.
    """
    size, values = len(flags) // len(addresses), PLANES * CELLS
    words, by_cell = np.empty(PLANES, np.uint64), np.empty(PLANES, np.uint64)
    for batch in range(len(addresses)):
        planes = carray(pointer_to(addresses[batch], one), size * values)
        for row in range(size):
            i = batch * size + row
            _bits_by_plane(words, history, i * LAYERS * CELLS, flags[i])
            if channels_last:
                _bits_by_cell(by_cell, words)
                for word in range(PLANES):
                    stream_bits(planes, row * values + word * CELLS, by_cell[word], one)
            else:
                for plane in range(PLANES):
                    value = clocks[i] if plane == CLOCK_PLANE else one
                    stream_bits(planes, row * values + plane * CELLS, words[plane], value)
        fence()
        if channels_last:  # There the clock's values lie apart, among the ones and zeros.
            for cell in range(size * CELLS):
                planes[cell * PLANES + CLOCK_PLANE] = clocks[batch * size + cell // CELLS]


@inlined
def _bits_by_plane(words: np.ndarray, history: np.ndarray, first: int, flags: int) -> None:
    """Fill uint64 (112,) `words` with the planes of the sample whose history starts at `first`."""
    for age in range(HISTORY_LENGTH):
        for layer in range(LAYERS):
            words[A_BOARD * age + layer] = test_bytes(history, first + layer * CELLS, 1 << age)
        if not words[A_BOARD * age + KINGS_LAYER]:  # `history=` hides this board.
            flags &= ~(1 << age)
    for plane in _FLAGGED_PLANES:
        words[plane] = ~uint64(0) if flags >> FLAGS[plane] & 1 else uint64(0)


@inlined
def _bits_by_cell(by_cell: np.ndarray, words: np.ndarray) -> None:
    """Put the bits of `words` in the order of the channels last. This uses `words` up."""
    for word in range(PLANES):
        by_cell[word] = 0
    for number in range(len(_FLAGGED_PLANES)):
        if words[_FLAGGED_PLANES[number]]:
            words[_FLAGGED_PLANES[number]] = 0
            for word in range(PLANES):
                by_cell[word] |= _WHOLE_PLANES[number, word]
    for plane in range(PLANES):
        cells = words[plane]
        while cells:
            bit = uint64(lowest_bit(cells) * PLANES + plane)
            by_cell[bit // uint64(64)] |= uint64(1) << bit % uint64(64)
            cells &= cells - uint64(1)
