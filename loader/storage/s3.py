"""s3://, through botocore's client.

Its `get_object` holds the GIL for too long to read a feed's blocks. So it signs a URL for each
file, and the ranges are read from there.
"""

import contextlib
import functools
import io
import os
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import botocore.loaders
import botocore.session
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.parsers import ResponseParserError
from s3transfer.futures import NonThreadedExecutor
from s3transfer.manager import TransferConfig, TransferManager
from urllib3 import HTTPResponse

from loader.errors import StorageError, UsageError
from loader.storage.bucket import WRITER, BucketPath, Page, Refusal, Stat, first_variable, parsing
from loader.storage.credentials import Environment, environment
from loader.storage.http import Answer, raise_if_transient, unlogged, unread, untrusted
from loader.storage.retries import TransientError

LARGEST_PUT = 1 << 30  # A larger file goes in parts of this size. S3 takes 5 GiB at most.
_VALID_SECONDS, _REUSE_SECONDS = 900, 300  # of a signed URL. The margin is for clocks that differ.
_INSTANCE_SECONDS = 5  # for an answer from an instance's metadata service. botocore waits for one.
_BUSY = ("SlowDown", "RequestTimeout", "InternalError", "OperationAborted", "IncompleteBody")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_REDIRECTS = (301, 302, 307)
_UNREACHABLE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
)
_MODELS = botocore.loaders.create_loader()  # shared by all clients, since they load slowly
# A session's variables, for a public bucket on a machine whose profile is unusable.
_NO_PROFILE = {"profile": (None, None, None, None)} | dict.fromkeys(
    ("config_file", "credentials_file"), (None, None, os.devnull, None)
)

# Paths share clients, so a client learns from this whose request it is sending.
_asking: ContextVar["S3Path"] = ContextVar("asking")


class _Client(NamedTuple):
    """botocore's client, and the file of authorities that its profile names."""

    api: Any
    ca_bundle: str | None


class _Signed(NamedTuple):
    """A URL from which any range of an object can be read."""

    url: str
    ca_bundle: str | None
    signed_at: float  # by `time.time`


