"""Chess in PGN. `chess_scanner` finds the games, and this turns many at a time into positions."""

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader.errors import DataError
from loader.games import BLACK, WHITE, Chess
from loader.games.chess import STATED, replay_games
from loader.games.chess_fen import USUAL_FEN, Chess960Error, Start, parse_fen
from loader.games.rules import ILLEGAL_REASONS, MAX_MOVES, Illegal, StartError
from loader.readers import chess_scanner, pgn, text
from loader.readers.chess_scanner import NEVER_CLOSED, TAGS, Scanned, scan
from loader.readers.events import HEADING, Count, Event, ParsedGames, Reject, constant, sought
from loader.readers.format import Format, Head
from loader.readers.records import NO_RESULT, ReadOptions, left_out
from loader.table.origins import Players, Span
from loader.table.positions import Arrays
from loader.table.replays import positions_of_joined
from loader.table.schema import FLAG

GAME = Chess.describe(8)
MAX_GAME_BYTES = 16 << 20  # with its comments and variations

_NAME = "chess in PGN"
_VARIANTS = "games of Chess960 and other variants of chess passed over"
_NULL_MOVES = "chess games that are kept only up to a null move"
_EMPTY = "chess games with no moves passed over"

_ORDINARY = ("", "?", "-", "standard", "chess", "normal", "classical", "fromposition")
_SCORES = {"1-0": WHITE, "0-1": BLACK, "1/2-1/2": 0, "1/2": 0, "½-½": 0}  # for Black
_FINAL_SCORES = {
    chess_scanner.UNFINISHED: math.nan,
    chess_scanner.WHITE_WINS: WHITE,
    chess_scanner.BLACK_WINS: BLACK,
    chess_scanner.DRAW: 0,
}
# Its first period, as in 300+3, 40/7200:3600 or 10.5+0.1.
_TIME_CONTROL = re.compile(
    r"(?:\d{1,3}/)?(\d{1,7}(?:\.\d+)?)(?:\+(\d{1,5}(?:\.\d+)?))?(?::[\d/+.]{3,}|:\*\d+)*", re.ASCII
)
_PLAIN_VALUE = re.compile(rb'"([\w-]{1,99})"')  # as nearly all are
_LONGEST_VALUE = 255  # bytes of a tag that are looked at


class _Header(NamedTuple):
    """What a game's tags say. A number that they do not state is NaN."""

    start: Start
    players: Players
    score: float  # for Black
    numbers: tuple[float, float, float, float]  # Black's and White's Elo, base time and increment


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    data = b""  # what is left to scan
    line = text.first_line(stream)  # on which that begins
    try:
        pieces = text.pieces(stream, name, MAX_GAME_BYTES)
        piece = next(pieces, None)
        while piece is not None:
            data, piece = data + piece, next(pieces, None)
            while (found := scan(data, is_last=piece is None)).used:
                newlines = np.flatnonzero(np.frombuffer(data, np.uint8, found.used) == ord("\n"))
                yield from _events(_Text(data, name, line, newlines), found, wanted)
                data, line = data[found.used :], line + len(newlines)
            if len(data) > MAX_GAME_BYTES:
                raise text.LongLineError
    except text.LongLineError:
        raise DataError(
            f"{name}, from line {line} on: a game or a line is longer than the limit of "
            f"{MAX_GAME_BYTES >> 20} MiB. Check that this is PGN, or remove that game."
        ) from None


class _Text(NamedTuple):
    """The part of a file that was scanned."""

    data: bytes
    file: str
    first_line: int
    newlines: np.ndarray  # int64: their places in `data`

    def lines(self, places: np.ndarray) -> np.ndarray:
        return self.first_line + self.newlines.searchsorted(places)

    def reject(self, place: int, shown: str, reason: str) -> Reject:
        return Reject(self.file, int(self.lines(np.array(place))), shown, reason)


def _events(source: _Text, found: Scanned, wanted: ReadOptions) -> Iterator[Event]:
    if not wanted.admits(GAME):
        yield from _counted({left_out(GAME, wanted).what: len(found.begins)})
        return
    headers, variants = [], 0
    is_kept = np.zeros(len(found.begins), np.bool_)
    games = zip(found.results.tolist(), found.lengths.tolist(), strict=True)
    for game, (result, length) in enumerate(games):
        tags = found.tags[game * len(TAGS) : (game + 1) * len(TAGS)]
        try:
            header = _header(tags, _FINAL_SCORES[result])
        except StartError as error:
            reason = f"the FEN {error}, so the game is set aside"
            yield source.reject(found.begins[game], _value(tags[TAGS.index("fen")]), reason)
            continue
        if header is None:
            variants += 1
        elif length > MAX_MOVES:
            reason = f"the game has more than the limit of {MAX_MOVES:,} moves, so it is set aside"
            yield source.reject(found.begins[game], "", reason)
        else:
            headers.append(header)
            is_kept[game] = True
    yield from _counted(
        {
            _VARIANTS: variants,
            _NULL_MOVES: found.null_moves,
            _EMPTY: found.empty_games,
            HEADING.what: found.other_lines,
        }
    )
    if headers:
        yield from _played(source, found, is_kept, headers)


