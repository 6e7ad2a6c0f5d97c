"""Read-only datasets behind http:// and https://, such as those on a hub."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import SplitResult, urljoin, urlsplit

from loader.errors import DeniedError, HiddenError, MissingError, StorageError
from loader.storage.base import ReadablePath
from loader.storage.client import (
    Answer,
    Client,
    basic_login,
    part_of,
    process_lock,
    raise_if_transient,
    range_header,
)
from loader.storage.options import TOKEN_VARIABLE
from loader.storage.retries import TransientError

T = TypeVar("T")

_MOST_REDIRECTS = 10
_GOOD = (200, 206, 416)  # the whole file, a range of it, and a range that starts past its end
TARGET_SECONDS = 60.0  # A redirect's target that is older, and fails, is looked up again.


class _Target(NamedTuple):
    """The URL at the end of a file's redirects."""

    url: str
    found_at: float  # by `time.monotonic`


class WebPath(ReadablePath):
    """A file on a web server, which can be read but neither listed nor written."""

    def __init__(self, url: SplitResult, client: Client, token: str | None) -> None:
        self.path = url.path
        self._url = url
        self._client = client
        self._token = token
        # Ranges are read straight from here, since hubs limit how often they redirect.
        self._target: _Target | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._client, self._token)

    def __str__(self) -> str:
        """The URL without its password and its query, either of which may be a secret."""
        return f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}{self.path}"

    def at(self, path: str) -> Self:
        return type(self)(self._url._replace(path=path), self._client, self._token)

    def read(self) -> bytes:
        return self._client.retries.run(self, lambda: self._fetch({})[0].data)

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        def attempt() -> tuple[bytes, int]:
            answer = self._get_range(range_header(offset, length))
            part = part_of(answer, offset, length, self)
            return part.data, part.size

        return self._client.retries.run(self, attempt)

    def recheck(self, read: Callable[[], T]) -> T:
        return self._client.retries.recheck(read)

    def _get_range(self, headers: dict[str, str]) -> Answer:
        """Request a range from the known target, or follow the redirects if there is none."""
        target = self._target
        if target and (answer := self._get_from(target, headers)):
            return answer
        # One thread looks the target up for all, unless it takes too long.
        lock = process_lock(str(self))
        held = lock.acquire(timeout=min(self._client.timeout, 1))
        try:
            newer = self._target
            if newer is None or newer is target:
                return self._look_up(headers)
        finally:
            if held:
                lock.release()
        return self._get_from(newer, headers) or self._look_up(headers)

    def _look_up(self, headers: dict[str, str]) -> Answer:
        answer, url = self._fetch(headers)
        self._target = _Target(url, time.monotonic())
        return answer

    def _get_from(self, target: _Target, headers: dict[str, str]) -> Answer | None:
        """Return the target's answer, or None if it refuses, as when its signature has expired."""
        try:
            answer = self._get(target.url, headers)
        except TransientError as error:
            if not error.retry_after and time.monotonic() > target.found_at + TARGET_SECONDS:
                self._target = None
            raise
        return answer if answer.status in _GOOD else None

    def _fetch(self, headers: dict[str, str]) -> tuple[Answer, str]:
        """As `_follow`, but a refusal is an error."""
        answer, url = self._follow(headers)
        if answer.status == 403 and self._serves_the_witness(urlsplit(url).netloc):
            raise HiddenError(f"{self}: no such file, or it may not be read (HTTP 403).")
        if answer.status not in _GOOD:
            raise self._refusal(answer.status, url)
        self._client.witness = self._client.witness or self.path
        return answer, url

    def _serves_the_witness(self, host: str) -> bool:
        """Whether that host, which has just refused this file, still serves one that exists."""
        witness = self._client.witness
        if witness and witness != self.path:
            with contextlib.suppress(StorageError):
                answer, url = self.at(witness)._follow(range_header(0, 1))
                return answer.status in _GOOD and urlsplit(url).netloc == host
        return False

    def _follow(self, headers: dict[str, str]) -> tuple[Answer, str]:
        """The answer at the end of any redirects, and its URL."""
        url = f"{self}?{self._url.query}" if self._url.query else str(self)
        for _ in range(_MOST_REDIRECTS + 1):
            answer = self._get_or_redirect(url, headers)
            location = answer.get_redirect_location()
            if not location:
                return answer, url
            try:
                url = urljoin(url, location)
            except ValueError:
                raise StorageError(f"{self}: the server redirects to no valid address.") from None
        raise StorageError(f"{self}: the server's redirects do not end. Check the address.")

    def _get_or_redirect(self, url: str, headers: dict[str, str]) -> Answer:
        """As `_get`, but a redirect is one that holds for every range of the file.

        Hugging Face signs its redirect for the range that was asked, and for no other. So a host
        that is known to redirect is first asked for no range. HEAD would not do for that, since
        other hosts sign for the method.
        """
        host, known = urlsplit(url).netloc, self._client.redirecting_hosts
        if "Range" in headers and host in known:
            answer = self._get(url, {}, headers_only=True)
            return self._get(url, headers) if answer.status in _GOOD else answer
        answer = self._get(url, headers)
        if answer.get_redirect_location():
            known.add(host)
            if "Range" in headers:
                return self._get_or_redirect(url, headers)
        return answer

    def _get(self, url: str, headers: dict[str, str], headers_only: bool = False) -> Answer:
        login = basic_login(self._url.geturl()) if self._url.username else None
        if not login and self._token:
            login = f"Bearer {self._token.strip()}"
        if login and self._is_own_host(url):
            headers = headers | {"Authorization": login}
        answer = self._client.send(
            self, "GET", url, headers, decode=True, headers_only=headers_only
        )
        raise_if_transient(answer)
        return answer

    def _is_own_host(self, url: str) -> bool:
        """Whether `url` has the host and port that the user named, and is at least as secure."""
        other = urlsplit(url)
        host = self._url.netloc.rpartition("@")[2]
        return other.netloc.lower() == host.lower() and other.scheme in (self._url.scheme, "https")

    def _refusal(self, status: int, url: str) -> StorageError:
        if status in (404, 410):
            return MissingError(f"{self}: no such file.")
        if not self._is_own_host(url):
            return StorageError(
                f"{self}: the server redirects to {urlsplit(url).hostname}, which answered "
                f"{status}. A token or password is sent only to the host that you name."
            )
        if status == 407:
            remedy = "The proxy wants a login: give it as http://USER:PASSWORD@HOST:PORT."
        elif status not in (401, 403):
            remedy = "Check the address."
        elif self._token or self._url.username:
            remedy = "Check that your token or password has not expired, and allows this."
        else:
            remedy = f"If the dataset is private, give a token with token= or {TOKEN_VARIABLE}."
        if status == 403:
            remedy += " Some servers answer so for a missing file, so check the address too."
        kind = DeniedError if status in (401, 403) else StorageError
        return kind(f"{self}: the server answered {status}. {remedy}")
