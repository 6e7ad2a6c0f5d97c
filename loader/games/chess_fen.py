"""Chess positions from their FENs. A table may have a billion, so the parser is compiled."""

import functools
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from loader.compiled import count_bits, helper, kernel
from loader.games.chess_board import (
    CELLS,
    KING,
    PAWN,
    ROOK,
    SIZE,
    Position,
    is_in_check,
    position_of,
)
from loader.games.chess_moves import LETTERS
from loader.games.game import BLACK, WHITE
from loader.games.rules import StartError

USUAL_FEN = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


class Fault(IntEnum):
    """Why the rules cannot play on from a FEN."""

    NO = 0
    SYNTAX = 1
    KINGS = 2
    PAWNS = 3
    CHECK = 4
    CHESS960 = 5


FAULT_REASONS = {
    Fault.SYNTAX: (
        "does not have eight ranks of eight cells and a side to move, followed by at most the "
        "castling rights, an en passant square and two counts"
    ),
    Fault.KINGS: "does not have one king of each side",
    Fault.PAWNS: "has a pawn on the first or the last rank",
    Fault.CHECK: "has the side that is not to move in check",
    Fault.CHESS960: "has the castling rights of Chess960, which is not played",
}


class Chess960Error(StartError):
    """The position may be a good one, but of that variant."""


class Start(NamedTuple):
    board: np.ndarray  # int8 (64,)
    state: tuple[int, int, int, int]  # to_play, castling, en_passant and halfmove_clock, as stored
    ply: int  # how many moves came before, by the FEN's move number


class Starts(NamedTuple):
    """n positions. Where there is a fault, the other fields mean nothing."""

    boards: np.ndarray  # int8 (n, 64)
    pieces: np.ndarray  # int64 (n, 12): a bit board for each kind of Black's, and then of White's
    states: np.ndarray  # int16 (n, 4): as `Start.state`
    plies: np.ndarray  # int16 (n,): −1 for a FEN with no move number
    faults: np.ndarray  # int16 (n,): each a `Fault`


@functools.lru_cache(maxsize=256)
def parse_fen(text: str) -> Start:
    """Raises a `StartError` for a position that the rules cannot play on from."""
    data = " ".join(text.split()).encode(errors="replace")
    boards, _, states, plies, faults = parse_fens(data, np.array([0, len(data)]))
    if fault := Fault(faults[0]):
        raise (Chess960Error if fault == Fault.CHESS960 else StartError)(FAULT_REASONS[fault])
    state = tuple(states[0].tolist())
    return Start(boards[0], state, max(int(plies[0]), int(state[0] == BLACK)))


def write_fen(start: Start) -> str:
    """The inverse of `parse_fen`. A negative ply gives the move number 1."""
    to_play, castling, en_passant, clock = start.state
    by_rank = start.board.reshape(SIZE, SIZE).T[::-1].tobytes().translate(_LETTER_OF_PIECE)
    board = b"/".join(by_rank[at : at + SIZE] for at in range(0, CELLS, SIZE)).decode()
    for gap in range(SIZE, 0, -1):
        board = board.replace(" " * gap, str(gap))
    if to_play == BLACK:  # The mover's rights are the lowest two bits.
        castling = castling >> 2 | (castling & 3) << 2
    rights = "".join(letter for letter, bit in _RIGHT_BITS.items() if castling & bit) or "-"
    side, rank = ("w", 6) if to_play == WHITE else ("b", 3)
    passed = f"{chr(_A + en_passant - 1)}{rank}" if en_passant else "-"
    return f"{board} {side} {rights} {passed} {clock} {max(start.ply, 0) // 2 + 1}"


def parse_fens(text: bytes | memoryview, bounds: np.ndarray) -> Starts:
    """FEN i is `text[bounds[i]:bounds[i + 1]]`, for int64 (n + 1,) `bounds`."""
    boards = np.zeros((len(bounds) - 1, CELLS), np.int8)
    numbers = np.zeros((len(boards), _FAULT + 1), np.int16)
    pieces = np.zeros((len(boards), 2 * KING), np.int64)
    _parse_all(np.frombuffer(text, np.uint8), bounds, boards, pieces, numbers)
    return Starts(boards, pieces, numbers[:, :_PLY], numbers[:, _PLY], numbers[:, _FAULT])


@helper
def position_in(
    pieces: np.ndarray, row: int, to_play: int, castling: int, en_passant: int
) -> Position:
    """As `position_of`, for `Starts.pieces`, in which Black's come first whoever moves."""
    found: Position = position_of(pieces, row, to_play, castling, en_passant)
    if to_play == BLACK:
        return found
    return Position(found.other, found.own, *found[2:])


