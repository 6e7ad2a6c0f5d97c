"""The 17 planes from whole boards, in plain torch. Every faster path must give the same values."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.dataset.schema import HISTORY_LENGTH
from loader.errors import UsageError
from loader.games import BLACK, WHITE


def encode(history: Sequence[Any] | Tensor | np.ndarray, to_play: int) -> Tensor:
    """Encode one position as the 17 planes [X0, Y0, …, X7, Y7, C].

    Xt and Yt are the stones that the player to move and the opponent had t moves ago. C is all
    ones when Black is to play. The position is not checked against any game's rules.

    Args:
        history: The boards, newest first. Each is an (N, N) tensor, array or nested list, with 0
            for empty, 1 for Black and −1 for White. If there are fewer than eight, the other planes
            are zero. Any beyond the eighth are ignored.
        to_play: 1 for Black, −1 for White.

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
        if board.ndim != 2 or board.shape[0] != board.shape[1]:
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
    return encode_batch(stacked[None], [int(to_play)])[0]


def encode_batch(history: Tensor | np.ndarray, to_play: Tensor | Sequence[int]) -> Tensor:
    """Encode many positions as the 17 planes that `encode` describes.

    The values of tensors on the CPU are checked. Those on another device are not, since the host
    would have to wait for the result.

    Args:
        history: (B, T, N, N) boards of a signed dtype, newest first, with 0 for empty, 1 for Black
            and −1 for White. Only the first eight of the T boards are used.
        to_play: (B,), with 1 for Black and −1 for White.

    Returns:
        float32 (B, 17, N, N), on the boards' device.

    Example:
        >>> batch = loader.Dataset("data/shards", encoding="boards")[:4]
        >>> loader.encode_batch(batch.inputs, batch.to_play).shape
        torch.Size([4, 17, 15, 15])
    """
    boards, side = _as_tensor(history, "history"), _as_tensor(to_play, "to_play")
    if boards.ndim != 4 or boards.shape[1] == 0 or boards.shape[2] != boards.shape[3]:
        raise UsageError(f"history must be (B, T, N, N) with T ≥ 1, not {tuple(boards.shape)}.")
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
    if boards.is_cpu and not torch.equal(boards, boards.sign()):
        raise UsageError(
            f"A board holds {boards[boards != boards.sign()][0].item()!r}, but cells must be "
            "0 (empty), 1 (Black) or -1 (White)."
        )
    return stack_planes(boards, side.to(boards.device)).float()


def stack_planes(boards: Tensor, to_play: Tensor) -> Tensor:
    """Make bool (B, 17, N, N) planes from (B, T ≤ 8, N, N) boards and (B,) sides, unchecked."""
    batch, known, size, _ = boards.shape
    side = to_play.to(boards.dtype).view(batch, 1, 1, 1)
    stones = torch.stack((boards == side, boards == -side), dim=2).flatten(1, 2)
    missing = stones.new_zeros(batch, 2 * (HISTORY_LENGTH - known), size, size)
    return torch.cat((stones, missing, (side == BLACK).expand(batch, 1, size, size)), dim=1)


def _as_tensor(value: Any, name: str) -> Tensor:
    try:
        # A copy, since torch takes neither a flipped nor a read-only array.
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not a regular array of numbers ({error}).") from error
