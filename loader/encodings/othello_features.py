"""`othello-features`: (B, 7) counts, which docs/encodings.md defines.

A board is a 64-bit word with bit `cell` set. Tensors are (B, side, axis): the mover and the
opponent, and the four axes along which discs flip.
"""

import numpy as np
import torch
from torch import Tensor

from loader.encodings.othello_stages import Staged
from loader.errors import UsageError
from loader.games import Game

_AXES = ((0, 1), (1, 0), (1, 1), (1, -1))


def _reachable(sign: int) -> np.ndarray:
    """int64 (4,): the cells that a step along each axis can land on."""
    x, y = np.divmod(np.arange(64), 8)
    inside = [np.isin(x - sign * a, range(8)) & np.isin(y - sign * b, range(8)) for a, b in _AXES]
    return np.packbits(inside, axis=1, bitorder="little").view("<i8").ravel()


class OthelloFeatures(Staged):
    """The `othello-features` encoding."""

    def shape(self, game: Game) -> tuple[int, ...]:
        return (7,)

    def set_up(self) -> None:
        if self.target.dtype == torch.bool:
            raise UsageError("othello-features are counts, which dtype=torch.bool cannot hold.")
        constant = self.target.constant
        self._steps = constant(np.array([8 * a + b for a, b in _AXES]))
        self._ahead, self._behind = constant(_reachable(1)), constant(_reachable(-1))
        self._bits = constant(1 << np.arange(8, dtype=np.uint8))
        self._counts = constant(np.bitwise_count(np.arange(256)))

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        octets = ((trails & 1).view(-1, 2, 8, 8) * self._bits).sum(3, dtype=torch.uint8)
        own = octets.view(torch.int64)
        other, empty = own.flip(1), ~(own | own.flip(1))
        words = (
            self._moves(own, other) & empty,
            _any(self._forth(other) | self._back(other)) & empty,
            self._stable(own, empty),
            empty[:, :1],
        )
        counts = self._counts[torch.cat(words, dim=1).view(torch.uint8).int()].sum(2)
        counts[:, -1] &= 1
        return counts.to(self.target.dtype)

    def _forth(self, discs: Tensor) -> Tensor:
        return (discs << self._steps) & self._ahead

    def _back(self, discs: Tensor) -> Tensor:
        return (discs >> self._steps) & self._behind  # The mask also clears the copied sign bits.

    def _moves(self, own: Tensor, other: Tensor) -> Tensor:
        ends = []
        for step in (self._forth, self._back):
            run = step(own) & other
            for _ in range(5):
                run |= step(run) & other
            ends.append(step(run))
        return _any(ends[0] | ends[1])

    def _stable(self, own: Tensor, empty: Tensor) -> Tensor:
        open_lines = empty[:, :1]
        for _ in range(7):
            open_lines = open_lines | self._forth(open_lines) | self._back(open_lines)
        safe = ~open_lines | ~self._ahead | ~self._behind
        stable = torch.zeros_like(own)
        # Each round adds a disc, or none ever will. Only the CPU can ask which without waiting.
        for _ in range(64):
            before, stable = stable, own & ~_any(~(safe | self._forth(stable) | self._back(stable)))
            if stable.is_cpu and torch.equal(before, stable):
                break
        return stable


def _any(by_axis: Tensor) -> Tensor:
    """(B, side, 4) → (B, side, 1)."""
    halves = by_axis[..., :2] | by_axis[..., 2:]
    return halves[..., :1] | halves[..., 1:]
