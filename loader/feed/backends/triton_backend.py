"""The backend for CUDA: blocks go to the device as they are stored, and one launch makes a batch.

This is the host's side. It imports Triton only to launch the kernel, which is in `triton_kernel`.

For each segment, the host sends a *plan* that tells the kernel where every sample is. The plan is
one int64 array with three parts:

1. The number of symmetries minus one, as a mask for the hash that chooses one.
2. Four words for each run of consecutive rows: the number of samples up to the run's end; where in
   the plan its block's words start; what to add to a sample's number to get its row; and 1 if its
   samples are real, or 0 if they are padding.
3. The words of each block: the addresses of its arrays on the device; the index of its first
   position; its number of rows; the bits and the key of the permutation of its rows; and the key of
   the hash that chooses symmetries.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.dataset.schema import column
from loader.dataset.table import Positions
from loader.encodings.planes import Planes
from loader.errors import LoaderError, LoaderWarning, warn
from loader.feed.assembler import Assembler, Tensors
from loader.feed.backends.base import Backend, CopyStream
from loader.feed.backends.torch_backend import TorchBackend
from loader.feed.gather import Block, Segment

# A batch's labels and extras are made as three matrices, one for each dtype that they may have.
_GROUPS = (torch.int64, torch.float32, torch.bool)
_INTEGERS, _FLOATS, _FLAGS = range(3)
_GROUP_OF_KIND = {"i": _INTEGERS, "f": _FLOATS, "b": _FLAGS}  # by NumPy's `dtype.kind`
_WORDS_A_RUN = 4
_TILE = 1024  # samples × cells in a program, which is eight for each of its threads
_ALIGNMENT = 16  # of each array in a block's buffer


@dataclass(frozen=True)
class Source:
    """Where the kernel finds a column."""

    slot: int  # in a block's words, or −1 for a constant
    dtype: str
    width: int = 1  # values a position
    constant: float = 0


@dataclass(frozen=True)
class Field:
    """A served column: what the kernel reads, what it does with that, and where it writes it."""

    source: Source
    group: int  # the matrix that it is written to, as an index into `_GROUPS`
    row: int  # the first of the `width` rows that it takes in that matrix
    width: int
    holds_moves: bool  # Its values are moves, and are renumbered by the symmetry.
    move_bits: bool  # It is stored as one bit for each move.
    scale: float  # for a sparse column, what a stored 1 is worth
    moves: Source | None  # for a sparse column, the move of each entry
    offsets: Source | None  # and where each position's entries start


@dataclass(frozen=True, eq=False)  # Triton hashes it at every launch, and an id is quick to hash.
class KernelSpec:
    """The kernel's compile-time constants. Triton compiles it again for each spec."""

    slots: int  # how many addresses a block's words begin with
    offsets: Source  # where each position's entries of history start
    entries: Source  # the column `cells`: stones, or changes to the board
    depth: Source  # how many earlier boards are known
    board: Source | None  # the present board, for a game whose history is stored as changes
    to_play: Source
    fields: tuple[Field, ...]
    area: int  # the number of cells
    moves: int  # the number of different moves
    symmetries: int
    history: int  # how many boards to show
    word: str | None  # the integer type as which planes are written, or None for history bits
    one: int  # the bits of a 1 in the planes' dtype, as such an integer
    channels_last: bool
    cells: int  # the area, rounded up to a power of two
    samples: int  # how many samples one program of the kernel makes


@dataclass(eq=False)
class DeviceSegment:
    """A segment whose blocks and plan are on their way to the device."""

    plan: Tensor  # int64, laid out as the top of this file says
    runs: int
    arrived: torch.cuda.Event | None
    streams: set[torch.cuda.Stream] = field(default_factory=set)  # on which it has been used


