"""`encode` and `encode_batch`: the planes of positions that are given as whole boards."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batching.encoder import Encoder, shared_encoder
from loader.batching.live import needed_by
from loader.batching.options import Options
from loader.encodings import AnyEncoding
from loader.encodings.base import Tensors
from loader.errors import UsageError
from loader.games import BLACK, WHITE, Game
from loader.games.moves import named_game
from loader.games.spec import GameSpec
from loader.table.layouts import bits_of_boards
from loader.table.schema import HISTORY_LENGTH

_MOST_LAYER_CELLS = np.iinfo(np.int16).max  # `Orientations` number the cells as int16.


def encode(
    history: Sequence[Any] | Tensor | np.ndarray,
    to_play: int,
    *,
    game: GameSpec | str | None = None,
) -> Tensor:
    """Encode one position as the 17 planes [X0, Y0, …, X7, Y7, C].

    Xt and Yt are the stones that the player to move and the opponent had t moves ago. C is all
    ones when Black is to play. The position is not checked against any game's rules.

    Args:
        history: The boards, newest first. Each is an (N, N) tensor, array or nested list, with 0
            for empty, 1 for Black and −1 for White. If there are fewer than eight, the other planes
            are zero. Any beyond the eighth are ignored.
        to_play: 1 for Black, −1 for White.
        game: As for `encode_batch`.

    Returns:
        float32 (17, N, N), on the boards' device.

    Example:
        >>> board = [[1, 0], [0, -1]]
        >>> planes = loader.encode([board], to_play=-1)
        >>> planes[0].tolist()  # the stones of White, who is to move
        [[0.0, 0.0], [0.0, 1.0]]
    """
    if not hasattr(history, "__len__") or len(history) == 0:
        raise UsageError("history is empty: give a list of boards, starting with the present one.")
    newest = list(itertools.islice(history, HISTORY_LENGTH))  # A deque cannot be sliced.
    boards = [_as_tensor(board, f"history[{t}]") for t, board in enumerate(newest)]
    for t, board in enumerate(boards):
        if board.ndim != 2 or (game is None and board.shape[0] != board.shape[1]):
            raise UsageError(
                f"history[{t}] has shape {tuple(board.shape)}, but a board is (N, N). "
                "For a single board, pass [board]."
            )
        if board.shape != boards[0].shape:
            raise UsageError(
                f"history[{t}] has shape {tuple(board.shape)}, but history[0] has "
                f"{tuple(boards[0].shape)}. All boards must be of one size."
            )
    devices = {board.device for board in newest if isinstance(board, Tensor)}
    if len(devices) > 1:
        raise UsageError(f"The boards are on {sorted(map(str, devices))}. Move them to one device.")
    if np.shape(to_play) or isinstance(to_play, bool) or to_play not in (BLACK, WHITE):
        raise UsageError(f"to_play must be 1 (Black) or -1 (White), not {to_play!r}.")
    device = devices.pop() if devices else boards[0].device
    stacked = torch.stack([board.to(device) for board in boards])
    return encode_batch(stacked[None], [int(to_play)], game=game)[0]


def encode_batch(
    history: Tensor | np.ndarray,
    to_play: Tensor | Sequence[int],
    *,
    game: GameSpec | str | None = None,
    pad_to: int | None = None,
    encoding: AnyEncoding = "planes",
    extras: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Encode many positions as the planes that `encode` describes, or by another encoding.

    The values of tensors on the CPU are checked. Those on another device are not, since the host
    would have to wait for the result.

    Args:
        history: (B, T, N, N) boards of a signed dtype, newest first, with 0 for empty, 1 for Black
            and −1 for White. Only the first eight of the T boards are used.
        to_play: (B,), with 1 for Black and −1 for White.
        game: Give the planes that a feed of this game gives, with its K kinds of piece and its
            `second_player_view`. The boards are then (H, W), and as `Writer.add_game` takes them.
        pad_to: Lay each board at [0, 0] of a frame of so many cells each way, as `Feed` does.
            Give the boards without their padding, since their shape says where the board ends.
        encoding, extras, dtype: As for `encode_moves`. An encoding of one game needs `game`.

    Returns:
        The inputs, on the boards' device. By default they are float32 (B, 17, N, N), or
        (B, 16·K + 1, H, W) for a `game`.

    Example:
        >>> batch = loader.Dataset("data/shards", encoding="boards")[:4]
        >>> loader.encode_batch(batch.inputs, batch.to_play).shape
        torch.Size([4, 17, 15, 15])
    """
    boards, side = _as_tensor(history, "history"), _as_tensor(to_play, "to_play")
    described = _game_of(boards, game, pad_to)
    kinds = described.piece_kinds
    if side.shape != boards.shape[:1]:
        raise UsageError(
            f"to_play must have shape ({len(boards)},), a side for each sample, "
            f"not {tuple(side.shape)}."
        )
    boards = boards[:, :HISTORY_LENGTH]
    if side.is_cpu and (side.dtype == torch.bool or (side.float().abs() != 1).any()):
        wrong = side[0] if side.dtype == torch.bool else side[side.float().abs() != 1][0]
        raise UsageError(f"to_play must be 1 (Black) or -1 (White), not {wrong.item()!r}.")
    if not boards.dtype.is_signed:
        raise UsageError(f"history is {boards.dtype}, which cannot hold -1 for White. Use int8.")
    if boards.is_cpu and not torch.equal(boards, pieces := boards.clamp(-kinds, kinds).trunc()):
        allowed = (
            "1 (Black) or -1 (White)" if kinds == 1 else f"or a piece from -{kinds} to {kinds}"
        )
        raise UsageError(
            f"A board holds {boards[boards != pieces][0].item()!r}, but cells must be "
            f"0 (empty), {allowed}."
        )
    options = Options(encoding=encoding, device=boards.device, dtype=dtype, pad_to=pad_to)
    encoder, side = shared_encoder(options, described), side.detach().to(boards.device).long()
    return inputs_of_boards(encoder, boards.detach(), side, needed_by(encoder, side, extras))


