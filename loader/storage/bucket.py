"""What s3:// and gs:// have in common. Each adds its own requests and credentials."""

import contextlib
import os
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl

from loader.errors import MissingError, StorageError, UsageError
from loader.storage.base import PARTIAL, Listed, NoConditionalWrites, WritablePath
from loader.storage.client import Answer, Client, Part, part_of, process_lock, range_header
from loader.storage.options import StoreOptions
from loader.storage.retries import TransientError
from loader.storage.versions import changed, open_version

T = TypeVar("T")

WRITER = "board-loader-writer"  # the metadata by which `create` knows its own object

_URL_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous")
_PROBE_WRITES = 4  # Two would do, but another process may clear the scratch file in between.

_credentials: dict[tuple[Any, ...], Any] = {}


class Bucket(Client):
    """The options of a bucket's URL, and what has been learnt about the bucket."""

    def __init__(self, query: str, options: StoreOptions) -> None:
        super().__init__(options)
        given = dict(parse_qsl(query))
        if unknown := given.keys() - set(_URL_OPTIONS):
            raise UsageError(f"Unknown URL option {min(unknown)!r}; use {', '.join(_URL_OPTIONS)}.")
        self._endpoint, self._scheme = given.get("endpoint_override"), given.get("scheme", "https")
        if self._scheme not in ("http", "https"):
            raise UsageError(f"The URL option scheme is http or https, not {self._scheme!r}.")
        self.region = given.get("region")
        self.anonymous = given.get("anonymous", "").lower() in ("1", "true")
        self.conditional_writes: bool | None = None  # until probed

    def endpoint(self, *variables: str) -> str | None:
        """The store's address, if the URL or one of these environment variables gives it."""
        if not (address := self._endpoint or first_variable(*variables)):
            return None
        return (address if "://" in address else f"{self._scheme}://{address}").rstrip("/")


class Refusal(Exception):
    """An answer that waiting will not change. `code` and `text` are the store's own words."""

    def __init__(self, status: int, code: str, text: str) -> None:
        super().__init__(f"HTTP {status} {code}".strip() + (f": {text[:300]}" if text else ""))
        self.status, self.code = status, code

    @property
    def is_expiry(self) -> bool:
        return "expired" in str(self).lower()

    @property
    def concerns_credentials(self) -> bool:
        return self.status in (401, 403) or "Token" in self.code


class Stat(NamedTuple):
    size: int
    writer: str | None


class Page(NamedTuple):
    sizes: dict[str, int]  # by key
    next: str | None


