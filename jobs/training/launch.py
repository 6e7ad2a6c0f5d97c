"""Starting a training function alone, under torchrun, or on Ray Train inside a Ray job."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import loader


def launch(train: Callable[[torch.device], None], out: Path, workers: int | None) -> None:
    """Call `train` on every rank, with its device, and with any process group ready."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "WORLD_SIZE" not in os.environ:
        _on_ray_train(train, out, workers)
        return
    if workers:
        raise loader.UsageError("--workers is for Ray jobs. Elsewhere, start ranks with torchrun.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device)
    if dist.is_initialized():
        dist.destroy_process_group()


def _on_ray_train(train: Callable[[torch.device], None], out: Path, workers: int | None) -> None:
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, get_device

    if not out.is_absolute():
        raise loader.UsageError(
            f"--out {out} would vanish with this job's working directory. "
            "Give an absolute path on a disk that all nodes share."
        )
    ray.init(logging_level=logging.ERROR)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix="ray-") as storage:
        TorchTrainer(
            lambda: train(get_device()),
            scaling_config=ScalingConfig(num_workers=workers or gpus or nodes, use_gpu=gpus > 0),
            # After a failure, `train` starts again and finds its own checkpoint.
            run_config=RunConfig(
                storage_path=storage, failure_config=FailureConfig(max_failures=2)
            ),
        ).fit()