class TritonBackend(Backend):
    name = "triton"
    segment_samples = 1 << 18

    def __init__(self, assembler: Assembler, history: int) -> None:
        super().__init__(assembler, history)
        self._copies = CopyStream(self.output.device)
        # The inverse of each symmetry: for each cell of the output, the cell that it comes from.
        cell_sources = np.argsort(self.output.game.cell_maps, axis=1).astype(np.int16)
        self._cell_sources = self.output.constant(cell_sources)
        self._move_maps = self.output.constant(assembler.move_maps)

        # The rows of each matrix. Row 0 of the integers is the index, and of the flags the mask.
        self._rows = [1, 0, 1]
        self._fields: dict[str, Field] = {}
        for name, served in assembler.served.items():
            group = _GROUP_OF_KIND[served.dtype.kind]
            width = math.prod(served.shape)
            self._fields[name] = self._field(name, group, self._rows[group], width)
            self._rows[group] += width
        self._spec = self._kernel_spec()

    def _field(self, name: str, group: int, row: int, width: int) -> Field:
        described = column(name)
        moves = offsets = None
        if described.indexed_by and described.lengths:
            moves = self._source(described.indexed_by)
            offsets = self._offsets(described.lengths)
        return Field(
            source=self._source(name),
            group=group,
            row=row,
            width=width,
            holds_moves=described.holds_moves,
            move_bits=described.move_bits,
            scale=described.scale,
            moves=moves,
            offsets=offsets,
        )

    def _kernel_spec(self) -> KernelSpec:
        game = self.output.game
        cells = max(1 << (game.num_cells - 1).bit_length(), 32)
        one = self.encoding.one if isinstance(self.encoding, Planes) else None
        return KernelSpec(
            slots=len(self.slots),
            offsets=self._offsets("count"),
            entries=self._source("cells"),
            depth=self._source("depth"),
            board=self._source("board") if game.layout == "changes" else None,
            to_play=self._source("to_play"),
            fields=tuple(self._fields.values()),
            area=game.num_cells,
            moves=game.num_moves,
            symmetries=len(game.cell_maps),
            history=self.history,
            word=None if one is None else one.dtype.name,
            one=int(one or 0),
            channels_last=self.output.channels_last,
            cells=cells,
            samples=_TILE // cells,
        )

    def _source(self, name: str) -> Source:
        held = self.assembler.types[name]
        if held.constant is not None:
            return Source(-1, held.dtype, 1, np.array(held.constant, held.dtype).item())
        return Source(self.slots.columns[name], held.dtype, math.prod(held.shape))

    def _offsets(self, lengths: str) -> Source:
        return Source(self.slots.offsets[lengths], "int32")

    @property
    def block_device(self) -> torch.device:
        return self.output.device

    def keep(self, table: Positions) -> tuple[Block, int]:
        """Send the block's arrays to the device as one buffer. Return it and its number of rows."""
        arrays = [table.columns[name].reshape(-1).view(np.uint8) for name in self.slots.columns]
        offsets_size = 4 * (len(table) + 1)  # as int32
        sizes = [len(array) for array in arrays] + [offsets_size for _ in self.slots.offsets]
        starts, end = [], 0
        for size in sizes:
            starts.append(end)
            padding = -size % _ALIGNMENT
            end += size + padding
        with self._copies.active():
            buffer = self._copies.buffer(end)
            memory = buffer.numpy()
            for array, start in zip(arrays, starts, strict=False):
                memory[start : start + len(array)] = array
            for lengths, slot in self.slots.offsets.items():
                offsets = memory[starts[slot] : starts[slot] + offsets_size].view(np.int32)
                offsets[:] = table.offsets(lengths)
            buffer = self._copies.send(buffer)
        address = buffer.data_ptr()
        return Block([address + start for start in starts], buffer), len(table)

    def block(
        self, kept: tuple[Block, int], first: int, row_key: int | None, symmetry_key: int
    ) -> Block:
        """Add the words with which the kernel shuffles the rows. With 0 bits, it leaves them."""
        block, size = kept
        bits = 0 if row_key is None else max((size - 1).bit_length(), 6)  # as in `permute_all`
        return Block([*block.words, first, size, bits, row_key or 0, symmetry_key], block.memory)

    def gather(self, segment: Segment) -> DeviceSegment:
        """Send the segment's plan to the device. The kernel does the actual gathering."""
        block, first, length, real = segment.runs
        blocks = np.array([each.words for each in segment.blocks], np.uint64)
        ends = np.cumsum(length)
        block_starts = 1 + _WORDS_A_RUN * len(ends) + blocks.shape[1] * block
        sample_to_row = first - (ends - length)
        runs = np.stack([ends, block_starts, sample_to_row, real], axis=1)
        symmetry_mask = np.array([segment.symmetries - 1], np.uint64)
        words = [part.view(np.int64).ravel() for part in (symmetry_mask, runs, blocks)]
        with self._copies.active():
            buffer = self._copies.buffer(8 * sum(map(len, words)))
            np.concatenate(words, out=buffer.numpy().view(np.int64))
            plan = self._copies.send(buffer).view(torch.int64)
            sent = DeviceSegment(plan, len(ends), self._copies.mark())
        memory = [plan, *(block.memory for block in segment.blocks)]
        finalizer = weakref.finalize(sent, _release, memory, sent.streams)
        finalizer.atexit = False
        return sent

    def threads(self, allowed: int) -> int:
        return 0

    def prepare(self, gathered: DeviceSegment, start: int, stop: int) -> tuple[Any, ...]:
        return gathered, start, stop - start

    def finish(self, prepared: tuple[DeviceSegment, int, int]) -> Batch:
        segment, start, size = prepared
        device = self.output.device
        if segment.arrived:
            stream = torch.cuda.current_stream(device)
            if stream not in segment.streams:  # Each stream waits for the segment only once.
                stream.wait_event(segment.arrived)
                segment.streams.add(stream)
        if isinstance(self.encoding, Planes):
            inputs = self.encoding.empty(size)
        else:
            shape = (size, 2, self.output.game.num_cells)
            inputs = torch.empty(shape, dtype=torch.uint8, device=device)
        groups = [
            torch.empty((rows, size), dtype=dtype, device=device)
            for rows, dtype in zip(self._rows, _GROUPS, strict=True)
        ]
        self.launch(segment.plan, segment.runs, start, size, inputs, groups)

        rows = [group.unbind() for group in groups]
        columns: Tensors = {}
        for name, served in self.assembler.served.items():
            at = self._fields[name]
            if served.shape:  # The kernel fills its rows as one array, sample after sample.
                values = groups[at.group][at.row : at.row + at.width]
                columns[name] = values.view(size, *served.shape)
            else:
                columns[name] = rows[at.group][at.row]
        index, mask = rows[_INTEGERS][0], rows[_FLAGS][0]
        if isinstance(self.encoding, Planes):
            inputs = self.encoding.from_planes(inputs)
            return self.assembler.batch(inputs, columns, index, mask, None)
        with self._copies.on_device():
            encoded = self.encoding.on_triton(inputs, columns["to_play"])
        return self.assembler.batch(encoded, columns, index, mask, inputs)

    def launch(
        self, plan: Tensor, runs: int, start: int, size: int, inputs: Tensor, groups: list[Tensor]
    ) -> None:
        """Run the kernel for `size` samples from `start` on, to fill `inputs` and `groups`."""
        from loader.feed.backends import triton_kernel

        tables = self._cell_sources, self._move_maps
        with self._copies.on_device():  # Triton launches on the current device.
            triton_kernel.launch(self._spec, plan, *tables, inputs, *groups, runs, start, size)

    def verified(self, first_batch: Callable[[Backend], Batch]) -> Backend:
        """Compare the first batch with the torch backend's, and fall back to that if they differ.

        The kernel may never have been tested on this kind of card, or with this version of Triton.
        """
        plain = TorchBackend(self.assembler, self.history)
        expected = first_batch(plain)
        try:
            import triton

            if not hasattr(triton, "constexpr_function"):
                warn(
                    "The GPU kernel needs Triton 3.5 or later, which comes with torch 2.9. This is "
                    f"Triton {triton.__version__}, so the slower torch backend is used. Upgrade "
                    "torch, or give backend='torch' to avoid this warning."
                )
                return plain
            made = first_batch(self)
            difference = _first_difference(made, expected)
            if not difference:
                return self
            fault = f"gave another {difference} than the torch backend"
        except (LoaderError, LoaderWarning):  # A user's filter may turn a warning into an error.
            raise
        except Exception as error:  # Triton raises all kinds, as does the C compiler that it runs.
            fault = f"failed ({type(error).__name__}: {str(error).strip()[-300:]})"
        warn(
            f"The Triton kernel {fault}, so the slower torch backend is used. Please report "
            "this. backend='torch' avoids the attempt and this warning."
        )
        return plain


def _release(memory: list[Tensor], streams: set[torch.cuda.Stream]) -> None:
    """Keep the allocator from giving these to the next copy while kernels may still read them."""
    for stream in streams:
        for tensor in memory:
            tensor.record_stream(stream)


def _first_difference(batch: Batch, other: Batch) -> str | None:
    """Return the name of the first tensor that differs, or None. NaN counts as equal to NaN."""
    pairs = [(name, value, vars(other)[name]) for name, value in vars(batch).items()]
    pairs += [(name, value, other.extras[name]) for name, value in batch.extras.items()]
    for name, ours, theirs in pairs:
        if isinstance(ours, Tensor):
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            if not same.all():
                return name
    return None