def _counted(amounts: dict[str, int]) -> Iterator[Count]:
    return (Count(what, amount) for what, amount in amounts.items() if amount)


def _header(tags: list[bytes], final_score: float) -> _Header | None:
    """From the values of `TAGS`. None if the game is not ordinary chess."""
    _, result, variant, fen, control, black, white, black_elo, white_elo = tags
    if _common_value(variant).lower().replace(" ", "") not in _ORDINARY:
        return None
    try:
        start = parse_fen(_common_value(fen) or USUAL_FEN)
    except Chess960Error:
        return None
    ratings = _common_value(black_elo), _common_value(white_elo)
    return _Header(
        start,
        Players(_value(black), _value(white), *ratings),
        _SCORES.get(_common_value(result), final_score),
        (_elo(ratings[0]), _elo(ratings[1]), *_time_control(_common_value(control))),
    )


def _value(written: bytes) -> str:
    """A tag's value without its quotes, and "" for the "?" that stands for an unknown one."""
    if plain := _PLAIN_VALUE.fullmatch(written):
        return plain[1].decode()
    value = written[:_LONGEST_VALUE].decode(errors="replace")
    if value[:1] == value[-1:] == '"' and value[1:2] != '"':
        value = value[1:-1]
    else:
        value = value.strip("\"'“”],; \t\u00a0\ufffd")  # The last is for quotes that are not UTF-8.
    value = value.replace('\\"', '"').replace("\\\\", "\\").strip()
    return "" if value == "?" else value


_common_value = functools.lru_cache(maxsize=8192)(_value)


@functools.lru_cache(maxsize=8192)
def _elo(value: str) -> float:
    """Unrated players are given 0, "-" or nothing."""
    rating = re.fullmatch(r"([1-9]\d{0,3})(\.0*)?\??", value, re.ASCII)
    return float(rating[1]) if rating else math.nan


@functools.lru_cache(maxsize=1024)
def _time_control(value: str) -> tuple[float, float]:
    """The base time and the increment, in seconds."""
    period = _TIME_CONTROL.fullmatch(value)
    return (float(period[1]), float(period[2] or 0)) if period else (math.nan, math.nan)


def _played(
    source: _Text, found: Scanned, is_kept: np.ndarray, headers: list[_Header]
) -> Iterator[Event]:
    """Replay the games for which bool (g,) `is_kept` is set. `headers` are theirs."""
    firsts = (np.cumsum(found.lengths) - found.lengths)[is_kept]  # of each game's moves
    actions = found.actions[np.repeat(is_kept, found.lengths)]
    beginnings = [header.start for header in headers]
    replays, sizes, illegal = replay_games(beginnings, actions, found.lengths[is_kept])
    for game in np.flatnonzero(illegal):
        yield _illegal_move(source, found, firsts[game] + sizes[game], Illegal(illegal[game]))
    if not sizes.any():
        return

    table = positions_of_joined(
        GAME, replays, np.array([header.score for header in headers], float)
    )
    game_of_row, starts = table.scratch["game"], np.cumsum(sizes) - sizes
    turn = np.arange(len(table)) - starts[game_of_row]
    numbers = np.array([header.numbers for header in headers], np.float32)[game_of_row]
    comments = found.comments[firsts[game_of_row] + turn]
    ply = np.array([header.start.ply for header in headers])[game_of_row] + turn
    stated = _stated(table["to_play"], turn, ply, numbers, comments)
    table = table.keep_scratch().with_columns(**stated)
    yield from _counted({NO_RESULT.what: int((~table["has_outcome"][turn == 0]).sum())})
    lines = source.lines(found.begins[is_kept]).tolist()
    spans = [
        Span(size, source.file, line, 0, header.start.ply, header.players)
        for size, line, header in zip(sizes.tolist(), lines, headers, strict=True)
        if size
    ]
    yield ParsedGames.whole_games(GAME, table, sizes, spans)
    yield from sought(_NAME, ["outcome"], table)


