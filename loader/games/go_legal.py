"""Go's legal moves, worked out on bit boards, since a feed needs them for every position it reads.

An empty point with an empty neighbour is always legal. Any other is *enclosed*, and is legal if it
joins a group that has another liberty, or captures without retaking a ko. Most stones are near a
liberty that is not enclosed, which settles most enclosed points at once. The rest are tried singly.

A row of the uint64 array `boards` has the bit boards of several positions end to end, so that the
loops over it run in vectors. Each has a bit for each cell, and a word of zeros on both sides. The
names below number the rows.
"""

import numpy as np
from numpy import uint64

from loader.compiled import count_bits, helper, kernel, lowest_bit

(
    _NOT_FIRST,  # the cells that are not the first of their line
    _NOT_LAST,
    _ALL,
    _OWN,
    _OTHER,
    _OWN_BEFORE,  # a move ago
    _EMPTY,
    _OPEN,  # the empty points that are not enclosed
    _SAFE_OWN,  # some of the stones whose group has two liberties, or an open one
    _SAFE_OTHER,
    _UNSAFE,  # all other stones
    _PREY,  # the opponent's lone stones that have one liberty
    _LEGAL,
    _DOUBTFUL,  # the points that must be tried
    _POINT,  # the one that is being tried
    _GROUP,
    _CAPTURED,
    _BOARDS,
) = range(18)
_WORD = 64
_TOGETHER = 32  # positions, whose boards then stay in the fastest cache
_SPREADS = 2  # Each passes safety on by two stones. More costs more than it settles.


