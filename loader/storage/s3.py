"""s3://: the requests of Amazon S3's REST API, signed by botocore."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

import botocore.exceptions
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from loader.errors import StorageError
from loader.storage.aws_profile import Profile, read_profile
from loader.storage.bucket import WRITER, BucketPath, Page, Refusal, Stat, first_variable, parsing
from loader.storage.credentials import Environment, environment
from loader.storage.http import Answer, raise_if_transient, untrusted
from loader.storage.retries import TransientError

LARGEST_PUT = 1 << 30  # A larger file goes in parts of this size. S3 takes 5 GiB at most.
_SIGNATURE_SECONDS = 60  # S3 accepts a signature for 15 minutes.
_INSTANCE_SECONDS = 5  # for an answer from an instance's metadata service. botocore waits for one.
_BUSY = ("SlowDown", "RequestTimeout", "InternalError", "OperationAborted", "IncompleteBody")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_UNREACHABLE = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.MetadataRetrievalError,
)


class _Signed(NamedTuple):
    """A signed request. A GET is kept, so that it can be sent again for another range."""

    url: str
    headers: dict[str, str]
    ca_bundle: str | None
    signed_at: float  # by `time.time`


class WrongRegion(Refusal):
    """The store says that the bucket is in another region."""


class S3Path(BucketPath):
    scheme = "s3"
    _VARIABLES = ("AWS_",)
    _TO_DELETE = "s3:DeleteObject"
    _TO_DELETE_VERSIONS = "s3:DeleteObjectVersion"
    _signed_get: _Signed | None = None

    def _get(self, headers: dict[str, str]) -> Answer:
        # A signature need not cover the range, so one serves many blocks of a shard.
        kept = self._signed_get
        if kept and 0 <= time.time() - kept.signed_at < _SIGNATURE_SECONDS:
            with contextlib.suppress(Refusal):
                return self._send("GET", kept, headers)
        return self._request("GET", self._key, unsigned=headers)

    def _stat(self) -> Stat:
        try:
            headers = self._request("HEAD", self._key).headers
        except Refusal as refusal:
            if refusal.status != 404:
                self._get({"Range": "bytes=0-0"})  # The answer to a HEAD has no body to say why.
            raise
        with parsing():
            if "ETag" not in headers and headers.get("Content-Type", "").startswith("text/html"):
                raise ValueError("it describes a web page")
            writer, version = headers.get(f"x-amz-meta-{WRITER}"), headers.get("x-amz-version-id")
            return Stat(int(headers["Content-Length"]), writer, version)

    def _list(self, prefix: str, limit: int, page: str | None) -> Page:
        query = {"list-type": 2, "prefix": prefix, "max-keys": limit, "encoding-type": "url"}
        if page:
            query["continuation-token"] = page
        answer = self._request("GET", "", query)
        with parsing():
            listing = _document(answer, "ListBucketResult")
            decode = unquote_plus if listing.findtext("{*}EncodingType") == "url" else str
            sizes = {
                decode(_text(entry, "Key")): int(_text(entry, "Size"))
                for entry in listing.iterfind("{*}Contents")
            }
            more = listing.findtext("{*}IsTruncated") == "true"
            return Page(sizes, _text(listing, "NextContinuationToken") if more else None)

    def _put(self, data: bytes, writer: str | None) -> None:
        if len(data) > LARGEST_PUT and not writer:
            self._put_in_parts(data)
            return
        headers = {"If-None-Match": "*", f"x-amz-meta-{WRITER}": writer} if writer else {}
        self._request("PUT", self._key, headers=headers, body=data)

    def _put_in_parts(self, data: bytes) -> None:
        answer = self._request("POST", self._key, {"uploads": ""}, body=b"")
        with parsing():
            started = _document(answer, "InitiateMultipartUploadResult")
            upload = {"uploadId": _text(started, "UploadId")}
        try:
            parts = ElementTree.Element("CompleteMultipartUpload")
            for number, start in enumerate(range(0, len(data), LARGEST_PUT), 1):
                body = data[start : start + LARGEST_PUT]
                answer = self._request("PUT", self._key, upload | {"partNumber": number}, body=body)
                part = ElementTree.SubElement(parts, "Part")
                ElementTree.SubElement(part, "PartNumber").text = str(number)
                ElementTree.SubElement(part, "ETag").text = answer.headers.get("ETag")
            answer = self._request("POST", self._key, upload, body=ElementTree.tostring(parts))
            with parsing():
                _document(answer, "CompleteMultipartUploadResult")
        except (TransientError, Refusal):
            with contextlib.suppress(TransientError, Refusal):
                self._request("DELETE", self._key, upload)
            raise

    def _copy(self, target: Self) -> None:
        headers = {"x-amz-copy-source": quote(f"/{self.path}")}
        answer = target._request("PUT", target._key, headers=headers, body=b"")
        with parsing():  # A copy that fails midway has the status 200 too.
            _document(answer, "CopyObjectResult")

    def _delete(self, key: str, version: str | None = None) -> bool:
        answer = self._request("DELETE", key, {"versionId": version} if version else None)
        return answer.headers.get("x-amz-delete-marker", "").lower() == "true"

    def _find_credentials(self, patiently: bool) -> Any:
        with self._credential_faults():
            session = botocore.session.Session()
            if patiently:
                seconds = session.get_config_variable("metadata_service_timeout")
                seconds = max(seconds, _INSTANCE_SECONDS)
                session.set_config_variable("metadata_service_timeout", seconds)
            return session.get_credentials()

    def _profile(self) -> Profile:
        try:
            return _cached_profile(environment(self._VARIABLES), self._bucket.opened_at)
        except botocore.exceptions.BotoCoreError as error:
            if self._bucket.anonymous:  # A public bucket needs no profile.
                return Profile(
                    first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
                    first_variable("AWS_REGION", "AWS_DEFAULT_REGION"),
                )
            raise StorageError(
                f"{self}: cannot read the AWS profile ({error}). "
                "Check AWS_PROFILE, and the files in ~/.aws."
            ) from error

    def _remedy(self, refusal: Refusal) -> str:
        if isinstance(refusal, WrongRegion):
            return (
                "The region or the endpoint is wrong for this bucket. "
                f"Set AWS_REGION, or add ?region={self._bucket.region or 'NAME'} to the URL."
            )
        if refusal.code == "RequestTimeTooSkewed":
            return "This machine's clock is wrong. Set it, then try again."
        return super()._remedy(refusal)

    def _request(
        self,
        method: str,
        key: str,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        body: bytes | None = None,
        unsigned: dict[str, str] | None = None,
    ) -> Answer:
        """Sign and send a request. If the store names another region, send it again there.

        `unsigned` are headers that the signature does not cover. Only `_get` passes them, and the
        signed request is then kept for it to use again.
        """
        target = quote(key)
        if query:
            target += f"?{urlencode(query, quote_via=quote)}"

        def send(region: str) -> Answer:
            signed = self._sign(method, target, headers or {}, body, region)
            answer = self._send(method, signed, unsigned or {}, body)
            if unsigned:
                self._signed_get = signed
            return answer

        region = self._region()
        try:
            return send(region)
        except WrongRegion:
            if self._region() == region:
                raise
        return send(self._region())

    def _region(self) -> str:
        return self._bucket.region or self._profile().region or "us-east-1"

    def _sign(
        self, method: str, target: str, headers: dict[str, str], body: bytes | None, region: str
    ) -> _Signed:
        """Return the request, with headers that are signed if there are credentials."""
        profile = self._profile()
        endpoint = self._bucket.endpoint(profile.endpoint)
        url = f"{profile.bucket_url(self._name, region, endpoint)}/{target}"
        if credentials := self._credentials():
            request = AWSRequest(method, url, headers, body)
            with self._credential_faults():
                frozen = credentials.get_frozen_credentials()  # This renews those that expire soon.
            S3SigV4Auth(frozen, "s3", region).add_auth(request)
            headers = dict(request.headers)
        return _Signed(url, headers, profile.ca_bundle, time.time())

    def _send(
        self, method: str, signed: _Signed, unsigned: dict[str, str], body: bytes | None = None
    ) -> Answer:
        answer = self._bucket.send(
            self, method, signed.url, signed.headers | unsigned, body, ca_bundle=signed.ca_bundle
        )
        if answer.status < 300 or answer.status == 416:
            raise_if_transient(answer)
            return answer
        said: dict[str, str] = {}
        with contextlib.suppress(ElementTree.ParseError):
            said = {field.tag: field.text or "" for field in ElementTree.fromstring(answer.data)}
        code, text = said.get("Code", ""), said.get("Message", "")
        raise_if_transient(answer, code)
        if code in _BUSY:
            raise TransientError(f"HTTP {answer.status} {code}", reached=True)
        region = answer.headers.get("x-amz-bucket-region") or said.get("Region", "")
        elsewhere = region and region != self._region() and answer.status == 400
        if answer.status in (301, 307) or code in _WRONG_REGION or elsewhere:
            if re.fullmatch(r"[\w-]+", region, re.ASCII):
                self._bucket.region = region
            raise WrongRegion(answer.status, code, text)
        raise Refusal(answer.status, code, text)

    @contextlib.contextmanager
    def _credential_faults(self) -> Iterator[None]:
        try:
            yield
        except _UNREACHABLE as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # botocore ignores SSL_CERT_FILE.
                raise untrusted(self, error, "the file that AWS_CA_BUNDLE names") from error
            raise TransientError(f"no credentials: {error}") from error
        except (
            botocore.exceptions.BotoCoreError,
            botocore.exceptions.ClientError,
            RuntimeError,  # botocore's error for credentials that are renewed, yet still expired
            OSError,
        ) as error:
            raise StorageError(
                f"{self}: cannot get AWS credentials ({error}). Renew them, then try again."
            ) from error


@functools.lru_cache(maxsize=64)
def _cached_profile(_variables: Environment, _opened_at: float) -> Profile:
    """Read once for each URL that is opened, and by each machine that the URL is sent to."""
    return read_profile()


def _document(answer: Answer, name: str) -> ElementTree.Element:
    """Parse an XML answer, whose root element must be `name`."""
    root = ElementTree.fromstring(answer.data.lstrip())
    if root.tag.rpartition("}")[2] != name:
        raise ValueError(f"it is not a {name}")
    return root


def _text(element: ElementTree.Element, name: str) -> str:
    """Return the text of the child element `name`, in any namespace."""
    text = element.findtext(f"{{*}}{name}")
    if not text:
        raise ValueError(f"it has no {name}")
    return text
