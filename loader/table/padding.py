"""`pad_to`: laying a game's board at [0, 0] of a larger one, and numbering its moves there."""

from dataclasses import dataclass, replace

import numpy as np

from loader.games import Game
from loader.table.layouts import layout_of
from loader.table.observations import bits_type, observation_column, observed
from loader.table.positions import Positions, index_dtype
from loader.table.schema import ColumnType, ColumnTypes, Turns, column


@dataclass(frozen=True)
class Padding:
    """From the board of `game` to that of `frame`. All that is outside the game's is zero."""

    game: Game
    frame: Game

    def types(self, types: ColumnTypes) -> dict[str, ColumnType]:
        """The types of a table's columns once it is padded."""
        frame, padded = self.frame, dict(types)
        for name, held in types.items():
            described = column(name)
            if described.holds_moves:
                padded[name] = replace(held, dtype=np.dtype(index_dtype(frame.num_moves)).name)
            elif described.turns is Turns.CELLS:
                padded[name] = replace(held, shape=(*held.shape[:-2], *frame.shape))
            elif described.turns is Turns.MOVES:
                padded[name] = replace(held, shape=(*held.shape[:-1], frame.num_moves))
            elif described.move_bits:
                padded[name] = replace(held, shape=((frame.num_moves + 7) // 8,))
        if (seen := observed(types, self.game)) and seen.is_packed:
            padded[seen.name] = bits_type((*seen.shape[:-2], *frame.shape))
        return padded | layout_of(frame).history_types()

    def table(self, table: Positions) -> Positions:
        cells, moves = self.game.places_in(self.frame)
        columns = layout_of(self.game).moved(table, cells, self.frame)
        for name, values in table.columns.items():
            described = column(name)
            if described.holds_moves:
                columns[name] = moves.astype(index_dtype(self.frame.num_moves)).take(values)
            elif described.turns is Turns.CELLS:
                columns[name] = self.by_cell(values)
            elif described.turns is Turns.MOVES:
                columns[name] = self.by_move(values)
            elif described.move_bits:
                columns[name] = self.move_bits(values)
        if (seen := observed(table.types, self.game)) and seen.is_packed:
            columns |= observation_column(self.by_cell(seen.values(table)), self.frame)
        return table.with_columns(**columns)

    def by_cell(self, values: np.ndarray) -> np.ndarray:
        """Pad (..., H, W), with a value for each cell."""
        height, width = self.game.shape
        padded = np.zeros((*values.shape[:-2], *self.frame.shape), values.dtype)
        padded[..., :height, :width] = values
        return padded

    def by_move(self, values: np.ndarray) -> np.ndarray:
        """Pad (..., num_moves), with a value for each cell and then one for any pass."""
        leading, area = values.shape[:-1], self.game.num_cells
        cells = self.by_cell(values[..., :area].reshape(*leading, *self.game.shape))
        flat = cells.reshape(*leading, self.frame.num_cells)
        return np.concatenate([flat, values[..., area:]], axis=-1)

    def move_bits(self, bits: np.ndarray) -> np.ndarray:
        """Pad uint8 (n, bytes), with a bit for each move."""
        flags = np.unpackbits(bits, 1, self.game.num_moves, "little")
        return np.packbits(self.by_move(flags), 1, "little")
