"""Where a request goes, and whether others could read it on the way."""

import contextlib
import ipaddress
from typing import NamedTuple

import urllib3

_PORTS = {"http": 80, "https": 443}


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
