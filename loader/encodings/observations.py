"""The encoding of a dataset that holds observations: they are the inputs, as planes would be."""

import torch
from torch import Tensor

from loader.encodings.base import BackendEncoding, Tensors
from loader.encodings.planes import Planes
from loader.errors import UsageError
from loader.games import Game
from loader.table.observations import Observed
from loader.table.schema import INPUTS


class Observations(BackendEncoding):
    """Stands in for the bound encoding `asked`, and runs any code of the user's that it has."""

    name = "observations"
    history_length = 1

    def __init__(self, asked: BackendEncoding, seen: Observed) -> None:
        if asked.name != Planes.name:
            raise UsageError(
                f"The data has observations and no boards, so it has no encoding {asked.name!r}. "
                "Leave that out, or give a loader.Encoding of your own."
            )
        if asked.output.boards and not seen.is_on_board:
            raise UsageError(
                "pad_to needs observations whose last two axes are the board's, but these have "
                f"the shape {seen.shape}. Leave it out."
            )
        dtype = asked.output.dtype
        if not (dtype.is_floating_point or seen.is_packed or dtype == getattr(torch, seen.dtype)):
            raise UsageError(
                f"The observations are {seen.dtype}, which {dtype} cannot hold. Give a float dtype."
            )
        self.output, self.users_code = asked.output, asked.users_code
        self.needs, self._shape = (*asked.needs, INPUTS), seen.shape
        is_last = self.output.channels_last and len(seen.shape) == 3
        self._order = torch.channels_last if is_last else torch.contiguous_format

    def shape(self, game: Game) -> tuple[int, ...]:
        return self._shape

    def cast(self, needed: Tensors) -> Tensor:
        """A copy of the turned observations, in the output's dtype and memory format."""
        return needed[INPUTS].to(self.output.dtype, copy=True, memory_format=self._order)

    def on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        return self.from_planes(self.cast(needed), needed)
