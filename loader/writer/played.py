"""Checking a game that a user's program played, and turning it into positions with targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError, is_number
from loader.games import Game, rules_of
from loader.games.moves import checked_replay, move_numbers
from loader.games.rules import Replay
from loader.table.digests import game_digests
from loader.table.given import (
    check_not_rounded,
    checked_array,
    given_extras,
    given_legal,
    given_observations,
    given_replay,
    refuse_shape,
)
from loader.table.legal import legal_columns, legal_mask
from loader.table.origins import Origins, Span, runs_of
from loader.table.policy import policy_columns
from loader.table.positions import Arrays, Positions, index_dtype
from loader.table.replays import positions_of
from loader.table.schema import POLICY_TOTAL, Turns

# A value may exceed 1 by this much through rounding, which is one step of a bfloat16.
_ROUNDING = 2**-7
# A smaller share of a policy would be stored as zero, so it may be on any move, or negative.
_NEGLIGIBLE = 0.5 / POLICY_TOTAL
_SMALLEST_WEIGHT = np.finfo(np.float32).tiny


@dataclass(frozen=True, kw_only=True)
class PlayedGame:
    """The arguments of `Writer.add_game`, not yet checked."""

    moves: list[Any]
    outcome: Any
    policy: Any
    value: Any
    weight: Any
    boards: Any
    observations: Any
    to_play: Any
    legal: Any
    extras: Mapping[Turns, Any]


def played_positions(
    game: Game, played: PlayedGame, unroll: int
) -> tuple[Positions, Origins] | None:
    """The game's samples, each with the `unroll` moves after it, or None if all weights are 0."""
    outcome = _checked_outcome(played.outcome)
    replay = _replay(game, played) if played.moves else None
    if not (replay and replay.played):
        raise UsageError(
            "moves has no move, so the game has no sample. A sample is a position with the move "
            "that was played in it. Give at least one, after any position to start from."
        )
    table = positions_of(game, [replay], np.array([math.nan])).keep_scratch()
    count = len(table)
    if played.observations is not None:
        observations = given_observations(game, played.observations, table["to_play"])
        table = table.with_columns(**observations)
    key = game_digests(game, table, np.array([count]))[0, 0]
    columns = {name: np.array(unknown) for name, unknown in game.unknown_extras.items()}
    if outcome is not None:
        _check_against_last_board(outcome, replay.score)
        dtype = np.int8 if outcome in (-1, 0, 1) else np.float32
        columns["outcome"] = (outcome * table["to_play"]).astype(dtype)
        columns["has_outcome"] = np.ones(count, np.bool_)

    columns |= given_extras(game, count, played.extras, taken=replay.columns or ())
    if played.legal is not None:
        table = table.with_columns(**legal_columns(given_legal(game, played.legal, replay.moves)))

    targets = _Targets(game, replay, table, unroll)
    columns |= targets.weights(played.weight) | targets.values(played.value)
    rows = np.flatnonzero(targets.is_sample)
    if not len(rows):
        return None
    columns |= targets.policies(played.policy)
    table = table.with_columns(**columns)
    if unroll:
        table = table.with_columns(**_unrolled(table, unroll, targets.has_policy))
    if len(rows) < count:
        table = table.take(rows)
    runs = runs_of(rows) if len(rows) < count else [(0, count)]
    origins = Origins.of([Span(size, ply=replay.first_ply + turn) for turn, size in runs])
    return table, origins.changed(key=key)


def _replay(game: Game, played: PlayedGame) -> Replay:
    if not game.has_rules:
        boards = played.boards
        if played.observations is not None:
            if boards is not None:
                raise UsageError("observations take the place of boards. Give only one of them.")
            boards = np.zeros((len(played.moves), *game.shape), np.int8)
        return given_replay(game, played.moves, boards, played.to_play)
    for name in ("boards", "observations", "to_play", "legal"):
        if getattr(played, name) is not None:
            raise UsageError(
                f"{name} is for a game of your own. The rules of {game} are known, so leave it "
                "out, or describe the game with a loader.GameSpec."
            )
    return checked_replay(game, played.moves, "moves")


