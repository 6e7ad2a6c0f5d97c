"""Where a feed's blocks come from: the store in every epoch, or memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from loader.batching.backends.base import Backend, free_memory
from loader.batching.encoder import Encoder
from loader.dataset.split import Split
from loader.errors import UsageError
from loader.feed.order import Order, Permutation
from loader.feed.weighting import WeightedPermutation, Weighting
from loader.progress import size_text
from loader.storage import DiskPath
from loader.table.addresses import Blocks, as_blocks
from loader.table.positions import Arrays, Positions, starts_of
from loader.table.whole_numbers import check_joining
from loader.threads import OrderedMap

T = TypeVar("T")

_DISK_READS, _REMOTE_READS = 4, 16  # at once
_READ_BYTES = 4 << 20  # that one thread reads from a disk at a time
_BLOCKS_AHEAD = 64  # Lanes of equal length tend to need their next blocks at the same time.
_BYTES_AHEAD = 64 << 20
_KEPT_BLOCKS_A_READ = 64
_JOINED_POSITIONS = 1 << 14  # Small commits are joined in memory until they have so many.


class Supply:
    """A split's blocks, in the form that one backend takes. Any thread may ask for them.

    Args:
        constants: Columns with one value, which every block gets.

    Attributes:
        positions: How many samples a pass has.
        symmetries: Which of the backend's `Orientations` are those of its game.
        firsts: int64 (blocks,): the index of each block's first position.
        blocks_a_read: How many blocks `blocks` should be asked for at once.
        reads_at_once: How many threads should be asking.
        reads_ahead: How many of their results may wait to be used.
    """

    def __init__(self, split: Split, encoder: Encoder, backend: Backend, constants: Arrays) -> None:
        self.split, self.backend = split, backend
        self.positions, self.firsts = split.positions, split.block_firsts
        self.symmetries = encoder.symmetries(split.game)
        self._encoder, self._constants = encoder, constants
        adds_nothing = not (constants or encoder.prepares)
        self._is_served_as_stored = adds_nothing and split.types == backend.assembler.types
        self._kept: Blocks | None = None
        self.blocks_a_read, self.reads_at_once = 1, _REMOTE_READS
        block_bytes = max(split.unpacked_bytes // max(len(self.firsts), 1), 1)
        if isinstance(split.root, DiskPath):
            # No more than a segment, since tiny positions take several times their bytes in memory.
            most_blocks = backend.segment_samples // int(split.block_sizes.max(initial=1))
            self.blocks_a_read = max(min(_READ_BYTES // block_bytes, most_blocks), 1)
            self.reads_at_once = _disk_threads(bool(encoder.options.legal))
        ahead = max(_BLOCKS_AHEAD // self.blocks_a_read, 2 * self.reads_at_once)
        self.reads_ahead = min(ahead, max(_BYTES_AHEAD // (self.blocks_a_read * block_bytes), 2))

    def order(self, seed: int, pass_number: int, shuffle: bool) -> Order | Permutation:
        return Order(self.split.block_sizes, self.split.lanes, seed, pass_number, shuffle)

    def blocks(self, keys: np.ndarray) -> Blocks:
        """The blocks with these BLOCK_KEY (b,) keys, ready for the backend's `gather`."""
        numbers = keys["number"].copy()
        if self._kept is not None:
            kept = self._kept.take(numbers)
        elif self._is_served_as_stored:
            kept = self.backend.keep(self.split.read_in_place(numbers))
        else:
            kept = self._read_and_keep(numbers)
        return self.backend.for_pass(kept, keys)

    def make_resident(self) -> None:
        """Read all blocks, since a rank gets other ones in every epoch."""
        remedy = "Leave out resident=True to read the blocks as they are needed"
        with self._reading(range(len(self.firsts)), self._read_and_keep, remedy) as kept:
            self._hold(list(kept))

    def _hold(self, kept: list[Blocks]) -> None:
        """Serve these blocks from now on. There is no wait to hide, and waiting plans are large."""
        self._kept = Blocks.concat(kept)
        self.reads_at_once, self.reads_ahead = 1, 2
        self.blocks_a_read = _KEPT_BLOCKS_A_READ

    def _read(self, numbers: np.ndarray) -> Positions:
        table = self._encoder.prepared(self.split.read_blocks(numbers), self.split.game)
        table = table.with_columns(**self._constants)
        check_joining(table.columns, self.backend.assembler.types, self.split.root)
        return table.astype(self.backend.assembler.types)

    def _read_and_keep(self, numbers: np.ndarray) -> Blocks:
        """A copy, which unlike blocks in place holds no tar headers and no packed members."""
        sizes = self.split.block_sizes[numbers]
        return self.backend.keep(as_blocks(self._read(numbers), self.backend.slots, sizes))

    @contextlib.contextmanager
    def _reading(
        self, numbers: range, read: Callable[[np.ndarray], T], remedy: str
    ) -> Iterator[Iterator[T]]:
        """`read` these blocks, several at a time, or refuse with `remedy` if they do not fit."""
        split, device = self.split, self.backend.block_device
        positions = int(split.block_sizes[numbers.start : numbers.stop].sum())
        needed = positions * self.backend.bytes_kept(split)

        def refusal(room: str) -> UsageError:
            return UsageError(
                f"Holding {positions:,} positions of {split.root} needs {size_text(needed)} of "
                f"memory on {device}, and {room}. {remedy}."
            )

        if needed > (free := free_memory(device)):
            raise refusal(f"{size_text(free)} is free")
        groups = in_groups(np.arange(numbers.start, numbers.stop), self.blocks_a_read)
        threads = min(self.reads_at_once, len(groups))
        try:
            with OrderedMap(read, groups, "read", threads, self.reads_ahead, io=True) as results:
                yield results
        except (MemoryError, torch.OutOfMemoryError):
            raise refusal("the memory ran out") from None


