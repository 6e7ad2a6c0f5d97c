"""The inputs and legal moves of games in progress, exactly as a feed gives them."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.compiled import kernel
from loader.dataset.layouts import history_bits, stone_bits_of
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.table import Arrays, Positions
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import BackendEncoding, OutputSpec, checked_device, checked_output
from loader.encodings.custom import Custom
from loader.errors import UsageError, check_int
from loader.games import BLACK, WHITE, Game, rules_of
from loader.games.moves import Moves, as_list, checked_replay, move_numbers, named_game

# For so few, one copy of the finished inputs is quicker than launching a device's kernels.
_FEW_GAMES = 16


def encode_moves(
    games: Iterable[Moves],
    game: str = "gomoku",
    size: int | None = None,
    *,
    encoding: AnyEncoding = "planes",
    history: int = HISTORY_LENGTH,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Tensor:
    """Encode the present position of each of B games, exactly as a feed would.

    Args:
        games: For each game, the list of its moves from the start, as numbers or as names such as
            "h8". Leave out Othello's passes. An illegal move raises a `UsageError`.
        game: "gomoku", "go", "othello" or "breakthrough".
        size: The board's size. By default 15 for Gomoku, 19 for Go and 8 for the others.
        encoding: The name of a built-in encoding, such an encoding with options, or an `Encoding`.
        history: How many boards to show, from 1 to 8. The planes of older boards are zero.
        device: Where the inputs are made.
        dtype: The dtype of the planes: float32, float16, bfloat16, uint8 or bool.
        channels_last: Give the planes in torch's `channels_last` memory format.

    Returns:
        The inputs, (B, ...). With the default encoding they are (B, 17, N, N).

    Example:
        >>> loader.encode_moves([["c3", "pass"], []], game="go", size=9).shape
        torch.Size([2, 17, 9, 9])
    """
    output = checked_output(named_game(game, size), device, dtype, channels_last).resolved()
    bind = _bind_cached if isinstance(encoding, Hashable) else _bind
    bound = bind(encoding, output)
    boards = min(check_int("history", history, 1, HISTORY_LENGTH), bound.history_length)
    bits, to_play = _positions(games, output.game)
    if not len(bits):  # Encoding one empty game gives the shape and the dtype.
        return encode_moves([[]], game, size, encoding=encoding, device=device, dtype=dtype)[:0]
    if boards < HISTORY_LENGTH:
        bits &= (1 << boards) - 1
    if output.device.type == "cpu":
        return bound.on_host(bits, to_play)
    if len(bits) <= _FEW_GAMES and not isinstance(bound, Custom):  # A user's code runs on `device`.
        on_cpu = bind(encoding, replace(output, device=torch.device("cpu")))
        return on_cpu.on_host(bits, to_play).to(output.device)
    return bound.on_device(
        torch.from_numpy(bits).to(output.device), torch.from_numpy(to_play).to(output.device)
    )


def legal_moves(
    games: Iterable[Moves],
    game: str = "gomoku",
    size: int | None = None,
    *,
    encoding: AnyEncoding = "planes",
    device: torch.device | str | int = "cpu",
) -> Tensor:
    """Find the legal moves in the present position of each of B games, as `batch.legal` has them.

    Args:
        games: For each game, the list of its moves from the start, as numbers or as names such as
            "h8". Leave out Othello's passes. An illegal move raises a `UsageError`.
        game: "gomoku", "go", "othello" or "breakthrough".
        size: The board's size. By default 15 for Gomoku, 19 for Go and 8 for the others.
        encoding: The encoding of the model's inputs. It matters only if it turns the board for one
            side, as `breakthrough-perspective` does. The moves are then numbered on that board.
        device: Where to put the result.

    Returns:
        bool (B, num_moves).

    Example:
        >>> (legal,) = loader.legal_moves([[]], game="othello")
        >>> [loader.cell_name(move, 8) for move in legal.nonzero().flatten()]
        ['c4', 'd3', 'e6', 'f5']
    """
    described = named_game(game, size)
    frames = find_encoding(encoding, described).move_frames(described)
    bits, to_play = _positions(games, described)
    rules = rules_of(described)
    words = rules.legal(stone_bits_of(bits, rules.boards_for_legal), to_play.astype(np.int8))
    legal = np.unpackbits(words.view(np.uint8), 1, described.num_moves, "little").view(np.bool_)
    for side, frame in zip((BLACK, WHITE), frames, strict=True):
        is_renumbered = (np.diff(frame) != 1).any()
        if is_renumbered:
            legal[to_play == side] = legal[to_play == side][:, np.argsort(frame)]
    return torch.from_numpy(legal).to(checked_device(device))


def _bind(encoding: Any, output: OutputSpec) -> BackendEncoding:
    return find_encoding(encoding, output.game).bound(output)


# A search encodes again and again, and should reuse the encoding's tables and buffers.
_bind_cached = functools.lru_cache(maxsize=16)(_bind)


def _positions(games: Iterable[Moves], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """Replay the games. Return uint8 (B, 2, N·N) history bits and int64 (B,) sides to move."""
    listed: list[Any] = [games] if isinstance(games, str) else as_list(games, "games")
    for number, moves in enumerate(listed):
        if type(moves) is not list:
            if isinstance(moves, str) or not isinstance(moves, Iterable):
                raise UsageError(
                    f"games[{number}] is {moves!r:.40}, but must be a list of moves. "
                    "For a single game, pass [moves]."
                )
            listed[number] = as_list(moves, f"games[{number}]")
    if game.layout == "moves":
        return _from_stones(listed, game)

    rules = rules_of(game)
    boards = np.zeros((len(listed), HISTORY_LENGTH, game.num_cells), np.int8)
    to_play = np.empty(len(listed), np.int64)
    for number, moves in enumerate(listed):
        replay = checked_replay(game, moves, f"games[{number}]")
        to_play[number], passes = rules.next_turn(replay)
        present = 1 + passes  # Each forced pass repeats the present board in the history.
        earlier = replay.boards[::-1][: HISTORY_LENGTH - present]
        boards[number, :present] = replay.last_board
        boards[number, present : present + len(earlier)] = earlier
    return _bits_of_boards(boards, to_play), to_play


def _from_stones(games: list[list[Any]], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """Do what `_positions` does, for a game in which stones stay where they are put.

    A list of moves is already such a game's stored form, so no game has to be replayed.
    """
    count = np.fromiter(map(len, games), np.int64, len(games))
    cells = move_numbers(game, list(itertools.chain.from_iterable(games)))
    wrong = _first_illegal(cells, count, game.num_cells)
    if wrong >= 0:  # Replaying that game raises the error that names the move.
        checked_replay(game, games[wrong], f"games[{wrong}]")
    depth = np.minimum(count, HISTORY_LENGTH).astype(np.uint8)
    columns: Arrays = {
        "cells": cells.astype(np.uint16),
        "count": count.astype(np.uint16),
        "depth": depth,
    }
    to_play = 1 - 2 * (count % 2)  # Black (1) after an even number of moves, else White (−1)
    return history_bits(Positions(columns), game), to_play


@kernel
def _first_illegal(cells: np.ndarray, count: np.ndarray, area: int) -> int:
    """Return the number of the first game with a negative or a repeated cell, or −1 if none has.

    `cells` is all games' moves, one game after another, and `count` says how many each has.
    """
    last_played_in, end = np.full(area, -1), 0
    for game in range(len(count)):
        for cell in cells[end : end + count[game]]:
            if cell < 0 or last_played_in[cell] == game:
                return game
            last_played_in[cell] = game
        end += count[game]
    return -1


@kernel
def _bits_of_boards(boards: np.ndarray, to_play: np.ndarray) -> np.ndarray:
    """Turn int8 (B, 8, N·N) boards, newest first, into uint8 (B, 2, N·N) history bits."""
    bits = np.zeros((len(boards), 2, boards.shape[2]), np.uint8)
    for i in range(len(boards)):
        side = np.int8(to_play[i])
        for age in range(boards.shape[1]):
            for cell in range(boards.shape[2]):
                bits[i, 0, cell] |= np.uint8(boards[i, age, cell] == side) << age
                bits[i, 1, cell] |= np.uint8(boards[i, age, cell] == -side) << age
    return bits
