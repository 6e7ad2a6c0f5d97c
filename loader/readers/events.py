"""What a reader yields: positions by game, bad rows, and warnings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from loader.games import Game
from loader.readers.facts import Fact
from loader.table.digests import game_digests
from loader.table.origins import Origins, Span
from loader.table.positions import Positions
from loader.table.schema import FLAG


@dataclass(frozen=True, slots=True)
class ParsedGames:
    """The positions of g games one after another, or the next part of one very large game.

    A solver's file counts as a game.
    """

    game: Game
    positions: Positions
    sizes: np.ndarray  # int64 (g,), none of them zero
    digests: np.ndarray  # uint64 (g, 2): each whole game, named by its parsed content
    origins: Origins  # in which a position's source row is its row in `positions`
    first: int = 0  # in a part of a large game, how many of its positions came before
    facts: dict[str, Fact] = field(default_factory=dict)  # those asked for, if the file has them
    offered: tuple[str, ...] = ()  # the names of a table's facts, whether asked for or not

    @staticmethod
    def whole_games(
        game: Game, positions: Positions, sizes: np.ndarray, spans: list[Span]
    ) -> "ParsedGames":
        """For games that are not cut into parts. Those of size 0 are left out."""
        sizes = sizes[sizes > 0]
        digests = game_digests(game, positions, sizes)
        return ParsedGames(game, positions, sizes, digests, Origins.of(spans))


@dataclass(frozen=True, slots=True)
class Reject:
    """A row or a move that was set aside."""

    file: str
    line: int
    text: str
    reason: str


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """Something that the user should hear of, though nothing was set aside for it."""

    file: str
    line: int
    message: str


@dataclass(frozen=True, slots=True)
class Count:
    """An amount to add to the summary's note that has the text `what`."""

    what: str
    amount: int = 1


@dataclass(frozen=True, slots=True)
class LikeGomoku:
    """A game in this file was read as Go, and looks like Gomoku. Now and then, real Go does."""

    file: str


@dataclass(frozen=True, slots=True)
class Sought:
    """Whether some rows had an optional part of their format.

    If none of a conversion's rows has it, the summary says so: a program may have changed how it
    writes that part, and the reader would not otherwise notice.
    """

    format: str  # its name
    column: str
    found: bool


def sought(format_name: str, columns: Iterable[str], table: Positions) -> Iterator[Sought]:
    """A column is found where its flag is set or, if it has no flag, where it is not 0."""
    for name in columns:
        marks = table.columns.get(FLAG + name, table.columns.get(name))
        yield Sought(format_name, name, marks is not None and bool(marks.any()))


def notes_of_missing(searches: set[Sought]) -> list[str]:
    """The summary's notes for the parts that were sought and never found."""
    found = {(each.format, each.column) for each in searches if each.found}
    missing = {(each.format, each.column) for each in searches} - found
    return [
        f"no position from {format_name} has {'an' if name[0] in 'aeiou' else 'a'} {name}"
        for format_name, name in sorted(missing)
    ]


Event = ParsedGames | Reject | Diagnostic | Count | LikeGomoku | Sought
HEADING = Count("title or header lines passed over")
CUT_MOVE = (
    "the last line alone has no newline, so its move may be cut short; if it is whole, end the line"
)


def constant(value: float, dtype: type) -> np.ndarray:
    """A column with one value for all positions."""
    return np.array(value, dtype)
