"""Running tasks on Ray: the cluster at hand, or else a private one on this machine."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from loader.conversion.runner import Call, Handle, TaskResult, run_task
from loader.errors import LoaderError, StorageError

_MAX_QUEUED = 1024
_NOT_STARTED = ("start_api_server", "start_monitor", "start_log_monitor")
_RETRIES = 8  # after a worker or a node dies


def inside_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def ray_runner(workers: int | None) -> Iterator["RayRunner"]:
    """Use the caller's Ray, or the one that RAY_ADDRESS names, or start one and end it after."""
    import ray

    with contextlib.ExitStack() as cleanup:
        shared = ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")
        if not shared:
            cleanup.enter_context(private_ray(workers or usable_cores()))
        elif not ray.is_initialized():
            try:
                ray.init(logging_level=logging.ERROR)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise StorageError(
                    f"Cannot join the Ray cluster at {os.environ['RAY_ADDRESS']} ({error}). "
                    "Correct RAY_ADDRESS, or unset it to work on this machine."
                ) from error
            cleanup.callback(ray.shutdown)
        runner = RayRunner(workers, shared)
        cleanup.callback(runner.cancel)
        yield runner


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    """A Ray that listens on loopback only and contacts nothing outside.

    Its dashboard process would ask cloud metadata addresses where it is, even with the dashboard
    and usage statistics off. Ray has no option to omit that process, so its launch is patched
    out, with two monitors'; that also saves two seconds. Should Ray rename what is patched,
    this fails rather than start unguarded.
    """
    import ray
    from ray._private import node, ray_constants

    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: bind to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    # Ray's sockets go here, and the path of a socket may have only 107 bytes.
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray-", dir=base, ignore_cleanup_errors=True) as temp:
        try:
            with (
                mock.patch.dict(os.environ, settings),
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                mock.patch.multiple(node.Node, **dict.fromkeys(_NOT_STARTED, mock.DEFAULT)),
            ):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=temp,
                )
            yield
        finally:
            ray.shutdown()


class RayRunner:
    def __init__(self, workers: int | None, shared: bool) -> None:
        import ray

        self._ray, self._shared = ray, shared
        self.workers = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        # On a shared cluster, the length of the queue is what holds us to `workers`.
        self._max_queued = workers if workers and shared else _MAX_QUEUED
        self._remote = ray.remote(max_retries=_RETRIES)(run_task)
        self._running: dict[Any, tuple[int, Any]] = {}

    def as_completed(self, calls: Sequence[Call]) -> Iterator[tuple[int, TaskResult] | None]:
        submitted = 0
        while submitted < len(calls) or self._running:
            while submitted < len(calls) and len(self._running) < self._max_queued:
                call = calls[submitted]
                stream = self._remote.remote(call.function, *call.arguments, *call.inputs)
                self._running[stream.completed()] = (submitted, stream)
                submitted += 1
            ready, _ = self._ray.wait(list(self._running), timeout=0.5, fetch_local=False)
            if not ready:
                yield None
                continue
            number, stream = self._running.pop(ready[0])
            *outputs, returned = stream
            yield number, TaskResult(outputs, self.fetch(returned).value)

    def fetch(self, handle: Handle) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(handle)
        except errors.RayError as error:
            cause: BaseException = error
            while isinstance(cause, errors.RayTaskError):
                cause = cause.cause
            if isinstance(cause, LoaderError):
                raise cause from None
            if isinstance(cause, errors.RayError):
                raise StorageError(
                    f"Ray could not finish a task ({type(cause).__name__}: {cause}). "
                    "Check the cluster's memory and disks, then run the same command again."
                ) from error
            raise

    def on_other_nodes(self, check: Callable[[], str | None]) -> dict[str, str]:
        if not self._shared:
            return {}
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remote = self._ray.remote(num_cpus=0)(lambda: check())
        asked = {
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": remote.options(
                # Soft, so that a node which dies just now fails nothing.
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            ).remote()
            for node in self._ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        return {name: said for name, answer in asked.items() if (said := self.fetch(answer))}

    def cancel(self) -> None:
        """Leave no task writing to the destination after a failure or Ctrl-C."""
        for _, stream in self._running.values():
            self._ray.cancel(stream)
        if self._running and self._shared:
            self._ray.wait(list(self._running), num_returns=len(self._running), timeout=10)
