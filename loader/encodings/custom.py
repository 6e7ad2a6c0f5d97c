"""`Encoding`: inputs of the user's own, made from the planes and any extras."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from loader.encodings.base import Tensors, rows_of
from loader.encodings.planes import Planes
from loader.errors import UsageError


class Encoding(ABC):
    """The base class for an encoding of your own, which makes a model's inputs from the planes.

    Subclass it, implement `encode`, and pass an instance as `encoding=` to `Feed`, or to any
    other way to a batch. The base class has no arguments.

    Attributes:
        needs: The names of the extras that `encode` gets too, as keywords. Set it in your class.

    Example:
        >>> class PresentBoard(loader.Encoding):
        ...     def encode(self, planes):
        ...         return planes[:, :2]
        >>> loader.Feed("data/shards", 256, encoding=PresentBoard()).input_shape
        (2, 15, 15)
    """

    needs: Sequence[str] = ()

    @abstractmethod
    def encode(self, planes: Tensor) -> Tensor:
        """Make a batch's inputs from its planes. Add a parameter for each name in `needs`.

        Several threads may call this at once. It is also called with zeros on the CPU to learn the
        shape of its result, so create any constant tensors on `planes.device`. Do not change what
        it needs in place, since the batch has the same tensors.

        Args:
            planes: (B, 17, H, W), in the feed's dtype and on its device, with the symmetry applied.
                For a dataset of observations, it is those.

        Returns:
            The inputs, of any dtype and of shape (B, ...).
        """


class Custom(Planes):
    """Adapts a user's `Encoding` to the backends: it makes the planes, then calls `encode`."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        needs = encoding.needs
        if isinstance(needs, str):
            raise UsageError(f"{type(encoding).__name__}.needs must be a tuple: ({needs!r},).")
        self.needs = tuple(needs)
        self.users_code = functools.partial(_encoded, encoding, self.needs)

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        return self.from_planes(super().on_device(history, to_play, needed), needed)

    def batches_on_host(
        self, history: np.ndarray, to_play: np.ndarray, needed: Tensors, size: int
    ) -> list[Tensor]:
        return [
            self.from_planes(planes, rows_of(needed, slice(number * size, (number + 1) * size)))
            for number, planes in enumerate(super().batches_on_host(history, to_play, needed, size))
        ]


def _encoded(encoding: Encoding, needs: tuple[str, ...], planes: Tensor, needed: Tensors) -> Tensor:
    inputs = encoding.encode(planes, **{name: needed[name] for name in needs})
    if not isinstance(inputs, Tensor) or inputs.shape[:1] != planes.shape[:1]:
        found = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
        raise UsageError(
            f"{type(encoding).__name__}.encode must return a tensor with a row for each "
            f"of the {len(planes)} samples, not {found}."
        )
    return inputs