def _by_byte(values: dict[str, int]) -> np.ndarray:
    """int64 (256,), with 0 for the other bytes."""
    return np.array([values.get(chr(byte), 0) for byte in range(256)])


_TO_PLAY, _CASTLING, _EN_PASSANT, _CLOCK, _PLY, _FAULT = range(6)  # the columns of `numbers`
_PIECES = _by_byte(
    {LETTERS[kind]: WHITE * kind for kind in range(PAWN, KING + 1)}
    | {LETTERS[kind].lower(): BLACK * kind for kind in range(PAWN, KING + 1)}
)
_LETTER_OF_PIECE = bytes.maketrans(  # for the bytes of an int8 board
    np.array([0, *_PIECES[_PIECES != 0]], np.int8).tobytes(),
    b" " + bytes(np.flatnonzero(_PIECES).tolist()),
)
_RIGHT_BITS = {"K": 2, "Q": 1, "k": 8, "q": 4}  # with White to move
_WIDTHS = _by_byte({str(gap): gap for gap in range(1, SIZE + 1)}) + (_PIECES != 0)
_LAYERS = np.abs(_PIECES) - (_PIECES != 0) + KING * (_PIECES * WHITE > 0)  # in `Starts.pieces`
_SIDES = _by_byte({"w": WHITE, "b": BLACK})
_RIGHTS = _by_byte(dict.fromkeys("KQABCDEFGH", WHITE) | dict.fromkeys("kqabcdefgh", BLACK))
_IS_SPACE = _by_byte(dict.fromkeys(" \t\r\n\xc2\xa0", 1)) > 0  # with a no-break space's two bytes
_SLASH, _DASH, _ZERO, _THREE, _SIX, _NINE, _A, _H, _K, _Q = b"/-0369ahkq"
_LOWER_CASE = 32  # the bit that makes a letter so
_KINGS_FILE = 4
_MOST_RIGHTS = _MOST_DIGITS = 4


@kernel
def _parse_all(
    text: np.ndarray,
    bounds: np.ndarray,
    boards: np.ndarray,
    pieces: np.ndarray,
    numbers: np.ndarray,
) -> None:
    for row in range(len(boards)):
        fault = _parse(
            text, bounds[row], bounds[row + 1], boards[row], pieces[row : row + 1], numbers[row]
        )
        numbers[row, _FAULT] = fault.value


@helper
def _parse(
    text: np.ndarray, at: int, stop: int, board: np.ndarray, pieces: np.ndarray, numbers: np.ndarray
) -> Fault:
    """Fill one row of each array, which has zeros. `pieces` is (1, 12)."""
    at, fault = _read_board(text, _after_spaces(text, at, stop), stop, board, pieces)
    side_at, side_end = _next_field(text, at, stop)
    rights_at, rights_end = _next_field(text, side_end, stop)
    passed_at, passed_end = _next_field(text, rights_end, stop)
    clock, at = _next_count(text, passed_end, stop)
    number, end = _next_count(text, at, stop)
    side = _SIDES[text[side_at]] if side_end == side_at + 1 else 0
    if not side or clock < 0 or number < 0 or _after_spaces(text, end, stop) < stop:
        return Fault.SYNTAX
    rights, rights_fault = _castling_rights(text, rights_at, rights_end, board, side)
    en_passant = _en_passant(text, passed_at, passed_end, board, side)
    if rights_fault == Fault.SYNTAX or en_passant < 0:
        return Fault.SYNTAX
    if fault != Fault.NO:
        return fault
    if is_in_check(position_in(pieces, np.int64(0), -side, np.int64(0), np.int64(0))):
        return Fault.CHECK
    numbers[_TO_PLAY], numbers[_CASTLING] = side, rights
    numbers[_EN_PASSANT], numbers[_CLOCK] = en_passant, clock
    has_number = _after_spaces(text, at, stop) < stop
    numbers[_PLY] = 2 * max(number - 1, 0) + (side == BLACK) if has_number else -1
    return rights_fault


@helper
def _after_spaces(text: np.ndarray, at: int, stop: int) -> int:
    while at < stop and _IS_SPACE[text[at]]:
        at += 1
    return at


