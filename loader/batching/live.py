"""The inputs and legal moves of games in progress, exactly as a feed gives them."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batching.encoder import Encoder, shared_encoder
from loader.batching.options import Options
from loader.compiled import kernel
from loader.encodings import AnyEncoding
from loader.encodings.base import Tensors
from loader.errors import UsageError
from loader.games import Game, rules_of
from loader.games.moves import (
    Moves,
    as_list,
    checked_replay,
    checked_variant,
    move_numbers,
    named_game,
)
from loader.games.rules import Columns
from loader.table.given import finite_numbers, in_usual_dtype
from loader.table.layouts import bits_of_boards, history_bits, stone_bits_of
from loader.table.positions import Arrays, Positions
from loader.table.schema import FLAG, HISTORY_LENGTH, served_dtype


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
    pad_to: int | None = None,
    extras: Mapping[str, Any] | None = None,
) -> Tensor:
    """Encode the present position of each of B games, exactly as a feed would.

    Args:
        games: For each game, the list of its moves from the start, as numbers or as names such as
            "h8". Leave out Othello's passes. Chess takes SAN or UCI, and a FEN may come first. An
            illegal move raises a `UsageError`.
        game: "gomoku", "go", "othello", "breakthrough" or "chess".
        size: The board's size. By default 15 for Gomoku, 19 for Go and 8 for the others.
        encoding: The name of a built-in encoding, such an encoding with options, or an `Encoding`.
        history: How many boards to show, from 1 to 8. The planes of older boards are zero.
        device: Where the inputs are made.
        dtype: The dtype of the planes: float32, float16, bfloat16, uint8 or bool.
        channels_last: Give the planes in torch's `channels_last` memory format.
        pad_to: Lay each board at [0, 0] of a frame of so many cells each way, as `Feed` does.
            Numbers in `games` are then the frame's, as in `batch.move`, and so is the pass.
        extras: What the encoding `needs`, by name: one number for all games, or an array (B, ...)
            as a batch would have it, with any padding.

    Returns:
        The inputs, (B, ...). With the default encoding they are (B, 17, N, N).

    Example:
        >>> loader.encode_moves([["c3", "pass"], []], game="go", size=9).shape
        torch.Size([2, 17, 9, 9])
    """
    described = _with_rules(game, size)
    options = Options(
        encoding=encoding,
        history=history,
        device=device,
        dtype=dtype,
        channels_last=channels_last,
        pad_to=pad_to,
    )
    encoder = shared_encoder(options, described)
    bits, columns = _positions(games, described, encoder.game if options.pad_to else None)
    needed = needed_by(encoder, torch.from_numpy(columns["to_play"]), extras, columns)
    return encoder.inputs(bits, columns["to_play"], needed)


def legal_moves(
    games: Iterable[Moves],
    game: str = "gomoku",
    size: int | None = None,
    *,
    encoding: AnyEncoding = "planes",
    device: torch.device | str | int = "cpu",
    rule: str | None = None,
    pad_to: int | None = None,
) -> Tensor:
    """Find the legal moves in the present position of each of B games.

    They are those of `batch.legal`, except that a batch also allows its own label and policy.

    Args:
        games: For each game, the list of its moves from the start, as numbers or as names such as
            "h8". Leave out Othello's passes. Chess takes SAN or UCI, and a FEN may come first. An
            illegal move raises a `UsageError`.
        game: "gomoku", "go", "othello", "breakthrough" or "chess".
        size: The board's size. By default 15 for Gomoku, 19 for Go and 8 for the others.
        encoding: The encoding of the model's inputs. It matters only if it turns the board for one
            side, as `breakthrough-perspective` does. The moves are then numbered on that board.
        device: Where to put the result.
        rule: "renju" also rules out Black's forbidden points in Gomoku.
        pad_to: Number the moves in a frame of so many cells each way, as `Feed` does. That holds
            for the numbers in `games` too, and for the pass.

    Returns:
        bool (B, num_moves).

    Example:
        >>> (legal,) = loader.legal_moves([[]], game="othello")
        >>> [loader.cell_name(move, 8) for move in legal.nonzero().flatten()]
        ['c4', 'd3', 'e6', 'f5']
    """
    described = _with_rules(game, size)
    options = Options(encoding=encoding, device=device, pad_to=pad_to)
    encoder = shared_encoder(options, described)
    bits, columns = _positions(games, described, encoder.game if options.pad_to else None)
    rules, to_play = rules_of(described), columns["to_play"].astype(np.int8)
    stones = stone_bits_of(bits, rules.boards_for_legal)
    if rule is None:
        words = rules.legal(stones, to_play, columns)
    else:
        words = rules.legal_under(checked_variant(described, "rule", rule), stones, to_play)
    return encoder.legal(words.view(np.uint8), columns["to_play"])


def _with_rules(game: str, size: int | None) -> Game:
    described = named_game(game, size)
    if not described.has_rules:
        raise UsageError(
            f"The rules of {described} are your own, so its moves cannot be played here. Give the "
            "boards to loader.encode_batch(history, to_play, game=spec)."
        )
    return described


def needed_by(
    encoder: Encoder,
    to_play: Tensor,
    extras: Mapping[str, Any] | None,
    columns: Arrays | None = None,
) -> Tensors:
    """What the encoding needs, on the device of int64 (B,) `to_play`.

    It comes from the user's `extras`, or else from the `columns` that the rules gave.
    """
    if extras is not None and not isinstance(extras, Mapping):
        raise UsageError(f"extras must be a dict by name, not {extras!r:.60}.")
    count, given, needed = len(to_play), extras or {}, {}
    bound = encoder.bound(torch.device("cpu"))
    for name in bound.needs:
        if name in given:
            values = _given_extra(encoder.game, name, given[name])
        elif name == "to_play":
            values = to_play
        elif columns and name in columns:
            values = _as_served(name, columns[name])
        elif name == "board_number":
            values = torch.zeros_like(to_play)
        elif name == "on_board":
            values = torch.from_numpy(bound.output.on_board().repeat(count, axis=0))
        elif name.startswith(FLAG) and name.removeprefix(FLAG) in given:
            values = torch.ones_like(to_play, dtype=torch.bool)
        else:
            raise UsageError(f"The encoding needs {name!r}. Give extras={{{name!r}: ...}}.")
        if not values.ndim:
            values = values.repeat(count)
        if len(values) != count:
            raise UsageError(f"extras[{name!r}] has {len(values):,} values for {count:,} games.")
        needed[name] = values.to(to_play.device)
    return needed


def _given_extra(game: Game, name: str, given: Any) -> Tensor:
    """In a batch's dtype. One on a device is not checked, since the host would have to wait."""
    if isinstance(given, Tensor) and not given.is_cpu:
        kind = "float32" if given.is_floating_point() else str(given.dtype).removeprefix("torch.")
        stored = game.unknown_extras[name].dtype.name if name in game.unknown_extras else kind
        return given.to(getattr(torch, served_dtype(name, stored).name))
    values = finite_numbers(f"extras[{name!r}]", given)
    if name in game.unknown_extras:
        values = in_usual_dtype(game, f"extras[{name!r}]", name, values)
    return _as_served(name, values)


