"""Numbering all the positions that were read, in an order that depends on their content alone.

A position's number is its *ordinal*. The shuffle is a permutation of the ordinals, so the same
positions give the same shards however their files are named, listed or shared among tasks.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.chunks import Chunk, common_game_numbers
from loader.conversion.exchange import Piece
from loader.conversion.runner import Handle
from loader.dataset.widths import width_with_lists
from loader.errors import DataError
from loader.games import Game
from loader.table.origins import Origins
from loader.table.positions import Positions, starts_of
from loader.table.schema import ColumnType, joined_types

NUMBERS = ("ordinal", "split", "source_row")  # the scratch columns that numbering gives a table


@dataclass(frozen=True)
class Corpus:
    """All that was read. The positions themselves stay with the runner, in `parts`."""

    game: Game
    parts: list[Piece]  # once prepared, with `types` and the scratch columns `NUMBERS`
    positions: int  # that the filters kept
    ordinals: int  # how many were read, but for the forgotten ones
    forgotten: int  # the positions of the games that were left out whole, and so were not numbered
    held_out: int  # by game, or in the datasets that they came from
    types: dict[str, ColumnType]
    width: int  # how many usual positions one counts as, where blocks, shards and tasks are sized
    origins: Origins
    digest: str  # a hash of all the positions
    distinct_games: int  # in files


@dataclass(frozen=True)
class _Numbering:
    """All that a task needs to number one chunk."""

    version: np.ndarray
    firsts: np.ndarray  # int64 (g,): each game's first ordinal
    sizes: np.ndarray
    types: dict[str, ColumnType]
    first_source_row: int  # of the files, whose source rows follow the datasets'
    source_row_dtype: type
    game_numbers: frozenset[str]


def number_positions(chunks: Sequence[tuple[Handle, Chunk]], of_datasets: Origins) -> Corpus:
    """Give each position an ordinal: games in order of their digests, rows in order of the file.

    Copies of one game get different ordinals, so that they part in the shuffle. Which copy comes
    first matters only to their sources.
    """
    digests = np.concatenate([chunk.digests for _, chunk in chunks])
    sizes = np.concatenate([chunk.sizes for _, chunk in chunks])
    names = np.array([name for _, chunk in chunks for name in _file_names(chunk)], object)
    order = np.lexsort(digests.T)  # Stable, so the parts of a large file stay in order.
    ordered = digests[order]
    is_last = np.ones(len(order), np.bool_)  # of equal digests
    is_last[:-1] = (ordered[1:] != ordered[:-1]).any(axis=1)
    is_first = np.roll(is_last, 1)
    copies = np.flatnonzero(~(is_first & is_last))
    # Copies go in the order of their files' names, whichever task read them.
    by_name = np.unique(names[order[copies]], return_inverse=True)[1]
    order[copies] = order[copies][np.lexsort([by_name, *ordered[copies].T])]

    ends = np.cumsum(sizes[order])
    firsts = np.empty_like(sizes)
    firsts[order] = ends - sizes[order]
    types = joined_types(chunk.types for _, chunk in chunks)
    first_source_row = of_datasets.end
    dtype = np.uint32 if first_source_row + sizes.sum() < 2**32 else np.int64
    game_numbers = common_game_numbers([chunk for _, chunk in chunks])
    types |= dict.fromkeys(game_numbers, ColumnType(np.dtype(dtype).name))

    # Of the datasets' sources, only those are kept of which a filter kept some position.
    used = [chunk.used for _, chunk in chunks if chunk.used is not None and not chunk.origins]
    if used:
        of_datasets = of_datasets.only(np.isin(of_datasets.spans["start"], np.concatenate(used)))
    parts = []
    origins = [of_datasets]
    first_game = 0
    for handle, chunk in chunks:
        games = slice(first_game, first_game + len(chunk.sizes))
        first_game = games.stop
        numbering = _Numbering(
            chunk.version, firsts[games], chunk.sizes, types, first_source_row, dtype, game_numbers
        )
        if kept := int(chunk.kept.sum()):
            parts.append(Piece(handle, kept, functools.partial(_numbered, numbering)))
        if chunk.origins:
            origins.append(_final_origins(chunk, chunk.origins, first_source_row + firsts[games]))

    positions = sum(part.positions for part in parts)
    entries = sum((chunk.entries for _, chunk in chunks), Counter[str]())
    # Where a large file was cut into parts is no part of the identity, so equal digests merge.
    return Corpus(
        game=chunks[0][1].game,
        parts=parts,
        positions=positions,
        ordinals=int(sizes.sum()),
        forgotten=sum(chunk.forgotten_rows for _, chunk in chunks),
        held_out=sum(chunk.held_out for _, chunk in chunks),
        types=types,
        width=width_with_lists(types, entries, positions),
        origins=Origins.join(origins),
        digest=hashlib.sha256(ordered[is_last].tobytes() + ends[is_last].tobytes()).hexdigest(),
        distinct_games=int((names[order[is_last]] != "").sum()),
    )


def _file_names(chunk: Chunk) -> list[str]:
    """The file that each of the chunk's games came from, or "" for a dataset's shard."""
    origins = chunk.origins
    if not origins:
        return [""] * len(chunk.sizes)
    files = origins.spans["file"][origins.find(starts_of(chunk.sizes))]
    return [origins.texts[file] for file in files.tolist()]


def _final_origins(chunk: Chunk, origins: Origins, first_source_rows: np.ndarray) -> Origins:
    """The spans that are still in use, moved to their games' int64 (g,) first source rows."""
    if chunk.used is not None:
        origins = origins.only(np.isin(origins.spans["start"], chunk.used))
    shifts = first_source_rows - starts_of(chunk.sizes)
    return origins.moved(shifts[origins.games_of_spans(chunk.sizes)])


def _numbered(numbering: _Numbering, table: Positions) -> Positions:
    """A chunk's table, with the types of the whole corpus and the scratch columns `NUMBERS`."""
    scratch, sizes = table.scratch, numbering.sizes
    if scratch["version"] != numbering.version:  # Ray read it again after losing a node.
        raise DataError(
            "A source changed during the conversion, so nothing was published. "
            "Run the same command again when nothing is writing to it."
        )
    rows = scratch.get("row", slice(None))
    shift = numbering.firsts - starts_of(sizes)
    ordinal = (np.arange(sizes.sum()) + np.repeat(shift, sizes))[rows]
    source_row = scratch.get("source_row", ordinal + numbering.first_source_row)
    numbers = {name: table[name] + source_row for name in numbering.game_numbers}
    table = table.keep_scratch("split").with_columns(**numbers).astype(numbering.types)
    return table.with_scratch(
        ordinal=ordinal, source_row=source_row.astype(numbering.source_row_dtype)
    )
