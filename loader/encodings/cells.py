"""`cells`: int64 (B, N·N) in cell order, with 0 for Black, 1 for White and 2 for empty."""

from torch import Tensor

from loader.encodings.encoding import Encoding
from loader.games import BLACK, Game


class Cells(Encoding):
    boards = 1

    def shape(self, game: Game) -> tuple[int, ...]:
        return (game.num_cells,)

    def on_device(self, trails: Tensor, to_play: Tensor) -> Tensor:
        mover, opponent = (trails & 1).unbind(1)
        black = mover.where((to_play == BLACK)[:, None], opponent)
        return (2 - (mover | opponent) - black).long()
