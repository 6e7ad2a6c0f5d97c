"""Counting what a dataset's positions look like."""

from dataclasses import dataclass

import numpy as np

from loader.games import BLACK, WHITE
from loader.layouts import known_boards, layout_of
from loader.positions import BOARDS
from loader.prefetch import map_ahead, thread_pool
from loader.shards.manifest import Manifest
from loader.shards.split import Split
from loader.storage import Location

_MOST_BLOCKS = 256  # Positions were shuffled when stored, so any blocks are a fair sample.
_READS = 8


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


def take_survey(root: Location, manifest: Manifest) -> Survey:
    game, splits = manifest.game, [Split(root, manifest, name) for name in manifest.positions]
    blocks = [(split, block) for split in splits for block in range(len(split.block_sizes))]
    chosen = blocks[:: -(-len(blocks) // _MOST_BLOCKS)]
    survey = Survey(
        *(np.zeros(n, np.int64) for n in (game.num_cells + 1, BOARDS + 1, game.num_cells))
    )
    with thread_pool(_READS, "survey") as pool:
        for table in map_ahead(pool, lambda entry: entry[0].read_block(entry[1]), chosen, _READS):
            stones = layout_of(game).stones(table).astype(np.int64)
            survey.stones += np.bincount(stones, minlength=len(survey.stones))
            survey.known += np.bincount(known_boards(table), minlength=len(survey.known))
            for side in (BLACK, WHITE):
                counts = np.bincount(table["move"][table["to_play"] == side])
                for move in np.flatnonzero(counts).tolist():
                    survey.labels[game.move_cells(move, side)[-1:]] += counts[move]
    return survey
