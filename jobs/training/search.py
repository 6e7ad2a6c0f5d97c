"""A small AlphaZero for Gomoku: a network, and a tree search that plays many games in step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

import loader
from jobs.training.lines import sensible_moves

_EXPLORATION = 1.5
_NOISE, _NOISE_SHARE = 0.15, 0.25  # Dirichlet noise at the root, in self-play
# So many first moves are random in self-play, or Black would soon win every game in the same way.
# In a match they are drawn by their visits. Later moves are the most visited.
_OPENING_MOVES = 6


class Network(nn.Module):
    """(B, 17, N, N) → scores (B, N·N), and values (B,) for the side to move."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.stem = nn.Conv2d(17, channels, 3, padding=1)
        self.layers = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(3))
        self.policy = nn.Conv2d(channels, 1, 1)
        self.value = nn.Sequential(
            nn.Linear(2 * channels, 32), nn.ReLU(), nn.Linear(32, 1), nn.Tanh()
        )

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        features = self.stem(planes).relu()
        for layer in self.layers:
            features = features + layer(features).relu()
        pooled = torch.cat([features.mean((2, 3)), features.amax((2, 3))], 1)
        return self.policy(features).flatten(1), self.value(pooled)[:, 0]


@dataclass
class Game:
    moves: list[int] = field(default_factory=list)
    visits: list[np.ndarray] = field(default_factory=list)  # (N·N,) before each move
    values: list[float] = field(default_factory=list)  # for the mover
    outcome: int | None = None  # for Black

    def play(self, move: int, size: int) -> None:
        self.moves.append(move)
        if (ended := result(self.moves, size)) is not None:
            self.outcome = ended if len(self.moves) % 2 else -ended


class Node:
    """A position. Its arrays are (N·N,), and values are for the side to move in it."""

    def __init__(self, prior: np.ndarray, value: float) -> None:
        self.prior, self.visits, self.total = prior, np.zeros_like(prior), np.zeros_like(prior)
        # An untried move is worth what the position is. An illegal one is never tried.
        self.mean = np.where(prior > 0, value, -np.inf)
        self.children: dict[int, Node] = {}
        self.count = 1

    def choose(self) -> int:
        bonus = _EXPLORATION * self.count**0.5 * self.prior / (1 + self.visits)
        return int((self.mean + bonus).argmax())

    def update(self, move: int, value: float) -> None:
        self.count += 1
        self.visits[move] += 1
        self.total[move] += value
        self.mean[move] = self.total[move] / self.visits[move]


def result(moves: list[int], size: int) -> int | None:
    """For the player of the last move: 1 for five in a row, 0 for a full board, else None."""
    own = set(moves[::-2])
    if len(own) >= 5 and _is_in_five(moves[-1], own, size):
        return 1
    return 0 if len(moves) == size * size else None


def _is_in_five(cell: int, own: set[int], size: int) -> bool:
    x, y = divmod(cell, size)
    for across, up in ((1, 0), (0, 1), (1, 1), (1, -1)):
        run = 1
        for sign in (1, -1):
            a, b = x + sign * across, y + sign * up
            while 0 <= b < size and a * size + b in own:
                a, b, run = a + sign * across, b + sign * up, run + 1
        if run >= 5:
            return True
    return False


@torch.inference_mode()
def evaluate(network: Network, games: list[list[int]], size: int) -> tuple[np.ndarray, list[float]]:
    """Each game's priors and value. A move that overlooks a five has no prior, so is never tried.

    Without that rule, so short a search does not find the blocks. Self-play then settles on games
    in which Black lays five in a row and White looks on, and there is nothing left to learn.
    """
    planes = loader.encode_moves(games, "gomoku", size, channels_last=True)
    scores, values = network(planes)
    stones = planes[:, :2].flatten(2).bool().numpy()  # the mover's, and the other side's
    allowed = torch.from_numpy(sensible_moves(stones[:, 0], stones[:, 1], size))
    priors = scores.masked_fill(~allowed, -torch.inf).softmax(1) + 1e-8 * allowed
    return priors.double().numpy(), values.tolist()


def search(
    network: Network,
    games: list[list[int]],
    size: int,
    simulations: int,
    noise: np.random.Generator | None,
) -> list[Node]:
    priors, values = evaluate(network, games, size)
    if noise:
        drawn = noise.gamma(_NOISE, size=priors.shape) * (priors > 0) + 1e-12 * priors
        priors += _NOISE_SHARE * (drawn / drawn.sum(1, keepdims=True) - priors)
    roots = list(map(Node, priors, values))
    for _ in range(simulations):
        leaves = []
        for game, root in zip(games, roots, strict=True):
            path = _descend(root)
            moves = game + [move for _, move in path]
            if (ended := result(moves, size)) is None:
                leaves.append((path, moves))
            else:
                _back_up(path, ended)
        if leaves:
            priors, values = evaluate(network, [moves for _, moves in leaves], size)
            for (path, _), prior, value in zip(leaves, priors, values, strict=True):
                parent, move = path[-1]
                parent.children[move] = Node(prior, value)
                _back_up(path, -value)
    return roots


def _descend(root: Node) -> list[tuple[Node, int]]:
    """Each node with its chosen move, down to a move that has no node yet."""
    path = []
    node: Node | None = root
    while node:
        move = node.choose()
        path.append((node, move))
        node = node.children.get(move)
    return path


def _back_up(path: list[tuple[Node, int]], value: float) -> None:
    for node, move in reversed(path):
        node.update(move, value)
        value = -value


def advance(
    network: Network,
    games: Sequence[Game],
    size: int,
    simulations: int,
    random: np.random.Generator,
    explore: bool,
) -> None:
    """Play one move in each game."""
    roots = search(
        network, [g.moves for g in games], size, simulations, random if explore else None
    )
    for game, root in zip(games, roots, strict=True):
        if explore and len(game.moves) < _OPENING_MOVES:
            move = random.choice(np.flatnonzero(root.prior))
        elif len(game.moves) < _OPENING_MOVES:
            move = random.choice(size * size, p=root.visits / simulations)
        else:
            move = (root.visits + root.prior).argmax()
        game.visits.append(root.visits)
        game.values.append(root.total.sum() / simulations)
        game.play(int(move), size)
