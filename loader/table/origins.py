"""Where positions came from: the file, the line, the ply and the players.

Each position has a *source row*: its number if all the sources' positions are counted in their
order of play. So a whole game is described once, as a *span* of source rows.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from loader.games import Game
from loader.table.positions import Positions, starts_of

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
    return ("/" + path.lstrip("/") if path.startswith("//") else path).rstrip("/")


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
        rows = np.zeros(len(spans), SPAN)
        for name in ("size", "line", "step", "ply"):
            rows[name] = list(map(operator.attrgetter(name), spans))
        rows["start"] = starts_of(rows["size"])
        stated = [text for span in spans for text in (span.file, *span.players)]
        texts = list(dict.fromkeys(["", *stated]))
        numbers = _numbers_in(texts, stated).reshape(-1, len(TEXTS))
        for name, values in zip(TEXTS, numbers.T, strict=True):
            rows[name] = values
        return Origins(rows, texts)

    @staticmethod
    def join(parts: Iterable[Origins]) -> Origins:
        """Their source rows must not overlap. The result does not depend on their order."""
        parts = list(parts)
        stated = [text for part in parts for text in part.texts]
        firsts = starts_of(np.array([len(part.texts) for part in parts]))
        shift = firsts.repeat([len(part.spans) for part in parts])
        spans = np.concatenate([part.spans for part in parts], dtype=SPAN)
        places = np.stack([spans[name] + shift for name in TEXTS])  # in `stated`
        is_used = np.bincount(places.ravel(), minlength=len(stated)) > 0
        used = list(itertools.compress(stated, is_used.tolist()))
        texts = sorted(dict.fromkeys(["", *used]))  # Unlike a set, this keeps what is in order.
        numbers = np.zeros(len(stated), np.int32)
        numbers[is_used] = _numbers_in(texts, used)
        for name, values in zip(TEXTS, numbers[places], strict=True):
            spans[name] = values
        roots = tuple(sorted({root for part in parts for root in part.roots}))
        return Origins(spans.take(np.argsort(spans["start"])), texts, roots)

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

    def games_of_spans(self, sizes: np.ndarray) -> np.ndarray:
        """int64 (s,): each span's game, for games of int64 (g,) sizes from source row 0 on."""
        return starts_of(sizes).searchsorted(self.spans["start"], "right") - 1

    def rows_in_game(self, source_rows: np.ndarray) -> np.ndarray:
        """int64 (n,): how many source rows lie between each and its game's first."""
        spans = self.spans
        before = np.roll(spans, 1)
        # Only a game with a line for each position has several spans. A copy starts its plies anew.
        goes_on = (spans["step"] > 0) & (spans["line"] > before["line"])
        goes_on &= (spans["key"] == before["key"]) & (spans["file"] == before["file"])
        goes_on &= (spans["ply"] == UNKNOWN_PLY) | (spans["ply"] > before["ply"])
        goes_on[:1] = False
        game_starts = spans["start"][~goes_on]
        return np.asarray(
            source_rows - game_starts[game_starts.searchsorted(source_rows, "right") - 1]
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


def _numbers_in(texts: list[str], wanted: list[str]) -> np.ndarray:
    """int32 (n,): the index of each of the `wanted` in `texts`, which has them all once."""
    numbers = dict(zip(texts, itertools.count()))
    return np.fromiter(map(numbers.__getitem__, wanted), np.int32, len(wanted))


NO_ORIGINS = Origins.of([Span(1)])  # All source rows are 0.


def runs_of(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The first and the length of each run of consecutive numbers in int (n,), which has some."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[0]) != 1)
    return list(
        zip(numbers[starts].tolist(), np.diff(starts, append=len(numbers)).tolist(), strict=True)
    )
