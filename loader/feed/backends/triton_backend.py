"""The backend for CUDA: blocks cross as they are stored, and one kernel launch makes a batch.

This is the host's side. It imports Triton only to launch the kernel, which is in `triton_kernel`.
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
from loader.errors import LoaderError, warn
from loader.feed.assembler import Assembler, Tensors
from loader.feed.backends.base import Backend, CopyStream
from loader.feed.backends.torch_backend import TorchBackend
from loader.feed.gather import Block, Segment

# A batch's labels and extras are made as three matrices, one for each dtype that they may have.
_GROUPS = (torch.int64, torch.float32, torch.bool)
_GROUP_OF_KIND = {"i": 0, "f": 1, "b": 2}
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
    group: int  # of `_GROUPS`
    row: int  # the first of the `width` rows that it takes in that matrix
    width: int
    holds_moves: bool
    move_bits: bool
    scale: float
    moves: Source | None  # for a sparse column, the move of each entry
    offsets: Source | None  # and where each position's entries start


@dataclass(frozen=True, eq=False)  # Triton hashes it at every launch, and an id is quick to hash.
class KernelSpec:
    """All that the kernel is compiled for."""

    slots: int  # how many addresses a block's words begin with
    offsets: Source
    entries: Source
    depth: Source
    board: Source | None
    to_play: Source
    fields: tuple[Field, ...]
    area: int
    moves: int
    symmetries: int
    history: int
    word: str | None  # the integer type as which planes are written, or None for history bits
    one: int  # as such a word
    channels_last: bool
    cells: int  # the area, rounded up to a power of two
    samples: int  # in a program


@dataclass(eq=False)
class DeviceSegment:
    """A segment whose blocks and plan are on their way to the device."""

    plan: Tensor  # int64: the mask for symmetries, then each run's words, then each block's
    runs: int
    arrived: torch.cuda.Event | None
    streams: set[torch.cuda.Stream] = field(default_factory=set)  # on which it has been used


class TritonBackend(Backend):
    name = "triton"
    segment_samples = 1 << 18

    def __init__(self, assembler: Assembler, history: int) -> None:
        super().__init__(assembler, history)
        self._copies = CopyStream(self.output.device)
        cell_sources = np.argsort(self.output.game.cell_maps, axis=1).astype(np.int16)
        self._tables = [self.output.constant(t) for t in (cell_sources, assembler.move_maps)]

        self._rows = [1, 0, 1]  # of each group. The index and the mask come first.
        self._fields: dict[str, Field] = {}
        for name, served in assembler.served.items():
            described, group = column(name), _GROUP_OF_KIND[served.dtype.kind]
            width, moves, lengths = math.prod(served.shape), described.indexed_by, described.lengths
            sparse = (
                (self._source(moves), self._offsets(lengths)) if moves and lengths else (None,) * 2
            )
            where = (group, self._rows[group], width)
            how = (described.holds_moves, described.move_bits, described.scale)
            self._fields[name] = Field(self._source(name), *where, *how, *sparse)
            self._rows[group] += width
        self._spec = self._kernel_spec()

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
        arrays = [table.columns[name].reshape(-1).view(np.uint8) for name in self.slots.columns]
        sizes = [len(array) for array in arrays] + [4 * (len(table) + 1)] * len(self.slots.offsets)
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _ALIGNMENT)
        with self._copies.active():
            buffer = self._copies.buffer(starts.pop())
            memory = buffer.numpy()
            for array, start in zip(arrays, starts, strict=False):
                memory[start : start + len(array)] = array
            for lengths, slot in self.slots.offsets.items():
                memory[starts[slot] :][: sizes[slot]].view(np.int32)[:] = table.offsets(lengths)
            buffer = self._copies.send(buffer)
        address = buffer.data_ptr()
        return Block([address + start for start in starts], buffer), len(table)

    def block(
        self, kept: tuple[Block, int], first: int, row_key: int | None, symmetry_key: int
    ) -> Block:
        """The kernel shuffles the rows. To it, a permutation of no bits means none."""
        block, size = kept
        bits = 0 if row_key is None else max((size - 1).bit_length(), 6)  # as `permute_all` has it
        return Block([*block.words, first, size, bits, row_key or 0, symmetry_key], block.memory)

    def gather(self, segment: Segment) -> DeviceSegment:
        block, first, length, real = segment.runs
        ends, blocks = np.cumsum(length), np.array([b.words for b in segment.blocks], np.uint64)
        block_starts = 1 + 4 * len(ends) + blocks.shape[1] * block
        runs = np.stack([ends, block_starts, first - (ends - length), real], axis=1)
        symmetry = np.array([segment.symmetries - 1], np.uint64)
        words = [part.view(np.int64).ravel() for part in (symmetry, runs, blocks)]
        with self._copies.active():
            buffer = self._copies.buffer(8 * sum(map(len, words)))
            np.concatenate(words, out=buffer.numpy().view(np.int64))
            plan = self._copies.send(buffer).view(torch.int64)
            sent = DeviceSegment(plan, len(ends), self._copies.mark())
        memory = [plan, *(block.memory for block in segment.blocks)]
        weakref.finalize(sent, _release, memory, sent.streams).atexit = False
        return sent

    def threads(self, allowed: int) -> int:
        return 0

    def prepare(self, gathered: DeviceSegment, start: int, stop: int) -> tuple[Any, ...]:
        return gathered, start, stop - start

    def finish(self, prepared: tuple[DeviceSegment, int, int]) -> Batch:
        segment, start, size = prepared
        device = self.output.device
        if segment.arrived and (stream := torch.cuda.current_stream(device)) not in segment.streams:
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
            if served.shape:
                columns[name] = groups[at.group][at.row : at.row + at.width].view(
                    size, *served.shape
                )
            else:
                columns[name] = rows[at.group][at.row]
        index, mask = rows[0][0], rows[2][0]
        if isinstance(self.encoding, Planes):
            inputs = self.encoding.from_planes(inputs)
            return self.assembler.batch(inputs, columns, index, mask, None)
        with self._copies.on_device():
            encoded = self.encoding.on_triton(inputs, columns["to_play"])
        return self.assembler.batch(encoded, columns, index, mask, inputs)

    def launch(
        self, plan: Tensor, runs: int, start: int, size: int, inputs: Tensor, groups: list[Tensor]
    ) -> None:
        from loader.feed.backends import triton_kernel

        with self._copies.on_device():  # Triton launches on the current device.
            triton_kernel.launch(
                self._spec, plan, *self._tables, inputs, *groups, runs, start, size
            )

    def verified(self, first_batch: Callable[[Backend], Batch]) -> Backend:
        """The kernel may never have met this kind of card, or this release of Triton."""
        plain = TorchBackend(self.assembler, self.history)
        expected = first_batch(plain)
        try:
            made = first_batch(self)
            difference = _first_difference(made, expected)
            if not difference:
                return self
            fault = f"gave another {difference} than the torch backend"
        except LoaderError:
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
    pairs = [(name, value, vars(other)[name]) for name, value in vars(batch).items()]
    pairs += [(name, value, other.extras[name]) for name, value in batch.extras.items()]
    for name, ours, theirs in pairs:
        if isinstance(ours, Tensor) and ((ours != theirs) & ~(ours.isnan() & theirs.isnan())).any():
            return name
    return None
