"""gs://, through Google's client.

Blocks are read with plain requests that carry the bearer token, which costs a feed far less.
"""

import base64
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, Self
from urllib.parse import quote

import google.auth
import google.auth.transport.requests
import requests
from google.auth import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from loader.errors import StorageError, UsageError
from loader.storage.bucket import WRITER, BucketPath, Page, Refusal, Stat, first_variable, parsing
from loader.storage.http import Answer, process_lock, raise_if_transient, unread
from loader.storage.retries import TransientError

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_EMULATOR = "CLOUD_STORAGE_EMULATOR_ENDPOINT"
_EMULATOR_HOST = "STORAGE_EMULATOR_HOST"  # the one that Google's Python client reads


class GCSPath(BucketPath):
    scheme = "gs"
    _VARIABLES = ("GOOGLE_", "CLOUDSDK_", "GCE_")
    _TO_DELETE = _TO_DELETE_VERSIONS = "storage.objects.delete"

    def _get(self, headers: dict[str, str]) -> Answer:
        path = f"b/{quote(self._name)}/o/{quote(self._key, safe='')}"
        # Without this, an object stored with a Content-Encoding comes unpacked, and not by range.
        headers = headers | {"Accept-Encoding": "gzip"}
        return self._send("GET", f"{self._endpoint()}/storage/v1/{path}?alt=media", headers)

    def _stat(self) -> Stat:
        blob = self._api().blob(self._key)
        with parsing():
            blob.reload(retry=None)
            version = str(blob.generation) if blob.generation else None
            return Stat(int(blob.size), (blob.metadata or {}).get(WRITER), version)

    def _list(self, prefix: str, limit: int, page: str | None) -> Page:
        fields = "kind,nextPageToken,items(name,size)"
        listing = self._api().list_blobs(
            prefix=prefix, page_size=limit, page_token=page, fields=fields, retry=None
        )
        with parsing():
            blobs = next(listing.pages)
            if blobs.raw_page["kind"] != "storage#objects":
                raise ValueError("it is not a listing")
            return Page({blob.name: int(blob.size) for blob in blobs}, listing.next_page_token)

    def _put(self, data: bytes, writer: str | None) -> None:
        blob = self._api().blob(self._key)
        # The store checks this before it keeps the object. The client would check a large one
        # afterwards, and then delete it.
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        blob.md5_hash = base64.b64encode(digest).decode()
        if writer:
            blob.metadata = {WRITER: writer}
        with parsing():
            blob.upload_from_string(
                data,
                "application/octet-stream",
                if_generation_match=0 if writer else None,  # 0 means that there is no object.
                checksum=None,
                retry=None,
            )

    def _copy(self, target: Self) -> None:
        source, copy = self._api().blob(self._key), target._api().blob(target._key)
        with parsing():
            token, _, _ = copy.rewrite(source, retry=None)
            while token:  # A large object takes several requests.
                token, _, _ = copy.rewrite(source, token, retry=None)

    def _delete(self, key: str, version: str | None = None) -> bool:
        bucket = self._api()
        with parsing():
            bucket.delete_blob(key, generation=version, retry=None)
        return False

    def _is_anonymous(self) -> bool:
        uses_host = first_variable(_EMULATOR_HOST) and not self._bucket.endpoint()
        return self._bucket.anonymous or bool(first_variable(_EMULATOR) or uses_host)

    def _find_credentials(self, patiently: bool) -> Any:
        if patiently:  # google-auth has waited and tried again already.
            return None
        try:
            return google.auth.default([_SCOPE], self._token_transport())[0]
        except exceptions.DefaultCredentialsError:
            if first_variable("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
            return None

    def _endpoint(self) -> str:
        host = first_variable(_EMULATOR_HOST)
        if host and "://" not in host:
            host = f"http://{host}"
        emulator = first_variable(_EMULATOR) or host
        return self._bucket.endpoint(emulator) or "https://storage.googleapis.com"

    def _api(self) -> storage.Bucket:
        """Google's client for this bucket. It is cheap to make, since `_send` does its sending."""
        client = storage.Client(
            project=None,
            credentials=AnonymousCredentials(),  # `_send` adds the token.
            client_options={"api_endpoint": self._endpoint()},
            _http=_session(self._send, "http://", "https://"),
        )
        # Or a thread would ask for the bucket's description, for tracing. Few policies allow that.
        client._bucket_metadata_cache = None
        try:
            return client.bucket(self._name)
        except ValueError as error:
            raise UsageError(f"{self}: GCS allows no such name. Check the URL. {error}") from error

    def _send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None = None,
        decode: bool = False,
    ) -> Answer:
        answer = self._bucket.send(self, method, url, headers | self._authorization(), body, decode)
        raise_if_transient(answer)
        if answer.status < 300 or answer.status in (308, 416):  # 308 asks for more of an upload.
            return answer
        text = ""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            text = str(json.loads(answer.data)["error"]["message"])
        raise Refusal(answer.status, "", text)

    def _authorization(self) -> dict[str, str]:
        """Return the headers that authorise a request, renewing the credentials if needed."""
        headers: dict[str, str] = {}
        if credentials := self._credentials():
            with process_lock(self.scheme), self._credential_faults():
                if not credentials.valid:
                    request = self._token_transport()
                    credentials.refresh(functools.partial(request, timeout=self._bucket.timeout))
                credentials.apply(headers)
        return headers

    def _token_transport(self) -> google.auth.transport.requests.Request:
        """What google-auth sends its own requests through. By itself, it ignores SSL_CERT_FILE.

        A metadata service speaks plain HTTP, and is left to google-auth and its short timeouts.
        """
        send = functools.partial(self._bucket.send, self)
        return google.auth.transport.requests.Request(_session(send, "https://"))

    @contextlib.contextmanager
    def _credential_faults(self) -> Iterator[None]:
        try:
            yield
        except exceptions.GoogleAuthError as error:
            causes = (error, error.__cause__)
            if error.retryable or any(isinstance(c, exceptions.TransportError) for c in causes):
                raise TransientError(f"no credentials: {error}") from error
            raise StorageError(
                f"{self}: cannot get Google credentials ({error}). They may have expired: renew "
                "them, or check GOOGLE_APPLICATION_CREDENTIALS."
            ) from error


def _session(send: Callable[..., Answer], *schemes: str) -> requests.Session:
    """A session for Google's libraries, whose requests on those schemes go through `send`."""
    session = requests.Session()
    session.auth = lambda request: request  # Or it would send a password from ~/.netrc.
    for scheme in schemes:
        session.mount(scheme, _Adapter(send))
    return session


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self, send: Callable[..., Answer]) -> None:
        super().__init__()
        self._send = send

    def send(self, request: Any, *_: Any, **__: Any) -> requests.Response:
        body = request.body.encode() if isinstance(request.body, str) else request.body
        answer = self._send(request.method, request.url, dict(request.headers), body, decode=True)
        response = self.build_response(request, unread(answer))
        response.headers.update(answer.headers)
        return response
