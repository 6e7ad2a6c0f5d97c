"""What a table holds: which game, whether its rows are positions or games, and in which columns."""

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from loader.errors import DataError, UsageError
from loader.games import BLACK, GAMES, WHITE, Chess, Game, Go
from loader.readers import move_lines
from loader.readers.format import Head
from loader.readers.records import ReadOptions
from loader.readers.tables.rows import NO_LIST, Table, find_column, plain

# For Black. Spreadsheets and word processors turn a hyphen into a dash.
RESULTS = {
    f"{white}{between}{black}": score
    for white, black, score in [
        *(("1", "0", WHITE), ("0", "1", BLACK)),
        *((half, half, 0) for half in ("1/2", "½", "0.5")),
    ]
    for between in ("-", " - ", "–", ":")
} | {"1/2": 0}
KEY_COLUMNS = ("fen", "moves", "movetext")  # A header is known by one of these.

# The columns that are read as PGN's tags, and all that --columns may name.
TAGS = ("Event", "Variant", "FEN", "TimeControl", "White", "Black", "WhiteElo", "BlackElo")
OUR_COLUMNS = ("move", "moves", "movetext", "position", "result", "PuzzleId", *TAGS)

_FEN = re.compile(r"(?:[1-8pnbrqkPNBRQK]{1,8}/){7}[1-8pnbrqkPNBRQK]{1,8} [wb]\b")
_EXPORT = {"fen", "move", "move_name", "outcome", "to_play"}  # some columns of our own export
_SIGN_OF_CHESS = re.compile(
    r"\b(?:[KQRN][a-h]?[1-8]?[-x]?[a-h][1-8]|O-O|[a-h]x[a-h][1-8])\b"
    r"|^\W*[a-h]2[a-h]4 +[a-h][78][a-h]"
)


class Kind(Enum):
    """What a row is."""

    FEN = auto()  # a position, as a FEN
    MOVES_SO_FAR = auto()  # a position, as the moves that lead to it
    GAME = auto()


class Plan(NamedTuple):
    game: Game
    kind: Kind
    chosen: Mapping[str, str]  # as in `Rows`. The moves of a game are `moves`.
    skips_i: bool = False  # among the letters of cells, as Go's players and GTP do


def has_key_column(names: Collection[str], wanted: ReadOptions) -> bool:
    given = _given(wanted)
    keys = {plain(given.get(ours) or ours) for ours in KEY_COLUMNS}
    if position := given.get("position"):
        keys.add(plain(position))
    return bool(keys & set(map(plain, names)))


def has_a_fen(head: Head) -> bool:
    """Of chess, that is: a board of Othello may be written in the same way, but has no king."""
    return any("K" in fen for fen in _FEN.findall(head.text))


def looks_like_chess(games: list[str]) -> bool:
    """Without a piece's letter or a pawn's double step, Othello and Breakthrough look the same."""
    return any(_SIGN_OF_CHESS.search(game.translate(NO_LIST)) for game in games)


def game_of_cells(games: list[str], head: Head) -> str | None:
    """The name of Gomoku or Othello, if these would be recognised as lines of its moves."""
    if looks_like_chess(games) and not head.wanted.read_as:
        return None
    lines = "\n".join(" ".join(game.replace(",", " ").strip("[]").split()) for game in games)
    return move_lines.game_of(Head(lines.encode(), head.wanted, head.named))


