"""The backend for the CPU: Numba kernels, which make whole batches on the feed's threads.

Every call of a kernel gives up Python's lock, and the thread must then wait to get it back. So each
kernel is called once for a group of batches.
"""

import torch

from loader.batching.backends.base import Backend
from loader.batching.batch import Batch
from loader.encodings.planes import Planes
from loader.table.layouts import layout_of
from loader.table.positions import Positions

_GROUP_BYTES = 32 << 20  # of planes
_MOST_GROUP_SAMPLES = 8192


class NumbaBackend(Backend):
    name = "numba"

    def threads(self, allowed: int) -> int:
        return allowed

    def batches_in_group(self, size: int) -> int:
        samples = min(_GROUP_BYTES // self.input_bytes, _MOST_GROUP_SAMPLES)
        return max(samples // size, super().batches_in_group(size))

    def prepare(self, gathered: Positions, start: int, stop: int, size: int) -> list[Batch]:
        samples = gathered.slice(start, stop)
        assembler, symmetry = self.assembler, samples.scratch["symmetry"]
        history = layout_of(self.output.game).history_bits(
            samples, symmetry, assembler.turning.maps.cells
        )
        arrays = assembler.named(assembler.dense(samples))
        needed = assembler.needed(arrays)
        all_inputs = self.encoding.batches_on_host(history, samples["to_play"], needed, size)
        batches = []
        for number, inputs in enumerate(all_inputs):
            rows = slice(number * size, (number + 1) * size)
            columns = {name: torch.from_numpy(array[rows]) for name, array in arrays.items()}
            index = torch.from_numpy(samples.scratch["index"][rows])
            mask = torch.from_numpy(samples.scratch["mask"][rows])
            bits = None if isinstance(self.encoding, Planes) else torch.from_numpy(history[rows])
            batches.append(self.assembler.batch(inputs, columns, index, mask, bits))
        return batches

    def finish(self, prepared: list[Batch]) -> list[Batch]:
        return prepared
