"""Assembling batches on any device, with whole-batch torch operations that never synchronise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.encodings.encoder import Encoder
from loader.feed.parcel import SMALL, Parcel, pack
from loader.positions import BOARDS, Positions


@dataclass(frozen=True)
class Delivery:
    """A parcel on its way to the device."""

    parcel: Parcel
    buffer: Tensor
    arrived: torch.cuda.Event | None


class DeviceAssembler:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._target = encoder, encoder.target
        game, device = self._target.game, self._target.device
        self._cell_maps = self._target.constant(game.cell_maps.astype(np.int64).ravel())
        self._move_maps = self._target.constant(game.move_maps.astype(np.int64).ravel())
        self._ones = self._target.constant(((2 << np.arange(BOARDS)) - 1).astype(np.uint8))
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, samples: Positions) -> Delivery:
        """Start the copy. Any thread may call this, and on CUDA the copy overlaps with compute."""
        device = self._target.device
        if self._copies is None:
            parcel = pack(samples, pinned=False)
            return Delivery(parcel, parcel.buffer, None)
        # Entering the stream also selects its device, so pinning makes no context on GPU 0.
        with torch.cuda.device(device), torch.cuda.stream(self._copies):
            parcel = pack(samples, pinned=True)
            buffer = parcel.buffer.to(device, non_blocking=True)
            return Delivery(parcel, buffer, self._copies.record_event())

    def receive(self, delivery: Delivery) -> Batch:
        """Encode on the caller's stream, so the batch is ordered like any tensor of its own."""
        buffer = delivery.buffer
        if delivery.arrived:
            stream = torch.cuda.current_stream(self._target.device)
            stream.wait_event(delivery.arrived)
            buffer.record_stream(stream)  # Or the allocator could give it to the next copy.
        else:
            buffer = buffer.to(self._target.device)
        sections = delivery.parcel.opened(buffer)
        small = dict(zip(SMALL, sections.pop("small").long(), strict=True))
        index, cells = sections.pop("index"), sections.pop("cells")
        trails = self._trails_from_moves(cells, small["count"], small["depth"], small["symmetry"])
        moves = torch.add(small["move"], small["symmetry"], alpha=self._target.game.num_moves)
        return Batch(
            inputs=self._encoder.on_device(trails, small["to_play"]),
            move=self._move_maps.index_select(0, moves),
            to_play=small["to_play"],
            outcome=small["outcome"].float(),
            has_outcome=small["has_outcome"].bool(),
            mask=small["mask"].bool(),
            index=index.clone(),
            extras={
                name: values.to(
                    torch.float32 if values.is_floating_point() else torch.int64, copy=True
                )
                for name, values in sections.items()
            },
        )

    def _trails_from_moves(
        self, cells: Tensor, count: Tensor, depth: Tensor, symmetry: Tensor
    ) -> Tensor:
        """(S,) stones of B positions, oldest first → uint8 (B, 2, N·N)."""
        area, stones = self._target.game.num_cells, len(cells)
        sample = torch.repeat_interleave(count, output_size=stones)
        after = torch.arange(1, stones + 1, device=cells.device)
        age = count.cumsum(0).index_select(0, sample).sub_(after)
        image = torch.add(cells, symmetry.index_select(0, sample), alpha=area)
        # The newest stone is the opponent's, which is side 1.
        side = torch.add(~age & 1, sample, alpha=2)
        slot = self._cell_maps.index_select(0, image).add_(side, alpha=area)
        seen = self._ones.index_select(0, torch.minimum(age, depth.index_select(0, sample)))
        trails = seen.new_zeros(len(count) * 2 * area)
        return trails.scatter_(0, slot, seen).view(-1, 2, area)
