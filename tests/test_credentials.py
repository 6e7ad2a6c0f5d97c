"""Where addresses, certificates and credentials come from, for S3 and GCS."""

import json
import re
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import botocore.credentials
import botocore.session
import botocore.utils
import pytest
import trustme

import loader
from loader.storage import credentials, locate
from loader.storage.http import Client
from loader.threads import OrderedMap
from tests.servers import file_server, free_port, s3_error, s3_login

KEYS = "aws_access_key_id = key\naws_secret_access_key = secret\n"
MODELS = botocore.session.Session().get_component("data_loader")  # Shared, as they load slowly.
NEVER = float("inf")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """What the servers serve. Nothing is left of other tests' settings."""
    for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "b").mkdir()
    (tmp_path / "b/file").write_bytes(b"content")
    return tmp_path


@pytest.fixture
def loopback_only(monkeypatch):
    """Whatever goes wrong, no request goes to a store's default address."""

    def send(client, where, method, url, *more, real=Client.send, **keywords):
        assert urlsplit(url).hostname == "127.0.0.1"
        return real(client, where, method, url, *more, **keywords)

    monkeypatch.setattr(Client, "send", send)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority, file = trustme.CA(), tmp_path_factory.mktemp("authority") / "ca.pem"
    authority.cert_pem.write_to_path(file)
    return SimpleNamespace(file=file, certificate=authority.issue_cert("127.0.0.1"))


def noting(logins):
    return lambda _: lambda request: logins.append(request.headers["Authorization"]) or "serve"


def test_a_profile_gives_the_endpoint_the_region_and_the_authority(
    root, authority, monkeypatch, loopback_only
):
    def note(request):
        logins.append(s3_login(request))
        return "serve"

    logins = []
    with file_server(root, lambda _: note, certificate=authority.certificate) as port:
        shared = f"{KEYS}region = moon-1\nendpoint_url = https://127.0.0.1:{port}\n"
        bundles = {"own": authority.file, "typo": root / "absent", "other": root / "other.pem"}
        trustme.CA().cert_pem.write_to_path(bundles["other"])
        (root / "config").write_text(
            "".join(f"[profile {n}]\n{shared}ca_bundle = {file}\n" for n, file in bundles.items())
        )
        monkeypatch.setenv("AWS_PROFILE", "own")
        assert locate("s3://b/file").read() == b"content"
        monkeypatch.setenv("AWS_REGION", "moon-2")
        assert locate("s3://b/file").read() == locate("s3://b/file?region=moon-3").read()
        regions = [re.search(r"Credential=key/\d+/([^/]+)", login)[1] for login in logins]
        assert regions == ["moon-1", "moon-2", "moon-3"]
        (root / "config").write_text((root / "config").read_text().replace("moon-1", "moon-4"))
        monkeypatch.delenv("AWS_REGION")
        assert locate("s3://b/file").read() and "/moon-4/" in logins[-1]
        for profile, cause in [
            ("typo", "absent.*ca_bundle"),
            ("other", r"not trusted.*other\.pem"),
            ("unknown", "profile.*unknown"),
        ]:
            monkeypatch.setenv("AWS_PROFILE", profile)
            with pytest.raises(loader.LoaderError, match=cause):
                locate("s3://b/file").read()


@pytest.mark.parametrize(
    ("settings", "environment"),
    [
        ("", {}),
        ("endpoint_url = http://own:1", {}),
        ("endpoint_url = http://own:1", {"AWS_ENDPOINT_URL": "http://variable"}),
        ("endpoint_url = http://own:1", {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}),
        ("endpoint_url = http://a\nservices = s\n[services s]\ns3 =\n endpoint_url = http://b", {}),
        ("endpoint_url = https://own.example\ns3 =\n addressing_style = virtual", {}),
        ("s3 =\n addressing_style = path", {}),
        ("use_fips_endpoint = true\nuse_dualstack_endpoint = true", {}),
    ],
)
def test_the_address_is_the_one_that_boto3_would_use(root, monkeypatch, settings, environment):
    class NotSent(Exception):
        pass

    def ours(client, where, method, url, *_, **__):
        raise NotSent(url.partition("?")[0])

    def theirs(request, **_):
        raise NotSent(request.url)

    (root / "config").write_text(f"[default]\n{KEYS}region = us-west-2\n{settings}\n")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    session = botocore.session.Session()
    session.register_component("data_loader", MODELS)
    client = session.create_client("s3")
    client.meta.events.register("before-send", theirs)
    monkeypatch.setattr(Client, "send", ours)
    with pytest.raises(NotSent) as expected:
        client.get_object(Bucket="bucket", Key="a b/c")
    with pytest.raises(NotSent) as found:
        locate("s3://bucket/a b/c").read()
    assert found.value.args == expected.value.args


@pytest.mark.parametrize("use", ["read", "size"])
def test_a_bucket_in_another_region_is_followed_there(root, use):
    def store(request):
        regions.append(re.search(r"Credential=key/\d+/([^/]+)", s3_login(request))[1])
        if regions[-1] == "moon-2":
            return "serve"
        return request.answer(301, b"", x_amz_bucket_region="moon-2")

    regions = []
    (root / "config").write_text(f"[default]\n{KEYS}region = moon-1\n")
    with file_server(root, lambda _: store) as port:
        file = locate(f"s3://b/file?endpoint_override=http://127.0.0.1:{port}")
        assert getattr(file, use)() and file.read() == b"content"
    assert regions[-2:] == ["moon-2", "moon-2"]  # The second read went straight there.


