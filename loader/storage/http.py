"""HTTP for every remote store: connections, proxies, and telling a whole answer from a bad one.

Amazon's and Google's clients compose requests and parse answers, but they send through `Client`
too. So timeouts, proxies, certificates, forks and cancellation work alike on every store.
"""

import base64
import contextlib
import functools
import io
import ipaddress
import logging
import os
import queue
import re
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse as Answer

from loader.errors import StorageError, UsageError, warn
from loader.storage.options import StoreOptions
from loader.storage.retries import Retries, TransientError
from loader.threads import stop_event

_WEB_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)", re.I
)
_CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+|\*)[^/]*/(?P<size>\d+)")
_QUERY = re.compile(r"\?\S+")
_SHORT_BODY = 1 << 14  # bytes
_PORTS = {"http": 80, "https": 443}
# Which statuses are worth another attempt, and how long a pause the server asks for.
_RETRY = urllib3.Retry(status_forcelist={408, 429, 500, *range(502, 600)})

PROXY_LOGIN = "The proxy wants a login: put USER:PASSWORD@ before the host in its address."


class Host(NamedTuple):
    """A web server. Another port or scheme is another server."""

    scheme: str
    name: str
    port: int

    @property
    def is_private(self) -> bool:
        """Whether a request to it is encrypted, or stays on this machine."""
        if self.scheme == "https" or self.name == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.name.strip("[]")).is_loopback
        except ValueError:
            return False


def host_of(url: str) -> Host | None:
    """The URL's server, or None if it names no valid one."""
    with contextlib.suppress(ValueError):
        # By the parser that makes the connection. `urlsplit` finds another host in some URLs.
        parts = urllib3.util.parse_url(url)
        if parts.host and parts.scheme in _PORTS:
            return Host(parts.scheme, parts.host, parts.port or _PORTS[parts.scheme])
    return None


_is_unlogged = ContextVar("is_unlogged", default=False)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Drop what libraries would log of a signed query in this thread. Other logging goes on."""
    before = _is_unlogged.set(True)
    try:
        yield
    finally:
        _is_unlogged.reset(before)


for _name in (
    "botocore.auth",
    "urllib3.connection",
    "urllib3.connectionpool",
    "urllib3.util.retry",
):
    logging.getLogger(_name).addFilter(lambda _record: not _is_unlogged.get())


_query = ContextVar("query", default="")  # of the request that this thread is sending


@contextlib.contextmanager
def _query_set_aside(url: str) -> Iterator[str]:
    """Yield the URL without its query, which `HTTPConnection` adds again.

    urllib3 would escape it twice, a byte at a time. For a URL that is signed with a session token,
    that takes almost as long as all the rest of a request.
    """
    address, mark, query = url.partition("#")[0].partition("?")
    before = _query.set(mark + quote(query, safe="%/?:@!$&'()*+,;="))
    try:
        yield address
    finally:
        _query.reset(before)


class FileRange(NamedTuple):
    """A range of a file."""

    data: bytes
    size: int  # of the whole file
    version: str | None  # changes whenever the file does, if the store says


class Client:
    """Sends requests. All paths below one URL share it, with its timeout, retries and proxies."""

    def __init__(self, options: StoreOptions) -> None:
        self.timeout = float(options.timeout)
        self.retries = Retries(options.retry_for)
        # The path of the first file that was read. Some stores answer 403 for a missing file. If
        # this one can still be read, then such an answer is not the fault of the credentials.
        self.witness: str | None = None
        self.redirecting_hosts: set[Host | None] = set()
        self._proxies: dict[tuple[str, str], str | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_proxies": {}}  # Another machine has its own.

    def send(
        self,
        where: object,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        decode: bool = False,
        headers_only: bool = False,
        ca_bundle: str | None = None,
    ) -> Answer:
        """Send one request, without retrying it or following a redirect.

        Args:
            where: The path that error messages name. The URL itself may hold a secret.
            decode: Undo the answer's Content-Encoding.
            headers_only: Do not fetch the file. The answer then has no data.
            ca_bundle: A file of the authorities to trust, in place of the system's.
        """
        parts = urlsplit(url)
        origin = (parts.scheme, parts.netloc.rpartition("@")[2])
        if parts.scheme != "https" and _has_login(headers):
            _require_loopback(where, url)
            proxy = None  # It could read the login, and may be on another machine.
        else:
            if origin not in self._proxies:
                self._proxies[origin] = _proxy_for(*origin)
            proxy = self._proxies[origin]
        if body is not None:
            headers = {**headers, "Content-Length": str(len(body))}
        ca_bundle = ca_bundle if parts.scheme == "https" else None
        try:
            with unlogged(), _query_set_aside(url) as address:
                answer = _connections(os.getpid(), proxy, ca_bundle).urlopen(
                    method,
                    address,
                    headers=headers,
                    # As a stream, or the timeout would apply to the whole upload.
                    body=io.BytesIO(body) if body else None,
                    timeout=self.timeout,
                    retries=False,
                    redirect=False,
                    decode_content=decode,
                    preload_content=not headers_only,
                )
            return _without_body(answer) if headers_only else answer
        except urllib3.exceptions.HTTPError as error:
            failure = _failure(where, error, proxy, ca_bundle)
        raise failure  # Out here, it is not chained to urllib3's error, which may hold the URL.


def _has_login(headers: Mapping[str, str]) -> bool:
    """Whether they hold a token or a password. S3's signature gives neither away."""
    return any(
        name.lower() == "authorization" and value.startswith(("Bearer ", "Basic "))
        for name, value in headers.items()
    )


