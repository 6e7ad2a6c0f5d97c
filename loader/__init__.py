"""board-loader: training data for board games, from text files to batches on your device.

The names in `__all__` are the whole public interface. Each is imported on first use, so that a
trainer never loads Ray and a conversion never loads torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from loader.errors import DataError, LoaderError, LoaderWarning, StorageError, UsageError

if TYPE_CHECKING:
    from loader.batch import Batch
    from loader.conversion.driver import convert
    from loader.conversion.summary import Summary
    from loader.encodings.history import encode, encode_batch
    from loader.feed.collate import collate
    from loader.feed.feed import Feed

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "DataError",
    "Feed",
    "LoaderError",
    "LoaderWarning",
    "StorageError",
    "Summary",
    "UsageError",
    "collate",
    "convert",
    "encode",
    "encode_batch",
]

_HOMES = {
    "Batch": "batch",
    "Feed": "feed.feed",
    "Summary": "conversion.summary",
    "collate": "feed.collate",
    "convert": "conversion.driver",
    "encode": "encodings.history",
    "encode_batch": "encodings.history",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loader' has no attribute {name!r}")
    return getattr(importlib.import_module(f"loader.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
