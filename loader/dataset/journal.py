"""A journal: the file in which a writer's games outlive its process, until they are committed.

The writer appends each game to it, and holds it locked. So a journal that nobody holds is a dead
writer's. Locks may lie, though. Whoever takes a journal therefore first appends a *seal*, and reads
only what comes before that. A writer that still lives then sees that its next game has not landed
where it should, and starts another journal with it.

A journal is deleted only once all of its games are committed.

A record is one line of JSON, with the name, dtype and row shape of each column. Then come a uint32
for the bytes of each column, the columns' values, and last the spans of the game's origins.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import io
import json
import os
import re
import secrets
import stat
import struct
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader.dataset.folder import LOG_FOLDER
from loader.dataset.log import signed, unless_lost, unsigned
from loader.dataset.manifest import BAD_JSON, check_version
from loader.errors import LostFileError, StorageError, warn
from loader.storage import DiskPath, ReadablePath
from loader.table.origins import SPAN, Origins
from loader.table.positions import Positions
from loader.table.schema import ColumnType, check_types

FOLDER = "journals"  # in a dataset on a disk
FOLDER_VARIABLE = "BOARD_LOADER_JOURNALS"  # names the folder for all datasets in buckets
NAME = r"([0-9a-f]{16})\.journal"  # after the journal's id

# Each record, and the seal, begins with the 8 random bytes of the journal's id. So a record can be
# found even after a damaged one.
_RECORD_HEAD = struct.Struct("<IIQ")  # the game's number, a CRC-32, and the bytes that follow
_SEAL = b"sealed"
_MAY_NOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS)

# For each column: its name, its dtype, and the shape of a row, or None if it is one constant.
Layout = tuple[tuple[str, np.dtype, tuple[int, ...] | None], ...]

_open_files = weakref.WeakSet[io.FileIO]()


def _close_inherited_files() -> None:
    """A forked child would otherwise hold its parent's locks, even after the parent's death."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)


@dataclass(frozen=True)
class Header:
    """What a journal's first line says.

    Attributes:
        log: That of the dataset to which the games belong.
        after: No commit up to this one has any of them.
        holdout: The writer's share, if it knew of any.
        inherits: The writer named no share, so the dataset's comes first.
    """

    log: str
    after: int
    holdout: float | None
    inherits: bool


@dataclass(eq=False)
class Journal:
    """A journal's file, and the record of each of its games by the game's number."""

    file: DiskPath
    header: Header
    records: dict[int, bytes]

    @property
    def id(self) -> str:
        return _id_of(self.file)


class OwnJournal(Journal):
    """One that this process writes. Its file is made with the first game.

    Attributes:
        positions: Of all its games.
        size: The bytes that it has written.
        is_open: It takes more games.
        is_appending: Only a signal handler that has interrupted `append` can find this set.
    """

    def __init__(self, root: ReadablePath, header: Header) -> None:
        folder, prefix = _place(root)
        super().__init__(folder / f"{prefix}{secrets.token_hex(8)}.journal", header, {})
        self.positions, self.is_open, self.is_appending = 0, True, False
        self._is_in_dataset = isinstance(root, DiskPath)
        self._mark = bytes.fromhex(self.id)
        self._stream: io.FileIO | None = None
        self.size = 0

    def append(self, record: bytes, positions: int) -> bool:
        """Add a game. Returns False if it needs another journal."""
        if self.is_appending:
            return False
        try:
            self.is_appending = True
            if not self.is_open:
                return False
            self.is_open = False  # After a write that is cut short, its size is not known.
            number = len(self.records)
            head = _RECORD_HEAD.pack(number, zlib.crc32(record, number), len(record))
            if not self._write(self._mark + head + record):
                self.release()
                return False
            self.records[number] = record
            self.positions += positions
            self.is_open = True
            return True
        except OSError as error:
            raise self._fault(error) from error
        finally:
            self.is_appending = False

    def release(self) -> None:
        """Give up the lock."""
        if self._stream:
            with contextlib.suppress(OSError):  # A network's disk may report a late fault here.
                self._stream.close()

    def _write(self, data: bytes) -> bool:
        """Returns False if the data came after a seal, and so does not count."""
        if not self._stream:
            self._stream = self._create()
            data = signed(vars(self.header)) + data
        try:
            written = self._stream.write(data)
        except OSError as error:
            if error.errno != errno.ESTALE:  # NFS says so once another machine has deleted it.
                raise
            return False
        if written != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.size += written
        return self._stream.tell() == self.size

    def _create(self) -> io.FileIO:
        mode = 0o777 if self._is_in_dataset else 0o700  # A bucket's games may be private.
        os.makedirs(os.path.dirname(self.file.path), mode, exist_ok=True)
        stream = io.FileIO(self.file.path, "a")
        _open_files.add(stream)
        _lock(stream, fcntl.LOCK_EX)  # If another was quicker, its seal will show that.
        return stream

    def _fault(self, error: OSError) -> StorageError:
        remedy = "Check the disk, its free space and its permissions"
        if not self._is_in_dataset:
            remedy += f", or name another lasting folder in {FOLDER_VARIABLE}"
        return StorageError(
            f"{self.file}: cannot write it ({error.strerror or error}), so this game was not "
            f"added. {remedy}."
        )


