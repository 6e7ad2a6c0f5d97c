"""Checking a game that a user's program played, and turning it into positions with targets."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from loader.dataset.digests import game_digests
from loader.dataset.layouts import legal_bits
from loader.dataset.origins import Origins, Span, runs_of
from loader.dataset.policy import policy_columns
from loader.dataset.replays import positions_of
from loader.dataset.schema import POLICY_TOTAL
from loader.dataset.table import Arrays, Positions
from loader.errors import UsageError, is_number
from loader.games import Game, rules_of
from loader.games.moves import checked_replay, move_numbers

# A value may exceed 1 by this much through rounding, which is one step of a bfloat16.
_ROUNDING = 2**-7
# A smaller share of a policy would be stored as zero, so it may be on any move, or negative.
_NEGLIGIBLE = 0.5 / POLICY_TOTAL


def played_positions(
    game: Game, moves: list[Any], outcome: Any, policy: Any, value: Any, weight: Any
) -> tuple[Positions, Origins] | None:
    """The samples of a game given as `Writer.add_game` takes it, or None if it has none."""
    replay, count = checked_replay(game, moves, "moves"), len(moves)
    outcome = _checked_outcome(outcome)
    if not count:
        return None
    table = positions_of(game, [replay], np.array([math.nan])).keep_scratch()
    key = game_digests(game, table, np.array([count]))[0, 0]
    columns = {name: np.array(unknown) for name, unknown in game.unknown_extras.items()}
    if outcome is not None:
        dtype = np.int8 if outcome in (-1, 0, 1) else np.float32
        columns["outcome"] = (outcome * table["to_play"]).astype(dtype)
        columns["has_outcome"] = np.ones(count, np.bool_)

    targets = _Targets(game, table)
    columns |= targets.weights(weight) | targets.values(value)
    rows = np.flatnonzero(targets.is_sample)
    if not len(rows):
        return None
    table = table.with_columns(**columns).take(rows).with_columns(**targets.policies(policy))
    origins = Origins.of([Span(size, ply=ply) for ply, size in runs_of(rows)])
    return table, origins.changed(key=key)


def _checked_outcome(outcome: Any) -> float | None:
    if outcome is None:
        return None
    number = outcome.item() if getattr(outcome, "ndim", None) == 0 else outcome
    if not (is_number(number) and -1 - _ROUNDING <= number <= 1 + _ROUNDING):
        raise UsageError(f"outcome must be for Black, from -1 to 1, or None, not {outcome!r:.60}.")
    return min(max(float(number), -1.0), 1.0)


class _Targets:
    """Checks what the search says about each move of one game, in the order of the methods.

    Each returns the columns to store, or none if its argument is None.
    """

    def __init__(self, game: Game, table: Positions) -> None:
        self._game, self._table, self._count = game, table, len(table)
        self.is_sample = np.ones(len(table), np.bool_)
        self._has_value = np.zeros(len(table), np.bool_)

    def weights(self, weight: Any) -> Arrays:
        if weight is None:
            return {}
        weights = _numbers("weight", weight, (self._count,))
        is_valid = (weights >= 0) & (weights <= np.finfo(np.float32).max)
        self._refuse("weight", ~is_valid, "is NaN, infinite or negative")
        weights = weights.astype(np.float32)
        self.is_sample = weights > 0
        return {"weight": weights}

    def values(self, value: Any) -> Arrays:
        if value is None:
            return {}
        self._has_value = ~_is_none(value, self._count)
        if isinstance(value, list | tuple):
            value = [0 if each is None else each for each in value]
        values = _numbers("value", value, (self._count,))
        is_valid = abs(values) <= 1 + _ROUNDING
        self._refuse("value", self.is_sample & ~is_valid, "is NaN or outside -1 to 1")
        return {"value": values.clip(-1, 1).astype(np.float32), "has_value": self._has_value}

    def policies(self, policy: Any) -> Arrays:
        """Unlike the others, these columns are for the samples alone."""
        if policy is None:
            return {}
        counts = _dense_policy(self._game, policy, self._count)
        counts[~self.is_sample] = 0
        least, most = counts.min(1), counts.max(1)
        is_valid = np.isfinite(most) & (least >= -_NEGLIGIBLE * most)
        self._refuse("policy", ~is_valid, "is NaN, infinite or negative")
        has_policy = most > 0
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
        columns = policy_columns(counts[self.is_sample])
        if not has_policy[self.is_sample].all():
            columns["has_policy"] = has_policy[self.is_sample]
        return columns

    def _drop_or_refuse_illegal(self, counts: np.ndarray, most: np.ndarray) -> None:
        """`counts` is float64 (moves, num_moves), and `most` the largest of each row."""
        game, rules = self._game, rules_of(self._game)
        bits = legal_bits(self._table, game)
        legal = np.unpackbits(bits, 1, game.num_moves, "little").view(np.bool_)
        suspect = (counts > 0) & ~legal
        if not suspect.any():
            return
        counts[suspect & (counts < _NEGLIGIBLE * most[:, None])] = 0
        played = self._table["move"].astype(np.int64)
        for turn, move in np.argwhere(suspect & (counts > 0)).tolist():
            # A game may have moves that `legal` leaves out, such as a group's suicide in Go.
            if rules.replay(rules.actions(np.append(played[:turn], move))).illegal:
                name = move if rules.names_depend_on_side else rules.move_name(move)
                self._refuse_turn("policy", turn, f"has weight on {name}, which is illegal there")

    def _refuse(self, name: str, wrong: np.ndarray, fault: str) -> None:
        """Raise for the first move at which bool (moves,) `wrong` is set, if any."""
        if wrong.any():
            self._refuse_turn(name, int(wrong.argmax()), fault)

    def _refuse_turn(self, name: str, turn: int, fault: str) -> NoReturn:
        move, side = int(self._table["move"][turn]), int(self._table["to_play"][turn])
        played = rules_of(self._game).move_name(move, side)
        raise UsageError(f"{name}[{turn}], for the move {played}, {fault}.")


def _is_none(entries: Any, count: int) -> np.ndarray:
    """bool (count,): for a list, which of its entries are None. An array has none."""
    if isinstance(entries, list | tuple):
        return np.array([each is None for each in entries], np.bool_)
    return np.zeros(count, np.bool_)


def _dense_policy(game: Game, policy: Any, count: int) -> np.ndarray:
    """float64 (count, num_moves), with zeros where a move's policy is None."""
    if not isinstance(policy, list | tuple):
        return _numbers("policy", policy, (count, game.num_moves))
    if len(policy) != count:
        _wrong_shape("policy", (len(policy),), (count, game.num_moves))
    dense, dicts = np.zeros((count, game.num_moves)), {}
    for turn, row in enumerate(policy):
        if isinstance(row, Mapping):
            dicts[turn] = row
        elif row is not None:
            dense[turn] = _numbers(f"policy[{turn}]", row, (game.num_moves,))
    if dicts:
        _add_dicts(dense, game, dicts)
    return dense


