"""The backends, and which one serves a device."""

import torch

from loader.errors import UsageError, check_choice
from loader.feed.backends.base import Backend
from loader.feed.backends.numba_backend import NumbaBackend
from loader.feed.backends.torch_backend import TorchBackend

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (NumbaBackend, TorchBackend)}


def choose_backend(name: str | None, device: torch.device) -> type[Backend]:
    """The one that is named, if it can run on the device, or else the fastest that can."""
    check_choice("backend", name, (None, *BACKENDS))
    if name == "numba" and device.type != "cpu":
        raise UsageError(f"backend='numba' runs on the CPU only, not on {device}.")
    return BACKENDS[name or ("numba" if device.type == "cpu" else "torch")]
