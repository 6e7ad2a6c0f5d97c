"""Deleting in buckets: without permission, and where old versions are kept."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

import loader
from loader.storage import locate
from tests.helpers import ROOT, convert
from tests.runs import games_in_order, stored, write_games
from tests.servers import file_server, gcs_server, s3_with_policy

SOURCE = ROOT / "tests/fixtures/v1/gomoku.txt"

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")


@pytest.fixture
def policy(s3):
    with s3_with_policy(s3.client.meta.endpoint_url) as policy:
        yield policy


def set_versioning(s3, bucket, status="Enabled"):
    s3.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": status})


def versions(s3, bucket):
    """The content of every version of every object, with None for a delete marker."""
    listing = s3.client.list_object_versions(Bucket=bucket)
    contents = [
        s3.client.get_object(Bucket=bucket, Key=v["Key"], VersionId=v["VersionId"])["Body"].read()
        for v in listing.get("Versions", [])
    ]
    return sorted(contents) + [None] * len(listing.get("DeleteMarkers", []))


def test_the_check_names_the_permission_and_leaves_nothing(s3, policy):
    bucket = s3.bucket()
    file = locate(policy.url(f"{bucket}/out/file"))
    file.check_deletable()
    policy.denied = {"s3:DeleteObject"}
    for use in (file.check_deletable, file.delete):
        with pytest.raises(loader.StorageError, match=r"permission s3:DeleteObject\b"):
            use()
    assert versions(s3, bucket) == []


def test_the_check_is_not_fooled_by_a_store_that_first_looks_for_the_file(tmp_path):
    uploads = []

    def store(request):
        if request.command == "POST":
            uploads.append(request.rfile.read(int(request.headers["Content-Length"])))
            return request.answer(200, b"{}")
        return request.answer(403 if uploads else 404, b"{}")

    with file_server(tmp_path, lambda _: store) as port:
        file = locate(f"gs://b/file?endpoint_override=http://127.0.0.1:{port}&anonymous=true")
        with pytest.raises(loader.StorageError, match=r"permission storage\.objects\.delete"):
            file.check_deletable()


@pytest.mark.parametrize(
    "history",
    [
        ["write"],
        ["Enabled", "write"],
        ["Enabled", "write", "write"],
        ["write", "Enabled"],
        ["write", "Enabled", "write"],
        ["Enabled", "write", "Suspended"],
        ["Enabled"],
    ],
    ids=" ".join,
)
def test_erasing_leaves_no_version(s3, history):
    bucket = s3.bucket()
    file = locate(f"s3://{bucket}/file")
    for step in history:
        if step == "write":
            file.write(b"pruned")
        else:
            set_versioning(s3, bucket, step)
    file.erase()
    assert not file.exists() and not any(versions(s3, bucket))


def test_erasing_keeps_what_was_deleted_earlier_under_that_name(s3):
    bucket = s3.bucket()
    set_versioning(s3, bucket)
    file = locate(f"s3://{bucket}/file")
    file.write(b"replaced")
    file.delete()
    file.write(b"pruned")
    file.erase()
    assert (file.exists(), versions(s3, bucket)) == (False, [b"replaced", None])


def test_where_versions_may_not_be_deleted_it_deletes_and_says_so_once(s3, policy):
    bucket = s3.bucket()
    set_versioning(s3, bucket)
    policy.denied = {"s3:DeleteObjectVersion"}
    folder = locate(policy.url(f"{bucket}/run"))
    with pytest.warns(loader.LoaderWarning, match="no space.*s3:DeleteObjectVersion") as caught:
        for name in "ab":
            (folder / name).write(b"pruned")
            (folder / name).erase()
    assert (len(caught), list(folder.walk())) == (1, [])


def test_erasing_on_gcs_names_the_generation(tmp_path):
    """The emulator keeps no versions. Google keeps one unless the deletion names it."""
    deleted = []

    def store(request):
        if request.command == "DELETE":
            deleted.append(parse_qs(urlsplit(request.path).query).get("generation"))
            return request.answer(204, b"")
        described = json.dumps({"size": "1", "generation": "17"}).encode()
        return request.answer(404 if deleted else 200, described)

    with file_server(tmp_path, lambda _: store) as port:
        locate(f"gs://b/file?endpoint_override=http://127.0.0.1:{port}&anonymous=true").erase()
    assert deleted == [["17"]]


@pytest.mark.slow
def test_checking_and_erasing_on_the_gcs_emulator_and_a_disk(tmp_path):
    with gcs_server() as url:
        for folder in (locate(url("run")), locate(tmp_path)):
            file = folder / "file"
            file.check_deletable()
            file.write(b"pruned")
            file.erase()
            file.erase()
            assert list(folder.walk()) == []


def test_without_permission_to_delete_nothing_is_written(s3, policy):
    url = policy.url(f"{s3.bucket()}/out")
    for write in (lambda: convert(SOURCE, url), lambda: write_games(url, [1])):
        before = stored(url)
        policy.denied = {"s3:DeleteObject"}
        with pytest.raises(loader.StorageError, match="permission s3:DeleteObject"):
            write()
        assert stored(url) == before
        policy.denied = set()
        write()


def test_a_prune_frees_its_space_and_spares_a_replaced_dataset(s3):
    bucket = s3.bucket()
    set_versioning(s3, bucket)
    url = f"s3://{bucket}/run"

    def shard_versions():
        listed = s3.client.list_object_versions(Bucket=bucket)["Versions"]
        return {(v["Key"], v["VersionId"]) for v in listed if v["Key"].endswith(".tar")}

    convert(SOURCE, url)
    convert(SOURCE, url, seed=1, overwrite=True)
    replaced = shard_versions()
    convert(SOURCE, url, overwrite=True)  # Its shards have the names of the first dataset's.
    write_games(url, [1, 2, 3])
    loader.prune(url, 3)
    assert games_in_order(url) == [3]
    assert replaced < shard_versions() and len(shard_versions() - replaced) == 1
