"""A token, a password or a signed query is shown and stored nowhere, and still reaches workers."""

import base64
import copy
import io
import json
import logging
import multiprocessing
import pickle
import shutil
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import urllib3
from torch.utils.data import DataLoader

import loader
from loader.cli import main
from loader.storage import StoreOptions, locate
from tests.helpers import assert_same, convert, files, served
from tests.runs import write_games
from tests.servers import file_server, free_port

SECRET = "hunter2"
LOGIN = base64.b64encode(f"me:{SECRET}".encode()).decode()
KINDS = ["token", "password", "query"]


def assert_clean(*things):
    for thing in things:
        assert SECRET not in repr(thing) and LOGIN not in repr(thing)


def assert_clean_error(error):
    assert_clean(traceback.format_exception(error), pickle.dumps(error))
    while error:
        assert_clean(error, vars(error))
        error = error.__cause__ or error.__context__


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """Runs "a" and "b" of six positions, on a server that wants the secret in any of its forms."""
    root = tmp_path_factory.mktemp("private")
    shutil.copytree(write_games(root / "a", [1, 2]), root / "b")

    def guard(request):
        has_login = request.headers["Authorization"] in (f"Bearer {SECRET}", f"Basic {LOGIN}")
        if has_login or request.path.endswith(f"?sig={SECRET}"):
            return "serve"
        return request.answer(404, b"")  # as a hub does, to hide that a private dataset exists

    def url(kind, name="a"):
        login = f"me:{SECRET}@" if kind == "password" else ""
        query = f"?sig={SECRET}" if kind == "query" else ""
        return f"http://{login}127.0.0.1:{port}/{name}{query}"

    def opened(make, kind, *arguments):
        return make(url(kind), *arguments, token=SECRET if kind == "token" else None)

    with file_server(root, lambda _: guard) as port:
        yield SimpleNamespace(root=root, url=url, opened=opened, host=f"127.0.0.1:{port}")


def mixture(private):
    """With a secret of each kind, and in each kind of key."""
    urls = [private.url("password"), private.url("query", "b"), private.url("token", "a/")]
    by_path = {"window": dict.fromkeys(urls, 6), "commit": dict.fromkeys(urls, 2)}
    return loader.Feed(dict.fromkeys(urls, 1), 6, token={urls[2]: SECRET}, **by_path)


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_has_no_secret_and_says_so_when_it_is_used(private, kind):
    feed, data = private.opened(loader.Feed, kind, 2), private.opened(loader.Dataset, kind)
    assert_same([copy.deepcopy(data)[:]], [data[:]])
    assert_same(copy.deepcopy(feed), feed)
    assert_clean(feed, feed.state_dict(), data, data.shards, data._repr_html_(), data.source(0))
    assert_clean(pickle.dumps(feed), pickle.dumps(data), saved(feed), saved(data))

    loaded_feed, loaded_data = pickle.loads(pickle.dumps([feed, data]))
    for use in (lambda: list(loaded_feed), loaded_feed.refresh, lambda: loaded_data[0]):
        with pytest.raises(loader.StorageError, match=rf"pickle.*{kind}.*load_state_dict"):
            use()
    anew = private.opened(loader.Feed, kind, 2)
    anew.load_state_dict(loaded_feed.state_dict())
    assert served(anew) == list(range(6))


def test_a_pickle_takes_the_token_of_the_process_that_loads_it(private, monkeypatch):
    monkeypatch.setenv("BOARD_LOADER_TOKEN", SECRET)
    monkeypatch.setenv("BOARD_LOADER_TOKEN_HOST", private.host)
    pickled = pickle.dumps(loader.Feed(private.url("token"), 2))
    assert_clean(pickled)
    assert served(pickle.loads(pickled)) == list(range(6))
    monkeypatch.delenv("BOARD_LOADER_TOKEN_HOST")
    with pytest.raises(loader.StorageError, match=r"pickle.*BOARD_LOADER_TOKEN"):
        list(pickle.loads(pickled))


