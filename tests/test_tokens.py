"""Who is sent a token or a password, and over what."""

import contextlib
from types import SimpleNamespace

import pytest
import trustme
import urllib3

import loader
from loader.storage import StoreOptions, gcs, locate
from tests.servers import file_server

NOT_LOOPBACK = [
    "hub.invalid",
    "localhost.invalid",
    "127.0.0.1.invalid",
    "192.0.2.1",
    "[2001:db8::1]",
]


@contextlib.contextmanager
def watched(root, redirect_to=None, **options):
    """A server that keeps the Authorization of each request in `logins`."""
    server = SimpleNamespace(logins=set())

    def watch(request):
        server.logins.add(request.headers["Authorization"])
        if redirect_to:
            return request.answer(302, b"", Location=redirect_to + request.path)
        return "serve"

    with file_server(root, lambda _: watch, **options) as port:
        server.host = f"127.0.0.1:{port}"
        server.url = f"{'https' if options else 'http'}://{server.host}"
        yield server


@pytest.fixture
def unsent(monkeypatch):
    """Stands in for the network. It has each request's URL and Authorization, and `redirects`."""
    network = SimpleNamespace(requests=[], redirects={})

    def urlopen(_, method, url, headers, **options):
        login = urllib3.HTTPHeaderDict(headers).get("Authorization")
        network.requests.append((url, login))
        if url in network.redirects:
            return urllib3.HTTPResponse(b"", {"Location": network.redirects[url]}, 302)
        return urllib3.HTTPResponse(b"", status=401)

    monkeypatch.setattr(urllib3.PoolManager, "urlopen", urlopen)
    return network


def last_login(unsent, url, **options):
    with pytest.raises(loader.StorageError, match="401"):
        locate(url, StoreOptions(**options)).read()
    return unsent.requests[-1][1]


def test_one_token_is_refused_for_two_hosts_before_any_request(dataset):
    with watched(dataset) as one, watched(dataset) as other:
        with pytest.raises(loader.UsageError, match=r"token=\{path: TOKEN\}"):
            loader.Feed([one.url, other.url], 8, token="mine")
        assert not one.logins | other.logins
        loader.Feed([one.url, dataset, f"{one.url}/"], 8, token="mine")
        assert one.logins == {"Bearer mine"}


def test_each_part_gets_its_own_token(dataset):
    with watched(dataset) as one, watched(dataset) as other, watched(dataset) as public:
        urls = [one.url, other.url, public.url]
        next(iter(loader.Feed(urls, 64, token={one.url: "a", other.url: "b"})))
        with pytest.raises(loader.UsageError, match=r"token names .* not a path"):
            loader.Feed(urls, 64, token={f"{one.url}/x": "a"})
    assert (one.logins, other.logins, public.logins) == ({"Bearer a"}, {"Bearer b"}, {None})


def test_the_variable_goes_to_its_host_alone(dataset, monkeypatch):
    monkeypatch.setenv("BOARD_LOADER_TOKEN", "mine")
    with watched(dataset) as one, watched(dataset) as other:
        loader.Dataset(other.url)
        monkeypatch.setenv("BOARD_LOADER_TOKEN_HOST", one.host)
        loader.Feed([one.url, other.url], 8)
    assert (one.logins, other.logins) == ({"Bearer mine"}, {None})


@pytest.mark.parametrize(
    ("host", "url", "is_sent"),
    [
        ("", "https://huggingface.co/a", True),
        ("", "https://HuggingFace.co:443/a", True),
        ("", "http://huggingface.co/a", False),
        ("", "http://huggingface.co:443/a", False),
        ("", "https://huggingface.co:8443/a", False),
        ("", "https://huggingface.co.invalid/a", False),
        ("", "https://nothuggingface.co/a", False),
        ("", "https://cdn.huggingface.co/a", False),
        ("", "https://hub.invalid/huggingface.co", False),
        ("hub.invalid", "https://huggingface.co/a", False),
        ("hub.invalid", "https://hub.invalid:8443/a", True),
        ("hub.invalid", "http://hub.invalid/a", False),
        ("https://Hub.invalid:8443/", "https://hub.invalid:8443/a", True),
        ("hub.invalid:8443", "https://hub.invalid/a", False),
        ("localhost", "http://localhost:1/a", True),
        ("[::1]:1", "http://[::1]:1/a", True),
    ],
)
def test_which_urls_are_the_variables_host(unsent, monkeypatch, host, url, is_sent):
    monkeypatch.setenv("BOARD_LOADER_TOKEN", "mine")
    monkeypatch.setenv("BOARD_LOADER_TOKEN_HOST", host)
    assert last_login(unsent, url) == ("Bearer mine" if is_sent else None)


def test_a_refusal_says_where_the_variable_goes(unsent, monkeypatch):
    monkeypatch.setenv("BOARD_LOADER_TOKEN", "mine")
    with pytest.raises(loader.StorageError, match="BOARD_LOADER_TOKEN_HOST"):
        loader.Dataset("https://hub.invalid/a")
    monkeypatch.setenv("BOARD_LOADER_TOKEN_HOST", "one.invalid,other.invalid")
    with pytest.raises(loader.UsageError, match="BOARD_LOADER_TOKEN_HOST must be one host"):
        loader.Dataset("https://hub.invalid/a")


@pytest.mark.parametrize("host", NOT_LOOPBACK)
def test_nothing_is_sent_unencrypted_beyond_loopback(unsent, monkeypatch, host):
    monkeypatch.setattr(gcs.GCSPath, "_authorization", lambda _: {"authorization": "Bearer mine"})
    for url, token in [
        (f"http://{host}/a", "mine"),
        (f"http://me:mine@{host}/a", None),
        (f"gs://b/a?endpoint_override=http://{host}", None),
    ]:
        with pytest.raises(loader.UsageError, match=r"unencrypted.*https://"):
            loader.Dataset(url, token=token)
    assert not unsent.requests


@pytest.mark.parametrize(
    ("target", "is_sent"),
    [
        ("https://HUB.invalid:443/b", True),
        ("http://hub.invalid/b", False),
        ("http://hub.invalid:443/b", False),
        ("https://hub.invalid:8443/b", False),
        ("https://cdn.hub.invalid/b", False),
        ("https://hub.invalid@other.invalid/b", False),
        ("https://other.invalid\\@hub.invalid/b", False),
    ],
)
def test_a_token_follows_a_redirect_only_on_its_host(unsent, target, is_sent):
    unsent.redirects["https://hub.invalid/a"] = target
    login = last_login(unsent, "https://hub.invalid/a", token="mine")
    assert (len(unsent.requests), login) == (2, "Bearer mine" if is_sent else None)


def test_a_password_is_not_downgraded_from_https(dataset, monkeypatch):
    authority = trustme.CA()
    with (
        authority.cert_pem.tempfile() as trusted,
        watched(dataset) as plain,
        watched(dataset, plain.url, certificate=authority.issue_cert("127.0.0.1")) as secure,
    ):
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
        loader.Dataset(f"https://me:%E2%82%AC@{secure.host}")[0]
    assert (secure.logins, plain.logins) == ({"Basic bWU64oKs"}, {None})


def test_an_unencrypted_token_passes_no_proxy(dataset, monkeypatch):
    with watched(dataset) as proxy, watched(dataset) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        loader.Dataset(server.url, token="mine")[0]
    assert (server.logins, proxy.logins) == ({"Bearer mine"}, set())
