"""LitData."""

from collections.abc import Iterable
from pathlib import Path

import litdata
import numpy as np
from litdata.streaming import Cache
from torch import Tensor

from jobs.peers import work


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    cache = Cache(str(folder), chunk_bytes="1MB" if compact else "64MB")
    for number, record in enumerate(work.records(rows, compact)):
        cache[number] = record
    cache.done()
    cache.merge()


def epoch(folder: Path, compact: bool, workers: int) -> Iterable[Tensor]:
    return work.batches(litdata.StreamingDataset(str(folder), shuffle=True), compact, workers)
