"""`Writer`: adding games to a dataset as they are played, from any number of processes."""

import contextlib
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from loader.dataset.build import lanes_for
from loader.dataset.columns import Columns
from loader.dataset.committing import open_for_commits
from loader.dataset.holdout import inherited_share, store_share
from loader.dataset.journal import Header, pack_game
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.errors import LoaderError, UsageError, check_fraction, check_int, check_positive
from loader.games.moves import Moves, moves_of, named_game
from loader.games.spec import GameSpec
from loader.storage import TIMEOUT, PathLike, StoreOptions, locate, require_writable
from loader.table.schema import Turns
from loader.table.whole_numbers import large_extras
from loader.writer.flushing import GameBuffer
from loader.writer.played import PlayedGame, played_positions

MAX_UNROLL = 64

# By writer and process. A pool unpickles a writer for every task, and those copies share a buffer.
# A buffer lives as long as a writer has it, or games wait in it.
_buffers = weakref.WeakValueDictionary[tuple[str, int], GameBuffer]()


class Writer:
    """Adds games to the dataset at `path`, which is made if it does not exist.

    Games wait in a journal until a flush commits them all at once. If the process ends before
    that, whoever next opens the dataset commits them. Any number of writers may share a dataset,
    and any number of threads a writer. A copy in another process has a journal of its own.

    Args:
        path: A folder, or an s3:// or gs:// URL.
        game: "gomoku", "go", "othello", "breakthrough" or "chess", or a `GameSpec`.
        size: How many cells the board has along each side. By default 15 for Gomoku, 19 for Go.
        flush_positions: Flush when so many positions wait.
        flush_seconds: Flush when a game has waited so long. None is never.
        holdout: The share of the games that goes to the `val` split. Equal games go the same way.
            The dataset remembers it, and None is the share that was named last.
        unroll: Give each sample so many of the next moves, with their policies and values.
        timeout, retry_for: As for `Feed`.

    Example:
        >>> with loader.Writer("run", "gomoku", 9) as writer:
        ...     writer.add_game(["e5", "e6", "f5"], outcome=1)
        >>> len(loader.Dataset("run"))
        3
    """

    def __init__(
        self,
        path: PathLike,
        game: str | GameSpec,
        size: int | None = None,
        *,
        flush_positions: int = 16_384,
        flush_seconds: float | None = 30,
        holdout: float | None = None,
        unroll: int = 0,
        timeout: float = TIMEOUT,
        retry_for: float | None = None,
    ) -> None:
        self._game = named_game(game, size)
        self._flush_positions = check_int("flush_positions", flush_positions, 1)
        self._flush_seconds = (
            None if flush_seconds is None else check_positive("flush_seconds", flush_seconds)
        )
        share = None if holdout is None else check_fraction("holdout", holdout)
        self._unroll = check_int("unroll", unroll, 0, MAX_UNROLL)
        store = StoreOptions(timeout, retry_for)
        self._folder = require_writable(locate(path, store), "written to")
        dataset = open_for_commits(self._folder, self._game, lanes_for(0))
        recover(self._folder)
        if share is None:
            share = inherited_share(dataset)
        else:
            store_share(dataset, share)
        self._manifest = dataset.manifest
        self._header = Header(str(dataset.manifest.log), dataset.commit, share, holdout is None)
        self._columns = Columns(dataset)
        self._closed = False
        self._id = secrets.token_hex(8)
        self._buffer_here(dataset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Writer of {self._game} to {self._folder}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer": None}

    def add_game(
        self,
        moves: Moves | str,
        outcome: float | None = None,
        *,
        policy: Any = None,
        value: Any = None,
        weight: Any = None,
        boards: Any = None,
        observations: Any = None,
        to_play: Any = None,
        legal: Any = None,
        extras: Mapping[str, Any] | None = None,
        cell_extras: Mapping[str, Any] | None = None,
        move_extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Check a game and add its positions. If this raises, only this game is not added.

        Once it has returned, the game outlives this process, and is stored exactly once.

        Args:
            moves: From the start, as numbers or names. Othello's passes are left out. Numbers are
                the board's own, never those of a `pad_to` frame.
            outcome: For Black (side 1), from −1 to 1. None goes by the last board in Othello,
                Breakthrough and chess, and is otherwise unknown.
            policy: For each move, the counts or probabilities of the search before it: an array
                (moves, num_moves), or a list of such rows or of dicts from move to count.
                In a list, None stands for a move that had no search.
            value: For each move, the search's value for the mover, from −1 to 1, or None.
            weight: For each move, its weight in a loss. With 0 it is history only, and no sample.
            boards: For a `GameSpec`, the board before each of the T moves, as ints (T, H, W): 0 for
                an empty cell, k for side 1's kind k, and −k for side −1's.
            observations: In place of `boards`, the network's inputs before each move, as an array
                (T, ...) as the mover sees it. If the spec has symmetries, its last two axes are the
                board's. Booleans are stored as bits.
            to_play: For a `GameSpec`, the side that makes each move. By default 1, −1, 1 and so on.
            legal: For a `GameSpec`, each position's legal moves, as a mask or as a list.
            extras: By name, a number for the whole game or an array (T, ...), for `batch.extras`.
            cell_extras, move_extras: By name, arrays (T, ..., H, W) and (T, ..., num_moves). They
                turn with the board. No sign is ever changed.
        """
        played = PlayedGame(
            moves=moves_of(self._game, moves, "moves"),
            outcome=outcome,
            policy=policy,
            value=value,
            weight=weight,
            boards=boards,
            observations=observations,
            to_play=to_play,
            legal=legal,
            extras={Turns.NO: extras, Turns.CELLS: cell_extras, Turns.MOVES: move_extras},
        )
        samples = played_positions(self._game, played, self._unroll)
        if self._closed:
            raise UsageError(f"{self!r} is closed. Make a new one.")
        if not samples:
            return
        positions, origins = samples
        if self._unroll or extras or cell_extras or move_extras or not self._game.has_rules:
            self._columns.settle(positions.types, large_extras(positions.columns))
        buffer = self._buffer_here()
        buffer.add(pack_game(positions, origins), len(positions))
        if self._closed:  # by another thread or a signal handler, just now
            buffer.flush()

    def flush(self) -> None:
        """Commit the games that wait. When it returns, they are visible, and outlast a power cut.

        If it raises, it may be called again: no game is lost or doubled. A signal handler may call
        it at any time.
        """
        self._buffer_here().flush()

    def close(self) -> None:
        """Flush, and take no more games. If it raises, the writer stays open."""
        self.flush()
        self._closed = True
        self.flush()  # Another thread may have added a game in between.

    def _buffer_here(self, dataset: Snapshot | None = None) -> GameBuffer:
        """This process's buffer. A copy in another process leaves the waiting games behind."""
        key = self._id, os.getpid()
        with _making_buffers(os.getpid()):
            buffer = _buffers.get(key)
            if buffer is None:
                dataset = dataset or self._newest_commits()
                made = GameBuffer(dataset, self._header, self._flush_positions, self._flush_seconds)
                buffer = _buffers.setdefault(key, made)  # A signal handler may have been quicker.
        self._buffer = buffer
        return buffer

    def _newest_commits(self) -> Snapshot:
        """A flush reads all commits since its journal began, so a late copy starts at the end."""
        start = Snapshot.start(self._folder, self._manifest)
        with contextlib.suppress(LoaderError):  # The journal can take games all the same.
            return start.recent()
        return start


@functools.cache
def _making_buffers(_process: int) -> threading.RLock:
    """A forked child gets a lock of its own, since its parent's may be held."""
    return threading.RLock()
