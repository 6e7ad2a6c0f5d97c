"""Running tasks on Ray: the cluster at hand, or else a private one on this machine."""

import contextlib
import dataclasses
import gc
import importlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from loader.conversion import parcels
from loader.conversion.runner import Call, Handle, Note, Progress, SpillArea, TaskResult, run_task
from loader.conversion.start_ray import init_ray, private_ray, summary_of, usable_cores
from loader.errors import LoaderError, StorageError, UsageError, warn

_MAX_QUEUED = 1024
_RETRIES = 8  # after a worker or a node dies
_SUBMIT = "ray job submit --working-dir . -- python -m jobs.convert SOURCE DEST"


def inside_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def ray_runner(workers: int | None) -> Iterator["RayRunner"]:
    """Use the caller's Ray, or the one that RAY_ADDRESS names, or start one and end it after."""
    import ray

    with contextlib.ExitStack() as cleanup:
        shared = ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")
        spill = None
        if shared:
            if not ray.is_initialized():
                cleanup.callback(ray.shutdown)
            join_cluster()
            wait_for("CPU")
        else:
            workers = workers or usable_cores()
            folder = cleanup.enter_context(private_ray(workers))
            spill = SpillArea(folder, int(ray.cluster_resources()["object_store_memory"]))
            _warm_up(workers)
        runner = RayRunner(workers, shared, spill)
        cleanup.callback(runner.cancel)
        yield runner


def join_cluster() -> None:
    """Connect to the cluster that RAY_ADDRESS names, unless this process has a Ray already."""
    import ray

    address = "" if ray.is_initialized() else os.environ.get("RAY_ADDRESS", "")
    # Ray Client cannot carry tasks that yield their results.
    if "://" in address or ray.util.client.ray.is_connected():
        client = f"RAY_ADDRESS={address}" if address else "Ray Client (ray://)"
        raise UsageError(
            f"{client} cannot run a conversion. On a node of the cluster, use the address `auto` "
            f"or HOST:PORT. From elsewhere, run: {_SUBMIT}"
        )
    if not ray.is_initialized():
        try:
            init_ray()
        except Exception as error:  # Ray raises all kinds, and `Exception` itself.
            raise StorageError(
                f"Cannot join the Ray cluster at {address} ({summary_of(error)}). "
                "Correct RAY_ADDRESS, or unset it to work on this machine."
            ) from error


def wait_for(resource: str) -> None:
    """Return once the cluster has a "CPU" or a "GPU". Asking for one wakes an autoscaler."""
    import ray

    if not ray.cluster_resources().get(resource):
        warn(f"The Ray cluster has no node with a {resource} yet. Waiting for one.")
        empty_task = ray.remote(num_gpus=1 if resource == "GPU" else 0)(lambda: None)
        ray.wait([empty_task.remote()])


def _warm_up(workers: int) -> None:
    """Have our own workers import what the tasks need, while the driver still lists files."""
    import ray

    @ray.remote
    def imports() -> None:  # Ray sends an inner function itself, and imports nothing to find it.
        # Modules stay for good, so the garbage collector need never look through them.
        gc.disable()
        importlib.import_module("loader.conversion.driver")
        gc.freeze()
        gc.enable()

    for _ in range(workers):
        imports.remote()


def _run_task(call: Call, *inputs: Any) -> Iterator[Any]:
    """Ray fetches only the objects that are arguments of their own."""
    yield from run_task(call, inputs)


class RayRunner:
    """A `Runner` on Ray. `shared` says that the cluster is not a private one of our own."""

    def __init__(self, workers: int | None, shared: bool, spill: SpillArea | None) -> None:
        import ray

        self._ray, self._shared, self.spill = ray, shared, spill
        self.workers = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        # On a shared cluster, the length of the queue is what holds us to `workers`.
        self._max_queued = workers if workers and shared else _MAX_QUEUED
        self._remote = ray.remote(max_retries=_RETRIES)(_run_task)
        # By the object that says when it has ended: each call's number, stream and outputs so far.
        self._running: dict[Any, tuple[int, Any, list[Handle]]] = {}

    def as_completed(self, calls: Sequence[Call]) -> Iterator[Progress]:
        submitted = 0
        while submitted < len(calls) or self._running:
            while submitted < len(calls) and len(self._running) < self._max_queued:
                stream = self._submit(calls[submitted])
                self._running[stream.completed()] = (submitted, stream, [])
                submitted += 1
            ended, _ = self._ray.wait(list(self._running), timeout=0.5, fetch_local=False)
            if ended:
                yield from self._rest_of(*self._running.pop(ended[0]))
                continue
            yield None
            for key, (number, stream, outputs) in list(self._running.items()):
                while calls[number].measure and key in self._running and stream.next_ready():
                    event = self._next_of(stream, outputs)
                    if isinstance(event, TaskResult):
                        del self._running[key]
                    yield number, event

    def _submit(self, call: Call) -> Any:
        places = [handle.place for handle in call.inputs]
        return self._remote.remote(dataclasses.replace(call, inputs=[]), *places)

    def _rest_of(self, number: int, stream: Any, outputs: list[Handle]) -> Iterator[Progress]:
        event = None
        while not isinstance(event, TaskResult):
            event = self._next_of(stream, outputs)
            yield number, event

    def _next_of(self, stream: Any, outputs: list[Handle]) -> Note | TaskResult:
        """Take a note from a task's stream, and add its output to `outputs`; or take its result."""
        # If the stream has ended without a result, an error stood in place of its last output.
        item = self._get(next(stream, None) or stream.completed())
        if not isinstance(item, Note):
            return TaskResult(outputs, item.value)
        outputs.append(Handle(next(stream), item.bytes))
        return item

    def fetch(self, handle: Handle) -> Any:
        return parcels.unpacked(self._get(handle.place))

    def _get(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayError as error:
            cause: BaseException = error
            while isinstance(cause, errors.RayTaskError):
                cause = cause.cause
            if isinstance(cause, LoaderError):
                raise cause from None
            if missing := re.search(r"No module named '(\w+)", str(error)):
                raise StorageError(
                    f"A node of the Ray cluster cannot import {missing[1]}. Install board-loader "
                    "on every node; or, from a checkout, add --runtime-env jobs/runtime-env.yaml "
                    f"to: {_SUBMIT}"
                ) from error
            if isinstance(cause, errors.RayError):
                raise StorageError(
                    f"Ray could not finish a task ({type(cause).__name__}: {summary_of(cause)}). "
                    "Check the cluster's memory and disks, then run the same command again."
                ) from error
            raise

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        if not self._shared:
            return {}
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remote = self._ray.remote(num_cpus=0)(lambda: check())
        asked = {}
        for node in self._ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                name = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
                # Soft, so that a node which dies just now fails nothing.
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
                asked[name] = remote.options(scheduling_strategy=there).remote()
        answers = {name: self._get(answer) for name, answer in asked.items()}
        return {name: complaint for name, complaint in answers.items() if complaint}

    def cancel(self) -> None:
        """Leave no task writing to the destination after a failure or Ctrl-C."""
        for _, stream, _ in self._running.values():
            self._ray.cancel(stream)
        if self._running and self._shared:
            self._ray.wait(list(self._running), num_returns=len(self._running), timeout=10)
