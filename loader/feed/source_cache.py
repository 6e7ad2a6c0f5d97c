"""What a feed keeps from epoch to epoch: its backend, and a source of blocks for each part."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from loader.batching.added_columns import AddedColumns
from loader.batching.assembler import Assembler, input_shape
from loader.batching.backends.base import Backend
from loader.batching.batch import Batch
from loader.dataset.split import Split
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import OutputSpec
from loader.errors import PrunedError, UsageError
from loader.feed import pipeline
from loader.feed.epochs import Draw, Draws
from loader.feed.parts import Part, Parts
from loader.feed.sampling import Sampling
from loader.feed.sources import BlockSource, WindowSource
from loader.feed.weighting import Weights
from loader.games import Game
from loader.table.schema import ColumnType, joined_types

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
    kept: dict[int, BlockSource] = dataclasses.field(default_factory=dict)  # by part

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": {}}  # Blocks and devices stay with this process.

    def sources(self, parts: Parts, draws: Draws, sampling: Sampling) -> list[BlockSource]:
        """One for each part that has positions."""
        splits = _splits(parts, draws)
        for number, split in splits.items():
            if split.indices.start > draws[number].indices.start:
                raise PrunedError(
                    f"This epoch draws on positions of {split.root} that have been pruned. Call "
                    "feed.refresh(), and let prune keep more positions than a feed's window."
                )
        output, added, types = self._columns(parts, splits, draws)
        output = output.resolved()

        def for_a_trial(number: int, backend: Backend) -> BlockSource:
            """It holds only the end of a window, since reading all of that would take long."""
            if not draws[number].in_memory:
                return BlockSource(splits[number], backend, added[number])
            indices = draws[number].indices[-_TRIAL_POSITIONS:]
            draw = draws[number]._replace(indices=indices, pass_length=len(indices))
            return WindowSource(splits[number], backend, added[number], draw, None, None)

        def first_batch(backend: Backend) -> Batch:
            sources = [for_a_trial(number, backend) for number in splits]
            (batch,) = pipeline.batches(sources, dataclasses.replace(sampling, steps=1), threads=1)
            return batch

        backend = next((source.backend for source in self.kept.values()), None)
        if not backend or (backend.output, backend.assembler.types) != (output, types):
            self.kept = {}
            assembler = Assembler(find_encoding(self.encoding, output.game).bound(output), types)
            backend = self.backend_type(assembler, self.history).verified(first_batch)
        kept: dict[int, BlockSource] = {}
        for number, split in splits.items():
            draw, earlier = draws[number], self.kept.get(number)
            if draw.in_memory:
                weights = _weights(parts.parts[number], draw)
                kept[number] = WindowSource(split, backend, added[number], draw, weights, earlier)
            elif _still_serves(earlier, split, backend):
                kept[number] = self.kept[number]
            else:
                kept[number] = BlockSource(split, backend, added[number])
                if self.resident or (not sampling.single_pass and split.bytes <= _SMALL_PART):
                    kept[number].make_resident()
        self.kept = kept
        return list(kept.values())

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

    def check(self, parts: Parts, draws: Draws) -> None:
        """Raise now what the first batch would raise of these options, or of a lost commit."""
        if splits := _splits(parts, draws):
            self._columns(parts, splits, draws)

    def input_shape(self, parts: Parts, draws: Draws) -> tuple[int, ...]:
        """The shape of one sample's inputs. It may depend on the columns that there are."""
        game = self.output(parts).game
        encoding = find_encoding(self.encoding, game)
        if not encoding.needs:
            return input_shape(encoding, OutputSpec(game, self.device), {})
        if not (splits := _splits(parts, draws)):
            raise UsageError(
                "The encoding needs extras, and there are no positions yet to show what those "
                "are like. Call feed.refresh(wait_for=1) first."
            )
        output, _, types = self._columns(parts, splits, draws)
        return input_shape(encoding, output, types)

    def _columns(
        self, parts: Parts, splits: dict[int, Split], draws: Draws
    ) -> tuple[OutputSpec, dict[int, AddedColumns], dict[str, ColumnType]]:
        """The output, what is added to each part's blocks, and the types that all then have."""
        output, added = self.output(parts), {}
        for number, split in splits.items():
            added[number] = AddedColumns(
                split.game,
                self.legal,
                dataset=number if parts.is_mixture else None,
                frame=output.game if self.pad_to else None,
                board_number=output.boards.index(split.game) if self.pad_to else 0,
                sampled_by=draws[number].sample_by,
            )
            added[number].check(split)
        types = joined_types(added[number].types(split.types) for number, split in splits.items())
        return output, added, types


def _splits(parts: Parts, draws: Draws) -> dict[int, Split]:
    """By the number of each part that has positions: the epoch's blocks that were not pruned."""
    return {
        number: part.starting_at(draw.commit, draw.indices.start, exactly=not draw.in_memory)
        for number, (part, draw) in enumerate(zip(parts.parts, draws, strict=True))
        if draw.indices
    }


def _weights(part: Part, draw: Draw) -> Weights | None:
    return part.weights(draw.sample_by, draw.commit, draw.indices) if draw.sample_by else None


def _still_serves(earlier: BlockSource | None, split: Split, backend: Backend) -> bool:
    if earlier is None or isinstance(earlier, WindowSource):
        return False
    return earlier.split.indices == split.indices and earlier.backend is backend


def _cannot_mix(one: Game, other: Game, roots: Mapping[Game, object], is_padded: bool) -> str:
    found = ", and ".join(f"{roots[game]} is {game.description}" for game in (one, other))
    if is_padded:
        return f"A mixture has one game, with the same pieces and any pass, but {found}."
    message = f"A mixture has one game and one board size, but {found}."
    if one.name == other.name and one.shape != other.shape:
        message += f" To mix sizes, give pad_to={max(*one.shape, *other.shape)}."
    return message
