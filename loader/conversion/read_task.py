"""The task that reads source files into chunks of positions."""

import dataclasses
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from loader import readers
from loader.conversion import archives, exchange
from loader.conversion.contents import SMALL_FILE, texts
from loader.conversion.filters import kept_rows
from loader.conversion.options import BuildOptions
from loader.conversion.runner import Task
from loader.conversion.sources import Item
from loader.conversion.where import OF_THE_MOVER
from loader.errors import DataError
from loader.games import Game
from loader.hashing import derive_key
from loader.readers import File
from loader.readers.events import Count, Event, ParsedGames, Reject, Sought
from loader.readers.records import ReadOptions
from loader.storage import WritablePath
from loader.table.origins import Origins, Players
from loader.table.positions import Positions
from loader.table.schema import ColumnType

EXAMPLES = 5  # how many bad rows and warnings are quoted
_REJECTS_A_BATCH = 16384
_MAX_REJECT_TEXT = 1000
_OPENINGS = 'moves of openings that the organisers imposed, flagged in extras["opening"]'


@dataclass(frozen=True)
class Chunk:
    """What the driver knows about one table that a reading task made.

    The table holds g games one after another, where a part of a large game or a dataset's shard
    also counts as one. Its scratch column `version` is this chunk's. With a filter, the scratch
    column `row` numbers its positions as they were before the filter. A table that was read from
    datasets also has the scratch columns `split` and `source_row`.
    """

    game: Game
    digests: np.ndarray  # uint64 (g, 2)
    sizes: np.ndarray  # int64 (g,), before any filter
    kept: np.ndarray  # int64 (g,), after it
    types: dict[str, ColumnType]
    origins: Origins | None  # if it was read from files; source rows count from the table's start
    used: np.ndarray | None  # with a filter, int64: the starts of the spans that it kept any of
    held_out: int = 0  # if it was read from datasets
    forgotten_games: int = 0  # that the filters left out whole, and that are not among the g
    forgotten_rows: int = 0

    @property
    def version(self) -> np.ndarray:
        """A checksum of the content, to show whether a task that ran again read the same."""
        return np.array(zlib.crc32(self.digests.tobytes() + self.sizes.tobytes()))


@dataclass
class ReadStats:
    """What a task returns. Its outputs match `chunks`, where None stands for a batch of rejects."""

    chunks: list[Chunk | None] = field(default_factory=list)
    files: int = 0
    games: Counter[Game] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    sought: set[Sought] = field(default_factory=set)
    rejected: int = 0
    diagnostics: int = 0
    first_rejects: list[str] = field(default_factory=list)
    first_diagnostics: list[str] = field(default_factory=list)


def read_items(
    sources: Sequence[WritablePath],
    items: Sequence[Item],
    wanted: ReadOptions,
    options: BuildOptions,
    strict: bool,
) -> Task:
    """The task that reads whole files. See `read_files`."""
    stats = ReadStats()
    return read_files(texts(sources, items, stats.counts), stats, wanted, options, strict)


def read_files(
    files: Iterable[File],
    stats: ReadStats,
    wanted: ReadOptions,
    options: BuildOptions,
    strict: bool,
) -> Task:
    """Yields tables and batches of rejects, and returns `stats`. `strict` allows no reject."""
    parsed: dict[Game, list[ParsedGames]] = {}
    rejects: list[Reject] = []
    waiting = 0
    for event in _events(files, wanted, stats):
        if isinstance(event, ParsedGames):
            parsed.setdefault(event.game, []).append(event)
            if event.first == 0:  # The later parts of a large game are not counted again.
                stats.games[event.game] += len(event.sizes)
            if "opening" in event.positions.columns:
                stats.counts[_OPENINGS] += int(event.positions["opening"].sum())
            waiting += len(event.positions)
            if waiting >= exchange.TASK_POSITIONS // 2:
                yield from (_chunk(parts, options, stats) for parts in parsed.values())
                parsed, waiting = {}, 0
        elif isinstance(event, Count):
            stats.counts[event.what] += event.amount
        elif isinstance(event, Sought):
            stats.sought.add(event)
        elif isinstance(event, Reject):
            message = f"{event.file}, line {event.line}: {event.reason}."
            if strict:
                raise DataError(f"{message} Fix the row, or allow bad rows with --max-bad.")
            stats.rejected += 1
            if len(stats.first_rejects) < EXAMPLES:
                stats.first_rejects.append(message)
            rejects.append(dataclasses.replace(event, text=event.text[:_MAX_REJECT_TEXT]))
            if len(rejects) == _REJECTS_A_BATCH:
                yield _reject_batch(rejects, stats)
                rejects = []
        else:
            stats.diagnostics += 1
            if len(stats.first_diagnostics) < EXAMPLES:
                stats.first_diagnostics.append(f"{event.file}, line {event.line}: {event.message}.")
    yield from (_chunk(parts, options, stats) for parts in parsed.values())
    if rejects:
        yield _reject_batch(rejects, stats)
    return stats


