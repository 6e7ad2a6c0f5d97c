"""Reading through a whole dataset: to check every byte, or to count what its positions are like."""

import functools
from dataclasses import dataclass

import numpy as np

from loader import progress
from loader.dataset.layouts import known_boards, layout_of
from loader.dataset.schema import HISTORY_LENGTH
from loader.dataset.snapshot import Snapshot, Split
from loader.errors import DataError, LoaderError, MissingError
from loader.games import BLACK, WHITE
from loader.threads import OrderedMap

_MOST_BLOCKS = 256  # Positions were shuffled when stored, so any blocks are a fair sample.
_READS = 8


def find_damage(snapshot: Snapshot, shown: bool = False) -> list[LoaderError]:
    """One error for each shard that is damaged or missing."""
    damage = []
    with progress.stage("verifying", snapshot.positions, shown) as advance:
        for split in snapshot.splits():
            check = functools.partial(_check_shard, split)
            with OrderedMap(check, split.shard_blocks(), "verify", _READS, io=True) as checked:
                for positions, error in checked:
                    advance(positions)
                    damage += [error] if error else []
    return damage


def _check_shard(split: Split, blocks: range) -> tuple[int, LoaderError | None]:
    positions = int(split.block_sizes[blocks].sum())
    try:
        for block in blocks:
            split.read_block(block)
    except (DataError, MissingError) as error:
        return positions, error
    return positions, None


@dataclass
class Survey:
    stones: np.ndarray  # int64 (N·N + 1,): positions by their number of stones
    known: np.ndarray  # int64 (9,): by their known boards
    labels: np.ndarray  # int64 (N·N,): by the cell that their label plays on

    @property
    def positions(self) -> int:
        return int(self.stones.sum())

    def stone_range(self) -> dict[str, float]:
        present = np.flatnonzero(self.stones).tolist()
        mean = self.stones @ np.arange(len(self.stones)) / self.positions
        return {"min": present[0], "mean": float(mean), "max": present[-1]}


def take_survey(snapshot: Snapshot) -> Survey:
    game, splits = snapshot.game, snapshot.splits()
    blocks = [(split, block) for split in splits for block in range(len(split.block_sizes))]
    chosen = blocks[:: -(-len(blocks) // _MOST_BLOCKS)]
    survey = Survey(
        *(np.zeros(n, np.int64) for n in (game.num_cells + 1, HISTORY_LENGTH + 1, game.num_cells))
    )
    with OrderedMap(lambda e: e[0].read_block(e[1]), chosen, "survey", _READS, io=True) as tables:
        for table in tables:
            stones = layout_of(game).stones(table).astype(np.int64)
            survey.stones += np.bincount(stones, minlength=len(survey.stones))
            survey.known += np.bincount(known_boards(table), minlength=len(survey.known))
            for side in (BLACK, WHITE):
                counts = np.bincount(table["move"][table["to_play"] == side])
                for move in np.flatnonzero(counts).tolist():
                    survey.labels[game.move_cells(move, side)[-1:]] += counts[move]
    return survey
