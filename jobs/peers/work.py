"""The work that every peer must do after loading: a symmetry for each sample, then the planes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCH = 1024
BLOCK = 4096  # positions in a record of the compact variants
SIZE, CELLS = 15, 225
NO_STONE = CELLS

# A row is uint8: the label, then either 8 × 225 cells as int8 or the stones, newest first.
BOARDS_WIDTH = 1 + 8 * CELLS


def turned(planes: Tensor, symmetry: int) -> Tensor:
    planes = planes.transpose(-2, -1) if symmetry & 4 else planes
    return planes.flip([axis for axis, bit in ((-2, 1), (-1, 2)) if symmetry & bit])


_GRID = torch.arange(CELLS).view(SIZE, SIZE)
_MAPS = torch.stack([turned(_GRID, s).flatten().argsort() for s in range(8)])
_MAPS = torch.nn.functional.pad(_MAPS, (0, 1), value=NO_STONE)
_AGES = torch.arange(8, dtype=torch.uint8).view(1, 8, 1)


def encode(rows: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
    """float32 (B, 17, 15, 15) and int64 (B,), with Black to play."""
    batch = len(rows)
    planes = torch.empty(batch, 17, SIZE, SIZE)
    planes[:, 16] = 1
    # The batch is shuffled, so each eighth of it can take one symmetry, which is the cheapest way.
    symmetries = 8 if augment else 1
    symmetry = torch.arange(batch) * symmetries // batch
    if rows.shape[1] == BOARDS_WIDTH:
        boards = rows[:, 1:].view(torch.int8).view(batch, 8, SIZE, SIZE)
        parts = boards.split(symmetry.bincount().tolist())
        boards = torch.cat([turned(part, s) for s, part in enumerate(parts)])
        planes[:, :16] = torch.stack((boards == 1, boards == -1), 2).flatten(1, 2).view(torch.uint8)
    else:
        age = torch.arange(rows.shape[1] - 1)
        cells = _MAPS[symmetry[:, None], rows[:, 1:].long()] + (1 - age % 2) * (CELLS + 1)
        life = torch.zeros(batch, 2 * (CELLS + 1), dtype=torch.uint8)
        life.scatter_(1, cells, (age + 1).to(torch.uint8).expand(batch, -1))
        life = life.view(batch, 2, -1)[..., :CELLS].reshape(batch, 1, -1)
        stones = torch.gt(life, _AGES, out=life.new_empty(batch, 8, 2 * CELLS))
        planes[:, :16] = stones.view(batch, 16, SIZE, SIZE)
    return planes, _MAPS[symmetry, rows[:, 0].long()]


def records(rows: np.ndarray, compact: bool) -> list[np.ndarray]:
    return np.split(rows, range(BLOCK, len(rows), BLOCK)) if compact else list(rows)


def stacked(rows: list[Any]) -> Tensor:
    return torch.from_numpy(np.stack(rows))


def mixed(blocks: Iterable[np.ndarray], pool: int = 16) -> Iterator[Tensor]:
    """Batches drawn at random from `pool` blocks at a time."""
    blocks = iter(blocks)
    while held := [block for _, block in zip(range(pool), blocks, strict=False)]:
        rows = np.concatenate(held)
        yield from torch.from_numpy(rows[np.random.permutation(len(rows))]).split(BATCH)


def batches(dataset: Dataset[Any], compact: bool, workers: int, **options: Any) -> Iterable[Tensor]:
    if not isinstance(dataset, IterableDataset):
        options["shuffle"] = True
    if compact:
        blocks = DataLoader(dataset, batch_size=None, num_workers=workers, **options)
        return mixed(np.asarray(block) for block in blocks)
    return DataLoader(dataset, BATCH, num_workers=workers, collate_fn=stacked, **options)
