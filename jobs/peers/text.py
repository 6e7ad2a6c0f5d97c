"""A plain `torch.utils.data.Dataset` over text.

It is given each row as a list of moves, which spares it the recovery of their order.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from jobs.peers import work

_NAMES = [f"{letter}{number}" for letter in "abcdefghijklmno" for number in range(1, 16)]
_CELLS = {name: cell for cell, name in enumerate(_NAMES)}


def write(rows: np.ndarray, folder: Path, compact: bool) -> None:
    lines = [
        "_".join(_NAMES[cell] for cell in row[:0:-1] if cell != work.NO_STONE)
        + f":{_NAMES[row[0]]}"
        for row in rows.tolist()
    ]
    (folder / "rows.txt").write_text("\n".join(lines))


class Rows(Dataset[np.ndarray]):
    def __init__(self, file: Path) -> None:
        self.lines = file.read_text().splitlines()
        self.width = 2 + max(line.count("_") for line in self.lines)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> np.ndarray:
        names = self.lines[index].replace(":", "_").strip("_").split("_")
        row = bytes(_CELLS[name] for name in reversed(names))
        return np.frombuffer(row.ljust(self.width, bytes([work.NO_STONE])), np.uint8)


def epoch(folder: Path, compact: bool, workers: int) -> Iterable[Tensor]:
    return work.batches(Rows(folder / "rows.txt"), False, workers)
