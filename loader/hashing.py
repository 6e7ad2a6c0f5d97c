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
def domain_bits(size: int) -> int:
    """The width that `permute` works in. Narrower than six bits, it would shuffle unevenly."""
    bits = 6
    while (1 << bits) < size:
        bits += 1
    return bits


@inlined
def _scramble(half: uint64, key: uint64) -> uint64:
    x = (half + key) * _FIRST
    return ((x ^ (x >> uint64(32))) * _SECOND) >> uint64(32)


@inlined
def permute(value: int, size: int, bits: int, key: uint64) -> int:
    """Where the permutation of range(size) named by `key` sends `value`.

    A six-round Feistel network permutes range(2**bits), and is applied again until the result
    falls inside the range.
    """
    low_bits = uint64(bits // 2)
    low_mask = (uint64(1) << low_bits) - uint64(1)
    high_mask = (uint64(1) << uint64(bits - bits // 2)) - uint64(1)
    result = uint64(value)
    while True:
        high, low, round_key = result >> low_bits, result & low_mask, key
        for _ in range(3):
            high ^= _scramble(low, round_key) & high_mask
            low ^= _scramble(high, round_key + _SECOND) & low_mask
            round_key += _GOLDEN
        result = (high << low_bits) | low
        if result < uint64(size):
            return np.int64(result)  # type: ignore[return-value]


@kernel
def permute_all(values: np.ndarray, size: int, key: uint64) -> np.ndarray:
    """`permute` for each of int64 (n,) values."""
    bits = domain_bits(size)
    result = np.empty(len(values), np.int64)
    for i in range(len(values)):
        result[i] = permute(values[i], size, bits, key)
    return result


@kernel
def hash_all(values: np.ndarray, key: uint64) -> np.ndarray:
    """`keyed_hash` for each of (n,) integers, as uint64 (n,)."""
    result = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        result[i] = keyed_hash(values[i], key)
    return result
