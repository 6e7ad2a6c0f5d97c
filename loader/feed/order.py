"""The order of one pass through a dataset: a pure function of the seed and the pass's number.

The blocks are shuffled, and so are the rows of each. They are laid end to end, and that line is cut
into stretches of equal length, the *lanes*. A pass takes one position from each lane in turn, so
its place p belongs to lane p mod lanes. A global batch is a range of places, and so draws evenly on
as many blocks as there are lanes. It is sorted by lane and cut into one piece for each rank, which
is why a rank reads only its own lanes.

That is even only for positions that were shuffled when stored. Others are held in memory, and come
in a plain `Permutation`.

Stored feed states depend on both orders. Changing one takes a new `saved_state.VERSION`, with the
present order kept for the old versions.
"""

from typing import NamedTuple

import numpy as np

from loader.batching.gather import Runs
from loader.compiled import inlined, kernel
from loader.hashing import derive_key, hash_all, permute_all
from loader.table.positions import starts_of


class Pieces(NamedTuple):
    """p ranges of places that all ranks share, and one rank's piece of each. All are int64 (p,)."""

    start: np.ndarray
    size: np.ndarray
    skip: np.ndarray  # how many of the range's samples go to the ranks before this one
    take: np.ndarray  # how many go to this one


class Order:
    """One pass through blocks of the int64 `block_sizes`, lane by lane as described above."""

    copies = 1

    def __init__(
        self, block_sizes: np.ndarray, lanes: int, seed: int, pass_number: int, shuffle: bool
    ) -> None:
        self.positions = int(block_sizes.sum())
        self._lanes = lanes if shuffle else 1
        self._shuffle = shuffle
        self._blocks = np.arange(len(block_sizes))
        if shuffle:
            keys = hash_all(self._blocks, derive_key("blocks", seed, pass_number))
            self._blocks = np.argsort(keys)  # The hash is one-to-one, so there are no ties.
        self._starts = np.concatenate([[0], np.cumsum(block_sizes[self._blocks])])
        self._row_key = derive_key("rows", seed, pass_number)
        self.symmetry_key = int(derive_key("symmetries", seed, pass_number))

    def runs(self, pieces: Pieces) -> Runs:
        at, first, length, real = _share(*pieces, self._lanes, self._starts)
        return Runs(self._blocks[at], first, length, real)

    def row_keys(self, blocks: np.ndarray) -> np.ndarray | None:
        """uint64 (b,): the key that permutes each block's rows, or None if none is shuffled."""
        return hash_all(blocks, self._row_key) if self._shuffle else None


class Permutation:
    """One pass through the positions `indices`, shuffled one by one.

    They are held in blocks that start at the int64 indices `firsts`.

    Attributes:
        copies: If a position may come several times in a pass, block b + c × blocks in its `Runs`
            is copy c of block b. Each copy draws other symmetries.
    """

    copies = 1

    def __init__(
        self, indices: range, firsts: np.ndarray, seed: int, pass_number: int, shuffle: bool
    ) -> None:
        self._indices, self._firsts = indices, firsts
        self._key = derive_key("positions", seed, pass_number) if shuffle else None
        self.symmetry_key = int(derive_key("symmetries", seed, pass_number))

    def runs(self, pieces: Pieces) -> Runs:
        return self.runs_at(self.shuffled(pieces) + self._indices.start)

    def shuffled(self, pieces: Pieces) -> np.ndarray:
        """int64 (samples,): the position, counted from 0, at each of these places of the pass."""
        shifts = np.repeat(pieces.start + pieces.skip - starts_of(pieces.take), pieces.take)
        places = np.arange(len(shifts)) + shifts
        return places if self._key is None else permute_all(places, len(self._indices), self._key)

    def runs_at(self, index: np.ndarray) -> Runs:
        """A run of length 1 for each of the int64 (samples,) indices."""
        block, row = find_all(index, self._firsts)
        return Runs(block, row, np.ones_like(row), np.ones(len(row), np.bool_))

    def row_keys(self, blocks: np.ndarray) -> None:
        return None


@inlined
def _block_of(firsts: np.ndarray, index: int) -> int:
    """The last of `firsts` that is not above the index."""
    low, span = 0, len(firsts)
    while span > 1:  # A binary search with no branch to mispredict.
        half = span >> 1
        low += half * (firsts[np.uint64(low + half)] <= index)
        span -= half
    return low


@kernel
def find_all(index: np.ndarray, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each index, its block among those that start at `firsts`, and its row there."""
    block = np.zeros_like(index)
    for i in range(len(index)):
        block[i] = _block_of(firsts, index[i])
    return block, index - firsts[block]


@kernel
def _share(
    places: np.ndarray,
    sizes: np.ndarray,
    skips: np.ndarray,
    takes: np.ndarray,
    lanes: int,
    starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The `Runs` of some `Pieces`. Places past the end of the pass are padding.

    Blocks are numbered along the shuffled line, on which block b begins at starts[b].
    """
    most, positions = takes.sum(), starts[-1]
    at, first, length = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    real = np.empty(most, np.bool_)
    latest = np.zeros(lanes, np.int64)  # each lane's last block, which is usually its next
    shortest, longer_lanes = divmod(positions, lanes)
    runs = 0
    for piece in range(len(places)):
        skip, take = skips[piece], takes[piece]
        # The range starts in round `rounds`, at `first_lane`. It takes `each` positions of every
        # lane, and one more of the `extra` lanes from there on.
        rounds, first_lane = divmod(places[piece], lanes)
        each, extra = divmod(sizes[piece], lanes)
        passed = 0  # the range's samples in the lanes before this one
        for lane in range(lanes):
            had_its_turn = lane < first_lane
            used_before = rounds + 1 if had_its_turn else rounds
            distance = lane - first_lane + (lanes if had_its_turn else 0)
            share = each + 1 if distance < extra else each
            # Of that share, this rank takes the lane's positions from `turn` up to `stop`.
            turn = used_before + max(skip - passed, 0)
            stop = used_before + min(skip + take - passed, share)
            passed += share
            lane_start = lane * shortest + min(lane, longer_lanes)
            lane_length = shortest + 1 if lane < longer_lanes else shortest
            while turn < stop:
                real[runs] = turn < lane_length
                slot, limit = lane_start + turn, min(stop, lane_length) - turn
                if not real[runs]:  # Padding repeats what the lane gave a step before.
                    slot, limit = (slot - each - 1) % positions, stop - turn
                if not starts[latest[lane]] <= slot < starts[latest[lane] + 1]:
                    latest[lane] = _block_of(starts, slot)
                at[runs], first[runs] = latest[lane], slot - starts[latest[lane]]
                length[runs] = min(limit, starts[latest[lane] + 1] - slot)
                turn += length[runs]
                runs += 1
    # Views would keep the room for a run a sample, for as long as the plan waits.
    return at[:runs].copy(), first[:runs].copy(), length[:runs].copy(), real[:runs].copy()
