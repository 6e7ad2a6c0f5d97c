"""The kernel that checks rows and recovers their order of play.

It takes only the plain spelling of a row, `r0,…,r14:j11` or `h8_i9:j7`, and lists every other
line, for rows.py to tidy or explain.

A file is a depth-first dump of a tree. Its name spells out the moves up to its first row, and every
other row is its parent plus a black stone and a white one. A row's *level* is its distance from the
first row. The array `tree` keeps the path from the first row to the latest: a board and a number of
known moves for each level, and one list of moves, of which each level owns a prefix. So a row's
order of play is its parent's, and then the two new stones.
"""

import numpy as np
from numpy import uint64

from loader.compiled import count_bits, inlined, kernel, lowest_bit

SIZE = 15
CELLS = SIZE * SIZE
EMPTY_LINE = (1 << 2 * SIZE) - 1  # two bits a cell: 01 Black, 10 White, 11 empty
_LOW_BITS = EMPTY_LINE // 3
_NEWLINE, _COMMA, _COLON, _UNDERSCORE, _ZERO, _LETTER_A = b"\n,:_0a"

# The tree is one int64 array, which makes it cheap to create, to pass and to copy.
(
    LINES,  # lines read
    KEPT,  # positions made
    TRUSTED,  # 1 if the first row matched the file's name, −1 if not, 0 before it
    _TOP,  # the level of the latest row on the path
    _LOST,  # whether an unreadable row came since then
    _BRANCH,  # where the descendants of the first row's latest child start, in positions
    _BROKEN,  # whether a row among those had no parent
    BREAKS,  # how many branches had such a row
    BREAK_LINE,  # the line of the first
    DOUBT_START,  # the positions whose order cannot be trusted after all
    DOUBT_STOP,
    _MOVES,  # From here on: the path's moves, then each level's known moves, then its board.
) = range(12)
_LEVELS = CELLS // 2 + 1
_DEPTHS = _MOVES + CELLS
_BOARDS = _DEPTHS + _LEVELS
_TREE_SIZE = _BOARDS + _LEVELS * SIZE
_TO_THE_END = 2**62

Columns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # count, depth, move, cells


def new_tree() -> np.ndarray:
    return np.zeros(_TREE_SIZE, np.int64)


