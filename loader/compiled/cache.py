"""Compiled kernels on disk, shared by every copy of the code that one user runs.

Numba's own cache goes by a file's path, so each Ray job and each install compiles again. It also
misses a change in another file that a kernel uses. Here a file is named by the kernel's
`fingerprint` instead. Files are replaced whole and carry a checksum, so any number of processes
may share them without a lock. Whatever goes wrong with the disk, the kernel is simply compiled.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.environment import Environment
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from loader.compiled.fingerprint import fingerprint

MAX_BYTES = 128 << 20  # Beyond this, the files that were used longest ago are deleted.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):
    """What Numba asks before it compiles a kernel for some types, and tells afterwards."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def load_overload(self, sig: Any, target_context: Any) -> CompileResult | None:
        file = self._file(sig, target_context)
        content = _read(file) if file else None
        if content is None:
            return None
        # Numba would import all of its compiler here, which takes half a second a process.
        rtsys.initialize(target_context)
        return CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # The code holds addresses of this process.
            return
        if file := self._file(sig, cres.target_context):
            with contextlib.suppress(OSError):  # On a full disk, the next run compiles again.
                _write(file, serialize.dumps(_parts(cres)))
                _trim(file.parent)

    def _file(self, signature: Any, context: Any) -> Path | None:
        digest = fingerprint(self._kernel, signature, context.codegen().magic_tuple())
        folder = _folder()
        return folder / f"{self._kernel.__name__}-{digest}" if digest and folder else None


def _parts(result: CompileResult) -> tuple[Any, ...]:
    """What a file holds. Each callee's environment is replaced by one without its module.

    Loading would import those modules, and that of Numba's array functions brings in all of SciPy.
    Compiled code needs only the constants, and some environment to raise its errors with.
    """
    *parts, environments = result._reduce()
    stand_ins = []
    for environment in environments:
        stand_in = Environment({"__name__": "numba"})
        stand_in.env_name = environment.env_name
        stand_in.consts[:] = environment.consts
        stand_ins.append(stand_in)
    return *parts, tuple(stand_ins)


def _folder() -> Path | None:
    """The first place where this user has, or can make, a folder that nobody else can change."""
    name = f"board-loader-kernels-{os.geteuid()}" if os.name == "posix" else "board-loader-kernels"
    with contextlib.suppress(FileNotFoundError):  # There is not even a temporary folder.
        for place in _places():
            folder = Path(place, name)
            with contextlib.suppress(OSError):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                status = folder.lstat()  # A link could lead anywhere.
                if stat.S_ISDIR(status.st_mode) and _is_private(status):
                    return folder
    return None


def _places() -> Iterator[str]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield chosen
    if os.path.isabs(usual := user_cache_dir()):  # It starts with "~" if there is no home.
        yield usual
    yield tempfile.gettempdir()


def _is_private(status: os.stat_result) -> bool:
    """Loading a file runs its code, so no other user may have been able to write it."""
    if os.name != "posix":  # On Windows, the usual places lie in the user's own profile.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(file: Path) -> bytes | None:
    """None if the file is absent, damaged or not to be trusted."""
    try:
        with file.open("rb") as stream:
            if not _is_private(os.fstat(stream.fileno())):
                return None
            checksum, content = stream.read(_CHECKSUM_BYTES), stream.read()
    except OSError:
        return None
    if checksum != _checksum(file, content):
        return None
    with contextlib.suppress(OSError):  # The disk may be read-only.
        os.utime(file)  # so that `_trim` keeps it
    return content


def _write(file: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=file.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as stream:
            stream.write(_checksum(file, content) + content)
        os.replace(partial, file)
    finally:
        Path(partial).unlink(missing_ok=True)


def _checksum(file: Path, content: bytes) -> bytes:
    """It covers the name too, so that one kernel's file can never pass for another's."""
    return hashlib.sha256(file.name.encode() + content).digest()


def _trim(folder: Path) -> None:
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