def _unrolled(table: Positions, steps: int, has_policy: np.ndarray) -> Arrays:
    """The columns of the `steps` moves after each of a whole game's positions."""
    count = len(table)
    later = np.arange(count)[:, None] + np.arange(1, steps + 1)  # (count, steps): their rows
    has_next = later < count
    later[~has_next] = 0
    values = table["value"] if "value" in table.columns else np.zeros(count, np.float32)
    has_value = table["has_value"][later] if "has_value" in table.columns else False
    columns = {"has_next": has_next, "has_next_value": has_next & has_value}
    for name, source in (("move", table["move"]), ("to_play", table["to_play"]), ("value", values)):
        columns[f"next_{name}"] = np.where(has_next, source[later], 0)

    # The policies' entries are copied in the order of `later`, row by row.
    searched = has_next & has_policy[later]
    lengths, entries = np.zeros(later.shape, np.int64), np.empty(0, np.int64)
    moves, policy = table["move"][:0], np.empty(0, np.uint16)
    if searched.any():
        lengths[searched] = table["policy_count"][later[searched]]
        starts = table.offsets("policy_count")[later].ravel()
        before = np.cumsum(lengths) - lengths.ravel()
        entries = np.repeat(starts - before, lengths.ravel()) + np.arange(lengths.sum())
        moves, policy = table["policy_moves"], table["policy"]
    totals = lengths.sum(1)
    return columns | {
        "next_policy_count": totals.astype(index_dtype(totals.max())),
        "next_policy_steps": np.tile(np.arange(steps, dtype=np.uint8), count).repeat(lengths.flat),
        "next_policy_moves": moves[entries],
        "next_policy": policy[entries],
    }


def _checked_outcome(outcome: Any) -> float | None:
    if outcome is None:
        return None
    number = outcome.item() if getattr(outcome, "ndim", None) == 0 else outcome
    if not (is_number(number) and -1 - _ROUNDING <= number <= 1 + _ROUNDING):
        raise UsageError(f"outcome must be for Black, from -1 to 1, or None, not {outcome!r:.60}.")
    return min(max(float(number), -1.0), 1.0)


def _check_against_last_board(outcome: float, score: float) -> None:
    """`score` is for Black, and NaN unless the game is over. A draw may count as part of a win."""
    if score > 0 and outcome <= 0:
        result = "a win for Black"
    elif score < 0 and outcome >= 0:
        result = "a win for White"
    elif score == 0 and abs(outcome) == 1:
        result = "a draw"
    else:
        return
    raise UsageError(
        f"outcome is {outcome:g}, but the last board is {result}. outcome is for Black, so a win "
        "for White is -1. Leave it out to go by the last board."
    )


