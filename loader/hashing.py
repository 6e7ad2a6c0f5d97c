"""Integer hashes and permutations behind every shuffle.

They are our own because NumPy does not promise stable random streams. Stored datasets and feed
states depend on their exact values, so nothing here may ever change.
"""

import hashlib

import numpy as np
from numpy import uint64

from loader.compiled import inlined, kernel

# SplitMix64's constants: its increment, which comes from the golden ratio, and its two multipliers.
_GOLDEN = uint64(0x9E3779B97F4A7C15)
_FIRST = uint64(0xBF58476D1CE4E5B9)
_SECOND = uint64(0x94D049BB133111EB)


def derive_key(purpose: str, *numbers: int) -> uint64:
    """Hash a purpose, such as "rows", and numbers, such as a seed and an epoch, to a 64-bit key."""
    text = " ".join([purpose, *map(str, numbers)])
    return uint64(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"))


@inlined
def keyed_hash(value: int, key: uint64) -> uint64:
    """Hash an integer. The result is output number `value` of SplitMix64, seeded with `key`."""
    x = key + (uint64(value) + uint64(1)) * _GOLDEN
    x = (x ^ (x >> uint64(30))) * _FIRST
    x = (x ^ (x >> uint64(27))) * _SECOND
    return x ^ (x >> uint64(31))


@inlined
def _scramble(half: uint64, key: uint64) -> uint64:
    """The round function of `_feistel`: a 32-bit hash of one half of the value."""
    x = (half + key) * _FIRST
    return ((x ^ (x >> uint64(32))) * _SECOND) >> uint64(32)


@inlined
def _feistel(value: uint64, bits: int, key: uint64) -> uint64:
    """Permute range(2**bits) with a Feistel network of six rounds.

    Each round XORs one half of the bits with a hash of the other half. That can be undone, so no
    two values get the same result.
    """
    low_bits = uint64(bits // 2)
    low_mask = (uint64(1) << low_bits) - uint64(1)
    high_mask = (uint64(1) << uint64(bits - bits // 2)) - uint64(1)
    high, low = value >> low_bits, value & low_mask
    for _ in range(3):
        high ^= _scramble(low, key) & high_mask
        low ^= _scramble(high, key + _SECOND) & low_mask
        key += _GOLDEN
    return (high << low_bits) | low


@kernel
def permute_all(values: np.ndarray, size: int, key: uint64) -> np.ndarray:
    """Apply a pseudo-random permutation of range(size), chosen by `key`, to int64 (n,) `values`.

    `_feistel` permutes a range whose size is a power of two. A result of `size` or more is permuted
    again until it is below `size`. This is known as cycle walking, and gives a permutation too.
    """
    bits = 6  # With fewer bits, the network would shuffle unevenly.
    while (1 << bits) < size:
        bits += 1
    result = np.empty(len(values), np.int64)
    for i in range(len(values)):
        result[i] = _feistel(uint64(values[i]), bits, key)
    for i in range(len(values)):
        while result[i] >= size:
            result[i] = _feistel(uint64(result[i]), bits, key)
    return result


@kernel
def hash_all(values: np.ndarray, key: uint64) -> np.ndarray:
    """`keyed_hash` for each of (n,) integers, as uint64 (n,)."""
    result = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        result[i] = keyed_hash(values[i], key)
    return result
