"""Object stores and web servers, well and unwell."""

import shutil
import threading
import time
from collections import Counter

import pytest
import trustme
from torch.utils.data import DataLoader

import loader
from loader.storage import locate
from tests.helpers import assert_same, cli, convert, files, small_shards
from tests.servers import file_server, free_port, gcs_server

URLS = {
    "http": "http://127.0.0.1:{port}/{path}",
    "s3": "s3://{path}?endpoint_override=http://127.0.0.1:{port}&anonymous=true",
}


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


def test_https_checks_the_certificate(dataset, monkeypatch):
    authority = trustme.CA()
    with file_server(dataset, certificate=authority.issue_cert("127.0.0.1")) as port:
        with pytest.raises(loader.StorageError, match=r"certificate.*SSL_CERT_FILE"):
            feed(f"https://127.0.0.1:{port}")
        with authority.cert_pem.tempfile() as trusted:
            monkeypatch.setenv("SSL_CERT_FILE", trusted)
            assert_same(feed(f"https://127.0.0.1:{port}"), feed(dataset))


@pytest.mark.parametrize("scheme", URLS)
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


@pytest.mark.parametrize("scheme", URLS)
@pytest.mark.parametrize("trouble", ["503", "stall"])
def test_a_dead_server_is_a_timely_error(dataset, scheme, trouble):
    with file_server(dataset.parent, lambda path: trouble if ".tar" in path else None) as port:
        remote = feed(URLS[scheme].format(port=port, path=dataset.name), timeout=1, retry_for=1.5)
        started = time.monotonic()
        with pytest.raises(loader.StorageError, match=r"train-\d+\.tar: gave up"):
            list(remote)
        assert time.monotonic() - started < 60


def test_a_server_that_ignores_ranges(dataset):
    with (
        file_server(dataset, ranges=False) as port,
        pytest.warns(loader.LoaderWarning, match="Range"),
    ):
        assert_same(feed(f"http://127.0.0.1:{port}"), feed(dataset))


def test_secrets_stay_out_of_errors():
    for url in (f"http://me:secret@127.0.0.1:{free_port()}/a?token=secret", "s3://me:secret@b/a"):
        with pytest.raises(loader.LoaderError) as caught:
            feed(url, retry_for=0)
        assert "secret" not in str(caught.value)