def test_a_mixtures_keys_have_no_secret_and_can_be_given_back(private):
    feed = mixture(private)
    assert len(served(feed)) == 18
    assert feed.commit == {f"http://{private.host}/{name}": 2 for name in ("a", "b", "a/")}
    assert set(feed.refresh(commit=dict.fromkeys(feed.commit, 1)).values()) == {1}
    assert_clean(feed, feed.state_dict(), pickle.dumps(feed), saved(feed))


@pytest.mark.slow
def test_a_lightning_checkpoint_has_no_secret(private, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, feed):
            super().__init__()
            self.save_hyperparameters()

    trainer = lightning.Trainer(logger=False, accelerator="cpu", default_root_dir=tmp_path)
    trainer.strategy.connect(Model(mixture(private)))
    trainer.save_checkpoint(tmp_path / "checkpoint")
    assert_clean((tmp_path / "checkpoint").read_bytes())
    loaded = torch.load(tmp_path / "checkpoint", weights_only=False)
    assert loaded["hyper_parameters"]["feed"].num_positions == 18


def read_whole(_rank, feed):
    assert len(served(feed)) == 18


@pytest.mark.slow
def test_other_processes_get_the_secret(private):
    child = torch.multiprocessing.spawn(read_whole, (mixture(private),), join=False)
    for method in ("spawn", "fork"):
        workers = {"num_workers": 1, "multiprocessing_context": method}
        assert len(served(DataLoader(mixture(private), batch_size=None, **workers))) == 18
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(read_whole, (0, mixture(private)))
    assert child.join()


@pytest.mark.parametrize("kind", KINDS)
def test_a_path_for_tasks_keeps_its_secret_from_task_to_task(private, kind):
    options = StoreOptions(token=SECRET if kind == "token" else None, for_tasks=True)
    file = locate(private.url(kind), options) / "manifest.json"
    for _ in range(2):
        file = pickle.loads(pickle.dumps(file))
    assert file.read() == (private.root / "a/manifest.json").read_bytes()


