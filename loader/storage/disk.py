"""Local and shared disks."""

import contextlib
import errno
import operator
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self

import psutil

from loader.errors import MissingError, StorageError
from loader.storage.paths import PARTIAL, Listed, NoConditionalWrites, WritablePath
from loader.storage.versions import changed, open_version

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_NO_HARD_LINKS = (*_UNSUPPORTED, errno.EPERM, errno.EMLINK)
# The types of file system that may cache what another machine has since changed.
_CACHING = ("fuse", "nfs", "cifs", "smb")


class DiskPath(WritablePath):
    """A file or folder on a disk. A file is written under a temporary name, and then renamed."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def at(self, path: str) -> Self:
        return type(self)(path)

    def read(self) -> bytes:
        try:  # Not `with self._faults`, which would cost more than reading a small file does.
            with open(self.path, "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            raise self._fault("read", error) from error

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                return _read_at(file, offset, min(length, size - offset)), size
        except OSError as error:
            raise self._fault("read", error) from error

    def read_source(self, size: int) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                before = os.fstat(file.fileno())
                if not stat.S_ISREG(before.st_mode):  # A pipe has neither a size nor a version.
                    return file.readall()
                data = _read_at(file, 0, size)
                after = os.fstat(file.fileno())
        except OSError as error:
            raise self._fault("read", error) from error
        if len(data) != size or before.st_size != size or _version(before) != _version(after):
            raise changed(self)
        return data

    def open_source(self, size: int) -> BinaryIO:
        with self._faults("read"):
            file = open(self.path, "rb", buffering=0)  # noqa: SIM115
            opened = _version(os.fstat(file.fileno()))

        def read(offset: int, length: int) -> tuple[bytes, int, object]:
            with self._faults("read"):
                data = _read_at(file, offset, length)
                after = os.fstat(file.fileno())
            if _version(after) != opened:
                raise changed(self)
            return data, after.st_size, opened

        return open_version(self, size, read, file.close)

    def size(self) -> int | None:
        with self._faults("read"):
            return None if os.path.isdir(self.path) else os.path.getsize(self.path)

    def walk(self, wanted: Callable[[str], bool] = bool) -> Iterator[Listed]:
        if not os.path.lexists(self.path):
            return
        # Following links could loop, so each real folder is entered once.
        top = os.path.realpath(self.path)
        pending = [(self.path, top)]  # each folder as it was reached, and with links resolved
        entered = {top}
        with self._faults("list"):
            while pending:
                folder, real = pending.pop()
                for entry in _entries(folder):
                    is_folder = entry.is_dir()
                    if not (is_folder or wanted(entry.name)):
                        continue
                    link = entry.is_symlink()
                    target = os.path.realpath(entry) if link else f"{real}/{entry.name}"
                    if not is_folder:
                        yield Listed(entry.path, _size(entry), target)
                    elif target not in entered:
                        entered.add(target)
                        pending.append((entry.path, target))

    def names(self, prefix: str = "") -> Iterator[str]:
        with self._faults("list"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            yield from (name for name in os.listdir(self.path) if name.startswith(prefix))

    def write(self, data: bytes) -> None:
        self.replace(data)

    def replace(self, data: bytes) -> None:
        with self.replacing() as file:
            file.write(data)

    def try_replace(self, data: bytes) -> bool:
        partial = self._partial_path()
        try:
            with open(partial, "wb") as file:
                file.write(data)
            os.replace(partial, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            return False
        return True

    @contextlib.contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Yield a stream to write to. It replaces the file if the block ends without an error."""
        with self._partial() as partial:
            with _synced(partial) as file:
                yield file
            self._rename_from(partial)

    def create(self, data: bytes) -> bool:
        with self._partial() as partial:
            with _synced(partial) as file:
                file.write(data)
            try:
                os.link(partial, self.path)
            except FileExistsError:
                # NFS repeats a request whose answer was lost, and then finds our own link.
                return os.stat(partial).st_nlink > 1
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                raise NoConditionalWrites(
                    f"{self}: this disk has no hard links ({error.strerror}), so writers cannot "
                    "share it safely. Use another disk, or an s3:// or gs:// URL."
                ) from error
            return True

    def move_to(self, target: WritablePath) -> None:
        folder = os.path.dirname(target.path)
        with self.at(target.path)._faults("write"):
            os.makedirs(folder, exist_ok=True)
            try:
                self.at(target.path)._rename_from(self.path)
            except FileNotFoundError as error:
                raise MissingError(f"{self}: no such file.") from error
        _sync_folder(folder)

    def delete(self) -> None:
        with self._faults("delete"), contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def prune(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def _is_surely_absent(self) -> bool:
        if _file_system_of(self.path).startswith(_CACHING):
            return False
        folder, name = os.path.split(self.path)
        with contextlib.suppress(StorageError):
            # A broken link is listed, but no wait would mend it.
            return os.path.islink(self.path) or name not in self.at(folder).names(name)
        return False

    def _rename_from(self, path: str) -> None:
        try:
            os.replace(path, self.path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            raise StorageError(
                f"{self}: this disk cannot rename files ({error.strerror}), so nothing can be "
                "written to it safely. If it is a mounted bucket, as with Mountpoint for Amazon "
                "S3, give the bucket's s3:// or gs:// URL instead."
            ) from error

    def _partial_path(self) -> str:
        return f"{self.path}.{secrets.token_hex(4)}{PARTIAL}"

    @contextlib.contextmanager
    def _partial(self) -> Iterator[str]:
        """Yield a temporary path beside this one, and delete any file left there at the end."""
        folder = os.path.dirname(self.path)
        partial = self._partial_path()
        with self._faults("write"):
            if not os.path.isdir(folder):
                os.makedirs(folder, exist_ok=True)
                _sync_folder(os.path.dirname(folder))
            try:
                yield partial
            except BaseException:
                with contextlib.suppress(StorageError):  # It would hide the first fault.
                    self.at(partial).delete()
                raise
            self.at(partial).delete()
        _sync_folder(folder)

    @contextlib.contextmanager
    def _faults(self, action: str) -> Iterator[None]:
        """Turn an `OSError` into a `StorageError` that says "cannot `action` it"."""
        try:
            yield
        except OSError as error:
            raise self._fault(action, error) from error

    def _fault(self, action: str, error: OSError) -> StorageError:
        # A failed write may name the temporary file, which would mean nothing to the user.
        where = error.filename if error.filename and action != "write" else self.path
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            return MissingError(f"{where}: no such file.")
        return StorageError(
            f"{where}: cannot {action} it ({error.strerror or error}). "
            "Check the disk, its free space and its permissions."
        )


def _file_system_of(path: str) -> str:
    """The type of the file system on which the path lies, such as "ext4" or "fuse.gcsfuse"."""
    try:
        types = {m.mountpoint.rstrip("/") + "/": m.fstype for m in psutil.disk_partitions(all=True)}
    except OSError:
        return ""
    above = filter(os.path.realpath(path).startswith, types)
    return types.get(max(above, key=len, default=""), "")


def _read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    """Read `length` bytes from `offset` on, or fewer if the file ends first."""
    file.seek(offset)
    data = b""
    while len(data) < length:  # On a network disk, one read may return less than is there.
        more = file.read(length - len(data))
        if not more:
            break
        data += more
    return data


def _version(status: os.stat_result) -> tuple[int, ...]:
    """Return values that change whenever the file does. `cp -p` restores mtime, but not ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """List a folder by name, so that of two links to one folder, the same is always followed."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=operator.attrgetter("name"))
    except FileNotFoundError:  # It has just been deleted.
        return []


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except FileNotFoundError:  # A broken link, or just deleted: whoever reads it will be told.
        return 0


@contextlib.contextmanager
def _synced(path: str) -> Iterator[BinaryIO]:
    """Open a file for writing, and flush it to the disk before it is closed."""
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: str) -> None:
    """Make a rename survive a power cut, on the file systems that allow it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