def _as_served(name: str, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(served_dtype(name, values.dtype.name)))


def _positions(games: Iterable[Moves], game: Game, frame: Game | None) -> tuple[np.ndarray, Arrays]:
    """Replay the games. Return history bits, and (B,) columns: `to_play` and `Replay.columns`.

    Moves that are numbers are those of `frame`, if there is one. The bits are not padded to it.
    """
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
        return _from_stones(listed, game, frame)

    rules = rules_of(game)
    boards = np.zeros((len(listed), HISTORY_LENGTH, game.num_cells), np.int8)
    to_play = np.empty(len(listed), np.int64)
    columns = {
        name: np.empty(len(listed), values.dtype) for name, values in _first_columns(game).items()
    }
    for number, moves in enumerate(listed):
        replay = checked_replay(game, moves, f"games[{number}]", frame)
        to_play[number], passes = rules.next_turn(replay)
        present = 1 + passes  # Each forced pass repeats the present board in the history.
        earlier = replay.boards[::-1][: HISTORY_LENGTH - present]
        boards[number, :present] = replay.last_board
        boards[number, present : present + len(earlier)] = earlier
        for name, values in (replay.columns or {}).items():
            columns[name][number] = values[-1]
    return bits_of_boards(boards, to_play, game.piece_kinds), columns | {"to_play": to_play}


@functools.cache
def _first_columns(game: Game) -> Columns:
    """`Replay.columns` before the first move."""
    return checked_replay(game, [], "games").columns or {}


def _from_stones(
    games: list[list[Any]], game: Game, frame: Game | None
) -> tuple[np.ndarray, Arrays]:
    """Do what `_positions` does, for a game in which stones stay where they are put.

    A list of moves is already such a game's stored form, so no game has to be replayed.
    """
    count = np.fromiter(map(len, games), np.int64, len(games))
    cells = move_numbers(game, list(itertools.chain.from_iterable(games)), frame)
    wrong = _first_illegal(cells, count, game.num_cells)
    if wrong >= 0:  # Replaying that game raises the error that names the move.
        checked_replay(game, games[wrong], f"games[{wrong}]", frame)
    depth = np.minimum(count, HISTORY_LENGTH).astype(np.uint8)
    to_play = 1 - 2 * (count % 2)  # Black (1) after an even number of moves, else White (−1)
    columns: Arrays = {
        "to_play": to_play,
        "cells": cells.astype(np.uint16),
        "count": count.astype(np.uint16),
        "depth": depth,
    }
    return history_bits(Positions(columns), game), {"to_play": to_play}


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
