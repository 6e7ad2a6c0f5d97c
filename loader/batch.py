"""`Batch`: what a feed yields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree

from loader.errors import AbsentError, OutOfRangeError, UsageError

_SEARCH = "Write the games with Writer.add_game({}=...), or convert self-play files that have one."


class _Extra:
    """Reads the extra of its name. Unlike a property, it lets a program set its own attribute."""

    def __init__(self, remedy: str = "", default: Callable[[Batch], Tensor] | None = None) -> None:
        self._remedy, self._default = remedy, default

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: Batch | None, _owner: type | None = None) -> Tensor:
        if batch is None:
            return self  # type: ignore[return-value]
        if self._name in batch.extras:
            return batch.extras[self._name]
        if self._default:
            return self._default(batch)
        raise AbsentError(f"This batch has no {self._name}. {self._remedy}")


@dataclass(kw_only=True, eq=False, repr=False)
class Batch:
    """B samples on one device. It never changes while you hold it or any view of its tensors.

    `batch[rows]` takes a slice, a mask or indices, and gives a batch of those samples.
    """

    inputs: Tensor  # (B, 17, N, N) for planes; see `Feed.input_shape`
    move: Tensor  # int64 (B,): the label, in the frame of `inputs`
    to_play: Tensor  # int64 (B,): 1 Black, −1 White
    outcome: Tensor  # float32 (B,): for the side to move, 1 a win, −1 a loss, 0 a draw or unknown
    has_outcome: Tensor  # bool (B,)
    mask: Tensor  # bool (B,): False for the repeats that fill up an epoch's last step
    index: Tensor  # int64 (B,): the position's number in its split
    extras: dict[str, Tensor] = field(default_factory=dict)  # each (B, ...)

    policy = _Extra(_SEARCH.format("policy"))  # float32 (B, num_moves), summing to 1
    value = _Extra(_SEARCH.format("value"))  # float32 (B,): the search's, for the side to move
    has_value = _Extra(_SEARCH.format("value"))  # bool (B,)
    weight = _Extra(default=lambda batch: torch.ones_like(batch.outcome))  # float32 (B,)
    legal = _Extra("Make the Feed or the Dataset with legal=True.")  # bool (B, num_moves)
    dataset = _Extra("Only a mixture has: Feed({path: weight, ...}).")  # int64 (B,)

    # If it could be iterated or had a length, frameworks would take it for a list of samples.
    __iter__: ClassVar[None] = None

    def __getitem__(self, rows: Any) -> Batch:
        if isinstance(rows, str | tuple) or rows is None:
            raise UsageError(
                f"A batch takes a slice, a mask or indices, not {rows!r:.60}. "
                "Its tensors are attributes, such as batch.inputs."
            )
        try:
            if not isinstance(rows, slice):
                rows = torch.as_tensor(rows).reshape(-1)  # One index gives a batch of one.
                rows = rows if len(rows) else rows.long()
            return self._map(lambda tensor: tensor[rows])
        except IndexError as error:
            raise OutOfRangeError(f"This batch has {len(self.move)} samples: {error}") from None

    def __repr__(self) -> str:
        def described(tensors: dict[str, Any]) -> str:
            return ", ".join(
                name + (f" {tuple(value.shape)}" if getattr(value, "ndim", 0) > 1 else "")
                for name, value in tensors.items()
            )

        labels = {name: getattr(self, name) for name in _TENSORS[1:]}
        if not isinstance(inputs := self.inputs, Tensor):  # A map over a pytree may give anything.
            return f"Batch({vars(self)})"
        return (
            f"Batch on {inputs.device}\n"
            f"  inputs  {str(inputs.dtype).removeprefix('torch.')} {tuple(inputs.shape)}\n"
            f"  labels  {described(labels)}\n"
            f"  extras  {described(self.extras) or 'none'}"
        )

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


_FIELDS = [each.name for each in fields(Batch)]
_TENSORS = _FIELDS[:-1]

_pytree.register_pytree_node(
    Batch,
    lambda batch: ([getattr(batch, name) for name in _FIELDS], None),
    lambda values, _: Batch(**dict(zip(_FIELDS, values, strict=True))),
    serialized_type_name="loader.Batch",
    flatten_with_keys_fn=lambda batch: (
        [(_pytree.GetAttrKey(name), getattr(batch, name)) for name in _FIELDS],
        None,
    ),
)
