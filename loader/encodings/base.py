"""`BackendEncoding`: the interface through which backends turn positions into a model's inputs.

Every encoding starts from *history bits*, which are uint8 (B, 2, K·H·W) with the symmetry already
applied. Bit t of a byte says that the mover (0) or the opponent (1) had a piece of that kind on
that cell t moves ago.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from loader.games import Game
from loader.games.game import Orientations
from loader.table.schema import HISTORY_LENGTH

Tensors = dict[str, Tensor]

# How the Triton backend runs an encoding, for the B samples of several batches. From `rows`, int64
# (B,) sides and what the encoding needs, it makes the inputs and the encoding's extras. `rows` is
# uint8 (B + SPARE_ROWS or more, `row_bytes`). Each of the first B has a sample's history bits, and
# then a byte that is 1 if Black is to move. The others may be read, and mean nothing.
Launch = Callable[[Tensor, Tensor, Tensors], tuple[Tensor, Tensors]]
SPARE_ROWS = 64


def row_bytes(layer_cells: int) -> int:
    """How many bytes hold a sample's history bits and its side to move, in whole 64-bit words."""
    return 8 * (2 * layer_cells // 8 + 1)


@dataclass(frozen=True)
class OutputSpec:
    """Which game the inputs are of, and where and in what form they are wanted.

    Attributes:
        boards: With `pad_to`, the games that are padded, and `game` is their frame. The column
            `board_number` says which of them a sample is from.
    """

    game: Game
    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    boards: tuple[Game, ...] = ()

    def on_board(self) -> np.ndarray:
        """bool (boards, H, W): which cells each of `boards` has. With no padding, one has all."""
        boards = self.boards or (self.game,)
        inside = np.zeros((len(boards), *self.game.shape), np.bool_)
        for number, (height, width) in enumerate(game.shape for game in boards):
            inside[number, :height, :width] = True
        return inside

    def constant(self, values: np.ndarray) -> Tensor:
        """Copy a table to the device. The host waits for the copy, so do it only once."""
        return torch.tensor(values, device=self.device)


class BackendEncoding(ABC):
    """An encoding in the form that backends run: it makes inputs straight from history bits.

    The built-in encodings subclass it. The public `Encoding` starts from the planes instead, and
    `custom.Custom` adapts it to this interface.

    Call `bound` before encoding. Several threads may then use the result at once.
    """

    name: ClassVar[str]
    game: ClassVar[str | None] = None  # the one game that it serves, if not all
    history_length: ClassVar[int] = HISTORY_LENGTH  # how many boards it looks at
    needs: tuple[str, ...] = ()  # the columns that its methods get as `needed`, as a batch has them
    users_code: Callable[[Tensor, Tensors], Tensor] | None = None  # that `from_planes` runs
    output: OutputSpec

    def bound(self, output: OutputSpec) -> Self:
        """Return a copy that is ready to encode for `output`, with its tables on that device."""
        result = copy.copy(self)
        result.output = output
        result.set_up()
        return result

    def set_up(self) -> None:  # noqa: B027
        """Make any tables that encoding needs. `bound` calls this once `self.output` is set."""

    @abstractmethod
    def shape(self, game: Game) -> tuple[int, ...]:
        """Return the shape of one sample's inputs."""

    @abstractmethod
    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        """Make the inputs (B, ...) from uint8 (B, 2, K·H·W) history bits and int64 (B,) sides.

        It must use only torch operations that never make the host wait for the device.
        """

    def on_host(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        """Do what `on_device` does, from NumPy arrays. Override it to use a Numba kernel."""
        return self.on_device(torch.from_numpy(history), torch.from_numpy(to_play), needed)

    def batches_on_host(
        self, history: np.ndarray, to_play: np.ndarray, needed: Tensors, size: int
    ) -> list[Tensor]:
        """Return `on_host` of every `size` samples. No two of the results may share memory."""
        batches = (slice(at, at + size) for at in range(0, len(history), size))
        return [self.on_host(history[b], to_play[b], rows_of(needed, b)) for b in batches]

    def from_planes(self, planes: Tensor, needed: Tensors) -> Tensor:
        """The last step for one batch, after all of our kernels: any encoding of the user's."""
        return self.users_code(planes, needed) if self.users_code else planes

    def extras(self, history: Tensor, to_play: Tensor) -> Tensors:
        """Return the tensors to add to `Batch.extras`. The arguments are those of `on_device`."""
        return {}

    def frames(self, game: Game) -> tuple[np.ndarray, np.ndarray]:
        """Return where the encoding wants each cell and each move, for Black and for White to move.

        Override it if the encoding turns the board. The history bits then arrive turned, and the
        labels and extras turn with them. The results are int (2, H·W) and (2, num_moves).
        """
        cells, moves = np.arange(game.num_cells), np.arange(game.num_moves)
        return np.stack([cells, cells]), np.stack([moves, moves])

    def orientations(self) -> Orientations:
        """Every way in which a sample is turned. With padding, each board's symmetries in turn."""
        frame = self.output.game
        each = [game.orientations_in(frame) for game in self.output.boards or (frame,)]
        cells, moves = (np.concatenate(maps, axis=1) for maps in zip(*each, strict=True))
        cell_frames, move_frames = self.frames(frame)
        side = np.arange(2)[:, None, None]
        cells, moves = frame.in_layers(cell_frames)[side, cells], move_frames[side, moves]
        return Orientations(cells.astype(np.int16, order="C"), moves.astype(np.int16, order="C"))


def rows_of(columns: Tensors, rows: slice) -> Tensors:
    return {name: values[rows] for name, values in columns.items()}
