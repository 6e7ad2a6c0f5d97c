"""The backend for the CPU: Numba kernels, which make whole batches on the feed's threads."""

import torch

from loader.batch import Batch
from loader.dataset.layouts import layout_of
from loader.dataset.table import Positions
from loader.feed.backends.base import Backend


class NumbaBackend(Backend):
    name = "numba"

    def threads(self, allowed: int) -> int:
        return allowed

    def prepare(self, gathered: Positions, start: int, stop: int) -> Batch:
        samples = gathered.slice(start, stop)
        history = layout_of(self.output.game).history_bits(samples, samples.scratch["symmetry"])
        inputs = self.encoding.on_host(history, samples["to_play"])
        arrays = self.assembler.dense(samples)
        columns = {name: torch.from_numpy(array) for name, array in arrays.items()}
        index = torch.from_numpy(samples.scratch["index"])
        mask = torch.from_numpy(samples.scratch["mask"])
        return self.assembler.batch(inputs, columns, index, mask, torch.from_numpy(history))

    def finish(self, prepared: Batch) -> Batch:
        return prepared
