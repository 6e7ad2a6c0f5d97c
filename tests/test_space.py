"""The space that positions take while they wait, and what is said when a disk is too small."""

import os
import random
import re
import sys
import tempfile
import time

import numpy as np
import pytest

import loader
from loader.conversion import cluster, exchange, runner, space
from loader.spool import Spool
from tests.helpers import assert_same, convert, files, small_shards

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes holes in files")


def taken(spool):
    return os.fstat(spool._file.fileno()).st_blocks * 512


@pytest.fixture
def free(monkeypatch):
    """Sets the bytes that are free in the temporary folder, and anywhere else."""

    def set_free(temporary=np.inf, other=np.inf):
        def free_bytes(folder):
            return temporary if folder == tempfile.gettempdir() else other

        monkeypatch.setattr(space, "_free_bytes", free_bytes)

    monkeypatch.setattr(runner, "_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(exchange, "TASK_POSITIONS", 100_000)
    return set_free


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """4 MB of FENs, which take 109 bytes each once they are read. Only the first have `early`."""
    chance, file = random.Random(0), tmp_path_factory.mktemp("rows") / "rows.csv"
    ranks = [f"{piece}7" for piece in "pnbPNB"] + [f"1{piece}6" for piece in "pnbPNB"]
    fens = [f"7k/8/8/8/{'/'.join(chance.choices(ranks, k=2))}/8/6NK w - -" for _ in range(500)]
    lines = (f"{chance.choice(fens)},g1h3,{int(row < 20_000)}\n" for row in range(120_000))
    file.write_text("fen,move,early\n" + "".join(lines))
    return file


@pytest.fixture(scope="module")
def long_rows(rows):
    """Ten copies, each with its number as `part`."""
    header, _, lines = rows.read_text().partition("\n")
    parts = (lines.replace("\n", f",{part}\n") for part in range(10))
    (file := rows.with_name("long.csv")).write_text(f"{header},part\n" + "".join(parts))
    return file


@on_linux
def test_a_discarded_value_gives_back_its_space_and_spares_its_neighbours():
    values = [np.full(100_001, number, np.uint8) for number in range(3)]
    with Spool() as spool:
        offsets = list(map(spool.put, values))
        before = taken(spool)
        spool.discard(offsets[1])
        assert taken(spool) < before - 90_000
        for kept in (0, 2):
            np.testing.assert_array_equal(spool.get(offsets[kept]), values[kept])


@on_linux
def test_chess_waits_packed_and_no_round_stays(rows, tmp_path, monkeypatch):
    sizes, put = [], Spool.put

    def put_and_look(spool, value):
        offset = put(spool, value)
        sizes.append((taken(spool), spool._file.tell()))
        return offset

    convert(rows, tmp_path / "in memory")
    monkeypatch.setattr(Spool, "put", put_and_look)
    with small_shards(block=8192, shard=15_000, task=30_000, fan_out=2):  # three rounds
        convert(rows, tmp_path / "spooled")
    peak, written = map(max, zip(*sizes, strict=True))
    assert (peak < 40 * 120_000, peak < 0.6 * written) == (True, True)
    some = list(range(0, 120_000, 499))
    one, other = (loader.Dataset(tmp_path / name)[some] for name in ("in memory", "spooled"))
    assert_same([one], [other])


@pytest.mark.parametrize(("disk", "remedy"), [("temporary", "TMPDIR"), ("other", "Convert to a")])
def test_a_disk_that_is_too_small_stops_the_reading(rows, tmp_path, free, disk, remedy):
    free(**{disk: 50_000})
    with pytest.raises(
        loader.StorageError, match=f"The 65,536 positions.*50.0 kB is free. .*{remedy}"
    ):
        convert(rows, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_estimate_that_is_close_only_warns(rows, tmp_path, free):
    size = convert(rows, tmp_path / "all").bytes
    free(other=size * 0.9)
    (warning,) = convert(rows, tmp_path / "warned").warnings
    assert warning.startswith("By the first") and "100%" not in warning
    free(other=size * 2)
    assert convert(rows, tmp_path / "quiet").warnings == []


@pytest.mark.parametrize(("where", "shares"), [(None, range(12)), ("early >= 0", range(15, 30))])
def test_an_estimate_far_beyond_the_disk_stops_the_reading(
    rows, long_rows, tmp_path, free, where, shares
):
    """The disk holds 30%. With a filter, the error waits until half of that is needed."""
    free(other=3 * convert(rows, tmp_path / "a tenth").bytes)
    with pytest.raises(loader.StorageError, match=r"will need about .* Nothing was pub") as error:
        convert(long_rows, tmp_path / "out", where=where)
    assert int(re.match(r"By the first (\d+)%", str(error.value))[1]) in shares
    assert not (tmp_path / "out").exists()


def test_a_rest_that_keeps_little_may_go_on(long_rows, tmp_path, free):
    options = {"where": "part == 0"}
    free(other=convert(long_rows, tmp_path / "trial", **options).bytes * 1.1)
    with pytest.raises(loader.StorageError, match="give --no-estimate"):
        convert(long_rows, tmp_path / "out", **options)
    assert convert(long_rows, tmp_path / "out", no_estimate=True, **options).warnings == []


def test_what_fits_is_never_refused(rows, tmp_path, free):
    """A filter that keeps only the start, duplicates, and a repeat, each with no byte to spare."""
    for name, options in {"early": {"where": "early == 1"}, "few": {"dedup": "exact"}}.items():
        free()
        free(other=convert(rows, tmp_path / "trial" / name, **options).bytes)
        convert(rows, tmp_path / name, **options)
    free(other=0)
    assert not convert(rows, tmp_path / "early", where="early == 1").changed


@pytest.mark.cluster
def test_on_ray_a_note_arrives_while_its_task_runs(chess_games, tmp_path):
    def task(file):
        yield np.zeros(7, np.uint8)
        deadline = time.monotonic() + 30
        while not os.path.exists(file) and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.path.exists(file)

    def watch(_number, note):
        if note:
            (tmp_path / str(note.measured)).touch()

    with cluster.ray_runner(1) as on_ray:
        call = runner.Call(task, (str(tmp_path / "7"),), measure=len)
        (result,) = runner.run_all(on_ray, [call], "", False, watch)
        assert (result.returned, on_ray.fetch(result.outputs[0]).tolist()) == (True, [0] * 7)
        loader.convert(chess_games, tmp_path / "ray", dedup="exact")
    convert(chess_games, tmp_path / "plain", dedup="exact")
    assert files(tmp_path / "ray") == files(tmp_path / "plain")
