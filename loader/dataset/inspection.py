"""Reading through a whole dataset, to count what its positions are like."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import Tracer
from loader.games import BLACK, WHITE, rules_of
from loader.games.gomoku import Rule
from loader.table.layouts import known_boards, layout_of
from loader.table.origins import Origins
from loader.table.positions import Positions
from loader.table.schema import HISTORY_LENGTH
from loader.table.unknown import is_stated
from loader.threads import OrderedMap

_MOST_POSITIONS, _MOST_BLOCKS = 1 << 21, 2048  # that a survey reads
_READS = 8
_ARCHIVE = re.compile(r"\.(zip|tar|tar\.\w{2,3}|tgz|tbz2|txz)(?=/)", re.IGNORECASE)


@dataclass
class Survey:
    stones: np.ndarray  # int64 (N·N + 1,): positions by their number of stones
    known: np.ndarray  # int64 (9,): by their known boards
    labels: np.ndarray  # int64 (N·N,): by the cell that their label plays on
    outcomes: Counter[str] = field(default_factory=Counter)  # for the side to move
    rules: Counter[str] = field(default_factory=Counter)
    sources: Counter[str] = field(default_factory=Counter)  # by archive, or else as they were named

    @property
    def positions(self) -> int:
        return int(self.stones.sum())

    def stone_range(self) -> dict[str, float]:
        present = np.flatnonzero(self.stones).tolist() or [0]
        mean = self.stones @ np.arange(len(self.stones)) / max(self.positions, 1)
        return {"min": present[0], "mean": float(mean), "max": present[-1]}


def take_survey(snapshot: Snapshot) -> Survey:
    """Count what the positions are like: all, or those of evenly spaced blocks if very many."""
    game, splits = snapshot.game, snapshot.splits()
    blocks = [(split, block) for split in splits for block in range(len(split.block_sizes))]
    step = math.ceil(max(snapshot.positions / _MOST_POSITIONS, len(blocks) / _MOST_BLOCKS, 1))
    chosen = blocks[::step]
    zeros = functools.partial(np.zeros, dtype=np.int64)
    survey = Survey(zeros(game.num_cells + 1), zeros(HISTORY_LENGTH + 1), zeros(game.num_cells))
    tracers = {split: Tracer(split) for split in splits}

    def read(entry: tuple[Split, int]) -> Positions:
        split, block = entry
        return split.read_block(block)

    grouped: Origins | None = None  # Many blocks in a row have the same origins.
    with OrderedMap(read, chosen, "survey", _READS, io=True) as tables:
        for (split, block), table in zip(chosen, tables, strict=True):
            _count_positions(survey, table, snapshot)
            origins, source_rows = tracers[split].of_block(block)
            if origins is not grouped:
                grouped = origins
                names, group_of_span = _source_groups(origins)
            counts = np.bincount(group_of_span[origins.find(source_rows)]).tolist()
            survey.sources += Counter(dict(zip(names, counts, strict=False)))
    return survey


def _count_positions(survey: Survey, table: Positions, snapshot: Snapshot) -> None:
    game = snapshot.game
    stones = layout_of(game).stones(table).astype(np.int64)
    survey.stones += np.bincount(stones, minlength=len(survey.stones))
    survey.known += np.bincount(known_boards(table), minlength=len(survey.known))
    for side in (BLACK, WHITE):
        is_counted = (table["to_play"] == side) & is_stated(table, game, "move")
        counts = np.bincount(table["move"][is_counted])
        for move in np.flatnonzero(counts).tolist():
            survey.labels[rules_of(game).move_cells(move, side)[-1:]] += counts[move]
    outcomes = table["outcome"][table["has_outcome"]]
    survey.outcomes += Counter(
        win=int((outcomes > 0).sum()),
        draw=int((outcomes == 0).sum()),
        loss=int((outcomes < 0).sum()),
        unknown=len(table) - len(outcomes),
    )
    if "rule" in table.columns and "rule" in game.unknown_extras:
        by_rule = zip(Rule, np.bincount(table["rule"]).tolist(), strict=False)
        survey.rules += Counter({rule.name.lower(): count for rule, count in by_rule})


def _source_groups(origins: Origins) -> tuple[list[str], np.ndarray]:
    """Group the spans by archive or folder. Returns the names, and int64 (s,): each one's group."""

    def group(file: str, recorded: bool) -> str:
        if not file:
            return "a Writer" if recorded else "not recorded"
        if archive := _ARCHIVE.search(file):
            return file[: archive.end()]
        folder = file
        while folder and folder not in roots:
            folder = folder.rpartition("/")[0]
        return folder or file

    roots = set(origins.roots)
    numbers: dict[str, int] = {}  # of the groups, by name
    pairs = zip(origins.spans["file"].tolist(), origins.recorded.tolist(), strict=True)
    of_spans = [numbers.setdefault(group(origins.texts[f], r), len(numbers)) for f, r in pairs]
    return list(numbers), np.array(of_spans)
