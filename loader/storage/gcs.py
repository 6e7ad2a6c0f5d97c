"""gs://: the requests of Google Cloud Storage's JSON API, authorised by google-auth."""

import base64
import contextlib
import functools
import hashlib
import json
import secrets
import ssl
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import quote, urlencode

import google.auth
import google.auth.transport.requests
import requests
from google.auth import exceptions

from loader.errors import StorageError
from loader.storage.bucket import WRITER, BucketPath, Page, Refusal, Stat, first_variable, parsing
from loader.storage.http import Answer, process_lock, raise_if_transient, untrusted
from loader.storage.retries import TransientError

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_EMULATOR = "CLOUD_STORAGE_EMULATOR_ENDPOINT"
_EMULATOR_HOST = "STORAGE_EMULATOR_HOST"  # the one that Google's Python client reads


class GCSPath(BucketPath):
    scheme = "gs"
    _VARIABLES = ("GOOGLE_", "CLOUDSDK_", "GCE_")
    _TO_DELETE = _TO_DELETE_VERSIONS = "storage.objects.delete"

    def _get(self, headers: dict[str, str]) -> Answer:
        # Without this, an object stored with a Content-Encoding comes unpacked, and not by range.
        headers = headers | {"Accept-Encoding": "gzip"}
        return self._request("GET", f"storage/v1/{self._object()}", {"alt": "media"}, headers)

    def _stat(self) -> Stat:
        answer = self._request("GET", f"storage/v1/{self._object()}")
        with parsing():
            described = json.loads(answer.data)
            writer = (described.get("metadata") or {}).get(WRITER)
            return Stat(int(described["size"]), writer, described.get("generation"))

    def _list(self, prefix: str, limit: int, page: str | None) -> Page:
        query = {"prefix": prefix, "maxResults": limit}
        if page:
            query["pageToken"] = page
        query["fields"] = "kind,nextPageToken,items(name,size)"
        answer = self._request("GET", f"storage/v1/b/{quote(self._name)}/o", query)
        with parsing():
            listing = json.loads(answer.data)
            if listing["kind"] != "storage#objects":
                raise ValueError("it is not a listing")
            sizes = {item["name"]: int(item["size"]) for item in listing.get("items", ())}
            return Page(sizes, listing.get("nextPageToken"))

    def _put(self, data: bytes, writer: str | None) -> None:
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        described: dict[str, Any] = {
            "name": self._key,
            "md5Hash": base64.b64encode(digest).decode(),
        }
        query: dict[str, Any] = {"uploadType": "multipart"}
        if writer:
            described["metadata"] = {WRITER: writer}
            query["ifGenerationMatch"] = 0  # Generation 0 means that the object does not exist.
        boundary = secrets.token_hex(16)
        head = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(described)}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        body = b"".join([head.encode(), data, f"\r\n--{boundary}--".encode()])
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        self._request("POST", f"upload/storage/v1/b/{quote(self._name)}/o", query, headers, body)

    def _copy(self, target: Self) -> None:
        path = f"storage/v1/{self._object()}/rewriteTo/{target._object()}"
        query: dict[str, Any] = {}
        while True:
            answer = self._request("POST", path, query, body=b"")
            with parsing():
                progress = json.loads(answer.data)
                if progress["done"]:
                    return
                query = {"rewriteToken": progress["rewriteToken"]}

    def _delete(self, key: str, version: str | None = None) -> bool:
        query = {"generation": version} if version else None
        self._request("DELETE", f"storage/v1/{self._object(key)}", query)
        return False

    def _is_anonymous(self) -> bool:
        uses_host = first_variable(_EMULATOR_HOST) and not self._bucket.endpoint()
        return self._bucket.anonymous or bool(first_variable(_EMULATOR) or uses_host)

    def _find_credentials(self, patiently: bool) -> Any:
        if patiently:  # google-auth has waited and tried again already.
            return None
        with self._credential_faults():
            try:
                return google.auth.default([_SCOPE], _token_transport())[0]
            except exceptions.DefaultCredentialsError:
                if first_variable("GOOGLE_APPLICATION_CREDENTIALS"):
                    raise
                return None

    def _object(self, key: str | None = None) -> str:
        """Return the API's path for this object, or for another key in its bucket."""
        return f"b/{quote(self._name)}/o/{quote(key or self._key, safe='')}"

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        body: bytes | None = None,
    ) -> Answer:
        endpoint = self._bucket.endpoint(_emulator()) or "https://storage.googleapis.com"
        url = f"{endpoint}/{path}"
        if query:
            url += f"?{urlencode(query, quote_via=quote)}"
        answer = self._bucket.send(self, method, url, self._authorization() | (headers or {}), body)
        raise_if_transient(answer)
        if answer.status < 300 or answer.status == 416:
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
                    request = _token_transport()
                    credentials.refresh(functools.partial(request, timeout=self._bucket.timeout))
                credentials.apply(headers)
        return headers

    @contextlib.contextmanager
    def _credential_faults(self) -> Iterator[None]:
        try:
            yield
        except exceptions.GoogleAuthError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise untrusted(self, error) from error
            causes = (error, error.__cause__)
            if error.retryable or any(isinstance(c, exceptions.TransportError) for c in causes):
                raise TransientError(f"no credentials: {error}") from error
            raise StorageError(
                f"{self}: cannot get Google credentials ({error}). They may have expired: renew "
                "them, or check GOOGLE_APPLICATION_CREDENTIALS."
            ) from error


def _emulator() -> str | None:
    """The address of an emulator, if the environment names one."""
    host = first_variable(_EMULATOR_HOST)
    if host and "://" not in host:
        host = f"http://{host}"
    return first_variable(_EMULATOR) or host


def _token_transport() -> google.auth.transport.requests.Request:
    """What google-auth sends its own requests through. By itself, it ignores SSL_CERT_FILE."""
    session = requests.Session()
    if first_variable("SSL_CERT_FILE", "SSL_CERT_DIR"):
        session.mount("https://", _SystemTrust())
    return google.auth.transport.requests.Request(session)


class _SystemTrust(requests.adapters.HTTPAdapter):
    """Trusts the authorities that OpenSSL does, as well as those that come with `requests`."""

    def init_poolmanager(self, *arguments: Any, **settings: Any) -> None:
        super().init_poolmanager(*arguments, **settings, ssl_context=ssl.create_default_context())

    def proxy_manager_for(self, proxy: str, **settings: Any) -> Any:
        return super().proxy_manager_for(
            proxy, **settings, ssl_context=ssl.create_default_context()
        )