class _Targets:
    """Checks what the search says about each move of one game, in the order of the methods.

    Each returns the columns to store, or none if its argument is None. What is neither a sample nor
    one of the `unroll` moves after one is never stored, so it may be anything.
    """

    def __init__(self, game: Game, replay: Replay, table: Positions, unroll: int) -> None:
        self._game, self._replay, self._table = game, replay, table
        self._count, self._unroll = len(table), unroll
        self.is_sample = self._is_used = np.ones(len(table), np.bool_)
        self.has_policy = np.zeros(len(table), np.bool_)
        self._has_value = np.zeros(len(table), np.bool_)

    def weights(self, weight: Any) -> Arrays:
        if weight is None:
            return {}
        weights = checked_array("weight", weight, (self._count,))
        is_valid = (weights >= 0) & (weights <= np.finfo(np.float32).max)
        self._refuse("weight", ~is_valid, "is NaN, infinite or negative")
        check_not_rounded("weight", weight, weights)
        self.is_sample = weights > 0
        weights = np.maximum(weights, self.is_sample * _SMALLEST_WEIGHT).astype(np.float32)
        self._is_used = np.convolve(self.is_sample, np.ones(self._unroll + 1))[: self._count] > 0
        return {"weight": weights}

    def values(self, value: Any) -> Arrays:
        if value is None:
            return {}
        self._has_value = ~_is_none(value, self._count)
        if isinstance(value, list | tuple):
            value = [0 if each is None else each for each in value]
        values = checked_array("value", value, (self._count,))
        is_valid = abs(values) <= 1 + _ROUNDING
        self._refuse("value", self._is_used & ~is_valid, "is NaN or outside -1 to 1")
        return {"value": values.clip(-1, 1).astype(np.float32), "has_value": self._has_value}

    def policies(self, policy: Any) -> Arrays:
        if policy is None:
            return {}
        counts = _dense_policy(self._game, self._replay, policy, self._count)
        counts[~self._is_used] = 0
        least, most = counts.min(1), counts.max(1)
        is_valid = np.isfinite(most) & (least >= -_NEGLIGIBLE * most)
        self._refuse("policy", ~is_valid, "is NaN, infinite or negative")
        has_policy = self.has_policy = most > 0
        # With no value either, a row of zeros is more likely a slip than a move with no search.
        self._refuse(
            "policy",
            self.is_sample & ~(has_policy | self._has_value | _is_none(policy, self._count)),
            "is all zero. Give that move the weight 0, or None as its policy",
        )
        if least.any():
            counts = counts.clip(0)
        self._drop_or_refuse_illegal(counts, most)

        # As in a mixture, a sample with no policy has all of it on the move that was played.
        without = np.flatnonzero(~has_policy)
        counts[without, self._table["move"][without]] = 1
        columns = policy_columns(counts)
        if not has_policy[self.is_sample].all():
            columns["has_policy"] = has_policy
        return columns

    def _drop_or_refuse_illegal(self, counts: np.ndarray, most: np.ndarray) -> None:
        """`counts` is float64 (moves, num_moves), and `most` the largest of each row."""
        game, rules = self._game, rules_of(self._game)
        suspect = (counts > 0) & ~legal_mask(self._table, game)
        if not suspect.any():
            return
        counts[suspect & (counts < _NEGLIGIBLE * most[:, None])] = 0
        played = self._table["move"].astype(np.int64)
        for turn, move in np.argwhere(suspect & (counts > 0)).tolist():
            actions = rules.actions(np.append(played[:turn], move))
            if not rules.plays_more_than_legal or rules.replay(actions).illegal:
                name = move if rules.names_depend_on_side else self._name(turn, move)
                self._refuse_turn("policy", turn, f"has weight on {name}, which is illegal there")

    def _refuse(self, name: str, wrong: np.ndarray, fault: str) -> None:
        """Raise for the first move at which bool (moves,) `wrong` is set, if any."""
        if wrong.any():
            self._refuse_turn(name, int(wrong.argmax()), fault)

    def _refuse_turn(self, name: str, turn: int, fault: str) -> NoReturn:
        played = self._name(turn, int(self._table["move"][turn]))
        raise UsageError(f"{name}[{turn}], for the move {played}, {fault}.")

    def _name(self, turn: int, move: int) -> str:
        at = np.flatnonzero(self._replay.to_play)[turn]  # A forced pass is no turn here.
        side, board = int(self._replay.to_play[at]), self._replay.boards[at]
        return rules_of(self._game).move_name(move, side, board)


def _is_none(entries: Any, count: int) -> np.ndarray:
    """bool (count,): for a list, which of its entries are None. An array has none."""
    if isinstance(entries, list | tuple):
        return np.array([each is None for each in entries], np.bool_)
    return np.zeros(count, np.bool_)


def _dense_policy(game: Game, replay: Replay, policy: Any, count: int) -> np.ndarray:
    """float64 (count, num_moves), with zeros where a move's policy is None."""
    if not isinstance(policy, list | tuple):
        return checked_array("policy", policy, (count, game.num_moves))
    if len(policy) != count:
        refuse_shape("policy", (len(policy),), (count, game.num_moves))
    dense, dicts = np.zeros((count, game.num_moves)), {}
    for turn, row in enumerate(policy):
        if isinstance(row, Mapping):
            dicts[turn] = row
        elif row is not None:
            dense[turn] = checked_array(f"policy[{turn}]", row, (game.num_moves,))
    if dicts:
        _add_dicts(dense, game, replay, dicts)
    return dense


def _add_dicts(
    dense: np.ndarray, game: Game, replay: Replay, dicts: dict[int, Mapping[Any, Any]]
) -> None:
    """Add the dicts of all turns at once, since NumPy's calls would double a writer's time."""
    turns = np.repeat(list(dicts), [len(row) for row in dicts.values()])
    keys = [move for row in dicts.values() for move in row]
    moves = rules_of(game).moves_at(replay, turns, move_numbers(game, keys))
    if (moves < 0).any():
        at = int((moves < 0).argmax())
        there = " in that position" if rules_of(game).names_depend_on_board else ""
        raise UsageError(
            f"policy[{turns[at]}] has {keys[at]!r:.40}, which is no move in {game}{there}."
        )
    try:
        counts = checked_array(
            "policy", [n for row in dicts.values() for n in row.values()], moves.shape
        )
    except UsageError:
        for turn, row in dicts.items():  # Name the turn that is at fault.
            checked_array(f"policy[{turn}]", list(row.values()), (len(row),))
        raise
    np.add.at(dense, (turns, moves), counts)
