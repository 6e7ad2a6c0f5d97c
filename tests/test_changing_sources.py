"""Every source is read whole and in one version, or nothing is published."""

import os
import zipfile

import pytest

import loader
from loader.conversion import contents, driver, runner
from loader.readers import text
from loader.storage import StoreOptions, locate
from loader.storage.s3 import S3Path
from tests.helpers import convert
from tests.servers import file_server

ROW, OTHER = b"h8_h7:a1\n", b"h8_h7:b2\n"


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def rewrite(file):
    before = file.stat()
    with open(file, "r+b") as stream:
        stream.write(file.read_bytes().replace(ROW, OTHER))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_refused(source, tmp_path):
    with pytest.raises(loader.LoaderError, match="changed"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", [cut, rewrite])
@pytest.mark.parametrize("name", ["rows", "rows.zip"])
def test_a_large_file_that_changes_between_two_reads(tmp_path, monkeypatch, change, name):
    file, pieces = tmp_path / name, text.pieces
    file.write_bytes(ROW * 600_000)
    if name.endswith(".zip"):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.board2action.txt", ROW * 600_000)
    monkeypatch.setattr(text, "pieces", lambda *given: change(file) or pieces(*given))
    assert_refused(file, tmp_path)


def test_a_small_file_that_is_cut_after_it_was_listed(tmp_path, monkeypatch):
    (file := tmp_path / "rows").write_bytes(ROW * 10)
    read = contents._read_if_small
    monkeypatch.setattr(contents, "_read_if_small", lambda entry: cut(file) or read(entry))
    assert_refused(file, tmp_path)


def test_a_task_that_runs_again_and_reads_as_many_other_rows(tmp_path, monkeypatch):
    """As Ray does after losing a node, this makes the task's outputs anew."""
    (file := tmp_path / "rows").write_bytes(ROW * 10)
    calls, completed, go_on = [], runner.LocalRunner.as_completed, driver.deduplicate
    monkeypatch.setattr(
        runner.LocalRunner, "as_completed", lambda self, c: calls.extend(c) or completed(self, c)
    )

    def after_a_loss(local, corpus, *more):
        rewrite(file)
        (result,) = runner.run_all(local, calls[:1], "", False)
        object.__setattr__(corpus.parts[0], "handle", result.outputs[0])
        return go_on(local, corpus, *more)

    monkeypatch.setattr(driver, "deduplicate", after_a_loss)
    assert_refused(file, tmp_path)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("rows", "read", "new"),
    [(10, 0, ROW * 5), (300_000, 0, ROW * 5), (300_000, 1, OTHER * 300_000)],
    ids=range(3),
)
def test_an_object_that_is_replaced_on_s3(s3, tmp_path, monkeypatch, rows, read, new):
    bucket, get, reads = s3.bucket(), S3Path._get, []
    s3.client.put_object(Bucket=bucket, Key="rows", Body=ROW * rows)

    def replacing(path, headers):
        if path.path.endswith("/rows"):
            if len(reads) == read:
                s3.client.put_object(Bucket=bucket, Key="rows", Body=new)
            reads.append(headers)
        return get(path, headers)

    monkeypatch.setattr(S3Path, "_get", replacing)
    assert_refused(f"s3://{bucket}/rows", tmp_path)


def test_an_answer_that_is_cut_short_and_states_no_length(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/rows").write_bytes(ROW * 10)
    left = [1]

    def short(request):
        if request.command == "HEAD" or not (left and left.pop()):
            return "serve"
        request.close_connection = True
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + ROW * 5)
        return None

    with file_server(tmp_path, lambda _: short) as port:
        url = f"s3://b/rows?endpoint_override=http://127.0.0.1:{port}&anonymous=true"
        assert locate(url, StoreOptions()).read_source(90) == ROW * 10
    assert not left
