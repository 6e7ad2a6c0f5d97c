"""Real Ray clusters, job submissions, Ray Data, Ray Train and torchrun."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import psutil
import pyarrow as pa
import pytest
import ray
from ray.cluster_utils import Cluster

import loader
from loader.conversion import driver
from tests.helpers import (
    ROOT,
    ROWS,
    TINY_SELFPLAY,
    assert_same,
    cli,
    convert,
    files,
    fresh,
    has_ended,
    wait_until,
    whole,
)
from tests.servers import BIN, free_port, torchrun

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    convert(corpus, folder, dedup="exact")
    return files(folder)


def write_if_read(pipe, data):
    try:
        return pipe.write(data)
    except BrokenPipeError:
        return 0


def test_a_local_ray_is_private_and_survives_killed_workers(corpus, tmp_path):
    """A source that is a pipe holds a task in place while we look, and then kill it."""
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    ours = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")
    command = [
        sys.executable,
        "-m",
        "loader",
        "convert",
        corpus,
        pipe,
        tmp_path / "out",
        "--workers=2",
    ]
    with subprocess.Popen(
        command, env={k: v for k, v in os.environ.items() if k not in ours}
    ) as run:
        try:
            with open(pipe, "wb", buffering=0) as held:
                family = psutil.Process(run.pid).children(recursive=True)
                sockets = [
                    s for p in [psutil.Process(run.pid), *family] for s in p.net_connections()
                ]
                assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
                assert not any("dashboard.py" in " ".join(p.cmdline()) for p in family)
                busy = [p for p in family if "run_task" in " ".join(p.cmdline())]
                assert busy
                for worker in busy:
                    worker.kill()
                wait_until(lambda: not any(worker.is_running() for worker in busy))
                # Through the same handle: closing it could end the next attempt's file early.
                wait_until(lambda: write_if_read(held, b"h8_h7:a1\n"))
            assert run.wait(120) == 0
        finally:
            run.send_signal(signal.SIGINT)
    wait_until(lambda: all(map(has_ended, family)))
    pipe.unlink()
    pipe.write_text("h8_h7:a1\n")
    convert([corpus, pipe], tmp_path / "plain")
    assert files(tmp_path / "out") == files(tmp_path / "plain")


class TestOnTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, s3):
        # Ray notes a cluster's address in RAY_TMPDIR/ray, which it expects to exist.
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as temp,
            # A killed node is given up after five checks, which are 3 s apart by default.
            mock.patch.dict(os.environ, RAY_TMPDIR=temp, RAY_health_check_period_ms="500"),
        ):
            os.mkdir(f"{temp}/ray")
            cluster, port = Cluster(), free_port()

            def add_node(temp_dir=None, **options):
                own = temp_dir or tempfile.mkdtemp(dir=temp, prefix="")
                memory = {"object_store_memory": 200 << 20}
                # Another test's cluster may hold the default port, and no job could be submitted.
                options["dashboard_agent_listen_port"] = free_port()
                return cluster.add_node(num_cpus=2, temp_dir=own, **memory, **options)

            try:
                # A job looks for that note in the head's folder. Without it, Ray would hand the
                # job any cluster on this machine, such as another test's.
                add_node(f"{temp}/ray", include_dashboard=True, dashboard_port=port)
                add_node()
                ray.init(address=cluster.address)
                cluster.url, cluster.grow = f"http://127.0.0.1:{port}", add_node
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()

    def submit(self, cluster, *command):
        job = ["job", "submit", "--address", cluster.url, "--working-dir", "."]
        return fresh(BIN / "ray", *job, "--", sys.executable, *command, cwd=ROOT)

    def test_a_job_joins_this_cluster_uploads_only_code_and_refuses_a_relative_destination(
        self, cluster, corpus
    ):
        code = f"""import os, loader.cli
