"""The task that reads source files into chunks of positions."""

import dataclasses
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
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
from loader.dataset.origins import TEXTS, Origins
from loader.dataset.schema import ColumnType
from loader.dataset.table import Positions
from loader.errors import DataError
from loader.games import Game
from loader.hashing import derive_key
from loader.readers import File
from loader.readers.events import Count, Event, ParsedGames, Reject
from loader.readers.records import ReadOptions
from loader.storage import WritablePath

EXAMPLES = 5  # how many bad rows and warnings are quoted
_REJECTS_A_BATCH = 16384
_MAX_REJECT_TEXT = 1000
_OPENINGS = 'moves of openings that the organisers imposed, flagged in extras["opening"]'


@dataclass(frozen=True)
class Chunk:
    """What the driver knows of a table of g games, parts of games or shards, one after another.

    The table has the scratch column `version`, and `row` if it lacks any of their positions. One
    that was read from datasets also has `split` and `trace`.
    """

    game: Game
    digests: np.ndarray  # uint64 (g, 2)
    sizes: np.ndarray  # int64 (g,), before any filter
    kept: np.ndarray  # int64 (g,), after it
    types: dict[str, ColumnType]
    origins: Origins | None  # with the rows as traces, if it was read from files
    used: np.ndarray | None  # with a filter, int64: the starts of the spans that it kept any of
    held_out: int = 0  # if it was read from datasets

    @property
    def version(self) -> np.ndarray:
        """It shows whether a task that ran again read the same content."""
        return np.array(zlib.crc32(self.digests.tobytes() + self.sizes.tobytes()))


@dataclass
class ReadStats:
    """What a task returns. Its outputs match `chunks`, where None stands for a batch of rejects."""

    chunks: list[Chunk | None] = field(default_factory=list)
    files: int = 0
    games: Counter[Game] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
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
    stats = ReadStats()
    parsed: dict[Game, list[ParsedGames]] = {}
    rejects: list[Reject] = []
    waiting = 0
    for event in _events(texts(sources, items, stats.counts), wanted, stats):
        if isinstance(event, ParsedGames):
            parsed.setdefault(event.game, []).append(event)
            stats.games[event.game] += len(event.sizes) - (event.first > 0)
            if "opening" in event.positions.columns:
                stats.counts[_OPENINGS] += int(event.positions["opening"].sum())
            waiting += len(event.positions)
            if waiting >= exchange.TASK_POSITIONS // 2:
                yield from (_chunk(parts, options, stats) for parts in parsed.values())
                parsed, waiting = {}, 0
        elif isinstance(event, Count):
            stats.counts[event.what] += event.amount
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


def _events(files: Iterator[File], wanted: ReadOptions, stats: ReadStats) -> Iterator[Event]:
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
    game, table = parsed[0].game, Positions.concat([part.positions for part in parsed])
    digests = np.concatenate([part.digests for part in parsed])
    sizes = kept = np.concatenate([part.sizes for part in parsed])
    starts, types, used = np.cumsum(sizes) - sizes, table.types, None
    firsts = np.cumsum([0, *(len(part.positions) for part in parsed)]).tolist()
    origins = Origins.join(part.origins.moved(at) for part, at in zip(parsed, firsts, strict=False))
    origins = origins.changed(
        key=digests[starts.searchsorted(origins.spans["start"], "right") - 1, 0]
    )

    if options.filters:
        rows = np.arange(len(table))
        before = np.repeat([part.first for part in parsed], [len(part.sizes) for part in parsed])
        in_game = rows + np.repeat(before - starts, sizes)
        keys = np.repeat(digests[:, 1], sizes) + in_game.astype(np.uint64)
        keep = kept_rows(game, table, origins, rows, keys, options, stats.left_out)
        kept, rows = np.add.reduceat(keep, starts, dtype=np.int64), rows[keep]
        table = table.take(rows).with_scratch(row=rows)
        used = origins.spans["start"][np.unique(origins.find(rows))]
        if options.where and options.where.names & {*OF_THE_MOVER}:
            # Then the players decide what is kept, so they are part of a game's identity.
            players = origins.spans[list(TEXTS[1:])][origins.find(starts)].tolist()
            named = (json.dumps([origins.texts[number] for number in each]) for each in players)
            digests[:, 1] += np.array(list(map(derive_key, named)))
    stats.chunks.append(chunk := Chunk(game, digests, sizes, kept, types, origins, used))
    return table.with_scratch(version=chunk.version)


def _reject_batch(rejects: list[Reject], stats: ReadStats) -> np.ndarray:
    stats.chunks.append(None)
    rows = [(reject.file, reject.line, reject.text, reject.reason) for reject in rejects]
    return np.frombuffer(json.dumps(rows).encode(), np.uint8)
