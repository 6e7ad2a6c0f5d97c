"""Which columns are compressed, and how."""

import math
import sys
from collections.abc import Callable

import numpy as np

from loader.table.schema import ColumnTypes, column

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENDING = ".zst"  # of a packed member
MOST_BYTES = 4 << 20  # that a member may unpack to. A larger one is stored plain.

_LARGE_BOARD = 64  # bytes
# Against zstd's defaults, this takes a fifteenth more space, and a third less time to pack.
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,  # Fewer and longer matches unpack sooner.
}
# Among shuffled boards, matches save a sixth of the space, and finding them takes half of the time.
_QUICK_OPTIONS = _OPTIONS | {
    zstd.CompressionParameter.target_length: 1000,  # At this level, it is the search's stride.
    1002: 1,  # ZSTD_c_literalCompressionMode: keep Huffman's code, which a stride turns off.
}


def packed_columns(types: ColumnTypes) -> list[str]:
    """Those that take little time to unpack, beside the time that a position takes to encode.

    A small board is encoded too quickly for that, and policies and arrays are too large. A solver's
    rows, which have no board and one side to move, are tiny as they are.
    """
    if "board" in types:
        is_worth_it = math.prod(types["board"].shape) >= _LARGE_BOARD
    else:
        is_worth_it = types["to_play"].constant is None
    if not is_worth_it:
        return []
    return [
        name
        for name, held in types.items()
        if name in ("board", "cells")
        or not (held.shape or column(name).lengths or held.constant is not None)
    ]


def packer_of(types: ColumnTypes) -> Callable[[bytes], bytes]:
    """For the members of shuffled blocks. Lists of moves share their openings even there."""
    return pack if "board" in types else pack_repeats


def pack(data: bytes | memoryview) -> bytes:
    """One frame of zstd, which states its size. Another version of zstd may give other bytes."""
    return zstd.compress(data, options=_QUICK_OPTIONS)


def pack_repeats(data: bytes | memoryview) -> bytes:
    """`pack`, for rows that have much in common, such as those of one game."""
    return zstd.compress(data, options=_OPTIONS)


def unpack(frames: bytes | memoryview, size: int) -> np.ndarray:
    """uint8 (size,): the content of frames that lie end to end. Any other size is a `ValueError`.

    Unlike `zstd`, pyarrow takes many frames in one call. Each call lets go of the GIL, and may wait
    milliseconds to get it back from the training loop.
    """
    import pyarrow as pa

    try:
        content = pa.decompress(frames, size, "zstd", memory_pool=pa.system_memory_pool())
    except OSError as error:
        raise ValueError(f"a packed member cannot be unpacked ({error})") from error
    return np.frombuffer(content, np.uint8)


def member_size(frame: bytes | memoryview) -> int:
    """What a packed member says that it unpacks to. Raises `ValueError` unless that may be true."""
    try:
        size = zstd.get_frame_info(frame).decompressed_size
    except zstd.ZstdError as error:
        raise ValueError("a packed member is not zstd") from error
    if not size or size > MOST_BYTES:
        raise ValueError(f"a packed member does not state a size of up to {MOST_BYTES:,} bytes")
    return size


def unpack_member(frame: bytes | memoryview) -> bytes:
    return unpack(frame, member_size(frame)).tobytes()
