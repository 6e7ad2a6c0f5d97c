"""What is timed. Each makes batches for ever, with shuffle, symmetries and checksums."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from zlib_ng import zlib_ng

import loader
from loader.batching.backends.base import Backend
from loader.batching.backends.triton_backend import TritonBackend
from loader.batching.encoder import Encoder
from loader.batching.options import Options
from loader.bench import limit
from loader.dataset.export import position_records
from loader.dataset.manifest import from_words
from loader.dataset.snapshot import Snapshot
from loader.encodings.base import Tensors
from loader.encodings.planes import Planes
from loader.feed import pipeline
from loader.feed.sampling import Batching, Sampling
from loader.feed.supply import Supply, in_groups
from loader.storage import locate
from loader.table.addresses import as_blocks
from loader.table.layouts import boards
from loader.table.schema import HISTORY_LENGTH

Batches = Generator[Any, None, None]

# A rate counts whole batches, so every batch must be full.
_OPTIONS: dict[str, Any] = {"augment": True, "pad_last": True, "world_size": 1}


class _WithoutTheLaunch(TritonBackend):
    """All that the host does for a feed on CUDA, except to pin, to send and to launch."""

    # CUDA's allocator hands the same memory out again. The CPU's would ask the system each time.
    _inputs: Tensor | None = None

    def launch(self, *_: Any) -> None:
        pass

    def encode(self, rows: Tensor, to_play: Tensor, needed: Tensors) -> tuple[Tensor, Tensors]:
        assert isinstance(self.encoding, Planes)
        if self._inputs is None or len(self._inputs) < len(to_play):
            self._inputs = self.encoding.empty(len(to_play))
        return self._inputs[: len(to_play)], {}

    def verified(self, first_batch: Any) -> Backend:
        return self


class Workloads:
    """The workloads for the `train` split of one dataset."""

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self.split = Snapshot.open(locate(dataset)).split("train")
        self.game = self.split.game

    def feed(self, batch_size: int, **options: Any) -> Batches:
        return epochs(loader.Feed(self.dataset, batch_size, **_OPTIONS, **options))

    def mixture(self, batch_size: int) -> Batches:
        """A feed that mixes the dataset with itself."""
        # A slash after the path makes a second key for the same dataset.
        path, _, query = self.dataset.partition("?")
        respelt = f"{path}/?{query}" if query else f"{path}/"
        parts = {self.dataset: 0.7, respelt: 0.3}
        return epochs(loader.Feed(parts, batch_size, **_OPTIONS))

    def host_side(self, batch_size: int) -> Batches:
        """The host's work for a feed on CUDA. The batches' tensors are never filled."""
        feed = loader.Feed(self.dataset, batch_size, **_OPTIONS)
        feed._pipeline.options.backend = _WithoutTheLaunch
        return epochs(feed)

    def streaming_stores(self, batch_size: int, threads: int, encoding: str = "planes") -> Batches:
        """The machine's limit. Each item stands for `limit.BATCHES_A_CALL` batches."""
        planes = next(self.feed(limit.SAMPLES, encoding=encoding)).inputs.numpy()
        return limit.streaming_stores(planes, batch_size, threads)

    def ones(self, batch_size: int) -> Batches:
        """A new tensor of ones for each batch, in the shape of its planes."""
        return again(lambda: torch.ones(batch_size, *Planes().shape(self.game)))

    def refill(self, batch_size: int, device: str = "cpu") -> Batches:
        """One tensor in the shape of a batch's planes, filled again for each batch."""
        tensor = torch.empty(batch_size, *Planes().shape(self.game), device=device)
        return again(lambda: tensor.fill_(1))

    def read(self) -> Batches:
        """Blocks, read and verified as many at a time as a feed does. An item is a block."""
        supply = self.supply()
        groups = in_groups(np.arange(len(supply.firsts)), supply.blocks_a_read)
        for numbers in itertools.cycle(groups):
            yield from itertools.repeat(self.split.read_in_place(numbers), len(numbers))

    def bare_read(self) -> Batches:
        """The least that any feed must do for a block on a disk: one `preadv` and its CRC-32."""
        with contextlib.ExitStack() as files:
            blocks = []
            for number, (_, shard) in enumerate(self.split.shards):
                file = files.enter_context(open(self.split.file(number).path, "rb"))
                lengths = from_words(shard.block_bytes)
                for end, length in zip(lengths.cumsum().tolist(), lengths.tolist(), strict=True):
                    blocks.append((file.fileno(), end - length, length))
            buffer = memoryview(bytearray(max(length for _, _, length in blocks)))
            for descriptor, offset, length in itertools.cycle(blocks):
                os.preadv(descriptor, [buffer[:length]], offset)
                yield zlib_ng.crc32(buffer[:length])

    def supply(self, **options: Any) -> Supply:
        """The blocks, with the backend that a feed with these options would have."""
        encoder = Encoder(Options(**options), self.game)
        backend = encoder.backend(encoder.types(self.split.types, self.game), first_batch=None)
        return Supply(self.split, encoder, backend, {})

    def raw(self, batch_size: int) -> Batches:
        """Samples that are shuffled and gathered on the host, but not encoded."""
        supply = self.supply()
        batching = Batching(batch_size, last="pad")
        for epoch in itertools.count():
            sampling = Sampling(
                seed=0,
                shuffle=True,
                augment=True,
                starts=(epoch * supply.positions,),
                quotas=(supply.positions,),
                served=(0,),
                steps=batching.steps(supply.positions),
                single_pass=True,
                batching=batching,
            )
            with pipeline.gathered([supply], sampling) as segments:
                for samples, length in segments:
                    for start in range(0, length, batch_size):
                        yield samples.slice(start, start + batch_size)

    def device_bytes(self) -> float:
        """Return how many bytes the Triton backend sends to the device for each position."""
        backend = TritonBackend(self.supply().backend.assembler, HISTORY_LENGTH)
        table = self.split.read_block(0).astype(backend.assembler.types)
        block = backend.keep(as_blocks(table, backend.slots))
        return float(block.memory[0].nbytes / block.size[0])

    def numba_encoder(self, batch_size: int) -> Batches:
        """The Numba backend, encoding the same gathered samples again and again."""
        backend, samples = self.supply().backend, next(self.raw(batch_size))
        return again(lambda: backend.prepare(samples, 0, batch_size, batch_size))

    def torch_encoder(self, batch_size: int, device: str = "cpu") -> Batches:
        """The torch backend, encoding the same gathered samples again and again."""
        backend = self.supply(backend="torch", device=device).backend
        transfer = backend.prepare(next(self.raw(batch_size)), 0, batch_size, batch_size)
        return again(lambda: list(backend.finish(transfer)))

    def equality_and_stack(self, batch_size: int, device: str = "cpu") -> Batches:
        """Planes the usual way in torch, from ready boards that are first copied to the device."""
        samples = next(self.raw(batch_size))
        history = torch.from_numpy(boards(samples, self.game))
        if torch.device(device).type == "cuda":
            history = history.pin_memory()
        sides = torch.tensor(samples["to_play"], device=device)
        kinds = self.game.piece_kinds
        return again(lambda: _stacked(history.to(device, non_blocking=True), sides, kinds))

    def ready_boards(self, batch_size: int) -> Batches:
        """`encode_batch` on ready-made boards. It is for Gomoku."""
        samples = next(self.raw(batch_size))
        history = torch.from_numpy(boards(samples, self.game))
        sides = torch.tensor(samples["to_play"])
        return again(lambda: loader.encode_batch(history, sides))

    def live_games(self, batch_size: int) -> Batches:
        """`encode_moves` on the same positions, as Python lists. It is for Gomoku."""
        samples = next(self.raw(batch_size))
        games = [moves.tolist() for moves in np.split(samples["cells"], samples.offsets()[1:-1])]
        return again(lambda: loader.encode_moves(games, self.game.name, self.game.size))

    def collate(self) -> Batches:
        """`collate` on a stock WebDataset pipeline, which reads and decodes. An item is a block."""
        shards = loader.Dataset(self.dataset).shards
        while True:
            for record in _stock_pipeline(shards).decode():
                yield loader.collate([record])

    def stage(self, batch_size: int) -> Batches:
        """`batches` on a stock WebDataset pipeline that never ends, so that every batch is full."""
        pipeline = _stock_pipeline(loader.Dataset(self.dataset).shards).decode()
        records = itertools.chain.from_iterable(itertools.repeat(pipeline))
        yield from loader.batches(batch_size, augment=True)(records)

    def lookups(self, batch_size: int) -> Batches:
        """Random positions of a resident `Dataset`, under random symmetries."""
        data, random = self._resident, np.random.default_rng(0)
        first, stop = data.indices.start, data.indices.stop
        return again(lambda: data.get(random.integers(first, stop, batch_size), augment=True))

    @functools.cached_property
    def _resident(self) -> "loader.Dataset":
        return loader.Dataset(self.dataset, resident=True)

    def export_sample(self, file: Path) -> None:
        """Write the first block as a tar with one record for each position."""
        file.write_bytes(position_records(self.split.read_block(0), self.game, 0))

    def stock_webdataset(self, file: Path, batch_size: int) -> Batches:
        """Stock WebDataset on the tar that `export_sample` wrote, with no symmetry or checksum."""

        def records() -> Iterator[Any]:
            shards = _stock_pipeline([str(file)])
            while True:
                yield from shards.shuffle(1000).decode()

        stream = records()
        return again(lambda: loader.collate(itertools.islice(stream, batch_size)))


def _stacked(boards: Tensor, to_play: Tensor, kinds: int) -> Tensor:
    """float32 planes from (B, 8, H, W) boards and (B,) sides."""
    side = to_play.to(boards.dtype).view(-1, 1, 1, 1)
    own = [side, *(kind * side for kind in range(2, kinds + 1))]
    pieces = [boards == piece for piece in own] + [boards == -piece for piece in own]
    is_black = (side > 0).expand(-1, 1, *boards.shape[2:])
    return torch.cat((torch.stack(pieces, dim=2).flatten(1, 2), is_black), dim=1).float()


def _stock_pipeline(shards: list[str]) -> Any:
    """Return a WebDataset that reads all of the shards, even if this is one rank of several."""
    import webdataset

    keep_all_shards: Any = iter
    return webdataset.WebDataset(shards, shardshuffle=False, nodesplitter=keep_all_shards)


def epochs(feed: "loader.Feed") -> Batches:
    """Yield the feed's batches, epoch after epoch."""
    while True:
        yield from feed


def again(make: Callable[[], Any]) -> Batches:
    """Call `make` for ever, and yield its results."""
    while True:
        yield make()
