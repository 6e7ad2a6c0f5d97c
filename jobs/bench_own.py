"""A user's own games and targets, against the built-in ones: python -m jobs.bench_own.

The games are synthetic: random legal moves, with random policies and ownership.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import loader
from loader.bench.timing import Entry, time_in_turns
from loader.bench.workloads import Batches, epochs
from loader.dataset.snapshot import Snapshot
from loader.storage import locate

SIZE, GO_GAMES, BATCH = 19, 40, 1024
CONNECT_FOUR_GAMES = 3000
VISITED = 30  # moves in a policy
TARGETS = ("moves", "policy", "extras", "cell_extras")

Played = dict[str, Any]  # the arguments of `add_game`


def connect_four_games(count: int) -> Iterator[Played]:
    """Games of 21 moves, which is about what random play lasts. Nobody looks for a four."""
    chance = np.random.default_rng(0)
    for _ in range(count):
        moves = chance.permutation(np.arange(42) % 7)[:21].tolist()
        boards, board = [], np.zeros((6, 7), int)
        for turn, column in enumerate(moves):
            boards.append(board.copy())
            board[np.flatnonzero(board[:, column] == 0)[-1], column] = (-1) ** turn
        legal = [each[0] == 0 for each in boards]
        policy = chance.integers(1, 50, (len(moves), 7)) * legal
        yield {"moves": moves, "boards": boards, "legal": legal, "policy": policy, "outcome": 1}


def connect_four_rate(path: Path) -> float:
    """Positions a second, with flushes. The first games are not timed, since they compile."""
    spec = loader.GameSpec("four", (6, 7), 7, symmetries=lambda b, p: [(b[:, ::-1], p[::-1])])
    games = list(connect_four_games(CONNECT_FOUR_GAMES))
    write(path, spec, games[:10])
    started = time.perf_counter()
    write(path, spec, games)
    return sum(len(game["moves"]) for game in games) / (time.perf_counter() - started)


def go_games(size: int, visited: int) -> list[Played]:
    """Each has the arguments for a `GameSpec`, and the targets too. On 19×19 it has 252 moves."""
    chance, length = np.random.default_rng(0), int(0.7 * size**2)
    moves: list[list[int]] = [[] for _ in range(GO_GAMES)]
    boards, policies = [], []
    for _ in range(length):
        boards.append(loader.encode_moves(moves, "go", size, encoding="boards")[:, 0].numpy())
        legal = loader.legal_moves(moves, "go", size).numpy()
        scores = chance.random(legal.shape) * legal
        policies.append(scores * (scores >= np.sort(scores)[:, -visited, None]))
        for played, best in zip(moves, scores.argmax(1).tolist(), strict=True):
            played.append(best)
    return [
        {
            "moves": moves[number],
            "boards": np.array([each[number] for each in boards]),
            "policy": np.array([each[number] for each in policies]),
            "extras": {"komi": 7.5, "score": chance.normal(0, 9, length).astype(np.float32)},
            "cell_extras": {"ownership": chance.integers(-1, 2, (length, size, size), np.int8)},
        }
        for number in range(GO_GAMES)
    ]


def go_symmetries(board: np.ndarray, policy: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    cells = policy[:-1].reshape(board.shape)
    for turns, step in itertools.product(range(4), (1, -1)):
        turned = [np.rot90(each, turns)[::step] for each in (board, cells)]
        yield turned[0], np.append(turned[1], policy[-1])


def write(
    path: Path, game: Any, games: list[Played], size: int | None = None, unroll: int = 0
) -> None:
    with loader.Writer(path, game, size, unroll=unroll) as writer:
        for played in games:
            writer.add_game(**played)


def batches(path: Path) -> Batches:
    return epochs(loader.Feed(path, BATCH, augment=True, pad_last=True, world_size=1))


def batch_bytes(path: Path) -> int:
    """What a batch holds for one sample."""
    batch = loader.Dataset(path)[0]
    tensors = [*vars(batch).values(), *batch.extras.values()]
    return sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor))


def go_figures(folder: Path, positions: int) -> Iterator[str]:
    games = go_games(SIZE, VISITED)
    games *= max(positions // sum(len(game["moves"]) for game in games), 1)
    spec = loader.GameSpec("my-go", (SIZE, SIZE), SIZE**2 + 1, symmetries=go_symmetries)
    runs: dict[str, tuple[Any, tuple[str, ...], int]] = {
        "plain": ("go", ("moves",), 0),
        "described": (spec, ("moves", "boards"), 0),
        "targets": ("go", TARGETS, 1),
    }
    entries, threads = {}, min(torch.get_num_threads(), 4)
    for name, (game, given, unroll) in runs.items():
        write(
            folder / "run" / name,
            game,
            [{key: g[key] for key in given} for g in games],
            SIZE,
            unroll,
        )
        loader.convert(folder / "run" / name, folder / name, workers=0)
        entries[name] = Entry(partial(batches, folder / name), BATCH, threads)
    rate = {name: each.median for name, each in time_in_turns(entries, 1, 7, False).items()}
    size = {name: batch_bytes(folder / name) for name in runs}
    yield f"Our Go, 19×19: {rate['plain']:,.0f} positions/s of {size['plain']:,} bytes"
    yield f"Go by a GameSpec: {rate['described'] / rate['plain']:.2f} of that rate"
    yield (
        f"Go with policy, ownership, score, komi and unroll=1: {rate['targets']:,.0f} positions/s "
        f"of {size['targets']:,} bytes, which is "
        f"{rate['targets'] * size['targets'] / (rate['plain'] * size['plain']):.2f} of the bytes a "
        f"second. With {VISITED} moves a policy, a position is stored in "
        f"{stored_bytes(folder / 'targets'):,.0f} bytes"
    )


def stored_bytes(path: Path) -> float:
    stored = Snapshot.open(locate(path))
    return stored.bytes / stored.positions


def against_katago(file: Path, scratch: Path) -> str:
    """What a row of KataGo's .npz file takes, and one of ours that is like it."""
    with np.load(file) as arrays:
        policies, size = arrays["policyTargetsNCMove"][:, 0], arrays["valueTargetsNCHW"].shape[-1]
        unpacked = sum(arrays[name].nbytes for name in arrays)
    rows, visited = len(policies), round(np.count_nonzero(policies) / len(policies))
    games = [{key: game[key] for key in TARGETS} for game in go_games(size, visited)]
    write(scratch, "go", 10 * games, size, unroll=1)
    return (
        f"{rows:,} rows of KataGo's on {size}×{size}, with {visited} moves a policy: "
        f"{file.stat().st_size / rows:,.0f} bytes each, and {unpacked / rows:,.0f} unpacked. "
        f"Ours take {stored_bytes(scratch):,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", type=int, default=300_000, help="of Go (default: 300000)")
    parser.add_argument("--katago", type=Path, metavar="DIR", help="compare with its .npz files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="board-loader-bench-") as folder:
        rate = connect_four_rate(Path(folder, "four"))
        print(f"One writer of Connect Four: {rate:,.0f} positions/s", flush=True)
        print(*go_figures(Path(folder), options.positions), sep="\n")
        files = sorted(options.katago.rglob("*.npz")) if options.katago else []
        for number, file in enumerate(files):
            print(against_katago(file, Path(folder, f"like-{number}")))


if __name__ == "__main__":
    main()
