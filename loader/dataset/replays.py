"""Replayed games → positions: every move played, with that move as its label."""

from collections.abc import Sequence

import numpy as np

from loader.dataset.layouts import layout_of
from loader.dataset.table import Positions, index_dtype
from loader.games import Game
from loader.games.rules import Replay


def positions_of(game: Game, replays: Sequence[Replay], scores: np.ndarray) -> Positions:
    """The positions of these games. The scratch column `game` says which replay each is from.

    Args:
        scores: float (g,), for Black, or NaN to go by the last board. Only their sign counts,
            unless the game has a score column.
    """
    boards = np.concatenate([replay.boards for replay in replays])
    to_play = np.concatenate([replay.to_play for replay in replays])
    moves = np.concatenate([replay.moves for replay in replays])
    lengths = np.array([len(replay.moves) for replay in replays])
    at = np.flatnonzero(to_play)  # the turns that are samples
    owner = np.repeat(np.arange(len(replays)), lengths)[at]
    turn = at - (np.cumsum(lengths) - lengths)[owner]

    # What the record states comes first, since a game can also be lost on time.
    scores = np.where(np.isnan(scores), [replay.score for replay in replays], scores)
    score = np.nan_to_num(scores)[owner] * to_play[at]
    columns = {
        "move": moves[at].astype(index_dtype(game.num_moves)),
        "to_play": to_play[at],
        "outcome": np.sign(score).astype(np.int8),
        "has_outcome": ~np.isnan(scores)[owner],
    }
    for name in replays[0].columns or ():
        values = [replay.columns[name][:-1] for replay in replays if replay.columns]
        columns[name] = np.concatenate(values)[at]
    if game.score_column:
        columns[game.score_column] = score.astype(np.int8)
    table = layout_of(game).store(boards, moves, at, turn)
    return table.with_columns(**columns).with_scratch(game=owner)
