"""Which columns of a table hold the moves of Gomoku or Othello, judged by its first rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from loader.readers import divided, move_lines
from loader.readers.divided.rows import tidy
from loader.readers.format import Head
from loader.readers.move_lines import TWO_MOVES, count_cell_names, moves_in
from loader.readers.tables.plan import game_of_cells

_POSITION_NAME = re.compile("position|moves", re.IGNORECASE)
_LABEL_NAME = re.compile("((best|next)[ _]?)?move|label", re.IGNORECASE)
_NOT_IN_GAMES = ("movetext", "position", "move", "bestmove", "nextmove")
_SHORT = re.compile(r"[a-z]\d\d?|[-+.\d]*", re.IGNORECASE)  # one move, a number or nothing


class Found(NamedTuple):
    """As in `Table`."""

    chosen: dict[str, str]
    game: str


def is_row(cells: Sequence[str]) -> bool:
    """False for a title or a header."""
    if any(map(TWO_MOVES.match, cells)):
        return True
    return all(map(_SHORT.fullmatch, cells)) and count_cell_names(" ".join(cells).lower()) > 0


def find(names: list[str], is_header: bool, rows: list[list[str]], head: Head) -> Found | None:
    """None if these rows are no such table."""
    columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    return _of_positions(columns, is_header, head) or _of_games(columns, head)


def _of_games(columns: dict[str, list[str]], head: Head) -> Found | None:
    cells = [cell.lower() for column in columns.values() for cell in column if cell]
    if all(map(move_lines.ONLY_MOVES.fullmatch, cells)) or divided.has_rows(head):
        return None  # Commas may just separate the moves of a line.
    games = {name: list(filter(TWO_MOVES.match, column)) for name, column in columns.items()}
    name = max(games, key=lambda each: count_cell_names("".join(games[each]).lower()))
    game = game_of_cells(games[name], head)
    if not game or sum(map(any, columns.values())) < 2:
        return None
    return Found({"moves": name} | dict.fromkeys(_NOT_IN_GAMES, ""), game)


def _of_positions(columns: dict[str, list[str]], is_header: bool, head: Head) -> Found | None:
    moves = {
        name: [moves_in(cell.lower()) or [] for cell in column] for name, column in columns.items()
    }
    lists = [
        name
        for name, column in columns.items()
        if 2 * sum(map(bool, moves[name])) > sum(map(bool, column))
    ]
    if len(lists) == 3 and max(map(len, moves[lists[0]])) == 1:  # The first is an id, such as g12.
        del lists[0]
    if len(lists) != 2:
        return None
    position, label = lists
    if _LABEL_NAME.fullmatch(position) or _POSITION_NAME.fullmatch(label):
        position, label = label, position
    others = [name for name, column in columns.items() if name not in lists and any(column)]
    # A column with a whole game's first or last move repeats one of its moves.
    games = [
        before + move
        for before, move in zip(moves[position], moves[label], strict=True)
        if len(move) == 1 and move[0] not in before
    ]
    # A bare h8,i9 may as well be a short game.
    if 2 * len(games) <= len(moves[label]) or max(map(len, games)) <= (1 if others else 2):
        return None
    if not others and any(not tidy(line)[1] for line in head.lines):
        return None  # These are the divided dataset's rows of moves.
    joint = "_" if "_" in "".join(columns[position]) else ""
    if not (name := game_of_cells([joint.join(game) for game in games], head)):
        return None
    chosen = {"position": position, "move": label, "moves": "", "movetext": ""}
    if not is_header and len(others) == 1:  # as c-gomoku-cli writes it
        chosen["result"] = others[0]
    return Found(chosen, name)
