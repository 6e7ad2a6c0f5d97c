"""Chess moves as numbers, which are Leela Chess Zero's 1,858, and as text, in SAN or UCI.

The numbers are from the mover's side, so for Black the ranks are mirrored. First come the 1,792
pairs of cells that a queen or a knight can move between, and then 66 promotions to a queen, a rook
or a bishop. Promotion to a knight has the number of the plain move.

Text such as "Nf3" names a move only in a position. So it is first parsed into an *action*, which
holds just what the text says, and `find_move` then looks for the one legal move that fits.
"""

import numpy as np

from loader.compiled import helper, kernel, lowest_bit
from loader.games.chess_board import (
    BISHOP,
    CELLS,
    DIRECTIONS,
    FILE_A,
    JUMPS,
    KING,
    KNIGHT,
    KNIGHT_ATTACKS,
    PAWN,
    QUEEN,
    RANK_1,
    ROOK,
    SIZE,
    Position,
    cells_along,
    is_safe,
    promotes,
    reach,
    risky_pieces,
    slides,
    take_lowest,
)
from loader.games.game import WHITE

NUM_MOVES = 1858
LEGAL_WORDS = 30  # of 64 bits, with one for each move
LETTERS = " PNBRQK"  # by kind
MIRROR = SIZE - 1  # `cell ^ MIRROR` is on the same file, and as far from the other end.
NOT_A_MOVE, NO_SUCH_MOVE, AMBIGUOUS = -1, -2, -3

# An action below NUM_MOVES is a move's number. Any other has these fields, given by their lowest
# bits. The cell reached takes the lowest six, and the others four each, with 0 for "not stated".
_WRITTEN = 1 << 24
_FROM_FILE, _FROM_RANK, _KIND, _PROMOTION = 6, 10, 14, 18
_CASTLES_SHORT, _CASTLES_LONG = _WRITTEN | 1 << 22, _WRITTEN | 1 << 23


def _list_moves() -> np.ndarray:
    """int64 (1858, 3): each move's start, end and promotion, for White. A knight's is 0 too."""

    def by_rank(cell: int) -> int:
        return SIZE * (cell % SIZE) + cell // SIZE

    pairs = []
    for start in sorted(range(CELLS), key=by_rank):
        ends = [end for step in DIRECTIONS for end in cells_along(start, step)]
        ends += [end for step in JUMPS for end in cells_along(start, step, 1)]
        pairs += [(start, end) for end in sorted(ends, key=by_rank)]
    promotions = [
        (start, end, kind)
        for start, end in pairs
        if start % SIZE == 6 and end - start in (1 - SIZE, 1, 1 + SIZE)
        for kind in (QUEEN, ROOK, BISHOP)
    ]
    return np.array([(start, end, 0) for start, end in pairs] + promotions)


def _number_moves(promotion: int) -> np.ndarray:
    """int16 (64, 64): by start and end, the number of White's move with this promotion."""
    numbers = np.zeros((CELLS, CELLS), np.int16)
    (listed,) = np.nonzero(MOVES[:, 2] == promotion)
    numbers[MOVES[listed, 0], MOVES[listed, 1]] = listed
    return numbers


def _by_letter(letters: str) -> np.ndarray:
    """int64 (256,): for each byte, its place in `letters`, or 0."""
    return np.array([max(letters.find(chr(byte)), 0) for byte in range(256)])


MOVES = _list_moves()
_PLAIN_NUMBERS = _number_moves(0)
_QUEENING_NUMBERS = _number_moves(QUEEN)  # The rook's is the next, and then the bishop's.
_KINDS, _SMALL_KINDS = _by_letter(LETTERS), _by_letter(LETTERS.lower())
_FILES, _RANKS = _by_letter(" abcdefgh"), _by_letter(" 12345678")
_IS_REMARK = _by_letter(" +#!?-=/:") > 0
_IS_LINK = _by_letter(" x-:") > 0
_IS_CASTLE = _by_letter(" O0o") > 0
_DASH, _EQUALS, _SLASH, _E, _P, _X = b"-=/epx"


@kernel
def parse_move(text: np.ndarray, length: int) -> int:
    """The action for the first `length` bytes of uint8 `text`, or `NOT_A_MOVE`."""
    end = length
    while end > 0 and _IS_REMARK[text[end - 1]]:
        end -= 1
    if end == length - 1 and text[end] == _DASH:  # O-O- is cut short, while O-O-+ has a mark.
        return NOT_A_MOVE
    if end > 2 and text[end - 2] == _E and text[end - 1] == _P:  # as in exd6ep
        end -= 2
    if end < 2 or text[0] == _X:  # Annotators mark a weak square as ×e5.
        return NOT_A_MOVE
    if _IS_CASTLE[text[0]]:
        for at in range(1, end):
            if text[at] != (_DASH if at % 2 else text[0]):
                return NOT_A_MOVE
        return _CASTLES_SHORT if end == 3 else _CASTLES_LONG if end == 5 else NOT_A_MOVE

    # The rest is read from the right, since only the cell reached is always there.
    promotion = _KINDS[text[end - 1]] | _SMALL_KINDS[text[end - 1]]
    if promotion:
        end -= 2 if text[end - 2] == _EQUALS or text[end - 2] == _SLASH else 1
    if end < 2 or not (_FILES[text[end - 2]] and _RANKS[text[end - 1]]):
        return NOT_A_MOVE
    target = SIZE * (_FILES[text[end - 2]] - 1) + _RANKS[text[end - 1]] - 1
    end -= 2
    if end and _IS_LINK[text[end - 1]]:
        end -= 1
    rank = _RANKS[text[end - 1]] if end else 0
    end -= rank > 0
    file = _FILES[text[end - 1]] if end else 0
    end -= file > 0
    kind = _KINDS[text[end - 1]] if end else 0
    end -= kind > 0
    if end:
        return NOT_A_MOVE
    if promotion == KNIGHT and (kind > PAWN or 0 < target % SIZE < SIZE - 1):
        promotion = 0  # This N marks a novelty.
    if not (kind or (file and rank)):  # With its whole start, as in UCI, it may be any piece.
        kind = PAWN
    if kind == PAWN and not file:
        file = target // SIZE + 1
    stated = file << _FROM_FILE | rank << _FROM_RANK | kind << _KIND | promotion << _PROMOTION
    return int(_WRITTEN | stated | target)


