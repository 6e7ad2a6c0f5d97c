"""Leela Zero's training chunks: 19 lines of text for each position of Go.

They are the mover's stones now and 1 to 7 moves ago, the same for the opponent, the side to move,
a probability for each move, and the mover's result. The move played is not stored. The board is
19×19 unless the program was built for another odd size, which the length of a line shows.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader.errors import DataError
from loader.games import BLACK, WHITE, Game, Go
from loader.games.cells import MAX_SIZE
from loader.games.rules import MAX_MOVES
from loader.readers import text
from loader.readers.events import Event, ParsedGames, Reject
from loader.readers.format import Format, Head, up_to_last
from loader.readers.records import ReadOptions, left_out
from loader.table.layouts import layout_of
from loader.table.origins import UNKNOWN_PLY, Span
from loader.table.policy import policy_columns
from loader.table.schema import HISTORY_LENGTH

_LINES = 2 * HISTORY_LENGTH + 3
_PLANE = re.compile("[0-9a-fA-F]+[01]")  # The last digit is one cell, and the others four each.
_SIZES = {size * size // 4 + 1: size for size in range(7, MAX_SIZE + 1, 2)}  # by a plane's length
_AT_ONCE = 1024  # positions, at least


class _Position(NamedTuple):
    line: int
    boards: np.ndarray  # int8 (8, N·N), newest first
    to_play: int
    policy: np.ndarray  # float32 (N·N + 1,)
    outcome: int


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    lines = text.lines(stream, name)
    first = next(lines, (1, ""))
    game = Go.describe(_SIZES.get(len(first[1]), Go.usual_size))
    if not wanted.admits(game):
        yield left_out(game, wanted)
        return
    lines = itertools.chain([first], lines)
    games: list[list[_Position]] = []
    waiting = 0  # positions in `games`
    while group := list(itertools.islice(lines, _LINES)):
        position = _position(group, game, name)
        if isinstance(position, Reject):
            yield position
            continue
        if not (games and _continues(games[-1], position)):
            if waiting >= _AT_ONCE:
                yield _parsed(games, game, name)
                games, waiting = [], 0
            games.append([])
        games[-1].append(position)
        waiting += 1
    if games:
        yield _parsed(games, game, name)


@functools.cache
def _their_moves(size: int) -> np.ndarray:
    """int64 (N·N + 1,): their number for each of our moves."""
    row, column = np.divmod(np.arange(size * size), size)
    return np.append(np.argsort(column * size + size - 1 - row), size * size)


def _are_planes(lines: list[str], size: int | None) -> bool:
    return all(_SIZES.get(len(line), 0) == size and _PLANE.fullmatch(line) for line in lines)


def _continues(game: list[_Position], position: _Position) -> bool:
    """Games are not marked. One goes on for as long as each position's history fits the last."""
    return len(game) < MAX_MOVES and np.array_equal(position.boards[1:], game[-1].boards[:-1])


def _position(group: list[tuple[int, str]], game: Game, name: str) -> _Position | Reject:
    """From the numbers and texts of its 19 lines."""
    line, _ = group[0]
    texts = [each for _, each in group]
    planes, rest = texts[: 2 * HISTORY_LENGTH], texts[2 * HISTORY_LENGTH :]
    if not (len(rest) == 3 and _are_planes(planes, game.size) and rest[0] in ("0", "1")):
        raise DataError(
            f"{name}, line {line}: these are not the {_LINES} lines of a position, so the chunk is "
            "damaged or cut short. Fetch it again."
        )
    side_text, policy_text, result_text = rest
    # The last cell gets a byte of its own, in the highest bit.
    digits = "".join(plane[:-1] + ("80" if plane[-1] == "1" else "00") for plane in planes)
    packed = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(2, HISTORY_LENGTH, -1)
    their_cells = _their_moves(game.size)[:-1]
    mover, opponent = np.unpackbits(packed, axis=2).view(np.int8)[..., their_cells]

    policy = _policy(policy_text, game)
    if policy is None:
        reason = f"these are not {game.num_moves} probabilities, or some are NaN"
        return Reject(name, group[-2][0], policy_text, reason)
    if result_text not in ("1", "0", "-1"):
        return Reject(name, group[-1][0], result_text, "the result is not 1, 0 or -1")
    occupied = (mover[0] | opponent[0]) > 0
    if (mover & opponent).any() or policy[:-1][occupied].any():
        return Reject(name, line, planes[0], "a cell has two stones, or a stone and a probability")
    to_play = BLACK if side_text == "0" else WHITE
    boards = (mover - opponent) * np.int8(to_play)
    return _Position(line, boards, to_play, policy, int(result_text))


def _policy(line: str, game: Game) -> np.ndarray | None:
    """float32 (N·N + 1,), in our order of moves, or None if the line holds no probabilities."""
    try:
        policy = np.array(line.split(), np.float32)
    except ValueError:
        return None
    if len(policy) != game.num_moves or not np.isfinite(policy).all():
        return None
    return policy[_their_moves(game.size)] if policy.min() >= 0 and policy.max() > 0 else None


def _parsed(games: list[list[_Position]], game: Game, name: str) -> ParsedGames:
    positions = [position for played in games for position in played]
    boards = np.array([position.boards for position in positions])
    policy = np.array([position.policy for position in positions])
    count = len(positions)
    labels = policy.argmax(1)
    # The layout takes replays, so each position is given as the last turn of a game of eight.
    oldest_first = boards[:, ::-1].reshape(-1, game.num_cells)
    turn = np.full(count, HISTORY_LENGTH - 1)
    at = HISTORY_LENGTH * np.arange(count) + turn
    table = layout_of(game).store(oldest_first, labels, at, turn)
    table = table.with_columns(
        move=labels.astype(np.uint16),
        to_play=np.array([position.to_play for position in positions], np.int8),
        outcome=np.array([position.outcome for position in positions], np.int8),
        has_outcome=np.ones(count, np.bool_),
        **{extra: np.array(unknown) for extra, unknown in game.unknown_extras.items()},
        **policy_columns(policy),
    )
    spans = []
    for played in games:
        ply = UNKNOWN_PLY if played[0].boards[1:].any() else 0
        spans.append(Span(len(played), name, played[0].line, _LINES, ply))
    return ParsedGames.whole_games(game, table, np.array(list(map(len, games))), spans)


def _is_chunk(head: Head) -> bool:
    return len(head.lines) > 1 and _are_planes(head.lines, _SIZES.get(len(head.lines[0])))


def _whole_bytes(data: bytes) -> int:
    """A position ends with its result, after the only line that has spaces."""
    return up_to_last(re.compile(rb" \S++ *+\r?\n-?1 *+\r?\n"), data)


FORMAT = Format("Leela Zero's chunks", read, _is_chunk, whole_bytes=_whole_bytes)
