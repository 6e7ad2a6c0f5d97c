"""WebDataset. Each record is one member of raw bytes, which is cheaper than .npy and .cls."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import webdataset
from torch import Tensor

from jobs.peers import work


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    records = work.records(rows, compact)
    pattern, each = str(folder / "%04d.tar"), math.ceil(len(records) / 8)
    with webdataset.ShardWriter(pattern, maxcount=each, verbose=0, mtime=0) as writer:
        for number, record in enumerate(records):
            member = {"npy": record} if compact else {"bin": record.tobytes()}
            writer.write({"__key__": str(number), **member})


def epoch(folder: Path, compact: bool, workers: int) -> Iterable[Tensor]:
    shards = sorted(map(str, folder.glob("*.tar")))
    source = webdataset.WebDataset(shards, shardshuffle=8, empty_check=False)
    if compact:
        rows = source.decode().map(lambda record: record["npy"])
    else:
        rows = source.shuffle(2000).map(lambda record: np.frombuffer(record["bin"], np.uint8))
    return work.batches(rows, compact, workers)
