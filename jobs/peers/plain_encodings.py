"""The Othello and Breakthrough encodings in plain Python, one position at a time.

They share no code with `loader`. The tests hold the fast ones equal to them, and `jobs.bench_games`
times both. A board is board[letter][number − 1], with 1 for Black and −1 for White.
"""

import functools
import itertools

Board = list[list[int]]
Cell = tuple[int, int]

CELLS = list(itertools.product(range(8), repeat=2))
AXES = [(0, 1), (1, 0), (1, 1), (1, -1)]
DIRECTIONS = AXES + [(-a, -b) for a, b in AXES]
PATTERNS = [
    *([(x, row) for x in range(8)] for row in (1, 2, 3)),
    *([(x, length - 1 - x) for x in range(length)] for length in (4, 5, 6, 7, 8)),
    [(1, 1), *((x, 0) for x in range(8)), (6, 1)],
    [(x, y) for y in range(3) for x in range(3)],
    [(x, y) for y in range(2) for x in range(5)],
]


def inside(x: int, y: int) -> bool:
    return 0 <= x < 8 and 0 <= y < 8


def image(cell: Cell, symmetry: int) -> Cell:
    x, y = cell[::-1] if symmetry & 4 else cell
    return (7 - x if symmetry & 1 else x), (7 - y if symmetry & 2 else y)


@functools.cache
def pattern_instances() -> list[tuple[list[Cell], list[int]]]:
    """Each instance's cells, and its pattern's entry for each configuration."""
    instances: list[tuple[list[Cell], list[int]]] = []
    used = 0
    for pattern in PATTERNS:
        images = [[image(cell, symmetry) for cell in pattern] for symmetry in range(8)]
        mirrors = [cells for cells in images if set(cells) == set(pattern)]
        entries: list[int] = []
        for number in range(3 ** len(pattern)):
            digit = {cell: number // 3**place % 3 for place, cell in enumerate(pattern)}
            least = min(sum(digit[c] * 3**place for place, c in enumerate(m)) for m in mirrors)
            if least < number:  # A mirror image already has an entry.
                entries.append(entries[least])
            else:
                entries.append(used)
                used += 1
        for cells in images:
            if all(set(cells) != set(other) for other, _ in instances):
                instances.append((cells, entries))
    return instances


def othello_patterns(board: Board, to_play: int) -> list[int]:
    digit, indices = {0: 0, to_play: 1, -to_play: 2}, []
    for cells, entries in pattern_instances():
        number = 0
        for x, y in reversed(cells):
            number = 3 * number + digit[board[x][y]]
        indices.append(entries[number])
    return indices


def othello_features(board: Board, to_play: int) -> list[int]:
    empty = [(x, y) for x, y in CELLS if not board[x][y]]

    def ray(x: int, y: int, a: int, b: int) -> list[int]:
        return [board[x + k * a][y + k * b] for k in range(1, 8) if inside(x + k * a, y + k * b)]

    def flips(line: list[int], side: int) -> bool:
        run = len(list(itertools.takewhile(lambda disc: disc == -side, line)))
        return run > 0 and line[run : run + 1] == [side]

    def mobility(side: int) -> int:
        return sum(any(flips(ray(*cell, *step), side) for step in DIRECTIONS) for cell in empty)

    def potential(side: int) -> int:
        return sum(any(ray(*cell, *step)[:1] == [-side] for step in DIRECTIONS) for cell in empty)

    def stable(side: int) -> int:
        found: set[Cell] = set()

        def held(x: int, y: int, a: int, b: int) -> bool:
            beside = any(not inside(*c) or c in found for c in ((x + a, y + b), (x - a, y - b)))
            return beside or 0 not in ray(x, y, a, b) + ray(x, y, -a, -b)

        discs = {(x, y) for x, y in CELLS if board[x][y] == side}
        while more := {c for c in discs - found if all(held(*c, *axis) for axis in AXES)}:
            found |= more
        return len(found)

    counts = [
        count(side) for count in (mobility, potential, stable) for side in (to_play, -to_play)
    ]
    return [*counts, len(empty) % 2]


def breakthrough_attacks(board: Board, to_play: int) -> list[int]:
    indices = []
    for x, y in CELLS:
        code = {0: 0, -1: 1, 1: 2}[board[x][y]] + (12 if to_play == 1 else 0)
        for colour, rank, worth in ((-1, y - 1, 3), (1, y + 1, 6)):
            if any(inside(f, rank) and board[f][rank] == colour for f in (x - 1, x + 1)):
                code += worth
        indices.append((8 * x + y) * 24 + code)
    return indices


def breakthrough_perspective(board: Board, to_play: int, num_inputs: int = 104) -> list[int]:
    if to_play == 1:
        board = [[-pawn for pawn in reversed(file)] for file in reversed(board)]
    ranks = {128: (range(8), range(8)), 112: (range(7), range(1, 8)), 104: (range(6), range(1, 8))}
    active = [
        board[x][y] == colour
        for colour, shown in zip((-1, 1), ranks[num_inputs], strict=True)
        for x in range(8)
        for y in shown
    ]
    indices = [number for number, on in enumerate(active) if on]
    return indices + [-1] * (32 - len(indices))
