"""Breakthrough on 8×8. White starts, from ranks 1 and 2, and wins by reaching rank 8.

A move is 3 × the pawn's cell + its direction: 0 towards file a, 1 straight on, 2 towards file h.
"""

import functools
import math
import re

import numpy as np
from numpy import uint64

from loader.compiled import kernel, lowest_bit
from loader.games.game import BLACK, WHITE, Game
from loader.games.rules import Columns, Illegal, Replay, Rules

SIZE, CELLS = 8, 64
PAWNS = 16  # of each side
_RANK_1, _RANK_8 = uint64(0x0101010101010101), uint64(0x8080808080808080)  # as bit boards


class Breakthrough(Rules):
    name = "breakthrough"
    sizes = range(SIZE, SIZE + 1)
    usual_size = SIZE
    names_depend_on_side = True  # A move's number does not say whether the pawn goes up or down.

    @staticmethod
    @functools.cache
    def describe(size: int) -> Game:
        # The only symmetry is from left to right, which also swaps the two diagonal directions.
        grid = np.arange(size * size, dtype=np.int16).reshape(size, size)
        cell_maps = np.stack([grid.ravel(), grid[::-1].ravel()])
        directions = np.array([[0, 1, 2], [2, 1, 0]], np.int16)
        move_maps = 3 * cell_maps[:, :, None] + directions[:, None, :]
        return Game(
            name=Breakthrough.name,
            shape=(size, size),
            num_moves=3 * size * size,
            cell_maps=cell_maps,
            move_maps=move_maps.reshape(2, -1),
            layout="changes",
            first_player=WHITE,
        )

    def move_cells(self, move: int, to_play: int) -> list[int]:
        start, direction = divmod(move, 3)
        up = 1 if to_play == WHITE else -1
        return [start, start + SIZE * (direction - 1) + up]

    def replay(self, actions: np.ndarray) -> Replay:
        """An action is 64 × the cell left + the cell reached."""
        return Replay(*_replay(actions))

    def actions(self, moves: np.ndarray) -> np.ndarray:
        start, direction = np.divmod(moves, 3)
        up = np.where(np.arange(len(moves)) % 2 == 0, 1, -1)  # White plays the even turns.
        end = start + SIZE * (direction - 1) + up
        return np.where((end >= 0) & (end < CELLS), CELLS * start + end, -1)

    def legal(self, stones: np.ndarray, to_play: np.ndarray, columns: Columns) -> np.ndarray:
        return _legal(stones, to_play)

    def is_on_board(self, move: int, to_play: int) -> bool:
        start, end = self.move_cells(move, to_play)
        return 0 <= end < CELLS and abs(end % SIZE - start % SIZE) == 1

    def standard_name(self, text: str) -> str:
        """Records also write "a2-b3" as "a2b3", and a capture as "a2xb3" or "a2:b3"."""
        name = super().standard_name(text)
        cells = re.fullmatch(r"([a-z]\d)[x:]?([a-z]\d)", name)
        return f"{cells[1]}-{cells[2]}" if cells else name


@kernel
def is_legal(board: np.ndarray, colour: int, start: int, end: int) -> bool:
    """Whether a pawn of this colour may go from `start` to `end`, on the int8 (64,) board."""
    across, up = end // SIZE - start // SIZE, end % SIZE - start % SIZE
    if board[start] != colour or abs(across) > 1 or up != (1 if colour == WHITE else -1):
        return False
    return bool(board[end] != colour if across else board[end] == 0)


@kernel
def _replay(
    actions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int, np.ndarray, float]:
    """The fields of a `Replay`."""
    boards = np.empty((len(actions), CELLS), np.int8)
    to_play = np.empty(len(actions), np.int8)
    moves = np.empty(len(actions), np.int16)
    board = np.zeros(CELLS, np.int8)
    for rank in range(2):
        board[rank::SIZE] = WHITE
        board[SIZE - 1 - rank :: SIZE] = BLACK
    turns = 0
    illegal = Illegal.NO
    colour = WHITE
    score = math.nan
    for action in actions:
        start, end = divmod(action, CELLS)
        if not math.isnan(score):
            illegal = Illegal.GAME_OVER
        elif not 0 <= start < CELLS:
            illegal = Illegal.OFF_BOARD
        elif not is_legal(board, colour, start, end):
            illegal = Illegal.NO_PAWN_MOVE
        if illegal != Illegal.NO:
            break
        for cell in range(CELLS):
            boards[turns, cell] = board[cell]
        direction = end // SIZE - start // SIZE + 1
        to_play[turns] = colour
        moves[turns] = 3 * start + direction
        captures = board[end] != 0
        board[start] = 0
        board[end] = colour
        if end % SIZE in (0, SIZE - 1) or (captures and not (board == -colour).any()):
            score = float(colour)
        turns += 1
        colour = -colour
    return boards[:turns], to_play[:turns], moves[:turns], turns, illegal.value, board, score


@kernel
def _legal(stones: np.ndarray, to_play: np.ndarray) -> np.ndarray:
    legal = np.zeros((len(stones), 3), np.uint64)
    for i in range(len(stones)):
        own, other = stones[i, 0, 0, 0], stones[i, 0, 1, 0]
        is_white = to_play[i] == WHITE
        if other & (_RANK_1 if is_white else _RANK_8):  # The game is lost.
            continue
        # The cells from which a step forwards stays on the board, and is blocked by nothing.
        one = uint64(1)
        not_own = ~own >> one & ~_RANK_8 if is_white else ~own << one & ~_RANK_1
        not_other = ~other >> one if is_white else ~other << one
        files = uint64(SIZE)
        # A pawn captures only diagonally.
        starts_by_direction = (not_own << files, not_own & not_other, not_own >> files)
        for direction in range(3):
            starts = own & starts_by_direction[direction]
            while starts:
                move = 3 * lowest_bit(starts) + direction
                legal[i, uint64(move >> 6)] |= one << uint64(move & 63)
                starts &= starts - one
    return legal
