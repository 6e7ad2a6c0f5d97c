"""Assembling batches on the CPU, with Numba kernels."""

import numpy as np
import torch

from loader.batch import Batch
from loader.encodings.encoding import Encoding
from loader.layouts import trails
from loader.positions import Positions, extra_columns


class HostAssembler:
    def __init__(self, encoder: Encoding) -> None:
        self._encoder, self._game = encoder, encoder.target.game

    def prepare(self, window: Positions) -> Positions:
        """Give the small columns their final values and dtypes, once for many batches."""
        moves = window["symmetry"].astype(np.int64) * self._game.num_moves + window["move"]
        return window.with_columns(
            move=self._game.move_maps.astype(np.int64).take(moves),
            to_play=window["to_play"].astype(np.int64),
            outcome=window["outcome"].astype(np.float32),
            has_outcome=window["has_outcome"],
            **{name: _widened(window[name]) for name in extra_columns(window)},
        )

    def assemble(self, samples: Positions) -> Batch:
        """`samples` is a slice of a prepared window."""
        columns, tensor = samples.columns, torch.from_numpy
        seen = trails(samples, self._game, columns["symmetry"])
        batch = Batch(
            inputs=self._encoder.on_host(seen, columns["to_play"]),
            move=tensor(columns["move"]),
            to_play=tensor(columns["to_play"]),
            outcome=tensor(columns["outcome"]),
            has_outcome=tensor(columns["has_outcome"]),
            mask=tensor(columns["mask"]),
            index=tensor(columns["index"]),
            extras={name: tensor(columns[name]) for name in extra_columns(samples)},
        )
        return self._encoder.complete(batch, tensor(seen))


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
