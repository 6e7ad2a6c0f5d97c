"""`Writer`: adding games to a dataset as they are played, from any number of processes."""

import atexit
import contextlib
import math
import numbers
import os
import secrets
import threading
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np

from loader.dataset.build import describe_build, lanes_for, write_shard
from loader.dataset.commits import Committer
from loader.dataset.digests import game_digests
from loader.dataset.layouts import legal_bits
from loader.dataset.manifest import Build
from loader.dataset.origins import SPANS_FILE, Origins, Span, runs_of
from loader.dataset.policy import policy_columns
from loader.dataset.publish import open_for_commits
from loader.dataset.replays import positions_of
from loader.dataset.snapshot import Snapshot
from loader.dataset.table import Positions
from loader.errors import LoaderError, StorageError, UsageError, check_int, check_positive, warn
from loader.games import Game, rules_of
from loader.games.moves import Moves, as_list, checked_replay, move_numbers, named_game
from loader.storage import TIMEOUT, PathLike, StoreOptions, locate, require_writable

_Game = tuple[Positions, Origins]


class Writer:
    """Adds games to the dataset at `path`, which is made if it does not exist.

    Games wait in memory until a flush commits them all at once. Any number of writers may share a
    dataset, and any number of threads a writer.

    Args:
        path: A folder, or an s3:// or gs:// URL.
        game: "gomoku", "go", "othello" or "breakthrough".
        size: How many cells the board has along each side. By default 15 for Gomoku, 19 for Go.
        flush_positions: Flush when so many positions wait.
        flush_seconds: Flush when a game has waited so long. None is never.
        timeout, retry_for: As for `Feed`.

    Example:
        >>> with loader.Writer("run", "gomoku", 9) as writer:
        ...     writer.add_game(["e5", "e6", "f5"], outcome=1)
        >>> len(loader.Dataset("run"))
        3
    """

    _timer: threading.Timer | None
    _games: list[_Game]
    _written: Build | None  # and perhaps not yet committed
    _waiting: int  # positions, in those two

    def __init__(
        self,
        path: PathLike,
        game: str,
        size: int | None = None,
        *,
        flush_positions: int = 16_384,
        flush_seconds: float | None = 30,
        timeout: float = TIMEOUT,
        retry_for: float | None = None,
    ) -> None:
        self._game = named_game(game, size)
        self._flush_positions = check_int("flush_positions", flush_positions, 1)
        self._flush_seconds = (
            None if flush_seconds is None else check_positive("flush_seconds", flush_seconds)
        )
        self._folder = require_writable(
            locate(path, StoreOptions(timeout, retry_for)), "written to"
        )
        manifest = open_for_commits(self._folder, self._game, lanes_for(0))
        self._opened = Snapshot(self._folder, manifest)
        newest = self._opened.at(None).commit
        self._committer = Committer(self._folder / str(manifest.log), newest)
        self._summarised = 0  # Summaries that killed writers left unwritten are made up for.
        self._closed, self._process = False, 0
        self._begin_in_this_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Writer of {self._game} to {self._folder}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_process", "_lock", "_timer", "_games", "_written"))

    def add_game(
        self,
        moves: Moves | str,
        outcome: float | None = None,
        *,
        policy: Any = None,
        value: Any = None,
        weight: Any = None,
    ) -> None:
        """Check a game and add its positions. If this raises, only this game is not added.

        Args:
            moves: From the start, as numbers or names. Othello's passes are left out.
            outcome: For Black, from −1 to 1. None goes by the last board in Othello and
                Breakthrough, and is otherwise unknown.
            policy: For each move, the counts or probabilities of the search before it: an array
                (moves, num_moves), or a list of such rows or of dicts from move to count.
            value: For each move, the search's value for the mover, from −1 to 1, or None.
            weight: For each move, its weight in a loss. With 0 it is history only, and no sample.
        """
        game = _checked_game(self._game, as_list(moves, "moves"), outcome, policy, value, weight)
        self._begin_in_this_process()
        with self._lock:
            if self._closed:
                raise UsageError(f"{self!r} is closed. Make a new one.")
            if self._waiting >= self._flush_positions:  # The last flush failed.
                self.flush()
            if game:
                self._games.append(game)
                self._waiting += len(game[0])
            if self._waiting >= self._flush_positions:
                self._flush_or_warn()
            else:
                self._start_timer()

    def flush(self) -> None:
        """Commit the games that wait. When it returns, they are durable and visible.

        If it raises, it may be called again: no game is lost or doubled.
        """
        self._begin_in_this_process()
        with self._lock:
            while self._written or self._games:
                if not self._written:
                    self._written, self._games = self._write_build(), []
                self._committer.commit(self._written)
                self._opened.reopened()  # The commit counts only if this is still the dataset.
                self._written = None
            self._waiting = 0
            if timer := self._timer:
                self._timer = None
                timer.cancel()
            with contextlib.suppress(StorageError):  # Readers can do without.
                self._committer.summarise(self._summarised)
                self._summarised = self._committer.newest

    def close(self) -> None:
        """Flush, and take no more games."""
        self._begin_in_this_process()
        with self._lock:
            atexit.unregister(self.close)
            self.flush()
            self._closed = True

    def _begin_in_this_process(self) -> None:
        """A forked or unpickled copy leaves the waiting games to the original."""
        if self._process != os.getpid():
            self._process, self._lock = os.getpid(), threading.RLock()
            self._timer, self._games, self._written, self._waiting = None, [], None, 0
            atexit.register(self.close)

    def _start_timer(self) -> None:
        if self._flush_seconds and self._waiting and not self._timer:
            self._timer = threading.Timer(self._flush_seconds, self._flush_or_warn)
            self._timer.daemon = True
            self._timer.start()

    def _flush_or_warn(self) -> None:
        with self._lock:
            try:
                self.flush()
            except LoaderError as error:
                self._timer = None
                self._start_timer()
                warn(f"A flush failed, so its games wait for the next one. {error}")

    def _write_build(self) -> Build:
        table = Positions.concat([positions for positions, _ in self._games])
        firsts = np.cumsum([0, *(len(positions) for positions, _ in self._games)])
        origins = Origins.join(o.moved(at) for (_, o), at in zip(self._games, firsts, strict=False))
        # Not named by its content, since two writers may well play the same game.
        build = secrets.token_hex(8)
        shard = write_shard(self._folder / build, "train", 0, 0, self._game, table)
        (self._folder / f"{build}/{SPANS_FILE}").write(origins.to_bytes())
        counts = {"games": len(self._games), "rows_read": len(table), "rejected": 0}
        counts |= {"duplicates_removed": 0, "full_history": shard.full_history}
        return describe_build(build, {"shuffled": False}, counts, [shard])


