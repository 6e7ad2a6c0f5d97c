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
    from loader.encodings.breakthrough_attacks import BreakthroughAttacks
    from loader.encodings.breakthrough_changes import breakthrough_changes
    from loader.encodings.breakthrough_perspective import BreakthroughPerspective
    from loader.encodings.history import encode, encode_batch
    from loader.encodings.othello_features import OthelloFeatures
    from loader.encodings.othello_patterns import OthelloPatterns
    from loader.feed.collate import collate
    from loader.feed.feed import Feed
    from loader.games.game import cell_name, cell_number
    from loader.notation import (
        board_str2steps,
        history_from_board,
        history_from_moves,
        steps2board_str,
    )

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "BreakthroughAttacks",
    "BreakthroughPerspective",
    "DataError",
    "Feed",
    "LoaderError",
    "LoaderWarning",
    "OthelloFeatures",
    "OthelloPatterns",
    "StorageError",
    "Summary",
    "UsageError",
    "board_str2steps",
    "breakthrough_changes",
    "cell_name",
    "cell_number",
    "collate",
    "convert",
    "encode",
    "encode_batch",
    "history_from_board",
    "history_from_moves",
    "steps2board_str",
]

_HOMES = {
    "Batch": "batch",
    "BreakthroughAttacks": "encodings.breakthrough_attacks",
    "BreakthroughPerspective": "encodings.breakthrough_perspective",
    "Feed": "feed.feed",
    "OthelloFeatures": "encodings.othello_features",
    "OthelloPatterns": "encodings.othello_patterns",
    "Summary": "conversion.summary",
    "board_str2steps": "notation",
    "breakthrough_changes": "encodings.breakthrough_changes",
    "cell_name": "games.game",
    "cell_number": "games.game",
    "collate": "feed.collate",
    "convert": "conversion.driver",
    "encode": "encodings.history",
    "encode_batch": "encodings.history",
    "history_from_board": "notation",
    "history_from_moves": "notation",
    "steps2board_str": "notation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loader' has no attribute {name!r}")
    return getattr(importlib.import_module(f"loader.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
