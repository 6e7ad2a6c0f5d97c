"""Ray and the jobs under schedulers, containers and mistakes."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

from jobs.training import launch
from tests.helpers import ROOT, ROWS, cli, has_ended, job, python, wait_until
from tests.servers import free_port

pytestmark = pytest.mark.cluster

TINY = ["--blocks=1", "--channels=2", "--epochs=1", "--batch-size=500", "--device=cpu"]


def refusal(done):
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stderr


def with_patched_ray(patch, *arguments, **options):
    code = f"import ray, sys, loader.cli\n{patch}\nsys.exit(loader.cli.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "convert", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@pytest.mark.parametrize(
    "names",
    [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_training_under_srun_or_mpirun_joins_a_group_or_refuses(dataset, tmp_path, names):
    def rank(number, **more):
        environment = os.environ | dict(zip(names, (str(number), "2"), strict=True)) | more
        return job("train", dataset, "--out", tmp_path, *TINY, env=environment)

    code, said = refusal(rank(0))
    assert (code, "MASTER_ADDR" in said) == (2, True)
    if "SLURM" in names[0]:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        master["WORLD_SIZE"] = "2"  # Many batch scripts export it, with no RANK.
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda number: rank(number, **master), range(2))
        assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
        assert "Training on 2 × cpu" in first.stdout, first.stderr
        assert json.loads((tmp_path / "metrics.json").read_text())["positions"] == ROWS


def test_a_ray_job_is_not_misled_by_the_batch_script_that_started_ray(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launch.cluster, "inside_job", lambda: True)
    with mock.patch.object(launch, "_on_ray_train") as on_ray_train:
        launch.launch(print, ROOT, None, "cpu")
    on_ray_train.assert_called_once()


def test_training_refuses_a_rank_that_every_task_inherited(dataset, tmp_path):
    task = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "0", "WORLD_SIZE": "2"}
    code, said = refusal(job("train", dataset, "--out", tmp_path, *TINY, env=os.environ | task))
    assert (code, "inherited one RANK" in said) == (2, True)


def test_a_private_ray_in_an_awkward_place(tree_file, tmp_path):
    """Under `uv run`, with a long TMPDIR, a home that cannot be written, and a CPU quota."""
    (long := tmp_path / ("long" * 20)).mkdir()
    (uv := tmp_path / "uv").symlink_to(sys.executable)
    (tmp_path / "run").write_text("import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))")
    with open(tmp_path / "large", "wb") as large:
        large.truncate(600 << 20)
    code = """
import json, sys, ray, ray._private.utils as utils, loader
from loader.conversion import cluster
utils._get_docker_cpus = lambda: 1.5
with cluster.ray_runner(None) as runner:
    spill = json.loads(ray._private.worker._global_node._config["object_spilling_config"])
    uploaded = dict(ray.get_runtime_context().runtime_env)
    print(runner.workers, spill["params"]["directory_path"], uploaded)
    loader.convert(*sys.argv[1:])
"""
    (tmp_path / "main.py").write_text(code)
    command = [uv, "run", sys.executable, "main.py", tree_file, tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(long), "HOME": str(tmp_path / "large")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    workers, spill, uploaded = done.stdout.split()
    assert (workers, spill.startswith(str(long)), uploaded) == ("1", True, "{}")
    assert not any(long.iterdir())


def test_sigterm_ends_a_conversion_on_ray_tidily(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    command = [sys.executable, "-m", "loader", "convert", pipe, tmp_path / "out", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run, open(pipe, "w"):
        family = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGTERM)
        assert (run.communicate()[1], run.returncode) == ("Interrupted.\n", 130)
    wait_until(lambda: all(map(has_ended, family)))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("del ray._private.node.Node.start_api_server", "cannot start Ray .* privately"),
        (
            "def slow(*_, **__): raise Exception('The current node timed out during startup.')\n"
            "ray._private.node.Node.start_raylet = slow",
            "did not start.*timed out",
        ),
    ],
    ids=["renamed", "slow"],
)
def test_a_ray_that_does_not_start(tree_file, tmp_path, patch, cause):
    code, said = refusal(
        with_patched_ray(f"import ray._private.node\n{patch}", tree_file, tmp_path)
    )
    assert (code, bool(re.search(f"{cause}.*--workers 0", said))) == (4, True), said


def test_a_ray_client_address(tree_file, tmp_path):
    address = {"RAY_ADDRESS": f"ray://127.0.0.1:{free_port()}"}
    code, said = refusal(cli("convert", tree_file, tmp_path, env=os.environ | address))
    assert (code, "ray job submit" in said) == (2, True)


def test_a_cluster_that_starts_empty_and_then_lacks_the_package(tree_file, tmp_path):
    """Its workers find a module of our name that cannot be imported."""
    (tmp_path / "hide").mkdir()
    (tmp_path / "hide/sitecustomize.py").write_text("import sys; sys.modules['loader'] = None")
    code = """
import os, sys, tempfile, threading, warnings, ray, loader
from ray.cluster_utils import Cluster
from jobs.training.launch import ray_workers
warnings.showwarning = lambda message, *_: print(message, flush=True)
os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(dir="/tmp")
os.mkdir(os.environ["RAY_TMPDIR"] + "/ray")
cluster, small = Cluster(), {"object_store_memory": 100 << 20}
try:
    cluster.add_node(num_cpus=0, include_dashboard=False, **small)
    ray.init(address=cluster.address)
    asking = threading.Thread(target=ray_workers, args=(8, None))
    asking.start()
    asking.join(1)
    os.environ["PYTHONPATH"] = sys.argv[3]
    own = tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix="")
    cluster.add_node(num_cpus=1, temp_dir=own, **small)
    asking.join()
    try:
        loader.convert(*sys.argv[1:3])
    except loader.StorageError as error:
        print(error)
finally:
    ray.shutdown()
    cluster.shutdown()
"""
    said = python(code, tree_file, tmp_path / "out", tmp_path / "hide")
    for part in (
        "no node with a CPU yet",
        "no GPU at present",
        "8 workers need",
        "cannot import loader",
    ):
        assert part in said


def test_a_job_on_an_older_python():
    code = "import sys; sys.version_info = (3, 10); import jobs.convert"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    code, said = refusal(done)
    assert (code, "needs Python 3.11" in said) == (2, True)
