"""Plain Python that shares no code with the product. Tests hold the fast paths equal to it."""

import numpy as np


def cell(name, size=15):
    return (ord(name[0]) - ord("a")) * size + int(name[1:]) - 1


def name(cell, size=15):
    return f"{chr(ord('a') + cell // size)}{cell % size + 1}"


def decode(row):
    """Black's cells, White's cells and the label of a row."""
    board, label = row.strip().split(":")
    stones = {1: set(), 2: set(), 3: set()}
    for y, line in enumerate(board.split(",")):
        for x in range(15):
            stones[int(line) >> 2 * x & 3].add(x * 15 + y)
    return stones[1], stones[2], cell(label)


def row(moves, label):
    lines = [2**30 - 1] * 15
    for turn, move in enumerate(moves):
        lines[move % 15] -= (2 if turn % 2 == 0 else 1) << 2 * (move // 15)
    return f"{','.join(map(str, lines))}:{name(label)}"


def tree(file):
    """(moves, label) for each row of a whole data file."""
    moves = [cell(move) for move in file.name.split(".")[0].split("_")]
    rows = []
    for number, line in enumerate(file.read_text().splitlines()):
        black, white, label = decode(line)
        if number:
            moves = moves[: 2 * len(black) - 2]
            (new_black,), (new_white,) = black - set(moves), white - set(moves)
            moves = [*moves, new_black, new_white]
        assert (set(moves[::2]), set(moves[1::2])) == (black, white)
        rows.append((tuple(moves), label))
    return rows


def history(moves, size=15, known=8):
    """int8 (8, N, N), newest first, with zeros for the boards that are not known."""
    boards = np.zeros((8, size * size), np.int8)
    for age in range(min(known, len(moves))):
        for turn, move in enumerate(moves[: len(moves) - age]):
            boards[age, move] = -1 if turn % 2 else 1
    return boards.reshape(8, size, size)


def planes(boards, to_play):
    size = len(boards[0])
    result = np.zeros((17, size, size), np.float32)
    for age, board in enumerate(boards[:8]):
        for x in range(size):
            for y in range(size):
                if board[x][y]:
                    result[2 * age + (board[x][y] != to_play), x, y] = 1
    result[16] = to_play == 1
    return result


def images(array):
    """The eight symmetric images of the last two axes."""
    turned = [np.rot90(array, turns, axes=(-2, -1)) for turns in range(4)]
    return turned + [np.flip(image, axis=-1) for image in turned]


def move_images(move, size=15):
    if move == size * size:
        return [move] * 8
    marked = np.arange(size * size).reshape(size, size) == move
    return [int(image.argmax()) for image in images(marked)]