URL = f"http://me:{SECRET}@127.0.0.1:9/a?sig={SECRET}"
MISTAKES = {
    "listed twice": lambda: loader.Feed([URL, URL], 1),
    "alike but for the secret": lambda: loader.Feed([URL, f"{URL}0"], 1),
    "a weight": lambda: loader.Feed({URL: -1}, 1),
    "a window's key": lambda: loader.Feed("a", 1, window={URL: 1}),
    "a token's key": lambda: loader.Feed("a", 1, token={URL: SECRET}),
    "a token as a key": lambda: loader.Feed(URL, 1, token={SECRET: URL}),
    "a token with spaces": lambda: loader.Dataset(URL, token=f"Bearer {SECRET}"),
    "a list for a path": lambda: loader.Dataset([URL]),
    "a URL for a number": lambda: loader.Feed("a", URL),
    "a Path": lambda: loader.Dataset(Path(URL)),
    "a space in front": lambda: loader.Dataset(f" {URL}"),
    "a slash in the password": lambda: loader.Dataset(f"http://me:{SECRET}/x@127.0.0.1:9/a"),
    "a slash before the password": lambda: loader.Dataset(f"http://localhost:/{SECRET}@127.0.0.1"),
    "a bracket in the password": lambda: loader.Dataset(f"http://me:[{SECRET}]@127.0.0.1:9/a"),
    "a bad port": lambda: loader.Dataset(f"http://127.0.0.1:99999/a?sig={SECRET}"),
    "a Writer": lambda: loader.Writer(URL, "gomoku"),
    "a bucket's password": lambda: loader.Writer(f"s3://me:{SECRET}@b/a", "gomoku"),
    "an endpoint's password": lambda: locate(f"s3://b/a?endpoint_override=me:{SECRET}@127.0.0.1:9"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_reported_without_the_secret(mistake):
    with pytest.raises(loader.UsageError) as caught:
        MISTAKES[mistake]()
    assert_clean_error(caught.value)


def echo(request):
    request.close_connection = True
    request.wfile.write(request.raw_requestline)


def redirect_to_nowhere(request):
    request.answer(302, b"", Location=f"http://127.0.0.1:port{request.path}")


def bad_headers(request):
    request.close_connection = True
    request.wfile.write(b"HTTP/1.1 404 No\r\n" + request.raw_requestline + b"\r\n")


@pytest.mark.parametrize(
    "trouble", ["stall", "drop", "503", echo, redirect_to_nowhere, bad_headers, None]
)
def test_a_servers_fault_is_reported_without_the_secret(tmp_path, trouble, caplog):
    caplog.set_level(logging.DEBUG)
    with file_server(tmp_path, lambda _: trouble) as port:
        url = URL.replace(":9/", f":{port if trouble else free_port()}/")
        with pytest.raises(loader.LoaderError) as caught:
            loader.Dataset(url, timeout=0.1, retry_for=0)
    assert_clean_error(caught.value)
    assert_clean(caplog.text)


def quote_the_request(request):
    quoted = request.path.replace("&", "&amp;")
    request.answer(403, f"<Error><Code>Odd</Code><Message>{quoted}</Message></Error>".encode())


@pytest.mark.parametrize("trouble", ["drop", "503", echo, bad_headers, quote_the_request])
def test_a_url_that_is_signed_for_s3_is_in_no_error_or_log(tmp_path, trouble, caplog, monkeypatch):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", SECRET)
    caplog.set_level(logging.DEBUG)
    asked = []
    with file_server(tmp_path, lambda path: asked.append(path) or trouble) as port:
        file = locate(f"s3://b/a?endpoint_override=http://127.0.0.1:{port}", StoreOptions(1, 0))
        with pytest.raises(loader.StorageError) as caught:
            file.read_range(0, 1)
    assert f"X-Amz-Security-Token={SECRET}" in asked[0]
    assert_clean_error(caught.value)
    assert_clean(pickle.dumps(file))
    assert "X-Amz-Signature" not in caplog.text and "X-Amz-Security-Token=" not in caplog.text


def test_a_programs_own_requests_are_still_logged(private, caplog):
    caplog.set_level(logging.DEBUG)
    loader.Dataset(private.url("query"))
    urllib3.request("GET", f"http://{private.host}/own?kept")
    assert "/own?kept" in caplog.text
    assert_clean(caplog.text)


@pytest.mark.parametrize("kind", ["password", "query"])
def test_commands_and_what_they_store(private, kind, tmp_path, capsys):
    url = private.url(kind)
    summary = convert(url, tmp_path / "out")
    assert_clean(summary, str(summary), pickle.dumps(summary), files(tmp_path, sources=True))
    assert_clean(loader.Dataset(tmp_path / "out").source(0))
    for command in (["info", url], ["info", url, "--json"], ["verify", url], ["show", url, "0"]):
        assert main(command) == 0
    assert main(["prune", url, "--keep=1"]) == 2
    with pytest.raises(SystemExit):
        main(["verify", url, url])
    assert_clean(capsys.readouterr())


@pytest.mark.cluster
def test_a_conversions_ray_tasks_get_the_secret(private, tmp_path):
    urls = [private.url("password"), private.url("query", "b")]
    summary = convert(urls, tmp_path / "out", workers=1)
    assert summary.positions["train"] >= 6
    assert_clean(pickle.dumps(summary), files(tmp_path, sources=True))


def test_the_benchmarks_report(private, monkeypatch, capsys):
    monkeypatch.setattr("loader.bench.run.measure", lambda *_, **__: {})
    assert main(["bench", private.url("password"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"dataset": f"http://{private.host}/a"}
