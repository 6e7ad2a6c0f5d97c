"""The plain backend, for any device: whole-batch torch operations that never synchronise.

The host gathers the samples, and each batch's raw history crosses as one buffer.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.dataset.layouts import AGE_SHIFT, CELL_MASK, COLOUR_SHIFT
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.table import Positions
from loader.feed.assembler import Assembler, Tensors, torch_dtype
from loader.feed.backends.base import Backend, CopyStream
from loader.games import BLACK

Sections = dict[str, tuple[slice, torch.dtype, tuple[int, ...]]]  # of a buffer, by name


@dataclass(frozen=True)
class Transfer:
    """One batch on its way to the device."""

    buffer: Tensor  # uint8 (bytes,)
    columns: Sections  # for the assembler
    others: Sections
    arrived: torch.cuda.Event | None


class TorchBackend(Backend):
    name = "torch"
    least_ahead = 4

    def __init__(self, assembler: Assembler, history: int) -> None:
        super().__init__(assembler, history)
        constant, ages = self.output.constant, np.arange(HISTORY_LENGTH)
        self._copies = CopyStream(self.output.device)
        self._area = self.output.game.num_cells
        self._cell_maps = constant(self.output.game.cell_maps.astype(np.int64))
        self._bits = constant((1 << ages).astype(np.uint8))
        self._bits_up_to = constant(((2 << ages) - 1).astype(np.uint8))

    def threads(self, allowed: int) -> int:
        return 1

    def prepare(self, gathered: Positions, start: int, stop: int) -> Transfer:
        samples = gathered.slice(start, stop)
        cells, scratch = samples["cells"], samples.scratch
        others = {
            "index": scratch["index"],
            "mask": scratch["mask"],
            "numbers": np.array([samples["count"], samples["depth"], scratch["symmetry"]], "i2"),
            # Its values are below 2**15, and torch has few operations on uint16.
            "cells": cells.view(np.int16) if cells.dtype == np.uint16 else cells,
        }
        if self.output.game.layout == "changes":
            others["board"] = samples["board"]

        groups, size = (self.assembler.sparse(samples), others), 0
        sections: tuple[Sections, Sections] = ({}, {})
        for arrays, of_group in zip(groups, sections, strict=True):
            for name, array in arrays.items():
                span = slice(size, size + array.nbytes)
                of_group[name] = span, torch_dtype(array.dtype), array.shape
                size += array.nbytes + -array.nbytes % 8
        with self._copies.active():
            buffer = self._copies.buffer(size)
            memory = buffer.numpy()
            for arrays, of_group in zip(groups, sections, strict=True):
                for name, array in arrays.items():
                    memory[of_group[name][0]] = array.reshape(-1).view(np.uint8)
            if self.output.device.type == "cuda":  # Other devices have no stream to copy ahead on.
                buffer = self._copies.send(buffer)
            return Transfer(buffer, *sections, self._copies.mark())

    def finish(self, prepared: Transfer) -> Batch:
        buffer = prepared.buffer.to(self.output.device)
        if prepared.arrived:
            stream = torch.cuda.current_stream(self.output.device)
            stream.wait_event(prepared.arrived)
            buffer.record_stream(stream)  # Or the allocator could give it to the next copy.

        def views(sections: Sections) -> Tensors:
            return {
                k: buffer[at].view(kind).view(shape) for k, (at, kind, shape) in sections.items()
            }

        # What a batch keeps is copied, since torch.save refuses one buffer under several dtypes.
        arrays = {name: view.clone() for name, view in views(prepared.columns).items()}
        columns, others = self.assembler.tensors(arrays), views(prepared.others)
        history = self._history_bits(others, columns["to_play"])
        inputs = self.encoding.on_device(history, columns["to_play"])
        index, mask = others["index"].clone(), others["mask"].clone()
        return self.assembler.batch(inputs, columns, index, mask, history)

    def _history_bits(self, raw: Tensors, to_play: Tensor) -> Tensor:
        """uint8 (B, 2, N·N), as `loader.dataset.layouts` defines them."""
        cells, (count, depth, symmetry) = raw["cells"], raw["numbers"].long()
        sample = torch.repeat_interleave(count, output_size=len(cells))  # of each entry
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
        area, after = self._area, torch.arange(1, len(cells) + 1, device=cells.device)
        age = count.cumsum(0).index_select(0, sample).sub_(after)
        image = torch.add(cells, symmetry.index_select(0, sample), alpha=area)
        side = torch.add(~age & 1, sample, alpha=2)  # The newest stone is the opponent's, side 1.
        slot = self._cell_maps.view(-1).index_select(0, image).add_(side, alpha=area)
        bits = self._bits_up_to.index_select(0, age.clamp_(max=depth.index_select(0, sample)))
        return bits.new_zeros(len(count) * 2 * area).scatter_(0, slot, bits).view(-1, 2, area)

    def _from_changes(self, cells: Tensor, sample: Tensor, board: Tensor, depth: Tensor) -> Tensor:
        """Black's history bits and then White's, with no symmetry applied."""
        # Bit 0 is the present stone and bit t a change at age t, so a running XOR gives each board.
        toggles = (board[..., None] & self._bits).clamp_(max=1).view(len(board), 2, -1)
        colour = torch.add(cells >> COLOUR_SHIFT & 1, sample, alpha=2)
        slot = torch.add(cells & CELL_MASK, colour, alpha=toggles.shape[2])
        toggles.view(-1).index_add_(0, slot, self._bits.index_select(0, cells >> AGE_SHIFT))
        for shift in (1, 2, 4):
            toggles ^= toggles << shift
        return toggles[..., : self._area] & self._bits_up_to[depth, None, None]
