"""Assembling batches on any device, with whole-batch torch operations that never synchronise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.encodings.encoding import Encoding
from loader.feed.device_trails import DeviceTrails
from loader.feed.parcel import SMALL, Parcel, pack
from loader.positions import Positions


@dataclass(frozen=True)
class Delivery:
    """A parcel on its way to the device."""

    parcel: Parcel
    buffer: Tensor
    arrived: torch.cuda.Event | None


class DeviceAssembler:
    def __init__(self, encoder: Encoding) -> None:
        self._encoder, self._target = encoder, encoder.target
        game, device = self._target.game, self._target.device
        self._trails = DeviceTrails(self._target)
        self._move_maps = self._target.constant(game.move_maps.astype(np.int64).ravel())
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
        trails = self._trails(sections.pop("cells"), sections.pop("board", None), small)
        moves = torch.add(small["move"], small["symmetry"], alpha=self._target.game.num_moves)
        batch = Batch(
            inputs=self._encoder.on_device(trails, small["to_play"]),
            move=self._move_maps.index_select(0, moves),
            to_play=small["to_play"],
            outcome=small["outcome"].float(),
            has_outcome=small["has_outcome"].bool(),
            mask=small["mask"].bool(),
            index=sections.pop("index").clone(),
            extras={name: _widened(values) for name, values in sections.items()},
        )
        return self._encoder.complete(batch, trails)


def _widened(values: Tensor) -> Tensor:
    wide = torch.float32 if values.is_floating_point() else torch.int64
    return values.to(torch.bool if values.dtype == torch.bool else wide, copy=True)
