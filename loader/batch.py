"""`Batch`: what a feed yields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from loader.errors import UsageError


@dataclass(kw_only=True, eq=False)
class Batch:
    """B samples on one device. It never changes while you hold it or any view of its tensors."""

    inputs: Tensor  # (B, 17, N, N) for planes; see `Feed.input_shape`
    move: Tensor  # int64 (B,): the label, in the frame of `inputs`
    to_play: Tensor  # int64 (B,): 1 Black, −1 White
    outcome: Tensor  # float32 (B,): for the side to move, 1 a win, −1 a loss, 0 a draw or unknown
    has_outcome: Tensor  # bool (B,)
    mask: Tensor  # bool (B,): False for the repeats that fill up an epoch's last step
    index: Tensor  # int64 (B,): the position's number in its split
    extras: dict[str, Tensor] = field(default_factory=dict)  # each (B, ...)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """The batch on another device. Dtypes stay, since casting labels would corrupt them."""
        if isinstance(device, torch.dtype):
            raise UsageError("Batch.to takes a device. For another dtype, use Feed(dtype=...).")
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        tensors = {name: change(value) for name, value in vars(self).items() if name != "extras"}
        return Batch(**tensors, extras={name: change(v) for name, v in self.extras.items()})
