"""The task that reads source files into chunks of positions."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from loader import readers
from loader.conversion import archives, exchange
from loader.conversion.contents import SMALL_FILE, texts
from loader.conversion.runner import Task
from loader.conversion.sources import Item
from loader.dataset.table import Positions
from loader.errors import DataError
from loader.games import Game
from loader.readers import File
from loader.readers.events import Count, Event, ParsedGames, Reject
from loader.readers.records import GameFilter
from loader.storage import WritablePath

EXAMPLES = 5  # how many bad rows and warnings are quoted
_REJECTS_A_BATCH = 16384
_MAX_REJECT_TEXT = 1000


@dataclass(frozen=True)
class Chunk:
    """What the driver knows of a table of g games, or parts of games, one after another."""

    game: Game
    digests: np.ndarray  # uint64 (g, 2)
    sizes: np.ndarray  # int64 (g,)
    constants: dict[str, np.ndarray]


@dataclass
class ReadStats:
    """What a task returns. Its outputs match `chunks`, where None stands for a batch of rejects."""

    chunks: list[Chunk | None] = field(default_factory=list)
    files: int = 0
    games: Counter[Game] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    rejected: int = 0
    diagnostics: int = 0
    first_rejects: list[str] = field(default_factory=list)
    first_diagnostics: list[str] = field(default_factory=list)


def read_items(
    sources: Sequence[WritablePath], items: Sequence[Item], wanted: GameFilter, strict: bool
) -> Task:
    stats = ReadStats()
    parsed: dict[Game, list[ParsedGames]] = {}
    rejects: list[Reject] = []
    waiting = 0
    for event in _events(texts(sources, items, stats.counts), wanted, stats):
        if isinstance(event, ParsedGames):
            parsed.setdefault(event.game, []).append(event)
            stats.games[event.game] += len(event.sizes) - event.continues
            waiting += len(event.positions)
            if waiting >= exchange.TASK_POSITIONS // 2:
                yield from (_chunk(parts, stats) for parts in parsed.values())
                parsed, waiting = {}, 0
        elif isinstance(event, Count):
            stats.counts[event.what] += 1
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
    yield from (_chunk(parts, stats) for parts in parsed.values())
    if rejects:
        yield _reject_batch(rejects, stats)
    return stats


def _events(files: Iterator[File], wanted: GameFilter, stats: ReadStats) -> Iterator[Event]:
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


def _chunk(parsed: list[ParsedGames], stats: ReadStats) -> Positions:
    table = Positions.concat([part.positions for part in parsed])
    digests = np.concatenate([part.digests for part in parsed])
    sizes = np.concatenate([part.sizes for part in parsed])
    constants = {name: values for name, values in table.columns.items() if not values.ndim}
    stats.chunks.append(Chunk(parsed[0].game, digests, sizes, constants))
    return table


def _reject_batch(rejects: list[Reject], stats: ReadStats) -> np.ndarray:
    stats.chunks.append(None)
    rows = [(reject.file, reject.line, reject.text, reject.reason) for reject in rejects]
    return np.frombuffer(json.dumps(rows).encode(), np.uint8)