print("at", os.environ["RAY_ADDRESS"], "with", sorted(os.listdir()))
exit(loader.cli.main(["convert", "{corpus}", "shards"]))"""
        # Ray finds other clusters by their raylets' command lines, so a shell can stand for one.
        with contextlib.ExitStack() as others:
            for _ in range(30):
                command = ["raylet", "-c", "read line", f"--gcs-address=127.0.0.1:{free_port()}"]
                others.enter_context(
                    subprocess.Popen(command, executable="sh", stdin=subprocess.PIPE)
                )
            done = self.submit(cluster, "-c", code)
        assert f"at {cluster.address} with ['jobs', 'loader']\n" in done.stdout, done.stdout
        assert (done.returncode != 0, "would vanish" in done.stdout) == (True, True)

    def test_a_submitted_job_writes_the_same_bytes(self, cluster, corpus, expected, s3):
        bucket = s3.bucket()
        done = self.submit(
            cluster, "-m", "jobs.convert", corpus, f"s3://{bucket}/a", "--dedup=exact"
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert s3.contents(bucket, "a") == expected
        assert "reading: 100%" in done.stdout

    def test_a_node_that_cannot_see_a_path_is_named(self, cluster, corpus, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)  # /proc/self/cwd is then another folder in every other process.
        (tmp_path / "rows").write_text("h8_h7:a1\n")
        with pytest.raises(loader.StorageError, match=r"Node .* cannot see the source"):
            loader.convert("/proc/self/cwd/rows", tmp_path / "out")
        with pytest.raises(loader.StorageError, match=r"Node .* cannot see the destination"):
            loader.convert(corpus, "/proc/self/cwd/out")
        assert not (tmp_path / "out").exists()

    def test_ray_data_reads_the_shards(self, cluster, dataset):
        shards = sorted(map(str, dataset.rglob("*.tar")))
        records = sorted(ray.data.read_webdataset(shards).take_all(), key=lambda r: r["__key__"])
        assert_same([loader.collate(records)], [whole(dataset)])

    def test_ray_data_reads_the_parquet_export(self, cluster, dataset, tmp_path):
        assert cli("export", dataset, tmp_path, "--format=parquet").returncode == 0
        rows = ray.data.read_parquet(str(tmp_path)).take_all()
        assert [row["move"] for row in sorted(rows, key=lambda r: r["index"])] == whole(
            dataset
        ).move.tolist()

    def test_ray_train(self, cluster, dataset, tmp_path):
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        feed = loader.Feed(dataset, 100)  # Made in the driver, it finds its rank in each worker.

        def train():
            seen = [i for batch in feed for i in batch.index[batch.mask].tolist()]
            (tmp_path / f"{feed.rank}.json").write_text(json.dumps(seen))

        run = RunConfig(storage_path=str(tmp_path / "runs"))
        TorchTrainer(train, scaling_config=ScalingConfig(num_workers=3), run_config=run).fit()
        seen = [i for rank in range(3) for i in json.loads((tmp_path / f"{rank}.json").read_text())]
        assert sorted(seen) == list(range(ROWS))

    def test_a_submitted_training_job(self, cluster, dataset, tmp_path):
        tiny = ["--blocks=1", "--channels=2", "--epochs=1", "--batch-size=200", "--device=cpu"]
        done = self.submit(cluster, "-m", "jobs.train", dataset, "--out", tmp_path, *tiny)
        assert done.returncode == 0, done.stdout + done.stderr
        assert json.loads((tmp_path / "metrics.json").read_text())["positions"] == ROWS

    def test_a_submitted_selfplay_job(self, cluster, tmp_path):
        with loader.Writer(tmp_path / "games", "gomoku", 5) as writer:
            writer.add_game([0], 1, policy=[{0: 1}], value=[0.0])  # the oldest commit
        tiny = [*TINY_SELFPLAY, "--minutes=0.01", "--window=20", "--keep=40"]
        done = self.submit(cluster, "-m", "jobs.selfplay", "--out", tmp_path, "--actors=2", *tiny)
        assert done.returncode == 0, done.stdout + done.stderr
        assert json.loads((tmp_path / "curve.json").read_text())[-1]["positions"] >= 100
        kept = loader.Dataset(tmp_path / "games").indices
        assert (kept.start > 0, len(kept) >= 40) == (True, True)

    def test_selecting_from_a_dataset(self, cluster, dataset, tmp_path):
        options = {"where": "ply > 8", "holdout": 0.3, "dedup": "exact"}
        loader.convert(dataset, tmp_path / "ray", **options)
        convert(dataset, tmp_path / "plain", **options)
        assert files(tmp_path / "ray", sources=True) == files(tmp_path / "plain", sources=True)

    def test_a_killed_node_changes_nothing(self, cluster, corpus, expected, tmp_path, monkeypatch):
        """The node dies holding what it has read, which Ray must make again."""
        doomed, real, lost = cluster.grow(), driver.deduplicate, []

        def kill_then_go_on(runner, corpus, *more):
            places = ray.experimental.get_object_locations(
                [part.handle.place for part in corpus.parts]
            )
            lost.extend(p for p in places.values() if p["node_ids"] == [doomed.node_id])
            cluster.remove_node(doomed, allow_graceful=False)
            return real(runner, corpus, *more)

        big = tmp_path / "big"
        big.mkdir()
        rows = b"".join(file.read_bytes() for file in sorted(corpus.rglob("*.board2action.txt")))
        for number in range(24):  # Large enough to be kept on a node, not in the driver.
            (big / f"{number}.board2action.txt").write_bytes(rows * 2)
        convert(big, tmp_path / "plain")
        monkeypatch.setattr(driver, "deduplicate", kill_then_go_on)
        loader.convert(big, tmp_path / "out")
        assert lost
        assert files(tmp_path / "out") == files(tmp_path / "plain")

    def test_one_compressed_file_is_shared_and_read_again_after_a_loss(
        self, cluster, tmp_path, monkeypatch
    ):
        doomed, real, lost = cluster.grow(), driver.deduplicate, []

        def kill_then_go_on(runner, corpus, *more):
            places = ray.experimental.get_object_locations(
                [part.handle.place for part in corpus.parts]
            )
            lost.extend(p["node_ids"] == [doomed.node_id] for p in places.values())
            cluster.remove_node(doomed, allow_graceful=False)
            return real(runner, corpus, *more)

        # Long games make each section's table large enough to be kept on a node.
        cells, chance = [loader.cell_name(cell) for cell in range(225)], random.Random(0)
        games = "".join("_".join(chance.sample(cells, 100)) + "\n" for _ in range(4000))
        (file := tmp_path / "a.txt.zst").write_bytes(pa.compress(games.encode(), "zstd"))
        convert(file, tmp_path / "plain")
        monkeypatch.setattr(driver, "deduplicate", kill_then_go_on)
        loader.convert(file, tmp_path / "out")
        assert any(lost) and not all(lost)
        assert files(tmp_path / "out", sources=True) == files(tmp_path / "plain", sources=True)


def test_torchrun_with_an_all_reduce_on_every_step(dataset, tmp_path):
    (tmp_path / "count.py").write_text("""
import sys, torch, torch.distributed as dist, loader
dist.init_process_group("gloo")
feed = loader.Feed(sys.argv[1], 130)
for epoch in range(2):
    feed.set_epoch(epoch)
    seen = torch.zeros(feed.num_positions)
    for batch in feed:
        step = torch.zeros_like(seen).index_add_(0, batch.index, batch.mask.float())
        dist.all_reduce(step)
        seen += step
    assert (seen == 1).all()
sys.stdout.write(f"{feed.rank}/{feed.world_size} ")
dist.destroy_process_group()
""")
    said = torchrun([tmp_path / "count.py"], dataset, fresh=True)
    assert sorted(said.split()) == ["0/4", "1/4", "2/4", "3/4"]
