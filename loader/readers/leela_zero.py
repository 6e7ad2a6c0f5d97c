"""Leela Zero's training chunks: 19 lines of text for each position of 19×19 Go.

They are the mover's stones now and 1 to 7 moves ago, the same for the opponent, the side to move,
362 probabilities and the mover's result. The move played is not stored.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader.dataset.layouts import layout_of
from loader.dataset.origins import UNKNOWN_PLY, Span
from loader.dataset.policy import policy_columns
from loader.dataset.schema import HISTORY_LENGTH
from loader.errors import DataError
from loader.games import BLACK, WHITE, Go
from loader.games.rules import MAX_MOVES
from loader.readers import text
from loader.readers.events import Event, ParsedGames, Reject
from loader.readers.format import Format, Head
from loader.readers.records import ReadOptions, left_out

GAME = Go.describe(19)

_LINES = 2 * HISTORY_LENGTH + 3
_PLANE = re.compile("[0-9a-fA-F]{90}[01]")  # The last digit is one cell, and the others four each.
_AT_ONCE = 1024  # positions, at least
_CELLS = np.arange(GAME.num_cells)
_THEIR_CELLS = np.argsort(_CELLS % 19 * 19 + 18 - _CELLS // 19)  # their number for each of ours
_THEIR_MOVES = np.append(_THEIR_CELLS, GAME.num_cells)


class _Position(NamedTuple):
    line: int
    boards: np.ndarray  # int8 (8, 361), newest first
    to_play: int
    policy: np.ndarray  # float32 (362,)
    outcome: int


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    if not wanted.admits(GAME):
        yield left_out(GAME, wanted)
        return
    lines = text.lines(stream, name)
    games: list[list[_Position]] = []
    waiting = 0  # positions in `games`
    while group := list(itertools.islice(lines, _LINES)):
        position = _position(group, name)
        if isinstance(position, Reject):
            yield position
            continue
        if not (games and _continues(games[-1], position)):
            if waiting >= _AT_ONCE:
                yield _parsed(games, name)
                games, waiting = [], 0
            games.append([])
        games[-1].append(position)
        waiting += 1
    if games:
        yield _parsed(games, name)


def _continues(game: list[_Position], position: _Position) -> bool:
    """Games are not marked. One goes on for as long as each position's history fits the last."""
    return len(game) < MAX_MOVES and np.array_equal(position.boards[1:], game[-1].boards[:-1])


def _position(group: list[tuple[int, str]], name: str) -> _Position | Reject:
    """From the numbers and texts of its 19 lines."""
    line, _ = group[0]
    texts = [each for _, each in group]
    planes, rest = texts[: 2 * HISTORY_LENGTH], texts[2 * HISTORY_LENGTH :]
    if not (len(rest) == 3 and all(map(_PLANE.fullmatch, planes)) and rest[0] in ("0", "1")):
        raise DataError(
            f"{name}, line {line}: these are not the {_LINES} lines of a position, so the chunk is "
            "damaged or cut short. Fetch it again."
        )
    side_text, policy_text, result_text = rest
    # The last cell gets a byte of its own, in the highest bit.
    digits = "".join(plane[:-1] + ("80" if plane[-1] == "1" else "00") for plane in planes)
    packed = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(2, HISTORY_LENGTH, -1)
    mover, opponent = np.unpackbits(packed, axis=2).view(np.int8)[..., _THEIR_CELLS]

    policy = _policy(policy_text)
    if policy is None:
        reason = "these are not 362 probabilities, or some are NaN"
        return Reject(name, group[-2][0], policy_text, reason)
    if result_text not in ("1", "0", "-1"):
        return Reject(name, group[-1][0], result_text, "the result is not 1, 0 or -1")
    occupied = (mover[0] | opponent[0]) > 0
    if (mover & opponent).any() or policy[:-1][occupied].any():
        return Reject(name, line, planes[0], "a cell has two stones, or a stone and a probability")
    to_play = BLACK if side_text == "0" else WHITE
    boards = (mover - opponent) * np.int8(to_play)
    return _Position(line, boards, to_play, policy, int(result_text))


def _policy(line: str) -> np.ndarray | None:
    """float32 (362,), in our order of moves, or None if the line holds no such probabilities."""
    try:
        policy = np.array(line.split(), np.float32)
    except ValueError:
        return None
    if len(policy) != GAME.num_moves or not np.isfinite(policy).all():
        return None
    return policy[_THEIR_MOVES] if policy.min() >= 0 and policy.max() > 0 else None


def _parsed(games: list[list[_Position]], name: str) -> ParsedGames:
    positions = [position for game in games for position in game]
    boards = np.array([position.boards for position in positions])
    policy = np.array([position.policy for position in positions])
    count = len(positions)
    labels = policy.argmax(1)
    # The layout takes replays, so each position is given as the last turn of a game of eight.
    oldest_first = boards[:, ::-1].reshape(-1, GAME.num_cells)
    turn = np.full(count, HISTORY_LENGTH - 1)
    at = HISTORY_LENGTH * np.arange(count) + turn
    table = layout_of(GAME).store(oldest_first, labels, at, turn)
    table = table.with_columns(
        move=labels.astype(np.uint16),
        to_play=np.array([position.to_play for position in positions], np.int8),
        outcome=np.array([position.outcome for position in positions], np.int8),
        has_outcome=np.ones(count, np.bool_),
        **{extra: np.array(unknown) for extra, unknown in GAME.unknown_extras.items()},
        **policy_columns(policy),
    )
    spans = []
    for game in games:
        ply = UNKNOWN_PLY if game[0].boards[1:].any() else 0
        spans.append(Span(len(game), name, game[0].line, _LINES, ply))
    return ParsedGames.whole_games(GAME, table, np.array(list(map(len, games))), spans)


def _is_chunk(head: Head) -> bool:
    return len(head.lines) > 1 and all(map(_PLANE.fullmatch, head.lines))


FORMAT = Format("Leela Zero's chunks", read, _is_chunk)