def _add_dicts(dense: np.ndarray, game: Game, dicts: dict[int, Mapping[Any, Any]]) -> None:
    """Add the dicts of all turns at once, since NumPy's calls would double a writer's time."""
    turns = np.repeat(list(dicts), [len(row) for row in dicts.values()])
    keys = [move for row in dicts.values() for move in row]
    moves = move_numbers(game, keys)
    if (moves < 0).any():
        at = int((moves < 0).argmax())
        raise UsageError(f"policy[{turns[at]}] has {keys[at]!r:.40}, which is no move in {game}.")
    try:
        counts = _numbers(
            "policy", [n for row in dicts.values() for n in row.values()], moves.shape
        )
    except UsageError:
        for turn, row in dicts.items():  # Name the turn that is at fault.
            _numbers(f"policy[{turn}]", list(row.values()), (len(row),))
        raise
    np.add.at(dense, (turns, moves), counts)


def _numbers(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The argument `name` as a new float64 array, which must have this shape."""
    try:
        if hasattr(values, "detach"):  # a tensor, on any device and of any dtype
            values = values.detach().cpu().double().numpy()
        array = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({error}).") from error
    if array.shape != shape:
        _wrong_shape(name, array.shape, shape)
    return array


def _wrong_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> NoReturn:
    raise UsageError(f"{name} has the shape {found}, and for these moves it must have {wanted}.")