class WindowSupply(Supply):
    """The newest positions of a split, held in memory so that they can be shuffled one by one."""

    def __init__(
        self,
        split: Split,
        encoder: Encoder,
        backend: Backend,
        constants: Arrays,
        indices: range,
        weighting: Weighting | None = None,
        earlier: Supply | None = None,
    ) -> None:
        """Hold the positions with these indices. What `earlier` holds is not read again."""
        super().__init__(split, encoder, backend, constants)
        self._indices, self._weighting = indices, weighting
        self.positions = weighting.length if weighting else len(indices)
        self._joined: list[Blocks] = []  # each a single block, made of consecutive stored ones
        self._end = int(split.block_firsts[split.block_of(self._indices.start)])  # of what is held
        self._tail: Positions | None = None  # the last of `_joined`, if more may be joined to it
        if isinstance(earlier, WindowSupply) and self._goes_on_from(earlier):
            dropped = int(earlier.firsts.searchsorted(self._indices.start, "right")) - 1
            self._joined = earlier._joined[dropped:]
            self._end, self._tail = earlier._end, earlier._tail
        if self._end < self._indices.stop:
            self._read_the_rest()
        self._hold(self._joined)
        sizes = np.concatenate([block.size for block in self._joined])
        first_held = self._end - sizes.sum()
        self.firsts = first_held + starts_of(sizes)

    def order(self, seed: int, pass_number: int, shuffle: bool) -> Permutation:
        if self._weighting:
            return WeightedPermutation(self._weighting, self.firsts, seed, pass_number, shuffle)
        return Permutation(self._indices, self.firsts, seed, pass_number, shuffle)

    def _goes_on_from(self, earlier: "WindowSupply") -> bool:
        """Whether `earlier` holds the start of this window, and nothing past its end."""
        holds_start = earlier.firsts[0] <= self._indices.start < earlier._end
        is_alike = earlier.backend is self.backend and earlier._constants == self._constants
        return is_alike and holds_start and earlier._end <= self._indices.stop

    def _read_the_rest(self) -> None:
        """Add the blocks from `_end` on to `_joined`."""
        split, waiting = self.split, []
        if self._tail is not None:
            waiting.append(self._tail)
            self._joined.pop()
        numbers = range(split.block_of(self._end), len(split.block_sizes))
        remedy = "Give a smaller window, or shuffle it once with `board-loader convert DATASET NEW`"
        positions = sum(map(len, waiting))
        with self._reading(numbers, self._read, remedy) as tables:
            for table in tables:
                waiting.append(table)
                positions += len(table)
                self._end += len(table)
                is_full = positions >= _JOINED_POSITIONS
                if is_full or self._end == self._indices.stop:
                    joined = Positions.concat(waiting)
                    self._joined.append(self.backend.keep(as_blocks(joined, self.backend.slots)))
                    self._tail = None if is_full else joined
                    waiting, positions = [], 0


def in_groups(items: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut an array into groups of `size` items, of which the last may have fewer."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def _disk_threads(finds_legal_moves: bool) -> int:
    """How many threads read from a disk. Finding legal moves takes far longer than reading."""
    return max(_DISK_READS, torch.get_num_threads()) if finds_legal_moves else _DISK_READS
