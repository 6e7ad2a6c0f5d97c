"""What every encoding implements: history bits (see `dataset.layouts`) → a model's inputs."""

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


@dataclass(frozen=True)
class OutputSpec:
    """Which game the inputs are of, and where and in what form they are wanted."""

    game: Game
    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def constant(self, values: np.ndarray) -> Tensor:
        """A table on the device. Make these once: each is a copy that the host waits for."""
        return torch.tensor(values, device=self.device)

    def resolved(self) -> Self:
        """With "cuda" as the caller's current device, which other threads would not know."""
        if self.device.type == "cuda" and self.device.index is None:
            return replace(self, device=torch.device("cuda", torch.cuda.current_device()))
        return self


def checked_output(
    game: Game, device: torch.device | str | int, dtype: torch.dtype, channels_last: bool = False
) -> OutputSpec:
    check_choice("dtype", dtype, DTYPES)
    return OutputSpec(
        game, checked_device(device), dtype, check_bool("channels_last", channels_last)
    )


def checked_device(device: torch.device | str | int) -> torch.device:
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


class Encoder(ABC):
    """A way to show positions to a model. Once bound, several threads may use it at once."""

    name: ClassVar[str]
    game: ClassVar[str | None] = None  # the one game that it serves, if not all
    history_length: ClassVar[int] = HISTORY_LENGTH  # how many boards it looks at
    output: OutputSpec

    def bound(self, output: OutputSpec) -> Self:
        """A copy with its tables on the output's device."""
        result = copy.copy(self)
        result.output = output
        result.set_up()
        return result

    def set_up(self) -> None:  # noqa: B027
        """Make what `on_device` and `on_host` need."""

    @abstractmethod
    def shape(self, game: Game) -> tuple[int, ...]:
        """Of one sample's inputs."""

    @abstractmethod
    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        """uint8 (B, 2, N·N) and int64 (B,) → inputs, by torch operations that never synchronise."""

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        """The same on the CPU, where a Numba kernel may do better."""
        return self.on_device(torch.from_numpy(history), torch.from_numpy(to_play))

    def on_triton(self, history: Tensor, to_play: Tensor) -> Tensor:
        """The same where Triton can be used, and a kernel of its own may do better."""
        return self.on_device(history, to_play)

    def extras(self, history: Tensor, to_play: Tensor) -> dict[str, Tensor]:
        """What it adds to `Batch.extras`, from the same arguments as `on_device`."""
        return {}

    def move_frames(self, game: Game) -> np.ndarray:
        """int64 (2, num_moves): each move's number as the inputs show it, for Black and White."""
        return np.tile(np.arange(game.num_moves), (2, 1))