class S3Path(BucketPath):
    scheme = "s3"
    _VARIABLES = ("AWS_",)
    _TO_DELETE = "s3:DeleteObject"
    _TO_DELETE_VERSIONS = "s3:DeleteObjectVersion"
    _signed: _Signed | None = None

    def _get(self, headers: dict[str, str]) -> Answer:
        signed = self._signed
        if not (signed and 0 <= time.time() - signed.signed_at < _REUSE_SECONDS):
            signed = self._signed = self._sign()
        answer = self._bucket.send(self, "GET", signed.url, headers, ca_bundle=signed.ca_bundle)
        raise_if_transient(answer)
        if answer.status == 404:
            raise Refusal(404, "", "")
        if answer.status < 300 or answer.status == 416:
            return answer
        self._signed = None
        return self._get_with_the_client(headers["Range"])

    def _sign(self) -> _Signed:
        with self._asked() as client, unlogged():
            url = client.api.generate_presigned_url(
                "get_object", {"Bucket": self._name, "Key": self._key}, _VALID_SECONDS
            )
        return _Signed(url, client.ca_bundle, time.time())

    def _get_with_the_client(self, byte_range: str) -> Answer:
        """After a signed URL is refused. The client finds the bucket's region, or the cause."""
        try:
            got = self._request("get_object", Key=self._key, Range=byte_range)
        except Refusal as refusal:
            if refusal.status == 416:  # The file is empty, or ends before the range.
                return HTTPResponse(status=416)
            raise
        about = got["ResponseMetadata"]
        return HTTPResponse(got["Body"].read(), about["HTTPHeaders"], about["HTTPStatusCode"])

    def _stat(self) -> Stat:
        try:
            described = self._request("head_object", Key=self._key)
        except Refusal as refusal:
            if refusal.status != 404:
                self._get({"Range": "bytes=0-0"})  # The answer to a HEAD has no body to say why.
            raise
        with parsing():
            if "ETag" not in described and described.get("ContentType", "").startswith("text/html"):
                raise ValueError("it describes a web page")
            # Some stores capitalise these names.
            metadata = {name.lower(): value for name, value in described["Metadata"].items()}
            return Stat(
                described["ContentLength"], metadata.get(WRITER), described.get("VersionId")
            )

    def _list(self, prefix: str, limit: int, page: str | None) -> Page:
        after = {"ContinuationToken": page} if page else {}
        listing = self._request("list_objects_v2", Prefix=prefix, MaxKeys=limit, **after)
        with parsing():  # botocore reads any other XML as a listing with no fields.
            sizes = {entry["Key"]: entry["Size"] for entry in listing.get("Contents", ())}
            return Page(sizes, listing["NextContinuationToken"] if listing["IsTruncated"] else None)

    def _put(self, data: bytes, writer: str | None) -> None:
        if len(data) > LARGEST_PUT and not writer:
            self._put_in_parts(data)
            return
        condition = {"IfNoneMatch": "*", "Metadata": {WRITER: writer}} if writer else {}
        self._request("put_object", Key=self._key, Body=data, **condition)

    def _put_in_parts(self, data: bytes) -> None:
        sizes = TransferConfig(multipart_threshold=LARGEST_PUT, multipart_chunksize=LARGEST_PUT)
        with self._asked() as client:
            transfers = TransferManager(client.api, sizes, executor_cls=NonThreadedExecutor)
            transfers.upload(io.BytesIO(data), self._name, self._key).result()

    def _copy(self, target: Self) -> None:
        source = {"Bucket": self._name, "Key": self._key}
        copied = target._request("copy_object", Key=target._key, CopySource=source)
        if not copied.get("CopyObjectResult"):
            raise TransientError("the answer does not say that the file was copied")

    def _delete(self, key: str, version: str | None = None) -> bool:
        which = {"VersionId": version} if version else {}
        return bool(self._request("delete_object", Key=key, **which).get("DeleteMarker"))

    def _find_credentials(self, patiently: bool) -> Any:
        session = botocore.session.Session()
        if patiently:
            seconds = session.get_config_variable("metadata_service_timeout")
            session.set_config_variable("metadata_service_timeout", max(seconds, _INSTANCE_SECONDS))
        return session.get_credentials()

    def _remedy(self, refusal: Refusal) -> str:
        if refusal.status in _REDIRECTS or refusal.code in _WRONG_REGION:
            return (
                "The region or the endpoint is wrong for this bucket. "
                f"Set AWS_REGION, or add ?region={self._bucket.region or 'NAME'} to the URL."
            )
        if refusal.code == "RequestTimeTooSkewed":
            return "This machine's clock is wrong. Set it, then try again."
        return super()._remedy(refusal)

    def _request(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Call the client's method of that name, for this bucket."""
        with self._asked() as client:
            return getattr(client.api, operation)(Bucket=self._name, **parameters)

    @contextlib.contextmanager
    def _asked(self) -> Iterator[_Client]:
        """Yield the client, to make requests for this path, and turn its errors into ours."""
        asked_before = _asking.set(self)
        try:
            yield self._client()
        except exceptions.ClientError as error:
            raise _refusal(error.response) from error
        except ResponseParserError as error:
            raise TransientError("the answer is cut short, or is not from S3") from error
        except exceptions.ParamValidationError as error:
            raise UsageError(f"{self}: S3 allows no such name. Check the URL. {error}") from error
        finally:
            _asking.reset(asked_before)

    def _client(self) -> _Client:
        credentials = self._credentials()
        with self._credential_faults():  # This renews those that expire soon.
            keys = credentials.get_frozen_credentials() if credentials else None
        bucket, variables = self._bucket, environment(self._VARIABLES)
        settings = variables, _profiles(variables, bucket.opened_at)
        try:
            return _new_client(settings, keys, bucket.endpoint(), bucket.region, bucket.anonymous)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(
                f"{self}: cannot use the AWS profile or address ({error}). "
                "Check the URL, AWS_PROFILE, and the files in ~/.aws."
            ) from error

    def _send(self, request: AWSPreparedRequest, ca_bundle: str | None) -> AWSResponse:
        """Send a request that botocore has composed."""
        headers = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name != "Expect"  # urllib3 would not wait for the "100 Continue" that this asks for.
        }
        body = request.body.read() if hasattr(request.body, "read") else request.body
        answer = self._bucket.send(
            self, request.method, request.url, headers, body, ca_bundle=ca_bundle
        )
        raise_if_transient(answer)
        region = answer.headers.get("x-amz-bucket-region", "")
        if answer.status in (*_REDIRECTS, 400) and re.fullmatch(r"[\w-]+", region, re.ASCII):
            self._bucket.region = region  # botocore follows it there, but not in the URLs it signs.
        elif answer.status in _REDIRECTS:  # botocore would keep asking for the region.
            raise Refusal(answer.status, "", "")
        return AWSResponse(request.url, answer.status, answer.headers, unread(answer))

    @contextlib.contextmanager
    def _credential_faults(self) -> Iterator[None]:
        try:
            yield
        except _UNREACHABLE as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # botocore ignores SSL_CERT_FILE.
                raise untrusted(self, error, "the file that AWS_CA_BUNDLE names") from error
            raise TransientError(f"no credentials: {error}") from error
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            RuntimeError,  # botocore's error for credentials that are renewed, yet still expired
            OSError,
        ) as error:
            raise StorageError(
                f"{self}: cannot get AWS credentials ({error}). Renew them, or check AWS_PROFILE "
                "and the files in ~/.aws."
            ) from error