@helper
def find_move(position: Position, board: np.ndarray, action: int) -> tuple[int, int, int]:
    """The start, end and promotion of the legal move that fits a number or a parsed text.

    If there is not just one, the start is `NO_SUCH_MOVE` or `AMBIGUOUS`. `board` is int8 (64,).
    """
    mirror = 0 if position.to_play == WHITE else MIRROR
    king = position.own & position.kings
    kind = promotion = 0
    if action < NUM_MOVES:
        start, end = MOVES[action, 0] ^ mirror, MOVES[action, 1] ^ mirror
        starts, promotion = 1 << start, MOVES[action, 2]
        if not promotion and promotes(position, start, end):
            promotion = KNIGHT
    elif action in (_CASTLES_SHORT, _CASTLES_LONG):
        end = (CELLS - SIZE if action == _CASTLES_SHORT else 0) ^ mirror
        starts = king if position.castling & 1 << end else 0
    else:
        end, kind, promotion = action % CELLS, action >> _KIND & 15, action >> _PROMOTION & 15
        file, rank = action >> _FROM_FILE & 15, action >> _FROM_RANK & 15
        starts = FILE_A << SIZE * (file - 1) if file else -1
        starts &= RANK_1 << (rank - 1) if rank else -1
        if starts == king and abs(end - lowest_bit(king)) == 2 * SIZE:  # UCI's way to castle
            end = (CELLS - SIZE if end > lowest_bit(king) else 0) + end % SIZE
            starts &= king if position.castling & 1 << end else 0
        elif 1 << end & position.own and starts != king:  # Kh1 is no way to castle.
            starts = 0

    found = NO_SUCH_MOVE
    starts &= position.own
    while starts:
        start, starts = take_lowest(starts)
        if kind and abs(board[start]) != kind:
            continue
        if reach(position, start) & 1 << end and is_safe(position, start, end):
            found = start if found == NO_SUCH_MOVE else AMBIGUOUS
    if found >= 0:
        fits = KNIGHT <= promotion < KING if promotes(position, found, end) else not promotion
        found = found if fits else NO_SUCH_MOVE
    return found, end, promotion


@helper
def move_number(start: int, end: int, promotion: int, to_play: int) -> int:
    mirror = 0 if to_play == WHITE else MIRROR
    pair = np.uint64(start ^ mirror), np.uint64(end ^ mirror)
    if promotion > KNIGHT:
        return int(_QUEENING_NUMBERS[pair] + QUEEN - promotion)
    return int(_PLAIN_NUMBERS[pair])


@helper
def mark_legal(position: Position, words: np.ndarray, row: int) -> None:
    """Set the bit of each legal move in a row of int64 (n, 30) `words`.

    Mispredicted branches take most of the time. So the pieces go kind by kind, and only the few
    that need it have each move checked.
    """
    own, side = position.own, position.to_play
    occupied, pawns = own | position.other, own & position.pawns
    careful = risky_pieces(position) | pawns & RANK_1 << (6 if side == WHITE else 1)
    starts = careful
    while starts:
        start, starts = take_lowest(starts)
        ends = reach(position, start)
        while ends:
            end, ends = take_lowest(ends)
            if is_safe(position, start, end):
                _mark(words, row, move_number(start, end, 0, side))
                for promotion in range(BISHOP, KING if promotes(position, start, end) else 0):
                    _mark(words, row, move_number(start, end, promotion, side))

    starts = own & ~careful & position.knights
    while starts:
        start, starts = take_lowest(starts)
        ends = KNIGHT_ATTACKS[start] & ~own
        while ends:
            end, ends = take_lowest(ends)
            _mark(words, row, move_number(start, end, 0, side))
    starts = own & ~careful & (position.diagonal | position.straight)
    while starts:
        start, starts = take_lowest(starts)
        ends = slides(position, start) & ~own
        while ends:
            end, ends = take_lowest(ends)
            _mark(words, row, move_number(start, end, 0, side))

    forward = 1 if side == WHITE else -1
    pawns &= ~careful
    once = _shifted(pawns, forward) & ~occupied
    twice = _shifted(once & RANK_1 << (2 if side == WHITE else 5), forward) & ~occupied
    left = _shifted(pawns, forward - SIZE) & position.other
    right = _shifted(pawns, forward + SIZE) & position.other
    steps = forward, 2 * forward, forward - SIZE, forward + SIZE
    for number, ends in enumerate((once, twice, left, right)):
        while ends:
            end, ends = take_lowest(ends)
            _mark(words, row, move_number(end - steps[number], end, 0, side))


@helper
def _shifted(cells: int, step: int) -> int:
    """A bit board with each cell moved by so many numbers. It shifts in zeros from either end."""
    return cells << step if step > 0 else int(np.int64(np.uint64(cells) >> np.uint64(-step)))


@helper
def _mark(words: np.ndarray, row: int, move: int) -> None:
    words[np.uint64(row), np.uint64(move >> 6)] |= 1 << (move & 63)
