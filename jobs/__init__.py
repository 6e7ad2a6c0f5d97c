"""Short programs for `ray job submit` and `torchrun`. They run from a checkout.

There pip has checked neither Python's version nor the dependencies. Python runs this file before
any job, so both get a plain message here. It must itself run on older Pythons.
"""

import sys
from typing import Any

_BAD_USAGE = 2
_report_other = sys.excepthook


def _refuse(message: str) -> None:
    print("error:", message, file=sys.stderr)
    raise SystemExit(_BAD_USAGE)


def _report(kind: Any, error: BaseException, traceback: Any) -> None:
    missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    if isinstance(error, ImportError) and isinstance(missing, ModuleNotFoundError):
        _refuse(
            f"{missing.name} is not installed. Install it with pip; or, for a Ray job, add "
            "--runtime-env jobs/runtime-env.yaml to `ray job submit`, with it listed there."
        )
    _report_other(kind, error, traceback)


if sys.version_info < (3, 11):  # noqa: UP036
    _refuse(
        f"board-loader needs Python 3.11 or later, and this is {sys.version.split()[0]}. "
        "For a Ray job, start the cluster from an image with a newer one."
    )
sys.excepthook = _report
