"""Where positions came from: the file, the line, the ply and the players.

Each position has a *source row*: its number if all the sources' positions are counted in their
order of play. So a whole game is described once, as a *span* of source rows. Both lie beside a
build's shards and are no part of its identity. A feed reads neither.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from loader.dataset.manifest import BAD_JSON, Build, Shard
from loader.dataset.split import Split
from loader.dataset.table import Positions
from loader.errors import DataError, MissingError
from loader.games import Game
from loader.storage import ReadablePath

SPANS_FILE, SOURCE_ROWS_ENDING = "sources.bin", ".sources"
SPANS_VERSION = 1
UNKNOWN_PLY = -1

TEXTS = ("file", "black", "white", "black_rank", "white_rank")  # as numbers in `Origins.texts`
SPAN = np.dtype(
    [
        ("start", "<i8"),  # its first source row
        ("size", "<i4"),
        ("line", "<i8"),  # of its first position, or 0
        ("step", "<i1"),  # lines from one position to the next, or 0 if all have the game's
        ("ply", "<i4"),  # of its first position
        ("key", "<u8"),  # the word of its game's digest that decides a holdout
        *((name, "<i4") for name in TEXTS),
    ]
)


class Players(NamedTuple):
    """As the record writes them. A rank may be a rating."""

    black: str = ""
    white: str = ""
    black_rank: str = ""
    white_rank: str = ""


class RecordedGame(NamedTuple):
    key: int
    line: int
    file: str
    black: str
    white: str


class Span(NamedTuple):
    size: int
    file: str = ""
    line: int = 0
    step: int = 0
    ply: int = UNKNOWN_PLY
    players: Players = Players()


@dataclass(frozen=True)
class Source:
    """Where a position came from. What is not known is None."""

    file: str | None  # from the source that was named; in an archive, on to the member
    line: int | None  # of the row or, for most game records, on which the game begins
    ply: int | None  # how many moves were played before it
    black: str | None = None
    white: str | None = None
    black_rank: str | None = None
    white_rank: str | None = None

    def __str__(self) -> str:
        known: dict[str, object] = {"line": self.line, "ply": self.ply}
        for side, name, rank in (
            ("Black", self.black, self.black_rank),
            ("White", self.white, self.white_rank),
        ):
            known[side] = f"{name or '?'} ({rank})" if rank else name
        facts = (f"{label} {value}" for label, value in known.items() if value is not None)
        return ", ".join([self.file or "a Writer", *facts])


class ShortPaths:
    """Makes paths start at the source that was named, since the folders above may be private.

    Sources with the same name keep as many of those folders as tell them apart.
    """

    def __init__(self, roots: Iterable[str]) -> None:
        left = {_tidied(root) for root in roots if _is_absolute(root)}
        self._names: dict[str, str] = {}
        for depth in itertools.count(1):
            names = {root: "/".join(root.split("/")[-depth:]).lstrip("/") for root in left}
            uses = Counter(names.values())
            self._names |= {root: name for root, name in names.items() if uses[name] == 1}
            if not (left := left - self._names.keys()):
                break

    def of(self, path: str) -> str:
        """A path that is short already stays as it is."""
        if not _is_absolute(path):
            return path
        root = path = _tidied(path)
        while root and root not in self._names:
            root = root.rpartition("/")[0]
        return (self._names.get(root, "") + path[len(root) :]).strip("/")


def _tidied(path: str) -> str:
    """`abspath` keeps the two slashes of "//data", which no depth would tell from "/data"."""
    return re.sub("^/+", "/", path).rstrip("/")


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or "://" in path


@dataclass(frozen=True)
class Origins:
    spans: np.ndarray  # SPAN (s,), in order of `start`
    texts: list[str]  # The first is "", for what is not known.
    roots: tuple[str, ...] = ()  # the sources as they were named
    copied: bool = False  # whether a `Writer` stored this that also keeps a copy of its commit

    @staticmethod
    def of(spans: Sequence[Span]) -> Origins:
        """Of positions that follow one another from source row 0, with no keys yet."""
        texts, rows, start = {"": 0}, [], 0
        for span in spans:
            numbers = [texts.setdefault(text, len(texts)) for text in (span.file, *span.players)]
            rows.append((start, span.size, span.line, span.step, span.ply, 0, *numbers))
            start += span.size
        return Origins(np.array(rows, SPAN), list(texts))

    @staticmethod
    def join(parts: Iterable[Origins]) -> Origins:
        """Their source rows must not overlap. The result does not depend on their order."""
        parts = list(parts)
        used = {p.texts[n] for p in parts for name in TEXTS for n in set(p.spans[name].tolist())}
        texts = sorted(used | {""})
        numbers = {text: number for number, text in enumerate(texts)}
        pieces = [part.spans.copy() for part in parts]
        for part, spans in zip(parts, pieces, strict=True):
            renumbered = np.array([numbers.get(text, 0) for text in part.texts])
            for name in TEXTS:
                spans[name] = renumbered[spans[name]]
        joined = np.concatenate(pieces)
        roots = tuple(sorted({root for part in parts for root in part.roots}))
        return Origins(joined[np.argsort(joined["start"])], texts, roots)

    @property
    def end(self) -> int:
        """No source row is this large."""
        return int((self.spans["start"] + self.spans["size"]).max(initial=0))

    def changed(self, **fields: np.ndarray) -> Origins:
        spans = self.spans.copy()
        for name, values in fields.items():
            spans[name] = values
        return replace(self, spans=spans)

    def moved(self, by: int | np.ndarray) -> Origins:
        return self.changed(start=self.spans["start"] + by)

    def only(self, wanted: np.ndarray) -> Origins:
        """`wanted` is bool (s,)."""
        return replace(self, spans=self.spans[wanted])

    def find(self, source_rows: np.ndarray) -> np.ndarray:
        """int64 (n,): the span of each."""
        return np.searchsorted(self.spans["start"], source_rows, "right") - 1

    def plies(self, source_rows: np.ndarray, table: Positions, game: Game) -> np.ndarray:
        """int64 (n,) for the positions in `table`, which have these source rows."""
        if game.layout == "moves":
            return table["count"].astype(np.int64)
        at = self.find(source_rows)
        first = self.spans["ply"][at]
        return np.where(
            first == UNKNOWN_PLY, UNKNOWN_PLY, first + source_rows - self.spans["start"][at]
        )

    @property
    def recorded(self) -> np.ndarray:
        """bool (s,): False for positions from a dataset that had no sources."""
        return (self.spans["file"] > 0) | (self.spans["ply"] != UNKNOWN_PLY)

    def games(self) -> set[RecordedGame]:
        """One for each span that is recorded."""
        spans = self.spans[self.recorded][["key", "line", "file", "black", "white"]].tolist()
        texts = self.texts
        return {
            RecordedGame(key, line, texts[file], texts[black], texts[white])
            for key, line, file, black, white in spans
        }

    def shortened(self, paths: ShortPaths) -> Origins:
        """With every path starting at its source. The players' names may be the same texts."""
        files, number = np.unique(self.spans["file"], return_inverse=True)
        texts = self.texts + [paths.of(self.texts[file]) for file in files.tolist()]
        spans = self.changed(file=len(self.texts) + number).spans
        return Origins.join([Origins(spans, texts, tuple(map(paths.of, self.roots)))])

    def to_bytes(self) -> bytes:
        head = {"version": SPANS_VERSION, "texts": self.texts, "roots": self.roots}
        if self.copied:
            head["copied"] = True
        spans = self.changed(start=np.diff(self.spans["start"], prepend=0)).spans
        # Like bytes of all spans go together, which compresses best.
        planes = spans.view(np.uint8).reshape(len(spans), SPAN.itemsize).T
        return zlib.compress(json.dumps(head).encode() + b"\n" + planes.tobytes(), 1)

    @staticmethod
    def from_bytes(data: bytes, file: object) -> Origins:
        try:
            line, _, planes = zlib.decompress(data).partition(b"\n")
            if (head := json.loads(line))["version"] > SPANS_VERSION:
                raise DataError(f"{file} is from a newer release. Upgrade board-loader.")
            rows = np.frombuffer(planes, np.uint8).reshape(SPAN.itemsize, -1).T.copy()
            roots, copied = tuple(head["roots"]), head.get("copied", False)
            read = Origins(rows.view(SPAN).ravel(), head["texts"], roots, copied)
        except (zlib.error, *BAD_JSON) as error:
            raise _damaged(file) from error
        return read.changed(start=np.cumsum(read.spans["start"]))


