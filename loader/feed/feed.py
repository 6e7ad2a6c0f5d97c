"""`Feed`: a dataset's batches, for one process or for one rank of many."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader.batch import Batch
from loader.dataset.schema import HISTORY_LENGTH
from loader.encodings import AnyEncoding
from loader.encodings.base import DTYPES, checked_device, checked_pad_to
from loader.errors import (
    PrunedError,
    UsageError,
    check_bool,
    check_choice,
    check_int,
    check_positive,
    warn,
)
from loader.feed import growth, pipeline, ranks
from loader.feed.added_columns import checked_legal
from loader.feed.advice import Advice
from loader.feed.backends import choose_backend
from loader.feed.backends.base import default_threads
from loader.feed.cursor import Cursor, positions_seen, refreshed_cursor
from loader.feed.epochs import EpochData, plan_epoch, with_own_options
from loader.feed.iteration import Iteration
from loader.feed.parts import Parts, Window
from loader.feed.sampling import Sampling, served_by_step
from loader.feed.source_cache import SourceCache
from loader.feed.state import MAX_EPOCH, pack_state, refuse_if_pruned, unpack_state
from loader.feed.workers import SharedCursor
from loader.feed.wrappers import refuse_wrong_wrappers
from loader.games import Game
from loader.storage import TIMEOUT, PathLike, StoreOptions

_TRIES_AGAINST_PRUNES = 5


class Feed(IterableDataset[Batch]):
    """An iterable of `Batch` in which, over all ranks, each position comes once an epoch.

    It reads, shuffles and encodes on threads of its own, so it needs no DataLoader. docs/feed.md
    lists what it promises.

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
        dtype: The planes' type: float32, float16, bfloat16, uint8 or bool.
        rank, world_size: By default from torch.distributed, else from the launcher's environment.
        channels_last: Give the planes in that memory format.
        backend: "numba" (the default on the CPU), "triton" (the default on CUDA) or "torch".
        threads: How many threads encode, with Numba. By default torch's own number, up to four.
        timeout: Seconds of silence from a server after which a read is tried again.
        retry_for: Seconds for which a server's outage is waited out. By default ten minutes.
        token: A bearer token for an http(s):// host. It is sent to no other host.
        resident: Read the whole split once, and keep it in the device's memory.
        legal: Add `batch.legal`. With "renju", that also rules out Black's forbidden points.
        epoch_size: The samples of an epoch, over all ranks. Epochs go on through the data.
        window: Use only so many of the newest positions; or a function from all positions so far
            to that number. For a mixture, a dict from a part's path to either.
        reuse: An epoch has so many times the positions that `refresh` took in.
        commit: Open a growing dataset at this commit, and not at its newest.
        pad_to: Lay each board at [0, 0] of a frame of so many cells each way, so that a mixture may
            have several sizes. Moves are numbered in the frame, and `extras["on_board"]` is added.
        sample_by: The name of an extra. A position comes as often as that says, on average, in each
            pass through the data. The data is then held in memory.

    Example:
        >>> feed = loader.Feed("data/shards", 64, augment=True)
        >>> for epoch in range(2):
        ...     feed.set_epoch(epoch)
        ...     for batch in feed:
        ...         pass  # Train on batch.inputs and batch.move.
        >>> batch.inputs.shape, batch.move.shape
        (torch.Size([64, 17, 15, 15]), torch.Size([64]))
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
        legal: bool | str = False,
        epoch_size: int | None = None,
        window: Window | Mapping[Any, Window] | None = None,
        reuse: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
        pad_to: int | None = None,
        sample_by: str | None = None,
    ) -> None:
        check_choice("dtype", dtype, DTYPES)
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._split = split
        self._seed = check_int("seed", seed)
        self._shuffle = check_bool("shuffle", shuffle)
        self._augment = check_bool("augment", augment)
        self._drop_last = check_bool("drop_last", drop_last)
        self._threads = None if threads is None else check_int("threads", threads, 1)
        device = checked_device(device)
        self._ranks = ranks.Ranks(rank, world_size, device)
        self._cache = SourceCache(
            encoding=encoding,
            history=check_int("history", history, 1, HISTORY_LENGTH),
            legal=checked_legal(legal),
            pad_to=None if pad_to is None else checked_pad_to(pad_to),
            device=device,
            dtype=dtype,
            channels_last=check_bool("channels_last", channels_last),
            resident=check_bool("resident", resident),
            backend_type=choose_backend(backend, device),
        )

        store = StoreOptions(timeout, retry_for, token)
        self._parts = Parts(path, split, epoch_size, window, reuse, sample_by, store)
        if self._parts.games():
            self._cache.output(self._parts)  # This refuses options that do not fit the game.
        commits = self._parts.opened_commits()
        if commit is not None:
            commits = self._parts.commits_from_argument(commit, commits)
        first = Cursor.first(plan_epoch(self._parts, commits), ranks_agree=commit is not None)
        self._cache.check(self._parts, first.data)
        self._cursor = SharedCursor(first)
        self._advice = Advice(self._cursor, self._parts, self._shuffle)
        self._seeds_compared = False
        if ranks.group_size():
            self._meet_other_ranks()
        self._advice.planned(self._data, ranks_are_apart=commit is not None and self.world_size > 1)

    @property
    def game(self) -> str:
        """The game's name, such as "gomoku"."""
        return self._game.name

    @property
    def board_size(self) -> int | None:
        """How many cells the board has along each side, or None if it is not square."""
        return self._game.board_size

    @property
    def board_shape(self) -> tuple[int, int]:
        """The board's (H, W). With `pad_to`, this and the other sizes are those of the frame."""
        return self._game.shape

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample's inputs, such as (17, 15, 15)."""
        self._require_dataset()
        return self._cache.input_shape(self._parts, self._data)

    @property
    def num_moves(self) -> int:
        """How many different moves the game has. `batch.move` is below this."""
        return self._game.num_moves

    @property
    def num_positions(self) -> int:
        """How many positions an epoch draws on: those of the split, its window, or all parts."""
        return sum(self._data.sizes)

    @property
    def epoch_size(self) -> int:
        """How many samples this epoch has, over all ranks."""
        return self._data.epoch_size

    @property
    def commit(self) -> Any:
        """The commit that this epoch draws on or, if several parts can grow, a dict by path."""
        return self._parts.commits_as_argument(self._data.commits)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits that the dataset has, or that every part has."""
        each = [part.snapshot.split_sizes if part.snapshot else {} for part in self._parts.parts]
        return tuple(name for name in each[0] if all(name in sizes for sizes in each))

    @property
    def batch_size(self) -> int:
        """How many samples a step has on this rank."""
        return self._batch_size

    @property
    def epoch(self) -> int:
        """The present epoch, counted from 0."""
        return self._cursor.get().epoch

    @property
    def rank(self) -> int:
        """Which of the ranks this process is, counted from 0."""
        return self._ranks.rank_and_size()[0]

    @property
    def world_size(self) -> int:
        """How many ranks share the data."""
        return self._ranks.rank_and_size()[1]

    def __len__(self) -> int:
        """How many steps a whole epoch has. It is the same on every rank."""
        return len(range(0, self._end(self._data), self._global_batch))

    def __repr__(self) -> str:
        roots = ", ".join(str(part.root) for part in self._parts.parts)
        games = " and ".join(map(str, self._parts.games()))
        what = f"{games} positions" if games else "positions"
        return (
            f"<Feed of {self.num_positions:,} {what} from {roots} ({self._split}), "
            f"{self._batch_size} a batch>"
        )

    def __iter__(self) -> Iterator[Batch]:
        """Start the epoch again; or, once after `load_state_dict`, go on from that state."""
        refuse_wrong_wrappers(lambda: self.world_size)
        if self._parts.can_grow and not self._cursor.get().ranks_agree:
            self._ranks.require_group()
        self._meet_other_ranks()
        if not get_worker_info():
            # Frameworks call iter() to see if they can, so only the first batch uses up a state.
            self._cursor.set(self._cursor.get().rewound())
            return Iteration(self._batches(None), self._cursor)
        if self._cache.device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot make batches on {self._cache.device}. Iterate the "
                "feed itself, which is faster, or make it with device='cpu'."
            )
        # A worker must use up a loaded state now, even if it is never asked for a batch.
        return Iteration(self._batches(self._begin()), self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the symmetries of the next iteration.

        Args:
            epoch: Counted from 0. Setting the present epoch changes nothing, so it keeps the place
                that `load_state_dict` gave.
        """
        refuse_wrong_wrappers(lambda: self.world_size)  # Accelerate calls this before it iterates.
        epoch, cursor = check_int("epoch", epoch, 0, MAX_EPOCH), self._cursor.get()
        self._advice.epoch_set(self, changed=epoch != cursor.epoch)
        if epoch != cursor.epoch:
            data = with_own_options(self._parts, cursor.data, cursor.epoch + 1)
            self._cursor.set(cursor.at_epoch(epoch, data))

    def refresh(
        self,
        wait_for: int = 0,
        timeout: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
        max_new: int | None = None,
    ) -> Any:
        """Start the next epoch on the newest commit. Call it on every rank.

        After a state from the middle of an epoch was loaded, it changes nothing, so that the next
        iteration finishes that epoch.

        Args:
            wait_for: First wait until there are so many new positions. To the first call, all are.
            timeout: Seconds after which that wait ends with an error.
            commit: Take this commit, at once, and not the newest.
            max_new: Count at most so many new positions towards `reuse`. Give the window's size,
                so that a trainer which starts late does not go through it many times over.

        Returns:
            The commit that the epoch draws on, as `feed.commit` gives it.
        """
        wanted = check_int("wait_for", wait_for)
        if timeout not in (None, 0):
            check_positive("timeout", timeout)
        most_new = None if max_new is None else check_int("max_new", max_new, 1)
        parts, cursor = self._parts, self._cursor.get()
        old = cursor.data
        if cursor.resumes and cursor.has_begun and cursor.samples_served < self._end(old):
            return self.commit

        if commit is None:
            self._ranks.require_group()
            refreshed = self._on_newest_commits(cursor, wanted, timeout, most_new)
        else:
            commits = parts.commits_from_argument(commit, old.commits)
            for number in parts.watched:
                parts.parts[number].look(for_commits=False)
            refreshed = self._on_commits(cursor, commits, most_new)
        self._cursor.set(refreshed)
        self._advice.planned(
            refreshed.data, ranks_are_apart=commit is not None and self.world_size > 1
        )
        self._advice.refreshed(refreshed.data)
        return self.commit

    def state_dict(self) -> dict[str, Any]:
        """Say how far the feed has got, counting the batches that it has handed out.

        Returns:
            A few JSON-safe values for `load_state_dict`. They are the same on all ranks.
        """
        return pack_state(self._cursor.get_exact(), self._identity(), self._worker())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved state, at any world size and batch size.

        Args:
            state: What `state_dict` returned, for a feed of the same data, split and seed. It
                may have had another `window`, `reuse`, `epoch_size`, `sample_by` or weights. An
                epoch that has begun then ends as it was planned, and this feed's values hold from
                the next.
        """
        epoch, data, served = unpack_state(state, self._parts, self._identity(), self._worker())
        before = self._cursor.get()
        finished = 0 < self._end(data) <= sum(served)
        loaded = before.at_state(epoch, data, served, finished)
        if not loaded.has_begun:
            loaded = loaded._replace(data=with_own_options(self._parts, data, epoch))
        if not finished:
            refuse_if_pruned(loaded.data, self._parts)
        self._cursor.load(loaded, of_this_worker="worker" in state)
        self._advice.state_loaded(before, loaded)

    @property
    def _game(self) -> Game:
        self._require_dataset()
        return self._cache.output(self._parts).game

    def _require_dataset(self) -> None:
        if not self._parts.games():
            raise UsageError(
                f"{self._parts.parts[0].root} holds no dataset yet, so its game is not known. "
                "Call feed.refresh(wait_for=1) first."
            )

    @property
    def _data(self) -> EpochData:
        return self._cursor.get().data

    @property
    def _global_batch(self) -> int:
        return self._batch_size * self.world_size

    def _end(self, data: EpochData) -> int:
        """Once so many samples have been served, the epoch has no step left."""
        return data.epoch_size - (self._global_batch - 1 if self._drop_last else 0)

    def _identity(self) -> dict[str, Any]:
        """What the order depends on, besides the data and the epoch."""
        return {"split": self._split, "seed": self._seed, "shuffle": self._shuffle}

    def _worker(self) -> list[int] | None:
        worker = get_worker_info()
        return [worker.id, worker.num_workers, self._global_batch] if worker else None

    def _meet_other_ranks(self) -> None:
        """Agree on the commits and compare the seeds, once there is a process group to do it in."""
        parts, cursor = self._parts, self._cursor.get()
        if not self._ranks.are_a_group():
            return
        if not cursor.ranks_agree:
            commits = growth.agree_at_start(parts, self._ranks, cursor.data.commits)
            self._cursor.set(cursor.on_agreed_data(cursor.epoch, plan_epoch(parts, commits)))
        if self._shuffle and not self._seeds_compared:
            self._seeds_compared = True
            ranks.warn_of_another_seed(self._data.fingerprint, self._seed)

    def _on_commits(self, cursor: Cursor, commits: list[int], most_new: int | None) -> Cursor:
        """The cursor of the next epoch, with its windows read, so that no prune can take them."""
        refreshed = refreshed_cursor(self._parts, cursor, commits, most_new)
        sampling = self._sampling(refreshed, stride=1)
        if sampling.steps and any(refreshed.data.in_memory):
            self._cache.sources(self._parts, refreshed.data, sampling)
        return refreshed

    def _on_newest_commits(
        self, cursor: Cursor, wanted: int, timeout: float | None, most_new: int | None
    ) -> Cursor:
        """`_on_commits` for the newest commits that all ranks see, and again if a prune wins."""
        for _ in range(_TRIES_AGAINST_PRUNES):
            commits = growth.wait_for_positions(
                self._parts,
                self._ranks,
                cursor.data.commits,
                seen=positions_seen(self._parts, cursor),
                wanted=wanted,
                timeout=timeout,
            )
            failure = None
            try:
                refreshed = self._on_commits(cursor, commits, most_new)
            except PrunedError as error:
                failure = error
            failures = self._ranks.from_every_rank(failure)
            if not any(failures):
                return refreshed
        raise next(filter(None, failures))

    def _sampling(self, cursor: Cursor, stride: int) -> Sampling:
        """The rest of the cursor's epoch, of which this process takes one step in `stride`."""
        data = cursor.data
        return Sampling(
            seed=self._seed,
            shuffle=self._shuffle,
            augment=self._augment,
            starts=data.starts(cursor.epoch),
            quotas=data.quotas,
            served=cursor.served,
            steps=range(cursor.samples_served, self._end(data), self._global_batch * stride),
            single_pass=data.single_pass,
            batch_size=self._batch_size,
            rank=self.rank,
            world_size=self.world_size,
        )

    def _begin(self) -> Cursor:
        cursor, resumed = self._cursor.begin(self._global_batch)
        has_steps = cursor.samples_served < self._end(cursor.data)
        self._advice.iteration_began(cursor, resumed, has_steps)
        return cursor

    def _batches(self, begun: Cursor | None) -> Generator[Batch, None, None]:
        """One iteration. It begins with its first batch, unless it has `begun` already."""
        begun = begun or self._begin()
        data, global_batch, end = begun.data, self._global_batch, self._end(begun.data)
        if not all(data.sizes):
            warn(f"{self!r} has no positions yet. Call feed.refresh(wait_for=N) to wait for some.")
        elif end <= 0 < data.epoch_size:
            warn(f"drop_last leaves no step: an epoch of {self!r} is less than one global batch.")
        worker = get_worker_info()
        stride = worker.num_workers if worker else 1  # Workers take the steps in turn.
        sampling = self._sampling(begun, stride)
        if not sampling.steps:
            return
        self._ranks.warn_of_a_missing_group()

        sources = self._cache.sources(self._parts, data, sampling)
        made = pipeline.batches(sources, sampling, self._threads or default_threads())
        every_step = served_by_step(data.quotas, begun.served, global_batch)
        before_next_step = itertools.islice(every_step, stride, None, stride)
        try:
            for count, step in enumerate(sampling.steps, 1):
                batch, finished = next(made), step + global_batch >= end
                if self._cursor.advance(begun, next(before_next_step), finished):
                    self._advice.step_served(begun.epoch, count, finished)
                yield batch
        finally:
            made.close()
