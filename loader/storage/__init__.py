"""Disks, object stores and web servers behind one small interface."""

import contextlib
import os
import re
from urllib.parse import unquote, urlsplit

from loader.errors import UsageError
from loader.storage.disk import DiskPath
from loader.storage.options import TIMEOUT, StoreOptions
from loader.storage.paths import (
    NoConditionalWrites,
    ReadablePath,
    WritablePath,
    absence,
    require_writable,
)

__all__ = [
    "TIMEOUT",
    "DiskPath",
    "NoConditionalWrites",
    "PathLike",
    "ReadablePath",
    "StoreOptions",
    "WritablePath",
    "absence",
    "locate",
    "require_writable",
]

PathLike = str | os.PathLike[str]

_DEFAULTS = StoreOptions()
_BENT_URL = re.compile(r"""[\s'"]*https?:/""", re.I)


def locate(path: PathLike, options: StoreOptions = _DEFAULTS) -> ReadablePath:
    """Return the object through which a path or URL is read and written.

    The client of a remote store is imported only when a URL needs it.
    """
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text:
        raise UsageError(f"Expected a path or a URL, not {path!r}.")
    match = re.match("([A-Za-z][A-Za-z0-9+]*)://", text)
    if not match:
        if _BENT_URL.match(text):
            raise UsageError(
                "This path looks like a URL that has lost a slash, as in a pathlib.Path, or has "
                "something in front. Give a URL as a str that starts with http:// or https://."
            )
        return DiskPath(os.path.abspath(os.path.expanduser(text)))
    scheme = match[1].lower()
    if scheme == "file":
        return DiskPath(os.path.abspath(unquote(urlsplit(text).path)))
    options = options.with_environment()
    if scheme in ("http", "https"):
        return _web_path(text, options)
    if scheme in ("s3", "gs", "gcs"):
        return _bucket_path(scheme, text[match.end() :], options)
    raise UsageError(f"{scheme}:// is not supported. Use a path, s3://, gs:// or http(s)://.")


def _web_path(url: str, options: StoreOptions) -> ReadablePath:
    from loader.storage.access import Access
    from loader.storage.http import Client, host_of
    from loader.storage.web import WebPath

    server = path = ""
    with contextlib.suppress(ValueError):  # Its text may quote a secret.
        parts = urlsplit(url)
        server, path = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", parts.path
    host = host_of(server)
    if not host or server.endswith(":"):  # A password that starts with a slash looks so.
        raise UsageError(
            "The host or port in this http(s):// URL is not valid. If the URL has a password, "
            "escape its special characters, as urllib.parse.quote(password, safe='') does."
        )
    return WebPath(server, path, Client(options), Access(url, host, options))


def _bucket_path(scheme: str, address: str, options: StoreOptions) -> WritablePath:
    from loader.storage.bucket import Bucket

    path, _, query = address.partition("?")
    if re.match("[^/]*[:@]", path) or "@" in unquote(query):
        raise UsageError(
            f"Credentials do not belong in a {scheme}:// URL, which ends up in logs. "
            "Put them in the environment or in the store's own configuration."
        )
    if not path.strip("/"):
        raise UsageError(f"The URL names no bucket. Write it as {scheme}://BUCKET/FOLDER.")
    if scheme == "s3":
        from loader.storage.s3 import S3Path

        return S3Path(path, Bucket(query, options))
    from loader.storage.gcs import GCSPath

    return GCSPath(path, Bucket(query, options))
