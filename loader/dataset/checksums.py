"""The CRC-32 of many blocks at once. It gives the values of `zlib.crc32`, several times as fast.

A CRC is the remainder of a message, read as a polynomial, after division by a fixed polynomial.
Adding a multiple of that one changes no remainder, and x³⁰⁰ + x¹⁵⁵ + x¹¹⁷ + x⁸⁹ + 1 is a multiple.
So is the same with x⁶⁴ for x, which counts in 64-bit words. We may therefore clear any word if we
XOR it into the words 145, 183, 211 and 300 places later. Doing so from the start of a block leaves
only its last 300 words for zlib, and takes nothing but XORs, which any processor does in vectors.

The method is known as Chorba, and is due to Sam Russell.
"""

import zlib

import numpy as np
from numpy import uint64

from loader.compiled import copy_items, inlined, kernel

_LEFT = 300  # words
_STRETCH = 2048  # words that are worked on at a time, so that they stay in the nearest cache
_INITIAL = 0xFFFFFFFF  # A CRC-32 begins by inverting the first 32 bits.


def crc32_of_each(data: np.ndarray, bounds: np.ndarray) -> list[int]:
    """Return the CRC-32 of each block `data[bounds[i]:bounds[i + 1]]`.

    Args:
        data: uint8 (bytes,).
        bounds: int64 (blocks + 1,), increasing, and all multiples of 8.
    """
    shortened = _shortened(data.view(np.uint64), bounds // 8)
    # `_shortened` has inverted the first bits. Starting from this value, zlib does not do so again.
    return [zlib.crc32(words, _INITIAL) for words in shortened]


@kernel
def _shortened(words: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return uint64 (blocks, 300): for each block, a short message with the same remainder."""
    result = np.zeros((len(bounds) - 1, _LEFT), np.uint64)
    # What each word was when it was cleared: the 300 before this stretch, and then the stretch.
    cleared = np.empty(_LEFT + _STRETCH, np.uint64)
    for block in range(len(result)):
        first, stop = bounds[block], bounds[block + 1]
        first_left = max(stop - _LEFT, first)
        cleared[:_LEFT] = 0
        inversion = uint64(_INITIAL)
        for start in range(first, first_left, _STRETCH):
            count = min(_STRETCH, first_left - start)
            copy_items(cleared, _LEFT, words, start, count)
            cleared[_LEFT] ^= inversion
            inversion = uint64(0)
            for i in range(count):
                cleared[uint64(_LEFT + i)] ^= _from_earlier_words(cleared, i)
            for i in range(_LEFT):
                cleared[uint64(i)] = cleared[uint64(count + i)]
        # A block of under 300 words is put at the end, since leading zeros change no remainder.
        left = result[block, _LEFT - (stop - first_left) :]
        cleared[_LEFT : 2 * _LEFT] = 0  # These words are not cleared, so they pass nothing on.
        for i in range(len(left)):
            left[i] = words[first_left + i] ^ _from_earlier_words(cleared, i)
        left[0] ^= inversion
    return result


@inlined
def _from_earlier_words(cleared: np.ndarray, i: int) -> uint64:
    """Return what word i of a stretch gets from the four words that are XORed into it."""
    at = _LEFT + i
    return (
        cleared[uint64(at - 145)]
        ^ cleared[uint64(at - 183)]
        ^ cleared[uint64(at - 211)]
        ^ cleared[uint64(at - 300)]
    )
