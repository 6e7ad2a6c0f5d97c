"""How hot loops are compiled, and the few machine instructions that Numba does not expose.

Kernels are serial and release the GIL; parallelism comes from our own threads, which keeps them
safe across `fork`. Numba's disk cache watches only a kernel's own file, so a kernel calls into
another file only for what never changes: this module and `hashing`.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, caching the result where a folder is writable."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's helper, inlined so that passing arrays to it costs no reference counting."""
    return numba.njit(function, inline="always", error_model="numpy")


@intrinsic
def _count_bits(_typing: Any, word: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.int64(numba.uint64), generate


@intrinsic
def _lowest_bit(_typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), generate


@intrinsic
def _copy_items(_typing: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, since = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, arguments[i]).data,
                [arguments[i + 1]],
            )
            for i in (0, 2)
        )
        size = context.get_abi_sizeof(context.get_data_type(target.dtype))
        cgutils.raw_memcpy(builder, to, since, arguments[4], size)

    if target.dtype == source.dtype and target.layout == source.layout == "C":
        return numba.void(target, numba.int64, source, numba.int64, numba.int64), generate
    return None


copy_items: Any = _copy_items  # target[at:][:count] = source[start:][:count], with no checks
count_bits: Any = _count_bits  # the set bits of a 64-bit word
lowest_bit: Any = _lowest_bit  # the place of the lowest set bit
