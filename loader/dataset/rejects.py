"""rejects.parquet: every row that was set aside, with its file, line, text and reason."""

import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader.dataset.folder import REJECTS
from loader.dataset.manifest import Build
from loader.dataset.tracing import read_origins
from loader.errors import DataError, MissingError
from loader.storage import ReadablePath, WritablePath
from loader.table.origins import NO_ORIGINS

_REMEDY = "Restore it from a copy, or repeat the conversion."
# The footer has the CRC-32 of the whole file, taken while its own digits are zeros.
_CHECKSUM = re.compile(rb"(?<=board-loader crc32 )[0-9a-f]{8}")
_GROUP = 1 << 18
_SCHEMA = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "text": pa.string(), "reason": pa.string()}
)


def write_rejects(
    file: WritablePath, batches: Iterable[np.ndarray], shortened: Callable[[str], str]
) -> None:
    """Each batch is the uint8 JSON of a list of rows. Only the compressed file is held whole.

    Args:
        shortened: Gives a file's path as it is to be stored.
    """
    rows = (row for batch in batches for row in json.loads(batch.tobytes()))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd") as writer:
        # Up to one group, sorting makes the bytes independent of how the work was shared out.
        while group := sorted(itertools.islice(rows, _GROUP)):
            names, lines, texts, reasons = zip(*group, strict=True)
            # A file's name need not be valid Unicode, but Parquet's strings must be.
            files = [shortened(name).encode(errors="backslashreplace").decode() for name in names]
            writer.write_table(pa.table([files, lines, texts, reasons], schema=_SCHEMA))
        writer.add_key_value_metadata({"checksum": "board-loader crc32 00000000"})
    data = _with_checksum(sink.getvalue().to_pybytes())
    if not file.exists() or file.read() != data:
        file.replace(data)


def check_rejects(root: ReadablePath, build: Build) -> None:
    """Raise unless the build's file of rejects is whole. Older ones have no checksum to compare."""
    file = root / f"{build.id}/{REJECTS}"
    try:
        data = file.read()
    except MissingError as error:
        if read_origins(root, build) is NO_ORIGINS:  # Both were deleted, to publish no names.
            return
        raise MissingError(f"{file} is missing. {_REMEDY}") from error
    if _with_checksum(data) != data or _count_rows(data) != build.counts["rejected"]:
        raise DataError(f"{file} is damaged. {_REMEDY}")


def _with_checksum(data: bytes) -> bytes:
    if not (found := list(_CHECKSUM.finditer(data))):
        return data
    before, after = data[: found[-1].start()], data[found[-1].end() :]
    return before + b"%08x" % zlib.crc32(before + b"00000000" + after) + after


def _count_rows(data: bytes) -> int | None:
    """By reading them all. None if that fails."""
    rows = 0
    try:
        file = pq.ParquetFile(io.BytesIO(data))
        if len(file.metadata.metadata or {}) > 1 and not _CHECKSUM.search(data):
            return None  # Besides Arrow's own entry it has ours, which is damaged.
        for batch in file.iter_batches(use_threads=False):
            batch.validate(full=True)
            rows += len(batch) if batch.schema == _SCHEMA else 0
    except (pa.ArrowException, OSError, ValueError):
        return None
    return rows
