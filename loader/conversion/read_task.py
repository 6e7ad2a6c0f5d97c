"""The task that runs readers, and keeps what they yield: chunks of positions, and bad rows."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from loader import readers
from loader.conversion import exchange
from loader.conversion.chunks import Chunk, chunk_of, joined
from loader.conversion.contents import SMALL_FILE, texts
from loader.conversion.extras import count_unknown
from loader.conversion.names import names_of_columns, signed_names
from loader.conversion.options import BuildOptions
from loader.conversion.runner import Task
from loader.conversion.sources import Item
from loader.conversion.unpacking import translate_errors
from loader.dataset.widths import bytes_of
from loader.errors import DataError
from loader.games import Game, rules_of
from loader.readers import File
from loader.readers.events import Count, Event, LikeGomoku, ParsedGames, Reject, Sought
from loader.readers.records import ReadOptions
from loader.storage import WritablePath
from loader.table.positions import Positions

EXAMPLES = 5  # how many bad rows and warnings are quoted
_REJECTS_A_BATCH = 16384
_MAX_REJECT_TEXT = 1000
_UNKNOWN = "positions whose extra {} is unknown, and so 0"
_OPENINGS = 'moves of openings that the organisers imposed, flagged in extras["opening"]'


@dataclass
class ReadStats:
    """What a task returns. Its outputs match `chunks`, where None stands for a batch of rejects."""

    chunks: list[Chunk | None] = field(default_factory=list)
    files: int = 0
    games: Counter[Game] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    names: set[str] = field(default_factory=set)  # that the sources give to --where and --extras
    signed: set[tuple[str, bool]] = field(default_factory=set)  # see `signed_names`
    # By file: the games that were read as Go, and those of them that look like Gomoku.
    read_as_go: Counter[str] = field(default_factory=Counter)
    like_gomoku: Counter[str] = field(default_factory=Counter)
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
    return read_files(texts(sources, items, wanted, stats.counts), stats, wanted, options, strict)


def read_files(
    files: Iterable[File],
    stats: ReadStats,
    wanted: ReadOptions,
    options: BuildOptions,
    strict: bool,
) -> Task:
    """`collect` for these files."""
    return collect(_counted(_events(files, wanted, stats), stats), stats, options, strict)


def collect(events: Iterable[Event], stats: ReadStats, options: BuildOptions, strict: bool) -> Task:
    """Yields tables and batches of rejects, and returns `stats`. `strict` allows no reject."""
    chunks: dict[Game, list[tuple[Chunk, Positions]]] = {}
    rejects: list[Reject] = []
    waiting = size = 0
    for event in events:
        if isinstance(event, ParsedGames):
            chunk, table = chunk_of(event, options, stats.left_out)
            chunks.setdefault(event.game, []).append((chunk, table))
            if "has_move" in table.columns:
                stats.counts["positions with no label"] += int((~table["has_move"]).sum())
            for extra in options.extras:
                stats.counts[_UNKNOWN.format(extra.name)] += count_unknown(extra, table)
            if options.expressions:
                stats.names.update(event.offered, names_of_columns(event.positions.types))
                stats.signed.update(signed_names(event, options.names))
            waiting, size = waiting + len(event.positions), size + bytes_of(table)
            del event, table  # A dataset's shard is large, and must not wait for the next.
            if waiting >= exchange.TASK_POSITIONS // 2 or size >= exchange.TASK_BYTES // 2:
                yield from (_output(several, stats) for several in chunks.values())
                chunks, waiting, size = {}, 0, 0
        elif isinstance(event, Count):
            stats.counts[event.what] += event.amount
        elif isinstance(event, LikeGomoku):
            stats.like_gomoku[event.file] += 1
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
    yield from (_output(several, stats) for several in chunks.values())
    if rejects:
        yield _reject_batch(rejects, stats)
    return stats


def _counted(events: Iterable[Event], stats: ReadStats) -> Iterator[Event]:
    """Count the games in files. A dataset's manifest has the count of its own."""
    for event in events:
        if isinstance(event, ParsedGames):
            if event.first == 0:  # The later parts of a large game are not counted again.
                stats.games[event.game] += len(event.sizes)
            if rules_of(event.game).look_alike:
                files = event.origins.spans["file"].tolist()
                stats.read_as_go.update(event.origins.texts[file] for file in files)
            if "opening" in event.positions.columns:
                stats.counts[_OPENINGS] += int(event.positions["opening"].sum())
        yield event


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
            with translate_errors(file.name):
                yield from readers.read([file], wanted)
    yield from readers.read(small, wanted)


def _output(several: list[tuple[Chunk, Positions]], stats: ReadStats) -> Positions:
    """The chunks' tables as one. Its `Chunk` is added to `stats`."""
    chunk, table = joined(several)
    stats.chunks.append(chunk)
    return table


def _reject_batch(rejects: list[Reject], stats: ReadStats) -> np.ndarray:
    """The rejects as uint8 JSON, since a task's outputs are arrays or tables."""
    stats.chunks.append(None)
    rows = [(reject.file, reject.line, reject.text, reject.reason) for reject in rejects]
    return np.frombuffer(json.dumps(rows).encode(), np.uint8)
