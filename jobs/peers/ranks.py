"""Running a function on every rank, whether started alone, by a launcher or as a Ray job."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from jobs.training.launch import join_group
from loader.conversion import cluster


def on_every_rank(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """function(rank, world_size, *arguments) on all ranks. A Ray job has a rank a node."""
    if cluster.inside_job():
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        cluster.join_cluster()
        cluster.wait_for("CPU")
        cpus = {n["NodeID"]: n["Resources"].get("CPU") for n in ray.nodes() if n["Alive"]}
        nodes = sorted(node for node in cpus if cpus[node])
        remote: Any = ray.remote(function)
        calls = []
        for rank, node in enumerate(nodes):
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = remote.options(num_cpus=cpus[node], scheduling_strategy=there)
            calls.append(task.remote(rank, len(nodes), *arguments))
        return list(ray.get(calls))
    join_group("gloo")
    if not dist.is_initialized():
        return [function(0, 1, *arguments)]
    results = [None] * dist.get_world_size()
    dist.barrier()
    dist.all_gather_object(results, function(dist.get_rank(), len(results), *arguments))
    return results
