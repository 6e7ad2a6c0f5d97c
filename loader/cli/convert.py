"""`board-loader convert`."""

from typing import Any

import loader
from loader.cli.command import Command
from loader.conversion.options import DEDUP, HOLDOUT_BY, MAX_BAD


def register(command: Command) -> None:
    add = command("convert", "Check, shuffle and store positions as a dataset.", run).add_argument
    add("source", nargs="+", metavar="SOURCE", help="folders, files or archives")
    add("dest", metavar="DEST", help="a new folder, or an s3:// or gs:// URL")
    add("--workers", type=int, metavar="N", help="tasks at once (default: one a core; 0: no Ray)")
    add("--seed", type=int, default=0, metavar="S", help="decides the stored order (default: 0)")
    add("--overwrite", action="store_true", help="replace a different dataset at DEST")
    add("--dedup", choices=DEDUP, default="none", help="drop duplicates (default: none)")
    add("--holdout", type=float, default=0.0, metavar="F", help="the share for a val split")
    add("--holdout-by", choices=HOLDOUT_BY, default="game", help="what stays whole (default: game)")
    add(
        "--max-bad",
        type=float,
        default=MAX_BAD,
        metavar="F",
        help=f"fail if a larger share of rows is bad (default: {MAX_BAD}; 0 is strict)",
    )
    add("--game", metavar="NAME", help="gomoku, go, othello or breakthrough, where there is doubt")
    add("--size", type=int, metavar="N", help="the board size, where there is doubt")


def run(**options: Any) -> None:
    print(loader.convert(**options, progress=True))
