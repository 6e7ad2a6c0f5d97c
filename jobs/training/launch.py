"""Starting a job's ranks: alone, under torchrun, srun or mpirun, or on Ray Train in a Ray job."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import loader
from loader.batching.ranks import detected_rank, has_torch_rank, inherited_rank
from loader.conversion import cluster
from loader.errors import warn

Train = Callable[[torch.device], None]

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def launch(train: Train, out: Path, workers: int | None, device_type: str | None) -> None:
    """Call `train` on every rank, with its device, and with any process group ready."""
    # WORLD_SIZE alone may be left over from the batch script that started the Ray cluster.
    if cluster.inside_job() and not has_torch_rank():
        _on_ray_train(train, out, workers, device_type)
        return
    if workers:
        raise loader.UsageError("--workers is for Ray jobs. Elsewhere, start ranks with torchrun.")
    device = local_device(device_type)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join_group("nccl" if device.type == "cuda" else "gloo")
    train(device)
    leave_group()


def join_group(backend: str) -> None:
    """If a launcher started several ranks, make them one process group, or refuse to go on."""
    rank, world_size = detected_rank()
    if world_size == 1 or dist.is_initialized():
        return
    if doubt := inherited_rank():
        raise loader.UsageError(doubt)
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise loader.UsageError(
            f"This is rank {rank} of {world_size}, and it cannot find the others. Set MASTER_ADDR "
            "to the host of rank 0 and MASTER_PORT to a free port there, or use torchrun."
        )
    dist.init_process_group(backend, rank=rank, world_size=world_size)


def leave_group() -> None:
    """End any process group. Its threads can abort a process that exits while they still run."""
    if dist.is_initialized():
        dist.destroy_process_group()


def is_spare_rank() -> bool:
    """Whether this is a rank after the first. In a job of one process, those must do nothing."""
    rank, world_size = (0, 1) if cluster.inside_job() else detected_rank()
    if rank == 0 and world_size > 1:
        warn(f"This job is one process. Of {world_size} ranks, only the first does anything.")
    return rank > 0


def lasting_folder(out: Path) -> Path:
    """Make the folder for a job's results, and return its absolute path."""
    if cluster.inside_job() and not out.is_absolute():
        raise loader.UsageError(
            f"--out {out} would vanish with this job's working directory. "
            "Give an absolute path on a disk that all nodes share."
        )
    out.mkdir(parents=True, exist_ok=True)
    return out.absolute()


def local_device(device_type: str | None) -> torch.device:
    """This rank's device. By default that is a GPU, if the machine has any."""
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device_type == "cpu" or not (device_type or cards):
        return torch.device("cpu")
    number = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)
    if cards == 1 and "LOCAL_RANK" not in os.environ:
        number = 0  # `srun --gpus-per-task 1` shows each rank only its own card.
    if number >= cards:
        raise loader.UsageError(
            f"Local rank {number} needs a GPU of its own, and torch finds {cards} here. "
            "Start one rank for each GPU, or give --device cpu."
        )
    return torch.device("cuda", number)


def ray_workers(workers: int | None, device_type: str | None) -> tuple[int, bool]:
    """How many Ray Train workers to ask for, and whether each takes a GPU."""
    import ray

    cluster.wait_for("GPU" if device_type == "cuda" else "CPU")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus, gpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("CPU", "GPU"))
    use_gpu = device_type == "cuda" if device_type else gpus > 0
    if not (use_gpu or device_type):
        warn(
            "The Ray cluster has no GPU at present, so this trains on CPUs. "
            "Give --device cuda to wait for GPU nodes, or --device cpu if this is meant."
        )
    room, unit = (gpus, "GPU") if use_gpu else (cpus, "CPU")
    if workers and workers > room:
        warn(f"{workers} workers need a {unit} each, and the cluster has {room}. Waiting for more.")
    default = gpus if use_gpu else sum("CPU" in node for node in nodes)
    return workers or default, use_gpu


def _on_ray_train(train: Train, out: Path, workers: int | None, device_type: str | None) -> None:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, get_device

    lasting_folder(out)
    cluster.join_cluster()
    workers, use_gpu = ray_workers(workers, device_type)
    with tempfile.TemporaryDirectory(dir=out, prefix="ray-") as storage:
        TorchTrainer(
            lambda: train(get_device() if use_gpu else torch.device("cpu")),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=use_gpu),
            # After a failure, `train` starts again and finds its own checkpoint.
            run_config=RunConfig(
                storage_path=storage, failure_config=FailureConfig(max_failures=2)
            ),
        ).fit()
