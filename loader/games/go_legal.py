"""Go's legal moves, worked out on bit boards, since a feed needs them for every position it reads.

An empty point with an empty neighbour is always legal. Any other is *enclosed*, and is legal if it
joins a group that has another liberty, or captures without retaking a ko. Most stones are near a
liberty that is not enclosed, which settles most enclosed points at once. The rest are tried singly.

A bit board is a row of the uint64 array `boards`, with a bit for each cell and a word of zeros at
each end. The names below number those rows.
"""

import numpy as np
from numpy import uint64

from loader.compiled import count_bits, inlined, kernel, lowest_bit

(
    _NOT_FIRST,  # the cells that are not the first of their line
    _NOT_LAST,
    _ALL,
    _OWN,
    _OTHER,
    _EMPTY,
    _OPEN,  # the empty points that are not enclosed
    _SAFE_OWN,  # some of the stones that have an open liberty
    _SAFE_OTHER,
    _UNSAFE,  # all other stones
    _POINT,  # the one that is being tried
    _GROUP,
    _CAPTURED,
    _BOARDS,
) = range(14)
_WORD = 64
_SPREADS = 2  # how far safety is passed on from stone to stone. More costs more than it settles.


@kernel
def legal_moves(stones: np.ndarray, size: int) -> np.ndarray:
    """As `Rules.legal` describes it. The bit after the last cell's is the pass."""
    area, words = size * size, stones.shape[3]
    legal = np.zeros((len(stones), area // _WORD + 1), np.uint64)
    boards = np.zeros((_BOARDS, words + 2), np.uint64)
    for cell in range(area):
        word, bit = 1 + cell // _WORD, uint64(1) << uint64(cell % _WORD)
        boards[_ALL, word] |= bit
        if cell % size != 0:
            boards[_NOT_FIRST, word] |= bit
        if cell % size != size - 1:
            boards[_NOT_LAST, word] |= bit

    for i in range(len(stones)):
        for w in range(1, words + 1):
            boards[_OWN, w], boards[_OTHER, w] = stones[i, 0, 0, w - 1], stones[i, 0, 1, w - 1]
            boards[_EMPTY, w] = boards[_ALL, w] & ~(boards[_OWN, w] | boards[_OTHER, w])
        any_enclosed = uint64(0)
        for w in range(1, words + 1):
            boards[_OPEN, w] = boards[_EMPTY, w] & _next_to(boards, _EMPTY, w, size)
            legal[i, w - 1] = boards[_OPEN, w]
            any_enclosed |= boards[_EMPTY, w] ^ boards[_OPEN, w]
        if any_enclosed:
            _find_safe_stones(boards, words, size)
            for w in range(1, words + 1):
                enclosed = boards[_EMPTY, w] ^ boards[_OPEN, w]
                joins_safe = enclosed & _next_to(boards, _SAFE_OWN, w, size)
                legal[i, w - 1] |= joins_safe
                # A point with only the opponent's safe stones around it is suicide.
                doubtful = enclosed & ~joins_safe & _next_to(boards, _UNSAFE, w, size)
                while doubtful:
                    bit = uint64(1) << uint64(lowest_bit(doubtful))
                    doubtful ^= bit
                    if _is_playable(boards, stones, i, w, bit, size):
                        legal[i, w - 1] |= bit
        legal[i, area // _WORD] |= uint64(1) << uint64(area % _WORD)
    return legal


@inlined
def _next_to(boards: np.ndarray, board: int, w: int, size: int) -> uint64:
    """Word `w` of the neighbours of a board's cells. It may have bits past the last cell."""
    before, here, after = (
        boards[board, uint64(w - 1)],
        boards[board, uint64(w)],
        boards[board, uint64(w + 1)],
    )
    one, last, line, rest = uint64(1), uint64(_WORD - 1), uint64(size), uint64(_WORD - size)
    along = (here << one | before >> last) & boards[_NOT_FIRST, uint64(w)]
    along |= (here >> one | after << last) & boards[_NOT_LAST, uint64(w)]
    return along | here << line | before >> rest | here >> line | after << rest


@inlined
def _find_safe_stones(boards: np.ndarray, words: int, size: int) -> None:
    """Set `_SAFE_OWN` and `_SAFE_OTHER`, and put all other stones into `_UNSAFE`."""
    for w in range(1, words + 1):
        near = _next_to(boards, _OPEN, w, size)
        boards[_SAFE_OWN, w], boards[_SAFE_OTHER, w] = (
            near & boards[_OWN, w],
            near & boards[_OTHER, w],
        )
    for _ in range(_SPREADS):
        for w in range(1, words + 1):
            boards[_SAFE_OWN, w] |= _next_to(boards, _SAFE_OWN, w, size) & boards[_OWN, w]
            boards[_SAFE_OTHER, w] |= _next_to(boards, _SAFE_OTHER, w, size) & boards[_OTHER, w]
    for w in range(1, words + 1):
        boards[_UNSAFE, w] = (boards[_OWN, w] | boards[_OTHER, w]) & ~(
            boards[_SAFE_OWN, w] | boards[_SAFE_OTHER, w]
        )


@kernel
def _is_playable(
    boards: np.ndarray, stones: np.ndarray, i: int, word: int, bit: uint64, size: int
) -> bool:
    """Try the enclosed point of position `i` that is this bit of this word."""
    words = stones.shape[3]
    for w in range(1, words + 1):
        boards[_POINT, w] = bit if w == word else uint64(0)
        boards[_CAPTURED, w] = 0
    joins_own = uint64(0)
    for w in range(1, words + 1):
        boards[_GROUP, w] = _next_to(boards, _POINT, w, size) & boards[_OWN, w]
        joins_own |= boards[_GROUP, w]
    if joins_own and _has_another_liberty(boards, _OWN, words, size):
        return True

    captured = 0
    for w in range(max(word - 1, 1), min(word + 1, words) + 1):
        threatened = _next_to(boards, _POINT, w, size) & boards[_OTHER, w] & boards[_UNSAFE, w]
        while threatened:
            stone = uint64(1) << uint64(lowest_bit(threatened))
            threatened ^= stone
            for v in range(1, words + 1):
                boards[_GROUP, v] = stone if v == w else uint64(0)
            if not _has_another_liberty(boards, _OTHER, words, size):
                for v in range(1, words + 1):
                    boards[_CAPTURED, v] |= boards[_GROUP, v]
                    captured += count_bits(boards[_GROUP, v])
    if captured != 1 or joins_own:
        return captured > 0
    for w in range(1, words + 1):  # A ko is taken back if the board is that of a move ago.
        own, other = boards[_OWN, w] | boards[_POINT, w], boards[_OTHER, w] ^ boards[_CAPTURED, w]
        if own != stones[i, 1, 0, w - 1] or other != stones[i, 1, 1, w - 1]:
            return True
    return False


@inlined
def _has_another_liberty(boards: np.ndarray, colour: int, words: int, size: int) -> bool:
    """Grow `_GROUP` through that colour, until it has a liberty besides `_POINT` or is whole."""
    liberties, added = uint64(0), uint64(1)
    while added and not liberties:
        added = uint64(0)
        for w in range(1, words + 1):
            near = _next_to(boards, _GROUP, w, size)
            liberties |= near & boards[_EMPTY, w] & ~boards[_POINT, w]
            new = near & boards[colour, w] & ~boards[_GROUP, w]
            boards[_GROUP, w] |= new
            added |= new
    return liberties != 0
