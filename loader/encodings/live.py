"""Games in progress → exactly what a feed gives for those positions."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.compiled import kernel
from loader.dataset.layouts import history_bits
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.table import Arrays, Positions
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import Encoder, OutputSpec, checked_device, checked_output
from loader.errors import UsageError, check_int
from loader.games import BLACK, WHITE, Game, rules_of
from loader.games.moves import Moves, as_list, checked_replay, move_numbers, named_game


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
    """The inputs (B, ...) for the position after each of B lists of moves.

    Args:
        games: Each from the start of its game, as numbers or names. Othello's passes are left out.
        size: Of the board. By default 15 for Gomoku and 19 for Go.
        encoding, history, device, dtype, channels_last: As for `Feed`.
    """
    output = checked_output(named_game(game, size), device, dtype, channels_last).resolved()
    encoder = (_bound if isinstance(encoding, Hashable) else _bound.__wrapped__)(encoding, output)
    boards = min(check_int("history", history, 1, HISTORY_LENGTH), encoder.history_length)
    bits, to_play = _positions(games, output.game)
    if not len(bits):
        return encode_moves([[]], game, size, encoding=encoding, device=device, dtype=dtype)[:0]
    if boards < HISTORY_LENGTH:
        bits &= (1 << boards) - 1
    if output.device.type == "cpu":
        return encoder.on_host(bits, to_play)
    return encoder.on_device(*(torch.from_numpy(a).to(output.device) for a in (bits, to_play)))


def legal_moves(
    games: Iterable[Moves],
    game: str = "gomoku",
    size: int | None = None,
    *,
    encoding: AnyEncoding = "planes",
    device: torch.device | str | int = "cpu",
) -> Tensor:
    """bool (B, num_moves): `batch.legal` for the position after each of B lists of moves.

    The arguments are those of `encode_moves`. `encoding` matters only if it turns the board.
    """
    described = named_game(game, size)
    frames = find_encoding(encoding, described).move_frames(described)
    bits, to_play = _positions(games, described)
    legal = rules_of(described).legal(bits, to_play.astype(np.int8))
    for side, frame in zip((BLACK, WHITE), frames, strict=True):
        if (np.diff(frame) != 1).any():
            legal[to_play == side] = legal[to_play == side][:, np.argsort(frame)]
    return torch.from_numpy(legal).to(checked_device(device))


@functools.lru_cache(maxsize=16)
def _bound(encoding: Any, output: OutputSpec) -> Encoder:
    """Kept, with its tables and its recycled memory."""
    return find_encoding(encoding, output.game).bound(output)


def _positions(games: Iterable[Moves], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """uint8 (B, 2, N·N) history bits, and int64 (B,) sides to move."""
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
        earlier = replay.boards[::-1][: HISTORY_LENGTH - 1 - passes]
        boards[number, : 1 + passes] = replay.last_board
        boards[number, 1 + passes :][: len(earlier)] = earlier
    return _bits_of_boards(boards, to_play), to_play


def _from_stones(games: list[list[Any]], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """Where stones stay, the moves are the stored form already, so all games go in one call."""
    count = np.fromiter(map(len, games), np.int64, len(games))
    cells = move_numbers(game, list(itertools.chain.from_iterable(games)))
    if (wrong := _first_illegal(cells, count, game.num_cells)) >= 0:
        checked_replay(game, games[wrong], f"games[{wrong}]")
    depth = np.minimum(count, HISTORY_LENGTH).astype(np.uint8)
    columns: Arrays = {
        "cells": cells.astype(np.uint16),
        "count": count.astype(np.uint16),
        "depth": depth,
    }
    return history_bits(Positions(columns), game), 1 - 2 * (count % 2)


@kernel
def _first_illegal(cells: np.ndarray, count: np.ndarray, area: int) -> int:
    """The first game with a negative or a repeated cell, or −1."""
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
    bits = np.zeros((len(boards), 2, boards.shape[2]), np.uint8)
    for i in range(len(boards)):
        side = np.int8(to_play[i])
        for age in range(boards.shape[1]):
            for cell in range(boards.shape[2]):
                bits[i, 0, cell] |= np.uint8(boards[i, age, cell] == side) << age
                bits[i, 1, cell] |= np.uint8(boards[i, age, cell] == -side) << age
    return bits
