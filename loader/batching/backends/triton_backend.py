"""The backend for CUDA: blocks go to the device in their stored form, and kernels make the batches.

This is the host's side. It imports Triton only to launch. One launch of the kernel in
`triton_kernel` makes the labels and history bits of a whole group of batches. The encoding's kernel
then makes the inputs, which are far larger, for a few batches at a time. A launch costs the host
more than a small batch costs the device, so batches are views of what the launches made.

For each segment, the host sends a *plan* that tells the kernel where every sample is. The plan is
one int64 array with two parts:

1. Four words for each run of consecutive rows: the number of samples up to the run's end; where in
   the plan its block's words start; what to add to a sample's number to get its row; and 1 if its
   samples are real, or 0 if they are padding.
2. The words of each block: the addresses of its arrays on the device; the index of its first
   position; its number of rows; the bits and the key of the permutation of its rows; the key of the
   hash that chooses symmetries; and the first and the number of the symmetries to choose from.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from loader.batching.assembler import Assembler
from loader.batching.backends.base import Backend, CopyStream
from loader.batching.backends.torch_backend import TorchBackend
from loader.batching.backends.triton_spec import FLAGS, INTEGERS, MATRICES, kernel_spec
from loader.batching.batch import Batch
from loader.batching.gather import Segment
from loader.compiled import copy_bytes, copy_items, kernel
from loader.encodings.base import SPARE_ROWS, Launch, Tensors, rows_of
from loader.errors import LoaderError, LoaderWarning, warn
from loader.table.addresses import Blocks, array_bytes
from loader.table.positions import starts_of

_WORDS_A_RUN = 4
_SAMPLES_A_PROGRAM = 16
_ALIGNMENT = 16  # bytes: of each array in a buffer of blocks, and of each batch's inputs
# What one launch makes at most, unless a single batch is larger.
_GROUP_BYTES = 32 << 20  # of history bits and labels, which then stay in a large card's cache
_INPUT_BYTES = 128 << 20


@dataclass(eq=False)
class DeviceSegment:
    """A segment whose blocks and plan are on their way to the device."""

    plan: Tensor  # int64, laid out as the top of this file says
    runs: int
    arrived: torch.cuda.Event | None
    streams: set[torch.cuda.Stream] = field(default_factory=set)  # on which it has been used


Group = tuple[DeviceSegment, int, int, int]  # with its start, its stop and the size of a batch


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, assembler: Assembler, history: int) -> None:
        super().__init__(assembler, history)
        self._copies = CopyStream(self.output.device)
        self._spec = kernel_spec(assembler, self.slots, self.history, _SAMPLES_A_PROGRAM)
        # For cells and for moves, int32 (2, symmetries, 2, n): each table, and then its inverse.
        self._tables = [
            self.output.constant(np.stack(pair, axis=-2).astype(np.int32, order="C"))
            for pair in zip(assembler.turning.maps, assembler.turning.inverse, strict=True)
        ]

    @property
    def segment_samples(self) -> int:
        return 1 << 19

    @property
    def block_device(self) -> torch.device:
        return self.output.device

    def keep(self, blocks: Blocks) -> Blocks:
        """Send the blocks' arrays to the device as one buffer."""
        slots = self.slots
        lengths = array_bytes(blocks.addresses, blocks.size, slots.widths, slots.offsets_of)
        room = lengths + -lengths % _ALIGNMENT
        starts = starts_of(room.ravel()).reshape(room.shape)
        with self._copies.active():
            buffer = self._copies.buffer(int(room.sum()))
            _copy_arrays(buffer.data_ptr() + starts, blocks.addresses, lengths)
            buffer = self._copies.send(buffer)
        return Blocks.held_by(buffer, buffer.data_ptr() + starts, blocks.size)

    def for_pass(self, kept: Blocks, keys: np.ndarray) -> Blocks:
        return kept  # The kernel shuffles the rows.

    def gather(self, segment: Segment) -> DeviceSegment:
        """Send the segment's plan to the device. The kernel does the actual gathering."""
        blocks, keys, runs = segment.blocks, segment.keys, len(segment.runs.block)
        bits = np.maximum(np.ceil(np.log2(blocks.size)).astype(np.int64), 6)  # as in `permute_all`
        words = np.column_stack(
            [
                blocks.addresses,
                keys["first"],
                blocks.size,
                np.where(keys["is_shuffled"], bits, 0),
                keys["row_key"].view(np.int64),
                keys["symmetry_key"].view(np.int64),
                keys["first_symmetry"],
                keys["symmetries"],
            ]
        )
        with self._copies.active():
            buffer = self._copies.buffer(8 * (_WORDS_A_RUN * runs + words.size))
            _write_plan(buffer.numpy().view(np.int64), *segment.runs, words)
            plan = self._copies.send(buffer).view(torch.int64)
            sent = DeviceSegment(plan, runs, self._copies.mark())
        buffers = dict(zip(map(id, blocks.memory), blocks.memory, strict=True))
        finalizer = weakref.finalize(sent, _release, [plan, *buffers.values()], sent.streams)
        finalizer.atexit = False
        return sent

    def threads(self, allowed: int) -> int:
        return 0

    def batches_in_group(self, size: int) -> int:
        matrices = zip(self._spec.heights, MATRICES, strict=True)
        labels = sum(height * dtype.itemsize for height, dtype in matrices)
        return max(_GROUP_BYTES // (size * (labels + self._spec.row_bytes)), 1)

    def prepare(self, gathered: DeviceSegment, start: int, stop: int, size: int) -> Group:
        return gathered, start, stop, size

    def finish(self, prepared: Group) -> Iterator[Batch]:
        segment, start, stop, size = prepared
        while start < stop:
            # What was made ahead serves only a caller on the same stream and in the same mode.
            context = self._callers_context()
            for batch in self._batches(segment, start, stop, size):
                yield batch
                start += size
                if self._callers_context() != context:
                    break

    def _callers_context(self) -> tuple[int, bool]:
        return self._current_stream(), torch.is_inference_mode_enabled()

    def _current_stream(self) -> int:
        if self.output.device.type != "cuda":
            return 0
        from loader.batching.backends import triton_kernel

        return triton_kernel.current_stream(self.output.device.index)

    def _batches(self, segment: DeviceSegment, start: int, stop: int, size: int) -> Iterator[Batch]:
        """Make the samples `start` to `stop`, and the inputs of a few batches at a time."""
        together = 1
        if size * self.output.dtype.itemsize % _ALIGNMENT == 0:  # Unaligned inputs are slower.
            together = max(_INPUT_BYTES // (size * self.input_bytes), 1)
        encoding = self.encoding
        rows, labels, needed = self._samples(segment, start, stop - start)
        for number, part in enumerate(_split(labels, together * size)):
            at = number * together * size
            of_part = rows_of(needed, slice(at, at + together * size))
            with self._copies.on_device():  # Triton launches on the current device.
                inputs, extras = self.encode(rows[at:], part.to_play, of_part)
            extras = part.extras | extras
            for batch in _split(dataclasses.replace(part, inputs=inputs, extras=extras), size):
                if encoding.users_code:
                    of_batch = rows_of(needed, slice(at, at + size))
                    batch.inputs = encoding.from_planes(batch.inputs, of_batch)
                at += size
                yield batch

    def _samples(
        self, segment: DeviceSegment, start: int, size: int
    ) -> tuple[Tensor, Batch, Tensors]:
        """Return `rows`, a batch of labels whose inputs mean nothing, and the encoding's needs."""
        device = self.output.device
        if segment.arrived:
            stream = torch.cuda.current_stream(device)
            if stream not in segment.streams:  # Each stream waits for the segment only once.
                stream.wait_event(segment.arrived)
                segment.streams.add(stream)
        shape = (size + max(SPARE_ROWS, self._spec.samples), self._spec.row_bytes)
        rows = torch.empty(shape, dtype=torch.uint8, device=device)
        matrices = [
            torch.empty((height, size), dtype=dtype, device=device)
            for height, dtype in zip(self._spec.heights, MATRICES, strict=True)
        ]
        with self._copies.on_device():
            self.launch(segment.plan, segment.runs, start, size, rows, matrices)

        assembler, columns = self.assembler, {}
        for (name, served), at in zip(assembler.served.items(), self._spec.fields, strict=True):
            # The kernel fills a column's rows as one array, sample after sample. With `data`,
            # autograd does not take a change to one column for a change to all of its matrix.
            values = matrices[at.matrix][at.row : at.row + at.width]
            columns[name] = values.view(size, *served.shape).data
        index, mask = matrices[INTEGERS][0].data, matrices[FLAGS][0].data
        if assembler.adds_symmetry:
            columns["symmetry"] = matrices[INTEGERS][1].data
        named = assembler.named(columns)
        labels = assembler.batch(rows[:size], named, index, mask, None)
        return rows, labels, assembler.needed(named)

    def launch(
        self,
        plan: Tensor,
        runs: int,
        start: int,
        size: int,
        rows: Tensor,
        matrices: list[Tensor],
    ) -> None:
        """Run the kernel for `size` samples from `start` on, to fill `rows` and `matrices`."""
        from loader.batching.backends import triton_kernel

        triton_kernel.launch(self._spec, plan, *self._tables, rows, *matrices, runs, start, size)

    def encode(self, rows: Tensor, to_play: Tensor, needed: Tensors) -> tuple[Tensor, Tensors]:
        """Run the encoding's kernel. Return the inputs, and the extras that the encoding adds."""
        return self._encode(rows, to_play, needed)

    @functools.cached_property
    def _encode(self) -> Launch:
        from loader.encodings import triton_kernels

        return triton_kernels.launcher(self.encoding)

    def verified(self, first_batch: Callable[[Backend], Batch]) -> Backend:
        """Compare the first batch with the torch backend's, and fall back to that if they differ.

        The kernel may never have been tested on this kind of card, or with this version of Triton.
        """
        plain = TorchBackend(self.assembler, self.history)
        expected = first_batch(_without_users_code(plain))
        try:
            made = first_batch(_without_users_code(self))
            difference = _first_difference(made, expected)
            if not difference:
                return self
            fault = f"gave another {difference} than the torch backend"
        except (LoaderError, LoaderWarning):  # A user's filter may turn a warning into an error.
            raise
        except Exception as error:  # Triton raises all kinds, as does the C compiler that it runs.
            fault = f"failed ({type(error).__name__}: {str(error).strip()[-300:]})"
        warn(
            f"The Triton kernel {fault}, so the slower torch backend is used. It needs Triton 3.6 "
            "or later; if you have that, please report this. backend='torch' avoids the attempt "
            "and this warning."
        )
        return plain


@kernel
def _copy_arrays(targets: np.ndarray, sources: np.ndarray, lengths: np.ndarray) -> None:
    """All three are int64 (b, slots), with addresses and numbers of bytes."""
    for block in range(len(lengths)):
        for slot in range(lengths.shape[1]):
            copy_bytes(targets[block, slot], sources[block, slot], lengths[block, slot])


@kernel
def _write_plan(
    plan: np.ndarray,
    block: np.ndarray,
    first: np.ndarray,
    length: np.ndarray,
    real: np.ndarray,
    words: np.ndarray,
) -> None:
    """Lay `plan` out as the top of this file says, from `Runs` and the blocks' (b, n) `words`."""
    blocks_start, end = _WORDS_A_RUN * len(block), 0
    for run in range(len(block)):
        at = _WORDS_A_RUN * run
        plan[np.uint64(at)] = end + length[run]
        plan[np.uint64(at + 1)] = blocks_start + words.shape[1] * block[run]
        plan[np.uint64(at + 2)] = first[run] - end
        plan[np.uint64(at + 3)] = real[run]
        end += length[run]
    copy_items(plan, blocks_start, words.ravel(), 0, words.size)


def _split(whole: Batch, size: int) -> Iterator[Batch]:
    """Cut a batch into views of `size` samples."""
    if len(whole.move) <= size:
        yield whole
        return
    # With `split`, autograd would take a change to one batch for a change to all the others.
    tensors = {name: value for name, value in vars(whole).items() if name != "extras"}
    fields = zip(*(tensor.unsafe_split(size) for tensor in tensors.values()), strict=True)
    extras = {name: tensor.unsafe_split(size) for name, tensor in whole.extras.items()}
    for number, values in enumerate(fields):
        its_extras = {name: pieces[number] for name, pieces in extras.items()}
        yield Batch(**dict(zip(tensors, values, strict=True)), extras=its_extras)


def _release(memory: list[Tensor], streams: set[torch.cuda.Stream]) -> None:
    """Keep the allocator from giving these to the next copy while kernels may still read them."""
    for stream in streams:
        for tensor in memory:
            tensor.record_stream(stream)


def _without_users_code(backend: Backend) -> Backend:
    """A copy that gives what our kernels made. A user's encoding may draw random numbers."""
    trial = copy.copy(backend)
    trial.encoding = copy.copy(backend.encoding)
    trial.encoding.users_code = None
    return trial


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
