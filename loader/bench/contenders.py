"""What is timed. Each makes batches for ever, with shuffle, symmetries and checksums."""

import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import torch

import loader
from loader.encodings.encoding import Target
from loader.encodings.planes import Planes
from loader.feed.device import DeviceAssembler
from loader.feed.host import HostAssembler
from loader.feed.order import Order
from loader.feed.parcel import pack
from loader.feed.pipeline import raw_batches
from loader.feed.windows import Sampling
from loader.layouts import boards
from loader.positions import BOARDS, Positions
from loader.shards.manifest import read_manifest
from loader.shards.split import Split
from loader.storage import locate
from loader.tools.export import position_records

Batches = Generator[Any, None, None]


class Contenders:
    def __init__(self, dataset: str) -> None:
        root = locate(dataset)
        self.dataset, self.split = dataset, Split(root, read_manifest(root), "train")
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

    def raw(self, batch_size: int) -> Generator[Positions, None, None]:
        split, sampling = self.split, Sampling(batch_size, 0, 1, augment=True, history=BOARDS)
        for epoch in itertools.count():
            order = Order(split.block_sizes, split.lanes, 0, epoch, shuffle=True)
            with raw_batches(split, order, sampling, range(0, split.positions, batch_size)) as made:
                yield from made

    def host_side(self, batch_size: int, pinned: bool = False) -> Batches:
        """All that a feed for an accelerator does before the copy."""
        return (pack(samples, pinned) for samples in self.raw(batch_size))

    def numba_encoder(self, batch_size: int) -> Batches:
        assembler = HostAssembler(Planes().bound(Target(self.game, torch.device("cpu"))))
        samples = assembler.prepare(next(self.raw(batch_size)))
        return _again(lambda: assembler.assemble(samples))

    def torch_encoder(self, batch_size: int, device: str = "cpu") -> Batches:
        assembler = DeviceAssembler(
            Planes().bound(Target(self.game, torch.device(device)).resolved())
        )
        delivery = assembler.send(next(self.raw(batch_size)))
        return _again(lambda: assembler.receive(delivery))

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
