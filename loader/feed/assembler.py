"""Everything in a batch but its inputs: the labels and extras, their dtypes, and how they turn.

`Feed` and `collate` come through here on every backend.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.batch import Batch
from loader.compiled import count_bits, kernel, lowest_bit
from loader.dataset.schema import ColumnTypes, Role, column, served_dtype
from loader.dataset.table import Arrays, Positions
from loader.encodings.base import Encoder
from loader.games import WHITE

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Served:
    """A column as a batch holds it."""

    dtype: np.dtype  # bool, int64 or float32
    shape: tuple[int, ...]  # of one sample's value


class Assembler:
    """Makes batches of tables with the given column types, for a bound encoding."""

    def __init__(self, encoding: Encoder, types: ColumnTypes) -> None:
        self.encoding, self.types = encoding, types
        game = encoding.output.game
        # int64 (2, symmetries, num_moves): a move's number in a batch, for Black and for White.
        self.move_maps = np.ascontiguousarray(encoding.move_frames(game)[:, game.move_maps])
        self.served = {
            name: Served(
                served_dtype(name, held.dtype),
                (game.num_moves,) if _is_by_move(name) else held.shape,
            )
            for name, held in types.items()
            if column(name).role is not Role.INTERNAL
        }
        self._extras = [name for name in self.served if column(name).role is Role.EXTRA]
        self._labels = [name for name in self.served if column(name).role is Role.LABEL]
        self._bits = [name for name in self.served if column(name).move_bits]
        self._sparse = [
            (name, moves, lengths)
            for name in self.served
            if (moves := column(name).indexed_by) and (lengths := column(name).lengths)
        ]

    def finalise(self, samples: Positions) -> Positions:
        """Give gathered samples' columns the dtypes and the moves that a batch has.

        Those with a value for each move stay compact, until `dense` or `sparse` takes one batch.
        """
        columns = {
            name: samples.columns[name].astype(served.dtype, copy=False)
            for name, served in self.served.items()
            if not (column(name).holds_moves or _is_by_move(name))
        }
        columns = {k: v if v.ndim else np.full(len(samples), v) for k, v in columns.items()}
        frame = columns["to_play"], samples.scratch["symmetry"], self.move_maps
        for name in self.served:
            if column(name).holds_moves:
                columns[name] = _turned(samples[name], *frame)
        return samples.with_columns(**columns)

    def dense(self, samples: Positions) -> Arrays:
        """The served columns of one batch of finalised samples."""
        arrays = self._arrays(samples)
        for name, moves, lengths in self._sparse:
            arrays[name] = np.empty(
                (len(samples), *self.served[name].shape), self.served[name].dtype
            )
            entries = samples[name], column(name).scale, samples[moves], samples[lengths]
            _scatter(arrays[name], *entries, *self._frame(samples))
        return arrays

    def sparse(self, samples: Positions) -> Arrays:
        """The same for `tensors` to finish on a device, so that no zeros are sent."""
        arrays = self._arrays(samples)
        for name, moves, lengths in self._sparse:
            to_play, symmetry, maps = self._frame(samples)
            owners = np.repeat(np.arange(len(samples)), samples[lengths])
            turned = _turned(samples[moves], to_play[owners], symmetry[owners], maps)
            arrays[moves] = owners * maps.shape[2] + turned
            arrays[name] = (samples[name] * column(name).scale).astype(self.served[name].dtype)
        return arrays

    def tensors(self, arrays: Tensors) -> Tensors:
        """The served columns, from what `sparse` gave, once that is on the device."""
        tensors = {name: arrays[name] for name in self.served}
        for name, moves, _ in self._sparse:
            dense = arrays[name].new_zeros(len(arrays["move"]), *self.served[name].shape)
            tensors[name] = dense.put_(arrays[moves], arrays[name], accumulate=True)
        return tensors

    def _arrays(self, samples: Positions) -> Arrays:
        arrays = {name: samples.columns[name] for name in self.served}
        return arrays | {
            name: _unpacked(arrays[name], *self._frame(samples)) for name in self._bits
        }

    def _frame(self, samples: Positions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return samples["to_play"], samples.scratch["symmetry"], self.move_maps

    def batch(
        self, inputs: Tensor, columns: Tensors, index: Tensor, mask: Tensor, history: Tensor | None
    ) -> Batch:
        """`history` is the history bits, which a kernel that writes planes itself does not keep."""
        extras = {name: columns[name] for name in self._extras}
        if history is not None:
            extras |= self.encoding.extras(history, columns["to_play"])
        labels = {name: columns[name] for name in self._labels}
        return Batch(inputs=inputs, index=index, mask=mask, extras=extras, **labels)


def _is_by_move(name: str) -> bool:
    return bool(column(name).indexed_by) or column(name).move_bits


@kernel
def _scatter(
    dense: np.ndarray,
    values: np.ndarray,
    scale: float,
    moves: np.ndarray,
    lengths: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    move_maps: np.ndarray,
) -> None:
    entry = uint64(0)
    for i in range(len(dense)):
        side = np.uint8(to_play[i] == WHITE)
        for move in range(dense.shape[1]):
            dense[i, move] = 0
        for _ in range(np.int64(lengths[i])):
            dense[i, uint64(move_maps[side, symmetry[i], moves[entry]])] += values[entry] * scale
            entry += uint64(1)


@kernel
def _unpacked(
    bits: np.ndarray, to_play: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    moves = move_maps.shape[2]
    flags = np.empty((len(bits), moves), np.bool_)
    for i in range(len(bits)):
        # Either most moves are legal or few are, so only the exceptions are visited.
        side, ones = np.uint8(to_play[i] == WHITE), 0
        for byte in range(bits.shape[1]):
            ones += count_bits(uint64(bits[i, byte]))
        usual = 2 * ones > moves
        for move in range(moves):
            flags[i, move] = usual
        for start in range(0, bits.shape[1], 8):
            word = uint64(0)
            for byte in range(min(8, bits.shape[1] - start)):
                word |= uint64(bits[i, uint64(start + byte)]) << uint64(8 * byte)
            word = ~word if usual else word
            while word:
                move = 8 * start + lowest_bit(word)
                if move >= moves:
                    break
                flags[i, uint64(move_maps[side, symmetry[i], uint64(move)])] = not usual
                word &= word - uint64(1)
    return flags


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