def inputs_of_boards(encoder: Encoder, boards: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
    """Encode (B, T ≤ 8, H, W) boards and int64 (B,) sides, unchecked, on the encoder's device."""
    boards, kinds = boards.flatten(2), encoder.game.piece_kinds
    if boards.is_cpu:
        sides = to_play.contiguous().numpy()
        history = bits_of_boards(boards.to(torch.int8).contiguous().numpy(), sides, kinds)
        return encoder.inputs(history, sides, needed)
    pieces, ages = _pieces_and_ages(kinds, boards.shape[1], boards.device)
    wanted = pieces * to_play.to(boards.dtype).view(-1, 1, 1, 1)
    is_there = (boards[:, :, None] == wanted).view(torch.uint8)  # (B, T, 2·K, H·W)
    history = is_there.mul_(ages).sum(1, dtype=torch.uint8).unflatten(1, (2, kinds)).flatten(2)
    return encoder.inputs_on_device(history, to_play, needed)


@functools.lru_cache(maxsize=64)
def _pieces_and_ages(kinds: int, boards: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """int8 (2·K, 1): Black's pieces, then White's. And uint8 (T, 1, 1): each board's bit."""
    black = np.arange(1, kinds + 1, dtype=np.int8)
    pieces, ages = np.concatenate([black, -black]), 1 << np.arange(boards, dtype=np.uint8)
    return (
        torch.tensor(pieces[:, None], device=device),
        torch.tensor(ages[:, None, None], device=device),
    )


@functools.lru_cache(maxsize=16)
def unnamed_game(height: int, width: int, kinds: int = 1) -> Game:
    """For boards of a game that nobody named. It has no symmetry, and no side has a view."""
    if not 0 < kinds * height * width <= _MOST_LAYER_CELLS:
        raise UsageError(
            f"A board must have 1 to {_MOST_LAYER_CELLS // kinds:,} cells, not {height}×{width}."
        )
    unturned = np.arange(height * width, dtype=np.int16)[None]
    return Game(
        name="boards of",
        shape=(height, width),
        num_moves=height * width,
        cell_maps=unturned,
        move_maps=unturned,
        piece_kinds=kinds,
        has_rules=False,
        layout="changes",
    )


def _game_of(boards: Tensor, game: GameSpec | str | None, pad_to: int | None) -> Game:
    """The boards must have the shape of the game that the user named, or else be square."""
    described, shape = None, tuple(boards.shape)
    if isinstance(game, GameSpec):
        described = named_game(game, None)
    elif game is not None and boards.ndim == 4:
        described = named_game(game, shape[3])
    wanted = described.shape if described else 2 * shape[-1:]
    if boards.ndim != 4 or shape[1] == 0 or shape[2:] != wanted:
        board = "{}, {}".format(*wanted) if described else "N, N"
        message = f"history must be (B, T, {board}) with T ≥ 1, not {shape}."
        if shape[2:] == (pad_to, pad_to) != wanted:
            message += " Give the boards without their padding, which pad_to adds."
        raise UsageError(message)
    return described or unnamed_game(*wanted)


def _as_tensor(value: Any, name: str) -> Tensor:
    try:
        # A copy, since torch takes neither a flipped nor a read-only array.
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not a regular array of numbers ({error}).") from error