class JournalGame(NamedTuple):
    positions: Positions
    spans: np.ndarray  # SPAN (s,)

    @property
    def key(self) -> int:
        """The word of its digest that decides a holdout."""
        return int(self.spans["key"][0])


def pack_game(positions: Positions, origins: Origins) -> bytes:
    columns = positions.columns
    layout = tuple([(n, v.dtype, v.shape[1:] if v.ndim else None) for n, v in columns.items()])
    values = [each.tobytes() for each in columns.values()]
    sizes = struct.pack(f"<{len(values)}I", *map(len, values))
    return b"".join([_layout_line(layout), sizes, *values, origins.spans.tobytes()])


def unpack_game(record: bytes) -> JournalGame:
    """Raises one of `blocks.MALFORMED`. The columns' values are not checked."""
    start = record.index(b"\n") + 1
    layout = _layout_of(record[:start])
    sizes = np.frombuffer(record, "<u4", len(layout), start).tolist()
    start += 4 * len(layout)
    columns = {}
    for (name, dtype, shape), size in zip(layout, sizes, strict=True):
        values = np.frombuffer(record[start : start + size], dtype)
        columns[name] = values.reshape(() if shape is None else (-1, *shape))
        start += size
    return JournalGame(Positions(columns), np.frombuffer(record[start:], SPAN))


def journal_files(root: ReadablePath) -> list[DiskPath]:
    """The dataset's journals that this machine can see, of living writers and of dead ones."""
    folder, prefix = _place(root)
    with contextlib.suppress(StorageError):  # Some readers may not list.
        names = [name for name in folder.names(prefix) if re.fullmatch(prefix + NAME, name)]
        return [folder / name for name in sorted(names)]
    return []


@contextlib.contextmanager
def taken(file: DiskPath) -> Iterator[Journal | None]:
    """Seal a dead writer's journal, and yield it. Any number of processes may do so at once.

    Yields None if its writer lives, if it has no game, or if this process may not write to it.
    """
    with contextlib.ExitStack() as stack:
        data = None
        try:
            stream = stack.enter_context(io.FileIO(file.path, "r+", opener=_open_to_append))
            _open_files.add(stream)
            if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and _lock(stream, fcntl.LOCK_SH):
                data = _sealed_content(stream, file)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ELOOP, *_MAY_NOT_WRITE):
                raise StorageError(f"{file}: cannot take it ({error.strerror}).") from error
        journal = None if data is None else _parse(data, file)
        if data is not None and not journal:
            file.delete()
        yield journal


def read_header(file: DiskPath) -> Header | None:
    """Without taking the journal. None if it is gone or damaged."""
    return unless_lost(_header, _content(file), file)


def check_journal(file: DiskPath) -> None:
    """Raise if it is damaged, without taking it. Its writer may be adding a game just now."""
    data = _content(file)
    records, is_whole = _records(data, file)
    if not is_whole:
        raise LostFileError(
            f"{file} is damaged, so only {len(records):,} of its games can be committed. Restore "
            "it from a copy. Otherwise `board-loader repair` commits those, once its writer ends."
        )
    if records:
        _header(data, file)


