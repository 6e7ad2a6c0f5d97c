"""Residual policy networks, and their checkpoints."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import loader

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_VERSION = 1


def _convolution(inputs: int, outputs: int) -> nn.Module:
    # Unlike batch norm, this leaves a sample's scores independent of its batch and the world size.
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(1, outputs))


class _Tower(nn.Module):
    def __init__(self, inputs: int, blocks: int, channels: int) -> None:
        super().__init__()
        self.stem = _convolution(inputs, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _convolution(channels, channels), nn.ReLU(), _convolution(channels, channels)
            )
            for _ in range(blocks)
        )

    def features(self, planes: Tensor) -> Tensor:
        features = self.stem(planes).relu()
        for block in self.blocks:
            features = (features + block(features)).relu()
        return features


class Policy(_Tower):
    """(B, 17, N, N) → a score for each empty cell, and for a pass if the game has one."""

    def __init__(self, blocks: int, channels: int, passes: bool) -> None:
        super().__init__(17, blocks, channels)
        self.cells = nn.Conv2d(channels, 1, 1)
        self.passing = nn.Linear(channels, 1) if passes else None

    def forward(self, planes: Tensor) -> Tensor:
        features = self.features(planes)
        scores = [self.cells(features).flatten(1)]
        if self.passing:
            scores.append(self.passing(features.mean((2, 3))))
        return only_empty_cells(torch.cat(scores, 1).float(), planes)


class AnyPolicy(_Tower):
    """(B, *shape) → a score for each of so many moves, whether it is legal or not."""

    def __init__(self, blocks: int, channels: int, shape: list[int], moves: int) -> None:
        # Inputs with no two axes of a board are the planes of one cell.
        *layers, height, width = shape if len(shape) >= 2 else [*shape, 1, 1]
        super().__init__(math.prod(layers), blocks, channels)
        self.planes = (math.prod(layers), height, width)
        self.moves = nn.Linear(channels * height * width, moves)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.features(inputs.reshape(len(inputs), *self.planes))
        return self.moves(features.flatten(1)).float()


def policy_for(network: dict[str, Any]) -> Policy | AnyPolicy:
    """From a checkpoint's `network`."""
    return AnyPolicy(**network) if "moves" in network else Policy(**network)


def only_empty_cells(scores: Tensor, planes: Tensor) -> Tensor:
    occupied = (planes[:, 0] + planes[:, 1]).flatten(1) > 0
    padded = nn.functional.pad(occupied, (0, scores.shape[1] - occupied.shape[1]))
    return scores.masked_fill(padded, -torch.inf)


def cut_history(planes: Tensor, boards: Tensor) -> Tensor:
    """Keep only each sample's newest `boards` (B,), and the colour plane."""
    age = torch.arange(17, device=planes.device) // 2 % 8
    return planes * (age < boards[:, None])[:, :, None, None]


def save_checkpoint(folder: Path, content: dict[str, Any], name: str = CHECKPOINT) -> None:
    """Whenever this is killed, the folder holds the old checkpoint or the new."""
    partial = folder / f"{name}.partial"
    with partial.open("wb") as file:
        torch.save({"version": CHECKPOINT_VERSION, **content}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / name)


def load_checkpoint(folder: Path, name: str = CHECKPOINT) -> dict[str, Any]:
    file = folder / name
    if not file.is_file():
        raise loader.UsageError(f"{file} does not exist. Name the --out folder of jobs.train.")
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
        version = int(content["version"])
    except Exception as error:  # torch raises all kinds for a damaged file.
        raise loader.DataError(
            f"{file} is not a whole checkpoint. Restore or delete it."
        ) from error
    if version > CHECKPOINT_VERSION:
        raise loader.DataError(
            f"{file} has version {version}, and this release reads up to {CHECKPOINT_VERSION}. "
            "Upgrade board-loader."
        )
    return dict(content)
