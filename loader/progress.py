"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[float], object]


@contextlib.contextmanager
def stage(name: str, total: float, shown: bool) -> Iterator[Advance]:
    """Show the progress of one stage of work for the length of a `with` block.

    Args:
        name: The stage's label.
        total: The amount of work, in any unit.
        shown: If False, nothing is printed.

    Yields:
        A function to call with each amount of work that has just been done.
    """
    if not shown:
        yield lambda _amount: None
    elif sys.stderr.isatty():
        from tqdm import tqdm

        layout = "{desc:<10} {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
        with tqdm(desc=name, total=total, bar_format=layout, leave=False, miniters=0) as bar:
            yield bar.update
    else:
        started = printed = time.monotonic()
        done = 0.0

        def report() -> None:
            share = done / total if total else 1
            seconds = time.monotonic() - started
            with contextlib.suppress(OSError):  # A log reader that died must not end the work.
                print(f"{name}: {share:.0%} after {seconds:.1f} s", file=sys.stderr, flush=True)

        def advance(amount: float) -> None:
            nonlocal done, printed
            done += amount
            if time.monotonic() - printed >= _SECONDS_BETWEEN_LINES:
                printed = time.monotonic()
                report()

        yield advance
        report()


def size_text(size: float) -> str:
    """Format a number of bytes for people, such as "2.4 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} bytes" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
