"""Positions and moves as text: Gomoku as the divided dataset spells it, and chess in UCI."""

from collections.abc import Iterable

import numpy as np

from loader.errors import UsageError, check_int
from loader.games import BLACK, WHITE, Chess, rules_of
from loader.games.cells import MAX_SIZE, cell_name, checked_cell, named_cell
from loader.games.moves import Moves, checked_replay, moves_of
from loader.readers.divided.parse import EMPTY_LINE, SIZE
from loader.readers.divided.rows import board_lines, stones_of
from loader.table.schema import HISTORY_LENGTH

Board = list[list[int]]  # [letter][number − 1]: 1 Black, −1 White, 0 empty


def board_str2steps(board: str) -> str:
    """List the stones of a divided row's board, in the order that the dataset's publisher uses.

    The colours alternate from Black, and each colour's stones are sorted by number, then by letter.
    This is NOT the order of play, so do not make a position's history from it.

    Args:
        board: A row of the divided Gomoku dataset, or just its board: 15 numbers with commas.

    Returns:
        The stones' names, joined by "_".

    Example:
        >>> board = loader.steps2board_str("h8_h7_a1_b2")
        >>> loader.board_str2steps(board)
        'a1_b2_h8_h7'
    """
    black, white = _stones(board)
    if len(black) - len(white) not in (0, 1):
        raise UsageError(f"{len(black)} black and {len(white)} white stones cannot alternate.")
    steps = black + white
    steps[::2] = black
    steps[1::2] = white
    return "_".join(map(cell_name, steps))


def steps2board_str(steps: str | Iterable[str | int]) -> str:
    """Write the board after some Gomoku moves as the divided dataset's rows spell it.

    Args:
        steps: Moves on 15×15 that alternate from Black: text such as "h8_h7", or a list of names or
            of cell numbers.

    Returns:
        15 numbers joined by commas, one for each of the board's lines 1 to 15. Each has two bits
        for each letter, with a in the lowest: 01 for Black, 10 for White and 11 for empty.

    Example:
        >>> lines = loader.steps2board_str("a1_b1").split(",")
        >>> f"{int(lines[0]):b}"
        '111111111111111111111111111001'
    """
    lines = [EMPTY_LINE] * SIZE
    for turn, cell in enumerate(_cells(steps, SIZE)):
        letter, number = divmod(cell, SIZE)
        cleared_bit = 0b01 if turn % 2 else 0b10  # From 11, this leaves White's 10 or Black's 01.
        lines[number] ^= cleared_bit << (2 * letter)
    return ",".join(map(str, lines))


def history_from_board(board: str) -> list[Board]:
    """Read a divided row's board as a history for `encode`.

    A row does not say in which order its stones were played, so the history has only one board.

    Args:
        board: A row of the divided Gomoku dataset, or just its board: 15 numbers with commas.

    Returns:
        A list of one 15×15 board, as nested lists indexed by [letter][number − 1], with 1 for
        Black, −1 for White and 0 for empty.

    Example:
        >>> (board,) = loader.history_from_board(loader.steps2board_str("h8_h7"))
        >>> board[7][7], board[7][6]
        (1, -1)
    """
    cells = np.zeros(SIZE * SIZE, np.int8)
    black, white = _stones(board)
    cells[black] = BLACK
    cells[white] = WHITE
    return [cells.reshape(SIZE, SIZE).tolist()]


def history_from_moves(moves: str | Iterable[str | int], board_size: int = SIZE) -> list[Board]:
    """Play Gomoku moves, and return the last boards as a history for `encode`.

    It applies no captures or flips. For the other games, use `encode_moves`.

    Args:
        moves: In the order of play, Black's first: text such as "h8_h7", or a list of names or of
            cell numbers. After an even number of moves, Black is to play.
        board_size: N, up to 26.

    Returns:
        Up to eight N×N boards, newest first. Each is nested lists indexed by [letter][number − 1],
        with 1 for Black, −1 for White and 0 for empty.

    Example:
        >>> loader.history_from_moves("a1_b2", board_size=2)
        [[[1, 0], [0, -1]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]]
    """
    cells = np.zeros(check_int("board_size", board_size, 1, MAX_SIZE) ** 2, np.int8)
    history = [cells.copy()]
    for turn, cell in enumerate(_cells(moves, board_size)):
        cells[cell] = WHITE if turn % 2 else BLACK
        history = [cells.copy(), *history[: HISTORY_LENGTH - 1]]
    return [board.reshape(board_size, board_size).tolist() for board in history]


def uci_move(move: int, played: Moves) -> str:
    """Turn the number of a chess move, such as a network's choice, into UCI.

    The game is needed because one number can mean e1h1 for a rook, e1g1 for White's king, and e8g8
    for Black's. A move that is not legal raises a `UsageError`.

    Args:
        move: From 0 to 1857, as in `batch.move`. It may be a tensor with one value.
        played: The game so far, as `encode_moves` takes it: moves in SAN or UCI, or as numbers,
            with a FEN first if it has a start of its own.

    Returns:
        The move as engines write it, such as "e7e5", "e1g1" or "a7a8n".

    Example:
        >>> loader.uci_move(207, []), loader.uci_move(207, ["e4"])
        ('a2a4', 'a7a5')
    """
    game = Chess.describe(8)
    replay = checked_replay(game, [*moves_of(game, played, "played"), move], "[*played, move]")
    if not replay.played:
        raise UsageError(f"move must be the number of a move, not {move!r:.60}.")
    return rules_of(game).move_name(replay.moves[-1], replay.to_play[-1], replay.boards[-1])


def _stones(board: str) -> tuple[list[int], list[int]]:
    """Return the cells of Black's stones and of White's, from a row or its board."""
    if not isinstance(board, str):
        raise UsageError(f"board must be a row's text, not a {type(board).__name__}.")
    without_label = board.partition(":")[0]
    fields = [field.strip() for field in without_label.split(",")]
    try:
        return stones_of(board_lines(fields))
    except UsageError as error:
        raise UsageError(f"This is not a board of 15 numbers and commas: {error}.") from None


def _cells(moves: str | Iterable[str | int], size: int) -> list[int]:
    """Return the moves as cell numbers. Raises if one is off the board, or is played twice."""
    if not isinstance(moves, Iterable):
        raise UsageError(f'moves must be text such as "h8_h7", or a list, not {moves!r}.')
    listed = moves.replace("_", " ").split() if isinstance(moves, str) else list(moves)
    cells: dict[int, None] = {}  # a set that keeps its order
    for move in listed:
        cell = named_cell(move, size) if isinstance(move, str) else checked_cell(move, size)
        if cell in cells:
            raise UsageError(f"Move {cell_name(cell, size)} is played twice.")
        cells[cell] = None
    return list(cells)
