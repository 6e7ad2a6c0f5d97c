"""Read-only datasets behind http:// and https://."""

import functools
import os
import re
import ssl
import warnings
from typing import Self
from urllib.parse import SplitResult, unquote

import urllib3

from loader.errors import LoaderWarning, MissingError, StorageError
from loader.storage.base import ReadablePath, TransientError, with_retries

# Follow redirects here, and leave every other retry to `with_retries`.
_REDIRECTS_ONLY = urllib3.Retry(
    total=None, connect=0, read=0, other=0, redirect=5, respect_retry_after_header=False
)


class WebPath(ReadablePath):
    def __init__(self, url: SplitResult, timeout: float) -> None:
        self.url, self.path, self.timeout = url, url.path, timeout

    def __str__(self) -> str:
        """Without the password or the query, either of which may be a secret."""
        return f"{self.url.scheme}://{self.url.netloc.rpartition('@')[2]}{self.path}"

    def at(self, path: str) -> Self:
        return type(self)(self.url._replace(path=path), self.timeout)

    def read(self) -> bytes:
        return with_retries(self, lambda: self._get({}).data)

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        def attempt() -> tuple[bytes, int]:
            response = self._get({"Range": f"bytes={offset}-{offset + length - 1}"})
            if response.status == 200:
                if offset or len(response.data) > length:
                    _warn_of_whole_files(self.url.hostname)
                return response.data[offset : offset + length], len(response.data)
            total = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
            if response.status == 416:  # The file ends before the range starts.
                return b"", int(total[1]) if total else 0
            if not total:
                raise TransientError("the answer does not give the file's size")
            if len(response.data) < min(length, int(total[1]) - offset):
                raise TransientError("the answer was cut short")
            return response.data, int(total[1])

        return with_retries(self, attempt)

    def _get(self, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        if self.url.username:
            login = f"{unquote(self.url.username)}:{unquote(self.url.password or '')}"
            headers |= urllib3.make_headers(basic_auth=login)
        url = f"{self}?{self.url.query}" if self.url.query else str(self)
        try:
            response = _connections(os.getpid()).request(
                "GET", url, headers=headers, timeout=self.timeout, retries=_REDIRECTS_ONLY
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in reason.args):
                raise StorageError(
                    f"{self}: the server's certificate is not trusted ({reason}). "
                    "If it is from an authority of your own, name that in SSL_CERT_FILE."
                ) from error
            raise TransientError(reason) from error
        if response.status in (200, 206, 416):
            return response
        if response.status in (404, 410):
            raise MissingError(f"{self}: no such file.")
        if response.status in (408, 429) or response.status >= 500:
            raise TransientError(f"HTTP {response.status}")
        raise StorageError(f"{self}: the server answered {response.status}. Check your access.")


@functools.cache
def _connections(_process: int) -> urllib3.PoolManager:
    """One pool for each process, since a forked child must not share its parent's sockets."""
    return urllib3.PoolManager(maxsize=32)


@functools.cache
def _warn_of_whole_files(host: str | None) -> None:
    warnings.warn(
        f"{host} ignores Range requests, so each block costs a whole shard. "
        "Use a server that honours them, or copy the dataset to a disk.",
        LoaderWarning,
        stacklevel=1,
    )
