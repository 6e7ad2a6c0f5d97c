"""Read-only datasets behind http:// and https://, such as those on a hub."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urljoin, urlsplit

from loader.errors import DeniedError, HiddenError, MissingError, StorageError
from loader.storage.access import Access
from loader.storage.http import (
    PROXY_LOGIN,
    Answer,
    Client,
    Host,
    host_of,
    part_of,
    process_lock,
    raise_if_transient,
    range_header,
)
from loader.storage.options import TOKEN_HOST_VARIABLE, TOKEN_VARIABLE
from loader.storage.paths import ReadablePath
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
    """A file on a web server, which can be read but neither listed nor written.

    Args:
        server: The URL up to its path, without a login.
    """

    def __init__(self, server: str, path: str, client: Client, access: Access) -> None:
        self.path = path
        self._server = server
        self._client = client
        self._access = access
        # Ranges are read straight from here, since hubs limit how often they redirect.
        self._target: _Target | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._server, self.path, self._client, self._access)

    def __str__(self) -> str:
        return f"{self._server}{self.path}"

    @property
    def web_host(self) -> Host | None:
        return host_of(self._server)

    def at(self, path: str) -> Self:
        return type(self)(self._server, path, self._client, self._access)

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
        url = f"{self}{self._access.query(self)}"
        for _ in range(_MOST_REDIRECTS + 1):
            answer = self._get_or_redirect(url, headers)
            location = answer.get_redirect_location()
            if not location:
                return answer, url
            url = self._joined(url, location)
        raise StorageError(f"{self}: the server's redirects do not end. Check the address.")

    def _joined(self, url: str, location: str) -> str:
        with contextlib.suppress(ValueError):  # Its text may quote a secret.
            return urljoin(url, location)
        raise StorageError(f"{self}: the server redirects to no valid address.")

    def _get_or_redirect(self, url: str, headers: dict[str, str]) -> Answer:
        """As `_get`, but a redirect is one that holds for every range of the file.

        Hugging Face signs its redirect for the range that was asked, and for no other. So a host
        that is known to redirect is first asked for no range. HEAD would not do for that, since
        other hosts sign for the method.
        """
        host, known = host_of(url), self._client.redirecting_hosts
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
        login = self._access.login(self)
        if login and self._is_own_host(url):
            headers = headers | {"Authorization": login}
        answer = self._client.send(
            self, "GET", url, headers, decode=True, headers_only=headers_only
        )
        raise_if_transient(answer)
        return answer

    def _is_own_host(self, url: str) -> bool:
        return host_of(url) == self.web_host

    def _refusal(self, status: int, url: str) -> StorageError:
        if status in (404, 410):
            return MissingError(f"{self}: no such file.")
        if not self._is_own_host(url):
            return StorageError(
                f"{self}: the server redirects to {urlsplit(url).hostname}, which answered "
                f"{status}. A token or password is sent only to the scheme, host and port that "
                "you name."
            )
        if status == 407:
            remedy = PROXY_LOGIN
        elif status not in (401, 403):
            remedy = "Check the address."
        elif self._access.login(self):
            remedy = "Check that your token or password has not expired, and allows this."
        else:
            remedy = (
                f"If the dataset is private, give a token with token=, or set {TOKEN_VARIABLE} and "
                f"name the host in {TOKEN_HOST_VARIABLE}. A token needs https://."
            )
        if status == 403:
            remedy += " Some servers answer so for a missing file, so check the address too."
        kind = DeniedError if status in (401, 403) else StorageError
        return kind(f"{self}: the server answered {status}. {remedy}")
