"""`batches`: the stage of a WebDataset pipeline that turns its blocks into shuffled batches.

One thread runs the stages before it and fills a *pool* of several blocks. Meanwhile the pool
before is shuffled as a whole, and encoded on further threads.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from loader.batching.backends.base import Backend, default_threads
from loader.batching.batch import Batch
from loader.batching.gather import Segment
from loader.batching.options import Options, checked_batch_size
from loader.batching.ranks import any_rank
from loader.batching.records import BlockRows, Pool, Pooling, Record, parsed_block
from loader.dataset.blocks import META
from loader.encodings import AnyEncoding
from loader.errors import UsageError, check_bool, check_int
from loader.table.positions import starts_of
from loader.table.schema import HISTORY_LENGTH
from loader.threads import OrderedMap

# A pool is full at either, unless one batch is larger.
_POOL_POSITIONS, _POOL_BYTES = 1 << 16, 32 << 20


def batches(
    batch_size: int,
    *,
    encoding: AnyEncoding = "planes",
    history: int = HISTORY_LENGTH,
    augment: bool = False,
    legal: bool | str = False,
    shuffle: bool = True,
    seed: int | None = None,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    pad_to: int | None = None,
    backend: str | None = None,
) -> Callable[[Iterable[Record]], Iterator[Batch]]:
    """Make a stage for a WebDataset pipeline's `compose`, which turns blocks into batches.

    Args:
        batch_size: Samples in each batch. A pass's last may have fewer.
        shuffle: Mix the positions of several blocks. If False, they keep the records' order.
        seed: With one, the same records give the same batches on every pass, though each rank
            and worker has its own. By default, each pass shuffles and turns afresh.
        encoding, history, augment, legal, device, dtype, channels_last, pad_to, backend: As for
            `Feed`.

    Returns:
        A function that takes records, decoded or not, and yields a `Batch` at a time.

    Example:
        >>> import webdataset
        >>> shards = webdataset.WebDataset(loader.Dataset("data/shards").shards, shardshuffle=100)
        >>> next(iter(shards.compose(loader.batches(64, augment=True)))).inputs.shape
        torch.Size([64, 17, 15, 15])
    """
    options = Options(
        encoding=encoding,
        history=history,
        augment=augment,
        legal=legal,
        device=device,
        dtype=dtype,
        channels_last=channels_last,
        pad_to=pad_to,
        backend=backend,
    )
    return functools.partial(
        _one_pass,
        checked_batch_size(batch_size),
        options,
        check_bool("shuffle", shuffle),
        None if seed is None else check_int("seed", seed),
    )


def _one_pass(
    size: int, options: Options, shuffle: bool, seed: int | None, records: Iterable[Record]
) -> Iterator[Batch]:
    if get_worker_info() and options.device.type != "cpu":
        raise UsageError(
            f"A DataLoader worker cannot make batches on {options.device}. Compose the stage onto "
            "the WebLoader, so that workers only read, or make it with device='cpu'."
        )
    # The stages before start on the caller's thread, since a DataLoader forks and notes its device.
    records = iter(records)
    records = itertools.chain(list(itertools.islice(records, 1)), records)
    # Ranks and workers that draw the same shards must not make the same batches of them.
    worker = get_worker_info()
    entropy = None if seed is None else [seed, any_rank(), worker.id if worker else 0]
    for_symmetries, for_order = np.random.default_rng(entropy).spawn(2)
    pooling = Pooling(options, for_symmetries)
    with OrderedMap(pooling.pool, _pieces_by_pool(records, size), "read", io=True) as pools:
        for pool in pools:
            trial = functools.partial(_first_batch, pool, size)
            backend = pool.encoder.backend(pool.types, trial)
            segment = pool.in_order(backend)
            if shuffle:
                segment = _taken(segment, for_order.permutation(len(segment)))
            yield from _encoded(backend, segment, size)


def _pieces_by_pool(records: Iterable[Record], size: int) -> Iterator[list[BlockRows]]:
    """Each pool but the last has a whole number of batches, so a block may be cut between two."""
    pieces: list[BlockRows] = []
    positions = held_bytes = 0
    for record in records:
        if not (isinstance(record, Mapping) and META in record):
            found = ", ".join(map(str, record)) if isinstance(record, Mapping) else type(record)
            raise UsageError(
                f"loader.batches takes the blocks of a dataset's shards, each a dict with {META}, "
                f"but it got {found}. For exported positions, use loader.collate."
            )
        piece = parsed_block(record)
        table = piece.table
        positions += len(table)
        held_bytes += sum(values.nbytes for values in table.columns.values())
        cut = len(table) - positions % size
        if cut <= 0 or (positions < _POOL_POSITIONS and held_bytes < _POOL_BYTES):
            pieces.append(piece)
            continue
        yield [*pieces, piece._replace(table=table.slice(0, cut))]
        rest = piece._replace(table=table.slice(cut, len(table)), first=piece.first + cut)
        positions, held_bytes = len(rest.table), 0
        pieces = [rest] if positions else []
    if pieces:
        yield pieces


def _taken(whole: Segment, places: np.ndarray) -> Segment:
    """The samples at these int64 places of a segment that has all rows of its blocks."""
    sizes = whole.blocks.size
    block = np.arange(len(sizes)).repeat(sizes).take(places)
    return Segment.of_rows(whole.blocks, whole.keys, block, places - starts_of(sizes).take(block))


def _first_batch(pool: Pool, size: int, backend: Backend) -> Batch:
    whole = pool.in_order(backend)
    return backend.batch(_taken(whole, np.arange(min(size, len(whole)))))


def _encoded(backend: Backend, segment: Segment, size: int) -> Iterator[Batch]:
    gathered, count = backend.gather(segment), len(segment)
    in_full_batches, step = count - count % size, size * backend.batches_in_group(size)
    groups = [(at, min(at + step, in_full_batches), size) for at in range(0, in_full_batches, step)]
    if in_full_batches < count:
        groups.append((in_full_batches, count, count - in_full_batches))

    def prepare(group: tuple[int, int, int]) -> Any:
        return backend.prepare(gathered, *group)

    with contextlib.ExitStack() as stack:
        prepared: Iterator[Any] = map(prepare, groups)
        if threads := backend.threads(default_threads()):
            ahead = max(threads, backend.least_ahead)
            prepared = stack.enter_context(OrderedMap(prepare, groups, "batch", threads, ahead))
        for group in prepared:
            yield from backend.finish(group)
