"""Object stores and web servers, well and unwell."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
import pytest
import trustme
from torch.utils.data import DataLoader

import loader
from loader.storage import TIMEOUT, StoreOptions, locate, retries
from tests.helpers import assert_same, cli, convert, files, slow, small_shards
from tests.servers import file_server, free_port, gcs_server, hub_server

URLS = {
    "http": "http://127.0.0.1:{port}/{path}",
    "s3": "s3://{path}?endpoint_override=http://127.0.0.1:{port}&anonymous=true",
    "gs": "gs://{path}?endpoint_override=http://127.0.0.1:{port}&anonymous=true",
}
SCHEMES_THAT_WAIT = ["http", *slow("s3", "gs")]


def feed(path, **options):
    return loader.Feed(path, 500, augment=True, encoding="boards", **options)


def test_feeding_from_s3_also_in_forked_workers(dataset, s3):
    url = f"s3://{s3.bucket(dataset)}/{dataset.name}"
    remote = feed(url)
    assert_same(remote, feed(dataset))
    remote.set_epoch(1)
    local = feed(dataset)
    local.set_epoch(1)
    assert_same(
        DataLoader(remote, batch_size=None, num_workers=2, multiprocessing_context="fork"), local
    )
    assert cli("verify", url).returncode == 0


def test_damage_on_s3(dataset, s3):
    bucket, shard = s3.bucket(dataset), next(dataset.rglob("train-000003.tar"))
    key = str(shard.relative_to(dataset.parent))
    s3.client.put_object(Bucket=bucket, Key=key, Body=shard.read_bytes()[:-512])
    with pytest.raises(loader.DataError, match=shard.name):
        list(feed(f"s3://{bucket}/{dataset.name}"))
    s3.client.delete_object(Bucket=bucket, Key=key)
    with pytest.raises(loader.StorageError, match=f"{shard.name} is missing"):
        list(feed(f"s3://{bucket}/{dataset.name}"))


def test_converting_from_and_to_s3(corpus, dataset, s3, tmp_path):
    shutil.copytree(corpus, tmp_path / "in/divided")
    shutil.make_archive(tmp_path / "in/all", "zip", corpus)
    bucket = s3.bucket(tmp_path / "in")
    for number, source in enumerate(["divided", "all.zip"]):
        with small_shards():
            convert(f"s3://{bucket}/in/{source}", f"s3://{bucket}/out {number}")
        assert s3.contents(bucket, f"out {number}") == files(dataset)
    with pytest.raises(loader.StorageError, match="bucket exists"):
        convert(corpus, "s3://absent/out")


@pytest.mark.slow
def test_converting_replacing_and_feeding_on_gcs(corpus, dataset, tree_file):
    with gcs_server() as url, small_shards():
        locate(url(f"in/{tree_file.name}")).write(tree_file.read_bytes())
        assert convert(url("in"), url("out")).full_history == len(tree_file.read_text().split())
        convert(corpus, url("out"), overwrite=True)
        stored = {file.path.removeprefix("b/out/") for file in locate(url("out")).walk()}
        assert stored == files(dataset, sources=True).keys()
        assert_same(feed(url("out")), feed(dataset))
        with pytest.raises(loader.StorageError, match="absent"):
            feed(url("absent"))
        large = os.urandom(9 << 20)  # From 8 MiB on, Google's client uploads in another way.
        locate(url("large")).write(large)
        assert locate(url("large")).read() == large


def test_a_large_file_goes_to_s3_in_parts(s3, monkeypatch):
    monkeypatch.setattr("loader.storage.s3.LARGEST_PUT", 5 << 20)  # the least that S3 allows
    bucket, large = s3.bucket(), os.urandom(6 << 20)
    locate(f"s3://{bucket}/large").write(large)
    stored = s3.client.get_object(Bucket=bucket, Key="large")
    assert stored["ETag"].endswith('-2"') and stored["Body"].read() == large


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_listing_goes_on_past_its_first_page(tmp_path, scheme):
    def page(request):
        is_first = "=second" not in request.path
        key = "run/a" if is_first else "run/b"
        if scheme == "gs":
            listing = {"kind": "storage#objects", "items": [{"name": key, "size": "1"}]}
            body = json.dumps(listing | ({"nextPageToken": "second"} if is_first else {}))
        else:
            body = (
                f"<ListBucketResult><IsTruncated>{json.dumps(is_first)}</IsTruncated>"
                "<NextContinuationToken>second</NextContinuationToken>"
                f"<Contents><Key>{key}</Key><Size>1</Size></Contents></ListBucketResult>"
            )
        request.answer(200, body.encode())

    with file_server(tmp_path, lambda _: page) as port:
        assert list(locate(URLS[scheme].format(port=port, path="b/run")).names()) == ["a", "b"]


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_creating_a_file_when_the_first_answer_is_lost(tmp_path, scheme, is_ours):
    writers = {}  # by the name of each file that exists

    def store(request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        sent = f"{request.path} {request.headers} {body}"
        if request.command == "DELETE":
            return request.answer(204, b"")
        if request.command in ("GET", "HEAD"):
            writer = writers["file"] if is_ours else "another"
            described = json.dumps({"size": "4", "metadata": {"board-loader-writer": writer}})
            return request.answer(200, described.encode(), X_Amz_Meta_Board_Loader_Writer=writer)
        name = "scratch" if "partial" in sent else "file"
        if name in writers and ("If-None-Match: *" in sent or "ifGenerationMatch=0" in sent):
            return request.answer(412, b"")
        writers[name] = re.search(r"board-loader-writer\W+(\w+)", sent)[1]
        if name == "scratch":
            return request.answer(200, b"{}" if scheme == "gs" else b"")
        request.close_connection = True
        return None

    with file_server(tmp_path, lambda _: store) as port:
        assert locate(URLS[scheme].format(port=port, path="b/file")).create(b"data") == is_ours


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("body", [b"", b"{}", b"<Other/>", b"<ListBucketResult><Cont"])
def test_another_answer_passes_for_neither_a_listing_nor_a_copy(tmp_path, scheme, body):
    asked = []

    def other(request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        asked.append(request.path)
        request.answer(200, body)

    with file_server(tmp_path, lambda _: other) as port:
        folder = locate(URLS[scheme].format(port=port, path="b/run"), StoreOptions(retry_for=0))
        for use in (lambda: list(folder.walk()), lambda: (folder / "a").move_to(folder / "b")):
            with pytest.raises(loader.StorageError, match="gave up"):
                use()
    assert len(asked) == 2  # The libraries neither try again nor ask for anything of their own.


@pytest.mark.slow
def test_https_checks_the_certificate(dataset, monkeypatch):
    authority = trustme.CA()
    with file_server(dataset, certificate=authority.issue_cert("127.0.0.1")) as port:
        with pytest.raises(loader.StorageError, match=r"certificate.*SSL_CERT_FILE"):
            feed(f"https://127.0.0.1:{port}")
        with authority.cert_pem.tempfile() as trusted:
            monkeypatch.setenv("SSL_CERT_FILE", trusted)
            assert_same(feed(f"https://127.0.0.1:{port}"), feed(dataset))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES_THAT_WAIT)
def test_a_flaky_server_changes_nothing(dataset, scheme):
    requests, met, lock = Counter(), Counter(), threading.Lock()

    def fault(path):
        with lock:  # Each client thread meets faults, but never enough in a row to give up.
            requests[path] += 1
            number = requests[path]
            kind = {1: "503", 4: "drop", 8: "cut", 12: "stall"}.get(number)
            met[kind] += 1
            return kind

    with file_server(dataset.parent, fault) as port:
        url = URLS[scheme].format(port=port, path=dataset.name)
        assert_same(feed(url, timeout=1), feed(dataset))
    assert met.keys() == {None, "503", "drop", "cut", "stall"}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES_THAT_WAIT)
@pytest.mark.parametrize(("trouble", "most_tries"), [("503", 6), ("stall", 2)])
def test_a_dead_server_is_a_timely_error(dataset, scheme, trouble, most_tries):
    """In 1.5 s there is room for two stalls, or for five pauses that double from 0.05 s."""
    tries = []

    def fail(request):
        tries.append((request.path, request.headers["Range"]))
        return trouble

    with file_server(dataset.parent, lambda path: fail if ".tar" in path else None) as port:
        remote = feed(URLS[scheme].format(port=port, path=dataset.name), timeout=1, retry_for=1.5)
        started = time.monotonic()
        with pytest.raises(loader.StorageError, match=r"train-\d+\.tar: gave up"):
            list(remote)
        assert 1.5 <= time.monotonic() - started < TIMEOUT  # One stall would take that by default.
    assert 0 < max(Counter(tries).values()) <= most_tries


def test_a_server_that_ignores_ranges(dataset):
    with (
        file_server(dataset, ranges=False) as port,
        pytest.warns(loader.LoaderWarning, match="Range"),
    ):
        assert_same(feed(f"http://127.0.0.1:{port}"), feed(dataset))


def answer(status, body=b"", **headers):
    return lambda request: request.answer(status, body, **headers)


def during(seconds, trouble):
    """A fault that meets every read of a shard, for so long from the first."""
    began = []

    def fault(path):
        if ".tar" in path:
            began.append(time.monotonic())
            return trouble if began[-1] < began[0] + seconds else None
        return None

    return fault, began


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "trouble"),
    [
        ("http", answer(429)),
        ("s3", answer(503, b"<Error><Code>SlowDown</Code></Error>")),
        ("gs", "503"),
    ],
    ids=["http", "s3", "gs"],
)
def test_an_outage_is_waited_out_and_said_once(dataset, scheme, trouble, monkeypatch):
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0.2)  # so that most pauses are worth a warning
    with file_server(dataset.parent, during(1, trouble)[0]) as port:
        remote = feed(URLS[scheme].format(port=port, path=dataset.name))
        with pytest.warns(loader.LoaderWarning, match="waiting for the server") as caught:
            assert_same(remote, feed(dataset))
    assert len(caught) == 1


@pytest.mark.slow
def test_retry_after_is_honoured(dataset):
    fault, asked = during(0.5, answer(429, Retry_After=1))
    with file_server(dataset, fault) as port:
        loader.Dataset(f"http://127.0.0.1:{port}")[0]
    assert (len(asked), asked[1] - asked[0] >= 1) == (2, True)


@pytest.mark.parametrize("scheme", URLS)
def test_a_web_page_or_wrong_bytes_are_read_again(dataset, scheme):
    def flipped(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        size = next(dataset.rglob("train-000000.tar")).stat().st_size
        request.answer(206, bytes(last + 1 - first), None, f"bytes {first}-{last}/{size}")

    page = answer(200, b"<!DOCTYPE html><html>Log in</html>")
    troubles = {".tar": [page, flipped], ".json": [page]}

    def fault(path):
        return next(
            (left.pop() for ending, left in troubles.items() if ending in path and left), None
        )

    with file_server(dataset.parent, fault) as port:
        data = loader.Dataset(URLS[scheme].format(port=port, path=dataset.name))
        assert_same([data[0]], [loader.Dataset(dataset)[0]])
    assert not any(troubles.values())


@pytest.mark.parametrize(
    ("scheme", "status", "body", "cause"),
    [
        ("gs", 401, b"{}", "401.*credentials"),
        ("s3", 400, b"<Error><Code>ExpiredToken</Code></Error>", "credentials have expired"),
        ("s3", 301, b"<Error><Code>PermanentRedirect</Code></Error>", "region"),
        ("s3", 403, b"<Error><Code>RequestTimeTooSkewed</Code></Error>", "clock"),
        ("s3", 407, b"<html><p>Log in", "proxy wants a login"),
        ("http", 401, b"", "token="),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, scheme, status, body, cause):
    with (
        file_server(tmp_path, lambda _: answer(status, body)) as port,
        pytest.raises(loader.StorageError, match=cause),
    ):
        feed(URLS[scheme].format(port=port, path="b/data"))


def test_connections_are_shared_by_shards(corpus, tmp_path):
    with small_shards(shard=50):
        convert(corpus, tmp_path / "many")
    with file_server(tmp_path) as port:
        remote = feed(URLS["gs"].format(port=port, path="many"))  # It keeps them open.
        list(remote)
        ours = [s for s in psutil.Process().net_connections() if s.raddr and s.raddr.port == port]
    assert 0 < len(ours) <= 17 < len(loader.Dataset(tmp_path / "many").shards)


@pytest.mark.parametrize("scheme", URLS)
def test_proxies(dataset, scheme, monkeypatch):
    """The address is a closed port, so only the proxy can have answered."""
    with file_server(dataset.parent) as proxy:
        url = URLS[scheme].format(port=free_port(), path=dataset.name)
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy}")
        assert_same([loader.Dataset(url)[5]], [loader.Dataset(dataset)[5]])
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.raises(loader.StorageError, match="gave up"):
            feed(url, retry_for=0)


def test_https_goes_through_its_proxy(tmp_path, monkeypatch):
    with file_server(tmp_path) as proxy:  # It answers CONNECT with 501.
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy}")
        with pytest.raises(loader.StorageError, match=r"501.*through the proxy"):
            feed(f"https://127.0.0.1:{free_port()}", retry_for=0)


def test_a_hub_redirects_once_a_shard_and_alone_sees_the_token(dataset):
    with hub_server(dataset) as hub:
        remote = feed(hub.url, token="secret")
        assert_same(remote, feed(dataset))
        assert not hub.refusals
        assert len(hub.at_hub) <= 7 < 100 < len(hub.at_store)
        hub.valid.clear()  # The signatures expire.
        remote.set_epoch(0)
        assert_same(remote, feed(dataset))
        assert len(hub.at_hub) <= 13
    assert (set(hub.at_hub), set(hub.at_store)) == ({"Bearer secret"}, {None})
    assert "secret" not in f"{remote!r} {remote.state_dict()}"


def test_a_hub_behind_a_short_name_that_serves_some_files_itself(dataset):
    def to_the_hub(request):
        request.answer(307, b"", Location=hub.url + request.path)

    with (
        hub_server(dataset, redirects=lambda path: path.endswith(("1.tar", "2.tar"))) as hub,
        file_server(dataset, lambda _: to_the_hub) as port,
    ):
        assert_same(feed(f"http://127.0.0.1:{port}"), feed(dataset))
    assert hub.at_store and not hub.refusals


def test_a_hub_whose_every_signature_is_for_one_request(dataset):
    with hub_server(dataset) as hub:
        hub.single_use = True
        assert_same(feed(hub.url), feed(dataset))
    assert len(hub.refusals) <= 2 * (len(hub.at_store) - len(hub.refusals))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", URLS)
def test_break_and_ctrl_c_return_while_a_server_drips(dataset, scheme):
    code = """
import signal, sys, threading, time, loader
signal.signal(signal.SIGINT, signal.default_int_handler)
for batch in loader.Feed(sys.argv[1], 1, shuffle=False):
    time.sleep(0.5)
    started = time.monotonic()
    break
print(time.monotonic() - started, flush=True)
try:
    list(loader.Feed(sys.argv[1], 500))
except KeyboardInterrupt:
    print(threading.active_count(), flush=True)
"""
    with file_server(dataset.parent, lambda path: "drip" if "000005.tar" in path else None) as port:
        command = [sys.executable, "-c", code, URLS[scheme].format(port=port, path=dataset.name)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert float(process.stdout.readline()) < TIMEOUT / 2  # It did not wait for the read.
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            started = time.monotonic()
            assert process.stdout.readline() == b"1\n"
            assert time.monotonic() - started < TIMEOUT / 2


def test_a_forked_child_cannot_go_on_with_its_parents_iterator(dataset):
    batches = iter(feed(dataset))
    next(batches)
    if not (child := os.fork()):
        try:
            next(batches)
        except loader.UsageError:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(list(batches)) == 11
