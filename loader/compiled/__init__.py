"""How hot loops are compiled.

Kernels are serial and release the GIL; parallelism comes from our own threads, which keeps them
safe across `fork`. A kernel must not call `hash` on text, since loading from the cache skips the
part of Numba that this needs. Nor may it rely on a `numba.extending.overload` of ours, since the
cache cannot see when one changes.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from loader.compiled.cache import KernelCache
from loader.compiled.copying import MOST_EXCESS, copy_short
from loader.compiled.intrinsics import (
    CACHE_LINE,
    HAS_AVX512,
    copy_bytes,
    copy_items,
    count_bits,
    fence,
    highest_bit,
    lowest_bit,
    pick_bits,
    pointer_to,
    prefetch,
    spread_bits,
    stream_bits,
    test_bytes,
)

__all__ = [
    "CACHE_LINE",
    "HAS_AVX512",
    "MOST_EXCESS",
    "copy_bytes",
    "copy_items",
    "copy_short",
    "count_bits",
    "fence",
    "helper",
    "highest_bit",
    "inlined",
    "kernel",
    "lowest_bit",
    "pick_bits",
    "pointer_to",
    "prefetch",
    "spread_bits",
    "stream_bits",
    "test_bytes",
]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, unless this user's cache has its machine code."""
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy")
    compiled._cache = KernelCache(compiled)
    return compiled


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's helper, inlined so that passing arrays to it costs no reference counting."""
    return numba.njit(function, inline="always", error_model="numpy")


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call. It is inlined too, but compiled just once.

    That suits one that is long, or has many callers.
    """
    registered: Callable[..., Any] = register_jitable(error_model="numpy", forceinline=True)(
        function
    )
    return registered
