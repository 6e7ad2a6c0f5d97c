"""`Feed`: a dataset's batches, for one process or for one rank of many."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader.batching import ranks
from loader.batching.batch import Batch
from loader.batching.encoder import Encoder
from loader.batching.options import Options, checked_batch_size
from loader.encodings import AnyEncoding
from loader.errors import (
    PrunedError,
    UsageError,
    check_bool,
    check_int,
    check_positive,
)
from loader.feed import growth, wrappers
from loader.feed.advice import Advice
from loader.feed.agreement import Agreement, Loop
from loader.feed.iteration import Batches, Iteration, Sampler, hand_out
from loader.feed.parts import Parts, Paths, Token, Window
from loader.feed.pipeline import Pipeline
from loader.feed.sampling import Batching, Sampling, served_after
from loader.feed.saved_state import MAX_EPOCH, pack_state, unpack_state
from loader.feed.state import State, at_epoch, first_state, loop_start, refreshed, reopened, use_up
from loader.feed.workers import SharedState
from loader.games.spec import GameSpec, spec_of
from loader.storage import TIMEOUT, StoreOptions
from loader.table.schema import HISTORY_LENGTH

_TRIES_AGAINST_PRUNES = 5
_MOST_THREADS = 256  # Each holds a group of batches, of up to 32 MB.


class Feed(IterableDataset[Batch]):
    """An iterable of `Batch` in which, over all ranks, each position comes once an epoch.

    Each loop over it is the next epoch. It reads, shuffles and encodes on threads of its own, so it
    needs no DataLoader. docs/feed.md lists what it promises.

    Args:
        path: A dataset's folder or URL. For a mixture, a list of several, or a dict from several to
            their weights.
        batch_size: Samples a step on this rank.
        split: "train" or "val".
        encoding: What `inputs` holds, by name or as an object with options; see docs/games.md.
        history: How many boards to show, 1 to 8. The planes of older ones are zero.
        shuffle: If False, positions come in the order of their index.
        augment: Apply one of the game's symmetries to each sample, label included.
        seed: With the epoch, decides the order and the symmetries. Use one for all ranks.
        drop_last: Drop an epoch's last step if it is short.
        pad_last: Fill that step up with repeats, whose `mask` is False and whose `weight` is 0.
        device: Where the batches are made.
        dtype: The planes' type: float32, float16, bfloat16, uint8 or bool.
        rank, world_size: By default from torch.distributed, else from WORLD_SIZE and RANK.
        channels_last: Give the planes in that memory format.
        backend: "numba" (the default on the CPU), "triton" (the default on CUDA) or "torch".
        threads: How many threads encode, with Numba. By default torch's own number, up to four.
        timeout: Seconds of silence from a server after which a read is tried again.
        retry_for: Seconds for which a server's outage is waited out. By default ten minutes.
        token: A bearer token for one https:// host. For a mixture on several, a dict by path.
        resident: Read the whole split once, and keep it in the device's memory.
        legal: Add `batch.legal`. With "renju", that also rules out Black's forbidden points.
        epoch_size: The samples of an epoch, over all ranks. Epochs go on through the data.
        window: Use only so many of the newest positions; or a function from all positions so far
            to that number. For a mixture, a dict from a part's path to either.
        reuse: An epoch has so many times the positions that `refresh` took in.
        commit: Open a growing dataset at this commit, and not at its newest.
        pad_to: Lay each board at [0, 0] of a frame of so many cells each way, so that a mixture may
            have several sizes. Moves are numbered in the frame, and `extras["on_board"]` is added.
        sample_by: The name of an extra. Each position comes in proportion to it. The data is then
            held in memory.

    Example:
        >>> feed = loader.Feed("data/shards", 64, augment=True)
        >>> for epoch in range(2):
        ...     for batch in feed:
        ...         pass  # Train on batch.inputs and batch.move.
        >>> feed.epoch, batch.inputs.shape[1:]
        (1, torch.Size([17, 15, 15]))
    """

    batch_sampler = None  # Lightning reads it of anything that has a `sampler`.

    def __init__(
        self,
        path: Paths,
        batch_size: int,
        *,
        split: str = "train",
        encoding: AnyEncoding = "planes",
        history: int = HISTORY_LENGTH,
        shuffle: bool = True,
        augment: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        pad_last: bool = False,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        channels_last: bool = False,
        backend: str | None = None,
        threads: int | None = None,
        timeout: float = TIMEOUT,
        retry_for: float | None = None,
        token: Token = None,
        resident: bool = False,
        legal: bool | str = False,
        epoch_size: int | None = None,
        window: Window | Mapping[Any, Window] | None = None,
        reuse: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
        pad_to: int | None = None,
        sample_by: str | None = None,
    ) -> None:
        self._batch_size = checked_batch_size(batch_size)
        self._split = split
        self._seed = check_int("seed", seed)
        self._shuffle = check_bool("shuffle", shuffle)
        self._drop_last = check_bool("drop_last", drop_last)
        self._pad_last = check_bool("pad_last", pad_last)
        if self._drop_last and self._pad_last:
            raise UsageError("drop_last and pad_last both keep every batch full. Give one of them.")
        threads = None if threads is None else check_int("threads", threads, 1, _MOST_THREADS)
        resident = check_bool("resident", resident)
        options = Options(
            encoding=encoding,
            history=history,
            augment=augment,
            device=device,
            dtype=dtype,
            channels_last=channels_last,
            legal=legal,
            pad_to=pad_to,
            backend=backend,
        )
        self._ranks = ranks.Ranks(rank, world_size, options.device)

        store = StoreOptions(timeout, retry_for)
        self._parts = Parts(
            path, split, epoch_size, window, reuse, sample_by, commit is not None, store, token
        )
        self._pipeline = Pipeline(self._parts, options, resident, threads)
        if self._parts.games():
            self._pipeline.encoder()  # This refuses options that do not fit the game.
        commits = self._parts.opened_commits()
        if commit is not None:
            commits = self._parts.commits_from_argument(commit, commits)
        first = first_state(self._parts, commits)
        self._pipeline.types(first.draws)  # And this, parts whose columns cannot be joined.

        same_on_all_ranks = {"batch_size": self._batch_size, "shuffle": self._shuffle}
        is_random = self._shuffle or bool(sample_by)
        if is_random:
            same_on_all_ranks["seed"] = self._seed
        data = f"{self._parts.name_for_ranks()}/{split}"
        epochs_differ = is_random or not self._parts.has_whole_epochs
        self._agreement = Agreement(self._ranks, data, same_on_all_ranks, epochs_differ)
        self._shared = SharedState(first, self._agreement.worker_made_batch)
        self.sampler = Sampler(self._shared, self._parts)
        self._advice = Advice(self._parts)
        self._commits_are_agreed = commit is not None
        self._loaded_workers_own = False  # whether its next loop is from this very worker's state
        if ranks.group_size():
            self._agree_on_commits()
        ranks_are_apart = commit is not None and self.world_size > 1
        self._advice.planned(self._state, ranks_are_apart)

    @property
    def game(self) -> str:
        """The game's name, such as "gomoku"."""
        return self._encoder.game.name

    @property
    def spec(self) -> GameSpec | None:
        """The stored `GameSpec`, or None for a built-in game."""
        first, *others = self._encoder.games
        if others and not first.has_rules:
            raise UsageError("This mixture has several specs. Ask loader.Dataset(path).spec.")
        return spec_of(first)

    @property
    def board_size(self) -> int | None:
        """How many cells the board has along each side, or None if it is not square."""
        return self._encoder.game.board_size

    @property
    def board_shape(self) -> tuple[int, int]:
        """The board's (H, W). With `pad_to`, this and the other sizes are those of the frame."""
        return self._encoder.game.shape

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample's inputs, such as (17, 15, 15)."""
        encoder = self._encoder
        types = self._pipeline.types(self._state.draws)
        if encoder.encoding.needs and not types:
            raise UsageError(
                "The encoding needs extras, and there are no positions yet to show what those "
                "are like. Call feed.refresh(wait_for=1) first."
            )
        return encoder.input_shape(types)

    @property
    def num_moves(self) -> int:
        """How many different moves the game has. `batch.move` is below this."""
        return self._encoder.game.num_moves

    @property
    def num_positions(self) -> int:
        """How many positions an epoch draws on: those of the split, its window, or all parts."""
        return sum(len(draw.indices) for draw in self._state.draws)

    @property
    def epoch_size(self) -> int:
        """How many samples this epoch has, over all ranks."""
        return sum(self._state.quotas)

    @property
    def commit(self) -> Any:
        """The commit that this epoch draws on or, if several parts can grow, a dict by path.

        A web server's URL comes without its password and query. `commit=` takes it so too.
        """
        return self._parts.commits_as_argument(self._state.commits)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits that the dataset has, or that every part has."""
        each = [part.snapshot.split_sizes if part.snapshot else {} for part in self._parts.parts]
        return tuple(name for name in each[0] if all(name in sizes for sizes in each))

    @property
    def batch_size(self) -> int:
        """How many samples a full step has on this rank."""
        return self._batch_size

    @property
    def epoch(self) -> int:
        """The epoch that is being served or was last, from 0, or the one that was set or loaded."""
        return self._state.epoch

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
        return self._batching.steps(self.epoch_size)

    def __repr__(self) -> str:
        roots = ", ".join(str(part.root) for part in self._parts.parts)
        games = " and ".join(map(str, self._parts.games()))
        what = f"{games} positions" if games else "positions"
        return (
            f"<Feed of {self.num_positions:,} {what} from {roots} ({self._split}), "
            f"{self._batch_size} a batch>"
        )

    def __iter__(self) -> Iterator[Batch]:
        """Loop over the next epoch, or over the rest of a loaded state's.

        A loop uses up its epoch with its second batch, or with the epoch's last.
        """
        wrappers.refuse_wrong_wrappers()
        if self._parts.can_grow and not self._commits_are_agreed:
            self._ranks.require_group()
        self._agree_on_commits()
        iteration = Iteration(self._begin_loop, self._shared)
        if get_worker_info():
            if (device := self._pipeline.options.device).type != "cpu":
                raise UsageError(
                    f"A DataLoader worker cannot make batches on {device}. Iterate the feed "
                    "itself, which is faster, or make it with device='cpu'."
                )
            iteration.begin()  # Even if this worker is never asked for a batch.
        return iteration

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch, with its order and its symmetries.

        Args:
            epoch: Counted from 0. Setting the epoch of a loaded state keeps the place in it.
        """
        wrappers.refuse_wrong_wrappers()  # Accelerate calls this before it iterates.
        epoch, state = check_int("epoch", epoch, 0, MAX_EPOCH), self._shared.get()
        self._shared.set(at_epoch(state, self._parts, epoch), is_jump=epoch != state.epoch)

    def refresh(
        self,
        wait_for: int = 0,
        timeout: float | None = None,
        commit: int | Mapping[Any, int] | None = None,
        max_new: int | None = None,
    ) -> Any:
        """Start the next epoch on the newest commit. Call it on every rank.

        After a state from the middle of an epoch was loaded, it changes nothing, so that the next
        loop finishes that epoch.

        Args:
            wait_for: First wait until there are so many new positions. To the first call, all are.
            timeout: Seconds after which that wait ends with an error.
            commit: Take this commit, at once, and not the newest.
            max_new: Count at most so many new positions towards `reuse`. By default, those that
                are in the window.

        Returns:
            The commit that the epoch draws on, as `feed.commit` gives it.
        """
        wanted = check_int("wait_for", wait_for)
        if timeout not in (None, 0):
            check_positive("timeout", timeout)
        max_new = None if max_new is None else check_int("max_new", max_new, 1)
        parts, state = self._parts, self._shared.get()
        if state.loaded and state.has_begun and state.steps_left(self._batching):
            return self.commit

        if commit is None:
            self._ranks.require_group()
            state = self._on_newest_commits(state, wanted, timeout, max_new)
        else:
            commits = parts.commits_from_argument(commit, state.commits)
            for number in parts.watched:
                parts.parts[number].look(for_commits=False)
            state = self._on_commits(state, commits, max_new)
        self._shared.set(state)
        self._commits_are_agreed = True
        self._advice.planned(state, ranks_are_apart=commit is not None and self.world_size > 1)
        return self.commit

    def state_dict(self) -> dict[str, Any]:
        """Say how far the feed has got, counting the batches that it has handed out.

        Returns:
            A few JSON-safe values for `load_state_dict`. They are the same on all ranks.
        """
        return pack_state(self._shared.for_saving(), self._identity(), self._worker())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved state, at any world size and batch size.

        Args:
            state: What `state_dict` returned, for a feed of the same data, split and seed. It
                may have had another `window`, `reuse`, `epoch_size`, `sample_by` or weights. An
                epoch that has begun then ends as it was planned, and this feed's values hold from
                the next.
        """
        loaded = unpack_state(state, self._parts, self._identity(), self._worker(), self._batching)
        self._advice.state_loaded(self._shared.get(), loaded)
        self._loaded_workers_own = "worker" in state
        # One worker may have no step left while the others have some.
        self._shared.load(reopened(loaded) if self._loaded_workers_own else loaded)
        self._commits_are_agreed = True

    @property
    def _encoder(self) -> Encoder:
        if not self._parts.games():
            raise UsageError(
                f"{self._parts.parts[0].root} holds no dataset yet, so its game is not known. "
                "Call feed.refresh(wait_for=1) first."
            )
        return self._pipeline.encoder()

    @property
    def _state(self) -> State:
        """The state that the properties describe."""
        state = self._shared.latest()
        return loop_start(state, self._parts) if state.loaded else state

    @property
    def _batching(self) -> Batching:
        if self._drop_last:
            return Batching(self._batch_size, self.world_size, "drop")
        return Batching(self._batch_size, self.world_size, "pad" if self._pad_last else "short")

    def _identity(self) -> dict[str, Any]:
        """What the order depends on, besides the data and the epoch."""
        return {"split": self._split, "seed": self._seed, "shuffle": self._shuffle}

    def _worker(self) -> list[int] | None:
        worker = get_worker_info()
        return [worker.id, worker.num_workers, self._batching.global_batch] if worker else None

    def _agree_on_commits(self) -> None:
        """Take the commits that all ranks see, once there is a process group to ask."""
        if self._commits_are_agreed or not self._ranks.are_a_group():
            return
        state = self._shared.get()
        commits = growth.agree_at_start(self._parts, self._ranks, state.commits)
        agreed = first_state(self._parts, commits, state.epoch)
        if agreed.draws != state.draws:
            self._shared.set(use_up(agreed) if state.used_up else agreed)
        self._commits_are_agreed = True

    def _on_commits(self, state: State, commits: list[int], max_new: int | None) -> State:
        """The state of the next epoch, with its windows read, so that no prune can take them."""
        state = refreshed(state, self._parts, commits, max_new)
        sampling = self._sampling(state, stride=1)
        if sampling.steps and any(draw.in_memory for draw in state.draws):
            self._pipeline.supplies(state.draws, sampling)
        return state

    def _on_newest_commits(
        self, state: State, wanted: int, timeout: float | None, max_new: int | None
    ) -> State:
        """`_on_commits` for the newest commits that all ranks see, and again if a prune wins."""
        for _ in range(_TRIES_AGAINST_PRUNES):
            commits = growth.wait_for_positions(self._parts, self._ranks, state, wanted, timeout)
            failure = None
            try:
                following = self._on_commits(state, commits, max_new)
            except PrunedError as error:
                failure = error
            failures = self._ranks.from_every_rank(failure)
            if not any(failures):
                return following
        raise next(filter(None, failures))

    def _sampling(self, state: State, stride: int) -> Sampling:
        """The rest of the state's epoch, of which this process takes one step in `stride`."""
        filled = [i for i, draw in enumerate(state.draws) if draw.indices]
        return Sampling(
            seed=self._seed,
            shuffle=self._shuffle,
            augment=self._pipeline.options.augment,
            starts=tuple(state.draws[i].start for i in filled),
            quotas=tuple(state.draws[i].quota for i in filled),
            served=tuple(state.served[i] for i in filled),
            steps=(state.steps_left(self._batching) + stride - 1) // stride,
            single_pass=len(state.draws) == 1 and state.draws[0].is_one_stored_pass,
            batching=self._batching,
            stride=stride,
            rank=self.rank,
        )

    def _begin_loop(self) -> Batches:
        first = self._shared.caller.lightning_epoch
        before, state = self._shared.begin(lambda state: loop_start(state, self._parts, first))
        has_steps = state.steps_left(self._batching) > 0
        if state.has_begun and not has_steps:
            state = use_up(state)
        self._advice.loop_began(self, state, has_steps)

        worker = get_worker_info()
        if worker and not self._loaded_workers_own:  # Workers take the steps in turn.
            served = served_after(state.quotas, state.served, self._batching, worker.id)
            state = state._replace(served=served)
        self._loaded_workers_own = False
        self._shared.advance(state, self._shared.jumps)
        return self._batches(state, Loop(state.epoch, self._shared.jumps, before.is_chosen))

    def _batches(self, state: State, loop: Loop) -> Batches:
        """This process's batches from that state on."""
        worker = get_worker_info()
        sampling = self._sampling(state, stride=worker.num_workers if worker else 1)
        self._ranks.require_certainty()
        if not sampling.steps:
            return
        self._parts.refuse_unclear_paths()
        if state.fresh is None and self._shared.before_load is None:
            self._parts.refuse_windows_on_fixed_data(state.commits)
        made = self._pipeline.batches(state.draws, sampling)
        yield from hand_out(made, sampling, state, loop, self._shared, self._agreement)
