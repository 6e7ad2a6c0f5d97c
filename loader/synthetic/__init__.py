"""A synthetic corpus in the format and shape of the divided Gomoku dataset.

The rules are real. The labels come from a simple player, not from a solver, and prove nothing.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loader import progress
from loader.errors import UsageError, check_int
from loader.games.cells import cell_name
from loader.hashing import derive_key, hash_all
from loader.readers.divided import ENDING, SIBLING_ENDING
from loader.synthetic import player, tree

# The share of files that are given one row. With the files in which Black wins at once, that comes
# to about the real dataset's 53%.
_ONE_ROW_SHARE = 0.48
_LEAST_TREE, _MOST_TREE = 64, 14_000  # rows
_FILES_A_FOLDER = 4
_NOTICE = "Synthetic data made by board-loader. The labels are a simple player's, not a solver's.\n"


def write_corpus(folder: Path, rows: int, seed: int = 0, shown: bool = False) -> int:
    """Write exactly `rows` rows to a new folder, and return the number of data files."""
    check_int("rows", rows, 1)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Name a new folder for the synthetic corpus.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "SYNTHETIC").write_text(_NOTICE)
    files = 0
    with progress.stage("generating", rows, shown) as advance:
        for moves, text, count in _trees(rows, seed):
            names = [cell_name(move) for move in moves]
            listing = folder / "_".join(names[:-1]) / f"{'_'.join(names)}.txt"
            listing.parent.mkdir(exist_ok=True)
            listing.write_text("\n".join(names) + "\n")
            Path(f"{listing}{ENDING}").write_bytes(text)
            Path(f"{listing}{SIBLING_ENDING}").write_bytes(text[: text.index(b"\n") + 1])
            files += 1
            advance(count)
    return files


def _trees(rows: int, seed: int) -> Iterator[tuple[tuple[int, ...], bytes, int]]:
    """Yield each file's opening, its text and its number of rows, until there are `rows` in all."""
    worth = player.worth_table()
    used = set()
    unspent = 0  # rows that earlier trees were allowed but did not use, since they ended in a win
    for opening in _openings(seed, worth):
        if rows == 0:
            return
        if opening in used:
            continue
        used.add(opening)
        key = derive_key("synthetic tree", seed, *opening)
        one_row_draw, size_draw = hash_all(np.arange(2), key) / 2**64  # uniform from 0 to 1
        budget = 1
        if one_row_draw >= _ONE_ROW_SHARE:
            # Dividing by a uniform number gives a heavy tail, and a mean of some 200 rows a file.
            unspent += min(math.floor(_LEAST_TREE / max(size_draw, 1e-9)), _MOST_TREE)
            budget = min(unspent, _MOST_TREE, rows)
        text = tree.dump_tree(np.array(opening), budget, key, worth).tobytes()
        count = text.count(b"\n")
        rows -= count
        if budget > 1:
            unspent -= count
        yield opening, text, count


def _openings(seed: int, worth: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Yield openings without end, in groups that share a folder. Some may come twice."""
    for number in itertools.count():
        key = derive_key("synthetic opening", seed, number)
        stones = 6 + 2 * (int(key) % 4)  # 6, 8, 10 or 12, so that Black is to move
        *lead, last = tree.play_opening(stones, key, worth).tolist()
        yield (*lead, last)
        # Its folder's other files differ in White's last move.
        board = np.zeros(player.CELLS, np.uint8)
        lines = player.empty_lines()
        for turn, move in enumerate(lead):
            player.toggle(board, lines, move, player.BLACK + turn % 2)
        near = player.nearby_cells(board)
        for pick in hash_all(np.arange(_FILES_A_FOLDER - 1), key) % len(near):
            if not player.makes_five(lines, worth[1], near[pick]):
                yield (*lead, int(near[pick]))
