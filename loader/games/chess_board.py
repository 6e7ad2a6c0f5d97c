"""A chess position as bit boards: which moves are legal in it, and what a move makes of it.

A *bit board* is an int64 with a bit for each cell. A cell is 8 × file + rank, as in our other
games, so a1 is 0, a2 is 1 and h8 is 63. Castling is the king's move to its rook's cell.
"""

from typing import NamedTuple

import numpy as np

from loader.compiled import count_bits, helper, highest_bit, kernel, lowest_bit
from loader.games.game import BLACK, WHITE

SIZE, CELLS = 8, 64
PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(1, 7)
RANK_1 = 0x0101010101010101
FILE_A = 0xFF

# As (files, ranks). The first four lead to higher cells, and the last four are their opposites.
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1), (0, -1), (-1, 0), (-1, -1), (-1, 1))
JUMPS = ((1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2))


class Position(NamedTuple):
    """All that decides which moves are legal. Every field but the last is a bit board."""

    own: int  # the pieces of the side to move
    other: int
    pawns: int
    knights: int
    diagonal: int  # bishops and queens
    straight: int  # rooks and queens
    kings: int
    castling: int  # the rooks that still have the right to castle
    en_passant: int  # the cell that a pawn has just passed, if an enemy pawn attacks it
    to_play: int


def cells_along(cell: int, step: tuple[int, int], most: int = SIZE) -> list[int]:
    """The cells that up to `most` such steps reach from this one, nearest first."""
    file, rank = divmod(cell, SIZE)
    reached = [(file + n * step[0], rank + n * step[1]) for n in range(1, most + 1)]
    return [SIZE * file + rank for file, rank in reached if 0 <= file < SIZE and 0 <= rank < SIZE]


def _table(steps: tuple[tuple[int, int], ...], most: int) -> np.ndarray:
    """int64 (64,): for each cell, the bit board of all that these steps reach from it."""
    reached = [
        sum(1 << end for step in steps for end in cells_along(cell, step, most))
        for cell in range(CELLS)
    ]
    return np.array(reached, np.uint64).view(np.int64)


def _between() -> np.ndarray:
    """int64 (64, 64): the cells strictly between two that share a line, and otherwise none."""
    between = np.zeros((CELLS, CELLS), np.uint64)
    for start in range(CELLS):
        for step in DIRECTIONS:
            passed = 0
            for end in cells_along(start, step):
                between[start, end] = passed
                passed |= 1 << end
    return between.view(np.int64)


_RAYS = np.stack([_table((step,), SIZE) for step in DIRECTIONS])
_STRAIGHT_LINES = _RAYS[0] | _RAYS[1] | _RAYS[4] | _RAYS[5]
_DIAGONAL_LINES = _RAYS[2] | _RAYS[3] | _RAYS[6] | _RAYS[7]
_BETWEEN = _between()
KNIGHT_ATTACKS = _table(JUMPS, 1)
_KING_ATTACKS = _table(DIRECTIONS, 1)
_WHITE_PAWN_ATTACKS = _table(((-1, 1), (1, 1)), 1)
_BLACK_PAWN_ATTACKS = _table(((-1, -1), (1, -1)), 1)


@kernel
def pawn_attacks(cell: int, side: int) -> int:
    return int(_WHITE_PAWN_ATTACKS[cell] if side == WHITE else _BLACK_PAWN_ATTACKS[cell])


@helper
def take_lowest(cells: int) -> tuple[int, int]:
    """The lowest cell of a bit board, and the bit board without it."""
    unsigned = np.uint64(cells)  # Subtracting from a signed h8 would overflow.
    return lowest_bit(cells), int(np.int64(unsigned & unsigned - np.uint64(1)))


@helper
def slides(position: Position, cell: int) -> int:
    """What the bishop, rook or queen on this cell attacks: rays, each up to its first piece."""
    occupied, attacks = position.own | position.other, 0
    for up in range(4):
        down = up + 4
        # No ray leads on from the highest or the lowest cell, so these stand in for "no piece".
        above = lowest_bit(_RAYS[up, cell] & occupied | 1 << 63)
        below = highest_bit(_RAYS[down, cell] & occupied | 1)
        attacks |= _RAYS[up, cell] ^ _RAYS[up, above] | _RAYS[down, cell] ^ _RAYS[down, below]
    straight = _STRAIGHT_LINES[cell] * (position.straight >> cell & 1)
    return int(attacks & (straight | _DIAGONAL_LINES[cell] * (position.diagonal >> cell & 1)))


