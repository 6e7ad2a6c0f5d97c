"""A fixed Gomoku player to measure against. It counts stones in lines, and looks no move ahead.

Any change to how it plays makes its results incomparable with those in earlier curves.
"""

import numpy as np

from jobs.training.lines import lines_of_five

# What a line of five cells is worth, by how many stones it has if they are all of one colour.
_WORTH = np.array([1, 4, 16, 64, 256])
_NOISE = 0.5  # Each cell's score is raised or lowered by up to this share, so that games differ.


def choose_move(moves: list[int], size: int, random: np.random.Generator) -> int:
    """Complete a five, or else block one, or else take the cell whose lines are worth most."""
    own, other = np.zeros(size * size, bool), np.zeros(size * size, bool)
    own[moves[len(moves) % 2 :: 2]] = True
    other[moves[1 - len(moves) % 2 :: 2]] = True
    empty = ~(own | other)

    lines = lines_of_five(size)
    scores = np.zeros(size * size)
    for stones, blockers in ((own, other), (other, own)):
        open_lines = lines[~blockers[lines].any(axis=1)]
        counts = stones[open_lines].sum(axis=1)
        fours = open_lines[counts == 4]
        if len(fours):
            return int(random.choice(fours[empty[fours]]))
        np.add.at(scores, open_lines, _WORTH[counts][:, None])

    scores *= random.uniform(1 - _NOISE, 1 + _NOISE, size * size)
    return int(np.where(empty, scores, -1).argmax())
