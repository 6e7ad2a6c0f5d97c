"""Replayed games → positions: every move played, with that move as its label."""

from collections.abc import Sequence

import numpy as np

from loader.games import Game
from loader.games.rules import Replay, Replays
from loader.table.layouts import layout_of
from loader.table.positions import Positions, index_dtype, starts_of


def positions_of(game: Game, replays: Sequence[Replay], scores: np.ndarray) -> Positions:
    """The positions of these games. The scratch column `game` says which replay each is from.

    Args:
        scores: float (g,), for Black, or NaN to go by the last board. Only their sign counts,
            unless the game has a score column.
    """
    columns = {
        name: np.concatenate([replay.columns[name][:-1] for replay in replays if replay.columns])
        for name in replays[0].columns or ()
    }
    joined = Replays(
        boards=np.concatenate([replay.boards for replay in replays]),
        to_play=np.concatenate([replay.to_play for replay in replays]),
        moves=np.concatenate([replay.moves for replay in replays]),
        columns=columns,
        lengths=np.array([len(replay.moves) for replay in replays]),
        scores=np.array([replay.score for replay in replays], float),
    )
    return positions_of_joined(game, joined, scores)


def positions_of_joined(game: Game, replays: Replays, scores: np.ndarray) -> Positions:
    """`positions_of`, for replays that already lie end to end."""
    to_play, lengths = replays.to_play, replays.lengths
    at = np.flatnonzero(to_play)  # the turns that are samples
    owner = np.repeat(np.arange(len(lengths)), lengths)[at]
    turn = at - starts_of(lengths)[owner]

    # What the record states comes first, since a game can also be lost on time.
    scores = np.where(np.isnan(scores), replays.scores, scores)
    score = np.nan_to_num(scores)[owner] * to_play[at]
    columns = {
        "move": replays.moves[at].astype(index_dtype(game.num_moves)),
        "to_play": to_play[at],
        "outcome": np.sign(score).astype(np.int8),
        "has_outcome": ~np.isnan(scores)[owner],
    }
    columns |= {name: values[at] for name, values in replays.columns.items()}
    if game.score_column:
        columns[game.score_column] = score.astype(np.int8)
    table = layout_of(game).store(replays.boards, replays.moves, at, turn)
    return table.with_columns(**columns).with_scratch(game=owner)
