"""Lc0's moves and inputs, worked out plainly from python-chess's boards."""

import random

import chess
import numpy as np

# Positions that are rich in castling, pins, promotions and en passant.
CROWDED = [
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1",
    "8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1",
    "r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1",
    "r2q1rk1/pP1p2pp/Q4n2/bbp1p3/Np6/1B3NBn/pPPP1PPP/R3K2R b KQ - 0 1",
    "rnbq1k1r/pp1Pbppp/2p5/8/2B5/8/PPP1NnPP/RNBQK2R w KQ - 1 8",
    "r4rk1/1pp1qppp/p1np1n2/2b1p1B1/2B1P1b1/P1NP1N2/1PP1QPPP/R4RK1 w - - 0 10",
]


def _names():
    plain, promotions = [], []
    for start in range(64):
        for end in range(64):
            files, ranks = abs(start % 8 - end % 8), abs(start // 8 - end // 8)
            name = chess.square_name(start) + chess.square_name(end)
            if start != end and (0 in (files, ranks) or files == ranks or files * ranks == 2):
                plain.append(name)
            if start // 8 == 6 and end // 8 == 7 and files <= 1:
                promotions += [name + piece for piece in "qrb"]
    return plain + promotions


NAMES = _names()
_NUMBERS = {name: number for number, name in enumerate(NAMES)}


def move_number(board, move):
    name = board.uci(move, chess960=True).removesuffix("n")  # with the king's move to its rook
    if board.turn == chess.BLACK:
        name = name.translate(str.maketrans("12345678", "87654321"))
    return _NUMBERS[name]


def board_array(board):
    """int8 (64,), by file and then rank, with Black's pieces positive."""
    cells = np.zeros((8, 8), np.int8)
    for square, piece in board.piece_map().items():
        cells[square % 8, square // 8] = piece.piece_type * (-1 if piece.color else 1)
    return cells.ravel()


def random_game(fen, seed, most):
    """The last board. Moves are often taken back, so that positions repeat."""
    board, rng = chess.Board(fen), random.Random(seed)
    while len(board.move_stack) < most and (moves := list(board.legal_moves)):
        last = board.move_stack[-2] if len(board.move_stack) > 1 else moves[0]
        back = chess.Move(last.to_square, last.from_square)
        board.push(back if back in moves and rng.random() < 0.6 else rng.choice(moves))
    return board


def boards_of(end):
    """Every board of the game that led to this one, oldest first."""
    board = end.root()
    boards = [board.copy(stack=False)]
    for move in end.move_stack:
        board.push(move)
        boards.append(board.copy(stack=False))
    return boards


def lc0_inputs(boards):
    """float32 (n, 112, 8, 8), for each board of one game."""
    keys = [board.epd(en_passant="xfen") for board in boards]
    inputs = np.zeros((len(boards), 112, 8, 8), np.float32)
    for turn, (now, planes) in enumerate(zip(boards, inputs, strict=True)):
        mover = now.turn
        for age in range(min(8, turn + 1)):
            for square, piece in boards[turn - age].piece_map().items():
                plane = 13 * age + piece.piece_type - 1 + 6 * (piece.color != mover)
                planes[
                    plane, square // 8 if mover == chess.WHITE else 7 - square // 8, square % 8
                ] = 1
            planes[13 * age + 12] = keys[turn - age] in keys[: turn - age]
        for first, side in ((104, mover), (106, not mover)):
            planes[first] = now.has_queenside_castling_rights(side)
            planes[first + 1] = now.has_kingside_castling_rights(side)
        planes[108], planes[109], planes[111] = mover == chess.BLACK, now.halfmove_clock, 1
    return inputs


def legal_masks(boards):
    """bool (n, 1858)."""
    masks = np.zeros((len(boards), 1858), np.bool_)
    for board, mask in zip(boards, masks, strict=True):
        mask[[move_number(board, move) for move in board.legal_moves]] = True
    return masks
