"""A NumPy memmap, indexed a whole batch at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from jobs.peers import work


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    np.save(folder / "rows.npy", rows)


def epoch(folder: Path, compact: bool, workers: int) -> Iterable[Tensor]:
    rows: Any = np.asarray(np.load(folder / "rows.npy", mmap_mode="r"))
    picks = np.split(np.random.permutation(len(rows)), range(work.BATCH, len(rows), work.BATCH))
    return DataLoader(rows, batch_size=None, sampler=picks, num_workers=workers)
