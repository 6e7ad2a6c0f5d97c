"""Makes everything in a batch except its inputs: the labels and the extras.

It gives each column the dtype and the name that a batch has, and turns its moves and cells to match
each sample's symmetry. Every backend uses it.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from loader.batching.batch import Batch
from loader.encodings.base import BackendEncoding, Tensors
from loader.errors import UsageError
from loader.table.observations import observed
from loader.table.positions import Arrays, Positions
from loader.table.schema import (
    FLAG,
    INPUTS,
    NO_LABEL,
    Column,
    ColumnTypes,
    Role,
    Turns,
    column,
    served_dtype,
    served_name,
)
from loader.table.turning import Turning, densified, entry_places

Values = TypeVar("Values", np.ndarray, Tensor)


@dataclass(frozen=True)
class Served:
    """A column as a batch holds it."""

    dtype: np.dtype  # bool, int64 or float32
    shape: tuple[int, ...]  # of one sample's value


def _is_large(described: Column) -> bool:
    """Whether it is served with a value for each move or cell, or as the inputs."""
    has_each = described.indexed_by or described.move_bits or described.turns is not Turns.NO
    return bool(has_each) or described.role is Role.INPUTS


class Assembler:
    """Turns the stored columns of samples into a batch's labels and extras.

    A backend that gathers on the host calls `finalise` once for many batches. For each batch it
    then calls `dense` or, to finish on a device, `sparse` and `tensors`. Every backend ends with
    `named`, `needed` and `batch`.

    Args:
        encoding: Already bound to a game and a device.
        types: The columns of the tables that the samples come from.
        turned: Whether samples are turned, so that a batch says how.

    Attributes:
        adds_symmetry: Whether a backend must add `symmetry` to the served columns.
        packed: The observations, if they are stored as bits.
    """

    def __init__(self, encoding: BackendEncoding, types: ColumnTypes, turned: bool = False) -> None:
        self.encoding, self.types = encoding, types
        output = encoding.output
        self.turning = Turning(encoding.orientations())
        self.served: dict[str, Served] = {}
        # For each column that is stored for some moves only, the column that says for which.
        self._sparse: dict[str, str] = {}
        for name, stored in types.items():
            described, shape = column(name), stored.shape
            if described.indexed_by:
                self._sparse[name] = described.indexed_by
                shape = (*types[column(described.indexed_by).sides].shape, output.game.num_moves)
            elif described.move_bits:
                shape = (output.game.num_moves,)
            if described.role is not Role.INTERNAL:
                self.served[name] = Served(served_dtype(name, stored.dtype), shape)

        self._large = {name: column(name) for name in self.served if _is_large(column(name))}
        self._names = {name: served_name(name) for name in self.served}
        seen = observed(types, output.game)
        self.packed = seen if seen and seen.is_packed else None
        if seen:
            self._names[seen.name] = INPUTS
        if self.packed:
            self.served[self.packed.name] = Served(np.dtype(np.bool_), self.packed.shape)
            self._turning_of_bits = self.turning.of_bits(self.packed)
        self.adds_symmetry = turned and "symmetry" not in self._names.values()
        if self.adds_symmetry:
            self._names["symmetry"] = "symmetry"
        self._is_mixture = len(output.boards) > 1
        if self._is_mixture:  # The `Orientations` have each board's symmetries in turn.
            self._own_symmetry = np.concatenate([range(len(g.cell_maps)) for g in output.boards])
            self._own_symmetry_tensor = output.constant(self._own_symmetry)
        self._labels = [name for name in self.served if column(name).role is Role.LABEL]
        no_extras = (*self._labels, "board_number", INPUTS)
        self._extras = [name for name in self._names.values() if name not in no_extras]
        if output.boards:
            self._extras.append("on_board")
        self._has_on_board = bool(output.boards) or "on_board" in encoding.needs
        if self._has_on_board:
            self._on_board = output.on_board()
            self._on_board_tensor = output.constant(self._on_board)
        for name in encoding.needs:
            if not {name, name.removeprefix(FLAG)} & {*self._names.values(), "on_board"}:
                raise UsageError(
                    f"The encoding needs {name!r}, but the data has no such extra. It has: "
                    f"{', '.join(self._extras) or 'none'}."
                )

    def finalise(self, samples: Positions) -> Positions:
        """Cast the samples' columns to a batch's dtypes, and renumber their moves by symmetry.

        Columns with a value for each move or cell would be large, so they stay in their stored form
        until `dense` or `sparse` is called for one batch.
        """
        columns = {}
        for name, served in self.served.items():
            described = column(name)
            if described.holds_moves:
                columns[name] = self.turning.moves(samples, name, samples.scratch["symmetry"])
            elif name not in self._large:
                values = samples.columns[name].astype(served.dtype, copy=False)
                is_constant = values.ndim == 0
                columns[name] = np.full(len(samples), values) if is_constant else values
        if self.adds_symmetry:
            columns["symmetry"] = samples.scratch["symmetry"].astype(np.int64)
        return samples.with_columns(**columns)

    def dense(self, samples: Positions) -> Arrays:
        """Return every served column as a (B, ...) array, for one batch of finalised samples."""
        arrays, symmetry = self._arrays(samples), samples.scratch["symmetry"]
        move_maps = self.turning.maps.moves
        for name in self._sparse:
            arrays[name] = densified(samples, name, move_maps, symmetry, self.served[name].dtype)
        return arrays

    def sparse(self, samples: Positions) -> Arrays:
        """Like `dense`, but leave sparse columns as entries, so that no zeros go to a device.

        Each entry's move is replaced by its index in the flattened result.
        """
        arrays = self._arrays(samples)
        for name, moves in self._sparse.items():
            served, (rows, steps) = self.served[name], entry_places(samples, moves)
            turned = self.turning.moves(samples, moves, samples.scratch["symmetry"])
            firsts = rows * math.prod(served.shape) + steps.astype(np.int64) * served.shape[-1]
            arrays[moves] = firsts + turned
            arrays[name] = (samples[name] * column(name).scale).astype(served.dtype)
        return arrays

    def tensors(self, arrays: Tensors) -> Tensors:
        """Return every served column as a (B, ...) tensor, from `sparse`'s result on a device."""
        tensors = {name: arrays[name] for name in self._names}
        for name, moves in self._sparse.items():
            dense = arrays[name].new_zeros(len(arrays["move"]), *self.served[name].shape)
            # Not `put_`, which MPS lacks, and which CUDA refuses in deterministic mode.
            dense.view(-1).index_add_(0, arrays[moves], arrays[name])
            tensors[name] = dense
        return tensors

    def _arrays(self, samples: Positions) -> Arrays:
        """Return the served columns, with those that have a bit or a value for each item turned."""
        arrays = {name: samples.columns[name] for name in self._names}
        to_play, symmetry = samples["to_play"], samples.scratch["symmetry"]
        for name, described in self._large.items():
            values, served = arrays[name], self.served[name]
            if described.move_bits:
                arrays[name] = self.turning.flags(values, to_play, symmetry)
            elif described.turns is not Turns.NO:
                turns = described.turns
                arrays[name] = self.turning.items(values, turns, to_play, symmetry, served.dtype)
            elif self.packed and name == self.packed.name:
                flags = self._turning_of_bits.flags(values, to_play, symmetry)
                arrays[name] = flags.reshape(-1, *served.shape)
            elif described.role is Role.INPUTS:
                arrays[name] = values.astype(served.dtype, copy=False)
        return arrays

    def named(self, columns: dict[str, Values]) -> dict[str, Values]:
        """The served columns by the names that users know, with `on_board` if that is wanted.

        An absent label becomes NO_LABEL only here, once no kernel will take it for a move.
        """
        named = {name: columns[stored] for stored, name in self._names.items()}
        if "has_move" in named:
            where: Any = torch.where if isinstance(named["move"], Tensor) else np.where
            named["move"] = where(named["has_move"], named["move"], NO_LABEL)
        if self.adds_symmetry and self._is_mixture:
            is_tensor = isinstance(named["symmetry"], Tensor)
            own: Any = self._own_symmetry_tensor if is_tensor else self._own_symmetry
            named["symmetry"] = own[named["symmetry"]]
        if self._has_on_board:
            numbers = named["board_number"] if "board_number" in named else 0 * named["move"]
            table: Any = self._on_board_tensor if isinstance(numbers, Tensor) else self._on_board
            named["on_board"] = table[numbers]
        return named

    def needed(self, named: dict[str, Values]) -> Tensors:
        """What the encoding needs. Where every sample has an extra, there is no flag to give."""
        needed = {}
        for name in self.encoding.needs:
            values: Any = named.get(name, named["to_play"])
            values = values if name in named else values != 0
            needed[name] = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return needed

    def batch(
        self, inputs: Tensor, named: Tensors, index: Tensor, mask: Tensor, history: Tensor | None
    ) -> Batch:
        """Put a `Batch` together from its inputs and its `named` columns.

        `history` is the history bits, from which the encoding may make extras of its own. It may be
        None for planes, which have no such extras.
        """
        extras = {name: named[name] for name in self._extras}
        if history is not None:
            extras |= self.encoding.extras(history, named["to_play"])
        labels = {name: named[name] for name in self._labels}
        return Batch(inputs=inputs, index=index, mask=mask, extras=extras, **labels)
