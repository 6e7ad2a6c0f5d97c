"""The planes from whole boards, in plain torch. Every faster path must give the same values."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.encodings.base import checked_pad_to
from loader.errors import UsageError
from loader.games import BLACK, WHITE, Game
from loader.games.moves import named_game
from loader.games.spec import GameSpec
from loader.table.schema import HISTORY_LENGTH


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
) -> Tensor:
    """Encode many positions as the planes that `encode` describes.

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

    Returns:
        float32 (B, 17, N, N), or (B, 16·K + 1, H, W) for a `game`, on the boards' device.

    Example:
        >>> batch = loader.Dataset("data/shards", encoding="boards")[:4]
        >>> loader.encode_batch(batch.inputs, batch.to_play).shape
        torch.Size([4, 17, 15, 15])
    """
    boards, side = _as_tensor(history, "history"), _as_tensor(to_play, "to_play")
    described = _game_of(boards, game, pad_to)
    kinds = described.piece_kinds if described else 1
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
    side = side.to(boards.device)
    if described and described.white_view:
        turned = boards.flatten(2)[..., _view_sources(described, boards.device)].view_as(boards)
        boards = turned.where((side == WHITE).view(-1, 1, 1, 1), boards)
    planes = stack_planes(boards, side, kinds).float()
    if pad_to is None:
        return planes
    size, (height, width) = checked_pad_to(pad_to), planes.shape[2:]
    if size < max(height, width):
        raise UsageError(f"pad_to is {size}, which is too small for boards of {height}×{width}.")
    return torch.nn.functional.pad(planes, (0, size - width, 0, size - height))


def _game_of(boards: Tensor, game: GameSpec | str | None, pad_to: int | None) -> Game | None:
    """The game that the user named, if any. The boards must have its shape, or else be square."""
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
    return described


@functools.lru_cache(maxsize=16)
def _view_sources(game: Game, device: torch.device) -> Tensor:
    """int64 (H·W,): which cell is shown in each place when White is to move."""
    return torch.tensor(np.argsort(game.view(WHITE)[0]), device=device)


def stack_planes(boards: Tensor, to_play: Tensor, kinds: int) -> Tensor:
    """Make bool planes from (B, T ≤ 8, H, W) boards and (B,) sides, unchecked."""
    batch, known, *shape = boards.shape
    side = to_play.to(boards.dtype).view(batch, 1, 1, 1)
    own = [side, *(kind * side for kind in range(2, kinds + 1))]
    pieces = [boards == piece for piece in own] + [boards == -piece for piece in own]
    shown = torch.stack(pieces, dim=2).flatten(1, 2)
    missing = shown.new_zeros(batch, 2 * kinds * (HISTORY_LENGTH - known), *shape)
    return torch.cat((shown, missing, (side == BLACK).expand(batch, 1, *shape)), dim=1)


def _as_tensor(value: Any, name: str) -> Tensor:
    try:
        # A copy, since torch takes neither a flipped nor a read-only array.
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not a regular array of numbers ({error}).") from error