def _content(file: DiskPath) -> bytes:
    """All that is before any seal. Nothing if it is gone, is no plain file, or may not be read."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # as in `_open_to_append`
    with contextlib.suppress(OSError), io.FileIO(os.open(file.path, flags)) as stream:
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            return stream.readall().partition(bytes.fromhex(_id_of(file)) + _SEAL)[0]
    return b""


def _place(root: ReadablePath) -> tuple[DiskPath, str]:
    """The folder of a dataset's journals, and how their names begin."""
    if isinstance(root, DiskPath):
        return root / FOLDER, ""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    folder = os.environ.get(FOLDER_VARIABLE) or f"{state}/board-loader/journals"
    of_url = hashlib.sha256(str(root).encode()).hexdigest()[:16]
    return DiskPath(os.path.abspath(os.path.expanduser(folder))), f"{of_url}-"


def _id_of(file: DiskPath) -> str:
    return file.path.removesuffix(".journal")[-16:]


def _open_to_append(path: str, flags: int) -> int:
    """Others may have put a link or a pipe there. Neither is to be followed or waited for."""
    return os.open(path, flags | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)


def _lock(stream: io.FileIO, kind: int) -> bool:
    """Returns False if another holds the file."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This disk has no locks. The seal keeps the games safe all the same.
    return True


def _sealed_content(stream: io.FileIO, file: DiskPath) -> bytes:
    """Seal the journal, unless that has been done, and return all that is before the seal."""
    seal, data = bytes.fromhex(_id_of(file)) + _SEAL, stream.readall()
    with contextlib.suppress(*BAD_JSON):
        check_version(json.loads(data.partition(b"\n")[0]), file)
    while seal not in data:  # On a disk that is all but full, the next write raises.
        stream.write(seal)
        stream.seek(0)
        data = stream.readall()
    return data.partition(seal)[0]


def _parse(data: bytes, file: DiskPath) -> Journal | None:
    """None if it has no whole game."""
    records, is_whole = _records(data, file)
    if not is_whole:
        warn(f"{file} is damaged, so only {len(records):,} of its games can be committed.")
    return Journal(file, _header(data, file), records) if records else None


def _header(data: bytes, file: DiskPath) -> Header:
    try:
        header = Header(**unsigned(data.partition(b"\n")[0], file))
        has_share = header.holdout is None or 0 <= header.holdout <= 1
        if not (re.fullmatch(LOG_FOLDER, header.log) and type(header.after) is int and has_share):
            raise ValueError("its first line has a wrong value")
    except BAD_JSON as error:
        raise damaged(file, error) from error
    return header


def _records(data: bytes, file: DiskPath) -> tuple[dict[int, bytes], bool]:
    """The good records by their games' numbers, and whether no game is lost to damage."""
    _, *pieces = data.split(bytes.fromhex(_id_of(file)))
    records, is_damaged = {}, False
    for piece in pieces:
        if len(piece) < _RECORD_HEAD.size:
            continue
        number, crc, size = _RECORD_HEAD.unpack_from(piece)
        record = piece[_RECORD_HEAD.size :][:size]
        if zlib.crc32(record, number) == crc:
            records[number] = record
        elif len(record) == size:  # A shorter one is torn: its writer died inside `add_game`.
            is_damaged = True
    return records, not is_damaged and list(records) == list(range(len(records)))


def damaged(file: DiskPath, cause: Exception) -> LostFileError:
    return LostFileError(f"{file} is damaged ({cause}). Restore it from a copy, or delete it.")


# A writer's games have few layouts, and JSON would take longer than all the rest.
@functools.lru_cache(maxsize=64)
def _layout_line(layout: Layout) -> bytes:
    described = [[name, dtype.name, shape] for name, dtype, shape in layout]
    return json.dumps(described, separators=(",", ":")).encode() + b"\n"


@functools.lru_cache(maxsize=64)
def _layout_of(line: bytes) -> Layout:
    types = {
        name: ColumnType(dtype, constant=0) if shape is None else ColumnType(dtype, tuple(shape))
        for name, dtype, shape in json.loads(line)
    }
    check_types(types)  # This allows only numbers.
    return tuple(
        (name, np.dtype(held.dtype), held.shape if held.constant is None else None)
        for name, held in types.items()
    )
