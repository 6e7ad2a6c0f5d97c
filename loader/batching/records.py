"""Records from a WebDataset pipeline of the user's own → blocks for one backend."""

import contextlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loader.batching.backends.base import Backend
from loader.batching.encoder import Encoder, shared_encoder
from loader.batching.gather import BLOCK_KEY, Segment
from loader.batching.options import Options
from loader.dataset import blocks
from loader.dataset.snapshot import Snapshot
from loader.errors import DataError, LoaderError, UsageError
from loader.games import Game
from loader.storage import locate
from loader.table.addresses import Blocks, as_blocks
from loader.table.positions import Positions
from loader.table.schema import ColumnTypes, joined_types
from loader.table.whole_numbers import check_joining

Record = Mapping[str, Any]

_SHARD = re.compile(
    r"(?P<root>(?:https?://)?(?:(?!://|^pipe:).)+)/\w+/(?P<split>train|val)-\d+\.tar"
)


class BlockRows(NamedTuple):
    """Consecutive positions of one block."""

    table: Positions
    first: int  # the index of the first
    game: Game
    record: str  # its name, for errors


def parsed_block(record: Record) -> BlockRows:
    try:
        meta = as_json(record[blocks.META])
        game, table = blocks.from_record(meta, record)
        first = int(meta["first"])
    except blocks.MALFORMED as error:
        raise damaged(record, error) from error
    first += _positions_before(str(record.get("__url__", "")))
    return BlockRows(table, first, game, f"record {name_of(record)}")


_shard_offsets: dict[str, int] = {}  # by URL


def _positions_before(url: str) -> int:
    """How many of a shard's split lie in earlier builds. Its blocks count only from their own.

    It is 0 where no dataset can be opened around the shard, as for a copy or a `pipe:`.
    """
    if url not in _shard_offsets and (shard := _SHARD.fullmatch(url)):
        _shard_offsets[url] = 0
        with contextlib.suppress(LoaderError):
            split = Snapshot.open(locate(shard["root"])).split(shard["split"])
            starts: dict[str, int] = {}  # by build
            for number, (build, each) in enumerate(split.shards):
                start = starts.setdefault(
                    build.id, int(split.block_firsts[split.blocks_of(number)[0]])
                )
                _shard_offsets[f"{shard['root']}/{build.shard_path(each)}"] = start
    return _shard_offsets.get(url, 0)


class Pool(NamedTuple):
    """Prepared tables that all have the columns `types`."""

    encoder: Encoder
    types: ColumnTypes
    tables: list[Positions]
    keys: np.ndarray  # BLOCK_KEY, one for each table

    def in_order(self, backend: Backend) -> Segment:
        """All of its positions, where that backend wants them."""
        kept = backend.keep(Blocks.concat([as_blocks(each, backend.slots) for each in self.tables]))
        return Segment.of_all_rows(backend.for_pass(kept, self.keys), self.keys)


class Pooling:
    """Makes one pool after another. A column that any had stays, as it would in a feed."""

    def __init__(self, options: Options, random: np.random.Generator) -> None:
        self._options, self._random = options, random
        self._stored: dict[Game, ColumnTypes] = {}
        self._encoder: Encoder | None = None

    def pool(self, pieces: Sequence[BlockRows]) -> Pool:
        for game in dict.fromkeys(piece.game for piece in pieces):
            each = [piece.table.types for piece in pieces if piece.game == game]
            self._stored[game] = joined_types([self._stored.get(game, each[0]), *each])
        encoder = self._for_games(*self._stored)
        for game, record in {piece.game: piece.record for piece in pieces}.items():
            encoder.check_stored(self._stored[game], game, f"The data of {record}")
        types = joined_types(encoder.types(stored, game) for game, stored in self._stored.items())
        tables, keys = [], np.zeros(len(pieces), BLOCK_KEY)
        for key, (table, first, game, record) in zip(keys, pieces, strict=True):
            check_joining(table.columns, types, record)
            tables.append(encoder.prepared(table.astype(self._stored[game]), game).astype(types))
            symmetries = encoder.symmetries(game)
            key["first"], key["first_symmetry"] = first, symmetries.start
            key["symmetries"] = len(symmetries) if self._options.augment else 1
        keys["symmetry_key"] = self._random.integers(1 << 64, size=len(keys), dtype=np.uint64)
        return Pool(encoder, types, tables, keys)

    def _for_games(self, *games: Game) -> Encoder:
        if not self._encoder or self._encoder.games != games:
            size = self._options.pad_to
            if len({game.framed(size) if size else game for game in games}) > 1:
                mixed = " and ".join(sorted(game.description for game in games))
                raise UsageError(f"The records mix {mixed}. Only sizes can be mixed, with pad_to.")
            self._encoder = shared_encoder(self._options, *games)
        return self._encoder


def as_json(value: Any) -> Any:
    """Return a record's .json member, whether or not WebDataset has decoded it."""
    return json.loads(value) if isinstance(value, bytes | str) else value


def as_array(value: Any) -> np.ndarray:
    """Return a record's .npy member as an array, whether or not WebDataset has decoded it."""
    if isinstance(value, bytes):
        return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
    return np.asarray(value)


def name_of(record: Record) -> str:
    return f"{record.get('__key__', '?')} of {record.get('__url__', 'the pipeline')}"


def damaged(record: Record, error: Exception) -> DataError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    return DataError(
        f"Record {name_of(record)} is damaged: {reason}. "
        "Check the dataset with `board-loader verify`."
    )
