"""rejects.parquet: every row that was set aside, with its file, line, text and reason."""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader.storage import Folder

_SCHEMA = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "text": pa.string(), "reason": pa.string()}
)


def write_rejects(file: Folder, batches: Iterable[np.ndarray]) -> None:
    """Each batch is the uint8 JSON of a list of rows. Only the compressed file is held whole."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd") as writer:
        for batch in batches:
            names, lines, texts, reasons = zip(*json.loads(batch.tobytes()), strict=True)
            # A file's name need not be valid Unicode, but Parquet's strings must be.
            files = [name.encode(errors="backslashreplace").decode() for name in names]
            writer.write_table(pa.table([files, lines, texts, reasons], schema=_SCHEMA))
    file.replace(sink.getvalue().to_pybytes())
