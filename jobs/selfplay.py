"""Learn small-board Gomoku by self-play: python -m jobs.selfplay --out DIR.

Ray actors play with the newest network and add their games to DIR/games. This process learns from
a window of those. It runs alone or through `ray job submit`. Started again, it goes on from DIR.
"""

import argparse
import copy
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import loader
from jobs.training.arguments import count, positive
from jobs.training.launch import is_spare_rank, lasting_folder
from jobs.training.matches import fixed_opponent, match, searching
from jobs.training.policy import load_checkpoint, save_checkpoint
from jobs.training.search import Game, Network, advance
from loader.cli import report_errors
from loader.conversion.cluster import ray_runner
from loader.errors import PrunedError

CHECKPOINT = "selfplay.pt"
GAMES_AT_ONCE = 64  # for each actor, so that the network sees whole batches
BATCH_SIZE = 128
HOLDOUT = 0.1  # the share of the games that is never trained on
FEWEST_WINDOWS = 2  # that --keep takes: players add games while an epoch reads its window
POINTS = 6  # of the curve, evenly spread over the run, after the one before any training


class Player:
    def play(self, out: Path, size: int, simulations: int, at_once: int) -> None:
        torch.set_num_threads(1)
        network, random = Network(), np.random.default_rng()
        games = [Game() for _ in range(at_once)]
        writer = loader.Writer(out / "games", "gomoku", size, flush_seconds=2, holdout=HOLDOUT)
        with writer:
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
    return ((policy + error) * batch.weight).mean()


def train_epoch(network: Network, optimizer: torch.optim.Optimizer, feed: loader.Feed) -> float:
    """Returns the mean loss of its steps."""
    losses = []
    for batch in feed:
        optimizer.zero_grad()
        loss = loss_of(network, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return float(np.mean(losses))


@torch.inference_mode()
def validation_loss(network: Network, games: Path, window: int, commit: int) -> float | None:
    """On held-out games about as old as those in the training window. None if there are none."""
    feed = loader.Feed(
        games,
        BATCH_SIZE,
        split="val",
        window=math.ceil(window * HOLDOUT / (1 - HOLDOUT)),
        commit=commit,
        legal=True,
        channels_last=True,
        world_size=1,
    )
    if not feed.num_positions:
        return None
    total = sum(float(loss_of(network, batch) * len(batch.move)) for batch in feed)
    return total / feed.num_positions


def describe(point: dict[str, Any], match_games: int) -> str:
    """A point of the curve as one line."""
    loss, val_loss = (
        "none" if point[name] is None else f"{point[name]:.3f}" for name in ("loss", "val_loss")
    )
    return (
        f"{point['seconds']:5.0f} s  {point['positions']:,} positions  "
        f"loss {loss}  val loss {val_loss}  "
        f"beats the fixed opponent in {point['opponent_wins']} "
        f"and its untrained self in {point['wins']} of {match_games} games"
    )


class Trainer:
    """The network, the feed that it learns from, and the curve of how well it does."""

    def __init__(self, options: argparse.Namespace, out: Path) -> None:
        self.options, self.out, self.games = options, out, out / "games"
        torch.manual_seed(0)
        self.network = Network()
        self.untrained = copy.deepcopy(self.network)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 0.002)
        self.feed = loader.Feed(
            self.games,
            BATCH_SIZE,
            window=options.window,
            reuse=8,
            augment=True,
            legal=True,
            channels_last=True,
            world_size=1,
        )
        self.started = time.monotonic()
        self.curve: list[dict[str, Any]] = []

    @property
    def seconds(self) -> float:
        """How long the run has lasted, over all its starts."""
        return time.monotonic() - self.started

    def resume(self) -> None:
        saved = load_checkpoint(self.out, CHECKPOINT)
        self.network.load_state_dict(saved["network"])
        self.optimizer.load_state_dict(saved["optimizer"])
        try:
            self.feed.load_state_dict(saved["feed"])
        except PrunedError:
            print("The checkpoint's games have been pruned, so the feed starts anew.", flush=True)
        self.started, self.curve = time.monotonic() - saved["seconds"], saved["curve"]
        print(f"Going on from commit {self.feed.commit:,}, after {self.seconds:.0f} s.", flush=True)

    def save(self) -> None:
        content = {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "feed": self.feed.state_dict(),
            "seconds": self.seconds,
            "curve": self.curve,
        }
        save_checkpoint(self.out, content, CHECKPOINT)
        (self.out / "curve.json").write_text(json.dumps(self.curve, indent=2) + "\n")

    def add_point(self, loss: float | None) -> None:
        """Measure the network as it is now. `loss` is the last epoch's, if there was one."""
        options, commit = self.options, self.feed.commit
        player = searching(self.network, options.simulations)
        untrained = searching(self.untrained, options.simulations)
        point = {
            "seconds": self.seconds,
            # Unlike the dataset's length, this also counts the positions that were pruned.
            "positions": loader.Dataset(self.games, commit=commit).indices.stop,
            "loss": loss,
            "val_loss": validation_loss(self.network, self.games, options.window, commit),
            "opponent_wins": match(player, fixed_opponent, options.match_games, options.size),
            "wins": match(player, untrained, options.match_games, options.size),
        }
        self.curve.append(point)
        print(describe(point, options.match_games), flush=True)


def learn(options: argparse.Namespace, out: Path) -> None:
    import ray

    loader.Writer(out / "games", "gomoku", options.size).close()  # It refuses another board size.
    trainer = Trainer(options, out)
    if (out / CHECKPOINT).exists():
        trainer.resume()
    trainer.save()  # The players read their network from the checkpoint.

    actor: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(Player)
    players = [actor.remote() for _ in range(options.actors)]
    # Games that are played side by side end together, which would hold up short epochs.
    at_once = min(GAMES_AT_ONCE, math.ceil(options.wait_for / 10))
    playing = [
        player.play.remote(out, options.size, options.simulations, at_once) for player in players
    ]
    if not trainer.curve:
        trainer.add_point(loss=None)
        trainer.save()

    period = 60 * options.minutes / POINTS
    while trainer.curve[-1]["seconds"] < 60 * options.minutes:
        ray.get(ray.wait(playing, timeout=0)[0])  # An actor's error is raised here.
        try:
            trainer.feed.refresh(wait_for=options.wait_for, timeout=30)
        except TimeoutError:
            continue
        loss = train_epoch(trainer.network, trainer.optimizer, trainer.feed)
        if trainer.seconds // period > trainer.curve[-1]["seconds"] // period:
            trainer.add_point(loss)
        trainer.save()
        if options.keep:
            loader.prune(out / "games", options.keep)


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
    add("--window", type=count, default=20_000, help="positions to learn from (default: 20000)")
    add(
        "--keep",
        type=count,
        metavar="N",
        help="delete all but the newest N positions, for good (default: keep every game)",
    )
    options = parser.parse_args()
    if options.keep and options.keep < FEWEST_WINDOWS * options.window:
        raise loader.UsageError(
            f"Keeping {options.keep:,} positions is too few for a window of {options.window:,}. "
            f"Give --keep {FEWEST_WINDOWS * options.window} or more, or leave it out."
        )
    if not is_spare_rank():
        out = lasting_folder(options.out)
        if options.keep:
            print(f"Keeping the newest {options.keep:,} positions, deleting the rest.", flush=True)
        else:
            print("Keeping every game. Give --keep N to delete old ones.", flush=True)
        torch.set_num_threads(1)  # The other cores are the actors'.
        with ray_runner(options.actors):
            learn(options, out)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
