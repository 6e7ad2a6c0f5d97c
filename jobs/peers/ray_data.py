"""Ray Data over Parquet, with one binary column of fixed width."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from torch import Tensor

from jobs.peers import work

_running = contextlib.ExitStack()


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    for number, part in enumerate(np.array_split(rows, 8)):
        kind, buffers = pa.binary(rows.shape[1]), [None, pa.py_buffer(part)]
        column = pa.FixedSizeBinaryArray.from_buffers(kind, len(part), buffers)
        pq.write_table(
            pa.table({"row": column}), folder / f"{number}.parquet", use_dictionary=False
        )


@functools.cache
def _start() -> None:
    # The one use of `loader` by a peer: a local Ray that contacts nothing outside.
    from loader.conversion.cluster import private_ray, usable_cores

    _running.enter_context(private_ray(usable_cores()))
    ray.data.DataContext.get_current().enable_progress_bars = False


def epoch(folder: Path, compact: bool, workers: int) -> Iterator[Tensor]:
    """Ray Data has its own workers. If `workers` is set, it reads 64 epochs after one start."""
    _start()
    files = sorted(map(str, folder.glob("*.parquet"))) * (64 if workers else 1)
    tables: Any = ray.data.read_parquet(files, shuffle="files").iter_batches(
        batch_size=work.BLOCK * 4, batch_format="pyarrow", prefetch_batches=2
    )

    def blocks() -> Iterator[np.ndarray]:
        for table in tables:
            column = table["row"].combine_chunks()
            rows = np.frombuffer(column.buffers()[1], np.uint8).reshape(-1, column.type.byte_width)
            yield rows[column.offset : column.offset + len(column)]

    return work.mixed(blocks(), pool=4 if compact else 1)
