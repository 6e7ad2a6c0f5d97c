"""What a feed keeps from epoch to epoch: its backend, and a source of blocks for each part."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from loader.batch import Batch
from loader.dataset.schema import ColumnType, joined_types
from loader.dataset.split import Split
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import OutputSpec
from loader.errors import PrunedError, UsageError
from loader.feed import pipeline
from loader.feed.added_columns import AddedColumns
from loader.feed.assembler import Assembler, input_shape
from loader.feed.backends.base import Backend
from loader.feed.epochs import EpochData, list_blocks
from loader.feed.parts import Parts
from loader.feed.sampling import Sampling
from loader.feed.sources import BlockSource, WindowSource
from loader.games import Game

_TRIAL_POSITIONS = 4096
_MOST_SYMMETRIES = 256  # A sample's is one byte.
_SMALL_PART = 16 << 20  # bytes. An epoch may go through such a part many times, so it is kept.


@dataclasses.dataclass
class SourceCache:
    """Makes the sources of an epoch, and reuses all that it can of the last epoch's.

    The attributes are the arguments of `Feed` that say what a batch holds and how it is made.
    """

    encoding: AnyEncoding
    history: int
    legal: bool | str
    pad_to: int | None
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
        output, added, types = self._columns(parts, splits, data)
        output = output.resolved()

        def for_a_trial(number: int, backend: Backend) -> BlockSource:
            """It holds only the end of a window, since reading all of that would take long."""
            if not data.in_memory[number]:
                return BlockSource(splits[number], backend, added[number])
            indices = data.indices(number)[-_TRIAL_POSITIONS:]
            return WindowSource(splits[number], backend, added[number], indices, None, None)

        def first_batch(backend: Backend) -> Batch:
            one_step = dataclasses.replace(sampling, steps=sampling.steps[:1])
            sources = [for_a_trial(number, backend) for number in range(len(splits))]
            (batch,) = pipeline.batches(sources, one_step, threads=1)
            return batch

        backend = self.kept[0].backend if self.kept else None
        if not backend or (backend.output, backend.assembler.types) != (output, types):
            self.kept = []
            assembler = Assembler(find_encoding(self.encoding, output.game).bound(output), types)
            backend = self.backend_type(assembler, self.history).verified(first_batch)
        self.kept = [
            self._source(parts, number, split, added[number], data, backend)
            for number, split in enumerate(splits)
        ]
        return self.kept

    def output(self, parts: Parts) -> OutputSpec:
        """What the batches are to be. Games that cannot share a batch are an error."""
        roots = parts.games()
        boards = tuple(roots)
        output = OutputSpec(boards[0], self.device, self.dtype, self.channels_last)
        if self.pad_to:
            output = dataclasses.replace(output, game=boards[0].framed(self.pad_to), boards=boards)
            if sum(len(game.cell_maps) for game in boards) > _MOST_SYMMETRIES:
                raise UsageError(
                    f"The boards of a mixture may have {_MOST_SYMMETRIES} symmetries in all, and "
                    f"these {len(boards)} have more. Mix fewer."
                )
        for game in boards:
            if (game.framed(self.pad_to) if self.pad_to else game) != output.game:
                raise UsageError(_cannot_mix(boards[0], game, roots, bool(self.pad_to)))
            AddedColumns(game, self.legal)  # This refuses the rule of another game.
        find_encoding(self.encoding, output.game)
        return output

    def check(self, parts: Parts, data: EpochData) -> None:
        """Raise now what the first batch would raise of these options, or of a lost commit."""
        splits = list_blocks(parts, data)
        if all(data.sizes):
            self._columns(parts, splits, data)

    def input_shape(self, parts: Parts, data: EpochData) -> tuple[int, ...]:
        """The shape of one sample's inputs. It may depend on the columns that there are."""
        game = self.output(parts).game
        encoding = find_encoding(self.encoding, game)
        if not encoding.needs:
            return input_shape(encoding, OutputSpec(game, self.device), {})
        if not all(data.sizes):
            raise UsageError(
                "The encoding needs extras, and there are no positions yet to show what those "
                "are like. Call feed.refresh(wait_for=1) first."
            )
        output, _, types = self._columns(parts, list_blocks(parts, data), data)
        return input_shape(encoding, output, types)

    def _columns(
        self, parts: Parts, splits: list[Split], data: EpochData
    ) -> tuple[OutputSpec, list[AddedColumns], dict[str, ColumnType]]:
        """The output, what is added to each part's blocks, and the types that all then have."""
        output = self.output(parts)
        added = [
            AddedColumns(
                split.game,
                self.legal,
                dataset=number if parts.is_mixture else None,
                frame=output.game if self.pad_to else None,
                board_number=output.boards.index(split.game) if self.pad_to else 0,
                sampled_by=data.options.sample_by,
            )
            for number, split in enumerate(splits)
        ]
        for each, split in zip(added, splits, strict=True):
            each.check(split)
        types = joined_types(a.types(split.types) for a, split in zip(added, splits, strict=True))
        return output, added, types

    def _source(
        self,
        parts: Parts,
        number: int,
        split: Split,
        added: AddedColumns,
        data: EpochData,
        backend: Backend,
    ) -> BlockSource:
        earlier = self.kept[number] if self.kept else None
        if data.in_memory[number]:
            indices, name = data.indices(number), data.options.sample_by
            part, commit = parts.parts[number], data.commits[number]
            weights = part.weights(name, commit, indices) if name else None
            return WindowSource(split, backend, added, indices, weights, earlier)
        if earlier and not isinstance(earlier, WindowSource):
            same_data = earlier.split.indices == split.indices
            if same_data and earlier.backend is backend:
                return earlier
        source = BlockSource(split, backend, added)
        if self.resident or (not data.single_pass and split.bytes <= _SMALL_PART):
            source.make_resident()
        return source


def _cannot_mix(one: Game, other: Game, roots: Mapping[Game, object], is_padded: bool) -> str:
    found = ", and ".join(f"{roots[game]} is {game.description}" for game in (one, other))
    if is_padded:
        return f"A mixture has one game, with the same pieces and any pass, but {found}."
    message = f"A mixture has one game and one board size, but {found}."
    if one.name == other.name and one.shape != other.shape:
        message += f" To mix sizes, give pad_to={max(*one.shape, *other.shape)}."
    return message
