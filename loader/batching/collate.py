"""`collate`: records from a WebDataset pipeline of the user's own → one batch on the device."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from loader.batching.backends.base import Backend, default_threads
from loader.batching.batch import Batch
from loader.batching.exported import collate_positions
from loader.batching.options import Options
from loader.batching.records import Pooling, Record, parsed_block
from loader.dataset import blocks
from loader.encodings import AnyEncoding
from loader.encodings.planes import Planes
from loader.errors import UsageError, check_int
from loader.table.schema import HISTORY_LENGTH

_planes = functools.cache(Planes)  # The same object in each call gets the same encoder.


def collate(
    records: Iterable[Record],
    device: torch.device | str | int = "cpu",
    *,
    encoding: AnyEncoding = "planes",
    history: int = HISTORY_LENGTH,
    augment: bool = False,
    legal: bool | str = False,
    seed: int | None = None,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    pad_to: int | None = None,
    backend: str | None = None,
) -> Batch:
    """Turn records from a WebDataset pipeline of your own into one batch.

    The compact history is copied to `device` and encoded there, so call this in the training
    process and not in a DataLoader's worker. For batches of a given size, use `loader.batches`.

    Args:
        records: Dicts as WebDataset yields them, decoded or not. They are either blocks of a
            dataset's shards, or the single positions that `board-loader export --format webdataset`
            writes. Those take no `augment`, `legal` or `pad_to`, and need no `backend`.
        seed: Decides the symmetries. By default, each call draws afresh.
        device, encoding, history, augment, legal, dtype, channels_last, pad_to, backend: As for
            `Feed`.

    Returns:
        A `Batch` with all positions of all records, in order.

    Example:
        >>> import webdataset
        >>> shards = loader.Dataset("data/shards").shards
        >>> record = next(iter(webdataset.WebDataset(shards, shardshuffle=False)))
        >>> loader.collate([record]).inputs.shape[1:]
        torch.Size([17, 15, 15])
    """
    options = Options(
        encoding=_planes(default_threads()) if encoding == Planes.name else encoding,
        history=history,
        augment=augment,
        legal=legal,
        device=device,
        dtype=dtype,
        channels_last=channels_last,
        pad_to=pad_to,
        backend=backend,
    )
    random = np.random.default_rng(None if seed is None else check_int("seed", seed))
    listed = list(records) if isinstance(records, Iterable) else []
    if not listed or not all(isinstance(record, Mapping) for record in listed):
        raise UsageError(
            "collate takes a list of one or more records, each a dict as WebDataset yields it. "
            "Group them with .batched(n, collation_fn=list), or pass [record]."
        )
    if all(blocks.META in record for record in listed):
        return _collate_blocks(listed, Pooling(options, random))
    if all("history.npy" in record for record in listed):
        return collate_positions(listed, options)
    raise UsageError(
        f"The records must all be blocks (with {blocks.META}) or all single positions (with "
        f"history.npy). The first has {', '.join(map(str, listed[0]))}."
    )


def _collate_blocks(records: list[Record], pooling: Pooling) -> Batch:
    pool = pooling.pool(list(map(parsed_block, records)))

    def made_by(backend: Backend) -> Batch:
        return backend.batch(pool.in_order(backend))

    return made_by(pool.encoder.backend(pool.types, made_by))
