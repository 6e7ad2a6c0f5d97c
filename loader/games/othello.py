"""Othello. Black starts, from e4 and d5. A move is a cell; passes are implied and no samples."""

import functools
import math

import numpy as np
from numpy import uint64

from loader.compiled import inlined, kernel
from loader.games.game import BLACK, WHITE, Game, square_symmetries
from loader.games.rules import Columns, Illegal, Replay, Rules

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

    def legal(self, stones: np.ndarray, to_play: np.ndarray, columns: Columns) -> np.ndarray:
        mover, opponent = np.ascontiguousarray(stones[:, 0, :, 0].T)
        return _legal(mover, opponent)[:, None]


@kernel
def _legal(mover: np.ndarray, opponent: np.ndarray) -> np.ndarray:
    """All three are uint64 (n,) with a bit for each cell, so that a shift moves all discs."""
    legal = np.empty_like(mover)
    for i in range(len(mover)):
        # A disc in row 1 or 8 is flipped only along that row. This also keeps runs from wrapping.
        inner = opponent[i] & uint64(0x7E7E7E7E7E7E7E7E)
        ends = _ends_of_runs(mover[i], opponent[i], uint64(SIZE))
        ends |= _ends_of_runs(mover[i], inner, uint64(1))
        ends |= _ends_of_runs(mover[i], inner, uint64(SIZE - 1))
        ends |= _ends_of_runs(mover[i], inner, uint64(SIZE + 1))
        legal[i] = ends & ~(mover[i] | opponent[i])
    return legal


@inlined
def _ends_of_runs(mover: uint64, opponent: uint64, step: uint64) -> uint64:
    """The cells just past the runs of opposing discs that start next to the mover's, both ways."""
    forwards, backwards = mover << step & opponent, mover >> step & opponent
    for _ in range(SIZE - 3):
        forwards |= forwards << step & opponent
        backwards |= backwards >> step & opponent
    return forwards << step | backwards >> step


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
