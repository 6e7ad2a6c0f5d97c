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

SAMPLES = 16  # So many are a whole number of cache lines in float32.
BATCHES_A_CALL = 8  # enough that handing out the work costs nothing


def streaming_stores(
    planes: np.ndarray, batch_size: int, threads: int
) -> Generator[Any, None, None]:
    """Yields once for every BATCHES_A_CALL batches. `planes` is float32 (16, ...)."""
    source, buffers = Buffers().take((planes.nbytes,), np.dtype(np.uint8)), Buffers()
    source[:] = planes.ravel().view(np.uint8)

    def write(_number: int) -> None:
        batch = buffers.take((batch_size // SAMPLES, len(source)), source.dtype)
        _repeat(source, batch, BATCHES_A_CALL)

    with OrderedMap(write, itertools.count(), "limit", threads, ahead=2 * threads) as written:
        yield from written


@intrinsic
def _stream_line(_typing: Any, target: Any, source: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()
        arrays = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1)
        )
        to, since = (builder.bitcast(builder.gep(a.data, [arguments[2]]), line) for a in arrays)
        store = builder.store(builder.load(since, align=CACHE_LINE), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(target, source, numba.int64), generate


stream_line: Any = _stream_line


@kernel
def _repeat(source: np.ndarray, batch: np.ndarray, times: int) -> None:
    for _ in range(times):
        for part in batch:
            for at in range(0, len(source), CACHE_LINE):
                stream_line(part, source, at)
    fence()