def _illegal_move(source: _Text, found: Scanned, move: int, why: Illegal) -> Reject:
    place = found.places[move]
    word = source.data[place : place + 40].split()[0].decode(errors="replace")
    if found.actions[move] == NEVER_CLOSED:
        fault = f"the bracket {word[0]} is never closed"
    elif "\N{REPLACEMENT CHARACTER}" in word:
        fault = f"{word} is not UTF-8, so save the file as UTF-8"
    elif why == Illegal.OFF_BOARD:
        fault = f"{word} is not a move in SAN or UCI"
    else:
        fault = f"move {word} {ILLEGAL_REASONS[why]}"
    return source.reject(place, word, f"{fault}; the game is kept up to there")


def _stated(
    to_play: np.ndarray,
    turn: np.ndarray,
    ply: np.ndarray,
    numbers: np.ndarray,
    comments: np.ndarray,
) -> Arrays:
    """The columns of `STATED` and their flags, for n positions of whole games in order.

    Args:
        turn: int64 (n,): how many positions of its game come before each.
        ply: int64 (n,): the same, counting the moves before a FEN too.
        numbers: float32 (n, 4): its game's `_Header.numbers`.
        comments: float32 (n, 3): as `Scanned.comments`, for the move that is played in it.
    """
    black_elo, white_elo, base_time, increment = numbers.T
    clock_after, eval_after, mate_after = comments.T
    # A comment describes what follows its move. So a position has the evaluation of the move
    # before, and the clock of the mover's own last move. Before that, it shows the base time, or
    # half of it for a player who goes "berserk" in a tournament on Lichess.
    is_as_commented = (clock_after == base_time / 2) | np.isnan(clock_after)
    starting_time = np.where(is_as_commented, clock_after, base_time)
    first_clock = np.where(ply < 2, starting_time, math.nan)
    for_mover = np.where(turn > 0, to_play * WHITE, np.float32(math.nan))
    values = {
        "elo": np.where(to_play == BLACK, black_elo, white_elo),
        "opponent_elo": np.where(to_play == BLACK, white_elo, black_elo),
        "base_time": base_time,
        "increment": increment,
        "clock": np.where(turn >= 2, np.roll(clock_after, 2), first_clock),
        "eval": np.roll(eval_after, 1) * for_mover + 0,  # Adding 0 turns −0.0 into 0.0.
        "mate": np.roll(mate_after, 1).clip(-MAX_MOVES, MAX_MOVES) * for_mover,
    }
    columns = {}  # A constant takes no room.
    for name, dtype in STATED.items():
        is_known = ~np.isnan(values[name])
        if is_known.any():
            columns[name] = np.where(is_known, values[name], 0).astype(dtype)
            columns[FLAG + name] = constant(True, np.bool_) if is_known.all() else is_known
        else:
            columns[name], columns[FLAG + name] = constant(0, dtype), constant(False, np.bool_)
    return columns


_TAG = re.compile(r'\[\s*+[A-Za-z]\w*+\s++["“]')
# Gomocup lists its results in PGN, with nothing but "1. d4 d5" for every game.
_FIRST_MOVE = re.compile(
    r"(?<![\w.-])(1\.\s*+(?!d4 d5 [01*])[a-h][34]|[a-h]2[a-h][34]|[bg]1[acfh]3)(?![\w-])"
)
_PIECES_MOVE = re.compile(
    r"(?:\d\.|[a-h][1-8]\s)\s*+([KQRN♔-♞]([a-h][1-8]?)?[x-]?[a-h][1-8]|O-O)\b"
)
_CHESS_TAG = re.compile(r'\[(ECO|Variant) "|\[FEN "[^"]*K[^"]*"')


def _is_chess(head: Head) -> bool:
    if not (_TAG.search(head.text) or any(line.startswith("1.") for line in head.lines)):
        return False
    if head.named and head.wanted.read_as:
        return head.wanted.read_as == GAME.name
    if head.expected == GAME.name or _PIECES_MOVE.search(head.text):
        return True
    # Without a piece's letter, games of Othello and Breakthrough can begin just as chess does.
    if pgn.OTHELLO.recognise(head) or pgn.BREAKTHROUGH.recognise(head):
        return False
    return bool(_FIRST_MOVE.search(head.text) or _CHESS_TAG.search(head.text))


# Between a game's result and the next one's first tag, which even ends a comment that is open.
_BOUNDARY = re.compile(rb'(?:1-0|0-1|1/2|\*)\s*+(?<=\n)(?=\[Event ")')

FORMAT = Format(_NAME, read, _is_chess, shared_endings=(".pgn", ".txt"), boundary=_BOUNDARY)
