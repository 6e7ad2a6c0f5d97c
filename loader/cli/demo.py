"""`board-loader demo`: the whole pipeline, on a synthetic corpus."""

import tempfile
import time
from pathlib import Path

import loader
from loader.cli.command import Command


def register(command: Command) -> None:
    purpose = "Generate a synthetic corpus, convert it on Ray, and feed an epoch."
    add = command("demo", purpose, run).add_argument
    add("--rows", type=int, default=200_000, metavar="N", help="its size (default: 200000)")
    add("--keep", type=Path, metavar="DIR", help="keep it, in DIR/divided and DIR/shards")


def run(rows: int, keep: Path | None) -> None:
    from loader.games import Gomoku
    from loader.synthetic import write_corpus
    from loader.tools.diagram import diagram

    with tempfile.TemporaryDirectory(prefix="board-loader-demo-") as scratch:
        divided, shards = ((keep or Path(scratch)) / name for name in ("divided", "shards"))
        print(f"Generating {rows:,} synthetic rows. A first run also compiles.", flush=True)
        write_corpus(divided, rows, shown=True)
        print(loader.convert(divided, shards, progress=True), flush=True)

        sample = next(iter(loader.Feed(shards, 1, encoding="boards")))
        game, move, history = Gomoku(15), int(sample.move), sample.inputs[0].numpy()
        label = game.move_name(move)
        print(f"\nA synthetic position. Black (X) is to play, and the label (*) is {label}.")
        print(diagram(history, game, {move: "*"}))

        feed = loader.Feed(shards, 1024, augment=True)
        shape = tuple(next(iter(feed)).inputs.shape)  # This also compiles, outside the timing.
        started = time.perf_counter()
        positions = sum(int(batch.mask.sum()) for batch in feed)
        rate = positions / (time.perf_counter() - started)
        print(
            f"\nFed an epoch of {positions:,} synthetic positions as {shape}: {rate:,.0f} a second."
        )
