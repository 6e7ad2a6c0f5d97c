"""Object stores, s3:// and gs://, through `pyarrow.fs`."""

import contextlib
import functools
import io
import os
import re
import secrets
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, BinaryIO, Self, TypeVar
from urllib.parse import parse_qsl

import pyarrow as pa
from pyarrow import fs

from loader.errors import MissingError, StorageError, UsageError
from loader.storage.base import (
    PARTIAL,
    Listed,
    NoConditionalWrites,
    TransientError,
    WritablePath,
    with_retries,
)

T = TypeVar("T")

_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous")
_MISSING = re.compile("NO_SUCH_KEY|NO_SUCH_BUCKET|RESOURCE_NOT_FOUND|NOT_FOUND")
_REFUSED = re.compile("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED")


class BucketPath(WritablePath):
    def __init__(self, scheme: str, path: str, query: str, timeout: float) -> None:
        self.scheme, self.path, self.query, self.timeout = scheme, path.strip("/"), query, timeout
        self._opened: tuple[int, pa.NativeFile] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.scheme, self.path, self.query, self.timeout)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def at(self, path: str) -> Self:
        return type(self)(self.scheme, path, self.query, self.timeout)

    def read(self) -> bytes:
        return self._call(lambda store: store.open_input_file(self.path).read())

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        def attempt(store: fs.FileSystem) -> tuple[bytes, int]:
            # Opening costs a request, so the handle is kept, but only while it works.
            if not self._opened or self._opened[0] != os.getpid():
                self._opened = (os.getpid(), store.open_input_file(self.path))
            _, file = self._opened
            size = file.size()
            expected = max(0, min(length, size - offset))
            try:
                data = file.read_at(expected, offset) if expected else b""
                if len(data) != expected:
                    raise OSError(f"{len(data)} of {expected} bytes arrived")
            except OSError:
                with contextlib.suppress(OSError):
                    self._opened = (os.getpid(), store.open_input_file(self.path))
                raise
            return data, size

        return self._call(attempt)

    def size(self) -> int | None:
        info = self._call(lambda store: store.get_file_info(self.path))
        if info.type == fs.FileType.NotFound:
            raise MissingError(f"{self}: no such file.")
        return info.size if info.is_file else None

    def walk(self, wanted: Callable[[str], bool] = bool) -> Iterator[Listed]:
        below = fs.FileSelector(self.path, recursive=True, allow_not_found=True)
        for info in self._call(lambda store: store.get_file_info(below)):
            if info.is_file and wanted(info.base_name):
                yield Listed(info.path, info.size, f"{self.scheme}://{info.path}")

    def open(self) -> BinaryIO:
        return io.BufferedReader(_RangeStream(self), buffer_size=1 << 20)

    def write(self, data: bytes) -> None:
        def attempt(store: fs.FileSystem) -> None:
            with store.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)

        self._call(attempt, writing=True)

    def replace(self, data: bytes) -> None:
        # An exception inside an open stream still publishes what it holds, so the bytes go to
        # another name first. The store's own copy is atomic.
        partial = self.at(f"{self.path}.{secrets.token_hex(4)}{PARTIAL}")
        try:
            partial.write(data)
            self._call(lambda store: store.copy_file(partial.path, self.path), writing=True)
        finally:
            with contextlib.suppress(StorageError):
                partial.delete()

    def create(self, data: bytes) -> bool:
        raise NoConditionalWrites(f"{self}: pyarrow cannot write a file only if it is absent.")

    def move_to(self, target: WritablePath) -> None:
        self._call(lambda store: store.copy_file(self.path, target.path))
        self.delete()

    def delete(self) -> None:
        with contextlib.suppress(MissingError):
            self._call(lambda store: store.delete_file(self.path))

    def prune(self) -> None:
        """Remove the marker that pyarrow leaves on S3 for a folder whose last file it deleted."""
        if "/" in self.path and self.exists() and not any(self.walk()):
            with contextlib.suppress(MissingError):
                self._call(lambda store: store.delete_dir(self.path))

    def _call(self, action: Callable[[fs.FileSystem], T], writing: bool = False) -> T:
        bucket = self.path.partition("/")[0]

        def attempt() -> T:
            try:
                return action(_connect(os.getpid(), *self._settings(bucket)))
            except pa.ArrowInvalid as error:
                raise UsageError(f"{self}: {error}") from error
            except OSError as error:
                missing = isinstance(error, FileNotFoundError) or _MISSING.search(str(error))
                if missing and not writing:
                    raise MissingError(f"{self}: no such file.") from error
                if missing or _REFUSED.search(str(error)):
                    raise StorageError(
                        f"{self}: the store refused ({error}). "
                        "Check that the bucket exists and that your credentials allow this."
                    ) from error
                raise TransientError(error) from error

        return with_retries(self, attempt)

    def _settings(self, bucket: str) -> tuple[Any, ...]:
        environment = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return self.scheme, bucket, self.query, self.timeout, environment


@functools.cache
def _connect(
    _process: int, scheme: str, bucket: str, query: str, timeout: float, _environment: object
) -> fs.FileSystem:
    """One client for each process: one that was used before a fork can return wrong bytes."""
    options: dict[str, Any] = dict(parse_qsl(query))
    if unknown := options.keys() - set(_OPTIONS):
        raise UsageError(f"Unknown URL option {min(unknown)!r}; use {', '.join(_OPTIONS)}.")
    options["anonymous"] = options.get("anonymous", "").lower() in ("1", "true")
    if scheme == "gs":
        options.pop("region", None)
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=timeout), **options)

    endpoint = options.pop("endpoint_override", None) or _variable(
        "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
    )
    region = options.pop("region", None) or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=timeout,
        request_timeout=timeout,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),  # We retry, for all stores.
        allow_delayed_open=True,  # A small file is then one request.
        **options,
    )


def _variable(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


class _RangeStream(io.RawIOBase):
    """A stream in which every read is retried by itself."""

    def __init__(self, location: BucketPath) -> None:
        self._location, self._offset = location, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._location.read_range(0, 0)[1]
        elif whence == os.SEEK_CUR:
            offset += self._offset
        if offset < 0:
            raise OSError("cannot seek before the start of the file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data, _ = self._location.read_range(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