@helper
def _is_attacked(position: Position, cell: int, enemies: int, occupied: int) -> bool:
    """Whether one of `enemies` attacks the cell, if the `occupied` cells block the way."""
    steppers = (
        pawn_attacks(cell, position.to_play) & position.pawns
        | KNIGHT_ATTACKS[cell] & position.knights
        | _KING_ATTACKS[cell] & position.kings
    )
    if steppers & enemies:
        return True
    sliders = _sliders_in_line(position, cell) & enemies
    while sliders:
        slider, sliders = take_lowest(sliders)
        if not _BETWEEN[cell, slider] & occupied:
            return True
    return False


@helper
def _sliders_in_line(position: Position, cell: int) -> int:
    """The bishops, rooks and queens that would attack the cell if nothing stood between."""
    straight = _STRAIGHT_LINES[cell] & position.straight
    return int(straight | _DIAGONAL_LINES[cell] & position.diagonal)


@kernel
def is_in_check(position: Position) -> bool:
    king = lowest_bit(position.own & position.kings)
    return bool(_is_attacked(position, king, position.other, position.own | position.other))


@helper
def risky_pieces(position: Position) -> int:
    """The mover's pieces whose moves may leave the king in check: most often the king alone."""
    if is_in_check(position):
        return position.own
    risky = position.own & position.kings
    king = lowest_bit(risky)
    if position.en_passant:  # That capture takes two pieces out of a line at once.
        risky |= position.pawns
    sliders = _sliders_in_line(position, king) & position.other
    while sliders:
        slider, sliders = take_lowest(sliders)
        shield = _BETWEEN[king, slider] & (position.own | position.other)
        if count_bits(shield) == 1:
            risky |= shield
    return risky & position.own


@helper
def reach(position: Position, start: int) -> int:
    """Where the mover's piece on `start` could go, if its king's safety did not count."""
    piece, occupied = 1 << start, position.own | position.other
    if piece & position.pawns:
        forward = 1 if position.to_play == WHITE else -1
        ends = 1 << (start + forward) & ~occupied
        if ends and start % SIZE == (1 if position.to_play == WHITE else 6):
            ends |= 1 << (start + 2 * forward) & ~occupied
        captures = pawn_attacks(start, position.to_play) & (position.other | position.en_passant)
        return int(ends | captures)
    if piece & position.knights:
        return int(KNIGHT_ATTACKS[start] & ~position.own)
    if piece & position.kings:
        return int(_KING_ATTACKS[start] & ~position.own | position.castling & position.own)
    return int(slides(position, start) & ~position.own)


@helper
def is_safe(position: Position, start: int, end: int) -> bool:
    """Whether a move within `reach` is legal."""
    occupied = position.own | position.other
    if 1 << end & position.own:  # The king castles: neither out of, through nor into check.
        if _BETWEEN[start, end] & occupied:
            return False
        step = SIZE if end > start else -SIZE
        for cell in (start, start + step, start + 2 * step):
            if _is_attacked(position, cell, position.other, occupied):
                return False
        return True
    king = end if 1 << start & position.kings else lowest_bit(position.own & position.kings)
    captured = _captured(position, start, end)
    occupied = occupied & ~(1 << start | captured) | 1 << end
    return not _is_attacked(position, king, position.other & ~captured, occupied)


@helper
def _captured(position: Position, start: int, end: int) -> int:
    """The bit board of the piece that the move takes, if any."""
    if 1 << start & position.pawns and 1 << end & position.en_passant:
        return 1 << (end - end % SIZE + start % SIZE)  # on the file reached, and the rank left
    return 1 << end & position.other


@helper
def promotes(position: Position, start: int, end: int) -> bool:
    return bool(1 << start & position.pawns) and (end % SIZE == 0 or end % SIZE == SIZE - 1)


