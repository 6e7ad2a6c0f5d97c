"""What s3:// and gs:// have in common. Each adds its own requests and credentials."""

import contextlib
import functools
import os
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl

from loader.errors import DeniedError, HiddenError, MissingError, StorageError, UsageError, warn
from loader.storage.credentials import Login, environment, login_for
from loader.storage.http import (
    PROXY_LOGIN,
    Answer,
    Client,
    FileRange,
    part_of,
    process_lock,
    range_header,
)
from loader.storage.options import StoreOptions
from loader.storage.paths import PARTIAL, Listed, NoConditionalWrites, WritablePath
from loader.storage.retries import TransientError
from loader.storage.versions import changed, open_version

T = TypeVar("T")

# The metadata key under which `create` stores a random id, to recognise the object as its own.
WRITER = "board-loader-writer"

_URL_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous")
_PROBE_WRITES = 4  # Two would do, but another process may clear the scratch file in between.


class Bucket(Client):
    """The options of a bucket's URL, and what has been learnt about the bucket."""

    def __init__(self, query: str, options: StoreOptions) -> None:
        super().__init__(options)
        given = dict(parse_qsl(query))
        unknown = given.keys() - set(_URL_OPTIONS)
        if unknown:
            raise UsageError(f"Unknown URL option {min(unknown)!r}; use {', '.join(_URL_OPTIONS)}.")
        self._endpoint = given.get("endpoint_override")
        self._scheme = given.get("scheme", "https")
        if self._scheme not in ("http", "https"):
            raise UsageError(f"The URL option scheme is http or https, not {self._scheme!r}.")
        self.region = given.get("region")
        self.anonymous = given.get("anonymous", "").lower() in ("1", "true")
        self.conditional_writes: bool | None = None  # None until the store has been probed
        self.keeps_versions = False  # whether it has refused to delete one
        self.opened_at = time.time()

    def endpoint(self, default: str | None = None) -> str | None:
        """The store's address, if the URL or the default gives it."""
        address = self._endpoint or default
        if not address:
            return None
        if "://" not in address:
            address = f"{self._scheme}://{address}"
        return address.rstrip("/")


class Refusal(Exception):
    """An HTTP error that retrying will not mend. `code` and `text` come from the store's answer."""

    def __init__(self, status: int, code: str, text: str) -> None:
        super().__init__(f"HTTP {status} {code}".strip() + (f": {text[:300]}" if text else ""))
        self.status, self.code = status, code

    @property
    def is_expiry(self) -> bool:
        return "expired" in str(self).lower()

    @property
    def concerns_credentials(self) -> bool:
        return self.status in (401, 403) or "Token" in self.code

    @property
    def is_denial(self) -> bool:
        """Whether it only says that this is not allowed, and finds no fault in the credentials."""
        return self.status in (401, 403) and self.code in ("", "AccessDenied")


class Stat(NamedTuple):
    """What the store says about one object."""

    size: int
    writer: str | None  # its metadata under `WRITER`, if any
    version: str | None  # by which it can be deleted for good, if the store says


class Page(NamedTuple):
    """One page of a listing."""

    sizes: dict[str, int]  # by key
    next: str | None  # the token that asks for the next page, or None on the last


