"""For games with captures or flips: the present board as bits, and what changed before it.

The column `board` is Black's bits, then White's, each in whole bytes with the lowest bit first.
An entry of `cells` is cell | colour << 10 | age << 11, with colour 0 for Black. It says that the
board `age` moves ago differs from the next newer one in that colour's stone on that cell.
"""

import numpy as np
from numpy import uint64

from loader.compiled import kernel, lowest_bit
from loader.games import BLACK, WHITE, Game
from loader.positions import BOARDS, Positions

COLOUR_SHIFT, AGE_SHIFT = 10, 11
CELL_MASK = (1 << COLOUR_SHIFT) - 1


def store(
    game: Game, boards: np.ndarray, moves: np.ndarray, at: np.ndarray, turn: np.ndarray
) -> Positions:
    """The history of the turns `at` of replays laid end to end; `turn` counts within each game."""
    sides = [np.packbits(boards == side, axis=1, bitorder="little") for side in (BLACK, WHITE)]
    packed = np.hstack(sides)
    depth = np.minimum(turn, BOARDS - 1).astype(np.uint8)
    count, cells = _changes(packed, at, depth)
    return Positions({"count": count, "depth": depth, "board": packed[at]}, cells)


def fits(table: Positions, game: Game) -> bool:
    board = table["board"]
    if board.dtype != np.uint8 or board.shape[1:] != (2 * -(-game.num_cells // 8),):
        return False
    if table.cells.dtype != np.uint16 or (table.cells & CELL_MASK).max(initial=0) >= game.num_cells:
        return False
    last_bytes = board.reshape(len(board), 2, -1)[..., -1]
    return bool(last_bytes.max() < 2 << (game.num_cells - 1) % 8)


def stones(table: Positions) -> np.ndarray:
    return np.bitwise_count(table["board"]).sum(axis=1)


def has_full_history(table: Positions) -> np.ndarray:
    """These positions come from whole records."""
    return np.ones(len(table), np.bool_)


def trails(table: Positions, symmetry: np.ndarray, cell_maps: np.ndarray) -> np.ndarray:
    columns = (table[name] for name in ("board", "count", "depth", "to_play"))
    return _trails(table.cells, *columns, symmetry, cell_maps)


@kernel
def _changes(
    packed: np.ndarray, at: np.ndarray, depth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # First what each turn changed, once; a position then copies that of its last turns.
    width = packed.shape[1] // 2
    steps, ends = np.empty(8 * packed.size, np.uint16), np.zeros(len(packed) + 1, np.int64)
    used = 0
    for turn in range(1, len(packed)):
        for colour in range(2):
            for byte in range(width):
                column = colour * width + byte
                differing = np.int64(packed[turn, column] ^ packed[turn - 1, column])
                while differing:
                    steps[used] = (8 * byte + lowest_bit(differing)) | colour << COLOUR_SHIFT
                    used += 1
                    differing &= differing - 1
        ends[turn + 1] = used
    count = (ends[at + 1] - ends[at + 1 - depth]).astype(np.uint16)
    cells, used = np.empty(np.int64(count.sum()), np.uint16), 0
    for i in range(len(at)):
        for age in range(1, np.int64(depth[i]) + 1):
            for step in range(ends[at[i] + 1 - age], ends[at[i] + 2 - age]):
                cells[used] = steps[step] | age << AGE_SHIFT
                used += 1
    return count, cells


@kernel
def _trails(
    cells: np.ndarray,
    board: np.ndarray,
    count: np.ndarray,
    depth: np.ndarray,
    to_play: np.ndarray,
    symmetry: np.ndarray,
    cell_maps: np.ndarray,
) -> np.ndarray:
    result = np.zeros((len(count), 2, cell_maps.shape[1]), np.uint8)
    width, end = board.shape[1] // 2, 0
    for i in range(len(count)):
        known = (2 << min(depth[i], BOARDS - 1)) - 1
        black_side, s = 0 if to_play[i] == BLACK else 1, symmetry[i]
        for colour in range(2):
            for start in range(0, width, 8):
                word = uint64(0)
                for byte in range(min(8, width - start)):
                    word |= uint64(board[i, uint64(colour * width + start + byte)]) << uint64(
                        8 * byte
                    )
                while word:
                    cell = cell_maps[s, uint64(8 * start + lowest_bit(word))]
                    result[i, uint64(colour ^ black_side), uint64(cell)] = known
                    word &= word - uint64(1)
        for entry in range(end, end + count[i] if known > 1 else end):
            change = np.int64(cells[uint64(entry)])
            side, cell = (change >> COLOUR_SHIFT & 1) ^ black_side, cell_maps[s, change & CELL_MASK]
            result[i, uint64(side), uint64(cell)] ^= (0xFF << (change >> AGE_SHIFT)) & known
        end += count[i]
    return result
