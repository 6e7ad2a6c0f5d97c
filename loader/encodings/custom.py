"""`Encoding`: inputs of the user's own, made from the 17 planes."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from loader.encodings.planes import Planes
from loader.errors import UsageError
from loader.games import Game


class Encoding(ABC):
    """The base class for an encoding of your own, which makes a model's inputs from the 17 planes.

    Subclass it, implement `encode`, and pass an instance as `encoding=` to `Feed`, `Dataset` or
    `encode_moves`. The base class has no arguments and no attributes.

    Example:
        >>> class PresentBoard(loader.Encoding):
        ...     def encode(self, planes):
        ...         return planes[:, :2]
        >>> loader.Feed("data/shards", 256, encoding=PresentBoard()).input_shape
        (2, 15, 15)
    """

    @abstractmethod
    def encode(self, planes: Tensor) -> Tensor:
        """Make a batch's inputs from its planes.

        Several threads may call this at once. It is also called with zeros on the CPU to learn the
        shape of its result, so create any constant tensors on `planes.device`.

        Args:
            planes: (B, 17, N, N), in the feed's dtype and on its device, with the symmetry applied.

        Returns:
            The inputs, of any dtype and of shape (B, ...).
        """


class Custom(Planes):
    """Adapts a user's `Encoding` to the backends: it makes the planes, then calls `encode`."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        self._encoding = encoding

    def shape(self, game: Game) -> tuple[int, ...]:
        planes = torch.zeros(2, *super().shape(game), device="cpu")
        return tuple(self.from_planes(planes).shape[1:])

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
