"""Integer hashes and permutations behind every shuffle.

They are our own because NumPy does not promise stable random streams. Stored datasets and feed
states depend on their exact values, so nothing here may ever change.
"""

import hashlib

import numpy as np
from numpy import uint64

from loader.compiled import inlined, kernel

_GOLDEN = uint64(0x9E3779B97F4A7C15)
_FIRST = uint64(0xBF58476D1CE4E5B9)
_SECOND = uint64(0x94D049BB133111EB)


def derive_key(purpose: str, *numbers: int) -> uint64:
    """A 64-bit key that is unrelated to the key of any other purpose or numbers."""
    text = " ".join([purpose, *map(str, numbers)])
    return uint64(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"))


@inlined
def keyed_hash(value: int, key: uint64) -> uint64:
    """Output number `value` of the SplitMix64 stream that starts at `key`."""
    x = key + (uint64(value) + uint64(1)) * _GOLDEN
    x = (x ^ (x >> uint64(30))) * _FIRST
    x = (x ^ (x >> uint64(27))) * _SECOND
    return x ^ (x >> uint64(31))


@inlined
def _scramble(half: uint64, key: uint64) -> uint64:
    x = (half + key) * _FIRST
    return ((x ^ (x >> uint64(32))) * _SECOND) >> uint64(32)


@inlined
def _feistel(value: uint64, bits: int, key: uint64) -> uint64:
    """Six rounds, which permute range(2**bits)."""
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
    """Where the permutation of range(size) named by `key` sends each of int64 (n,) values."""
    bits = 6  # Any narrower, and the network would shuffle unevenly.
    while (1 << bits) < size:
        bits += 1
    result = np.empty(len(values), np.int64)
    for i in range(len(values)):
        result[i] = _feistel(uint64(values[i]), bits, key)
    for i in range(len(values)):
        while result[i] >= size:  # Going on round the cycle leads back into the range.
            result[i] = _feistel(uint64(result[i]), bits, key)
    return result


@kernel
def hash_all(values: np.ndarray, key: uint64) -> np.ndarray:
    """`keyed_hash` for each of (n,) integers, as uint64 (n,)."""
    result = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        result[i] = keyed_hash(values[i], key)
    return result
