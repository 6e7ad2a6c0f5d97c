"""The inputs that a Breakthrough move turns on and off, for engines that update a network."""

from typing import Any

import numpy as np

from loader.encodings import find_encoding
from loader.encodings.breakthrough_attacks import BreakthroughAttacks
from loader.encodings.breakthrough_perspective import BreakthroughPerspective
from loader.errors import UsageError, one_of, whole_number
from loader.games import BLACK, WHITE, Breakthrough
from loader.games.breakthrough import is_legal

_GAME = Breakthrough(8)


def breakthrough_changes(
    board: Any,
    to_play: int,
    move: int,
    encoding: str | BreakthroughAttacks | BreakthroughPerspective = "breakthrough-perspective",
) -> dict[int, tuple[list[int], list[int]]]:
    """{1: (on, off), -1: (on, off)}: what changes in Black's view, and in White's.

    A side's view is the encoding with that side to move. An engine keeps a sum for each.

    Args:
        board: (8, 8), before the move: 1 Black, −1 White, 0 empty.
        to_play: Who moves, 1 or −1.
        move: Its index on that board, not turned for Black.
    """
    inputs = find_encoding(encoding, _GAME)
    if not isinstance(inputs, BreakthroughAttacks | BreakthroughPerspective):
        raise UsageError(f"encoding must be one of Breakthrough's own, not {encoding!r}.")
    one_of("to_play", to_play, (BLACK, WHITE))
    cells = np.asarray(board)
    if cells.shape != (8, 8) or not np.isin(cells, (BLACK, WHITE, 0)).all():
        raise UsageError("board must be (8, 8), and hold only 1 (Black), -1 (White) and 0.")
    cells = cells.astype(np.int8).ravel()
    start, end = _GAME.move_cells(whole_number("move", move, 0, _GAME.num_moves - 1), int(to_play))
    if not (0 <= end < 64 and is_legal(cells, int(to_play), start, end)):
        raise UsageError(f"Move {move} is not one that a pawn of the side to move can make.")

    before, after = cells.tolist(), cells.tolist()
    after[start], after[end] = 0, int(to_play)
    # Attacks change on the diagonal neighbours of the two cells, and nowhere else.
    touched = {c + step for c in (start, end) for step in (-9, -7, 0, 7, 9)} & set(range(64))
    changes = {}
    for view in (BLACK, WHITE):
        old, new = (
            {i for cell in touched for i in inputs.inputs_at(position, view, cell)}
            for position in (before, after)
        )
        changes[view] = sorted(new - old), sorted(old - new)
    return changes
