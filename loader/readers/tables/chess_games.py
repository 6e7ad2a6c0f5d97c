"""Tables with a game of chess in each row. They are written as PGN, for that reader to read."""

import dataclasses
import functools
import io
import re
from collections.abc import Iterator, Sequence

import numpy as np

from loader.games import BLACK, WHITE
from loader.readers import chess_pgn
from loader.readers.events import CUT_MOVE, Diagnostic, Event, ParsedGames, Reject
from loader.readers.records import ReadOptions
from loader.readers.tables import values
from loader.readers.tables.plan import TAGS
from loader.readers.tables.rows import MAX_ROW, NO_LIST, NOTHING, Rows
from loader.table.positions import starts_of

_ROWS_AT_ONCE = 1024
_RESULTS = {WHITE: "1-0", BLACK: "0-1", 0: "1/2-1/2"}
_TAG = re.compile(r'\s*+\[([A-Za-z]\w*+)\s++"((?:[^"\\\n]|\\.)*+)"\s*+\]')
_LIST = re.compile(r"""\[\s*+(['"\]]|[^\s\]%,]++\s*+[,\]])""")  # and no tag
# A tag among the moves would begin a game, and could lend its value to the next row's.
_BRACKET = re.compile(r"\[(?![%#])")
_INERT = str.maketrans('"\\\n\r\0', "'/   ")  # in a tag's value
_LONGEST_VALUE = 200


def read(rows: Rows, wanted: ReadOptions) -> Iterator[Event]:
    # The tags that are columns become facts later. A cell may be a whole PGN, and have others.
    tags = frozenset(tag for tag in wanted.tags if not rows.name_of(tag))
    wanted = dataclasses.replace(wanted, tags=tags)
    is_puzzle = bool(rows.name_of("puzzleid"))
    readable = np.flatnonzero(rows.is_read)
    for start in range(0, len(readable), _ROWS_AT_ONCE):
        some = rows.take(readable[start : start + _ROWS_AT_ONCE])
        games, rejects = _as_pgn(some, is_puzzle)
        yield from rejects
        for event in _played(some, games, wanted):
            if is_puzzle and isinstance(event, ParsedGames):
                yield from _without_first_moves(event)
            else:
                yield event


def _as_pgn(rows: Rows, is_puzzle: bool) -> tuple[dict[int, str], list[Reject]]:
    """The text of each good row's game, by the row's index, and the other rows."""
    scores, faults = values.scores(rows)
    stated = {tag: rows.text(tag).to_pylist() for tag in TAGS if rows.name_of(tag)}
    for tag in stated.keys() & {"WhiteElo", "BlackElo"}:
        stated[tag] = list(map(_rating, stated[tag]))
    stated["Result"] = list(map(_RESULTS.get, scores.tolist()))
    cells = rows.text("moves").fill_null("").to_pylist()
    if rows.open_ended == rows.name_of("moves") and chess_pgn.MAY_GO_ON.search(cells[-1][-5:]):
        faults[len(rows) - 1] = CUT_MOVE
    games = {}
    for row, cell in enumerate(cells):
        tags = {tag: column[row] for tag, column in stated.items() if column[row]}
        if tags.get("FEN", "-").lower() in (*NOTHING, "startpos"):
            tags.pop("FEN", None)
            if is_puzzle:
                faults[row] = "the puzzle has no FEN"
        if len(cell) > MAX_ROW:
            faults[row] = f"the game is longer than the limit of {MAX_ROW >> 20} MiB"
        if row not in faults:
            games[row] = _game(tags, cell)
    return games, [rows.reject(row, cells[row], faults[row]) for row in sorted(faults)]


@functools.lru_cache(maxsize=8192)
def _rating(cell: str | None) -> str | None:
    """As PGN writes it. No rating is below 10, so the mark in 1.500 parts thousands."""
    if cell and re.fullmatch(r"\d[,.'\s]\d{3}", cell):
        return cell[0] + cell[2:]
    if cell and re.fullmatch(r"\d(\.\d{1,9})?[eE]\+?0?[23]", cell):
        return f"{float(cell):g}"
    return cell


def _game(tags: dict[str, str], cell: str) -> str:
    """One line of tags, and then the moves, in which nothing can pass for a tag."""
    own, at = {}, 0
    while tag := _TAG.match(cell, at):
        own[tag[1].lower()], at = tag[2], tag.end()
    # An Event tag ends the game before, even if a comment is still open there.
    tags = {"event": "?"} | own | {name.lower(): value for name, value in tags.items()}
    header = "".join(
        f'[{name.title()} "{value[:_LONGEST_VALUE].translate(_INERT)}"]'
        for name, value in tags.items()
    )
    moves = cell.translate(NO_LIST) if _LIST.match(cell) else cell[at:]
    moves = _BRACKET.sub("<", moves).replace("\r", "\n").strip()
    return f"{header}\n{moves}\n"


def _played(rows: Rows, games: dict[int, str], wanted: ReadOptions) -> Iterator[Event]:
    """The events of these games, with the lines of their rows."""
    data = "".join(games.values()).encode()
    events = list(chess_pgn.read(io.BytesIO(data), rows.file, wanted))
    numbers = np.array(list(games), np.int64)
    heights = np.array([game.count("\n") for game in games.values()], np.int64)
    headers = 1 + starts_of(heights)  # the line of each row's tags in `data`

    def row_at(lines: np.ndarray | Sequence[int]) -> np.ndarray:
        return np.asarray(numbers[headers.searchsorted(lines, "right") - 1])

    spans = [event.origins.spans for event in events if isinstance(event, ParsedGames)]
    begins = [line for each in spans for line in each["line"].tolist()]
    if crowded := set(row_at(np.setdiff1d(begins, headers)).tolist()):
        for row in sorted(crowded):
            shown = games.pop(row).partition("\n")[2]
            yield rows.reject(row, shown, "the row's moves are more than one game")
        yield from _played(rows, games, wanted)
        return
    for event in events:
        if isinstance(event, ParsedGames):
            lines = rows.lines[row_at(event.origins.spans["line"])]
            event = dataclasses.replace(event, origins=event.origins.changed(line=lines))
        elif isinstance(event, Reject | Diagnostic):
            line = int(rows.lines[row_at([event.line])[0]])
            event = dataclasses.replace(event, line=line)
        yield event


def _without_first_moves(parsed: ParsedGames) -> Iterator[ParsedGames]:
    """A puzzle's first move is the opponent's blunder. It stays in the others' history."""
    kept = np.delete(np.arange(len(parsed.positions)), starts_of(parsed.sizes))
    if not len(kept):
        return
    sizes, plies = parsed.sizes - 1, parsed.origins.spans["ply"] + 1
    origins = parsed.origins.changed(start=starts_of(sizes), size=sizes, ply=plies)
    shorter = ParsedGames.whole_games(parsed.game, parsed.positions.take(kept), sizes, [])
    facts = {name: fact.take(kept) for name, fact in parsed.facts.items()}
    yield dataclasses.replace(shorter, origins=origins.only(sizes > 0), facts=facts)
