"""Running a function on every rank, whether started alone, by torchrun or as a Ray job."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def on_every_rank(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """function(rank, world_size, *arguments) on all ranks. A Ray job has a rank a node."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

        ray.init(ignore_reinit_error=True, logging_level=logging.ERROR)
        cpus = {n["NodeID"]: n["Resources"].get("CPU") for n in ray.nodes() if n["Alive"]}
        nodes = sorted(node for node in cpus if cpus[node])
        remote: Any = ray.remote(function)
        calls = [remote.options(num_cpus=cpus[n], scheduling_strategy=On(n, False)) for n in nodes]
        return list(
            ray.get([c.remote(rank, len(nodes), *arguments) for rank, c in enumerate(calls)])
        )
    if "WORLD_SIZE" not in os.environ:
        return [function(0, 1, *arguments)]
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    results = [None] * dist.get_world_size()
    dist.barrier()
    dist.all_gather_object(results, function(dist.get_rank(), len(results), *arguments))
    return results
