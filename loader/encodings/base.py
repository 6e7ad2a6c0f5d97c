"""`BackendEncoding`: the interface through which backends turn positions into a model's inputs.

Every encoding starts from *history bits*, which are uint8 (B, 2, N·N) with the symmetry already
applied. Bit t of a byte says that the mover (0) or the opponent (1) had a stone on that cell t
moves ago.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from loader.dataset.schema import HISTORY_LENGTH
from loader.errors import UsageError, check_bool, check_choice
from loader.games import Game

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.bool)
SPARE_ROWS = 64  # see `BackendEncoding.on_triton`


def row_bytes(area: int) -> int:
    """How many bytes hold a sample's history bits and its side to move, in whole 64-bit words."""
    return 8 * (2 * area // 8 + 1)


@dataclass(frozen=True)
class OutputSpec:
    """Which game the inputs are of, and where and in what form they are wanted."""

    game: Game
    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def constant(self, values: np.ndarray) -> Tensor:
        """Copy a table to the device. The host waits for the copy, so do it only once."""
        return torch.tensor(values, device=self.device)

    def resolved(self) -> Self:
        """Return a spec in which a plain "cuda" has the index of the caller's current device.

        Other threads have a current device of their own, so they need the index.
        """
        if self.device.type == "cuda" and self.device.index is None:
            return replace(self, device=torch.device("cuda", torch.cuda.current_device()))
        return self


def checked_output(
    game: Game, device: torch.device | str | int, dtype: torch.dtype, channels_last: bool = False
) -> OutputSpec:
    """Make an `OutputSpec` from a user's arguments, or raise a `UsageError`."""
    check_choice("dtype", dtype, DTYPES)
    return OutputSpec(
        game, checked_device(device), dtype, check_bool("channels_last", channels_last)
    )


def checked_device(device: torch.device | str | int) -> torch.device:
    """Return the device that a user named, or raise a `UsageError` if there is no such device."""
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device. Use 'cpu', 'cuda' or the like.") from error
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device is {checked}, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or check the driver and the torch build."
        )
    return checked


class BackendEncoding(ABC):
    """An encoding in the form that backends run: it makes inputs straight from history bits.

    The built-in encodings subclass it. The public `Encoding` starts from the 17 planes instead, and
    `custom.Custom` adapts it to this interface.

    Call `bound` before encoding. Several threads may then use the result at once.
    """

    name: ClassVar[str]
    game: ClassVar[str | None] = None  # the one game that it serves, if not all
    history_length: ClassVar[int] = HISTORY_LENGTH  # how many boards it looks at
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
    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        """Make the inputs (B, ...) from uint8 (B, 2, N·N) history bits and int64 (B,) sides.

        It must use only torch operations that never make the host wait for the device.
        """

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        """Do what `on_device` does, from NumPy arrays. Override it to use a Numba kernel."""
        return self.on_device(torch.from_numpy(history), torch.from_numpy(to_play))

    def batches_on_host(self, history: np.ndarray, to_play: np.ndarray, size: int) -> list[Tensor]:
        """Return `on_host` of every `size` samples. No two of the results may share memory."""
        starts = range(0, len(history), size)
        return [self.on_host(history[at : at + size], to_play[at : at + size]) for at in starts]

    def on_triton(self, rows: Tensor, to_play: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return `on_device` and `extras`, for the Triton backend. Override it to use a kernel.

        Args:
            rows: uint8 (B + SPARE_ROWS or more, `row_bytes`). Each of the first B has a sample's
                history bits, and then a byte that is 1 if Black is to move. The others may be read,
                and mean nothing.
            to_play: int64 (B,). The samples may be those of several batches.
        """
        area = self.output.game.num_cells
        history = rows[: len(to_play), : 2 * area].contiguous().view(-1, 2, area)
        return self.on_device(history, to_play), self.extras(history, to_play)

    def extras(self, history: Tensor, to_play: Tensor) -> dict[str, Tensor]:
        """Return the tensors to add to `Batch.extras`. The arguments are those of `on_device`."""
        return {}

    def move_frames(self, game: Game) -> np.ndarray:
        """Return int64 (2, num_moves): each move's number in a batch, for Black and for White.

        Override it if the encoding turns the board for one side, so that moves are turned too.
        """
        return np.tile(np.arange(game.num_moves), (2, 1))
