"""Renju's legal moves: the empty cells, less the points that are forbidden to Black.

The first of these that applies decides a move of Black's:

1. It makes exactly five in a row, and is allowed.
2. It makes six or more in a row, and is forbidden.
3. It makes two fours, even on one line, and is forbidden. A four is one stone short of exactly
   five. An open four, which can be completed at either end, counts once.
4. It makes two threes, and is forbidden. A three is one stone short of an open four. It counts only
   if that stone would itself be allowed and make no five, so the rule is recursive.

A feed needs this for every position that it reads. So a few operations on whole rows first rule out
nearly all cells, and only the *suspects* that are left are judged one by one.

`boards` is a uint32 array of several boards, one after another. Each has a number for each row,
with a bit for each cell, and a margin of `_REACH` from whose edge x and y count. A white stone is
neither black nor empty, and so looks like the margin. A *line* has a bit for each of the cells
that lie within `_REACH` of a move in one direction.
"""

import numpy as np
from numpy import int64, uint64

from loader.compiled import inlined, kernel, lowest_bit
from loader.games.game import BLACK

_REACH = 5  # A five ends at most four cells from the move, and the next cell may make it a six.
_LINE = 2 * _REACH + 1
_MOVE = 1 << _REACH  # the move's own bit in a line
_WHOLE_LINE = (1 << _LINE) - 1
_STEP_X, _STEP_Y = (0, 1, 1, 1), (1, 0, 1, -1)  # of the four directions
_WORD = 64

# Where each board starts. Only if they lie this far apart, at constant places, does the compiler
# work on eight rows at once.
_ROWS = 320
(
    _BLACK,
    _EMPTY,
    _THREE_STARTS,  # the first of four cells with two or more black stones, between empty cells
    _FOUR_STARTS,  # the first of five cells with three or more black stones and no white one
    _IN_THREE,  # the cells that lie in such a stretch of four, in the directions so far
    _IN_FOUR,
    _SUSPECT,
    _END,
) = range(0, 8 * _ROWS, _ROWS)
_ALLOWED, _FIVE, _FORBIDDEN, _UNDECIDED = range(4)
_X, _Y, _POINTS, _NEEDED = range(4)  # the columns of `_is_forbidden`'s stack


