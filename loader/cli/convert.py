"""The commands that make a dataset: convert, and demo, which does so from a synthetic corpus."""

import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import loader
from loader.cli.common import Command
from loader.conversion.options import DEDUP, HOLDOUT_BY, MAX_BAD


def register(command: Command) -> None:
    purpose = "Generate a synthetic corpus, convert it on Ray, and feed an epoch."
    add = command("demo", purpose, demo).add_argument
    add("--rows", type=int, default=200_000, metavar="N", help="its size (default: 200000)")
    add("--keep", type=Path, metavar="DIR", help="keep it, in DIR/divided and DIR/shards")

    add = command(
        "convert", "Check, shuffle and store positions as a dataset.", convert
    ).add_argument
    add("source", nargs="+", metavar="SOURCE", help="folders, files, archives or datasets")
    add("dest", metavar="DEST", help="a new folder, or an s3:// or gs:// URL")
    add("--workers", type=int, metavar="N", help="tasks at once (default: one a core; 0: no Ray)")
    add("--seed", type=int, default=0, metavar="S", help="decides the stored order (default: 0)")
    add("--overwrite", action="store_true", help="replace a different dataset at DEST")
    add("--dedup", choices=DEDUP, default="none", help="drop duplicates (default: none)")
    add(
        "--holdout",
        type=float,
        metavar="F",
        help="the share for val; --append inherits it",
    )
    add("--holdout-by", choices=HOLDOUT_BY, help="position is for rows with no history")
    add(
        "--max-bad",
        type=float,
        default=MAX_BAD,
        metavar="F",
        help=f"fail if a larger share of rows is bad (default: {MAX_BAD}; 0 is strict)",
    )
    add("--game", metavar="NAME", help="keep only gomoku, go, othello, breakthrough or chess")
    add("--size", type=int, metavar="N", help="keep only this board size")
    add("--read-as", metavar="GAME", help="what the records are, whatever they claim")
    add("--where", metavar="EXPR", help='keep the positions for which it holds: "ply >= 10"')
    add("--extras", metavar="NAMES", help="also store these numbers: ply,gap=elo-opponent_elo")
    add("--columns", metavar="PAIRS", help="which of a table's columns is which: move=best_move")
    add("--partial", action="store_true", help="read compressed sources that are cut short")
    add("--no-estimate", action="store_true", help="go on even if a disk looks too small")
    add("--fraction", type=float, default=1.0, metavar="F", help="keep this share of the positions")
    add("--append", action="store_true", help="add to the dataset at DEST, as one commit")


def convert(**options: Any) -> None:
    # Imports and a listing make many objects that stay, and each full collection visits them all.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    print(loader.convert(**options, progress=True))


def demo(rows: int, keep: Path | None) -> None:
    from loader.cli.diagram import diagram
    from loader.games import Gomoku, rules_of
    from loader.synthetic import write_corpus

    with tempfile.TemporaryDirectory(prefix="board-loader-demo-") as scratch:
        divided, shards = ((keep or Path(scratch)) / name for name in ("divided", "shards"))
        print(f"Generating {rows:,} synthetic rows. A first run also compiles.", flush=True)
        write_corpus(divided, rows, shown=True)
        print(loader.convert(divided, shards, progress=True), flush=True)

        sample = next(iter(loader.Feed(shards, 1, encoding="boards", world_size=1)))
        game, move, history = Gomoku.describe(15), int(sample.move), sample.inputs[0].numpy()
        label = rules_of(game).move_name(move)
        print(f"\nA synthetic position. Black (X) is to play, and the label (*) is {label}.")
        print(diagram(history, game, {move: "*"}))

        feed = loader.Feed(shards, 1024, augment=True, world_size=1)
        shape = tuple(next(iter(feed)).inputs.shape)  # This also compiles, outside the timing.
        started = time.perf_counter()
        positions = sum(len(batch.move) for batch in feed)
        rate = positions / (time.perf_counter() - started)
        print(
            f"\nFed an epoch of {positions:,} synthetic positions as {shape}: {rate:,.0f} a second."
        )
