"""What a reader yields → a chunk: filtered, given its extras and its splits, and described."""

import dataclasses
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader.conversion.extras import extra_columns
from loader.conversion.names import GAME, OF_THE_MOVER, Names
from loader.conversion.options import BuildOptions
from loader.conversion.summary import BY_FRACTION, BY_WHERE, UNKNOWN, WITHOUT
from loader.dataset.widths import list_entries
from loader.errors import UsageError
from loader.games import Game
from loader.hashing import derive_key, hash_all
from loader.readers.events import ParsedGames
from loader.table.digests import game_digests
from loader.table.origins import Origins, Players
from loader.table.positions import Arrays, Positions, starts_of
from loader.table.schema import ColumnType, flag_of, stored_name


@dataclass(frozen=True)
class Chunk:
    """What the driver knows about one table that a reading task made.

    The table holds g games one after another, where a part of a large game or a dataset's shard
    also counts as one. Its scratch column `split` is 1 for `val`. With a filter, the scratch column
    `row` numbers its positions as they were before the filter. Positions from a dataset bring the
    scratch column `source_row`.
    """

    game: Game
    digests: np.ndarray  # uint64 (g, 2)
    sizes: np.ndarray  # int64 (g,), before any filter
    kept: np.ndarray  # int64 (g,), after it
    types: dict[str, ColumnType]
    entries: Counter[str]  # see `list_entries`
    origins: Origins | None  # if it was read from files; source rows count from the table's start
    used: np.ndarray | None  # with a filter, int64: the starts of the spans that it kept any of
    held_out: int
    game_numbers: frozenset[str]  # the columns to which `numbering` must add the source rows
    forgotten_games: int = 0  # that the filters left out whole, and that are not among the g
    forgotten_rows: int = 0

    @property
    def version(self) -> np.ndarray:
        """A checksum of the content, to show whether a task that ran again read the same."""
        return np.array(zlib.crc32(self.digests.tobytes() + self.sizes.tobytes()))


def chunk_of(
    parsed: ParsedGames, options: BuildOptions, left_out: Counter[str]
) -> tuple[Chunk, Positions]:
    """What each filter leaves out is added to `left_out`, under the names of a build's counts."""
    table, sizes = parsed.positions, parsed.sizes
    is_from_dataset = "source_row" in table.scratch
    if not is_from_dataset:
        game_of_span = parsed.origins.games_of_spans(sizes)
        keyed = parsed.origins.changed(key=parsed.digests[game_of_span, 0])
        parsed = dataclasses.replace(parsed, origins=keyed)
    source_rows = table.scratch["source_row"] if is_from_dataset else np.arange(len(table))
    names = Names(parsed, source_rows, options.flags)

    extras, game_numbers = _extras(names, options)
    keep = _kept(names, options, left_out)
    table = table.with_columns(**extras).with_scratch(split=_splits(names, options))
    digests = _digests(names, options, table, extras, keep)
    kept, used = sizes, None
    if keep is not None:
        kept, rows = np.add.reduceat(keep, starts_of(sizes), dtype=np.int64), np.flatnonzero(keep)
        table = table.take(rows).with_scratch(row=rows)
        used = parsed.origins.spans["start"][np.unique(parsed.origins.find(source_rows[rows]))]
    chunk = Chunk(
        game=parsed.game,
        digests=digests,
        sizes=sizes,
        kept=kept,
        types=table.types,
        entries=list_entries(table),
        origins=None if is_from_dataset else parsed.origins,
        used=used,
        held_out=_count(table.scratch["split"]),
        game_numbers=game_numbers,
    )
    if chunk.origins and parsed.game.forgets_left_out_games and not kept.all():
        return _only_kept_games(chunk, chunk.origins, table)
    return chunk, table


def joined(several: Sequence[tuple[Chunk, Positions]]) -> tuple[Chunk, Positions]:
    """Chunks of one game, either all from files or all from datasets, as one."""
    chunks, tables, origins, used = [], [], [], []
    first_row = 0
    for chunk, table in several:
        if chunk.origins:
            origins.append(chunk.origins.moved(first_row))
        if chunk.used is not None:
            used.append(chunk.used + first_row if chunk.origins else chunk.used)
            table = table.with_scratch(row=table.scratch["row"] + first_row)
        chunks.append(chunk)
        tables.append(table)
        first_row += int(chunk.sizes.sum())
    table = Positions.concat(tables)
    chunk = Chunk(
        game=chunks[0].game,
        digests=np.concatenate([chunk.digests for chunk in chunks]),
        sizes=np.concatenate([chunk.sizes for chunk in chunks]),
        kept=np.concatenate([chunk.kept for chunk in chunks]),
        types=table.types,
        entries=sum((chunk.entries for chunk in chunks), Counter[str]()),
        origins=Origins.join(origins) if origins else None,  # This drops the unused names.
        used=np.concatenate(used) if used else None,
        held_out=sum(chunk.held_out for chunk in chunks),
        game_numbers=common_game_numbers(chunks),
        forgotten_games=sum(chunk.forgotten_games for chunk in chunks),
        forgotten_rows=sum(chunk.forgotten_rows for chunk in chunks),
    )
    return chunk, table.with_scratch(version=chunk.version)


def common_game_numbers(chunks: Sequence[Chunk]) -> frozenset[str]:
    if len({chunk.game_numbers for chunk in chunks}) > 1:
        raise UsageError(
            f"Only some sources have a column named {GAME}, so --extras cannot number the games. "
            "Rename that column with --columns."
        )
    return chunks[0].game_numbers


