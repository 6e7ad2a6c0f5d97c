"""What a feed keeps from epoch to epoch: its backend, and a source of blocks for each part."""

import dataclasses
from typing import Any

import torch

from loader.batch import Batch
from loader.dataset.schema import joined_types
from loader.dataset.split import Split
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import OutputSpec
from loader.errors import PrunedError
from loader.feed import pipeline
from loader.feed.assembler import Assembler
from loader.feed.backends.base import Backend
from loader.feed.epochs import EpochData, list_blocks
from loader.feed.parts import Parts
from loader.feed.sampling import Sampling
from loader.feed.sources import AddedColumns, BlockSource, WindowSource

_SMALL_PART = 16 << 20  # bytes. An epoch may go through such a part many times, so it is kept.


@dataclasses.dataclass
class SourceCache:
    """Makes the sources of an epoch, and reuses all that it can of the last epoch's.

    The attributes are the arguments of `Feed` that say what a batch holds and how it is made.
    """

    encoding: AnyEncoding
    history: int
    legal: bool
    device: torch.device
    dtype: torch.dtype
    channels_last: bool
    resident: bool
    backend_type: type[Backend]
    kept: list[BlockSource] = dataclasses.field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": []}  # Blocks and devices stay with this process.

    def sources(self, parts: Parts, data: EpochData, sampling: Sampling) -> list[BlockSource]:
        """One for each part, all of which must have positions."""
        splits = list_blocks(parts, data)
        for number, split in enumerate(splits):
            if split.indices.start > data.indices(number).start:
                raise PrunedError(
                    f"This epoch draws on positions of {split.root} that have been pruned. Call "
                    "feed.refresh(), and let prune keep more positions than a feed's window."
                )
        parts.game()  # This refuses a part that has appeared with another game.
        game = splits[0].game
        added = [
            AddedColumns(game, self.legal, number if parts.is_mixture else None)
            for number in range(len(splits))
        ]
        types = joined_types(a.types(split.types) for a, split in zip(added, splits, strict=True))
        output = OutputSpec(game, self.device, self.dtype, self.channels_last).resolved()

        def made_for(backend: Backend, resident: bool) -> list[BlockSource]:
            return [
                self._source(number, split, added[number], data, backend, resident)
                for number, split in enumerate(splits)
            ]

        def first_batch(backend: Backend) -> Batch:
            one_step = dataclasses.replace(sampling, steps=sampling.steps[:1])
            (batch,) = pipeline.batches(made_for(backend, resident=False), one_step, threads=1)
            return batch

        backend = self.kept[0].backend if self.kept else None
        if not backend or (backend.output, backend.assembler.types) != (output, types):
            self.kept = []
            assembler = Assembler(find_encoding(self.encoding, game).bound(output), types)
            backend = self.backend_type(assembler, self.history).verified(first_batch)
        self.kept = made_for(backend, self.resident)
        return self.kept

    def _source(
        self,
        number: int,
        split: Split,
        added: AddedColumns,
        data: EpochData,
        backend: Backend,
        resident: bool,
    ) -> BlockSource:
        earlier = self.kept[number] if self.kept else None
        if data.in_memory[number]:
            return WindowSource(split, backend, added, data.indices(number), earlier)
        if earlier and not isinstance(earlier, WindowSource):
            same_data = earlier.split.indices == split.indices
            if same_data and earlier.backend is backend:
                return earlier
        source = BlockSource(split, backend, added)
        if resident or (not data.single_pass and split.bytes <= _SMALL_PART):
            source.make_resident()
        return source
