"""Naming a game by its parsed content, whatever its file's name, place or spelling.

A digest's first word decides whether the game is held out, so changing it would move games between
splits. It covers the play alone, so that copies which state other results or rules stay together.
"""

import functools

import numpy as np
from numpy import uint64

from loader.compiled import kernel
from loader.games import Game
from loader.hashing import derive_key, keyed_hash
from loader.table.positions import Positions, as_words
from loader.table.schema import Identity, column

_key = functools.cache(derive_key)
_ROWS_AT_ONCE = 64
_ODD = uint64(0xD1342543DE82EF95)


def game_digests(game: Game, table: Positions, sizes: np.ndarray, first: int = 0) -> np.ndarray:
    """uint64 (g, 2) for games of int64 (g,) sizes.

    A digest is a sum over positions. So that of a game in parts is the sum of the parts' digests,
    each taken with `first` set to the number of positions before it.
    """
    play = np.zeros(len(table), np.uint64)
    facts = np.zeros_like(play)
    for name, values in table.columns.items():
        described = column(name)
        if described.identity is Identity.NONE:
            continue
        if described.lengths:
            key = _key(game.name, game.shape[1]) if name == "cells" else _key(name)
            hashes = _hash_ragged(as_words(values), table[described.lengths], key)
        else:
            rows = np.ascontiguousarray(values).reshape(len(values) if values.ndim else 1, -1)
            # Words are faster than bytes, but the digests of games with one kind are released.
            if name == "board" and game.piece_kinds > 1 and rows.shape[1] % 8 == 0:
                rows = rows.view(np.uint64)
            hashes = _hash_values(as_words(rows), _key(name))
        total = play if described.identity is Identity.PLAY else facts
        total += hashes
    return _sum_games(play, facts, sizes, first)


def holdout_threshold(share: float) -> int:
    """A game is held out if its digest's first word is below this."""
    return int(share * 2**64)


@kernel
def _hash_ragged(values: np.ndarray, lengths: np.ndarray, key: uint64) -> np.ndarray:
    hashes, end = np.empty(len(lengths), np.uint64), uint64(0)
    for i in range(len(lengths)):
        state = key
        for _ in range(np.int64(lengths[i])):
            state = (state ^ (state >> uint64(32)) ^ uint64(values[end])) * _ODD
            end += uint64(1)
        hashes[i] = keyed_hash(0, state)
    return hashes


@kernel
def _hash_values(values: np.ndarray, key: uint64) -> np.ndarray:
    hashes = np.full(len(values), key, np.uint64)
    # Each step of a row waits for the one before, so several rows are hashed side by side.
    for first in range(0, len(values), _ROWS_AT_ONCE):
        for j in range(values.shape[1]):
            for i in range(first, min(first + _ROWS_AT_ONCE, len(values))):
                hashes[uint64(i)] = keyed_hash(values[uint64(i), j], hashes[uint64(i)])
    return hashes


@kernel
def _sum_games(play: np.ndarray, facts: np.ndarray, sizes: np.ndarray, first: int) -> np.ndarray:
    digests, row = np.zeros((len(sizes), 2), np.uint64), 0
    for game in range(len(sizes)):
        for number in range(first, first + sizes[game]):
            digests[game, 0] += keyed_hash(2 * number, play[row])
            digests[game, 1] += keyed_hash(2 * number + 1, play[row] + facts[row])
            row += 1
    return digests
