"""Chess in PGN. `chess_scanner` finds the games, and this turns many at a time into positions."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.errors import DataError
from loader.games import BLACK, WHITE, Chess
from loader.games.chess import STATED, replay_games
from loader.games.chess_fen import USUAL_FEN, Chess960Error, Start, parse_fen
from loader.games.rules import ILLEGAL_REASONS, MAX_MOVES, Illegal, StartError
from loader.readers import chess_clocks, chess_letters, chess_scanner, text
from loader.readers.chess_scanner import NEVER_CLOSED, TAGS, Scanned, scan
from loader.readers.events import (
    CUT_MOVE,
    HEADING,
    Count,
    Event,
    ParsedGames,
    Reject,
    constant,
    sought,
)
from loader.readers.format import Format
from loader.readers.pgn_recognition import game_in
from loader.readers.pgn_tags import agreed, lead, tag_text, whole_pgn_bytes
from loader.readers.records import NO_RESULT, OVERRULED, ReadOptions, left_out, tag_facts
from loader.table.origins import Players, Span
from loader.table.positions import Arrays, starts_of
from loader.table.replays import positions_of_joined
from loader.table.schema import FLAG

GAME = Chess.describe(8)
MAX_GAME_BYTES = 16 << 20  # with its comments and variations

NAMES_OF_CHESS = ("standard", "chess", "normal", "classical", "fromposition")  # as a Variant
MAY_GO_ON = re.compile(r"(?<![-O0])(O-O|0-0)\Z")  # the only move that begins another

_NAME = "chess in PGN"
_VARIANTS = "games of Chess960 and other variants of chess passed over"
_NULL_MOVES = "chess games that are kept only up to a null move"
_EMPTY = "chess games with no moves passed over"
_TRANSLATED = "chess games read with the pieces' letters of another language"
_TWO_RESULTS = "chess games that state two results, of which neither is used"

_ORDINARY = ("", "?", "-", *NAMES_OF_CHESS)
_FINAL_SCORES = {  # for Black
    chess_scanner.UNFINISHED: math.nan,
    chess_scanner.WHITE_WINS: WHITE,
    chess_scanner.BLACK_WINS: BLACK,
    chess_scanner.DRAW: 0,
}
_PLAIN_VALUE = re.compile(rb'"([\w-]{1,99})"')  # as nearly all are
_LONGEST_VALUE = 255  # bytes of a tag that are looked at


class _Terms(NamedTuple):
    """What the tags say that many games have in common."""

    start: Start
    score: float  # for Black, or NaN
    has_two_results: bool
    control: chess_clocks.Control


class _Header(NamedTuple):
    terms: _Terms
    players: Players
    numbers: tuple[float, ...]  # Black's and White's Elo, and a row of `chess_clocks`' controls


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Event]:
    data = b""  # what is left to scan
    line = text.first_line(stream)  # on which that begins
    for piece, is_last in _pieces(stream, name):
        data += piece or b""
        is_open = is_last and (line > 1 or b"\n" in data)
        if is_open and (cut := MAY_GO_ON.search(data[-5:].decode(errors="replace"))):
            yield Reject(name, line + data.count(b"\n"), cut[0], CUT_MOVE)
            data = data[: -len(cut[0])]
        while (found := scan(data, is_last, wanted.tags)).used:
            newlines = np.flatnonzero(np.frombuffer(data, np.uint8, found.used) == ord("\n"))
            yield from _events(_Text(data, name, line, newlines), found, wanted)
            data, line = data[found.used :], line + len(newlines)
        if piece is None or len(data) > MAX_GAME_BYTES:
            raise DataError(
                f"{name}, from line {line} on: a game or a line is longer than the limit of "
                f"{MAX_GAME_BYTES >> 20} MiB. Check that this is PGN, or remove that game."
            )


def _pieces(stream: text.Stream, name: str) -> Iterator[tuple[bytes | None, bool]]:
    """Whole lines, and whether they are the last. None stands for a line that is too long."""
    held = b""
    try:
        for piece in text.pieces(stream, name, MAX_GAME_BYTES):
            if held:
                yield held, False
            held = piece
    except text.LongLineError:
        yield held, False
        yield None, False
    else:
        yield held, True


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
    headers: list[_Header | None] = []  # None for a game that is not read
    variants = 0
    games = zip(found.results.tolist(), *(found.tags[name] for name in TAGS), strict=True)
    for game, (result, *tags) in enumerate(games):
        try:
            headers.append(_header(tags, result))
            variants += headers[game] is None
        except StartError as error:
            headers.append(None)
            reason = f"the FEN {error}, so the game is set aside"
            yield source.reject(found.begins[game], _value(found.tags["fen"][game]), reason)
    starts = [header.terms.start if header else None for header in headers]
    found, translated = chess_letters.in_english(source.data, found, starts)
    is_kept = np.array([header is not None for header in headers], np.bool_)
    for game in np.flatnonzero(is_kept & (found.lengths > MAX_MOVES)).tolist():
        reason = f"the game has more than the limit of {MAX_MOVES:,} moves, so it is set aside"
        yield source.reject(found.begins[game], "", reason)
        is_kept[game], headers[game] = False, None
    kept = [header for header in headers if header]
    yield from _counted(
        {
            _VARIANTS: variants,
            _NULL_MOVES: found.null_moves,
            _EMPTY: found.empty_games,
            _TRANSLATED: translated,
            _TWO_RESULTS: sum(header.terms.has_two_results for header in kept),
            HEADING.what: found.other_lines,
        }
    )
    if kept:
        yield from _played(source, found, is_kept, kept, wanted)


def _counted(amounts: dict[str, int]) -> Iterator[Count]:
    return (Count(what, amount) for what, amount in amounts.items() if amount)


def _header(tags: list[bytes], final_result: int) -> _Header | None:
    """From the values of `TAGS`. None if the game is not ordinary chess."""
    event, result, variant, fen, setup, control, black, white, black_elo, white_elo = tags
    terms = _terms(result, final_result, variant, fen, setup, control)
    if terms is None:
        return None
    (black_rank, black_number), (white_rank, white_number) = _rating(black_elo), _rating(white_elo)
    may_berserk = b"swiss" not in event  # There, the first move takes time as any other does.
    players = Players(_value(black), _value(white), black_rank, white_rank)
    return _Header(terms, players, (black_number, white_number, *terms.control, may_berserk))


@functools.lru_cache(maxsize=4096)
def _terms(
    result: bytes, final_result: int, variant: bytes, fen: bytes, setup: bytes, control: bytes
) -> _Terms | None:
    kind = _value(variant).lower().replace(" ", "")
    if kind not in _ORDINARY:
        return None
    if not _value(fen) and (kind == "fromposition" or _value(setup) == "1"):
        raise StartError("is missing, though the game says that it has a start of its own")
    try:
        start = parse_fen(_value(fen) or USUAL_FEN)
    except Chess960Error:
        return None
    tagged = WHITE * lead(_value(result))
    score = agreed(tagged, _FINAL_SCORES[final_result])
    has_two_results = math.isnan(score) and not math.isnan(tagged)
    return _Terms(start, score, has_two_results, chess_clocks.time_control(_value(control)))


def _value(written: bytes) -> str:
    """A tag's value without its quotes, and "" for the "?" that stands for an unknown one."""
    if plain := _PLAIN_VALUE.fullmatch(written):
        return plain[1].decode()
    value = tag_text(written[:_LONGEST_VALUE].decode(errors="replace"))
    return "" if value == "?" else value


