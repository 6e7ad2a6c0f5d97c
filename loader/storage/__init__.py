"""Disks, object stores and web servers behind one small interface."""

import os
import re
from urllib.parse import unquote, urlsplit

from loader.errors import UsageError
from loader.storage.base import NoConditionalWrites, ReadablePath, WritablePath, require_writable
from loader.storage.disk import DiskPath
from loader.storage.options import TIMEOUT, StoreOptions

__all__ = [
    "TIMEOUT",
    "DiskPath",
    "NoConditionalWrites",
    "PathLike",
    "ReadablePath",
    "StoreOptions",
    "WritablePath",
    "locate",
    "require_writable",
]

PathLike = str | os.PathLike[str]

_DEFAULTS = StoreOptions()


def locate(path: PathLike, options: StoreOptions | float = _DEFAULTS) -> ReadablePath:
    """The location of a path or URL. Clients for remote stores are imported only when needed."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise UsageError(f"Expected a path or a URL, not {path!r}.")
    if not (match := re.match("([A-Za-z][A-Za-z0-9+]*)://", text)):
        return DiskPath(os.path.abspath(os.path.expanduser(text)))
    scheme = match[1].lower()
    if scheme == "file":
        return DiskPath(os.path.abspath(unquote(urlsplit(text).path)))
    if not isinstance(options, StoreOptions):
        options = StoreOptions(options)
    timeout = options.with_environment().timeout
    if scheme in ("http", "https"):
        from loader.storage.web import WebPath

        return WebPath(urlsplit(text), timeout)
    if scheme in ("s3", "gs", "gcs"):
        from loader.storage.bucket import BucketPath

        key, _, query = text[match.end() :].partition("?")
        if re.match("[^/]*[:@]", key):
            raise UsageError(
                f"Credentials do not belong in a {scheme}:// URL, which ends up in logs. "
                "Put them in the environment or in the store's own configuration."
            )
        return BucketPath("s3" if scheme == "s3" else "gs", key, query, timeout)
    raise UsageError(f"{scheme}:// is not supported. Use a path, s3://, gs:// or http(s)://.")
