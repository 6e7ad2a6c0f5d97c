"""Finding the files to read, and sharing them out by bytes."""

import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loader import readers
from loader.conversion import archives, selection
from loader.conversion.unpacking import (
    COMPRESSED_ENDINGS,
    CutShortError,
    Unpacked,
    translate_errors,
)
from loader.dataset.manifest import holds_dataset
from loader.errors import DataError, MissingError, UsageError
from loader.readers import divided
from loader.readers.text import PIECE
from loader.storage import DiskPath, ReadablePath, WritablePath, require_writable
from loader.storage.paths import Listed

_TASK_BYTES = 64 << 20
_FILE_COST = 32 << 10  # opening a file takes about as long as parsing this many bytes
_TYPICAL_EXPANSION = 20
_SIBLINGS = "siblings of divided files passed over (give one alone to read it)"
_PACKED_COPIES = "compressed files passed over, since they lie beside their unpacked form"


class Item(NamedTuple):
    """A file to read, or one member of a zip."""

    source: int  # its source's index in `Sources.folders`
    path: str
    size: int
    named: bool = False  # by the user
    member: zipfile.ZipInfo | None = None

    @property
    def weight(self) -> int:
        """About how much work it is to read, in bytes of plain text."""
        if self.member:
            return _FILE_COST + self.member.file_size
        packed = self.path.lower().endswith(COMPRESSED_ENDINGS)
        return _FILE_COST + self.size * (_TYPICAL_EXPANSION if packed else 1)


@dataclass(frozen=True)
class Sources:
    folders: list[WritablePath]  # and single files
    datasets: list[ReadablePath]
    items: list[Item]  # in `folders`
    passed_over: Counter[str]

    @property
    def all(self) -> list[ReadablePath]:
        return [*self.folders, *self.datasets]


def find_sources(named: Sequence[ReadablePath]) -> Sources:
    """Sort the sources into datasets and others, and list the files to read in the others."""
    folders = []
    datasets = {}
    passed_over = Counter[str]()
    for source in named:
        if not _is_file(source) and holds_dataset(source):
            datasets[identity_of(source)] = source
        else:
            folders.append(require_writable(source, "a source of files"))
    items = _find_items(folders, passed_over)
    if not (items or datasets):
        raise DataError(*as_notes(passed_over), no_data(named))
    return Sources(folders, list(datasets.values()), items, passed_over)


def identity_of(path: ReadablePath) -> str:
    """A text that is equal for all routes to one file or folder, links included."""
    return path.identity() if isinstance(path, WritablePath) else str(path)


def _is_file(source: ReadablePath) -> bool:
    return isinstance(source, DiskPath) and os.path.isfile(source.path)


def _find_items(sources: Sequence[WritablePath], passed_over: Counter[str]) -> list[Item]:
    """Every data file once, however many routes lead to it, sorted by path."""
    files: dict[str, Item] = {}
    named = []
    for number, source in enumerate(sources):
        try:
            size = source.size()
        except MissingError as error:
            raise UsageError(f"{source} does not exist. Check the path of the source.") from error
        if size is None:
            for path, size, identity in _files_in(source, passed_over):
                files.setdefault(identity, Item(number, path, size))
        else:
            named.append((source.identity(), Item(number, source.path, size, named=True)))

    # `convert folder/* DEST` names the siblings of data files too, and those are never data.
    all_items = [*files.values(), *(item for _, item in named)]
    paths = {item.path.removesuffix(".gz") for item in all_items}
    for identity, item in named:
        plain = item.path.removesuffix(".gz")
        is_temporary_copy = plain.endswith(".tmp") and plain.removesuffix(".tmp") in paths
        if plain + divided.ENDING in paths or (len(sources) > 1 and _is_sibling(item)):
            passed_over[_SIBLINGS] += 1
        elif not is_temporary_copy:
            files[identity] = files.get(identity, item)._replace(named=True)

    sizes = {item.path: item.size for item in files.values()}
    wanted = []
    for item in files.values():
        if _is_other_copy(item, sizes):
            passed_over[_PACKED_COPIES] += 1
        elif not _is_gzip_copy(item, sizes, sources):
            wanted.append(item)
    return [part for item in sorted(wanted) for part in _unzipped(item, sources, passed_over)]


