"""The plain backend, for any device: whole-batch torch operations that never synchronise.

The host gathers the samples. It packs each batch's stored history and labels into one buffer, so
that a batch takes a single copy to the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loader.batching.assembler import Assembler
from loader.batching.backends.base import Backend, CopyStream
from loader.batching.batch import Batch
from loader.encodings.base import Tensors
from loader.games import BLACK
from loader.table.layouts import cell_bits
from loader.table.positions import Arrays, Positions
from loader.table.schema import HISTORY_LENGTH

_ALIGNMENT = 8  # bytes. Each array starts at a multiple, so that it can be viewed as any dtype.


class Section(NamedTuple):
    """Where one array lies in a buffer of bytes, and how to view it."""

    span: slice
    dtype: torch.dtype
    shape: tuple[int, ...]


Sections = dict[str, Section]


@dataclass(frozen=True)
class Transfer:
    """One batch on its way to the device."""

    buffer: Tensor  # uint8 (bytes,)
    columns: Sections  # the labels and extras, for the assembler
    others: Sections  # the stored history, the index and the mask
    arrived: torch.cuda.Event | None  # on CUDA, completes when the buffer is on the device


class TorchBackend(Backend):
    name = "torch"
    least_ahead = 4

    def __init__(self, assembler: Assembler, history: int) -> None:
        super().__init__(assembler, history)
        constant = self.output.constant
        ages = np.arange(HISTORY_LENGTH)
        self._copies = CopyStream(self.output.device)
        self._area = self.output.game.layer_cells
        self._cell_maps = constant(assembler.turning.maps.cells.astype(np.int64)).flatten(0, 1)
        # For each age t: a byte with bit t set, and a byte with bits 0 to t set.
        self._bits = constant((1 << ages).astype(np.uint8))
        self._bits_up_to = constant(((2 << ages) - 1).astype(np.uint8))

    def threads(self, allowed: int) -> int:
        return 1

    def prepare(self, gathered: Positions, start: int, stop: int, size: int) -> list[Transfer]:
        return [self._send(gathered.slice(at, at + size)) for at in range(start, stop, size)]

    def finish(self, prepared: list[Transfer]) -> Iterator[Batch]:
        return map(self._batch, prepared)

    def _send(self, samples: Positions) -> Transfer:
        cells, scratch = samples["cells"], samples.scratch
        symmetries = self.assembler.turning.maps.cells.shape[1]
        orientation = scratch["symmetry"] + symmetries * (samples["to_play"] != BLACK)
        others = {
            "index": scratch["index"],
            "mask": scratch["mask"],
            "numbers": np.array([samples["count"], samples["depth"], orientation], np.int16),
            # Its highest bit is never set, and torch has few operations on wider unsigned types.
            "cells": cells.view(f"i{cells.itemsize}") if cells.itemsize > 1 else cells,
        }
        if self.output.game.layout == "changes":
            others["board"] = samples["board"]

        columns = self.assembler.sparse(samples)
        column_sections, columns_end = _lay_out(columns, 0)
        other_sections, size = _lay_out(others, columns_end)
        with self._copies.active():
            buffer = self._copies.buffer(size)
            memory = buffer.numpy()
            _pack(memory, columns, column_sections)
            _pack(memory, others, other_sections)
            if self.output.device.type == "cuda":  # Other devices have no stream to copy ahead on.
                buffer = self._copies.send(buffer)
            return Transfer(buffer, column_sections, other_sections, self._copies.mark())

    def _batch(self, prepared: Transfer) -> Batch:
        buffer = prepared.buffer.to(self.output.device)
        if prepared.arrived:
            stream = torch.cuda.current_stream(self.output.device)
            stream.wait_event(prepared.arrived)
            buffer.record_stream(stream)  # Or the allocator could give it to the next copy.

        # What a batch keeps is copied, since torch.save refuses one buffer under several dtypes.
        arrays = {name: view.clone() for name, view in _views(buffer, prepared.columns).items()}
        columns = self.assembler.named(self.assembler.tensors(arrays))
        others = _views(buffer, prepared.others)
        history = self._history_bits(others, columns["to_play"])
        inputs = self.encoding.on_device(
            history, columns["to_play"], self.assembler.needed(columns)
        )
        index, mask = others["index"].clone(), others["mask"].clone()
        return self.assembler.batch(inputs, columns, index, mask, history)

    def _history_bits(self, raw: Tensors, to_play: Tensor) -> Tensor:
        """Expand the stored history to history bits, with each sample's symmetry applied.

        The result is uint8 (B, 2, K·H·W). `loader.table.layouts` defines that, and the two stored
        forms. A sample's `symmetry` is its row in the cell maps, which have Black's and White's.
        """
        cells = raw["cells"]  # (entries,): all samples' entries, one sample after another
        count, depth, symmetry = raw["numbers"].long()  # each (B,)
        sample = torch.repeat_interleave(count, output_size=len(cells))  # (entries,): whose it is
        if "board" not in raw:
            return self._from_moves(cells, sample, count, depth, symmetry)
        by_colour = self._from_changes(cells.long(), sample, raw["board"], depth)
        black = (to_play == BLACK).view(-1, 1, 1)
        by_side = torch.where(black, by_colour, by_colour.flip(1)).contiguous()
        images = self._cell_maps[symmetry, None].expand(-1, 2, -1)
        return torch.empty_like(by_side).scatter_(2, images, by_side)

    def _from_moves(
        self, cells: Tensor, sample: Tensor, count: Tensor, depth: Tensor, symmetry: Tensor
    ) -> Tensor:
        """Return the history bits where each entry is a stone, and a sample's oldest comes first.

        `torch.add(a, b, alpha=k)` is a + k × b in one operation. Here it makes flat indices.
        """
        area = self._area
        # A stone's age is the number of entries after it in its sample.
        entry_ends = torch.arange(1, len(cells) + 1, device=cells.device)
        age = count.cumsum(0).index_select(0, sample).sub_(entry_ends)
        # `image` is an index into the (2·S, N·N) cell maps, and `slot` into the result.
        image = torch.add(cells, symmetry.index_select(0, sample), alpha=area)
        side = torch.add(~age & 1, sample, alpha=2)  # The newest stone is the opponent's, side 1.
        slot = self._cell_maps.view(-1).index_select(0, image).add_(side, alpha=area)
        # A stone of age t is on the boards 0 to t, as far as those are known.
        bits = self._bits_up_to.index_select(0, age.clamp_(max=depth.index_select(0, sample)))
        return bits.new_zeros(len(count) * 2 * area).scatter_(0, slot, bits).view(-1, 2, area)

    def _from_changes(self, cells: Tensor, sample: Tensor, board: Tensor, depth: Tensor) -> Tensor:
        """Return the history bits where `board` is the present and each entry an earlier change.

        The result has Black's bits and then White's, and no symmetry is applied yet.
        """
        # Bit 0 is the present stone and bit t a change at age t, so a running XOR gives each board.
        toggles = (board[..., None] & self._bits).clamp_(max=1).view(len(board), 2, -1)
        bits = cell_bits(self.output.game)
        colour = torch.add(cells >> bits & 1, sample, alpha=2)
        slot = torch.add(cells & (1 << bits) - 1, colour, alpha=toggles.shape[2])
        toggles.view(-1).index_add_(0, slot, self._bits.index_select(0, cells >> bits + 1))
        for shift in (1, 2, 4):  # Three doublings XOR each bit with all of the bits below it.
            toggles ^= toggles << shift
        return toggles[..., : self._area] & self._bits_up_to[depth, None, None]


def _lay_out(arrays: Arrays, start: int) -> tuple[Sections, int]:
    """Give each array a section of a buffer, from byte `start` on. Also return where they end."""
    sections = {}
    for name, array in arrays.items():
        span = slice(start, start + array.nbytes)
        sections[name] = Section(span, getattr(torch, array.dtype.name), array.shape)
        padding = -array.nbytes % _ALIGNMENT
        start += array.nbytes + padding
    return sections, start


def _pack(memory: np.ndarray, arrays: Arrays, sections: Sections) -> None:
    """Copy each array into its section of uint8 `memory`."""
    for name, array in arrays.items():
        memory[sections[name].span] = array.reshape(-1).view(np.uint8)


def _views(buffer: Tensor, sections: Sections) -> Tensors:
    """Return the arrays that `_pack` wrote, as views of uint8 `buffer`."""
    return {
        name: buffer[section.span].view(section.dtype).view(section.shape)
        for name, section in sections.items()
    }
