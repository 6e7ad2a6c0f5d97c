"""Cutting a text into sections that can be read apart, while it streams by."""

import itertools
import operator
import re
from collections.abc import Iterator

import numpy as np

from loader.readers import text

_LF, _CR = b"\n\r"


def cut(stream: text.Stream, boundary: re.Pattern[bytes], size: int) -> Iterator[text.Section]:
    """Sections of `size` bytes or more, which end where a match of `boundary` does.

    The same bytes are always cut at the same places. A section can be read only until the next is
    asked for, and is never held whole, so a text with no boundary is simply one long section.
    """
    for line, chunks in itertools.groupby(_chunks(stream, boundary, size), operator.itemgetter(0)):
        yield text.Section((chunk for _, chunk in chunks), line)


def _chunks(
    stream: text.Stream, boundary: re.Pattern[bytes], size: int
) -> Iterator[tuple[int, bytes]]:
    """The text in chunks, each after the number of its section's first line."""
    first_line = line = 1
    missing = size  # bytes, before the section may end
    after_cr = False
    for data in text.utf8(stream):
        if after_cr and data.startswith(b"\n"):  # Two reads have parted a CRLF.
            line -= 1
        after_cr = data.endswith(b"\r")
        # A boundary that lies across two reads is missed, and the next one serves as well.
        while missing < len(data) and (found := boundary.search(data, max(missing, 0))):
            last, data = data[: found.end()], data[found.end() :]
            yield first_line, last
            first_line = line = line + _count_line_ends(last)
            missing = size
        yield first_line, data
        line += _count_line_ends(data)
        missing -= len(data)


def _count_line_ends(data: bytes) -> int:
    """LF, CRLF and a lone CR each end a line. This is several times as fast as `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)
    is_end = codes == _LF
    if _CR in data:
        is_cr = codes == _CR
        is_end[1:] &= ~is_cr[:-1]
        is_end |= is_cr
    return int(np.count_nonzero(is_end))
