"""Everything in a batch but its inputs: the labels and extras, their dtypes, and how they turn.

`Feed` and `collate` come through here on every backend.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.compiled import kernel
from loader.dataset.schema import ColumnTypes, Role, column, served_dtype
from loader.dataset.table import Arrays, Positions
from loader.encodings.base import Encoding
from loader.games import WHITE

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Served:
    """A column as a batch holds it."""

    dtype: np.dtype  # bool, int64 or float32
    shape: tuple[int, ...]  # of one sample's value


class Assembler:
    """Makes batches of tables with the given column types, for a bound encoding."""

    def __init__(self, encoding: Encoding, types: ColumnTypes) -> None:
        self.encoding, self.types = encoding, types
        game = encoding.output.game
        # int64 (2, symmetries, num_moves): a move's number in a batch, for Black and for White.
        self.move_maps = np.ascontiguousarray(encoding.move_frames(game)[:, game.move_maps])
        self.served = {
            name: Served(
                served_dtype(name, held.dtype),
                (game.num_moves,) if column(name).indexed_by else held.shape,
            )
            for name, held in types.items()
            if column(name).role is not Role.INTERNAL
        }
        self._extras = [name for name in self.served if column(name).role is Role.EXTRA]
        self._labels = [name for name in self.served if column(name).role is Role.LABEL]

    def finalise(self, samples: Positions) -> Positions:
        """Give gathered samples' columns the dtypes and the moves that a batch has."""
        columns = {
            name: samples.columns[name].astype(served.dtype, copy=False)
            for name, served in self.served.items()
            if not column(name).holds_moves
        }
        columns = {k: v if v.ndim else np.full(len(samples), v) for k, v in columns.items()}
        for name, moves in samples.columns.items():
            if column(name).holds_moves:
                frame = [columns["to_play"], samples.scratch["symmetry"]]
                if lengths := column(name).lengths:
                    frame = [values.repeat(samples[lengths]) for values in frame]
                columns[name] = _turned(moves, *frame, self.move_maps)
        return samples.with_columns(**columns)

    def arrays(self, samples: Positions) -> Arrays:
        """What `tensors` needs of one batch of finalised samples. Sparse columns stay sparse."""
        arrays = {name: samples.columns[name] for name in self.served}
        for name in self.served:
            if (moves := column(name).indexed_by) and (lengths := column(name).lengths):
                owners = np.repeat(np.arange(len(samples)), samples[lengths])
                arrays[moves] = owners * self.move_maps.shape[2] + samples[moves]
        return arrays

    def tensors(self, arrays: Tensors) -> Tensors:
        """The served columns, from what `arrays` gave, once that is on the device."""
        tensors = {name: arrays[name] for name in self.served}
        for name, served in self.served.items():
            if moves := column(name).indexed_by:
                dense = arrays[name].new_zeros(len(arrays["move"]), *served.shape)
                tensors[name] = dense.put_(arrays[moves], arrays[name], accumulate=True)
        return tensors

    def batch(
        self, inputs: Tensor, columns: Tensors, index: Tensor, mask: Tensor, history: Tensor | None
    ) -> Batch:
        """`history` is the history bits, which a kernel that writes planes itself does not keep."""
        extras = {name: columns[name] for name in self._extras}
        if history is not None:
            extras |= self.encoding.extras(history, columns["to_play"])
        labels = {name: columns[name] for name in self._labels}
        return Batch(inputs=inputs, index=index, mask=mask, extras=extras, **labels)


@kernel
def _turned(
    moves: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    turned = np.empty(len(moves), np.int64)
    for i in range(len(moves)):
        turned[i] = move_maps[np.uint8(to_play[i] == WHITE), symmetry[i], moves[i]]
    return turned


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
