"""Running `python -m MODULE` in a fork of a process that has already imported what is slow.

A fresh process spends seconds on importing torch, Numba and Ray. A fork has its own arguments,
environment, folder, output and exit code, but its imports are done, with the environment that the
tests started in, and Python does not shut down in full. So a test that is about imports, signals,
start-up or exit needs a fresh process.
"""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent
TIMEOUT = 240
_IMPORTS = [
    __name__,
    "loader.cli",
    "loader.conversion.driver",
    "loader.writer.writer",
    "loader.feed.feed",
    "ray",
    "torch._dynamo",  # Every optimizer imports it.
    "torch.distributed.run",
]
_FIRST_ENVIRONMENT = dict(os.environ)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_IMPORTS)
_starting = threading.Lock()


def run(module, *arguments, cwd=None, env=None):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        with started(module, *arguments, cwd=cwd, env=env, outputs=outputs) as process:
            process.join(TIMEOUT)
            code = process.exitcode
        stdout, stderr = (file.read_bytes().decode() for file in outputs)
    if code is None:
        raise TimeoutError(f"{module} did not end. It said:\n{stdout}{stderr}")
    return subprocess.CompletedProcess([module, *arguments], code, stdout, stderr)


@contextlib.contextmanager
def started(module, *arguments, cwd=None, env=None, outputs=(os.devnull, os.devnull)):
    """Yields the `multiprocessing.Process`, and kills it afterwards if it still runs."""
    command = [module, *map(str, arguments)]
    environment = dict(os.environ if env is None else env)
    process = _context.Process(
        target=_main, args=(command, cwd or os.getcwd(), environment, outputs)
    )
    with _starting:
        _start_server()
        process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@functools.cache
def _start_server():
    """Whichever test needs it first must not pass on a folder or variable of its own."""
    with contextlib.chdir(ROOT), mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()


def _main(command, cwd, environment, outputs):
    gc.freeze()  # Or collecting garbage would copy all that the server has imported.
    for descriptor, file in enumerate(outputs, 1):
        with open(file, "wb") as stream:
            os.dup2(stream.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = command
    tempfile.tempdir = None  # TMPDIR may differ.
    multiprocessing.set_start_method(None, force=True)  # Or its own children would use a server.
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # A child of `multiprocessing` would skip them.
