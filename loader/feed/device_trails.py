"""Raw history → trails (see `loader.layouts`), on the device and without synchronising."""

import numpy as np
import torch
from torch import Tensor

from loader.encodings.encoding import Target
from loader.games import BLACK
from loader.layouts.changes import AGE_SHIFT, CELL_MASK, COLOUR_SHIFT
from loader.positions import BOARDS


class DeviceTrails:
    def __init__(self, target: Target) -> None:
        self._area = target.game.num_cells
        self._cell_maps = target.constant(target.game.cell_maps.astype(np.int64))
        self._bits = target.constant(1 << np.arange(BOARDS, dtype=np.uint8))
        self._known = target.constant(((2 << np.arange(BOARDS)) - 1).astype(np.uint8))

    def __call__(self, cells: Tensor, board: Tensor | None, small: dict[str, Tensor]) -> Tensor:
        """(S,) cells, and int64 (B,) columns with depth below 8 → uint8 (B, 2, N·N)."""
        sample = torch.repeat_interleave(small["count"], output_size=len(cells))
        if board is None:
            return self._from_moves(cells, sample, small)
        return self._from_changes(cells.long(), board, sample, small)

    def _from_moves(self, cells: Tensor, sample: Tensor, small: dict[str, Tensor]) -> Tensor:
        area, count = self._area, small["count"]
        after = torch.arange(1, len(cells) + 1, device=cells.device)
        age = count.cumsum(0).index_select(0, sample).sub_(after)
        image = torch.add(cells, small["symmetry"].index_select(0, sample), alpha=area)
        side = torch.add(~age & 1, sample, alpha=2)  # The newest stone is the opponent's, side 1.
        slot = self._cell_maps.view(-1).index_select(0, image).add_(side, alpha=area)
        seen = self._known.index_select(0, age.clamp_(max=small["depth"].index_select(0, sample)))
        return seen.new_zeros(len(count) * 2 * area).scatter_(0, slot, seen).view(-1, 2, area)

    def _from_changes(
        self, cells: Tensor, board: Tensor, sample: Tensor, small: dict[str, Tensor]
    ) -> Tensor:
        batch = len(board)
        # Bit 0 is the present stone and bit t a change at age t, so a running XOR gives the trail.
        toggles = (board[..., None] & self._bits).clamp_(max=1).view(batch, 2, -1)
        colour = torch.add(cells >> COLOUR_SHIFT & 1, sample, alpha=2)
        slot = torch.add(cells & CELL_MASK, colour, alpha=toggles.shape[2])
        toggles.view(-1).index_add_(0, slot, self._bits.index_select(0, cells >> AGE_SHIFT & 7))
        for shift in (1, 2, 4):
            toggles ^= toggles << shift
        by_colour = toggles[..., : self._area] & self._known[small["depth"], None, None]
        black = (small["to_play"] == BLACK).view(batch, 1, 1)
        by_side = torch.where(black, by_colour, by_colour.flip(1)).contiguous()
        images = self._cell_maps[small["symmetry"], None].expand(-1, 2, -1)
        return torch.empty_like(by_side).scatter_(2, images, by_side)
