"""The `board-loader` command. Each subcommand imports what is slow only when it runs."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import loader
from loader.cli import bench, convert, datasets, demo, show
from loader.errors import DataError, LoaderError, LoaderWarning, UsageError, printable

BAD_USAGE, BAD_DATA, STORAGE_FAULT, INTERRUPTED = 2, 3, 4, 130
# A job runs from an uploaded folder, where pip has not brought these along.
_DEPENDENCIES = ("numba", "numpy", "pyarrow", "ray", "torch", "tqdm", "urllib3", "webdataset")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="board-loader",
        description="Training data for board games, from text files to batches on your device.",
        epilog="Exit codes: 2 bad usage, 3 bad data, 4 a storage fault, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {loader.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    for module in (demo, convert, show, datasets, bench):
        module.register(command)
    options = vars(parser.parse_args(argv))
    run = options.pop("run")
    return report_errors(lambda: run(**options))


def report_errors(run: Callable[[], None]) -> int:
    """Run a command. Errors and warnings of ours become plain lines, and an exit code."""
    if threading.current_thread() is threading.main_thread():
        # Schedulers stop a job with SIGTERM, which deserves the same tidy end as Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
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
            if error.name not in _DEPENDENCIES:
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
        except BrokenPipeError:  # Such as `| head`. Python would complain again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            if not error.filename:
                raise
            _complain("error", f"{error.filename}: {error.strerror}. Check that path.")
            return STORAGE_FAULT
    return 0


def _complain(kind: str, message: object) -> None:
    for line in str(message).split("\n"):
        print(f"{kind}: {printable(line)}", file=sys.stderr)
