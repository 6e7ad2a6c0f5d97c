"""Makes everything in a batch except its inputs: the labels and the extras.

It gives each column the dtype and the name that a batch has, and turns its moves and cells to match
each sample's symmetry. `Feed`, `Dataset` and `collate` all use it, on every backend.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import uint64
from torch import Tensor

from loader.batching.batch import Batch
from loader.compiled import count_bits, kernel, lowest_bit
from loader.encodings.base import BackendEncoding, OutputSpec, Tensors
from loader.encodings.custom import Custom
from loader.errors import UsageError
from loader.games import WHITE
from loader.table.positions import Arrays, Positions
from loader.table.schema import FLAG, ColumnTypes, Role, Turns, column, served_dtype, served_name
from loader.table.turning import entry_places

Values = TypeVar("Values", np.ndarray, Tensor)

_NO_STEPS = np.empty(0, np.uint8)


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
    `named`, `needed` and `batch`.

    Args:
        encoding: Already bound to a game and a device.
        types: The columns of the tables that the samples come from.
    """

    def __init__(self, encoding: BackendEncoding, types: ColumnTypes) -> None:
        self.encoding, self.types = encoding, types
        output = encoding.output
        self.maps = encoding.orientations()
        self._moves_stay = bool((self.maps.moves == np.arange(self.maps.moves.shape[2])).all())
        # Where each cell and each move of a batch comes from.
        self._sources = {
            Turns.CELLS: np.argsort(self.maps.cells[..., : output.game.num_cells]).astype(
                np.uint16
            ),
            Turns.MOVES: np.argsort(self.maps.moves).astype(np.uint16),
        }
        self.served: dict[str, Served] = {}
        self._sparse: list[SparseColumn] = []
        for name, stored in types.items():
            described, shape = column(name), stored.shape
            if described.indexed_by and described.lengths:
                self._sparse.append(SparseColumn(name, described.indexed_by, described.lengths))
                shape = (*types[column(described.indexed_by).sides].shape, output.game.num_moves)
            elif described.move_bits:
                shape = (output.game.num_moves,)
            if described.role is not Role.INTERNAL:
                self.served[name] = Served(served_dtype(name, stored.dtype), shape)

        self._names = {name: served_name(name) for name in self.served}
        self._labels = [name for name in self.served if column(name).role is Role.LABEL]
        self._extras = [n for n in self._names.values() if n not in (*self._labels, "board_number")]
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
                moves = samples[name].reshape(len(samples), -1)
                sides, symmetry = _sides(samples, name), samples.scratch["symmetry"]
                turned = _turned(moves, sides, symmetry, self.maps.moves)
                columns[name] = turned.reshape(len(samples), *served.shape)
            elif not (described.indexed_by or described.move_bits or described.turns.value):
                values = samples.columns[name].astype(served.dtype, copy=False)
                is_constant = values.ndim == 0
                columns[name] = np.full(len(samples), values) if is_constant else values
        return samples.with_columns(**columns)

    def dense(self, samples: Positions) -> Arrays:
        """Return every served column as a (B, ...) array, for one batch of finalised samples."""
        arrays = self._arrays(samples)
        for name, moves, lengths in self._sparse:
            served, steps = self.served[name], column(moves).steps
            arrays[name] = np.empty((len(samples), *served.shape), served.dtype)
            _scatter(
                arrays[name].reshape(len(samples), -1),
                samples[name],
                column(name).scale,
                samples[moves],
                samples[steps] if steps else _NO_STEPS,
                samples[lengths],
                _sides(samples, moves),
                samples.scratch["symmetry"],
                self.maps.moves,
            )
        return arrays

    def sparse(self, samples: Positions) -> Arrays:
        """Like `dense`, but leave sparse columns as entries, so that no zeros go to a device.

        Each entry's move is replaced by its index in the flattened result.
        """
        arrays = self._arrays(samples)
        for name, moves, _ in self._sparse:
            served, (rows, steps) = self.served[name], entry_places(samples, moves)
            side = (_sides(samples, moves)[rows, steps] == WHITE).view(np.uint8)
            turned = self.maps.moves[side, samples.scratch["symmetry"][rows], samples[moves]]
            firsts = rows * math.prod(served.shape) + steps.astype(np.int64) * served.shape[-1]
            arrays[moves] = firsts + turned
            arrays[name] = (samples[name] * column(name).scale).astype(served.dtype)
        return arrays

    def tensors(self, arrays: Tensors) -> Tensors:
        """Return every served column as a (B, ...) tensor, from `sparse`'s result on a device."""
        tensors = {name: arrays[name] for name in self.served}
        for name, moves, _ in self._sparse:
            dense = arrays[name].new_zeros(len(arrays["move"]), *self.served[name].shape)
            tensors[name] = dense.put_(arrays[moves], arrays[name], accumulate=True)
        return tensors

    def _arrays(self, samples: Positions) -> Arrays:
        """Return the served columns, with those that have a bit or a value for each item turned."""
        arrays = {name: samples.columns[name] for name in self.served}
        to_play, symmetry = samples["to_play"], samples.scratch["symmetry"]
        for name, served in self.served.items():
            values, described = arrays[name], column(name)
            if described.move_bits and self._moves_stay:
                arrays[name] = np.unpackbits(values, 1, served.shape[0], "little").view(np.bool_)
            elif described.move_bits:
                arrays[name] = _unpacked(values, to_play, symmetry, self.maps.moves)
            elif described.turns is not Turns.NO:
                if values.dtype == np.float16:  # Numba does not have it.
                    values = values.astype(np.float32)
                arrays[name] = np.empty(values.shape, served.dtype)
                sources = self._sources[described.turns]
                _take(arrays[name].ravel(), values.ravel(), to_play, symmetry, sources)
        return arrays

    def named(self, columns: dict[str, Values]) -> dict[str, Values]:
        """The served columns by the names that users know, with `on_board` if that is wanted."""
        named = {name: columns[stored] for stored, name in self._names.items()}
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