class BucketPath(WritablePath):
    scheme: ClassVar[str]
    _VARIABLES: ClassVar[tuple[str, ...]]  # how those that affect credentials begin

    def __init__(self, path: str, bucket: Bucket) -> None:
        self.path, self._bucket = path.strip("/"), bucket
        self._name, _, self._key = self.path.partition("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self._bucket)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def at(self, path: str) -> Self:
        return type(self)(path, self._bucket)

    def read(self) -> bytes:
        return self._read_part(0, None).data  # As a range, so that the answer states the size.

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        return self._read_part(offset, length)[:2]

    def recheck(self, read: Callable[[], T]) -> T:
        return self._bucket.retries.recheck(read)

    def read_source(self, size: int) -> bytes:
        part = self._read_part(0, size + 1, size)
        if part.size != size:
            raise changed(self)
        return part.data

    def open_source(self, size: int) -> BinaryIO:
        return open_version(self, size, lambda at, length: self._read_part(at, length, size))

    def size(self) -> int | None:
        if self._key:
            with contextlib.suppress(MissingError):
                return self._call(self._stat).size
        if not any(self._keys(limit=1)) and self._key:
            raise MissingError(f"{self}: no such file.")
        return None

    def walk(self, wanted: Callable[[str], bool] = bool) -> Iterator[Listed]:
        with contextlib.suppress(MissingError):
            for key, size in self._keys():
                name, path = key.rpartition("/")[2], f"{self._name}/{key}"
                if name and wanted(name):  # A key that ends with a slash marks a folder.
                    yield Listed(path, size, f"{self.scheme}://{path}")

    def write(self, data: bytes) -> None:
        self._call(lambda: self._put(data, None), writing=True)

    def replace(self, data: bytes) -> None:
        self.write(data)  # A store keeps an upload only if all of it arrives.

    def create(self, data: bytes) -> bool:
        with process_lock("probe"):
            if self._bucket.conditional_writes is None:
                self._bucket.conditional_writes = self._probe()
        if not self._bucket.conditional_writes:
            raise NoConditionalWrites(
                f"{self}: this store cannot write a file only if it is absent, so writers cannot "
                "share it safely. Use a newer version of the store, another store, or a disk."
            )
        writer, attempts = secrets.token_hex(16), 0

        def attempt() -> bool:
            nonlocal attempts
            attempts += 1
            if self._put_if_absent(data, writer):
                return True
            # It may be ours, from an attempt whose answer was lost.
            try:
                found = self._call(self._stat).writer
                # A store that keeps no metadata leaves only the content to go by.
                return found == writer if found else attempts > 1 and self.read() == data
            except MissingError:
                raise TransientError("the file exists, but cannot be read", True) from None

        return self._call(attempt, writing=True)

    def move_to(self, target: WritablePath) -> None:
        self._call(lambda: self._copy(self.at(target.path)))
        self.delete()

    def delete(self) -> None:
        with contextlib.suppress(MissingError):
            self._call(lambda: self._delete(self._key))

    def prune(self) -> None:
        """A bucket has no folders, but other programs leave an empty object to mark one."""
        marker = f"{self._key}/"
        with contextlib.suppress(MissingError):
            if all(key == marker for key, _ in self._keys(limit=2)) and any(self._keys(limit=1)):
                self._call(lambda: self._delete(marker))

    # Each of these requests makes one attempt, and may raise a `TransientError` or a `Refusal`.

    @abstractmethod
    def _get(self, headers: dict[str, str]) -> Answer: ...

    @abstractmethod
    def _stat(self) -> Stat: ...

    @abstractmethod
    def _list(self, prefix: str, limit: int, page: str | None) -> Page: ...

    @abstractmethod
    def _put(self, data: bytes, writer: str | None) -> None:
        """With a writer, store that as metadata, and only if the object is absent."""

    @abstractmethod
    def _copy(self, target: Self) -> None: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    @abstractmethod
    def _find_credentials(self) -> Any:
        """None if there are none. Requests then go unsigned, which suits a public bucket."""

    def _credentials(self) -> Any:
        """Found once in each process, since they may hold a lock or a connection."""
        if self._bucket.anonymous:
            return None
        with process_lock(self.scheme):
            if (key := self._credentials_key()) not in _credentials:
                _credentials[key] = self._find_credentials()
            return _credentials[key]

    def _forget_credentials(self) -> None:
        with process_lock(self.scheme):
            _credentials.pop(self._credentials_key(), None)

    def _credentials_key(self) -> tuple[Any, ...]:
        names = [name for name in os.environ if name.startswith(self._VARIABLES)]
        return os.getpid(), self.scheme, *((name, os.environ[name]) for name in names)

    def _read_part(self, offset: int, length: int | None, size: int | None = None) -> Part:
        def attempt() -> Part:
            answer = self._get(range_header(offset, length))
            part = part_of(answer, offset, length, self)
            stated = answer.status != 200 or "Content-Length" in answer.headers
            # Without a stated size, only the store can say whether this is all there is.
            if not stated and part.size != size and part.size != self._stat().size:
                raise TransientError("the answer was cut short", True)
            return part

        return self._call(attempt)

    def _keys(self, limit: int = 1000) -> Iterator[tuple[str, int]]:
        """Every key below this folder with its size, asked for `limit` at a time."""
        prefix, page = f"{self._key}/" if self._key else "", Page({}, None)
        while True:
            page = self._call(lambda: self._list(prefix, limit, page.next))  # noqa: B023
            yield from page.sizes.items()
            if not page.next:
                return

    def _put_if_absent(self, data: bytes, writer: str) -> bool:
        try:
            self._put(data, writer)
        except Refusal as refusal:
            if refusal.status == 409:  # Another write to this key is under way, and may yet fail.
                raise TransientError(refusal, True) from refusal
            if refusal.status != 412:
                raise
            return False
        return True

    def _probe(self) -> bool:
        """Whether the store refuses to create a scratch file twice. Some ignore the condition."""
        scratch = self.at(f"{self.path}.{secrets.token_hex(4)}{PARTIAL}")

        def attempt() -> bool:
            try:
                return not all(scratch._put_if_absent(b"?", "probe") for _ in range(_PROBE_WRITES))
            except Refusal as refusal:
                if refusal.status != 501 and (
                    refusal.status != 400 or refusal.concerns_credentials
                ):
                    raise
                scratch._put(b"?", None)  # If this fails too, the condition was not the cause.
                return False

        honoured = self._call(attempt, writing=True)
        with contextlib.suppress(StorageError):
            scratch.delete()
        return honoured

    def _call(self, request: Callable[[], T], writing: bool = False) -> T:
        def attempt() -> T:
            try:
                return request()
            except Refusal as refusal:
                if self._bucket.anonymous or not refusal.concerns_credentials:
                    raise
            self._forget_credentials()  # Their file may have been renewed since it was read.
            return request()

        def translated() -> T:
            try:
                return attempt()
            except Refusal as refusal:
                if refusal.status == 404 and not writing:
                    raise MissingError(f"{self}: no such file.") from refusal
                remedy = self._remedy(refusal)
                raise StorageError(f"{self}: the store refused ({refusal}). {remedy}") from refusal

        return self._bucket.retries.run(self, translated)

    def _remedy(self, refusal: Refusal) -> str:
        if refusal.is_expiry:
            return "Your credentials have expired. Renew them, then try again."
        if refusal.status == 407:
            return "The proxy wants a login: give it as http://USER:PASSWORD@HOST:PORT."
        if refusal.concerns_credentials and self._credentials() is None:
            why = "The URL says anonymous=true" if self._bucket.anonymous else "None were found"
            return f"It wants credentials. {why}."
        if refusal.concerns_credentials:
            return "Check that your credentials are right, have not expired, and allow this."
        return "Check that the bucket exists and that your credentials allow this."


def first_variable(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """A store's reply that cannot be parsed was cut short, or came from something in between."""
    try:
        yield
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError) as error:
        raise TransientError("the answer is cut short, or is not from an object store") from error
