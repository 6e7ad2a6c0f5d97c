"""The demo, the benchmarks and the wheel work. No speed is asserted here."""

import itertools
import json
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from jobs import bench_games, bench_own, bench_selfplay
from loader.bench import limit, run
from loader.bench.timing import time_in_turns
from loader.bench.workloads import Workloads
from loader.encodings.buffers import Buffers
from tests.helpers import ROOT, ROWS, cli, job
from tests.servers import torchrun


@pytest.mark.cluster
def test_demo(tmp_path):
    done = cli("demo", "--rows=3000", "--keep", tmp_path)
    assert "Fed an epoch of 3,000 synthetic positions as (1024, 17, 15, 15)" in done.stdout
    assert done.stdout.count(" . ") > 100
    assert (tmp_path / "shards/manifest.json").exists()


@pytest.mark.slow
def test_bench(dataset):
    done = cli("bench", dataset, "--json", "--seconds=0.01", "--rounds=1")
    report = json.loads(done.stdout)
    rates = {name: rate["median"] for name, rate in report["rates"].items()}
    ours, limit = (
        rates["feed, batch 1024, 1 thread"],
        rates["streaming stores, batch 1024, 1 thread"],
    )
    assert report["ratios"]["feed / streaming stores, batch 1024, 1 thread"] == ours / limit
    assert (report["positions"], "stock WebDataset" in rates) == (ROWS, True)
    assert {"batches / feed", "resident get / feed, batch 1024, 1 thread"} <= set(report["ratios"])
    read, gather, encode = (1 / rates[name] for name in ("read", "gather", "Numba encoder"))
    stages = {"read and verify": read, "shuffle and gather": gather - read, "encode": encode}
    assert stages[report["limited_by"]] == max(stages.values())
    assert 0 < report["operations"] < 1


def test_the_bare_read_covers_the_bytes_that_a_feed_checks(dataset):
    workloads = Workloads(str(dataset))
    stated = " ".join(shard.block_crc32 for _, shard in workloads.split.shards).split()
    found = itertools.islice(workloads.bare_read(), len(stated))
    assert [f"{checksum:08x}" for checksum in found] == stated


def test_the_rows_for_an_accelerator(dataset, monkeypatch):
    """The CPU stands in for it, with no work to keep it busy."""
    monkeypatch.setattr(run, "_GPU_BATCH", 2048)
    monkeypatch.setattr(run, "_BUSY_SIZE", 1)
    entries, ratios = {}, {}
    run._on_accelerator(Workloads(str(dataset)), "cpu", 1, entries, ratios)
    for name in ratios["cpu feed / ready boards, batch 1024"]:
        made = next(entries[name].make())
        assert getattr(made, "inputs", made).shape == (1024, 17, 15, 15)


def test_the_limit_writes_real_planes_over_the_whole_batch():
    source, batch = (Buffers().take(shape, np.dtype("u1")) for shape in ((640,), (3, 640)))
    source[:], batch[:] = np.random.default_rng(0).integers(1, 255, 640), 0
    limit._repeat(source, batch, 1)
    assert (batch == source).all()


@pytest.mark.cluster
def test_bench_convert(tree_file):
    done = job("bench_convert", tree_file.parent, "--rounds=1")
    assert "× plain Python's" in done.stdout, done.stderr


@pytest.mark.cluster
def test_peers_are_checked_and_reported_by_rank(dataset, tmp_path):
    options = ["--positions=2000", "--seconds=0.05", "--rounds=1", "--json", tmp_path / "a.json"]
    options += ["--plot", tmp_path / "a.png", "--peers", "NumPy memmap, compact"]
    (tmp_path / "peers.py").write_text("""
import atexit, runpy, sys, torch.distributed as dist
sys.path.insert(0, ".")
atexit.register(lambda: sys.stdout.write(f"in a group: {dist.is_initialized()} "))
runpy.run_module("jobs.bench_peers", run_name="__main__", alter_sys=True)
""")
    said = torchrun([tmp_path / "peers.py"], dataset, *options, agents=1, fresh=True)
    assert said.count("in a group: False") == 2
    report = json.loads((tmp_path / "a.json").read_text())
    assert list(report["loaders"]) == ["board-loader", "NumPy memmap, compact"]
    assert report["limit"] > 0
    assert all(
        len(r["ranks"]) == 2 and sum(r["ranks"]) == r["rate"] for r in report["loaders"].values()
    )


@pytest.fixture
def briefly(monkeypatch, capsys):
    """Runs a benchmark with one short round of each timing, and returns what it prints."""

    def short(entries, seconds, rounds, shown):
        return time_in_turns(entries, 0.01, 1, shown)

    def run(benchmark, *arguments):
        monkeypatch.setattr(benchmark, "time_in_turns", short)
        monkeypatch.setattr(sys, "argv", [benchmark.__file__, *map(str, arguments)])
        benchmark.main()
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_bench_selfplay(briefly):
    said = briefly(bench_selfplay, "--window=20000", "--commits=200")
    assert "against a deque" in said
    assert "At 200 commits" in said


@pytest.mark.slow
def test_bench_own(briefly, monkeypatch, tmp_path):
    monkeypatch.setattr(bench_own, "GO_GAMES", 2)
    monkeypatch.setattr(bench_own, "CONNECT_FOUR_GAMES", 20)
    rows = {"policyTargetsNCMove": np.ones((4, 2, 26)), "valueTargetsNCHW": np.ones((4, 5, 5, 5))}
    np.savez(tmp_path / "rows.npz", **rows)
    said = briefly(bench_own, "--positions=2000", f"--katago={tmp_path}")
    assert "positions/s of 24,583 bytes" in said and "4 rows of KataGo's on 5×5" in said


@pytest.mark.slow
def test_bench_games(played, briefly):
    assert briefly(bench_games, played["breakthrough"].file).count("×") == 4


@pytest.mark.slow
def test_a_conversion_needs_only_what_the_runtime_environment_lists(tree_file, tmp_path):
    def without(*absent):
        code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import loader.cli as c"
        command = [sys.executable, "-c", f"{code}; exit(c.main())", "convert", tree_file, tmp_path]
        return subprocess.run([*command, "--workers=0"], capture_output=True, text=True)

    assert without("torch", "tqdm", "urllib3", "webdataset").returncode == 0
    refused = without("numba")
    assert refused.returncode == 2
    assert re.fullmatch(r"error: numba is not installed.*runtime-env\.yaml.*\n", refused.stderr)


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tree_file, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"loader"}
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "-t",
        "site",
        wheel,
    ]
    subprocess.run(install, cwd=tmp_path, check=True, capture_output=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(tmp_path / "site/bin/board-loader", "convert", tree_file, "out", "--workers=0")
    code = "import loader; print(loader.__file__, next(iter(loader.Feed('out', 4))).inputs.shape)"
    assert (
        run(sys.executable, "-c", code)
        == f"{tmp_path}/site/loader/__init__.py torch.Size([4, 17, 15, 15])\n"
    )
