"""MosaicML Streaming."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import streaming
from torch import Tensor

from jobs.peers import work


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    columns = {"row": "ndarray:uint8" if compact else f"ndarray:uint8:{rows.shape[1]}"}
    with streaming.MDSWriter(out=str(folder), columns=columns) as writer:
        for record in work.records(rows, compact):
            writer.write({"row": record})


class Rows(streaming.StreamingDataset):
    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        return super().get_item(sample_id, retry)["row"]


@functools.cache
def _dataset(folder: Path, compact: bool) -> Rows:
    return Rows(local=str(folder), shuffle=True, batch_size=1 if compact else work.BATCH)


def epoch(folder: Path, compact: bool, workers: int) -> Iterable[Tensor]:
    return work.batches(_dataset(folder, compact), compact, workers)
