"""The legal moves of a table's positions: by the game's rules, or as a user stored them."""

import math

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.games import Game, rules_of
from loader.table.layouts import layout_of
from loader.table.positions import Arrays, Positions, index_dtype

_MOST_MOVES_AS_BITS = 1024  # In a game with more, few are legal at once, and a list is shorter.


def legal_bits(table: Positions, game: Game, variant: str | None = None) -> np.ndarray:
    """The column `legal`: uint8 (n, bytes), with a bit for each move.

    It has any label and every move that the policy gives weight, even against the rule. The game
    may have been played under another, and a loss would be infinite on a target that is masked.

    Args:
        variant: One of `Rules.variants`, or None for the game's usual rule.
    """
    bits = _bits_by_rule(table, game, variant)
    _add_labels(bits, table["move"], table["has_move"] if "has_move" in table.columns else None)
    if "policy" in table.columns:
        _add_policies(bits, table["policy_moves"], table["policy"], table["policy_count"])
    return bits


def _bits_by_rule(table: Positions, game: Game, variant: str | None = None) -> np.ndarray:
    """A new uint8 (n, bytes), with a bit for each move that the rule or the stored list allows."""
    if not game.has_rules:
        return _stored_bits(table, game.num_moves)
    if game.empty_cells_are_legal and game.layout == "moves" and not variant:
        return _empty_cells(table["cells"], table["count"], game.num_cells)
    rules = rules_of(game)
    stones = layout_of(game).stone_bits(table, rules.boards_for_legal)
    to_play = table["to_play"].astype(np.int8, copy=False)
    if variant:
        words = rules.legal_under(variant, stones, to_play)
    else:
        words = rules.legal(stones, to_play, table.columns)
    return np.ascontiguousarray(words.view(np.uint8)[:, : math.ceil(game.num_moves / 8)])


def legal_mask(table: Positions, game: Game) -> np.ndarray:
    """bool (n, num_moves): by the rule alone, whatever the labels and policies are."""
    return np.unpackbits(_bits_by_rule(table, game), 1, game.num_moves, "little").view(np.bool_)


def legal_columns(mask: np.ndarray) -> Arrays:
    """The columns that store a bool (n, num_moves) mask."""
    columns = {"has_legal": np.array(True)}
    if mask.shape[1] <= _MOST_MOVES_AS_BITS:
        return columns | {"legal_bits": np.packbits(mask, 1, "little")}
    return columns | {
        "legal_count": mask.sum(1, dtype=np.uint16),
        "legal_moves": mask.nonzero()[1].astype(index_dtype(mask.shape[1])),
    }


def _stored_bits(table: Positions, num_moves: int) -> np.ndarray:
    """Where a game was given without its legal moves, no move is ruled out."""
    every_move = np.packbits(np.ones(num_moves, np.bool_), bitorder="little")
    if "has_legal" not in table.columns:
        return np.tile(every_move, (len(table), 1))
    if "legal_bits" in table.columns:
        bits = table["legal_bits"]
    else:
        bits = _listed(table["legal_moves"], table["legal_count"], len(every_move))
    return np.where(table["has_legal"][:, None], bits, every_move)


@kernel
def _add_labels(bits: np.ndarray, labels: np.ndarray, has_label: np.ndarray | None) -> None:
    """In uint8 (n, bytes) `bits`, set the bit of each of the unsigned (n,) `labels` that is one."""
    for i in range(len(labels)):
        if has_label is not None and not has_label[i]:
            continue
        bits[i, uint64(labels[i] >> 3)] |= 1 << (labels[i] & 7)


@kernel
def _add_policies(
    bits: np.ndarray, moves: np.ndarray, weights: np.ndarray, count: np.ndarray
) -> None:
    """Do the same for each of the (e,) `moves` that has weight. Row i owns the next `count[i]`."""
    end = 0
    for i in range(len(count)):
        start, end = end, end + count[i]
        # Nearly every row has them all, which a loop with no branch and no write sees soonest.
        has_all = uint64(1)
        for entry in range(start, end):
            move = moves[uint64(entry)]
            has_all &= uint64(bits[i, uint64(move >> 3)]) >> uint64(move & 7)
        if has_all:
            continue
        for entry in range(start, end):
            if weights[entry]:
                bits[i, moves[entry] >> 3] |= 1 << (moves[entry] & 7)


@kernel
def _listed(moves: np.ndarray, count: np.ndarray, width: int) -> np.ndarray:
    bits, end = np.zeros((len(count), width), np.uint8), 0
    for i in range(len(count)):
        for entry in range(end, end + count[i]):
            move = moves[uint64(entry)]
            bits[i, uint64(move >> 3)] |= 1 << (move & 7)
        end += count[i]
    return bits


@kernel
def _empty_cells(cells: np.ndarray, count: np.ndarray, area: int) -> np.ndarray:
    bits, end = np.full((len(count), (area + 7) // 8), 0xFF, np.uint8), 0
    for i in range(len(count)):
        bits[i, -1] >>= -area % 8
        for entry in range(end, end + count[i]):
            cell = cells[uint64(entry)]
            bits[i, uint64(cell >> 3)] &= ~(1 << (cell & 7))
        end += count[i]
    return bits