@functools.lru_cache(maxsize=8192)
def _rating(written: bytes) -> tuple[str, float]:
    """As text, and as a number or NaN. Unrated players are given 0, "-" or nothing."""
    value = _value(written)
    rating = re.fullmatch(r"([1-9]\d{0,3})(\.0*)?\??", value, re.ASCII)
    return value, float(rating[1]) if rating else math.nan


def _played(
    source: _Text, found: Scanned, is_kept: np.ndarray, headers: list[_Header], wanted: ReadOptions
) -> Iterator[Event]:
    """Replay the games for which bool (g,) `is_kept` is set. `headers` are theirs."""
    games = np.flatnonzero(is_kept)
    firsts = starts_of(found.lengths)[games]  # of each game's moves
    actions = found.actions[np.repeat(is_kept, found.lengths)]
    beginnings = [header.terms.start for header in headers]
    replays, sizes, illegal = replay_games(beginnings, actions, found.lengths[is_kept])
    for game in np.flatnonzero(illegal):
        yield _illegal_move(source, found, firsts[game] + sizes[game], Illegal(illegal[game]))
    if not sizes.any():
        return

    # A mate or a stalemate ends the game at once, so no other result can have followed it.
    claimed = np.array([header.terms.score for header in headers], float)
    scores = np.where(np.isnan(replays.scores), claimed, replays.scores)
    table = positions_of_joined(GAME, replays, scores)
    game_of_row, starts = table.scratch["game"], starts_of(sizes)
    turn = np.arange(len(table)) - starts[game_of_row]
    ply = np.array([start.ply for start in beginnings])[game_of_row] + turn
    numbers = np.array([header.numbers for header in headers], np.float32)

    # A comment describes what follows its move, so a position is evaluated by the one before.
    after = found.comments.take(firsts[game_of_row] + turn, axis=0)  # quicker than indexing
    before = np.roll(after, 1, axis=0)
    before[starts[sizes > 0]] = found.prefaces[games[sizes > 0]]
    values = chess_clocks.times(numbers[:, 2:], game_of_row, ply, after[:, 0])
    values |= _for_mover(table["to_play"], numbers[:, :2].take(game_of_row, axis=0), before)
    table = table.keep_scratch().with_columns(**_with_flags(values))
    yield from _counted(
        {
            NO_RESULT.what: int(np.isnan(scores[sizes > 0]).sum()),
            OVERRULED.what: int((abs(scores - claimed)[sizes > 0] > 0).sum()),
        }
    )
    lines = source.lines(found.begins[is_kept]).tolist()
    spans = [
        Span(size, source.file, line, 0, header.terms.start.ply, header.players)
        for size, line, header in zip(sizes.tolist(), lines, headers, strict=True)
        if size
    ]
    facts = tag_facts(wanted, lambda name: _texts(found.tags[name]), games[game_of_row])
    yield replace(ParsedGames.whole_games(GAME, table, sizes, spans), facts=facts)
    yield from sought(_NAME, ["outcome"], table)


