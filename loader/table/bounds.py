"""The check of all that is read from a store.

Kernels do not check bounds, and a checksum cannot tell that a writer was wrong.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import carray
from numpy import uint8, uint16, uint32, uint64

from loader.compiled import helper, kernel, pointer_to
from loader.games import Game
from loader.table.addresses import Blocks, Slots, with_offsets
from loader.table.layouts import layout_of
from loader.table.schema import ColumnTypes, Turns, column

_MISFIT = "its history does not fit the board"


def checked_blocks(
    memory: Any,
    addresses: np.ndarray,
    lengths: np.ndarray,
    sizes: np.ndarray,
    slots: Slots,
    game: Game,
) -> Blocks:
    """b blocks of int64 `sizes` rows, if kernels can trust them. Otherwise raises `ValueError`.

    Args:
        memory: What keeps the addresses valid.
        addresses, lengths: int64 (b, columns): where each column's array is, and its bytes.
    """
    if not sizes.all():
        raise ValueError("it is empty")
    limits, item_bytes = _limits(slots, game)
    is_fixed = slots.offsets_of < 0
    # The counts of a ragged column must be whole before they are summed up.
    _refuse_lengths(is_fixed & (lengths != sizes[:, None] * slots.widths), slots)
    blocks, expected = with_offsets(memory, addresses, sizes, slots)
    _refuse_lengths(lengths != expected[:, : len(slots.columns)], slots)
    largest = _largest(addresses, lengths, item_bytes).tolist()
    for slot, most, fault in limits:
        if largest[slot] > most:
            raise ValueError(fault)
    if not _sides_are_valid(blocks, slots):
        raise ValueError("to_play is neither 1 nor -1")
    if not layout_of(game).is_valid(blocks, slots):
        raise ValueError(_MISFIT)
    return blocks


def _check_shapes(types: ColumnTypes, game: Game) -> None:
    last_axes = {Turns.CELLS: game.shape, Turns.MOVES: (game.num_moves,)}
    for name, held in types.items():
        described = column(name)
        if described.move_bits and held.shape != (math.ceil(game.num_moves / 8),):
            raise ValueError(f"{name} does not have a bit for each move")
        if (axes := last_axes.get(described.turns)) and held.shape[-len(axes) :] != axes:
            raise ValueError(f"{name} does not have the shape of the game's cells or moves")


def _refuse_lengths(is_wrong: np.ndarray, slots: Slots) -> None:
    """`is_wrong` is bool (b, columns)."""
    if is_wrong.any():
        name = list(slots.columns)[is_wrong.any(axis=0).argmax()]
        raise ValueError(f"{name} has too many or too few entries")


def _largest_values(types: ColumnTypes, game: Game) -> Iterator[tuple[str, int, str]]:
    """Each unsigned column that has a largest allowed value, that value, and the fault above it."""
    for name, most in layout_of(game).largest_values().items():
        yield name, most, _MISFIT
    for name, held in types.items():
        described = column(name)
        if described.holds_moves:
            yield name, game.num_moves - 1, f"{name} holds a move that is off the board"
        if described.steps:
            last = math.prod(types[described.sides].shape) - 1
            yield described.steps, last, f"{described.steps} holds a step that there is not"
        if held.dtype == "uint64":
            yield name, 2**63 - 1, f"{name} holds a number that int64 cannot"
        if held.dtype == "bool" and held.constant is None:
            yield name, 1, f"{name} holds a value that is neither true nor false"


@functools.lru_cache(maxsize=64)
def _limits(slots: Slots, game: Game) -> tuple[list[tuple[int, int, str]], np.ndarray]:
    """Check all that the types alone decide.

    Returns `_largest_values` by slot, and int64 (columns,) item sizes, with 0 where there is none.
    """
    _check_shapes(slots.types, game)
    limits, item_bytes = [], np.zeros_like(slots.widths)
    for name, most, fault in _largest_values(slots.types, game):
        held = slots.types[name]
        if held.constant is None:
            limits.append((slots.columns[name], most, fault))
            item_bytes[slots.columns[name]] = np.dtype(held.dtype).itemsize
        elif not 0 <= held.constant <= most:
            raise ValueError(fault)
    return limits, item_bytes


def _sides_are_valid(blocks: Blocks, slots: Slots) -> bool:
    held = slots.types["to_play"]
    if held.constant is not None:
        return abs(held.constant) == 1
    addresses = blocks.addresses[:, slots.columns["to_play"]].copy()
    return bool(_are_sides(addresses, blocks.size, np.dtype(held.dtype).type(0)))


@kernel
def _largest(addresses: np.ndarray, lengths: np.ndarray, item_bytes: np.ndarray) -> np.ndarray:
    """uint64 (columns,): each one's largest value in any block, or 0 where `item_bytes` is 0."""
    found = np.zeros(len(item_bytes), uint64)
    for block in range(len(addresses)):
        for slot, size in enumerate(item_bytes):
            address, length, most = addresses[block, slot], lengths[block, slot], uint64(0)
            if size == 1:
                most = _largest_of(address, length, uint8(0))
            elif size == 2:
                most = _largest_of(address, length // 2, uint16(0))
            elif size == 4:
                most = _largest_of(address, length // 4, uint32(0))
            elif size == 8:
                most = _largest_of(address, length // 8, uint64(0))
            found[slot] = max(found[slot], most)
    return found


@helper
def _largest_of(address: int, count: int, zero: np.unsignedinteger) -> uint64:
    values, most = carray(pointer_to(address, zero), count), zero
    for i in range(count):
        most = max(most, values[i])
    return uint64(most)


@kernel
def _are_sides(addresses: np.ndarray, sizes: np.ndarray, like: np.signedinteger) -> bool:
    are_all = True
    for block, size in enumerate(sizes):
        sides = carray(pointer_to(addresses[block], like), size)
        for i in range(size):
            are_all &= (sides[i] == 1) | (sides[i] == -1)
    return are_all