def plan_for(table: Table, file: str, head: Head) -> Plan | None:
    """None for a table of something else, unless the user named it. A doubt is an error."""
    given = _given(head.wanted)
    chosen = dict(table.chosen)
    if set(table.names) >= _EXPORT:  # Its `move` is a number, which other tables count otherwise.
        chosen |= {"move": "move_name", "outcome": "outcome", "moves": "", "result": ""}
    chosen |= given | {"outcome": chosen.get("outcome", "")}  # Only an export says whose it is.

    def column(ours: str) -> str | None:
        return find_column(ours, table.names, chosen, file)

    def refuse(what: str, remedy: str) -> DataError:
        names = ", ".join(table.names[:30]) or "none"
        return DataError(f"{file} {what}. Its columns are: {names}. {remedy}.")

    fen, position, move = column("fen"), column("position"), column("move")
    moves = column("moves") if given.get("moves") else column("movetext") or column("moves")
    if not (fen or moves or (position and move) or head.named):
        return None
    allowed = {*map(plain, (*OUR_COLUMNS, *head.wanted.tags, *head.wanted.facts))}
    for ours, theirs in head.wanted.columns:
        if plain(ours) not in allowed:
            raise UsageError(
                f"--columns has the unknown name {ours}. Ours are {', '.join(OUR_COLUMNS)}, and "
                "any that --where or --extras uses."
            )
        if theirs and not find_column(ours, table.names, given, file):
            raise refuse(f"has no column {theirs}", f"Correct --columns {ours}={theirs}")
    if not (fen or moves or (position and move)):
        raise refuse(
            "has no column fen, moves or movetext",
            "Say which it is, as in --columns fen=NAME,move=NAME or --columns moves=NAME",
        )

    if moves and not (fen or move):  # Then the moves may only lead up to that label.
        move = column("best_move") or column("next_move")
    if column("puzzleid") and move == moves:  # Its first move is never the label.
        move = None
    elif given.get("moves") or given.get("movetext"):
        move = position = None
    elif ("move" in given and fen) or given.get("position"):
        moves = None
    if move and moves:
        remedy = f"Give --columns moves={moves} for games"
        if fen or not looks_like_chess(table.sample(moves)):
            remedy += (
                f", or --columns {'' if fen else f'position={moves},'}move={move} for positions"
            )
        raise refuse(f"has both {move} and {moves}, so a row may be a position or a game", remedy)
    if move and column("puzzleid"):
        raise refuse(
            f"has puzzles, so the first move in {move} may be the opponent's blunder",
            f"If it is, give --columns moves={move}. If not, give --columns PuzzleId=",
        )
    chosen |= {"moves": moves or ""}
    if fen and not moves:
        if not move and given.get("move") != "":
            raise refuse(
                "has no column of labels",
                "Name it with --columns move=NAME, or give --columns move= if there is none",
            )
        return Plan(Chess.describe(8), Kind.FEN, chosen)
    sample = table.sample(moves or position or "")
    if name := table.game or _name_of_game(sample, bool(fen), head):
        rules, size = GAMES[name], head.wanted.size or 0
        game = rules.describe(size if size in rules.sizes else rules.usual_size)
        if name == Chess.name and not moves:
            raise refuse(
                "has chess positions with no FEN", "Give --columns fen=NAME, or moves=NAME"
            )
        skips_i = name == Go.name and _skips_i(sample, game, file)
        return Plan(game, Kind.GAME if moves else Kind.MOVES_SO_FAR, chosen, skips_i)
    if not head.named:
        return None
    raise refuse(
        f"has moves such as {sample[0][:40]!r}, which do not show what game this is",
        f"Give --read-as with one of {', '.join(GAMES)}, or --columns moves=NAME",
    )


def _skips_i(games: list[str], game: Game, file: str) -> bool:
    """Whether these moves of Go are spelt without the letter i. A doubt is an error."""
    letters = set(re.findall(r"\b([a-z])\d", " ".join(games).lower().replace("_", " ")))
    if "i" in letters or max(letters, default="a") < "i":
        return False
    if (last := chr(ord("a") + game.size)) in letters:
        return True
    raise DataError(
        f"{file} has moves of Go whose columns may skip the letter i, as in GTP, or not. Its first "
        f"games have no move in column i or {last} to show which. Put a game first that has one."
    )


def _given(wanted: ReadOptions) -> dict[str, str]:
    return {plain(ours): theirs for ours, theirs in wanted.columns}


def _name_of_game(games: list[str], has_fen: bool, head: Head) -> str | None:
    if games and all(map(str.isdecimal, games)):  # They are counts of moves.
        return None
    if head.wanted.read_as:
        return head.wanted.read_as
    if has_fen or looks_like_chess(games):
        return Chess.name
    return game_of_cells(games, head) or head.expected or (None if games else Chess.name)
