"""`Batch`: what a feed yields."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree

from loader.errors import AbsentError, OutOfRangeError, UsageError

_SEARCH = "Write the games with Writer.add_game({}=...), or convert self-play files that have one."


class _Extra:
    """A descriptor that makes `batch.NAME` read `batch.extras["NAME"]`.

    It is not a property, because a property would stop a program from assigning to `batch.NAME`.

    Args:
        remedy: Advice for the error that is raised if the batch has no such extra.
        default: Makes the value for a batch that has no such extra, in place of that error.
    """

    def __init__(self, remedy: str = "", default: Callable[[Batch], Tensor] | None = None) -> None:
        self._remedy = remedy
        self._default = default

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
    """B samples on one device, as `Feed`, `Dataset` and `collate` return them.

    A batch never changes while you hold it, or any view of its tensors. `batch[rows]` selects
    samples by a slice, a mask or indices.

    Attributes:
        inputs: The model's inputs. By default these are float32 planes (B, 17, N, N).
        move: int64 (B,). The label: the move that was played, under the same symmetry as `inputs`.
        to_play: int64 (B,). 1 for Black, −1 for White.
        outcome: float32 (B,). For the side to move: 1 a win, −1 a loss, 0 a draw or unknown.
        has_outcome: bool (B,). Whether the outcome is known.
        mask: bool (B,). False for the repeated positions that pad an epoch's last step.
        index: int64 (B,). The position's number in its split.
        extras: Further tensors (B, ...) by name. The attributes below read from this dict. If one
            is absent, reading it raises an error that says how to get it.
        policy: float32 (B, num_moves). The search's probabilities, which sum to 1.
        value: float32 (B,). The search's value for the side to move.
        has_value: bool (B,). Whether the value is known.
        weight: float32 (B,). The sample's weight in a loss. It is 1 if the data has no weights.
        legal: bool (B, num_moves). The legal moves, with `legal=True`.
        dataset: int64 (B,). Which dataset of a mixture the sample is from.

    Example:
        >>> batch = next(iter(loader.Feed("data/shards", 256)))
        >>> batch.inputs.shape, batch.move.shape
        (torch.Size([256, 17, 15, 15]), torch.Size([256]))
        >>> batch[:10].move.shape
        torch.Size([10])
    """

    inputs: Tensor
    move: Tensor
    to_play: Tensor
    outcome: Tensor
    has_outcome: Tensor
    mask: Tensor
    index: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)

    policy = _Extra(_SEARCH.format("policy"))
    value = _Extra(_SEARCH.format("value"))
    has_value = _Extra(_SEARCH.format("value"))
    weight = _Extra(default=lambda batch: torch.ones_like(batch.outcome))
    legal = _Extra("Make the Feed or the Dataset with legal=True.")
    dataset = _Extra("Only a mixture has: Feed({path: weight, ...}).")

    # If it could be iterated or had a length, frameworks would take it for a list of samples.
    __iter__: ClassVar[None] = None

    def __getitem__(self, rows: Any) -> Batch:
        """Select some of the samples.

        Args:
            rows: A slice, a bool mask (B,), a sequence of indices, or one index.

        Returns:
            A batch of those samples. One index gives a batch of one.
        """
        if isinstance(rows, str | tuple) or rows is None:
            raise UsageError(
                f"A batch takes a slice, a mask or indices, not {rows!r:.60}. "
                "Its tensors are attributes, such as batch.inputs."
            )
        try:
            if not isinstance(rows, slice):
                rows = torch.as_tensor(rows).reshape(-1)
                if len(rows) == 0:  # An empty list becomes float32, which cannot index.
                    rows = rows.long()
            return self._map(lambda tensor: tensor[rows])
        except IndexError as error:
            raise OutOfRangeError(f"This batch has {len(self.move)} samples: {error}") from None

    def __repr__(self) -> str:
        inputs = self.inputs
        if not isinstance(inputs, Tensor):  # A map over a pytree may give anything.
            return f"Batch({vars(self)})"
        labels = {name: getattr(self, name) for name in _FIELDS if name not in ("inputs", "extras")}
        return (
            f"Batch on {inputs.device}\n"
            f"  inputs  {str(inputs.dtype).removeprefix('torch.')} {tuple(inputs.shape)}\n"
            f"  labels  {_listed(labels)}\n"
            f"  extras  {_listed(self.extras) or 'none'}"
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """Move the batch to another device.

        Unlike `Tensor.to`, it takes no dtype, since casting the labels would corrupt them.

        Args:
            device: Where to move every tensor.
            non_blocking: As for `Tensor.to`.

        Returns:
            A new batch on that device.
        """
        if isinstance(device, torch.dtype):
            raise UsageError("Batch.to takes a device. For another dtype, use Feed(dtype=...).")
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """Copy the batch to pinned memory, from which a copy to a GPU can be asynchronous.

        Returns:
            A new batch whose tensors are pinned.
        """
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        tensors = {name: change(value) for name, value in vars(self).items() if name != "extras"}
        return Batch(**tensors, extras={name: change(v) for name, v in self.extras.items()})


_FIELDS = [each.name for each in fields(Batch)]


def _listed(tensors: dict[str, Any]) -> str:
    """Join the names, each with its shape if it has more than one dimension."""
    return ", ".join(
        f"{name} {tuple(value.shape)}" if getattr(value, "ndim", 0) > 1 else name
        for name, value in tensors.items()
    )


# As a pytree, a batch can pass through torch.compile and through frameworks that map over tensors.
# The None beside the values is the pytree's context, of which a batch needs none.
def _flatten(batch: Batch) -> tuple[list[Any], None]:
    return [getattr(batch, name) for name in _FIELDS], None


def _flatten_with_keys(batch: Batch) -> tuple[list[tuple[Any, Any]], None]:
    return [(_pytree.GetAttrKey(name), getattr(batch, name)) for name in _FIELDS], None


def _unflatten(values: Iterable[Any], _context: None) -> Batch:
    return Batch(**dict(zip(_FIELDS, values, strict=True)))


_pytree.register_pytree_node(
    Batch,
    _flatten,
    _unflatten,
    serialized_type_name="loader.Batch",
    flatten_with_keys_fn=_flatten_with_keys,
)
