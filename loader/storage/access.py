"""What opens a private dataset on a web server: a token, a password or a signed query."""

import os
import re
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self
from urllib.parse import urlsplit

from loader.errors import StorageError, UsageError
from loader.storage.http import Host, basic_login
from loader.storage.options import TOKEN_HOST_VARIABLE, TOKEN_VARIABLE, StoreOptions, check_token

_DEFAULT_TOKEN_HOST = "huggingface.co:443"
_NAME_AND_PORT = re.compile(r"(https?://)?(?P<name>[\w.-]+|\[[0-9a-f:]+\])(:(?P<port>\d+))?/?")


class Secret:
    """A token, a password or a URL's query. A pickle leaves its text out.

    Args:
        text: None in a copy that has lost it.
        for_tasks: Keep the text in every pickle. This is for one that goes only to a cluster's
            tasks, since their pickles cannot be told from those that are saved.
    """

    def __init__(self, text: str | None, for_tasks: bool = False) -> None:
        self.text = text
        self._for_tasks = for_tasks

    def __reduce__(self) -> tuple[Any, ...]:
        return self.with_text() if self._for_tasks else (Secret, (None,))

    def __deepcopy__(self, _copies: object) -> Self:
        return self  # It would otherwise be copied as it is pickled.

    def with_text(self) -> tuple[Any, ...]:
        """`__reduce__` for a pickle that is not saved."""
        return Secret, (self.text, self._for_tasks)


# multiprocessing has a pickler of its own, for what it sends to a new process, a pool or a queue.
ForkingPickler.register(Secret, Secret.with_text)


class Access:
    """The secrets of one URL. They are for its host alone, and all paths below it share them."""

    def __init__(self, url: str, host: Host, options: StoreOptions) -> None:
        self._host = host
        password, query = basic_login(url), urlsplit(url).query
        self._kind = "password" if password else "token"
        login = password or _bearer(options.token or _token_from_environment(host))
        self._login = Secret(login, options.for_tasks) if login else None
        self._query = Secret(query, options.for_tasks) if query else None

    def login(self, where: object) -> str | None:
        """The value of the Authorization header, if there is one. An error names `where`."""
        if not self._login:
            return None
        login = self._login.text
        if not login and self._kind == "token":
            login = _bearer(_token_from_environment(self._host))
        if not login:
            raise _lost(where, self._kind)
        return login

    def query(self, where: object) -> str:
        """What follows the path in a request: the query with its "?", or nothing."""
        if not self._query:
            return ""
        if not self._query.text:
            raise _lost(where, "query")
        return f"?{self._query.text}"


def _bearer(token: str | None) -> str | None:
    return f"Bearer {token.strip()}" if token else None


def _token_from_environment(host: Host) -> str | None:
    """The environment's token, if it is for this host and can be sent there safely."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token and _is_the_tokens_host(host) and host.is_private):
        return None
    check_token(TOKEN_VARIABLE, token)
    return token


def _is_the_tokens_host(host: Host) -> bool:
    text = os.environ.get(TOKEN_HOST_VARIABLE, "").strip() or _DEFAULT_TOKEN_HOST
    named = _NAME_AND_PORT.fullmatch(text.lower())
    if not named:
        raise UsageError(f"{TOKEN_HOST_VARIABLE} must be one host, as NAME or NAME:PORT.")
    return host.name == named["name"] and named["port"] in (None, str(host.port))


def _lost(where: object, kind: str) -> StorageError:
    # Going on without it is not safe: a server may then answer 404, which ends a dataset's log.
    remedy = (
        f"Make a new Feed or Dataset with the {kind}. "
        "For a feed to go on where it was, call new.load_state_dict(old.state_dict())."
    )
    if kind == "token":
        remedy += f" Or set {TOKEN_VARIABLE}, and name the host in {TOKEN_HOST_VARIABLE}."
    return StorageError(
        f"{where}: this copy is from a pickle, which never holds the {kind}. {remedy}"
    )