def _require_loopback(where: object, url: str) -> None:
    host = host_of(url)
    if not (host and host.is_private):
        raise UsageError(
            f"{where}: a token or password is never sent unencrypted to another machine. Use "
            "https://, or a tunnel from localhost. If the data is public, leave the login out, "
            "which a bucket's URL does with anonymous=true."
        )


def _failure(
    where: object, error: Exception, proxy: str | None, ca_bundle: str | None
) -> Exception:
    """Our error for one of urllib3's."""
    if isinstance(error, urllib3.exceptions.LocationValueError):  # Its text may quote a secret.
        return UsageError(f"{where}: the server's address is not valid.")
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
        return untrusted(where, error, ca_bundle)
    reason = _QUERY.sub("", str(error))  # It may quote an answer that repeats the request.
    through = f", through the proxy {urlsplit(proxy).hostname}" if proxy else ""
    return TransientError(f"{reason}{through}")


def untrusted(where: object, error: Exception, ca_bundle: str | None = None) -> StorageError:
    """Return the error for a certificate that fails its check."""
    remedy = f"add that to {ca_bundle}" if ca_bundle else "name that in SSL_CERT_FILE"
    return StorageError(
        f"{where}: the server's certificate is not trusted ({error}). "
        f"If it is from an authority of your own, {remedy}."
    )


def _without_body(answer: Answer) -> Answer:
    """Read a short body, so that the connection can be used again. Hang up on any other."""
    if answer.length_remaining is not None and answer.length_remaining <= _SHORT_BODY:
        answer.drain_conn()
    else:
        answer.close()
    answer.release_conn()
    return urllib3.HTTPResponse(headers=answer.headers, status=answer.status)


def unread(answer: Answer) -> Answer:
    """The answer's status and data, for a library that expects to read them from the network."""
    data = io.BytesIO(answer.data or b"")
    return urllib3.HTTPResponse(data, status=answer.status, preload_content=False)


def raise_if_transient(answer: Answer) -> None:
    """Raise a `TransientError` if the answer is a failure that is worth retrying."""
    if _RETRY.is_retry("GET", answer.status):
        retry_after = 0.0
        with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            retry_after = _RETRY.get_retry_after(answer) or 0
        raise TransientError(f"HTTP {answer.status}", reached=True, retry_after=retry_after)
    # A gateway or a login page answers 200. A stored web page comes as a range, with 206.
    if answer.status == 200 and _WEB_PAGE.match(answer.data or b""):
        raise TransientError("the answer is a web page, not the file")


def range_header(offset: int, length: int | None) -> dict[str, str]:
    """Return the Range header for `length` bytes from `offset`, or for all the rest if None."""
    if length is None:
        return {"Range": f"bytes={offset}-"}
    last = offset + max(length, 1) - 1  # HTTP has no empty range.
    return {"Range": f"bytes={offset}-{last}"}


