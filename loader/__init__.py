"""board-loader: training data for board games, from text files to batches on your device.

The names in `__all__` are the whole public interface. Each is imported on first use, so that a
trainer never loads Ray and a conversion never loads torch.
"""

import lazy_loader

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "BreakthroughAttacks",
    "BreakthroughPerspective",
    "DataError",
    "Dataset",
    "Encoding",
    "Feed",
    "GameSpec",
    "LoaderError",
    "LoaderWarning",
    "OthelloFeatures",
    "OthelloPatterns",
    "StorageError",
    "Summary",
    "UsageError",
    "Writer",
    "batches",
    "board_str2steps",
    "breakthrough_changes",
    "cell_name",
    "cell_number",
    "collate",
    "convert",
    "encode",
    "encode_batch",
    "encode_moves",
    "history_from_board",
    "history_from_moves",
    "legal_moves",
    "prune",
    "steps2board_str",
    "uci_move",
]

# __init__.pyi says which module each name comes from.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
