"""What every encoding implements: trails (see `loader.layouts`) → a model's inputs."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.errors import UsageError, one_of, switch
from loader.games import Game
from loader.positions import BOARDS

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.bool)


@dataclass(frozen=True)
class Target:
    """What the inputs are made for."""

    game: Game
    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def constant(self, values: np.ndarray) -> Tensor:
        """A table on the device. Make these once: each is a copy that the host waits for."""
        return torch.tensor(values, device=self.device)

    def resolved(self) -> "Target":
        """With "cuda" as the caller's current device, which other threads would not know."""
        if self.device.type == "cuda" and self.device.index is None:
            return replace(self, device=torch.device("cuda", torch.cuda.current_device()))
        return self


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


def checked_target(
    game: Game,
    device: torch.device | str | int,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Target:
    one_of("dtype", dtype, DTYPES)
    return Target(game, checked_device(device), dtype, switch("channels_last", channels_last))


class Encoding(ABC):
    """A way to show positions to a model. Once bound, several threads may use it at once."""

    game: ClassVar[str | None] = None  # the one game that it serves, if not all
    boards: ClassVar[int] = BOARDS  # how many it looks at
    target: Target

    def bound(self, target: Target) -> Self:
        """A copy with its tables on the target's device."""
        result = copy.copy(self)
        result.target = target
        result.set_up()
        return result

    def set_up(self) -> None:  # noqa: B027
        """Make what `on_device` and `on_host` need."""

    @abstractmethod
    def shape(self, game: Game) -> tuple[int, ...]:
        """Of one sample's inputs."""

    @abstractmethod
    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        """uint8 (B, 2, N·N) and int64 (B,) → inputs, by torch operations that never synchronise."""

    def on_host(self, trails: np.ndarray, to_play: np.ndarray) -> Tensor:
        """The same on the CPU, where a kernel may do better."""
        return self.on_device(torch.from_numpy(trails), torch.from_numpy(to_play))

    def complete(self, batch: Batch, trails: Tensor) -> Batch:
        """Add extras, or bring the label into the frame of the inputs."""
        return batch
