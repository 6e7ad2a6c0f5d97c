"""Policies as they are stored: only the moves that have weight, as whole numbers."""

import numpy as np

from loader.compiled import kernel
from loader.table.positions import Arrays, Positions, index_dtype
from loader.table.schema import POLICY_TOTAL
from loader.table.turning import densified


def policy_columns(weights: np.ndarray) -> Arrays:
    """From (n, num_moves) counts or probabilities: none negative, and some in every row.

    Each probability is kept to within 1 / POLICY_TOTAL, and each row's sum is exact.
    """
    count, moves, parts = _rounded(np.ascontiguousarray(weights, np.float64))
    return {
        "policy_count": count.astype(index_dtype(count.max())),
        "policy_moves": moves.astype(index_dtype(weights.shape[1])),
        "policy": parts,
    }


def dense_policy(table: Positions, num_moves: int, name: str = "policy") -> np.ndarray:
    """float32 (n, num_moves), or (n, K, num_moves) for `next_policy`, with no symmetry applied."""
    unturned = np.tile(np.arange(num_moves, dtype=np.int16), (2, 1, 1))
    return densified(table, name, unturned, np.zeros(len(table), np.uint8), np.dtype(np.float32))


@kernel
def _rounded(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count, most = np.zeros(len(weights), np.int64), np.count_nonzero(weights)
    moves, parts, used = np.empty(most, np.int64), np.empty(most, np.uint16), 0
    for i in range(len(weights)):
        largest = weights[i].max()  # Dividing by it keeps the sum finite.
        total, running, given = (weights[i] / largest).sum(), 0.0, 0
        for move in range(weights.shape[1]):
            if weights[i, move]:
                # Rounding the running sum keeps the errors from adding up.
                running += weights[i, move] / largest
                due = int(running / total * POLICY_TOTAL + 0.5)
                if due > given:
                    moves[used], parts[used] = move, due - given
                    given, used = due, used + 1
                    count[i] += 1
    return count, moves[:used], parts[:used]