def _checked_game(
    game: Game, moves: list[Any], outcome: Any, policy: Any, value: Any, weight: Any
) -> _Game | None:
    """None if it has no sample."""
    replay, count = checked_replay(game, moves, "moves"), len(moves)
    outcome = outcome.item() if getattr(outcome, "ndim", None) == 0 else outcome
    is_number = isinstance(outcome, numbers.Real) and not isinstance(outcome, bool)
    if outcome is not None and not (is_number and -1 <= outcome <= 1):
        raise UsageError(f"outcome must be for Black, from -1 to 1, or None, not {outcome!r}.")
    if not count:
        return None
    table = positions_of(game, [replay], np.array([math.nan])).keep_scratch()
    key = game_digests(game, table, np.array([count]))[0, 0]
    columns = {name: np.array(unknown) for name, unknown in game.unknown_extras.items()}
    if outcome is not None:
        dtype = np.int8 if outcome in (-1, 0, 1) else np.float32
        columns["outcome"] = (outcome * table["to_play"]).astype(dtype)
        columns["has_outcome"] = np.ones(count, np.bool_)
    rules = rules_of(game)

    def refuse(name: str, wrong: Any, fault: str) -> None:
        if wrong.any():
            turn = int(wrong.argmax())
            played = rules.move_name(int(table["move"][turn]), int(table["to_play"][turn]))
            raise UsageError(f"{name}[{turn}], for the move {played}, {fault}.")

    weights = np.ones(count, np.float32)
    if weight is not None:
        columns["weight"] = weights = _numbers("weight", weight, (count,)).astype(np.float32)
        refuse("weight", ~(np.isfinite(weights) & (weights >= 0)), "is NaN, infinite or negative")
    kept = weights > 0
    if value is not None:
        listed = list(value) if isinstance(value, list | tuple) else None
        filled = value if listed is None else [0 if each is None else each for each in listed]
        values = _numbers("value", filled, (count,)).astype(np.float32)
        refuse("value", kept & ~(abs(values) <= 1), "is NaN or outside -1 to 1")
        known = np.array([each is not None for each in listed or values])
        columns |= {"value": values, "has_value": known}
    if not kept.any():
        return None
    if policy is not None:
        counts = _dense_policy(game, policy, count)
        counts[~kept] = 0
        refuse(
            "policy", ~(np.isfinite(counts) & (counts >= 0)).all(1), "is NaN, infinite or negative"
        )
        refuse("policy", kept & ~counts.any(1), "is all zero. Give that move the weight 0")
        legal = np.unpackbits(legal_bits(table, game), 1, game.num_moves, "little").view(np.bool_)
        legal[np.arange(count), table["move"]] = True  # Go's records may have suicide.
        if (wrong := (counts > 0) & ~legal).any():
            move = int(np.argwhere(wrong)[0, 1])
            name = move if rules.names_depend_on_side else rules.move_name(move)
            refuse("policy", wrong.any(1), f"has weight on {name}, which is illegal there")

    rows = np.flatnonzero(kept)
    table = table.with_columns(**columns).take(rows)
    if policy is not None:
        table = table.with_columns(**policy_columns(counts[rows]))
    origins = Origins.of([Span(size, ply=ply) for ply, size in runs_of(rows)])
    return table, origins.changed(key=key)


def _dense_policy(game: Game, policy: Any, count: int) -> np.ndarray:
    """float64 (count, num_moves)."""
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
    """All turns at once, since NumPy's cost for each call would double a writer's time."""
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
    """A float64 copy."""
    try:
        if hasattr(values, "detach"):  # a tensor, on any device and of any dtype
            values = values.detach().cpu().double().numpy()
        array = np.array(values, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({error}).") from error
    if array.shape != shape:
        _wrong_shape(name, array.shape, shape)
    return array


def _wrong_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> NoReturn:
    raise UsageError(f"{name} has the shape {found}, and for these moves it must have {wanted}.")
