"""Makes everything in a batch except its inputs: the labels and the extras.

It gives each column the dtype that a batch has, and renumbers moves to match each sample's
symmetry. `Feed`, `Dataset` and `collate` all use it, on every backend.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.batch import Batch
from loader.compiled import count_bits, kernel, lowest_bit
from loader.dataset.schema import ColumnTypes, Role, column, served_dtype
from loader.dataset.table import Arrays, Positions
from loader.encodings.base import BackendEncoding
from loader.games import WHITE

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Served:
    """A column as a batch holds it."""

    dtype: np.dtype  # bool, int64 or float32
    shape: tuple[int, ...]  # of one sample's value


class SparseColumn(NamedTuple):
    """A column that is stored for some moves only, such as the policy, and served for all."""

    name: str
    moves: str  # the column that says which move each entry belongs to
    lengths: str  # the column that says how many entries each position has


class Assembler:
    """Turns the stored columns of samples into a batch's labels and extras.

    A backend that gathers on the host calls `finalise` once for many batches. For each batch it
    then calls `dense` or, to finish on a device, `sparse` and `tensors`. Every backend ends with
    `batch`.

    Args:
        encoding: Already bound to a game and a device.
        types: The columns of the tables that the samples come from.
    """

    def __init__(self, encoding: BackendEncoding, types: ColumnTypes) -> None:
        self.encoding, self.types = encoding, types
        game = encoding.output.game
        # int64 (2, symmetries, num_moves): a move's number in a batch, for Black and for White.
        self.move_maps = np.ascontiguousarray(encoding.move_frames(game)[:, game.move_maps])
        self.served: dict[str, Served] = {}
        for name, stored in types.items():
            if column(name).role is not Role.INTERNAL:
                shape = (game.num_moves,) if _is_by_move(name) else stored.shape
                self.served[name] = Served(served_dtype(name, stored.dtype), shape)
        self._extras = [name for name in self.served if column(name).role is Role.EXTRA]
        self._labels = [name for name in self.served if column(name).role is Role.LABEL]
        self._bits = [name for name in self.served if column(name).move_bits]
        self._sparse: list[SparseColumn] = []
        for name in self.served:
            moves, lengths = column(name).indexed_by, column(name).lengths
            if moves and lengths:
                self._sparse.append(SparseColumn(name, moves, lengths))

    def finalise(self, samples: Positions) -> Positions:
        """Cast the samples' columns to a batch's dtypes, and renumber their moves by symmetry.

        Columns with a value for each move would be large, so they stay in their stored form until
        `dense` or `sparse` is called for one batch.
        """
        columns = {}
        for name, served in self.served.items():
            if not (column(name).holds_moves or _is_by_move(name)):
                values = samples.columns[name].astype(served.dtype, copy=False)
                is_constant = values.ndim == 0
                columns[name] = np.full(len(samples), values) if is_constant else values
        to_play, symmetry = columns["to_play"], samples.scratch["symmetry"]
        for name in self.served:
            if column(name).holds_moves:
                columns[name] = _turned(samples[name], to_play, symmetry, self.move_maps)
        return samples.with_columns(**columns)

    def dense(self, samples: Positions) -> Arrays:
        """Return every served column as a (B, ...) array, for one batch of finalised samples."""
        arrays = self._arrays(samples)
        for name, moves, lengths in self._sparse:
            served = self.served[name]
            arrays[name] = np.empty((len(samples), *served.shape), served.dtype)
            _scatter(
                arrays[name],
                samples[name],
                column(name).scale,
                samples[moves],
                samples[lengths],
                samples["to_play"],
                samples.scratch["symmetry"],
                self.move_maps,
            )
        return arrays

    def sparse(self, samples: Positions) -> Arrays:
        """Like `dense`, but leave sparse columns as entries, so that no zeros go to a device.

        Each entry's move is replaced by its index in the flattened (B, num_moves) result.
        """
        arrays = self._arrays(samples)
        for name, moves, lengths in self._sparse:
            owners = np.repeat(np.arange(len(samples)), samples[lengths])  # each entry's sample
            to_play, symmetry = samples["to_play"][owners], samples.scratch["symmetry"][owners]
            turned = _turned(samples[moves], to_play, symmetry, self.move_maps)
            arrays[moves] = owners * self.move_maps.shape[2] + turned
            arrays[name] = (samples[name] * column(name).scale).astype(self.served[name].dtype)
        return arrays

    def tensors(self, arrays: Tensors) -> Tensors:
        """Return every served column as a (B, ...) tensor, from `sparse`'s result on a device."""
        tensors = {name: arrays[name] for name in self.served}
        for name, moves, _ in self._sparse:
            dense = arrays[name].new_zeros(len(arrays["move"]), *self.served[name].shape)
            tensors[name] = dense.put_(arrays[moves], arrays[name], accumulate=True)
        return tensors

    def _arrays(self, samples: Positions) -> Arrays:
        """Return the served columns, with those that have a bit for each move unpacked."""
        arrays = {name: samples.columns[name] for name in self.served}
        for name in self._bits:
            to_play, symmetry = samples["to_play"], samples.scratch["symmetry"]
            arrays[name] = _unpacked(arrays[name], to_play, symmetry, self.move_maps)
        return arrays

    def batch(
        self, inputs: Tensor, columns: Tensors, index: Tensor, mask: Tensor, history: Tensor | None
    ) -> Batch:
        """Put a `Batch` together from its inputs and its served `columns`.

        `history` is the uint8 (B, 2, N·N) history bits, from which the encoding may make extras of
        its own. It may be None for planes, which have no such extras.
        """
        extras = {name: columns[name] for name in self._extras}
        if history is not None:
            extras |= self.encoding.extras(history, columns["to_play"])
        labels = {name: columns[name] for name in self._labels}
        return Batch(inputs=inputs, index=index, mask=mask, extras=extras, **labels)


def _is_by_move(name: str) -> bool:
    """Whether a batch holds this column as (B, num_moves)."""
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
    """Fill `dense` (B, num_moves) with zeros, and put each entry's scaled value at its move.

    `values` and `moves` have an item for each entry, and sample i owns the next `lengths[i]`.
    Unsigned indices spare Numba its check for negative ones.
    """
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
    """Unpack uint8 (B, bytes), with a bit for each move, to bool (B, num_moves) by symmetry."""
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
    """Return int64 (n,): each move's number under its sample's symmetry and side to move."""
    turned = np.empty(len(moves), np.int64)
    for i in range(len(moves)):
        turned[i] = move_maps[np.uint8(to_play[i] == WHITE), symmetry[i], moves[i]]
    return turned


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