NO_ORIGINS = Origins.of([Span(1)])  # All source rows are 0.


def runs_of(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The first and the length of each run of consecutive numbers in int (n,), which has some."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[0]) != 1)
    return list(
        zip(numbers[starts].tolist(), np.diff(starts, append=len(numbers)).tolist(), strict=True)
    )


def source_rows_name(shard: Shard) -> str:
    return shard.file.removesuffix(".tar") + SOURCE_ROWS_ENDING


def pack_source_rows(source_rows: np.ndarray) -> bytes:
    """Each in as few bytes as the largest needs, lowest first, and then a checksum."""
    width = max(-(-int(source_rows.max()).bit_length() // 8), 1)
    wide = source_rows.astype("<u4" if width <= 4 else "<u8", copy=False)
    data = wide.view(np.uint8).reshape(len(source_rows), -1)[:, :width].T.tobytes()
    return data + zlib.crc32(data).to_bytes(4, "little")


def read_origins(root: ReadablePath, build: Build) -> Origins:
    """`NO_ORIGINS` if the build has none."""
    file = root / f"{build.id}/{SPANS_FILE}"
    try:
        return file.recheck(lambda: Origins.from_bytes(file.read(), file))
    except MissingError:
        return NO_ORIGINS


def read_source_rows(root: ReadablePath, build: Build, shard: Shard) -> np.ndarray:
    """int64 (positions,), for a build that has origins."""
    if not build.is_shuffled:
        return np.arange(shard.positions) + shard.first_source_row
    file = root / f"{build.id}/{source_rows_name(shard)}"

    def read() -> np.ndarray:
        data = file.read()
        width, rest = divmod(len(data) - 4, shard.positions)
        if rest or not 0 < width <= 8 or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise _damaged(file)
        source_rows = np.zeros((shard.positions, 8), np.uint8)
        source_rows[:, :width] = np.frombuffer(data[:-4], np.uint8).reshape(width, -1).T
        return source_rows.view("<i8").ravel()

    return file.recheck(read)


class Tracer:
    """Finds the sources of a split's positions, and keeps what it read last."""

    def __init__(self, split: Split) -> None:
        self._split, root, shards = split, split.root, split.shards
        builds = {build.id: build for build, _ in shards}
        self._origins = functools.lru_cache(4)(lambda id: read_origins(root, builds[id]))
        self._source_rows = functools.lru_cache(4)(
            lambda shard: read_source_rows(root, *shards[shard])
        )

    def of_block(self, block: int) -> tuple[Origins, np.ndarray]:
        """The origins of its build, and its positions' int64 source rows."""
        split, shard = self._split, self._split.shard_of(block)
        origins, size = self._origins(split.shards[shard][0].id), split.block_sizes[block]
        if origins is NO_ORIGINS:
            return origins, np.zeros(size, np.int64)
        start = split.block_firsts[block] - split.block_firsts[split.blocks_of(shard)[0]]
        return origins, self._source_rows(shard)[start : start + size]

    def source(self, index: int, position: Positions) -> Source | None:
        """Of the position with this index, or None if none was recorded."""
        block = self._split.block_of(index)
        origins, source_rows = self.of_block(block)
        source_row = source_rows[index - self._split.block_firsts[block] :][:1]
        (at,) = origins.find(source_row)
        if not origins.recorded[at]:
            return None
        span, ply = origins.spans[at], int(origins.plies(source_row, position, self._split.game)[0])
        file, *players = (origins.texts[span[name]] or None for name in TEXTS)
        line = int(span["line"] + span["step"] * (source_row[0] - span["start"]))
        return Source(file, line or None, None if ply == UNKNOWN_PLY else ply, *players)


def _damaged(file: object) -> DataError:
    return DataError(f"{file} is damaged. Restore it from a copy, or repeat the conversion.")