@functools.lru_cache(maxsize=4096)
def _profiles(_variables: Environment, _opened_at: float) -> str | None:
    """The profiles as text, read once for each URL that is opened. None if they are unusable."""
    session = botocore.session.Session()
    try:
        return repr((session.get_scoped_config(), session.full_config))
    except exceptions.BotoCoreError:
        return None


@functools.lru_cache(maxsize=64)
def _new_client(
    settings: tuple[Environment, str | None],
    keys: ReadOnlyCredentials | None,
    endpoint: str | None,
    region: str | None,
    anonymous: bool,
) -> _Client:
    """Slow to make, so it is shared until the `settings` that botocore reads by itself change.

    It has no connections and renews no credentials, so a forked child can use it too.
    """
    _, profiles = settings
    session = botocore.session.Session(_NO_PROFILE if anonymous and not profiles else None)
    session.register_component("data_loader", _MODELS)
    region = region or first_variable("AWS_REGION") or session.get_config_variable("region")
    api = session.create_client(
        "s3",
        region or "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=keys and keys.access_key,
        aws_secret_access_key=keys and keys.secret_key,
        aws_session_token=keys and keys.token,
        config=Config(
            signature_version="s3v4" if keys else botocore.UNSIGNED,
            retries={"mode": "standard", "total_max_attempts": 1},
            defaults_mode="standard",  # A profile's "auto" would ask the metadata service.
            # Many other stores lack Amazon's newer checksums. A signature covers the data instead.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": True},
        ),
    )
    ca_bundle = session.get_config_variable("ca_bundle") or None
    api.meta.events.register(
        "before-send.s3", lambda request, **_: _asking.get()._send(request, ca_bundle)
    )
    api.meta.events.register("before-parameter-build.s3.GetObject", _stay_in_the_region)
    return _Client(api, ca_bundle)


def _stay_in_the_region(context: dict[str, Any], **_: Any) -> None:
    """botocore would sign a URL at Amazon's global address, which not every region serves."""
    context["use_global_endpoint"] = False


def _refusal(response: dict[str, Any]) -> Exception:
    """Our error for the answer that is in one of botocore's."""
    status, said = response["ResponseMetadata"]["HTTPStatusCode"], response.get("Error", {})
    code, text = said.get("Code") or "", said.get("Message") or ""
    if code == str(status):  # botocore makes both up where the answer has no body.
        code = text = ""
    if status in (200, 500) or code in _BUSY:  # A copy that fails midway has one of those two.
        return TransientError(f"HTTP {status} {code}", reached=True)
    return Refusal(status, code, text)
