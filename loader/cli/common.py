"""What all commands and jobs share: how they are added, and how their errors reach the user."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from loader.errors import DataError, LoaderError, LoaderWarning, UsageError, printable

# command(name, purpose, run) adds a subcommand, whose options become the keywords of `run`.
Command = Callable[[str, str, Callable[..., None]], argparse.ArgumentParser]

# Exit codes
BAD_USAGE = 2
BAD_DATA = 3
STORAGE_FAULT = 4
INTERRUPTED = 130

# A Ray job runs from an uploaded folder, so pip may never have installed these on its node.
_DEPENDENCIES = (
    "backports botocore google numba numpy psutil pyarrow ray s3transfer torch tqdm urllib3 "
    "webdataset zlib_ng"
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote a file's name that the shell expanded.


def report_errors(run: Callable[[], None]) -> int:
    """Call `run`, print our errors and warnings without tracebacks, and return the exit code."""
    if threading.current_thread() is threading.main_thread():
        # Schedulers stop a job with SIGTERM, which deserves the same tidy end as Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Without this, Python takes 0.3 s at exit to collect Numba's and Ray's objects.
    atexit.register(gc.freeze)
    if hasattr(sys.stdout, "reconfigure"):  # Escape any character that the terminal cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
            if issubclass(category, LoaderWarning):
                _complain("warning", message)
            else:
                show_other(message, category, *where, **more)

        warnings.showwarning = show
        try:
            run()
            sys.stdout.flush()
        except LoaderError as error:
            _complain("error", error)
            if isinstance(error, UsageError):
                return BAD_USAGE
            return BAD_DATA if isinstance(error, DataError) else STORAGE_FAULT
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in _DEPENDENCIES.split():
                raise
            _complain(
                "error",
                f"{error.name} is not installed. Install it with pip; or, for a Ray job, add "
                "--runtime-env jobs/runtime-env.yaml to `ray job submit`, with it listed there.",
            )
            return BAD_USAGE
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return INTERRUPTED
        except BrokenPipeError:  # The reader has gone, as with `| head`.
            # Python flushes standard output again when it exits, so point that at the null device.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            if not error.filename:
                raise
            _complain("error", f"{printable(error.filename)}: {error.strerror}. Check that path.")
            return STORAGE_FAULT
    return 0


def _complain(kind: str, message: object) -> None:
    for line in str(message).split("\n"):
        print(f"{kind}: {printable(line)}", file=sys.stderr)