def _texts(values: list[bytes]) -> list[str | None]:
    return [tag_text(value.decode(errors="replace")) if value else None for value in values]


def _illegal_move(source: _Text, found: Scanned, move: int, why: Illegal) -> Reject:
    place = found.places[move]
    word = source.data[place : place + 40].split()[0].decode(errors="replace")
    if found.actions[move] == NEVER_CLOSED:
        fault = f"the bracket {word[0]} is never closed"
    elif found.actions[move] == chess_letters.UNCLEAR:
        fault = (
            f"from {word} on, the pieces' letters fit no language, or more than one, "
            "so write them as K, Q, R, B and N"
        )
    elif "\N{REPLACEMENT CHARACTER}" in word:
        fault = f"{word} is not UTF-8, so save the file as UTF-8"
    elif why == Illegal.OFF_BOARD:
        fault = f"{word} is not a move in SAN or UCI"
    else:
        fault = f"move {word} {ILLEGAL_REASONS[why]}"
    return source.reject(place, word, f"{fault}; the game is kept up to there")


def _for_mover(to_play: np.ndarray, ratings: np.ndarray, comments: np.ndarray) -> Arrays:
    """From float32 (n, 2) `ratings`, Black's and White's, and (n, 3) as `Scanned.comments`."""
    black_elo, white_elo = ratings.T
    _, evaluation, mate = comments.T
    sign = to_play * np.float32(WHITE)
    return {
        "elo": np.where(to_play == BLACK, black_elo, white_elo),
        "opponent_elo": np.where(to_play == BLACK, white_elo, black_elo),
        "eval": evaluation * sign + 0,  # Adding 0 turns −0.0 into 0.0.
        "mate": mate.clip(-MAX_MOVES, MAX_MOVES) * sign,
    }


def _with_flags(values: Arrays) -> Arrays:
    """The columns of `STATED` and their flags, from values that are NaN where they are unknown."""
    columns = {}  # A constant takes no room.
    for name, dtype in STATED.items():
        is_known = ~np.isnan(values[name])
        if is_known.any():
            columns[name] = np.where(is_known, values[name], 0).astype(dtype)
            columns[FLAG + name] = constant(True, np.bool_) if is_known.all() else is_known
        else:
            columns[name], columns[FLAG + name] = constant(0, dtype), constant(False, np.bool_)
    return columns


# Between a game's result and the next one's first tag, which even ends a comment that is open.
_BOUNDARY = re.compile(rb'(?:1-0|0-1|1/2|\*)\s*+(?<=\n)(?=\[Event ")')

FORMAT = Format(
    _NAME,
    read,
    lambda head: game_in(head) == GAME.name,
    shared_endings=(".pgn", ".txt"),
    boundary=_BOUNDARY,
    whole_bytes=whole_pgn_bytes,
)
