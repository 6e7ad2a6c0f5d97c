"""The backends, and which one serves a device."""

import functools
import importlib.util
import os

import torch

from loader.batching.backends.base import Backend
from loader.batching.backends.numba_backend import NumbaBackend
from loader.batching.backends.torch_backend import TorchBackend
from loader.batching.backends.triton_backend import TritonBackend
from loader.errors import UsageError, check_choice

_KINDS: tuple[type[Backend], ...] = (NumbaBackend, TorchBackend, TritonBackend)
BACKENDS = {kind.name: kind for kind in _KINDS}


def choose_backend(name: str | None, device: torch.device) -> type[Backend]:
    """Return the named backend, or with None the fastest for the device. Raise if it cannot run."""
    check_choice("backend", name, (None, *BACKENDS))
    if name is None:
        if device.type == "cuda" and _has_triton():
            return TritonBackend
        return NumbaBackend if device.type == "cpu" else TorchBackend
    if name == "numba" and device.type != "cpu":
        raise UsageError(f"backend='numba' runs on the CPU only, not on {device}.")
    if name == "triton":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type != "cuda" and not interpreted:
            raise UsageError(f"backend='triton' runs on CUDA only, not on {device}.")
        if not _has_triton():
            raise UsageError(
                "backend='triton' needs Triton, which comes with torch's CUDA builds for Linux. "
                "Install it, or use backend='torch'."
            )
    return BACKENDS[name]


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
