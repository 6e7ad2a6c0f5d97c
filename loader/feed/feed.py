"""`Feed`: a dataset's batches, for one process or for one rank of many."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader.batch import Batch
from loader.encodings import find_encoding
from loader.encodings.encoding import Encoding, Target, checked_target
from loader.errors import LoaderWarning, UsageError, one_of, switch, whole_number
from loader.feed import pipeline, ranks
from loader.feed.cursor import Cursor, Pass
from loader.feed.iteration import Iteration
from loader.feed.order import Order
from loader.feed.state import pack_state, unpack_state
from loader.feed.windows import Sampling
from loader.positions import BOARDS
from loader.shards.manifest import read_manifest
from loader.shards.split import Split
from loader.storage import TIMEOUT, PathLike, locate

_MOST_THREADS = 4  # by default: memory is the limit by then, and each thread holds a batch


class Feed(IterableDataset[Batch]):
    """An iterable of `Batch` in which, over all ranks, each position comes once an epoch.

    docs/feed.md lists what it promises.

    Args:
        path: A dataset's folder or URL.
        batch_size: Samples a step on this rank.
        split: "train" or "val".
        encoding: What `inputs` holds, by name or as an object with options; see docs/encodings.md.
        history: How many boards to show, 1 to 8. The planes of older ones are zero.
        shuffle: If False, positions come in the order of their index.
        augment: Apply one of the game's symmetries to each sample, label included.
        seed: With the epoch, decides the order and the symmetries. Use one for all ranks.
        drop_last: Drop the last, partial step rather than pad it.
        device: Where the batches are made.
        dtype: Of the planes: float32, float16, bfloat16, uint8 or bool.
        rank, world_size: By default from torch.distributed, else from the launcher's environment.
        channels_last: Give the planes in that memory format.
        backend: "numba" (CPU only) or "torch". By default Numba wherever it can be used.
        threads: That encode for Numba. By default torch's own number, up to four.
        timeout: Seconds of silence from a server after which a read is tried again.
    """

    def __init__(
        self,
        path: PathLike,
        batch_size: int,
        *,
        split: str = "train",
        encoding: str | Encoding = "planes",
        history: int = BOARDS,
        shuffle: bool = True,
        augment: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        channels_last: bool = False,
        backend: str | None = None,
        threads: int | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        one_of("backend", backend, (None, "numba", "torch"))
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._history = whole_number("history", history, 1, BOARDS)
        self._seed = whole_number("seed", seed)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._shuffle, self._augment = switch("shuffle", shuffle), switch("augment", augment)
        self._drop_last = switch("drop_last", drop_last)
        self._told = ranks.told(rank, world_size)
        self._pickled_rank = (0, 1)
        self._unpickled_in = 0  # a process id

        root = locate(path, timeout)
        manifest = read_manifest(root)
        self._split, self._splits = Split(root, manifest, split), tuple(manifest.positions)
        self._encoding = find_encoding(encoding, self._split.game)
        self._target: Target = checked_target(self._split.game, device, dtype, channels_last)
        on_cpu = self._target.device.type == "cpu"
        if backend == "numba" and not on_cpu:
            raise UsageError(f"backend='numba' runs on the CPU only, not on {device}.")
        self._backend = backend or ("numba" if on_cpu else "torch")
        self._bound: Encoding | None = None
        self._cursor = Cursor(self._shuffle)

    @property
    def game(self) -> str:
        return self._split.game.name

    @property
    def board_size(self) -> int:
        return self._split.game.size

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample, such as (17, 15, 15)."""
        return self._encoding.shape(self._split.game)

    @property
    def num_moves(self) -> int:
        """`move` is below this."""
        return self._split.game.num_moves

    @property
    def num_positions(self) -> int:
        """In the split, over all ranks."""
        return self._split.positions

    @property
    def splits(self) -> tuple[str, ...]:
        """All that the dataset has."""
        return self._splits

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def rank(self) -> int:
        return self._rank_and_world()[0]

    @property
    def world_size(self) -> int:
        return self._rank_and_world()[1]

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        return len(self._steps(0, 1))

    def __repr__(self) -> str:
        return (
            f"<Feed of {self.num_positions:,} {self._split.game} positions from "
            f"{self._split.root} ({self._split.name}), {self._batch_size} a batch>"
        )

    def __iter__(self) -> Iterator[Batch]:
        """Start the epoch again; or, once after `load_state_dict`, go on from the saved place."""
        if not get_worker_info():
            self._cursor.rewind()
            return Iteration(self._batches(None), self._cursor)
        if self._target.device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot make batches on {self._target.device}. Iterate the "
                "feed itself, which is faster, or make it with device='cpu'."
            )
        # A worker must take up a saved place now, even if it is never asked for a batch.
        return Iteration(self._batches(self._begin()), self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the symmetries. Setting the present epoch changes nothing."""
        self._cursor.set_epoch(whole_number("epoch", epoch, 0, 2**63 - 1))

    def state_dict(self) -> dict[str, Any]:
        """A few JSON-safe values, equal on all ranks, that count the batches handed out so far."""
        place = min(self._cursor.known_place(), self.num_positions)
        return pack_state(self._identity(), self.epoch, place, self._worker())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state` at the next iteration, at any world size and batch size."""
        epoch, place = unpack_state(state, self._identity(), self.num_positions, self._worker())
        self._cursor.load(epoch, place, of_this_worker="worker" in state)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask.
        return vars(self) | {"_pickled_rank": self._rank_and_world(), "_bound": None}

    def _rank_and_world(self) -> tuple[int, int]:
        """Found on each use, since a feed may be made before its process group."""
        if get_worker_info() and self._unpickled_in == os.getpid():
            return self._pickled_rank
        return self._told or ranks.detected()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled_in=os.getpid())

    @property
    def _global_batch(self) -> int:
        return self._batch_size * self.world_size

    @property
    def _end(self) -> int:
        """No step starts at this place or later."""
        return self.num_positions - (self._global_batch - 1 if self._drop_last else 0)

    def _steps(self, start: int, workers: int) -> range:
        """The first place of each step."""
        return range(start, self._end, self._global_batch * workers)

    def _begin(self) -> Pass:
        return self._cursor.begin(self._global_batch, self._end)

    def _identity(self) -> dict[str, Any]:
        """All that the order depends on, besides the epoch."""
        return {
            "split": self._split.name,
            "dataset": self._split.fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
        }

    def _worker(self) -> list[int] | None:
        worker = get_worker_info()
        return [worker.id, worker.num_workers, self._global_batch] if worker else None

    def _bound_encoding(self) -> Encoding:
        """Kept from epoch to epoch, with its tables and its recycled memory."""
        target = self._target.resolved()
        if self._bound is None or self._bound.target != target:
            self._bound = self._encoding.bound(target)
        return self._bound

    def _batches(self, begun: Pass | None) -> Generator[Batch, None, None]:
        split, global_batch = self._split, self._global_batch
        this = begun or self._begin()
        steps, end = self._steps(this.start, this.workers), self._end
        if end <= 0:
            message = f"drop_last leaves no step: {self!r} is less than one global batch."
            warnings.warn(message, LoaderWarning, stacklevel=3)
        order = Order(split.block_sizes, split.lanes, self._seed, this.epoch, self._shuffle)
        history = min(self._history, self._encoding.boards)
        sampling = Sampling(self._batch_size, *self._rank_and_world(), self._augment, history)
        threads = self._threads or min(torch.get_num_threads(), _MOST_THREADS)
        encoder = self._bound_encoding()
        made = pipeline.batches(split, order, sampling, steps, encoder, self._backend, threads)
        try:
            for step in steps:
                batch = next(made)
                self._cursor.advance(this, step + steps.step, step + global_batch >= end)
                yield batch
        finally:
            made.close()
