"""`Encoding`: inputs of the user's own, made from the 17 planes."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from loader.encodings.planes import Planes
from loader.errors import UsageError
from loader.games import Game


class Encoding(ABC):
    """The base class for an encoding of your own. Give an instance as `encoding=`."""

    @abstractmethod
    def encode(self, planes: Tensor) -> Tensor:
        """(B, 17, N, N) planes, in the dtype and on the device that were asked for → (B, ...).

        The symmetry is applied already. Several threads may call this at once, and it is called
        with zeros on the CPU to learn its shape.
        """


class Custom(Planes):
    """An `Encoding` as the backends use it."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        self._encoding = encoding

    def shape(self, game: Game) -> tuple[int, ...]:
        return tuple(self.from_planes(torch.zeros(2, *super().shape(game), device="cpu")).shape[1:])

    def on_device(self, history: Tensor, to_play: Tensor) -> Tensor:
        return self.from_planes(super().on_device(history, to_play))

    def on_host(self, history: np.ndarray, to_play: np.ndarray) -> Tensor:
        return self.from_planes(super().on_host(history, to_play))

    def from_planes(self, planes: Tensor) -> Tensor:
        inputs = self._encoding.encode(planes)
        if not isinstance(inputs, Tensor) or inputs.shape[:1] != planes.shape[:1]:
            found = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
            raise UsageError(
                f"{type(self._encoding).__name__}.encode must return a tensor with a row for each "
                f"of the {len(planes)} samples, not {found}."
            )
        return inputs
