"""`Batch`: what a feed yields."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree

from loader.errors import AbsentError, OutOfRangeError, UsageError

_SEARCH = "Write the games with Writer.add_game({}=...), or convert self-play files that have one."
# The extras that any game may have, each with the way to get it. A weight is never absent.
_REMEDIES = {
    "policy": _SEARCH.format("policy"),
    "value": _SEARCH.format("value"),
    "has_value": _SEARCH.format("value"),
    "legal": "Make the Feed or the Dataset with legal=True.",
    "symmetry": "Only samples that are turned have one, as with augment=True.",
    "dataset": "Only a mixture has: Feed({path: weight, ...}).",
}


@dataclass(init=False, kw_only=True, eq=False, repr=False)
class Batch:
    """B samples on one device, as `Feed`, `Dataset` and `collate` return them.

    A batch never changes while you hold it, or any view of its tensors. `batch[rows]` selects
    samples by a slice, a mask or indices. Assigning a tensor (B, ...) to `batch.weight`, or to a
    name of your own, stores it in `extras`, so it is sliced and moved with the rest.

    Attributes:
        inputs: The model's inputs. By default these are float32 planes (B, 17, N, N).
        move: int64 (B,). The label: the move that was played, under the same symmetry as `inputs`.
            It is −100, which `cross_entropy` ignores, for a position that has no label.
        to_play: int64 (B,). 1 for Black, −1 for White.
        outcome: float32 (B,). For the side to move: 1 a win, −1 a loss, 0 a draw or unknown.
        has_outcome: bool (B,). Whether the outcome is known.
        mask: bool (B,). False for the repeats that fill up a last step, as with `pad_last`.
        index: int64 (B,). The position's number in its split.
        extras: Further tensors (B, ...) by name. Each is an attribute too, as those below are. If
            one of those is absent, reading it raises an error that says how to get it.
        policy: float32 (B, num_moves). The search's probabilities, which sum to 1.
        value: float32 (B,). The search's value for the side to move.
        has_value: bool (B,). Whether the value is known.
        weight: float32 (B,). The sample's weight in a loss: 1 by default, and 0 for a repeat.
        legal: bool (B, num_moves). The legal moves, with `legal=True`.
        dataset: int64 (B,). Which dataset of a mixture the sample is from.
        symmetry: int64 (B,). If samples are turned, by which symmetry. 0 is the identity.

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
    extras: dict[str, Tensor]

    # If it could be iterated or had a length, frameworks would take it for a list of samples.
    __iter__: ClassVar[None] = None

    def __init__(
        self,
        *,
        inputs: Tensor,
        move: Tensor,
        to_play: Tensor,
        outcome: Tensor,
        has_outcome: Tensor,
        mask: Tensor,
        index: Tensor,
        extras: dict[str, Tensor] | None = None,
    ) -> None:
        # A dataclass's own would call `__setattr__` for each field, which slows small batches.
        self.__dict__.update(
            inputs=inputs,
            move=move,
            to_play=to_play,
            outcome=outcome,
            has_outcome=has_outcome,
            mask=mask,
            index=index,
            extras={} if extras is None else extras,
        )

    def __getattr__(self, name: str) -> Tensor:
        if name == "extras":  # Pickle and copy look for hooks before they fill a batch.
            raise AttributeError(name)
        if name in self.extras:
            return self.extras[name]
        if name == "weight":
            return self.mask.to(self.outcome.dtype)
        remedy = _REMEDIES.get(name) or f"Its extras are: {', '.join(self.extras) or 'none'}."
        raise AbsentError(f"This batch has no {name}. {remedy}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS:
            object.__setattr__(self, name, value)
            return
        if hasattr(Batch, name):
            raise UsageError(f"batch.{name} is part of every batch. Choose another name.")
        if not isinstance(value, Tensor) or value.shape[:1] != self.move.shape[:1]:
            is_tensor = isinstance(value, Tensor)
            found = f"shape {tuple(value.shape)}" if is_tensor else f"type {type(value).__name__}"
            raise UsageError(
                f"batch.{name} is sliced and moved with the batch, so it must be a tensor with a "
                f"row for each of the {len(self.move)} samples, not a value of {found}. Keep "
                "anything else beside the batch."
            )
        # A new dict, since a copy of this batch may share the old one.
        self.extras = {**self.extras, name: value}

    def __delattr__(self, name: str) -> None:
        if name in self.extras:
            self.extras = {other: each for other, each in self.extras.items() if other != name}
        else:
            object.__delattr__(self, name)

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self.extras, "weight"})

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
