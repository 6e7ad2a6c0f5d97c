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
        samples, assembler, tensor = gathered.slice(start, stop), self.assembler, torch.from_numpy
        history = layout_of(self.output.game).history_bits(samples, samples.scratch["symmetry"])
        inputs = self.encoding.on_host(history, samples["to_play"])
        columns = {name: tensor(array) for name, array in assembler.dense(samples).items()}
        index, mask = tensor(samples.scratch["index"]), tensor(samples.scratch["mask"])
        return assembler.batch(inputs, columns, index, mask, tensor(history))

    def finish(self, prepared: Batch) -> Batch:
        return prepared
