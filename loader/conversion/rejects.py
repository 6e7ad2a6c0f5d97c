"""rejects.parquet: every row that was set aside, with its file, line, text and reason."""

import itertools
import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader.storage import WritablePath

_GROUP = 1 << 18
_SCHEMA = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "text": pa.string(), "reason": pa.string()}
)


def write_rejects(file: WritablePath, batches: Iterable[np.ndarray]) -> None:
    """Each batch is the uint8 JSON of a list of rows. Only the compressed file is held whole."""
    rows = (row for batch in batches for row in json.loads(batch.tobytes()))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd") as writer:
        # Up to one group, sorting makes the bytes independent of how the work was shared out.
        while group := sorted(itertools.islice(rows, _GROUP)):
            names, lines, texts, reasons = zip(*group, strict=True)
            # A file's name need not be valid Unicode, but Parquet's strings must be.
            files = [name.encode(errors="backslashreplace").decode() for name in names]
            writer.write_table(pa.table([files, lines, texts, reasons], schema=_SCHEMA))
    data = sink.getvalue().to_pybytes()
    if not file.exists() or file.read() != data:
        file.replace(data)
