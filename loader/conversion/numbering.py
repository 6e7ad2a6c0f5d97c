"""All that was read, numbered in an order that depends on content alone."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.exchange import Part
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import Chunk
from loader.conversion.runner import Handle
from loader.dataset.table import Positions
from loader.errors import DataError
from loader.games import Game


@dataclass(frozen=True)
class Corpus:
    game: Game
    parts: list[Part]  # once prepared, with the scratch columns `ordinal` and `split`
    positions: int
    held_out: int  # by game
    constants: dict[str, np.ndarray]  # the columns that have one value throughout
    digest: str
    distinct_games: int


def number_positions(chunks: Sequence[tuple[Handle, Chunk]], options: BuildOptions) -> Corpus:
    """Give each position an ordinal: games in order of their digests, rows in order of the file.

    Copies of one game get different ordinals, so that they part in the shuffle. Which copy comes
    first cannot matter.
    """
    digests = np.concatenate([chunk.digests for _, chunk in chunks])
    sizes = np.concatenate([chunk.sizes for _, chunk in chunks])
    order = np.lexsort(digests.T)  # Stable, so the parts of a large file stay in order.
    ends = np.cumsum(sizes[order])
    firsts = np.empty_like(sizes)
    firsts[order] = ends - sizes[order]
    threshold = options.holdout_threshold if options.holdout_by == "game" else 0
    held_out = digests[:, 0] < np.uint64(threshold)

    parts, start = [], 0
    for handle, chunk in chunks:
        games = slice(start, start := start + len(chunk.sizes))
        prepare = functools.partial(_numbered, firsts[games], chunk.sizes, held_out[games])
        parts.append(Part(handle, int(chunk.sizes.sum()), prepare))

    # Where a large file was cut into parts is no part of the identity, so equal digests merge.
    ordered = digests[order]
    last = np.append((ordered[1:] != ordered[:-1]).any(axis=1), True)
    digest = hashlib.sha256(ordered[last].tobytes() + ends[last].tobytes()).hexdigest()
    constants = {
        name: value
        for name, value in chunks[0][1].constants.items()
        if all(chunk.constants.get(name) == value for _, chunk in chunks)
    }
    game = chunks[0][1].game
    return Corpus(
        game, parts, int(ends[-1]), int(sizes[held_out].sum()), constants, digest, int(last.sum())
    )


def _numbered(
    firsts: np.ndarray, sizes: np.ndarray, held_out: np.ndarray, table: Positions
) -> Positions:
    if len(table) != sizes.sum():  # Ray read it again after losing a node, and it differed.
        raise DataError("A source changed during the conversion. Run the same command again.")
    ordinal = np.arange(len(table)) + np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)
    return table.with_scratch(ordinal=ordinal, split=np.repeat(held_out, sizes).view(np.uint8))
