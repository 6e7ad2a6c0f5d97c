"""`Feed`: a dataset's batches, for one process or for one rank of many."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader.batch import Batch
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.snapshot import Snapshot
from loader.encodings import find_encoding
from loader.encodings.base import DTYPES, Encoding, OutputSpec, checked_device
from loader.errors import UsageError, check_bool, check_choice, check_int, warn
from loader.feed import pipeline, ranks
from loader.feed.assembler import Assembler
from loader.feed.backends import choose_backend
from loader.feed.backends.base import Backend, default_threads
from loader.feed.blocks import BlockSource
from loader.feed.cursor import Cursor, Pass, pack_state, unpack_state
from loader.feed.order import Order
from loader.feed.pipeline import Sampling
from loader.feed.workers import SharedCursor, refuse_batching_twice
from loader.storage import TIMEOUT, PathLike, StoreOptions, locate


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
        backend: "numba" (the default on the CPU), "triton" (the default on CUDA) or "torch".
        threads: That encode for Numba. By default torch's own number, up to four.
        timeout: Seconds of silence from a server after which a read is tried again.
        retry_for: Seconds for which a server's outage is waited out. By default ten minutes.
        token: A bearer token for an http(s):// host. It is sent to no other host.
        resident: Read the whole split once, and keep it in the device's memory.
    """

    def __init__(
        self,
        path: PathLike,
        batch_size: int,
        *,
        split: str = "train",
        encoding: str | Encoding = "planes",
        history: int = HISTORY_LENGTH,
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
        retry_for: float | None = None,
        token: str | None = None,
        resident: bool = False,
    ) -> None:
        check_choice("dtype", dtype, DTYPES)
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._history = check_int("history", history, 1, HISTORY_LENGTH)
        self._seed = check_int("seed", seed)
        self._threads = None if threads is None else check_int("threads", threads, 1)
        self._shuffle, self._augment = (
            check_bool("shuffle", shuffle),
            check_bool("augment", augment),
        )
        self._drop_last = check_bool("drop_last", drop_last)
        self._resident = check_bool("resident", resident)
        self._explicit_rank = ranks.explicit_rank(rank, world_size)
        self._pickled_rank = (0, 1)
        self._unpickled_in = 0  # a process id

        snapshot = Snapshot.open(locate(path, StoreOptions(timeout, retry_for, token)))
        self._split, self._splits = snapshot.split(split), tuple(snapshot.split_sizes)
        self._encoding = find_encoding(encoding, snapshot.game)
        channels_last = check_bool("channels_last", channels_last)
        self._output = OutputSpec(snapshot.game, checked_device(device), dtype, channels_last)
        self._backend_type = choose_backend(backend, self._output.device)
        self._source: BlockSource | None = None
        self._cursor = SharedCursor(self._shuffle)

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
        refuse_batching_twice()
        if not get_worker_info():
            self._cursor.rewind()
            return Iteration(self._batches(None), self._cursor)
        if self._output.device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot make batches on {self._output.device}. Iterate the "
                "feed itself, which is faster, or make it with device='cpu'."
            )
        # A worker must take up a saved place now, even if it is never asked for a batch.
        return Iteration(self._batches(self._begin()), self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the symmetries. Setting the present epoch changes nothing."""
        self._cursor.set_epoch(check_int("epoch", epoch, 0, 2**63 - 1))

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
        return vars(self) | {"_pickled_rank": self._rank_and_world(), "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled_in=os.getpid())

    def _rank_and_world(self) -> tuple[int, int]:
        """Found on each use, since a feed may be made before its process group."""
        if get_worker_info() and self._unpickled_in == os.getpid():
            return self._pickled_rank
        return self._explicit_rank or ranks.detected_rank()

    @property
    def _global_batch(self) -> int:
        return self._batch_size * self.world_size

    @property
    def _end(self) -> int:
        """No step starts at this place or later."""
        return self.num_positions - (self._global_batch - 1 if self._drop_last else 0)

    def _steps(self, start: int, stride: int) -> range:
        """The first place of each step."""
        return range(start, self._end, self._global_batch * stride)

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

    def _block_source(self, sampling: Sampling) -> BlockSource:
        """Kept from epoch to epoch, with the backend's tables and recycled memory."""
        output = self._output.resolved()
        if self._source is None or self._source.backend.output != output:

            def first_batch(backend: Backend) -> Batch:
                one_step = dataclasses.replace(sampling, steps=sampling.steps[:1])
                (batch,) = pipeline.batches(BlockSource(self._split, backend), one_step, 1)
                return batch

            assembler = Assembler(self._encoding.bound(output), self._split.types)
            backend = self._backend_type(assembler, self._history).verified(first_batch)
            source = BlockSource(self._split, backend)
            if self._resident:
                source.make_resident()
            self._source = source
        return self._source

    def _batches(self, begun: Pass | None) -> Generator[Batch, None, None]:
        split, global_batch = self._split, self._global_batch
        this = begun or self._begin()
        steps, end = self._steps(this.start, this.stride), self._end
        if end <= 0:
            warn(f"drop_last leaves no step: {self!r} is less than one global batch.")
        if not steps:
            return
        order = Order(split.block_sizes, split.lanes, self._seed, this.epoch, self._shuffle)
        sampling = Sampling(order, steps, self._batch_size, *self._rank_and_world(), self._augment)
        threads = self._threads or default_threads()
        made = pipeline.batches(self._block_source(sampling), sampling, threads)
        try:
            for step in steps:
                batch = next(made)
                self._cursor.advance(this, step + steps.step, step + global_batch >= end)
                yield batch
        finally:
            made.close()


class Iteration(Iterator[Batch]):
    """The iterator that a feed hands out. Its two state methods are for torchdata alone.

    Without workers, a StatefulDataLoader loads its state only when it is iterated, so after the
    user's `set_epoch`. If that state is of a finished iteration, it starts a new one, which must
    be of the epoch that the user set.
    """

    def __init__(self, batches: Generator[Batch, None, None], cursor: Cursor) -> None:
        self._batches, self._cursor, self._exhausted = batches, cursor, False
        self._failure, self._process = "", 0

    def __next__(self) -> Batch:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():  # It would wait for ever for threads that it lacks.
            raise UsageError(
                "This iteration began in another process, whose threads a fork does not copy. "
                "Start a new one here: iterate the feed again."
            )
        if self._failure:  # Ending quietly would pass for the end of the epoch.
            raise UsageError(
                f"This iteration ended with {self._failure}. To go on from where it was, call "
                "feed.load_state_dict(feed.state_dict()) and iterate again."
            )
        try:
            return next(self._batches)
        except StopIteration:
            self._exhausted = True
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise

    def close(self) -> None:
        """End the threads now. Dropping the iterator does the same."""
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"exhausted": self._exhausted}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        if state["exhausted"]:
            self._cursor.undo_load()
        elif self._cursor.epoch_before_load > self._cursor.epoch:
            warn(
                "A StatefulDataLoader loads its state only when iterated, so this pass finishes "
                f"epoch {self._cursor.epoch}, though the feed was set to epoch "
                f"{self._cursor.epoch_before_load}. Go on from the epoch in which it was saved."
            )
