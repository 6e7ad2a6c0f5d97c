"""Stores that go past the processor's cache.

An ordinary store first reads the line that it is about to replace. Prefetched batches are too large
to stay in the cache, so that read is a third of the time, and evicts what the trainer had there.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

LINE = 64  # bytes


@intrinsic
def _stream_line(_typing: Any, target: Any, flags: Any, at: Any, one: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = LINE * 8 // target.dtype.bitwidth
        narrow = ir.VectorType(ir.IntType(8), lanes)
        wide = ir.VectorType(ir.IntType(target.dtype.bitwidth), lanes)
        to, since = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, arguments[i]).data,
                [arguments[2]],
            )
            for i in (0, 1)
        )
        ones = ir.Constant(wide, None)
        for lane in range(lanes):
            ones = builder.insert_element(ones, arguments[3], ir.IntType(32)(lane))
        masks = builder.sext(
            builder.load(builder.bitcast(since, narrow.as_pointer()), align=1), wide
        )
        line = builder.and_(masks, ones)
        store = builder.store(line, builder.bitcast(to, wide.as_pointer()), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(target, flags, numba.int64, target.dtype), generate


@intrinsic
def _fence(_typing: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.fence("seq_cst")

    return numba.void(), generate


# stream_line(target, flags, at, one) sets one aligned line, from target[at] on, to `one` where the
# int8 flags are −1 and to zero where they are 0. Nothing is checked.
stream_line: Any = _stream_line
fence: Any = _fence  # makes streamed lines visible to other threads
