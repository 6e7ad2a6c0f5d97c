"""Game records, whatever their format: checked against the rules, and turned into positions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from loader.games import Game, rules_of
from loader.games.rules import ILLEGAL_REASONS, Illegal, Replay
from loader.readers.events import Count, Event, ParsedGames, Reject, sought
from loader.readers.facts import Fact, tag_fact
from loader.table.origins import Players, Span, runs_of
from loader.table.positions import Arrays
from loader.table.replays import positions_of

NOT_A_MOVE = -1  # the action for text that names no move
AS_GOMOKU = "if they are Gomoku, give --read-as gomoku"
PASSED = Count("Gomoku games that are kept only up to a pass")
NO_RESULT = Count("games with no known result")
OVERRULED = Count("games that take their result from a last board which the stated one contradicts")
OTHER_START = "the game starts from a position of its own, which is not read, so it is set aside"

_TURNS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the sources.

    Attributes:
        game, size: Which games to keep. They also apply where a file does not say.
        read_as: What the records are, whatever they claim.
        columns: Pairs of our name for a table's column and theirs, which is "" if it has none.
        partial: Whether a compressed file may be cut short.
        facts, tags: The names and the tags that --where and --extras use.
    """

    game: str | None = None
    size: int | None = None
    read_as: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    partial: bool = False
    facts: frozenset[str] = frozenset()
    tags: frozenset[str] = frozenset()

    def admits(self, game: Game) -> bool:
        """Whether records of this game, on this board, are to be kept."""
        name = self.read_as or self.game
        return name in (None, game.name) and self.size in (None, game.board_size)


@dataclass(slots=True)
class Record:
    """One game as its file states it, not yet checked."""

    file: str
    game: Game
    actions: list[int] | np.ndarray  # as the game's `replay` takes them
    source: Callable[[int], tuple[int, str]]  # from an action's index to its line and text
    score: float = math.nan  # for Black; only its sign counts, unless the game has a score column
    extras: dict[str, np.generic] = field(default_factory=dict)  # one value for the whole game
    by_move: Arrays = field(default_factory=dict)  # extras with a value for each sample
    line: int = 0  # on which it begins
    lines: Sequence[int] = ()  # of each sample, in a format that gives each a line of its own
    players: Players = field(default_factory=Players)
    tag: Callable[[str], str | None] = lambda name: None  # a tag's text, or None if it is absent
    board_decides: bool = False  # whatever `score` says, if the game ends on the last board
    may_be_gomoku: bool = False  # though it is read as another game
    history_only: int = 0  # So many of its first moves are no samples.
    optional: tuple[str, ...] = ("outcome",)  # columns that its format may or may not state
    format: str = ""  # the name of that format, which `readers.parse` fills in


def left_out(game: Game, wanted: ReadOptions, unit: str = "games") -> Count:
    """The summary's count for a game, or for another `unit`, that `wanted` does not admit."""
    if wanted.read_as not in (None, game.name):
        return Count(f"{unit} of {game} left out, since their format cannot hold {wanted.read_as}")
    what = f"{unit} of {game} left out by --game or --size"
    if wanted.game and wanted.game == rules_of(game).look_alike:
        what += f" (if they are {wanted.game.title()}, give --read-as {wanted.game})"
    return Count(what)


def tag_facts(
    wanted: ReadOptions, texts_of: Callable[[str], list[str | None]], game_of_row: np.ndarray
) -> dict[str, Fact]:
    """The wanted tags. `texts_of` gives a tag's text in each game, or None where it is absent."""
    return {tag_fact(name): Fact.of_texts(texts_of(name)).take(game_of_row) for name in wanted.tags}


def play(items: Iterable[Record | Event], wanted: ReadOptions) -> Iterator[Event]:
    """Replay the records among `items`, and pass the events on."""
    # Games with the same columns wait, to be made into one table.
    waiting: dict[tuple[object, ...], list[tuple[Record, Replay]]] = {}
    turns = 0
    for record in items:
        if not isinstance(record, Record):
            yield record
        elif not wanted.admits(record.game):
            yield left_out(record.game, wanted)
        else:
            replay = rules_of(record.game).replay(np.asarray(record.actions, np.int64))
            if replay.illegal:
                yield _illegal_move(record, replay)
            if record.board_decides and abs(record.score - replay.score) > 0:  # not if one is NaN
                record.score = replay.score
                yield OVERRULED
            if record.history_only:
                replay.to_play[np.flatnonzero(replay.to_play)[: record.history_only]] = 0
            if replay.to_play.any():
                kind = (
                    record.game,
                    record.format,
                    record.optional,
                    *record.extras,
                    *record.by_move,
                )
                waiting.setdefault(kind, []).append((record, replay))
                turns += len(replay.moves)
                if math.isnan(record.score) and math.isnan(replay.score):
                    yield NO_RESULT
            if turns >= _TURNS_AT_ONCE:
                yield from _tables(waiting.values(), wanted)
                waiting, turns = {}, 0
    yield from _tables(waiting.values(), wanted)


def _tables(kinds: Iterable[list[tuple[Record, Replay]]], wanted: ReadOptions) -> Iterator[Event]:
    for games in kinds:
        parsed, (record, _) = _positions(games, wanted), games[0]
        yield parsed
        yield from sought(record.format, record.optional, parsed.positions)


def _illegal_move(record: Record, replay: Replay) -> Reject:
    line, text = record.source(replay.played)
    reason = f"move {text[:40]} {ILLEGAL_REASONS[Illegal(replay.illegal)]}"
    reason += "; the game is kept up to there"
    if record.may_be_gomoku:
        reason += f" (the records were read as {record.game.name}; {AS_GOMOKU})"
    return Reject(record.file, line, text, reason)


def _positions(games: list[tuple[Record, Replay]], wanted: ReadOptions) -> ParsedGames:
    records, replays = zip(*games, strict=True)
    game = records[0].game
    table = positions_of(game, replays, np.array([record.score for record in records], float))
    record_of_row = table.scratch["game"]
    sizes = np.bincount(record_of_row)  # An illegal move makes a game shorter than its record.
    sized = list(zip(records, sizes.tolist(), strict=True))
    columns = {}
    for name in records[0].extras:
        columns[name] = np.array([record.extras[name] for record in records])[record_of_row]
    for name in records[0].by_move:
        columns[name] = np.concatenate([record.by_move[name][:size] for record, size in sized])
    spans = [span for record, size in sized for span in _spans(record, size)]
    table = table.keep_scratch().with_columns(**columns)
    facts = tag_facts(wanted, lambda name: [each.tag(name) for each in records], record_of_row)
    return replace(ParsedGames.whole_games(game, table, sizes, spans), facts=facts)


def _spans(record: Record, size: int) -> Iterator[Span]:
    """Where the record's first `size` samples came from."""
    ply, lines = record.history_only, record.lines
    if not lines:
        yield Span(size, record.file, record.line, 0, ply, record.players)
        return
    is_unbroken = lines[size - 1] - lines[0] == size - 1  # by any blank line
    for line, count in [(lines[0], size)] if is_unbroken else runs_of(np.array(lines[:size])):
        yield Span(count, record.file, line, 1, ply, record.players)
        ply += count
