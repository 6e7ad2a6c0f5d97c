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
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar

import botocore.loaders
import botocore.session
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.parsers import ResponseParserError, RestXMLParser
from s3transfer.futures import NonThreadedExecutor
from s3transfer.manager import TransferConfig, TransferManager

from loader.errors import StorageError, UsageError
from loader.storage.bucket import WRITER, BucketPath, Page, Refusal, Stat, first_variable, parsing
from loader.storage.credentials import Environment, environment
from loader.storage.http import Answer, raise_if_transient, unlogged, unread, untrusted
from loader.storage.retries import TransientError

T = TypeVar("T")

LARGEST_PUT = 1 << 30  # A larger file goes in parts of this size. S3 takes 5 GiB at most.
_VALID_SECONDS, _REUSE_SECONDS = 900, 300  # of a signed URL. The margin is for clocks that differ.
_INSTANCE_SECONDS = 5  # for an answer from an instance's metadata service. botocore waits for one.
_BUSY = ("SlowDown", "RequestTimeout", "InternalError", "OperationAborted", "IncompleteBody")
_WRONG_REGION = (
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "IllegalLocationConstraintException",
)
_OUT_OF_TIME = ("Request has expired", "Request is not valid yet", "Request is not yet valid")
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
    client: _Client
    signed_at: float  # by `time.time`


class WrongRegion(Refusal):
    """The store says that the bucket is in another region."""


class S3Path(BucketPath):
    scheme = "s3"
    _VARIABLES = ("AWS_",)
    _TO_DELETE = "s3:DeleteObject"
    _TO_DELETE_VERSIONS = "s3:DeleteObjectVersion"
    _signed: _Signed | None = None

    def _get(self, headers: dict[str, str]) -> Answer:
        kept = self._signed
        if kept and 0 <= time.time() - kept.signed_at < _REUSE_SECONDS:
            with contextlib.suppress(Refusal):  # Its credentials may have expired.
                return self._send(kept.client, "GET", kept.url, headers)

        def sign_and_get(client: _Client) -> Answer:
            with unlogged():
                url = client.api.generate_presigned_url(
                    "get_object", {"Bucket": self._name, "Key": self._key}, _VALID_SECONDS
                )
            answer = self._send(client, "GET", url, headers)
            self._signed = _Signed(url, client, time.time())
            return answer

        return self._with_client(sign_and_get)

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
            self._with_client(functools.partial(self._put_in_parts, data))
            return
        condition = {"IfNoneMatch": "*", "Metadata": {WRITER: writer}} if writer else {}
        self._request("put_object", Key=self._key, Body=data, **condition)

    def _put_in_parts(self, data: bytes, client: _Client) -> None:
        sizes = TransferConfig(multipart_threshold=LARGEST_PUT, multipart_chunksize=LARGEST_PUT)
        with TransferManager(client.api, sizes, executor_cls=NonThreadedExecutor) as transfers:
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
        if isinstance(refusal, WrongRegion):
            return (
                "The region or the endpoint is wrong for this bucket. "
                f"Set AWS_REGION, or add ?region={self._bucket.region or 'NAME'} to the URL."
            )
        if refusal.code == "RequestTimeTooSkewed":
            return "This machine's clock is wrong. Set it, then try again."
        return super()._remedy(refusal)

    def _request(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Call the client's method of that name, for this bucket."""
        return self._with_client(
            lambda client: getattr(client.api, operation)(Bucket=self._name, **parameters)
        )

    def _with_client(self, use: Callable[[_Client], T]) -> T:
        """Call `use`. If the store names another region, call it again with a client for that."""
        region, asked_before = self._bucket.region, _asking.set(self)
        try:
            try:
                return use(self._client())
            except WrongRegion:
                if self._bucket.region == region:
                    raise
            return use(self._client())
        except exceptions.ParamValidationError as error:
            raise UsageError(f"{self}: S3 allows no such name. Check the URL. {error}") from error
        except (exceptions.ClientError, ResponseParserError) as error:
            # `_send` raises for every refusal, so this answer had the status 200.
            raise TransientError("the request failed midway, or did not reach S3") from error
        finally:
            _asking.reset(asked_before)

    def _client(self) -> _Client:
        bucket, variables = self._bucket, environment(self._VARIABLES)
        try:
            settings = variables, _profiles(variables, bucket.opened_at)
            keys = self._keys_to_sign_with()
            return _new_client(settings, keys, bucket.endpoint(), bucket.region, bucket.anonymous)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(
                f"{self}: cannot use the AWS profile or address ({error}). "
                "Check the URL, AWS_PROFILE, and the files in ~/.aws."
            ) from error

    def _keys_to_sign_with(self) -> ReadOnlyCredentials | None:
        credentials = self._credentials()
        with self._credential_faults():  # This renews those that expire soon.
            return credentials.get_frozen_credentials() if credentials else None

    def _send(
        self,
        client: _Client,
        method: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None = None,
    ) -> Answer:
        answer = self._bucket.send(self, method, url, headers, body, ca_bundle=client.ca_bundle)
        if answer.status < 300 or answer.status == 416:
            raise_if_transient(answer)
            return answer
        said = _error_in(answer)
        code, text = said.get("Code") or "", said.get("Message") or ""
        raise_if_transient(answer, code)
        if code in _BUSY:
            raise TransientError(f"HTTP {answer.status} {code}", reached=True)
        if text.startswith(_OUT_OF_TIME):  # It comes as AccessDenied, which may mean "missing".
            code = "RequestTimeTooSkewed"
        region = answer.headers.get("x-amz-bucket-region") or said.get("Region") or ""
        elsewhere = region and region != client.api.meta.region_name and answer.status == 400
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
            s3={"payload_signing_enabled": True},
        ),
    )
    client = _Client(api, session.get_config_variable("ca_bundle") or None)
    api.meta.events.register("before-send.s3", functools.partial(_send_for_botocore, client))
    api.meta.events.register("before-parameter-build.s3.GetObject", _stay_in_the_region)
    return client


def _send_for_botocore(client: _Client, request: AWSPreparedRequest, **_: Any) -> AWSResponse:
    headers = {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in request.headers.items()
        if name != "Expect"  # urllib3 would not wait for the "100 Continue" that this asks for.
    }
    body = request.body.read() if hasattr(request.body, "read") else request.body
    answer = _asking.get()._send(client, request.method, request.url, headers, body)
    return AWSResponse(request.url, answer.status, answer.headers, unread(answer))


def _stay_in_the_region(context: dict[str, Any], **_: Any) -> None:
    """botocore would sign a URL at Amazon's global address, which not every region serves."""
    context["use_global_endpoint"] = False


def _error_in(answer: Answer) -> dict[str, Any]:
    """The fields of S3's description of an error. A proxy's answer or a HEAD's has none."""
    response = {"status_code": answer.status, "headers": answer.headers, "body": answer.data or b""}
    with unlogged(), contextlib.suppress(ResponseParserError):
        said = RestXMLParser().parse(response, None).get("Error", {})
        if said.get("Code") != str(answer.status):  # botocore makes this code up.
            return said
    return {}
