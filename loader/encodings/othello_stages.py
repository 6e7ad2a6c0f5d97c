"""What both Othello encodings share: the stage of the game."""

from torch import Tensor

from loader.batch import Batch
from loader.encodings.encoding import Encoding
from loader.errors import whole_number
from loader.games import Othello

_FIRST_DISCS, _MOVES = 4, 60


class Staged(Encoding):
    game = Othello.name
    boards = 1

    def __init__(self, *, stages: int = 10) -> None:
        """`extras["stage"]` is (discs − 4) × stages // 60."""
        self.stages = whole_number("stages", stages, 1, _MOVES)

    def complete(self, batch: Batch, trails: Tensor) -> Batch:
        discs = (trails & 1).flatten(1).sum(1, dtype=trails.dtype).long()
        batch.extras["stage"] = (discs - _FIRST_DISCS) * self.stages // _MOVES
        return batch