def part_of(answer: Answer, offset: int, length: int | None, where: object) -> FileRange:
    """Take the requested range from the answer to a request with `range_header(offset, length)`.

    Raises a `TransientError` if the answer is cut short, or holds another range.
    """
    data, headers = answer.data, answer.headers
    version = headers.get("x-goog-generation") or headers.get("ETag")
    if answer.status == 200:  # The server sent the whole file.
        part = data[offset:][:length]
        if len(part) < len(data):
            _warn_of_whole_files(urlsplit(str(where)).netloc)
        return FileRange(part, len(data), version)
    stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if answer.status == 416:  # The file ends before the range starts.
        return FileRange(b"", int(stated["size"]) if stated else 0, None)
    if not stated or stated["start"] != str(offset):
        raise TransientError("the answer does not give the range that was asked for", reached=True)
    size = int(stated["size"])
    remaining = max(size - offset, 0)
    expected = remaining if length is None else min(remaining, max(length, 0))
    if len(data) < expected:
        raise TransientError("the answer was cut short", reached=True)
    return FileRange(data[:expected], size, version)


def basic_login(url: str) -> str | None:
    """The value of an Authorization header for the user and password in a URL."""
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return None
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return f"Basic {base64.b64encode(login).decode()}"


def process_lock(name: str) -> threading.RLock:
    """Return this process's lock of that name.

    A forked child gets a new lock, since the parent's may be held by a thread that the child lacks.
    It is re-entrant, since a signal handler that flushes a `Writer` may interrupt its holder.
    """
    return _locks.setdefault((os.getpid(), name), threading.RLock())


_locks: dict[tuple[int, str], threading.RLock] = {}


def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UsageError(
            f"A {proxy.partition('://')[0]}:// proxy is not supported. Set {scheme.upper()}_PROXY "
            f"to an http:// or https:// one, or add {host} to NO_PROXY."
        )
    return proxy


@functools.cache
def _connections(_process: int, proxy: str | None, ca_bundle: str | None) -> urllib3.PoolManager:
    """One pool for each process, since a forked child must not share its parent's sockets."""
    settings: dict[str, Any] = {"maxsize": 32, "blocksize": 1 << 16}
    if ca_bundle:
        try:
            ssl.create_default_context(cafile=ca_bundle)  # Later, it would pass for an outage.
        except OSError as error:
            raise UsageError(
                f"{ca_bundle} cannot be read as certificates ({error}). "
                "Correct AWS_CA_BUNDLE, or the ca_bundle of your AWS profile."
            ) from error
        settings["ca_certs"] = ca_bundle
    manager = urllib3.PoolManager(**settings)
    if proxy:
        login = basic_login(proxy)
        headers = {"Proxy-Authorization": login} if login else {}
        manager = urllib3.ProxyManager(proxy, proxy_headers=headers, **settings)
    manager.pool_classes_by_scheme = {"http": _HTTPPool, "https": _HTTPSPool}
    return manager


class HTTPConnection(urllib3.connection.HTTPConnection):
    def putrequest(self, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        super().putrequest(method, url + _query.get(), *args, **kwargs)

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        """Close the socket if this thread is told to stop.

        The timeout is not enough, since a server that keeps sending bytes slowly never triggers it.
        """
        with stop_event().calling(functools.partial(_hang_up, self.sock)):
            return super().getresponse()  # This reads the body too.


class HTTPSConnection(HTTPConnection, urllib3.connection.HTTPSConnection):
    pass


class _IdleConnections(queue.LifoQueue[Any]):
    """urllib3's queue, with a lock that is re-entrant for the same reason as `process_lock`."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        lock = threading.RLock()
        self.not_empty = threading.Condition(lock)
        self.not_full = threading.Condition(lock)


class _HTTPPool(urllib3.HTTPConnectionPool):
    QueueCls: Any = _IdleConnections
    ConnectionCls = HTTPConnection


class _HTTPSPool(urllib3.HTTPSConnectionPool):
    QueueCls: Any = _IdleConnections
    ConnectionCls = HTTPSConnection


def _hang_up(connection: Any) -> None:
    # Shut down the plain socket, since only the reading thread may touch the TLS state. Through an
    # HTTPS proxy, the connection is a wrapper that keeps its socket in the attribute `socket`.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(getattr(connection, "socket", connection), socket.SHUT_RDWR)


@functools.cache
def _warn_of_whole_files(host: str) -> None:
    warn(
        f"{host} ignores Range requests, so each block costs a whole shard. "
        "Use a server that honours them, or copy the dataset to a disk."
    )
