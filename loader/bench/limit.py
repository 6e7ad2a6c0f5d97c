"""The machine's limit for a feed on the CPU: a bare loop of streaming stores.

It copies 16 encoded samples, which stay in the cache, over a whole batch. They must be real ones,
since some processors stream zeros almost twice as fast as ones.
"""

import itertools
from collections.abc import Generator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from loader.compiled import CACHE_LINE, fence, kernel
from loader.encodings.buffers import Buffers
from loader.threads import OrderedMap

SAMPLES = 16  # In float32, 16 samples fill a whole number of cache lines on any board.
BATCHES_A_CALL = 8  # enough that handing out the work costs nothing


def streaming_stores(
    planes: np.ndarray, batch_size: int, threads: int
) -> Generator[Any, None, None]:
    """Write batches for ever, yielding once for every BATCHES_A_CALL of them.

    `planes` is float32 (16, ...): the samples to copy.
    """
    samples = Buffers().take((planes.nbytes,), np.dtype(np.uint8))  # It starts on a cache line.
    samples[:] = planes.ravel().view(np.uint8)
    buffers = Buffers()

    def write(_number: int) -> None:
        batch = buffers.take((batch_size // SAMPLES, len(samples)), samples.dtype)
        _repeat(samples, batch, BATCHES_A_CALL)

    with OrderedMap(write, itertools.count(), "limit", threads, ahead=2 * threads) as written:
        yield from written


@intrinsic
def _stream_line(_typing: Any, target: Any, samples: Any, at: Any) -> Any:
    """Copy the cache line at `samples[at]` to `target[at]`, bypassing the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line_pointer = ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()

        def line_in(argument: int) -> Any:
            array_type = context.make_array(signature.args[argument])
            array = array_type(context, builder, arguments[argument])
            return builder.bitcast(builder.gep(array.data, [arguments[2]]), line_pointer)

        target_line, samples_line = line_in(0), line_in(1)
        values = builder.load(samples_line, align=CACHE_LINE)
        store = builder.store(values, target_line, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(target, samples, numba.int64), generate


stream_line: Any = _stream_line


@kernel
def _repeat(samples: np.ndarray, batch: np.ndarray, times: int) -> None:
    """Copy uint8 (n,) `samples` over every row of uint8 (rows, n) `batch`, `times` times."""
    for _ in range(times):
        for part in batch:
            for at in range(0, len(samples), CACHE_LINE):
                stream_line(part, samples, at)
    fence()
