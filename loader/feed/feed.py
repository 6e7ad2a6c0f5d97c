"""`Feed`: a dataset's batches, for one process or for one rank of many."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader.batch import Batch
from loader.dataset.schema import HISTORY_LENGTH, joined_types
from loader.encodings import AnyEncoding, find_encoding
from loader.encodings.base import DTYPES, OutputSpec, checked_device
from loader.errors import UsageError, check_bool, check_choice, check_int, check_positive, warn
from loader.feed import growth, pipeline, ranks
from loader.feed.assembler import Assembler
from loader.feed.backends import choose_backend
from loader.feed.backends.base import Backend, default_threads
from loader.feed.cursor import Place, Traversal
from loader.feed.iteration import Iteration
from loader.feed.parts import Parts, Scope, Window
from loader.feed.sampling import Sampling
from loader.feed.sources import AddedColumns, BlockSource, WindowSource
from loader.feed.state import pack_state, unpack_state
from loader.feed.workers import SharedCursor, refuse_wrong_wrappers
from loader.games import Game
from loader.storage import TIMEOUT, PathLike, StoreOptions

_SMALL_PART = 16 << 20  # bytes. An epoch may go through such a part many times, so it is kept.


class Feed(IterableDataset[Batch]):
    """An iterable of `Batch` in which, over all ranks, each position comes once an epoch.

    docs/feed.md lists what it promises.

    Args:
        path: A dataset's folder or URL or, for a mixture, a dict from several to their weights.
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
        legal: Add `batch.legal`.
        epoch_size: The samples of an epoch, over all ranks. Epochs go on through the data.
        window: Use only so many of the newest positions; or a function from all positions so far
            to that number. For a mixture, a dict from a part's path to either.
        reuse: An epoch has so many times the positions that `refresh` took in.
        commit: Open a growing dataset at this commit, and not at its newest.
    """

    def __init__(
        self,
        path: PathLike | Mapping[Any, float],
        batch_size: int,
        *,
        split: str = "train",
        encoding: AnyEncoding = "planes",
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
        legal: bool = False,
        epoch_size: int | None = None,
        window: Window | Mapping[Any, Window] | None = None,
        reuse: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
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
        self._legal = check_bool("legal", legal)
        self._explicit_rank = ranks.explicit_rank(rank, world_size)
        self._pickled_rank = (0, 1)
        self._unpickled_in = 0  # a process id

        self._device, self._dtype = checked_device(device), dtype
        self._channels_last = check_bool("channels_last", channels_last)
        self._backend_type = choose_backend(backend, self._device)
        self._split, self._encoding = split, encoding
        self._sources: list[BlockSource] = []

        store = StoreOptions(timeout, retry_for, token)
        self._parts = Parts(path, split, epoch_size, window, reuse, store)
        if game := self._parts.game:
            find_encoding(encoding, game)
        commits = self._parts.opened_commits()
        self._commits_agreed = commit is not None  # whether all ranks are known to have the same
        if commit is not None:
            commits = self._parts.given_commits(commit, commits)
        self._cursor = SharedCursor(self._shuffle, self._parts.first_scope(commits))
        self._ran_before = False  # whether a loaded state comes after a whole epoch
        self._loaded_older = self._seed_compared = False
        self._parts.quotas(self._cursor.scope)
        if ranks.group_size():
            self._agree_on_commits(or_refuse=False)
            self._compare_seeds()

    @property
    def game(self) -> str:
        return self._game.name

    @property
    def board_size(self) -> int:
        return self._game.size

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample, such as (17, 15, 15)."""
        return find_encoding(self._encoding, self._game).shape(self._game)

    @property
    def num_moves(self) -> int:
        """`move` is below this."""
        return self._game.num_moves

    @property
    def num_positions(self) -> int:
        """That an epoch draws on, over all ranks: in the split, its window, or all parts."""
        return sum(self._cursor.scope.sizes)

    @property
    def epoch_size(self) -> int:
        """The samples of this epoch, over all ranks."""
        return self._parts.epoch_size(self._cursor.scope)

    @property
    def commit(self) -> Any:
        """The one that this epoch draws on or, if several parts can grow, a dict of them."""
        return self._parts.shown_commits(self._cursor.scope)

    @property
    def splits(self) -> tuple[str, ...]:
        """All that the dataset has, or that every part has."""
        each = [part.snapshot.split_sizes if part.snapshot else {} for part in self._parts.parts]
        return tuple(name for name in each[0] if all(name in sizes for sizes in each))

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
        roots = ", ".join(str(part.root) for part in self._parts.parts)
        game = f"{self._parts.game} " if self._parts.game else ""
        return (
            f"<Feed of {self.num_positions:,} {game}positions from {roots} ({self._split}), "
            f"{self._batch_size} a batch>"
        )

    def __iter__(self) -> Iterator[Batch]:
        """Start the epoch again; or, once after `load_state_dict`, go on from the saved place."""
        refuse_wrong_wrappers(lambda: self.world_size)
        self._agree_on_commits(or_refuse=True)
        self._compare_seeds()
        if not get_worker_info():
            self._cursor.rewind()
            return Iteration(self._batches(None), self._cursor)
        if self._device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot make batches on {self._device}. Iterate the "
                "feed itself, which is faster, or make it with device='cpu'."
            )
        # A worker must take up a saved place now, even if it is never asked for a batch.
        begun = self._begin()
        if streams := self._parts.streams(begun.scope, begun.epoch, begun.origin.taken):
            taken = streams.taken_at(range(begun.start, begun.start + 1), self._global_batch)
            self._cursor.place = Place(begun.start, next(taken))
        return Iteration(self._batches(begun), self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the symmetries. Setting the present epoch changes nothing."""
        refuse_wrong_wrappers(lambda: self.world_size)  # Accelerate calls this before it iterates.
        if self._loaded_older and epoch != self.epoch:
            self._loaded_older = False
            warn(
                f"The dataset has grown since the state was saved, and {self!r} stays at that "
                "state's commit. To take in the rest, call feed.refresh() in place of set_epoch."
            )
        self._cursor.set_epoch(check_int("epoch", epoch, 0, 2**63 - 1))

    def refresh(
        self,
        wait_for: int = 0,
        timeout: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
    ) -> Any:
        """Start the next epoch on the newest commit, and return that as `commit` gives it.

        Call it on every rank. After a state from the middle of an epoch was loaded, it changes
        nothing, so that the next iteration finishes that epoch.

        Args:
            wait_for: First wait until there are so many new positions. To the first call, all are.
            timeout: Seconds after which that wait ends with an error.
            commit: Take this commit, at once, and not the newest.
        """
        wanted, parts = check_int("wait_for", wait_for), self._parts
        if timeout not in (None, 0):
            check_positive("timeout", timeout)
        scope, (saved, finished) = self._cursor.scope, self._cursor.progress()
        if saved and saved.total < self._end and (saved.total or scope.refreshed):
            return self.commit

        # Which commit the feed happened to open must not shape a run, or none could be replayed.
        is_first = not (scope.refreshed or finished or self._ran_before)
        seen = 0 if is_first else parts.positions(scope.commits)
        if commit is not None:
            commits = parts.given_commits(commit, scope.commits)
        else:
            together = self._has_group(or_refuse=True)
            commits = growth.wait_for_positions(
                parts, scope.commits, seen, wanted, timeout, together, shown=self.rank == 0
            )
        if is_first:
            self._cursor.start(
                self.epoch, dataclasses.replace(parts.first_scope(commits), refreshed=True)
            )
        else:
            fresh = max(parts.positions(commits) - seen, 0)
            self._cursor.start(self.epoch + 1, parts.next_scope(scope, self.epoch, commits, fresh))
        self._commits_agreed, self._loaded_older = True, False
        return self.commit

    def state_dict(self) -> dict[str, Any]:
        """A few JSON-safe values, equal on all ranks, that count the batches handed out so far."""
        place, scope = self._cursor.known_place(), self._cursor.scope
        return pack_state(self._parts, self._identity(), self.epoch, scope, place, self._worker())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state` at the next iteration, at any world size and batch size."""
        epoch, scope, place = unpack_state(state, self._parts, self._identity(), self._worker())
        self._loaded_older = sum(scope.commits) < sum(self._cursor.scope.commits)
        self._cursor.load(epoch, scope, place, of_this_worker="worker" in state)
        self._commits_agreed, self._ran_before = True, epoch > 0 or 0 < self._end <= place.total

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask.
        return vars(self) | {"_pickled_rank": self._rank_and_world(), "_sources": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled_in=os.getpid())

    def _rank_and_world(self) -> tuple[int, int]:
        """Found on each use, since a feed may be made before its process group."""
        if get_worker_info() and self._unpickled_in == os.getpid():
            return self._pickled_rank
        return self._explicit_rank or ranks.detected_rank()

    def _has_group(self, or_refuse: bool) -> bool:
        """Whether there are other ranks, with a process group through which to reach them."""
        world_size = self.world_size
        together = world_size > 1 and ranks.group_size() == world_size and not get_worker_info()
        if world_size > 1 and not together and or_refuse:
            raise UsageError(
                f"The {world_size} ranks could see different commits of a growing dataset. "
                "Initialise torch.distributed before making the feed, or give every rank the same "
                "commit=."
            )
        return together

    def _agree_on_commits(self, or_refuse: bool) -> None:
        parts = self._parts
        if self._commits_agreed or not (parts.can_grow or parts.follows):
            return
        if self._has_group(or_refuse and parts.can_grow):
            commits = growth.common_commits(self._cursor.scope.commits, together=True)
            self._cursor.start(self.epoch, parts.first_scope(commits))
            self._commits_agreed = True

    def _compare_seeds(self) -> None:
        if self._shuffle and not self._seed_compared and self._has_group(or_refuse=False):
            self._seed_compared = True
            data = self._parts.fingerprint(self._cursor.scope.commits)
            ranks.warn_of_another_seed(data, self._seed)

    @property
    def _game(self) -> Game:
        if not (game := self._parts.game):
            raise UsageError(
                f"{self._parts.parts[0].root} holds no dataset yet, so its game is not known. "
                "Call feed.refresh(wait_for=1) first."
            )
        return game

    @property
    def _global_batch(self) -> int:
        return self._batch_size * self.world_size

    @property
    def _end(self) -> int:
        """No step starts at this place or later."""
        return self.epoch_size - (self._global_batch - 1 if self._drop_last else 0)

    def _steps(self, start: int, stride: int) -> range:
        """The first place of each step."""
        return range(start, self._end, self._global_batch * stride)

    def _begin(self) -> Traversal:
        return self._cursor.begin(self._global_batch, self._end)

    def _identity(self) -> dict[str, Any]:
        """What the order depends on, besides the data and the epoch."""
        return {"split": self._split, "seed": self._seed, "shuffle": self._shuffle}

    def _worker(self) -> list[int] | None:
        worker = get_worker_info()
        return [worker.id, worker.num_workers, self._global_batch] if worker else None

    def _block_sources(self, scope: Scope, sampling: Sampling) -> list[BlockSource]:
        """Kept from epoch to epoch, with the backend's tables and whatever is held in memory."""
        game, parts = self._game, self._parts.parts
        splits = [s for part, at in zip(parts, scope.commits, strict=True) if (s := part.at(at))]
        numbers = range(len(parts)) if self._parts.is_mixture else [None]
        added = [AddedColumns(game, self._legal, number) for number in numbers]
        types = joined_types(a.types(split.types) for a, split in zip(added, splits, strict=True))
        output = OutputSpec(game, self._device, self._dtype, self._channels_last).resolved()

        def source(i: int, backend: Backend, resident: bool) -> BlockSource:
            split, earlier = splits[i], self._sources[i] if self._sources else None
            if parts[i].is_held(split.commit):
                return WindowSource(split, backend, added[i], scope.sizes[i], earlier)
            if earlier and earlier.backend is backend and earlier.split.commit == split.commit:
                return earlier
            made = BlockSource(split, backend, added[i])
            if resident or (sampling.streams and split.bytes <= _SMALL_PART):
                made.make_resident()
            return made

        def first_batch(backend: Backend) -> Batch:
            sources = [source(i, backend, False) for i in range(len(parts))]
            (batch,) = pipeline.batches(
                sources, dataclasses.replace(sampling, steps=sampling.steps[:1]), 1
            )
            return batch

        backend = self._sources[0].backend if self._sources else None
        if not backend or (backend.output, backend.assembler.types) != (output, types):
            self._sources = []
            assembler = Assembler(find_encoding(self._encoding, game).bound(output), types)
            backend = self._backend_type(assembler, self._history).verified(first_batch)
        self._sources = [source(i, backend, self._resident) for i in range(len(parts))]
        return self._sources

    def _batches(self, begun: Traversal | None) -> Generator[Batch, None, None]:
        this, global_batch = begun or self._begin(), self._global_batch
        steps, end = self._steps(this.start, this.stride), self._end
        if not all(this.scope.sizes):
            warn(f"{self!r} has no positions yet. Call feed.refresh(wait_for=N) to wait for some.")
        elif end <= 0 < self.epoch_size:
            warn(f"drop_last leaves no step: an epoch of {self!r} is less than one global batch.")
        if not steps:
            return
        rank, world_size = self._rank_and_world()
        if not (self._explicit_rank or (self._unpickled_in == os.getpid() and get_worker_info())):
            ranks.warn_of_a_missing_group(rank, world_size)

        streams = self._parts.streams(this.scope, this.epoch, this.origin.taken)
        order = (self._seed, this.epoch, self._shuffle, self._augment)
        sampling = Sampling(*order, steps, self._batch_size, rank, world_size, streams)
        threads = self._threads or default_threads()
        made = pipeline.batches(self._block_sources(this.scope, sampling), sampling, threads)
        later = range(steps.start + steps.step, self.epoch_size, steps.step)
        taken = streams.taken_at(later, global_batch) if streams else itertools.repeat(None)
        try:
            for count, step in enumerate(steps, 1):
                batch, place = next(made), Place(step + steps.step, next(taken))
                self._cursor.advance(this, place, count, step + global_batch >= end)
                yield batch
        finally:
            made.close()
