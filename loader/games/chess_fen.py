"""A chess position from its FEN."""

import functools
import re
from typing import NamedTuple

import numpy as np

from loader.games.chess_board import (
    CELLS,
    KING,
    PAWN,
    ROOK,
    SIZE,
    is_in_check,
    pawn_attacks,
    position_on,
)
from loader.games.chess_moves import LETTERS
from loader.games.game import BLACK, WHITE
from loader.games.rules import StartError

USUAL_FEN = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"

_FEN = re.compile(
    r"(?P<board>[1-8pnbrqkPNBRQK/]{15,71}) (?P<side>[wb])(?: (?P<rights>-|[KQkqA-Ha-h]{1,4})"
    r"(?: (?P<passed>-|[a-h][36])(?: (?P<clock>[0-9]{1,4})(?: (?P<number>[0-9]{1,4}))?)?)?)?"
)
_GAPS = str.maketrans({str(length): "." * length for length in range(1, SIZE + 1)})
_PIECES = np.zeros(128, np.int8)  # by their letters
_PIECES[list(LETTERS[1:].encode())] = WHITE * np.arange(1, KING + 1)
_PIECES[list(LETTERS[1:].lower().encode())] = BLACK * np.arange(1, KING + 1)
_KINGS_FILE = 4


class Chess960Error(StartError):
    """The position may be a good one, but of that variant."""


class Start(NamedTuple):
    board: np.ndarray  # int8 (64,)
    state: tuple[int, int, int, int]  # to_play, castling, en_passant and halfmove_clock, as stored
    ply: int  # how many moves came before, by the FEN's move number


@functools.lru_cache(maxsize=256)
def parse_fen(text: str) -> Start:
    """Raises a `StartError` for a position that the rules cannot play on from."""
    fields = _FEN.fullmatch(" ".join(text.split()))
    ranks = fields["board"].translate(_GAPS).split("/") if fields else []
    if not fields or list(map(len, ranks)) != [SIZE] * SIZE:
        raise StartError(
            "does not have eight ranks of eight cells and a side to move, followed by at most the "
            "castling rights, an en passant square and two counts"
        )
    letters = "".join(ranks)
    if letters.count("K") != 1 or letters.count("k") != 1:
        raise StartError("does not have one king of each side")
    if "p" in (ranks[0] + ranks[-1]).lower():
        raise StartError("has a pawn on the first or the last rank")
    by_rank = _PIECES[np.frombuffer(letters.encode(), np.uint8)].reshape(SIZE, SIZE)[::-1]
    board = by_rank.T.reshape(CELLS)  # This copies it.
    side = WHITE if fields["side"] == "w" else BLACK
    if is_in_check(position_on(board, -side, 0, 0)):
        raise StartError("has the side that is not to move in check")

    rights = fields["rights"] or ""
    of_white = _castling_rights(by_rank[0] * WHITE, "".join(filter(str.isupper, rights)).lower())
    of_black = _castling_rights(by_rank[-1] * BLACK, "".join(filter(str.islower, rights)))
    castling = of_white | of_black << 2 if side == WHITE else of_black | of_white << 2
    state = side, castling, _en_passant(board, side, fields["passed"]), int(fields["clock"] or 0)
    return Start(board, state, 2 * max(int(fields["number"] or 1) - 1, 0) + (side == BLACK))


def _castling_rights(home_rank: np.ndarray, letters: str) -> int:
    """1 for the queen's side plus 2 for the king's. In int8 (8,), that side's pieces are positive.

    A right that has no rook or no king is dropped, since editors often leave such rights in.
    """
    pieces, rights = home_rank.tolist(), 0
    if KING not in pieces:
        return 0
    king = pieces.index(KING)
    for letter in letters:
        is_short = letter == "k" or (letter != "q" and ord(letter) - ord("a") > king)
        if king == _KINGS_FILE and letter in "kqah" and pieces[-1 if is_short else 0] == ROOK:
            rights |= 2 if is_short else 1
        elif ROOK in (pieces[king:] if is_short else pieces[:king]):
            raise Chess960Error("has the castling rights of Chess960, which is not played")
    return rights


def _en_passant(board: np.ndarray, side: int, name: str | None) -> int:
    """As it is stored. A FEN may name the cell even though no pawn can take there."""
    if not name or name[1:] != ("6" if side == WHITE else "3"):
        return 0
    file = ord(name[0]) - ord("a")
    passed, forward = SIZE * file + int(name[1]) - 1, 1 if side == WHITE else -1
    if board[passed - forward] != -side * PAWN or board[passed] or board[passed + forward]:
        return 0
    position = position_on(board, side, 0, 0)
    return file + 1 if pawn_attacks(passed, -side) & position.own & position.pawns else 0
