"""The commands that look after a growing dataset: prune and repair."""

from typing import TYPE_CHECKING

from loader.cli.common import Command
from loader.errors import printable
from loader.progress import size_text
from loader.storage import locate, require_writable

if TYPE_CHECKING:
    from loader.dataset.pruning import PrunePlan


def register(command: Command) -> None:
    add = command("prune", "Delete the oldest commits of a growing dataset.", prune).add_argument
    add("dataset", metavar="DATASET")
    add("--keep", type=int, required=True, metavar="N", help="at least so many positions of train")
    add("--dry-run", action="store_true", help="only say what would be deleted")

    purpose = "Mend a growing dataset that has lost its manifest or commits."
    add = command("repair", purpose, repair).add_argument
    add("dataset", metavar="DATASET")
    add("--accept-loss", action="store_true", help="go on even if some commits' games are gone")


def prune(dataset: str, keep: int, dry_run: bool) -> None:
    """Say what will be deleted, and then delete it."""
    from loader.dataset.pruning import plan_prune, prune_folder

    folder = require_writable(locate(dataset), "pruned")
    if dry_run:
        print(_describe(plan_prune(folder, keep), "Would delete"))
    else:
        prune_folder(folder, keep, lambda plan: print(_describe(plan, "Deleting"), flush=True))


def _describe(plan: "PrunePlan", verb: str) -> str:
    root, total = printable(plan.dataset.root), plan.dataset.split_sizes["train"]
    if not (oldest := plan.oldest):
        return f"Nothing to delete: {root} has {total:,} positions of train, and all are kept."
    what = []
    if len(oldest.builds) > len(oldest.appended):
        what.append("the first conversion")
    if oldest.appended:
        first, last = oldest.skipped_commit + 1, oldest.commit
        what.append(f"commit {last:,}" if first == last else f"commits {first:,} to {last:,}")
    sizes = " and ".join(f"{n:,} of {split}" for split, n in oldest.split_sizes.items())
    left = total - oldest.split_sizes["train"]
    return (
        f"{verb} {' and '.join(what)} of {root}, with {oldest.positions:,} positions ({sizes}) in "
        f"{size_text(oldest.bytes)}. That leaves {left:,} positions of train."
    )


def repair(dataset: str, accept_loss: bool) -> None:
    """Mend what is lost, say what was done, and then check the whole dataset."""
    from loader.cli.datasets import verify
    from loader.dataset.repair import repair as mend

    for step in mend(require_writable(locate(dataset), "repaired"), accept_loss):
        print(printable(step), flush=True)
    verify(dataset)