def test_a_policy_that_forbids_signed_urls(root):
    def store(request):
        is_in_header = request.headers["Authorization"]
        return "serve" if is_in_header else s3_error(request, 403, "AccessDenied")

    (root / "config").write_text(f"[default]\n{KEYS}")
    (root / "b/empty").touch()
    with file_server(root, lambda _: store) as port:
        bucket = locate(f"s3://b?endpoint_override=http://127.0.0.1:{port}")
        assert (bucket / "file").read_range(1, 3) == (b"ont", 7)
        assert (bucket / "empty").read() == b""


@pytest.mark.parametrize("config", ["[default]\ndefaults_mode = auto", "[other", "[profile other]"])
def test_a_public_bucket_needs_no_profile_and_no_metadata_service(root, monkeypatch, config):
    asked = []
    monkeypatch.setattr(botocore.utils.IMDSRegionProvider, "provide", asked.append)
    monkeypatch.setattr(botocore.credentials.InstanceMetadataProvider, "load", asked.append)
    monkeypatch.setenv("AWS_PROFILE", "default")
    (root / "config").write_text(config)
    with file_server(root) as port:
        file = locate(f"s3://b/file?endpoint_override=http://127.0.0.1:{port}&anonymous=true")
        assert (file.read(), file.size(), asked) == (b"content", 7, [])


@pytest.fixture
def instance(root, monkeypatch):
    """A private bucket, and a stand-in for the instance's role, which answers after `delays`."""
    instance = SimpleNamespace(delays=[], lookups=0, is_public=False)

    def load(provider):
        instance.lookups += 1
        delay = instance.delays.pop(0) if len(instance.delays) > 1 else instance.delays[0]
        if delay > provider._role_fetcher._timeout:
            return None  # That is all that botocore says of a timeout.
        return botocore.credentials.Credentials("role", "secret")

    def guard(request):
        is_allowed = s3_login(request) or instance.is_public
        if is_allowed and "list-type" not in request.path:
            return "serve"
        return s3_error(request, 403, "AccessDenied")

    monkeypatch.setattr(botocore.credentials.InstanceMetadataProvider, "load", load)
    monkeypatch.setattr(credentials, "PAUSES", [0] * len(credentials.PAUSES))
    with file_server(root, lambda _: guard) as port:
        instance.file = locate(f"s3://b/file?endpoint_override=http://127.0.0.1:{port}")
        yield instance


@pytest.mark.parametrize("delays", [[3], [NEVER, NEVER, NEVER, 0]], ids=["slow", "throttled"])
def test_an_instance_whose_credentials_are_slow_to_come(instance, delays):
    instance.delays = list(delays)
    assert instance.file.read() == b"content"


def test_credentials_that_were_found_outlast_a_failed_look(instance):
    instance.delays = [0, NEVER]
    instance.file.read()
    with pytest.raises(loader.StorageError, match="403"):
        list(instance.file.at("b").names())
    assert instance.file.at("b/file").read() == b"content"


def test_threads_share_one_wait_for_credentials_that_never_come(instance, monkeypatch):
    def together(login, *arguments, renew=credentials.Login.renew):
        all_refused.wait()
        renew(login, *arguments)

    def read(_):
        with pytest.raises(loader.StorageError, match="None were found"):
            instance.file.at("b/file").read()

    instance.delays, all_refused = [NEVER], threading.Barrier(8)
    monkeypatch.setattr(credentials.Login, "renew", together)
    with OrderedMap(read, range(8), "test", threads=8) as results:
        list(results)
    assert instance.lookups == 1 + len(credentials.PAUSES)


def test_a_public_bucket_does_not_wait_for_credentials(instance):
    instance.delays, instance.is_public = [NEVER], True
    assert instance.file.read() == b"content"
    with pytest.raises(loader.StorageError, match="403"):
        list(instance.file.at("b").names())
    assert instance.lookups == 1


def test_a_role_whose_issuer_is_not_trusted_names_the_setting(root, authority, monkeypatch):
    with file_server(root, certificate=authority.certificate) as port:
        role = "role_arn = arn:aws:iam::123456789012:role/r\n"
        role += f"web_identity_token_file = {root}/b/file"
        (root / "config").write_text(f"[default]\n{role}\nmax_attempts = 1\n")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{port}")
        with pytest.raises(loader.StorageError, match=r"not trusted.*AWS_CA_BUNDLE"):
            locate("s3://b/file").read()


@pytest.fixture
def google_login(root, authority, monkeypatch):
    """A service account whose tokens come from a server with a certificate of our own."""

    def token(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        request.answer(200, b'{"access_token": "fresh", "expires_in": 3600}')

    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    with file_server(root, lambda _: token, certificate=authority.certificate) as port:
        account = {"type": "service_account", "client_email": "a@example.org", "private_key": key}
        account |= {"project_id": "p", "token_uri": f"https://127.0.0.1:{port}/token"}
        (root / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(root / "account.json"))
        yield


def test_googles_tokens_come_through_an_authority_of_your_own(
    root, authority, google_login, monkeypatch
):
    logins = []
    with file_server(root, noting(logins)) as port:
        url = f"gs://b/file?endpoint_override=http://127.0.0.1:{port}"
        monkeypatch.setenv("BOARD_LOADER_RETRY_FOR", "0")
        with pytest.raises(loader.StorageError, match=r"not trusted.*SSL_CERT_FILE"):
            locate(url).read()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        # The URL's own address is not the emulator's, so it still gets the credentials.
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{free_port()}")
        assert (locate(url).read(), logins) == (b"content", ["Bearer fresh"])
        assert (list(locate(url).walk()), logins) == ([], ["Bearer fresh"] * 2)


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_googles_emulator_needs_no_credentials(root, monkeypatch, loopback_only, scheme):
    logins = []
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(root / "absent.json"))
    with file_server(root, noting(logins)) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"{scheme}127.0.0.1:{port}")
        assert (locate("gs://b/file").read(), logins) == (b"content", [None])
