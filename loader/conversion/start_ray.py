"""Starting Ray, and a private Ray that listens on loopback only and contacts nothing outside.

Ray has no options for much of this, and reads some of its variables only when it is imported, which
the caller may have done already. So parts of it are patched while it starts. Should Ray rename one
of them, starting fails rather than goes on unguarded.
"""

import contextlib
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import psutil

from loader.errors import StorageError

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: bind to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    # Either of these would give the tasks a runtime environment, which needs an agent.
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
    "RAY_RUNTIME_ENV_HOOK": None,
    # With these, glibc keeps what one task frees for the next. Fresh pages are slow to get.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# The first is the dashboard, which asks cloud metadata addresses where it is even when turned off.
_NOT_STARTED = ("start_api_server", "start_monitor", "start_log_monitor")
# The agents for metrics and for runtime environments take over 3 s of CPU to start, and are not
# used. A raylet insists on both, so it gets `cat`, which ends when the raylet closes its pipe.
_WITHOUT_AGENTS = (
    "--dashboard_agent_command=sh -c cat",
    "--runtime_env_agent_command=sh -c cat",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--runtime_env_agent_port=-1",
    "--dashboard_agent_listen_port=-1",
)
_LONGEST_TMPDIR = 20  # Ray's sockets lie below it, and the path of a socket may have 107 bytes.


def init_ray(**options: Any) -> None:
    """`ray.init`, except that SIGTERM goes on doing what it did before.

    Ray's own handlers would print a native stack dump and exit. Putting ours back afterwards would
    leave Ray's in charge for the seconds that it takes to start.
    """
    import ray
    from ray._private import ray_constants, utils

    with (
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        mock.patch.object(utils, "set_sigterm_handler"),
    ):
        ray.init(logging_level=logging.ERROR, **options)


def usable_cores() -> int:
    """The cores that this process may run on, or a container's CPU quota if that is less."""
    with _starting():
        from ray._private.utils import get_num_cpus

        logging.getLogger("ray").setLevel(logging.ERROR)  # It would warn of a quota such as 2.5.
        cores = max(1, int(get_num_cpus()))
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[str]:
    """Run a Ray on this machine, and yield its folder for spill. It leaves nothing behind."""
    with contextlib.ExitStack() as cleanup:
        with _starting():
            base = tempfile.gettempdir()
            spill = cleanup.enter_context(_temporary(base))
            short_base = base if len(os.fsencode(base)) <= _LONGEST_TMPDIR else "/tmp"
            short = cleanup.enter_context(_temporary(short_base))
            cleanup.enter_context(_own_token())
            started: list[subprocess.Popen[bytes]] = []
            cleanup.callback(_shut_down, started)
            with _environment(_ENVIRONMENT), _patched(started):
                init_ray(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    log_to_driver=False,
                    object_spilling_directory=spill,
                    _temp_dir=short,
                    _system_config={
                        "enable_metrics_collection": False,
                        "task_events_report_interval_ms": 0,  # Only a dashboard reads them.
                        # A file of several objects would stay until the last of them is used.
                        "max_fused_object_count": 1,
                        "enable_pipe_based_agent_to_parent_health_check": True,
                    },
                )
        yield spill


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """Turn whatever Ray raises while it starts into our own error, with advice."""
    import ray

    try:
        yield
    except (AttributeError, ImportError) as error:
        raise StorageError(
            f"This release cannot start Ray {ray.__version__} privately ({error}). Upgrade "
            "board-loader, name a running Ray in RAY_ADDRESS, or give --workers 0 to use none."
        ) from error
    except Exception as error:  # Ray's time-outs are of this very class.
        raise StorageError(
            f"Ray did not start ({summary_of(error)}). If the machine is busy, try again; "
            "or give --workers 0 to convert without Ray."
        ) from error


def summary_of(error: BaseException) -> str:
    """One of Ray's errors on one line. Of a traceback inside it, only the last line is kept."""
    text = str(error).strip()
    return text.splitlines()[-1] if "Traceback" in text else " ".join(text.split())


@contextlib.contextmanager
def _patched(started: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """Have Ray start only the processes that tasks need, and add those to `started`."""
    from ray._private import node, ray_constants, services, utils

    real_start = services.start_ray_process

    def start_process(command: list[str], kind: str, *more: Any, **options: Any) -> Any:
        flags = _WITHOUT_AGENTS if kind == ray_constants.PROCESS_TYPE_RAYLET else ()
        info = real_start([*command, *flags], kind, *more, **options)
        info.process.terminate = info.process.kill  # It has nothing to save, yet takes a second.
        started.append(info.process)
        return info

    with (
        # Without this, Ray swaps a loopback address that it is given for the machine's own.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Under `uv run`, Ray would upload the working folder.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        mock.patch.multiple(node.Node, **dict.fromkeys(_NOT_STARTED, mock.DEFAULT)),
        mock.patch.object(services, "start_ray_process", start_process),
        # This would import a web server, only to choose a flag for an agent.
        mock.patch.object(utils, "get_dashboard_dependency_error"),
    ):
        yield


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Give this Ray a token of its own, or it would write one to ~/.ray."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # Ray caches the token, and the program may use another Ray before or after this one.
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    try:
        with _environment({"RAY_AUTH_TOKEN": secrets.token_hex()}):
            yield
    finally:
        tokens.reset_cache()


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for a while, where None unsets one.

    `mock.patch.dict` would empty the whole environment for a moment, under other threads.
    """

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def _temporary(base: str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ray-", dir=base, ignore_cleanup_errors=True)


def _shut_down(started: list[subprocess.Popen[bytes]]) -> None:
    """`ray.shutdown` alone leaves workers running for a while, and misses a half-started Ray."""
    import ray

    workers = []
    for process in started:
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers += psutil.Process(process.pid).children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for each in (*started, *workers):
            with contextlib.suppress(psutil.Error):
                each.kill()
        for process in started:
            process.wait()
