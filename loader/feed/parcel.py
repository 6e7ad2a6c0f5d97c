"""A batch's raw history as one buffer, which is all that crosses to the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loader.positions import Positions, extra_columns

# These travel as the rows of one int16 matrix, which a single operation widens on the device.
SMALL = ("count", "depth", "symmetry", "move", "to_play", "outcome", "has_outcome", "mask")


@dataclass(frozen=True)
class Parcel:
    buffer: Tensor  # uint8 (bytes,)
    sections: dict[str, tuple[slice, torch.dtype, tuple[int, ...]]]

    def opened(self, buffer: Tensor) -> dict[str, Tensor]:
        """The sections, as views of a copy of the buffer."""
        return {
            name: buffer[span].view(dtype).view(shape)
            for name, (span, dtype, shape) in self.sections.items()
        }


def pack(samples: Positions, pinned: bool) -> Parcel:
    small = np.empty((len(SMALL), len(samples)), np.int16)
    for row, name in zip(small, SMALL, strict=True):
        row[:] = samples.columns[name]
    arrays = {"index": samples["index"], "small": small, "cells": samples.cells}
    others = [*extra_columns(samples), *samples.columns.keys() & {"board"}]
    arrays |= {name: samples[name] for name in others}

    spans, size = {}, 0
    for name, array in arrays.items():
        spans[name] = slice(size, size + array.nbytes)
        size += array.nbytes + -array.nbytes % 8
    # torch reuses pinned memory only after the copies that read it have ended.
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    memory, sections = buffer.numpy(), {}
    for name, array in arrays.items():
        memory[spans[name]] = array.reshape(-1).view(np.uint8)
        # Values are below 2**15, and torch has few operations on uint16.
        dtype = torch.int16 if array.dtype == np.uint16 else getattr(torch, array.dtype.name)
        sections[name] = (spans[name], dtype, array.shape)
    return Parcel(buffer, sections)
