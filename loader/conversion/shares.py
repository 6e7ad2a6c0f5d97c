"""One large file, read by several tasks at once.

A compressed file can only be read from its start. So each of n tasks streams through all of it, and
cuts it into the same *sections* of whole games. Task k parses only its *share*: the sections k,
k + n, and so on. Nothing is stored or sent between tasks, any of them can run again alone, and each
knows the number of every line. The price is that the file is unpacked n times, so it is never
converted faster than one core unpacks it.

Parquet has an index, so there each task reads only the row groups of its own sections.
"""

import contextlib
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loader import readers
from loader.conversion import archives
from loader.conversion.contents import texts
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import ReadStats, read_files
from loader.conversion.runner import Task, TaskResult
from loader.conversion.sources import Item
from loader.conversion.unpacking import translate_errors
from loader.readers.records import ReadOptions
from loader.readers.text import Stream, can_seek
from loader.storage import WritablePath
from loader.storage.versions import changed, version_of

_SMALLEST_SHARE = 1 << 20  # by `Item.weight`
_LARGEST_SECTION = 8 << 20  # bytes
_SECTIONS_A_SHARE = 16  # or more, so that the shares come out about equal


class SharedFile(NamedTuple):
    item: Item
    shares: int

    @property
    def section_bytes(self) -> int:
        return min(self.item.weight // (_SECTIONS_A_SHARE * self.shares), _LARGEST_SECTION)


class _ShareRead(NamedTuple):
    """What a task returns. Its outputs are those of its sections, one after another."""

    sections: list[ReadStats]
    version: object  # a checksum of the file or its stored version, or None if it is one section


def share_large_files(items: Sequence[Item], workers: int) -> tuple[list[SharedFile], list[Item]]:
    """The files that are more than one worker's part of the work and may be cut, and the others."""
    weights = [item.weight for item in items]
    total = sum(weights)
    shared, others = [], []
    for item, weight in zip(items, weights, strict=True):
        shares = min(math.ceil(workers * weight / total), weight // _SMALLEST_SHARE)
        name = item.member.filename if item.member else item.path
        if shares > 1 and not archives.is_archive(name) and readers.may_have_sections(name):
            shared.append(SharedFile(item, shares))
        else:
            others.append(item)
    return shared, others


def read_share(
    sources: Sequence[WritablePath],
    shared: SharedFile,
    share: int,
    wanted: ReadOptions,
    options: BuildOptions,
    strict: bool,
) -> Task:
    """Yields what `read_files` does, for each section of the share with this number."""
    stats, counts = [], Counter[str]()
    with contextlib.closing(texts(sources, [shared.item], wanted, counts)) as files:
        file = next(files, None)
        if not file or isinstance(file.content, bytes):  # It unpacked to little.
            if share == 0:
                small, first = [file] if file else [], ReadStats(counts=counts)
                stats.append((yield from read_files(small, first, wanted, options, strict)))
            return _ShareRead(stats, None)

        content = file.content if can_seek(file.content) else _Checksummed(file.content)
        sections = readers.split(file._replace(content=content), wanted, shared.section_bytes)
        with translate_errors(file.name):
            for number, section in enumerate(sections):
                if number % shared.shares == share:
                    reading = read_files([section], ReadStats(), wanted, options, strict)
                    stats.append((yield from reading))
        version = content.checksum if isinstance(content, _Checksummed) else version_of(content)
    if share == 0:
        stats[0].counts += counts
    return _ShareRead(stats, version if number else None)


def by_section(
    sources: Sequence[WritablePath], item: Item, shares: Sequence[TaskResult]
) -> list[TaskResult]:
    """The results of a file's shares, as if each section in turn had been read by a task.

    Copies of a game, and bad rows, then come in the file's order whatever the number of shares.
    """
    if len({share.returned.version for share in shares}) > 1:
        raise changed(sources[item.source].at(item.path))
    rounds = itertools.zip_longest(*map(_sections_of, shares))
    sections = [section for each in rounds for section in each if section]
    for section in sections[1:]:
        section.returned.files = 0  # The first has counted it.
    return sections


def _sections_of(share: TaskResult) -> Iterator[TaskResult]:
    outputs = iter(share.outputs)
    for stats in share.returned.sections:
        yield TaskResult(list(itertools.islice(outputs, len(stats.chunks))), stats)


class _Checksummed:
    """A stream with the CRC-32 of what was read, to show whether all tasks read the same file."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.checksum = 0

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        self.checksum = zlib.crc32(data, self.checksum)
        return data