@kernel
def legal_moves(stones: np.ndarray, size: int) -> np.ndarray:
    """As `Rules.legal` describes it. The bit after the last cell's is the pass."""
    area, words = size * size, stones.shape[3]
    legal = np.zeros((len(stones), area // _WORD + 1), np.uint64)
    together = max(min(len(stones), _TOGETHER), 1)
    boards = np.zeros((_BOARDS, together * (words + 1) + 2), np.uint64)
    for cell in range(area):
        word, bit = 1 + cell // _WORD, uint64(1) << uint64(cell % _WORD)
        boards[_ALL, word] |= bit
        if cell % size != 0:
            boards[_NOT_FIRST, word] |= bit
        if cell % size != size - 1:
            boards[_NOT_LAST, word] |= bit
    for w in range(words + 2, boards.shape[1] - 1):
        for row in (_NOT_FIRST, _NOT_LAST, _ALL):
            boards[row, w] = boards[row, w - words - 1]

    for start in range(0, len(stones), _TOGETHER):
        stop = min(start + _TOGETHER, len(stones))
        for i in range(start, stop):
            for word in range(words):
                at = uint64(1 + (i - start) * (words + 1) + word)
                boards[_OWN, at], boards[_OTHER, at] = stones[i, 0, 0, word], stones[i, 0, 1, word]
                boards[_OWN_BEFORE, at] = stones[i, 1, 0, word]
        _settle(boards, size)
        for i in range(start, stop):
            first = 1 + (i - start) * (words + 1)
            for word in range(words):
                at = uint64(first + word)
                legal[i, word], doubtful = boards[_LEGAL, at], boards[_DOUBTFUL, at]
                while doubtful:
                    bit = uint64(1) << uint64(lowest_bit(doubtful))
                    doubtful ^= bit
                    if _is_playable(boards, first, stones, i, first + word, bit, size):
                        legal[i, word] |= bit
            legal[i, area // _WORD] |= uint64(1) << uint64(area % _WORD)
    return legal


@helper
def _sides(boards: np.ndarray, board: int, w: int, size: int) -> tuple[uint64, ...]:
    """Word `w` of a board, moved by a cell in each direction. It may have bits off the board."""
    before, here, after = (
        boards[board, uint64(w - 1)],
        boards[board, uint64(w)],
        boards[board, uint64(w + 1)],
    )
    one, last, line, rest = uint64(1), uint64(_WORD - 1), uint64(size), uint64(_WORD - size)
    return (
        (here << one | before >> last) & boards[_NOT_FIRST, uint64(w)],
        (here >> one | after << last) & boards[_NOT_LAST, uint64(w)],
        here << line | before >> rest,
        here >> line | after << rest,
    )


@helper
def _next_to(boards: np.ndarray, board: int, w: int, size: int) -> uint64:
    left, right, up, down = _sides(boards, board, w, size)
    return left | right | up | down


@kernel
def _settle(boards: np.ndarray, size: int) -> None:
    """Fill the rows from `_EMPTY` to `_DOUBTFUL`, from those before them."""
    every_word = range(1, boards.shape[1] - 1)
    for w in every_word:
        boards[_EMPTY, w] = boards[_ALL, w] & ~(boards[_OWN, w] | boards[_OTHER, w])
    for w in every_word:
        boards[_OPEN, w] = boards[_EMPTY, w] & _next_to(boards, _EMPTY, w, size)
    for w in every_word:
        left, right, up, down = _sides(boards, _EMPTY, w, size)
        has_two = left & right | up & down | (left | right) & (up | down)
        safe = has_two | _next_to(boards, _OPEN, w, size)
        boards[_SAFE_OWN, w] = safe & boards[_OWN, w]
        boards[_SAFE_OTHER, w] = safe & boards[_OTHER, w]
    for _ in range(_SPREADS):  # A loop that wrote the row which it reads would not run in vectors.
        _spread(boards, _UNSAFE, _SAFE_OWN, _OWN, size)
        _spread(boards, _SAFE_OWN, _UNSAFE, _OWN, size)
        _spread(boards, _UNSAFE, _SAFE_OTHER, _OTHER, size)
        _spread(boards, _SAFE_OTHER, _UNSAFE, _OTHER, size)
    for w in every_word:
        unsafe_other = boards[_OTHER, w] ^ boards[_SAFE_OTHER, w]
        boards[_UNSAFE, w] = unsafe_other | boards[_OWN, w] ^ boards[_SAFE_OWN, w]
        boards[_PREY, w] = unsafe_other & ~_next_to(boards, _OTHER, w, size)
    for w in every_word:
        # A capture can retake a ko only where the mover had a stone a move ago.
        captures = _next_to(boards, _PREY, w, size) & ~boards[_OWN_BEFORE, w]
        joins_safe = _next_to(boards, _SAFE_OWN, w, size)
        boards[_LEGAL, w] = boards[_OPEN, w] | boards[_EMPTY, w] & (captures | joins_safe)
    for w in every_word:
        # A point with only the opponent's safe stones around it is suicide.
        unsettled = boards[_EMPTY, w] ^ boards[_LEGAL, w]
        boards[_DOUBTFUL, w] = unsettled & _next_to(boards, _UNSAFE, w, size)


@helper
def _spread(boards: np.ndarray, grown: int, board: int, colour: int, size: int) -> None:
    """Set `grown` to `board` and its neighbours of that colour."""
    for w in range(1, boards.shape[1] - 1):
        boards[grown, w] = boards[board, w] | _next_to(boards, board, w, size) & boards[colour, w]


@helper
def _is_playable(
    boards: np.ndarray, first: int, stones: np.ndarray, i: int, word: int, bit: uint64, size: int
) -> bool:
    """Try the enclosed point at this bit of this word. Position `i` starts at the word `first`."""
    stop = first + stones.shape[3]
    for w in range(first, stop):
        boards[_POINT, w] = bit if w == word else uint64(0)
        boards[_CAPTURED, w] = 0
    joins_own = uint64(0)
    for w in range(first, stop):
        boards[_GROUP, w] = _next_to(boards, _POINT, w, size) & boards[_OWN, w]
        joins_own |= boards[_GROUP, w]
    if joins_own and _has_another_liberty(boards, _OWN, first, stop, size):
        return True

    captured = 0
    for w in range(max(word - 1, first), min(word + 2, stop)):
        threatened = _next_to(boards, _POINT, w, size) & boards[_OTHER, w] & boards[_UNSAFE, w]
        while threatened:
            stone = uint64(1) << uint64(lowest_bit(threatened))
            threatened ^= stone
            for v in range(first, stop):
                boards[_GROUP, v] = stone if v == w else uint64(0)
            if not _has_another_liberty(boards, _OTHER, first, stop, size):
                for v in range(first, stop):
                    boards[_CAPTURED, v] |= boards[_GROUP, v]
                    captured += count_bits(boards[_GROUP, v])
    if captured != 1 or joins_own:
        return captured > 0
    for w in range(first, stop):  # A ko is taken back if the board is that of a move ago.
        own, other = boards[_OWN, w] | boards[_POINT, w], boards[_OTHER, w] ^ boards[_CAPTURED, w]
        if own != stones[i, 1, 0, w - first] or other != stones[i, 1, 1, w - first]:
            return True
    return False


@helper
def _has_another_liberty(boards: np.ndarray, colour: int, first: int, stop: int, size: int) -> bool:
    """Grow `_GROUP` through that colour, until it has a liberty besides `_POINT` or is whole."""
    liberties, added = uint64(0), uint64(1)
    while added and not liberties:
        added = uint64(0)
        for w in range(first, stop):
            near = _next_to(boards, _GROUP, w, size)
            liberties |= near & boards[_EMPTY, w] & ~boards[_POINT, w]
            new = near & boards[colour, w] & ~boards[_GROUP, w]
            boards[_GROUP, w] |= new
            added |= new
    return liberties != 0