def as_notes(counts: Counter[str]) -> list[str]:
    return [f"{what}: {count:,}" for what, count in sorted(counts.items()) if count]


def no_data(sources: Sequence[ReadablePath]) -> DataError:
    where = str(sources[0])
    if len(sources) > 1:
        where += f" or {len(sources) - 1} other sources"
    return DataError(
        f"No data was found in {where}. Looked, in every folder and every zip or tar, for "
        f"{readers.LOOKED_FOR} (or the same compressed). To read rows from a file of another name, "
        "give that file itself as the source, unpacking it first if it is in an archive."
    )


def split_into_tasks(items: Sequence[Item], workers: int) -> list[tuple[tuple[Item, ...], int]]:
    """Cut the items into runs of about equal weight, one for each task. Returns run and weight.

    A run is a tuple, which Ray pickles whole. It would go through a list item by item.
    """
    item_weights = [item.weight for item in items]
    target = min(_TASK_BYTES, max(sum(item_weights) // (4 * max(workers, 1)), 1 << 18))
    runs: list[list[Item]] = []
    weights: list[int] = []
    for item, weight in zip(items, item_weights, strict=True):
        if not runs or weights[-1] + weight > target:
            runs.append([])
            weights.append(0)
        runs[-1].append(item)
        weights[-1] += weight
    # An oversized file goes first, lest it start last. The others keep the order of their paths.
    order = sorted(range(len(runs)), key=lambda run: -max(weights[run], target))
    return [(tuple(runs[run]), weights[run]) for run in order]


def _files_in(folder: WritablePath, passed_over: Counter[str]) -> list[Listed]:
    listed = folder.walk(selection.is_worth_listing)
    files = [(file.path[len(folder.path) :], file) for file in listed]
    return list(selection.select(lambda: files, passed_over, in_archive=False))


def _is_sibling(item: Item) -> bool:
    """Whether it accompanies a divided file. One that holds more than its name's moves is data."""
    name = readers.plain_name(item.path.rpartition("/")[2])
    is_short = item.size <= 2 * len(name)
    return divided.is_sibling(name) and (is_short or name.endswith(divided.SIBLING_ENDING))


def _is_gzip_copy(item: Item, sizes: dict[str, int], sources: Sequence[WritablePath]) -> bool:
    """Whether it is X.gz beside X, as `gzip -k` leaves them. Raises if their sizes differ."""
    plain = item.path.removesuffix(".gz")
    if plain == item.path or plain not in sizes:
        return False
    file = sources[item.source].at(item.path)
    # The last bytes have the size of the content, or of its last member if it has several.
    stated_size, _ = file.read_range(max(item.size - 4, 0), 4)
    is_stated = int.from_bytes(stated_size, "little") == sizes[plain] % 2**32
    if not (is_stated or _unpacked_size(file, item.size) == sizes[plain]):
        raise DataError(
            f"{file} and the file beside it without .gz differ, so one may be cut short or out of "
            "date. Remove or rename that one."
        )
    return True


def _unpacked_size(file: WritablePath, packed_size: int) -> int | None:
    """None if it is cut short."""
    size = 0
    with file.open_source(packed_size) as stream, translate_errors(file):
        unpacked = Unpacked(stream, str(file))
        try:
            while data := unpacked.read(PIECE):
                size += len(data)
        except CutShortError:
            return None
    return size


def _is_other_copy(item: Item, sizes: dict[str, int]) -> bool:
    """Whether it is X.bz2, X.xz or X.zst beside X. These need not state their content's size."""
    return item.path.endswith((".bz2", ".xz", ".zst")) and item.path.rpartition(".")[0] in sizes


def _unzipped(
    item: Item, sources: Sequence[WritablePath], passed_over: Counter[str]
) -> Iterator[Item]:
    """An item for each member of a zip that is to be read. Any other file stays one item."""
    if not item.path.lower().endswith(".zip"):
        yield item
        return
    file = sources[item.source].at(item.path)
    for member in archives.zip_members(file, item.size, passed_over):
        yield item._replace(member=member)