def input_shape(
    encoding: BackendEncoding, output: OutputSpec, types: ColumnTypes
) -> tuple[int, ...]:
    """The shape of one sample's inputs. A user's encoding shows it by encoding zeros on the CPU."""
    if not isinstance(encoding, Custom):
        return encoding.shape(output.game)
    needed = {}
    if encoding.needs:
        assembler = Assembler(encoding.bound(replace(output, device=torch.device("cpu"))), types)
        zeros = {name: np.zeros((2, *s.shape), s.dtype) for name, s in assembler.served.items()}
        needed = assembler.needed(assembler.named(zeros))
    planes = torch.zeros(2, *encoding.shape(output.game), device="cpu")
    return tuple(encoding.from_planes(planes, needed).shape[1:])


def _sides(samples: Positions, name: str) -> np.ndarray:
    """int8 (n, steps): which side makes the moves that this column holds."""
    return samples[column(name).sides].astype(np.int8, copy=False).reshape(len(samples), -1)


@kernel
def _scatter(
    dense: np.ndarray,
    values: np.ndarray,
    scale: float,
    moves: np.ndarray,
    steps: np.ndarray,
    lengths: np.ndarray,
    sides: np.ndarray,
    symmetry: np.ndarray,
    move_maps: np.ndarray,
) -> None:
    """Fill `dense` (B, steps × num_moves) with zeros, and put each entry's value at its move.

    `values`, `moves` and any `steps` have an item for each entry, and sample i owns the next
    `lengths[i]`. Unsigned indices spare Numba its check for negative ones.
    """
    entry = uint64(0)
    for i in range(len(dense)):
        for item in range(dense.shape[1]):
            dense[i, item] = 0
        for _ in range(np.int64(lengths[i])):
            step = steps[entry] if len(steps) else np.uint8(0)
            move = move_maps[np.uint8(sides[i, step] == WHITE), symmetry[i], moves[entry]]
            dense[i, uint64(step * move_maps.shape[2] + move)] += values[entry] * scale
            entry += uint64(1)


@kernel
def _take(
    turned: np.ndarray,
    values: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    sources: np.ndarray,
) -> None:
    """Fill `turned` from `values`, both (B, ..., w) made flat, by uint16 (2, S, w) `sources`."""
    width, each = sources.shape[2], len(values) // len(to_play)
    for i in range(len(to_play)):
        side, s = np.uint8(to_play[i] == WHITE), symmetry[i]
        for first in range(i * each, (i + 1) * each, width):
            for item in range(width):
                turned[uint64(first + item)] = values[uint64(first + sources[side, s, item])]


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
    moves: np.ndarray, sides: np.ndarray, symmetry: np.ndarray, move_maps: np.ndarray
) -> np.ndarray:
    """Return int64 (n, steps): each move's number under its sample's symmetry, or 0 for no move."""
    turned = np.empty(moves.shape, np.int64)
    for i in range(len(moves)):
        for step in range(moves.shape[1]):
            move = move_maps[np.uint8(sides[i, step] == WHITE), symmetry[i], moves[i, step]]
            turned[i, step] = move if sides[i, step] else 0
    return turned


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
