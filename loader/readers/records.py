"""Game records, whatever their format → positions: every move played, with that move as label."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from loader.dataset.layouts import layout_of
from loader.dataset.table import index_dtype
from loader.games import Game
from loader.games.game import Illegal, Replay
from loader.readers.events import Count, Event, ParsedGames, Reject

NOT_A_MOVE = -1  # the action for text that names no move

_TURNS_AT_ONCE = 1 << 15
_REASONS = {
    Illegal.OFF_BOARD: "is not a move on the board",
    Illegal.OCCUPIED: "is on an occupied cell",
    Illegal.FLIPS_NOTHING: "flips no disc",
    Illegal.KO: "retakes a ko at once",
    Illegal.SUICIDE: "is suicide",
    Illegal.NO_PAWN_MOVE: "is not one that a pawn of the side to move can make",
    Illegal.GAME_OVER: "comes after the end of the game",
}


@dataclass(frozen=True)
class GameFilter:
    """--game and --size: which games to keep. They also apply where a file does not say."""

    game: str | None = None
    size: int | None = None

    def admits(self, game: Game) -> bool:
        return self.game in (None, game.name) and self.size in (None, game.size)


@dataclass(slots=True)
class Record:
    """One game as its file states it, not yet checked."""

    file: str
    game: Game
    actions: list[int] | np.ndarray  # as the game's `replay` takes them
    source: Callable[[int], tuple[int, str]]  # an action's line and text
    score: float = math.nan  # for Black; only its sign counts, unless the game has a score column
    extras: dict[str, np.generic] = field(default_factory=dict)  # the same names for all of a game


def left_out(game: Game) -> Count:
    return Count(f"games of {game} left out by --game or --size")


def play(items: Iterable[Record | Event], wanted: GameFilter) -> Iterator[Event]:
    """Replay the records among `items`, and pass the events on."""
    waiting: dict[Game, list[tuple[Record, Replay]]] = {}
    turns = 0
    for record in items:
        if not isinstance(record, Record):
            yield record
        elif not wanted.admits(record.game):
            yield left_out(record.game)
        else:
            replay = record.game.replay(np.asarray(record.actions, np.int64))
            if replay.illegal:
                line, text = record.source(replay.played)
                reason = f"move {text[:40]} {_REASONS[Illegal(replay.illegal)]}"
                yield Reject(record.file, line, text, f"{reason}; the game is kept up to there")
            if replay.to_play.any():
                waiting.setdefault(record.game, []).append((record, replay))
                turns += len(replay.moves)
                if math.isnan(record.score) and math.isnan(replay.score):
                    yield Count("games with no known result")
            if turns >= _TURNS_AT_ONCE:
                yield from (_positions(game, games) for game, games in waiting.items())
                waiting, turns = {}, 0
    yield from (_positions(game, games) for game, games in waiting.items())


def _positions(game: Game, games: list[tuple[Record, Replay]]) -> ParsedGames:
    records, replays = zip(*games, strict=True)
    boards, to_play, moves = (np.concatenate([r[field] for r in replays]) for field in range(3))
    lengths = np.array([len(replay.moves) for replay in replays])
    at = np.flatnonzero(to_play)
    owner = np.repeat(np.arange(len(games)), lengths)[at]
    turn = at - (np.cumsum(lengths) - lengths)[owner]

    # What the record states comes first, since a game can also be lost on time.
    scores = np.array([r.score if not math.isnan(r.score) else end.score for r, end in games])
    score = np.nan_to_num(scores)[owner] * to_play[at]
    columns = {
        "move": moves[at].astype(index_dtype(game.num_moves)),
        "to_play": to_play[at],
        "outcome": np.sign(score).astype(np.int8),
        "has_outcome": ~np.isnan(scores)[owner],
    }
    if game.score_column:
        columns[game.score_column] = score.astype(np.int8)
    for name in records[0].extras:
        columns[name] = np.array([record.extras[name] for record in records])[owner]
    table = layout_of(game).store(boards, moves, at, turn).with_columns(**columns)
    return ParsedGames.whole_games(game, table, np.bincount(owner))
