"""One synthetic file: an opening, and the depth-first dump of a tree of play that follows it."""

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.hashing import keyed_hash
from loader.synthetic import player
from loader.synthetic.player import BLACK, CELLS, SIZE, WHITE

_ROW_BYTES = 169  # at most: 15 numbers of ten digits, a separator after each, a label and a newline
_MAX_LEVELS = 4


@kernel
def play_opening(stones: int, key: uint64, worth: np.ndarray) -> np.ndarray:
    """Play an opening of up to `stones` moves that starts on h8, and return it as int64 cells.

    `player` chooses the moves, except that White's last, and about a third of White's others that
    are not urgent, are random cells near a stone. The opening ends early rather than be won.
    """
    board, lines = np.zeros(CELLS, np.uint8), player.empty_lines()
    moves = np.empty(stones, np.int64)
    for turn in range(stones):
        side, chance = turn % 2, np.int64(keyed_hash(turn, key) >> uint64(1))
        move, value = player.best_move(board, lines, worth[side])
        if turn == 0:
            move = CELLS // 2
        elif value >= 2 * player.FOUR and side == 0:  # Black is about to win.
            return moves[:turn]
        elif value >= player.FIVE:  # White could win, so Black's last move is dropped too.
            return moves[: turn - 1]
        elif turn == stones - 1 or (side == 1 and value < player.FOUR and chance % 3 == 0):
            near = player.nearby_cells(board)
            move = near[chance // 3 % len(near)]
        moves[turn] = move
        player.toggle(board, lines, move, BLACK + side)
    return moves


@kernel
def dump_tree(opening: np.ndarray, rows: int, key: uint64, worth: np.ndarray) -> np.ndarray:
    """Return a file's text as uint8, with at most `rows` rows in depth-first order.

    A row is a board with Black to move, and its label is the player's move. A row that branches has
    a child for each reply of White's that is near a stone and does not win. `spare` counts the rows
    that may still be added, and `labels` and `replies` hold the moves on each level of the path.
    """
    board, lines = np.zeros(CELLS, np.uint8), player.empty_lines()
    for turn, move in enumerate(opening):
        player.toggle(board, lines, move, BLACK + turn % 2)
    text = np.empty(rows * _ROW_BYTES, np.uint8)
    labels, replies = np.empty(_MAX_LEVELS, np.int64), np.empty((_MAX_LEVELS, CELLS), np.int64)
    left = np.empty(_MAX_LEVELS, np.int64)  # replies still to visit on each level of the path
    end, level, spare = 0, -1, rows - 1
    while True:
        label, value = player.best_move(board, lines, worth[0])
        end = _write_row(text, end, board, label)
        # Deeper rows branch less often, which spreads the rows over the tree.
        chosen = level <= 0 or keyed_hash(end, key) % uint64(12 * level) == 0
        if chosen and spare and value < player.FIVE and level + 1 < _MAX_LEVELS:
            player.toggle(board, lines, label, BLACK)
            near, count = player.nearby_cells(board), 0
            for cell in near:
                if not player.makes_five(lines, worth[1], cell):
                    replies[level + 1, count] = cell
                    count += 1
            if 0 < count <= spare:
                spare -= count
                level += 1
                labels[level], left[level] = label, count - 1
                player.toggle(board, lines, replies[level, left[level]], WHITE)
                continue
            player.toggle(board, lines, label, BLACK)
        while level >= 0:  # On to the next sibling, or that of an ancestor.
            player.toggle(board, lines, replies[level, left[level]], WHITE)
            if left[level]:
                left[level] -= 1
                player.toggle(board, lines, replies[level, left[level]], WHITE)
                break
            player.toggle(board, lines, labels[level], BLACK)
            level -= 1
        if level < 0:
            return text[:end]


@kernel
def _write_row(text: np.ndarray, end: int, board: np.ndarray, label: int) -> int:
    """Write a row at `text[end:]`, and return the new end.

    Each line of the board is one number, with two bits for each cell and 3 for an empty one.
    """
    for y in range(SIZE):
        line = 0
        for x in range(SIZE):
            line |= (board[x * SIZE + y] or 3) << 2 * x
        end = _write_number(text, end, line)
        text[end] = ord(",") if y < SIZE - 1 else ord(":")
        end += 1
    text[end] = ord("a") + label // SIZE
    end = _write_number(text, end + 1, label % SIZE + 1)
    text[end] = ord("\n")
    return end + 1


@kernel
def _write_number(text: np.ndarray, end: int, number: int) -> int:
    """Write a label's number, from 1 to 15, or a board's line, which has nine or ten digits."""
    if number >= 10**9:
        digits = 10
    elif number > SIZE:
        digits = 9
    else:
        digits = 2 if number > 9 else 1
    for place in range(end + digits - 1, end - 1, -1):
        text[place] = ord("0") + number % 10
        number //= 10
    return end + digits
