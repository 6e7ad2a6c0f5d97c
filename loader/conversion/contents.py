"""Items → the content of each data file: whole if it is small, else as a stream."""

import contextlib
import io
import itertools
import operator
from collections import Counter
from collections.abc import Generator, Iterator, Sequence

from loader.conversion import archives
from loader.conversion.partial import without_cut_end
from loader.conversion.sources import Item
from loader.conversion.unpacking import translate_errors
from loader.readers import File
from loader.readers.records import ReadOptions
from loader.readers.tables import parquet
from loader.readers.text import Rewound, Stream
from loader.storage import DiskPath, WritablePath
from loader.threads import OrderedMap

SMALL_FILE = 1 << 20
_DOWNLOADS = 16
_CUT = "incomplete last games or rows dropped from {}, which is cut short"


def texts(
    sources: Sequence[WritablePath],
    items: Sequence[Item],
    wanted: ReadOptions,
    counts: Counter[str],
) -> Generator[File, None, None]:
    """Each data file among the items. Its stream works only until the next file is asked for."""
    by_file = itertools.groupby(items, operator.attrgetter("source", "path"))
    files = [(sources[source].at(path), list(group)) for (source, path), group in by_file]
    with contextlib.ExitStack() as cleanup:
        contents: Iterator[bytes | None] = map(_read_if_small, files)
        if not all(isinstance(source, DiskPath) for source in sources):
            # Most files are tiny, and one request after another would be all waiting.
            downloads = OrderedMap(_read_if_small, files, "download", _DOWNLOADS, io=True)
            contents = cleanup.enter_context(downloads)
        for (file, group), content in zip(files, contents, strict=True):
            if content is None or archives.is_packed(file.path):
                yield from _unpacked(file, content, group, wanted, counts)
            else:
                yield File(content, str(file), group[0].named)


def _read_if_small(entry: tuple[WritablePath, list[Item]]) -> bytes | None:
    file, group = entry
    return file.read_source(group[0].size) if group[0].size <= SMALL_FILE else None


def _unpacked(
    file: WritablePath,
    content: bytes | None,
    group: list[Item],
    wanted: ReadOptions,
    counts: Counter[str],
) -> Iterator[File]:
    """The data files in a large or packed file. `content` is its bytes, if they were fetched."""
    size = group[0].size
    stream = file.open_source(size) if content is None else io.BufferedReader(io.BytesIO(content))
    named = group[0].named and not archives.is_archive(file.path)

    def at_a_cut() -> None:
        counts[_CUT.format(file.path.rpartition("/")[2])] = 1  # A tar may meet its cut twice.

    with stream, translate_errors(file):
        opened: Iterator[tuple[Stream, str]]
        if members := [item.member for item in group if item.member]:
            opened = (archives.zip_member(stream, member, str(file)) for member in members)
        else:
            opened = archives.texts(stream, str(file), counts, at_a_cut if wanted.partial else None)
        for text, name in opened:
            if wanted.partial and text is not stream:
                text = without_cut_end(text, name, named, wanted, at_a_cut)
            head = text.read(SMALL_FILE)
            if wanted.partial and not head:  # Nothing of it is whole.
                continue
            if len(head) < SMALL_FILE:
                yield File(head, name, named)
            elif text is stream and head.startswith(parquet.MAGIC):  # Its reader seeks.
                stream.seek(0)
                yield File(stream, name, named)
            else:
                yield File(Rewound(head, text), name, named)