@helper
def play(position: Position, board: np.ndarray, start: int, end: int, promotion: int) -> Position:
    """Make a legal move on the int8 (64,) `board`, and return the position after it.

    `promotion` is the kind that a pawn on the last rank becomes, and otherwise 0.
    """
    side = position.to_play
    kind = promotion if promotion else board[start] * side
    captured = _captured(position, start, end)
    left, rook = 1 << start, 0
    if 1 << end & position.own:  # The king goes two files towards the rook, which jumps over it.
        step = SIZE if end > start else -SIZE
        board[end], board[start + step] = 0, ROOK * side
        left, rook = left | 1 << end, 1 << (start + step)
        end = start + 2 * step
    if captured:
        board[lowest_bit(captured)] = 0
    board[start], board[end] = 0, kind * side

    stays, moved = ~(left | captured), 1 << end
    castling = position.castling & stays
    if kind == KING:
        castling &= position.other
    en_passant = 0
    if kind == PAWN and abs(end - start) == 2:
        passed = (start + end) // 2
        if pawn_attacks(passed, side) & position.pawns & position.other:
            en_passant = 1 << passed
    return Position(
        position.other & stays,
        position.own & stays | moved | rook,
        position.pawns & stays | (moved if kind == PAWN else 0),
        position.knights & stays | (moved if kind == KNIGHT else 0),
        position.diagonal & stays | (moved if kind in (BISHOP, QUEEN) else 0),
        position.straight & stays | (moved if kind in (ROOK, QUEEN) else 0) | rook,
        position.kings & stays | (moved if kind == KING else 0),
        castling,
        en_passant,
        BLACK if side == WHITE else WHITE,
    )


@helper
def position_of(
    pieces: np.ndarray, row: int, to_play: int, castling: int, en_passant: int
) -> Position:
    """A position from the form in which it is stored.

    Args:
        pieces: int64 (n, 12): a bit board for each kind of the mover's, and then of the opponent's.
        row: Which of the n it is.
        castling, en_passant: As `stored_castling` and `stored_en_passant` give them.
    """
    own = other = rooks = 0
    for kind in range(KING):
        own |= pieces[row, kind]
        other |= pieces[row, KING + kind]
    for right in range(4):
        rooks |= (castling >> right & 1) << _castling_rook(right, to_play)
    passed = SIZE * (en_passant - 1) + (5 if to_play == WHITE else 2)

    def of_both(kind: int) -> int:
        return int(pieces[row, kind - 1] | pieces[row, KING + kind - 1])

    return Position(
        own,
        other,
        of_both(PAWN),
        of_both(KNIGHT),
        of_both(BISHOP) | of_both(QUEEN),
        of_both(ROOK) | of_both(QUEEN),
        of_both(KING),
        rooks,
        1 << passed if en_passant else 0,
        to_play,
    )


@kernel
def position_on(board: np.ndarray, to_play: int, castling: int, en_passant: int) -> Position:
    """As `position_of`, for an int8 (64,) board."""
    pieces = np.zeros((1, 2 * KING), np.int64)
    for cell in range(CELLS):
        kind = board[cell] * to_play
        if kind:
            pieces[0, kind - 1 if kind > 0 else KING - kind - 1] |= 1 << cell
    position: Position = position_of(pieces, np.int64(0), to_play, castling, en_passant)
    return position


@helper
def stored_castling(position: Position) -> int:
    """Bits 0 and 1 are the mover's rights on the queen's and king's side, 2 and 3 the other's."""
    rights = 0
    for right in range(4):
        rights |= (position.castling >> _castling_rook(right, position.to_play) & 1) << right
    return rights


@helper
def stored_en_passant(position: Position) -> int:
    """The file on which a pawn may be taken en passant, from 1 for a to 8 for h, or 0."""
    return lowest_bit(position.en_passant) // SIZE + 1 if position.en_passant else 0


@helper
def _castling_rook(right: int, to_play: int) -> int:
    """The cell of the rook that a bit of `stored_castling` stands for."""
    is_whites = (right < 2) == (to_play == WHITE)
    return SIZE * (SIZE - 1) * (right % 2) + (0 if is_whites else SIZE - 1)
