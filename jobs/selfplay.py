"""Learn small-board Gomoku by self-play: python -m jobs.selfplay --out DIR.

Ray actors play with the newest network and add their games to DIR/games. This process learns from
a window of those. It runs alone or through `ray job submit`. Started again, it goes on from DIR.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import loader
from jobs.training.arguments import count, positive
from jobs.training.launch import is_spare_rank, lasting_folder
from jobs.training.policy import load_checkpoint, save_checkpoint
from jobs.training.search import Game, Network, advance, match
from loader.cli import report_errors
from loader.conversion.cluster import ray_runner

CHECKPOINT = "selfplay.pt"
GAMES_AT_ONCE = 64  # for each actor, so that the network sees whole batches
MATCHES = 6  # against the untrained network, evenly spread over the run


class Player:
    def play(self, out: Path, size: int, simulations: int) -> None:
        torch.set_num_threads(1)
        network, random = Network(), np.random.default_rng()
        games = [Game() for _ in range(GAMES_AT_ONCE)]
        with loader.Writer(out / "games", "gomoku", size, flush_seconds=2) as writer:
            while True:
                network.load_state_dict(load_checkpoint(out, CHECKPOINT)["network"])
                advance(network, games, size, simulations, random, explore=True)
                for game in games:
                    if game.outcome is not None:
                        writer.add_game(
                            game.moves, game.outcome, policy=game.visits, value=game.values
                        )
                games = [game if game.outcome is None else Game() for game in games]


def loss_of(network: Network, batch: loader.Batch) -> torch.Tensor:
    scores, value = network(batch.inputs)
    policy = F.cross_entropy(scores.masked_fill(~batch.legal, -1e4), batch.policy, reduction="none")
    error = (value - (batch.outcome + batch.value) / 2).square()
    return ((policy + error) * batch.weight * batch.mask).mean()


def learn(options: argparse.Namespace, out: Path) -> None:
    import ray

    torch.manual_seed(0)
    network, untrained = Network(), Network()
    untrained.load_state_dict(network.state_dict())
    optimizer = torch.optim.AdamW(network.parameters(), 0.002)
    loader.Writer(out / "games", "gomoku", options.size).close()  # It refuses another board size.
    feed = loader.Feed(
        out / "games",
        128,
        window=20_000,
        reuse=8,
        augment=True,
        legal=True,
        channels_last=True,
        world_size=1,
    )
    parts: dict[str, Any] = {"network": network, "optimizer": optimizer, "feed": feed}
    started, curve = time.monotonic(), []
    if (out / CHECKPOINT).exists():
        saved = load_checkpoint(out, CHECKPOINT)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        started, curve = started - saved["seconds"], saved["curve"]
        print(f"Going on from commit {feed.commit:,}, after {saved['seconds']:.0f} s.", flush=True)

    def save() -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        save_checkpoint(
            out, state | {"seconds": time.monotonic() - started, "curve": curve}, CHECKPOINT
        )
        (out / "curve.json").write_text(json.dumps(curve, indent=2) + "\n")

    save()
    actor: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(Player)
    players = [actor.remote() for _ in range(options.actors)]
    playing = [player.play.remote(out, options.size, options.simulations) for player in players]
    while not curve or curve[-1]["seconds"] < 60 * options.minutes:
        ray.get(ray.wait(playing, timeout=0)[0])  # An actor's error is raised here.
        try:
            feed.refresh(wait_for=options.wait_for, timeout=30)
        except TimeoutError:
            continue
        losses = []
        for batch in feed:
            optimizer.zero_grad()
            loss = loss_of(network, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        seconds = time.monotonic() - started
        last_match = curve[-1]["seconds"] if curve else 0
        period = 60 * options.minutes / MATCHES
        if seconds // period > last_match // period:
            wins = match(network, untrained, options.match_games, options.size, options.simulations)
            positions = len(loader.Dataset(out / "games", commit=feed.commit))
            curve.append(
                {
                    "seconds": seconds,
                    "positions": positions,
                    "loss": float(np.mean(losses)),
                    "wins": wins,
                }
            )
            print(
                f"{seconds:5.0f} s  {positions:,} positions  loss {np.mean(losses):.3f}  "
                f"beats its untrained self in {wins} of {options.match_games} games",
                flush=True,
            )
        save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--minutes", type=positive, default=10, help="over all starts (default: 10)")
    add("--actors", type=count, default=1, help="default: 1")
    add("--size", type=int, choices=range(5, 20), default=9, metavar="N", help="default: 9")
    add("--simulations", type=count, default=32, help="for each move (default: 32)")
    add("--wait-for", type=count, default=1000, help="new positions for an epoch (default: 1000)")
    add("--match-games", type=count, default=100, help="default: 100")
    options = parser.parse_args()
    if not is_spare_rank():
        out = lasting_folder(options.out)
        torch.set_num_threads(1)  # The other cores are the actors'.
        with ray_runner(options.actors):
            learn(options, out)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
