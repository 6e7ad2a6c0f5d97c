"""Parquet. Only the columns that are used are read, and by a task only its own row groups."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader.errors import DataError
from loader.readers import text
from loader.readers.format import Head
from loader.readers.tables import rows
from loader.readers.tables.rows import Rows, Table, as_text, in_blocks
from loader.readers.tables.text_rows import SAMPLE_ROWS

MAGIC = b"PAR1"

_BYTES_IN_MEMORY = 64 << 20  # of a file that had to be unpacked
_BATCH_ROWS = 1 << 12


def recognise(head: Head) -> bool:
    return head.data.startswith(MAGIC)


@contextlib.contextmanager
def copied(stream: text.Stream) -> Iterator[text.Stream]:
    """Parquet's index is at its end, so a file that is being unpacked needs a nameless copy."""
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as copy:
        while data := stream.read(text.PIECE):
            copy.write(data)
        yield copy


def open_table(stream: text.Stream, file: str, head: Head) -> Table:
    with _damage_named(file):
        # Without a size for its buffer, pyarrow reads the whole of a row group's column at once.
        opened = pq.ParquetFile(
            stream, buffer_size=text.PIECE, pre_buffer=False, page_checksum_verification=True
        )
        names = opened.schema_arrow.names
    groups = [opened.metadata.row_group(number) for number in range(opened.num_row_groups)]
    starts = np.cumsum([0, *(group.num_rows for group in groups)])

    def tables(columns: list[str], start: int, stop: int) -> Iterator[pa.Table]:
        """The rows from `start` to `stop`."""
        numbers = np.flatnonzero((starts[:-1] < stop) & (starts[1:] > start)).tolist()
        at = int(starts[numbers[0]]) if numbers else stop
        with _damage_named(file):
            size = min(_BATCH_ROWS, max(stop - at, 1))
            batches = opened.iter_batches(size, numbers, columns, use_threads=False)
            while at < stop:
                batch = next(batches, None)
                if batch is None:
                    raise pa.ArrowInvalid("it has fewer rows than its index says")
                yield pa.table(batch[max(start - at, 0) : stop - at])
                at += len(batch)

    def sample(name: str) -> list[str]:
        found = tables([name], 0, min(SAMPLE_ROWS, int(starts[-1])))
        return [cell for table in found for cell in as_text(table[name]).drop_null().to_pylist()]

    def blocks(columns: list[str], start: int, stop: int) -> Iterator[Rows]:
        for first, table in in_blocks(tables(columns, max(start - 1, 0), stop), start):
            before, cells = (table.slice(0, 1), table.slice(1)) if first else (None, table)
            yield Rows(file, names, cells, first + 1 + np.arange(len(cells)), first, before)

    def sections(is_wanted: Callable[[str], bool], size: int) -> Iterator[Iterable[Rows]]:
        columns = list(filter(is_wanted, names))
        edges, held = {0, int(starts[-1])}, 0
        for group, end in zip(groups, starts[1:].tolist(), strict=True):
            held += group.total_byte_size
            if size and held >= size:
                # The next block's start, such that the row before it is in the next group too.
                edges.add(min((end // rows.BLOCK_ROWS + 1) * rows.BLOCK_ROWS, int(starts[-1])))
                held = 0
        for start, stop in list(itertools.pairwise(sorted(edges))) or [(0, 0)]:
            yield blocks(columns, start, stop)

    return Table(names, sample, sections)


@contextlib.contextmanager
def _damage_named(file: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The disk failed, and not the file.
            raise
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise DataError(
            f"{file} is damaged or cut short, or is not Parquet ({reason}). Fetch it again."
        ) from error
