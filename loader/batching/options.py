"""What a user may say of a batch: the options that all ways to one share."""

import math
from dataclasses import dataclass

import torch

from loader.batching.backends import choose_backend
from loader.batching.backends.base import Backend
from loader.encodings import AnyEncoding
from loader.errors import UsageError, check_bool, check_choice, check_int
from loader.games.game import MAX_CELLS
from loader.table.schema import HISTORY_LENGTH

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.bool)
_MOST_BATCH_SIZE = 1 << 24  # A slip beyond this would fill the memory before it showed.
_MOST_PAD_TO = math.isqrt(MAX_CELLS)


@dataclass(init=False, unsafe_hash=True)
class Options:
    """The arguments of `Feed` with these names, checked as far as they can be without a game."""

    encoding: AnyEncoding
    history: int
    augment: bool
    device: torch.device
    dtype: torch.dtype
    channels_last: bool
    legal: bool | str
    pad_to: int | None
    backend: type[Backend]

    def __init__(
        self,
        *,
        encoding: AnyEncoding = "planes",
        history: int = HISTORY_LENGTH,
        augment: bool = False,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        legal: bool | str = False,
        pad_to: int | None = None,
        backend: str | None = None,
    ) -> None:
        check_choice("dtype", dtype, DTYPES)
        self.encoding, self.dtype = encoding, dtype
        self.history = check_int("history", history, 1, HISTORY_LENGTH)
        self.augment = check_bool("augment", augment)
        self.device = checked_device(device)
        self.channels_last = check_bool("channels_last", channels_last)
        self.legal = legal if isinstance(legal, str) else check_bool("legal", legal)
        self.pad_to = None if pad_to is None else check_int("pad_to", pad_to, 1, _MOST_PAD_TO)
        self.backend = choose_backend(backend, self.device)


def checked_batch_size(batch_size: int) -> int:
    size = check_int("batch_size", batch_size, 1)
    if size > _MOST_BATCH_SIZE:
        raise UsageError(
            f"batch_size must be a number from 1 to {_MOST_BATCH_SIZE:,}, not {size:,}, since a "
            "batch is made in memory. For a whole split, use loader.Dataset(path)[:]."
        )
    return size


def checked_device(device: torch.device | str | int) -> torch.device:
    """Return the device that a user named, or raise a `UsageError` if there is no such device."""
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device. Use 'cpu', 'cuda' or the like.") from error
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device is {checked}, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or check the driver and the torch build."
        )
    return checked