@helper
def _next_field(text: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Its start and its end, which are equal if there is none."""
    start = end = _after_spaces(text, at, stop)
    while end < stop and not _IS_SPACE[text[end]]:
        end += 1
    return start, end


@helper
def _next_count(text: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """The next field's value and its end. It is 0 if there is none, and −1 if it is no count."""
    start, end = _next_field(text, at, stop)
    count = 0
    for place in range(start, end):
        if not _ZERO <= text[place] <= _NINE or end - start > _MOST_DIGITS:
            return -1, end
        count = 10 * count + int(np.int64(text[place])) - _ZERO
    return count, end


@helper
def _read_board(
    text: np.ndarray, at: int, stop: int, board: np.ndarray, pieces: np.ndarray
) -> tuple[int, Fault]:
    """Put the pieces on the board, and return the place after the field."""
    file, rank = 0, SIZE - 1
    while at < stop and not _IS_SPACE[text[at]]:
        byte = text[at]
        if byte == _SLASH and file == SIZE and rank:
            file, rank = 0, rank - 1
        elif not 0 < _WIDTHS[byte] <= SIZE - file:
            return at, Fault.SYNTAX
        else:  # A gap takes the same path, since a branch between the two is hard to predict.
            cell = SIZE * file + rank
            board[np.uint64(cell)] = _PIECES[byte]
            pieces[0, np.uint64(_LAYERS[byte])] |= np.int64(_PIECES[byte] != 0) << cell
            file += _WIDTHS[byte]
        at += 1
    if rank or file < SIZE:
        return at, Fault.SYNTAX
    if count_bits(pieces[0, KING - 1]) != 1 or count_bits(pieces[0, 2 * KING - 1]) != 1:
        return at, Fault.KINGS
    for cell in range(0, CELLS, SIZE):
        if abs(board[cell]) == PAWN or abs(board[cell + SIZE - 1]) == PAWN:
            return at, Fault.PAWNS
    return at, Fault.NO


@helper
def _castling_rights(
    text: np.ndarray, start: int, end: int, board: np.ndarray, to_play: int
) -> tuple[int, Fault]:
    """As they are stored. One that does not fit the board is dropped, since editors leave them in.

    It is Chess960's if it has a rook, and either names its file or both back ranks are full.
    """
    rights, fault = 0, Fault.NO
    if end == start + 1 and text[start] == _DASH:
        return rights, fault
    for place in range(start, end):
        side, letter = _RIGHTS[text[place]], np.int64(text[place]) | _LOWER_CASE
        if not side or end - start > _MOST_RIGHTS:
            return 0, Fault.SYNTAX
        rank = 0 if side == WHITE else SIZE - 1
        king = 0
        while king < SIZE and board[SIZE * king + rank] != side * KING:
            king += 1
        is_short = letter == _K or (letter != _Q and letter - _A > king)
        has_rook = board[(CELLS - SIZE if is_short else 0) + rank] == side * ROOK
        if king == _KINGS_FILE and has_rook and not _A < letter < _H:
            rights |= (2 if is_short else 1) << (0 if side == to_play else 2)
        elif king < SIZE and (letter <= _H or _has_full_back_ranks(board)):
            for file in range(king if is_short else 0, SIZE if is_short else king):
                if board[SIZE * file + rank] == side * ROOK:
                    fault = Fault.CHESS960
    return rights, fault


@helper
def _has_full_back_ranks(board: np.ndarray) -> bool:
    pieces = 0
    for cell in range(0, CELLS, SIZE):
        pieces += board[cell] * WHITE > 0 and board[cell + SIZE - 1] * BLACK > 0
    return pieces == SIZE


@helper
def _en_passant(text: np.ndarray, start: int, end: int, board: np.ndarray, side: int) -> int:
    """As it is stored, or −1 for a bad field. A FEN may name a cell where no pawn can take."""
    if start == end or (end == start + 1 and text[start] == _DASH):
        return 0
    if end != start + 2 or not _A <= text[start] <= _H or text[end - 1] not in (_THREE, _SIX):
        return -1
    if text[end - 1] != (_SIX if side == WHITE else _THREE):
        return 0
    file, forward = int(np.int64(text[start])) - _A, 1 if side == WHITE else -1
    pawn = SIZE * file + (4 if side == WHITE else 3)  # the one that has just moved
    if board[pawn] != -side * PAWN or board[pawn + forward] or board[pawn + 2 * forward]:
        return 0
    from_left = file > 0 and board[pawn - SIZE] == side * PAWN
    from_right = file < SIZE - 1 and board[pawn + SIZE] == side * PAWN
    return file + 1 if from_left or from_right else 0