def _events(files: Iterable[File], wanted: ReadOptions, stats: ReadStats) -> Iterator[Event]:
    """Read the files in order. Small ones are gathered and read together, which is quicker."""
    small: list[File] = []
    size = 0
    for file in files:
        stats.files += 1
        if isinstance(file.content, bytes):
            small.append(file)
            size += len(file.content) + len(file.name)
        if size >= SMALL_FILE or not isinstance(file.content, bytes):
            yield from readers.read(small, wanted)
            small, size = [], 0
        if not isinstance(file.content, bytes):
            with archives.translate_errors(file.name):
                yield from readers.read([file], wanted)
    yield from readers.read(small, wanted)


def _chunk(parsed: list[ParsedGames], options: BuildOptions, stats: ReadStats) -> Positions:
    """Join the games into one table and filter it. Its `Chunk` is added to `stats`."""
    game = parsed[0].game
    table = Positions.concat([part.positions for part in parsed])
    types = table.types
    digests = np.concatenate([part.digests for part in parsed])
    sizes = np.concatenate([part.sizes for part in parsed])
    starts = np.cumsum(sizes) - sizes  # each game's first row
    part_starts = np.cumsum([0, *(len(part.positions) for part in parsed[:-1])]).tolist()
    origins = Origins.join(
        part.origins.moved(start) for part, start in zip(parsed, part_starts, strict=True)
    )
    game_of_span = starts.searchsorted(origins.spans["start"], "right") - 1
    origins = origins.changed(key=digests[game_of_span, 0])

    kept, used = sizes, None
    if options.filters:
        rows = np.arange(len(table))
        before = np.repeat([part.first for part in parsed], [len(part.sizes) for part in parsed])
        in_game = rows + np.repeat(before - starts, sizes)
        keys = np.repeat(digests[:, 1], sizes) + in_game.astype(np.uint64)
        keep = kept_rows(game, table, origins, rows, keys, options, stats.left_out)
        kept = np.add.reduceat(keep, starts, dtype=np.int64)
        rows = rows[keep]
        table = table.take(rows).with_scratch(row=rows)
        used = origins.spans["start"][np.unique(origins.find(rows))]
        if options.where and options.where.names & set(OF_THE_MOVER):
            # Then the players decide what is kept, so they are part of a game's identity.
            digests[:, 1] += _hash_players(origins, starts)
    chunk = Chunk(game, digests, sizes, kept, types, origins, used)
    if game.forgets_left_out_games and not kept.all():
        chunk, table = _only_kept_games(chunk, origins, table)
    stats.chunks.append(chunk)
    return table.with_scratch(version=chunk.version)


def _only_kept_games(chunk: Chunk, origins: Origins, table: Positions) -> tuple[Chunk, Positions]:
    """A filtered chunk and its table, as if the games of which nothing is kept were never read."""
    stays, sizes = chunk.kept > 0, chunk.sizes
    rows_gone = np.cumsum(sizes * ~stays)  # (g,): before each game that stays
    game_of_span = (np.cumsum(sizes) - sizes).searchsorted(origins.spans["start"], "right") - 1
    is_used = np.isin(origins.spans["start"], np.asarray(chunk.used))
    moved = origins.moved(-rows_gone[game_of_span])
    smaller = dataclasses.replace(
        chunk,
        digests=chunk.digests[stays],
        sizes=sizes[stays],
        kept=chunk.kept[stays],
        origins=Origins.join([moved.only(stays[game_of_span])]),  # This drops the unused names.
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


def _reject_batch(rejects: list[Reject], stats: ReadStats) -> np.ndarray:
    """The rejects as uint8 JSON, since a task's outputs are arrays or tables."""
    stats.chunks.append(None)
    rows = [(reject.file, reject.line, reject.text, reject.reason) for reject in rejects]
    return np.frombuffer(json.dumps(rows).encode(), np.uint8)
