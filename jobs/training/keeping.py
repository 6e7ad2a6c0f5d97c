"""How many positions a self-play run keeps.

Pruning deletes games for good. So the choice is stored with the run, and a restart that leaves out
the flag never deletes more than the last start did.
"""

from pathlib import Path
from typing import Literal

import loader
from jobs.training.arguments import count

FILE = "keep.txt"
DEFAULT_WINDOWS = 5
FEWEST_WINDOWS = 2  # Players go on adding games while an epoch reads its window.

Keep = int | Literal["all"]


def count_or_all(text: str) -> Keep:
    return "all" if text == "all" else count(text)


def settle_keep(out: Path, given: Keep | None, window: int) -> Keep:
    """Decide what the run keeps, and store that. Call it before `out / "games"` is made."""
    keep = given or _without_the_flag(out, window)
    if keep != "all" and keep < FEWEST_WINDOWS * window:
        raise loader.UsageError(
            f"Keeping {keep:,} positions is too few for a window of {window:,}. "
            f"Give --keep {FEWEST_WINDOWS * window} or more, or --keep all."
        )
    partial = out / f"{FILE}.partial"  # A kill must not leave half a number.
    partial.write_text(f"{keep}\n")
    partial.replace(out / FILE)
    return keep


def _without_the_flag(out: Path, window: int) -> Keep:
    if (out / FILE).exists():
        try:
            return count_or_all((out / FILE).read_text().strip())
        except ValueError:
            raise loader.DataError(
                f"{out / FILE} holds neither a number of positions nor 'all'. Give --keep."
            ) from None
    if (out / "games").exists():
        return "all"  # Whoever made these games did not expect them to be deleted.
    return DEFAULT_WINDOWS * window
