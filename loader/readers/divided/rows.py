"""Rows in plain Python: tidying the spellings that the kernel refuses, and explaining bad ones."""

import csv
import re

from loader.errors import UsageError
from loader.games.cells import cell_name, named_cell
from loader.readers.divided.parse import EMPTY_LINE, SIZE

UNREADABLE = "?"

_UNROUNDED = re.compile(r"(\d)[.,](\d{9})e\+?0?9", re.IGNORECASE | re.ASCII)  # all ten digits
_ROW_LIKE = re.compile(
    r"\d{9}|\d[.,]\d+e\+\d|\d{1,3}([,. ]\d{3}){3}|[a-z]\d++\s*+:\s*+[a-z]\d"
    r"|^\W*+[a-z]\d++_\w*+\W*+$",
    re.IGNORECASE,
)
_GROUPED = re.compile(r"\d{1,3}([,.' \u00a0\u202f])\d{3}(\1\d{3})+", re.ASCII)
_INTEGER = re.compile(r"\+?(\d{1,19})([.,]0+)?", re.ASCII)
_PADDING = " ;\t\"'\u00a0\u200b\ufeff\x1a"


def looks_like_a_row(line: str) -> bool:
    """False for a title or a header."""
    titled = re.search("[a-z]{3}", line, re.IGNORECASE) and len(re.findall(r"\d{9,}", line)) == 1
    return "\0" in line or (bool(_ROW_LIKE.search(line)) and not titled)


def tidy(line: str) -> tuple[str, str | None]:
    """The plain spelling of a line, and what is wrong with it, if anything.

    A row with only a bad label keeps its board, so that it can still be a parent.
    """
    fields = _fields(line)
    if not fields:
        return "", None
    spelling = UNREADABLE
    try:
        board, label = _split_label(fields)
        stones, spelling = _moves(board[0]) if _is_move_list(board) else _lines(board)
        if label is None:
            raise UsageError("it has no move after the board")
        move = _cell(label)
        if move in stones:
            raise UsageError(f"move {cell_name(move)} is on an occupied cell")
    except UsageError as error:
        return f"{spelling}:{UNREADABLE}", str(error)
    return f"{spelling}:{cell_name(move)}", None


def plain_board(line: str) -> str:
    """The board or the moves of a line, respelt but not checked, without any label."""
    fields = _fields(line)
    board = _split_label(fields)[0] if fields else []
    return ",".join(map(_ungrouped, board))


def _ungrouped(field: str) -> str:
    """A number without its thousands separators. Any other text stays as it is."""
    return re.sub(r"\D", "", field) if _GROUPED.fullmatch(field) else field


def _fields(line: str) -> list[str]:
    """Undo what a spreadsheet does: quotes, other separators, padding and empty columns."""
    line = line.replace("\0", "\ufffd")
    bare = line.strip(_PADDING)
    separator = max(";\t", key=bare.count)
    # A semicolon or a tab separates the fields only if it is between all, and not after commas.
    if bare.count(separator) < SIZE - 1 or line.count(f",{separator}") >= SIZE - 1:
        separator = ","
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    while cells and not cells[0]:
        cells.pop(0)
    if len(cells) <= 2 and cells and cells[0].count(",") >= SIZE - 1:  # The board is one cell.
        return [field.strip(_PADDING) for field in cells[0].split(",")] + cells[1:]
    return cells


def _split_label(fields: list[str]) -> tuple[list[str], str | None]:
    """The fields of the board, and the label if there is one."""
    halves = re.split("[:;\t]", fields[-1], maxsplit=1)
    if len(halves) == 2:
        last_field, label = halves
        return [*fields[:-1], last_field.strip(_PADDING)], label.strip(":" + _PADDING)
    if len(fields) == SIZE + 1 or (len(fields) == 2 and "_" in fields[0]):
        return fields[:-1], fields[-1]  # The colon was taken for a separator too.
    return fields, None


def _is_move_list(board: list[str]) -> bool:
    return len(board) == 1 and bool(re.match(r"$|[a-zA-Z]\d", board[0]))


def _cell(name: str) -> int:
    try:
        return named_cell(name, SIZE)
    except UsageError:
        raise UsageError(f"move {name[:20]!r} is not on the board") from None


def _moves(text: str) -> tuple[set[int], str]:
    """The occupied cells and the plain spelling of a board that is given as moves."""
    moves = [_cell(name) for name in text.split("_")] if text else []
    if len(set(moves)) < len(moves):
        twice = next(move for i, move in enumerate(moves) if move in moves[:i])
        raise UsageError(f"move {cell_name(twice)} is played twice")
    _check_turn(black=(len(moves) + 1) // 2, white=len(moves) // 2)
    return set(moves), "_".join(map(cell_name, moves))


def _lines(fields: list[str]) -> tuple[set[int], str]:
    """The occupied cells and the plain spelling of a board that is given as 15 numbers."""
    lines = board_lines(fields)
    black, white = stones_of(lines)
    _check_turn(len(black), len(white))
    return {*black, *white}, ",".join(map(str, lines))


def board_lines(fields: list[str]) -> list[int]:
    """The 15 numbers of a board, without the bits above the thirtieth."""
    if len(fields) != SIZE:
        raise UsageError(f"the board must have {SIZE} fields, not {len(fields)}")
    lines = []
    for number, field in enumerate(fields, 1):
        if match := _INTEGER.fullmatch(_ungrouped(field)):
            lines.append(int(match[1]) & EMPTY_LINE)
        elif match := _UNROUNDED.fullmatch(field):
            lines.append(int(match[1] + match[2]) & EMPTY_LINE)
        elif re.fullmatch(r"[\d.,]+e\+?\d+", field, re.IGNORECASE):
            raise UsageError(
                f"field {number} may have been rounded to {field[:20]} by a spreadsheet"
            )
        else:
            raise UsageError(f"field {number}, {field[:20]!r}, is not a whole number")
    return lines


def stones_of(lines: list[int]) -> tuple[list[int], list[int]]:
    """Black's cells and White's, each in order of number, then letter."""
    stones: tuple[list[int], list[int]] = ([], [])
    for y, line in enumerate(lines):
        if line == EMPTY_LINE:
            continue
        for x in range(SIZE):
            code = line >> 2 * x & 3
            if code == 0:
                raise UsageError(f"cell {cell_name(x * SIZE + y)} is 00: no stone, yet not empty")
            if code != 3:
                stones[code - 1].append(x * SIZE + y)
    return stones


def _check_turn(black: int, white: int) -> None:
    if black != white:
        raise UsageError(f"with {black} black and {white} white stones, Black is not to play")
