"""What is timed. Each makes batches for ever, with shuffle, symmetries and checksums."""

import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import torch

import loader
from loader.dataset.export import position_records
from loader.dataset.layouts import boards
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.snapshot import Snapshot
from loader.encodings.base import OutputSpec
from loader.encodings.planes import Planes
from loader.feed import pipeline
from loader.feed.assembler import Assembler
from loader.feed.backends import BACKENDS
from loader.feed.backends.base import Backend
from loader.feed.blocks import BlockSource
from loader.feed.order import Order
from loader.feed.pipeline import Sampling
from loader.storage import locate

Batches = Generator[Any, None, None]


class Workloads:
    def __init__(self, dataset: str) -> None:
        self.dataset, self.split = dataset, Snapshot.open(locate(dataset)).split("train")
        self.game = self.split.game

    def feed(self, batch_size: int, **options: Any) -> Batches:
        feed = loader.Feed(self.dataset, batch_size, augment=True, world_size=1, **options)
        for epoch in itertools.count():
            feed.set_epoch(epoch)
            yield from feed

    def ones(self, batch_size: int) -> Batches:
        return _again(lambda: torch.ones(batch_size, *Planes().shape(self.game)))

    def refill(self, batch_size: int, device: str = "cpu") -> Batches:
        tensor = torch.empty(batch_size, *Planes().shape(self.game), device=device)
        return _again(lambda: tensor.fill_(1))

    def read(self) -> Batches:
        """Blocks, read and verified one after another."""
        while True:
            yield from self.split.blocks()

    def backend(self, name: str, device: str = "cpu") -> Backend:
        encoding = Planes().bound(OutputSpec(self.game, torch.device(device)).resolved())
        return BACKENDS[name](Assembler(encoding, self.split.types), HISTORY_LENGTH)

    def epochs(self, batch_size: int) -> Iterator[Sampling]:
        split = self.split
        for epoch in itertools.count():
            order = Order(split.block_sizes, split.lanes, 0, epoch, shuffle=True)
            yield Sampling(order, range(0, split.positions, batch_size), batch_size, 0, 1, True)

    def raw(self, batch_size: int) -> Batches:
        """Samples that are shuffled and gathered on the host, but not encoded."""
        source = BlockSource(self.split, self.backend("numba"))
        for sampling in self.epochs(batch_size):
            with pipeline.gathered(source, sampling) as segments:
                for samples, length in segments:
                    for start in range(0, length, batch_size):
                        yield samples.slice(start, start + batch_size)

    def host_side(self, batch_size: int) -> Batches:
        """All that a feed for an accelerator does before the copy."""
        backend = self.backend("torch")
        return (backend.prepare(samples, 0, batch_size) for samples in self.raw(batch_size))

    def numba_encoder(self, batch_size: int) -> Batches:
        backend, samples = self.backend("numba"), next(self.raw(batch_size))
        return _again(lambda: backend.prepare(samples, 0, batch_size))

    def torch_encoder(self, batch_size: int, device: str = "cpu") -> Batches:
        backend = self.backend("torch", device)
        transfer = backend.prepare(next(self.raw(batch_size)), 0, batch_size)
        return _again(lambda: backend.finish(transfer))

    def equality_and_stack(self, batch_size: int) -> Batches:
        """The plain way, with no symmetry to apply and no argument to check."""
        samples = next(self.raw(batch_size))
        history = torch.from_numpy(boards(samples, self.game))
        side = torch.tensor(samples["to_play"]).view(-1, 1, 1, 1)
        size = self.game.size

        def encode() -> torch.Tensor:
            stones = torch.stack((history == side, history == -side), 2).flatten(1, 2)
            return torch.cat((stones, (side == 1).expand(-1, 1, size, size)), 1).float()

        return _again(encode)

    def export_sample(self, file: Path) -> None:
        file.write_bytes(position_records(self.split.read_block(0), self.game, 0))

    def stock_webdataset(self, file: Path, batch_size: int) -> Batches:
        """One record a position. It is spared the symmetries and the checksums."""
        import webdataset

        def records() -> Iterator[Any]:
            whole: Any = iter
            source = webdataset.WebDataset([str(file)], shardshuffle=False, nodesplitter=whole)
            while True:
                yield from source.shuffle(1000).decode()

        stream = records()
        return _again(lambda: loader.collate(itertools.islice(stream, batch_size)))


def _again(make: Callable[[], Any]) -> Batches:
    while True:
        yield make()
