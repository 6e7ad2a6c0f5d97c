"""Othello. Black starts, from e4 and d5. A move is a cell; passes are implied and no samples."""

import functools
import itertools
import math

import numpy as np

from loader.compiled import kernel
from loader.games.game import BLACK, WHITE, Game, square_symmetries
from loader.games.rules import Illegal, Replay, Rules

SIZE, CELLS = 8, 64
_D4, _D5, _E4, _E5 = 27, 28, 35, 36


class Othello(Rules):
    name = "othello"
    sizes = range(SIZE, SIZE + 1)
    usual_size = SIZE
    passes_are_implied = True

    @staticmethod
    @functools.cache
    def describe(size: int) -> Game:
        symmetries = square_symmetries(size)
        return Game(
            name=Othello.name,
            shape=(size, size),
            num_moves=size * size,
            cell_maps=symmetries,
            move_maps=symmetries,
            layout="changes",
            score_column="disc_difference",
            row_1_on_top=True,
        )

    def replay(self, actions: np.ndarray) -> Replay:
        return Replay(*_replay(actions))

    def next_turn(self, replay: Replay) -> tuple[int, int]:
        side, _ = super().next_turn(replay)
        if not _can_move(replay.last_board, side) and _can_move(replay.last_board, -side):
            return -side, 1
        return side, 0

    def legal(self, history: np.ndarray, to_play: np.ndarray) -> np.ndarray:
        # Each side's discs become one uint64, so that a shift moves all of them at once.
        sides = np.packbits(history & 1, axis=2, bitorder="little").view("<u8")[..., 0]
        mover, opponent = np.ascontiguousarray(sides.T)
        moves = np.zeros_like(mover)
        for direction in itertools.product((-1, 0, 1), repeat=2):
            run = _stepped(mover, *direction) & opponent
            for _ in range(SIZE - 3):
                run |= _stepped(run, *direction) & opponent
            moves |= _stepped(run, *direction)
        moves &= ~(mover | opponent)
        return np.unpackbits(moves.view(np.uint8), bitorder="little").view(bool).reshape(-1, CELLS)


def _stepped(discs: np.ndarray, across: int, up: int) -> np.ndarray:
    """uint64 (n,) boards, with bit `cell` set for a disc, moved by one cell."""
    below_the_top = np.uint64(0x7F7F7F7F7F7F7F7F)
    if up > 0:
        discs = (discs & below_the_top) << 1
    elif up < 0:
        discs = (discs >> 1) & below_the_top
    if across > 0:
        return discs << SIZE
    return discs >> SIZE if across < 0 else discs


@kernel
def _replay(
    actions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int, np.ndarray, float]:
    """The fields of a `Replay`."""
    most_turns = 2 * min(len(actions), CELLS)  # A forced pass may come before each move.
    boards = np.empty((most_turns, CELLS), np.int8)
    to_play = np.zeros(most_turns, np.int8)
    moves = np.zeros(most_turns, np.int16)
    board = np.zeros(CELLS, np.int8)
    board[_D5] = board[_E4] = BLACK
    board[_D4] = board[_E5] = WHITE
    turns = played = 0
    illegal = Illegal.NO
    colour = BLACK
    for cell in actions:
        if not 0 <= cell < CELLS or board[cell]:
            illegal = Illegal.OCCUPIED if 0 <= cell < CELLS else Illegal.OFF_BOARD
            break
        _store_board(boards, turns, board)
        if not _flip(board, cell, colour, True):
            if _can_move(board, colour):
                illegal = Illegal.FLIPS_NOTHING
                break
            turns += 1  # A forced pass, which repeats the board.
            colour = -colour
            _store_board(boards, turns, board)
            if not _flip(board, cell, colour, True):
                illegal = Illegal.FLIPS_NOTHING if _can_move(board, colour) else Illegal.GAME_OVER
                break
        to_play[turns] = colour
        moves[turns] = cell
        turns += 1
        played += 1
        colour = -colour

    score = math.nan
    if not _can_move(board, BLACK) and not _can_move(board, WHITE):
        lead = board.sum()
        score = float(lead + np.sign(lead) * np.sum(board == 0))  # Empty cells go to the winner.
    return boards[:turns], to_play[:turns], moves[:turns], played, illegal.value, board, score


@kernel
def _store_board(boards: np.ndarray, turn: int, board: np.ndarray) -> None:
    for cell in range(CELLS):  # Numba's assignment of a whole row takes a division for each cell.
        boards[turn, cell] = board[cell]


@kernel
def _flip(board: np.ndarray, cell: int, colour: int, play: bool) -> bool:
    """Whether a disc on this empty cell would flip any. If so, and `play`, the move is made."""
    legal = False
    for across in range(-1, 2):
        for up in range(-1, 2):
            x, y = cell // SIZE + across, cell % SIZE + up
            run = 0  # of the opponent's discs
            while 0 <= x < SIZE and 0 <= y < SIZE and board[x * SIZE + y] == -colour:
                x += across
                y += up
                run += 1
            if run and 0 <= x < SIZE and 0 <= y < SIZE and board[x * SIZE + y] == colour:
                legal = True
                if play:
                    for step in range(run + 1):
                        board[cell + step * (across * SIZE + up)] = colour
    return legal


@kernel
def _can_move(board: np.ndarray, colour: int) -> bool:
    for cell in range(CELLS):  # noqa: SIM110 - Numba has no generator expressions.
        if not board[cell] and _flip(board, cell, colour, False):
            return True
    return False