def _extras(names: Names, options: BuildOptions) -> tuple[Arrays, frozenset[str]]:
    """The columns of --extras, and `Chunk.game_numbers`.

    A game's number is its first source row, which is known only once all games are read. Until
    then its column holds the way back to that row.
    """
    columns: Arrays = {}
    game_numbers = set()
    for extra in options.extras:
        columns |= extra_columns(extra, names)
        if extra.is_game_number and names.is_built_in(GAME):
            stored, origins = stored_name(extra.name), names.parsed.origins
            in_game = origins.rows_in_game(names.source_rows) + names.parsed.first
            columns |= {stored: -in_game, flag_of(stored): np.array(True)}
            game_numbers.add(stored)
    return columns, frozenset(game_numbers)


def _kept(names: Names, options: BuildOptions, left_out: Counter[str]) -> np.ndarray | None:
    """bool (n,): which positions --where and --fraction keep. None if neither is given."""
    if not options.filters:
        return None
    parsed, size = names.parsed, names.scope.size
    keep = np.ones(size, np.bool_)
    if options.where:
        condition = options.where.value(names.scope)
        keep &= condition.is_true
        left_out[BY_WHERE] += size - _count(keep)
        left_out[UNKNOWN] += _count(~condition.is_known)
        for name, is_missing in condition.missing.items():
            left_out[WITHOUT + name] += _count(is_missing)
    if options.fraction < 1:
        starts = starts_of(parsed.sizes)
        in_game = np.arange(size) + np.repeat(parsed.first - starts, parsed.sizes)
        keys = np.repeat(parsed.digests[:, 1], parsed.sizes) + in_game.astype(np.uint64)
        drawn = hash_all(keys, derive_key("fraction")) < np.uint64(int(options.fraction * 2**64))
        left_out[BY_FRACTION] += _count(keep & ~drawn)
        keep &= drawn
    return keep


def _splits(names: Names, options: BuildOptions) -> np.ndarray:
    """uint8 (n,): 1 for the positions that are held out by game, or were so in their dataset."""
    origins = names.parsed.origins
    stored = names.parsed.positions.scratch.get("split", np.zeros(names.scope.size, np.uint8))
    if not options.holds_out_games:
        return stored
    spans = origins.find(names.source_rows)
    held_out = origins.spans["key"][spans] < np.uint64(options.holdout_threshold)
    if options.is_holdout_inherited:  # Nobody asked for a new one, so none leaves `val`.
        held_out = (held_out & origins.recorded[spans]) | (stored == 1)
    return np.asarray(held_out).view(np.uint8)


def _digests(
    names: Names, options: BuildOptions, table: Positions, extras: Arrays, keep: np.ndarray | None
) -> np.ndarray:
    """uint64 (g, 2): the reader's digests, made to cover all else that decides what is stored.

    Sources and facts are no part of a game's content. But they may choose its rows, its split and
    its extras, and two games that differ so must not pass for copies.
    """
    parsed, digests = names.parsed, names.parsed.digests.copy()
    if "source_row" in table.scratch:
        if options.filters or (options.holds_out_games and not options.is_holdout_inherited):
            rows = np.arange(len(table)) if keep is None else np.flatnonzero(keep)
            splits = (parsed.positions if options.is_holdout_inherited else table).scratch["split"]
            digests[:, 0] ^= zlib.crc32(splits[rows].data, zlib.crc32(rows.data))
    elif options.names & set(OF_THE_MOVER):
        digests[:, 1] += _hash_players(parsed.origins, starts_of(parsed.sizes))
    if parsed.facts:
        # A value's bytes must not depend on the dtype, which the other games of the table decide.
        chosen = {name: table[name].astype(np.float64) for name in extras}
        chosen["count"] = np.ones(len(table), np.bool_) if keep is None else keep
        digests[:, 1] += game_digests(parsed.game, Positions(chosen), parsed.sizes)[:, 1]
    return digests


def _only_kept_games(chunk: Chunk, origins: Origins, table: Positions) -> tuple[Chunk, Positions]:
    """A filtered chunk and its table, as if the games of which nothing is kept were never read."""
    stays, sizes = chunk.kept > 0, chunk.sizes
    rows_gone = np.cumsum(sizes * ~stays)  # (g,): before each game that stays
    game_of_span = origins.games_of_spans(sizes)
    is_used = np.isin(origins.spans["start"], np.asarray(chunk.used))
    moved = origins.moved(-rows_gone[game_of_span])
    smaller = dataclasses.replace(
        chunk,
        digests=chunk.digests[stays],
        sizes=sizes[stays],
        kept=chunk.kept[stays],
        origins=moved.only(stays[game_of_span]),
        used=moved.spans["start"][is_used],
        forgotten_games=int((~stays).sum()),
        forgotten_rows=int(rows_gone[-1]),
    )
    return smaller, table.with_scratch(row=table.scratch["row"] - rows_gone.repeat(chunk.kept))


def _hash_players(origins: Origins, starts: np.ndarray) -> np.ndarray:
    """uint64 (g,): a hash of the names and ranks in each game that starts at these rows."""
    players = origins.spans[list(Players._fields)][origins.find(starts)].tolist()
    stated = (json.dumps([origins.texts[number] for number in numbers]) for numbers in players)
    return np.array(list(map(derive_key, stated)))


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
