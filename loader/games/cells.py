"""The names of the cells of a square board, such as "j11", and their numbers.

One rule holds for all games: the first axis is the letter, the second the number, and
cell = letter × N + (number − 1), where the letter a counts as 0.
"""

import re
import string

from loader.errors import UsageError, check_int

MAX_SIZE = len(string.ascii_lowercase)


def cell_name(cell: int, board_size: int = 15) -> str:
    """The name of a cell: a letter, of which none is skipped, and a number from 1.

    Args:
        cell: The cell's number, as in `batch.move`. The number after the last cell is Go's pass.
        board_size: N, for a board of N×N.

    Returns:
        A name such as "j11", or "pass".

    Example:
        >>> loader.cell_name(145), loader.cell_name(81, board_size=9)
        ('j11', 'pass')
    """
    size = check_int("board_size", board_size, 1, MAX_SIZE)
    cell = check_int(f"A move on {size}×{size}", cell, 0, size**2)
    if cell == size**2:
        return "pass"
    letter, number = divmod(cell, size)
    return f"{string.ascii_lowercase[letter]}{number + 1}"


def cell_number(name: str, board_size: int = 15) -> int:
    """The number of a cell, as `batch.move` has it. This is the inverse of `cell_name`.

    Args:
        name: A name such as "j11" in either case, or "pass".
        board_size: N, for a board of N×N.

    Returns:
        letter × N + (number − 1), where the letter a counts as 0. For "pass" it is N × N.

    Example:
        >>> loader.cell_number("j11"), loader.cell_number("pass", board_size=9)
        (145, 81)
    """
    size = check_int("board_size", board_size, 1, MAX_SIZE)
    if str(name).strip().lower() == "pass":
        return size**2
    return named_cell(name, size)


def named_cell(name: str, size: int) -> int:
    """The number of the cell with this name. Anything else is refused, even "pass"."""
    text = str(name)
    if match := re.fullmatch("([a-z])([0-9]{1,2})", text.strip().lower()):
        letter, number = ord(match[1]) - ord("a"), int(match[2]) - 1
        if letter < size and 0 <= number < size:
            return letter * size + number
    raise UsageError(f"{text[:20]!r} is not a cell from a1 to {cell_name(size**2 - 1, size)}.")


def checked_cell(cell: int, size: int) -> int:
    """The same number, if it is that of a cell on the board."""
    return check_int(f"A cell on {size}×{size}", cell, 0, size**2 - 1)