@kernel
def parse(
    text: np.ndarray, opening: np.ndarray, tree: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Read uint8 `text`, which ends in a newline, and advance `tree`.

    `opening` is the file's name as uint8 text, ending in a colon if it is a list of moves.
    Returns uint8 count, depth and move (n,), their cells, and the int64 numbers, from 0, of the
    lines that gave no position and are not blank.
    """
    out = _empty_columns(len(text))
    count, depth, move, cells = out
    rows, used, faults = _parse_into(text, opening, tree, out)
    return count[:rows].copy(), depth[:rows].copy(), move[:rows].copy(), cells[:used].copy(), faults


@kernel
def parse_plain_files(
    text: np.ndarray, ends: np.ndarray, openings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`parse` for files laid end to end, whose openings are the lines of `openings`.

    Returns count, depth, move and cells, and the int64 size of each file. A file with a blank
    line, or anything to tidy or report, is left out, with size 0.
    """
    count, depth, move, cells = _empty_columns(len(text))
    sizes, tree = np.zeros(len(ends), np.int64), np.empty(_TREE_SIZE, np.int64)
    start = name = rows = used = 0
    for file, end in enumerate(ends):
        if end > start and text[end - 1] == _NEWLINE:
            tree[:_MOVES] = 0
            made, stones, _ = _parse_into(
                text[start:end],
                openings[name:],
                tree,
                (count[rows:], depth[rows:], move[rows:], cells[used:]),
            )
            if made == tree[LINES] and tree[TRUSTED] > 0 and not tree[BREAKS]:
                sizes[file] = made
                rows += made
                used += stones
        while openings[name] != _NEWLINE:
            name += 1
        name += 1
        start = end
    return count[:rows].copy(), depth[:rows].copy(), move[:rows].copy(), cells[:used].copy(), sizes


@kernel
def _empty_columns(size: int) -> Columns:
    """Room for all that `size` bytes of text can hold.

    The shortest row is ":h8" and a newline, and no row has two stones for each of its bytes.
    """
    count = np.empty(size // 4 + 1, np.uint8)
    return count, np.empty_like(count), np.empty_like(count), np.empty(2 * size + CELLS, np.uint8)


@kernel
def _parse_into(
    text: np.ndarray, opening: np.ndarray, tree: np.ndarray, out: Columns
) -> tuple[int, int, np.ndarray]:
    """Returns how many positions and cells were written, and the faulty lines."""
    count, depth, move, cells = out
    faults = np.empty(len(text) // 2 + 1, np.int64)
    board = np.empty(SIZE, np.int64)
    at = line = rows = used = bad = 0
    while at < len(text):
        if text[at] != _NEWLINE:
            if _ZERO <= text[at] < _COLON:
                at, stones = _read_board(text, at, board)
                known = 0
                if stones < 0:
                    tree[_LOST] = 1
                else:
                    if tree[TRUSTED] == 0:
                        _start_tree(tree, opening, board, stones)
                    known = _link(tree, board, stones, line)
                    if known < 0:
                        _scan_order(board, cells, used)
                    else:
                        for i in range(stones):
                            cells[uint64(used + i)] = tree[uint64(_MOVES + i)]
            else:
                at, stones = _read_moves(text, at, board, cells, used)
                known = stones
                if stones < 0:
                    tree[_LOST] = 1
            label = -1
            if stones >= 0:
                at, label = _read_cell(text, at)
            if label >= 0 and text[at] == _NEWLINE and _is_empty(board, label):
                count[rows] = stones
                depth[rows] = max(known, 0)
                move[rows] = label
                rows += 1
                used += stones
                tree[KEPT] += 1
                if tree[_TOP] <= 1:
                    tree[_BRANCH] = tree[KEPT]
            else:
                faults[bad] = line
                bad += 1
                while text[at] != _NEWLINE:
                    at += 1
        at += 1
        line += 1
    tree[LINES] += line
    return rows, used, faults[:bad]


@inlined
def _eight_digits(text: np.ndarray, at: int) -> int:
    """The value of the next eight bytes, read as one word, or −1 unless all are digits."""
    word = uint64(0)
    for i in range(8):
        word |= uint64(text[uint64(at) + uint64(i)]) << uint64(8 * i)
    word ^= uint64(0x3030303030303030)  # Each digit's byte becomes its value, and others exceed 9.
    if (word | (word + uint64(0x0606060606060606))) & uint64(0xF0F0F0F0F0F0F0F0):
        return -1
    # Neighbours merge: into numbers of two digits, then of four, then of eight.
    word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    return int((word * uint64(10000) + (word >> uint64(32))) & uint64(0xFFFFFFFF))


@inlined
def _read_board(text: np.ndarray, at: int, board: np.ndarray) -> tuple[int, int]:
    """Read up to the colon. Returns the new offset, and the stones or −1 for a bad board."""
    black = white = 0
    for y in range(SIZE):
        # A line of valid cells has nine or ten digits.
        value = np.int64(_eight_digits(text, at)) if at + 8 < len(text) else np.int64(-1)
        if value < 0:
            return at, -1
        at += 8
        for _ in range(2):
            if _ZERO <= text[uint64(at)] < _COLON:
                value = value * 10 + (text[uint64(at)] - _ZERO)
                at += 1
        if text[uint64(at)] != (_COMMA if y < SIZE - 1 else _COLON):
            return at, -1
        at += 1
        if (value | value >> 1) & _LOW_BITS != _LOW_BITS:  # Some cell is 00.
            return at, -1
        board[y] = value & EMPTY_LINE
        black += count_bits(~value & _LOW_BITS << 1)
        white += count_bits(~value & _LOW_BITS)
    return at, (black + white if black == white else -1)


@inlined
def _read_cell(text: np.ndarray, at: int) -> tuple[int, int]:
    """Read a move such as j11. Returns the new offset, and the cell or −1."""
    letter = (np.int64(text[at]) | 0x20) - _LETTER_A  # 0x20 makes it lower case.
    if not (0 <= letter < SIZE and _ZERO < text[at + 1] < _COLON):
        return at, -1
    number = np.int64(text[at + 1]) - _ZERO
    at += 2
    if _ZERO <= text[at] < _COLON:
        number = number * 10 + (text[at] - _ZERO)
        at += 1
    return at, (int(letter * SIZE + number - 1) if number <= SIZE else -1)


@inlined
def _is_empty(board: np.ndarray, cell: int) -> bool:
    return (board[cell % SIZE] >> 2 * (cell // SIZE)) & 3 == 3


@kernel
def _read_moves(
    text: np.ndarray, at: int, board: np.ndarray, cells: np.ndarray, used: int
) -> tuple[int, int]:
    """Like `_read_board` for moves in order, which also go to cells[used:]."""
    board[:] = EMPTY_LINE
    stones = 0
    while text[at] != _COLON:
        if stones:
            if text[at] != _UNDERSCORE:
                return at, -1
            at += 1
        at, cell = _read_cell(text, at)
        if cell < 0 or not _is_empty(board, cell):
            return at, -1
        board[cell % SIZE] ^= (1 if stones % 2 else 2) << 2 * (cell // SIZE)
        cells[used + stones] = cell
        stones += 1
    return at + 1, (-1 if stones % 2 else stones)


@kernel
def _scan_order(board: np.ndarray, cells: np.ndarray, used: int) -> None:
    """Write stones of unknown order to cells[used:], alternating from Black."""
    for colour in range(2):
        at = used + colour
        for y in range(SIZE):
            stones = ~board[y] >> (1 - colour) & _LOW_BITS
            while stones:
                cells[at] = lowest_bit(stones) // 2 * SIZE + y
                stones &= stones - 1
                at += 2


@kernel
def _start_tree(tree: np.ndarray, opening: np.ndarray, board: np.ndarray, stones: int) -> None:
    """Trust the file if its first row is the position that its name spells out."""
    named, moves = np.empty(SIZE, np.int64), np.empty(CELLS, np.uint8)
    tree[TRUSTED] = -1
    if _read_moves(opening, 0, named, moves, 0)[1] != stones:
        return
    for y in range(SIZE):
        if named[y] != board[y]:
            return
        tree[_BOARDS + y] = board[y]
    for i in range(stones):
        tree[_MOVES + i] = moves[i]
    tree[TRUSTED] = 1
    tree[_DEPTHS] = stones


@inlined
def _link(tree: np.ndarray, board: np.ndarray, stones: int, line: int) -> int:
    """Put a row on the path. Returns how many of its last moves are known, or −1 off the path."""
    if tree[TRUSTED] < 0:
        return -1
    level = (stones - tree[_DEPTHS]) // 2
    parent = _BOARDS + max(level - 1, 0) * SIZE
    # Not zero if the path has no row one level up, or if that row has a stone which this lacks.
    strays = 0 if 0 <= level <= tree[_TOP] + 1 else 1
    for y in range(SIZE):
        strays |= board[y] & ~tree[uint64(parent + y)]
    if strays:
        _note_break(tree, line)
        return -1

    if level > 0:
        for y in range(SIZE):
            added = board[y] ^ tree[uint64(parent + y)]
            tree[uint64(parent + SIZE + y)] = board[y]
            while added:
                bit = lowest_bit(added)  # Black clears a cell's high bit, White its low bit.
                tree[_MOVES + stones - 1 - bit % 2] = bit // 2 * SIZE + y
                added &= added - 1
        # An unreadable row may have been the true parent, unless that is the first row.
        doubtful = tree[_LOST] and level > 1
        tree[_DEPTHS + level] = 0 if doubtful else tree[_DEPTHS + level - 1] + 2
    if level <= 1:
        if tree[_BROKEN] and tree[BREAKS] == 1:
            tree[DOUBT_STOP] = tree[KEPT]
        tree[_BRANCH] = tree[KEPT]
        tree[_BROKEN] = 0
    tree[_TOP] = level
    tree[_LOST] = 0
    return tree[_DEPTHS + level]


@kernel
def _note_break(tree: np.ndarray, line: int) -> None:
    """Record that a row has no parent. Some row is missing, so its branch's history is in doubt."""
    tree[_TOP] = 0
    if tree[_BROKEN]:
        return
    tree[_BROKEN] = 1
    tree[BREAKS] += 1
    if tree[BREAKS] == 1:
        tree[BREAK_LINE] = tree[LINES] + line + 1
        tree[DOUBT_START] = tree[_BRANCH]
    else:  # With two such branches, the file may be shuffled, and its rows fit only by chance.
        tree[DOUBT_START] = 0
    tree[DOUBT_STOP] = _TO_THE_END