@kernel
def legal_moves(stones: np.ndarray, to_play: np.ndarray, size: int) -> np.ndarray:
    """As `Rules.legal` describes it, on a board of up to 26×26."""
    words = stones.shape[3]
    legal = np.empty((len(stones), words), np.uint64)
    boards = np.zeros(_END, np.uint32)
    stack = np.empty((size * size, 4), np.int64)

    for i in range(len(stones)):
        for w in range(words):
            legal[i, w] = ~(stones[i, 0, 0, w] | stones[i, 0, 1, w])
        if to_play[i] != BLACK:
            continue
        _split_into_rows(stones[i, 0, 0], size, boards, _BLACK)
        _split_into_rows(legal[i], size, boards, _EMPTY)
        _find_suspects(boards, size)
        for x in range(_REACH, _REACH + size):
            left = int64(boards[_SUSPECT + x] & boards[_EMPTY + x])
            while left:
                y = lowest_bit(uint64(left))
                left &= left - 1
                if _is_forbidden(boards, x, y, stack):
                    cell = (x - _REACH) * size + y - _REACH
                    legal[i, cell // _WORD] ^= uint64(1) << uint64(cell % _WORD)
    return legal


@inlined
def _split_into_rows(cells: np.ndarray, size: int, boards: np.ndarray, board: int) -> None:
    """`cells` is uint64 (words,), with a bit for each cell."""
    for x in range(size):
        word, bit = uint64(x * size) // uint64(_WORD), uint64(x * size) % uint64(_WORD)
        row = cells[word] >> bit
        if int64(bit) + size > _WORD:
            row |= cells[word + uint64(1)] << (uint64(_WORD) - bit)
        boards[uint64(board + _REACH + x)] = (int64(row) & ((1 << size) - 1)) << _REACH


@inlined
def _moved(boards: np.ndarray, x: int, steps: int, step_x: int, step_y: int) -> int64:
    """For each cell of the row `boards[x]`, the bit of the cell so many steps further on."""
    row, shift = int64(boards[uint64(x + steps * step_x)]), steps * step_y
    return row >> shift if shift >= 0 else row << -shift


@kernel
def _find_suspects(boards: np.ndarray, size: int) -> None:
    """Mark as `_SUSPECT` some cells, among which are all the forbidden ones."""
    height = (size + 7) // 8 * 8  # Rows beyond a multiple of eight would go one at a time.
    for x in range(_REACH, _REACH + height):
        for board in (_IN_THREE, _IN_FOUR, _SUSPECT):
            boards[uint64(board + x)] = 0
    _add_suspects(boards, height, 0, 1)
    _add_suspects(boards, height, 1, 0)
    _add_suspects(boards, height, 1, 1)
    _add_suspects(boards, height, 1, -1)


@inlined
def _add_suspects(boards: np.ndarray, height: int, step_x: int, step_y: int) -> None:
    """Take one more direction into account.

    A suspect could make threes in two directions, or fours in any two stretches of five cells. A
    move that makes six lies in two such stretches too, unless it comes at the end of five stones.
    """
    for x in range(_REACH, _REACH + height):
        no_white, one, two, three = -1, 0, 0, 0  # in the stretch: at least so many black stones
        for steps in range(4):
            stones = _moved(boards, _BLACK + x, steps, step_x, step_y)
            no_white &= stones | _moved(boards, _EMPTY + x, steps, step_x, step_y)
            one, two, three = one | stones, two | one & stones, three | two & stones
        before = _moved(boards, _EMPTY + x, -1, step_x, step_y)
        after = _moved(boards, _EMPTY + x, 4, step_x, step_y)
        fifth = _moved(boards, _BLACK + x, 4, step_x, step_y)
        boards[uint64(_THREE_STARTS + x)] = no_white & two & before & after
        boards[uint64(_FOUR_STARTS + x)] = no_white & (three & after | two & fifth)

    for x in range(_REACH, _REACH + height):
        in_three, in_four, suspect = 0, int64(boards[uint64(_IN_FOUR + x)]), 0
        for steps in range(4):
            in_three |= _moved(boards, _THREE_STARTS + x, -steps, step_x, step_y)
        for steps in range(5):
            in_this_four = _moved(boards, _FOUR_STARTS + x, -steps, step_x, step_y)
            suspect |= in_four & in_this_four
            in_four |= in_this_four
        five_before = five_after = -1
        for steps in range(1, 6):
            five_before &= _moved(boards, _BLACK + x, -steps, step_x, step_y)
            five_after &= _moved(boards, _BLACK + x, steps, step_x, step_y)
        suspect |= five_before | five_after | in_three & boards[uint64(_IN_THREE + x)]
        boards[uint64(_SUSPECT + x)] |= suspect
        boards[uint64(_IN_THREE + x)] |= in_three
        boards[uint64(_IN_FOUR + x)] = in_four


@kernel
def _is_forbidden(boards: np.ndarray, x: int, y: int, stack: np.ndarray) -> bool:
    """Judge the empty cell x, y. Stones are tried on the board, which ends as it began.

    Numba cannot load a recursive function from its cache, so the moves that are being tried lie on
    `stack`, int64 (cells, 4). Each has the points that are still to be tried for its threes, and
    the number of threes that it still needs to be forbidden.
    """
    depth = -1
    while True:
        verdict, points = _judge(boards, x, y)
        if verdict == _UNDECIDED:
            depth += 1
            stack[depth, _X], stack[depth, _Y] = x, y
            stack[depth, _POINTS], stack[depth, _NEEDED] = points, 2
            _put_or_take(boards, x, y)

        while verdict != _UNDECIDED:  # Pass it on to the move whose three it was tried for.
            if depth < 0:
                return verdict == _FORBIDDEN
            points, needed = stack[depth, _POINTS], stack[depth, _NEEDED]
            if verdict == _ALLOWED:  # That three counts, so its other point need not be tried.
                points &= ~(_WHOLE_LINE << lowest_bit(uint64(points)) // _LINE * _LINE)
                needed -= 1
            else:
                points &= points - 1
            stack[depth, _POINTS], stack[depth, _NEEDED] = points, needed
            if 0 < needed <= _count_directions(points):
                break
            verdict = _ALLOWED if needed else _FORBIDDEN
            _put_or_take(boards, stack[depth, _X], stack[depth, _Y])
            depth -= 1

        direction, place = divmod(lowest_bit(uint64(points)), _LINE)
        x = stack[depth, _X] + (place - _REACH) * _STEP_X[direction]
        y = stack[depth, _Y] + (place - _REACH) * _STEP_Y[direction]


@inlined
def _put_or_take(boards: np.ndarray, x: int, y: int) -> None:
    boards[_BLACK + x] ^= 1 << y
    boards[_EMPTY + x] ^= 1 << y


@inlined
def _judge(boards: np.ndarray, x: int, y: int) -> tuple[int, int]:
    """The verdict on a move, as far as its own four lines decide it.

    With `_UNDECIDED` come the points that would turn its threes into open fours, as the bits of
    the four lines one after another.
    """
    makes_six, fours, points = False, 0, 0
    for direction in range(4):
        stones = _line(boards, _BLACK + x, y, direction) | _MOVE
        free = _line(boards, _EMPTY + x, y, direction)
        length, before, after = _run(stones)
        if length == 5:
            return _FIVE, 0
        makes_six |= length > 5
        ways = _ways_to_five(stones, free)
        fours += min(ways, 1) if length == 4 else ways
        for end in (before, after):
            if end & free and _run(stones | end)[0] == 4 and _ways_to_five(stones | end, free) == 2:
                points |= end << direction * _LINE
    if makes_six or fours >= 2:
        return _FORBIDDEN, 0
    return (_UNDECIDED if _count_directions(points) >= 2 else _ALLOWED), points


@inlined
def _line(boards: np.ndarray, x: int, y: int, direction: int) -> int64:
    step_x, step_y = _STEP_X[direction], _STEP_Y[direction]
    line = int64(0)
    for steps in range(-_REACH, _REACH + 1):
        row = int64(boards[uint64(x + steps * step_x)])
        line |= (row >> (y + steps * step_y) & 1) << (_REACH + steps)
    return line


@kernel
def _run(stones: int) -> tuple[int, int, int]:
    """The length of a line's unbroken run through the move, and the bits just before and after."""
    before, after, length = _MOVE >> 1, _MOVE << 1, 1
    while stones & before:
        before, length = before >> 1, length + 1
    while stones & after:
        after, length = after << 1, length + 1
    return length, before, after


@kernel
def _ways_to_five(stones: int, free: int) -> int:
    """At how many of its two ends one more stone would make that run exactly five long."""
    _, before, after = _run(stones)
    ways = 0
    for end in (before, after):
        if end & free and _run(stones | end)[0] == 5:
            ways += 1
    return ways


@kernel
def _count_directions(points: int) -> int:
    count = 0
    for direction in range(4):
        if points >> direction * _LINE & _WHOLE_LINE:
            count += 1
    return count