class BucketPath(WritablePath):
    """An object, or a folder of objects, at "BUCKET/KEY"."""

    scheme: ClassVar[str]
    _VARIABLES: ClassVar[tuple[str, ...]]  # prefixes of the environment variables for credentials
    _TO_DELETE: ClassVar[str]  # the store's name for the permission
    _TO_DELETE_VERSIONS: ClassVar[str]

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
        part = self._read_part(offset, length)
        return part.data, part.size

    def recheck(self, read: Callable[[], T]) -> T:
        return self._bucket.retries.recheck(read)

    def read_source(self, size: int) -> bytes:
        part = self._read_part(0, size + 1, size)  # One byte more shows whether it has grown.
        if part.size != size:
            raise changed(self)
        return part.data

    def open_source(self, size: int) -> BinaryIO:
        return open_version(self, size, lambda at, length: self._read_part(at, length, size))

    def size(self) -> int | None:
        if not self._key:
            any(self._keys(limit=1))  # A bucket's root is a folder even when it is empty.
            return None
        try:
            return self._call(lambda: self._unless_hidden(self._stat)).size
        except (MissingError, DeniedError) as error:
            no_file = error
        # A policy for "team/*" denies the key "team", but lets its folder be listed.
        try:
            if any(self._keys(limit=1)):
                return None
        except DeniedError:
            if isinstance(no_file, HiddenError | DeniedError):
                raise no_file from None
            raise
        if isinstance(no_file, DeniedError) and self._call(self._is_listed):
            raise no_file
        raise MissingError(f"{self}: no such file.")

    def walk(self, wanted: Callable[[str], bool] = bool) -> Iterator[Listed]:
        with contextlib.suppress(MissingError):
            for key, size in self._keys():
                name = key.rpartition("/")[2]
                path = f"{self._name}/{key}"
                if name and wanted(name):  # A key that ends with a slash marks a folder.
                    yield Listed(path, size, f"{self.scheme}://{path}")

    def names(self, prefix: str = "") -> Iterator[str]:
        folder = f"{self._key}/" if self._key else ""
        seen = {""}  # A key that ends with a slash marks the folder itself.
        with contextlib.suppress(MissingError):
            for key, _ in self._keys(starting=prefix):
                name = key.removeprefix(folder).partition("/")[0]
                if name not in seen:
                    seen.add(name)
                    yield name

    def try_replace(self, data: bytes) -> bool:
        try:
            self._put(data, None)
        except (TransientError, Refusal, StorageError):
            return False
        return True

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
        writer = secrets.token_hex(16)
        attempts = 0

        def attempt() -> bool:
            nonlocal attempts
            attempts += 1
            if self._put_if_absent(data, writer):
                return True
            # The object exists. It may be ours, from an attempt whose answer was lost.
            try:
                stored_writer = self._call(self._stat).writer
                if stored_writer:
                    return stored_writer == writer
                # A store that keeps no metadata leaves only the content to go by.
                return attempts > 1 and self.read() == data
            except MissingError:
                raise TransientError("the file exists, but cannot be read", reached=True) from None

        return self._call(attempt, writing=True)

    def move_to(self, target: WritablePath) -> None:
        self._call(lambda: self._copy(self.at(target.path)))
        self.delete()

    def delete(self) -> None:
        self._delete_plainly()

    def erase(self) -> None:
        seen: set[str | None] = set()
        # On S3, a file that was written twice shows its first version once the second is gone.
        while (stat := self._stat_if_there()) and stat.version not in seen:
            seen.add(stat.version)
            if stat.version and not self._bucket.keeps_versions:
                self._erase_version(stat.version)
                continue
            is_only_hidden = self._delete_plainly()
            if not is_only_hidden or self._bucket.keeps_versions:
                return
            self._erase_version("null")  # S3's id for what was written before versioning began

    def check_deletable(self) -> None:
        scratch = self._scratch()
        scratch.delete()  # If the store refuses this already, nothing is left behind.
        scratch.write(b"")
        scratch.delete()

    def prune(self) -> None:
        """Delete the empty object that other programs leave to mark a folder, if it is alone."""
        marker = f"{self._key}/"
        with contextlib.suppress(MissingError):
            has_other_keys = any(key != marker for key, _ in self._keys(limit=2))
            if not has_other_keys and any(self._keys(limit=1)):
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
        """Upload the object. Given a `writer`, store it as metadata, and never overwrite."""

    @abstractmethod
    def _copy(self, target: Self) -> None: ...

    @abstractmethod
    def _delete(self, key: str, version: str | None = None) -> bool:
        """Return True if the store says that it has only hidden the object behind a marker."""

    @abstractmethod
    def _find_credentials(self, patiently: bool) -> Any:
        """Return the credentials, or None. Requests then go unsigned, as a public bucket allows."""

    @abstractmethod
    def _credential_faults(self) -> contextlib.AbstractContextManager[None]:
        """Turn the library's errors about credentials into ours."""

    def _is_anonymous(self) -> bool:
        return self._bucket.anonymous

    def _credentials(self) -> Any:
        return None if self._is_anonymous() else self._login().credentials(self._look)

    def _look(self, patiently: bool) -> Any:
        with self._credential_faults():
            return self._find_credentials(patiently)

    def _login(self) -> Login:
        return login_for(self.scheme, environment(self._VARIABLES))

    def _is_surely_absent(self) -> bool:
        return self._call(self._is_listed) is False

    def _stat_if_there(self) -> Stat | None:
        try:
            return self._call(lambda: self._unless_hidden(self._stat))
        except MissingError:
            return None

    def _delete_plainly(self) -> bool:
        """As `_delete`, with retries, and naming no version."""
        try:
            return self._call(lambda: self._delete(self._key), permission=self._TO_DELETE)
        except MissingError:
            return False

    def _erase_version(self, version: str) -> None:
        """If the bucket's owner protects versions, fall back on a plain deletion, and say so."""
        try:
            with contextlib.suppress(MissingError):
                self._call(lambda: self._delete(self._key, version))
        except DeniedError as error:
            self.delete()
            with process_lock("versions"):
                has_warned, self._bucket.keeps_versions = self._bucket.keeps_versions, True
            if not has_warned:
                warn(
                    f"Deleting in {self.scheme}://{self._name} frees no space: the bucket keeps "
                    f"old versions, and refused to delete one ({error.__cause__}). That needs the "
                    f"permission {self._TO_DELETE_VERSIONS}, and no lock on the object. To free "
                    "what is deleted now, add a lifecycle rule that expires noncurrent versions."
                )

    def _scratch(self) -> Self:
        """A new name beside this file. Whoever finds a file of that name may delete it."""
        return self.at(f"{self.path}.{secrets.token_hex(4)}{PARTIAL}")

    def _is_listed(self) -> bool | None:
        """Whether a listing shows this object, or None if no listing is allowed. One attempt."""
        try:
            page = self._list(self._key, 1, None)  # Of all keys that start so, it would come first.
            while page.next and not page.sizes:
                page = self._list(self._key, 1, page.next)
        except Refusal:
            return None
        return self._key in page.sizes

    def _can_read_the_witness(self) -> bool:
        """Whether another object, which is known to exist, can be read now. One attempt."""
        witness = self._bucket.witness
        if witness and witness != self.path:
            with contextlib.suppress(Refusal):
                self.at(witness)._get(range_header(0, 1))
                return True
        return False

    def _unless_hidden(self, request: Callable[[], T]) -> T:
        """Make a request that reads this object, and see through a denial of a missing one.

        A store tells only those who may list that an object is missing, and denies it to others.
        """
        try:
            result = request()
        except Refusal as refusal:
            if refusal.is_denial:
                is_listed = self._is_listed()
                if is_listed is False:
                    raise MissingError(f"{self}: no such file.") from refusal
                if is_listed is None and self._can_read_the_witness():
                    raise HiddenError(
                        f"{self}: no such file, or it may not be read ({refusal})."
                    ) from refusal
            raise
        self._bucket.witness = self._bucket.witness or self.path
        return result

    def _read_part(
        self, offset: int, length: int | None, expected_size: int | None = None
    ) -> FileRange:
        """Read a range, with retries. A `length` of None reads to the end of the file."""

        def attempt() -> FileRange:
            answer = self._get(range_header(offset, length))
            part = part_of(answer, offset, length, self)
            states_size = answer.status != 200 or "Content-Length" in answer.headers
            # Without a stated size, only the store can say whether this is all there is.
            if not states_size and part.size != expected_size and part.size != self._stat().size:
                raise TransientError("the answer was cut short", reached=True)
            return part

        return self._call(lambda: self._unless_hidden(attempt))

    def _keys(self, limit: int = 1000, starting: str = "") -> Iterator[tuple[str, int]]:
        """Yield every key below this folder with its size, asking for `limit` keys at a time."""
        prefix = f"{self._key}/{starting}" if self._key else starting
        token = None
        while True:
            page = self._call(functools.partial(self._list, prefix, limit, token))
            yield from page.sizes.items()
            token = page.next
            if not token:
                return

    def _put_if_absent(self, data: bytes, writer: str) -> bool:
        try:
            self._put(data, writer)
        except Refusal as refusal:
            if refusal.status == 409:  # Another write to this key is under way, and may yet fail.
                raise TransientError(refusal, reached=True) from refusal
            if refusal.status != 412:
                raise
            return False
        return True

    def _probe(self) -> bool:
        """Whether the store refuses to create a scratch file twice. Some ignore the condition."""
        scratch = self._scratch()

        def attempt() -> bool:
            try:
                return not all(scratch._put_if_absent(b"?", "probe") for _ in range(_PROBE_WRITES))
            except Refusal as refusal:
                is_bad_request = refusal.status == 400 and not refusal.concerns_credentials
                may_lack_the_condition = refusal.status == 501 or is_bad_request
                if not may_lack_the_condition:
                    raise
                scratch._put(b"?", None)  # If this fails too, the condition was not the cause.
                return False

        honoured = self._call(attempt, writing=True)
        with contextlib.suppress(StorageError):
            scratch.delete()
        return honoured

    def _call(self, request: Callable[[], T], writing: bool = False, permission: str = "") -> T:
        """Make a request with retries, and turn a `Refusal` into a `StorageError`.

        A 404 is a `MissingError`, except when `writing`: then it is the bucket that is missing.
        A denial names the `permission` that the request needs, if that is given.
        """

        def attempt() -> T:
            try:
                return request()
            except Refusal as refusal:
                if self._is_anonymous() or not refusal.concerns_credentials:
                    raise
                refused = time.monotonic()
                # A public bucket may deny a listing, and that is not worth a wait for credentials.
                if not (writing or self._credentials()) and self._can_read_the_witness():
                    raise
            self._login().renew(self._look, refused)
            return request()

        def translated() -> T:
            try:
                return attempt()
            except Refusal as refusal:
                if refusal.status == 404 and not writing:
                    raise MissingError(f"{self}: no such file.") from refusal
                remedy = self._remedy(refusal)
                if refusal.is_denial and permission:
                    remedy += f" This needs the permission {permission}."
                elif refusal.is_denial and not writing:
                    remedy += " Unless you may list the bucket, a missing file is refused so too."
                kind = DeniedError if refusal.is_denial else StorageError
                raise kind(f"{self}: the store refused ({refusal}). {remedy}") from refusal

        return self._bucket.retries.run(self, translated)

    def _remedy(self, refusal: Refusal) -> str:
        """Return advice for the user, to end the error's message."""
        if refusal.is_expiry:
            return "Your credentials have expired. Renew them, then try again."
        if refusal.status == 407:
            return PROXY_LOGIN
        if refusal.concerns_credentials and self._credentials() is None:
            why = "The URL says anonymous=true" if self._bucket.anonymous else "None were found"
            return f"It wants credentials. {why}."
        if refusal.concerns_credentials:
            return "Check that your credentials are right, have not expired, and allow this."
        return "Check that the bucket exists and that your credentials allow this."


def first_variable(*names: str) -> str | None:
    """Return the value of the first of these environment variables that is set and not empty."""
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Make a parsing error transient: the answer was cut short, or came from a proxy or gateway."""
    try:
        yield
    except UsageError:  # It is a `ValueError` too.
        raise
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError) as error:
        raise TransientError("the answer is cut short, or is not from an object store") from error
